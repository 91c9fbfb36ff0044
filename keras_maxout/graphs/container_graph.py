"""Tracing the layer calls of one container.

A *container* is a layer whose sublayers can be replaced: a Sequential model, a
functional model or a `TimeDistributed`.
"""

import dataclasses
import inspect
from typing import Any, override

import keras
from keras import KerasTensor, Layer, Operation


@dataclasses.dataclass(eq=False)
class LayerCall:
    """One symbolic call `outputs = layer(*args, **kwargs)`.

    Attributes:
        layer: A layer, or an operation such as the `+` of two tensors.
        args: The positional arguments.
        kwargs: The keyword arguments.
        outputs: The output tensors, flattened.
        consumers: One entry for each use of an output: the call that receives it, or
            `None` if it is an output of the container.
        producer: The call in the same container that computes the first input, if any.
    """

    layer: Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[KerasTensor]
    consumers: list[LayerCall | None] = dataclasses.field(default_factory=list)
    producer: LayerCall | None = None

    @property
    def inputs(self) -> list[Any]:
        """The positional and keyword arguments, flattened."""
        return keras.tree.flatten((self.args, self.kwargs))


@dataclasses.dataclass
class ContainerGraph:
    """The graph of one container, in which a nested container is a single call.

    Attributes:
        inputs: The input tensors, flattened.
        calls: The calls in topological order. Construction sets their `consumers` and
            `producer`.
        outputs: The output tensors, flattened.
    """

    inputs: list[KerasTensor]
    calls: list[LayerCall]
    outputs: list[KerasTensor]

    def __post_init__(self) -> None:
        producer_by_tensor_id = {
            id(tensor): call for call in self.calls for tensor in call.outputs
        }
        for call in self.calls:
            for tensor in call.inputs:
                if id(tensor) in producer_by_tensor_id:
                    producer = producer_by_tensor_id[id(tensor)]
                    producer.consumers.append(call)
                    if call.producer is None:
                        call.producer = producer
        for tensor in self.outputs:
            if id(tensor) in producer_by_tensor_id:
                producer_by_tensor_id[id(tensor)].consumers.append(None)


def is_graph_model(layer: Operation) -> bool:
    """Returns whether `layer` is Sequential or functional, with a built-in `call`."""
    return (
        isinstance(layer, keras.Sequential | keras.Function)
        and isinstance(layer, keras.Model)
        and has_builtin_method(type(layer), "call")
    )


def is_container(layer: Operation) -> bool:
    """Returns whether the sublayers of `layer` can be replaced."""
    return is_graph_model(layer) or type(layer) is keras.layers.TimeDistributed


def has_builtin_method(layer_class: type[Layer], method_name: str) -> bool:
    """Returns whether Keras, not a custom subclass, implements `method_name`."""
    method = inspect.unwrap(getattr(layer_class, method_name))
    return method.__module__.startswith("keras.")


def trace_container(container: Layer) -> ContainerGraph:
    """Returns the graph of `container`, without modifying it."""
    if isinstance(container, keras.Function):
        return _trace_functional_model(container)
    if hasattr(container, "inputs"):
        return _trace_sequential_model(container)
    if is_graph_model(container):
        # A Sequential model whose shapes Keras has not inferred.
        return _create_linear_graph(container.layers)
    return _trace_time_distributed_layer(container)


def clone_input(model_input: KerasTensor) -> KerasTensor:
    """Returns a new model input with all the options of `model_input`."""
    (original_layer,) = keras.Function(model_input, model_input).operations
    format_options = {"sparse": model_input.sparse, "ragged": model_input.ragged}
    new_tensor = KerasTensor(
        model_input.shape, model_input.dtype, name=model_input.name, **format_options
    )
    new_layer = keras.layers.InputLayer(
        input_tensor=new_tensor,
        name=original_layer.name,
        optional=original_layer.optional,
        **format_options,
    )
    new_layer.trainable = original_layer.trainable
    return new_layer.output


def _trace_functional_model(model: keras.Model) -> ContainerGraph:
    """Returns the graph of `model`, from the calls that `clone_model` makes.

    `clone_model` is the only public graph traversal in Keras.
    """
    calls = []

    def record_call(layer: Operation, *args: Any, **kwargs: Any) -> Any:
        outputs = _OutputSpecProxy(layer)(*args, **kwargs)
        calls.append(LayerCall(layer, args, kwargs, keras.tree.flatten(outputs)))
        return outputs

    cloned_model = keras.models.clone_model(
        # Cloning a compiled model would require registered losses and metrics.
        keras.Model(model.input, model.output),
        input_tensors=keras.tree.map_structure(clone_input, model.input),
        clone_function=lambda layer: layer,
        call_function=record_call,
    )
    return ContainerGraph(cloned_model.inputs, calls, cloned_model.outputs)


def _trace_sequential_model(model: keras.Sequential) -> ContainerGraph:
    calls = []
    model_input = clone_input(model.inputs[0])
    x = model_input
    for layer in model.layers:
        y = _OutputSpecProxy(layer)(x)
        calls.append(LayerCall(layer, (x,), {}, keras.tree.flatten(y)))
        x = y
    return ContainerGraph([model_input], calls, keras.tree.flatten(x))


def _trace_time_distributed_layer(
    wrapper: keras.layers.TimeDistributed,
) -> ContainerGraph:
    if not wrapper.built:
        return _create_linear_graph([wrapper.layer])
    input_shape = wrapper.get_build_config()["input_shape"]
    batch_size, _timesteps, *timestep_shape = wrapper.compute_output_shape(input_shape)
    timestep_output = KerasTensor(
        (batch_size, *timestep_shape), wrapper.layer.compute_dtype
    )
    return _create_linear_graph([wrapper.layer], timestep_output)


def _create_linear_graph(
    layers: list[Layer], output_tensor: KerasTensor | None = None
) -> ContainerGraph:
    """Returns a linear graph of placeholder tensors, except for `output_tensor`."""
    tensors = [KerasTensor(()) for _ in range(len(layers) + 1)]
    if output_tensor is not None:
        tensors[-1] = output_tensor
    calls = [
        LayerCall(layer, (tensors[index],), {}, [tensors[index + 1]])
        for index, layer in enumerate(layers)
    ]
    return ContainerGraph([tensors[0]], calls, [tensors[-1]])


class _OutputSpecProxy(Operation):
    """Computes the symbolic outputs of `layer` without adding an inbound node."""

    def __init__(self, layer: Operation) -> None:
        super().__init__()
        self.layer = layer

    @override
    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # `Layer.__call__` always accepts `training`, but not every `call` does.
        if "training" not in inspect.signature(self.layer.call).parameters:
            kwargs.pop("training", None)
        return self.layer.compute_output_spec(*args, **kwargs)
