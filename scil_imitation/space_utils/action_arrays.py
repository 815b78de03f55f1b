"""Conversion of actions in any format, dicts and tuples included, to one row for each step."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeGuard

import numpy as np
import torch as th
from numpy.typing import ArrayLike

from scil_imitation.space_utils.spaces import ROOT_KEY, join_names

ActionBatch: TypeAlias = ArrayLike | th.Tensor | Sequence[object] | Mapping[str, object]
"""One action for each step, or a dict or tuple with one array for each part of the actions."""


def as_array(values: object) -> np.ndarray:
    """Return a tensor, array or list as an array, copying only if necessary."""
    return values.numpy(force=True) if isinstance(values, th.Tensor) else np.asarray(values)


def as_actions(values: object, step_count: int | None = None) -> np.ndarray:
    """Return actions as an array, with a named field for each part of dict or tuple actions.

    Args:
        values: An `ActionBatch`.
        step_count: The number of steps, if known. It distinguishes a list of parts from a list of
            steps.

    Raises:
        ValueError: If the steps have different parts, or the parts have different lengths.
    """
    if _is_sequence(values):
        if _is_list_of_parts(values, step_count):
            return _combine_parts(dict(enumerate(values)), step_count)
        if len(values) and _is_composite_action(values[0]):
            return _combine_parts(_group_by_part(values), len(values))
        return as_array([as_array(action) for action in values])
    if isinstance(values, Mapping):
        return _combine_parts(values, step_count)
    return as_array(values)


def _combine_parts(parts: Mapping[object, object], step_count: int | None) -> np.ndarray:
    fields = {
        join_names(key, name): field
        for key, part in parts.items()
        for name, field in split_fields(as_actions(part, step_count)).items()
    }
    return to_structured_array(fields)


def to_structured_array(parts: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the (N, ...) parts of N actions as one structured array of shape (N,)."""
    if ROOT_KEY in parts:
        return parts[ROOT_KEY]
    shapes = {name: part.shape for name, part in parts.items()}
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or lengths == {()}:
        raise ValueError(
            f"The actions' parts have the shapes {shapes}: give each part one row for each step."
        )
    fields = [(name, parts[name].dtype, shapes[name][1:]) for name in sorted(parts)]
    records = np.empty(lengths.pop(), fields)
    for name, part in parts.items():
        records[name] = part
    return records


def split_fields(actions: np.ndarray) -> dict[str, np.ndarray]:
    """Invert `to_structured_array`. An array without fields gives `{ROOT_KEY: actions}`."""
    return {name: actions[name] for name in actions.dtype.names or ()} or {ROOT_KEY: actions}


def _is_sequence(value: object) -> TypeGuard[Sequence[object]]:
    is_object_array = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    return is_object_array or isinstance(value, list | tuple)


def _is_list_of_parts(values: object, step_count: int | None) -> bool:
    """Return whether `values` has one batch for each part of a Tuple space."""
    if not isinstance(values, list | tuple):
        return False
    if step_count is None:
        is_candidate = isinstance(values, tuple)
    else:
        # A DataLoader converts a tuple to a list.
        is_candidate = len(values) not in (0, step_count)
    return is_candidate and all(_is_batch(part, step_count) for part in values)


def _is_batch(part: object, step_count: int | None) -> bool:
    if isinstance(part, np.ndarray | th.Tensor):
        return part.ndim > 0 and step_count in (None, len(part))
    return isinstance(part, Mapping) or _is_list_of_parts(part, step_count)


def _is_composite_action(action: object) -> bool:
    """Return whether `action` contains a dict or is ragged, so that it is not one NumPy array."""
    if not _is_sequence(action):
        return isinstance(action, Mapping)
    if any(map(_is_composite_action, action)):
        return True
    return len({as_array(item).shape for item in action}) > 1


def _group_by_part(actions: Sequence[object]) -> dict[object, list[object]]:
    """Return, for each key or tuple index, its values at all steps."""
    groups: dict[object, list[object]] = {}
    for step, action in enumerate(actions):
        parts = dict(enumerate(action)) if _is_sequence(action) else action
        if step == 0 and isinstance(parts, Mapping):
            groups = {key: [] for key in parts}
        if not isinstance(parts, Mapping) or parts.keys() != groups.keys():
            raise ValueError(
                f"The action at step {step} is {action}, but the first has the parts "
                f"{list(groups)}: give every action the same parts."
            )
        for key, group in groups.items():
            group.append(parts[key])
    return groups
