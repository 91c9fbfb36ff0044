import inspect
import random
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    load_mnist_subset,
    make_normal_array,
    to_numpy,
    use_table_candidate,
)

import keras_maxout as km
from keras_maxout.recipes.model_selection import DEEP_TABLE, NEAR_LINEAR_TABLE

SMALL_OPTIONS = {"epochs": 6, "hidden_units": (16,), "verbose": False}
TABLES_BENCHMARK = runpy.run_path(Path(__file__).parents[2] / "benchmarks/tables.py")


@pytest.mark.slow
@pytest.mark.single_backend
def test_quick_learns_table_and_depends_only_on_its_seed(blobs):
    def compute_probabilities(seed):
        model, history = km.recipes.quick(blobs, seed=seed, **SMALL_OPTIONS)
        assert len(history["loss"]) == len(history["seconds"]) == 6
        return to_numpy(model(blobs.x_test))

    global_rng_state = np.random.get_state()[1].tolist()
    first_probabilities = compute_probabilities(0)
    assert np.random.get_state()[1].tolist() == global_rng_state
    random.seed(1)
    assert first_probabilities.argmax(1).tolist() == blobs.y_test.tolist()
    assert (
        first_probabilities.tolist()
        == compute_probabilities(0).tolist()
        != compute_probabilities(1).tolist()
    )


@pytest.mark.slow
@pytest.mark.single_backend
def test_quick_ignores_image_dtype_range_shape_and_row_order():
    data = load_mnist_subset(300)
    x, y, x_test = data.x_train, data.y_train, data.x_test

    def predict_labels(x, y, x_test):
        data = km.Dataset.from_arrays(x, y, x, y)
        model, _ = km.recipes.quick(data, **SMALL_OPTIONS)
        return np.array(data.classes)[to_numpy(model(x_test)).argmax(1)]

    expected_labels = predict_labels(x.astype("uint8"), y, x_test)
    actual_labels = predict_labels(
        x[..., None] / 255, y[:, None] + 1, x_test[..., None] / 255
    )
    assert (actual_labels - 1 == expected_labels).mean() > 0.95
    sorted_indices = np.argsort(y)
    errors = [
        p != data.y_test
        for p in (
            expected_labels,
            predict_labels(x[sorted_indices], y[sorted_indices], x_test),
        )
    ]
    assert errors[1].mean() < errors[0].mean() + 0.04


@pytest.mark.slow
def test_callbacks_and_validation_use_raw_features_and_resumption_needs_neither(
    tmp_path,
):
    data, epoch_results = load_mnist_subset(1000), []

    class StopAfterSecondEpoch(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            epoch_results.append((data.count_errors(self.model), logs["val_loss"]))
            self.model.stop_training = epoch == 1

    options = {**SMALL_OPTIONS, "epochs": 3, "backup_dir": tmp_path}
    callbacks = [km.PieceUsageLogger(data.x_test), StopAfterSecondEpoch()]
    model, history = km.recipes.quick(
        data, callbacks=callbacks, validation_data=(data.x_test, data.y_test), **options
    )
    assert len(history["maxout_1/dead_pieces"]) == len(epoch_results) == 2
    assert epoch_results[1] == (data.count_errors(model), history["val_loss"][1])
    assert epoch_results[1][0] < 250
    resumed_losses = km.recipes.quick(data, **options)[1]["loss"]
    assert (resumed_losses[:2], len(resumed_losses)) == (history["loss"], 3)


@pytest.mark.slow
def test_best_keeps_first_kernel_sparse_and_its_checkpoint_loads(tmp_path):
    dataset = load_mnist_subset(5000)
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "last.keras")
    model, _ = km.recipes.best(dataset, callbacks=[checkpoint], **SMALL_OPTIONS)
    assert dataset.count_errors(model) < 150
    squares = to_numpy(model.get_layer("maxout_1").kernel) ** 2
    assert squares.shape == (160, 32)
    # For a dense kernel of normal weights, this ratio is 0.45.
    assert np.median(squares) / squares.mean() < 0.1
    assert keras.saving.load_model(tmp_path / "last.keras").optimizer.kernel_index == 0


@pytest.mark.slow
@pytest.mark.single_backend
def test_best_on_table_is_twice_as_wide_for_40_epochs(blobs, monkeypatch):
    use_table_candidate(monkeypatch, DEEP_TABLE)
    planned_epochs = []

    class StopAfterFirstEpoch(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            planned_epochs.append(self.params["epochs"])
            self.model.stop_training = True

    model, _ = km.recipes.best(blobs, callbacks=[StopAfterFirstEpoch()], pieces=1)
    hidden_layers = [layer for layer in model.layers if isinstance(layer, km.Maxout)]
    assert planned_epochs == [40]
    assert [layer.units for layer in hidden_layers] == [192, 128, 128, 128]
    assert all(layer.min_zero for layer in hidden_layers)


@pytest.mark.slow
@pytest.mark.single_backend
@pytest.mark.parametrize(("verbose", "line_count"), [("auto", 1), (2, 2), (0, 0)])
def test_verbose_levels_match_fit(blobs, monkeypatch, capsys, verbose, line_count):
    use_table_candidate(monkeypatch, NEAR_LINEAR_TABLE)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    km.recipes.quick(blobs, epochs=2, verbose=verbose)
    output = capsys.readouterr().out
    assert output.count("\n") == line_count
    assert output.count("Epoch 2/2") == min(line_count, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": -0.1},
        {"weight_decay": -1},
        {"attack": np.nan},
        {"hidden_units": (8, -8)},
        {"verbose": 3},
    ],
    ids=str,
)
def test_invalid_setting_is_rejected(blobs, options):
    [name] = options
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        km.recipes.quick(blobs, **options)
    if name != "hidden_units":
        with pytest.raises(ValueError, match=f"`{name}` must be"):
            km.recipes.fine_tune(km.maxout_mlp((3,), (4,), 3), blobs, **options)


# The bound is 1.15 times the errors of scikit-learn's MLP, plus 1.5% of the rows.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(BACKEND != "jax", reason="one backend is enough")
@pytest.mark.parametrize(
    "synthetic_dataset",
    list(TABLES_BENCHMARK["generate_synthetic_datasets"](seed=7)),
    ids=lambda synthetic_dataset: synthetic_dataset[0],
)
def test_quick_is_within_error_bound_on_synthetic_table(synthetic_dataset):
    _, x, y = synthetic_dataset
    split = x[:800], y[:800], x[800:], y[800:]
    mlp_error_count, _ = TABLES_BENCHMARK["count_baseline_errors"](split, seed=0)
    error_count = TABLES_BENCHMARK["count_maxout_errors"](split, seed=0)
    assert error_count <= 1.15 * mlp_error_count + 15


@pytest.mark.slow
def test_distort_learns_shift_invariance_with_local_receptive_fields():
    dataset = load_mnist_subset(500)
    x, y = dataset.x_train.reshape(-1, 784), dataset.y_train
    flat_dataset = km.Dataset.from_arrays(x, y, x, y)
    options = {"epochs": 5, "hidden_units": (48,), "verbose": False}
    model, _ = km.recipes.distort(flat_dataset, **options)
    baseline_model, _ = km.recipes.quick(flat_dataset, **options)

    def count_shifted_errors(model):
        shifted_images = np.roll(dataset.x_test, 2, axis=2).reshape(-1, 784)
        return (to_numpy(model(shifted_images)).argmax(1) != dataset.y_test).sum()

    assert count_shifted_errors(model) < 0.75 * count_shifted_errors(baseline_model)
    class_names = {type(layer).__name__ for layer in model.layers}
    preprocessing_names = {"InputLayer", "Reshape", "AveragePooling2D", "RangeScaling"}
    assert class_names == {*preprocessing_names, "Maxout", "Dense"}
    # The first unit's receptive field is at the top.
    kernel = to_numpy(model.get_layer("maxout_1").kernel)
    unit_weights = np.abs(kernel[:, ::48]).reshape(14, 14, 4)
    assert unit_weights[10:].max() < unit_weights[:7].max() / 20


@pytest.mark.slow
def test_class_weight_shifts_probabilities(monkeypatch):
    use_table_candidate(monkeypatch, NEAR_LINEAR_TABLE)
    x, y = make_normal_array(600, 1), np.array(["ash", "elm"] * 300)
    dataset = km.Dataset.from_arrays(x, y, x, y)
    model, _ = km.recipes.quick(dataset, class_weight={1: 4}, epochs=3, verbose=0)
    assert to_numpy(model(x))[:, 1].mean() == pytest.approx(0.8, abs=0.03)
    assert model.classes == ("ash", "elm")


@pytest.mark.parametrize("class_weight", [{3: 2}, {"oak": 2}, {0: -1}], ids=str)
def test_invalid_class_weight_is_rejected(blobs, class_weight):
    with pytest.raises(ValueError, match="`class_weight` must be"):
        km.recipes.quick(blobs, class_weight=class_weight)


def test_best_and_distort_have_signature_of_quick():
    signature = inspect.signature(km.recipes.quick)
    assert inspect.signature(km.recipes.best) == signature
    assert inspect.signature(km.recipes.distort) == signature
