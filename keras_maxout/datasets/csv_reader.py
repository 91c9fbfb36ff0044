"""Reading CSV files as a `Dataset`, or as batches of examples.

Every non-blank line is a row, the header or a reported title; otherwise, an error names
its line number. Every column is a feature, the label, or reported as unused.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_maxout.datasets.csv_header import ExpectedColumns
from keras_maxout.datasets.csv_labels import convert_label_cells, parse_labels
from keras_maxout.datasets.csv_numbers import NumberParser
from keras_maxout.datasets.csv_parser import Chunk, CsvFile
from keras_maxout.datasets.csv_schema import Schema, infer_schema, is_row_index_name
from keras_maxout.datasets.dataset import Dataset
from keras_maxout.datasets.example_batch import ExampleBatch
from keras_maxout.datasets.labels import convert_numeric_labels, is_missing_value
from keras_maxout.datasets.messages import format_names
from keras_maxout.datasets.validation import (
    MAX_CHUNK_VALUE_COUNT,
    validate_byte_count,
    validate_float32_precision,
    validate_float32_size,
)

if TYPE_CHECKING:
    import pyarrow as pa

_FILE_NAME_REGEX = re.compile(r"(?i).*\.(csv|tsv|tab|txt|dat|data)(\.gz)?")
# In a directory, a `train.txt` is more often a list of images than a table.
_SPLIT_FILE_NAME_REGEX = re.compile(r"(?i)(?!\.|~\$).*\.[ct]sv(\.gz)?")


def can_read_path(path: Path) -> bool:
    """Returns whether `path` is a table file, or a directory with a split's file."""
    return any(_find_split_paths(path))


def load_dataset(path: Path, label_column: str | None) -> Dataset:
    """Returns the dataset in one file, or in a directory's training and test file."""
    train_path, test_path = _find_split_paths(path)
    if not train_path:
        raise FileNotFoundError(f"{path} has {test_path}, but no train.csv.")
    schema = _load_schema(train_path, ExpectedColumns(label_name=label_column))
    label_column = schema.require_label_column(label_column)
    # `get_column_indices` rejects a duplicate name before any row is read.
    schema.get_column_indices([name for name in schema.column_names if name])

    identifier_candidate_indices = schema.find_identifier_candidates()
    label_column_index = schema.column_names.index(label_column)
    line_numbers, columns_by_index = _read_columns(
        schema, [label_column_index, *identifier_candidate_indices]
    )
    labels = parse_labels(
        schema, label_column, columns_by_index[label_column_index], line_numbers
    )
    feature_names = _select_feature_names(
        schema, label_column, columns_by_index, line_numbers
    )
    x_train = _read_features(schema, feature_names, len(labels))
    notes = [
        f"label column {label_column!r}",
        *_describe_unused_content(schema, [label_column, *feature_names]),
    ]

    headerless_width = None if schema.header else len(schema.column_names)
    x_test = None
    if test_path:
        expected_columns = ExpectedColumns(
            feature_names, label_column, headerless_width
        )
        x_test, test_labels, test_notes = _read_test_split(test_path, expected_columns)
        labels += test_labels
        notes += test_notes
    y = np.array(convert_numeric_labels(labels), object)
    # A held-out test split originates in the training file.
    test_origin_path = test_path if test_path else train_path
    origins = []
    for split_path in (train_path, test_origin_path):
        origins += [str(split_path), f"The column {label_column!r} of {split_path}"]
    dataset = Dataset.from_arrays(
        x_train,
        y[: len(x_train)],
        x_test,
        None if x_test is None else y[len(x_train) :],
        name=f"{path.absolute()} ({'; '.join(notes)})",
        origins=origins,
    )
    return dataclasses.replace(
        dataset,
        columns=tuple(feature_names),
        label=label_column,
        headerless_width=headerless_width,
    )


def iter_batches(
    path: Path, expected_columns: ExpectedColumns
) -> Iterator[ExampleBatch]:
    """Yields the rows of a file, or of a directory's test file, in constant memory."""
    train_path, test_path = _find_split_paths(path)
    if test_path:
        path = test_path
    elif train_path:
        path = train_path
    schema = infer_schema(CsvFile(path), expected_columns)
    label_column = _find_optional_label_column(schema, expected_columns)
    feature_names = expected_columns.feature_names
    if not feature_names:
        # A model that was trained on arrays takes all columns except row indices.
        feature_names = [
            name
            for name in schema.column_names
            if name != label_column and not is_row_index_name(name)
        ]
    if not feature_names:
        raise ValueError(f"{schema.file.path} has no feature column.")
    label_column_indices = schema.get_column_indices(
        [label_column] if label_column else []
    )
    notes = _describe_titles(schema)
    row_count = 0
    for chunk, x in _iter_feature_chunks(schema, feature_names, label_column_indices):
        labels: Sequence[str | None] = [None] * len(x)
        if label_column:
            label_cells = chunk.columns_by_index[label_column_indices[0]]
            labels = convert_label_cells(schema, label_cells)
        yield ExampleBatch(range(row_count, row_count + len(x)), x, labels, notes)
        row_count += len(x)


def _find_split_paths(path: Path) -> tuple[Path | None, Path | None]:
    """Returns the training file and the test file, or `None` for either."""
    if not path.is_dir():
        if _FILE_NAME_REGEX.fullmatch(path.name) and path.is_file():
            return path, None
        return None, None
    table_paths = sorted(
        file for file in path.iterdir() if _SPLIT_FILE_NAME_REGEX.fullmatch(file.name)
    )

    def find_split_path(split_name: str) -> Path | None:
        split_regex = re.compile(rf"(?<![a-z]){split_name}(ing)?(?![a-z])")
        matching_paths = [
            file for file in table_paths if split_regex.search(file.name.lower())
        ]
        exact_match_paths = [
            file for file in matching_paths if split_regex.fullmatch(file.stem.lower())
        ]
        if exact_match_paths:
            matching_paths = exact_match_paths
        if len(matching_paths) > 1:
            file_names = format_names([file.name for file in matching_paths])
            raise ValueError(
                f"{path} contains several {split_name} files: {file_names}."
            )
        return matching_paths[0] if matching_paths else None

    return find_split_path("train"), find_split_path("test")


def _load_schema(path: Path, expected_columns: ExpectedColumns) -> Schema:
    """Returns the schema of a file, which must be small enough to load into memory."""
    validate_byte_count(path.stat().st_size, path)
    return infer_schema(CsvFile(path), expected_columns)


def _read_test_split(
    path: Path, expected_columns: ExpectedColumns
) -> tuple[np.ndarray | None, list[str], list[str]]:
    """Returns the features, labels and notes; `None, [], [note]` if unlabelled."""
    schema = _load_schema(path, expected_columns)
    # `get_column_indices` rejects a missing feature even if the file has no labels.
    schema.get_column_indices(expected_columns.feature_names)
    if label_column := _find_optional_label_column(schema, expected_columns):
        [label_column_index] = schema.get_column_indices([label_column])
        line_numbers, columns_by_index = _read_columns(schema, [label_column_index])
        label_cells = columns_by_index[label_column_index]
        if not all(map(is_missing_value, label_cells.unique().to_pylist())):
            labels = parse_labels(schema, label_column, label_cells, line_numbers)
            x = _read_features(schema, expected_columns.feature_names, len(labels))
            used_column_names = [label_column, *expected_columns.feature_names]
            notes = _describe_unused_content(schema, used_column_names)
            return x, labels, [f"in {path.name}, {note}" for note in notes]
    return (
        None,
        [],
        [f"{path.name} has no labels in column {expected_columns.label_name!r}"],
    )


def _find_optional_label_column(
    schema: Schema, expected_columns: ExpectedColumns
) -> str | None:
    label_column = schema.find_label_column(
        expected_columns.label_name, expected_columns.feature_names
    )
    if label_column:
        return label_column
    return schema.find_label_column(None, expected_columns.feature_names)


def _iter_chunks(schema: Schema, column_indices: Sequence[int]) -> Iterator[Chunk]:
    first_line_number = schema.rows[0].line_number
    distinct_indices = list(dict.fromkeys(column_indices))
    return schema.file.iter_chunks(
        first_line_number,
        len(schema.column_names),
        distinct_indices,
        schema.get_unique_header_text(),
    )


def _read_columns(
    schema: Schema, column_indices: Sequence[int]
) -> tuple[np.ndarray, dict[int, pa.ChunkedArray]]:
    """Returns the line number of each row, and Arrow strings by column index."""
    import pyarrow as pa
    import pyarrow.compute as pc

    line_number_chunks = []
    row_count = 0
    chunks_by_column_index: dict[int, list[pa.Array]] = {
        index: [] for index in column_indices
    }
    for chunk in _iter_chunks(schema, column_indices):
        row_count += len(chunk.line_numbers)
        value_count = row_count * (len(schema.column_names) - 1)
        validate_float32_size(value_count, schema.file.path)
        line_number_chunks.append(np.array(chunk.line_numbers))
        for index, cells in chunk.columns_by_index.items():
            chunks_by_column_index[index].append(pc.utf8_trim_whitespace(cells))
    columns_by_index = {
        index: pa.chunked_array(chunks)
        for index, chunks in chunks_by_column_index.items()
    }
    return np.concatenate(line_number_chunks), columns_by_index


def _select_feature_names(
    schema: Schema,
    label_column: str,
    columns_by_index: dict[int, pa.ChunkedArray],
    line_numbers: np.ndarray,
) -> list[str]:
    """Returns the names of all columns but the label, identifiers and empty ones."""
    import pyarrow.compute as pc

    feature_names = []
    identifier_names = []
    for index, name in enumerate(schema.column_names):
        if name == label_column:
            continue
        cells = columns_by_index.get(index)
        if not name:
            has_value = pc.not_equal(cells, "")
            value_row_index = pc.index(has_value, True).as_py()
            # An unnamed first column is the index of a data frame.
            if index > 0 and value_row_index >= 0:
                raise schema.file.make_error(
                    line_numbers[value_row_index],
                    f"has a value in column {index}, which has no name in the header.",
                )
        elif cells is not None and schema.is_identifier_column(index, cells):
            identifier_names.append(name)
        else:
            feature_names.append(name)
    if feature_names:
        return feature_names
    # In a sorted file, a single feature of distinct integers resembles an identifier.
    if len(identifier_names) == 1 and not is_row_index_name(identifier_names[0]):
        return identifier_names
    raise ValueError(f"{schema.file.path} has no feature column.")


def _iter_feature_chunks(
    schema: Schema,
    feature_names: Sequence[str],
    extra_column_indices: Sequence[int] = (),
) -> Iterator[tuple[Chunk, np.ndarray]]:
    feature_indices = schema.get_column_indices(feature_names)
    number_parser = NumberParser(schema.file, schema.column_names, feature_indices)
    for chunk in _iter_chunks(schema, [*feature_indices, *extra_column_indices]):
        yield chunk, number_parser.parse_chunk(chunk)
    number_parser.validate_decimal_separator()


def _read_features(
    schema: Schema, feature_names: Sequence[str], row_count: int
) -> np.ndarray:
    x = np.empty((row_count, len(feature_names)), "float32")
    sample_stride = x.size // MAX_CHUNK_VALUE_COUNT + 1
    float64_samples = []
    end_index = 0
    for _, values in _iter_feature_chunks(schema, feature_names):
        start_index = end_index
        end_index += len(values)
        x[start_index:end_index] = values
        float64_samples.append(values[::sample_stride].copy())
    if end_index != row_count:
        raise ValueError(f"{schema.file.path} changed while it was being read.")
    validate_float32_precision(
        np.concatenate(float64_samples), schema.file.path, feature_names
    )
    return x


def _describe_titles(schema: Schema) -> list[str]:
    return [
        f"title {title.text.rstrip(schema.file.delimiter)[:40]!r} on line "
        f"{title.line_number} skipped"
        for title in schema.titles
    ]


def _describe_unused_content(
    schema: Schema, used_column_names: Sequence[str]
) -> list[str]:
    """Returns notes on the titles and on the columns not in `used_column_names`."""
    used_name_set = set(used_column_names)
    column_descriptions = [
        repr(name) if name else f"unnamed column {index}"
        for index, name in enumerate(schema.column_names)
        if name not in used_name_set
    ]
    notes = _describe_titles(schema)
    if column_descriptions:
        notes.append(f"{', '.join(column_descriptions)} left out")
    return notes
