"""Behavior common to all maxout layers: `return_indices` and argument conventions."""

import inspect

import keras
import numpy as np
import pytest
from helpers import (
    INDEX_SETS_CASES,
    RAGGED_SETS,
    assert_close,
    make_normal_array,
    parametrize_execution_modes,
    parametrize_index_sets,
    to_numpy,
)

import keras_maxout as km

LAYER_FACTORIES = {
    "dense": lambda **layer_options: km.Maxout(
        index_sets=INDEX_SETS_CASES["contiguous"], **layer_options
    ),
    "convolution": lambda **layer_options: km.MaxoutConv1D(3, 2, **layer_options),
    "pooling": lambda **layer_options: km.MaxoutPooling(
        index_sets=RAGGED_SETS, **layer_options
    ),
    "activation": km.MaxoutActivation,
}
parametrize_layers = pytest.mark.parametrize(
    "create_layer", LAYER_FACTORIES.values(), ids=LAYER_FACTORIES
)


def compute_oracle_argmax(z, index_sets, min_zero=False):
    column_indices = [
        np.array(index_set)[z[..., list(index_set)].argmax(axis=-1)]
        for index_set in index_sets
    ]
    column_indices = np.stack(column_indices, axis=-1)
    if min_zero:
        h = np.take_along_axis(z, column_indices, axis=-1)
        return np.where(h <= 0, -1, column_indices)
    return column_indices


@parametrize_index_sets
@pytest.mark.parametrize(("axis", "min_zero"), [(-1, False), (1, True)])
@parametrize_execution_modes
def test_return_indices_selects_first_nan_or_first_maximum(
    index_sets, axis, min_zero, wrap_function
):
    # Rounding creates many ties, including between 0 and -0.
    z = make_normal_array(300, 2, index_sets.width).round()
    z[make_normal_array(*z.shape, seed=1) > 2] = np.nan
    z[0] = -np.inf
    z[1] = np.inf
    layer = km.MaxoutPooling(axis=axis, index_sets=index_sets, min_zero=min_zero)
    x = keras.ops.array(np.moveaxis(z, -1, axis))
    expected_h = layer(x)
    h, indices = wrap_function(lambda x: layer(x, return_indices=True))(x)
    assert_close(h, expected_h, tolerance=0)
    expected_indices = np.moveaxis(
        compute_oracle_argmax(z, index_sets, min_zero), -1, axis
    )
    assert_close(indices, expected_indices, tolerance=0)
    assert layer(x[:0], return_indices=True)[1].shape == h[:0].shape


@parametrize_index_sets
@pytest.mark.parametrize("row_count", [2, 50])
def test_return_indices_returns_kernel_column_indices(index_sets, row_count):
    layer = km.Maxout(index_sets=index_sets, use_bias=False)
    x = make_normal_array(row_count, 5)
    _, indices = layer(x, return_indices=True)
    expected_indices = compute_oracle_argmax(x @ to_numpy(layer.kernel), index_sets)
    assert_close(indices, expected_indices, tolerance=0)


@parametrize_layers
def test_return_indices_works_in_saved_functional_model(tmp_path, create_layer):
    features = keras.Input((4, 7))
    x = make_normal_array(6, 4, 7)
    layer = create_layer(activity_regularizer="l2", name="layer")
    h, indices = layer(features, return_indices=True)
    assert (indices.shape, indices.dtype) == (h.shape, "int32")
    model = keras.Model(features, [h, indices])
    expected_h = layer(x)
    (activity_penalty,) = layer.losses
    assert_close(model(x)[0], expected_h)
    assert_close(sum(model.losses), activity_penalty)

    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    _, loaded_indices = loaded_model.predict_on_batch(x)
    _, expected_indices = layer(x, return_indices=True)
    assert_close(loaded_indices, expected_indices, tolerance=0)


def test_return_indices_is_unchanged_by_quantization_and_pruning():
    features = keras.Input((3,))
    x = make_normal_array(2, 3)
    layer = km.Maxout(4, pieces=5, name="indexed")
    outputs = layer(km.Maxout(6, pieces=5)(features), return_indices=True)
    model = keras.Model(features, outputs)
    pruned_model = km.prune(model, x)
    assert pruned_model.count_params() < model.count_params()
    assert_close(pruned_model(x)[1], model(x)[1], tolerance=0)
    layer.quantize("int8")
    assert_close(model(x)[1], pruned_model(x)[1], tolerance=0)


@parametrize_layers
def test_list_input_error_suggests_concatenate(create_layer):
    with pytest.raises(TypeError, match=r"Concatenate.*MaxoutPooling\(pieces=2\)"):
        create_layer()([keras.Input((7,)), keras.Input((7,))])


@pytest.mark.parametrize(
    ("maxout_class", "built_in_class"),
    [
        (km.Maxout, keras.layers.Dense),
        (km.MaxoutConv1D, keras.layers.Conv1D),
        (km.MaxoutConv2D, keras.layers.Conv2D),
    ],
)
def test_argument_order_matches_built_in_layer(maxout_class, built_in_class):
    argument_names = list(inspect.signature(maxout_class.__init__).parameters)[1:]
    built_in_argument_names = list(
        inspect.signature(built_in_class.__init__).parameters
    )[1:]
    built_in_argument_names = [
        name
        for name in built_in_argument_names
        if name not in ("activation", "quantization_config")
    ]
    shared_argument_names = [
        name for name in argument_names if name in built_in_argument_names
    ]
    assert shared_argument_names == built_in_argument_names
    docstring = maxout_class.__doc__
    undocumented_argument_names = [
        name for name in argument_names if f"{name}: " not in docstring
    ]
    assert undocumented_argument_names == []


def test_convolution_takes_strides_as_third_argument():
    outputs = km.MaxoutConv2D(8, 3, 2, "same")(keras.Input((8, 8, 1)))
    assert outputs.shape[1:] == (4, 4, 8)


@pytest.mark.parametrize(
    ("activation", "hint_pattern"),
    [
        ("softmax", "Softmax.*from_logits"),
        (keras.activations.sigmoid, "from_logits"),
        ("relu", "min_zero"),
        ("tanh", "keras.layers.Activation"),
    ],
)
def test_activation_error_hint_depends_on_activation(activation, hint_pattern):
    with pytest.raises(ValueError, match=hint_pattern):
        km.Maxout(10, pieces=3, activation=activation)


@pytest.mark.parametrize(
    ("create_layer", "expected_pieces"),
    [
        (lambda: km.Maxout(4, 3), 3),
        (lambda: km.MaxoutConv1D(index_sets=[[0, 1], [1, 2]], kernel_size=1), 2),
        (lambda: km.MaxoutPooling(5), 5),
        (lambda: km.MaxoutActivation(4), 4),
        (lambda: km.Maxout(index_sets=[[0, 1], [2]]), None),
    ],
)
def test_pieces_is_common_set_size_or_none(create_layer, expected_pieces):
    assert create_layer().pieces == expected_pieces
