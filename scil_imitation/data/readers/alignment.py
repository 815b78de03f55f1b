"""Time alignment of a video's frames with the rows of its input log."""

import math
from typing import NamedTuple

import numpy as np

from scil_imitation.data.preprocessing import MAX_STEP_RATE_RATIO

# Containers and logs both round their times, often to a millisecond.
_ROUNDING_SECONDS = 1.5e-3
# How far a row may be from its frame, in frame intervals, if row i belongs to frame i...
_MAX_INDEXED_JITTER = 0.9
# ...and if rows or frames are missing, so that each row belongs to the nearest frame.
_MAX_NEAREST_JITTER = 0.45
# The fraction of rows that must be within those bounds.
_MIN_MATCHED_FRACTION = 0.9
# Equal counts of rows and frames are evidence of one row per frame from this count on...
_MIN_EQUAL_COUNT = 10
# ...and counts that differ by at most _MAX_COUNT_DIFFERENCE from this count on.
_MIN_SIMILAR_COUNT = 30
_MAX_COUNT_DIFFERENCE = 2
# Row intervals outside this range, in seconds, are frame numbers or have the wrong unit.
_MIN_ROW_INTERVAL = 2e-3
_MAX_ROW_INTERVAL = 0.9
# A polled log has at least this many rows, at most this many seconds apart.
_MIN_POLLED_ROW_COUNT = 5
_MAX_POLLING_INTERVAL = 0.25
# Recorders that start or stop within this many seconds of each other count as simultaneous.
_START_STOP_SECONDS = 0.5
# The log must cover this fraction of the video.
_MIN_COVERAGE = 0.25
# The log of a whole session may be this many times as long as a clip from it.
_MAX_SESSION_RATIO = 100
# The last row of a change-only log lasts at most this many times its longest row interval.
_MAX_HOLD_RATIO = 10
# With fewer rows than this, omitting the frames before a change-only log biases the actions.
_MIN_UNBIASED_ROW_COUNT = 20
# A row that was written at a step's start may be this many seconds earlier, after rounding.
_BOUNDARY_SECONDS = 0.55e-3
# An event at most this many seconds after a frame appears counts as simultaneous with it.
_MAX_EVENT_LATENCY = 0.015
# An event log must have events in _MIN_COVERAGE of a video, or in all but this many seconds of it.
_MAX_IDLE_SECONDS = 60
# A ratio of frame rates this close to an integer is that integer, as for 59.94 and 10 fps.
_RATE_TOLERANCE = 2e-3
_LOW_COVERAGE_MESSAGE = (
    f"The log covers less than {_MIN_COVERAGE:.0%} of the video: pass its time_unit or "
    "start_time, add rows at the first and the last frame, or trim the video."
)


class Alignment(NamedTuple):
    """The steps of one recording.

    Attributes:
        frame_indices: Each step's frame, counted in presentation order, shape (N,).
        row_indices: The last log row at each step's start, or -1 if there is none, shape (N,).
        start_rows: The first log row during each step, shape (N,).
        stop_rows: The first log row after each step, shape (N,).
        step_times: Each step's time in the video, in seconds, shape (N,).
        step_duration: Nominal seconds between steps; NaN for a video of one frame.
    """

    frame_indices: np.ndarray
    row_indices: np.ndarray
    start_rows: np.ndarray
    stop_rows: np.ndarray
    step_times: np.ndarray
    step_duration: float


def align_frames(
    frame_times: np.ndarray,
    row_times: np.ndarray,
    *,
    frame_skip: int = 1,
    fps: float | None = None,
    action_delay: float = 0.0,
    ends_with_change: bool = False,
    is_event_log: bool = False,
) -> Alignment:
    """Pair the frames of a video with the rows of its log.

    If the log has one row per frame, each frame gets its own row, despite jitter or a wrong
    frame rate. Otherwise each frame gets the last row that is not after it. Frames outside the
    log are dropped, but the last row of a change-only log lasts until the video ends. An event log
    covers the whole video.

    Args:
        frame_times: Seconds after the first frame, in any order, shape (F,).
        row_times: Seconds after the first frame, ascending, shape (R,).
        frame_skip: The duration of a step, in nominal frame intervals.
        fps: Steps per second, in place of `frame_skip`.
        action_delay: Pair a frame with the input this many seconds later.
        ends_with_change: Whether the last row's action differs from the previous row's. If it does
            not, that row marks the end of the log.
        is_event_log: Whether rows are single events, as opposed to states of the controller.

    Raises:
        ValueError: If the video and the log do not match. The message has both durations.
    """
    frame_times = np.sort(frame_times)
    log_span = _describe_span("log", row_times, "rows")
    video_span = _describe_span("video", frame_times, "frames")
    video_times = frame_times
    try:
        if is_event_log:
            log_start = -math.inf
            log_end = math.inf
            _check_event_coverage(frame_times, row_times)
        else:
            frame_times, row_times = _synchronize_clocks(frame_times, row_times)
            log_start = row_times[0]
            log_end = _find_log_end(frame_times, row_times, ends_with_change)
            _check_coverage(frame_times, row_times, log_end)
        interval = estimate_interval(frame_times)
        stride = frame_skip if fps is None else _compute_stride(fps, interval)
        frame_indices, step_times = _select_frames(frame_times, stride, is_resampled=bool(fps))
        action_times = step_times + action_delay
        is_covered = action_times >= log_start - _ROUNDING_SECONDS
        is_covered &= action_times <= log_end + _ROUNDING_SECONDS
        if not is_covered.any():
            raise ValueError(
                f"No frame is inside the log with frame_skip={frame_skip} and "
                f"action_delay={action_delay}: reduce them, or pass start_time."
            )
    except ValueError as error:
        raise ValueError(f"{log_span}, and {video_span}. {error}") from None
    latency = _ROUNDING_SECONDS
    if is_event_log:
        latency = float(np.fmin(_MAX_EVENT_LATENCY, _MAX_INDEXED_JITTER * interval))
    row_indices = row_times.searchsorted(action_times + latency, "right") - 1
    step_duration = stride * interval
    boundaries = np.r_[action_times, action_times[-1] + np.nan_to_num(step_duration, nan=math.inf)]
    boundary_rows = row_times.searchsorted(boundaries - _BOUNDARY_SECONDS)
    # Synchronization may have replaced the video's clock with the log's.
    step_times = step_times + (video_times - frame_times)[frame_indices]
    return Alignment(
        frame_indices[is_covered],
        row_indices[is_covered].clip(min=-1 if is_event_log else 0),
        boundary_rows[:-1][is_covered],
        boundary_rows[1:][is_covered],
        step_times[is_covered],
        step_duration,
    )


def _describe_span(name: str, times: np.ndarray, unit: str) -> str:
    """Return the duration, count and range of `times`, for error messages."""
    duration = times[-1] - times[0]
    return (
        f"the {name} lasts {duration:.3f} s "
        f"({len(times)} {unit} from {times[0]:.3f} to {times[-1]:.3f} s)"
    )


def estimate_interval(times: np.ndarray) -> float:
    """Return the typical interval of ascending `times`, robust to gaps and rounding, or NaN."""
    intervals = np.diff(times)
    intervals = intervals[intervals > 0]
    if not len(intervals):
        return math.nan
    median = np.quantile(intervals, 0.5, method="lower")
    return float(intervals[np.abs(intervals - median) <= median / 2].mean())


def _has_constant_rate(frame_times: np.ndarray) -> bool:
    """Return whether all frame intervals are equal, up to rounding and slight jitter."""
    interval = estimate_interval(frame_times)
    return bool((np.abs(np.diff(frame_times) - interval) <= interval / 4).all())


def _is_periodic(row_times: np.ndarray) -> bool:
    """Return whether three quarters of the intervals are within 50% of the typical one."""
    interval = estimate_interval(row_times)
    return bool(np.mean(np.abs(np.diff(row_times) - interval) <= interval / 2) >= 0.75)


def _is_polled(row_times: np.ndarray) -> bool:
    """Return whether rows follow each other closely for most of the log's duration."""
    intervals = np.diff(row_times)
    dense_duration = intervals[intervals <= _MAX_POLLING_INTERVAL + _ROUNDING_SECONDS].sum()
    return len(row_times) >= _MIN_POLLED_ROW_COUNT and bool(dense_duration >= 0.9 * intervals.sum())


def _synchronize_clocks(
    frame_times: np.ndarray, row_times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return (frame_times, row_times) in which a row written for a frame has that frame's time."""
    count = min(len(frame_times), len(row_times))
    if count < 3:
        return frame_times, row_times
    intervals = np.diff(frame_times)
    # The distance from each frame to its nearest neighbor.
    spacing = np.minimum(np.r_[intervals[0], intervals], np.r_[intervals, intervals[-1]])
    offsets = np.abs(row_times[:count] - frame_times[:count])
    if np.mean(offsets <= _MAX_INDEXED_JITTER * spacing[:count]) >= _MIN_MATCHED_FRACTION:
        if len(row_times) == len(frame_times):
            return frame_times, frame_times
        # The offset of the last shared row reveals a row or frame that is missing before it.
        if offsets[-1] <= _MAX_INDEXED_JITTER * spacing[count - 1] and _is_polled(row_times):
            surplus_times = np.maximum(row_times[count:], frame_times[-1] + spacing[-1])
            return frame_times, np.r_[frame_times[:count], surplus_times]
    if _has_rate_mismatch(frame_times, row_times):
        if len(row_times) != len(frame_times):
            raise ValueError(
                "The counts suggest one row per frame, but the rates differ: give the log exactly "
                "one row per frame, or correct time_unit or the video's frame rate."
            )
        row_interval = estimate_interval(row_times)
        if _MIN_ROW_INTERVAL < row_interval < _MAX_ROW_INTERVAL:
            frame_times = row_interval * np.arange(count)
        return frame_times, frame_times
    return frame_times, _snap_rows(frame_times, row_times)


def _has_rate_mismatch(frame_times: np.ndarray, row_times: np.ndarray) -> bool:
    """Return whether the counts suggest one row per frame, although the clocks drift apart."""
    count_difference = abs(len(row_times) - len(frame_times))
    min_count = _MIN_SIMILAR_COUNT if count_difference else _MIN_EQUAL_COUNT
    if count_difference > _MAX_COUNT_DIFFERENCE or len(frame_times) < min_count:
        return False
    count = min(len(frame_times), len(row_times))
    drift = np.ptp(row_times[:count] - frame_times[:count])
    max_drift = (_MAX_INDEXED_JITTER + 2 * count_difference) * estimate_interval(frame_times)
    # A first row at one interval is a frame number that counts from 1.
    max_start = max(1.5 * estimate_interval(row_times), _START_STOP_SECONDS)
    return bool(
        drift > max_drift
        and abs(row_times[0]) <= max_start
        and _has_constant_rate(frame_times)
        and (_is_periodic(row_times) or (not count_difference and _is_polled(row_times)))
    )


def _snap_rows(frame_times: np.ndarray, row_times: np.ndarray) -> np.ndarray:
    """Return `row_times`, moved to the nearest frames if the log was written once per frame."""
    interval = estimate_interval(frame_times)
    if not math.isclose(estimate_interval(row_times), interval, rel_tol=0.1):
        return row_times
    midpoints = (frame_times[:-1] + frame_times[1:]) / 2
    nearest_times = frame_times[midpoints.searchsorted(row_times)]
    is_near = np.abs(row_times - nearest_times) <= _MAX_NEAREST_JITTER * interval
    # A per-frame log has a steady latency, whereas an independent clock has every phase.
    offsets = (row_times - nearest_times)[is_near]
    if len(offsets) < _MIN_EQUAL_COUNT or np.ptp(np.quantile(offsets, [0.1, 0.9])) > interval / 2:
        return row_times
    return np.where(is_near, nearest_times, row_times)


def _find_log_end(frame_times: np.ndarray, row_times: np.ndarray, ends_with_change: bool) -> float:
    """Return the time until which the last row is valid."""
    remaining_duration = frame_times[-1] - row_times[-1]
    if not ends_with_change or _is_polled(row_times) or remaining_duration <= _START_STOP_SECONDS:
        return float(row_times[-1])
    if remaining_duration > _MAX_HOLD_RATIO * np.diff(row_times).max():
        raise ValueError(
            f"The log ends {remaining_duration:.3f} s before the video: check time_unit and "
            "start_time, or add a row at the time when the recording ends."
        )
    return float(frame_times[-1])


def _check_overlap(video_duration: float, log_start: float, log_end: float) -> None:
    """Raise ValueError if the log is outside the video, or far longer."""
    if log_start < -_START_STOP_SECONDS:
        max_log_end = log_start + _MAX_SESSION_RATIO * max(video_duration, 0.1)
    else:
        # The logger may run on for the video's duration, but for at most 10 s plus a tenth of it.
        overrun = min(video_duration + _START_STOP_SECONDS, 10 + video_duration / 10)
        max_log_end = video_duration + max(overrun, 1)
    if log_start > video_duration + _ROUNDING_SECONDS or log_end < -_ROUNDING_SECONDS:
        raise ValueError("They do not overlap: pass the log's start_time or time_unit.")
    if log_end > max_log_end:
        raise ValueError(
            "The log is too long: pass its time_unit or start_time, or check the video's frame "
            "rate. If the video is truncated, delete the rows after its end."
        )


def _check_event_coverage(frame_times: np.ndarray, row_times: np.ndarray) -> None:
    """Raise ValueError unless the events belong to the video, allowing for idle time."""
    video_duration = frame_times[-1]
    _check_overlap(video_duration, row_times[0], row_times[-1])
    overlap = min(row_times[-1], video_duration) - max(row_times[0], 0)
    if overlap < min(_MIN_COVERAGE * video_duration, video_duration - _MAX_IDLE_SECONDS):
        raise ValueError(_LOW_COVERAGE_MESSAGE)


def _check_coverage(frame_times: np.ndarray, row_times: np.ndarray, log_end: float) -> None:
    """Raise ValueError unless the log and the video span about the same time."""
    video_duration = frame_times[-1]
    log_start = row_times[0]
    _check_overlap(video_duration, log_start, log_end)
    is_sparse = len(row_times) < _MIN_UNBIASED_ROW_COUNT and not _is_polled(row_times)
    if is_sparse and log_start > max(video_duration / 10, _START_STOP_SECONDS):
        raise ValueError(
            f"The input before {log_start:.3f} s is unknown: add a row with the state at the "
            "first frame, or pass start_time."
        )
    if min(log_end, video_duration) - max(log_start, 0) < _MIN_COVERAGE * video_duration:
        raise ValueError(_LOW_COVERAGE_MESSAGE)


def _compute_stride(fps: float, interval: float) -> float:
    """Return the duration of a step in frame intervals, or raise ValueError if it is under 1."""
    if math.isnan(interval):
        return 1
    stride = 1 / (fps * interval)
    if stride * MAX_STEP_RATE_RATIO < 1:
        raise ValueError(f"fps={fps} exceeds the video's {1 / interval:.4g} fps: reduce it.")
    return round(stride) if math.isclose(stride, round(stride), rel_tol=_RATE_TOLERANCE) else stride


def _select_frames(
    frame_times: np.ndarray, stride: float, *, is_resampled: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame index and the time of each step, both of shape (N,).

    Args:
        frame_times: Ascending, shape (F,).
        stride: The duration of a step, in nominal frame intervals.
        is_resampled: Whether a `stride` of 1 means equal steps too, and not every frame.
    """
    interval = estimate_interval(frame_times)
    keeps_all_frames = math.isnan(interval) or (stride == 1 and not is_resampled)
    if keeps_all_frames or (stride % 1 == 0 and _has_constant_rate(frame_times)):
        frame_indices = np.arange(0, len(frame_times), int(stride))
        return frame_indices, frame_times[frame_indices]
    step_duration = stride * interval
    if frame_times[-1] > _MAX_HOLD_RATIO * step_duration * len(frame_times):
        raise ValueError(
            f"Most steps of {step_duration:.3f} s would fall between frames: raise frame_skip, "
            "reduce fps, or re-encode the video at a constant frame rate."
        )
    # At a variable frame rate, each step takes the frame that is displayed at its time.
    step_times = np.arange(0, frame_times[-1] + interval / 2, step_duration)
    frame_indices = frame_times.searchsorted(step_times + interval / 2) - 1
    is_current = step_times - frame_times[frame_indices] <= interval / 2
    return frame_indices, np.where(is_current, frame_times[frame_indices], step_times)
