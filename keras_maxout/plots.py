"""Plots of layers, index sets and training histories. They need the `plot` extra.

No function calls `show`. A function that draws one panel takes `ax`, creates a pyplot
figure if `ax` is `None`, and returns the axes that it drew on.
"""

# Without string annotations, `inspect.signature` would evaluate `Axes`, which is not
# imported at run time.
from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_maxout.index_sets import IndexSets
from keras_maxout.inspection import LayerUsage
from keras_maxout.layers import Maxout, MaxoutActivation
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import IndexSetsLike
from keras_maxout.utils.validation import require_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The labels of more pieces or units than this do not fit in a panel.
_MAX_LABEL_COUNT = 12
_RANK_LABELS = ("top piece", "second", "third", "fourth", "other pieces")
_CURVE_POINT_COUNT = 401
_GRID_POINTS_PER_AXIS = 300
_GRID_BATCH_SIZE = 9000
_CLASS_COLOR_COUNT = 10
# A curve gets a logarithmic axis if its maximum exceeds its minimum by this factor.
_LOG_SCALE_RATIO = 20
_PANELS_PER_ROW = 3


def activation(
    layer: Maxout | MaxoutActivation,
    unit: int = 0,
    *,
    direction: ArrayLike | None = None,
    origin: ArrayLike = 0.0,
    span: tuple[float, float] = (-3, 3),
    ax: Axes | None = None,
) -> Axes:
    """Plots a unit's pieces and their maximum on the inputs `origin + t * direction`.

    Args:
        layer: A built `Maxout` or `MaxoutActivation`. The latter has one input
            feature, which is the channel of `unit`.
        unit: The index of the unit.
        direction: A vector in the input space. Defaults to the first principal
            direction of the unit's weight vectors, along which its pieces differ most.
        origin: An input of the layer, or a scalar for all of its features.
        span: The range of `t`.
        ax: The axes to draw on. Defaults to those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: `layer` is quantized or has no kernel.
    """
    column_indices = list(layer.index_sets[unit])
    if isinstance(layer, MaxoutActivation):
        kernel = layer.slope.numpy()
    else:
        kernel = _get_float_kernel(layer)
    kernel = kernel[..., column_indices].reshape(-1, len(column_indices))
    bias = 0 if layer.bias is None else ops.convert_to_numpy(layer.bias)[column_indices]
    if direction is None:
        direction = _compute_principal_direction(kernel)
    distances = np.linspace(*span, _CURVE_POINT_COUNT)
    x = np.ravel(origin) + distances[:, None] * np.ravel(direction)
    z = x @ kernel + bias
    piece_labels = [f"piece {column_index}" for column_index in column_indices]
    if layer.min_zero:
        z = np.column_stack([z, np.zeros_like(distances)])
        piece_labels.append("constant 0")

    ax = _get_or_create_axes(ax)
    ax.plot(distances, z.max(axis=1), color="0.75", linewidth=6, label="max")
    for piece, piece_label in zip(z.T, piece_labels, strict=True):
        ax.plot(distances, piece, linewidth=1, label=piece_label)
    if len(piece_labels) <= _MAX_LABEL_COUNT:
        ax.legend(fontsize="small")
    ax.set(xlabel="distance along the direction", ylabel="value")
    ax.set_title(f"{layer.name}, unit {unit}", parse_math=False)
    return ax


def usage(layer_usage: LayerUsage, *, ax: Axes | None = None) -> Axes:
    """Plots the win rates of each unit's pieces, stacked in descending order.

    Args:
        layer_usage: One value of the dictionary that `piece_usage` returns.
        ax: The axes to draw on. Defaults to those of a new pyplot figure.

    Returns:
        The axes.
    """
    win_rates = _compute_win_rates_by_rank(layer_usage)
    win_rates = win_rates[np.argsort(-win_rates[:, 0])]
    upper_edges = win_rates.cumsum(axis=1)
    lower_edges = upper_edges - win_rates
    max_piece_count = layer_usage.index_sets.sizes.max()

    ax = _get_or_create_axes(ax)
    for rank, rank_label in enumerate(_RANK_LABELS[:max_piece_count]):
        ax.stairs(
            upper_edges[:, rank],
            baseline=lower_edges[:, rank],
            fill=True,
            label=rank_label,
        )
    ax.set(xlim=(0, len(win_rates)), ylim=(0, 1), ylabel="fraction of wins")
    ax.set_xlabel("units, by win rate of the top piece")
    ax.locator_params(axis="x", integer=True)
    ax.set_title(layer_usage.layer.name, parse_math=False)
    ax.legend(loc="lower left", fontsize="small")
    return ax


def filters(
    layer: keras.Layer,
    shape: Sequence[int] | None = None,
    *,
    units: int = 12,
    basis: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots a first layer's weights as images, with a unit's pieces in one column.

    Red is positive and blue is negative; each unit has its own color scale. Input
    channels are averaged, and at most 12 pieces of a unit are shown.

    Args:
        layer: A built `Maxout` or maxout convolution.
        shape: For a `Maxout`, the shape of the image before it was flattened.
        units: The maximum number of units to show.
        basis: If `layer` follows a `PrincipalComponents` layer, its `directions`.
        ax: The axes to draw on. Defaults to those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: `layer` is quantized or has no kernel, or the size of `shape` is
            not the number of weights of a piece.
    """
    kernel = _get_float_kernel(layer)
    if basis is not None:
        kernel = ops.convert_to_numpy(basis) @ kernel
    shape = tuple(shape or kernel.shape[:-1])
    weights_per_piece = kernel[..., 0].size
    if math.prod(shape) != weights_per_piece:
        raise ValueError(
            f"The size of `shape` must equal the {weights_per_piece} weights of one "
            f"piece. {format_received(shape=shape)}"
        )
    height = shape[0]
    width = shape[1] if len(shape) > 1 else 1
    kernel_images = kernel.reshape(height, width, -1, kernel.shape[-1]).mean(axis=2)
    unit_count = min(units, len(layer.index_sets))
    column_indices_by_unit = [
        list(layer.index_sets[unit_index][:_MAX_LABEL_COUNT])
        for unit_index in range(unit_count)
    ]
    row_count = max(len(column_indices) for column_indices in column_indices_by_unit)
    # `imshow` draws NaN as transparent. One row and column of NaN separate the tiles.
    tiles = np.full((row_count, height + 1, unit_count, width + 1), np.nan)
    for unit_index, column_indices in enumerate(column_indices_by_unit):
        unit_images = np.moveaxis(kernel_images[..., column_indices], -1, 0)
        max_magnitude = np.abs(unit_images).max()
        scale = 1 if max_magnitude == 0 else max_magnitude
        tiles[: len(column_indices), :-1, unit_index, :-1] = unit_images / scale

    ax = _get_or_create_axes(ax)
    ax.imshow(
        tiles.reshape(row_count * (height + 1), -1),
        cmap="RdBu_r",
        vmin=-1,
        vmax=1,
        extent=(-0.5, unit_count - 0.5, row_count - 0.5, -0.5),
        aspect=np.clip(height / width, 0.25, 4),
    )
    ax.set(xlabel="unit", xticks=range(unit_count))
    ax.set(ylabel="piece", yticks=range(row_count))
    ax.set_title(layer.name, parse_math=False)
    return ax


def index_sets(sets: IndexSetsLike, *, ax: Axes | None = None) -> Axes:
    """Plots which columns belong to which unit.

    Up to 12 columns and 12 units are drawn as a bipartite graph, and more as a sparse
    matrix.

    Args:
        sets: An `IndexSets`, or one collection of column indices for each unit.
        ax: The axes to draw on. Defaults to those of a new pyplot figure.

    Returns:
        The axes.
    """
    sets = IndexSets(sets)
    ax = _get_or_create_axes(ax)
    if max(sets.width, len(sets)) > _MAX_LABEL_COUNT:
        _draw_sparse_matrix(sets, ax)
    else:
        _draw_bipartite_graph(sets, ax)
    return ax


def decision_boundary(
    model: keras.Model, x: ArrayLike, y: ArrayLike, *, ax: Axes | None = None
) -> Axes:
    """Plots the predicted class of each point of the plane, with the data on top.

    Args:
        model: Maps two features to a score for each class, or to one probability.
        x: Points of shape `(count, 2)`.
        y: The index of each point's class in the outputs of `model`.
        ax: The axes to draw on. Defaults to those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: The shape of `x` is not `(len(y), 2)`.
    """
    x = np.asarray(x, "float32")
    y = np.ravel(y).astype(int)
    if x.shape != (len(y), 2):
        raise ValueError(
            f"`x` must have shape ({len(y)}, 2): two features for each label in `y`. "
            + format_received(shape=x.shape)
        )
    feature_ranges = np.ptp(x, axis=0)
    margin = np.where(feature_ranges, feature_ranges / 10, 1)
    grid_x, grid_y = np.linspace(
        x.min(axis=0) - margin, x.max(axis=0) + margin, _GRID_POINTS_PER_AXIS
    ).T
    grid_points = np.stack(np.meshgrid(grid_x, grid_y), axis=-1).reshape(-1, 2)
    class_scores = model.predict(grid_points, batch_size=_GRID_BATCH_SIZE, verbose=0)
    is_multiclass = class_scores.shape[1] > 1
    predicted_classes = (
        class_scores.argmax(axis=1) if is_multiclass else class_scores[:, 0] > 0.5
    )

    ax = _get_or_create_axes(ax)
    colormap_options: dict[str, Any] = {
        "cmap": "tab10",
        "vmin": -0.5,
        "vmax": _CLASS_COLOR_COUNT - 0.5,
    }
    ax.imshow(
        predicted_classes.reshape(_GRID_POINTS_PER_AXIS, _GRID_POINTS_PER_AXIS)
        % _CLASS_COLOR_COUNT,
        alpha=0.25,
        origin="lower",
        extent=(grid_x[0], grid_x[-1], grid_y[0], grid_y[-1]),
        **colormap_options,
    )
    ax.scatter(
        x[:, 0],
        x[:, 1],
        s=14,
        c=y % _CLASS_COLOR_COUNT,
        edgecolors="white",
        linewidth=0.4,
        **colormap_options,
    )
    ax.set(xlabel="feature 0", ylabel="feature 1", aspect="auto")
    return ax


def learning_curves(history: Mapping[str, Sequence[float]]) -> Figure:
    """Plots each metric of a training history against the epoch, in its own panel.

    A validation metric (`val_*`) starts at epoch 1. Any other metric ends at the last
    epoch, so one with fewer values counts as having been logged from a later epoch on.

    Args:
        history: Maps a metric's name to its value in each epoch, as a recipe returns
            it. The entry `seconds` is not plotted.

    Returns:
        A figure that pyplot does not manage.
    """
    values_by_metric = {
        name: values for name, values in history.items() if name != "seconds"
    }
    epoch_count = max(map(len, values_by_metric.values()), default=0)
    axes = panels(len(values_by_metric))
    for ax, (metric_name, metric_values) in zip(
        axes, values_by_metric.items(), strict=True
    ):
        if metric_name.startswith("val_"):
            first_epoch = 1
        else:
            first_epoch = epoch_count - len(metric_values) + 1
        epochs = range(first_epoch, first_epoch + len(metric_values))
        ax.plot(epochs, metric_values, marker=".", markersize=3)
        ax.set_xlabel("epoch")
        ax.set_ylabel(metric_name.replace("_", " "), parse_math=False)
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        min_value = min(metric_values)
        if min_value > 0 and max(metric_values) > _LOG_SCALE_RATIO * min_value:
            ax.set_yscale("log")
            ax.yaxis.set_major_formatter("{x:g}")
    return axes[0].figure


def panels(count: int, size: tuple[float, float] = (4.5, 3.2)) -> list[Any]:
    """Creates a grid of axes, three to a row, in a figure that pyplot does not manage.

    Args:
        count: The number of axes.
        size: The width and the height of each panel, in inches.

    Returns:
        The axes, in row-major order.

    Raises:
        ModuleNotFoundError: matplotlib is not installed.
    """
    require_extra("plot", "matplotlib")
    from matplotlib.figure import Figure

    row_count = math.ceil(count / _PANELS_PER_ROW)
    column_count = min(count, _PANELS_PER_ROW)
    figure = Figure((size[0] * column_count, size[1] * row_count), layout="constrained")
    return [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(count)
    ]


def _get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    require_extra("plot", "matplotlib")
    from matplotlib import pyplot

    _, ax = pyplot.subplots(layout="constrained")
    return ax


def _get_float_kernel(layer: keras.Layer) -> np.ndarray:
    if layer.quantization_mode or not hasattr(layer, "kernel"):
        raise ValueError(
            f"`layer` must have a floating-point kernel, but '{layer.name}' is "
            "quantized or has no kernel. "
            + format_received(quantization_mode=layer.quantization_mode)
        )
    return ops.convert_to_numpy(layer.kernel).astype("float64")


def _compute_principal_direction(kernel: np.ndarray) -> np.ndarray:
    """Returns the unit vector along which the columns of `kernel` vary most.

    For a single column, this is the direction of that column.
    """
    if kernel.shape[1] > 1:
        kernel = kernel - kernel.mean(axis=1, keepdims=True)
    direction = np.linalg.svd(kernel, full_matrices=False).U[:, 0]
    # The sign of a singular vector is arbitrary. Make its largest entry positive.
    return direction * np.sign(direction[np.abs(direction).argmax()])


def _compute_win_rates_by_rank(layer_usage: LayerUsage) -> np.ndarray:
    """Returns a row of descending win rates for each unit, one for each rank label.

    The last column is the sum over all remaining pieces.
    """
    win_rates = np.zeros((len(layer_usage), len(_RANK_LABELS)))
    for unit_index, unit_win_rates in enumerate(win_rates):
        sorted_win_rates = np.sort(layer_usage[unit_index])[::-1]
        ranks = np.minimum(np.arange(len(sorted_win_rates)), len(_RANK_LABELS) - 1)
        np.add.at(unit_win_rates, ranks, sorted_win_rates)
    return win_rates


def _draw_sparse_matrix(unit_index_sets: IndexSets, ax: Axes) -> None:
    unit_indices = np.repeat(np.arange(len(unit_index_sets)), unit_index_sets.sizes)
    ax.plot(
        unit_index_sets.indices,
        unit_indices,
        "s",
        markersize=max(1, 150 / unit_index_sets.width),
    )
    ax.set(xlabel="column", ylabel="unit")
    ax.locator_params(integer=True)


def _draw_bipartite_graph(unit_index_sets: IndexSets, ax: Axes) -> None:
    """Draws the pieces at `y = 0`, the units at `y = 1`, and an edge for each index."""
    text_alignment: dict[str, Any] = {"ha": "center", "va": "center"}
    square_bbox = {"boxstyle": "square,pad=0.4", "fc": "0.93", "ec": "0.5"}
    for column_index in range(unit_index_sets.width):
        ax.text(
            column_index,
            0,
            f"$z_{{{column_index}}}$",
            bbox=square_bbox,
            **text_alignment,
        )
    for unit_index, column_indices in enumerate(unit_index_sets):
        unit_x = (unit_index + 0.5) * unit_index_sets.width / len(unit_index_sets) - 0.5
        color = f"C{unit_index}"
        for column_index in column_indices:
            ax.plot([column_index, unit_x], [0, 1], color=color, linewidth=2)
        circle_bbox = {
            "boxstyle": "circle,pad=0.35",
            "fc": "white",
            "ec": color,
            "lw": 2,
        }
        ax.text(unit_x, 1, f"$h_{{{unit_index}}}$", bbox=circle_bbox, **text_alignment)
    ax.set(xlim=(-0.8, unit_index_sets.width - 0.2), ylim=(-0.45, 1.25))
    ax.axis("off")
