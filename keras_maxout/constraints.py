"""The max-norm constraint."""

from collections.abc import Sequence
from typing import Any, override

import keras
from keras import ops

from keras_maxout.ops import backend
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import Shape, Tensor
from keras_maxout.utils.validation import validate_axes, validate_float

# The squares of these bounds on `max_value` are well within the range of float32.
MAX_VALUE_RANGE = (1e-10, 1e10)
# A scale at which no square overflows, and the smallest normal number.
_SCALE_AND_MIN_FACTOR_BY_DTYPE = {
    "float32": (2.0**-80, 2.0**-126),
    "float64": (2.0**-640, 2.0**-1022),
}


@keras.saving.register_keras_serializable(package="keras_maxout")
class MaxNorm(keras.constraints.Constraint):
    """Limits the L2 norm of the incoming weights of each piece.

    A weight vector with a larger norm is rescaled to `max_value`. Unlike
    `keras.constraints.MaxNorm`, this leaves any other vector bitwise unchanged, does
    not overflow, and by default treats a whole convolution filter as one vector. One
    call can reduce the norm of a float32 vector by a factor of up to 8e37.

    Args:
        max_value: The maximum norm, from 1e-10 up to 1e10.
        axis: The axis or axes that one vector spans. Defaults to every axis but the
            last, which suits `Dense` and ordinary convolutions. In two dimensions, a
            depthwise kernel needs `(0, 1)` and a transposed one `(0, 1, 3)`.

    Examples:
        >>> kernel = MaxNorm(1)(ops.array([[3, 0.3], [4, 0.4]], "float32"))
        >>> print(ops.convert_to_numpy(kernel))
        [[0.6 0.3]
         [0.8 0.4]]
    """

    def __init__(
        self, max_value: float = 1.9365, axis: int | Sequence[int] | None = None
    ) -> None:
        self.max_value = validate_float("max_value", max_value, *MAX_VALUE_RANGE)
        self.axis = None
        if axis is not None:
            self.axis = validate_axes(axis)
            if not self.axis or len(set(self.axis)) < len(self.axis):
                raise ValueError(
                    "`axis` must name one or more distinct axes. "
                    + format_received(axis=axis)
                )

    @override
    def __call__(self, w: Tensor) -> Tensor:
        axes = None if self.axis is None else tuple(self.axis)
        return _clip_norm(ops.convert_to_tensor(w), self.max_value, axes)

    @override
    def get_config(self) -> dict[str, Any]:
        return {"max_value": self.max_value, "axis": self.axis}


def build_within_max_norm(layer: keras.Layer, input_shape: Shape) -> None:
    """Builds a dense or convolutional layer, applying `MaxNorm` to its initial kernel.

    Keras applies a constraint only after an update. An optimizer with `use_ema=True`
    would keep an unconstrained initial kernel in its average for hundreds of steps.
    """
    initializer = layer.kernel_initializer
    constraint = layer.kernel_constraint
    if not isinstance(constraint, MaxNorm):
        layer.build(input_shape)
        return

    def initialize_kernel(shape: Shape, dtype: str | None = None) -> Tensor:
        return constraint(initializer(shape, dtype=dtype))

    # An assignment after `build` would be lost if Keras builds in a stateless scope.
    layer.kernel_initializer = initialize_kernel
    try:
        layer.build(input_shape)
    finally:
        layer.kernel_initializer = initializer


@backend.compile_function
def _clip_norm(w: Tensor, max_norm: float, axes: tuple[int, ...] | None) -> Tensor:
    if axes is None:
        axes = tuple(range(len(w.shape) - 1))
    weight_dtype = keras.backend.standardize_dtype(w.dtype)
    compute_dtype = "float64" if weight_dtype == "float64" else "float32"
    w = ops.cast(w, compute_dtype)
    norm = _compute_norm(w, axes)

    def compute_factor_after_overflow() -> Tensor:
        # Scaling by a power of two is exact, and keeps the squares finite.
        overflow_scale, min_factor = _SCALE_AND_MIN_FACTOR_BY_DTYPE[compute_dtype]
        # As bare scalars, the float64 constants would be converted to float32.
        ones = ops.ones_like(norm)
        scale = ops.where(ops.isinf(norm), ones * overflow_scale, ones)
        scaled_norm = _compute_norm(w * scale, axes)
        clip_factor = _compute_clip_factor(scaled_norm, max_norm * scale)
        return ops.maximum(clip_factor, ones * min_factor)

    if backend.can_branch_on_values():
        # The branch avoids a second pass over the weights in a step without overflow.
        # The multiplication stays outside the branch, where XLA can do it in place.
        clip_factor = ops.cond(
            ops.any(ops.isinf(norm)),
            compute_factor_after_overflow,
            lambda: _compute_clip_factor(norm, max_norm),
        )
    else:
        clip_factor = compute_factor_after_overflow()
    return ops.cast(w * clip_factor, weight_dtype)


def _compute_norm(w: Tensor, axes: tuple[int, ...]) -> Tensor:
    if not axes:
        return ops.abs(w)
    return ops.sqrt(ops.sum(w * w, axis=axes, keepdims=True))


def _compute_clip_factor(norm: Tensor, max_norm: Tensor) -> Tensor:
    return ops.where(norm > max_norm, max_norm / norm, 1.0)
