"""Reductions of `(outer, pieces, inner)` over axis 1, exact for ties and NaN.

`ops.max` is not sufficient: it divides the gradient among tied pieces, and under XLA on
a CPU it drops NaN. `ops.argmax` does not reliably return the first NaN or tie.
"""

import math
from collections.abc import Sequence

from keras import ops

from keras_maxout.ops.current_backend import backend
from keras_maxout.ops.tensor_utils import reshape_statically
from keras_maxout.utils.types import Tensor

_MAX_FOLD_PIECE_COUNT = 16


def reduce_max(z: Tensor) -> Tensor:
    """Returns the first NaN piece or, without one, the first largest piece."""
    piece_count = z.shape[1]
    if piece_count == 1 or 0 in z.shape:
        return z[:, 0]
    if (h := backend.try_native_max(z)) is not None:
        return h
    if should_fold_pieces(piece_count):
        return _fold_max(_split_pieces(z))
    compute_max = (
        _compute_max_propagating_nan if backend.is_xla_context() else _compute_max
    )
    h = backend.reduce_with_custom_gradient(z, compute_max, _compute_argmax_mask)
    # Squeezing also makes a sparse upstream gradient dense, which the custom gradient
    # of a loaded SavedModel requires.
    return ops.squeeze(h, 1)


def reduce_argmax(z: Tensor) -> Tensor:
    """Returns the int32 index of the piece that `reduce_max` selects."""
    h = reduce_max(z)
    if 0 in z.shape:
        return ops.zeros_like(h, "int32")
    if not should_fold_pieces(z.shape[1]):
        return _find_first_match_index(z, h[:, None])
    argmax_indices = ops.zeros_like(h, "int32")
    for piece_index, piece in reversed(list(enumerate(_split_pieces(z)))):
        match_mask = (piece == h) | (piece != piece)
        argmax_indices = ops.where(match_mask, piece_index, argmax_indices)
    return argmax_indices


def should_fold_pieces(piece_count: int) -> bool:
    """Returns whether to process the pieces one at a time.

    A fold is fast only if XLA fuses it, and its compile time grows with `piece_count`.
    """
    return piece_count <= _MAX_FOLD_PIECE_COUNT and backend.is_xla_context()


def _split_pieces(z: Tensor) -> list[Tensor]:
    outer_size, piece_count, inner_size = ops.shape(z)
    z = reshape_statically(z, (outer_size, piece_count * inner_size))
    return ops.split(z, piece_count, axis=1)


def _fold_max(pieces: Sequence[Tensor]) -> Tensor:
    h = pieces[0]
    for piece in pieces[1:]:
        # True where `piece` is larger or NaN, unless `h` is already NaN.
        is_new_max = ops.not_equal(h == h, piece <= h)
        h = ops.where(is_new_max, piece, h)
    return h


def _compute_max(z: Tensor) -> Tensor:
    return ops.max(z, axis=1, keepdims=True)


def _compute_max_propagating_nan(z: Tensor) -> Tensor:
    # Folding four slices first leaves a quarter of the values to search for NaN.
    piece_count = z.shape[1]
    slice_size = math.ceil(piece_count / 4)
    slice_starts = (0, slice_size, 2 * slice_size, piece_count - slice_size)
    z = _fold_max([z[:, start : start + slice_size] for start in slice_starts])
    has_nan = ops.any(z != z, axis=1, keepdims=True)
    return ops.where(has_nan, math.nan, _compute_max(z))


def _compute_argmax_mask(z: Tensor, h: Tensor) -> Tensor:
    """Returns 1 for the piece that gave each value of `h`, and 0 for the others."""

    def break_ties() -> Tensor:
        return ops.one_hot(
            _find_first_match_index(z, h), z.shape[1], axis=1, dtype=z.dtype
        )

    if not backend.can_branch_on_values():
        return break_ties()
    equality_mask = ops.cast(z == h, z.dtype)
    has_unique_matches = ops.all(ops.sum(equality_mask, axis=1) == 1)
    return ops.cond(has_unique_matches, lambda: equality_mask, break_ties)


def _find_first_match_index(z: Tensor, h: Tensor) -> Tensor:
    """Returns the index of the first piece that is NaN or equal to `h`."""
    piece_count = z.shape[1]
    match_mask = ops.cast((z == h) | (z != z), "float32")
    piece_priorities = ops.arange(piece_count, 0, -1, "float32")[:, None]
    return piece_count - ops.cast(
        ops.max(match_mask * piece_priorities, axis=1), "int32"
    )
