import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    compute_gradient,
    compute_oracle_max,
    make_normal_array,
    parametrize_execution_modes,
    to_numpy,
)

import keras_maxout as km

DISJOINT_INDEX_SETS = [[0, 4, 5], [2], [1, 3]]


def randomize_weights(layer):
    for seed, weight in enumerate(layer.weights):
        weight.assign(make_normal_array(*weight.shape, seed=seed))


def build_with_random_weights(layer, input_shape):
    layer.build(input_shape)
    randomize_weights(layer)
    return layer


def compute_oracle_activation(layer, x):
    """Returns the expected outputs, for channels on the last axis."""
    slope, bias = layer.get_weights()
    channel_by_column = np.empty(layer.index_sets.width, int)
    for channel, index_set in enumerate(layer.index_sets):
        channel_by_column[list(index_set)] = channel
    z = x[..., channel_by_column] * slope + bias
    return compute_oracle_max(z, layer.index_sets, min_zero=layer.min_zero)


def test_initial_weights_match_relu_values_and_gradient():
    layer = km.MaxoutActivation()
    x = np.append(make_normal_array(9, 3), np.zeros((1, 3), "float32"), axis=0)
    assert_close(layer(x), np.maximum(x, 0), tolerance=0)
    assert_close(compute_gradient(layer, x), x > 0, tolerance=0)


@pytest.mark.parametrize(("pieces", "min_zero"), [(3, False), (8, False), (2, True)])
def test_initial_pieces_all_receive_gradient(pieces, min_zero):
    layer = km.MaxoutActivation(pieces, min_zero=min_zero)
    x = make_normal_array(500, 3)
    model = keras.Sequential([keras.Input((3,)), layer])
    assert_close(model(x), np.maximum(x, 0), tolerance=2e-6)
    initial_weights = layer.get_weights()
    model.compile("sgd", "mse")
    model.train_on_batch(x, x**2)
    weight_pairs = zip(initial_weights, layer.get_weights(), strict=True)
    for initial_weight, trained_weight in weight_pairs:
        assert (initial_weight != trained_weight).all()


@pytest.mark.parametrize(
    "layer_options",
    [{"pieces": 3}, {"index_sets": DISJOINT_INDEX_SETS}, {"min_zero": True}],
)
def test_activation_matches_oracle_for_each_channel(layer_options):
    x = make_normal_array(5, 2, 3)
    x[0, 0, 1] = np.nan
    layer = build_with_random_weights(
        km.MaxoutActivation(**layer_options), (None, None, 3)
    )
    assert_close(layer(x), compute_oracle_activation(layer, x))
    assert layer(x[:0]).shape == (0, 2, 3)


@pytest.mark.parametrize("axis", [1, (3, 1), ()])
def test_activation_supports_any_channel_axes(axis):
    x = make_normal_array(2, 3, 4, 5)
    channel_axes = np.ravel(axis).astype(int)
    layer = build_with_random_weights(km.MaxoutActivation(3, axis), x.shape)
    trailing_axes = range(-len(channel_axes), 0)
    x_channels_last = np.moveaxis(x, channel_axes, trailing_axes)
    x_rows = x_channels_last.reshape(-1, len(layer.index_sets))
    h = compute_oracle_activation(layer, x_rows).reshape(x_channels_last.shape)
    assert_close(layer(x), np.moveaxis(h, trailing_axes, channel_axes))


def test_activation_supports_masks_and_mixed_precision():
    layer = km.MaxoutActivation(dtype="mixed_float16")
    x = make_normal_array(2, 3, 4)
    x[:, -1] = 0
    pooling_layer = keras.layers.GlobalAveragePooling1D(dtype="mixed_float16")
    model = keras.Sequential(
        [keras.layers.Masking(dtype="mixed_float16"), layer, pooling_layer]
    )
    assert_close(model(x), np.maximum(x[:, :-1], 0).mean(axis=1), tolerance=0.01)
    assert (keras.ops.dtype(layer(x)), layer.slope.dtype) == ("float16", "float32")


def test_ragged_index_sets_support_piece_usage_plots_and_saving(tmp_path):
    layer = build_with_random_weights(
        km.MaxoutActivation(index_sets=DISJOINT_INDEX_SETS), (9, 3)
    )
    x = make_normal_array(99, 3)
    model = keras.Sequential([keras.Input((3,)), layer])
    layer_usage = km.piece_usage(model, x)[layer.name]
    argmax_column_indices = to_numpy(layer(x, return_indices=True)[1])
    column_indices = np.concatenate(DISJOINT_INDEX_SETS)
    expected_win_counts = [
        (argmax_column_indices == column).sum() for column in column_indices
    ]
    assert layer_usage.wins.tolist() == expected_win_counts
    ax = km.plots.activation(layer, unit=2, ax=km.plots.panels(1)[0])
    plot_x, plot_y = ax.lines[0].get_data()
    expected_h = compute_oracle_activation(layer, np.tile(plot_x, (3, 1)).T)
    assert_close(plot_y, expected_h[:, 2])

    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded_model(x), model(x), tolerance=0)
    mismatched_model = keras.Sequential([keras.Input((3,)), km.MaxoutActivation(2)])
    with pytest.raises(ValueError, match="saved from other index sets"):
        mismatched_model.load_weights(tmp_path / "model.keras")


def test_prune_removes_dead_pieces_before_channels():
    layers = keras.layers.Dense(12), km.MaxoutActivation(4), keras.layers.Dense(2)
    model = keras.Sequential([keras.Input((3,)), *layers])
    x = make_normal_array(200, 3)
    randomize_weights(model)
    losslessly_pruned_model = km.prune(model, x)
    assert losslessly_pruned_model.layers[1].index_sets.width < 48
    assert_close(losslessly_pruned_model(x), model(x))
    max_parameters = losslessly_pruned_model.count_params() * 3 // 4
    size_limited_model = km.prune(model, x, max_parameters=max_parameters)
    assert (
        size_limited_model.layers[0].units
        == len(size_limited_model.layers[1].index_sets)
        < 12
    )
    error_stddev = np.std(to_numpy(size_limited_model(x) - model(x)))
    assert error_stddev < 0.3 * np.std(to_numpy(model(x)))


@pytest.mark.parametrize(
    ("layer_options", "input_shape", "error_pattern"),
    [
        ({"pieces": 1}, (3,), "`pieces` must be at least 2"),
        ({"index_sets": [[0, 1], [1, 2]]}, (2,), "exactly one set"),
        ({"index_sets": [[0], [2]]}, (2,), "exactly one set"),
        (
            {"index_sets": DISJOINT_INDEX_SETS},
            (4,),
            "each of the 4 channels, but has 3",
        ),
        ({"axis": 0}, (3,), "distinct axes after the batch"),
        ({"axis": [1, -1]}, (3,), "distinct axes after the batch"),
        ({}, (None,), "must be defined and positive"),
    ],
)
def test_activation_rejects_invalid_arguments(
    layer_options, input_shape, error_pattern
):
    with pytest.raises(ValueError, match=error_pattern):
        km.MaxoutActivation(**layer_options)(keras.Input(input_shape))


@parametrize_execution_modes
@pytest.mark.parametrize(("pieces", "min_zero"), [(2, False), (6, False), (2, True)])
def test_infinite_and_large_inputs_match_relu(wrap_function, pieces, min_zero):
    x = np.array([[-np.inf, np.inf, np.nan, -1e30]], "float32")
    layer = km.MaxoutActivation(pieces, min_zero=min_zero)
    layer.build(x.shape)
    h = wrap_function(lambda x: layer(x))(x)
    assert_close(h, [[0, np.inf, np.nan, 0]], tolerance=0)


@pytest.mark.parametrize("negative_slope", [0.0, 0.1])
def test_from_relu_preserves_infinite_outputs(negative_slope):
    x = np.array([[-np.inf, np.inf]], "float32")
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.ReLU(negative_slope=negative_slope)]
    )
    expected = [[-np.inf if negative_slope else 0, np.inf]]
    converted_model = km.from_relu(model, pieces=3, verbose=False)
    assert_close(converted_model(x), expected, tolerance=0)
