"""Rebuilding a model by replaying its calls on copied or replaced layers."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import Layer

from keras_maxout.export import ExportableModel
from keras_maxout.graphs.container_graph import (
    ContainerGraph,
    LayerCall,
    clone_input,
    has_builtin_method,
    trace_container,
)
from keras_maxout.graphs.layer_config import build_in_original_scope
from keras_maxout.graphs.layer_copier import LayerCopier
from keras_maxout.graphs.layer_state import copy_base_options
from keras_maxout.graphs.model_graph import ModelGraph

type LayerOrFunction = Callable[..., Any]
type CallReplacements = Mapping[LayerCall, Sequence[LayerOrFunction]]


def rebuild_model(
    model_graph: ModelGraph, replacements: CallReplacements
) -> keras.Model:
    """Copies a model, with some of its calls replaced.

    Args:
        model_graph: The graph of the model.
        replacements: For each call to replace, the layers or functions to apply in
            sequence. They are not copied. An empty sequence removes the call, so that
            its consumers receive its input.

    Returns:
        An uncompiled model that shares no layer with the original.

    Raises:
        ValueError: If a layer cannot be copied, or if its copy would lose a tie.
    """
    return _ModelRebuilder(model_graph, replacements).rebuild_model()


class _ModelRebuilder:
    """Copies the containers of a model, and delegates other layers to `LayerCopier`."""

    def __init__(
        self, model_graph: ModelGraph, replacement_layers_by_call: CallReplacements
    ) -> None:
        self._model_graph = model_graph
        self._replacement_layers_by_call = replacement_layers_by_call
        self._layer_copier = LayerCopier(model_graph, self._copy_container)

    def rebuild_model(self) -> keras.Model:
        for layer in itertools.chain.from_iterable(
            self._replacement_layers_by_call.values()
        ):
            if isinstance(layer, Layer):
                self._layer_copier.record_trainable_flags(layer)
        new_model = self._layer_copier.get_copy(self._model_graph.model)
        self._layer_copier.restore_trainable_flags(new_model)
        return new_model

    def _get_new_layers(self, call: LayerCall) -> Sequence[LayerOrFunction]:
        if call in self._replacement_layers_by_call:
            return self._replacement_layers_by_call[call]
        return [self._layer_copier.get_copy(call.layer)]

    def _copy_container(self, container: Layer) -> Layer:
        # `graphs_by_container` omits a container that is nested in a custom layer.
        container_graph = self._model_graph.graphs_by_container.get(container)
        if container_graph is None:
            container_graph = trace_container(container)
        if isinstance(container, keras.Function):
            new_container = self._copy_functional_model(container, container_graph)
        else:
            new_container = self._copy_linear_container(container, container_graph)
        copy_base_options(container, new_container)
        build_in_original_scope(container, new_container)
        return new_container

    def _copy_linear_container(self, container: Layer, graph: ContainerGraph) -> Layer:
        """Returns a copy of a Sequential model or a `TimeDistributed`."""
        new_layers = [
            layer for call in graph.calls for layer in self._get_new_layers(call)
        ]
        if isinstance(container, keras.Sequential):
            inputs = [clone_input(x) for x in getattr(container, "inputs", ())]
            model_class = _get_copy_class(container)
            return model_class([*inputs, *new_layers], name=container.name)
        if len(new_layers) == 1:
            wrapped_layer = new_layers[0]
        else:
            wrapped_layer = keras.Sequential(new_layers)
        return type(container)(wrapped_layer, name=container.name)

    def _copy_functional_model(
        self, model: keras.Model, graph: ContainerGraph
    ) -> keras.Model:
        inputs = [clone_input(x) for x in model.inputs]
        outputs = self._replay_calls(graph, inputs)
        new_model = _get_copy_class(model)(
            keras.tree.pack_sequence_as(model.input, inputs),
            keras.tree.pack_sequence_as(model.output, outputs),
            name=model.name,
        )
        if isinstance(model, ExportableModel):
            new_model.classes = model.classes
            new_model.columns = model.columns
        for layer in new_model.layers:
            if isinstance(layer, keras.layers.InputLayer):
                self._layer_copier.record_trainable_flags(layer)
        return new_model

    def _replay_calls(
        self, graph: ContainerGraph, inputs: list[keras.KerasTensor]
    ) -> list[keras.KerasTensor]:
        """Returns the outputs of `graph`, computed from `inputs` by the new layers."""
        tensors_by_original_id = dict(zip(map(id, graph.inputs), inputs, strict=True))

        def map_argument(argument: Any) -> Any:
            if isinstance(argument, keras.Variable):
                return self._layer_copier.get_copy(argument)
            return tensors_by_original_id.get(id(argument), argument)

        for call in graph.calls:
            args, kwargs = keras.tree.map_structure(
                map_argument, (call.args, call.kwargs)
            )
            # A removed call forwards its first argument.
            outputs = keras.tree.flatten((args, kwargs))[:1]
            for layer in self._get_new_layers(call):
                outputs = keras.tree.flatten(layer(*args, **kwargs))
                args, kwargs = outputs, {}
            output_ids = map(id, call.outputs)
            tensors_by_original_id.update(zip(output_ids, outputs, strict=True))
        return [tensors_by_original_id[id(output)] for output in graph.outputs]


def _get_copy_class(model: keras.Model) -> type[keras.Model]:
    """Returns the first class in the MRO of `model` that has a built-in `__init__`."""
    return next(
        model_class
        for model_class in type(model).__mro__
        if issubclass(model_class, keras.Model)
        and has_builtin_method(model_class, "__init__")
    )
