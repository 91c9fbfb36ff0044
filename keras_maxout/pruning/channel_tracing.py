"""Tracing channels through a graph, to the kernels that produce or consume them."""

import numpy as np
from keras import Layer, Operation, Variable, activations, layers

from keras_maxout.graphs import (
    ModelGraph,
    apply_constraint,
    can_resize_under_constraint,
    get_channel_axis,
    has_column_per_channel,
)
from keras_maxout.layers import HashedDropout, HashedNoise
from keras_maxout.layers.index_sets_layer import IndexSetsLayer

_ELEMENTWISE_LAYER_CLASSES = (
    HashedNoise,
    layers.GaussianDropout,
    layers.GaussianNoise,
    layers.LeakyReLU,
    layers.ReLU,
)
_CHANNELWISE_LAYER_CLASSES = (
    layers.AveragePooling1D,
    layers.AveragePooling2D,
    layers.BatchNormalization,
    layers.GlobalAveragePooling1D,
    layers.GlobalAveragePooling2D,
    layers.GlobalMaxPooling1D,
    layers.GlobalMaxPooling2D,
    layers.MaxPooling1D,
    layers.MaxPooling2D,
    layers.ZeroPadding2D,
)
_ELEMENTWISE_ACTIVATIONS = (activations.linear, activations.relu, activations.tanh)


def has_sliceable_kernel(layer: Operation) -> bool:
    """Returns whether the kernel has one row per input and one column per channel."""
    return has_column_per_channel(layer) and getattr(layer, "groups", 1) == 1


class ChannelTracer:
    """Finds the unbranched chains of layers along which channels can be removed.

    Args:
        model_graph: The graph of the model.

    Attributes:
        fixed_shape_reasons: For each layer whose shape must not change, the reason.
    """

    def __init__(self, model_graph: ModelGraph) -> None:
        self.fixed_shape_reasons: dict[Layer, str] = {}
        for layer in model_graph.calls_by_layer:
            reason = _get_fixed_shape_reason(model_graph, layer)
            if reason is not None:
                self.fixed_shape_reasons[layer] = reason
        self._successor_by_layer: dict[Operation, Operation] = {}
        self._predecessor_by_layer: dict[Operation, Operation] = {}
        for layer in model_graph.calls_by_layer:
            consumer, *other_consumers = model_graph.get_consumers(layer)
            if consumer is None or other_consumers:
                continue
            successor = consumer.layer
            is_resizable_pair = (
                layer not in self.fixed_shape_reasons
                and successor not in self.fixed_shape_reasons
            )
            if is_resizable_pair and len(model_graph.calls_by_layer[successor]) == 1:
                self._successor_by_layer[layer] = successor
                self._predecessor_by_layer[successor] = layer

    def trace_downstream_layers(self, layer: Layer) -> list[Layer]:
        """Returns the layers after `layer`, through the one that consumes its channels.

        The last layer has a sliceable kernel. The list is empty if anything else
        depends on the channel count.
        """
        layer_chain = []
        channel_axis = get_channel_axis(layer)
        while layer in self._successor_by_layer:
            layer = self._successor_by_layer[layer]
            layer_chain.append(layer)
            if has_sliceable_kernel(layer):
                return layer_chain if get_channel_axis(layer) == channel_axis else []
            if (
                type(layer) is layers.Flatten
                and get_channel_axis(layer) == channel_axis
            ):
                # `Flatten` moves the channels last, where they repeat for each pixel.
                channel_axis = -1
            elif not _is_channelwise(layer, channel_axis):
                break
        return []

    def trace_upstream_layers(self, layer: Layer) -> list[Layer]:
        """Returns the layers before `layer`, from the one that produces its channels.

        The first layer is a built-in layer with a sliceable kernel. The list is empty
        if there is none, or if anything else depends on its channel count.
        """
        layer_chain: list[Layer] = []
        channel_axis = get_channel_axis(layer)
        while layer in self._predecessor_by_layer:
            layer = self._predecessor_by_layer[layer]
            layer_chain.insert(0, layer)
            if has_sliceable_kernel(layer) and hasattr(layer, "activation"):
                is_same_axis = get_channel_axis(layer) == channel_axis
                if is_same_axis and layer.activation in _ELEMENTWISE_ACTIVATIONS:
                    return layer_chain
                break
            if not _is_channelwise(layer, channel_axis):
                break
        return []


def _get_fixed_shape_reason(model_graph: ModelGraph, layer: Operation) -> str | None:
    """Returns why a layer that pruning could otherwise resize must keep its shape."""
    has_channel_count = isinstance(layer, IndexSetsLayer | layers.BatchNormalization)
    if not has_channel_count and not has_sliceable_kernel(layer):
        return None
    tied_layer = model_graph.find_tied_layer(layer)
    if tied_layer is not None:
        return f"it is tied to '{tied_layer.name}'"
    if any(
        call.kwargs.get("return_indices") for call in model_graph.calls_by_layer[layer]
    ):
        return "it has `return_indices=True`, and pruning would renumber the indices"
    for weight in layer.weights:
        if not _can_slice_under_constraint(weight):
            return f"the constraint on its `{weight.name}` requires the full shape"
    return None


def _can_slice_under_constraint(weight: Variable) -> bool:
    """Returns whether the constraint accepts fewer rows and any subset of columns."""

    def halve_rows_and_columns(weight_value: np.ndarray) -> np.ndarray:
        # Pruning reapplies the constraint after it removes rows, but not columns.
        if weight_value.ndim > 1:
            weight_value = apply_constraint(weight, weight_value[..., ::2, :])
        return weight_value[..., ::2]

    return can_resize_under_constraint(weight, halve_rows_and_columns)


def _is_channelwise(layer: Operation, channel_axis: int) -> bool:
    """Returns whether `layer` processes each channel on `channel_axis` separately."""
    layer_class = type(layer)
    if layer_class in (layers.Dropout, HashedDropout):
        return layer.noise_shape is None
    if layer_class is layers.Activation:
        return layer.activation in _ELEMENTWISE_ACTIVATIONS
    if layer_class in _CHANNELWISE_LAYER_CLASSES:
        return get_channel_axis(layer) == channel_axis
    return layer_class in _ELEMENTWISE_LAYER_CLASSES
