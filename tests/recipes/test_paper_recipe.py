import keras
import numpy as np
import pytest
from helpers import make_normal_array, to_numpy
from sklearn import datasets, utils

import keras_maxout as km
from keras_maxout.recipes import paper_recipe


def test_updates_follow_published_learning_rate_and_momentum():
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    optimizer = paper_recipe.MomentumRampSGD(steps_per_epoch=2)
    model.compile(optimizer, "mae", **km.recipes.compile_options())
    # The gradient is -1 at every step.
    model.fit(np.ones((600, 1)), np.full(600, 1e4), batch_size=1, verbose=0)
    weight = velocity = 0
    for step in range(600):
        momentum = np.interp(step // 2 + 1, [1, 250], [0.5, 0.7])
        velocity = momentum * velocity + 0.1 / 1.000004**step
        weight += velocity
    assert to_numpy(dense.kernel).item() == pytest.approx(weight, rel=2e-5)


def test_learning_rate_decays_from_first_step_to_floor():
    schedule = paper_recipe.PublishedDecay(first_step=100_000)
    assert float(schedule(50_000)) == pytest.approx(0.1 / 1.000004**150_000, rel=1e-5)
    assert float(schedule(10**7)) == pytest.approx(1e-6)


def test_epoch_243_matches_published_second_stage_settings():
    # From mnist_pi_continued.yaml in pylearn2.
    momentum = paper_recipe.MomentumRampSGD(500).compute_momentum(243 * 500 - 1)
    assert float(momentum) == pytest.approx(0.694376766682, 1e-5)
    assert float(paper_recipe.PublishedDecay()(243 * 500)) == pytest.approx(
        0.0615082606673, 1e-5
    )


def test_model_has_published_initializer_and_input_dropout():
    model = paper_recipe.create_published_model(km.load_data(), seed=0)
    assert model.count_params() == 1_233_610
    assert 0.0049 < max(np.abs(w).max() for w in model.get_weights()) <= 0.005
    dropout_outputs = to_numpy(model.layers[2](np.ones((100, 784), "f"), training=True))
    assert (dropout_outputs.max(), dropout_outputs.mean()) == pytest.approx(
        (1, 0.8), abs=0.01
    )


@pytest.mark.slow
@pytest.mark.single_backend
def test_both_stages_stop_by_their_conditions(monkeypatch):
    monkeypatch.setattr(paper_recipe, "MAX_EPOCHS_WITHOUT_IMPROVEMENT", 8)
    y = np.sort(np.arange(3000) % 2)
    x = np.tile(np.eye(2)[y], 200) + make_normal_array(3000, 400) / 20
    data = km.Dataset.from_arrays(x, y, x, y)
    logger = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(epoch=epoch)
    )
    model, history = km.recipes.paper(data, epochs=50, callbacks=[logger], verbose=0)
    validation_errors, held_out_losses = history["val_errors"], history["held_out_loss"]
    assert len(validation_errors) == np.argmin(validation_errors) + 1 + 8
    assert 1 <= len(held_out_losses) < 50
    assert held_out_losses[-1] == min(held_out_losses)
    assert len(history["loss"]) == len(validation_errors) + len(held_out_losses)
    assert history["epoch"] == [
        *range(len(validation_errors)),
        *range(len(held_out_losses)),
    ]
    assert (model.predict(x, 3000, verbose=0).argmax(1) == y).mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    "load_dataset", [datasets.load_wine, datasets.load_breast_cancer]
)
@pytest.mark.single_backend
def test_paper_learns_table_with_mixed_scales(load_dataset):
    x, y = utils.shuffle(*load_dataset(return_X_y=True), random_state=0)
    data, epoch_markers = km.Dataset.from_arrays(x[50:], y[50:], x[:50], y[:50]), []
    epoch_counter = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: epoch_markers.append(1)
    )
    model, history = km.recipes.paper(
        data, epochs=15, callbacks=[epoch_counter], verbose=False
    )
    assert data.count_errors(model) <= 5
    assert len(epoch_markers) == len(history["loss"])
