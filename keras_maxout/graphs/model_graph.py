"""An index of the layer calls and the tied weights of a whole model."""

from collections import defaultdict

import keras
from keras import Layer, Operation, Variable

from keras_maxout.graphs.container_graph import (
    ContainerGraph,
    LayerCall,
    is_container,
    is_graph_model,
    trace_container,
)
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.layer_tree import flatten_layers, get_own_weights, get_sublayers


class ModelGraph:
    """The layer calls of a model and of the containers nested in it.

    Args:
        model: A built Sequential or functional model.

    Attributes:
        model: The model.
        graphs_by_container: The graph of each container, including `model`.
        calls_by_layer: The calls of each layer and operation in `graphs_by_container`.

    Raises:
        ValueError: If `model` is not built, or is neither Sequential nor functional.
    """

    def __init__(self, model: keras.Model) -> None:
        if not is_graph_model(model) or not model.built:
            raise ValueError(
                "`model` must be a built Sequential or functional model. "
                + format_received(model=model)
            )
        self.model = model
        self.graphs_by_container: dict[Layer, ContainerGraph] = {}
        self.calls_by_layer: dict[Operation, list[LayerCall]] = {}
        # The keys are the `id` of a layer or weight, because weights are not hashable.
        self._dependents_by_id: dict[int, list[Operation]] = defaultdict(list)
        self._parents_by_id: dict[int, list[Layer]] = defaultdict(list)
        self._index_container(model)

    def get_consumers(self, layer: Operation) -> list[LayerCall | None]:
        """Returns the consumers of all calls of `layer`."""
        return [
            consumer
            for call in self.calls_by_layer[layer]
            for consumer in call.consumers
        ]

    def get_parents(self, component: Layer | Variable) -> list[Layer]:
        """Returns the direct parents of a layer or weight, except traced containers."""
        return self._parents_by_id.get(id(component), [])

    def get_dependents(self, component: Layer | Variable) -> list[Operation]:
        """Returns the called layers that are, contain or receive `component`."""
        return self._dependents_by_id.get(id(component), [])

    def find_tied_layer(self, layer: Layer) -> Operation | None:
        """Returns another layer or operation that uses `layer` or its weights."""
        for component in (layer, *layer.weights):
            for dependent in self.get_dependents(component):
                if dependent is not layer:
                    return dependent
        return None

    def _index_container(self, container: Layer) -> None:
        self.graphs_by_container[container] = trace_container(container)
        for call in self.graphs_by_container[container].calls:
            layer = call.layer
            if layer not in self.calls_by_layer:
                self.calls_by_layer[layer] = []
                if is_container(layer):
                    self._index_container(layer)
                elif isinstance(layer, Layer):
                    self._index_sublayers_and_weights(layer)
            self.calls_by_layer[layer].append(call)
            for argument in call.inputs:
                if isinstance(argument, Variable):
                    self._dependents_by_id[id(argument)].append(layer)

    def _index_sublayers_and_weights(self, layer: Layer) -> None:
        subtree_layers = flatten_layers(layer)
        for component in (*subtree_layers, *layer.weights):
            self._dependents_by_id[id(component)].append(layer)
        for parent in subtree_layers:
            for child in (*get_sublayers(parent), *get_own_weights(parent)):
                self._parents_by_id[id(child)].append(parent)
