"""Dropout and noise layers that draw few random numbers."""

import math
from typing import override

import keras
from keras import ops

from keras_maxout.ops import backend
from keras_maxout.utils.types import Seed, Tensor

# 2**32 divided by the golden ratio, as a signed integer (Fibonacci hashing).
# Multiplying by it mixes every bit of an int32 into the high bits.
_HASH_MULTIPLIER = 0x9E3779B9 - 2**32


@keras.saving.register_keras_serializable(package="keras_maxout")
class HashedDropout(keras.layers.Dropout):
    """A faster drop-in replacement for `keras.layers.Dropout`.

    On a CPU, the random numbers of the built-in layer can take as long as the matrix
    products of a maxout network. This layer draws one random integer for each row and
    one for each column, and hashes each pair into the 32 bits for one value.

    Args:
        rate: The fraction of the inputs to drop, from 0 to 1.
        noise_shape: The shape of the dropout mask. If set, the layer uses the built-in
            implementation.
        seed: The random seed.
        **kwargs: Base layer keyword arguments, such as `name` and `dtype`.

    Call arguments:
        - `inputs`: The input tensor.
        - `training`: Whether to apply dropout.

    Input shape:
        Any shape.

    Output shape:
        The input shape.

    Examples:
        >>> outputs = HashedDropout(0.5)(ops.ones((8, 16)), training=True)
        >>> print(ops.convert_to_numpy(ops.unique(outputs)))
        [0. 2.]
    """

    @override
    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or not 0 < self.rate < 1 or self.noise_shape is not None:
            return super().call(inputs, training=training)
        inputs = ops.cast(inputs, self.compute_dtype)
        return _apply_dropout(inputs, backend.draw_seed(self.seed_generator), self.rate)


@keras.saving.register_keras_serializable(package="keras_maxout")
class HashedNoise(keras.layers.GaussianNoise):
    """Adds zero-mean uniform noise in training, with the hashing of `HashedDropout`.

    Args:
        stddev: The standard deviation of the noise.
        seed: The random seed.
        **kwargs: Base layer keyword arguments, such as `name` and `dtype`.

    Call arguments:
        - `inputs`: The input tensor.
        - `training`: Whether to add noise.

    Input shape:
        Any shape.

    Output shape:
        The input shape.

    Examples:
        >>> outputs = HashedNoise(0.3)(ops.zeros((200, 200)), training=True)
        >>> round(float(ops.std(outputs)), 1)
        0.3
    """

    @override
    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        inputs = ops.cast(inputs, self.compute_dtype)
        if not training or not self.stddev:
            return inputs
        return _add_noise(inputs, backend.draw_seed(self.seed_generator), self.stddev)


@backend.compile_function
def _apply_dropout(inputs: Tensor, seed: Seed, rate: float) -> Tensor:
    # The fraction `rate` of the int32 range is below this threshold.
    drop_threshold = int(rate * 2**32) - 2**31
    keep_mask = _draw_hashed_integers(inputs, seed) >= drop_threshold
    return inputs * (ops.cast(keep_mask, inputs.dtype) * (1 / (1 - rate)))


@backend.compile_function
def _add_noise(inputs: Tensor, seed: Seed, stddev: float) -> Tensor:
    # A uniform distribution on [-a, a] has a standard deviation of a / sqrt(3).
    noise_scale = stddev * math.sqrt(3) / 2**31
    noise = ops.cast(_draw_hashed_integers(inputs, seed), "float32") * noise_scale
    return inputs + ops.cast(noise, inputs.dtype)


def _draw_hashed_integers(inputs: Tensor, seed: Seed) -> Tensor:
    """Returns values in the shape of `inputs`, uniform over the range of int32.

    They are float32 if int32 operations would copy tensors to the host. That happens
    on a GPU, where ordinary random numbers are cheap.
    """
    input_shape = tuple(ops.shape(inputs))
    if backend.runs_int32_on_host():
        return backend.draw_uniform(input_shape, seed) * 2.0**31
    row_count = math.prod(input_shape[:-1])
    hash_keys = backend.draw_integers(row_count + input_shape[-1], seed)
    row_keys, column_keys = hash_keys[:row_count, None], hash_keys[row_count:]
    hashes = ops.bitwise_xor(row_keys, column_keys) * _HASH_MULTIPLIER
    return ops.reshape(hashes, input_shape)
