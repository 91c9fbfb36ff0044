"""Converting a ReLU network to a maxout network with the same outputs.

`relu_detection` finds the ReLUs, `widening` adds the pieces to the preceding layers
where possible, and `replacement` creates the layers that replace each ReLU.
"""

import collections

import keras

from keras_maxout.conversion.relu_detection import find_relus
from keras_maxout.conversion.replacement import ReLUReplacer
from keras_maxout.conversion.widening import find_widenable_block
from keras_maxout.graphs import ModelGraph, rebuild_model
from keras_maxout.utils.validation import validate_int

_MAX_LISTED_LAYER_COUNT = 3


def from_relu(model: keras.Model, pieces: int = 2, verbose: bool = True) -> keras.Model:
    """Copies `model`, replacing its ReLUs with equivalent maxout units.

    A leaky ReLU is `max(slope * z, z)`, so the copy has the same outputs, also in
    training mode. A `Dense`, `EinsumDense`, `Conv1D` or `Conv2D` whose only consumer
    is a ReLU, directly or through a `BatchNormalization`, is widened to one column per
    piece. Any other convex ReLU becomes a `MaxoutActivation`.

    Args:
        model: A built Sequential or functional model. It is not modified.
        pieces: The number of pieces per unit, at least 2. Additional pieces are copies
            of the first two, perturbed by a few rounding errors so that each wins on
            some inputs.
        verbose: Whether to print the number of converted ReLUs, the skipped layers
            with the reasons, and the parameter count before and after.

    Returns:
        An uncompiled model that shares no layer or weight with `model`.

    Raises:
        TypeError: If `pieces` is not an integer.
        ValueError: If `pieces` is less than 2, if `model` is not a built Sequential or
            functional model, or if one of its layers cannot be copied.
    """
    pieces = validate_int("pieces", pieces, minimum=2)
    model_graph = ModelGraph(model)
    relus_by_call, skip_reasons_by_layer = find_relus(model_graph)
    replacer = ReLUReplacer(model_graph, pieces)
    remaining_relus = dict(relus_by_call)
    for layer in model_graph.calls_by_layer:
        block = find_widenable_block(model_graph, layer, relus_by_call, pieces)
        if block is not None:
            replacer.widen_block(block)
            for relu in block.relus:
                del remaining_relus[relu.call]
    for relu in remaining_relus.values():
        replacer.replace_relu_with_activation(relu)
    converted_model = rebuild_model(model_graph, replacer.replacement_layers_by_call)
    if verbose:
        print(
            _format_conversion_counts(len(relus_by_call), len(remaining_relus)),
            *_format_skipped_layers(skip_reasons_by_layer),
            _format_parameter_counts(model, converted_model),
            sep="\n",
        )
    return converted_model


def _format_conversion_counts(relu_count: int, activation_count: int) -> str:
    noun = "ReLU" if relu_count == 1 else "ReLUs"
    return (
        f"Converted {relu_count} {noun}: {relu_count - activation_count} by widening, "
        f"{activation_count} to MaxoutActivation"
    )


def _format_skipped_layers(
    skip_reasons_by_layer: dict[keras.Operation, str],
) -> list[str]:
    """Returns one line for each distinct reason."""
    layer_names_by_reason = collections.defaultdict(list)
    for layer, reason in skip_reasons_by_layer.items():
        layer_names_by_reason[reason].append(layer.name)
    lines = []
    for reason, layer_names in layer_names_by_reason.items():
        listed_names = layer_names[:_MAX_LISTED_LAYER_COUNT]
        if len(layer_names) > _MAX_LISTED_LAYER_COUNT:
            listed_names.append("...")
        lines.append(
            f"Skipped {len(layer_names)} ({', '.join(listed_names)}): {reason}"
        )
    return lines


def _format_parameter_counts(
    original_model: keras.Model, converted_model: keras.Model
) -> str:
    original_parameter_count = original_model.count_params()
    converted_parameter_count = converted_model.count_params()
    line = f"Parameters: {original_parameter_count:,} -> {converted_parameter_count:,}"
    if original_parameter_count:
        line += f" ({converted_parameter_count / original_parameter_count - 1:+.1%})"
    return line
