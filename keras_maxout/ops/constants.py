"""Constant tensors that eager calls copy to the device only once."""

import functools
from collections.abc import Callable, Hashable

import numpy as np
from keras import ops

from keras_maxout.ops.current_backend import backend
from keras_maxout.utils.types import Tensor

_MAX_CACHED_TENSOR_COUNT = 128


def cache_on_device(create_array: Callable[..., np.ndarray]) -> Callable[..., Tensor]:
    """Decorates a pure function of hashable arguments that returns an array.

    In eager calls, the result is a cached tensor. While a graph is traced, it is the
    array, which becomes a constant of that graph. A tensor that `build` created could
    belong to another graph or device than the call.
    """

    @functools.lru_cache(_MAX_CACHED_TENSOR_COUNT)
    def create_tensor(device: Hashable, *arguments: Hashable) -> Tensor:
        with backend.create_eager_scope():
            return ops.convert_to_tensor(create_array(*arguments))

    @backend.mark_constant_result
    @functools.wraps(create_array)
    def get_constant(*arguments: Hashable) -> Tensor:
        device = backend.get_eager_device()
        if device is None:
            return create_array(*arguments)
        return create_tensor(device, *arguments)

    return get_constant
