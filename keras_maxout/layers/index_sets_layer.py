"""The base class of all layers that take the max over index sets."""

import hashlib
from typing import Any, Self, override

import keras
import numpy as np
from keras import ops

from keras_maxout.index_sets import IndexSets
from keras_maxout.layers.hooks import MaxoutCallRecord, forward_hook
from keras_maxout.ops import argmax_over_sets, convert_to_column_indices, max_over_sets
from keras_maxout.ops.backend_base import MaxFunction
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import IndexSetsLike, Tensor, VariableStore
from keras_maxout.utils.validation import validate_bool

DEFAULT_PIECE_COUNT = 2

# `h`, or `(h, indices)` with `return_indices=True`.
type MaxoutOutputs = Tensor | tuple[Tensor, Tensor]


def validate_index_sets(
    index_sets: IndexSetsLike, **exclusive_arguments: int | None
) -> IndexSets:
    """Returns `IndexSets(index_sets)`, if all of `exclusive_arguments` are `None`."""
    conflicting_arguments = {
        name: value for name, value in exclusive_arguments.items() if value is not None
    }
    if conflicting_arguments:
        formatted_names = " and ".join(f"`{name}`" for name in conflicting_arguments)
        raise ValueError(
            f"`index_sets` already determines {formatted_names}; pass one or the "
            f"other. {format_received(**conflicting_arguments, index_sets=index_sets)}"
        )
    return IndexSets(index_sets)


class IndexSetsLayer(keras.layers.Layer):
    """Takes the max over index sets, and saves the sets with the config and weights.

    Args:
        index_sets: The sets, or `None` if the subclass creates them in `build`.
        min_zero: Whether every set also contains a constant 0.
        **kwargs: Base layer keyword arguments.
    """

    activity_regularizer: Any
    # The size of the strided sets that a subclass creates in `build`.
    _strided_piece_count: int | None = None
    _max_over_sets: MaxFunction = staticmethod(max_over_sets)

    def __init__(
        self, index_sets: IndexSets | None, min_zero: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._index_sets = index_sets
        self._min_zero = validate_bool("min_zero", min_zero)

    @property
    def index_sets(self) -> IndexSets:
        """The set of pieces of each unit."""
        if self._index_sets is None:
            raise AttributeError("Build the layer before reading its `index_sets`.")
        return self._index_sets

    @property
    def pieces(self) -> int | None:
        """The number of pieces in each set, or `None` if the sets differ in size."""
        if self._index_sets is None:
            return self._strided_piece_count
        sizes = self._index_sets.sizes
        return int(sizes[0]) if (sizes == sizes[0]).all() else None

    @property
    def min_zero(self) -> bool:
        """Whether every set also contains a constant 0."""
        return self._min_zero

    @override
    def __call__(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, list | tuple) and inputs and hasattr(inputs[0], "shape"):
            raise TypeError(
                f"Layer '{self.name}' takes one tensor, not {len(inputs)}. For the max "
                "over branches, join them with `keras.layers.Concatenate` and pass "
                f"that to `MaxoutPooling(pieces={len(inputs)})`."
            )
        if not kwargs.get("return_indices") or not self.activity_regularizer:
            return super().__call__(inputs, *args, **kwargs)

        # Keras applies the regularizer to every output, including the indices.
        original_regularizer = self.activity_regularizer

        def regularize_float_output(output: Tensor) -> Tensor:
            if ops.dtype(output) == "int32":
                return ops.zeros(())
            return original_regularizer(output)

        self.activity_regularizer = regularize_float_output
        try:
            return super().__call__(inputs, *args, **kwargs)
        finally:
            self.activity_regularizer = original_regularizer

    @override
    def compute_output_spec(
        self, inputs: Tensor, *args: Any, return_indices: bool = False, **kwargs: Any
    ) -> MaxoutOutputs:
        h = super().compute_output_spec(inputs, *args, **kwargs)
        if return_indices:
            return h, keras.KerasTensor(h.shape, "int32")
        return h

    @override
    def save_own_variables(self, store: VariableStore) -> None:
        if self.built:
            store["index_sets"] = np.frombuffer(self._compute_fingerprint(), np.uint8)

    @override
    def load_own_variables(self, store: VariableStore) -> None:
        if not self.built:
            return
        # Weights for other sets of the same width would load, but compute another
        # function.
        saved_fingerprint = b""
        if "index_sets" in store.keys():  # noqa: SIM118
            saved_fingerprint = bytes(store["index_sets"][...])
        if saved_fingerprint != self._compute_fingerprint():
            raise ValueError(
                f"The weights for layer '{self.name}' were saved from other index sets "
                f"or another `min_zero` than the layer has ({self.index_sets!r}, "
                f"min_zero={self.min_zero}). Use the arguments of the saved layer."
            )

    @override
    def get_config(self) -> dict[str, Any]:
        index_sets_config = None
        if self._index_sets is not None:
            index_sets_config = self._index_sets.get_config()
        return {
            **super().get_config(),
            "index_sets": index_sets_config,
            "min_zero": self.min_zero,
        }

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        index_sets_config = config.get("index_sets")
        if index_sets_config is not None:
            config = {**config, "index_sets": IndexSets.from_config(index_sets_config)}
        return cls(**config)

    def _pool_pieces(
        self,
        z: Tensor,
        index_sets: IndexSets,
        axis: int,
        mask: Tensor | None,
        return_indices: bool,
    ) -> MaxoutOutputs:
        """Returns the outputs of `call`. `MaxoutCallRecord` describes the arguments."""
        h = self._max_over_sets(z, index_sets, axis, self.min_zero)
        if hook := forward_hook.get():
            hook(MaxoutCallRecord(self, index_sets, z, h, axis, mask))
        if not return_indices:
            return h
        column_indices = convert_to_column_indices(
            argmax_over_sets(z, index_sets, axis),
            h,
            self.index_sets,
            axis,
            self.min_zero,
        )
        return h, column_indices

    def _create_strided_sets(self) -> IndexSets:
        """Returns the sets into pieces that are in the order of `gather_strided`."""
        return IndexSets.strided(len(self.index_sets), self.index_sets.sizes.max())

    def _compute_fingerprint(self) -> bytes:
        hash_input = self.index_sets.fingerprint + bytes([self.min_zero])
        return hashlib.sha256(hash_input).digest()
