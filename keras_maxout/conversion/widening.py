"""Widening the layers before a ReLU from one column per channel to one per piece."""

import dataclasses
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import Layer, layers

from keras_maxout.conversion.relu_detection import ReLUCall
from keras_maxout.graphs import (
    LayerCall,
    ModelGraph,
    apply_constraint,
    can_resize_under_constraint,
    create_resized_layer,
    get_channel_axis,
    get_weights_by_name,
    has_column_per_channel,
    make_column_count_config,
)
from keras_maxout.index_sets import IndexSets
from keras_maxout.layers import Maxout, MaxoutConv1D, MaxoutConv2D
from keras_maxout.layers.activation import compute_relu_pieces
from keras_maxout.layers.index_sets_layer import IndexSetsLayer

_MAXOUT_EQUIVALENTS: dict[type[Layer], type[Layer]] = {
    layers.Dense: Maxout,
    layers.Conv1D: MaxoutConv1D,
    layers.Conv2D: MaxoutConv2D,
}
# Relative to the mean absolute weight of a column: a few float32 rounding errors.
_TIE_BREAKING_NOISE_SCALE = 3e-7


@dataclasses.dataclass
class WidenableBlock:
    """A linear layer and an optional batch normalization, consumed only by ReLUs.

    Attributes:
        linear_layer: A dense or convolution layer with one column per channel.
        batch_norm: The `BatchNormalization` after `linear_layer`, or `None`.
        relus: The ReLUs that consume the block.
        negative_slope: The negative slope of the ReLUs in each channel.
        index_sets: The columns of each channel after widening.
    """

    linear_layer: Layer
    batch_norm: layers.BatchNormalization | None
    relus: list[ReLUCall]
    negative_slope: np.ndarray
    index_sets: IndexSets

    @property
    def has_maxout_equivalent(self) -> bool:
        """Whether the block becomes one maxout layer, and needs no `MaxoutPooling`."""
        return (
            self.batch_norm is None and type(self.linear_layer) in _MAXOUT_EQUIVALENTS
        )

    def create_widened_layers(self) -> dict[Layer, Layer]:
        """Returns the widened replacement of each layer in the block."""
        widened_layers = {self.linear_layer: self._widen_linear_layer()}
        if self.batch_norm is not None:
            widened_layers[self.batch_norm] = self._widen_batch_norm(self.batch_norm)
        return widened_layers

    def can_satisfy_constraints(self) -> bool:
        """Returns whether every widened weight satisfies its constraint."""
        weights = list(self.linear_layer.weights)
        if self.batch_norm is not None:
            weights += self.batch_norm.weights
        return all(
            can_resize_under_constraint(weight, self._make_widening_function(weight))
            for weight in weights
        )

    def _make_widening_function(
        self, weight: keras.Variable
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Returns the function that widens a value of `weight`."""
        if weight.name in ("lora_kernel_a", "alpha"):
            return lambda weight_value: weight_value
        piece_count = self.index_sets.sizes[0]
        channel_by_column = np.argsort(self.index_sets.indices) // piece_count
        # Copies of a column have the same batch statistics as the column. So with batch
        # normalization, only `gamma` and `beta` differ between the pieces of a unit.
        has_batch_norm = self.batch_norm is not None
        if has_batch_norm and weight.name not in ("gamma", "beta"):
            return lambda weight_value: weight_value[..., channel_by_column]
        piece_slopes, _ = compute_relu_pieces(
            self.index_sets, self.negative_slope, distinct_pieces=has_batch_norm
        )
        return lambda weight_value: weight_value[..., channel_by_column] * piece_slopes

    def _widen_weights(self, layer: Layer) -> dict[str, np.ndarray]:
        return {
            weight.name: self._make_widening_function(weight)(weight.numpy())
            for weight in layer.weights
        }

    def _widen_linear_layer(self) -> Layer:
        layer = self.linear_layer
        weight_values = self._widen_weights(layer)
        if self.batch_norm is None and self.index_sets.sizes[0] > 2:
            kernel = get_weights_by_name(layer)["kernel"]
            kernel_value = kernel.numpy()
            weight_values["kernel"] += _generate_tie_breaking_noise(
                kernel_value, self.index_sets
            )
            # If the kernel satisfies its constraint, the noise must not violate it.
            constrained_kernel_value = apply_constraint(kernel, kernel_value)
            if np.allclose(constrained_kernel_value, kernel_value, atol=0):
                weight_values["kernel"] = apply_constraint(
                    kernel, weight_values["kernel"]
                )
        layer_class = type(layer)
        config_overrides = make_column_count_config(layer, self.index_sets.width)
        if self.has_maxout_equivalent:
            layer_class = _MAXOUT_EQUIVALENTS[layer_class]
            # `index_sets` replaces `units` or `filters`, which `None` removes.
            config_overrides = dict.fromkeys(config_overrides, None)
            config_overrides["index_sets"] = self.index_sets.get_config()
        input_shape = layer.get_build_config()["input_shape"]
        return create_resized_layer(
            layer,
            layer_class,
            input_shape,
            weight_values,
            activation=None,
            **config_overrides,
        )

    def _widen_batch_norm(self, batch_norm: layers.BatchNormalization) -> Layer:
        piece_slopes, piece_biases = compute_relu_pieces(
            self.index_sets, self.negative_slope
        )
        # These defaults apply to a layer with `scale=False` or `center=False`.
        weight_values = {"gamma": piece_slopes, "beta": np.zeros_like(piece_biases)}
        weight_values |= self._widen_weights(batch_norm)
        weight_values["beta"] = weight_values["beta"] + piece_biases
        if batch_norm.center:
            weight_values["beta"] = apply_constraint(
                batch_norm.beta, weight_values["beta"]
            )
        input_shape = list(batch_norm.get_build_config()["input_shape"])
        input_shape[batch_norm.axis] = self.index_sets.width
        has_beta = bool(batch_norm.center or piece_biases.any())
        return create_resized_layer(
            batch_norm,
            type(batch_norm),
            input_shape,
            weight_values,
            scale=True,
            center=has_beta,
        )


def find_widenable_block(
    model_graph: ModelGraph,
    layer: keras.Operation,
    relus_by_call: dict[LayerCall, ReLUCall],
    piece_count: int,
) -> WidenableBlock | None:
    """Finds the block that starts at `layer`.

    Args:
        model_graph: The graph of the model.
        layer: Any layer or operation in `model_graph.calls_by_layer`.
        relus_by_call: The convertible ReLUs, from `find_relus`.
        piece_count: The number of pieces per unit.

    Returns:
        The block, or `None` if there is none or if widening it would conflict with a
        tie, constraint, regularizer, `trainable` flag or quantization.
    """
    if isinstance(layer, IndexSetsLayer) or not has_column_per_channel(layer):
        return None
    has_fused_activation = layer.activation is not keras.activations.linear
    batch_norm = None
    if not has_fused_activation:
        batch_norm = _find_exclusive_batch_norm(model_graph, layer)
    block_layers = [layer] if batch_norm is None else [layer, batch_norm]
    if has_fused_activation:
        relus = _get_relus(model_graph.calls_by_layer[layer], relus_by_call)
    else:
        relus = _get_consumer_relus(model_graph, block_layers, relus_by_call)
    if relus is None:
        return None

    negative_slope = _get_common_negative_slope(layer, relus)
    if negative_slope is None or layer.quantization_mode:
        return None
    if any(model_graph.find_tied_layer(block_layer) for block_layer in block_layers):
        return None
    # A trainable PReLU slope must not be folded into frozen weights.
    is_slope_trainable = any(
        getattr(relu.call.layer, "trainable_weights", ()) for relu in relus
    )
    if is_slope_trainable and not block_layers[-1].trainable_weights:
        return None

    is_grouped = getattr(layer, "groups", 1) > 1
    make_index_sets = IndexSets.contiguous if is_grouped else IndexSets.strided
    index_sets = make_index_sets(len(negative_slope), piece_count)
    block = WidenableBlock(layer, batch_norm, relus, negative_slope, index_sets)
    return block if block.can_satisfy_constraints() else None


def _find_exclusive_batch_norm(
    model_graph: ModelGraph, linear_layer: Layer
) -> layers.BatchNormalization | None:
    """Returns the only consumer of `linear_layer`, if it is a batch normalization.

    It must normalize the channel axis, and must have no call on another input.
    """
    consumers = model_graph.get_consumers(linear_layer)
    if consumers[0] is None:
        return None
    next_layer = consumers[0].layer
    is_exclusive_batch_norm = (
        type(next_layer) is layers.BatchNormalization
        and get_channel_axis(next_layer) == get_channel_axis(linear_layer)
        and set(consumers) == set(model_graph.calls_by_layer[next_layer])
    )
    return next_layer if is_exclusive_batch_norm else None


def _get_consumer_relus(
    model_graph: ModelGraph,
    block_layers: list[Layer],
    relus_by_call: dict[LayerCall, ReLUCall],
) -> list[ReLUCall] | None:
    """Returns the ReLUs after `block_layers`, if nothing else uses their outputs."""
    # An activity regularizer would penalize the pieces instead of the channels.
    if any(layer.activity_regularizer for layer in block_layers):
        return None
    relus = _get_relus(model_graph.get_consumers(block_layers[-1]), relus_by_call)
    if relus is None or any(relu.is_fused for relu in relus):
        return None
    return relus


def _get_relus(
    calls: Sequence[LayerCall | None], relus_by_call: dict[LayerCall, ReLUCall]
) -> list[ReLUCall] | None:
    """Returns the ReLU of each call, or `None` unless every call is convertible."""
    relus = [relus_by_call[call] for call in calls if call in relus_by_call]
    return relus if len(relus) == len(calls) else None


def _get_common_negative_slope(
    linear_layer: Layer, relus: list[ReLUCall]
) -> np.ndarray | None:
    """Returns the per-channel negative slope that all `relus` share, or `None`."""
    channel_axis = get_channel_axis(linear_layer)
    if any(relu.slope_axes not in ([], [channel_axis]) for relu in relus):
        return None
    channel_count = linear_layer.kernel.shape[-1]
    negative_slopes = [np.resize(relu.negative_slope, channel_count) for relu in relus]
    if any((slope != negative_slopes[0]).any() for slope in negative_slopes[1:]):
        return None
    return negative_slopes[0]


def _generate_tie_breaking_noise(
    kernel: np.ndarray, index_sets: IndexSets
) -> np.ndarray:
    """Returns noise for the widened `kernel`, so that each duplicate piece can win."""
    input_axes = tuple(range(kernel.ndim - 1))
    noise = np.random.default_rng(0).normal(size=(*kernel.shape, index_sets.sizes[0]))
    # Zero-mean noise favors no piece if all inputs are positive.
    noise -= noise.mean(axis=input_axes)
    mean_magnitudes = np.abs(kernel.astype("float64")).mean(axis=input_axes)
    noise *= _TIE_BREAKING_NOISE_SCALE * mean_magnitudes[:, None]
    return noise.reshape(*kernel.shape[:-1], -1)[..., np.argsort(index_sets.indices)]
