"""Detecting ReLUs that are written as a layer, an operation or an `activation`."""

import dataclasses
from typing import Any

import keras
import numpy as np
from keras import Operation, layers

from keras_maxout.graphs import LayerCall, ModelGraph, is_container
from keras_maxout.utils.layer_tree import flatten_layers

# These layers apply their `activation` exactly once, as their last step.
_FUSED_ACTIVATION_CLASSES = (
    layers.Dense,
    layers.EinsumDense,
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv3D,
    layers.Conv1DTranspose,
    layers.Conv2DTranspose,
    layers.Conv3DTranspose,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
    layers.SeparableConv1D,
    layers.SeparableConv2D,
)
# Activations are recognized by name only if they come from one of these libraries.
_DEFAULT_LEAKY_SLOPE_BY_LIBRARY = {
    "keras": 0.2,
    "tensorflow": 0.2,
    "jax": 0.01,
    "torch": 0.01,
}
_NON_PIECEWISE_LINEAR_ACTIVATIONS = {
    "celu",
    "elu",
    "gelu",
    "hardsilu",
    "mish",
    "selu",
    "silu",
    "softplus",
}


@dataclasses.dataclass
class ReLUCall:
    """A layer call whose last step is `max(negative_slope * z, z)`.

    Attributes:
        call: The layer call.
        negative_slope: An array that broadcasts to the shape of one example.
    """

    call: LayerCall
    negative_slope: np.ndarray

    @property
    def is_fused(self) -> bool:
        """Whether the ReLU is the `activation` of a dense or convolution layer."""
        return type(self.call.layer) in _FUSED_ACTIVATION_CLASSES

    @property
    def slope_axes(self) -> list[int]:
        """The output axes along which `negative_slope` varies, with -1 for the last."""
        last_axis = self.negative_slope.ndim
        return [
            -1 if axis == last_axis else axis
            # Axis 0 of the output is the batch axis, which the slope lacks.
            for axis, size in enumerate(self.negative_slope.shape, start=1)
            if size > 1
        ]


def find_relus(
    model_graph: ModelGraph,
) -> tuple[dict[LayerCall, ReLUCall], dict[Operation, str]]:
    """Finds the ReLUs of a model that have an exact maxout equivalent.

    Args:
        model_graph: The graph of the model.

    Returns:
        The convertible ReLUs by call, and the reason for skipping each other layer
        that has a ReLU or a similar activation.
    """
    relus_by_call = {}
    skip_reasons_by_layer = {}
    for layer, calls in model_graph.calls_by_layer.items():
        is_fused = type(layer) in _FUSED_ACTIVATION_CLASSES
        slope_or_skip_reason = _analyze_activation(
            layer.activation if is_fused else layer
        )
        if slope_or_skip_reason is None:
            if not is_container(layer) and _has_nested_relu(layer):
                skip_reasons_by_layer[layer] = "nested in a recurrent or custom layer"
        elif isinstance(slope_or_skip_reason, str):
            skip_reasons_by_layer[layer] = slope_or_skip_reason
        elif _has_tied_weights(model_graph, layer):
            skip_reasons_by_layer[layer] = "weights are tied to another layer"
        elif not all(_is_dense_float_tensor(call.outputs[0]) for call in calls):
            skip_reasons_by_layer[layer] = (
                "applied to a sparse, ragged or integer tensor"
            )
        else:
            for call in calls:
                relus_by_call[call] = ReLUCall(call, slope_or_skip_reason)
    return relus_by_call, skip_reasons_by_layer


def _analyze_activation(activation: Any) -> np.ndarray | str | None:
    """Classifies a layer, an operation or a function.

    Returns:
        The negative slope `a` if `activation` computes `max(a * z, z)`, the reason for
        skipping it if it is another variant of ReLU, and otherwise `None`.
    """
    if type(activation) is layers.Activation:
        return _analyze_activation(activation.activation)
    module_name = getattr(activation, "__module__", None) or ""
    library_name = module_name.split(".")[0]
    if library_name not in _DEFAULT_LEAKY_SLOPE_BY_LIBRARY:
        return None
    display_name = getattr(activation, "__name__", type(activation).__name__).lower()
    normalized_name = display_name.replace("_", "")
    if normalized_name in _NON_PIECEWISE_LINEAR_ACTIVATIONS:
        return f"{display_name} is not piecewise linear"
    has_max_value = getattr(activation, "max_value", None) is not None
    if normalized_name == "relu6" or (has_max_value and "relu" in normalized_name):
        return "clipped at a maximum value, so not convex"
    if normalized_name == "prelu":
        if not activation.built:
            return "PReLU is not built; call the model on data first"
        negative_slope = activation.alpha.numpy()
    elif normalized_name == "relu":
        negative_slope = getattr(activation, "negative_slope", 0)
    elif normalized_name == "leakyrelu":
        default_slope = _DEFAULT_LEAKY_SLOPE_BY_LIBRARY[library_name]
        negative_slope = getattr(activation, "negative_slope", default_slope)
    else:
        return None
    if getattr(activation, "threshold", 0):
        return "discontinuous at its `threshold`, so not convex"
    if np.any(np.greater(negative_slope, 1)):
        return "negative slope is greater than 1, so not convex"
    return np.asarray(negative_slope, "float64")


def _has_nested_relu(layer: Operation) -> bool:
    """Returns whether `layer` or one of its descendants uses a variant of ReLU."""
    if not isinstance(layer, keras.Layer):
        return False
    operations = []
    for sublayer in flatten_layers(layer):
        operations += [sublayer, *getattr(sublayer, "operations", ())]
    for operation in operations:
        activation = getattr(operation, "activation", None)
        lambda_function = getattr(operation, "function", None)
        for candidate in (operation, activation, lambda_function):
            if _analyze_activation(candidate) is not None:
                return True
    return False


def _has_tied_weights(model_graph: ModelGraph, layer: Operation) -> bool:
    if not getattr(layer, "weights", None):
        return False
    return model_graph.find_tied_layer(layer) is not None


def _is_dense_float_tensor(x: keras.KerasTensor) -> bool:
    return keras.backend.is_float_dtype(x.dtype) and not x.sparse and not x.ragged
