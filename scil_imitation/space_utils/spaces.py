"""Validation and conversion of arrays against gymnasium spaces: shapes, dtypes and ranges."""

import math
from collections.abc import Iterator, Mapping
from typing import TypeVar, overload

import numpy as np
import torch as th
from gymnasium import spaces
from imitation.data.types import DictObs

from scil_imitation.space_utils import images, value_ranges
from scil_imitation.type_aliases import ArrayObs, ArraySpace, TensorObs

_Value = TypeVar("_Value")


ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

# The key of the only part of a space, or value, that is not a dict.
ROOT_KEY = ""


@overload
def split_by_key(value: spaces.Space) -> dict[str, ArraySpace]: ...
@overload
def split_by_key(value: TensorObs) -> dict[str, th.Tensor]: ...
@overload
def split_by_key(value: ArrayObs | DictObs) -> dict[str, np.ndarray]: ...
@overload
def split_by_key(value: Mapping[str, _Value]) -> dict[str, _Value]: ...
@overload
def split_by_key(value: _Value) -> dict[str, _Value]: ...
def split_by_key(value: object) -> Mapping[str, object]:
    """Return a new dict of the entries of a flat Dict space or a dict observation.

    Any other value is returned as `{ROOT_KEY: value}`.
    """
    return dict(value.items()) if hasattr(value, "items") else {ROOT_KEY: value}


def merge_by_key(parts: dict[str, _Value]) -> _Value | dict[str, _Value]:
    """Invert `split_by_key`: return `parts[ROOT_KEY]` if it exists, and `parts` otherwise."""
    return parts.get(ROOT_KEY, parts)


@overload
def slice_rows(values: images.Array, rows: slice) -> images.Array: ...
@overload
def slice_rows(values: dict[str, images.Array], rows: slice) -> dict[str, images.Array]: ...
def slice_rows(values: object, rows: slice) -> object:
    """Return `values[rows]` for an array or tensor, or for each one in a dict."""
    if isinstance(values, dict):
        return {key: slice_rows(value, rows) for key, value in values.items()}
    return values[rows]  # type: ignore[index]


def join_names(outer: object, inner: object) -> str:
    """Return the name of a nested part, such as "aim/0"."""
    return "/".join(str(name) for name in (outer, inner) if name != ROOT_KEY)


def describe_key(key: str, prefix: str = "observation") -> str:
    """Return the name of a part in error messages, such as "observation 'screen'"."""
    return prefix if key == ROOT_KEY else f"{prefix} {key!r}"


def require_observation_space(space: spaces.Space) -> None:
    """Raise ValueError for an observation space other than an array space or a flat Dict."""
    if not all(isinstance(part, ARRAY_SPACES) for part in split_by_key(space).values()):
        raise ValueError(
            f"The observation space {space} is not supported: use Box, Discrete, MultiDiscrete, "
            "MultiBinary or a flat Dict of them (gymnasium's FlattenObservation makes a Box)."
        )


def is_image_space(space: spaces.Space) -> bool:
    """Return whether the space holds images, in any layout."""
    return isinstance(space, spaces.Box) and images.is_image(space.shape, space.dtype)


def has_channel_layout(space: spaces.Space) -> bool:
    """Return whether the space holds images, or smaller uint8 grids, which SB3 also transposes."""
    is_grid = isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8
    return is_grid or is_image_space(space)


def get_image_subspaces(space: spaces.Space) -> dict[str, spaces.Box]:
    """Return the parts of the space that hold images, by key."""
    return {
        key: part
        for key, part in split_by_key(space).items()
        if isinstance(part, spaces.Box) and is_image_space(part)
    }


def get_category_ranges(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """Return the first value and the number of values of each dimension of a discrete space."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.start], np.int64), np.array([space.n], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.ravel().astype(np.int64), space.nvec.ravel().astype(np.int64)
    size = math.prod(space.shape or ())
    return np.zeros(size, np.int64), np.full(size, 2, np.int64)


def is_equal_up_to_layout(first: spaces.Space, second: spaces.Space) -> bool:
    """Return whether two spaces are equal, or differ only in the channel order of images."""
    return _describe_without_layout(first) == _describe_without_layout(second)


def _describe_without_layout(space: spaces.Space) -> dict[str, object]:
    description: dict[str, object] = {}
    for key, part in split_by_key(space).items():
        if isinstance(part, spaces.Box) and has_channel_layout(part):
            plane_shape = images.get_plane_shape(part.shape)
            description[key] = (plane_shape, part.dtype, part.low.min(), part.high.max())
        else:
            description[key] = part
    return description


def squeeze_shape(shape: images.Shape) -> images.Shape:
    """Return `shape` without its axes of length 1."""
    return tuple(length for length in shape if length != 1)


def reshape_to_space(values: np.ndarray, space: spaces.Space, name: str) -> np.ndarray:
    """Return the batch `values` with shape (N, *space.shape).

    Each row may be flat, have other axes of length 1, or be an image in another layout.

    Raises:
        ValueError: For any other shape. The message calls the values `name`.
    """
    actual = values.shape[1:]
    expected = space.shape or ()
    if actual == expected:
        return values
    if squeeze_shape(actual) == squeeze_shape(expected) or actual == (math.prod(expected),):
        return values.reshape(len(values), *expected)
    are_images = has_channel_layout(space) and len(actual) in (2, 3, 4) and all(actual)
    if are_images and images.get_plane_shape(actual) == images.get_plane_shape(expected):
        return images.from_planes(images.to_planes(values), expected)
    raise ValueError(
        f"Each demonstrated {name} has shape {actual}, but its space has shape {expected}. "
        "Record with the wrappers that the policy will run under, or pass the matching space."
    )


def get_training_dtype(space: spaces.Space) -> type[np.generic]:
    """Return the dtype of this space's values in training batches."""
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return np.int64
    return np.uint8 if is_image_space(space) and space.dtype == np.uint8 else np.float32


def to_tensor(values: np.ndarray, space: spaces.Space, name: str) -> th.Tensor:
    """Return a batch as a tensor of the space's shape and training dtype."""
    reshaped = reshape_to_space(values, space, name)
    return th.from_numpy(reshaped.astype(get_training_dtype(space), copy=False))


def is_always_valid(dtype: np.dtype, space: spaces.Space) -> bool:
    """Return whether every value of `dtype` passes `check_values` as an observation of `space`."""
    return (
        dtype == np.uint8
        and isinstance(space, spaces.Box)
        and value_ranges.compute_observation_limits(space, dtype) is None
    )


def check_values(
    values: np.ndarray, space: spaces.Space, name: str, first_step: int, *, is_action: bool = False
) -> None:
    """Raise ValueError, naming the step, for the first value that training could not use.

    Values may exceed the bounds of a Box within the limits of `value_ranges`.

    Args:
        values: A batch of observations or actions, of shape (N, ...).
        space: An array space.
        name: The name of the values in error messages.
        first_step: The index of the batch's first step in the demonstrations.
        is_action: Whether the values are actions.
    """
    values = reshape_to_space(values, space, name)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"Each {name} has dtype {values.dtype}: convert them to numbers.")
    if not values.size or (not is_action and is_always_valid(values.dtype, space)):
        return
    flat = values.reshape(len(values), -1)
    for valid, problem in _evaluate_constraints(flat, space, is_action):
        if not valid.all():
            step, index = np.unravel_index(np.argmin(valid), valid.shape)
            raise ValueError(
                f"The {name} at step {first_step + step} holds {flat[step, index]}, which "
                f"{problem}."
            )
    if (
        first_step == 0
        and isinstance(space, spaces.Box)
        and value_ranges.is_unit_scaled(flat, space, is_action=is_action)
    ):
        raise ValueError(
            f"Each {name} has values from {flat.min():g} to {flat.max():g}, but its space is "
            f"{space}: pass unscaled values, or a space with the bounds of the scaled ones."
        )


def _evaluate_constraints(
    flat: np.ndarray, space: spaces.Space, is_action: bool
) -> Iterator[tuple[np.ndarray, str]]:
    """Yield, for each violable constraint, an (N, size) validity mask and the error text."""
    if not isinstance(space, spaces.Box):
        starts, counts = get_category_ranges(space)
        valid = (flat >= starts) & (flat < starts + counts) & (flat == np.trunc(flat * 1.0))
        yield (
            valid,
            f"is not in {space}. Fix or drop the step, or pass the space it was recorded in",
        )
        return
    if flat.dtype != np.uint8 and get_training_dtype(space) is np.uint8:
        valid = (flat >= 0) & (flat <= 255) & (flat == np.trunc(flat * 1.0))
        yield valid, "is not an integer from 0 to 255. Pass unscaled pixels, or a float space"
    elif flat.dtype.kind == "f":
        valid = np.abs(flat) <= np.finfo(np.float32).max
        yield valid, "is not a finite float32. Fix or drop the step"
    limits = (
        value_ranges.compute_limits(space, value_ranges.MAX_STANDARD_SCORE)
        if is_action
        else value_ranges.compute_observation_limits(space, flat.dtype)
    )
    if limits is None:
        return
    valid = (flat >= limits[0]) & (flat <= limits[1])
    # Formatting a Box can take a millisecond, so it is done only for an error.
    if not valid.all():
        remedy = "Rescale the values to these bounds, or pass the space they were recorded in"
        yield valid, f"is far outside {space}. {remedy}"
