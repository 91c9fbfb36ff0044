"""The fully connected maxout layer."""

from typing import Any, override

import keras
from keras import ops

from keras_maxout.layers.linear_maxout import (
    WEIGHT_ARGUMENT_NAMES,
    LinearMaxout,
    resolve_index_sets,
)
from keras_maxout.utils.types import (
    ConstraintLike,
    IndexSetsLike,
    InitializerLike,
    RegularizerLike,
    Tensor,
)


@keras.saving.register_keras_serializable(package="keras_maxout")
class Maxout(LinearMaxout):
    """Computes `z = x @ kernel + bias`, then `h_i = max(z_j for j in S_i)`.

    Each column `j` of the kernel is a piece, and each index set `S_i` is a unit. On a
    tie, the lowest index wins and receives the whole gradient. A NaN in a piece
    propagates to the units whose sets contain it, and to no others.

    Args:
        units: The number of outputs.
        pieces: The number of pieces in each unit. Defaults to 2. The sets are strided:
            `S_i = {i, i + units, i + 2 * units, ...}`.
        index_sets: The sets `S_i`, instead of `units` and `pieces`: an `IndexSets` or
            any argument of its constructor.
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
        - `return_indices`: If `True`, the layer returns `(h, indices)`. `indices` is
          an int32 tensor in the shape of `h`, with the column `j` that won each unit,
          or -1 where the constant of `min_zero` won.

    Input shape:
        `(batch_size, ..., input_dim)`

    Output shape:
        `(batch_size, ..., units)`

    Attributes:
        kernel: Weights of shape `(input_dim, index_sets.width)`.
        bias: Weights of shape `(index_sets.width,)`, or `None`.

    Examples:
        >>> layer = Maxout(240, pieces=5)
        >>> layer(keras.Input((784,))).shape, tuple(layer.kernel.shape)
        ((None, 240), (784, 1200))
        >>> layer = Maxout(index_sets=[[0, 1, 2], [2, 3]])
        >>> layer(keras.Input((784,))).shape, tuple(layer.kernel.shape)
        ((None, 2), (784, 4))
    """

    _linear_class = keras.layers.Dense
    _linear_argument_names = (*WEIGHT_ARGUMENT_NAMES, "quantization_config")

    def __init__(
        self,
        units: int | None = None,
        pieces: int | None = None,
        *,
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
        super().__init__(
            resolve_index_sets("units", units, pieces, index_sets),
            min_zero,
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

    @property
    def units(self) -> int:
        """The number of outputs."""
        return len(self.index_sets)

    @override
    def _compute_pieces(
        self, inputs: Tensor, kernel: Tensor, bias: Tensor | None
    ) -> Tensor:
        z = ops.matmul(inputs, kernel)
        return z if bias is None else ops.add(z, bias)
