"""Time ranges of a video that are omitted, such as menus."""

from collections.abc import Sequence

import numpy as np

from scil_imitation.data.readers.alignment import estimate_interval
from scil_imitation.data.readers.tracks import InputLog

TimeRanges = Sequence[tuple[float, float | None]]

# Containers round frame times, often to a millisecond.
_ROUNDING_SECONDS = 1e-3


def parse_ranges(ranges: TimeRanges | None) -> np.ndarray:
    """Return (start, end) pairs as a (K, 2) array, with infinity for an end of None."""
    try:
        bounds = np.array([] if ranges is None else ranges, float)
    except (TypeError, ValueError):
        bounds = np.full(2, np.nan)
    if not bounds.size:
        return np.empty((0, 2))
    bounds = np.atleast_2d(bounds)
    if bounds.shape[1:] == (2,):
        bounds[np.isnan(bounds[:, 1]), 1] = np.inf
        if (bounds[:, 0] < bounds[:, 1]).all():
            return bounds
    raise ValueError(
        f"exclude={ranges!r} is not valid: pass [(start, end), ...] in seconds, with start < end."
    )


def find_gaps(log: InputLog, row_times: np.ndarray) -> np.ndarray:
    """Return the (K, 2) ranges between the clocks of a state log, in which the input is unknown."""
    first_rows = np.flatnonzero(np.diff(log.clock_ids)) + 1
    if log.is_event_log or not len(first_rows):
        return np.empty((0, 2))
    interval = estimate_interval(row_times)
    gaps = np.column_stack([row_times[first_rows - 1] + interval, row_times[first_rows]])
    return gaps[gaps[:, 1] - gaps[:, 0] > interval / 2]


def split_steps(
    step_times: np.ndarray, ranges: np.ndarray, labels: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return an (N,) mask of the steps outside `ranges`, and an episode index for each kept step.

    Args:
        step_times: Ascending seconds, shape (N,).
        ranges: (K, 2) starts, which are inclusive, and ends.
        labels: Arrays of shape (N,). An episode ends where one changes, or at a range.
    """
    is_kept = np.ones(len(step_times), bool)
    is_first = np.r_[True, np.diff(labels, axis=1).any(axis=0)]
    for start, stop in step_times.searchsorted(ranges - _ROUNDING_SECONDS):
        is_kept[start:stop] = False
        is_first[stop : stop + 1] = True
    return is_kept, is_first.cumsum()[is_kept]
