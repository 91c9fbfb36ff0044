import keras
import numpy as np
import pytest
from helpers import (
    INDEX_SETS_CASES,
    assert_close,
    compile_function,
    compute_column_norms,
    compute_gradient,
    compute_oracle_gradient,
    compute_oracle_max,
    make_normal_array,
    to_numpy,
)
from keras import ops

import keras_maxout as km

CONTIGUOUS_INDEX_SETS = INDEX_SETS_CASES["contiguous"]


def make_channels_first_case(rank, index_sets, **layer_options):
    return rank, index_sets, {**layer_options, "data_format": "channels_first"}


CONVOLUTION_CASES = [
    (1, INDEX_SETS_CASES["strided"], {"padding": "causal", "dilation_rate": 2}),
    (1, CONTIGUOUS_INDEX_SETS, {"padding": "causal"}),
    make_channels_first_case(1, INDEX_SETS_CASES["ragged"], strides=2),
    make_channels_first_case(2, INDEX_SETS_CASES["strided"]),
    (2, INDEX_SETS_CASES["sliding"], {"padding": "same", "use_bias": False}),
    (2, INDEX_SETS_CASES["large"], {"strides": (1, 2)}),
    (2, CONTIGUOUS_INDEX_SETS, {}),
    make_channels_first_case(2, CONTIGUOUS_INDEX_SETS),
    (2, CONTIGUOUS_INDEX_SETS, {"groups": 2}),
]


@pytest.mark.parametrize(("rank", "index_sets", "layer_options"), CONVOLUTION_CASES)
def test_convolution_matches_built_in_convolution_then_max(
    tmp_path, rank, index_sets, layer_options
):
    example_shape = [6] * (rank + 1)
    x = make_normal_array(5, *example_shape)
    built_in_class = getattr(keras.layers, f"Conv{rank}D")
    built_in_layer = built_in_class(
        filters=index_sets.width,
        kernel_size=3,
        bias_initializer="random_normal",
        **layer_options,
    )
    channel_axis = 1 if built_in_layer.data_format == "channels_first" else -1
    expected = compute_oracle_max(to_numpy(built_in_layer(x)), index_sets, channel_axis)
    maxout_class = getattr(km, f"MaxoutConv{rank}D")
    layer = maxout_class(kernel_size=3, index_sets=index_sets, **layer_options)
    model = keras.Sequential([keras.Input(x.shape[1:]), layer])
    layer.set_weights(built_in_layer.get_weights())
    assert model.output_shape[1:] == expected.shape[1:]
    assert_close(model(x), expected)
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), expected)


@pytest.mark.parametrize("layout_name", ["strided", "contiguous", "ragged"])
def test_fit_applies_max_norm_to_filters_for_any_image_size(layout_name):
    layer = km.MaxoutConv2D(
        index_sets=INDEX_SETS_CASES[layout_name],
        kernel_size=3,
        kernel_constraint=km.MaxNorm(0.1),
    )
    model = keras.Sequential([keras.Input((None, None, 2)), layer])
    model.compile("sgd", "mse")
    for image_size in (4, 5):
        x = make_normal_array(4, image_size, image_size, 2)
        y = make_normal_array(4, image_size - 2, image_size - 2, 4)
        model.fit(x, y, verbose=0)
        assert compute_column_norms(layer.kernel).max() == pytest.approx(0.1)


def test_filters_is_output_channel_count():
    layer = km.MaxoutConv2D(48, 8, pieces=3)
    assert (layer.filters, layer.index_sets) == (48, km.IndexSets.strided(48, 3))


def test_convolution_rejects_invalid_arguments():
    with pytest.raises(ValueError, match=r"index_sets\[0\] spans several groups"):
        km.MaxoutConv2D(4, 3, groups=2)
    with pytest.raises(TypeError, match="`kernel_size` is required"):
        km.MaxoutConv1D(4)
    with pytest.raises(ValueError, match="already determines `filters`"):
        km.MaxoutConv1D(4, 3, index_sets=[[0]])


@pytest.mark.parametrize("min_zero", [False, True])
def test_large_compiled_convolution_preserves_nan_and_tie_breaking(min_zero):
    layer = km.MaxoutConv2D(16, 1, pieces=4, min_zero=min_zero)
    layer.build((8, 48, 48, 2))
    rng = np.random.default_rng(0)
    x = rng.integers(-2, 3, (8, 48, 48, 2)).astype("float32")
    kernel = rng.integers(-1, 2, (2, 64)).astype("float32")
    bias = np.zeros(64, "float32")
    layer.set_weights([kernel[None, None], bias])
    compute_input_gradient = compile_function(lambda x: compute_gradient(layer, x))
    input_gradient = compute_input_gradient(ops.array(x))
    z_gradient = compute_oracle_gradient(
        x[0, :4] @ kernel, layer.index_sets, np.ones((4, 48, 16)), min_zero=min_zero
    )
    assert_close(input_gradient[0, :4], z_gradient @ kernel.T, tolerance=0)

    bias[[3, 20, 37, 54, 55]] = np.nan, np.nan, np.inf, -np.inf, np.nan
    layer.bias.assign(bias)
    expected = compute_oracle_max(
        x @ kernel + bias, layer.index_sets, min_zero=min_zero
    )
    actual = to_numpy(compile_function(layer)(ops.array(x)))
    np.testing.assert_array_equal(actual, expected)
