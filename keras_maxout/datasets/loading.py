"""Selecting the reader for a data source, and loading the source through it."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from keras_maxout.datasets import (
    csv_reader,
    idx_reader,
    image_reader,
    npz_reader,
    tfds_reader,
)
from keras_maxout.datasets.csv_header import ExpectedColumns
from keras_maxout.datasets.dataset import Dataset
from keras_maxout.datasets.example_batch import ExampleBatch
from keras_maxout.datasets.labels import Label
from keras_maxout.datasets.messages import SUPPORTED_SOURCES_HINT
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.run_files import find_run_figure_files
from keras_maxout.utils.types import StrPath

SAMPLE_DATASET_NAME = "mnist-sample"
_SAMPLE_DATASET_DIRECTORY = Path(__file__).parent / "mnist_sample"
# In order of precedence. The image reader is last because it accepts any directory.
_FILE_READERS = (csv_reader, npz_reader, idx_reader, image_reader)


def load_data(
    source: StrPath = SAMPLE_DATASET_NAME, *, label: str | None = None
) -> Dataset:
    """Loads a classification dataset into memory.

    If the source has no labelled test split, a deterministic, stratified fifth of the
    examples is held out.

    Args:
        source: One of the following, in order of precedence: `"mnist-sample"`, which
            ships with the package; a CSV or TSV file, or a directory with a training
            and a test file; an `.npz` file; a directory of IDX files; directories of
            images, named by class; the name of a dataset in tensorflow-datasets.
        label: The name of the label column of a CSV file. Defaults to the column
            named `label`, `class` or `target`, or else `y`.

    Returns:
        The validated training and test splits.

    Raises:
        OSError: The data cannot be found, read or downloaded.
        TypeError: `source` is not a string or path, or `label` is not a string.
        ValueError: The data is corrupt, too large or invalid for classification, or
            `label` is passed for a source that is not CSV.

    Examples:
        >>> data = load_data("mnist-sample")
        >>> data.x_train.shape, data.x_test.shape, len(data.classes)
        ((5000, 28, 28), (1000, 28, 28), 10)
    """
    if not isinstance(label, str | None):
        raise TypeError(
            "`label` must be a column name as a string. Without a header, the names "
            f"are '0', '1', and so on. {format_received(label=label)}"
        )
    reader, path = _resolve_source(source)
    if reader is csv_reader:
        return csv_reader.load_dataset(path, label)
    if label is not None:
        raise ValueError(
            "`label` must be None unless the source is a CSV file. "
            + format_received(label=label)
        )
    if reader is tfds_reader:
        return tfds_reader.load_dataset(str(source))
    if reader is image_reader:
        return image_reader.load_dataset(path, find_run_figure_files)
    dataset = reader.load_dataset(path)
    if source == SAMPLE_DATASET_NAME:
        return dataclasses.replace(dataset, name=SAMPLE_DATASET_NAME)
    return dataset


def iter_example_batches(
    source: StrPath | Dataset,
    example_shape: tuple[int, ...],
    expected_columns: ExpectedColumns,
    classes: Sequence[Label],
) -> Iterator[ExampleBatch]:
    """Reads the examples of `source` for prediction. They need not be labelled.

    Args:
        source: A `Dataset`, one image file, or any `source` of `load_data`.
        example_shape: The shape of one model input, to which images are converted.
        expected_columns: The columns to read from a table, if it names any features.
        classes: The model's classes. A directory with one of these names labels the
            images in it.

    Returns:
        Batches of the test split if `source` has one, or else of all its examples.
    """
    if isinstance(source, Dataset):
        return _iter_test_split(source, expected_columns)
    reader, path = _resolve_source(source)
    if reader is csv_reader:
        return csv_reader.iter_batches(path, expected_columns)
    if reader is tfds_reader:
        return _iter_test_split(tfds_reader.load_dataset(str(source)), expected_columns)
    if reader is image_reader:
        return image_reader.iter_batches(
            path, example_shape, classes, find_run_figure_files
        )
    return reader.iter_batches(path)


def is_csv_source(source: StrPath) -> bool:
    """Returns whether `source` is a CSV file or a directory of CSV splits."""
    reader, _ = _resolve_source(source)
    return reader is csv_reader


def _iter_test_split(
    dataset: Dataset, expected_columns: ExpectedColumns
) -> Iterator[ExampleBatch]:
    x = dataset.with_columns(expected_columns.feature_names).x_test
    labels = [dataset.classes[class_index] for class_index in dataset.y_test]
    return iter([ExampleBatch(range(len(x)), x, labels)])


def _resolve_source(source: StrPath) -> tuple[ModuleType, Path]:
    """Returns the reader module for `source`, and `source` as a path."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "The data source must be a path, a dataset name or a `Dataset`. For arrays "
            "or a data frame, pass `Dataset.from_arrays(features, labels)`. "
            + format_received(type=type(source).__name__)
        )
    if source == SAMPLE_DATASET_NAME:
        return idx_reader, _SAMPLE_DATASET_DIRECTORY
    path = Path(source).expanduser()
    # `Path("")` is the working directory, which an empty string must not select.
    if source:
        for reader in _FILE_READERS:
            if reader.can_read_path(path):
                return reader, path
        if path.exists():
            raise ValueError(
                f"{path} contains no data in a supported format. "
                + SUPPORTED_SOURCES_HINT
            )
    # The suffix of a versioned name, such as `mnist:3.0.1`, is not alphabetic.
    has_file_extension = path.suffix[1:].isalpha()
    if isinstance(source, str) and source[:1].isalpha() and not has_file_extension:
        return tfds_reader, path
    raise FileNotFoundError(f"There is no file or directory '{source}'.")
