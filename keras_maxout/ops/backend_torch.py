"""The PyTorch backend."""

import contextlib
import math
from collections.abc import Callable
from typing import override

import torch
from keras import ops

from keras_maxout.ops.backend_base import Backend
from keras_maxout.utils.types import Seed, Tensor

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed integers.
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_SPLITMIX_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


class TorchBackend(Backend):
    """The PyTorch backend, which runs eagerly, so a native kernel replaces the fold."""

    @override
    def create_eager_scope(self) -> contextlib.AbstractContextManager[object]:
        # A tensor from inference mode could not be used in training later.
        return torch.inference_mode(False)

    @override
    def mark_constant_result(
        self, function: Callable[..., Tensor]
    ) -> Callable[..., Tensor]:
        compute_result = torch.compiler.assume_constant_result(function)

        def get_result(*arguments: object) -> Tensor:
            result = compute_result(*arguments)
            # Dynamo fails if Keras checks the type of the constant tensor itself.
            return result.detach() if isinstance(result, torch.Tensor) else result

        return get_result

    @override
    def get_eager_device(self) -> torch.device | None:
        # `torch.export` traces with a subclass of `torch.Tensor` that has no data.
        tensor = ops.empty(())
        return tensor.device if type(tensor) is torch.Tensor else None

    @override
    def draw_integers(self, count: int | Tensor, seed: Seed) -> Tensor:
        # `keras.random` reads its seed on the host, which waits for the device and
        # breaks the graph. This hashes the seed, its counter and each index instead.
        state = seed.state.value
        # With a plain cast, `torch.compile` would repeat the hash in the backward pass,
        # when `state` has changed. It never repeats `cumsum`.
        initial_seed, counter = state.cumsum(0)
        seed.state.assign(state + ops.arange(2, dtype="int32"))
        bits = torch.arange(count, device=state.device) + (counter << 32)
        bits = bits * _SPLITMIX_INCREMENT ^ initial_seed
        for multiplier in _SPLITMIX_MULTIPLIERS:
            bits = (bits ^ (bits >> 30)) * multiplier
        return (bits >> 32).int()

    @override
    def draw_uniform(self, shape: tuple[int, ...], seed: Seed) -> Tensor:
        integers = self.draw_integers(math.prod(shape), seed)
        return integers.reshape(shape).float() / 2**31

    @override
    def try_native_max(self, z: Tensor) -> Tensor:
        # PyTorch's max pooling propagates NaN and selects the first of tied values.
        pool_size = (z.shape[1], 1)
        h = ops.max_pool(z[:, :, None], pool_size, data_format="channels_last")
        return h.flatten(1)
