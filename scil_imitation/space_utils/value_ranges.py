"""Detection of values that are on another scale than their Box space.

Bounds are not enforced exactly: unclipped exploration noise exceeds them, and normalising wrappers
do not update them. Only values that neither of these explains are rejected.
"""

import numpy as np
from gymnasium import spaces

from scil_imitation.space_utils import images

# Environments often write "unbounded" as the largest float32.
UNBOUNDED_THRESHOLD = 1e30
# Covers Gaussian noise with a standard deviation of 1, and VecNormalize's default `clip_obs`.
MAX_STANDARD_SCORE = 10.0

# Upper bounds of raw 8-bit and 16-bit controller axes.
_RAW_AXIS_BOUNDS = (127, 255, 32_767, 32_768, 65_535)
# Fewer actions than this may all be near 0 by chance.
_MIN_ACTION_COUNT = 16


def has_image_shape(space: spaces.Box) -> bool:
    """Return whether the space has the shape of an image, of any dtype and size."""
    return len(space.shape) == 3 or images.is_image(space.shape, np.uint8)


def compute_limits(space: spaces.Box, margin: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and highest accepted value of each dimension, as flat arrays.

    Each bound is extended by the dimension's width (0 if one side is unbounded) plus `margin`.
    """
    low = space.low.ravel().astype(float).clip(-UNBOUNDED_THRESHOLD, UNBOUNDED_THRESHOLD)
    high = space.high.ravel().astype(float).clip(-UNBOUNDED_THRESHOLD, UNBOUNDED_THRESHOLD)
    has_low = low > -UNBOUNDED_THRESHOLD
    has_high = high < UNBOUNDED_THRESHOLD
    tolerance = np.where(has_low & has_high, high - low, 0) + margin
    return np.where(has_low, low - tolerance, -np.inf), np.where(has_high, high + tolerance, np.inf)


def compute_observation_limits(space: spaces.Box, dtype: np.dtype) -> tuple[float, float] | None:
    """Return the accepted range of observations of this dtype, or None if all values are accepted.

    State vectors are not limited unless they are uint8: environments often declare bounds that
    their states exceed, and `VectorStandardizer` does not depend on them.
    """
    is_uint8 = dtype == np.uint8
    if not (is_uint8 or has_image_shape(space)):
        return None
    low, high = compute_limits(space, 0 if is_uint8 else MAX_STANDARD_SCORE)
    if is_uint8 and low.min() <= 0 and high.max() >= 255:
        return None
    return float(low.min()), float(high.max())


def is_unit_scaled(values: np.ndarray, space: spaces.Box, *, is_action: bool) -> bool:
    """Return whether a batch is scaled to [-1, 1] although its space has raw pixels or axes."""
    if is_action:
        is_integer = np.dtype(space.dtype).kind in "iu"
        is_wide_integer = is_integer and space.high.min() >= min(_RAW_AXIS_BOUNDS)
        is_raw_space = is_wide_integer or np.isin(space.high, _RAW_AXIS_BOUNDS).all()
        is_testable = is_raw_space and len(values) >= _MIN_ACTION_COUNT
    else:
        # A single frame may be dark, as in a fade-in.
        is_testable = has_image_shape(space) and len(values) > 1 and space.high.max() == 255
    if not is_testable or values.dtype.kind != "f":
        return False
    magnitude = np.abs(values).max()
    # Black-and-white frames have no fractions, but unscaled ones would have the space's dtype.
    is_uint8_image = not is_action and space.dtype == np.uint8
    return bool(0 < magnitude <= 1 and (is_uint8_image or (values != np.trunc(values)).any()))
