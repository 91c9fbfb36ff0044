"""A hard threshold has zero gradient; a steep logistic approximates it and trains."""

import keras
import numpy as np
from keras import ops

x = np.random.default_rng(0).uniform(-1, 1, (400, 2)).astype("float32")
y = (x[:, 0] * x[:, 1] < 0).astype("int32")


def apply_threshold(z):
    # TensorFlow raises an error for a missing gradient; `0 * z` makes the gradient 0.
    return ops.cast(z > 0, z.dtype) + 0 * z


def make_logistic_activation(scale):
    return lambda z: ops.sigmoid(scale * z)


activations_by_name = {"hard threshold": apply_threshold}
for scale in (1, 10, 1000):
    activations_by_name[f"logistic({scale} z)"] = make_logistic_activation(scale)

for activation_name, activation in activations_by_name.items():
    keras.utils.set_random_seed(0)
    hidden_layer = keras.layers.Dense(8, activation)
    model = keras.Sequential(
        [keras.Input((2,)), hidden_layer, keras.layers.Dense(1, "sigmoid")]
    )
    initial_kernel = hidden_layer.get_weights()[0].copy()
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")
    for _ in range(500):
        model.train_on_batch(x, y)

    predictions = model.predict_on_batch(x)[:, 0] > 0.5
    accuracy = np.mean(predictions == y)
    max_weight_change = np.abs(hidden_layer.get_weights()[0] - initial_kernel).max()
    z = ops.linspace(-1.0, 1.0, 1000)
    mean_distance = float(ops.mean(ops.abs(activation(z) - apply_threshold(z))))
    print(
        f"{activation_name}: mean distance from the threshold {mean_distance:.3f}, "
        f"largest hidden weight change {max_weight_change:.1f}, {accuracy:.0%} accuracy"
    )
