"""Convolutional maxout layers."""

from collections.abc import Sequence
from typing import Any, override

import keras
import numpy as np

from keras_maxout.layers.linear_maxout import (
    WEIGHT_ARGUMENT_NAMES,
    LinearMaxout,
    make_delegated_property,
    resolve_index_sets,
)
from keras_maxout.ops import backend, max_over_sets, reshape_for_broadcast
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import (
    ConstraintLike,
    IndexSetsLike,
    InitializerLike,
    RegularizerLike,
    Shape,
    Tensor,
)


class MaxoutConv(LinearMaxout):
    """The base class of `MaxoutConv1D` and `MaxoutConv2D`."""

    _max_over_sets = staticmethod(backend.optimize_max_after_convolution(max_over_sets))
    _linear_argument_names = (
        *WEIGHT_ARGUMENT_NAMES,
        "kernel_size",
        "strides",
        "padding",
        "data_format",
        "dilation_rate",
        "groups",
    )

    kernel_size = make_delegated_property("kernel_size")
    strides = make_delegated_property("strides")
    padding = make_delegated_property("padding")
    data_format = make_delegated_property("data_format")
    dilation_rate = make_delegated_property("dilation_rate")
    groups = make_delegated_property("groups")

    def __init__(
        self,
        filters: int | None = None,
        kernel_size: int | Sequence[int] | None = None,
        strides: int | Sequence[int] = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: int | Sequence[int] = 1,
        groups: int = 1,
        *,
        pieces: int | None = None,
        index_sets: IndexSetsLike | None = None,
        min_zero: bool = False,
        use_bias: bool = True,
        kernel_initializer: InitializerLike | None = None,
        bias_initializer: InitializerLike = "zeros",
        kernel_regularizer: RegularizerLike | None = None,
        bias_regularizer: RegularizerLike | None = None,
        activity_regularizer: RegularizerLike | None = None,
        kernel_constraint: ConstraintLike | None = None,
        bias_constraint: ConstraintLike | None = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        **kwargs: Any,
    ) -> None:
        index_sets = resolve_index_sets("filters", filters, pieces, index_sets)
        if kernel_size is None:
            raise TypeError(
                f"`kernel_size` is required. {format_received(kernel_size=None)}"
            )
        super().__init__(
            index_sets,
            min_zero,
            kernel_size=kernel_size,
            strides=strides,
            padding=padding,
            data_format=data_format,
            dilation_rate=dilation_rate,
            groups=groups,
            use_bias=use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            activity_regularizer=activity_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            lora_rank=lora_rank,
            lora_alpha=lora_alpha,
            **kwargs,
        )
        self._validate_groups()

    @property
    def filters(self) -> int:
        """The number of output channels."""
        return len(self.index_sets)

    @property
    @override
    def axis(self) -> int:
        return -1 if self.data_format == "channels_last" else 1

    def _validate_groups(self) -> None:
        index_sets = self.index_sets
        group_indices = index_sets.indices // (index_sets.width // self.groups)
        first_group_indices = group_indices[index_sets.starts]
        last_group_indices = group_indices[index_sets.starts + index_sets.sizes - 1]
        invalid_unit_indices = np.flatnonzero(first_group_indices != last_group_indices)
        if len(invalid_unit_indices):
            raise ValueError(
                f"index_sets[{invalid_unit_indices[0]}] spans several groups of "
                "channels. Use `index_sets=IndexSets.contiguous(filters, pieces)`, "
                "with `filters` a multiple of `groups`. "
                + format_received(groups=self.groups, index_sets=index_sets)
            )

    @override
    def _compute_pieces(
        self, inputs: Tensor, kernel: Tensor, bias: Tensor | None
    ) -> Tensor:
        z = self._linear.convolution_op(inputs, kernel)
        if bias is None:
            return z
        return z + reshape_for_broadcast(bias, self.axis, len(z.shape))

    @override
    def _should_reorder_kernel(self, input_shape: Shape) -> bool:
        # Reordering would move pieces between groups, and `convolution_op` does not
        # apply causal padding.
        if self.groups != 1 or self.padding == "causal":
            return False
        return super()._should_reorder_kernel(input_shape)


@keras.saving.register_keras_serializable(package="keras_maxout")
class MaxoutConv1D(MaxoutConv):
    """`keras.layers.Conv1D`, then `h_i = max(z_j for j in S_i)` across its channels.

    The rules for ties and NaN are those of `Maxout`.

    Args:
        filters: The number of output channels.
        kernel_size: The size of the convolution window.
        strides: The stride of the convolution.
        padding: `"valid"`, `"same"` or `"causal"`.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to
            `keras.config.image_data_format()`.
        dilation_rate: The dilation rate of the convolution.
        groups: The number of channel groups that are convolved separately.
        pieces: The number of pieces in each output channel. Defaults to 2. The sets
            are strided.
        index_sets: The sets `S_i`, instead of `filters` and `pieces`. With `groups`,
            each set must lie within one group.
        min_zero: Whether every set also contains a constant 0, which wins ties.
        use_bias: Whether the pieces have a bias.
        kernel_initializer: Initializer for the kernel. Defaults to a `MaxoutNormal`
            for the layer's sets.
        bias_initializer: Initializer for the bias.
        kernel_regularizer: Regularizer for the kernel.
        bias_regularizer: Regularizer for the bias.
        activity_regularizer: Regularizer for the output, after the max.
        kernel_constraint: Constraint on the kernel, such as `MaxNorm`.
        bias_constraint: Constraint on the bias.
        lora_rank: If set, the kernel is frozen, and a low-rank adaptation of this rank
            is trained.
        lora_alpha: The scale of the low-rank adaptation. Defaults to `lora_rank`.
        **kwargs: Base layer keyword arguments, such as `name` and `dtype`.

    Call arguments:
        - `inputs`: The input tensor.
        - `return_indices`: If `True`, the layer returns `(h, indices)`, as `Maxout`
          does.

    Input shape:
        `(batch_size, steps, channels)` with `"channels_last"`, or
        `(batch_size, channels, steps)` with `"channels_first"`.

    Output shape:
        `(batch_size, new_steps, filters)` with `"channels_last"`, or
        `(batch_size, filters, new_steps)` with `"channels_first"`.

    Examples:
        >>> layer = MaxoutConv1D(16, 3, pieces=4, padding="causal")
        >>> layer(keras.Input((None, 8))).shape, tuple(layer.kernel.shape)
        ((None, None, 16), (3, 8, 64))
    """

    _linear_class = keras.layers.Conv1D


@keras.saving.register_keras_serializable(package="keras_maxout")
class MaxoutConv2D(MaxoutConv):
    """`keras.layers.Conv2D`, then `h_i = max(z_j for j in S_i)` across its channels.

    The rules for ties and NaN are those of `Maxout`.

    Args:
        filters: The number of output channels.
        kernel_size: The size of the convolution window.
        strides: The stride of the convolution.
        padding: `"valid"` or `"same"`.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to
            `keras.config.image_data_format()`.
        dilation_rate: The dilation rate of the convolution.
        groups: The number of channel groups that are convolved separately.
        pieces: The number of pieces in each output channel. Defaults to 2. The sets
            are strided.
        index_sets: The sets `S_i`, instead of `filters` and `pieces`. With `groups`,
            each set must lie within one group.
        min_zero: Whether every set also contains a constant 0, which wins ties.
        use_bias: Whether the pieces have a bias.
        kernel_initializer: Initializer for the kernel. Defaults to a `MaxoutNormal`
            for the layer's sets.
        bias_initializer: Initializer for the bias.
        kernel_regularizer: Regularizer for the kernel.
        bias_regularizer: Regularizer for the bias.
        activity_regularizer: Regularizer for the output, after the max.
        kernel_constraint: Constraint on the kernel, such as `MaxNorm`.
        bias_constraint: Constraint on the bias.
        lora_rank: If set, the kernel is frozen, and a low-rank adaptation of this rank
            is trained.
        lora_alpha: The scale of the low-rank adaptation. Defaults to `lora_rank`.
        **kwargs: Base layer keyword arguments, such as `name` and `dtype`.

    Call arguments:
        - `inputs`: The input tensor.
        - `return_indices`: If `True`, the layer returns `(h, indices)`, as `Maxout`
          does.

    Input shape:
        `(batch_size, height, width, channels)` with `"channels_last"`, or
        `(batch_size, channels, height, width)` with `"channels_first"`.

    Output shape:
        `(batch_size, new_height, new_width, filters)` with `"channels_last"`, or
        `(batch_size, filters, new_height, new_width)` with `"channels_first"`.

    Examples:
        >>> layer = MaxoutConv2D(48, 8, pieces=2)
        >>> layer(keras.Input((28, 28, 1))).shape, tuple(layer.kernel.shape)
        ((None, 21, 21, 48), (8, 8, 1, 96))
    """

    _linear_class = keras.layers.Conv2D
