"""Pruning a trained model: collecting statistics, planning, and rebuilding it."""

import bisect
from collections.abc import Collection

import keras

from keras_maxout.graphs import ModelGraph, rebuild_model
from keras_maxout.inspection.batching import DEFAULT_BATCH_SIZE, InputData
from keras_maxout.inspection.forward_hooks import run_with_forward_hook
from keras_maxout.layers.hooks import MaxoutCallRecord
from keras_maxout.layers.index_sets_layer import IndexSetsLayer
from keras_maxout.pruning.channel_tracing import ChannelTracer
from keras_maxout.pruning.importance import PruningCandidate
from keras_maxout.pruning.weight_slicing import PruningPlan
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.validation import validate_int

# The binary search for the removal fraction has a resolution of 1 / _SEARCH_STEP_COUNT.
_SEARCH_STEP_COUNT = 2**14


def prune(
    model: keras.Model,
    x: InputData,
    max_parameters: int | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> keras.Model:
    """Copies `model` without the pieces that never win on `x`.

    The copy has the same outputs on `x`. A dead piece is kept if its set would
    otherwise be empty or equal to another set. A tied layer keeps its shape.

    Args:
        model: A built Sequential or functional model. It is not modified.
        x: The inputs to count wins on, in any format that `piece_usage` accepts.
        max_parameters: The parameter budget. If the copy would exceed it, every maxout
            layer also loses the same fraction of its least important pieces and units.
            That changes the outputs, so fine-tune the result. Modified weights satisfy
            their constraints.
        batch_size: The number of rows per batch, if `x` consists of arrays.

    Returns:
        An uncompiled model that shares no layer or weight with `model`.

    Raises:
        TypeError: If `max_parameters` or `batch_size` is not an integer.
        ValueError: If `model` is not a built Sequential or functional model, is
            quantized, has no prunable maxout layer or has a layer that cannot be
            copied; if `max_parameters` is unreachable; or if `x` is invalid.
    """
    model_graph = ModelGraph(model)
    if max_parameters is not None:
        max_parameters = validate_int("max_parameters", max_parameters)
    _require_unquantized_model(model_graph)
    tracer = ChannelTracer(model_graph)
    allow_unit_removal = max_parameters is not None
    candidates_by_layer = {
        layer: PruningCandidate(layer, tracer, allow_unit_removal)
        for layer in model_graph.calls_by_layer
        if isinstance(layer, IndexSetsLayer) and layer not in tracer.fixed_shape_reasons
    }
    if not candidates_by_layer:
        raise ValueError(
            f"Model '{model.name}' has no maxout layer that can be pruned. Layers "
            f"inside custom layers are excluded.{_format_fixed_shape_reasons(tracer)}"
        )

    def record_call(record: MaxoutCallRecord) -> None:
        candidates_by_layer[record.layer].record_call(record)

    run_with_forward_hook(
        model, x, batch_size, record_call, hooked_layers=candidates_by_layer
    )
    removal_fraction = 0.0
    if max_parameters is not None:
        removal_fraction = _find_removal_fraction(
            model, candidates_by_layer.values(), max_parameters, tracer
        )
    plan = _create_plan(candidates_by_layer.values(), removal_fraction)
    replacement_layers_by_call = {}
    for layer, layer_spec in plan.items():
        pruned_layer = layer_spec.create_pruned_layer()
        for call in model_graph.calls_by_layer[layer]:
            replacement_layers_by_call[call] = [pruned_layer]
    return rebuild_model(model_graph, replacement_layers_by_call)


def _require_unquantized_model(model_graph: ModelGraph) -> None:
    for layer in model_graph.calls_by_layer:
        if getattr(layer, "quantization_mode", None):
            raise ValueError(
                f"`model` must not be quantized, but layer '{layer.name}' has "
                f"quantization_mode={layer.quantization_mode!r}. "
                "Prune first, then quantize."
            )


def _create_plan(
    candidates: Collection[PruningCandidate], removal_fraction: float
) -> PruningPlan:
    plan = PruningPlan()
    for candidate in candidates:
        candidate.add_to_plan(plan, removal_fraction)
    return plan


def _find_removal_fraction(
    model: keras.Model,
    candidates: Collection[PruningCandidate],
    max_parameters: int,
    tracer: ChannelTracer,
) -> float:
    """Returns the smallest removal fraction that leaves at most `max_parameters`."""

    def count_remaining_parameters(step_index: int) -> int:
        plan = _create_plan(candidates, step_index / _SEARCH_STEP_COUNT)
        removed_parameter_count = sum(
            layer_spec.count_removed_parameters() for layer_spec in plan.values()
        )
        return model.count_params() - removed_parameter_count

    def is_within_budget(step_index: int) -> bool:
        return count_remaining_parameters(step_index) <= max_parameters

    min_parameter_count = count_remaining_parameters(_SEARCH_STEP_COUNT)
    if min_parameter_count > max_parameters:
        raise ValueError(
            "`max_parameters` is too small: the model cannot be pruned below "
            f"{min_parameter_count:,} parameters.{_format_fixed_shape_reasons(tracer)} "
            + format_received(max_parameters=max_parameters)
        )
    step_index = bisect.bisect_left(
        range(_SEARCH_STEP_COUNT), True, key=is_within_budget
    )
    return step_index / _SEARCH_STEP_COUNT


def _format_fixed_shape_reasons(tracer: ChannelTracer) -> str:
    """Returns one sentence per fixed-shape layer, each with a leading space."""
    return "".join(
        f" Layer '{layer.name}' cannot be resized: {reason}."
        for layer, reason in tracer.fixed_shape_reasons.items()
    )
