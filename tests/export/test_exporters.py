import functools
import json
import subprocess

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from helpers import (
    BACKEND,
    INDEX_SETS_CASES,
    RAGGED_SETS,
    assert_close,
    compute_gradient,
    compute_oracle_gradient,
    compute_oracle_max,
    make_normal_array,
    run_python,
    tensorflow_only,
    to_numpy,
    use_table_candidate,
)
from sklearn import datasets
from sklearn.utils import shuffle

import keras_maxout as km
from keras_maxout.export import exporters
from keras_maxout.export.tensorflow_process import export_in_subprocess
from keras_maxout.export.verification import run_exported_model
from keras_maxout.recipes.model_selection import SHALLOW_TABLE

# Each script loads the file at `path` and defines the function `serve`.
LITERT_SCRIPT = """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(path)
runner = interpreter.get_signature_runner("serving_default")
serve = lambda x: runner(features=x)["probabilities"]
operations = interpreter._get_ops_details()
assert not [op for op in operations if op["op_name"].startswith("Flex")]
if "int8" in path:
    tensors = interpreter.get_tensor_details()
    dtypes = {tensor["index"]: tensor["dtype"] for tensor in tensors}
    float_ops = {
        op["op_name"] for op in operations
        if np.float32 in map(dtypes.get, [*op["inputs"], *op["outputs"]])
    }
    assert "SOFTMAX" not in float_ops, float_ops
    if is_fully_quantized:
        assert float_ops <= {"QUANTIZE", "DEQUANTIZE", "SHAPE", "DELEGATE"}, float_ops
"""
RUNTIME_SCRIPTS = {
    "saved_model": """
import tensorflow as tf
signature = tf.saved_model.load(path).signatures["serving_default"]
serve = lambda x: signature(features=x)["probabilities"]
""",
    "litert": LITERT_SCRIPT,
    "litert_int8": LITERT_SCRIPT,
    "onnx": """
import onnxruntime
session = onnxruntime.InferenceSession(path)
serve = lambda x: session.run(["probabilities"], {"features": x})[0]
""",
}


def run_exported_model_in_subprocess(
    directory, format_name, x, is_fully_quantized=True
):
    """Returns the outputs of the exported model for `x`, run in three batches.

    The subprocess uses the format's own runtime, and cannot import `keras_maxout`.
    """
    np.save(directory / "x.npy", x)
    script = f"""
import sys
sys.modules["keras_maxout"] = None
import numpy as np
path = "{exporters.FORMATS[format_name].file_name}"
is_fully_quantized = {is_fully_quantized}
{RUNTIME_SCRIPTS[format_name]}
batches = np.split(np.load("x.npy"), [1, 8])
np.save("y.npy", np.concatenate([serve(batch) for batch in batches]))
"""
    run_python("-c", script, cwd=directory, KERAS_BACKEND="tensorflow")
    return np.load(directory / "y.npy")


def build_model_with_every_layer():
    features = keras.Input((4, 4, 3))
    feature_maps = []
    for index_sets in INDEX_SETS_CASES.values():
        dense_layer = km.Maxout(index_sets=index_sets, min_zero=True)
        conv_layer = km.MaxoutConv2D(
            index_sets=index_sets, kernel_size=3, padding="same"
        )
        feature_maps += [dense_layer(features), conv_layer(features)]
    h = keras.layers.Concatenate()(feature_maps)
    h = keras.layers.Reshape((16, -1))(h)
    h = km.MaxoutActivation(3)(h)
    h = km.MaxoutConv1D(index_sets=RAGGED_SETS, kernel_size=2, padding="causal")(h)
    h = km.MaxoutActivation(index_sets=[[0, 4], [1], [2, 5, 6], [3, 7]])(h)
    return keras.Model(features, km.MaxoutPooling(2, axis=1)(h))


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize("format_name", exporters.FORMATS)
def test_export_supports_every_layer_and_index_set_layout(tmp_path, format_name):
    model = build_model_with_every_layer()
    x = make_normal_array(100, 4, 4, 3)
    exporters.export_model(model, [format_name], tmp_path, x)
    tolerance = 0.2 if format_name == "litert_int8" else 1e-5
    actual = run_exported_model_in_subprocess(tmp_path, format_name, x)
    assert_close(actual, to_numpy(model(x)), tolerance)


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize("format_name", ["saved_model", "litert", "onnx"])
def test_export_supports_return_indices(tmp_path, format_name):
    features = keras.Input((2, 3))
    x = make_normal_array(20, 2, 3)
    maxout_layers = [
        km.Maxout(index_sets=index_sets, min_zero=True)
        for index_sets in INDEX_SETS_CASES.values()
    ]
    maxout_layers += [km.MaxoutConv1D(2, 1), km.MaxoutActivation(), km.MaxoutPooling(3)]
    index_tensors = [layer(features, return_indices=True)[1] for layer in maxout_layers]
    model = keras.Model(features, keras.ops.concatenate(index_tensors, axis=-1))
    exporters.export_model(model, [format_name], tmp_path, x)
    assert_close(run_exported_model(format_name, tmp_path, x), model(x), 0)


@tensorflow_only
@pytest.mark.parametrize("case_name", ["strided", "large"])
def test_saved_model_preserves_tie_breaking_and_nan(tmp_path, case_name):
    index_sets = INDEX_SETS_CASES[case_name]
    layer = km.MaxoutPooling(index_sets=index_sets)
    model = keras.Sequential([keras.Input((index_sets.width,)), layer])
    model.export(tmp_path, verbose=False)
    saved_model = tf.saved_model.load(tmp_path)
    z = make_normal_array(500, index_sets.width).round()
    expected_gradient = compute_oracle_gradient(z, index_sets, np.ones((500, 4)))
    assert_close(compute_gradient(saved_model.serve, z), expected_gradient, 0)
    z[z > 1] = np.nan
    assert_close(saved_model.serve(z), compute_oracle_max(z, index_sets), 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(BACKEND == "tensorflow", reason="needs PyTorch or JAX")
def test_backend_native_export_supports_every_layer(tmp_path):
    model = build_model_with_every_layer()
    x = make_normal_array(100, 4, 4, 3)
    h, indices = km.MaxoutPooling(2)(model.output, return_indices=True)
    model = keras.Model(model.input, h + keras.ops.cast(indices, "float32"))
    expected = to_numpy(model(x))
    if BACKEND == "jax":
        model.export(tmp_path / "exported", verbose=False)
        # The `saved_model` reference prevents the garbage collection of the variables.
        saved_model = tf.saved_model.load(tmp_path / "exported")
        run_inference = saved_model.serve
    else:
        model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

        def run_inference(x):
            return session.run(None, {session.get_inputs()[0].name: x})[0]

    actual = np.concatenate([run_inference(batch) for batch in np.split(x, [1, 8])])
    assert_close(actual, expected)


@pytest.mark.slow
def test_train_writes_every_format_and_records_its_error_count(
    tmp_path, monkeypatch, capsys
):
    # `small_recipe` has the default's layer types, but its train step compiles faster.
    small_recipe = functools.partial(km.recipes.quick, hidden_units=(96, 64), attack=0)
    monkeypatch.setitem(km.recipes.RECIPES, "quick", small_recipe)
    dataset = km.load_data()
    metrics = km.train(dataset, epochs=2, out=tmp_path, formats=list(exporters.FORMATS))
    stdout = capsys.readouterr().out
    for format_name, export_report in metrics["exports"].items():
        probabilities = run_exported_model_in_subprocess(
            tmp_path, format_name, dataset.x_test
        )
        error_count = (probabilities.argmax(1) != dataset.y_test).sum()
        is_int8 = format_name == "litert_int8"
        assert abs(error_count - metrics["test_errors"]) <= (5 if is_int8 else 0)
        assert abs(error_count - export_report["test_errors"]) <= (2 if is_int8 else 0)
        line_template = "{file}: {test_errors} test errors, {bytes:,} bytes"
        assert line_template.format(**export_report) in stdout
    assert list(metrics["exports"]) == list(exporters.FORMATS)
    onnx_byte_count = (tmp_path / "model.onnx").stat().st_size
    assert metrics["exports"]["onnx"]["bytes"] == onnx_byte_count
    # TensorFlow Serving rejects `XlaCallModule` unless it is started with a flag.
    serialized_graph = (tmp_path / "saved_model/saved_model.pb").read_bytes()
    assert b"XlaCallModule" not in serialized_graph
    metadata_text = (tmp_path / "saved_model/assets.extra/metadata.json").read_text()
    assert json.loads(metadata_text) == {"classes": list(range(10)), "columns": []}
    saved_model = tf.saved_model.load(tmp_path / "saved_model")
    assert list(saved_model.serve(dataset.x_test[:1])) == ["probabilities"]


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize(
    "load_dataset", [datasets.load_breast_cancer, datasets.load_wine]
)
@pytest.mark.single_backend
def test_int8_export_is_accurate_with_mixed_feature_scales(
    tmp_path, monkeypatch, load_dataset
):
    use_table_candidate(monkeypatch, SHALLOW_TABLE)
    x, y = shuffle(*load_dataset(return_X_y=True), random_state=0)
    dataset = km.Dataset.from_arrays(x[50:], y[50:], x[:50], y[:50])
    metrics = km.train(dataset, out=tmp_path, formats=["litert_int8"], verbose=False)
    probabilities = run_exported_model_in_subprocess(
        tmp_path, "litert_int8", dataset.x_test, is_fully_quantized=False
    )
    error_count = (probabilities.argmax(1) != dataset.y_test).sum()
    assert error_count <= metrics["test_errors"] + 1 <= 5


def test_export_subprocess_has_no_visible_gpu(monkeypatch):
    subprocess_environments = []

    def record_environment(command, env, **run_options):
        subprocess_environments.append(env)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(subprocess, "run", record_environment)
    model = km.maxout_mlp((3,), (4,), 2)
    export_in_subprocess(print, model)
    assert [env["CUDA_VISIBLE_DEVICES"] for env in subprocess_environments] == ["-1"]
