"""Interpretation of logs with one event in each row, such as "w,down" or "mouse_dx,-3"."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from scil_imitation.data.readers.cells import Cells
from scil_imitation.data.readers.tables import normalize_column_name
from scil_imitation.data.readers.tracks import Track, is_relative_name

_CONTROL_COLUMN_PATTERN = re.compile(
    r"(key|control|button|input|axis|scan)?[ _]?(name|code)?|vk", re.IGNORECASE
)
# A column of numbers identifies controls only under these names. "button" may be a control itself.
_CODE_COLUMN_PATTERN = re.compile(r"(key|scan)?[ _]?code|key|vk")
_VALUE_COLUMN_PATTERN = re.compile(r"value|val|state|(is[ _]?)?(pressed|down)")
_COORDINATE_PATTERN = re.compile(r"(.*[ _.]|mouse)?[xyz]")
_STATE_PATTERN = re.compile(
    r"(?:(?:key|mouse|button|btn|on)[ _.-]?)*"
    r"(?:(down|press|pressed|repeat|hold|true|on)|up|release|released|false|off)"
)
_MARKER_PATTERN = re.compile(r"(.*[\W_])?(start|begin|stop|end|sync)(ed|ped)?([\W_].*)?")
_NUMBER_PATTERN = r"[-+−]?[\d.,]+(?:[eE][-+]?\d+)?"  # noqa: RUF001
_SAMPLE_ROW_COUNT = 10_000


class EventColumns(NamedTuple):
    """The roles of an event log's columns.

    Attributes:
        controls: Columns that name the control. The first that is not blank counts.
        value: The column of numbers or states, if there is one.
        labels: Columns of text, with states such as "key_down" or the kind of event or device.
        coordinates: Columns such as "dx", which are controls themselves.
    """

    controls: list[str]
    value: str | None
    labels: list[str]
    coordinates: list[str]


def parse_state(cell: str) -> float:
    """Return 1 for a word such as "down" or "KeyPress", 0 for its opposite, and otherwise NaN."""
    match = _STATE_PATTERN.fullmatch(cell.lower())
    return float(bool(match[1])) if match else np.nan


def find_event_columns(
    cells: Cells, names: list[str], control_column: str | None, value_column: str | None
) -> EventColumns | None:
    """Return the roles of the columns `names`, or None if the rows are states and not events.

    Raises:
        ValueError: If several columns could name the control.
    """
    words = {name: _sample_words(cells, name) for name in names}
    coordinates = [
        name
        for name in names
        if (is_relative_name(name) or _COORDINATE_PATTERN.fullmatch(name))
        and name not in (control_column, value_column)
    ]
    text_names = [name for name in names if words[name] and name not in coordinates]
    state_names = [
        name
        for name in text_names
        if any(not np.isnan(parse_state(word)) for word in words[name] - {"true", "false"})
    ]
    value = value_column or next(filter(_VALUE_COLUMN_PATTERN.fullmatch, names), None)
    named_controls = list(filter(_CONTROL_COLUMN_PATTERN.fullmatch, names))
    # "up" and "down" are also the names of the arrow keys.
    controls = [
        name
        for name in named_controls
        if any(np.isnan(parse_state(word)) or word in ("up", "down") for word in words[name])
    ]
    if control_column:
        controls = [control_column]
    elif set(state_names) - set(named_controls):
        controls = controls or [name for name in named_controls if not words[name]]
    elif not controls:
        controls = [
            name
            for name in filter(_CODE_COLUMN_PATTERN.fullmatch, names)
            if not cells.get_column(name).isin(["", "0", "1"]).all()
        ]
    # With other numeric columns, as in "note,up,down", the text is no evidence of events.
    if not controls and set(names) <= {*text_names, *coordinates, value}:
        controls = [
            name
            for name in text_names
            if name != value and name not in state_names and words[name] - {"true", "false"}
        ]
    if not controls or not (control_column or value or set(state_names) - set(controls)):
        return None
    if len(controls) > 1 and not set(controls) <= set(named_controls):
        raise ValueError(
            f"{cells.path}: {controls} could all name the control: pass control_column."
        )
    labels = [name for name in text_names if name not in (*controls, value)]
    return EventColumns(controls, value, labels, coordinates)


def _sample_words(cells: Cells, name: str) -> set[str]:
    """Return distinct lower-case cells of a column that are not numbers."""
    distinct_cells = cells.get_column(name).drop_duplicates().iloc[:_SAMPLE_ROW_COUNT]
    is_number = distinct_cells.str.fullmatch(_NUMBER_PATTERN)
    return set(distinct_cells[~is_number].str.lower()) - {""}


def starts_with_marker(cells: Cells, columns: EventColumns) -> bool:
    """Return whether the first row is an event such as "recording_start", and not a button."""
    names = [*columns.controls, *columns.labels]
    words = [cells.get_column(name).iloc[0].lower() for name in names]
    has_value = columns.value is not None and cells.get_column(columns.value).iloc[0] != ""
    has_state = any(not np.isnan(parse_state(word)) for word in words)
    matches = filter(None, map(_MARKER_PATTERN.fullmatch, words))
    return not (has_value or has_state) and any(m[2] in ("start", "begin") for m in matches)


def read_tracks(cells: Cells, columns: EventColumns) -> dict[str, Track]:
    """Return the events of each control, by normalized name.

    Raises:
        ValueError: If an event has no control or no valid value, and is not a marker.
    """
    names = _coalesce_columns(cells, columns.controls)
    labels = pd.Series("", names.index, names.dtype)
    for column in columns.labels:
        labels = labels + " " + cells.get_column(column).str.lower()
    values = _parse_values(cells, columns)
    has_value = ~np.isnan(values)
    is_named = (names != "").to_numpy(bool)
    # The left mouse button and the left arrow key are different controls.
    is_mouse_button = labels.str.contains("mouse|click") & names.str.lower().str.fullmatch(
        r"left|right|\d"
    )
    event_names = names.where(~is_mouse_button, "mouse_" + names)
    events = [pd.DataFrame({"name": event_names, "value": values})[has_value & is_named]]
    has_coordinates = np.zeros(len(cells), bool)
    sources = names.where(is_named, labels.str.strip().str.replace(" ", "_"))
    for column in columns.coordinates:
        coordinates = cells.parse_numbers(column)
        has_coordinates |= ~np.isnan(coordinates)
        spelling = cells.spellings[column]
        if is_relative_name(column):
            is_scroll = (sources.str.lower() + labels).str.contains("scroll|wheel")
            event_names = np.where(is_scroll, f"scroll_{spelling}", spelling)
            is_event = ~np.isnan(coordinates)
        else:
            # The position of a click repeats that of the last movement.
            event_names = sources + f"_{spelling}" if len(column) == 1 else spelling
            is_event = ~np.isnan(coordinates) & ~(has_value & is_named)
        events.append(pd.DataFrame({"name": event_names, "value": coordinates})[is_event])
    for row_index in np.flatnonzero(~(has_value & is_named) & ~has_coordinates):
        description = f"{names.iloc[row_index]}{labels.iloc[row_index]}".strip()
        if has_value[row_index] or (
            description and not _MARKER_PATTERN.fullmatch(description.lower())
        ):
            raise cells.make_error(
                int(row_index),
                f"the event {description!r} needs a control, and a number or a state such as "
                "down or up: correct the row, or pass control_column and value_column",
            )
    return _group_events(pd.concat(events).sort_index(kind="stable"))


def _coalesce_columns(cells: Cells, names: list[str]) -> pd.Series:
    """Return each row's first cell in the columns `names` that is not blank."""
    result = cells.get_column(names[0])
    for name in names[1:]:
        result = result.where(result != "", cells.get_column(name))
    return result


def _parse_values(cells: Cells, columns: EventColumns) -> np.ndarray:
    """Return each row's state or number, or NaN, shape (R,)."""
    values = np.full(len(cells), np.nan)
    for name in filter(None, [columns.value, *columns.labels]):
        values = np.where(np.isnan(values), cells.parse_column(name, parse_state), values)
    if columns.value is None:
        return values
    return np.where(np.isnan(values), cells.parse_numbers(columns.value, np.isnan(values)), values)


def _group_events(events: pd.DataFrame) -> dict[str, Track]:
    """Return the tracks of a table of names and values that is indexed by the log's rows."""
    keys = {name: normalize_column_name(name) or name for name in events["name"].unique()}
    tracks = {}
    for key, group in events.groupby(events["name"].map(keys).to_numpy()):
        # Linux's evdev interleaves bookkeeping events, and reports auto-repeat as the value 2.
        if key.startswith(("syn_", "msc_")):
            continue
        values = group["value"].to_numpy(float)
        if key.startswith(("key_", "btn_")):
            values = np.where(values == 2, 1, values)
        # Shift changes the case of a key's name, so the most frequent spelling is used.
        spelling = group["name"].value_counts().index[0]
        tracks[key] = Track(spelling.strip("'\"") or spelling, group.index.to_numpy(), values)
    return tracks
