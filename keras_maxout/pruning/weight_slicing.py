"""Creating smaller layers from slices of their weights."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from keras_maxout.graphs import (
    apply_constraint,
    create_resized_layer,
    get_channel_axis,
    get_weights_by_name,
    make_column_count_config,
)
from keras_maxout.index_sets import IndexSets
from keras_maxout.pruning.moments import RunningMoments

# LoRA's first factor has the rows of the kernel, and its second factor the columns.
_WEIGHT_NAMES_WITH_INPUT_ROWS = ("kernel", "lora_kernel_a")


@dataclasses.dataclass
class LayerPruningSpec:
    """The inputs, columns and index sets that one layer keeps after pruning.

    A field that is `None` changes nothing.

    Attributes:
        layer: A layer with a kernel, any maxout layer, or a `BatchNormalization`.
        input_mask: Whether each input channel is kept.
        input_moments: The statistics with which the kernel compensates for the removed
            inputs.
        column_mask: Whether each column of the weights is kept.
        index_sets: The new index sets, which index the kept columns.
    """

    layer: keras.Layer
    input_mask: np.ndarray | None = None
    input_moments: RunningMoments | None = None
    column_mask: np.ndarray | None = None
    index_sets: IndexSets | None = None

    def count_removed_parameters(self) -> int:
        """Returns the number of parameters that pruning removes from the layer."""
        kept_parameter_count = 0
        for weight_name, weight in get_weights_by_name(self.layer).items():
            pruned_shape = list(weight.shape)
            for axis, mask in self._get_masks_by_axis(weight_name).items():
                pruned_shape[axis] = np.count_nonzero(mask)
            kept_parameter_count += math.prod(pruned_shape)
        return self.layer.count_params() - kept_parameter_count

    def create_pruned_layer(self) -> keras.Layer:
        """Returns a new, built layer with the kept inputs, columns and index sets."""
        config_overrides: dict[str, Any] = {}
        if self.index_sets is not None:
            config_overrides = {
                "pieces": None,
                "index_sets": self.index_sets.get_config(),
            }
        elif self.column_mask is not None:
            column_count = int(self.column_mask.sum())
            config_overrides = make_column_count_config(self.layer, column_count)
        input_shape = list(self.layer.get_build_config()["input_shape"])
        if self.input_mask is not None:
            input_shape[get_channel_axis(self.layer)] = int(self.input_mask.sum())
        weight_values = self._compute_weight_values()
        return create_resized_layer(
            self.layer, type(self.layer), input_shape, weight_values, **config_overrides
        )

    def _get_masks_by_axis(self, weight_name: str) -> dict[int, np.ndarray]:
        """Returns the mask of kept indices for each sliced axis of a weight."""
        masks_by_axis = {}
        if isinstance(self.layer, keras.layers.BatchNormalization):
            masks_by_axis[-1] = self.input_mask
        else:
            if weight_name in _WEIGHT_NAMES_WITH_INPUT_ROWS:
                masks_by_axis[-2] = self.input_mask
            if weight_name != "lora_kernel_a":
                masks_by_axis[-1] = self.column_mask
        return {axis: mask for axis, mask in masks_by_axis.items() if mask is not None}

    def _compute_weight_values(self) -> dict[str, np.ndarray]:
        """Returns the value of each weight of the pruned layer, by name.

        The last axis is sliced first. Then the removed inputs are folded into the
        kernel and bias.
        """
        weights_by_name = get_weights_by_name(self.layer)
        weight_values = {}
        for weight_name, weight in weights_by_name.items():
            weight_values[weight_name] = weight.numpy()
            last_axis_mask = self._get_masks_by_axis(weight_name).get(-1)
            if last_axis_mask is not None:
                weight_values[weight_name] = weight_values[weight_name][
                    ..., last_axis_mask
                ]
        if self.input_moments is None or self.input_mask is None:
            return weight_values

        input_means = self.input_moments.means
        original_mean_output = self._compute_mean_output(weight_values, input_means)
        has_bias = "bias" in weight_values
        for weight_name in _WEIGHT_NAMES_WITH_INPUT_ROWS:
            if weight_name in weight_values:
                folded_kernel = self.input_moments.fold_removed_inputs(
                    weight_values[weight_name], self.input_mask, has_bias
                )
                weight_values[weight_name] = apply_constraint(
                    weights_by_name[weight_name], folded_kernel
                )
        if has_bias:
            # The bias is corrected last, so it also offsets the kernel's constraint.
            pruned_mean_output = self._compute_mean_output(
                weight_values, input_means[self.input_mask]
            )
            bias = weight_values["bias"] + (original_mean_output - pruned_mean_output)
            weight_values["bias"] = apply_constraint(weights_by_name["bias"], bias)
        return weight_values

    def _compute_mean_output(
        self, weight_values: dict[str, np.ndarray], input_means: np.ndarray
    ) -> np.ndarray:
        """Returns the product of the mean input and the kernel, without the bias."""
        kernel = weight_values["kernel"].astype("float64")
        if self.layer.lora_enabled:
            lora_scale = self.layer.lora_alpha / self.layer.lora_rank
            lora_kernel_a = weight_values["lora_kernel_a"]
            lora_kernel_b = weight_values["lora_kernel_b"]
            kernel += lora_scale * lora_kernel_a @ lora_kernel_b
        return (input_means @ kernel).reshape(-1, kernel.shape[-1]).sum(axis=0)


class PruningPlan(dict[keras.Layer, LayerPruningSpec]):
    """The spec of each layer to prune. Looking up a new layer adds a no-op spec."""

    def __missing__(self, layer: keras.Layer) -> LayerPruningSpec:
        return self.setdefault(layer, LayerPruningSpec(layer))

    def set_input_masks(
        self, layers: list[keras.Layer], channel_mask: np.ndarray
    ) -> None:
        """Applies `channel_mask` to those `layers` that depend on the channel count."""
        for layer in layers:
            if layer.weights or hasattr(layer, "index_sets"):
                input_shape = layer.get_build_config()["input_shape"]
                # After a `Flatten`, the mask repeats for each pixel.
                input_count = input_shape[get_channel_axis(layer)]
                self[layer].input_mask = np.resize(channel_mask, input_count)
