"""Reordering weights and pieces into the strided layout."""

import math

import numpy as np
from keras import ops

from keras_maxout.index_sets import IndexSets
from keras_maxout.ops.constants import cache_on_device
from keras_maxout.ops.current_backend import backend
from keras_maxout.ops.tensor_utils import gather_vector
from keras_maxout.utils.types import Tensor


@backend.compile_function
def reorder_contiguous_to_strided(x: Tensor, unit_count: int, axis: int = -1) -> Tensor:
    """Returns `x` with `axis` permuted from the contiguous to the strided layout."""
    axis %= len(x.shape)
    input_shape = tuple(ops.shape(x))
    outer_size = math.prod(input_shape[:axis])
    inner_size = math.prod(input_shape[axis + 1 :])
    piece_count = input_shape[axis] // unit_count
    pieces_by_unit = ops.reshape(x, (outer_size, unit_count, piece_count, inner_size))
    return ops.reshape(ops.transpose(pieces_by_unit, (0, 2, 1, 3)), input_shape)


@backend.compile_function
def gather_strided(vector: Tensor, index_sets: IndexSets) -> Tensor:
    """Returns the values of each set in the strided layout.

    A set that is shorter than the largest one repeats its last value.
    """
    return gather_vector(vector, _get_strided_indices(index_sets))


@cache_on_device
def _get_strided_indices(index_sets: IndexSets) -> np.ndarray:
    piece_offsets = np.arange(index_sets.sizes.max())[:, None]
    piece_offsets = np.minimum(piece_offsets, index_sets.sizes - 1)
    return index_sets.indices[index_sets.starts + piece_offsets].ravel()
