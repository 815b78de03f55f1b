"""Conversion between gymnasium spaces and JSON data."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

# A stack of eight 1080p RGB frames has 50 million values.
_MAX_SPACE_SIZE = 2**26


def describe_space(space: spaces.Space) -> dict[str, object]:
    """Return the space as JSON data.

    Raises:
        ValueError: If the type of the space, or of a subspace, is not supported.
    """
    if isinstance(space, spaces.Dict):
        parts = [[key, describe_space(subspace)] for key, subspace in space.items()]
        return {"type": "Dict", "parts": parts}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [describe_space(subspace) for subspace in space.spaces]}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    if isinstance(space, spaces.MultiDiscrete):
        return {
            "type": "MultiDiscrete",
            "nvec": space.nvec.tolist(),
            "start": space.start.tolist(),
            "dtype": str(space.dtype),
        }
    if isinstance(space, spaces.Box):
        return {
            "type": "Box",
            "low": describe_bound(space.low),
            "high": describe_bound(space.high),
            "shape": space.shape,
            "dtype": str(space.dtype),
        }
    raise ValueError(
        f"The space {space} cannot be saved: use Box, Discrete, MultiDiscrete, MultiBinary, Dict "
        "or Tuple spaces."
    )


def describe_bound(bound: np.ndarray) -> object:
    """Return a bound of a Box as a scalar if it is uniform, and as nested lists otherwise."""
    is_uniform = (bound == bound.flat[0]).all()
    return bound.flat[0].item() if is_uniform else bound.tolist()


def count_space_values(description: Mapping[str, Any]) -> int:
    """Return the number of values in a member of the described space, without building it."""
    space_type = description["type"]
    if space_type == "Dict":
        return sum(count_space_values(part) for _, part in description["parts"])
    if space_type == "Tuple":
        return sum(count_space_values(part) for part in description["parts"])
    if space_type in ("Box", "MultiBinary"):
        shape = description["shape" if space_type == "Box" else "n"]
        return math.prod(abs(int(size)) for size in np.ravel(shape))
    return np.size(description.get("nvec", 1))


def check_space_size(value_count: int) -> None:
    """Raise ValueError if spaces with `value_count` values in total exceed the limit for files."""
    if value_count > _MAX_SPACE_SIZE:
        raise ValueError(
            f"Spaces of {value_count} values cannot be saved or loaded: the limit is "
            f"{_MAX_SPACE_SIZE}. Use smaller observations."
        )


def build_space(description: Mapping[str, object]) -> spaces.Space:
    """Return the space that `describe_space` described.

    Raises:
        ValueError: If the description is invalid, or the space exceeds the size limit.
    """
    try:
        check_space_size(count_space_values(description))
        return _build_unchecked_space(description)
    # gymnasium checks its arguments with assertions.
    except (
        AssertionError,
        AttributeError,
        LookupError,
        OverflowError,
        RecursionError,
        TypeError,
    ) as error:
        raise ValueError(
            f"The space in the file has a missing or invalid field ({error!r}): use an undamaged "
            "copy."
        ) from error


def _build_unchecked_space(description: Mapping[str, Any]) -> spaces.Space:
    space_type = description["type"]
    if space_type == "Dict":
        parts = description["parts"]
        return spaces.Dict([(key, _build_unchecked_space(part)) for key, part in parts])
    if space_type == "Tuple":
        return spaces.Tuple(map(_build_unchecked_space, description["parts"]))
    if space_type == "Discrete":
        return spaces.Discrete(description["n"], start=description["start"])
    if space_type == "MultiBinary":
        return spaces.MultiBinary(description["n"])
    dtype = np.dtype(description["dtype"])
    if dtype.kind not in "biuf":
        raise TypeError(f"dtype={description['dtype']!r} is not numeric")
    if space_type == "MultiDiscrete":
        return spaces.MultiDiscrete(description["nvec"], dtype.type, start=description["start"])
    if space_type != "Box":
        raise KeyError(space_type)
    low = np.full(description["shape"], description["low"], dtype)
    high = np.full(description["shape"], description["high"], dtype)
    return spaces.Box(low, high, dtype=dtype.type)
