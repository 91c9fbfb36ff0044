"""A unit whose pieces are shifted copies of one filter is invariant to those shifts."""

import matplotlib.pyplot as plt
import numpy as np

import keras_maxout as km

SIGNAL_LENGTH = 40


def make_wavelet(shift):
    offsets = np.arange(SIGNAL_LENGTH) - SIGNAL_LENGTH // 2 - shift
    wavelet = np.exp(-((offsets / 3) ** 2)) * np.cos(offsets)
    return wavelet / np.linalg.norm(wavelet)


filter_shifts = range(-4, 5)
index_set_by_name = {"1 piece": [4], "3 pieces": [3, 4, 5], "9 pieces": range(9)}
layer = km.Maxout(index_sets=list(index_set_by_name.values()), use_bias=False)
layer.build((None, SIGNAL_LENGTH))
layer.set_weights([np.column_stack([make_wavelet(shift) for shift in filter_shifts])])

input_shifts = np.arange(-10, 11)
x = np.array([make_wavelet(shift) for shift in input_shifts])
responses = np.asarray(layer(x))

figure, ax = plt.subplots(figsize=(6, 3), layout="constrained")
for index_set_name, response in zip(index_set_by_name, responses.T, strict=True):
    ax.plot(input_shifts, response, marker=".", label=index_set_name)
    invariant_shifts = input_shifts[response > 0.999].tolist()
    print(f"{index_set_name}: full response at the shifts {invariant_shifts}")
ax.set(xlabel="shift of the input", ylabel="output of the unit")
ax.set_xticks(input_shifts[::2])
ax.legend()
figure.savefig("shift-invariance.png")
