"""Saving, loading and pickling models that contain maxout layers."""

import importlib.util
import pickle

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    INDEX_SETS_CASES,
    assert_close,
    make_normal_array,
    parametrize_index_sets,
    run_python,
    to_numpy,
)

import keras_maxout as km

FEATURE_COUNT = 12
LOADING_BACKEND_BY_SAVING_BACKEND = {
    "tensorflow": "jax",
    "jax": "torch",
    "torch": "tensorflow",
}
LOAD_AND_PREDICT_SCRIPT = """
import keras, keras_maxout, numpy as np
loaded_model = keras.saving.load_model("model.keras")
cloned_model = keras.models.clone_model(loaded_model)
cloned_model.load_weights("model.weights.h5")
x = np.load("x.npy")
np.save("y.npy", [loaded_model.predict(x), cloned_model.predict(x)])
"""


def build_sequential_model(*layers):
    return keras.Sequential([keras.Input((FEATURE_COUNT,)), *layers])


def build_model_with_all_index_set_layouts():
    return build_sequential_model(
        *(km.Maxout(index_sets=index_sets) for index_sets in INDEX_SETS_CASES.values()),
        km.Maxout(8, min_zero=True, kernel_constraint=km.MaxNorm(2), use_bias=False),
        km.HashedDropout(0.5),
        km.MaxoutPooling(2),
        km.MaxoutPooling(index_sets=[np.array([0, 3]), range(3)]),
    )


def save_and_reload_model(model, directory):
    model.save(directory / "model.keras")
    return keras.saving.load_model(directory / "model.keras")


@pytest.mark.slow
def test_saved_files_load_in_new_process_on_other_backend(tmp_path):
    loading_backend = LOADING_BACKEND_BY_SAVING_BACKEND[BACKEND]
    if not importlib.util.find_spec(loading_backend):
        loading_backend = BACKEND
    model = build_model_with_all_index_set_layouts()
    x = make_normal_array(5, FEATURE_COUNT)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    np.save(tmp_path / "x.npy", x)
    run_python(
        "-c", LOAD_AND_PREDICT_SCRIPT, cwd=tmp_path, KERAS_BACKEND=loading_backend
    )
    expected = to_numpy(model(x))
    assert_close(np.load(tmp_path / "y.npy"), [expected, expected])


def test_pickle_preserves_outputs_and_configs():
    model = build_model_with_all_index_set_layouts()
    x = make_normal_array(5, FEATURE_COUNT)
    restored_model = pickle.loads(pickle.dumps(model))
    assert_close(restored_model(x), model(x), tolerance=0)
    for layer, restored_layer in zip(model.layers, restored_model.layers, strict=True):
        assert restored_layer.get_config() == layer.get_config()


@pytest.mark.parametrize("layer_class", [km.Maxout, km.MaxoutPooling])
@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
@pytest.mark.parametrize(
    "target_layer_options",
    [
        {"index_sets": INDEX_SETS_CASES["contiguous"]},
        {"index_sets": INDEX_SETS_CASES["strided"], "min_zero": True},
    ],
    ids=["different_sets", "different_min_zero"],
)
def test_load_weights_rejects_mismatched_index_sets(
    tmp_path, layer_class, suffix, target_layer_options
):
    source_model = build_sequential_model(
        layer_class(index_sets=INDEX_SETS_CASES["strided"])
    )
    weights_path = tmp_path / f"model{suffix}"
    if suffix == ".keras":
        source_model.save(weights_path)
    else:
        source_model.save_weights(weights_path)
    target_model = build_sequential_model(layer_class(**target_layer_options))
    x = make_normal_array(2, FEATURE_COUNT)
    initial_outputs = target_model(x)
    with pytest.raises(ValueError, match="saved from other index sets"):
        target_model.load_weights(weights_path)
    with pytest.warns(UserWarning, match="could not be loaded"):
        target_model.load_weights(weights_path, skip_mismatch=True)
    assert_close(target_model(x), initial_outputs, tolerance=0)


def test_load_weights_accepts_equivalent_index_sets(tmp_path):
    source_model = build_sequential_model(km.Maxout(2))
    target_model = build_sequential_model(km.Maxout(index_sets=[[2, 0], [1, 3]]))
    source_model.save_weights(tmp_path / "model.weights.h5")
    target_model.load_weights(tmp_path / "model.weights.h5")
    x = make_normal_array(2, FEATURE_COUNT)
    assert_close(target_model(x), source_model(x), tolerance=0)


@parametrize_index_sets
@pytest.mark.filterwarnings("ignore:.*were skipped")
@pytest.mark.parametrize(
    ("quantization_mode", "tolerance"),
    [("int8", 0.03), ("int4", 0.3)],
    ids=["int8", "int4"],
)
def test_quantized_model_approximates_outputs_and_reloads(
    tmp_path, index_sets, quantization_mode, tolerance
):
    model = build_sequential_model(km.Maxout(index_sets=index_sets))
    x = make_normal_array(40, FEATURE_COUNT)
    float_outputs = model(x)
    model.quantize(quantization_mode)
    assert model.layers[0].quantization_mode == quantization_mode
    assert keras.ops.dtype(model.layers[0].kernel) in ("int8", "uint8")
    assert_close(model(x), float_outputs, tolerance)
    assert_close(save_and_reload_model(model, tmp_path)(x), model(x), tolerance=0)


@parametrize_index_sets
def test_lora_model_trains_with_frozen_kernel_and_reloads(tmp_path, index_sets):
    model = build_sequential_model(km.Maxout(index_sets=index_sets, use_bias=False))
    x = make_normal_array(40, FEATURE_COUNT)
    y = make_normal_array(40, 4)
    (initial_kernel,) = model.get_weights()
    model.layers[0].enable_lora(2)
    model.compile("sgd", "mse")
    losses = model.fit(x, y, batch_size=40, epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]
    assert_close(model.get_weights()[0], initial_kernel, tolerance=0)
    assert_close(save_and_reload_model(model, tmp_path)(x), model(x))
