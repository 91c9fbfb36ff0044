"""The JAX backend."""

import inspect
from collections.abc import Callable
from typing import override

import jax
import keras
from keras import ops

from keras_maxout.index_sets import IndexSets
from keras_maxout.ops.backend_base import Backend, MaxFunction
from keras_maxout.ops.tensor_utils import max_with_zero
from keras_maxout.utils.types import Seed, Tensor

# A convolution's output of up to this many values stays in the CPU cache.
_MAX_CACHED_ELEMENT_COUNT = 2**20


class JaxBackend(Backend):
    """The JAX backend, in which XLA compiles every operation, even in eager calls."""

    # During tracing, Keras moves the variables' values into the step's arguments.
    can_read_variables_while_tracing = False

    @override
    def is_xla_context(self) -> bool:
        return True

    @override
    def can_branch_on_values(self) -> bool:
        return jax.default_backend() == "cpu"

    @override
    def compile_function(
        self, function: Callable[..., Tensor]
    ) -> Callable[..., Tensor]:
        # Without `jax.jit`, an eager call dispatches each operation, and copies each
        # constant to the device.
        parameters = inspect.signature(function).parameters.values()
        static_names = [
            parameter.name
            for parameter in parameters
            if parameter.annotation not in (Tensor, Seed)
        ]
        return jax.jit(function, static_argnames=static_names)

    @override
    def draw_seed(self, seed_generator: keras.random.SeedGenerator) -> Seed:
        # This is `seed_generator.next()`, which would copy its increment to the device.
        seed = seed_generator.state.value
        seed_generator.state.assign(_increment_counter(seed))
        return seed

    @override
    def optimize_max_after_convolution(self, max_function: MaxFunction) -> MaxFunction:
        def compute_max(
            z: Tensor, index_sets: IndexSets, axis: int, min_zero: bool
        ) -> Tensor:
            is_strided_last_axis = index_sets.layout == "strided" and axis == -1
            if not (is_strided_last_axis and _is_large_tracer(z)):
                return max_function(z, index_sets, axis, min_zero)

            def compute_exact_max(z: Tensor) -> Tensor:
                return max_function(z, index_sets, axis, False)

            # `_compute_fusible_max` has the values of `max_function`, but a different
            # gradient at ties.
            @jax.custom_jvp
            def compute_max_with_jvp(z: Tensor) -> Tensor:
                return _compute_fusible_max(z, len(index_sets))

            compute_max_with_jvp.defjvp(
                lambda primals, tangents: jax.jvp(compute_exact_max, primals, tangents)
            )
            h = compute_max_with_jvp(z)
            return max_with_zero(h) if min_zero else h

        return compute_max

    @override
    def reduce_with_custom_gradient(
        self,
        z: Tensor,
        reduction: Callable[[Tensor], Tensor],
        compute_derivative: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        # `ops.custom_gradient` would rule out forward-mode differentiation.
        def compute_tangent(dz: Tensor, h: Tensor, z: Tensor) -> Tensor:
            return (compute_derivative(z, h) * dz).sum(1, keepdims=True)

        custom_reduction = jax.custom_jvp(reduction)
        custom_reduction.defjvps(compute_tangent)
        return custom_reduction(z)


@jax.jit
def _increment_counter(seed: Tensor) -> Tensor:
    return seed + ops.arange(2, dtype=seed.dtype)


def _is_large_tracer(z: Tensor) -> bool:
    has_static_shape = all(isinstance(size, int) for size in z.shape)
    is_tracer = isinstance(z, jax.core.Tracer)
    return has_static_shape and is_tracer and z.size > _MAX_CACHED_ELEMENT_COUNT


def _compute_fusible_max(z: Tensor, unit_count: int) -> Tensor:
    """Pools strided sets with reductions only, which XLA fuses into a convolution."""
    z = ops.reshape(z, (*z.shape[:-1], -1, unit_count))
    # XLA's max drops NaN. This term is NaN if a piece is NaN, and otherwise 0.
    nan_or_zero = 0 / (1 + ops.sum(z * z, axis=-2))
    return ops.max(z, axis=-2) - nan_or_zero
