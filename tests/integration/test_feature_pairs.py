"""Each pair of features matches the NumPy oracle, or raises a specific `ValueError`."""

import itertools
import zlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    BACKEND,
    INDEX_SETS_CASES,
    assert_close,
    compute_oracle_max,
    make_normal_array,
)
from keras import layers

import keras_maxout as km

DTYPE_POLICIES = ("mixed_float16", "mixed_bfloat16")
BUILD_FEATURES = (*DTYPE_POLICIES, "masked")
TRANSFORM_FEATURES = ("from_relu", "prune", "int8", "lora", "save")
TERMINAL_FEATURES = ("compile",) if BACKEND == "torch" else ("compile", "export")
FEATURE_PAIRS = [
    *itertools.product(DTYPE_POLICIES, ["masked"]),
    *itertools.product(BUILD_FEATURES, TRANSFORM_FEATURES + TERMINAL_FEATURES),
    *itertools.permutations(TRANSFORM_FEATURES, 2),
    *itertools.product(TRANSFORM_FEATURES, TERMINAL_FEATURES),
    *itertools.combinations(TERMINAL_FEATURES, 2),
]
TOLERANCE_BY_FEATURE = {"mixed_float16": 0.01, "mixed_bfloat16": 0.05, "int8": 0.05}
ERROR_PATTERN_BY_PAIR = {
    ("mixed_float16", "int8"): "compute_dtype='float16'",
    ("int8", "prune"): "Prune first, then quantize",
}


def build_model(feature_pair, index_sets, input_shape):
    """Returns a model with the `BUILD_FEATURES` in `feature_pair`, and its weights."""
    dtype_policy = feature_pair[0] if feature_pair[0] in DTYPE_POLICIES else "float32"
    model_layers = [
        layers.Dense(5, "relu", dtype=dtype_policy),
        km.Maxout(index_sets=index_sets, dtype=dtype_policy, name="maxout"),
        layers.GlobalAveragePooling1D(),
    ]
    if "masked" in feature_pair:
        model_layers.insert(0, layers.Masking())
    model = keras.Sequential([keras.Input(input_shape), *model_layers])
    weights = [
        make_normal_array(*weight.shape, seed=weight_index) / 2
        for weight_index, weight in enumerate(model.weights)
    ]
    model.set_weights(weights)
    return model, weights


def compute_expected_output(weights, index_sets, x, is_last_timestep_masked):
    dense_kernel, dense_bias, maxout_kernel, maxout_bias = weights
    h = np.maximum(x @ dense_kernel + dense_bias, 0)
    h = compute_oracle_max(h @ maxout_kernel + maxout_bias, index_sets)
    if is_last_timestep_masked:
        h = h[:, :-1]
    return h.mean(axis=1)


def apply_feature(feature, model, x, output_directory):
    """Returns `model` with `feature` applied. `BUILD_FEATURES` are no-ops."""
    match feature:
        case "from_relu":
            return km.from_relu(model, verbose=False)
        case "prune":
            return km.prune(model, x)
        case "save":
            model.save(output_directory / "model.keras")
            return keras.saving.load_model(output_directory / "model.keras")
        case "export":
            model.export(output_directory / "exported", "tf_saved_model", verbose=False)
            return tf.saved_model.load(output_directory / "exported")
        case "int8":
            model.quantize("int8")
        case "lora":
            model.get_layer("maxout").enable_lora(2)
        case "compile":
            model.compile(jit_compile=BACKEND != "torch")
    return model


@pytest.mark.parametrize("feature_pair", FEATURE_PAIRS, ids="+".join)
def test_feature_pair_matches_oracle_or_raises(feature_pair, tmp_path):
    seed = zlib.crc32(repr(feature_pair).encode())
    index_sets = list(INDEX_SETS_CASES.values())[seed % len(INDEX_SETS_CASES)]
    x = make_normal_array(2, 3, 4, seed=seed)
    # `Masking` masks this all-zero time step.
    x[:, -1] = 0
    model, weights = build_model(feature_pair, index_sets, x.shape[1:])
    expected = compute_expected_output(weights, index_sets, x, "masked" in feature_pair)

    first_feature, second_feature = feature_pair
    model = apply_feature(first_feature, model, x, tmp_path)
    if feature_pair in ERROR_PATTERN_BY_PAIR:
        with pytest.raises(ValueError, match=ERROR_PATTERN_BY_PAIR[feature_pair]):
            apply_feature(second_feature, model, x, tmp_path)
        return
    model = apply_feature(second_feature, model, x, tmp_path)
    if "export" in feature_pair:
        actual = model.serve(x).numpy()
    else:
        actual = model.predict_on_batch(x)
    tolerance = max(TOLERANCE_BY_FEATURE.get(feature, 1e-5) for feature in feature_pair)
    assert_close(actual, expected, tolerance)
