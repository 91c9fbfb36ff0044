"""Copying the options and state that the config of a layer does not contain."""

import copy
import tempfile
from typing import Any

import keras
import numpy as np
from keras import Layer, Variable, ops

from keras_maxout.utils.layer_tree import get_sublayers


def copy_base_options(source_layer: Layer, target_layer: Layer) -> None:
    """Copies the `keras.Layer` options that a custom `get_config` can omit."""
    target_layer.name = source_layer.name
    target_layer.autocast = source_layer.autocast
    target_layer.activity_regularizer = source_layer.activity_regularizer
    if target_layer.dtype_policy != source_layer.dtype_policy:
        target_layer.dtype_policy = source_layer.dtype_policy


def copy_base_options_recursively(source_layer: Layer, target_layer: Layer) -> None:
    """Applies `copy_base_options` to a layer and to its sublayers of matching class."""
    copy_base_options(source_layer, target_layer)
    sublayer_pairs = zip(
        get_sublayers(source_layer), get_sublayers(target_layer), strict=False
    )
    for source_sublayer, target_sublayer in sublayer_pairs:
        if type(source_sublayer) is type(target_sublayer):
            copy_base_options_recursively(source_sublayer, target_sublayer)


def copy_weight(
    source_weight: Variable, target_weight: Variable, value: np.ndarray
) -> None:
    """Assigns `value` and the options of `source_weight` to `target_weight`.

    The options are `trainable`, `constraint` and `regularizer`.
    """
    target_weight.assign(value)
    target_weight.trainable = source_weight.trainable
    target_weight.constraint = source_weight.constraint
    target_weight.regularizer = source_weight.regularizer


def copy_saved_state(source_layer: Layer, target_layer: Layer) -> None:
    """Copies the state that a layer saves besides its weights, such as a vocabulary."""
    if type(source_layer).load_own_variables is not Layer.load_own_variables:
        variable_store: dict[str, Any] = {}
        source_layer.save_own_variables(variable_store)
        for name, value in variable_store.items():
            if isinstance(value, Variable) or ops.is_tensor(value):
                variable_store[name] = ops.convert_to_numpy(value)
        target_layer.load_own_variables(variable_store)
    if hasattr(source_layer, "save_assets"):
        with tempfile.TemporaryDirectory() as asset_directory:
            source_layer.save_assets(asset_directory)
            target_layer.load_assets(asset_directory)


def copy_unsaved_state(source_layer: Layer, target_layer: Layer) -> None:
    """Copies public scalar and array attributes, RNN states and seed states.

    Any of these can have changed since `__init__`.
    """
    for attribute_name, value in vars(source_layer).items():
        is_public = not attribute_name.startswith("_")
        if is_public and isinstance(value, int | float | str | np.ndarray):
            setattr(target_layer, attribute_name, copy.copy(value))
    source_states = _get_state_variables(source_layer)
    target_states = _get_state_variables(target_layer)
    for source_state, target_state in zip(source_states, target_states, strict=False):
        target_state.assign(source_state.numpy())


def _get_state_variables(layer: Layer) -> list[Variable]:
    """Returns the variables that are not weights: RNN states and seed states."""
    state_variables = []
    if isinstance(layer, keras.layers.RNN) and layer.stateful:
        state_variables += keras.tree.flatten(layer.states)
    for attribute_value in vars(layer).values():
        if isinstance(attribute_value, keras.random.SeedGenerator):
            state_variables.append(attribute_value.state)
    return state_variables
