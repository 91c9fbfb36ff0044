"""The max over index sets, as functions of tensors. Start at `max_over_sets.py`."""

from keras_maxout.ops.affine_pieces import compute_affine_pieces
from keras_maxout.ops.constants import cache_on_device
from keras_maxout.ops.current_backend import backend
from keras_maxout.ops.layouts import gather_strided, reorder_contiguous_to_strided
from keras_maxout.ops.max_over_sets import (
    argmax_over_sets,
    convert_to_column_indices,
    max_over_sets,
)
from keras_maxout.ops.tensor_utils import reshape_for_broadcast

__all__ = [
    "argmax_over_sets",
    "backend",
    "cache_on_device",
    "compute_affine_pieces",
    "convert_to_column_indices",
    "gather_strided",
    "max_over_sets",
    "reorder_contiguous_to_strided",
    "reshape_for_broadcast",
]
