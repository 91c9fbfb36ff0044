"""Scoring the pieces and units of a maxout layer, and selecting those to keep."""

import functools

import numpy as np
from keras import ops

from keras_maxout.graphs import get_channel_axis
from keras_maxout.index_sets import IndexSets
from keras_maxout.inspection import LayerUsage
from keras_maxout.inspection.forward_hooks import flatten_to_matrix
from keras_maxout.layers import MaxoutActivation
from keras_maxout.layers.hooks import MaxoutCallRecord
from keras_maxout.layers.index_sets_layer import IndexSetsLayer
from keras_maxout.pruning.channel_tracing import ChannelTracer, has_sliceable_kernel
from keras_maxout.pruning.moments import RunningMoments
from keras_maxout.pruning.weight_slicing import PruningPlan

# A piece whose win rate is at least this fraction of the uniform rate, `1 / set size`,
# gets the full score of its unit, so it is removed only together with the unit.
_SATURATING_RELATIVE_WIN_RATE = 0.25
# Only dead pieces may score 0, so a constant unit gets this importance.
_MIN_UNIT_IMPORTANCE = 1e-30
_TIE_BREAKING_SCALE = 1e-9


class PruningCandidate:
    """A maxout layer with the statistics that score its pieces and units.

    Args:
        layer: The maxout layer.
        tracer: The channel tracer of its model.
        allow_unit_removal: Whether whole units may be removed, besides pieces.
    """

    def __init__(
        self, layer: IndexSetsLayer, tracer: ChannelTracer, allow_unit_removal: bool
    ) -> None:
        self._layer = layer
        self._layer_usage = LayerUsage(layer)
        self._is_activation = isinstance(layer, MaxoutActivation)
        self._upstream_layers = []
        if isinstance(layer.axis, int) and not hasattr(layer, "kernel"):
            self._upstream_layers = tracer.trace_upstream_layers(layer)
        can_remove_units = (
            has_sliceable_kernel(layer) or self._upstream_layers or not layer.weights
        )
        self._downstream_layers = []
        if allow_unit_removal and can_remove_units:
            self._downstream_layers = tracer.trace_downstream_layers(layer)
        consumer_input_count = 0
        if self._downstream_layers:
            consumer_input_count = self._downstream_layers[-1].kernel.shape[-2]
        self._consumer_moments = RunningMoments(consumer_input_count)

    def record_call(self, record: MaxoutCallRecord) -> None:
        """Adds `record` to the statistics. Must not be called after `add_to_plan`."""
        # Masked timesteps count, because a later layer can drop the mask and read them.
        self._layer_usage.record_call(record._replace(mask=None))
        if self._downstream_layers:
            *intermediate_layers, consumer = self._downstream_layers
            h = record.h
            for layer in intermediate_layers:
                h = layer(h, training=False)
            consumer_inputs = flatten_to_matrix(h, get_channel_axis(consumer))
            self._consumer_moments.add_rows(consumer_inputs)

    def add_to_plan(self, plan: PruningPlan, removal_fraction: float) -> None:
        """Plans to remove the dead pieces, and `removal_fraction` of the others."""
        index_sets = self._layer.index_sets
        piece_scores = self._piece_scores
        if self._is_activation and not self._downstream_layers:
            # Removing a piece that wins would save only two parameters.
            removal_fraction = 0
        positive_scores = np.sort(piece_scores[piece_scores > 0])
        threshold_index = int(removal_fraction * (len(positive_scores) - 1))
        score_threshold = positive_scores[threshold_index]
        unit_mask = (
            np.maximum.reduceat(piece_scores, index_sets.starts) >= score_threshold
        )
        kept_index_sets = _select_distinct_index_sets(
            index_sets, piece_scores, score_threshold, unit_mask
        )

        can_remove_columns = (
            has_sliceable_kernel(self._layer)
            or self._is_activation
            or self._upstream_layers
        )
        if can_remove_columns:
            kept_index_sets = self._plan_column_removal(
                plan, kept_index_sets, unit_mask
            )
        elif self._layer.weights:
            # The groups of a grouped convolution must keep equal sizes.
            return
        plan[self._layer].index_sets = IndexSets(kept_index_sets)
        if not unit_mask.all():
            plan.set_input_masks(self._downstream_layers, unit_mask)
            plan[self._downstream_layers[-1]].input_moments = self._consumer_moments

    def _plan_column_removal(
        self,
        plan: PruningPlan,
        kept_index_sets: list[np.ndarray],
        unit_mask: np.ndarray,
    ) -> list[np.ndarray]:
        """Plans to remove unused columns, and returns `kept_index_sets` renumbered."""
        producer, *consumers = [*self._upstream_layers, self._layer]
        if self._is_activation:
            # The upstream kernel has one column per unit; the layer has one per piece.
            if not unit_mask.all():
                plan[producer].column_mask = unit_mask
                plan.set_input_masks(consumers, unit_mask)
            producer = self._layer
            consumers = []
        if consumers:
            column_count = producer.kernel.shape[-1]
        else:
            column_count = self._layer.index_sets.width
        column_mask = np.zeros(column_count, bool)
        column_mask[np.concatenate(kept_index_sets)] = True
        plan[producer].column_mask = column_mask
        plan.set_input_masks(consumers, column_mask)
        new_column_indices = np.cumsum(column_mask) - 1
        return [
            new_column_indices[column_indices] for column_indices in kept_index_sets
        ]

    @functools.cached_property
    def _piece_scores(self) -> np.ndarray:
        """The score of each entry of `index_sets.indices`.

        The most frequent winner of a unit has the highest score of that unit. Any other
        piece scores 0 if it never wins.
        """
        index_sets = self._layer.index_sets
        win_rates = self._layer_usage.shares
        unit_index_by_entry = np.repeat(np.arange(len(index_sets)), index_sets.sizes)
        top_entry_indices = np.lexsort((-win_rates, unit_index_by_entry))[
            index_sets.starts
        ]
        relative_win_rates = win_rates * index_sets.sizes[unit_index_by_entry]
        if not self._downstream_layers:
            # No unit can be removed, so each keeps its most frequent winner.
            relative_win_rates[top_entry_indices] = np.inf
            return relative_win_rates
        win_rate_factors = np.minimum(
            relative_win_rates / _SATURATING_RELATIVE_WIN_RATE, 1
        )
        win_rate_factors[top_entry_indices] = 1
        return win_rate_factors * self._compute_unit_importance()[unit_index_by_entry]

    def _compute_unit_importance(self) -> np.ndarray:
        """Returns the variance that each unit adds to the consumer's linear outputs."""
        consumer = self._downstream_layers[-1]
        kernel = ops.convert_to_numpy(consumer.kernel).astype("float64")
        input_variances = (kernel**2).sum(axis=-1) * self._consumer_moments.variances
        unit_count = len(self._layer_usage)
        unit_variances = input_variances.reshape(-1, unit_count).sum(axis=0)
        if not np.isfinite(unit_variances).all():
            raise ValueError(
                f"Layer '{self._layer.name}' outputs NaN or infinity on `x`."
            )
        # A score threshold cannot separate units with equal scores, so break the ties.
        tie_breakers = np.linspace(1, 1 + _TIE_BREAKING_SCALE, unit_count)
        return (unit_variances + _MIN_UNIT_IMPORTANCE) * tie_breakers


def _select_distinct_index_sets(
    index_sets: IndexSets,
    piece_scores: np.ndarray,
    score_threshold: float,
    unit_mask: np.ndarray,
) -> list[np.ndarray]:
    """Returns each kept unit's column indices that score `score_threshold` or more.

    A set that would equal another one also keeps its next highest-scoring columns.
    """
    kept_unit_indices = np.flatnonzero(unit_mask)
    column_indices_by_unit = {}
    used_index_sets = set()
    # In order of increasing size, the full set of a unit is never already used.
    size_order = np.argsort(index_sets.sizes[kept_unit_indices], kind="stable")
    for unit_index in kept_unit_indices[size_order]:
        start_index = index_sets.starts[unit_index]
        entry_slice = slice(start_index, start_index + index_sets.sizes[unit_index])
        score_order = np.argsort(-piece_scores[entry_slice], kind="stable")
        ranked_column_indices = index_sets.indices[entry_slice][score_order]
        kept_piece_count = np.count_nonzero(
            piece_scores[entry_slice] >= score_threshold
        )
        kept_index_set = frozenset(ranked_column_indices[:kept_piece_count].tolist())
        while kept_index_set in used_index_sets:
            kept_piece_count += 1
            kept_index_set = frozenset(
                ranked_column_indices[:kept_piece_count].tolist()
            )
        used_index_sets.add(kept_index_set)
        column_indices_by_unit[unit_index] = ranked_column_indices[:kept_piece_count]
    return [column_indices_by_unit[unit_index] for unit_index in kept_unit_indices]
