"""The pieces `slope * x + bias` of a per-channel maxout activation."""

import math

from keras import ops

from keras_maxout.ops.current_backend import backend
from keras_maxout.ops.reductions import should_fold_pieces
from keras_maxout.ops.tensor_utils import reshape_for_broadcast, reshape_statically
from keras_maxout.utils.types import Tensor

_MAX_FLOAT16 = 65504.0
# Finite in both float32 and bfloat16.
_LARGE_FINITE_VALUE = 3e38


@backend.compile_function
def compute_affine_pieces(
    x: Tensor, slope: Tensor, bias: Tensor, axis: int = -1
) -> Tensor:
    """Returns `slope * x + bias` for each piece of each channel.

    Args:
        x: The inputs.
        slope: A vector of length `pieces * channels`, in the strided layout.
        bias: A vector like `slope`.
        axis: The channel axis of `x`.

    Returns:
        A tensor like `x`, with a size of `len(slope)` along `axis`.
    """
    rank = len(x.shape)
    axis %= rank
    piece_count = slope.shape[0] // x.shape[axis]
    slope = reshape_for_broadcast(slope, axis, rank)
    bias = reshape_for_broadcast(bias, axis, rank)
    # `0 * inf` is NaN, so the input of a piece with a slope of 0 is clipped.
    finite_limit = _MAX_FLOAT16 if ops.dtype(x) == "float16" else _LARGE_FINITE_VALUE
    clip_limit = ops.cast(ops.where(slope == 0, finite_limit, math.inf), x.dtype)

    if not should_fold_pieces(piece_count):
        # LiteRT miscompiles the form below if all slopes of one piece are 0.
        tiled_x = ops.concatenate([x] * piece_count, axis)
        return _apply_affine_map(tiled_x, slope, bias, clip_limit)

    # XLA cancels this concatenation against the split in `reduce_max`, so the pieces
    # are never stored.
    output_shape = list(ops.shape(x))
    flat_shape = (math.prod(output_shape[:axis]), math.prod(output_shape[axis:]))
    pieces = []
    for piece_slope, piece_bias, piece_clip_limit in zip(
        ops.split(slope, piece_count),
        ops.split(bias, piece_count),
        ops.split(clip_limit, piece_count),
        strict=True,
    ):
        piece = _apply_affine_map(x, piece_slope, piece_bias, piece_clip_limit)
        pieces.append(reshape_statically(piece, flat_shape))
    output_shape[axis] *= piece_count
    return reshape_statically(ops.concatenate(pieces, axis=1), output_shape)


def _apply_affine_map(
    x: Tensor, slope: Tensor, bias: Tensor, clip_limit: Tensor
) -> Tensor:
    return ops.clip(x, -clip_limit, clip_limit) * slope + bias
