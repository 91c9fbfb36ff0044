import contextlib
import functools

import keras
import numpy as np
import pytest
from helpers import tensorflow_only

import keras_maxout as km
from keras_maxout.export import exporters
from keras_maxout.export.verification import (
    describe_label_mismatch,
    describe_mismatch,
    run_exported_model,
)


@pytest.mark.parametrize(
    ("probabilities", "is_float32", "is_match_expected"),
    [
        ([0.5, 0.45, 0.05], True, True),
        ([0.51, 0.44, 0.05], True, False),
        ([0.45, 0.5, 0.05], False, True),
        ([0.3, 0.3, 0.4], False, False),
        ([0.9, 0.1, 0.0], False, False),
        ([np.nan] * 3, False, False),
    ],
)
def test_describe_mismatch_tolerates_only_rounding(
    probabilities, is_float32, is_match_expected
):
    actual = np.tile(probabilities, (9, 1))
    expected = np.tile([0.5, 0.45, 0.05], (9, 1))
    assert (
        describe_mismatch(actual, expected, is_float32) is None
    ) == is_match_expected


@tensorflow_only
def test_describe_label_mismatch_detects_wrong_labels_and_probabilities(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Softmax()])
    x = np.eye(2, dtype="float32")
    classes = ["é", "a\0"]
    exporters.export_model(model, ["saved_model"], tmp_path, x, classes)
    describe = functools.partial(describe_label_mismatch, tmp_path / "saved_model", x)
    probabilities = model(x).numpy()
    assert describe(probabilities, classes) is None
    assert "on 1 of 2 examples" in describe(probabilities, ["é", "a"])
    assert "on 2 of 2 examples" in describe(probabilities + 0.01, classes)


@pytest.mark.slow
@tensorflow_only
def test_verification_uses_full_precision_cpu_reference(tmp_path, monkeypatch):
    device_stack = ["gpu:0"]
    original_dense_call = keras.layers.Dense.call
    original_export_model = exporters.export_model

    @contextlib.contextmanager
    def use_device(device_name):
        device_stack.append(device_name)
        yield
        device_stack.pop()

    def call_with_rounded_inputs(layer, inputs):
        """Simulates bfloat16 products, except on the CPU and in the exported graph."""
        if device_stack[-1] == "gpu:0":
            inputs = keras.ops.cast(keras.ops.cast(inputs, "bfloat16"), "float32")
        return original_dense_call(layer, inputs)

    def export_model_on_cpu(*arguments):
        with use_device("cpu:0"):
            original_export_model(*arguments)

    monkeypatch.setattr(keras, "device", use_device)
    monkeypatch.setattr(keras.layers.Dense, "call", call_with_rounded_inputs)
    monkeypatch.setattr(exporters, "export_model", export_model_on_cpu)
    x = np.random.default_rng(0).uniform(20, 24, (200, 2))
    model = km.maxout_mlp((2,), (2,), 2, pieces=1)
    model.set_weights([np.eye(2), np.zeros(2)] * 2)
    dataset = km.Dataset.from_arrays(x, x.argmax(axis=1))
    metrics = km.runs.prune(model, dataset, remove=0, epochs=0, out=tmp_path)
    assert metrics["exports"]["saved_model"]["problem"] is None
    exported_outputs = run_exported_model("saved_model", tmp_path, dataset.x_test)
    assert describe_mismatch(
        exported_outputs, dataset.test_scores(model), is_float32=True
    )
