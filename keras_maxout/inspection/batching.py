"""Iterating over model inputs in batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import Tensor
from keras_maxout.utils.validation import validate_int

DEFAULT_BATCH_SIZE = 256

# An array or a SciPy sparse matrix, a list or dict of them, or a dataset of batches.
type InputData = Tensor | Sequence[Tensor] | Mapping[str, Tensor] | Iterable[Any]


def iter_input_batches(x: InputData, batch_size: int) -> Iterator[Any]:
    """Iterates over the model inputs in `x`.

    Args:
        x: Arrays to slice, or a finite dataset whose targets and sample weights are
            ignored.
        batch_size: The number of rows per batch, if `x` consists of arrays.

    Yields:
        The inputs of one batch, as backend tensors in the structure of `x`.

    Raises:
        TypeError: If `x` is an infinite `PyDataset`.
        ValueError: If the arrays in `x` differ in length.
    """
    if isinstance(x, keras.utils.PyDataset):
        # An infinite dataset has `num_batches=None`, which `validate_int` rejects.
        validate_int("num_batches", x.num_batches, minimum=0)
    if keras.tree.is_nested(x) or hasattr(x, "shape"):
        batches = _slice_into_batches(x, batch_size)
    else:
        batches = (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in x)
    for batch in batches:
        yield keras.tree.map_structure(_convert_to_tensor, batch)


def _slice_into_batches(x: InputData, batch_size: int) -> Iterator[Any]:
    # Not every SciPy sparse format supports slicing, but CSR does.
    arrays = [
        array.tocsr() if hasattr(array, "tocsr") else array
        for array in keras.tree.flatten(x)
    ]
    # `None` in `arrays` is an omitted optional input.
    row_counts: set[Any] = {
        array.shape[0] if getattr(array, "shape", ()) else None
        for array in arrays
        if array is not None
    }
    if len(row_counts) != 1 or None in row_counts:
        raise ValueError(
            "`x` must be an array, a list or dict of arrays of equal length, or a "
            f"dataset of batches. {format_received(x=x)}"
        )
    for start in range(0, row_counts.pop(), batch_size):
        row_slice = slice(start, start + batch_size)
        batch = [None if array is None else array[row_slice] for array in arrays]
        yield keras.tree.pack_sequence_as(x, batch)


def _convert_to_tensor(array: Any) -> Tensor:
    if array is None or ops.is_tensor(array):
        return array
    dense_array = array.toarray() if hasattr(array, "toarray") else np.array(array)
    return ops.convert_to_tensor(dense_array)
