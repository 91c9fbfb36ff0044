import numpy as np
import pytest
from helpers import (
    BACKEND,
    EXECUTION_MODES,
    assert_close,
    compute_gradient,
    compute_oracle_gradient,
    compute_oracle_max,
    draw_index_sets,
    make_normal_array,
    parametrize_execution_modes,
    parametrize_index_sets,
    to_numpy,
)
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from keras_maxout import IndexSets
from keras_maxout.ops import backend, max_over_sets


@given(
    index_sets=draw_index_sets(),
    other_axis_sizes=st.lists(st.integers(1, 3), min_size=1, max_size=4),
    unused_column_count=st.sampled_from([0, 0, 2]),
    dtype=st.sampled_from(["float32", "float16", "bfloat16"]),
    min_zero=st.booleans(),
    data=st.data(),
)
def test_max_over_sets_matches_oracle_values_and_gradients(
    index_sets, other_axis_sizes, unused_column_count, dtype, min_zero, data
):
    axis = data.draw(st.integers(1, len(other_axis_sizes)))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    z_shape = list(other_axis_sizes)
    z_shape.insert(axis, index_sets.width + unused_column_count)
    # Small integers tie often, and are exact in every dtype.
    z = rng.integers(-2, 3, z_shape).astype("float32")
    expected_h = compute_oracle_max(z, index_sets, axis, min_zero)
    upstream_gradient = rng.integers(1, 4, expected_h.shape).astype("float32")

    def compute_values_and_gradient(z):
        def compute_max(z):
            h = max_over_sets(ops.cast(z, dtype), index_sets, axis, min_zero)
            assert ops.dtype(h) == dtype
            return ops.cast(h, "float32")

        h = compute_max(z)
        dz = compute_gradient(
            lambda z: compute_max(z) * ops.array(upstream_gradient), z
        )
        return h, dz

    expected_dz = compute_oracle_gradient(
        z, index_sets, upstream_gradient, axis, min_zero
    )
    for execution_mode in sorted(EXECUTION_MODES.keys() - {"eager"}):
        h, dz = EXECUTION_MODES[execution_mode](compute_values_and_gradient)(
            ops.array(z)
        )
        assert_close(h, expected_h, tolerance=0)
        assert_close(dz, expected_dz, tolerance=0)


@pytest.mark.parametrize(
    ("z", "index_sets", "expected_h", "expected_dz"),
    [
        ([7, 7], [[0, 1]], [7], [1, 0]),
        ([1, 9, 2], [[0, 1], [1, 2]], [9, 9], [0, 2, 0]),
        ([7] * 40, [range(40)], [7], [1] + [0] * 39),
        ([-np.inf] * 3, [[0, 1, 2], [1, 2]], [-np.inf] * 2, [1, 1, 0]),
        ([-np.inf] * 40, [range(40)], [-np.inf], [1] + [0] * 39),
    ],
)
@parametrize_execution_modes
def test_tie_gives_whole_gradient_to_lowest_index(
    z, index_sets, expected_h, expected_dz, wrap_function
):
    def compute_max(z):
        return max_over_sets(z, IndexSets(index_sets))

    z = ops.array([z], "float32")
    assert to_numpy(wrap_function(compute_max)(z)).tolist() == [expected_h]
    dz = wrap_function(lambda z: compute_gradient(compute_max, z))(z)
    assert to_numpy(dz).tolist() == [expected_dz]


@parametrize_execution_modes
def test_gradient_without_branch_follows_lowest_tied_index(monkeypatch, wrap_function):
    monkeypatch.setattr(backend, "can_branch_on_values", lambda: False)
    index_sets = IndexSets.strided(2, 19)
    z = np.random.default_rng(0).integers(0, 3, (4, 38)).astype("float32")

    def compute_dz(z):
        return compute_gradient(lambda z: max_over_sets(z, index_sets), z)

    expected_dz = compute_oracle_gradient(z, index_sets, np.ones((4, 2)))
    assert_close(wrap_function(compute_dz)(ops.array(z)), expected_dz, tolerance=0)


@parametrize_execution_modes
@pytest.mark.parametrize("pieces", [3, 40])
def test_second_derivatives_flow_to_argmax_pieces(pieces, wrap_function):
    index_sets = IndexSets.strided(2, pieces)
    z = make_normal_array(4, 2 * pieces)

    def compute_sum_of_squares(z):
        return ops.sum(wrap_function(lambda z: max_over_sets(z, index_sets))(z) ** 2)

    if BACKEND == "torch":
        from torch.autograd.functional import hvp

        _, second_derivative = hvp(
            compute_sum_of_squares, ops.array(z), ops.ones(z.shape)
        )
    else:
        second_derivative = compute_gradient(
            lambda z: compute_gradient(compute_sum_of_squares, z), z
        )
    expected_second_derivative = compute_oracle_gradient(
        z, index_sets, np.full((4, 2), 2)
    )
    assert_close(second_derivative, expected_second_derivative, tolerance=0)


@pytest.mark.skipif(BACKEND != "jax", reason="needs JAX")
@pytest.mark.parametrize("pieces", [3, 40])
def test_forward_mode_gradient_follows_lowest_tied_index(pieces):
    import jax

    index_sets = IndexSets.strided(1, pieces)
    z = ops.ones((1, pieces))
    jacobian = jax.jacfwd(lambda z: max_over_sets(z, index_sets))(z)
    assert_close(ops.ravel(jacobian), np.eye(pieces)[0], tolerance=0)


@pytest.mark.parametrize("row_count", [1, 10_000])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@parametrize_execution_modes
def test_nan_propagates_only_to_units_that_contain_it(row_count, dtype, wrap_function):
    z = ops.cast(np.tile(np.float32([1, np.nan, 2, 3]), (row_count, 1)), dtype)
    h = wrap_function(lambda z: max_over_sets(z, IndexSets([[0, 1], [2, 3]])))(z)
    assert_close(h, np.tile([np.nan, 3], (row_count, 1)), tolerance=0)


@parametrize_index_sets
@pytest.mark.parametrize("min_zero", [False, True])
@parametrize_execution_modes
def test_nan_and_infinity_match_numpy_in_large_batch(
    index_sets, min_zero, wrap_function
):
    candidate_values = np.array([np.nan, np.inf, -np.inf, -1, 0, 1], "float32")
    probabilities = [0.02, 0.03, 0.2, 0.35, 0.2, 0.2]
    z = np.random.default_rng(0).choice(
        candidate_values, (5000, index_sets.width), p=probabilities
    )
    h = wrap_function(lambda z: max_over_sets(z, index_sets, min_zero=min_zero))(
        ops.array(z)
    )
    expected_h = compute_oracle_max(z, index_sets, min_zero=min_zero)
    np.testing.assert_array_equal(to_numpy(h), expected_h)


@parametrize_index_sets
def test_empty_batch_gives_empty_output(index_sets):
    assert tuple(max_over_sets(ops.zeros((0, index_sets.width)), index_sets).shape) == (
        0,
        4,
    )
