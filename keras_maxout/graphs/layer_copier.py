"""Copying each layer and weight of a model exactly once, which preserves ties."""

import inspect
from collections.abc import Callable

import keras
from keras import Layer, Operation, Variable

from keras_maxout.graphs.container_graph import is_container, is_graph_model
from keras_maxout.graphs.layer_config import (
    build_in_original_scope,
    create_layer_from_live_config,
    get_live_config,
    map_layers_and_weights,
)
from keras_maxout.graphs.layer_state import (
    copy_base_options_recursively,
    copy_saved_state,
    copy_unsaved_state,
    copy_weight,
)
from keras_maxout.graphs.model_graph import ModelGraph
from keras_maxout.utils.layer_tree import flatten_layers, get_own_weights, get_sublayers


class LayerCopier:
    """Creates and caches one copy of each layer, operation and weight of a model.

    A layer is copied in two steps. `_instantiate_layer` creates it from the config of
    the original. `_build_and_restore_layer` builds it, pairs it and its sublayers and
    weights with their originals, and copies their state.

    Args:
        model_graph: The graph of the model, which identifies tied layers and weights.
        copy_container: Returns the copy of a container, composed of the copies that
            this object returns.
    """

    def __init__(
        self, model_graph: ModelGraph, copy_container: Callable[[Layer], Layer]
    ) -> None:
        self._model_graph = model_graph
        self._copy_container = copy_container
        self._instances_by_original: dict[Layer, Layer] = {}
        self._copies_by_original_id: dict[int, Operation | Variable] = {}
        self._trainable_flags_by_copy_id: dict[int, bool] = {}

    def get_copy(self, component: Operation | Variable) -> Operation | Variable:
        """Returns the copy of a layer, operation or weight, creating it if needed."""
        if id(component) not in self._copies_by_original_id:
            self._create_copy(component)
        return self._copies_by_original_id[id(component)]

    def record_trainable_flags(self, new_layer: Layer) -> None:
        """Records the flags in `new_layer` that `restore_trainable_flags` sets."""
        for component in (*flatten_layers(new_layer), *new_layer.weights):
            self._trainable_flags_by_copy_id[id(component)] = component.trainable

    def restore_trainable_flags(self, model: keras.Model) -> None:
        """Sets every `trainable` flag in `model` to its recorded value.

        The order is top-down, because the setter of a layer overwrites the flags of
        its sublayers and weights.
        """
        for component in (model, *model.weights):
            self._restore_trainable_flag(component)

    def _restore_trainable_flag(self, component: Layer | Variable) -> None:
        component.trainable = self._trainable_flags_by_copy_id.get(
            id(component), component.trainable
        )
        if not isinstance(component, Layer):
            return
        # Unlike `get_sublayers`, the `layers` property can include input layers.
        sublayers = (
            component.layers if is_graph_model(component) else get_sublayers(component)
        )
        for sublayer in sublayers:
            self._restore_trainable_flag(sublayer)

    def _create_copy(self, component: Operation | Variable) -> None:
        owner = self._find_owner(component)
        if owner is not None:
            # Copying the owner also registers a copy of `component`.
            self.get_copy(owner)
        elif is_container(component):
            self._register_copy(component, self._copy_container(component))
        elif isinstance(component, Layer):
            self._build_and_restore_layer(component, self._instantiate_layer(component))
        elif isinstance(component, Variable):
            new_weight = Variable(
                component.numpy(), dtype=component.dtype, name=component.name
            )
            self._register_copy(component, new_weight)
        else:
            new_operation = type(component).from_config(component.get_config())
            self._copies_by_original_id[id(component)] = new_operation

    def _find_owner(self, component: Operation | Variable) -> Layer | None:
        """Returns the layer that creates `component` instead of receiving it."""
        for parent in self._model_graph.get_parents(component):
            if is_container(parent):
                owner = self._find_owner(parent)
                if owner is not None:
                    return owner
            elif not _is_config_argument(component, parent):
                return parent
        return None

    def _instantiate_layer(self, original_layer: Layer) -> Layer:
        """Returns the cached or new copy of `original_layer`, without building it."""
        if original_layer in self._instances_by_original:
            return self._instances_by_original[original_layer]
        if type(original_layer) is keras.layers.Lambda:
            new_layer = self._instantiate_lambda_layer(original_layer)
        else:
            config = get_live_config(original_layer)
            config = map_layers_and_weights(self._copy_config_argument, config)
            try:
                new_layer = create_layer_from_live_config(
                    type(original_layer), config, original_layer
                )
            except (AttributeError, TypeError, ValueError) as error:
                reason = f"`from_config` failed ({error})"
                raise _make_copy_error(original_layer, reason) from error
        return self._instances_by_original.setdefault(original_layer, new_layer)

    def _copy_config_argument(self, argument: Layer | Variable) -> Layer | Variable:
        is_shared = len(self._model_graph.get_dependents(argument)) > 1
        # The parent layer expects to build an unshared sublayer, so leave it unbuilt.
        if isinstance(argument, Layer) and not is_shared and not is_container(argument):
            return self._instantiate_layer(argument)
        return self.get_copy(argument)

    def _instantiate_lambda_layer(self, original_layer: keras.layers.Lambda) -> Layer:
        # The copy reuses the function, which would lose its globals if serialized.
        captured_values = keras.tree.flatten(original_layer.arguments)
        if inspect.isfunction(original_layer.function):
            closure_variables = inspect.getclosurevars(original_layer.function)
            captured_values += [
                *closure_variables.nonlocals.values(),
                *closure_variables.globals.values(),
            ]
        for value in captured_values:
            if self._model_graph.get_dependents(value):
                raise ValueError(
                    f"Cannot copy Lambda layer '{original_layer.name}': the copy would "
                    f"stay tied to '{value.name}' of the original model. Use a custom "
                    "layer that receives it as an `__init__` argument."
                )
        output_shape = original_layer.get_config().get("output_shape")
        if isinstance(output_shape, dict):  # A serialized function.
            output_shape = original_layer.compute_output_shape
        return keras.layers.Lambda(
            original_layer.function,
            output_shape=output_shape,
            mask=original_layer.mask,
            arguments=original_layer.arguments,
        )

    def _build_and_restore_layer(self, original_layer: Layer, new_layer: Layer) -> None:
        if not self._register_copy(original_layer, new_layer):
            return
        # Sublayers that `__init__` created need their options before they are built.
        copy_base_options_recursively(original_layer, new_layer)
        # A layer that does not override `build` is built after its sublayers.
        if type(new_layer).build is not Layer.build:
            build_in_original_scope(original_layer, new_layer)
        sublayer_pairs = _pair_children(
            original_layer, get_sublayers(original_layer), get_sublayers(new_layer)
        )
        for original_sublayer, new_sublayer in sublayer_pairs:
            self._build_and_restore_layer(original_sublayer, new_sublayer)
        build_in_original_scope(original_layer, new_layer)
        has_lora = getattr(original_layer, "lora_enabled", False)
        if has_lora and not new_layer.lora_enabled:
            new_layer.enable_lora(original_layer.lora_rank, original_layer.lora_alpha)
        copy_saved_state(original_layer, new_layer)
        weight_pairs = _pair_children(
            original_layer, get_own_weights(original_layer), get_own_weights(new_layer)
        )
        for original_weight, new_weight in weight_pairs:
            self._register_copy(original_weight, new_weight)
        copy_unsaved_state(original_layer, new_layer)

    def _register_copy(
        self, component: Layer | Variable, component_copy: Layer | Variable
    ) -> bool:
        """Registers `component_copy`, and returns whether it was not yet registered."""
        if self._copies_by_original_id.get(id(component)) is component_copy:
            return False
        if id(component) in self._copies_by_original_id or component_copy is component:
            raise ValueError(
                f"Cannot copy '{component.name}': it is tied to a layer whose config "
                "omits it, so the copy would lose the tie. Pass it to `__init__` of "
                "that layer, and return it from `get_config`."
            )
        self._copies_by_original_id[id(component)] = component_copy
        self._trainable_flags_by_copy_id[id(component_copy)] = component.trainable
        if isinstance(component, Variable):
            copy_weight(component, component_copy, component.numpy())
        return True


def _is_config_argument(component: Layer | Variable, layer: Layer) -> bool:
    config_arguments: list[Layer | Variable] = []
    map_layers_and_weights(config_arguments.append, get_live_config(layer))
    return any(argument is component for argument in config_arguments)


def _pair_children[Child: Layer | Variable](
    parent: Layer, original_children: list[Child], new_children: list[Child]
) -> list[tuple[Child, Child]]:
    """Returns each sublayer or weight of `parent`, paired with its copy.

    They are paired by name if the names are unique and match, and otherwise by index.
    """
    new_children_by_name = {child.name: child for child in new_children}
    original_names = [child.name for child in original_children]
    has_same_names = sorted(new_children_by_name) == sorted(original_names)
    if has_same_names and len(original_children) == len(new_children):
        new_children = [new_children_by_name[name] for name in original_names]
    expected_signatures = [_get_type_signature(child) for child in original_children]
    actual_signatures = [_get_type_signature(child) for child in new_children]
    if actual_signatures != expected_signatures:
        reason = (
            f"it contains {expected_signatures}, but its config creates "
            f"{actual_signatures}"
        )
        raise _make_copy_error(parent, reason)
    return list(zip(original_children, new_children, strict=True))


def _get_type_signature(child: Layer | Variable) -> object:
    """Returns the shape and dtype of a weight, or the class of a layer."""
    if isinstance(child, Variable):
        return tuple(child.shape), child.dtype
    return type(child)


def _make_copy_error(layer: Layer, reason: str) -> ValueError:
    return ValueError(
        f"Cannot copy layer '{layer.name}': {reason}. "
        f"`{type(layer).__name__}.get_config` must return every `__init__` argument, "
        "including tied layers and weights, and the layer must create its own weights "
        "in `__init__` or `build`."
    )
