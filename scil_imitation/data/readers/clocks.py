"""Conversion of a log's times to seconds after the first frame of its video."""

import datetime
import math
import numbers
from collections.abc import Sequence

import numpy as np
import pandas as pd

from scil_imitation.data.readers import log_times
from scil_imitation.data.readers.alignment import estimate_interval
from scil_imitation.data.readers.tracks import InputLog
from scil_imitation.data.readers.video_decoding import VideoIndex

StartTime = float | str | datetime.datetime

# If the durations of a log and a video differ by at most this many seconds, they start together...
_MAX_DURATION_DIFFERENCE = 0.25
# ...or by this many, if the log's first row is an event that could have happened at any time.
_MAX_EVENT_DURATION_DIFFERENCE = 0.1
_TIME_ZONE_STEP_SECONDS = 900


def convert_times(
    log: InputLog,
    video: VideoIndex,
    start_time: StartTime | None,
    episode_starts: Sequence[float] | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the video time of each row, shape (R,), and of the start of each clock, shape (C,).

    Raises:
        ValueError: If an argument is invalid, or is None although the files do not determine it.
    """
    if log.clock_ids[-1] == 0 and episode_starts is None:
        return log.times - _resolve_start_time(log, video, start_time), np.array([-np.inf])
    if episode_starts is None:
        offsets = _concatenate_clocks(log, video) - _resolve_start_time(log, video, start_time)
    else:
        offsets = np.array(episode_starts, float)
        if offsets.shape != (log.clock_ids[-1] + 1,) or not np.isfinite(offsets).all():
            raise ValueError(
                f"episode_starts={episode_starts!r} is not valid: pass the video time of each of "
                f"the {log.clock_ids[-1] + 1} starts of the log's clock."
            )
    times = log.times + offsets[log.clock_ids]
    if (np.diff(times) < 0).any():
        raise ValueError(f"With episode_starts={episode_starts!r}, episodes overlap: correct it.")
    return times, offsets


def _concatenate_clocks(log: InputLog, video: VideoIndex) -> np.ndarray:
    """Return the offset of each clock if the episodes fill the video, or raise ValueError."""
    first_rows = np.flatnonzero(np.diff(log.clock_ids)) + 1
    durations = log.times[first_rows - 1]
    if not log.is_event_log:
        durations = durations + np.nan_to_num(estimate_interval(log.times)) - log.times[first_rows]
    offsets = np.r_[0, durations.cumsum()]
    log_end = offsets[-1] + log.times[-1]
    video_end = video.frame_times[-1]
    has_row_per_frame = not log.is_event_log and len(log.times) == len(video.timestamps)
    if not has_row_per_frame and abs(log_end - video_end) > _MAX_DURATION_DIFFERENCE:
        raise ValueError(
            f"The log's clock starts {len(offsets)} times, and its episodes last {log_end:.3f} s "
            f"of the video's {video_end:.3f} s: pass episode_starts=[...], the video time at "
            "which each clock reads 0."
        )
    return offsets


def _resolve_start_time(log: InputLog, video: VideoIndex, start_time: StartTime | None) -> float:
    """Return the log's time at the first frame, in seconds."""
    is_epoch = log_times.is_epoch_time(log.times[0])
    if start_time is None:
        return _infer_start_time(log, video) if is_epoch else 0.0
    if start_time == "first_row":
        return float(log.times[0])
    seconds = math.nan
    if start_time == "creation_time":
        seconds = _get_creation_time(log, video)
    elif isinstance(start_time, str | datetime.datetime):
        seconds = _parse_date(str(start_time))
    elif isinstance(start_time, numbers.Real | float):
        unit = log_times.infer_seconds_per_unit(float(start_time)) if is_epoch else 1
        seconds = float(start_time) * unit
    if not math.isfinite(seconds):
        raise ValueError(
            f"start_time={start_time!r} is not valid: pass a finite number, an ISO 8601 date, "
            "'first_row', or 'creation_time' for a video with that tag."
        )
    return seconds


def _parse_date(text: str) -> float:
    return float(log_times.parse_dates(pd.Series([text]))[0])


def _get_creation_time(log: InputLog, video: VideoIndex) -> float:
    """Return the container's creation time in the log's time zone, or NaN."""
    seconds = _parse_date(video.creation_time)
    if log.has_local_times:
        step_count = np.round((log.times[0] - seconds) / _TIME_ZONE_STEP_SECONDS)
        seconds += step_count * _TIME_ZONE_STEP_SECONDS
    return seconds


def _infer_start_time(log: InputLog, video: VideoIndex) -> float:
    """Return the epoch time of the first frame, or raise ValueError if it is ambiguous."""
    first_time = float(log.times[0])
    log_duration = log.times[-1] - first_time
    video_duration = video.frame_times[-1]
    if not log.is_event_log and len(log.times) == len(video.timestamps):
        return first_time
    creation_time = _get_creation_time(log, video)
    is_overlapping = -video_duration <= creation_time - first_time <= log_duration
    # MP4 and MOV store whole seconds, which is too coarse to pair frames with input.
    if is_overlapping and creation_time % 1:
        return creation_time
    starts_with_input = log.is_event_log and any(
        track.row_indices[0] == 0 and track.values[0] != 0 for track in log.tracks.values()
    )
    tolerance = _MAX_EVENT_DURATION_DIFFERENCE if starts_with_input else _MAX_DURATION_DIFFERENCE
    shortfall = video_duration - log_duration
    is_refuted = is_overlapping and abs(first_time - creation_time) > 1 + tolerance
    if (
        not is_refuted
        and -tolerance <= shortfall
        and (shortfall <= tolerance or log.has_start_marker)
    ):
        return first_time
    tag_remedy = ""
    if is_overlapping:
        tag_remedy = f"; or 'creation_time' ({video.creation_time}), which may be a second off"
    raise ValueError(
        f"The log has epoch times and lasts {log_duration:.3f} s from {first_time:.3f}, and the "
        f"video lasts {video_duration:.3f} s from an unknown time. Pass start_time: the log's time "
        f"at the first frame, or a dict of those by file name; or 'first_row'{tag_remedy}."
    )
