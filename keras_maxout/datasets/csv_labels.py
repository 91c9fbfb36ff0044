"""Reading the label column of a CSV file, and rejecting rows that are not examples."""

import re
from typing import TYPE_CHECKING

import numpy as np

from keras_maxout.datasets.csv_parser import is_number
from keras_maxout.datasets.csv_schema import Schema
from keras_maxout.datasets.labels import find_invalid_label
from keras_maxout.datasets.messages import UNSUPPORTED_DATA_HINT

if TYPE_CHECKING:
    import pyarrow as pa


_FOOTER_LABEL_REGEX = re.compile(r"(?i)(grand )?totals?:?|sum|mean|average")
# In a shorter file, any class can have a single row.
_MIN_ROWS_FOR_FOOTER = 20
# With fewer rows below it, the first row can be the only row of integers by chance.
_MIN_ROWS_FOR_INTEGER_HEADER = 10


def convert_label_cells(schema: Schema, cells: pa.Array | pa.ChunkedArray) -> list[str]:
    """Returns Arrow strings as a list in which equal labels share one `str` object."""
    import pyarrow.compute as pc

    distinct_cells = cells.unique()
    distinct_labels = [label.strip() for label in distinct_cells.to_pylist()]
    if schema.file.delimiter == ";":
        distinct_labels = [
            label.replace(",", ".") if is_number(label) else label
            for label in distinct_labels
        ]
    label_indices = pc.index_in(cells, distinct_cells).to_numpy()
    return [distinct_labels[index] for index in label_indices]


def parse_labels(
    schema: Schema, label_column: str, cells: pa.ChunkedArray, line_numbers: np.ndarray
) -> list[str]:
    """Returns the text of each label in the column `label_column`.

    Raises:
        ValueError: A label is invalid, or a row may be a header or a footer.
    """
    labels = convert_label_cells(schema, cells)
    invalid_label = find_invalid_label(labels)
    if invalid_label is not None:
        cell_description = (
            repr(invalid_label[:40]) if invalid_label else "an empty cell"
        )
        raise schema.file.make_error(
            line_numbers[labels.index(invalid_label)],
            f"has {cell_description} in column {label_column!r}, which is not a valid "
            "label. Correct or drop such rows, or rename the class. "
            + UNSUPPORTED_DATA_HINT,
        )
    for label in dict.fromkeys(labels):
        if "\n" in label:
            raise schema.file.make_error(
                line_numbers[labels.index(label)],
                f"has a label that spans several lines, {label[:40]!r}. Check its "
                "quotes.",
            )
    if not schema.header and _is_first_row_ambiguous(schema, label_column, labels):
        raise schema.file.make_error(
            line_numbers[0],
            "may be a header or a row. If it is a header, name its label column "
            "'label'. Otherwise, add a header.",
        )
    if _has_footer_or_truncated_row(labels):
        raise schema.file.make_error(
            line_numbers[-1],
            f"has {labels[-1][:40]!r} in column {label_column!r}, which no other row "
            "has. Delete the line if it is a footer or truncated; otherwise, move it "
            "up.",
        )
    return labels


def _is_first_row_ambiguous(
    schema: Schema, label_column: str, labels: list[str]
) -> bool:
    """Returns whether the first row could be a header of years or wavelengths."""
    label_column_index = schema.column_names.index(label_column)
    feature_rows = [
        row.cells[:label_column_index]
        + row.cells[label_column_index + 1 : len(schema.column_names)]
        for row in schema.rows
    ]
    first_row, *other_rows = feature_rows
    if len(first_row) < 2 or not all(cell.isdecimal() for cell in first_row):
        return False
    is_ascending = (np.diff(np.array(first_row, float)) > 0).all()
    if not is_ascending:
        return False
    has_other_integers = any(cell.isdecimal() for row in other_rows for cell in row)
    if len(other_rows) >= _MIN_ROWS_FOR_INTEGER_HEADER and not has_other_integers:
        return True
    return labels.count(labels[0]) == 1


def _has_footer_or_truncated_row(labels: list[str]) -> bool:
    """Returns whether the last label is like "Total", or a prefix of another one."""
    if len(labels) < _MIN_ROWS_FOR_FOOTER:
        return False
    last_label = labels[-1]
    if is_number(last_label) or labels.count(last_label) > 1:
        return False
    other_labels = set(labels) - {last_label}
    is_prefix = any(label.startswith(last_label) for label in other_labels)
    return is_prefix or bool(_FOOTER_LABEL_REGEX.fullmatch(last_label))
