import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    compute_column_norms,
    make_normal_array,
    parametrize_execution_modes,
    to_numpy,
)
from keras import ops

import keras_maxout as km
from keras_maxout.ops import backend


def test_max_norm_rescales_large_column_and_keeps_small_column_bitwise():
    kernel = np.array([[3, 0.3, 0], [4, 0.4, 0]], "float32")
    constrained_kernel = to_numpy(km.MaxNorm(1)(kernel))
    assert_close(constrained_kernel[:, 0], [0.6, 0.8], tolerance=1e-6)
    assert constrained_kernel[:, 1:].tobytes() == kernel[:, 1:].tobytes()


@parametrize_execution_modes
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float16", 100), ("bfloat16", 2.0**70), ("float32", 1e20), ("float32", 1e37)],
)
def test_max_norm_does_not_overflow_on_large_columns(dtype, scale, wrap_function):
    kernel = ops.cast(
        np.array([[3 * scale, 0.25], [4 * scale, 1e-3]], "float32"), dtype
    )
    constrained_kernel = wrap_function(km.MaxNorm(1).__call__)(kernel)
    assert ops.dtype(constrained_kernel) == dtype
    tolerance = 1e-6 if dtype == "float32" else 3e-3
    assert_close(constrained_kernel[:, 0], [0.6, 0.8], tolerance)
    small_column = to_numpy(kernel).astype("float32")[:, 1]
    assert_close(constrained_kernel[:, 1], small_column, tolerance=0)


def test_max_norm_preserves_direction_near_float32_maximum():
    constraint = km.MaxNorm(1)
    kernel = np.array([[2.4e38], [3.2e38]], "float32")
    assert_close(constraint(constraint(kernel)), [[0.6], [0.8]])


def test_max_norm_treats_convolution_filter_as_one_vector():
    kernel = km.MaxNorm(1)(np.ones((3, 3, 4, 8), "float32"))
    assert_close(compute_column_norms(kernel), np.ones(8))


def test_max_norm_serializes_custom_axis():
    config = keras.constraints.serialize(km.MaxNorm(2, axis=1))
    constraint = keras.constraints.get(config)
    assert_close(constraint(np.ones((2, 16), "float32")), np.full((2, 16), 0.5))


def test_max_norm_clips_bias_elementwise():
    assert_close(km.MaxNorm(1)(np.array([-3, 0.5], "float32")), [-1, 0.5])


@pytest.mark.parametrize("max_value", [-1, 0, float("nan"), float("inf"), True, "1"])
def test_max_norm_rejects_invalid_max_value(max_value):
    with pytest.raises((ValueError, TypeError), match="max_value"):
        km.MaxNorm(max_value)


@pytest.mark.slow
def test_max_norm_applies_before_and_after_saving(tmp_path):
    x = make_normal_array(32, 6)
    y = np.full((32, 2), 100, "float32")
    model = km.maxout_mlp(
        input_shape=(6,),
        hidden_units=(4,),
        output_units=2,
        input_dropout=0.2,
        hidden_dropout=0.5,
        max_norm=0.5,
        output_activation=None,
    )
    model.compile(keras.optimizers.SGD(5.0), "mae")
    for _ in range(2):
        model.fit(x, y, batch_size=8, verbose=0)
        for layer_name in ("maxout_1", "output"):
            column_norms = compute_column_norms(model.get_layer(layer_name).kernel)
            assert column_norms.max() == pytest.approx(0.5)
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")


@pytest.mark.parametrize("axis", [(0, 1), (0, 1, 3)], ids=["depthwise", "transposed"])
def test_max_norm_supports_depthwise_and_transposed_axes(axis):
    kernel = to_numpy(km.MaxNorm(1, axis)(np.ones((3, 3, 8, 2), "float32")))
    assert_close((kernel**2).sum(axis).ravel()[:8], np.ones(8))


@pytest.mark.parametrize("scale", [1, 1e20])
def test_max_norm_without_branch_gives_same_bits(monkeypatch, scale):
    kernel = make_normal_array(5, 4) * np.float32([0, 0.01, 3, scale])
    expected_kernel = to_numpy(km.MaxNorm(1)(kernel))
    monkeypatch.setattr(backend, "can_branch_on_values", lambda: False)
    # JAX would reuse its compiled function for the same arguments.
    actual_kernel = km.MaxNorm(1, axis=0)(kernel)
    assert_close(actual_kernel, expected_kernel, tolerance=0)
    assert_close(compute_column_norms(actual_kernel)[2:], [1, 1])
