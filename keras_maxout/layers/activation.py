"""Maxout as an activation function, with trainable affine pieces for each channel."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, override

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_maxout.index_sets import IndexSets
from keras_maxout.layers.index_sets_layer import (
    DEFAULT_PIECE_COUNT,
    IndexSetsLayer,
    MaxoutOutputs,
    validate_index_sets,
)
from keras_maxout.ops import compute_affine_pieces, gather_strided
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import IndexSetsLike, Shape, Tensor, VariableStore
from keras_maxout.utils.validation import validate_axes, validate_int

# Successive pieces of one ReLU branch differ in slope by this many float32 ULPs.
_SLOPE_STEP_ULP_COUNT = 4
# A slope that is closer to 0 uses the ULP of this value.
_MIN_SLOPE_MAGNITUDE = np.float32(0.01)


@keras.saving.register_keras_serializable(package="keras_maxout")
class MaxoutActivation(IndexSetsLayer):
    """Computes `h_i = max(slope_j * x_i + bias_j for j in S_i)` for each channel `i`.

    It is a drop-in replacement for `ReLU` or `PReLU`. It is initialized as a ReLU, and
    can learn any convex piecewise linear function with that number of pieces. The rules
    for ties and NaN are those of `Maxout`.

    Args:
        pieces: The number of pieces in each channel. Defaults to 2.
        axis: The channel axis; the pieces are shared along all other axes. With a list
            of axes, each combination of their indices is a channel. With an empty
            list, all values share the same pieces.
        index_sets: One set for each channel, instead of `pieces`. Each column must be
            in exactly one set.
        min_zero: Whether every set also contains a constant 0, which wins ties.
        **kwargs: Base layer keyword arguments, such as `name` and `dtype`.

    Call arguments:
        - `inputs`: The input tensor.
        - `return_indices`: If `True`, the layer returns `(h, indices)`, as `Maxout`
          does.

    Input shape:
        Any shape with a defined size along `axis`.

    Output shape:
        The input shape.

    Attributes:
        slope: Weights of shape `(index_sets.width,)`.
        bias: Weights of shape `(index_sets.width,)`.

    Examples:
        >>> h = MaxoutActivation()(ops.array([[-2.0, 3.0]]))
        >>> print(ops.convert_to_numpy(h))
        [[0. 3.]]
    """

    def __init__(
        self,
        pieces: int | None = None,
        axis: int | Sequence[int] = -1,
        *,
        index_sets: IndexSetsLike | None = None,
        min_zero: bool = False,
        **kwargs: Any,
    ) -> None:
        if index_sets is not None:
            index_sets = validate_index_sets(index_sets, pieces=pieces)
        elif pieces is None:
            pieces = DEFAULT_PIECE_COUNT
        super().__init__(index_sets, min_zero, **kwargs)
        self._strided_piece_count = None
        if index_sets is None:
            min_piece_count = 1 if self.min_zero else 2
            self._strided_piece_count = validate_int("pieces", pieces, min_piece_count)
        elif (np.bincount(index_sets.indices) != 1).any():
            raise ValueError(
                "Each column must be in exactly one set, since a piece has one input "
                f"channel. {format_received(index_sets=index_sets)}"
            )
        self._axes = tuple(validate_axes(axis))
        self.supports_masking = True

    @property
    def axis(self) -> int | tuple[int, ...]:
        """The channel axis or axes."""
        return self._axes[0] if len(self._axes) == 1 else self._axes

    @override
    def build(self, input_shape: Shape) -> None:
        channel_shape = self._get_channel_shape(input_shape)
        if self._strided_piece_count is not None:
            self._index_sets = IndexSets.strided(
                math.prod(channel_shape), self._strided_piece_count
            )
        self._strided_sets = self._create_strided_sets()
        slope, bias = compute_relu_pieces(self.index_sets, min_zero=self.min_zero)
        shape = (self.index_sets.width,)
        self.slope = self.add_weight(shape, lambda shape, dtype: slope, name="slope")
        self.bias = self.add_weight(shape, lambda shape, dtype: bias, name="bias")
        self.input_spec = keras.InputSpec(
            axes=dict(zip(self._axes, channel_shape, strict=True))
        )

    @override
    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        *,
        return_indices: bool = False,
    ) -> MaxoutOutputs:
        x = ops.cast(inputs, self.compute_dtype)
        if isinstance(self.axis, int):
            return self._activate_along_axis(x, self.axis, mask, return_indices)

        # Zero or several channel axes are merged into one last axis, then restored.
        rank = len(x.shape)
        channel_axes = [axis % rank for axis in self._axes]
        shared_axes = [axis for axis in range(rank) if axis not in channel_axes]
        permutation = shared_axes + channel_axes
        x = ops.transpose(x, permutation)
        transposed_shape = tuple(ops.shape(x))
        x = ops.reshape(
            x, (*transposed_shape[: len(shared_axes)], len(self.index_sets))
        )
        if mask is not None and any(axis < len(mask.shape) for axis in channel_axes):
            mask = None

        def restore_axes(output: Tensor) -> Tensor:
            output = ops.reshape(output, transposed_shape)
            return ops.moveaxis(output, list(range(rank)), permutation)

        outputs = self._activate_along_axis(x, -1, mask, return_indices)
        return keras.tree.map_structure(restore_axes, outputs)

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    @override
    def save_own_variables(self, store: VariableStore) -> None:
        super().save_own_variables(store)
        for weight in self.weights:
            store[weight.name] = weight.numpy()

    @override
    def load_own_variables(self, store: VariableStore) -> None:
        super().load_own_variables(store)
        for weight in self.weights:
            weight.assign(store[weight.name][...])

    @override
    def get_config(self) -> dict[str, Any]:
        config = {
            **super().get_config(),
            "pieces": self._strided_piece_count,
            "axis": self.axis,
        }
        if self._strided_piece_count is not None:
            config["index_sets"] = None
        return config

    def _activate_along_axis(
        self, x: Tensor, axis: int, mask: Tensor | None, return_indices: bool
    ) -> MaxoutOutputs:
        slope, bias = self.slope.value, self.bias.value
        if self.index_sets.layout != "strided":
            # Gathering the weights is cheaper than gathering the pieces.
            slope = gather_strided(slope, self.index_sets)
            bias = gather_strided(bias, self.index_sets)
        z = compute_affine_pieces(x, slope, bias, axis)
        return self._pool_pieces(z, self._strided_sets, axis, mask, return_indices)

    def _get_channel_shape(self, input_shape: Shape) -> list[int]:
        received_message = format_received(
            axis=self.axis, input_shape=tuple(input_shape)
        )
        rank = len(input_shape)
        valid_axes = {axis % rank for axis in self._axes if 0 < abs(axis) < rank}
        if len(valid_axes) < len(self._axes):
            raise ValueError(
                "`axis` must name distinct axes after the batch axis. "
                + received_message
            )
        axis_sizes = [input_shape[axis] for axis in self._axes]
        channel_shape = [0 if size is None else size for size in axis_sizes]
        channel_count = math.prod(channel_shape)
        if channel_count == 0:
            raise ValueError(
                "The dimension of `input_shape` along `axis` must be defined and "
                f"positive. {received_message}"
            )
        if self._strided_piece_count is None and channel_count != len(self.index_sets):
            raise ValueError(
                f"`index_sets` must have one set for each of the {channel_count} "
                f"channels, but has {len(self.index_sets)}. {received_message}"
            )
        return channel_shape


def compute_relu_pieces(
    index_sets: IndexSets,
    negative_slope: ArrayLike = 0.0,
    min_zero: bool = False,
    distinct_pieces: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a slope and a bias for each column, whose max is a leaky ReLU.

    The pieces of a set alternate between the negative and the positive branch. The
    negative branch is first, so that it wins the tie at 0, as in a ReLU.

    Args:
        index_sets: Sets that partition the columns.
        negative_slope: The slope of the negative branch: a scalar, or one for each set.
        min_zero: Whether the constant 0 is the first piece of the negative branch.
        distinct_pieces: Whether each further piece of a branch is steeper than the
            previous one by a few ULPs, and wins from a quantile of the standard normal
            distribution on. Exact copies never win, and so receive no gradient. No
            slope is below `negative_slope`, so the max stays a ReLU towards `-inf`.
    """
    set_sizes = np.repeat(index_sets.sizes, index_sets.sizes)
    set_starts = np.repeat(index_sets.starts, index_sets.sizes)
    piece_offsets = np.arange(len(set_sizes)) - set_starts
    # A set starts with the positive branch if it has one piece or the constant 0.
    is_first_piece_positive = (set_sizes == 1) | min_zero
    copy_indices, is_positive_branch = np.divmod(
        piece_offsets + is_first_piece_positive, 2
    )

    negative_slopes = np.broadcast_to(negative_slope, len(index_sets))
    negative_slopes = np.repeat(negative_slopes, index_sets.sizes)
    branch_slopes = np.where(is_positive_branch, 1, negative_slopes).astype("float32")
    slope_magnitudes = np.maximum(np.abs(branch_slopes), _MIN_SLOPE_MAGNITUDE)
    ulp_count = _SLOPE_STEP_ULP_COUNT if distinct_pieces else 0
    slope_steps = np.spacing(slope_magnitudes) * ulp_count
    slope = branch_slopes + copy_indices * slope_steps

    quantile_levels = np.linspace(0.5, 1, copy_indices.max() + 2)[:-1]
    normal_distribution = statistics.NormalDist()
    knots = [normal_distribution.inv_cdf(level) for level in quantile_levels]
    knot_sums = np.cumsum(knots)
    # Steeper pieces are the max farther from 0 on the positive branch, and closer to 0
    # on the negative branch.
    positive_bias_factors = -knot_sums[copy_indices]
    negative_bias_factors = knot_sums[-1] - knot_sums[-1 - copy_indices]
    bias = slope_steps * np.where(
        is_positive_branch, positive_bias_factors, negative_bias_factors
    )
    bias += 0.0  # Converts -0.0 to 0.0.

    column_order = np.argsort(index_sets.indices)
    return slope[column_order], bias[column_order]
