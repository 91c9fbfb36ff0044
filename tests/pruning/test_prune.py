import keras
import numpy as np
import pytest
import scipy.sparse
from helpers import (
    RAGGED_SETS,
    FixedShapeConstraint,
    assert_close,
    compute_column_norms,
    draw_index_sets,
    make_normal_array,
    parametrize_index_sets,
    to_numpy,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import keras_maxout as km


def build_model(input_shape, *model_layers):
    """Returns a Sequential model whose rank-1 weights are random and positive."""
    model = keras.Sequential([keras.Input(input_shape), *model_layers])
    for seed, weight in enumerate(model.weights):
        if weight.ndim == 1:
            weight.assign(np.abs(make_normal_array(*weight.shape, seed=seed)) + 0.1)
    return model


@settings(max_examples=8)
@given(draw_index_sets(), st.booleans())
def test_prune_preserves_outputs_on_calibration_inputs(index_sets, min_zero):
    maxout_layer = km.Maxout(index_sets=index_sets, min_zero=min_zero, name="maxout")
    model = build_model((2,), maxout_layer)
    x = make_normal_array(4, 2)
    expected_outputs = to_numpy(model(x))
    dead_piece_count = len(km.piece_usage(model, x)["maxout"].dead_pieces)
    pruned_model = km.prune(model, x)
    assert_close(pruned_model(x), expected_outputs)
    assert_close(model(x), expected_outputs, 0)
    # A set keeps a dead piece only if it would otherwise be empty or a duplicate.
    is_disjoint = len(set(index_sets.indices)) == len(index_sets.indices)
    if is_disjoint and not min_zero:
        assert (
            pruned_model.layers[0].kernel.shape[1]
            == index_sets.width - dead_piece_count
        )


def test_prune_keeps_shared_column_and_distinct_sets():
    model = build_model((1,), km.Maxout(index_sets=[[0, 1, 2], [1], [1, 3], [3, 4]]))
    model.set_weights([np.zeros((1, 5)), np.array([0, 9, 0, 5, 0])])
    (pruned_layer,) = km.prune(model, make_normal_array(3, 1)).layers
    assert list(pruned_layer.index_sets) == [(0, 1), (1,), (1, 2), (2,)]
    assert to_numpy(pruned_layer.bias).tolist() == [0, 9, 5]


@parametrize_index_sets
def test_prune_removes_dead_columns_upstream_of_pooling(index_sets):
    model = build_model(
        (3,),
        layers.Dense(index_sets.width),
        layers.BatchNormalization(),
        km.MaxoutPooling(index_sets=index_sets),
    )
    x = make_normal_array(1, 3)
    pruned_model = km.prune(model, x)
    assert_close(pruned_model(x), to_numpy(model(x)))
    assert pruned_model.layers[0].units < index_sets.width


def test_prune_supports_branches_and_nested_shared_frozen_layers():
    nested_model = build_model((4,), km.Maxout(4, 6), layers.Dense(4))
    shared_maxout = km.Maxout(4, 6, name="shared", trainable=False)
    inputs = keras.Input((4,))
    z = layers.Dense(8)(shared_maxout(nested_model(shared_maxout(inputs))))
    model = keras.Model(inputs, layers.Concatenate()([km.MaxoutPooling(4)(z), z]))
    x = make_normal_array(1, 4)
    pruned_model = km.prune(model, x)
    assert_close(pruned_model(x), to_numpy(model(x)))
    assert pruned_model.get_layer("shared").kernel.shape[1] <= 8
    assert pruned_model.get_layer(nested_model.name).layers[0].kernel.shape[1] == 4
    assert not pruned_model.get_layer("shared").trainable_weights
    assert not set(map(id, pruned_model.weights)) & set(map(id, model.weights))


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_prune_counts_wins_on_masked_timesteps():
    # `Flatten` drops the mask, so `Dense` reads the masked timesteps.
    model = build_model(
        (2, 3), layers.Masking(), km.Maxout(6, 4), layers.Flatten(), layers.Dense(1)
    )
    x = 9 * make_normal_array(1, 2, 3)
    x[:, 1] = 0
    assert_close(km.prune(model, x)(x), to_numpy(model(x)))


def build_convolutional_model(data_format):
    return build_model(
        (8, 8, 8),
        km.MaxoutConv2D(6, 2, data_format=data_format),
        layers.BatchNormalization(axis=-1 if data_format == "channels_last" else 1),
        layers.MaxPooling2D(2, 1, data_format=data_format),
        km.MaxoutConv2D(6, 3, pieces=3, data_format=data_format),
        layers.Flatten(data_format=data_format),
        layers.Dropout(0.5),
        layers.Dense(12),
        km.MaxoutPooling(2),
        layers.Dense(2),
    )


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_max_parameters_removes_constant_units(data_format):
    model = build_convolutional_model(data_format)
    x = make_normal_array(20, 8, 8, 8)
    for layer in (model.layers[0], model.layers[3], model.layers[6]):
        kernel = to_numpy(layer.kernel).copy()
        kernel[..., 1::2] = 0
        layer.kernel.assign(kernel)
    max_parameters = int(0.55 * model.count_params())
    pruned_model = km.prune(model, x, max_parameters=max_parameters)
    assert 0.6 * max_parameters < pruned_model.count_params() <= max_parameters
    assert pruned_model.layers[0].filters < 6
    # The outputs of the removed constant units are folded into the next biases.
    assert_close(pruned_model(x), to_numpy(model(x)), 1e-4)


@pytest.mark.parametrize("use_bias", [True, False])
def test_compensation_reconstructs_redundant_unit(use_bias):
    model = build_model((3,), km.Maxout(2), layers.Dense(2, use_bias=use_bias))
    kernel = np.outer([1, -2, 0.5], [1, 3, -1, -3])
    bias = np.array([1, 5, 1, 5]) if use_bias else np.zeros(4)
    model.layers[0].set_weights([kernel, bias])
    x = make_normal_array(100, 3)
    pruned_model = km.prune(model, x, max_parameters=12)
    assert pruned_model.layers[0].units == 1
    assert_close(pruned_model(x), to_numpy(model(x)), 1e-3)


def test_max_parameters_keeps_units_of_output_layer():
    model = build_model((3,), km.Maxout(5, 8))
    x = make_normal_array(200, 3)
    assert km.prune(model, x, max_parameters=20)(x).shape == (200, 5)
    with pytest.raises(ValueError, match="cannot be pruned below 20 parameters"):
        km.prune(model, x, max_parameters=19)


def test_prune_supports_time_distributed():
    model = build_model(
        (2, 3), layers.TimeDistributed(km.Maxout(4, 8)), layers.Dense(1)
    )
    x = make_normal_array(1, 2, 3)
    pruned_model = km.prune(model, x)
    assert_close(pruned_model(x), to_numpy(model(x)))
    assert pruned_model.layers[0].layer.kernel.shape[1] <= 8


def test_prune_skips_grouped_convolution():
    index_sets = km.IndexSets.contiguous(4, 4)
    model = build_model(
        (3, 4), km.MaxoutConv1D(kernel_size=3, index_sets=index_sets, groups=2)
    )
    x = make_normal_array(1, 3, 4)
    pruned_model = km.prune(model, x)
    assert_close(pruned_model(x), to_numpy(model(x)))
    assert pruned_model.count_params() == model.count_params()


@pytest.mark.slow
def test_pruned_model_trains_under_constraint_and_saves(tmp_path):
    model = km.maxout_mlp((3,), (8, 8), 2, max_norm=0.5, seed=0)
    x = make_normal_array(32, 3)
    pruned_model = km.prune(model, x, max_parameters=model.count_params() // 4)
    pruned_model.compile("adam", "sparse_categorical_crossentropy")
    pruned_model.fit(x, x[:, 0] > 0, verbose=0)
    column_norms = compute_column_norms(pruned_model.get_layer("maxout_2").kernel)
    assert column_norms.max() <= 0.5 + 1e-6
    pruned_model.save(tmp_path / "pruned.keras")
    loaded_model = keras.saving.load_model(tmp_path / "pruned.keras")
    assert_close(loaded_model(x), to_numpy(pruned_model(x)), 0)


@pytest.mark.parametrize(
    ("constraint", "unit_scale", "expected_weight"),
    [("non_neg", -0.8, 0), (km.MaxNorm(2), 0.8, 2)],
    ids=["non_neg", "max_norm"],
)
def test_compensation_satisfies_constraints(constraint, unit_scale, expected_weight):
    output_layer = layers.Dense(
        1, kernel_constraint=constraint, bias_constraint="non_neg"
    )
    model = build_model((1,), km.Maxout(3, 1), output_layer)
    x = make_normal_array(50, 1)
    # Units 1 and 2 are multiples of unit 0, whose unconstrained output weight would
    # become -0.6 or 2.6.
    model.layers[0].set_weights(
        [np.array([[1, unit_scale, unit_scale]]), np.array([5, 0, 0])]
    )
    output_layer.set_weights([np.ones((3, 1)), np.zeros(1)])
    pruned_model = km.prune(model, x, max_parameters=4)
    assert_close(pruned_model.layers[1].kernel, [[expected_weight]])
    assert to_numpy(pruned_model.layers[1].bias).item() >= 0


def test_compensation_restores_mean_output_after_kernel_constraint():
    output_layer = layers.Dense(1, kernel_constraint=km.MaxNorm(1.5))
    model = build_model((1,), km.Maxout(2, 1), output_layer)
    x = make_normal_array(50, 1) + 3
    model.set_weights([np.array([[1, 0.8]]), np.zeros(2), np.ones((2, 1)), np.zeros(1)])
    pruned_model = km.prune(model, x, max_parameters=4)
    assert_close(pruned_model.layers[1].kernel, [[1.5]])
    assert_close(to_numpy(pruned_model(x)).mean(), to_numpy(model(x)).mean())


def test_compensation_satisfies_max_norm_of_maxout_mlp():
    model = km.maxout_mlp((3,), (8, 8), 2, max_norm=0.5, seed=0)
    x = make_normal_array(32, 3)
    for weight in model.weights:
        if weight.constraint:
            weight.assign(weight.constraint(9 * weight))
    pruned_model = km.prune(model, x, max_parameters=model.count_params() // 4)
    kernels = [weight for weight in pruned_model.weights if weight.constraint]
    assert max(compute_column_norms(kernel).max() for kernel in kernels) <= 0.5 + 1e-6


@pytest.mark.parametrize(
    "constraint",
    [keras.constraints.UnitNorm(axis=1), FixedShapeConstraint(3, 8)],
    ids=["row_norm", "fixed_shape"],
)
def test_prune_skips_layer_whose_constraint_requires_full_kernel(constraint):
    constrained_layer = km.Maxout(2, 4, kernel_constraint=constraint, name="fixed")
    model = build_model((3,), constrained_layer, km.Maxout(1, 4))
    x = make_normal_array(1, 3)
    assert [layer.kernel.shape[1] for layer in km.prune(model, x).layers] == [8, 1]
    expected_message = "'fixed' cannot be resized: the constraint on its `kernel`"
    with pytest.raises(ValueError, match=expected_message):
        km.prune(model, x, max_parameters=10)


def test_max_parameters_keeps_units_upstream_of_tied_kernel():
    x = keras.Input((3,))
    tied_dense = layers.Dense(4, name="tied")
    h = keras.ops.matmul(tied_dense(km.Maxout(4)(x)), tied_dense.kernel)
    expected_message = r"below 36 .* 'tied' cannot be resized: it is tied"
    with pytest.raises(ValueError, match=expected_message):
        km.prune(keras.Model(x, h), make_normal_array(20, 3), max_parameters=35)


def test_max_parameters_counts_and_compensates_lora_weights():
    model = build_model((3,), km.Maxout(2, 1), layers.Dense(2))
    x = make_normal_array(100, 3)
    model.layers[0].set_weights([np.outer([1, -2, 0.5], [1, 3]), np.array([1, 5])])
    model.layers[1].enable_lora(1)
    model.layers[1].lora_kernel_b.assign(np.ones((1, 2)))
    pruned_model = km.prune(model, x, max_parameters=11)
    assert pruned_model.count_params() == 11
    assert_close(pruned_model(x), to_numpy(model(x)), 1e-2)


def test_prune_gives_equal_weights_for_sparse_and_dense_inputs():
    model = build_model((3,), km.Maxout(6, 4), layers.Dense(1))
    x = make_normal_array(9, 3).clip(0)
    expected_weights = km.prune(model, x, 30).get_weights()
    actual_weights = km.prune(model, scipy.sparse.csr_array(x), 30).get_weights()
    np.testing.assert_equal(actual_weights, expected_weights)


def test_prune_skips_maxout_in_rnn_cell_but_prunes_other_layers():
    rnn_cell = layers.SimpleRNNCell(2, km.MaxoutPooling(1))
    model = build_model((2, 3), layers.RNN(rnn_cell), km.Maxout(1, 4))
    x = make_normal_array(1, 2, 3)
    pruned_model = km.prune(model, x)
    assert_close(pruned_model(x), to_numpy(model(x)))
    assert pruned_model.layers[1].kernel.shape[1] == 1


def test_prune_rejects_nan_outputs_and_unsupported_models():
    model = build_model((3,), km.Maxout(index_sets=RAGGED_SETS), layers.Dense(1))
    x = make_normal_array(4, 3)
    with pytest.raises(ValueError, match="outputs NaN"):
        km.prune(model, x * np.nan, max_parameters=10)
    with pytest.raises(ValueError, match="no maxout layer"):
        km.prune(build_model((3,), layers.Dense(1)), x)
    with pytest.raises(ValueError, match="Sequential or functional"):
        km.prune(km.Adversarial(model, 0.1), x)
    model.quantize("int8")
    with pytest.raises(ValueError, match="Prune first, then quantize"):
        km.prune(model, x)
