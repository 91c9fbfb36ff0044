import dataclasses

import keras
import numpy as np
import pytest
from helpers import assert_close, make_normal_array

import keras_maxout as km
from keras_maxout.recipes.training import create_checkpoint_path, fit_resumably

# Equal rows, so that the order of a batch does not matter and its masks do.
X, Y = np.tile(make_normal_array(1, 3), (16, 1)), np.ones((16, 1), "float32")


def fit_model(checkpoint_path, on_epoch_end=None, y=Y, **options):
    keras.utils.set_random_seed(0)
    model = km.maxout_mlp((3,), (4,), 1, output_activation=None, hidden_dropout=0.5)
    model.compile("adam", "mse")
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)]
    options = {"epochs": 4, "verbose": False, **options}
    dataset = km.recipes.batches(X, y, 16)
    history = fit_resumably(
        model, checkpoint_path, x=dataset, shuffle=False, callbacks=callbacks, **options
    )
    return model, history


@pytest.mark.slow
def test_resumed_fit_matches_uninterrupted_fit(tmp_path):
    def raise_interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    expected_model, history = fit_model(tmp_path / "uninterrupted.npz")
    with pytest.raises(KeyboardInterrupt):
        fit_model(tmp_path / "interrupted.npz", raise_interrupt)
    trained_epochs = []
    for _ in range(2):
        resumed_model, resumed_history = fit_model(
            tmp_path / "interrupted.npz", lambda epoch, _: trained_epochs.append(epoch)
        )
        assert resumed_history["loss"] == pytest.approx(history["loss"])
        assert_close(resumed_model(X), expected_model(X))
    assert trained_epochs == [2, 3]


@pytest.mark.slow
def test_monitor_restores_best_epoch_after_early_stop(tmp_path):
    def log_score(epoch, logs):
        logs["score"] = abs(epoch - 1)

    options = {"monitor": "score", "should_stop": lambda h: len(h["score"]) == 3}
    expected_model, _ = fit_model(tmp_path / "two.npz", epochs=2)
    for _ in range(2):
        model, history = fit_model(tmp_path / "state.npz", log_score, **options)
        assert history["score"] == [1, 0, 1]
        assert_close(model(X), expected_model(X))


def test_nan_loss_raises_and_writes_no_checkpoint(tmp_path):
    with pytest.raises(FloatingPointError, match="diverged in epoch 1"):
        fit_model(tmp_path / "state.npz", y=Y * np.nan)
    assert not any(tmp_path.iterdir())


def test_checkpoint_path_depends_on_data_and_settings(tmp_path, blobs):
    def get_path(data, *settings):
        return create_checkpoint_path(tmp_path, data, *settings)

    changed_features = blobs.x_train.copy()
    changed_features[50, 1] += 1
    other_paths = [
        get_path(blobs, 2),
        get_path(dataclasses.replace(blobs, x_train=changed_features), 1),
        get_path(dataclasses.replace(blobs, y_train=blobs.y_train[::-1]), 1),
    ]
    assert get_path(blobs, 1) == get_path(blobs, 1) not in other_paths


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar_is_one_line_on_terminal(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    fit_model(None, verbose=True)
    output = capsys.readouterr().out
    assert output.count("\n") == (1 if is_terminal else 4)
    assert f"Epoch 4/4 [{'=' * 20}]" in output and "0:00 left" in output
