"""Converting a trained model to an inference model."""

import collections
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from keras_maxout.layers import Maxout, RandomDistortion
from keras_maxout.layers.training_marker import TrainingMarker
from keras_maxout.utils.layer_tree import flatten_layers

# At inference, these layers and their subclasses return the values of their input.
TRAINING_ONLY_LAYER_CLASSES: tuple[type[keras.Layer], ...] = (
    layers.ActivityRegularization,
    layers.AlphaDropout,
    layers.Dropout,
    layers.GaussianDropout,
    layers.GaussianNoise,
    layers.RandomBrightness,
    layers.RandomContrast,
    layers.RandomFlip,
    layers.RandomRotation,
    layers.RandomTranslation,
    layers.RandomZoom,
    RandomDistortion,
    TrainingMarker,
)


class _BatchNormCall(NamedTuple):
    layer: layers.BatchNormalization
    inputs: KerasTensor


def build_inference_model[ModelT: keras.Model](model: ModelT) -> ModelT:
    """Returns a model with the outputs that `model` has at inference.

    It has no layer of `TRAINING_ONLY_LAYER_CLASSES`. Each batch normalization is folded
    into the next `Maxout` or `Dense`, unless that layer is quantized or computes in a
    lower precision than the input of the normalization has. Those layers are copied
    without their constraints and regularizers. Preprocessing layers are shared.

    Args:
        model: An `ExportableModel`, such as one from `maxout_mlp`. It is not modified.

    Returns:
        An uncompiled model with the class, input, layer names, `classes` and `columns`
        of `model`.
    """
    inference_model = type(model)(*_convert_graph(model), name=model.name)
    inference_model.classes = tuple(model.classes)
    inference_model.columns = tuple(model.columns)
    return inference_model


def _convert_graph(model: keras.Model) -> tuple[Any, Any]:
    """Returns the inputs and outputs of the inference graph of `model`."""
    if isinstance(model, keras.Sequential):
        inputs, outputs = model.inputs[0], model.outputs[0]
    else:
        inputs, outputs = model.input, model.output
    converted_model = keras.models.clone_model(
        # `clone_model` would also copy the optimizer and loss of a compiled model.
        keras.Model(inputs, outputs),
        clone_function=lambda layer: layer,
        call_function=_CallConverter(),
    )
    return converted_model.input, converted_model.output


class _CallConverter:
    """Replays each symbolic call of one graph on the equivalent inference layer."""

    def __init__(self) -> None:
        self._batch_norm_calls_by_output: dict[KerasTensor, _BatchNormCall] = {}
        self._call_counts: collections.Counter[str] = collections.Counter()

    def __call__(self, layer: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        if not args or kwargs.get("training"):
            return layer(*args, **kwargs)
        x, *other_args = args
        if isinstance(layer, TRAINING_ONLY_LAYER_CLASSES):
            # Except for dropout, these layers may also convert integers to floats.
            is_dropout = isinstance(layer, layers.Dropout)
            if not is_dropout and not keras.backend.is_float_dtype(x.dtype):
                return ops.cast(x, layer.compute_dtype)
            return x

        # Each call of a shared layer gets its own copy, which needs a unique name.
        self._call_counts[layer.name] += 1
        name = layer.name
        if self._call_counts[name] > 1:
            name = f"{name}_call_{self._call_counts[name]}"

        if type(layer) is layers.BatchNormalization:
            outputs = _copy_layer(layer, x, name=name)(*args, **kwargs)
            if layer.axis in (-1, x.ndim - 1):
                self._batch_norm_calls_by_output[outputs] = _BatchNormCall(layer, x)
            return outputs
        if type(layer) in (Maxout, layers.Dense):
            batch_norm_call = self._batch_norm_calls_by_output.get(x)
            if batch_norm_call is not None and _can_fold(batch_norm_call, layer):
                # Without a consumer, the batch normalization drops out of the graph.
                batch_norm, x = batch_norm_call
                layer = _copy_kernel_layer(layer, x, name, batch_norm)
            else:
                layer = _copy_kernel_layer(layer, x, name)
        elif _is_convertible_submodel(layer):
            layer = keras.Model(*_convert_graph(layer), name=name)
        return layer(x, *other_args, **kwargs)


def _is_convertible_submodel(layer: keras.Operation) -> bool:
    """Returns whether `layer` is a graph model with a layer to remove or fold."""
    if not isinstance(layer, keras.Model) or not hasattr(layer, "inputs"):
        return False
    has_builtin_call = type(layer).call.__module__.startswith("keras.")
    removable_classes = (*TRAINING_ONLY_LAYER_CLASSES, layers.BatchNormalization)
    return has_builtin_call and any(
        isinstance(sublayer, removable_classes) for sublayer in flatten_layers(layer)
    )


def _can_fold(batch_norm_call: _BatchNormCall, layer: keras.Layer) -> bool:
    # Rounding to half precision before the mean is subtracted could lose every digit.
    lossless_dtypes = (batch_norm_call.inputs.dtype, "float32", "float64")
    return not layer.quantization_mode and layer.compute_dtype in lossless_dtypes


def _copy_kernel_layer(
    layer: keras.Layer,
    inputs: KerasTensor,
    name: str,
    batch_norm: layers.BatchNormalization | None = None,
) -> keras.Layer:
    """Returns a copy of a `Maxout` or `Dense` that applies `batch_norm` first."""
    options: dict[str, Any] = {
        "name": name,
        "kernel_constraint": None,
        "bias_constraint": None,
        "kernel_regularizer": None,
        "bias_regularizer": None,
        "activity_regularizer": None,
    }
    # The config of an unregistered function or initializer cannot be deserialized.
    for option_name in ("activation", "kernel_initializer", "bias_initializer"):
        options[option_name] = getattr(layer, option_name, None)
    if layer.quantization_mode:
        return _copy_layer(layer, inputs, **options)

    # `layer.kernel` includes the low-rank adaptation.
    kernel = _read_weight(layer.kernel)
    bias = _read_weight(layer.bias)
    if batch_norm is not None:
        variance = _read_weight(batch_norm.moving_variance) + batch_norm.epsilon
        scale = _read_weight(batch_norm.gamma, default=1) / np.sqrt(variance)
        mean = _read_weight(batch_norm.moving_mean)
        bias = bias + (_read_weight(batch_norm.beta) - mean * scale) @ kernel
        kernel = scale[:, None] * kernel
    use_bias = layer.use_bias or batch_norm is not None
    weights_by_name = {"kernel": kernel, "bias": bias}
    return _copy_layer(
        layer, inputs, weights_by_name, use_bias=use_bias, lora_rank=None, **options
    )


def _copy_layer(
    layer: keras.Layer,
    inputs: KerasTensor,
    weights_by_name: dict[str, Any] | None = None,
    **config_overrides: Any,
) -> keras.Layer:
    """Returns a built copy of `layer`, by default with the same weight values."""
    if weights_by_name is None:
        # The order of the weights depends on whether LoRA preceded quantization.
        weights_by_name = {weight.name: weight.numpy() for weight in layer.weights}
    new_layer = type(layer).from_config({**layer.get_config(), **config_overrides})
    with keras.name_scope(new_layer.name, caller=new_layer):
        new_layer.build(inputs.shape)
    new_layer.set_weights(
        [weights_by_name[weight.name] for weight in new_layer.weights]
    )
    return new_layer


def _read_weight(weight: keras.Variable | None, default: float = 0) -> np.ndarray:
    if weight is None:
        return np.array(default, "float64")
    return ops.convert_to_numpy(weight).astype("float64")
