"""Computation of each step's action from the tracks of an input log."""

import re
from collections.abc import Collection

import numpy as np

from scil_imitation.data.readers.alignment import Alignment
from scil_imitation.data.readers.tracks import InputLog, Track, is_relative_name
from scil_imitation.space_utils.controls import infer_control

_MOUSE_PATTERN = re.compile(r"mouse.*[xy]$|^move_[xy]$")
# An unsigned stick rests within this fraction of its range from the middle.
_CENTER_TOLERANCE = 0.05


def is_relative(name: str, relative_names: Collection[str] | None) -> bool:
    """Return whether a control is a displacement: by `relative_names`, or else by its name."""
    return is_relative_name(name) if relative_names is None else name in relative_names


def sample_control(
    log: InputLog,
    name: str,
    alignment: Alignment,
    clock_ids: np.ndarray,
    relative_names: Collection[str] | None,
) -> np.ndarray:
    """Return a control's value at each of N steps.

    A relative control is summed over the step. Any other has its value at the step's start, except
    that a press that no step's start would see counts for the step in which it begins.

    Args:
        log: The input log. A control that it lacks is 0.
        name: The control's normalized name.
        alignment: The log's rows for each step.
        clock_ids: The value of `log.clock_ids` that each step belongs to, shape (N,).
        relative_names: The relative controls, or None to identify them by name.

    Raises:
        ValueError: If a mouse coordinate could be a position or a displacement.
    """
    track = log.tracks.get(name)
    if track is None or not len(track.values):
        return np.zeros(len(clock_ids))
    if is_relative(name, relative_names):
        sums = np.r_[0, track.values.cumsum()]
        starts = track.row_indices.searchsorted(alignment.start_rows)
        stops = track.row_indices.searchsorted(alignment.stop_rows)
        # A difference of cumulative sums has a rounding error, which a single value must not get.
        return np.where(stops - starts == 1, track.values[stops - 1], sums[stops] - sums[starts])
    if relative_names is None and _MOUSE_PATTERN.search(name):
        _require_position(track, log, alignment)
    indices = track.row_indices.searchsorted(alignment.row_indices, "right") - 1
    is_known = (indices >= 0) & (log.clock_ids[track.row_indices[indices]] == clock_ids)
    values = np.where(is_known, track.values[indices], _estimate_rest_value(track))
    if np.isin(track.values, [-1, 0, 1]).all():
        _add_taps(values, track, indices, alignment)
    return values


def _require_position(track: Track, log: InputLog, alignment: Alignment) -> None:
    """Raise ValueError for signed mouse counts, unless summing them would change nothing."""
    is_signed = track.values.min() < 0 < track.values.max()
    is_integer = (track.values == track.values.round()).all()
    has_row_per_step = (alignment.stop_rows - alignment.start_rows == 1).all()
    if is_signed and (log.is_event_log or (is_integer and not has_row_per_step)):
        raise ValueError(
            f"{track.name} has both signs, so it could be a position or a displacement: list the "
            f"displacements, as in relative=[{track.name!r}], or pass relative=[] for none."
        )


def _estimate_rest_value(track: Track) -> float:
    """Return a control's value before its first row: 0, or the center of an unsigned stick."""
    control = infer_control(track.name, track.values)
    if control.kind != "continuous" or not control.is_integer or control.low or not control.high:
        return 0.0
    last_value = float(track.values[-1])
    return last_value if abs(last_value / control.high - 0.5) <= _CENTER_TOLERANCE else 0.0


def _add_taps(
    values: np.ndarray, track: Track, sampled_indices: np.ndarray, alignment: Alignment
) -> None:
    """Write to `values` the presses that contain none of the track's `sampled_indices`."""
    is_run_start = np.diff(track.values, prepend=np.nan) != 0
    run_ids = is_run_start.cumsum()
    is_sampled = np.isin(run_ids, run_ids[sampled_indices[sampled_indices >= 0]])
    # The last run is never released, so it is not a tap.
    is_tap = is_run_start & (track.values != 0) & ~is_sampled & (run_ids < run_ids[-1])
    tap_rows = track.row_indices[is_tap]
    steps = alignment.start_rows.searchsorted(tap_rows, "right") - 1
    is_kept = (steps >= 0) & (tap_rows < alignment.stop_rows[steps]) & (values[steps] == 0)
    values[steps[is_kept]] = track.values[is_tap][is_kept]
