import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import run_python, tensorflow_only

import keras_maxout as km
from keras_maxout.export import exporters
from keras_maxout_cli import main


def run_prune_with_test_errors(example_shape):
    """Runs `prune` on a model that misclassifies 3 of 7 test examples.

    Returns the content of `metrics.json`, which is written to `maxout-run`.
    """
    feature_count = np.prod(example_shape)
    model = km.maxout_mlp(example_shape, (3,), 3, pieces=1)
    model.set_weights([np.eye(feature_count, 3), np.zeros(3), np.eye(3), np.zeros(3)])
    class_names = np.array(["$a", "$b$", "é"])
    one_hot_examples = np.eye(3, feature_count).reshape(3, *example_shape)
    y_train = np.repeat([0, 1, 2], [20, 30, 20])
    y_true = [0, 0, 0, 0, 1, 2, 2]
    y_predicted = [0, 0, 0, 1, 1, 0, 0]
    dataset = km.Dataset.from_arrays(
        one_hot_examples[y_train],
        class_names[y_train],
        one_hot_examples[y_predicted],
        class_names[y_true],
    )
    return km.runs.prune(model, dataset, remove=0, epochs=0, formats=[])


def test_errors_are_reported_by_class_and_plotted(capsys):
    metrics = run_prune_with_test_errors((6, 6))
    assert metrics["confusion"] == [[3, 1, 0], [0, 1, 0], [2, 0, 0]]
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "3 test errors of 7; the majority-class baseline ('$b$') makes 6",
        "Highest error rates: 'é' (2 of 2), '$a' (1 of 4)",
    ]
    assert Path("maxout-run/mistakes.png").exists()


@pytest.mark.parametrize(
    ("example_shape", "is_plotted"),
    [((1, 6, 6), True), ((6, 6, 3), True), ((6, 6, 2), False), ((36,), False)],
    ids=["leading_axis", "rgb", "two_channels", "flat"],
)
def test_errors_are_plotted_only_for_grayscale_and_rgb_images(
    example_shape, is_plotted
):
    run_prune_with_test_errors(example_shape)
    assert Path("maxout-run/mistakes.png").exists() == is_plotted


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize("export_defect", ["wrong_weights", "truncated"])
@pytest.mark.usefixtures("write_table_file", "use_smallest_candidate")
def test_export_that_fails_verification_is_omitted(monkeypatch, capsys, export_defect):
    original_export_model = exporters.export_model

    def export_defective_model(model, format_names, directory, examples, *labels):
        original_export_model(model, ["saved_model"], directory, examples, *labels)
        untrained_model = km.maxout_mlp((3,), (3,), 3)
        original_export_model(untrained_model, ["litert"], directory, examples)
        if export_defect == "truncated":
            (directory / "model.tflite").write_bytes(b"TFL3")

    monkeypatch.setattr(exporters, "export_model", export_defective_model)
    format_arguments = ["--formats", "litert", "saved_model"]
    assert main(["train", "table.npz", "--epochs", "2", *format_arguments]) == 1
    stderr = capsys.readouterr().err
    assert "error: model.tflite failed verification and was omitted" in stderr
    export_reports = json.loads(Path("maxout-run/metrics.json").read_text())["exports"]
    is_inference_failure = "inference failed" in export_reports["litert"]["problem"]
    assert is_inference_failure == (export_defect == "truncated")
    assert export_reports["saved_model"]["problem"] is None
    assert Path("maxout-run/saved_model").exists()
    assert not Path("maxout-run/model.tflite").exists()


@pytest.mark.slow
@pytest.mark.single_backend
@pytest.mark.usefixtures("write_table_file", "use_smallest_candidate")
def test_full_disk_during_export_is_reported_and_run_resumes(monkeypatch, capsys):
    def raise_disk_full_error(*arguments):
        raise tf.errors.ResourceExhaustedError(
            None, None, "x;\nNo space left on device"
        )

    arguments = ["train", "table.npz", "--epochs", "2"]
    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.setattr(exporters, "export_model", raise_disk_full_error)
        assert main(arguments) == 1
    (error_line,) = capsys.readouterr().err.splitlines()
    assert "No space left on device" in error_line
    assert main(arguments) == 0
    stdout = capsys.readouterr().out
    assert "Resuming after epoch 2" in stdout
    assert "Epoch" not in stdout


@pytest.mark.slow
@pytest.mark.usefixtures("use_smallest_candidate")
def test_output_directory_name_may_contain_glob_characters(blobs):
    metrics = km.train(blobs, epochs=1, out="run[1]", verbose=False)
    assert metrics["exports"]["saved_model"]["problem"] is None
    assert Path("run[1]/saved_model/saved_model.pb").exists()


@pytest.mark.slow
def test_recorded_version_comes_from_source_instead_of_installed_metadata():
    shutil.copytree(km.__path__[0], "checkout/keras_maxout")
    Path("checkout/keras_maxout/_version.py").write_text('__version__ = "9.9"')
    script = """
import numpy as np, keras_maxout as km
model = km.maxout_mlp((2,), (2,), 2, pieces=1)
model.set_weights([np.eye(2), np.zeros(2)] * 2)
data = km.Dataset.from_arrays(np.tile(np.eye(2), (20, 1)), [0, 1] * 20)
km.runs.prune(model, data, remove=0, epochs=0, formats=[])
"""
    run_python("-c", script, PYTHONPATH="checkout")
    metrics = json.loads(Path("maxout-run/metrics.json").read_text())
    assert metrics["versions"]["keras-maxout"] == "9.9"
