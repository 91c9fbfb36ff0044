import keras
import numpy as np
import pytest
from helpers import assert_close, make_normal_array

import keras_maxout as km
from keras_maxout.models.optimizers import FocusingAdamW


def train_one_step(optimizer):
    """Returns the weights before and after a step of `optimizer`."""
    # The first two kernels have the same shape.
    model = km.maxout_mlp(
        input_shape=(16,),
        hidden_units=(16, 16),
        output_units=2,
        pieces=3,
        input_dropout=0,
        hidden_dropout=0,
        max_norm=None,
        seed=0,
    )
    initial_weights = model.get_weights()
    model.compile(optimizer, "sparse_categorical_crossentropy")
    model.train_on_batch(make_normal_array(40, 16), np.arange(40) % 2)
    return initial_weights, model.get_weights()


def test_focusing_adamw_scales_update_of_one_kernel_by_its_magnitudes():
    options = {"learning_rate": 0.01, "weight_decay": 0.0}
    initial_weights, expected_weights = train_one_step(
        keras.optimizers.AdamW(**options)
    )
    _, actual_weights = train_one_step(FocusingAdamW(3, kernel_index=2, **options))
    kernel = initial_weights[2]
    squares = (kernel.reshape(16, 3, 16) ** 2).sum(axis=1)
    factors = np.tile(np.sqrt(squares / squares.mean(axis=0) + 0.001), 3)
    expected_weights[2] = kernel + (expected_weights[2] - kernel) * factors
    for actual, expected in zip(actual_weights, expected_weights, strict=True):
        assert_close(actual, expected, tolerance=1e-4)


def test_focusing_adamw_moves_kernel_of_zeros():
    kernel = keras.Variable(np.zeros((2, 4), "float32"))
    optimizer = FocusingAdamW(2, kernel_index=0, learning_rate=1.0)
    optimizer.apply([keras.ops.ones((2, 4))], [kernel])
    assert_close(kernel, np.full((2, 4), -np.sqrt(0.001)), tolerance=1e-4)


@pytest.mark.parametrize(
    ("released_options", "expected_kernel_index"),
    [
        ({"shrinkage": 0.1, "image_shape": None}, 0),
        ({"shrinkage": 0.0, "image_shape": [4, 4, 1], "kernel_index": 2}, 2),
        ({"shrinkage": 0.0, "image_shape": None, "kernel_index": 0}, None),
    ],
)
def test_focusing_adamw_migrates_config(released_options, expected_kernel_index):
    optimizer = FocusingAdamW.from_config({"pieces": 2, **released_options})
    assert (optimizer.pieces, optimizer.kernel_index) == (2, expected_kernel_index)
