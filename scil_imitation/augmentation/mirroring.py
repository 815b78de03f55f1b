"""Horizontal mirroring of images together with their actions."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces

from scil_imitation.data.batches import Batch
from scil_imitation.space_utils import images
from scil_imitation.space_utils.action_layout import ActionLayout, get_subspaces, is_composite_space
from scil_imitation.space_utils.spaces import (
    ROOT_KEY,
    get_image_subspaces,
    join_names,
    merge_by_key,
    split_by_key,
)
from scil_imitation.type_aliases import TensorObs
from scil_imitation.utils.torch_state import DeviceConstant

MirrorTable: TypeAlias = (
    int | str | np.ndarray | Sequence["MirrorTable"] | Mapping[str, "MirrorTable"] | None
)
"""How the actions of a space change when the image is mirrored.

- Discrete: a sequence of each action's mirror image.
- MultiDiscrete: one such sequence for each dimension, or None for an unchanged one.
- MultiBinary: a sequence of the index of each button's mirror image.
- Box: 1 or -1 for each dimension. -1 negates a dimension whose range spans 0, and reflects any
  other about the centre of its range.
- Dict or Tuple: a mapping, or for a Tuple a sequence, with a table for each subspace that changes.
  A subspace's table may be the name of an equal one, with which it swaps values.

None and an empty mapping leave a subspace unchanged.
"""

MirrorSpec: TypeAlias = MirrorTable | Callable[[th.Tensor], th.Tensor]
"""A `MirrorTable`, or a function of (N, columns) float actions in the order of `ActionLayout`."""


class _ActionMirror:
    """A `MirrorTable` as a permutation of columns, an affine map, and a lookup of categories."""

    def __init__(self, table: MirrorTable, layout: ActionLayout) -> None:
        self._layout = layout
        self._sources = np.arange(layout.size)
        self._signs = np.ones(layout.size)
        self._offsets = np.zeros(layout.size)
        self._lookups: dict[int, DeviceConstant] = {}
        self._add_table(ROOT_KEY, layout.space, table)
        if (self._sources[self._sources] != np.arange(layout.size)).any():
            raise ValueError(
                f"mirror_actions={table!r} does not restore the actions when it is applied twice: "
                "list both directions of each swap."
            )
        arrays = (self._sources, self._signs.astype(np.float32), self._offsets.astype(np.float32))
        self._constants = [DeviceConstant(array) for array in arrays]

    def __call__(self, rows: th.Tensor) -> th.Tensor:
        sources, signs, offsets = (constant.get(rows.device) for constant in self._constants)
        mirrored = th.addcmul(offsets, rows.index_select(1, sources), signs)
        for column, lookup in self._lookups.items():
            indices = rows[:, column].long() - int(self._layout.low[column])
            mirrored[:, column] = lookup.get(rows.device)[indices]
        return mirrored

    def _add_table(self, name: str, space: spaces.Space, table: MirrorTable) -> None:
        if table is None or (isinstance(table, Mapping) and not table):
            return
        columns = np.arange(self._layout.size)[self._layout.columns[name]]
        if isinstance(table, str):
            if self._layout.parts.get(table) != space:
                raise self._make_error(name, table, "the name of a subspace with an equal space")
            self._sources[columns] = np.arange(self._layout.size)[self._layout.columns[table]]
        elif is_composite_space(space):
            self._add_subspace_tables(name, space, table)
        elif isinstance(space, spaces.Discrete):
            self._add_lookup(name, columns[0], table)
        elif isinstance(space, spaces.MultiDiscrete):
            if not isinstance(table, Sequence | np.ndarray) or len(table) != len(columns):
                raise self._make_error(name, table, f"{len(columns)} sequences, or None for each")
            for column, dimension_table in zip(columns, table, strict=True):
                if dimension_table is not None:
                    self._add_lookup(name, column, dimension_table)
        elif isinstance(space, spaces.MultiBinary):
            self._sources[columns] = columns[self._parse_involution(name, table, 0, len(columns))]
        else:
            self._add_reflection(name, columns, table)

    def _add_subspace_tables(self, name: str, space: spaces.Space, table: MirrorTable) -> None:
        subspaces = {str(key): subspace for key, subspace in get_subspaces(space).items()}
        tables: dict[str, MirrorTable] | None = None
        if isinstance(table, Mapping):
            tables = {str(key): value for key, value in table.items()}
        elif isinstance(space, spaces.Tuple) and isinstance(table, Sequence):
            tables = {str(index): value for index, value in enumerate(table)}
        if tables is None or not tables.keys() <= subspaces.keys():
            raise self._make_error(name, table, f"a mapping with keys among {list(subspaces)}")
        for key, subspace_table in tables.items():
            self._add_table(join_names(name, key), subspaces[key], subspace_table)

    def _add_lookup(self, name: str, column: int, table: MirrorTable) -> None:
        start = int(self._layout.low[column])
        count = int(self._layout.high[column]) - start + 1
        values = self._parse_involution(name, table, start, count)
        self._lookups[int(column)] = DeviceConstant(values.astype(np.float32))

    def _add_reflection(self, name: str, columns: np.ndarray, table: MirrorTable) -> None:
        signs = np.array(table, dtype=object).ravel().tolist()
        if len(signs) != len(columns) or any(sign not in (1, -1) for sign in signs):
            raise self._make_error(name, table, f"1 or -1 for each of {len(columns)} dimensions")
        reflected = columns[np.array(signs) == -1]
        low = self._layout.low[reflected]
        high = self._layout.high[reflected]
        offsets = np.where((low >= 0) | (high <= 0), low + high, 0)
        if np.isnan(offsets).any():
            raise self._make_error(name, table, "-1 only for a range that spans 0 or is bounded")
        self._signs[reflected] = -1
        self._offsets[reflected] = offsets

    def _parse_involution(
        self, name: str, table: MirrorTable, start: int, count: int
    ) -> np.ndarray:
        """Return `table` as a permutation of `count` values from `start`, its own inverse."""
        values = np.array(table, dtype=object).ravel().tolist()
        members = range(start, start + count)
        is_valid = len(values) == count and all(value in members for value in values)
        if not is_valid or [values[int(value) - start] for value in values] != list(members):
            remedy = f"a permutation of {start} to {members[-1]} that is its own inverse"
            raise self._make_error(name, table, remedy)
        return np.array(values, dtype=np.int64)

    def _make_error(self, name: str, table: MirrorTable, remedy: str) -> ValueError:
        argument = "mirror_actions" if name == ROOT_KEY else f"mirror_actions[{name!r}]"
        return ValueError(
            f"{argument}={table!r} does not suit the action space {self._layout.space}: pass "
            f"{remedy}."
        )


class Mirroring:
    """Mirrors half of a batch's samples: every image from left to right, and the actions.

    Observations that are not images stay unchanged.

    Args:
        mirror_actions: How the actions change.
        observation_space: Must have an image.
        layout: The action space.

    Raises:
        ValueError: If `mirror_actions` does not suit the spaces.
    """

    def __init__(
        self, mirror_actions: MirrorSpec, observation_space: spaces.Space, layout: ActionLayout
    ) -> None:
        self.mirror_actions = mirror_actions
        self._column_count = layout.size
        self._width_axes = {
            key: images.find_height_axis(subspace.shape) + 2
            for key, subspace in get_image_subspaces(observation_space).items()
        }
        if not self._width_axes:
            raise ValueError(
                f"mirror_actions needs images, but {observation_space} has none: pass None."
            )
        self._mirror_rows = (
            mirror_actions if callable(mirror_actions) else _ActionMirror(mirror_actions, layout)
        )

    def __call__(self, batch: Batch) -> Batch:
        is_mirrored = th.rand(len(batch.acts), device=batch.acts.device) < 0.5

        def select(mirrored: th.Tensor, original: th.Tensor) -> th.Tensor:
            return th.where(is_mirrored.view(-1, *[1] * (original.ndim - 1)), mirrored, original)

        def mirror_observations(obs: TensorObs) -> TensorObs:
            parts = split_by_key(obs)
            for key, axis in self._width_axes.items():
                parts[key] = select(parts[key].flip(axis), parts[key])
            return merge_by_key(parts)

        def mirror_actions(actions: th.Tensor) -> th.Tensor:
            rows = actions.reshape(-1, self._column_count).to(th.float32, copy=True)
            mirrored = self._mirror_rows(rows)
            if mirrored.shape != rows.shape:
                raise ValueError(
                    f"mirror_actions returned shape {tuple(mirrored.shape)} for actions of shape "
                    f"{tuple(rows.shape)}: it must keep their shape."
                )
            return select(mirrored.reshape(actions.shape).to(actions.dtype), actions)

        return Batch(
            mirror_observations(batch.obs),
            mirror_actions(batch.acts),
            {offset: mirror_observations(obs) for offset, obs in batch.later.items()},
            None if batch.act_sequence is None else mirror_actions(batch.act_sequence),
        )


def make_mirroring(
    mirror_actions: MirrorSpec,
    transforms: list[str | Callable[[th.Tensor], th.Tensor]],
    observation_space: spaces.Space,
    layout: ActionLayout,
) -> Mirroring | None:
    """Return a trainer's `Mirroring`, if any, which replaces "flip" in the list `transforms`.

    Raises:
        ValueError: If `transforms` has "flip" without `mirror_actions`, which would pair images
            with the actions of their mirror images.
    """
    if mirror_actions is None:
        if "flip" in transforms:
            raise ValueError(
                "augmentation='flip' would mirror images but not their actions: pass "
                "mirror_actions, or mirror_actions={} if no action depends on left and right."
            )
        return None
    transforms[:] = [transform for transform in transforms if transform != "flip"]
    return Mirroring(mirror_actions, observation_space, layout)
