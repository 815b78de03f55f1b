"""Reader for gameplay videos with logs of the controller input."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from scil_imitation.data.builder import DemonstrationsBuilder
from scil_imitation.data.demonstrations import Demonstrations
from scil_imitation.data.metadata import Metadata
from scil_imitation.data.preprocessing import MAX_STEP_RATE_RATIO, Crop, Preprocessing, Size
from scil_imitation.data.readers import input_log, vpt
from scil_imitation.data.readers.alignment import Alignment, align_frames
from scil_imitation.data.readers.clocks import StartTime, convert_times
from scil_imitation.data.readers.exclusions import TimeRanges, find_gaps, parse_ranges, split_steps
from scil_imitation.data.readers.log_times import SECONDS_PER_UNIT
from scil_imitation.data.readers.recordings import Recording, resolve_per_file
from scil_imitation.data.readers.step_actions import is_relative, sample_control
from scil_imitation.data.readers.tracks import InputLog
from scil_imitation.data.readers.video_decoding import VideoIndex, decode_frames, index_video
from scil_imitation.space_utils.action_arrays import to_structured_array
from scil_imitation.space_utils.action_columns import ActionColumns
from scil_imitation.space_utils.controls import infer_control
from scil_imitation.space_utils.spaces import ROOT_KEY
from scil_imitation.utils.argument_checks import (
    require_between,
    require_choice,
    require_count,
    require_positive,
)


class _Steps(NamedTuple):
    """The N steps of one recording, before its frames are decoded.

    Attributes:
        video: The video.
        frame_indices: Each step's frame, shape (N,).
        episode_ids: Integers that change where a new episode starts, shape (N,).
        values: Each control's value at each step, by normalized name, shape (N,).
        spellings: The names of the log's controls as it spells them, by normalized name.
        has_fixed_controls: Whether the log lists its controls, and not only those that were used.
        step_duration: Nominal seconds between steps; NaN for a video of one frame.
    """

    video: VideoIndex
    frame_indices: np.ndarray
    episode_ids: np.ndarray
    values: dict[str, np.ndarray]
    spellings: dict[str, str]
    has_fixed_controls: bool
    step_duration: float


def read_recordings(
    recordings: Sequence[Recording],
    *,
    columns: input_log.Columns | None = None,
    allow_unused_columns: bool = False,
    size: Size = (84, 84),
    crop: Crop | None = None,
    grayscale: bool = False,
    fps: float | None = None,
    frame_skip: int = 1,
    exclude: TimeRanges | Mapping[str, TimeRanges] = (),
    action_delay: float = 0.0,
    relative: str | Sequence[str] | None = None,
    blank: Literal["hold", "zero"] | None = None,
    control_column: str | None = None,
    value_column: str | None = None,
    time_column: str | None = None,
    time_unit: str | None = None,
    start_time: StartTime | Mapping[str, StartTime] | None = None,
    episode_starts: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
    progress_bar: bool = True,
) -> Demonstrations:
    """Decode the videos, and pair their frames with the input as `align_frames` describes.

    `exclude`, `start_time` and `episode_starts` may also be dicts by file name.

    Args:
        recordings: The result of `find_recordings`.
        columns: The controls of the action, in order; or a dict of those for each action key.
            By default, all columns but the time and `episode`, or the controls that an event log
            uses. Controls that name the keys of a Dict action space are assigned to those keys.
        allow_unused_columns: Whether `columns` may have controls that no event log contains, such
            as a key that was never pressed. They are 0 at every step.
        size: The height and width to resize frames to.
        crop: The (top, left, height, width) to keep of each frame, before resizing.
        grayscale: Whether to convert frames to one channel.
        fps: Steps per second. By default, the frame rate divided by `frame_skip`.
        frame_skip: Keep one frame in this many; at a variable frame rate, one in this many
            nominal frame intervals.
        exclude: (start, end) ranges to omit, in seconds of the video. Each ends an episode.
        action_delay: Pair a frame with the input this many seconds later, to compensate for
            reaction time.
        relative: The controls to sum over each step. By default, those named like "mouse_dx".
        blank: Whether a blank cell repeats the previous value or is 0. By default it repeats,
            except in a column whose other cells are all 1.
        control_column: The column of an event log that names the control.
        value_column: The column of an event log that holds the value or the state.
        time_column: The name of the time column, if it is not a usual one such as time.
        time_unit: "s", "ms", "us" or "ns"; by default, the one in the column's name, or the one
            that gives epoch times, or seconds.
        start_time: The log's time at the video's first frame: seconds, a date, "first_row" or
            "creation_time". By default 0, or for epoch times whichever the files determine.
        episode_starts: For a log whose clock restarts, the video time of each start, in seconds.
        progress_bar: Whether to show the progress of decoding.

    Returns:
        Demonstrations with uint8 observations of shape (*size, 3), or (*size, 1) if `grayscale`.

    Raises:
        ValueError: If an option is out of range, a file is invalid, a log does not match its
            video, or the recordings differ in their columns or step duration.
    """
    preprocessing = Preprocessing(size=() if size is None else size, crop=crop, grayscale=grayscale)
    require_count("frame_skip", frame_skip)
    if fps is not None:
        require_positive("fps", fps)
        if frame_skip != 1:
            raise ValueError(f"fps={fps} and frame_skip={frame_skip} conflict: pass only one.")
    require_between("action_delay", action_delay, -10, 10)
    if time_unit is not None:
        require_choice("time_unit", time_unit, list(SECONDS_PER_UNIT))
    if blank is not None:
        require_choice("blank", blank, ["hold", "zero"])
    names_by_key = input_log.flatten_columns(columns or [])
    selected_names = [name for names in names_by_key.values() for name in names]
    relative_names = None if relative is None else input_log.flatten_columns(relative)[ROOT_KEY]
    log_options = input_log.LogOptions(
        selected_names, time_column, time_unit, control_column, value_column, blank
    )
    exclusions = [
        parse_ranges(ranges) for ranges in resolve_per_file("exclude", exclude, recordings)
    ]
    start_times = resolve_per_file("start_time", start_time, recordings)
    clock_starts = resolve_per_file("episode_starts", episode_starts, recordings)
    # Every recording is checked before any is decoded, so that an error loses no work.
    all_steps = []
    for index, recording in enumerate(recordings):
        log, video = _open_recording(recording, log_options)
        try:
            row_times, starts = convert_times(log, video, start_times[index], clock_starts[index])
            alignment = align_frames(
                video.frame_times,
                row_times,
                frame_skip=frame_skip,
                fps=fps,
                action_delay=action_delay,
                ends_with_change=log.ends_with_change,
                is_event_log=log.is_event_log,
            )
            ranges = np.r_[exclusions[index], find_gaps(log, row_times) - action_delay]
            steps = _sample_steps(
                video, log, alignment, starts - action_delay, ranges, relative_names
            )
        except ValueError as error:
            raise ValueError(f"{recording.log} does not match {recording.video}: {error}") from None
        all_steps.append(steps)
    _require_effective_exclusions(exclude, exclusions, all_steps)
    spellings = {key: name for steps in all_steps[::-1] for key, name in steps.spellings.items()}
    if allow_unused_columns:
        spellings = {name: name for name in selected_names} | spellings
    _require_known_controls("columns", selected_names, spellings)
    if not columns:
        _require_known_controls("relative", relative_names or [], spellings)
        names_by_key = {ROOT_KEY: _list_default_controls(recordings, all_steps)}
    if not names_by_key or not all(names_by_key.values()):
        raise ValueError(f"{recordings[0].log}: there are no action columns.")
    controls = tuple(
        infer_control(
            spellings[name],
            np.concatenate([_get_values(steps, name) for steps in all_steps]),
            is_relative=is_relative(name, relative_names),
            part=key,
        )
        for key, names in names_by_key.items()
        for name in names
    )
    preprocessing = dataclasses.replace(
        preprocessing,
        source_size=_find_source_size(all_steps, crop),
        step_rate=float(fps) if fps else _find_step_rate(all_steps, frame_skip),
        controls=controls,
    )
    builder = DemonstrationsBuilder()
    step_count = sum(len(steps.frame_indices) for steps in all_steps)
    with tqdm(total=step_count, desc="Decoding", unit="frame", disable=not progress_bar) as bar:
        for steps in all_steps:
            _collect_episodes(builder, steps, names_by_key, preprocessing, bar)
    action_columns = None
    if not isinstance(columns, Mapping):
        action_columns = ActionColumns(names_by_key[ROOT_KEY], bool(columns))
    metadata = Metadata(action_columns=action_columns, preprocessing=preprocessing)
    return Demonstrations.from_columns(*builder.build(), metadata=metadata)


def _open_recording(
    recording: Recording, options: input_log.LogOptions
) -> tuple[InputLog, VideoIndex]:
    if recording.log.suffix.lower() == vpt.SUFFIX:
        video = index_video(recording.video)
        return vpt.read_log(recording.log, video.frame_times), video
    return input_log.read_log(recording.log, options), index_video(recording.video)


def _sample_steps(
    video: VideoIndex,
    log: InputLog,
    alignment: Alignment,
    clock_starts: np.ndarray,
    excluded_ranges: np.ndarray,
    relative_names: Collection[str] | None,
) -> _Steps:
    """Return the steps outside the (K, 2) `excluded_ranges`, with the values of all controls."""
    row_indices = alignment.row_indices.clip(min=0)
    if log.is_event_log and len(clock_starts) > 1:
        # An episode begins with its clock, which is before its first event.
        margin = np.nan_to_num(alignment.step_duration) / 100
        clock_ids = clock_starts.searchsorted(alignment.step_times + margin).clip(min=1) - 1
        row_indices = np.maximum(row_indices, log.clock_ids.searchsorted(clock_ids))
    clock_ids = log.clock_ids[row_indices]
    is_kept, episode_ids = split_steps(
        alignment.step_times, excluded_ranges, [log.episode_ids[row_indices], clock_ids]
    )
    values = {
        name: sample_control(log, name, alignment, clock_ids, relative_names)[is_kept]
        for name in log.tracks
    }
    return _Steps(
        video,
        alignment.frame_indices[is_kept],
        episode_ids,
        values,
        {name: track.name for name, track in log.tracks.items()},
        log.has_fixed_controls,
        alignment.step_duration,
    )


def _get_values(steps: _Steps, name: str) -> np.ndarray:
    """Return a control's (N,) values, which are 0 if this recording never uses it."""
    return steps.values.get(name, np.zeros(len(steps.frame_indices)))


def _require_effective_exclusions(
    exclude: object, exclusions: list[np.ndarray], all_steps: list[_Steps]
) -> None:
    """Raise ValueError if the ranges omit every step, or one starts after all videos have ended."""
    duration = max(steps.video.frame_times[-1] for steps in all_steps)
    if not any(len(steps.frame_indices) for steps in all_steps):
        raise ValueError(f"exclude={exclude!r} leaves no steps: shorten the ranges.")
    if (np.concatenate(exclusions)[:, 0] > duration + 1).any():
        raise ValueError(
            f"exclude={exclude!r} has a range after the longest video's {duration:.3f} s: pass "
            "seconds since the first frame."
        )


def _require_known_controls(option: str, names: Sequence[str], known: Collection[str]) -> None:
    unknown_names = [name for name in names if name not in known]
    if unknown_names:
        raise ValueError(
            f"{option} has {unknown_names}, which no log contains: choose from {sorted(known)}."
        )


def _list_default_controls(recordings: Sequence[Recording], all_steps: list[_Steps]) -> list[str]:
    """Return the columns that all logs share, or the sorted controls that any step uses."""
    if not any(steps.has_fixed_controls for steps in all_steps):
        return sorted(
            {name for steps in all_steps for name, values in steps.values.items() if values.any()}
        )
    names = list(all_steps[0].values)
    for recording, steps in zip(recordings, all_steps, strict=True):
        if list(steps.values) != names:
            raise ValueError(
                f"{recording.log} has the columns {list(steps.values)}, but {recordings[0].log} "
                f"has {names}: pass columns=[...]."
            )
    return names


def _find_source_size(all_steps: list[_Steps], crop: Crop | None) -> Size | None:
    """Return the size of all videos, or None if they differ, which `crop` does not allow."""
    paths_by_size = {steps.video.frame_size: str(steps.video.path) for steps in all_steps}
    if len(paths_by_size) == 1:
        return all_steps[0].video.frame_size
    if crop is not None:
        raise ValueError(
            f"crop={crop} is in pixels, but the videos differ in (height, width), {paths_by_size}: "
            "re-encode them at one resolution."
        )
    return None


def _find_step_rate(all_steps: list[_Steps], frame_skip: int) -> float | None:
    """Return the steps per second, or raise ValueError if the recordings differ in them."""
    durations = {
        steps.video.path: steps.step_duration
        for steps in all_steps
        if not math.isnan(steps.step_duration)
    }
    if not durations:
        return None
    fastest = min(durations, key=durations.__getitem__)
    slowest = max(durations, key=durations.__getitem__)
    if durations[slowest] > MAX_STEP_RATE_RATIO * durations[fastest]:
        raise ValueError(
            f"With frame_skip={frame_skip}, a step lasts {durations[fastest]:.3f} s in {fastest} "
            f"({frame_skip / durations[fastest]:.4g} fps) but {durations[slowest]:.3f} s in "
            f"{slowest} ({frame_skip / durations[slowest]:.4g} fps): pass fps, which gives all "
            "videos equal steps."
        )
    return round(1 / float(np.mean(list(durations.values()))), 2)


def _collect_episodes(
    builder: DemonstrationsBuilder,
    steps: _Steps,
    names_by_key: dict[str, list[str]],
    preprocessing: Preprocessing,
    progress_bar: tqdm,
) -> None:
    """Decode the frames of one recording, and add its episodes to `builder`."""
    actions = to_structured_array(
        {
            key: np.column_stack([_get_values(steps, name) for name in names])
            for key, names in names_by_key.items()
        }
    )
    frames = decode_frames(steps.video, steps.frame_indices)
    for _, episode_frames in itertools.groupby(frames, lambda item: steps.episode_ids[item[0]]):
        step_indices = []
        for step_index, raw_frame in episode_frames:
            step_indices.append(step_index)
            frame = preprocessing.process_frame(raw_frame)
            builder.add_observations({ROOT_KEY: frame[None]})
            progress_bar.update()
        builder.add_observations({ROOT_KEY: frame[None]})
        builder.end_episode(actions[step_indices], terminal=False)
