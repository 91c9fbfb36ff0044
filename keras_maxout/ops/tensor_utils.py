"""Small tensor operations, in forms that every backend and exporter supports."""

from collections.abc import Sequence

from keras import ops

from keras_maxout.utils.types import Tensor


def max_with_zero(h: Tensor) -> Tensor:
    """Returns `max(0, h)`, propagating NaN, with a gradient of 0 at `h == 0`."""
    return ops.where(h <= 0, ops.zeros((), h.dtype), h)


def reshape_for_broadcast(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Returns `vector` reshaped to broadcast along `axis` of a tensor of `rank`."""
    trailing_axis_count = rank - 1 - axis % rank
    return ops.reshape(vector, (-1,) + (1,) * trailing_axis_count)


def gather_vector(vector: Tensor, indices: Tensor) -> Tensor:
    """Returns `vector[indices]`, in the only form that PyTorch can export to ONNX."""
    return ops.squeeze(ops.take(vector[:, None], indices, axis=0), -1)


def reshape_statically(x: Tensor, shape: Sequence[int | Tensor]) -> Tensor:
    """Returns `ops.reshape(x, shape)`, with a static `shape` where that is possible.

    It returns `x` itself if the shape is unchanged. Both cases save operations in eager
    calls and in exported graphs.
    """
    static_shape = _to_static_shape(shape)
    if static_shape.count(-1) > 1 or 0 in static_shape:
        return ops.reshape(x, shape)
    if static_shape == _to_static_shape(x.shape):
        return x
    return ops.reshape(x, static_shape)


def _to_static_shape(shape: Sequence[int | Tensor]) -> list[int]:
    """Returns `shape` with -1 for each dynamic dimension."""
    return [size if isinstance(size, int) else -1 for size in shape]
