"""Running exported files and comparing their outputs with the Keras model's."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import keras
import numpy as np

from keras_maxout.export.exporters import FORMATS
from keras_maxout.export.litert import create_interpreter
from keras_maxout.export.saved_model import encode_labels
from keras_maxout.utils.errors import summarize_error
from keras_maxout.utils.types import Tensor

_BATCH_SIZE = 1000
# The largest absolute error of a probability.
_FLOAT32_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 0.25
# A class with at least this fraction of the top probability counts as a near tie.
_NEAR_TIE_RATIO = 0.8


class ExportReport(TypedDict):
    """An entry of `exports` in `metrics.json`.

    Attributes:
        file: The name of the exported file or directory.
        bytes: Its total size in bytes.
        test_errors: The number of misclassified examples, or `None` if it cannot run.
        problem: The reason that it failed verification, or `None` if it passed.
    """

    file: str
    bytes: int
    test_errors: int | None
    problem: str | None


def verify_exports(
    model: keras.Model,
    model_path: Path,
    format_names: Sequence[str],
    x: np.ndarray,
    y: np.ndarray,
    classes: Sequence[int | str],
) -> Iterator[tuple[str, ExportReport]]:
    """Runs each exported file and compares its outputs with those of `model`.

    Args:
        model: The model that was exported.
        model_path: Its `.keras` file, in the same directory as the exported files.
        format_names: The keys of `FORMATS` that were exported.
        x: The test examples.
        y: Their class indices.
        classes: The labels that `predict_labels` of the SavedModel must return.

    Yields:
        Each format name with its report.
    """
    if not format_names:
        return
    expected_outputs = _compute_reference_outputs(model, model_path, x)
    is_float32_model = all(layer.compute_dtype == "float32" for layer in model.layers)
    for format_name in format_names:
        export_path = model_path.with_name(FORMATS[format_name].file_name)
        report = ExportReport(
            file=export_path.name,
            bytes=_compute_byte_count(export_path),
            test_errors=None,
            problem=None,
        )
        is_float32 = is_float32_model and format_name != "litert_int8"
        try:
            actual_outputs = run_exported_model(format_name, export_path.parent, x)
            report["problem"] = describe_mismatch(
                actual_outputs, expected_outputs, is_float32
            )
            report["test_errors"] = int(
                np.count_nonzero(actual_outputs.argmax(axis=1) != y)
            )
            if format_name == "saved_model" and not report["problem"]:
                report["problem"] = describe_label_mismatch(
                    export_path, x, actual_outputs, classes
                )
        # Each runtime raises its own exception types.
        except Exception as error:
            report["problem"] = f"inference failed ({summarize_error(error)})"
        yield format_name, report


def run_exported_model(
    format_name: str, export_directory: Path, x: np.ndarray
) -> np.ndarray:
    """Returns the `probabilities` that an exported file computes in its own runtime.

    Args:
        format_name: A key of `FORMATS`.
        export_directory: The directory that contains the file.
        x: The `features` input.
    """
    export_path = export_directory / FORMATS[format_name].file_name
    return _run_signature(format_name, export_path, x)["probabilities"]


def describe_label_mismatch(
    saved_model_path: Path,
    x: np.ndarray,
    probabilities: np.ndarray,
    classes: Sequence[int | str],
) -> str | None:
    """Returns how `predict_labels` contradicts `serving_default`, or `None`.

    Args:
        saved_model_path: The directory of the SavedModel.
        x: The `features` input.
        probabilities: The outputs of `serving_default` for `x`.
        classes: The labels in the order of the outputs.
    """
    outputs = _run_signature("saved_model", saved_model_path, x, "predict_labels")
    expected_labels = encode_labels(classes)[outputs["probabilities"].argmax(axis=1)]
    max_errors = np.abs(outputs["probabilities"] - probabilities).max(axis=1)
    is_same_label = outputs["labels"] == expected_labels
    is_match = is_same_label & (max_errors <= _FLOAT32_TOLERANCE)
    if is_match.all():
        return None
    return (
        "its `predict_labels` differs from `serving_default` on "
        f"{np.count_nonzero(~is_match):,} of {len(x):,} examples"
    )


def describe_mismatch(
    actual_outputs: np.ndarray, expected_outputs: np.ndarray, is_float32: bool
) -> str | None:
    """Returns how two sets of probabilities differ, or `None` if only by rounding.

    Args:
        actual_outputs: The outputs of an exported file, of shape `(examples, classes)`.
        expected_outputs: The outputs of the Keras model.
        is_float32: Whether both were computed in float32. If not, the tolerance is
            larger, a near tie may resolve to another class, and one example plus 1% of
            the examples may exceed those limits.
    """
    example_count = len(actual_outputs)
    if is_float32:
        tolerance = _FLOAT32_TOLERANCE
        max_mismatch_count = 0
    else:
        tolerance = _LOW_PRECISION_TOLERANCE
        max_mismatch_count = 1 + example_count // 100
    is_close = np.abs(actual_outputs - expected_outputs).max(axis=1) <= tolerance
    y_predicted = actual_outputs.argmax(axis=1)
    near_tie_thresholds = _NEAR_TIE_RATIO * expected_outputs.max(axis=1)
    expected_probabilities = expected_outputs[np.arange(example_count), y_predicted]
    is_class_mismatch = expected_probabilities < near_tie_thresholds
    mismatch_count = np.count_nonzero(~is_close | is_class_mismatch)
    if mismatch_count <= max_mismatch_count:
        return None
    return (
        f"its outputs differ from the Keras model's on {mismatch_count:,} of "
        f"{example_count:,} examples"
    )


def _compute_reference_outputs(
    model: keras.Model, model_path: Path, x: np.ndarray
) -> np.ndarray:
    """Returns the outputs of `model`, saved at `model_path`, computed on the CPU.

    A GPU or TPU rounds the operands of float32 products to TF32 or bfloat16, which
    changes the probabilities by more than `_FLOAT32_TOLERANCE`.
    """
    with keras.device("cpu:0"):
        # Only TensorFlow copies weights to the device of an operation automatically.
        if keras.backend.backend() != "tensorflow":
            model = keras.saving.load_model(model_path, compile=False)
        batches = np.split(x, range(_BATCH_SIZE, len(x), _BATCH_SIZE))
        batch_outputs = [keras.ops.convert_to_numpy(model(batch)) for batch in batches]
    return np.concatenate(batch_outputs, dtype="float32")


def _run_signature(
    format_name: str,
    export_path: Path,
    x: np.ndarray,
    signature_name: str = "serving_default",
) -> dict[str, np.ndarray]:
    """Returns the named outputs of an exported file for `x`, computed on the CPU."""
    import tensorflow as tf

    with tf.device("CPU:0"):
        function = _load_serving_function(format_name, export_path, signature_name)
        # The first batch has one row, which verifies that the batch size is dynamic.
        batches = np.split(x, range(1, len(x), _BATCH_SIZE))
        batch_outputs = [function(features=batch) for batch in batches]
    return {
        output_name: np.concatenate([outputs[output_name] for outputs in batch_outputs])
        for output_name in batch_outputs[0]
    }


def _load_serving_function(
    format_name: str, export_path: Path, signature_name: str
) -> Callable[..., Mapping[str, Tensor]]:
    """Returns a function from the keyword argument `features` to the named outputs."""
    if format_name == "onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(str(export_path))

        def run_session(features: np.ndarray) -> dict[str, np.ndarray]:
            (probabilities,) = session.run(["probabilities"], {"features": features})
            return {"probabilities": probabilities}

        return run_session
    if format_name == "saved_model":
        import tensorflow as tf

        # TensorFlow treats the path as a glob pattern, and so fails on `run[1]`.
        with tempfile.TemporaryDirectory() as temporary_directory:
            copy_path = shutil.copytree(export_path, f"{temporary_directory}/copy")
            saved_model = tf.saved_model.load(copy_path)

        # The closure references `saved_model`, since a signature alone does not
        # prevent the garbage collection of the variables.
        def run_signature(features: np.ndarray) -> dict[str, Tensor]:
            return saved_model.signatures[signature_name](features=features)

        return run_signature
    return create_interpreter(export_path.read_bytes()).get_signature_runner()


def _compute_byte_count(path: Path) -> int:
    """Returns the size in bytes of a file, or of all files in a directory tree."""
    entry_paths = [path, *path.rglob("*")]
    return sum(
        entry_path.stat().st_size for entry_path in entry_paths if entry_path.is_file()
    )
