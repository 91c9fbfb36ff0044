"""Disjoint sets of k pieces give the next layer k times fewer weights."""

import keras

import keras_maxout as km

WIDTH = 1200
overlapping_sets = km.IndexSets.sliding(WIDTH - 4, pieces=5, stride=1)
first_layer_by_description = {
    "ReLU": keras.layers.Dense(WIDTH, "relu"),
    "2 pieces": km.Maxout(WIDTH // 2, pieces=2),
    "5 pieces": km.Maxout(WIDTH // 5, pieces=5),
    "5 pieces, overlapping": km.Maxout(index_sets=overlapping_sets),
}
for description, first_layer in first_layer_by_description.items():
    next_layer = keras.layers.Dense(WIDTH)
    # Constructing the model builds both layers.
    keras.Sequential([keras.Input((784,)), first_layer, next_layer])
    first_kernel = first_layer.get_weights()[0]
    next_kernel = next_layer.get_weights()[0]
    print(
        f"{description}: {first_kernel.size:,} weights, "
        f"and {next_kernel.size:,} in the next layer"
    )
