"""Creating a variant of a layer whose weights have different shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import Layer, Variable, ops

from keras_maxout.graphs.layer_config import (
    build_in_original_scope,
    create_layer_from_live_config,
    get_live_config,
)
from keras_maxout.graphs.layer_state import copy_base_options, copy_weight

# A value satisfies a constraint if applying it changes the value by at most the larger
# of these two tolerances, relative to the largest absolute entry.
_MIN_RELATIVE_TOLERANCE = 1e-5
_TOLERANCE_IN_EPSILONS = 4


def get_weights_by_name(layer: Layer) -> dict[str, Variable]:
    """Returns the weights of a built-in or maxout layer, by names such as `kernel`."""
    return {weight.name: weight for weight in layer.weights}


def create_resized_layer(
    original_layer: Layer,
    layer_class: type[Layer],
    input_shape: Sequence[int | None],
    weight_values_by_name: dict[str, np.ndarray],
    **config_overrides: Any,
) -> Layer:
    """Creates a layer with new weights and the config of `original_layer`.

    Args:
        original_layer: The built layer to copy: a built-in or a maxout layer.
        layer_class: The class of the new layer.
        input_shape: The shape to build the new layer for.
        weight_values_by_name: The value of each weight of the new layer, by name.
        **config_overrides: Entries to set in the config. `None` removes an entry.

    Returns:
        The new layer, built, with the base options of `original_layer`. An initializer
        that may depend on the weight shape is replaced by the default of `layer_class`.
    """
    config = {}
    for key, value in (get_live_config(original_layer) | config_overrides).items():
        if key in config_overrides and value is None:
            continue
        is_initializer = key.endswith("_initializer")
        if is_initializer and not _is_shape_agnostic(getattr(original_layer, key)):
            continue
        config[key] = value
    new_layer = create_layer_from_live_config(layer_class, config, original_layer)
    copy_base_options(original_layer, new_layer)
    build_config = {"input_shape": tuple(input_shape)}
    build_in_original_scope(original_layer, new_layer, build_config)
    original_weights_by_name = get_weights_by_name(original_layer)
    for name, weight in get_weights_by_name(new_layer).items():
        copy_weight(
            original_weights_by_name.get(name, weight),
            weight,
            weight_values_by_name[name],
        )
    return new_layer


def apply_constraint(weight: Variable, value: np.ndarray) -> np.ndarray:
    """Returns `value` after the constraint of `weight`, if it has one."""
    if weight.constraint is None:
        return value
    tensor = ops.convert_to_tensor(value.astype(weight.dtype), weight.dtype)
    return ops.convert_to_numpy(weight.constraint(tensor))


def can_resize_under_constraint(
    weight: Variable, resize_value: Callable[[np.ndarray], np.ndarray]
) -> bool:
    """Returns whether `resize_value` preserves the constraint of `weight`."""
    if weight.constraint is None:
        return True
    try:
        resized_value = resize_value(apply_constraint(weight, weight.numpy()))
        constrained_value = apply_constraint(weight, resized_value)
    except Exception:  # A fixed-shape constraint raises a backend-specific error.
        return False
    if constrained_value.shape != resized_value.shape:
        return False
    machine_epsilon = float(np.spacing(np.ones((), weight.dtype)))
    relative_tolerance = max(
        _MIN_RELATIVE_TOLERANCE, _TOLERANCE_IN_EPSILONS * machine_epsilon
    )
    max_error = np.abs(constrained_value - resized_value).max()
    return bool(max_error <= relative_tolerance * np.abs(resized_value).max())


def _is_shape_agnostic(initializer: keras.Initializer) -> bool:
    """Returns whether `initializer` is built-in and holds no array."""
    is_constant = isinstance(initializer, keras.initializers.Constant)
    if is_constant and np.ndim(initializer.value) > 0:
        return False
    return type(initializer).__module__.startswith("keras.")
