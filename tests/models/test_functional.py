"""The model that `maxout_mlp` returns trains like a built-in `keras.Model`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, make_normal_array, tensorflow_only

import keras_maxout as km
from keras_maxout.layers.hooks import forward_hook
from keras_maxout.ops import backend

FEATURES = make_normal_array(10, 3)
LABELS = np.arange(10) % 2
CLASSIFICATION_LOSS = "sparse_categorical_crossentropy"


def build_classifier():
    return km.maxout_mlp(
        input_shape=(3,),
        hidden_units=(4,),
        output_units=2,
        pieces=2,
        input_dropout=0,
        hidden_dropout=0,
        seed=0,
    )


def compute_median(y_true, y_pred):
    return tf.reshape(tf.numpy_function(np.median, [y_pred], "float32"), [1])


class NumpySchedule(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        learning_rate = tf.numpy_function(
            lambda step: np.float32(0.1), [step], "float32"
        )
        return tf.reshape(learning_rate, [])


@tensorflow_only
@pytest.mark.parametrize("jit_compile", ["auto", False, True])
def test_fit_uses_xla_only_if_jit_compile_is_true(jit_compile, caplog, capfd):
    model = build_classifier()
    xla_context_flags = set()
    model.compile("adam", CLASSIFICATION_LOSS, jit_compile=jit_compile)

    def record_xla_context(call_record):
        xla_context_flags.add(backend.is_xla_context())

    hook_token = forward_hook.set(record_xla_context)
    try:
        model.fit(FEATURES, LABELS, batch_size=5, verbose=0)
    finally:
        forward_hook.reset(hook_token)
    assert xla_context_flags == {model.jit_compile}
    assert "not a valid node name" not in caplog.text + capfd.readouterr().err


@tensorflow_only
@pytest.mark.filterwarnings("ignore")
def test_fit_accepts_string_inputs_and_numpy_functions():
    features = {"features": FEATURES, "id": [f"row {index}" for index in range(10)]}
    dataset = tf.data.Dataset.from_tensor_slices((features, LABELS)).batch(5)
    model = build_classifier()
    source_model = build_classifier()
    built_in_model = keras.Model(source_model.input, source_model.output)
    for trained_model in (model, built_in_model):
        metric = keras.metrics.MeanMetricWrapper(compute_median)
        trained_model.compile(
            keras.optimizers.SGD(NumpySchedule()), CLASSIFICATION_LOSS, metrics=[metric]
        )
        trained_model.fit(dataset, verbose=0)
    assert_close(model(FEATURES), built_in_model(FEATURES))
    assert np.abs(model(FEATURES) - build_classifier()(FEATURES)).max() > 1e-3


@tensorflow_only
@pytest.mark.parametrize("invalid_label", [-1, 2])
def test_fit_rejects_out_of_range_label_before_update(invalid_label):
    model = build_classifier()
    initial_outputs = model(FEATURES)
    model.compile("sgd", CLASSIFICATION_LOSS)
    with pytest.raises(tf.errors.InvalidArgumentError, match="outside the valid range"):
        model.fit(FEATURES, LABELS * invalid_label, verbose=0)
    assert_close(model(FEATURES), initial_outputs, tolerance=0)


@pytest.mark.parametrize(
    "loss", ["mse", "MAE", "huber", keras.losses.LogCosh(), [keras.losses.poisson]]
)
def test_compile_rejects_regression_loss_under_classifier_defaults(loss):
    model = km.maxout_mlp(
        input_shape=(3,),
        hidden_units=(4,),
        output_units=2,
        output_activation=None,
        input_dropout=0.1,
    )
    with pytest.raises(ValueError, match="pass `hidden_dropout=0, max_norm=None`"):
        model.compile("adam", loss)
    assert not model.compiled


def test_adversarial_rejects_regression_loss_under_classifier_defaults():
    model = km.maxout_mlp(
        input_shape=(3,), hidden_units=(4,), output_units=3, output_activation=None
    )
    trainer = km.Adversarial(model, epsilon=0.1)
    trainer.compile("adam", "mse")
    with pytest.raises((ValueError, RuntimeError), match="max_norm=None"):
        trainer.fit(FEATURES, FEATURES, verbose=0)


@pytest.mark.parametrize(
    ("mlp_options", "loss"),
    [
        ({}, "mse"),
        (
            {"output_activation": None},
            keras.losses.CategoricalCrossentropy(from_logits=True),
        ),
        (
            {
                "output_activation": None,
                "input_dropout": 0.2,
                "hidden_dropout": 0.5,
                "max_norm": 2,
            },
            "mse",
        ),
    ],
    ids=["Brier score", "logits", "explicit"],
)
def test_compile_accepts_other_losses_and_is_restored_on_load(
    tmp_path, mlp_options, loss
):
    model = km.maxout_mlp(
        input_shape=(3,), hidden_units=(4,), output_units=2, **mlp_options
    )
    model.compile("sgd", loss)
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").compiled


def test_nested_model_loads_weights_of_built_in_model(tmp_path):
    source_model = km.maxout_mlp(
        input_shape=(3,), hidden_units=(4,), output_units=2, seed=1
    )
    target_model = km.maxout_mlp(
        input_shape=(3,), hidden_units=(4,), output_units=2, seed=2
    )
    built_in_submodel = keras.Model(source_model.input, source_model.output)
    built_in_model = keras.Sequential([keras.Input((3,)), built_in_submodel])
    model = keras.Sequential([keras.Input((3,)), target_model])
    built_in_model.save_weights(tmp_path / "model.weights.h5")
    model.load_weights(tmp_path / "model.weights.h5")
    assert_close(model(FEATURES), built_in_model(FEATURES), tolerance=0)
