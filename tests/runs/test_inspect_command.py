from pathlib import Path

import numpy as np
import pytest
from helpers import make_normal_array

import keras_maxout as km


def run_inspect_command(model_input_shape, example_shape):
    """Inspects an untrained model, and returns the names of the written files."""
    x = make_normal_array(20, *example_shape)
    y = np.arange(20) % 2
    model = km.maxout_mlp(model_input_shape, (3,), 2)
    km.runs.inspect(model, km.Dataset.from_arrays(x, y, x, y), out="inspection")
    return {path.name for path in Path("inspection").iterdir()}


@pytest.mark.parametrize(
    ("model_input_shape", "example_shape", "expected_figure_files"),
    [
        ((2,), (2,), {"boundary.png"}),
        ((8, 8), (64,), {"filters.png"}),
        ((64,), (8, 8), set()),
        ((1, 8, 8), (8, 8), {"filters.png"}),
        ((10, 3), (10, 3), {"filters.png"}),
    ],
    ids=["two_features", "image", "flat", "leading_axis", "sequence"],
)
def test_inspect_selects_figures_by_input_shape(
    model_input_shape, example_shape, expected_figure_files
):
    common_files = {"usage.txt", "usage.png", "index_sets.png", ".keras-maxout.sha256"}
    actual_files = run_inspect_command(model_input_shape, example_shape)
    assert actual_files == common_files | expected_figure_files


def test_inspect_plots_filters_of_pooled_images(tmp_path):
    x, y = make_normal_array(6, 28, 28), np.arange(6) % 2
    model = km.maxout_mlp(hidden_units=(2,), output_units=2, preset="mnist_augmented")
    model.adapt(x, y)
    km.runs.inspect(model, km.Dataset.from_arrays(x, y, x, y), out=tmp_path / "out")
    assert (tmp_path / "out/filters.png").exists()
