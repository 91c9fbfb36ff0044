"""A model from a preset trains through `compile` and `fit`, with Keras's features."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import (
    BACKEND,
    assert_close,
    load_mnist_subset,
    make_normal_array,
    run_on_two_devices,
    to_numpy,
)

import keras_maxout as km
from keras_maxout.models.presets import PRESETS

LABELS = np.arange(240) % 3
FEATURES = (make_normal_array(240, 3) + 8 * np.eye(3)[LABELS]) * [1e-3, 1, 1e4]
FEATURES = FEATURES.astype("float32")
SPARSE_LOSS = "sparse_categorical_crossentropy"


def build_model(**options):
    options = {"hidden_units": (8,), "output_units": 3, "seed": 0, **options}
    return km.maxout_mlp((3,), preset="tabular", **options)


def build_compiled_model(**options):
    model = build_model(**options)
    model.compile()
    return model


def compute_accuracy(model):
    return (to_numpy(model(FEATURES)).argmax(axis=1) == LABELS).mean()


def get_epsilon(model):
    return float(to_numpy(model.get_layer("marker").epsilon))


def iter_batches():
    return ((FEATURES[i : i + 20], LABELS[i : i + 20]) for i in range(0, 240, 20))


class ListDataset(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = list(batches)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


class LearningRateRecorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.rates = []

    def on_train_batch_end(self, batch, logs=None):
        self.rates.append(float(to_numpy(self.model.optimizer.learning_rate)))


@pytest.mark.parametrize(
    ("preset", "expected_parameter_count"),
    [
        ("paper", 1_233_610),
        ("mnist", 397_514),
        ("mnist_large", 602_650),
        ("mnist_augmented", 415_631),
        ("fashion_mnist", 733_438),
    ],
)
def test_preset_has_documented_size(preset, expected_parameter_count):
    model = km.export.build_inference_model(km.maxout_mlp(preset=preset))
    assert model.count_params() == expected_parameter_count


def test_initial_kernels_are_scaled_only_with_batch_norm():
    normalized_model, plain_model = (
        km.maxout_mlp(preset="mnist", hidden_units=(4,), seed=0, batch_norm=batch_norm)
        for batch_norm in (True, False)
    )
    for name in ("maxout_1", "output"):
        expected_kernel = 0.1 * to_numpy(plain_model.get_layer(name).kernel)
        assert_close(normalized_model.get_layer(name).kernel, expected_kernel)


def test_arguments_override_preset():
    model = km.maxout_mlp(
        preset="mnist",
        hidden_units=(5,),
        pieces=2,
        batch_norm=False,
        hidden_noise=0,
        hidden_dropout=0.1,
        preprocessing=None,
        kernel_regularizer="l2",
        input_dtype="uint8",
        name="digits",
    )
    layer_names = [layer.name for layer in model.layers[1:]]
    assert layer_names == ["flatten", "marker", "maxout_1", "dropout_1", "output"]
    layer = model.get_layer("maxout_1")
    assert (layer.units, layer.pieces, len(model.losses)) == (5, 2, 2)
    assert (model.name, model.input.dtype) == ("digits", "uint8")
    assert model(np.ones((1, 28, 28), "uint8")).shape == (1, 10)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"preset": "cifar"}, r"`preset` must be one of \['paper', 'mnist'"),
        ({"preset": "mnist_augmented", "input_shape": (30,)}, "needs images"),
    ],
)
def test_maxout_mlp_rejects_invalid_preset(options, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        km.maxout_mlp(**options)


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "paper"])
def test_adapted_features_and_epsilon_ignore_pixel_range(preset):
    dataset = load_mnist_subset(300)

    def compute_outputs(x):
        model = km.maxout_mlp(preset=preset, hidden_units=(8,), seed=0)
        model.adapt(x, dataset.y_train)
        return to_numpy(model(x[:20])), get_epsilon(model)

    expected_outputs, expected_epsilon = compute_outputs(dataset.x_train)
    outputs, epsilon = compute_outputs(dataset.x_train / 127.5 - 1)
    assert_close(outputs, expected_outputs, tolerance=1e-3)
    assert epsilon == pytest.approx(expected_epsilon, rel=1e-3)
    assert epsilon > 0


@pytest.mark.parametrize("preset", ["mnist", "mnist_large"])
def test_adapted_first_layer_ignores_pixel_order(preset):
    dataset = load_mnist_subset(500)
    x = dataset.x_train.reshape(-1, 784)
    pixel_order = np.random.default_rng(0).permutation(784)

    def compute_features(x):
        model = km.maxout_mlp((784,), preset=preset, hidden_units=(8,), seed=0)
        model.adapt(x, dataset.y_train)
        assert model.get_layer("marker").training_config.image_shape is None
        return to_numpy(model.get_layer("maxout_1")(model.layers[1](x)))

    expected_features = compute_features(x)
    assert_close(compute_features(x[:, pixel_order]), expected_features, 1e-3)


@pytest.mark.slow
def test_four_line_baseline_learns_raw_pixels_and_exports(tmp_path):
    dataset = load_mnist_subset(5000)
    model = km.maxout_mlp(preset="mnist", hidden_units=(64,), seed=0)
    model.compile()
    history = model.fit(dataset.x_train.astype("uint8"), dataset.y_train, epochs=3)
    assert list(history.history) == ["accuracy", "loss"]
    assert history.params["steps"] == 50
    assert (model.jit_compile, model.steps_per_execution) == (BACKEND != "torch", 1)
    assert dataset.count_errors(model) < 110

    model.export(tmp_path, verbose=False)
    predict_labels = tf.saved_model.load(tmp_path).signatures["predict_labels"]
    outputs = predict_labels(features=dataset.x_test)
    assert_close(outputs["probabilities"].numpy(), model(dataset.x_test), 1e-4)
    assert (outputs["labels"] == np.argmax(outputs["probabilities"], 1)).numpy().all()


@pytest.mark.slow
def test_training_loss_equals_that_of_adversarial_wrapper():
    model = build_compiled_model(hidden_noise=0)
    model.adapt(FEATURES, LABELS)
    scaling_layer = model.get_layer("scaling")
    network = keras.Model(model.get_layer("marker").output, model.output)
    wrapper = km.Adversarial(network, get_epsilon(model), scaling_layer)
    wrapper.compile("sgd", SPARSE_LOSS)
    y = keras.ops.convert_to_tensor(LABELS)
    losses = [
        to_numpy(trainer.compute_loss(FEATURES, y, trainer(FEATURES, training=True)))
        for trainer in (model, wrapper)
    ]
    y_pred = model(FEATURES, training=True)
    clean_loss = to_numpy(model.compute_loss(FEATURES, y, y_pred, training=False))
    assert_close(*losses)
    assert losses[0] > 1.02 * clean_loss


@pytest.mark.parametrize(("row_count", "perturbed_count"), [(1, 1), (9, 3), (10, 4)])
def test_training_loss_perturbs_hardest_third(row_count, perturbed_count):
    model = km.maxout_mlp((3,), (), 2, preset="mnist", preprocessing=None, seed=0)
    model.compile()
    model.get_layer("marker").epsilon.assign(0.5)
    kernel = to_numpy(model.get_layer("output").kernel)
    direction = kernel[:, 1] - kernel[:, 0]
    x = make_normal_array(row_count, 3)
    logits = np.sort(x @ direction)
    perturbed_logits = logits[-perturbed_count:] + 0.5 * np.linalg.norm(direction)
    expected_loss = (
        np.logaddexp(0, logits).mean() + np.logaddexp(0, perturbed_logits).mean() / 3
    ) / 2
    y = keras.ops.zeros(row_count, "int32")
    loss = model.compute_loss(x, y, model(x, training=True))
    assert_close(loss, expected_loss, tolerance=1e-4)


@pytest.mark.slow
def test_schedule_spans_each_fit_and_survives_saving(tmp_path):
    def fit(model, x=FEATURES, callbacks=(), **options):
        recorder = LearningRateRecorder()
        callbacks = [recorder, *callbacks]
        model.fit(x, LABELS, batch_size=8, callbacks=callbacks, verbose=0, **options)
        return np.array(recorder.rates)

    model = build_compiled_model()
    peak_rate = float(to_numpy(model.optimizer.learning_rate))
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    rates = fit(model, callbacks=[checkpoint], epochs=2)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, 58, warmup_target=peak_rate, warmup_steps=2
    )
    assert_close(
        rates, np.array([schedule(step) for step in range(60)]), tolerance=1e-6
    )

    epsilon = get_epsilon(model)
    mean = to_numpy(model.get_layer("scaling").mean).copy()
    assert_close(fit(model, 2 * FEATURES, epochs=2), rates, tolerance=1e-6)
    loaded_model = keras.saving.load_model(tmp_path / "1.keras")
    resumed_rates = fit(loaded_model, 2 * FEATURES, initial_epoch=1, epochs=2)
    assert_close(resumed_rates, rates[30:], tolerance=1e-6)
    assert to_numpy(loaded_model.optimizer.iterations) == 60
    for adapted_model in (model, loaded_model):
        assert get_epsilon(adapted_model) == epsilon
        assert_close(adapted_model.get_layer("scaling").mean, mean, tolerance=0)

    halve_rate = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    scaled_rates = fit(model, callbacks=[halve_rate], epochs=2)
    assert_close(scaled_rates, rates * np.repeat([0.5, 0.25], 30), tolerance=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("data_type", ["tf.data", "PyDataset", "generator", "frame"])
def test_fit_accepts_data_type(data_type):
    model = build_compiled_model()
    options = {"epochs": 10, "shuffle": False}
    if data_type == "tf.data":
        dataset = tf.data.Dataset.from_tensor_slices((FEATURES, LABELS))
        # After `filter`, the length is unknown.
        options["x"] = dataset.filter(lambda x, y: y >= 0).batch(20)
    elif data_type == "PyDataset":
        options["x"] = ListDataset(iter_batches())
    elif data_type == "generator":
        options["x"] = (batch for _ in range(10) for batch in iter_batches())
        options["steps_per_epoch"] = 12
    else:
        options["x"] = pd.DataFrame(FEATURES, columns=["a", "b", "c"])
        options.update(y=pd.Series(LABELS), batch_size=20)
    model.fit(**options, verbose=0)
    assert to_numpy(model.optimizer.iterations) == 120
    assert compute_accuracy(model) == 1
    assert model.columns == (("a", "b", "c") if data_type == "frame" else ())


@pytest.mark.slow
def test_fit_applies_weights_to_one_hot_labels_and_holds_out_validation_split():
    x = np.concatenate([FEATURES, np.full((60, 3), 1e9, "float32")])
    # Without weights, the label 2 would be the majority among the rows of class 1.
    labels = np.resize([0, 1, 0, 0, 2, 0, 0, 2, 0], 300)
    y = np.eye(3)[labels]
    weights_by_argument = {}
    for options in ({"class_weight": {2: 0}}, {"sample_weight": 1 - y[:, 2]}):
        model = build_compiled_model()
        history = model.fit(x, y, epochs=15, validation_split=0.2, verbose=0, **options)
        assert "val_accuracy" in history.history
        weights_by_argument[next(iter(options))] = model.get_weights()[-1]
    assert_close(*weights_by_argument.values())
    assert (to_numpy(model(FEATURES)).argmax(axis=1) == LABELS % 2).all()
    assert_close(model.get_layer("scaling").mean, FEATURES.mean(axis=0), 1e-3)


@pytest.mark.slow
def test_user_optimizer_and_loss_keep_keras_defaults():
    model = build_model()
    optimizer = keras.optimizers.SGD(0.1)
    model.compile(optimizer, SPARSE_LOSS)
    history = model.fit(FEATURES, LABELS, epochs=10, verbose=0)
    assert list(history.history) == ["loss"]
    assert model.optimizer is optimizer
    assert to_numpy(optimizer.learning_rate) == pytest.approx(0.1)
    assert model.jit_compile == (BACKEND == "jax")
    assert compute_accuracy(model) == 1


def test_paper_preset_with_user_loss_keeps_keras_optimizer_and_batch_size():
    model = km.maxout_mlp((3,), (2,), 3)
    model.compile(loss=SPARSE_LOSS)
    assert type(model.optimizer).__name__ == "RMSprop"
    assert model.fit(FEATURES[:64], LABELS[:64], verbose=0).params["steps"] == 2


@pytest.mark.parametrize("invalid_label", [-1, 3, 0.5, "cat"])
def test_fit_rejects_invalid_label_in_array_before_adapting(invalid_label):
    model = build_compiled_model()
    y = np.array([invalid_label, *LABELS[1:]])
    with pytest.raises(ValueError, match=f"from 0 to 2.*label='?{invalid_label}"):
        model.fit(FEATURES, y)
    assert np.isnan(get_epsilon(model))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["tabular", "paper"])
def test_compiled_steps_reject_invalid_label_without_update(preset):
    model = km.maxout_mlp((3,), (4,), 3, preset=preset, max_norm=None)
    model.adapt(FEATURES, LABELS)
    model.compile("sgd", SPARSE_LOSS, jit_compile=BACKEND != "torch")
    if preset == "paper" and BACKEND == "torch":
        model.compile("sgd")
    initial_kernel = to_numpy(model.layers[-1].kernel).copy()
    x, y = FEATURES[:3], np.array([0, 1, 3])
    for run_step in (
        lambda: model.fit(ListDataset([(x, y)]), verbose=0),
        lambda: model.train_on_batch(x, y),
        lambda: model.evaluate(x, y, verbose=0),
        lambda: model.test_on_batch(x, y),
    ):
        with pytest.raises(ValueError, match="`output_units=3`"):
            run_step()
    assert_close(model.layers[-1].kernel, initial_kernel, tolerance=0)
    assert np.isfinite(model.evaluate(x, LABELS[:3], verbose=0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["sigmoid", None])
def test_compile_selects_loss_for_one_output(activation):
    model = build_compiled_model(output_units=1, output_activation=activation)
    history = model.fit(FEATURES, LABELS == 1, epochs=20, verbose=0).history
    assert np.abs(to_numpy(model(FEATURES))[:, 0] - (LABELS == 1)).mean() < 0.15
    assert ("binary_accuracy" in history) == (activation == "sigmoid")
    assert (get_epsilon(model) > 0) == (activation == "sigmoid")


def test_compile_requires_loss_for_several_linear_outputs():
    with pytest.raises(ValueError, match="Pass a `loss`"):
        build_compiled_model(output_activation=None)


def test_train_on_batch_requires_adapt():
    model = build_compiled_model(preprocessing=None)
    with pytest.raises(ValueError, match="Call `fit` or `adapt`"):
        model.train_on_batch(FEATURES, LABELS)


@pytest.mark.slow
def test_mixed_precision_trains_and_restores_loss_scaling(tmp_path):
    model = build_compiled_model(dtype="mixed_float16")
    model.fit(FEATURES, LABELS, epochs=15, verbose=0)
    assert compute_accuracy(model) == 1
    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded_model.get_layer("maxout_1").compute_dtype == "float16"
    assert isinstance(loaded_model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert to_numpy(loaded_model.optimizer.iterations) > 0


@pytest.mark.slow
def test_scikit_learn_wrapper_usage_and_pruning_accept_preset():
    def build_classifier(X, y):  # noqa: N803
        return build_compiled_model(output_units=y.shape[1])

    classifier = keras.wrappers.SKLearnClassifier(build_classifier)
    classifier.fit(FEATURES, LABELS, epochs=15, verbose=0)
    assert classifier.score(FEATURES, LABELS) == 1
    model = classifier.model_
    assert list(km.piece_usage(model, FEATURES)) == ["maxout_1"]
    pruned_model = km.prune(model, FEATURES, model.count_params() - 20)
    assert pruned_model.classes == (0, 1, 2)
    pruned_model.compile()
    pruned_model.fit(FEATURES, LABELS, epochs=15, verbose=0)
    assert get_epsilon(pruned_model) == get_epsilon(model)
    assert compute_accuracy(pruned_model) == 1


@pytest.mark.slow
def test_distortion_fades_out():
    model = km.maxout_mlp((8, 8), (4,), 3, preset="mnist_augmented", batch_norm=False)
    model.compile()
    strengths = []

    def record_strength(epoch, logs):
        strengths.append(float(to_numpy(model.get_layer("distortion").strength)))

    callback = keras.callbacks.LambdaCallback(on_epoch_end=record_strength)
    x = make_normal_array(6, 8, 8)
    model.fit(x, LABELS[:6], initial_epoch=30, epochs=40, callbacks=callback, verbose=0)
    assert strengths == [1, 1, *np.arange(7.5, 0, -1) / 8]


@pytest.mark.slow
def test_preset_trains_on_two_devices():
    run_on_two_devices("""
y = np.arange(1650) % 3
x = np.random.default_rng(0).normal(size=(1650, 3)) + 8 * np.eye(3)[y]
with scope:
    model = km.maxout_mlp((3,), (8,), 3, preset="tabular")
    model.compile()
    history = model.fit(x, y, epochs=3, verbose=0).history
assert history["accuracy"][-1] > 0.99, history
""")
