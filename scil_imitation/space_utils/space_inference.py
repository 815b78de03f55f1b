"""Inference of gymnasium spaces for recordings that state none."""

from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import spaces

from scil_imitation.space_utils import images
from scil_imitation.space_utils.action_arrays import split_fields
from scil_imitation.space_utils.controls import Control
from scil_imitation.space_utils.spaces import ROOT_KEY

# Integer arrays with larger values are measurements, and not category indices.
_MAX_ACTION_INDEX = 1023
_MAX_VECTOR_INDEX = 31
_MAX_STATE_INDEX = 2**16


def build_action_space(controls: Sequence[Control]) -> spaces.Space:
    """Return the space of a log's controls.

    Flat controls of one kind give an array space, and those of several kinds a Dict with a key for
    each control, in the same order. Structured actions give a subspace for each field.
    """
    groups: dict[str, list[Control]] = {}
    for control in controls:
        groups.setdefault(control.part, []).append(control)
    if ROOT_KEY not in groups:
        return _nest_spaces({key: _build_array_space(group) for key, group in groups.items()})
    kinds = {control.kind for control in controls}
    if len(kinds) == 1 or kinds == {"continuous", "relative"}:
        return _build_array_space(controls)
    return spaces.Dict([(item.name.lower(), _build_array_space([item])) for item in controls])


def _build_array_space(controls: Sequence[Control]) -> spaces.Space:
    kinds = {control.kind for control in controls}
    low = np.array([-np.inf if control.low is None else control.low for control in controls])
    high = np.array([np.inf if control.high is None else control.high for control in controls])
    if kinds == {"binary"}:
        return spaces.MultiBinary(len(controls))
    if not kinds <= {"binary", "categorical"}:
        return spaces.Box(low.astype(np.float32), high.astype(np.float32))
    counts = (high - low + 1).astype(int)
    if len(controls) == 1:
        return spaces.Discrete(int(counts[0]), start=int(low[0]))
    return spaces.MultiDiscrete(counts, start=low.astype(int))


def infer_action_space(actions: np.ndarray) -> spaces.Space:
    """Return a space that contains `actions`, a result of `as_actions`. Floats give a Box."""
    return _nest_spaces({key: _infer_part(part) for key, part in split_fields(actions).items()})


def _infer_part(values: np.ndarray) -> spaces.Space:
    shape = values.shape[1:]
    low = np.minimum(values.min(axis=0), 0)
    high = np.maximum(values.max(axis=0), 1)
    if values.dtype.kind in "biu":
        counts = high.astype(np.int64) - low + 1
        if not shape and counts <= _MAX_ACTION_INDEX + 1:
            return spaces.Discrete(int(counts), start=int(low))
        if shape and (counts == 2).all():
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        if shape and counts.max() <= _MAX_VECTOR_INDEX + 1:
            return spaces.MultiDiscrete(counts, start=low.astype(np.int64))
    # A non-finite value is reported later, with its step.
    bound = np.nan_to_num(np.maximum(-low.astype(float), high), nan=np.inf, posinf=np.inf)
    bound = np.atleast_1d(bound).astype(np.float32)
    return spaces.Box(-bound, bound)


def _nest_spaces(parts: Mapping[str, spaces.Space]) -> spaces.Space:
    """Return the Dict or Tuple of subspaces with names such as "aim/0"."""
    if ROOT_KEY in parts:
        return parts[ROOT_KEY]
    groups: dict[str, dict[str, spaces.Space]] = {}
    for name, part in parts.items():
        key, _, inner_name = name.partition("/")
        groups.setdefault(key, {})[inner_name] = part
    indices = [str(index) for index in range(len(groups))]
    if set(indices) == groups.keys():
        return spaces.Tuple([_nest_spaces(groups[index]) for index in indices])
    return spaces.Dict({key: _nest_spaces(group) for key, group in groups.items()})


def infer_observation_space(values: np.ndarray, shape: images.Shape) -> spaces.Space:
    """Return a space for observations of `shape`, whose elements are those of `values`."""
    is_image = images.is_image(shape, values.dtype)
    if values.dtype == np.uint8 and (is_image or len(shape) == 3):
        return spaces.Box(0, 255, shape, np.uint8)
    if is_image and values.min() >= 0 and values.max() <= 255:
        return spaces.Box(0, 1 if values.max() <= 1 else 255, shape, np.float32)
    is_index = not shape and values.dtype.kind in "biu" and values.min() >= 0
    if is_index and values.max() < _MAX_STATE_INDEX:
        return spaces.Discrete(int(values.max()) + 1)
    return spaces.Box(-np.inf, np.inf, shape or (1,), np.float32)


def order_controls(controls: Sequence[Control], parts: Mapping[str, slice]) -> list[Control]:
    """Return the controls of structured actions in the order of `ActionLayout.columns`."""
    if not all(control.part in parts for control in controls):
        return list(controls)
    return sorted(controls, key=lambda control: parts[control.part].start)
