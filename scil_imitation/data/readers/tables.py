"""Parsing of delimited text tables, with detection of the header, delimiter and decimal mark."""

import contextlib
import csv
import itertools
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

_DELIMITERS = ";\t,|"
_MAX_PREAMBLE_LINE_COUNT = 100
_THOUSANDS_PATTERN = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}[.,]\d{3}")
_MAX_FILE_BYTES = 2 * 2**30
# In characters. Atari-HEAD's rows of gaze samples reach about 25,000.
_MAX_LINE_LENGTH = 2**20
# In characters. This is below the csv module's field size limit.
_MAX_HEADER_LENGTH = 100_000


class Table(NamedTuple):
    """An open table.

    Attributes:
        header: The column names, normalized by `normalize_column_name`.
        rows: The non-blank rows after the header, with whitespace stripped from each cell.
        spellings: The column names in their original letter case.
        get_line_number: Returns the number of the line that `rows` has read last.
    """

    header: list[str]
    rows: Iterator[list[str]]
    spellings: list[str]
    get_line_number: Callable[[], int]


@contextlib.contextmanager
def open_table(
    path: Path, is_key_column: Callable[[str], bool], key_description: str
) -> Iterator[Table]:
    """Open a table, and locate its header by a required column.

    Args:
        path: A UTF-8 text file.
        is_key_column: Returns whether a normalized name is that of the required column.
        key_description: Describes the required column in error messages.

    Raises:
        ValueError: If the file is too large or has no header. A ValueError raised inside the
            `with` block is re-raised with `path` and the number of the line that was read last.
    """
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {_MAX_FILE_BYTES // 2**30} GB: split the recording.")
    # Numbers are ASCII, so a title in another encoding does not affect the values.
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        remaining_lines = _read_lines(file)
        try:
            lines = list(itertools.islice(remaining_lines, _MAX_PREAMBLE_LINE_COUNT))
        except ValueError as error:
            raise ValueError(f"{path}: {error}.") from None
        delimiters_by_line = {
            index: delimiter
            for index, line in enumerate(lines)
            for delimiter in reversed(_DELIMITERS)
            if delimiter in line and any(map(is_key_column, _parse_header(line, delimiter)))
        }
        if not delimiters_by_line:
            raise ValueError(
                f"{path} has no header with {key_description}: pass UTF-8 text separated by "
                "commas, semicolons or tabs."
            )
        headers = {
            index: _parse_header(lines[index], delimiter)
            for index, delimiter in delimiters_by_line.items()
        }
        # A title may contain the key column's name too, but has fewer non-empty cells.
        header_index = max(headers, key=lambda index: sum(map(bool, headers[index])))
        data_lines = itertools.chain(lines[header_index + 1 :], remaining_lines)
        delimiter = delimiters_by_line[header_index]
        reader = csv.reader(data_lines, delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)

        def get_line_number() -> int:
            return header_index + 1 + reader.line_num

        spellings = _split_header(lines[header_index], delimiter)
        try:
            yield Table(headers[header_index], filter(any, rows), spellings, get_line_number)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {get_line_number()}: {error}.") from None


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, without surrounding quotes or redundant whitespace."""
    return " ".join(name.strip().strip("'\"").lower().split())


def parse_number(column: str, cell: str) -> float:
    """Parse `cell` with a decimal point or comma, or raise a ValueError that names `column`."""
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise ValueError(f"the {column} {cell!r} is not a number") from None


class NumberParser:
    """Parses the numbers of one table, and tracks ambiguous ones such as "1,234"."""

    def __init__(self) -> None:
        self._ambiguous_cells: dict[str, str] = {}
        self._decimal_marks: set[str] = set()

    def parse_cell(self, column: str, cell: str) -> float:
        """Parse `cell` as a finite number, or raise a ValueError that names `column`."""
        value = parse_number(column, cell)
        if not math.isfinite(value):
            raise ValueError(f"the {column} {cell!r} is not a finite number")
        mark = "," if "," in cell else "."
        if mark in cell and mark not in self._decimal_marks:
            if _THOUSANDS_PATTERN.fullmatch(cell):
                self._ambiguous_cells.setdefault(mark, f"the {column} {cell!r}")
            else:
                self._decimal_marks.add(mark)
        return value

    def check_decimal_separator(self) -> None:
        """Raise ValueError if a parsed cell may have a thousands separator.

        A comma is accepted only if some cell uses it unambiguously as a decimal mark. The same
        applies to a point in a table that has decimal commas.
        """
        for mark, description in self._ambiguous_cells.items():
            if mark not in self._decimal_marks and "," in {mark, *self._decimal_marks}:
                raise ValueError(
                    f"{description} may have a thousands separator: save the table without "
                    "thousands separators"
                )


def _read_lines(file: TextIO) -> Iterator[str]:
    """Yield the file's lines, and raise ValueError before reading all of an overlong one."""
    while line := file.readline(_MAX_LINE_LENGTH + 1):
        if len(line) > _MAX_LINE_LENGTH:
            raise ValueError(
                f"there is no line end within {_MAX_LINE_LENGTH:,} characters: save the table "
                "with one row per line"
            )
        yield line


def _parse_header(line: str, delimiter: str) -> list[str]:
    return [normalize_column_name(cell) for cell in _split_header(line, delimiter)]


def _split_header(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[:_MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip().strip("'\"") for cell in next(reader)]
