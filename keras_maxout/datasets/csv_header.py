"""Classifying the first records of a CSV file as titles, a header and rows.

A title is any record above the table, such as a caption or a comment.
"""

import collections
import dataclasses
from collections.abc import Sequence

from keras_maxout.datasets.csv_parser import Record, is_comment, is_number
from keras_maxout.datasets.labels import is_missing_value

LABEL_COLUMN_NAMES = ("label", "class", "target")
# `y` is often a coordinate or a class, so it is the label column only as a fallback.
FALLBACK_LABEL_COLUMN_NAME = "y"
_BOOLEAN_LITERALS = ("true", "false", "yes", "no")


@dataclasses.dataclass(frozen=True)
class ExpectedColumns:
    """The columns that a file should have, according to the user or training file.

    Attributes:
        feature_names: The names of the feature columns.
        label_name: The name of the label column.
        headerless_width: The training file's column count, if it had no header.
    """

    feature_names: Sequence[str] = ()
    label_name: str | None = None
    headerless_width: int | None = None


def find_table_start(
    head_records: list[Record], expected_columns: ExpectedColumns
) -> tuple[int, bool]:
    """Locates the table among `head_records`, the first records of a file.

    Returns:
        The index of the first record after the titles, and whether it is a header.
    """
    known_column_names = {
        name.lower()
        for name in (
            *LABEL_COLUMN_NAMES,
            *expected_columns.feature_names,
            expected_columns.label_name,
        )
        if name and not name.isdigit()
    }
    value_records = [
        record for record in head_records if _has_number_or_boolean(record)
    ]
    column_count = infer_column_count(value_records if value_records else head_records)
    data_start_index = _find_first_data_record_index(
        head_records, column_count, known_column_names
    )
    if data_start_index is None:
        cell_counts = [count_cells(record) for record in head_records]
        return cell_counts.index(column_count), True

    # The records above the data that could be its header, in reverse order.
    header_candidates = [
        (index, record)
        for index, record in enumerate(head_records[:data_start_index])
        if _is_header_candidate(record, column_count)
    ]
    header_candidates.reverse()
    candidates_with_known_name = [
        (index, record)
        for index, record in header_candidates
        if _has_known_column_name(record, known_column_names)
    ]
    for index, record in candidates_with_known_name:
        if _has_header_cell_count(record, column_count):
            return index, True
    if _is_numeric_header(
        head_records[data_start_index:], known_column_names, expected_columns
    ):
        return data_start_index, True
    for index, record in candidates_with_known_name:
        # Accept a header with the wrong cell count, so that an error reports it.
        if not is_comment(record.text):
            return index, True
    for index, record in header_candidates:
        if _has_header_cell_count(record, column_count):
            is_data_row = any(cell and is_missing_value(cell) for cell in record.cells)
            return index, not is_data_row
    # With no header below it, a short record with a number is a malformed row.
    for index, record in enumerate(head_records[:data_start_index]):
        if _has_number_or_boolean(record) and not is_comment(record.text):
            return index, False
    return data_start_index, False


def infer_column_count(records: list[Record]) -> int:
    """Returns the most common cell count, excluding empty trailing columns."""
    cell_counts = [len(record.cells) for record in records]
    [(modal_cell_count, _)] = collections.Counter(cell_counts).most_common(1)
    return max(
        count_cells(record)
        for record in records
        if len(record.cells) == modal_cell_count
    )


def count_cells(record: Record) -> int:
    """Returns the number of cells up to the last non-empty one."""
    cell_count = len(record.cells)
    while cell_count > 1 and not record.cells[cell_count - 1]:
        cell_count -= 1
    return cell_count


def _find_first_data_record_index(
    head_records: list[Record], column_count: int, known_column_names: set[str]
) -> int | None:
    """Returns the index of the first record with values that cannot be a title.

    A value is a number or a boolean literal. A title can contain one value, as
    "Export of May 3, 2024" does. The result is `None` if there is no such record.
    """
    for index, record in enumerate(head_records):
        value_count = sum(map(_is_number_or_boolean, record.cells))
        if is_comment(record.text) or not value_count:
            continue
        row_cell_counts = [column_count]
        if index and _has_known_column_name(
            head_records[index - 1], known_column_names
        ):
            row_cell_counts.append(count_cells(head_records[index - 1]))
        starts_with_value = _is_number_or_boolean(record.cells[0])
        has_row_cell_count = count_cells(record) in row_cell_counts
        if value_count > 1 or starts_with_value or has_row_cell_count:
            return index
    return None


def _is_header_candidate(record: Record, column_count: int) -> bool:
    if _has_number_or_boolean(record) and not is_comment(record.text):
        return False
    return count_cells(record) > 1 or column_count == 1


def _has_header_cell_count(record: Record, column_count: int) -> bool:
    if is_comment(record.text):
        # `np.savetxt` writes its header as a comment.
        return count_cells(record) - record.cells.count("#") == column_count
    # R's `write.table` omits the header cell of the column of row names.
    return count_cells(record) >= column_count - 1


def _is_numeric_header(
    records: list[Record],
    known_column_names: set[str],
    expected_columns: ExpectedColumns,
) -> bool:
    """Returns whether `records[0]`, which contains numbers, names the columns."""
    first_record = records[0]
    cells = first_record.cells[: count_cells(first_record)]
    rows = [record.cells for record in records if record.text != first_record.text]
    # pandas' default column names are 0, 1, ..., after an unnamed index column.
    index_names = cells if cells[0] else cells[1:]
    if index_names == [str(index) for index in range(len(index_names))]:
        # `0,1` is also a common row, in a table of integers that had no header.
        has_decimal_point = any("." in cell for row in rows for cell in row)
        return (
            not expected_columns.headerless_width or len(cells) > 2 or has_decimal_point
        )
    if expected_columns.feature_names and set(expected_columns.feature_names) <= set(
        cells
    ):
        return (
            not expected_columns.headerless_width
            or len(expected_columns.feature_names) > 2
        )

    column_name_count = 0
    for index, cell in enumerate(cells):
        column_cells = [row[index] for row in rows if index < len(row)]
        if (
            _is_number_or_boolean(cell)
            or is_missing_value(cell)
            or cell in column_cells
        ):
            continue
        if cell.lower() in known_column_names:
            return True
        if any(map(_is_number_or_boolean, column_cells)):
            is_fallback_name = cell.lower() == FALLBACK_LABEL_COLUMN_NAME
            if is_fallback_name and len(cells) >= len(rows[0]):
                return True
            column_name_count += 1
    return 2 * column_name_count > len(cells)


def _has_known_column_name(record: Record, known_column_names: set[str]) -> bool:
    return any(cell.lower() in known_column_names for cell in record.cells)


def _is_number_or_boolean(cell: str) -> bool:
    return is_number(cell) or cell.lower() in _BOOLEAN_LITERALS


def _has_number_or_boolean(record: Record) -> bool:
    return any(map(_is_number_or_boolean, record.cells))
