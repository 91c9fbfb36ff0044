"""Exporting a classifier to serving formats."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from keras_maxout.export import litert
from keras_maxout.export.exportable_model import ExportableModel
from keras_maxout.export.inference_model import build_inference_model
from keras_maxout.export.saved_model import write_saved_model
from keras_maxout.export.signature import (
    ServingSignature,
    build_serving_model,
    validate_classes,
    validate_columns,
)
from keras_maxout.export.tensorflow_process import export_in_subprocess
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.validation import require_extra

_MAX_CALIBRATION_EXAMPLE_COUNT = 500


class ExportFormat(NamedTuple):
    """A serving format.

    Attributes:
        file_name: The name of the exported file or directory.
        required_modules: The optional modules that write and run the file. The extra
            that installs them has the name of the format.
    """

    file_name: str
    required_modules: tuple[str, ...] = ()


FORMATS = {
    "saved_model": ExportFormat("saved_model"),
    "litert": ExportFormat("model.tflite"),
    "litert_int8": ExportFormat("model_int8.tflite"),
    "onnx": ExportFormat("model.onnx", ("tf2onnx", "onnxruntime")),
}


def validate_formats(format_names: Sequence[str]) -> list[str]:
    """Returns `format_names` without duplicates.

    Args:
        format_names: The `formats` argument of a command.

    Raises:
        ValueError: A name is not a key of `FORMATS`.
        ModuleNotFoundError: A format requires an extra that is not installed.
    """
    for format_name in format_names:
        if format_name not in FORMATS:
            raise ValueError(
                f"Each entry of `formats` must be one of {list(FORMATS)}. "
                + format_received(formats=format_names)
            )
        require_extra(format_name, *FORMATS[format_name].required_modules)
    return list(dict.fromkeys(format_names))


def export_model(
    model: keras.Model,
    format_names: Sequence[str],
    output_directory: Path,
    examples: np.ndarray,
    classes: Sequence[int | str] = (),
    columns: Sequence[str] = (),
) -> None:
    """Exports a function from `features` to `probabilities`, for any batch size.

    Args:
        model: A model with one input, and one output of class probabilities. Unless it
            is an `ExportableModel`, its layers are exported as they are.
        format_names: Keys of `FORMATS`.
        output_directory: The directory to write the files to.
        examples: Representative inputs, which calibrate the ranges of `litert_int8`.
        classes: The labels in the order of the outputs, for the SavedModel.
        columns: The feature names in the order of the input, for the SavedModel.

    Raises:
        OSError: The export subprocess failed, on a backend other than TensorFlow.
    """
    if not format_names:
        return
    shuffled_indices = np.random.default_rng(0).permutation(len(examples))
    examples = examples[shuffled_indices[:_MAX_CALIBRATION_EXAMPLE_COUNT]]
    signature = ServingSignature(
        input_shape=(None, *examples.shape[1:]),
        input_dtype="float32",
        output_count=model(examples[:1]).shape[-1],
        activation_name="softmax",
        classes=validate_classes(classes),
        columns=validate_columns(columns),
    )
    if isinstance(model, ExportableModel):
        model = build_inference_model(model)
    arguments = (format_names, output_directory, examples, signature)
    if keras.backend.backend() == "tensorflow":
        _write_formats(model, *arguments)
    else:
        export_in_subprocess(_write_formats, model, *arguments)


def _write_formats(
    model: keras.Model,
    format_names: Sequence[str],
    output_directory: Path,
    examples: np.ndarray,
    signature: ServingSignature,
) -> None:
    serving_model = build_serving_model(model, signature)
    for format_name in format_names:
        export_path = output_directory / FORMATS[format_name].file_name
        if format_name == "litert_int8":
            float_layer_names = litert.find_float_layer_names(model, examples)
            export_path.write_bytes(
                litert.convert_to_int8(serving_model, float_layer_names, examples)
            )
        elif format_name == "litert":
            export_path.write_bytes(litert.convert_to_float(serving_model))
        elif format_name == "saved_model":
            write_saved_model(serving_model, export_path, signature)
        else:
            serving_model.export(
                str(export_path),
                format=format_name,
                verbose=False,
                input_signature=signature.input_signature,
            )
