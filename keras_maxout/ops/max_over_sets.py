"""Computes `h_i = max(z_j for j in S_i)` for any layout of the index sets `S_i`.

The pieces are arranged in the shape `(outer, pieces, inner)` and reduced over axis 1.
In that shape each piece is a contiguous slice, so the comparisons vectorize, which a
reduction over a short last axis does not.
"""

import math
from collections.abc import Callable

import numpy as np
from keras import ops

from keras_maxout.index_sets import IndexSets
from keras_maxout.ops.constants import cache_on_device
from keras_maxout.ops.current_backend import backend
from keras_maxout.ops.layouts import reorder_contiguous_to_strided
from keras_maxout.ops.reductions import reduce_argmax, reduce_max
from keras_maxout.ops.tensor_utils import (
    gather_vector,
    max_with_zero,
    reshape_for_broadcast,
    reshape_statically,
)
from keras_maxout.utils.types import Tensor

# Maps a tensor of shape `(outer, pieces, inner)` to one of shape `(outer, inner)`.
type Reduction = Callable[[Tensor], Tensor]


@backend.compile_function
def max_over_sets(
    z: Tensor, index_sets: IndexSets, axis: int = -1, min_zero: bool = False
) -> Tensor:
    """Returns `h_i = max(z_j for j in S_i)` along `axis`.

    On a tie, the lowest index wins and receives the whole gradient. A NaN propagates
    to the units whose sets contain it, and to no others.

    Args:
        z: The pieces. `axis` must have a static size of at least `index_sets.width`.
        index_sets: The sets `S_i`.
        axis: The axis to pool.
        min_zero: Whether every set also contains a constant 0, which wins ties.

    Returns:
        A tensor like `z`, with a size of `len(index_sets)` along `axis`.
    """
    h = _reduce_over_sets(z, reduce_max, index_sets, axis)
    return max_with_zero(h) if min_zero else h


@backend.compile_function
def argmax_over_sets(z: Tensor, index_sets: IndexSets, axis: int = -1) -> Tensor:
    """Returns the index, within each sorted set, of the piece that gives the max."""
    return _reduce_over_sets(z, reduce_argmax, index_sets, axis)


@backend.compile_function
def convert_to_column_indices(
    argmax_indices: Tensor, h: Tensor, index_sets: IndexSets, axis: int, min_zero: bool
) -> Tensor:
    """Returns the column of each index within a set, or -1 where the constant 0 won."""
    set_starts = reshape_for_broadcast(_get_starts(index_sets), axis, len(h.shape))
    # `ops.add` would become an integer `BiasAdd`, which LiteRT does not support.
    flat_indices = argmax_indices + set_starts
    column_indices = gather_vector(_get_indices(index_sets), flat_indices)
    if min_zero:
        return ops.where(ops.equal(h, 0), -1, column_indices)
    return column_indices


def _reduce_over_sets(
    z: Tensor, reduction: Reduction, index_sets: IndexSets, axis: int
) -> Tensor:
    """Returns `reduction` of the pieces of each set along `axis`."""
    axis %= len(z.shape)
    input_shape = tuple(ops.shape(z))
    outer_shape, inner_shape = input_shape[:axis], input_shape[axis + 1 :]
    outer_size, inner_size = math.prod(outer_shape), math.prod(inner_shape)
    unit_count = len(index_sets)

    # Equal-sized sets that partition the axis need only a reshape.
    is_partition = index_sets.layout in ("strided", "contiguous")
    if is_partition and input_shape[axis] == index_sets.width:
        if index_sets.layout == "contiguous":
            z = reorder_contiguous_to_strided(z, unit_count, axis)
        piece_count = index_sets.width // unit_count
        z = reshape_statically(z, (outer_size, piece_count, unit_count * inner_size))
        h = reduction(z)
        return reshape_statically(h, (*outer_shape, unit_count, *inner_shape))

    # Other sets need a gather, which copies whole rows if the pooled axis is first.
    piece_rows = ops.moveaxis(z, axis, 0)
    piece_rows = reshape_statically(
        piece_rows, (input_shape[axis], outer_size * inner_size)
    )
    group_outputs = [
        reduction(ops.take(piece_rows, _get_index_table(index_sets, group), axis=0))
        for group in range(_count_groups(index_sets))
    ]
    if len(group_outputs) == 1:
        h = group_outputs[0]
    else:
        h = ops.concatenate(group_outputs, axis=0)
        h = ops.take(h, _get_row_index_by_unit(index_sets), axis=0)
    h = reshape_statically(h, (unit_count, *outer_shape, *inner_shape))
    return ops.moveaxis(h, 0, axis)


@backend.mark_constant_result
def _count_groups(index_sets: IndexSets) -> int:
    return len(index_sets.gather_plan.index_tables)


@cache_on_device
def _get_index_table(index_sets: IndexSets, group_index: int) -> np.ndarray:
    return index_sets.gather_plan.index_tables[group_index]


@cache_on_device
def _get_row_index_by_unit(index_sets: IndexSets) -> np.ndarray:
    return index_sets.gather_plan.row_index_by_unit


@cache_on_device
def _get_starts(index_sets: IndexSets) -> np.ndarray:
    return index_sets.starts.astype("int32")


@cache_on_device
def _get_indices(index_sets: IndexSets) -> np.ndarray:
    return index_sets.indices
