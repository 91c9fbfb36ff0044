"""Three exact networks for parity. Only the truth table grows exponentially."""

import keras
import numpy as np

from keras_maxout import constructions


def build_truth_table_model(bit_count):
    truth_table_model = constructions.truth_table(
        bit_count, lambda rows: (rows > 0).sum(axis=1) % 2
    )
    # The table takes inputs of -1 and 1.
    return keras.Sequential([keras.layers.Rescaling(2, offset=-1), truth_table_model])


def build_sum_model(bit_count):
    sum_layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    bit_sums = np.arange(bit_count + 1)
    return keras.Sequential(
        [sum_layer, constructions.piecewise_linear(bit_sums, bit_sums % 2)]
    )


model_builders = {
    "truth table": build_truth_table_model,
    "XOR tree": constructions.parity,
    "function of the sum": build_sum_model,
}
for bit_count in (4, 8, 16):
    x = np.random.default_rng(0).integers(2, size=(200, bit_count)).astype("float32")
    for model_name, build_model in model_builders.items():
        model = build_model(bit_count)
        assert np.array_equal(model.predict_on_batch(x)[:, 0], x.sum(axis=1) % 2)
        nonzero_weight_count = sum(map(np.count_nonzero, model.get_weights()))
        print(
            f"{bit_count} bits, {model_name}: {nonzero_weight_count:,} non-zero weights"
        )
