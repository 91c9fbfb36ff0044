"""Counting the wins of each piece."""

import collections

import keras
import numpy as np
from keras import ops

from keras_maxout.index_sets import IndexSets
from keras_maxout.inspection.batching import DEFAULT_BATCH_SIZE, InputData
from keras_maxout.inspection.forward_hooks import (
    flatten_to_matrix,
    run_with_forward_hook,
)
from keras_maxout.layers.hooks import MaxoutCallRecord
from keras_maxout.layers.index_sets_layer import IndexSetsLayer

_TABLE_HEADER = ["layer", "units", "pieces", "dead pieces", "linear units", "top piece"]


class LayerUsage:
    """How often each piece of one layer wins its unit.

    `usage[i]` is an array with the win rate of each piece in `index_sets[i]`. The rates
    sum to 1, minus the win rate of the constant 0 if the layer has `min_zero=True`.

    Args:
        layer: A built maxout layer. All counts start at 0.

    Attributes:
        layer: The maxout layer.
        count: The number of times that each unit was evaluated.
        wins: The number of wins for each entry of `index_sets.indices`.
    """

    def __init__(self, layer: IndexSetsLayer) -> None:
        self.layer = layer
        self.count = 0
        self.wins = np.zeros(len(layer.index_sets.indices), np.int64)

    @property
    def index_sets(self) -> IndexSets:
        """The index sets of the layer."""
        return self.layer.index_sets

    @property
    def shares(self) -> np.ndarray:
        """The win rate, `wins / count`, for each entry of `index_sets.indices`."""
        return self.wins / max(self.count, 1)

    @property
    def dead_pieces(self) -> np.ndarray:
        """The indices of the columns that never win any unit."""
        winning_column_indices = self.index_sets.indices[self.wins > 0]
        return np.setdiff1d(np.arange(self.index_sets.width), winning_column_indices)

    @property
    def linear_units(self) -> np.ndarray:
        """The indices of the units with several pieces, of which one always wins.

        The constant 0 of `min_zero` counts as a piece.
        """
        max_win_counts = np.maximum.reduceat(self.wins, self.index_sets.starts)
        has_multiple_pieces = (self.index_sets.sizes > 1) | self.layer.min_zero
        has_single_winner = (max_win_counts == self.count) | (max_win_counts == 0)
        return np.flatnonzero(has_multiple_pieces & has_single_winner)

    def record_call(self, record: MaxoutCallRecord) -> None:
        """Adds the wins of one layer call to the counts, excluding masked timesteps.

        Args:
            record: The tensors of the call, from a forward hook.
        """
        z = flatten_to_matrix(record.z, record.axis)
        h = flatten_to_matrix(record.h, record.axis)
        if record.mask is not None:
            mask = np.asarray(ops.convert_to_numpy(record.mask), bool)
            # A convolution drops a timestep mask, so the padding affects its output.
            if self.layer.supports_masking or mask.ndim == 1:
                row_mask = np.repeat(mask.ravel(), len(z) // mask.size)
                z, h = z[row_mask], h[row_mask]
        self.count += len(z)
        padded_win_counts = _count_wins(z, h, record.index_sets, self.layer.min_zero)
        # The sets of `record` can end in padding entries, which are skipped.
        set_offsets = record.index_sets.starts - self.index_sets.starts
        entry_offsets = np.repeat(set_offsets, self.index_sets.sizes)
        self.wins += padded_win_counts[np.arange(len(entry_offsets)) + entry_offsets]

    def __len__(self) -> int:
        return len(self.index_sets)

    def __getitem__(self, unit_index: int) -> np.ndarray:
        start = self.index_sets.starts[unit_index]
        win_counts = self.wins[start : start + self.index_sets.sizes[unit_index]]
        return win_counts / max(self.count, 1)

    def __repr__(self) -> str:
        return repr(Usage({self.layer.name: self}))


class Usage(dict[str, LayerUsage]):
    """A `LayerUsage` for each layer name. It prints as a table."""

    def __repr__(self) -> str:
        rows = [_format_table_row(name, usage) for name, usage in self.items()]
        return _format_table([_TABLE_HEADER, *rows])


def piece_usage(
    model: keras.Model, x: InputData, batch_size: int = DEFAULT_BATCH_SIZE
) -> Usage:
    """Counts how often each piece wins its unit, in every maxout layer of `model`.

    In a tie, the piece with the lowest index wins, as it also receives the gradient.
    Masked timesteps are not counted.

    Args:
        model: Any built model. It runs in inference mode and is not modified.
        x: An array or a SciPy sparse matrix, a list or dict of them, or a finite
            dataset of batches: `tf.data.Dataset`, `PyDataset`, `DataLoader` or
            generator.
        batch_size: The number of rows per batch, if `x` consists of arrays.

    Returns:
        A dict from layer name to `LayerUsage`, in call order. If two layers have the
        same name, the key of the second is `name#2`.

    Raises:
        TypeError: If `batch_size` is not an integer, or `x` is an infinite `PyDataset`.
        ValueError: If `model` is not built or calls no maxout layer, if `x` has no
            examples or has arrays of unequal length, or if a maxout layer does not run
            eagerly, as in an RNN with `unroll=False`.
    """
    usage_by_layer: dict[IndexSetsLayer, LayerUsage] = {}

    def record_call(record: MaxoutCallRecord) -> None:
        if record.layer not in usage_by_layer:
            usage_by_layer[record.layer] = LayerUsage(record.layer)
        usage_by_layer[record.layer].record_call(record)

    run_with_forward_hook(model, x, batch_size, record_call)
    usage_by_layer_name = Usage()
    name_counts = collections.Counter[str]()
    for layer, layer_usage in usage_by_layer.items():
        name_counts[layer.name] += 1
        suffix = f"#{name_counts[layer.name]}" if name_counts[layer.name] > 1 else ""
        usage_by_layer_name[layer.name + suffix] = layer_usage
    return usage_by_layer_name


def _count_wins(
    z: np.ndarray, h: np.ndarray, index_sets: IndexSets, min_zero: bool
) -> np.ndarray:
    """Returns the win count of each entry of `index_sets.indices`.

    Each value of `h` is attributed to the first piece of its set with that value.
    """
    win_counts = np.zeros(len(index_sets.indices), np.int64)
    is_unassigned = h != 0 if min_zero else np.ones(h.shape, bool)
    has_nan = np.isnan(h).any()
    unit_count = len(index_sets)
    set_starts, set_sizes = index_sets.starts, index_sets.sizes
    # `piece_offset` is the index of a piece within its set.
    for piece_offset in range(set_sizes.max()):
        has_piece = set_sizes > piece_offset
        if not has_piece.all():
            set_starts, set_sizes = set_starts[has_piece], set_sizes[has_piece]
            h, is_unassigned = h[:, has_piece], is_unassigned[:, has_piece]
        if index_sets.layout == "strided":
            piece_values = z[
                :, piece_offset * unit_count : (piece_offset + 1) * unit_count
            ]
        else:
            piece_values = z.take(index_sets.indices[set_starts + piece_offset], axis=1)
        is_winner = piece_values == h
        if has_nan:
            is_winner |= np.isnan(piece_values)
        is_winner &= is_unassigned
        is_unassigned ^= is_winner
        win_counts[set_starts + piece_offset] = is_winner.sum(axis=0, dtype=np.uint32)
    return win_counts


def _format_table_row(layer_name: str, layer_usage: LayerUsage) -> list[str]:
    unit_count = len(layer_usage)
    piece_count = layer_usage.index_sets.width
    top_win_rates = np.maximum.reduceat(
        layer_usage.shares, layer_usage.index_sets.starts
    )
    return [
        layer_name,
        f"{unit_count:,}",
        f"{piece_count:,}",
        _format_count_and_percentage(len(layer_usage.dead_pieces), piece_count),
        _format_count_and_percentage(len(layer_usage.linear_units), unit_count),
        f"{top_win_rates.mean():.0%}",
    ]


def _format_count_and_percentage(count: int, total_count: int) -> str:
    return f"{count:,} ({count / total_count:.1%})"


def _format_table(rows: list[list[str]]) -> str:
    """Returns `rows` as text, with all columns but the first right-aligned."""
    columns = zip(*rows, strict=True)
    layer_name_width, *cell_widths = [max(map(len, column)) for column in columns]
    lines = []
    for layer_name, *cells in rows:
        aligned_cells = map(str.rjust, cells, cell_widths, strict=True)
        lines.append("  ".join([layer_name.ljust(layer_name_width), *aligned_cells]))
    return "\n".join(lines)
