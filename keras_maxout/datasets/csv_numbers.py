"""Converting the text of CSV cells to numbers, with a decimal point or comma."""

import contextlib
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from keras_maxout.datasets.csv_parser import NUMBER_PATTERN, Chunk, CsvFile
from keras_maxout.datasets.messages import UNSUPPORTED_DATA_HINT

if TYPE_CHECKING:
    import pyarrow as pa


_DIGIT_BY_BOOLEAN_LITERAL = {
    "true": "1",
    "t": "1",
    "yes": "1",
    "false": "0",
    "f": "0",
    "no": "0",
}
# `1,200` is 1.2 with a decimal comma, and 1200 with a thousands separator.
_AMBIGUOUS_COMMA_PATTERN = r"^[-+]?[1-9][0-9]{0,2},[0-9]{3}$"
_GROUPED_NUMBER_REGEX = re.compile(r"[-+]?\d{1,3}([\s.,'\u2019]\d{3})+([.,]\d+)?")
_CAST_SAMPLE_STRIDE = 61


class _Cell(NamedTuple):
    line_number: int
    column_name: str
    text: str

    def __str__(self) -> str:
        cell_description = repr(self.text[:40]) if self.text else "an empty cell"
        return f"{cell_description} in column {self.column_name!r}"


class NumberParser:
    """Converts columns chunk by chunk, and requires one decimal separator in a file.

    Args:
        file: The file that the chunks come from.
        column_names: The name of each of its columns.
        column_indices: The indices of the columns to convert.
    """

    def __init__(
        self, file: CsvFile, column_names: Sequence[str], column_indices: Sequence[int]
    ) -> None:
        self._file = file
        self._column_names = column_names
        self._column_indices = column_indices
        self._first_point_cell: _Cell | None = None
        self._first_comma_cell: _Cell | None = None
        # Spreadsheets write semicolons because their decimal separator is a comma.
        self._is_comma_decimal = file.delimiter == ";"

    def parse_chunk(self, chunk: Chunk) -> np.ndarray:
        """Returns a float64 array of shape `(rows, columns)` that fits float32."""
        import pyarrow as pa
        import pyarrow.compute as pc

        cells = pa.concat_arrays(
            [chunk.columns_by_index[index] for index in self._column_indices]
        )
        values = try_parse_floats(cells)
        if values is None:
            cells = pc.utf8_trim_whitespace(cells)
            values = try_parse_floats(cells)
        if values is None:
            values = self._parse_nonstandard_numbers(chunk, cells)

        is_valid = np.abs(values) <= np.finfo("float32").max
        if invalid_cell := self._find_cell(chunk, ~is_valid):
            raise self._make_cell_error(invalid_cell)
        # Searching the raw buffer first skips the slower `match_substring` in a file of
        # integers.
        if not self._first_point_cell and b"." in cells.buffers()[2].to_pybytes():
            self._first_point_cell = self._find_cell(
                chunk, pc.match_substring(cells, ".")
            )
        point_cell, comma_cell = self._first_point_cell, self._first_comma_cell
        if point_cell and comma_cell:
            raise self._file.make_error(
                point_cell.line_number,
                f"has {point_cell}, but line {comma_cell.line_number} has "
                f"{comma_cell}. Save all numbers with the same decimal separator and "
                "no thousands separator.",
            )
        return values.reshape(len(self._column_indices), -1).T

    def validate_decimal_separator(self) -> None:
        """Raises `ValueError` if every comma could be a thousands separator.

        Call this after the last `parse_chunk`.
        """
        if self._first_comma_cell and not self._is_comma_decimal:
            raise self._file.make_error(
                self._first_comma_cell.line_number,
                f"has {self._first_comma_cell}, whose comma may be a decimal or a "
                "thousands separator. Save numbers with a decimal point and no commas.",
            )

    def _parse_nonstandard_numbers(self, chunk: Chunk, cells: pa.Array) -> np.ndarray:
        """Returns `cells` as float64, with NaN for text that is not a number.

        Boolean literals, decimal commas and the Unicode minus sign are accepted.
        """
        import pyarrow as pa
        import pyarrow.compute as pc

        literal_indices = pc.index_in(
            pc.ascii_lower(cells), pa.array(list(_DIGIT_BY_BOOLEAN_LITERAL))
        )
        digits = pa.array(_DIGIT_BY_BOOLEAN_LITERAL.values()).take(literal_indices)
        cells = pc.coalesce(digits, cells)
        is_number = pc.match_substring_regex(cells, f"^{NUMBER_PATTERN}$")
        cells = pc.if_else(is_number, cells, "nan")
        cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")

        has_comma = pc.match_substring(cells, ",")
        if not self._first_comma_cell:
            self._first_comma_cell = self._find_cell(chunk, has_comma)
        if not self._is_comma_decimal:
            comma_cells = cells.filter(has_comma)
            is_ambiguous = pc.match_substring_regex(
                comma_cells, _AMBIGUOUS_COMMA_PATTERN
            )
            self._is_comma_decimal = is_ambiguous.false_count > 0
        return pc.replace_substring(cells, ",", ".").cast(pa.float64()).to_numpy()

    def _find_cell(self, chunk: Chunk, mask: np.ndarray | pa.Array) -> _Cell | None:
        """Returns the first cell in file order that a column-major `mask` selects."""
        mask = np.asarray(mask).reshape(len(self._column_indices), -1)
        if not mask.any():
            return None
        row_index = int(mask.any(axis=0).argmax())
        column_index = self._column_indices[int(mask[:, row_index].argmax())]
        text = chunk.columns_by_index[column_index][row_index].as_py().strip()
        return _Cell(
            chunk.line_numbers[row_index], self._column_names[column_index], text
        )

    def _make_cell_error(self, cell: _Cell) -> ValueError:
        if not cell.text:
            hint = f"Impute the value or drop the row. {UNSUPPORTED_DATA_HINT}"
        elif _GROUPED_NUMBER_REGEX.fullmatch(cell.text):
            hint = "Save numbers without thousands separators."
        elif cell.text.startswith("#") and cell.column_name == self._column_names[0]:
            hint = "If the line is a comment, delete it."
        else:
            hint = f"A feature must be a finite number. {UNSUPPORTED_DATA_HINT}"
        return self._file.make_error(cell.line_number, f"has {cell}. {hint}")


def try_parse_floats(cells: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    """Returns Arrow strings as float64, or `None` unless Arrow can cast them all."""
    import pyarrow as pa

    # A failing cast formats an error for each cell, so a sample is cast first.
    with contextlib.suppress(pa.ArrowInvalid):
        sample_cells = cells.take(np.arange(0, len(cells), _CAST_SAMPLE_STRIDE))
        sample_cells.cast(pa.float64())
        return cells.cast(pa.float64()).to_numpy()
    return None
