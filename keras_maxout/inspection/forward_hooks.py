"""Running a model on data with a forward hook on its maxout layers."""

from collections.abc import Container

import keras
import numpy as np
from keras import ops

from keras_maxout.inspection.batching import InputData, iter_input_batches
from keras_maxout.layers.hooks import ForwardHook, MaxoutCallRecord, forward_hook
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.layer_tree import flatten_layers
from keras_maxout.utils.types import Tensor
from keras_maxout.utils.validation import validate_int


def run_with_forward_hook(
    model: keras.Layer,
    x: InputData,
    batch_size: int,
    hook: ForwardHook,
    hooked_layers: Container[keras.Layer] | None = None,
) -> None:
    """Runs `model` eagerly on `x` and calls `hook` after each maxout layer.

    Args:
        model: A built model. It runs in inference mode and is not modified.
        x: The inputs, in any format that `piece_usage` accepts.
        batch_size: The number of rows per batch, if `x` consists of arrays.
        hook: Receives the `MaxoutCallRecord` of each call.
        hooked_layers: The maxout layers to call `hook` for, by default all.

    Raises:
        ValueError: If `model` is not built or calls no maxout layer, if `x` has no
            examples, or if a hooked layer does not run eagerly.
    """
    if not model.built:
        raise ValueError(
            f"`model` must be built, but '{model.name}' is not built. Train it first."
        )
    call_count = 0
    enclosing_rnn_by_layer = _find_enclosing_rnns(model)
    # `StatelessScope` discards the state updates of layers called with `training=True`.
    stateless_scope = keras.StatelessScope()

    def dispatch_record(record: MaxoutCallRecord) -> None:
        nonlocal call_count
        call_count += 1
        if hooked_layers is None or record.layer in hooked_layers:
            _require_eager_call(record, enclosing_rnn_by_layer.get(record.layer))
            hook(record)

    for inputs in iter_input_batches(x, validate_int("batch_size", batch_size)):
        context_token = forward_hook.set(dispatch_record)
        try:
            with stateless_scope:
                model(inputs, training=False)
        finally:
            forward_hook.reset(context_token)
        if call_count == 0:
            raise ValueError(
                f"`model` must call a maxout layer, but '{model.name}' has no maxout "
                "layer."
            )
    if call_count == 0:
        raise ValueError(f"`x` contains no examples. {format_received(x=x)}")


def flatten_to_matrix(tensor: Tensor, column_axis: int) -> np.ndarray:
    """Returns `tensor` as a NumPy matrix, with all other axes merged into the rows."""
    array = np.moveaxis(np.asarray(ops.convert_to_numpy(tensor)), column_axis, -1)
    return array.reshape(-1, array.shape[-1])


def _find_enclosing_rnns(model: keras.Layer) -> dict[keras.Layer, keras.layers.RNN]:
    """Returns a dict from each layer inside an RNN with `unroll=False` to that RNN."""
    return {
        sublayer: layer
        for layer in flatten_layers(model)
        if isinstance(layer, keras.layers.RNN) and not layer.unroll
        for sublayer in flatten_layers(layer)
    }


def _require_eager_call(
    record: MaxoutCallRecord, enclosing_rnn: keras.layers.RNN | None
) -> None:
    """Raises `ValueError` unless `record` is one eager evaluation on the data."""
    layer_name = record.layer.name
    # The loop primitive of a backend traces the cell, or calls it one extra time.
    if enclosing_rnn is not None:
        raise ValueError(
            f"Cannot count the wins in layer '{layer_name}': the enclosing RNN "
            f"'{enclosing_rnn.name}' has `unroll=False`. Create it with `unroll=True`."
        )
    try:
        ops.convert_to_numpy(record.h)
    except (TypeError, NotImplementedError) as error:
        raise ValueError(
            f"Cannot count the wins in layer '{layer_name}': its output is a traced "
            "tensor, as under a `RematScope` on JAX or in a compiled function. Create "
            "or load the model with the same weights outside that scope or function."
        ) from error
