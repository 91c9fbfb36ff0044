"""Creating the layers that replace each ReLU."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import Layer, layers

from keras_maxout.conversion.relu_detection import ReLUCall
from keras_maxout.conversion.widening import WidenableBlock
from keras_maxout.graphs import (
    LayerCall,
    ModelGraph,
    create_resized_layer,
    get_channel_axis,
    get_weights_by_name,
    has_builtin_method,
    has_column_per_channel,
)
from keras_maxout.layers import MaxoutActivation, MaxoutPooling
from keras_maxout.layers.activation import compute_relu_pieces
from keras_maxout.utils.layer_tree import flatten_layers


class ReLUReplacer:
    """Collects the call replacements that convert the ReLUs of a model.

    Args:
        model_graph: The graph of the model.
        piece_count: The number of pieces per unit of a new `MaxoutActivation`.

    Attributes:
        replacement_layers_by_call: The new layers of each replaced call, for
            `rebuild_model`.
    """

    def __init__(self, model_graph: ModelGraph, piece_count: int) -> None:
        self.replacement_layers_by_call: dict[LayerCall, list[Any]] = {}
        self._model_graph = model_graph
        self._piece_count = piece_count
        self._used_layer_names = {layer.name for layer in model_graph.calls_by_layer}
        self._new_layer_names: set[str] = set()
        self._activation_layers_cache: dict[tuple[Any, ...], list[Layer]] = {}
        all_layers = flatten_layers(model_graph.model)
        self._can_have_masks = any(_can_create_mask(layer) for layer in all_layers)

    def widen_block(self, block: WidenableBlock) -> None:
        """Widens the layers of `block`, and replaces its ReLUs with a max."""
        for original_layer, widened_layer in block.create_widened_layers().items():
            for call in self._model_graph.calls_by_layer[original_layer]:
                self.replacement_layers_by_call[call] = [widened_layer]
        for relu in block.relus:
            if not block.has_maxout_equivalent:
                self._replace_relu_with_pooling(relu, block)
            elif not relu.is_fused:
                self._remove_relu(relu, block)

    def replace_relu_with_activation(self, relu: ReLUCall) -> None:
        """Replaces `relu` with a `MaxoutActivation`."""
        call = relu.call
        output_shape = call.outputs[0].shape
        channel_axes = relu.slope_axes
        if not channel_axes:
            channel_axes = _infer_channel_axes(call)
        # Calls of one layer share their replacement if their channel dimensions match.
        channel_dimensions = tuple((axis, output_shape[axis]) for axis in channel_axes)
        cache_key = (call.layer, channel_dimensions)
        if cache_key not in self._activation_layers_cache:
            new_layers = self._create_activation_layers(relu, channel_axes)
            self._activation_layers_cache[cache_key] = new_layers
        self._set_replacement(call, self._activation_layers_cache[cache_key])

    def _create_activation_layers(
        self, relu: ReLUCall, channel_axes: list[int]
    ) -> list[Layer]:
        """Returns a `MaxoutActivation`, after the linear layer if `relu` is fused."""
        layer_options = self._make_layer_options(relu)
        activation_layer = MaxoutActivation(
            self._piece_count, channel_axes, **layer_options
        )
        activation_layer.build(relu.call.outputs[0].shape)
        index_sets = activation_layer.index_sets
        negative_slope = np.resize(relu.negative_slope, len(index_sets))
        activation_layer.set_weights(compute_relu_pieces(index_sets, negative_slope))
        if not relu.is_fused:
            return [activation_layer]
        linear_layer = _copy_layer_without_activation(relu.call.layer)
        return self._split_fused_call(relu.call, linear_layer, activation_layer)

    def _replace_relu_with_pooling(self, relu: ReLUCall, block: WidenableBlock) -> None:
        pooling_layer = MaxoutPooling(
            None,
            get_channel_axis(block.linear_layer),
            index_sets=block.index_sets,
            **self._make_layer_options(relu),
        )
        new_layers = [pooling_layer]
        if relu.is_fused:
            widened_layer = self.replacement_layers_by_call[relu.call][0]
            new_layers = self._split_fused_call(relu.call, widened_layer, pooling_layer)
        self._set_replacement(relu.call, new_layers)

    def _remove_relu(self, relu: ReLUCall, block: WidenableBlock) -> None:
        """Removes `relu`, or replaces it with an identity layer.

        The identity layer preserves an output name, activity regularizer or dtype.
        """
        call = relu.call
        layer_options = self._make_layer_options(relu)
        new_layers = []
        needs_identity_layer = (
            self._is_named_output(call)
            or layer_options["activity_regularizer"]
            or call.outputs[0].dtype != block.linear_layer.compute_dtype
        )
        if needs_identity_layer:
            new_layers = [layers.Activation("linear", **layer_options)]
        self._set_replacement(call, new_layers)

    def _set_replacement(self, call: LayerCall, new_layers: list[Layer]) -> None:
        # An operation drops the mask of its input, whereas a layer would propagate it.
        if self._can_have_masks and not isinstance(call.layer, Layer):
            new_layers = [*new_layers, keras.ops.copy]
        self.replacement_layers_by_call[call] = new_layers

    def _split_fused_call(
        self, call: LayerCall, linear_layer: Layer, output_layer: Layer
    ) -> list[Layer]:
        """Returns both layers; `output_layer` gets the output name and regularizer."""
        linear_layer.activity_regularizer = None
        if self._is_named_output(call) and linear_layer.name == call.layer.name:
            output_layer.name = linear_layer.name
            linear_layer.name = self._reserve_unique_name(f"{linear_layer.name}_linear")
        return [linear_layer, output_layer]

    def _make_layer_options(self, relu: ReLUCall) -> dict[str, Any]:
        """Returns the `keras.Layer` arguments of the layer that replaces `relu`."""
        original_layer = relu.call.layer
        layer_name = original_layer.name
        if relu.is_fused:
            layer_name = self._reserve_unique_name(f"{layer_name}_maxout")
        elif layer_name in self._new_layer_names:
            layer_name = self._reserve_unique_name(layer_name)
        self._new_layer_names.add(layer_name)
        dtype = relu.call.outputs[0].dtype
        activity_regularizer = getattr(original_layer, "activity_regularizer", None)
        return {
            "name": layer_name,
            "dtype": f"mixed_{dtype}" if dtype.endswith("float16") else dtype,
            "trainable": self._is_trainable(relu.call),
            "activity_regularizer": activity_regularizer,
        }

    def _is_trainable(self, call: LayerCall) -> bool:
        """Returns `trainable`, which an operation takes from the preceding layer."""
        for upstream_call in _iter_upstream_calls(call):
            if isinstance(upstream_call.layer, Layer):
                return upstream_call.layer.trainable
        return self._model_graph.model.trainable

    def _reserve_unique_name(self, base_name: str) -> str:
        unique_name = base_name
        suffix = 2
        while unique_name in self._used_layer_names:
            unique_name = f"{base_name}_{suffix}"
            suffix += 1
        self._used_layer_names.add(unique_name)
        return unique_name

    def _is_named_output(self, call: LayerCall) -> bool:
        """Returns whether `call` computes one of several outputs of the model."""
        model_outputs = self._model_graph.graphs_by_container[
            self._model_graph.model
        ].outputs
        return len(model_outputs) > 1 and any(
            output is call.outputs[0] for output in model_outputs
        )


def _iter_upstream_calls(call: LayerCall | None) -> Iterator[LayerCall]:
    """Yields `call`, its producer, the producer of that call, and so on."""
    while call is not None:
        yield call
        call = call.producer


def _infer_channel_axes(call: LayerCall) -> list[int]:
    """Returns the channel axis of the nearest upstream layer, if its size is known."""
    output_shape = call.outputs[0].shape
    channel_axis = -1
    for upstream_call in _iter_upstream_calls(call):
        layer = upstream_call.layer
        if len(upstream_call.outputs[0].shape) != len(output_shape):
            break
        has_channel_axis = (
            isinstance(layer, layers.BatchNormalization)
            or has_column_per_channel(layer)
            or hasattr(layer, "data_format")
        )
        if has_channel_axis:
            channel_axis = get_channel_axis(layer)
            break
    return (
        [channel_axis] if len(output_shape) > 1 and output_shape[channel_axis] else []
    )


def _copy_layer_without_activation(layer: Layer) -> Layer:
    weights_by_name = get_weights_by_name(layer)
    weight_values = {name: weight.numpy() for name, weight in weights_by_name.items()}
    input_shape = layer.get_build_config()["input_shape"]
    return create_resized_layer(
        layer, type(layer), input_shape, weight_values, activation=None
    )


def _can_create_mask(layer: Layer) -> bool:
    return (
        isinstance(layer, layers.Masking)
        or getattr(layer, "mask_zero", False)
        or not has_builtin_method(type(layer), "compute_mask")
    )
