import tracemalloc

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from helpers import (
    BACKEND,
    RAGGED_SETS,
    draw_index_sets,
    make_normal_array,
    parametrize_index_sets,
    to_numpy,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import keras_maxout as km


def compute_oracle_win_rates(z, index_sets, min_zero=False):
    z_rows = z.reshape(-1, z.shape[-1])
    win_rates = []
    for column_indices in index_sets:
        piece_values = z_rows[:, list(column_indices)]
        winner_indices = piece_values.argmax(axis=1)
        if min_zero:
            winner_indices = winner_indices[piece_values.max(axis=1) > 0]
        win_rates.append(
            np.bincount(winner_indices, minlength=len(column_indices)) / len(z_rows)
        )
    return win_rates


def assert_win_rates(layer_usage, expected_win_rates):
    assert len(layer_usage) == len(expected_win_rates)
    np.testing.assert_allclose(
        np.concatenate(list(layer_usage)), np.concatenate(expected_win_rates)
    )


def build_pooling_model(index_sets, *input_shape, **kwargs):
    layer = km.MaxoutPooling(index_sets=index_sets, name="pool", **kwargs)
    return keras.Sequential([keras.Input(input_shape), layer])


@settings(max_examples=12)
@given(draw_index_sets(), st.booleans(), st.sampled_from([1, 2]))
def test_win_rates_match_oracle_with_ties(index_sets, min_zero, axis):
    z = make_normal_array(9, 3, index_sets.width).round()
    x = np.moveaxis(z, -1, axis)
    model = build_pooling_model(index_sets, *x.shape[1:], axis=axis, min_zero=min_zero)
    expected_win_rates = compute_oracle_win_rates(z, index_sets, min_zero)
    assert_win_rates(km.piece_usage(model, x)["pool"], expected_win_rates)


@parametrize_index_sets
def test_piece_usage_finds_nested_layers_with_duplicate_names(index_sets):
    class SubclassedModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.conv = km.MaxoutConv1D(
                kernel_size=1, index_sets=index_sets, name="maxout"
            )
            self.head = keras.Sequential(
                [km.Maxout(index_sets=index_sets, name="maxout")]
            )

        def call(self, x):
            return self.head(self.conv(x))

    model = SubclassedModel()
    x = make_normal_array(10, 4, 3)
    model(x)
    usage_by_layer = km.piece_usage(model, x, batch_size=5)
    assert list(usage_by_layer) == ["maxout", "maxout#2"]
    z = x @ to_numpy(model.conv.kernel)[0]
    assert_win_rates(usage_by_layer["maxout"], compute_oracle_win_rates(z, index_sets))
    z = to_numpy(model.conv(x)) @ to_numpy(model.head.layers[0].kernel)
    assert_win_rates(
        usage_by_layer["maxout#2"], compute_oracle_win_rates(z, index_sets)
    )


def test_usage_reports_dead_pieces_and_linear_units_as_table():
    z = np.array([[1, 0, 0, 5, 9, 0, 0], [0, 1, 0, 5, 9, 0, 7]], "float32")
    usage_by_layer = km.piece_usage(build_pooling_model(RAGGED_SETS, 7), z)
    assert usage_by_layer["pool"].dead_pieces.tolist() == [2, 4]
    assert usage_by_layer["pool"].linear_units.tolist() == [1]
    assert str(usage_by_layer) == (
        "layer  units  pieces  dead pieces  linear units  top piece\n"
        "pool       4       7    2 (28.6%)     1 (25.0%)        75%"
    )


@pytest.mark.parametrize(
    ("min_zero", "expected_linear_units"), [(False, []), (True, [0, 2])]
)
def test_linear_units_include_single_piece_sets_only_with_min_zero(
    min_zero, expected_linear_units
):
    model = build_pooling_model([[0], [1], [2]], 3, min_zero=min_zero)
    usage_by_layer = km.piece_usage(
        model, np.array([[1, 1, -1], [1, -1, -1]], "float32")
    )
    assert usage_by_layer["pool"].linear_units.tolist() == expected_linear_units


def test_piece_usage_attributes_win_to_first_nan():
    model = build_pooling_model([[0, 1, 2]], 3)
    usage_by_layer = km.piece_usage(model, np.array([[5, np.nan, np.nan]]))
    assert usage_by_layer["pool"][0].tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    "wrap_layer",
    [lambda layer: layer, layers.TimeDistributed],
    ids=["unwrapped", "time_distributed"],
)
def test_piece_usage_excludes_masked_timesteps(wrap_layer):
    maxout_layer = km.Maxout(index_sets=RAGGED_SETS, name="maxout")
    x = make_normal_array(6, 5, 3)
    x[:, 3:] = 0
    x[0] = 0
    model = keras.Sequential(
        [keras.Input((5, 3)), layers.Masking(), wrap_layer(maxout_layer)]
    )
    layer_usage = km.piece_usage(model, x)["maxout"]
    assert layer_usage.count == 15
    z = x[1:, :3] @ to_numpy(maxout_layer.kernel)
    assert_win_rates(layer_usage, compute_oracle_win_rates(z, RAGGED_SETS))


def test_maxout_in_rnn_cell_is_counted_per_timestep_only_if_unrolled():
    class MaxoutCell(keras.Layer):
        state_size = 2

        def build(self, input_shape):
            self.maxout = km.Maxout(2, name="maxout")
            self.maxout.build((None, input_shape[-1] + 2))

        def call(self, x, states):
            h = self.maxout(keras.ops.concatenate([x, states[0]], axis=1))
            return h, [h]

    x = make_normal_array(4, 5, 3)
    unrolled_rnn = layers.RNN(MaxoutCell(), unroll=True)
    unrolled_model = keras.Sequential([keras.Input((5, 3)), unrolled_rnn])
    assert km.piece_usage(unrolled_model, x)["maxout"].count == 20
    looped_model = keras.Sequential([keras.Input((5, 3)), layers.RNN(MaxoutCell())])
    with pytest.raises(ValueError, match="unroll=True"):
        km.piece_usage(looped_model, x)


@pytest.mark.parametrize(
    "wrap_rnn",
    [lambda rnn: rnn, layers.Bidirectional],
    ids=["unwrapped", "bidirectional"],
)
def test_pooling_in_rnn_cell_is_counted_per_timestep_only_if_unrolled(wrap_rnn):
    def count_evaluations(unroll):
        cell = layers.SimpleRNNCell(2, km.MaxoutPooling(1, name="pool"))
        model = keras.Sequential(
            [keras.Input((5, 3)), wrap_rnn(layers.RNN(cell, unroll=unroll))]
        )
        return km.piece_usage(model, make_normal_array(4, 5, 3))["pool"].count

    assert count_evaluations(unroll=True) == 20
    with pytest.raises(ValueError, match="unroll=True"):
        count_evaluations(unroll=False)


def test_rematerialized_layer_is_counted_except_on_jax():
    with keras.RematScope():
        model = build_pooling_model(RAGGED_SETS, 7)
    x = make_normal_array(6, 7)
    if BACKEND == "jax":
        error_pattern = r"'pool': its output is a traced tensor.*RematScope"
        with pytest.raises(ValueError, match=error_pattern):
            km.piece_usage(model, x)
    else:
        layer_usage = km.piece_usage(model, x)["pool"]
        assert layer_usage.count == 6
        assert_win_rates(layer_usage, compute_oracle_win_rates(x, RAGGED_SETS))


@pytest.mark.parametrize(
    "is_sparse_input", [False] if BACKEND == "torch" else [False, True]
)
def test_piece_usage_accepts_sparse_matrices(is_sparse_input):
    maxout_layer = km.Maxout(index_sets=RAGGED_SETS, name="maxout")
    x = make_normal_array(12, 5).clip(0)
    model = keras.Sequential([keras.Input((5,), sparse=is_sparse_input), maxout_layer])
    expected_win_rates = compute_oracle_win_rates(
        x @ to_numpy(maxout_layer.kernel), RAGGED_SETS
    )
    csr_matrix = scipy.sparse.csr_matrix(x)
    for input_data in (
        csr_matrix,
        csr_matrix.tocoo(),
        iter([csr_matrix[:6], csr_matrix[6:]]),
    ):
        usage_by_layer = km.piece_usage(model, input_data, batch_size=6)
        assert_win_rates(usage_by_layer["maxout"], expected_win_rates)


def test_piece_usage_is_equal_for_all_input_formats():
    x = make_normal_array(12, 7)
    y = np.zeros(12)

    class ArrayDataset(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, batch_index):
            return x[4 * batch_index : 4 * batch_index + 4], y[:4]

    for input_data in (
        [x],
        keras.ops.array(x),
        ArrayDataset(),
        tf.data.Dataset.from_tensor_slices((x, y)).batch(4),
        (batch for batch in np.split(x, 3)),
    ):
        usage_by_layer = km.piece_usage(build_pooling_model(RAGGED_SETS, 7), input_data)
        assert_win_rates(
            usage_by_layer["pool"], compute_oracle_win_rates(x, RAGGED_SETS)
        )


def test_piece_usage_combines_calls_of_shared_layer_on_named_inputs():
    inputs = {name: keras.Input((7,), name=name) for name in ("a", "b")}
    layer = km.MaxoutPooling(index_sets=RAGGED_SETS, name="pool")
    model = keras.Model(inputs, layer(inputs["a"]) + layer(inputs["b"]))
    x = make_normal_array(2, 8, 7)
    usage_by_layer = km.piece_usage(model, {"a": x[0], "b": x[1]}, batch_size=4)
    assert_win_rates(usage_by_layer["pool"], compute_oracle_win_rates(x, RAGGED_SETS))


def test_piece_usage_streams_generator_in_bounded_memory():
    model = build_pooling_model([range(2)], 1000)
    batch = make_normal_array(250, 1000)
    km.piece_usage(model, batch)
    tracemalloc.start()
    usage_by_layer = km.piece_usage(model, (batch.copy() for _ in range(60)))
    peak_byte_count = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert usage_by_layer["pool"].count == 15_000
    assert peak_byte_count < 15 * batch.nbytes


@pytest.mark.parametrize(
    ("create_model", "x", "error_pattern"),
    [
        (
            lambda: build_pooling_model(RAGGED_SETS, 7),
            make_normal_array(0, 7),
            "no examples",
        ),
        (
            lambda: build_pooling_model(RAGGED_SETS, 7),
            [make_normal_array(2, 7), make_normal_array(3, 7)],
            "arrays of equal length",
        ),
        (
            lambda: keras.Sequential([km.Maxout(2)]),
            make_normal_array(2, 7),
            "not built",
        ),
        (lambda: km.maxout_mlp((7,), ()), make_normal_array(2, 7), "no maxout layer"),
    ],
    ids=["empty_inputs", "unequal_lengths", "unbuilt_model", "no_maxout_layer"],
)
def test_piece_usage_rejects_invalid_arguments(create_model, x, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        km.piece_usage(create_model(), x)
