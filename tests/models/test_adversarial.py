import keras
import numpy as np
import pytest
import scipy.sparse
from helpers import (
    BACKEND,
    assert_close,
    make_normal_array,
    run_on_two_devices,
    to_numpy,
)

import keras_maxout as km


def build_linear_model(*input_shape):
    return keras.Sequential(
        [keras.Input(input_shape), keras.layers.Dense(1, use_bias=False)]
    )


@pytest.mark.parametrize(
    "sample_weight", [np.ones(6, "float32"), np.array([0, 2, 1, 0, 3, 1], "float32")]
)
def test_train_step_matches_formula_with_sample_weights(sample_weight):
    x = make_normal_array(6, 3)
    y = make_normal_array(6, 1, seed=1)
    model = build_linear_model(3)
    (kernel,) = model.get_weights()
    trainer = km.Adversarial(model, epsilon=0.5)
    trainer.compile(keras.optimizers.SGD(1.0), "mse", **km.recipes.compile_options())
    clean_loss = trainer.evaluate(x, y, sample_weight=sample_weight, verbose=0)
    history = trainer.fit(x, y, sample_weight=sample_weight, verbose=0).history

    directions = np.sign(x @ kernel - y) * kernel.T / np.linalg.norm(kernel)
    x_adversarial = x + 0.5 * directions
    x_combined = np.vstack([x, x_adversarial])
    loss_weights = np.tile(sample_weight, 2)[:, None] / 12
    residuals = x_combined @ kernel - np.vstack([y, y])
    weighted_losses = loss_weights * residuals**2
    assert clean_loss == pytest.approx(2 * weighted_losses[:6].sum(), rel=1e-5)
    assert history["loss"] == pytest.approx([weighted_losses.sum()], rel=1e-5)
    kernel_gradient = 2 * x_combined.T @ (loss_weights * residuals)
    assert_close(model.layers[0].kernel, kernel - kernel_gradient)


def test_perturbation_has_full_norm_for_tiny_gradient():
    model = build_linear_model(2)
    model.set_weights([np.array([[3e-15], [4e-15]])])
    trainer = km.Adversarial(model, epsilon=1.0)
    trainer.compile(keras.optimizers.SGD(0.0), "mse")
    logs = trainer.train_on_batch(np.array([[1.0, 0]]), np.zeros(1), return_dict=True)
    assert logs["loss"] * 1e30 == pytest.approx((3**2 + 8**2) / 2, rel=1e-4)


@pytest.mark.slow
def test_adversarial_supports_multiple_inputs_state_and_regularizers(tmp_path):
    inputs = {"size": keras.Input((2,)), "category": keras.Input((), dtype="int32")}
    category_embedding = keras.layers.Embedding(3, 2)(inputs["category"])
    h = keras.ops.concatenate([inputs["size"], category_embedding], axis=1)
    h = km.Maxout(8, kernel_regularizer="l2", activity_regularizer="l2")(h)
    h = km.HashedDropout(0.1)(keras.layers.BatchNormalization(momentum=0.8)(h))
    model = keras.Model(inputs, keras.layers.Dense(2, activation="softmax")(h))
    x = {"size": make_normal_array(96, 2), "category": np.arange(96, dtype="int32") % 3}
    y = (x["size"][:, 0] > 0).astype("int32")
    trainer = km.Adversarial(model, epsilon=0.1)
    trainer.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy")
    trainer.fit(x, y, epochs=10, verbose=0)
    assert (to_numpy(model(x)).argmax(1) == y).mean() > 0.9
    trainer.save(tmp_path / "trainer.keras")
    assert_close(keras.saving.load_model(tmp_path / "trainer.keras")(x), model(x))


def test_loss_equals_clean_loss_for_negligible_epsilon():
    def compute_losses(wrap_model):
        maxout_layer = km.Maxout(
            2,
            kernel_initializer=km.MaxoutNormal(seed=0),
            kernel_regularizer="l1",
            activity_regularizer="l2",
        )
        model = wrap_model(keras.Sequential([keras.Input((3,)), maxout_layer]))
        model.compile("sgd", "mse")
        x = make_normal_array(8, 3)
        y = make_normal_array(8, 2)
        return model.fit(x, y, epochs=2, verbose=0).history["loss"]

    expected_losses = compute_losses(lambda model: model)
    actual_losses = compute_losses(lambda model: km.Adversarial(model, epsilon=1e-8))
    assert actual_losses == pytest.approx(expected_losses, rel=1e-5)


def test_adversarial_rejects_negative_epsilon_and_integer_inputs():
    with pytest.raises(ValueError, match="`epsilon` must be"):
        km.Adversarial(build_linear_model(2), epsilon=-1)
    embedding_model = keras.Sequential(
        [keras.Input((), dtype="int32"), keras.layers.Embedding(3, 1)]
    )
    trainer = km.Adversarial(embedding_model, epsilon=1)
    trainer.compile("sgd", "mse")
    with pytest.raises(ValueError, match="floating-point input"):
        trainer.fit(np.arange(3), np.zeros(3), verbose=0)


def test_perturbation_applies_regardless_of_data_dtype():
    def compute_first_loss(dtype):
        model = build_linear_model(2)
        model.set_weights([np.array([[3.0], [4.0]])])
        trainer = km.Adversarial(model, epsilon=1.0)
        trainer.compile("sgd", "mse")
        x = np.array([[1, 0]], dtype)
        return trainer.fit(x, np.zeros(1), verbose=0).history["loss"][0]

    float32_loss = compute_first_loss("float32")
    assert compute_first_loss("uint8") == float32_loss
    assert float32_loss == pytest.approx(36.5)


def test_per_output_logged_losses_are_clean_losses():
    x = make_normal_array(8, 2)
    feature_input = keras.Input((2,))
    model = keras.Model(
        feature_input,
        {name: build_linear_model(2)(feature_input) for name in ("a", "b")},
    )
    y = {"a": make_normal_array(8, 1, seed=1), "b": make_normal_array(8, 1, seed=2)}
    trainer = km.Adversarial(model, epsilon=1.0)
    trainer.compile("sgd", {"a": "mse", "b": "mae"})
    clean_logs = trainer.evaluate(x, y, return_dict=True, verbose=0)
    history = trainer.fit(x, y, verbose=0).history
    assert history["loss"][0] > clean_logs["loss"] + 0.01
    for loss_name in ("a_loss", "b_loss"):
        assert history[loss_name] == pytest.approx([clean_logs[loss_name]], rel=1e-5)


class InputAccumulator(keras.Layer):
    """Accumulates the sum of its inputs, in training and in inference."""

    def build(self, input_shape):
        self.input_sum = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.input_sum.assign_add(keras.ops.stop_gradient(keras.ops.sum(x)))
        return x


def build_stateful_model(stateful):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((2, 3), batch_size=8),
            InputAccumulator(),
            keras.layers.Dropout(0.3, seed=1),
            keras.layers.SimpleRNN(4, stateful=stateful, unroll=True),
            km.Maxout(4),
            keras.layers.BatchNormalization(momentum=0.5),
            keras.layers.Dense(1),
        ]
    )


@pytest.mark.parametrize(
    "compile_options", [{}, {"run_eagerly": True, "jit_compile": False}]
)
@pytest.mark.parametrize(("epsilon", "learning_rate"), [(1e-8, 0.1), (5, 0.0)])
def test_non_trainable_state_matches_standard_training(
    epsilon, learning_rate, compile_options
):
    is_stateful = learning_rate == 0
    baseline_model = build_stateful_model(stateful=is_stateful)
    adversarial_model = build_stateful_model(stateful=is_stateful)
    for model in (baseline_model, km.Adversarial(adversarial_model, epsilon)):
        model.compile(keras.optimizers.SGD(learning_rate), "mse", **compile_options)
        model.fit(
            make_normal_array(16, 2, 3),
            make_normal_array(16, 1),
            batch_size=8,
            shuffle=False,
            verbose=0,
        )
    assert to_numpy(baseline_model.layers[4].moving_mean).all()
    variable_pairs = zip(
        adversarial_model.variables, baseline_model.variables, strict=True
    )
    for actual, expected in variable_pairs:
        assert_close(actual, expected)
    if is_stateful:
        expected_state = baseline_model.layers[2].states[0]
        assert_close(adversarial_model.layers[2].states[0], expected_state)


TWO_DEVICE_SCRIPT = """
x = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
states = []
with scope:
    for wrap_model in (lambda model: model, lambda model: km.Adversarial(model, 5.0)):
        keras.utils.set_random_seed(0)
        normalizations = [
            keras.layers.BatchNormalization(momentum=0.5, synchronized=synchronized)
            for synchronized in (False, keras.backend.backend() == "tensorflow")
        ]
        model = keras.Sequential([keras.Input((3,)), km.Maxout(3), *normalizations])
        trainer = wrap_model(model)
        trainer.compile(keras.optimizers.SGD(0.0), "mse")
        trainer.fit(x, x, batch_size=8, shuffle=False, verbose=0)
        states.append([weight.numpy() for weight in model.non_trainable_weights])
assert np.abs(states[0][0]).min() > 0.01
np.testing.assert_allclose(*states, atol=1e-5)
"""


@pytest.mark.slow
def test_non_trainable_state_matches_standard_training_on_two_devices():
    run_on_two_devices(TWO_DEVICE_SCRIPT)


@pytest.mark.parametrize("is_sparse_input", [False, True])
def test_sparse_inputs_train_like_dense_inputs(is_sparse_input):
    if is_sparse_input and BACKEND == "torch":
        pytest.skip("PyTorch has no sparse inputs")

    def train_kernel(x):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((5,), sparse=is_sparse_input), km.Maxout(2)]
        )
        trainer = km.Adversarial(model, epsilon=0.5)
        trainer.compile("sgd", "mse")
        trainer.fit(x, make_normal_array(8, 2), shuffle=False, verbose=0)
        return model.weights[0]

    x = make_normal_array(8, 5).clip(0)
    assert_close(train_kernel(scipy.sparse.csr_matrix(x)), train_kernel(x))


@pytest.mark.parametrize("l2_factor", [0, 0.3])
def test_hardest_half_matches_formula_after_preprocessing(tmp_path, l2_factor):
    x_raw = make_normal_array(6, 3) / 10
    y = make_normal_array(6, 1, seed=1)
    model = build_linear_model(3)
    sample_weight = np.array([1, 2, 1, 0, 3, 1], "float32")
    if l2_factor:
        model.layers[0].kernel.regularizer = keras.regularizers.L2(l2_factor)
    (kernel,) = model.get_weights()
    trainer = km.Adversarial(
        model, epsilon=0.5, preprocessing=keras.layers.Rescaling(10), hardest_half=True
    )
    trainer.compile(keras.optimizers.SGD(1.0), "mse")
    trainer.fit(x_raw, y, sample_weight=sample_weight, verbose=0)

    x = 10 * x_raw
    hardest_row_indices = np.argsort(np.abs(x @ kernel - y).ravel() * sample_weight)[3:]
    directions = np.sign(x @ kernel - y) * kernel.T / np.linalg.norm(kernel)
    x_adversarial = x + 0.5 * directions
    x_combined = np.vstack([x, x_adversarial[hardest_row_indices]])
    loss_weights = np.append(sample_weight, sample_weight[hardest_row_indices]) / 12
    residuals = x_combined @ kernel - np.vstack([y, y[hardest_row_indices]])
    loss_gradient = 2 * x_combined.T @ (loss_weights[:, None] * residuals)
    expected_kernel = kernel - loss_gradient - 2 * l2_factor * kernel
    assert_close(model.layers[0].kernel, expected_kernel)
    trainer.save(tmp_path / "trainer.keras")
    loaded_trainer = keras.saving.load_model(tmp_path / "trainer.keras")
    assert loaded_trainer.hardest_half
    assert_close(loaded_trainer(x_raw), x @ expected_kernel)


@pytest.mark.slow
def test_shared_backward_pass_matches_separate_passes():
    def train_one_step(optimizer):
        keras.utils.set_random_seed(0)
        size_input = keras.Input((2,))
        category_input = keras.Input((), dtype="int32")
        h = keras.ops.concatenate(
            [size_input, keras.layers.Embedding(3, 2)(category_input)], axis=1
        )
        h = km.Maxout(4)(h)
        h = keras.layers.BatchNormalization()(h)
        h = km.HashedNoise(0.3, seed=1)(h)
        model = keras.Model([size_input, category_input], keras.layers.Dense(1)(h))
        trainer = km.Adversarial(model, epsilon=0.5)
        trainer.compile(optimizer, "mse")
        trainer.train_on_batch(
            [make_normal_array(9, 2), np.arange(9) % 3], make_normal_array(9, 1)
        )
        return model.weights

    # With a `LossScaleOptimizer`, `Adversarial` runs separate backward passes.
    loss_scale_optimizer = keras.optimizers.LossScaleOptimizer(
        keras.optimizers.SGD(0.5)
    )
    actual_weights = train_one_step(keras.optimizers.SGD(0.5))
    expected_weights = train_one_step(loss_scale_optimizer)
    for actual, expected in zip(actual_weights, expected_weights, strict=True):
        assert_close(actual, expected)


class InputRecorder(keras.Layer):
    """Stores `last_inputs`: the perturbed inputs, after an eager training step."""

    def call(self, inputs):
        self.last_inputs = keras.ops.stop_gradient(inputs)
        return inputs


@pytest.mark.parametrize("dtype_policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("activation", [None, "softmax"])
def test_perturbation_of_confident_example_targets_nearest_class(
    dtype_policy, activation
):
    input_recorder = InputRecorder(dtype="float32")
    dense_layer = keras.layers.Dense(
        3, activation=activation, use_bias=False, dtype=dtype_policy
    )
    model = keras.Sequential([keras.Input((3,)), input_recorder, dense_layer])
    model.set_weights([np.eye(3)])
    # The true class's logit exceeds the second by up to 60, and the third by 20 more.
    x = np.array([[margin, 0, -20] for margin in (1, 10, 30, 60)], "float32")
    trainer = km.Adversarial(model, epsilon=2.0, dtype=dtype_policy)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=activation is None)
    trainer.compile(
        keras.optimizers.SGD(0.0), loss, run_eagerly=True, jit_compile=False
    )
    trainer.train_on_batch(x, np.zeros(4, "int32"))
    perturbation = to_numpy(input_recorder.last_inputs) - x
    assert_close(np.linalg.norm(perturbation, axis=1), np.full(4, 2), tolerance=1e-3)
    assert (perturbation[:, 1] > 1.4).all()
    assert dense_layer.dtype_policy.name == dtype_policy


def test_adversarial_accepts_crossentropy_alias():
    def compute_first_loss(loss):
        model = km.maxout_mlp(
            input_shape=(3,), hidden_units=(4,), output_units=3, seed=0
        )
        trainer = km.Adversarial(model, epsilon=0.1)
        trainer.compile("sgd", loss)
        return trainer.train_on_batch(make_normal_array(6, 3), np.arange(6) % 3)

    expected_loss = compute_first_loss("sparse_categorical_crossentropy")
    assert compute_first_loss("crossentropy") == pytest.approx(expected_loss)
