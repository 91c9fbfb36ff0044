"""Loading a command's model and data, and checking that they match."""

import dataclasses
import json
import math
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from keras_maxout.datasets import Dataset, load_data
from keras_maxout.datasets.labels import Label, encode_labels
from keras_maxout.datasets.loading import is_csv_source
from keras_maxout.datasets.validation import squeeze_shape
from keras_maxout.runs.checksums import compute_checksum, read_checksums
from keras_maxout.runs.feature_ranges import FeatureRangeValidator
from keras_maxout.runs.metrics import Metrics
from keras_maxout.utils.errors import get_root_cause, summarize_error
from keras_maxout.utils.image_detection import ImageDetector
from keras_maxout.utils.run_files import METRICS_FILE, MODEL_FILE
from keras_maxout.utils.types import Shape, StrPath

type ModelSource = StrPath | keras.Model
type DataSource = StrPath | Dataset


def load_dataset(source: DataSource, label_column: str | None) -> Dataset:
    """Returns `source` if it is a `Dataset`, or else the result of `load_data`."""
    if isinstance(source, Dataset):
        return source
    return load_data(source, label=label_column)


def get_model_path(source: StrPath) -> Path:
    """Returns the model file for the path of a file or of a run's output directory."""
    path = Path(source).expanduser()
    return path / MODEL_FILE if path.is_dir() else path


def load_model_and_metrics(source: ModelSource) -> tuple[keras.Model, Metrics]:
    """Returns a single-input model, and the metrics of its run, which may be empty."""
    if isinstance(source, keras.Model):
        model = source
        metrics = {}
    else:
        model_path = get_model_path(source)
        model = _load_model_file(model_path)
        metrics = _read_metrics(model_path)
    symbolic_inputs = getattr(model, "inputs", None)
    input_count = len(symbolic_inputs) if symbolic_inputs else 0
    if input_count != 1:
        raise ValueError(
            "`model` must be Sequential or functional, with one input. Received: a "
            f"{type(model).__name__} with {input_count} symbolic inputs"
        )
    return model, metrics


def load_model_and_data(
    model_source: ModelSource, data_source: DataSource, label_column: str | None = None
) -> tuple[keras.Model, Dataset]:
    """Returns the model, and the data in the model's input shape and class order."""
    model, metrics = load_model_and_metrics(model_source)
    is_csv = isinstance(data_source, str | os.PathLike) and is_csv_source(data_source)
    if is_csv and not label_column:
        label_column = metrics.get("label")
    dataset = load_dataset(data_source, label_column)
    dataset = dataset.with_columns(metrics.get("columns", ()))
    dataset = dataclasses.replace(
        dataset,
        x_train=reshape_model_inputs(model, dataset.x_train),
        x_test=reshape_model_inputs(model, dataset.x_test),
    )
    range_validator = FeatureRangeValidator(metrics, dataset.x_train.shape[1:])
    range_validator.update(dataset.x_train)
    range_validator.validate(dataset.name)
    return model, _remap_labels(dataset, metrics.get("classes", dataset.classes))


def reshape_model_inputs(model: keras.Model, x: np.ndarray) -> np.ndarray:
    """Returns the examples in `x`, reshaped to the input shape of `model`.

    The shapes may differ by flattening, by axes of length 1 and by dynamic axes.
    """
    expected_shape = model.inputs[0].shape[1:]
    actual_shape = x.shape[1:]
    if _is_compatible_shape(expected_shape, actual_shape):
        return x
    # A dynamic axis (`None`) becomes size 0, so that the shape check below fails.
    static_shape = [0 if size is None else size for size in expected_shape]
    expected_squeezed_shape = squeeze_shape(static_shape)
    actual_squeezed_shape = squeeze_shape(actual_shape)
    is_either_flat = min(len(expected_squeezed_shape), len(actual_squeezed_shape)) <= 1
    has_same_size = math.prod(expected_squeezed_shape) == math.prod(
        actual_squeezed_shape
    )
    if expected_squeezed_shape != actual_squeezed_shape and not (
        is_either_flat and has_same_size
    ):
        raise ValueError(
            f"The model expects examples of shape {expected_shape}, but the data has "
            f"{actual_shape}."
        )
    return x.reshape(len(x), *static_shape)


def infer_image_shape(x: np.ndarray) -> tuple[int, int, int] | None:
    """Returns the `(height, width, channels)` of the examples, if they are images.

    Axes of length 1 are ignored. Flat examples may be table rows, and give `None`.
    """
    example = x[0].squeeze()
    if example.ndim < 2:
        return None
    return ImageDetector(example[None]).infer_shape()


def _load_model_file(model_path: Path) -> keras.Model:
    if not model_path.is_file():
        raise FileNotFoundError(f"The model file '{model_path}' does not exist.")
    if model_path.suffix != ".keras" or not zipfile.is_zipfile(model_path):
        raise ValueError(f"'{model_path}' is not a .keras file, or is truncated.")
    try:
        return keras.saving.load_model(model_path, compile=False, safe_mode=True)
    except (KeyError, OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        # At each nesting level, Keras wraps the cause in a copy of the whole config.
        error_summary = summarize_error(get_root_cause(error))
        raise ValueError(f"Cannot load '{model_path}': {error_summary}") from error


def _read_metrics(model_path: Path) -> Metrics:
    """Returns the metrics that a run wrote next to `model_path`, or an empty dict."""
    metrics_path = model_path.with_name(METRICS_FILE)
    if model_path.name != MODEL_FILE or not metrics_path.is_file():
        return {}
    try:
        metrics = dict(json.loads(metrics_path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot read '{metrics_path}': {error}") from error
    recorded_checksum = metrics.get("model_sha256")
    if not recorded_checksum:
        recorded_checksum = read_checksums(model_path.parent).get(MODEL_FILE)
    if recorded_checksum and recorded_checksum != compute_checksum(model_path):
        raise ValueError(
            f"The SHA-256 checksum of '{model_path}' is not the one that its run "
            f"recorded, so the labels and columns in '{metrics_path}' may belong to "
            "another model. Copy a run's output directory as a whole."
        )
    return metrics


def _is_compatible_shape(expected_shape: Shape, actual_shape: tuple[int, ...]) -> bool:
    return len(expected_shape) == len(actual_shape) and all(
        expected_size in (None, actual_size)
        for expected_size, actual_size in zip(expected_shape, actual_shape, strict=True)
    )


def _remap_labels(dataset: Dataset, model_classes: Sequence[Label]) -> Dataset:
    """Returns `dataset` with its labels encoded as indices into `model_classes`.

    Labels match by value, since one source has `0` where another has `"0"`. If no label
    matches, the class counts are equal, and `dataset.classes` or `model_classes` is an
    index range, they match by index. For example, IDX files have class indices where
    tensorflow-datasets has class names.
    """
    class_indices = encode_labels(dataset.classes, model_classes)
    has_no_match = (class_indices < 0).all()
    has_same_class_count = len(model_classes) == len(dataset.classes)
    is_either_index_range = _is_index_range(model_classes) or _is_index_range(
        dataset.classes
    )
    if has_no_match and has_same_class_count and is_either_index_range:
        class_indices = np.arange(len(model_classes), dtype="int32")
    if (class_indices < 0).any():
        raise ValueError(
            f"{dataset.name} has the label "
            f"{dataset.classes[class_indices.argmin()]!r}, which is not among the "
            f"`classes` in the model's {METRICS_FILE}."
        )
    return dataclasses.replace(
        dataset,
        y_train=class_indices[dataset.y_train],
        y_test=class_indices[dataset.y_test],
        classes=tuple(model_classes),
    )


def _is_index_range(classes: Sequence[Label]) -> bool:
    """Returns whether the labels are 0, 1, 2 and so on, as integers or as strings."""
    return all(str(label) == str(index) for index, label in enumerate(classes))
