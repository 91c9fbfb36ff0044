"""Speed suites for exported, converted and inspected models."""

import functools
import tempfile
from pathlib import Path

import keras
import numpy as np
from backends import BACKEND
from baselines import CLASS_COUNT, FEATURE_COUNT
from timing import compare_functions
from workloads import (
    LayerSize,
    build_maxout_mlp,
    build_mlp_pair,
    build_single_layer_pair,
    make_normal_array,
)

import keras_maxout as km
from keras_maxout.export import exporters

EXPORTED_LAYER_SIZES = (
    LayerSize((64,), units=240, pieces=5),
    LayerSize((64,), units=8, pieces=1024),
)
CALIBRATION_ROW_COUNT = 20


def benchmark_exports(layer_sizes=EXPORTED_LAYER_SIZES, include_mlp=True):
    """Times inference of the exported published MLP and single-layer models."""
    if BACKEND != "tensorflow":
        return
    if include_mlp:
        yield from _compare_exports("MLP", build_mlp_pair())
    for layer_size in layer_sizes:
        yield from _compare_exports(
            str(layer_size), build_single_layer_pair(layer_size)
        )


def benchmark_conversion(batch_size=4):
    """Times ResNet50 with random weights, before and after `from_relu`."""
    input_shape = (96, 96, 3)
    original_model = keras.applications.ResNet50(
        weights=None, input_shape=input_shape, classes=CLASS_COUNT
    )
    models = {"original": original_model, "converted": km.from_relu(original_model)}
    for model in models.values():
        model.compile("sgd", "sparse_categorical_crossentropy")
    x = make_normal_array(batch_size, *input_shape)
    y = np.arange(batch_size)
    for method_name, arguments in (
        ("predict_on_batch", (x,)),
        ("train_on_batch", (x, y)),
    ):
        functions = {
            name: functools.partial(getattr(model, method_name), *arguments)
            for name, model in models.items()
        }
        yield f"ResNet50, {method_name}", compare_functions(functions, round_count=3)


def benchmark_piece_usage(row_count=20_000):
    """Compares `piece_usage` with `predict`."""
    model = build_maxout_mlp()
    x = make_normal_array(row_count, FEATURE_COUNT)
    functions = {
        "piece_usage": lambda: km.piece_usage(model, x),
        "predict, same batch size": lambda: model.predict(x, 256, verbose=0),
        "predict, default batch size": lambda: model.predict(x, verbose=0),
    }
    yield f"{row_count:,} rows", compare_functions(functions, round_count=3)


def _compare_exports(model_description, models):
    """Yields timings of each export format's runtime, at batch sizes 1 and 1,000."""
    import tensorflow as tf

    x = make_normal_array(1000, *models["keras-maxout"].input_shape[1:])
    for format_name in exporters.FORMATS:
        predictors = {
            name: _export_and_load_model(model, format_name, x[:CALIBRATION_ROW_COUNT])
            for name, model in models.items()
        }
        for batch in (tf.constant(x[:1]), tf.constant(x)):
            functions = {
                name: functools.partial(predictor, batch)
                for name, predictor in predictors.items()
            }
            title = f"{format_name}, batch {len(batch)}, {model_description}"
            yield title, compare_functions(functions)


def _export_and_load_model(model, format_name, calibration_inputs):
    with tempfile.TemporaryDirectory() as directory:
        exporters.export_model(
            model, [format_name], Path(directory), calibration_inputs
        )
        export_path = Path(directory, exporters.FORMATS[format_name].file_name)
        return _load_predictor(format_name, str(export_path))


def _load_predictor(format_name, export_path):
    """Returns a function from a TensorFlow tensor of features to probabilities."""
    import onnxruntime
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    if format_name == "saved_model":
        saved_model = tf.saved_model.load(export_path)
        return lambda x: saved_model.serve(x)["probabilities"]
    if format_name == "onnx":
        session_options = onnxruntime.SessionOptions()
        # An idle session must not busy-wait while the other session is timed.
        session_options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(export_path, session_options)
        return lambda x: session.run(None, {"features": x.numpy()})[0]
    signature_runner = Interpreter(export_path).get_signature_runner("serving_default")
    return lambda x: signature_runner(features=x.numpy())["probabilities"]
