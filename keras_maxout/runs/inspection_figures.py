"""The figures of `inspect`: piece usage, index sets, filters and decision boundary."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import keras

from keras_maxout import plots
from keras_maxout.datasets import Dataset
from keras_maxout.inspection import LayerUsage, Usage
from keras_maxout.layers import Maxout, PrincipalComponents
from keras_maxout.utils.layer_tree import find_layer
from keras_maxout.utils.run_files import INSPECTION_FIGURE_FILES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DPI = 110
_MAX_PLOTTED_LAYERS = 12
_MAX_PLOTTED_POINTS = 2000


def save_inspection_figures(
    directory: Path,
    model: keras.Model,
    dataset: Dataset,
    usage: Usage,
    example_shape: tuple[int, ...],
) -> None:
    """Saves those of `INSPECTION_FIGURE_FILES` that apply to `model` and `dataset`.

    Args:
        directory: The directory to write to.
        model: The inspected model.
        dataset: The dataset that `model` was inspected on.
        usage: The piece usage of `model`.
        example_shape: The shape in which to plot the weights of a dense first layer.
    """
    usage_file, index_sets_file, filters_file, boundary_file = INSPECTION_FIGURE_FILES
    usage_by_layer = dict(list(usage.items())[:_MAX_PLOTTED_LAYERS])
    first_layer = next(iter(usage_by_layer.values())).layer
    figures_by_file_name = {
        usage_file: _plot_usage(usage_by_layer),
        index_sets_file: _plot_index_sets(usage_by_layer),
        filters_file: _plot_filters(model, first_layer, example_shape),
        boundary_file: _plot_decision_boundary(model, dataset),
    }
    for file_name, figure in figures_by_file_name.items():
        if figure is not None:
            figure.savefig(directory / file_name, dpi=_DPI, bbox_inches="tight")


def _plot_usage(usage_by_layer: Mapping[str, LayerUsage]) -> Figure:
    axes = plots.panels(len(usage_by_layer))
    for ax, layer_usage in zip(axes, usage_by_layer.values(), strict=True):
        plots.usage(layer_usage, ax=ax)
    return ax.figure


def _plot_index_sets(usage_by_layer: Mapping[str, LayerUsage]) -> Figure:
    axes = plots.panels(len(usage_by_layer))
    for ax, (layer_name, layer_usage) in zip(axes, usage_by_layer.items(), strict=True):
        plots.index_sets(layer_usage.index_sets, ax=ax)
        ax.set_title(layer_name, parse_math=False)
    return ax.figure


def _plot_filters(
    model: keras.Model, layer: keras.Layer, example_shape: tuple[int, ...]
) -> Figure | None:
    """Returns a figure of `layer.kernel` as images, or `None` if not applicable."""
    if not hasattr(layer, "kernel") or layer.quantization_mode:
        return None
    # A convolution's kernel already has the shape of an image.
    filter_shape = None
    basis = None
    if isinstance(layer, Maxout):
        pooling = find_layer(model, keras.layers.AveragePooling2D)
        filter_shape = pooling.output.shape[1:] if pooling else example_shape
        if components := find_layer(model, PrincipalComponents):
            basis = components.directions
        feature_count = layer.kernel.shape[0] if basis is None else basis.shape[0]
        if len(filter_shape) < 2 or feature_count != math.prod(filter_shape):
            return None
    (ax,) = plots.panels(1, size=(10, 10))
    plots.filters(layer, filter_shape, basis=basis, ax=ax)
    return ax.figure


def _plot_decision_boundary(model: keras.Model, dataset: Dataset) -> Figure | None:
    """Returns the figure, or `None` unless the examples have exactly two features."""
    if dataset.x_train.shape[1:] != (2,):
        return None
    (ax,) = plots.panels(1, size=(6, 5))
    stride = len(dataset.x_train) // _MAX_PLOTTED_POINTS + 1
    plots.decision_boundary(
        model, dataset.x_train[::stride], dataset.y_train[::stride], ax=ax
    )
    return ax.figure
