"""Regression and classification use the same hidden layers; only the head differs."""

import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_maxout as km

STEP_COUNT = 500
TRAIN_SLICE = slice(0, None, 2)
TEST_SLICE = slice(1, None, 2)


def train_mlp(x, y, output_units, output_activation, loss):
    model = km.maxout_mlp(
        input_shape=x.shape[1:],
        hidden_units=(16, 16),
        output_units=output_units,
        output_activation=output_activation,
        input_dropout=0,
        hidden_dropout=0,
        max_norm=None,
        seed=0,
    )
    learning_rate_schedule = keras.optimizers.schedules.CosineDecay(0.02, STEP_COUNT)
    model.compile(keras.optimizers.Adam(learning_rate_schedule), loss)
    for _ in range(STEP_COUNT):
        model.train_on_batch(x[TRAIN_SLICE], y[TRAIN_SLICE])
    return model


rng = np.random.default_rng(0)
figure, axes = plt.subplots(1, 2, figsize=(8, 3.3), layout="constrained")

x = np.linspace(-2, 2, 400, dtype="float32")[:, None]
y = np.sin(3 * x) + rng.normal(0, 0.1, x.shape)
regressor = train_mlp(x, y, output_units=1, output_activation=None, loss="mse")
predictions = regressor.predict_on_batch(x)
rms_error = np.sqrt(np.mean((predictions - y)[TEST_SLICE] ** 2))
print(f"regression: RMS error {rms_error:.2f} on held-out points, with noise of 0.10")
axes[0].plot(x, y, ".", color="0.7", markersize=3)
axes[0].plot(x, predictions)
axes[0].set(title="one linear output", xlabel="x", ylabel="y")

# Three interleaved spirals.
y = np.arange(600) % 3
radius = rng.uniform(0.15, 1, len(y))
angle = 2 * np.pi * y / 3 + 4 * radius + rng.normal(0, 0.2, len(y))
x = np.column_stack([radius * np.cos(angle), radius * np.sin(angle)]).astype("float32")
loss = "sparse_categorical_crossentropy"
classifier = train_mlp(x, y, output_units=3, output_activation="softmax", loss=loss)
is_correct = classifier.predict_on_batch(x).argmax(axis=1) == y
print(f"three classes: {is_correct[TEST_SLICE].mean():.0%} accuracy on held-out points")
km.plots.decision_boundary(classifier, x, y, ax=axes[1])
axes[1].set(title="a softmax over 3 outputs")
figure.savefig("two-heads.png", dpi=90)
