"""Conversion of a Keras model to LiteRT, in floating point or quantized to int8."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import keras
import numpy as np

if TYPE_CHECKING:
    import tensorflow as tf

_INT8_STEP_COUNT = 255
# The maximum absolute error in an output that quantizing the input may cause.
_INPUT_QUANTIZATION_TOLERANCE = 0.02


def convert_to_float(model: keras.Model) -> bytes:
    """Returns the content of an unquantized LiteRT file for `model`."""
    with _open_converter(model) as converter:
        return converter.convert()


def convert_to_int8(
    model: keras.Model,
    float_layer_names: Sequence[str],
    calibration_examples: np.ndarray,
) -> bytes:
    """Returns the content of a quantized LiteRT file for `model`.

    Args:
        model: The model to convert.
        float_layer_names: The layers whose operations stay in floating point.
        calibration_examples: The inputs that calibrate the quantization ranges.
    """
    import tensorflow as tf

    with _open_converter(model) as converter:
        tensor_details = create_interpreter(converter.convert()).get_tensor_details()
        float_node_names = [
            tensor_info["name"]
            for tensor_info in tensor_details
            if any(
                f"/{layer_name}/" in tensor_info["name"]
                for layer_name in float_layer_names
            )
        ]
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: (
            [x[None]] for x in calibration_examples
        )
        # Only `QuantizationDebugger` can leave individual operations unquantized.
        with warnings.catch_warnings(action="ignore"):
            debugger = tf.lite.experimental.QuantizationDebugger(
                converter=converter,
                debug_options=tf.lite.experimental.QuantizationDebugOptions(
                    denylisted_nodes=float_node_names
                ),
            )
            return debugger.get_nondebug_quantized_model()


def find_float_layer_names(model: keras.Model, examples: np.ndarray) -> list[str]:
    """Returns the names of the layers that must not be quantized.

    If rounding all features of `examples` to one 8-bit scale changes the outputs of
    `model`, these are the layers before the first one with a `kernel`. Otherwise the
    list is empty.
    """
    range_width = max(examples.max(), 0) - min(examples.min(), 0)
    quantization_step = range_width / _INT8_STEP_COUNT
    if quantization_step == 0:
        quantization_step = 1
    quantized_examples = np.round(examples / quantization_step) * quantization_step
    outputs = keras.ops.convert_to_numpy(model(examples))
    quantized_outputs = keras.ops.convert_to_numpy(model(quantized_examples))
    if np.allclose(outputs, quantized_outputs, atol=_INPUT_QUANTIZATION_TOLERANCE):
        return []
    layer_names = []
    for layer in model.layers:
        if hasattr(layer, "kernel"):
            break
        layer_names.append(layer.name)
    return layer_names


def create_interpreter(model_content: bytes) -> tf.lite.Interpreter:
    """Returns an interpreter for the content of a LiteRT file."""
    import tensorflow as tf

    # TensorFlow warns that `Interpreter` is also available in a separate package.
    with warnings.catch_warnings(action="ignore"):
        return tf.lite.Interpreter(model_content=model_content)


@contextlib.contextmanager
def _open_converter(model: keras.Model) -> Iterator[tf.lite.TFLiteConverter]:
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as saved_model_directory:
        model.export(saved_model_directory, format="tf_saved_model", verbose=False)
        yield tf.lite.TFLiteConverter.from_saved_model(
            saved_model_directory, ["serving_default"]
        )
