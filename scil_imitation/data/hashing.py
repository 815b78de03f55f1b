"""Content hashes that depend on values only, and not on their dtype or storage."""

import math

import numpy as np
import xxhash


def hash_array(array: np.ndarray) -> int:
    """Return a 64-bit hash of the array's bytes in C order."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).data)


def hash_plane(plane: np.ndarray) -> int:
    """Hash one (height, width) image channel: as uint8 if that is lossless, else as float32."""
    if plane.dtype == np.uint8:
        return hash_array(plane)
    values = to_canonical_rows(plane)
    with np.errstate(invalid="ignore"):
        pixels = values.astype(np.uint8)
    return hash_array(pixels if np.array_equal(pixels, values) else values)


def to_canonical_rows(values: np.ndarray) -> np.ndarray:
    """Return (N, ...) values as (N, M) float32, the precision that a policy sees.

    Values that are not numbers, which no policy reads, give M = 0.
    """
    if values.dtype.kind not in "biuf":
        return np.empty((len(values), 0), np.float32)
    rows = values.reshape(len(values), math.prod(values.shape[1:]))
    with np.errstate(over="ignore"):
        # Adding zero turns -0.0 into 0.0.
        return rows.astype(np.float32) + np.float32(0)
