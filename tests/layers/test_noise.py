import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, tensorflow_only, to_numpy
from keras import ops

import keras_maxout as km


def sample_keep_masks(rate, seed, step_count=40, shape=(100, 240)):
    layer = km.HashedDropout(rate, seed=seed)
    outputs = [
        to_numpy(layer(ops.ones(shape), training=True)) for _ in range(step_count)
    ]
    return np.stack(outputs) > 0


def compute_correlation_z_scores(samples):
    """Returns the correlation of each pair of rows, in standard errors."""
    correlations = np.corrcoef(samples)[np.triu_indices(len(samples), 1)]
    return correlations * np.sqrt(samples.shape[1])


@pytest.mark.parametrize("rate", [0.001, 0.2, 0.5, 0.93])
def test_dropout_drops_requested_fraction(rate):
    keep_masks = sample_keep_masks(rate, seed=0)
    standard_error = np.sqrt(rate * (1 - rate) / keep_masks.size)
    assert abs(1 - keep_masks.mean() - rate) < 4 * standard_error


@pytest.mark.parametrize("axis", range(4), ids=["seeds", "steps", "rows", "units"])
def test_dropout_masks_are_independent_along_every_axis(axis):
    keep_masks = np.stack(
        [sample_keep_masks(0.5, seed=seed, step_count=20) for seed in range(10)]
    )
    samples = np.moveaxis(keep_masks, axis, 0).reshape(keep_masks.shape[axis], -1)
    z_scores = compute_correlation_z_scores(samples)
    assert np.abs(z_scores).max() < 5.5
    assert 0.7 < z_scores.std() < 1.3


def test_dropout_mask_has_unbiased_2x2_parity():
    keep_masks = sample_keep_masks(0.5, seed=0)
    parity = np.diff(np.diff(keep_masks, axis=1), axis=2)
    assert abs(parity.mean() - 0.5) < 4 * 0.5 / np.sqrt(parity.size)


def test_dropout_masks_are_reproducible_with_seed():
    first_masks = sample_keep_masks(0.5, seed=1, step_count=2)
    second_masks = sample_keep_masks(0.5, seed=1, step_count=2)
    assert (first_masks == second_masks).all()


def test_dropout_rescales_in_training_and_is_identity_in_inference():
    layer = km.HashedDropout(0.75)
    x = ops.ones((4, 5, 6))
    assert set(to_numpy(layer(x, training=True)).ravel()) == {0, 4}
    assert_close(layer(x), x, tolerance=0)


def test_dropout_draws_new_mask_in_each_compiled_step():
    dense_layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((500,)), km.HashedDropout(0.5), dense_layer])
    # PyTorch runs one step per execution.
    steps_per_execution = 1 if BACKEND == "torch" else 2
    model.compile(
        keras.optimizers.SGD(0.5), "mae", steps_per_execution=steps_per_execution
    )
    model.fit(
        np.ones((4, 500), "float32"),
        np.full(4, 1e6, "float32"),
        batch_size=1,
        verbose=0,
    )
    # Each weight equals the number of steps that kept its input.
    assert set(to_numpy(dense_layer.kernel).ravel()) == {0, 1, 2, 3, 4}


def test_noise_is_uniform_independent_and_applied_only_in_training():
    layer = km.HashedNoise(0.3, seed=0)
    x = ops.ones((100, 2, 120))
    noise = np.stack([to_numpy(layer(x, training=True)) - 1 for _ in range(20)])
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.3), abs=0.002)
    assert np.abs(noise).max() == pytest.approx(0.3 * np.sqrt(3), rel=1e-3)
    assert np.abs(compute_correlation_z_scores(noise.reshape(20, -1))).max() < 5.5
    assert_close(layer(x), x, tolerance=0)


@tensorflow_only
@pytest.mark.parametrize("layer_class", [km.HashedDropout, km.HashedNoise])
def test_gpu_graph_without_xla_has_no_large_int32_tensor(monkeypatch, layer_class):
    import tensorflow as tf

    monkeypatch.setattr(tf.config, "get_visible_devices", lambda device_type: ["GPU:0"])
    layer = layer_class(0.2, seed=0)
    x = tf.ones((300, 200))
    graph_function = tf.function(lambda x: layer(x, training=True))
    concrete_function = graph_function.get_concrete_function(x)
    for operation in concrete_function.graph.get_operations():
        for tensor in operation.outputs:
            if tensor.dtype == tf.int32:
                assert tensor.shape.num_elements() <= 2
    outputs = concrete_function(x).numpy()
    expected_stddev = 0.5 if layer_class is km.HashedDropout else 0.2
    assert outputs.mean() == pytest.approx(1, abs=0.01)
    assert outputs.std() == pytest.approx(expected_stddev, abs=0.01)
