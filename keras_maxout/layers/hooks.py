"""The forward hook through which inspection observes maxout layers."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

import keras

from keras_maxout.index_sets import IndexSets
from keras_maxout.utils.types import Tensor


class MaxoutCallRecord(NamedTuple):
    """The tensors of one call of a maxout layer.

    Attributes:
        layer: The `IndexSetsLayer` that was called.
        index_sets: The index sets into `z`. Their indices can differ from those of
            `layer.index_sets`, but the order of the pieces is the same. A set can be
            padded with repeats of its last piece, which the argmax never selects.
        z: The pre-activations, one for each piece along `axis`.
        h: The maximum of `z` over `index_sets`.
        axis: The pooled axis.
        mask: The Keras mask of the input, or `None`.
    """

    layer: keras.Layer
    index_sets: IndexSets
    z: Tensor
    h: Tensor
    axis: int
    mask: Tensor | None


type ForwardHook = Callable[[MaxoutCallRecord], None]

# A context variable is readable from every nested layer, even in a subclassed model.
forward_hook: ContextVar[ForwardHook | None] = ContextVar("forward_hook", default=None)
