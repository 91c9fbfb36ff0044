import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    RAGGED_SETS,
    assert_close,
    compute_column_norms,
    compute_gradient,
    compute_oracle_gradient,
    compute_oracle_max,
    draw_index_sets,
    make_normal_array,
    parametrize_index_sets,
    to_numpy,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_maxout as km


@settings(max_examples=20)
@given(
    draw_index_sets(), st.sampled_from([(2,), (30,), (3, 4), (2, 1, 5)]), st.booleans()
)
def test_maxout_matches_oracle_values_and_gradients(index_sets, batch_shape, min_zero):
    x = make_normal_array(*batch_shape, 3)
    kernel = make_normal_array(3, index_sets.width)
    bias = make_normal_array(index_sets.width)
    layer = km.Maxout(index_sets=index_sets, min_zero=min_zero)
    layer.build(x.shape)
    layer.set_weights([kernel, bias])
    z = x @ kernel + bias
    h = compute_oracle_max(z, index_sets, min_zero=min_zero)
    assert_close(layer(x), h)
    assert_close(layer.kernel, kernel, tolerance=0)
    z_gradient = compute_oracle_gradient(
        z, index_sets, np.ones_like(h), min_zero=min_zero
    )
    assert_close(compute_gradient(layer, x), z_gradient @ kernel.T)


@parametrize_index_sets
@pytest.mark.parametrize(
    "jit_compile", [False] if BACKEND == "torch" else [False, True]
)
def test_fit_step_matches_oracle_gradient(index_sets, jit_compile):
    x = make_normal_array(16, 3)
    layer = km.Maxout(index_sets=index_sets)
    model = keras.Sequential([keras.Input((3,)), layer])
    kernel, bias = layer.get_weights()
    model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=jit_compile)
    model.fit(x, np.zeros((16, 4), "float32"), verbose=0)
    h = compute_oracle_max(x @ kernel, index_sets)
    z_gradient = compute_oracle_gradient(x @ kernel, index_sets, 2 * h / h.size)
    assert_close(layer.kernel, kernel - x.T @ z_gradient)
    assert_close(layer.bias, bias - z_gradient.sum(0))


def test_units_and_pieces_create_strided_index_sets():
    assert km.Maxout(3).index_sets == km.IndexSets.strided(3, 2)
    assert km.Maxout(3, pieces=5).index_sets == km.IndexSets.strided(3, 5)


def test_maxout_represents_absolute_value():
    layer = km.Maxout(1, use_bias=False)
    layer.build((None, 1))
    layer.set_weights([np.array([[1, -1]])])
    assert layer.bias is None
    assert_close(layer(np.array([[-2.0], [0], [3]])), [[2], [0], [3]], tolerance=0)


def test_single_piece_with_min_zero_matches_relu_values_and_gradient():
    layer = km.Maxout(1, pieces=1, min_zero=True, kernel_initializer="ones")
    x = np.array([[-2], [0], [3]], "float32")
    assert_close(layer(x), [[0], [0], [3]], tolerance=0)
    assert_close(compute_gradient(layer, x), [[0], [0], [1]], tolerance=0)


def test_regularizers_apply_as_on_dense():
    layer = km.Maxout(
        1,
        kernel_initializer="ones",
        bias_initializer="ones",
        kernel_regularizer=keras.regularizers.L1(1.0),
        bias_regularizer=keras.regularizers.L1(10.0),
        activity_regularizer=keras.regularizers.L1(100.0),
    )
    layer(np.ones((1, 3), "float32"))
    assert sorted(float(to_numpy(loss)) for loss in layer.losses) == [6, 20, 400]


def test_kernel_constraint_is_assignable_only_before_build():
    layer = km.Maxout(2)
    layer.kernel_constraint = km.MaxNorm(0.1)
    model = keras.Sequential([keras.Input((3,)), layer])
    layer.kernel.assign(make_normal_array(3, 4))
    model.compile("sgd", "mse")
    model.fit(make_normal_array(4, 3), make_normal_array(4, 2), verbose=0)
    assert_close(compute_column_norms(layer.kernel), [0.1] * 4)
    with pytest.raises(AttributeError, match="would have no effect"):
        layer.kernel_constraint = km.MaxNorm(5)


def test_trainable_freezes_and_unfreezes_weights():
    layer = km.Maxout(2, trainable=False)
    layer.build((None, 3))
    assert (len(layer.trainable_weights), len(layer.weights)) == (0, 2)
    layer.trainable = True
    assert len(layer.trainable_weights) == 2


@pytest.mark.parametrize(
    "create_layer", [lambda: km.Maxout(index_sets=RAGGED_SETS), km.MaxoutPooling]
)
def test_mask_is_propagated(create_layer):
    layers = [keras.layers.Embedding(5, 4, mask_zero=True), create_layer()]
    model = keras.Sequential([*layers, keras.layers.GlobalAveragePooling1D()])
    assert_close(model(np.array([[1, 2, 0, 0]])), model(np.array([[1, 2]])))


def test_subclassed_model_learns_xor():
    class XorModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden_layer = km.Maxout(4)
            self.output_layer = keras.layers.Dense(1)

        def call(self, x):
            return self.output_layer(self.hidden_layer(x))

    x = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], "float32")
    y = np.array([0, 1, 1, 0], "float32")
    model = XorModel()
    model.compile(keras.optimizers.Adam(0.03), "mse")
    model.fit(
        np.tile(x, (150, 1)), np.tile(y, 150), batch_size=4, shuffle=False, verbose=0
    )
    assert_close(model(x)[:, 0], y, tolerance=0.05)


@parametrize_index_sets
@pytest.mark.parametrize("dtype_policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_keeps_float32_weights(index_sets, dtype_policy):
    x = make_normal_array(20, 3)
    layer = km.Maxout(index_sets=index_sets, dtype=dtype_policy)
    h = layer(x)
    assert ops.dtype(h) == dtype_policy.removeprefix("mixed_")
    assert layer.kernel.dtype == "float32"
    expected = compute_oracle_max(x @ layer.get_weights()[0], index_sets)
    assert_close(h, expected, tolerance=0.03)


def test_dtype_policy_assigned_before_build_applies_to_weights():
    layer = km.Maxout(2)
    layer.dtype_policy = "float16"
    assert ops.dtype(layer(make_normal_array(2, 3))) == "float16"
    assert layer.kernel.dtype == "float16"


@pytest.mark.skipif(
    BACKEND != "tensorflow", reason="Keras downcasts to float32 elsewhere"
)
@parametrize_index_sets
def test_float64_preserves_precision(index_sets):
    x = np.random.default_rng(0).normal(size=(9, 3))
    layer = km.Maxout(index_sets=index_sets, dtype="float64", min_zero=True)
    h = to_numpy(layer(x))
    expected = compute_oracle_max(x @ layer.get_weights()[0], index_sets, min_zero=True)
    np.testing.assert_allclose(h, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("layer_options", "error_pattern"),
    [
        ({}, "Pass `units` or `index_sets`"),
        ({"units": 2, "index_sets": [[0]]}, "already determines `units`"),
        ({"pieces": 2, "index_sets": [[0]]}, "already determines `pieces`"),
        ({"units": True}, "`units` must be an integer"),
        ({"units": 2, "pieces": 0}, "`pieces` must be at least 1"),
        ({"units": 2**24}, "limit"),
        ({"units": 2, "min_zero": "no"}, "`min_zero` must be True or False"),
        ({"units": 2, "activation": "relu"}, "min_zero=True"),
        ({"units": 2, "peices": 3}, "peices"),
    ],
)
def test_maxout_rejects_invalid_arguments(layer_options, error_pattern):
    with pytest.raises((ValueError, TypeError), match=error_pattern):
        km.Maxout(**layer_options)


def test_call_rejects_different_input_dimension():
    layer = km.Maxout(2)
    layer(make_normal_array(1, 3))
    with pytest.raises(ValueError, match="expected axis -1"):
        layer(make_normal_array(1, 4))


@pytest.mark.parametrize(
    ("layer_class", "layer_arguments"), [(km.Maxout, (8,)), (km.MaxoutConv2D, (8, 3))]
)
def test_unknown_argument_error_names_maxout_class(layer_class, layer_arguments):
    with pytest.raises(ValueError, match=f"to {layer_class.__name__}: .*num_pieces"):
        layer_class(*layer_arguments, num_pieces=3)


def test_initial_kernel_satisfies_max_norm_when_built_inside_fit():
    class SubclassedModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.maxout = km.Maxout(2, kernel_constraint=km.MaxNorm(0.1))

        def call(self, inputs):
            return self.maxout(inputs)

    model = SubclassedModel()
    model.compile(keras.optimizers.SGD(0.0, use_ema=True), "mse")
    model.fit(make_normal_array(4, 9), make_normal_array(4, 2), verbose=0)
    assert_close(compute_column_norms(model.maxout.kernel), np.full(4, 0.1))
    assert model.maxout.get_config()["kernel_initializer"] is None
