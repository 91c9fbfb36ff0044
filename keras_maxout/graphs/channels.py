"""The channel axis and the kernel column count of built-in and maxout layers."""

import re
from typing import Any

from keras import Layer, Operation, layers

from keras_maxout.layers import Maxout, MaxoutConv1D, MaxoutConv2D

_COLUMN_PER_CHANNEL_CLASSES = (
    layers.Dense,
    layers.Conv1D,
    layers.Conv2D,
    Maxout,
    MaxoutConv1D,
    MaxoutConv2D,
)
# Matches an `EinsumDense` equation that is equivalent to `Dense`, like "abc,cd->abd".
_DENSE_EQUATION_REGEX = re.compile(
    r"(?P<batch>.*)(?P<row>\w),(?P=row)(?P<column>\w)->(?P=batch)(?P=column)"
)


def get_channel_axis(layer: Layer) -> int:
    """Returns the channel axis of a built layer: -1 if last, otherwise non-negative."""
    if hasattr(layer, "data_format"):
        return -1 if layer.data_format == "channels_last" else 1
    if getattr(layer, "axis", -1) == -1:
        return -1
    rank = len(layer.get_build_config()["input_shape"])
    return -1 if layer.axis == rank - 1 else layer.axis % rank


def has_column_per_channel(layer: Operation) -> bool:
    """Returns whether the last axis of the kernel and bias indexes output channels."""
    if type(layer) is layers.EinsumDense:
        equation_match = _DENSE_EQUATION_REGEX.fullmatch(layer.equation)
        return equation_match is not None and layer.bias_axes in (
            None,
            equation_match["column"],
        )
    return type(layer) in _COLUMN_PER_CHANNEL_CLASSES


def make_column_count_config(layer: Layer, column_count: int) -> dict[str, Any]:
    """Returns the config entry that gives a built-in layer `column_count` columns."""
    if type(layer) is layers.EinsumDense:
        return {"output_shape": (*layer.partial_output_shape[:-1], column_count)}
    if type(layer) is layers.Dense:
        return {"units": column_count}
    return {"filters": column_count}
