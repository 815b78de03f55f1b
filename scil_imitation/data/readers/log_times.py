"""Parsing of the time column of an input log."""

import re

import numpy as np
import pandas as pd

from scil_imitation.data.readers.cells import Cells

SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}

_UNIT_SUFFIX = r"([ _]?[(\[]?(s|ms|us|ns|sec|seconds)[)\]]?)?"
_TIME_COLUMN_PATTERN = re.compile(rf"(t|time|time[ _]?stamp|seconds){_UNIT_SUFFIX}")
# These name the time column only in a header without any of the above.
_OTHER_TIME_COLUMN_PATTERN = re.compile(
    r"((unix|epoch|utc|iso|wall|date|event|elapsed)[ _]?(time|timestamp)?|ts"
    rf"|time(stamp)?[ _](unix|epoch|utc|iso)){_UNIT_SUFFIX}(?<!^event)(?<!^events)"
)
_TIME_UNIT_PATTERN = re.compile(r"(?:[ _(\[]|time|stamp)(ms|us|ns)[)\]]?$")
_DATE_PATTERN = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")
_TIME_ZONE_PATTERN = re.compile(r":\d\d([.,]\d+)? ?(z|utc|[-+][\d:]+)$", re.IGNORECASE)
# The years 2001 to 2096, in seconds since the Unix epoch.
_MIN_EPOCH_SECONDS = 1e9
_MAX_EPOCH_SECONDS = 4e9
# A clock restarts if it falls by more than this many seconds, to less than this many.
_RESTART_SECONDS = 1.0
_PARSED_ROW_COUNT = 100


def is_time_column(name: str) -> bool:
    """Return whether a normalized column name is a usual one for the time."""
    return bool(_TIME_COLUMN_PATTERN.fullmatch(name) or _OTHER_TIME_COLUMN_PATTERN.fullmatch(name))


def find_time_column(cells: Cells) -> str:
    """Return the name of the only time column, or raise ValueError."""
    names = list(filter(_TIME_COLUMN_PATTERN.fullmatch, cells.header))
    names = names or list(filter(is_time_column, cells.header))
    if len(names) > 1:
        raise ValueError(f"{cells.path}: {names} could all be the time column: pass time_column.")
    return names[0]


def is_epoch_time(seconds: float) -> bool:
    """Return whether `seconds` is a plausible time since the Unix epoch."""
    return _MIN_EPOCH_SECONDS <= seconds < _MAX_EPOCH_SECONDS


def infer_seconds_per_unit(time: float) -> float:
    """Return the unit in which `time` is a plausible epoch time, or 1 if there is none."""
    return next((unit for unit in SECONDS_PER_UNIT.values() if is_epoch_time(time * unit)), 1.0)


def parse_dates(dates: pd.Series) -> np.ndarray:
    """Return ISO 8601 dates as epoch seconds, or NaN where invalid. The default zone is UTC."""
    normalized = dates.str.upper().str.replace(",", ".").str.replace(" UTC", "Z")
    parsed = pd.to_datetime(normalized, format="ISO8601", utc=True, errors="coerce")
    return ((parsed - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(seconds=1)).to_numpy(float)


def has_local_times(cells: Cells, column: str) -> bool:
    """Return whether the column holds dates without a time zone."""
    first_cell = cells.get_column(column).iloc[0]
    return bool(_DATE_PATTERN.match(first_cell)) and not _TIME_ZONE_PATTERN.search(first_cell)


def parse_times(cells: Cells, column: str, time_unit: str | None) -> np.ndarray:
    """Return a column of numbers, `h:mm:ss.fff` or ISO 8601 dates in seconds, shape (R,).

    Without `time_unit`, the unit of numbers is the one in the column's name, or the one that makes
    them epoch times, or seconds.
    """

    def parse_time(cell: str) -> float:
        if re.search(r"\d[-/.]\d+[-/.]\d", cell):
            raise ValueError(f"the {column} {cell!r} is not a number or an ISO 8601 date")
        fields = reversed(cell.split(":", 2))
        return sum(
            cells.number_parser.parse_cell(column, field) * 60**power
            for power, field in enumerate(fields)
        )

    texts = cells.get_column(column)
    if _DATE_PATTERN.match(texts.iloc[0]):
        times = parse_dates(texts)
    else:
        is_plain = texts.str.fullmatch(r"[0-9]{1,20}(?:\.[0-9]+)?").to_numpy(bool)
        # The first cells go through the parser too, which learns the decimal mark from them.
        is_fast = is_plain & (np.arange(len(texts)) >= _PARSED_ROW_COUNT)
        times = cells.parse_column(column, parse_time, ~is_fast)
        times[is_fast] = texts[is_fast].astype("float64[pyarrow]")
        match = _TIME_UNIT_PATTERN.search(column)
        unit = time_unit or (match and match[1])
        times *= SECONDS_PER_UNIT[unit] if unit else infer_seconds_per_unit(times[0])
    if np.isnan(times).any():
        row_index = int(np.isnan(times).argmax())
        raise cells.make_error(
            row_index, f"the {column} {texts.iloc[row_index]!r} is not a number or an ISO 8601 date"
        )
    return times


def find_clock_restarts(times: np.ndarray, episode_ids: np.ndarray) -> np.ndarray:
    """Return an (R,) mask of the rows at which the clock starts again."""
    if is_epoch_time(times[0]):
        return np.zeros(len(times), bool)
    drops = -np.diff(times, prepend=times[0])
    is_new_episode = np.diff(episode_ids, prepend=episode_ids[0]) != 0
    is_near_zero = (times < _RESTART_SECONDS) & (drops > _RESTART_SECONDS)
    return (drops > 0) & (is_new_episode | is_near_zero | (times == times[0]))
