"""Naming the columns of a CSV file, and finding its label and its identifiers."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from keras_maxout.datasets.csv_header import (
    FALLBACK_LABEL_COLUMN_NAME,
    LABEL_COLUMN_NAMES,
    ExpectedColumns,
    count_cells,
    find_table_start,
    infer_column_count,
)
from keras_maxout.datasets.csv_numbers import try_parse_floats
from keras_maxout.datasets.csv_parser import CsvFile, Record, is_comment, is_number
from keras_maxout.datasets.messages import format_names

if TYPE_CHECKING:
    import pyarrow as pa

# In a file that is sorted by class, an identifier column leaks the label.
_ROW_INDEX_NAME_REGEX = re.compile(
    r"(?i)|id|index|unnamed: \d+|row[ ._]?(names?|id|number)"
)
_IDENTIFIER_NAME_REGEX = re.compile(r"(?i:(^|[\W_])(uu)?id($|[\W_]))|[a-z]I[dD]$")
_POSSIBLE_IDENTIFIER_NAME_REGEX = re.compile(
    r"(?i)(id|index|idx|key|serial|number|#|(^|[\W_])(no|nr|num|row))\.?$"
)
# Fewer rows can be distinct and sorted by chance.
_MIN_ROWS_FOR_IDENTIFIER = 10


@dataclasses.dataclass(frozen=True)
class Schema:
    """The structure of a CSV file.

    Attributes:
        file: The file.
        titles: The records above the table.
        header: The record of column names, if there is one.
        column_names: The name of each column; without a header, its index from "0".
        rows: The rows among the file's first records.
    """

    file: CsvFile
    titles: list[Record]
    header: Record | None
    column_names: list[str]
    rows: list[Record]

    def get_column_indices(self, requested_names: Sequence[str]) -> list[int]:
        """Returns the column index of each of `requested_names`.

        Raises:
            ValueError: A name matches no column, or several.
        """
        count_by_name = collections.Counter(self.column_names)
        if missing_names := [
            name for name in requested_names if not count_by_name[name]
        ]:
            raise ValueError(
                f"{self.file.path} lacks the column {format_names(missing_names)}. "
                + self._describe_columns()
            )
        if duplicate_names := [
            name for name in requested_names if count_by_name[name] > 1
        ]:
            raise ValueError(
                f"{self.file.path} has several columns named {duplicate_names[0]!r}. "
                f"Rename or delete the duplicates. {self._describe_columns()}"
            )
        index_by_name = {name: index for index, name in enumerate(self.column_names)}
        return [index_by_name[name] for name in requested_names]

    def find_label_column(
        self, requested_name: str | None, feature_names: Sequence[str] = ()
    ) -> str | None:
        """Returns the only non-feature name that matches `requested_name`, or `None`.

        An exact match takes precedence over one in another letter case. Without
        `requested_name`, the conventional names of a label column match.
        """
        excluded_names = set(feature_names)
        candidate_names = [
            name
            for name in dict.fromkeys(self.column_names)
            if name not in excluded_names
        ]
        if requested_name in candidate_names:
            return requested_name
        if requested_name:
            matching_names = [
                name
                for name in candidate_names
                if name.lower() == requested_name.lower()
            ]
        else:
            matching_names = [
                name for name in candidate_names if name.lower() in LABEL_COLUMN_NAMES
            ]
            if not matching_names:
                matching_names = [
                    name
                    for name in candidate_names
                    if name.lower() == FALLBACK_LABEL_COLUMN_NAME
                ]
        return matching_names[0] if len(matching_names) == 1 else None

    def require_label_column(self, requested_name: str | None) -> str:
        """Returns the name that `find_label_column` finds, or raises `ValueError`."""
        if label_column := self.find_label_column(requested_name):
            return label_column
        if requested_name:
            error_message = f"{self.file.path} has no column {requested_name!r}."
        else:
            error_message = f"{self.file.path} has no unique label column."
        raise ValueError(
            f"{error_message} Select one with --label (`label=` in Python). "
            + self._describe_columns()
        )

    def find_identifier_candidates(self) -> list[int]:
        """Returns the indices of the columns that may be identifiers.

        `is_identifier_column` needs all cells of such a column to classify it.
        """
        first_rows = [row.cells for row in self.rows[:_MIN_ROWS_FOR_IDENTIFIER]]
        candidate_indices = []
        for index, name in enumerate(self.column_names):
            integer_parts = [
                row[index].split(".")[0] for row in first_rows if index < len(row)
            ]
            is_integer = all(map(str.isdecimal, integer_parts))
            is_integer_sequence = is_integer and _is_consecutive(
                np.array(integer_parts, float)
            )
            if (
                is_integer_sequence
                or is_row_index_name(name)
                or _IDENTIFIER_NAME_REGEX.search(name)
                or self._is_sorted_identifier_candidate(index)
            ):
                candidate_indices.append(index)
        return candidate_indices

    def is_identifier_column(self, column_index: int, cells: pa.ChunkedArray) -> bool:
        """Returns whether a column, as Arrow strings, identifies rows."""
        name = self.column_names[column_index]
        if is_row_index_name(name):
            return True
        if len(cells) < _MIN_ROWS_FOR_IDENTIFIER:
            return False
        values = try_parse_floats(cells)
        if values is not None and not (values == np.round(values)).all():
            return False
        # With few distinct values, a column such as `store_id` is a category.
        has_identifier_name = bool(_IDENTIFIER_NAME_REGEX.search(name))
        if has_identifier_name and 2 * len(cells.unique()) > len(cells):
            return True
        if values is None:
            return False
        if self._is_sorted_identifier_candidate(column_index):
            differences = np.diff(values)
            return bool((differences > 0).all() or (differences < 0).all())
        return _is_consecutive(values)

    def get_unique_header_text(self) -> str | None:
        """Returns the header's text, unless a row of integers could equal it."""
        if not self.header:
            return None
        has_non_numeric_cell = any(
            cell and not is_number(cell) for cell in self.header.cells
        )
        has_decimal_point = any("." in row.text for row in self.rows)
        return self.header.text if has_non_numeric_cell or has_decimal_point else None

    def _is_sorted_identifier_candidate(self, column_index: int) -> bool:
        """Returns whether a column is the first named one, or has a name like `no`."""
        if column_index == 0 or (column_index == 1 and not self.column_names[0]):
            return True
        name = self.column_names[column_index]
        return bool(_POSSIBLE_IDENTIFIER_NAME_REGEX.search(name))

    def _describe_columns(self) -> str:
        formatted_names = format_names([name for name in self.column_names if name])
        if self.header:
            return (
                f"The header on line {self.header.line_number} has {formatted_names}."
            )
        first_row = self.rows[0]
        return (
            f"It has no header, so its columns are {formatted_names}; line "
            f"{first_row.line_number} is the row {first_row.text[:60]!r}."
        )


def is_row_index_name(name: str) -> bool:
    """Returns whether `name` marks a row index, regardless of the column's values."""
    return bool(_ROW_INDEX_NAME_REGEX.fullmatch(name))


def infer_schema(file: CsvFile, expected_columns: ExpectedColumns) -> Schema:
    """Returns the titles, header, column names and first rows of `file`."""
    if not file.head_records:
        raise ValueError(f"{file.path} contains no examples.")
    start_index, has_header = find_table_start(file.head_records, expected_columns)
    titles = file.head_records[:start_index]
    rows = file.head_records[start_index:]
    header = rows.pop(0) if has_header else None
    if not rows:
        raise ValueError(f"{file.path} contains no examples.")
    if header:
        column_names = _parse_column_names(file, header, rows, expected_columns)
    else:
        column_names = _infer_headerless_column_names(file, rows, expected_columns)
    return Schema(file, titles, header, column_names, rows)


def _is_consecutive(values: np.ndarray) -> bool:
    """Returns whether `values` ascend or descend in steps of 1."""
    differences = np.diff(values)
    return bool((differences == 1).all() or (differences == -1).all())


def _parse_column_names(
    file: CsvFile, header: Record, rows: list[Record], expected_columns: ExpectedColumns
) -> list[str]:
    column_count = infer_column_count(rows)
    column_names = header.cells[: max(count_cells(header), column_count)]
    expected_names = (*expected_columns.feature_names, expected_columns.label_name)
    if is_comment(header.text) and column_names[0] not in expected_names:
        if file.delimiter == " ":
            column_names = header.cells[1:]
        else:
            column_names[0] = column_names[0].removeprefix("#").strip()
    if len(rows[0].cells) == column_count == len(column_names) + 1:
        # R's `write.table` quotes the row names, and gives their column no name.
        first_row_text = rows[0].text
        has_unquoted_cells = first_row_text.count('"') < 2 * column_count
        if first_row_text.startswith('"') and has_unquoted_cells:
            return ["", *column_names]
        raise file.make_error(
            rows[0].line_number,
            f"has {column_count} cells, but the header on line {header.line_number} "
            f"has {len(column_names)} names. Name each column, including that of the "
            "row names.",
        )
    return column_names


def _infer_headerless_column_names(
    file: CsvFile, rows: list[Record], expected_columns: ExpectedColumns
) -> list[str]:
    """Returns each column's index in the training file as that column's name."""
    column_count = infer_column_count(rows)
    has_index_names = all(name.isdigit() for name in expected_columns.feature_names)
    if has_index_names and column_count == len(expected_columns.feature_names):
        return list(expected_columns.feature_names)
    has_index_label_name = bool(
        expected_columns.label_name and expected_columns.label_name.isdigit()
    )
    if expected_columns.headerless_width:
        column_names = [
            str(index) for index in range(expected_columns.headerless_width)
        ]
        if column_count == len(column_names) - 1:
            return [
                name for name in column_names if name != expected_columns.label_name
            ]
        if column_count == len(column_names):
            return column_names
    elif (
        not expected_columns.feature_names
        or not has_index_names
        or has_index_label_name
    ):
        return [str(index) for index in range(column_count)]
    raise file.make_error(
        rows[0].line_number,
        f"has {column_count} cells and no header above it, so its columns cannot "
        f"be matched to the {len(expected_columns.feature_names)} features of the "
        "training data.",
    )
