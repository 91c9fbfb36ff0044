"""The `predict` command: writes a classifier's predicted labels as CSV."""

import csv
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import keras
import numpy as np

from keras_maxout.datasets import Dataset
from keras_maxout.datasets.csv_header import ExpectedColumns
from keras_maxout.datasets.labels import encode_labels, is_missing_value
from keras_maxout.datasets.loading import iter_example_batches
from keras_maxout.datasets.validation import MAX_CHUNK_VALUE_COUNT
from keras_maxout.runs.console import format_prediction_counts, write_stdout
from keras_maxout.runs.feature_ranges import FeatureRangeValidator
from keras_maxout.runs.inputs import (
    DataSource,
    get_model_path,
    load_model_and_metrics,
    reshape_model_inputs,
)
from keras_maxout.runs.metrics import Metrics
from keras_maxout.utils.run_files import METRICS_FILE, MODEL_FILE
from keras_maxout.utils.types import StrPath

_CSV_HEADER = ("input", "label", "probability")
_MAX_HEADER_BYTES = 100
_STDOUT_CHUNK_LENGTH = 2**16
# A spreadsheet evaluates a cell with such a prefix, unless it is a negative number.
_FORMULA_PREFIX_REGEX = re.compile(r"\s*(?!-[\d.]+\Z)[-=+@\t\r]")


def predict(
    model: StrPath,
    data: DataSource,
    *,
    out: StrPath | None = None,
    overwrite: bool = False,
    verbose: bool = True,
) -> dict[str, int]:
    """Writes each example's most probable label as CSV: `input,label,probability`.

    This function implements `keras-maxout predict`. It writes nothing until it has read
    and validated all of the data.

    Args:
        model: An output directory of `train` or `prune`, or the `model.keras` in it.
        data: One image file, a `Dataset`, or any source that `load_data` accepts, with
            or without labels. If it has a test split, only that split is read.
        out: The output file. Defaults to standard output.
        overwrite: Whether an existing `out` may be replaced.
        verbose: Whether to print the counts to standard error.

    Returns:
        The counts of `examples`, of those `labelled` with one of the model's classes,
        of the `errors` among those, and of the examples with `other_labels`.

    Raises:
        ValueError: The model has no `metrics.json`, or `data` does not match it.
        FileExistsError: `out` exists and may not be replaced.
        OSError: `out` is not writable.
    """
    output_path = None
    target_path = None
    if out is not None:
        output_path = Path(out).expanduser()
        input_sources = [get_model_path(model).parent, data]
        _validate_output_path(output_path, input_sources, overwrite)
        # Replacing the target of a symbolic link preserves the link.
        target_path = output_path.resolve()
    classifier, metrics = load_model_and_metrics(model)
    if "classes" not in metrics:
        raise ValueError(
            f"The model's labels are unknown: keep it as {MODEL_FILE}, next to the "
            f"{METRICS_FILE} that `train` wrote. For any other model, call "
            f"`keras.Model.predict`. Received: model='{model}'"
        )

    # Within one directory, the final rename is atomic.
    parent_directory = None if target_path is None else target_path.parent
    with tempfile.TemporaryDirectory(
        prefix=".", dir=parent_directory
    ) as temporary_directory:
        temporary_path = Path(temporary_directory, "predictions.csv")
        with temporary_path.open(
            "w", encoding="utf-8", errors="replace", newline=""
        ) as file:
            counts, reader_notes = _write_predictions(file, classifier, metrics, data)
        if target_path is None:
            _copy_to_stdout(temporary_path)
        else:
            _replace_file(temporary_path, target_path)
    if verbose:
        for line in (*reader_notes, *format_prediction_counts(counts, output_path)):
            print(line, file=sys.stderr)
    return counts


def _write_predictions(
    output_file: IO[str], model: keras.Model, metrics: Metrics, data_source: DataSource
) -> tuple[dict[str, int], Sequence[str]]:
    """Writes a row for each example, and returns the counts and the reader's notes."""
    classes = metrics["classes"]
    class_cells = [_escape_csv_formula(label) for label in classes]
    example_shape = tuple(model.inputs[0].shape[1:])
    range_validator = FeatureRangeValidator(metrics, example_shape)
    counts = dict.fromkeys(["examples", "labelled", "errors", "other_labels"], 0)
    writer = csv.writer(output_file, lineterminator="\n")
    writer.writerow(_CSV_HEADER)
    expected_columns = _get_expected_columns(metrics)
    for batch in iter_example_batches(
        data_source, example_shape, expected_columns, classes
    ):
        x = reshape_model_inputs(model, batch.x)
        range_validator.update(x)
        probabilities = _predict_probabilities(model, x)
        y_predicted = probabilities.argmax(axis=1)
        confidences = probabilities.max(axis=1).tolist()
        for example_id, class_index, confidence in zip(
            batch.example_ids, y_predicted, confidences, strict=True
        ):
            input_cell = _escape_csv_formula(example_id)
            writer.writerow([input_cell, class_cells[class_index], f"{confidence:.4f}"])
        _update_counts(counts, batch.labels, y_predicted, classes)
    range_validator.validate(
        data_source.name if isinstance(data_source, Dataset) else data_source
    )
    return counts, batch.notes


def _update_counts(
    counts: dict[str, int],
    labels: Sequence[object],
    y_predicted: np.ndarray,
    classes: Sequence[object],
) -> None:
    y_true = encode_labels(labels, classes)
    is_labelled = y_true >= 0
    counts["examples"] += len(y_predicted)
    counts["labelled"] += int(is_labelled.sum())
    counts["errors"] += int((is_labelled & (y_predicted != y_true)).sum())
    for label, is_known_class in zip(labels, is_labelled, strict=True):
        if is_known_class or label is None:
            continue
        if not is_missing_value(str(label)):
            counts["other_labels"] += 1


def _get_expected_columns(metrics: Metrics) -> ExpectedColumns:
    feature_columns = metrics.get("columns", [])
    label_column = metrics.get("label")
    implied_column_count = None
    # Runs up to format 5 do not record `headerless_width`. Numeric column names imply a
    # file without a header, in which they are the column indices.
    if label_column:
        column_names = [label_column, *feature_columns]
        if all(name.isdecimal() for name in column_names):
            implied_column_count = max(int(name) for name in column_names) + 1
    headerless_width = metrics.get("headerless_width", implied_column_count)
    return ExpectedColumns(feature_columns, label_column, headerless_width)


def _predict_probabilities(model: keras.Model, x: np.ndarray) -> np.ndarray:
    batch_count = min(x.size // (2 * MAX_CHUNK_VALUE_COUNT) + 1, len(x))
    batches = np.array_split(x.astype("float32", copy=False), batch_count)
    return np.concatenate([model.predict_on_batch(batch) for batch in batches])


def _escape_csv_formula(value: object) -> str:
    text = str(value)
    return f"'{text}" if _FORMULA_PREFIX_REGEX.match(text) else text


def _validate_output_path(
    output_path: Path, input_sources: Sequence[DataSource], overwrite: bool
) -> None:
    is_special_file = output_path.exists() and not output_path.is_file()
    if is_special_file or not os.access(output_path.resolve().parent, os.W_OK):
        raise OSError(
            f"Cannot write to '{output_path}': `out` must be a regular file in an "
            "existing, writable directory."
        )
    if not output_path.exists():
        return
    input_paths = [
        Path(source).expanduser().resolve()
        for source in input_sources
        if isinstance(source, str | os.PathLike)
    ]
    resolved_path = output_path.resolve()
    is_input = any(
        resolved_path.is_relative_to(input_path) for input_path in input_paths
    )
    if not _has_predictions_header(output_path) and is_input:
        raise FileExistsError(
            f"Cannot overwrite '{output_path}': it is among the inputs. Pass a "
            "different `out`."
        )
    if not overwrite:
        raise FileExistsError(
            f"'{output_path}' already exists. Pass a different `out`, or replace it "
            "with --overwrite (`overwrite=True` in Python)."
        )


def _has_predictions_header(path: Path) -> bool:
    with path.open("rb") as file:
        first_line = file.readline(_MAX_HEADER_BYTES).strip()
    return first_line == ",".join(_CSV_HEADER).encode()


def _copy_to_stdout(path: Path) -> None:
    with path.open(encoding="utf-8", newline="") as file:
        while text := file.read(_STDOUT_CHUNK_LENGTH):
            write_stdout(text)


def _replace_file(source_path: Path, target_path: Path) -> None:
    """Renames `source_path` to `target_path`, whose permission bits are preserved."""
    if target_path.exists():
        shutil.copymode(target_path, source_path)
    source_path.replace(target_path)
