"""Creating and building a layer from the config of another layer.

A *live config* references the layers, weights and callables that `get_config` returns
in serialized form. Deserializing them would require every custom class to be
registered, and would duplicate a layer that the model already contains.
"""

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import Layer, Variable, layers

from keras_maxout.utils.layer_tree import flatten_layers, get_own_weights, get_sublayers

type Config = dict[str, Any]

_KERNEL_LAYER_CLASSES = (layers.Dense, layers.EinsumDense, layers.Conv1D, layers.Conv2D)
# Keras writes these keys to every config, even if `__init__` does not accept them.
_BASE_CONFIG_KEYS = {"name", "trainable", "dtype"}


@dataclasses.dataclass
class _ObjectReference:
    """A config entry for `target`, which `from_config` reads in serialized form."""

    target: Any
    serialized_target: Config


def get_live_config(layer: Layer) -> Config:
    """Returns the config of `layer`, with references in place of serialized objects."""
    try:
        config = layer.get_config()
    except NotImplementedError, TypeError:  # Keras cannot serialize an argument.
        config = _infer_config_from_attributes(layer)
    descendants = flatten_layers(layer)[1:]

    def resolve_sublayer(value: Any) -> Any:
        if not _is_serialized_object(value) or not isinstance(value["config"], dict):
            return value
        matching_layers = [
            descendant
            for descendant in descendants
            if type(descendant).__name__ == value["class_name"]
            and descendant.name == value["config"].get("name")
        ]
        if len(matching_layers) != 1:
            return value
        return _ObjectReference(matching_layers[0], value)

    config = _map_leaves(resolve_sublayer, config)
    for key, value in config.items():
        if _is_serialized_object(value):
            attribute_value = getattr(layer, key, None)
            if callable(attribute_value) or isinstance(attribute_value, Variable):
                config[key] = _ObjectReference(attribute_value, value)
    return config


def map_layers_and_weights(
    function: Callable[[Layer | Variable], Any], config: Config
) -> Config:
    """Returns a live `config` with `function` applied to each layer and weight."""

    def map_leaf(value: Any) -> Any:
        if isinstance(value, _ObjectReference):
            return _ObjectReference(map_leaf(value.target), value.serialized_target)
        return function(value) if isinstance(value, Layer | Variable) else value

    return _map_leaves(map_leaf, config)


def create_layer_from_live_config(
    layer_class: type[Layer], config: Config, original_layer: Layer
) -> Layer:
    """Returns a new `layer_class` from the live `config` of `original_layer`."""
    custom_objects = _collect_custom_objects(original_layer)

    def serialize_reference(value: Any) -> Any:
        if not isinstance(value, _ObjectReference):
            return value
        # Deserializing this stub class returns the referenced object itself.
        stub_name = f"Live{len(custom_objects)}"
        stub = types.SimpleNamespace(from_config=lambda _: value.target)
        custom_objects[stub_name] = stub
        return {
            **value.serialized_target,
            "class_name": stub_name,
            "registered_name": stub_name,
            "module": None,
            "config": {},
            "build_config": None,
        }

    config = _map_leaves(serialize_reference, config)
    init_parameters = inspect.signature(layer_class.__init__).parameters
    accepts_kwargs = any(
        parameter.kind == parameter.VAR_KEYWORD
        for parameter in init_parameters.values()
    )
    if not accepts_kwargs:
        for key in _BASE_CONFIG_KEYS - init_parameters.keys():
            config.pop(key, None)
    with keras.saving.custom_object_scope(custom_objects):
        return layer_class.from_config(config)


def build_in_original_scope(
    original_layer: Layer, new_layer: Layer, build_config: Config | None = None
) -> None:
    """Builds `new_layer` in the name scope of `original_layer`, if that is built.

    The new weights get the paths of the original weights, but not their values.

    Args:
        original_layer: The layer whose path and build config apply.
        new_layer: The layer to build, unless it is already built.
        build_config: Overrides the build config of `original_layer`.
    """
    if not original_layer.built or new_layer.built:
        return
    with contextlib.ExitStack() as exit_stack:
        for scope_name in (original_layer.path or "").split("/")[:-1]:
            exit_stack.enter_context(keras.name_scope(scope_name))
        for layer in flatten_layers(new_layer):
            if type(layer) in _KERNEL_LAYER_CLASSES and not layer.built:
                exit_stack.enter_context(_use_zero_kernel_initializer(layer))
        if not build_config:
            build_config = original_layer.get_build_config() or {}
        new_layer.build_from_config(build_config)


@contextlib.contextmanager
def _use_zero_kernel_initializer(layer: Layer) -> Iterator[None]:
    """Skips the random initializer, which JAX recompiles for each kernel shape."""
    original_initializer = layer.kernel_initializer
    layer.kernel_initializer = lambda shape, dtype: np.zeros(shape, dtype)
    yield
    layer.kernel_initializer = original_initializer


def _collect_custom_objects(root_layer: Layer) -> dict[str, Any]:
    """Returns the non-Keras classes and functions in a layer, by registered name."""
    custom_objects = {}
    for layer in flatten_layers(root_layer):
        functions = filter(inspect.isfunction, vars(layer).values())
        for class_or_function in (type(layer), *functions):
            if not class_or_function.__module__.startswith("keras."):
                registered_name = keras.saving.get_registered_name(class_or_function)
                custom_objects[registered_name] = class_or_function
    return custom_objects


def _infer_config_from_attributes(layer: Layer) -> Config:
    """Returns the arguments of `__init__`, read from the attributes of `layer`."""
    children = [*get_sublayers(layer), *get_own_weights(layer)]
    config = {}
    _self, *init_parameters = inspect.signature(
        type(layer).__init__
    ).parameters.values()
    for parameter in init_parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if hasattr(layer, parameter.name):
            config[parameter.name] = getattr(layer, parameter.name)
        elif parameter.default is parameter.empty and len(children) == 1:
            config[parameter.name] = children.pop()
        else:
            raise ValueError(
                f"Cannot copy layer '{layer.name}': it has no serializable config, and "
                f"no attribute for its `__init__` argument `{parameter.name}`. "
                f"Implement `{type(layer).__name__}.get_config`."
            )
    return config


def _is_serialized_object(value: object) -> bool:
    return isinstance(value, dict) and {"class_name", "config"} <= value.keys()


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Returns the config `value` with `function` applied to each leaf.

    A serialized object is one leaf.
    """
    if isinstance(value, dict) and not _is_serialized_object(value):
        return {key: _map_leaves(function, child) for key, child in value.items()}
    if isinstance(value, list):
        return [_map_leaves(function, child) for child in value]
    if type(value) is tuple:
        return tuple(_map_leaves(function, child) for child in value)
    return function(value)
