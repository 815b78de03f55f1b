"""A delimited text table in memory, with parsing by column and errors by line."""

import array
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from scil_imitation.data.readers.tables import NumberParser, normalize_column_name, open_table

_ROW_CHUNK_SIZE = 2**16


class Cells:
    """The R non-blank rows of a table, as text. The arguments are those of `open_table`.

    Attributes:
        path: The file.
        header: The column names, normalized by `normalize_column_name`.
        spellings: Maps each normalized name to the name as the file spells it.
        field_counts: The number of fields in each row, shape (R,). Missing fields are blank.
        number_parser: The parser for all numbers of the table.
    """

    def __init__(
        self, path: Path, is_key_column: Callable[[str], bool], key_description: str
    ) -> None:
        self.path = path
        self.number_parser = NumberParser()
        self._line_numbers = array.array("q")
        field_counts = array.array("q")
        with open_table(path, is_key_column, key_description) as table:
            self.header = table.header
            self.spellings = {normalize_column_name(name): name for name in table.spellings}
            width = len(self.header)

            def generate_rows() -> Iterator[list[str]]:
                for row in table.rows:
                    if any(row[width:]):
                        raise ValueError(
                            f"the row has {len(row)} fields, but the header has {width}"
                        )
                    self._line_numbers.append(table.get_line_number())
                    field_counts.append(len(row))
                    yield row[:width] + [""] * (width - len(row))

            rows = generate_rows()
            chunks = []
            while chunk := list(itertools.islice(rows, _ROW_CHUNK_SIZE)):
                chunks.append(pd.DataFrame(chunk, dtype="string[pyarrow]"))
            if not chunks:
                raise ValueError("there are no rows below the header")
        self.field_counts = np.array(field_counts)
        self._frame = pd.concat(chunks, ignore_index=True)

    def __len__(self) -> int:
        return len(self._frame)

    def get_column(self, name: str) -> pd.Series:
        """Return the R cells of the column `name`, or raise ValueError."""
        if self.header.count(name) != 1:
            raise ValueError(
                f"{self.path}: the header {self.header} must have the column {name!r} once."
            )
        return self._frame[self.header.index(name)]

    def parse_column(
        self, name: str, parse_cell: Callable[[str], float], mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Return `parse_cell` of each cell, shape (R,). It is called once for each distinct cell.

        Blank cells, and those outside the boolean `mask`, give NaN.

        Raises:
            ValueError: If `parse_cell` does. The message names the line.
        """
        column = self.get_column(name)
        codes, distinct_cells = pd.factorize(column if mask is None else column.where(mask, ""))
        values = np.empty(len(distinct_cells))
        for code, cell in enumerate(distinct_cells):
            try:
                values[code] = parse_cell(cell) if cell else np.nan
            except ValueError as error:
                raise self.make_error(int(np.argmax(codes == code)), str(error)) from None
        return values[codes]

    def parse_numbers(self, name: str, mask: np.ndarray | None = None) -> np.ndarray:
        """Return `parse_column` for a column of finite numbers."""
        return self.parse_column(name, lambda cell: self.number_parser.parse_cell(name, cell), mask)

    def make_error(self, row_index: int, message: str) -> ValueError:
        """Return an error that names the file and the line of a row."""
        return ValueError(f"{self.path}, line {self._line_numbers[row_index]}: {message}.")
