"""The representation of an input log that all log formats share."""

import re
from typing import NamedTuple

import numpy as np

_RELATIVE_PATTERN = re.compile(
    r"(^|[\W_]|mouse)(d[xyz]|rel[\W_]?[xyz]|[xyz][\W_]?rel)($|[\W_])"
    r"|delta[\W_]*[xyz]|[xyz][\W_]*delta|mouse.*(delta|movement)|^movement[xy]$|scroll"
    r"|(mouse|rel)[\W_]*h?wheel"
)


class Track(NamedTuple):
    """The N values that a log has for one control.

    Attributes:
        name: The control's name, as the log spells it.
        row_indices: The log's rows that hold the values, ascending, shape (N,).
        values: Shape (N,).
    """

    name: str
    row_indices: np.ndarray
    values: np.ndarray


class InputLog(NamedTuple):
    """The R rows of an input log.

    Attributes:
        times: Each row's time in seconds, shape (R,). It decreases only where `clock_ids` changes.
        tracks: The controls, by normalized name.
        episode_ids: Integers that change where a new episode starts, shape (R,).
        clock_ids: The number of times that the clock has restarted up to each row, shape (R,).
        is_event_log: Whether rows are single events, as opposed to states of the controller.
        has_fixed_controls: Whether the log lists its controls, and not only those that were used.
        has_local_times: Whether `times` are dates without a time zone, read as UTC.
        has_start_marker: Whether the first row marks the start of the recording by name.
    """

    times: np.ndarray
    tracks: dict[str, Track]
    episode_ids: np.ndarray
    clock_ids: np.ndarray
    is_event_log: bool = False
    has_fixed_controls: bool = True
    has_local_times: bool = False
    has_start_marker: bool = False

    @property
    def ends_with_change(self) -> bool:
        """Whether the last row's action differs from that of the previous row."""
        return len(self.times) > 1 and any(
            track.values[-1] != (track.values[-2] if len(track.values) > 1 else 0)
            for track in self.tracks.values()
            if len(self.times) - 1 in track.row_indices[-1:]
        )


def make_track(name: str, values: np.ndarray) -> Track:
    """Return the track of (R,) `values`, in which NaN marks a row without a value."""
    row_indices = np.flatnonzero(~np.isnan(values))
    return Track(name, row_indices, values[row_indices])


def is_relative_name(name: str) -> bool:
    """Return whether a normalized name, such as "mouse_dx" or "rel_x", denotes a displacement."""
    return bool(_RELATIVE_PATTERN.search(name))
