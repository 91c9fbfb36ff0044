"""The max over index sets as a layer without weights."""

from typing import Any, override

import keras
from keras import ops

from keras_maxout.index_sets import IndexSets
from keras_maxout.layers.index_sets_layer import (
    DEFAULT_PIECE_COUNT,
    IndexSetsLayer,
    MaxoutOutputs,
    validate_index_sets,
)
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import IndexSetsLike, Shape, Tensor
from keras_maxout.utils.validation import validate_int


@keras.saving.register_keras_serializable(package="keras_maxout")
class MaxoutPooling(IndexSetsLayer):
    """Computes `h_i = max(z_j for j in S_i)` along one axis of its input `z`.

    The layer has no weights. The rules for ties and NaN are those of `Maxout`.

    Args:
        pieces: The size of each strided set. Defaults to 2. It must divide the size of
            the pooled axis.
        axis: The axis to pool. It cannot be the batch axis or a masked axis.
        index_sets: The sets `S_i`, instead of `pieces`.
        min_zero: Whether every set also contains a constant 0, which wins ties.
        **kwargs: Base layer keyword arguments, such as `name` and `dtype`.

    Call arguments:
        - `inputs`: The input tensor.
        - `return_indices`: If `True`, the layer returns `(h, indices)`, as `Maxout`
          does.

    Input shape:
        Any shape of rank 2 or more, with a defined size along `axis`.

    Output shape:
        The input shape, with the number of sets as the size along `axis`.

    Examples:
        >>> h = MaxoutPooling(pieces=2)(ops.array([[1.0, 5, 3, 2, 0, 9]]))
        >>> print(ops.convert_to_numpy(h))
        [[2. 5. 9.]]
    """

    def __init__(
        self,
        pieces: int | None = None,
        axis: int = -1,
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
        self._strided_piece_count = (
            None if pieces is None else validate_int("pieces", pieces)
        )
        self.axis = validate_int("axis", axis, minimum=None)
        if self.axis == 0:
            raise ValueError(
                f"The batch axis cannot be pooled. {format_received(axis=axis)}"
            )
        self.supports_masking = True

    @override
    def build(self, input_shape: Shape) -> None:
        self._index_sets = self._resolve_index_sets(input_shape)
        self.input_spec = keras.InputSpec(
            min_ndim=2, axes={self.axis: input_shape[self.axis]}
        )

    @override
    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        *,
        return_indices: bool = False,
    ) -> MaxoutOutputs:
        z = ops.cast(inputs, self.compute_dtype)
        return self._pool_pieces(z, self.index_sets, self.axis, mask, return_indices)

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        unit_count = len(self._resolve_index_sets(input_shape))
        output_shape = list(input_shape)
        output_shape[self.axis] = unit_count
        return tuple(output_shape)

    @override
    def compute_mask(
        self, inputs: Tensor, previous_mask: Tensor | None
    ) -> Tensor | None:
        if previous_mask is None:
            return None
        positive_axis = self.axis % len(inputs.shape)
        if positive_axis < len(previous_mask.shape):
            raise ValueError(
                "`axis` must not be a masked axis, since the max would include masked "
                f"values. Pool the feature axis. {format_received(axis=self.axis)}"
            )
        return previous_mask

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

    def _resolve_index_sets(self, input_shape: Shape) -> IndexSets:
        received_message = format_received(
            axis=self.axis, input_shape=tuple(input_shape)
        )
        if abs(self.axis) >= len(input_shape):
            raise ValueError(
                f"`axis` must be an axis after the batch axis. {received_message}"
            )
        axis_size = input_shape[self.axis]
        if axis_size is None or axis_size == 0:
            raise ValueError(
                "The dimension of `input_shape` along `axis` must be defined and "
                f"positive. {received_message}"
            )
        if self._strided_piece_count is not None:
            if axis_size % self._strided_piece_count != 0:
                raise ValueError(
                    f"pieces={self.pieces} does not divide the pooled axis of size "
                    f"{axis_size}. {received_message}"
                )
            return IndexSets.strided(
                axis_size // self._strided_piece_count, self._strided_piece_count
            )
        if self.index_sets.width > axis_size:
            for unit_index, index_set in enumerate(self.index_sets):
                if index_set[-1] >= axis_size:
                    raise ValueError(
                        f"index_sets[{unit_index}] contains the index {index_set[-1]}, "
                        "which is out of range for the pooled axis of size "
                        f"{axis_size}. {received_message}"
                    )
        return self.index_sets
