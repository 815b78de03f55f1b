"""The flat layout of an action space, with one column for each dimension."""

import math

import numpy as np
from gymnasium import spaces

from scil_imitation.space_utils.action_arrays import split_fields
from scil_imitation.space_utils.action_conversion import convert_actions
from scil_imitation.space_utils.spaces import (
    ARRAY_SPACES,
    ROOT_KEY,
    check_values,
    describe_key,
    get_category_ranges,
    join_names,
    reshape_to_space,
)
from scil_imitation.space_utils.value_ranges import UNBOUNDED_THRESHOLD
from scil_imitation.type_aliases import Action, ArraySpace


def is_composite_space(space: spaces.Space) -> bool:
    """Return whether `space` is a Dict or Tuple, whose actions SB3 and imitation reject."""
    return isinstance(space, spaces.Dict | spaces.Tuple)


class ActionLayout:
    """The columns of an action space: its parts in the space's order, each flattened.

    Attributes:
        space: The action space.
        size: The number of columns.
        parts: The array spaces inside, by name. An array space has the one part `ROOT_KEY`.
        columns: The columns of each part, and of each Dict or Tuple that contains parts.
        low: Each column's lower bound; NaN if it is unbounded.
        high: Each column's upper bound; NaN if it is unbounded.
        continuous_columns: The column indices of Box parts.
        binary_columns: The column indices of MultiBinary parts.
        categorical_columns: The column indices of Discrete and MultiDiscrete parts.

    Raises:
        ValueError: If the space is empty, or contains another kind of space.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.parts: dict[str, ArraySpace] = {}
        self.columns: dict[str, slice] = {}
        self.size = 0
        self._add_space(ROOT_KEY, space)
        self.low, self.high = np.hstack([_get_bounds(part) for part in self.parts.values()])
        self.continuous_columns = self._find_columns(spaces.Box)
        self.binary_columns = self._find_columns(spaces.MultiBinary)
        self.categorical_columns = self._find_columns(spaces.Discrete, spaces.MultiDiscrete)

    def _add_space(self, name: str, space: spaces.Space) -> None:
        start = self.size
        if isinstance(space, ARRAY_SPACES):
            self.parts[name] = space
            self.size += math.prod(space.shape or ())
        for key, part in get_subspaces(space).items():
            self._add_space(join_names(name, key), part)
        if self.size == start:
            raise ValueError(
                f"The action space {space} is not supported: use Discrete, MultiDiscrete, "
                "MultiBinary, Box, or a Dict or Tuple of them."
            )
        self.columns[name] = slice(start, self.size)

    def _find_columns(self, *space_types: type) -> np.ndarray:
        sizes = [math.prod(part.shape or ()) for part in self.parts.values()]
        is_selected = [isinstance(part, space_types) for part in self.parts.values()]
        return np.flatnonzero(np.repeat(is_selected, sizes))

    def flatten(self, actions: np.ndarray) -> np.ndarray:
        """Return a result of `as_actions` as an (N, columns) array.

        Raises:
            ValueError: If the actions' parts or shapes do not match the space.
        """
        fields = split_fields(actions)
        names = sorted(
            fields.keys() & self.columns.keys(), key=lambda name: self.columns[name].start
        )
        stops = [0, *(self.columns[name].stop for name in names)]
        starts = [*(self.columns[name].start for name in names), self.size]
        if len(names) != len(fields) or stops != starts:
            raise ValueError(
                f"The actions have the parts {list(fields)}, but the action space is "
                f"{self.space}: pass the space they were recorded in."
            )
        blocks = []
        for name in names:
            values = fields[name]
            width = self.columns[name].stop - self.columns[name].start
            if name in self.parts:
                values = reshape_to_space(values, self.parts[name], describe_key(name, "action"))
            elif math.prod(values.shape[1:]) != width:
                raise ValueError(
                    f"Each {describe_key(name, 'action')} has shape {values.shape[1:]}, but needs "
                    f"{width} values for {self.space}: pass the space it was recorded in."
                )
            blocks.append(values.reshape(len(values), width))
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)

    def validate(self, actions: np.ndarray, first_step: int = 0) -> None:
        """Raise ValueError, naming the step, for an action that training could not use."""
        rows = self.flatten(actions)
        for name, part in self.parts.items():
            values = rows[:, self.columns[name]]
            check_values(values, part, describe_key(name, "action"), first_step, is_action=True)

    def unflatten(self, rows: np.ndarray) -> np.ndarray:
        """Return (N, columns) `rows` as an object array of members of the space, for a VecEnv."""
        actions = np.empty(len(rows), object)
        for index, row in enumerate(rows):
            actions[index] = self._unflatten_row(row, ROOT_KEY, self.space)
        return actions

    def _unflatten_row(self, row: np.ndarray, name: str, space: spaces.Space) -> Action:
        if isinstance(space, spaces.Dict):
            return {
                key: self._unflatten_row(row, join_names(name, key), subspace)
                for key, subspace in space.items()
            }
        if isinstance(space, spaces.Tuple):
            return tuple(
                self._unflatten_row(row, join_names(name, index), subspace)
                for index, subspace in enumerate(space.spaces)
            )
        part = self.parts[name]
        values = convert_actions(row[self.columns[name]].reshape(part.shape or ()), part)
        return values[()] if isinstance(space, spaces.Discrete) else values


def get_subspaces(space: spaces.Space) -> dict[object, spaces.Space]:
    """Return the direct subspaces by key or index; an array space has none."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.items()) if isinstance(space, spaces.Dict) else {}


def _get_bounds(space: spaces.Space) -> np.ndarray:
    """Return the (2, columns) lower and upper bounds of an array space; NaN if unbounded."""
    if isinstance(space, spaces.Box):
        bounds = np.stack([space.low, space.high]).reshape(2, -1).astype(float)
        return np.where(np.abs(bounds) < UNBOUNDED_THRESHOLD, bounds, np.nan)
    starts, counts = get_category_ranges(space)
    return np.stack([starts, starts + counts - 1]).astype(float)
