"""One unit of five pieces learns convex functions, but no non-convex one."""

import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_maxout as km

STEP_COUNT = 2000

x = np.linspace(-2, 2, 200, dtype="float32")[:, None]
targets_by_name = {
    "ReLU": np.maximum(x, 0),
    "absolute value": np.abs(x),
    "parabola": x**2,
    "sine": np.sin(2 * x),
}
# Units share no weights, so one layer fits the four targets independently.
keras.utils.set_random_seed(0)
layer = km.Maxout(len(targets_by_name), pieces=5)
model = keras.Sequential([keras.Input((1,)), layer])
y = np.hstack(list(targets_by_name.values()))
learning_rate_schedule = keras.optimizers.schedules.CosineDecay(0.05, STEP_COUNT)
model.compile(keras.optimizers.Adam(learning_rate_schedule), "mse")
for _ in range(STEP_COUNT):
    model.train_on_batch(x, y)

rms_errors = np.sqrt(np.mean((model.predict_on_batch(x) - y) ** 2, axis=0))
(piece_usage,) = km.piece_usage(model, x).values()
figure, axes = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
for unit_index, (target_name, target) in enumerate(targets_by_name.items()):
    ax = km.plots.activation(layer, unit_index, span=(-2, 2), ax=axes[unit_index])
    ax.get_legend().remove()
    ax.plot(x, target, "k:")
    ax.set(title=target_name, xlabel="x", ylim=(-1.5, 4.2))
    active_piece_count = np.count_nonzero(piece_usage[unit_index])
    print(
        f"{target_name}: RMS error {rms_errors[unit_index]:.3f}, "
        f"{active_piece_count} active pieces"
    )
figure.savefig("learned-activations.png", dpi=90)
