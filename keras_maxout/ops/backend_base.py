"""The operations that differ between backends, with their portable defaults."""

import contextlib
from collections.abc import Callable, Hashable

import keras
from keras import ops

from keras_maxout.index_sets import IndexSets
from keras_maxout.utils.types import Seed, Tensor

# The signature of `max_over_sets`: `(z, index_sets, axis, min_zero) -> h`.
type MaxFunction = Callable[[Tensor, IndexSets, int, bool], Tensor]


class Backend:
    """Operations that `keras.ops` lacks, with defaults that a subclass can override.

    Attributes:
        can_read_variables_while_tracing: Whether a variable has a value, in
            `create_eager_scope`, while a train or predict step is traced.
    """

    can_read_variables_while_tracing = True

    def is_xla_context(self) -> bool:
        """Returns whether XLA will compile the operations that are being called."""
        return False

    def count_replicas(self, model: keras.Model) -> int:
        """Returns the number of devices among which `model` divides each batch."""
        distribution = keras.distribution.distribution()
        return distribution.device_mesh.devices.size if distribution else 1

    def prefers_xla(self, model: keras.Model) -> bool:
        """Returns whether XLA speeds up `model` even where Keras leaves it off."""
        return False

    def can_branch_on_values(self) -> bool:
        """Returns whether `ops.cond` neither waits for a device nor breaks a graph."""
        return False

    def runs_int32_on_host(self) -> bool:
        """Returns whether int32 operations copy tensors from a GPU to the host."""
        return False

    def has_cached_logits(self, probabilities: Tensor) -> bool:
        """Returns whether Keras's losses use logits cached on `probabilities`."""
        return False

    def create_eager_scope(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which operations run eagerly during tracing."""
        return contextlib.nullcontext()

    def compile_function(
        self, function: Callable[..., Tensor]
    ) -> Callable[..., Tensor]:
        """Returns `function`, compiled if that speeds up eager calls on this backend.

        Each parameter that is not annotated as a `Tensor` or a `Seed` is static.
        """
        return function

    def mark_constant_result(
        self, function: Callable[..., Tensor]
    ) -> Callable[..., Tensor]:
        """Marks `function` to be run during tracing, instead of being traced."""
        return function

    def get_eager_device(self) -> Hashable | None:
        """Returns the device of new tensors, or `None` if they would be traced."""
        return None

    def draw_seed(self, seed_generator: keras.random.SeedGenerator) -> Seed:
        """Returns the `seed` for one call of `draw_integers` or `draw_uniform`."""
        return seed_generator

    def draw_integers(self, count: int | Tensor, seed: Seed) -> Tensor:
        """Returns `count` random values that are uniform over the range of int32."""
        return keras.random.randint((count,), -(2**31), 2**31 - 1, seed=seed)

    def draw_uniform(self, shape: tuple[int, ...], seed: Seed) -> Tensor:
        """Returns random float32 values that are uniform from -1 to 1."""
        return keras.random.uniform(shape, -1, 1, "float32", seed)

    def try_native_max(self, z: Tensor) -> Tensor | None:
        """Returns `reduce_max(z)` from an equivalent native kernel, or else `None`."""
        return None

    def optimize_max_after_convolution(self, max_function: MaxFunction) -> MaxFunction:
        """Returns an equivalent of `max_function` for the output of a convolution."""
        return max_function

    def reduce_with_custom_gradient(
        self,
        z: Tensor,
        reduction: Callable[[Tensor], Tensor],
        compute_derivative: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """Returns `h = reduction(z)`, with a custom gradient.

        Args:
            z: The input.
            reduction: Reduces axis 1 of `z` to a size of 1.
            compute_derivative: Maps `z` and `h` to `dh/dz`, in the shape of `z`. It
                runs only if a gradient is requested.
        """

        @ops.custom_gradient
        def compute_forward(z: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            h = reduction(z)

            def compute_backward(upstream_gradient: Tensor) -> Tensor:
                return compute_derivative(z, h) * upstream_gradient

            return h, compute_backward

        return compute_forward(z)
