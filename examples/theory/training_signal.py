"""Counts the maxout and ReLU units that receive a gradient, on mnist-sample."""

import keras
import numpy as np

import keras_maxout as km

dataset = km.load_data("mnist-sample")
x = dataset.x_train.reshape(-1, 784) / 255
y = dataset.y_train

for activation_name, pieces, min_zero in (("ReLU", 1, True), ("maxout", 5, False)):
    keras.utils.set_random_seed(0)
    hidden_layers = [km.Maxout(120, pieces, min_zero=min_zero) for _ in range(2)]
    model = keras.Sequential([keras.Input((784,)), km.HashedDropout(0.2)])
    for layer in hidden_layers:
        model.add(layer)
        model.add(km.HashedDropout(0.5))
    model.add(keras.layers.Dense(10, "softmax"))
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=100, epochs=10, verbose=0)

    for layer_number, layer_usage in enumerate(
        km.piece_usage(model, x).values(), start=1
    ):
        # A unit propagates a gradient for an example if one of its pieces wins.
        unit_active_rates = np.array([win_rates.sum() for win_rates in layer_usage])
        dead_piece_fraction = (
            len(layer_usage.dead_pieces) / layer_usage.index_sets.width
        )
        print(
            f"{activation_name}, layer {layer_number}: "
            f"no gradient for {1 - unit_active_rates.mean():.1%} of units per example "
            f"and {np.mean(unit_active_rates == 0):.1%} on all examples; "
            f"{dead_piece_fraction:.1%} of pieces are dead"
        )
