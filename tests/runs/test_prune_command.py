import json
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import make_normal_array, run_python, tensorflow_only

import keras_maxout as km
from keras_maxout_cli import main


@pytest.mark.slow
@pytest.mark.usefixtures("write_table_file", "use_largest_candidate")
def test_trained_model_can_be_inspected_and_pruned(blobs, capsys):
    km.train(blobs, epochs=8, out="é run", formats=[], verbose=False)
    assert main(["inspect", "é run", "table.npz", "--out", "é run"]) == 0
    assert Path("é run/usage.txt").read_text() in capsys.readouterr().out
    assert Path("é run/usage.png").exists()

    assert main(["prune", "é run/model.keras", "table.npz", "--epochs", "2"]) == 0
    metrics = json.loads(Path("maxout-run/metrics.json").read_text())
    pruned_model = keras.saving.load_model("maxout-run/model.keras")
    assert pruned_model.count_params() == metrics["parameters"]
    assert 0.1 < metrics["parameters"] / metrics["before"]["parameters"] <= 0.38
    assert blobs.count_errors(pruned_model) == metrics["test_errors"] <= 2
    assert f"{pruned_model.count_params():,}" in capsys.readouterr().out
    assert Path("maxout-run/saved_model").exists()


def test_only_default_fraction_excludes_principal_components():
    x = make_normal_array(200, 100)
    y = np.arange(200) % 2
    x[y == 1] += 1
    components = km.PrincipalComponents(20)
    components.adapt(x)
    model = km.maxout_mlp((100,), (20,), 2, pieces=2, preprocessing=components, seed=0)
    model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=2, verbose=0)
    dataset = km.Dataset.from_arrays(x, y, x, y)
    options = {"epochs": 0, "formats": [], "overwrite": True, "verbose": False}

    # The projection has 2,100 of the 2,982 parameters.
    metrics = km.runs.prune(model, dataset, **options)
    assert 0.3 < (metrics["parameters"] - 2100) / 882 <= 0.38
    metrics = km.runs.prune(model, dataset, remove=0.25, **options)
    assert 0.72 < metrics["parameters"] / 2982 <= 0.75


@pytest.mark.slow
@pytest.mark.single_backend
@pytest.mark.usefixtures("use_smallest_candidate")
def test_overwrite_keeps_prune_input_and_removes_stale_inspection(blobs):
    command_options = {"epochs": 1, "out": "run", "formats": [], "overwrite": True}
    km.train(blobs, **command_options)
    km.runs.inspect("run", blobs, out="run", overwrite=True)
    original_model_bytes = Path("run/model.keras").read_bytes()
    with pytest.raises(FileExistsError, match="is an input of this run"):
        km.runs.prune("run", blobs, **command_options)
    assert Path("run/model.keras").read_bytes() == original_model_bytes
    km.train(blobs, **command_options)
    assert not Path("run/usage.txt").exists()


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [
        (list("bcda"), "at chance level"),
        (list("abdc"), "Output 3 of `model` corresponds to the label 'c'"),
    ],
)
def test_prune_rejects_different_class_order(tmp_path, labels, expected_message):
    model = km.maxout_mlp((4,), (4,), 4, pieces=1)
    model.set_weights([np.eye(4), np.zeros(4)] * 2)
    model.save(tmp_path / "best.keras")
    x = np.tile(np.eye(4), (20, 1))
    y = labels * 20
    dataset = km.Dataset.from_arrays(x, y, x, y)
    with pytest.raises(ValueError, match=expected_message):
        km.runs.prune(tmp_path / "best.keras", dataset, out=tmp_path)


def test_prune_rejects_model_without_softmax(blobs):
    logits_model = km.maxout_mlp((3,), (4,), 3, output_activation=None)
    with pytest.raises(ValueError, match="must end in a softmax"):
        km.runs.prune(logits_model, blobs)


@pytest.mark.slow
@tensorflow_only
@pytest.mark.single_backend
def test_prune_after_train_logs_no_retracing_warning():
    script = """
from unittest import mock
import numpy as np, keras_maxout as km
from keras_maxout.recipes import model_selection as selection
x = np.random.default_rng(0).normal(size=(1500, 4))
data = km.Dataset.from_arrays(x, x[:, 0] > 0)
candidates = {selection.DataProfile.SMALL_TABLE: [selection.NEAR_LINEAR_TABLE]}
with mock.patch.dict(selection.CANDIDATES_BY_PROFILE, candidates):
    km.train(data, epochs=2, formats=[], out="run")
km.runs.prune("run", data, epochs=1, formats=[], out="pruned")
"""
    assert "retracing" not in run_python("-c", script).stderr
