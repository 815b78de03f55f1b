"""Parser for CSV logs of controller input, whose rows are states of the controller or events."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from scil_imitation.data.readers import event_log, log_times
from scil_imitation.data.readers.cells import Cells
from scil_imitation.data.readers.tables import normalize_column_name
from scil_imitation.data.readers.tracks import InputLog, Track, is_relative_name, make_track
from scil_imitation.space_utils.spaces import ROOT_KEY, join_names

Columns = str | Sequence[str] | Mapping[str, "Columns"] | Mapping[int, "Columns"]

_EPISODE_COLUMN = "episode"
_KEY_LIST_COLUMN_PATTERN = re.compile(r"((pressed|held|mouse)[ _]?)?(keys|buttons)([ _]?\w+)?")


class LogOptions(NamedTuple):
    """The options of `video.read_recordings` that apply to parsing.

    `control_names` holds the normalized names in `columns`, or is empty for all controls.
    """

    control_names: Sequence[str] = ()
    time_column: str | None = None
    time_unit: str | None = None
    control_column: str | None = None
    value_column: str | None = None
    blank: Literal["hold", "zero"] | None = None


def read_log(path: Path, options: LogOptions) -> InputLog:
    """Parse the log at `path`.

    Raises:
        ValueError: If the header or a row is invalid. The message names the file and the line.
    """
    time_name, control_name, value_name = (
        name and normalize_column_name(name)
        for name in (options.time_column, options.control_column, options.value_column)
    )
    if time_name:
        cells = Cells(path, lambda name: name == time_name, f"the column {options.time_column!r}")
    else:
        cells = Cells(path, log_times.is_time_column, "a time column (see time_column=)")
        time_name = log_times.find_time_column(cells)
    names = [name for name in cells.header if name not in ("", time_name, _EPISODE_COLUMN)]
    times = log_times.parse_times(cells, time_name, options.time_unit)
    episode_ids = _read_episode_ids(cells)
    event_columns = None
    if control_name or not options.control_names or not set(options.control_names) <= set(names):
        distinct_names = [name for name in names if names.count(name) == 1]
        event_columns = event_log.find_event_columns(
            cells, distinct_names, control_name, value_name
        )
    if event_columns:
        tracks = event_log.read_tracks(cells, event_columns)
        has_fixed_controls = False
    else:
        tracks, has_fixed_controls = _read_state_tracks(cells, names, options)
    try:
        cells.number_parser.check_decimal_separator()
    except ValueError as error:
        raise ValueError(f"{path}: {error}.") from None
    log = InputLog(
        times,
        tracks,
        episode_ids,
        clock_ids=log_times.find_clock_restarts(times, episode_ids).cumsum(),
        is_event_log=bool(event_columns),
        has_fixed_controls=has_fixed_controls,
        has_local_times=log_times.has_local_times(cells, time_name),
        has_start_marker=bool(event_columns and event_log.starts_with_marker(cells, event_columns)),
    )
    (unordered_rows,) = np.nonzero((np.diff(times) < 0) & (np.diff(log.clock_ids) == 0))
    if not len(unordered_rows):
        return log
    if event_columns:
        # Each device's listener may write from its own thread.
        return _sort_rows(log)
    row_index = int(unordered_rows[0]) + 1
    cell = cells.get_column(time_name).iloc[row_index]
    raise cells.make_error(row_index, f"the {time_name} {cell!r} is before the previous row")


def flatten_columns(columns: Columns) -> dict[str, list[str]]:
    """Return the column names of each action key. Nested keys are joined, as in "move/x"."""
    if isinstance(columns, Mapping):
        return {
            join_names(key, subkey): names
            for key, nested_columns in columns.items()
            for subkey, names in flatten_columns(nested_columns).items()
        }
    names = [columns] if isinstance(columns, str) else columns
    return {ROOT_KEY: [normalize_column_name(name) for name in names]}


def _read_episode_ids(cells: Cells) -> np.ndarray:
    """Return (R,) codes of the episode column. A blank cell continues the episode."""
    if _EPISODE_COLUMN not in cells.header:
        return np.zeros(len(cells), int)
    labels = cells.get_column(_EPISODE_COLUMN)
    return pd.factorize(labels.where(labels != "").ffill())[0]


def _read_state_tracks(
    cells: Cells, names: list[str], options: LogOptions
) -> tuple[dict[str, Track], bool]:
    """Return the tracks of a log with a column for each control, and whether it lists them all."""
    list_names = [name for name in names if _is_key_list(cells, name)]
    tracks: dict[str, Track] = {}
    for name in list_names:
        tracks |= _read_key_list(cells, name)
    selected_names = list(options.control_names) or names
    if list_names:
        selected_names = [name for name in selected_names if name in set(names) - {*list_names}]
    for name in selected_names:
        tracks[name] = _read_state_track(cells, name, options.blank)
    return tracks, not list_names


def _is_key_list(cells: Cells, name: str) -> bool:
    if not _KEY_LIST_COLUMN_PATTERN.fullmatch(name):
        return False
    column = cells.get_column(name).str.lower()
    has_words = column.str.contains("[a-z]") & ~column.isin(["true", "false"])
    return bool(has_words.any() or (column == "").all())


def _read_key_list(cells: Cells, name: str) -> dict[str, Track]:
    """Return a track for each key in a column of the keys that are held, such as "w+space"."""
    codes, distinct_cells = pd.factorize(cells.get_column(name))
    key_lists = [re.findall(r"""[^\s+|,;\[\]{}'"]+""", cell) for cell in distinct_cells]
    prefix = "mouse_" if "mouse" in name else ""
    spellings = {key.lower(): prefix + key for keys in key_lists for key in keys}
    tracks = {}
    for key, spelling in spellings.items():
        is_held = np.array([key in map(str.lower, keys) for keys in key_lists], float)
        tracks[spelling.lower()] = make_track(spelling, is_held[codes])
    return tracks


def _read_state_track(cells: Cells, name: str, blank: str | None) -> Track:
    def parse_value(cell: str) -> float:
        state = event_log.parse_state(cell)
        return cells.number_parser.parse_cell(name, cell) if math.isnan(state) else state

    try:
        values = cells.parse_column(name, parse_value)
    except ValueError as error:
        raise ValueError(
            f"{error} Correct it, omit its column from columns=[...], or pass control_column and "
            "value_column for a log of events."
        ) from None
    is_short = cells.field_counts <= cells.header.index(name)
    if is_short.any():
        row_index = int(is_short.argmax())
        raise cells.make_error(
            row_index,
            f"the row has {cells.field_counts[row_index]} fields, but the header has "
            f"{len(cells.header)}",
        )
    is_blank = np.isnan(values)
    is_never_released = is_blank.any() and set(np.unique(values[~is_blank])) == {1}
    if blank is None and is_never_released and not is_relative_name(name):
        if (~is_blank).sum() == 1 and is_blank[-1]:
            raise cells.make_error(
                int(is_blank.argmin()),
                f"the blank cells below the only {name} could mean held or released: pass "
                "blank='hold' or blank='zero'",
            )
        # The logger marks the rows in which a button is down, and writes nothing in the others.
        blank = "zero"
    return make_track(cells.spellings[name], np.nan_to_num(values) if blank == "zero" else values)


def _sort_rows(log: InputLog) -> InputLog:
    """Return `log` with the rows of each clock in time order."""
    order = np.lexsort([log.times, log.clock_ids])
    new_indices = order.argsort()
    tracks = {}
    for key, track in log.tracks.items():
        row_indices = new_indices[track.row_indices]
        track_order = row_indices.argsort(kind="stable")
        tracks[key] = Track(track.name, row_indices[track_order], track.values[track_order])
    return log._replace(times=log.times[order], tracks=tracks, episode_ids=log.episode_ids[order])
