import json

import keras
import numpy as np
import pytest
from helpers import to_numpy

from keras_maxout_cli import main


@pytest.mark.slow
@pytest.mark.usefixtures("write_table_file")
def test_train_writes_model_with_reported_error_count(tmp_path, blobs, capsys):
    assert main(["train", "table.npz", "--epochs", "3", "--seed", "5"]) == 0
    output_directory = tmp_path / "maxout-run"
    stdout = capsys.readouterr().out
    assert {path.name for path in output_directory.iterdir()} == {
        "model.keras",
        "metrics.json",
        "history.json",
        "curves.png",
        "confusion.png",
        "saved_model",
        ".keras-maxout.sha256",
    }

    metrics = json.loads((output_directory / "metrics.json").read_text())
    model = keras.saving.load_model(output_directory / "model.keras")
    probabilities = to_numpy(model(blobs.x_test))
    error_count = (probabilities.argmax(1) != blobs.y_test).sum()
    assert probabilities.sum(1) == pytest.approx(1)
    assert (metrics["test_errors"], metrics["test_examples"]) == (error_count, 24)
    assert (metrics["recipe"], metrics["seed"], metrics["epochs"]) == ("quick", 5, 3)
    assert metrics["classes"] == ["ash", "elm", "oak"]
    assert metrics["versions"]["keras"] == keras.__version__
    assert f"{error_count} test errors of 24; the majority-class baseline" in stdout
    assert "the majority-class baseline ('ash') makes 16" in stdout
    assert np.trace(metrics["confusion"]) == 24 - error_count
    assert str(output_directory) in stdout
