"""`maxout_mlp`, the factory for maxout multilayer perceptrons."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
import numpy as np
from keras import activations, ops

from keras_maxout.constraints import MAX_VALUE_RANGE, MaxNorm, build_within_max_norm
from keras_maxout.index_sets import IndexSets
from keras_maxout.initializers import MaxoutNormal
from keras_maxout.layers import HashedDropout, HashedNoise, Maxout
from keras_maxout.layers.training_marker import TrainingMarker
from keras_maxout.models.functional import Functional
from keras_maxout.models.preset_preprocessing import create_preprocessing
from keras_maxout.models.presets import PAPER, Preset, get_preset
from keras_maxout.models.regularizers import GroupLasso
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import IndexSetsLike, RegularizerLike, Tensor
from keras_maxout.utils.validation import (
    derive_seeds,
    is_auto,
    validate_bool,
    validate_float,
    validate_int,
)

type Auto = Literal["auto"]

# These replace the published regularization, which would bias a regressor.
_REGRESSOR_DEFAULTS = {"input_dropout": 0, "hidden_dropout": 0, "max_norm": None}
# With Keras's default of 0.99, the moving statistics lag behind in a short run.
_BATCH_NORM_MOMENTUM = 0.9


def maxout_mlp(
    input_shape: Sequence[int] = (28, 28),
    hidden_units: Sequence[int] | Auto = "auto",
    output_units: int = 10,
    pieces: int | Sequence[int] | Auto = "auto",
    index_sets: Sequence[IndexSetsLike | None] | None = None,
    input_dropout: float | Auto = "auto",
    hidden_dropout: float | Sequence[float] | Auto = "auto",
    max_norm: float | Auto | None = "auto",
    output_activation: str | Callable[[Tensor], Tensor] | None = "softmax",
    seed: int | None = None,
    *,
    preprocessing: keras.Layer | Sequence[keras.Layer] | Auto | None = "auto",
    batch_norm: bool | Auto = "auto",
    hidden_noise: float | Auto = "auto",
    min_zero: bool = False,
    preset: str | Preset = "paper",
    kernel_regularizer: RegularizerLike | None = "auto",
    input_dtype: str | None = None,
    dtype: keras.DTypePolicy | str | None = None,
    name: str | None = None,
) -> Functional:
    """Returns a built, uncompiled maxout MLP; by default, the published MNIST network.

    An argument that is `"auto"` takes its value from `preset`. The dropout and max-norm
    of `"paper"` would bias a regressor, so a network with one linear output gets none.
    For any other outputs that are not probabilities, `compile` rejects a regression
    loss unless all three are passed.

    Args:
        input_shape: The shape of one example, before `preprocessing`.
        hidden_units: The number of units in each hidden layer.
        output_units: The number of outputs.
        pieces: The number of pieces in a unit: one value, or one for each hidden layer.
        index_sets: For each hidden layer, either sets that replace its units and
            pieces, or `None`.
        input_dropout: The dropout rate of the inputs.
        hidden_dropout: The dropout rate of the hidden units: one value, or one for each
            hidden layer.
        max_norm: The maximum L2 norm of each column of every kernel, or `None` for no
            constraint.
        output_activation: A Keras activation, or `None` for a regressor.
        seed: The random seed for the initial weights, dropout, noise and, with a
            preset, the order of the examples.
        preprocessing: A layer or a list of layers that is applied to the input before
            it is flattened. It is saved and exported with the model. `fit` adapts only
            the preset's own, and only with that do units have receptive fields.
        batch_norm: Whether to add batch normalization after each hidden layer. It has
            no trainable scale or offset, which the next layer would make redundant.
        hidden_noise: The standard deviation, below 1, of the noise that training adds
            to the hidden units, after batch normalization and before dropout.
        min_zero: Whether every set also contains a constant 0. With `pieces=1`, the
            units are ReLUs.
        preset: `"paper"`, `"mnist"`, `"mnist_large"`, `"mnist_augmented"`,
            `"fashion_mnist"` or `"tabular"`.
        kernel_regularizer: A Keras regularizer for every kernel, or `None`.
        input_dtype: The dtype of the input, such as `"uint8"`. Defaults to that of the
            weights.
        dtype: The dtype policy, such as `"mixed_float16"`. Defaults to the global one.
        name: The name of the model.

    Returns:
        A functional `keras.Model` with one input, named `features`.

    Examples:
        >>> maxout_mlp().count_params()
        1233610
    """
    preset = get_preset(preset)
    is_published = preset is PAPER
    input_shape = _validate_int_list("input_shape", input_shape)
    activation = activations.get(output_activation)
    output_units = validate_int("output_units", output_units)
    if output_units == 1 and activation is activations.softmax:
        raise ValueError(
            "A softmax over one unit is always 1. Pass `output_activation='sigmoid'` "
            "for two classes or `None` for a regressor. "
            + format_received(output_units=1)
        )
    arguments: dict[str, Any] = {
        "hidden_units": hidden_units,
        "pieces": pieces,
        "input_dropout": input_dropout,
        "hidden_dropout": hidden_dropout,
        "max_norm": max_norm,
        "batch_norm": batch_norm,
        "hidden_noise": hidden_noise,
    }
    overrides = {key: value for key, value in arguments.items() if not is_auto(value)}
    is_regressor = output_units == 1 and activation is activations.linear
    if is_regressor:
        overrides = {**_REGRESSOR_DEFAULTS, **overrides}
    if not is_auto(kernel_regularizer):
        overrides.update(kernel_regularizer=kernel_regularizer, penalty=0)
    preset = dataclasses.replace(preset, **overrides, shuffle_seed=seed or 0)

    policy = keras.dtype_policies.get(dtype)
    features = keras.Input(
        input_shape, dtype=input_dtype or policy.variable_dtype, name="features"
    )
    if is_auto(preprocessing):
        preprocessing, preset = create_preprocessing(
            preset, input_shape, policy.variable_dtype, seed
        )
    else:
        preset = dataclasses.replace(preset, has_receptive_fields=False)
    x = features
    for layer in _validate_preprocessing(preprocessing):
        x = layer(x)
    if len(x.shape) != 2:
        x = keras.layers.Flatten("channels_last", dtype=policy, name="flatten")(x)
    if not is_published:
        x = TrainingMarker(vars(preset), dtype=policy.variable_dtype, name="marker")(x)
    outputs = _apply_network(
        x, preset, index_sets, min_zero, output_units, activation, policy, seed
    )
    model = Functional(features, outputs, name=name)
    model.dtype_policy = policy
    if is_published and activation not in (activations.softmax, activations.sigmoid):
        model.classifier_defaults = tuple(
            key for key in _REGRESSOR_DEFAULTS if key not in overrides
        )
    return model


def _apply_network(
    x: keras.KerasTensor,
    preset: Preset,
    index_sets: Sequence[IndexSetsLike | None] | None,
    min_zero: bool,
    output_units: int,
    activation: Callable[[Tensor], Tensor],
    policy: keras.DTypePolicy,
    seed: int | None,
) -> keras.KerasTensor:
    """Applies the hidden layers and the output layer to the flat features `x`."""
    index_sets_by_layer = _resolve_hidden_index_sets(
        preset.hidden_units, preset.pieces, index_sets
    )
    hidden_layer_count = len(index_sets_by_layer)
    dropout_rates = _validate_dropout_rates(
        preset.input_dropout, preset.hidden_dropout, hidden_layer_count
    )
    kernel_constraint = None
    if preset.max_norm is not None:
        max_norm = validate_float("max_norm", preset.max_norm, *MAX_VALUE_RANGE)
        kernel_constraint = MaxNorm(max_norm)
    regularizer = preset.kernel_regularizer
    if preset.penalty:
        regularizer = keras.regularizers.L2(preset.penalty)
    batch_norm = validate_bool("batch_norm", preset.batch_norm)
    noise = validate_float("hidden_noise", preset.hidden_noise, minimum=0, below=1)

    # Each kernel, dropout and noise layer has a seed. The noise layers take theirs from
    # the end, so `hidden_noise` does not change the initial weights or dropout masks.
    seeds = derive_seeds(seed, 3 * hidden_layer_count + 2)
    layer_seeds = iter(seeds)
    noise_seeds = reversed(seeds)

    def apply_dropout(x: keras.KerasTensor, index: int) -> keras.KerasTensor:
        # A rate of 0 also consumes a seed, so the rates do not affect later seeds.
        options = {"seed": next(layer_seeds), "name": f"dropout_{index}"}
        if dropout_rates[index] == 0:
            return x
        return HashedDropout(dropout_rates[index], dtype=policy, **options)(x)

    x = apply_dropout(x, 0)
    for index, layer_index_sets in enumerate(index_sets_by_layer, start=1):
        is_sparse = index == 1 and preset.has_sparse_inputs and preset.penalty
        layer = Maxout(
            index_sets=layer_index_sets,
            min_zero=min_zero,
            kernel_initializer=MaxoutNormal(
                layer_index_sets.sizes, min_zero, next(layer_seeds)
            ),
            kernel_regularizer=GroupLasso(preset.penalty) if is_sparse else regularizer,
            kernel_constraint=kernel_constraint,
            dtype=policy,
            name=f"maxout_{index}",
        )
        x = layer(x)
        if batch_norm:
            _scale_kernel(layer, preset.initial_scale)
            x = keras.layers.BatchNormalization(
                momentum=_BATCH_NORM_MOMENTUM,
                center=False,
                scale=False,
                dtype=policy,
                name=f"norm_{index}",
            )(x)
        if noise:
            noise_seed = next(noise_seeds)
            x = HashedNoise(noise, noise_seed, dtype=policy, name=f"noise_{index}")(x)
        x = apply_dropout(x, index)
    output_layer = keras.layers.Dense(
        output_units,
        activation=activation,
        kernel_initializer=keras.initializers.GlorotUniform(next(layer_seeds)),
        kernel_regularizer=regularizer,
        kernel_constraint=kernel_constraint,
        # Under mixed precision, probabilities and targets need full precision.
        dtype=policy.variable_dtype,
        name="output",
    )
    build_within_max_norm(output_layer, x.shape)
    if batch_norm:
        _scale_kernel(output_layer, preset.initial_scale)
    return output_layer(x)


def _scale_kernel(layer: keras.Layer, scale: float) -> None:
    layer.kernel.assign(ops.multiply(layer.kernel, scale))


def _resolve_hidden_index_sets(
    hidden_units: Sequence[int],
    pieces: int | Sequence[int],
    index_sets: Sequence[IndexSetsLike | None] | None,
) -> list[IndexSets]:
    unit_counts = _validate_int_list("hidden_units", hidden_units)
    hidden_layer_count = len(unit_counts)
    piece_counts = _broadcast_to_layers("pieces", pieces, hidden_layer_count)
    custom_index_sets_by_layer = _broadcast_to_layers(
        "index_sets", index_sets, hidden_layer_count
    )
    index_sets_by_layer = []
    for unit_count, piece_count, custom_index_sets in zip(
        unit_counts, piece_counts, custom_index_sets_by_layer, strict=True
    ):
        if custom_index_sets is None:
            index_sets_by_layer.append(IndexSets.strided(unit_count, piece_count))
        else:
            index_sets_by_layer.append(IndexSets(custom_index_sets))
    return index_sets_by_layer


def _validate_dropout_rates(
    input_dropout: float,
    hidden_dropout: float | Sequence[float],
    hidden_layer_count: int,
) -> list[float]:
    """Returns the dropout rate of the input, then that of each hidden layer."""
    dropout_rates = [validate_float("input_dropout", input_dropout, minimum=0, below=1)]
    hidden_dropout_rates = _broadcast_to_layers(
        "hidden_dropout", hidden_dropout, hidden_layer_count
    )
    for rate in hidden_dropout_rates:
        dropout_rates.append(validate_float("hidden_dropout", rate, minimum=0, below=1))
    return dropout_rates


def _validate_preprocessing(preprocessing: object) -> list[keras.Layer]:
    if preprocessing is None:
        return []
    preprocessing_layers = keras.tree.flatten(preprocessing)
    if not all(isinstance(layer, keras.Layer) for layer in preprocessing_layers):
        raise TypeError(
            "`preprocessing` must be a Keras layer or a list of them. "
            + format_received(preprocessing=preprocessing)
        )
    return preprocessing_layers


def _validate_list(argument_name: str, values: object) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Sequence | np.ndarray):
        raise TypeError(
            f"`{argument_name}` must be a list or tuple. "
            + format_received(**{argument_name: values})
        )
    return list(values)


def _validate_int_list(argument_name: str, values: object) -> list[int]:
    value_list = _validate_list(argument_name, values)
    return [validate_int(argument_name, value) for value in value_list]


def _broadcast_to_layers(
    argument_name: str, value: object, hidden_layer_count: int
) -> list[Any]:
    """Returns one value for each hidden layer, repeating a scalar or `None`."""
    if value is None or np.isscalar(value):
        return [value] * hidden_layer_count
    values_by_layer = _validate_list(argument_name, value)
    if len(values_by_layer) != hidden_layer_count:
        raise ValueError(
            f"`{argument_name}` must have one entry for each of the "
            f"{hidden_layer_count} hidden layers, but has {len(values_by_layer)}. "
            + format_received(**{argument_name: value})
        )
    return values_by_layer
