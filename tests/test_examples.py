"""The scripts in `examples/` run as written and reach their documented results."""

import json
import math
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python, tensorflow_only

import keras_maxout as km

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
THEORY_OUTPUT_PATTERNS = {
    "fewer_weights": r"5 pieces: 940,800 weights, and 288,000",
    "hidden_layers": r"one piece: [45]\d% accuracy\ntwo units of two pieces: 100%",
    "learned_activations": r"absolute value: RMS error 0.00",
    "parity_sizes": r"16 bits, XOR tree: 60 non-zero",
    "shift_invariance": r"3 pieces: full response at the shifts \[-1, 0, 1\]",
    "thresholds": r"hard threshold: .* largest hidden weight change 0.0,",
    "training_signal": r"maxout, layer 2: no gradient for -?0.0%",
    "two_heads": r"three classes: (9\d|100)%",
}

pytestmark = tensorflow_only


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_example(monkeypatch, file_name, *script_arguments):
    """Runs a script in this process, and returns its global variables."""
    monkeypatch.setattr(sys, "argv", [file_name, *script_arguments])
    return runpy.run_path(EXAMPLES_DIRECTORY / file_name)


@pytest.mark.slow
@pytest.mark.parametrize("file_name", ["mnist_baseline.py", "mnist_convolutional.py"])
@pytest.mark.single_backend
def test_mnist_example_learns_in_two_epochs(monkeypatch, capsys, file_name):
    run_example(monkeypatch, file_name, "mnist-sample", "2")
    error_count_match = re.search(r"(\d+) test errors of 1000", capsys.readouterr().out)
    assert int(error_count_match[1]) < 150


@pytest.mark.slow
@pytest.mark.single_backend
def test_existing_model_example_trains_accurate_head(monkeypatch, capsys):
    run_example(monkeypatch, "existing_model.py")
    accuracy_match = re.search(r"head: ([\d.]+)%", capsys.readouterr().out)
    assert float(accuracy_match[1]) > 90


@pytest.mark.slow
def test_mixed_table_example_fits_target_and_serves_unknown_values(monkeypatch):
    script_globals = run_example(monkeypatch, "mixed_table.py")
    assert script_globals["model_error"] < script_globals["baseline_error"] / 8
    # An out-of-vocabulary town, an area, and a missing age.
    input_row = {"column_0": [["Bern"]], "column_1": [[80.0]], "column_2": [[math.nan]]}
    predicted_rent = float(script_globals["saved_model"].serve(input_row)[0, 0])
    assert 1500 < predicted_rent < 3500


@pytest.mark.slow
@pytest.mark.parametrize("example_name", THEORY_OUTPUT_PATTERNS)
@pytest.mark.single_backend
def test_theory_example_prints_documented_result(monkeypatch, capsys, example_name):
    run_example(monkeypatch, f"theory/{example_name}.py")
    assert re.search(THEORY_OUTPUT_PATTERNS[example_name], capsys.readouterr().out)


@pytest.mark.slow
def test_serve_example_runs_default_export_without_package(monkeypatch, capsys):
    assert run_python("-m", "keras_maxout_cli", "train").stderr == ""
    error_count = json.loads(Path("maxout-run/metrics.json").read_text())["test_errors"]
    assert error_count <= 70

    dataset = km.load_data()
    monkeypatch.setitem(sys.modules, "keras_maxout", None)
    serving_function = run_example(monkeypatch, "serve.py")["serving_function"]
    assert "Predicted class: 1," in capsys.readouterr().out
    probabilities = serving_function(features=dataset.x_test)["probabilities"].numpy()
    assert (probabilities.argmax(axis=1) != dataset.y_test).sum() == error_count
    run_example(monkeypatch, "serve.py", "maxout-run/saved_model")
    assert "Predicted class: 1," in capsys.readouterr().out


@pytest.mark.parametrize(("classes", "expected_label"), [(["a", "é"], "é"), ([], "1")])
def test_serve_example_runs_python_export(monkeypatch, capsys, classes, expected_label):
    model = km.maxout_mlp((784,), (), 2)
    model.set_weights([np.zeros((784, 2)), np.log([1, 3])])
    model.export("digits", verbose=False, classes=classes)
    run_example(monkeypatch, "serve.py", "digits")
    expected_line = f"Predicted class: {expected_label}, with probability 75%\n"
    assert capsys.readouterr().out == expected_line
