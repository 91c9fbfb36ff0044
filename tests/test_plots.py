import sys

import keras
import numpy as np
import pytest
from helpers import RAGGED_SETS, assert_close, make_normal_array, to_numpy
from matplotlib import pyplot

import keras_maxout as km
from keras_maxout import plots


@pytest.fixture
def ax():
    (ax,) = plots.panels(1)
    yield ax
    ax.figure.draw_without_rendering()


@pytest.fixture
def model():
    # The name is invalid TeX, so drawing fails if matplotlib parses a title as math.
    layer = km.Maxout(index_sets=RAGGED_SETS, min_zero=True, name="$a_^$")
    return keras.Sequential([keras.Input((6,)), layer])


def test_activation_envelope_equals_layer_output(ax, model):
    unit_index = 3
    origin, direction = make_normal_array(2, 6)
    plots.activation(
        model.layers[0], unit_index, origin=origin, direction=direction, ax=ax
    )
    distances, envelope = ax.lines[0].get_data()
    outputs = model(origin + distances[:, None] * direction)
    assert_close(outputs[:, unit_index], envelope)
    # The envelope, the pieces, and the constant of `min_zero`.
    assert len(ax.lines) == 1 + len(RAGGED_SETS[unit_index]) + 1


def test_usage_sorts_units_by_top_win_rate(ax, model):
    (layer_usage,) = km.piece_usage(model, make_normal_array(50, 6)).values()
    plots.usage(layer_usage, ax=ax)
    top_win_rates = sorted((win_rates.max() for win_rates in layer_usage), reverse=True)
    assert_close(ax.patches[0].get_data().values, top_win_rates)


def test_filters_draws_one_column_per_unit_and_validates_shape(ax, model):
    filter_grid = plots.filters(model.layers[0], (2, 3), ax=ax).images[0].get_array()
    unit_kernel = to_numpy(model.layers[0].kernel)[:, RAGGED_SETS[1]]
    expected_tile = unit_kernel[:, 1].reshape(2, 3) / np.abs(unit_kernel).max()
    assert_close(filter_grid[3:5, 4:7], expected_tile)
    assert filter_grid.mask[6:, 4:7].all()
    with pytest.raises(ValueError, match="`shape` must equal the 6 weights"):
        plots.filters(model.layers[0], (2, 2), ax=ax)


def test_index_sets_draws_graph_if_small_and_matrix_if_large(ax):
    edges = plots.index_sets(RAGGED_SETS, ax=ax).lines
    assert len(edges) == sum(map(len, RAGGED_SETS))
    markers = plots.index_sets([[0, 40], [7]], ax=ax).lines[-1]
    assert markers.get_xydata().tolist() == [[0, 0], [40, 0], [7, 1]]


def test_decision_boundary_shows_xor_classes(ax):
    x = [[0, 0], [0, 1], [1, 0], [1, 1]]
    plots.decision_boundary(km.constructions.xor(), x, [0, 1, 1, 0], ax=ax)
    corner_classes = ax.images[0].get_array()[::299, ::299]
    assert corner_classes.tolist() == [[0, 1], [1, 0]]


def test_learning_curves_aligns_partial_metrics_with_epochs():
    history = {
        "loss": [5, 4, 3, 2, 1],
        "val_errors": [9, 8, 7],
        "seconds": [1, 1, 1, 1, 1],
        "held_out_loss": [3, 2],
    }
    epochs_by_label = {
        ax.get_ylabel(): list(ax.lines[0].get_xdata())
        for ax in plots.learning_curves(history).axes
    }
    assert epochs_by_label == {
        "loss": [1, 2, 3, 4, 5],
        "val errors": [1, 2, 3],
        "held out loss": [4, 5],
    }


def test_plot_without_ax_creates_pyplot_figure():
    figure = plots.index_sets(RAGGED_SETS).figure
    assert pyplot.gcf() is figure
    pyplot.close(figure)


def test_plot_without_matplotlib_names_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"keras-maxout\[plot\]"):
        plots.index_sets(RAGGED_SETS)
