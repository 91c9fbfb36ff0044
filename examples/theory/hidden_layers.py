"""XOR needs a hidden layer, and that layer needs a nonlinearity such as the max."""

import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_maxout as km

rng = np.random.default_rng(0)
corners = rng.choice([-1, 1], (400, 2))
x = (corners + rng.normal(0, 0.25, corners.shape)).astype("float32")
y = (corners[:, 0] != corners[:, 1]).astype("int32")


def train_classifier(description, hidden_layers):
    model = keras.Sequential(
        [keras.Input((2,)), *hidden_layers, keras.layers.Dense(1, "sigmoid")]
    )
    model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy")
    for _ in range(300):
        model.train_on_batch(x, y)
    predictions = model.predict_on_batch(x)[:, 0] > 0.5
    print(f"{description}: {np.mean(predictions == y):.0%} accuracy")
    return model


keras.utils.set_random_seed(0)
linear_model = train_classifier("no hidden layer", [])
affine_layers = [km.Maxout(8, pieces=1) for _ in range(3)]
train_classifier("three layers of one piece", affine_layers)
maxout_model = train_classifier("two units of two pieces", [km.Maxout(2, pieces=2)])

# A composition of affine layers is one affine layer.
composed_kernel = np.eye(2)
composed_bias = np.zeros(2)
for layer in affine_layers:
    layer_kernel, layer_bias = layer.get_weights()
    composed_kernel = composed_kernel @ layer_kernel
    composed_bias = composed_bias @ layer_kernel + layer_bias
affine_outputs = keras.Sequential(affine_layers).predict_on_batch(x)
max_difference = np.abs(affine_outputs - x @ composed_kernel - composed_bias).max()
print(f"the three layers differ from one affine layer by {max_difference:.0e}")

hidden_layer, output_layer = maxout_model.layers
hidden_features = keras.Sequential([hidden_layer]).predict_on_batch(x)
head_model = keras.Sequential([keras.Input((2,)), output_layer])
figure, axes = plt.subplots(1, 3, figsize=(10, 3.3), layout="constrained")
km.plots.decision_boundary(linear_model, x, y, ax=axes[0])
axes[0].set(title="linear model")
km.plots.decision_boundary(maxout_model, x, y, ax=axes[1])
axes[1].set(title="two maxout units")
km.plots.decision_boundary(head_model, hidden_features, y, ax=axes[2])
axes[2].set(title="the same, seen by the last layer", xlabel="unit 0", ylabel="unit 1")
figure.savefig("hidden-layers.png", dpi=90)
