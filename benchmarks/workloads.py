"""The inputs, models and training calls that several suites share."""

from typing import NamedTuple

import baselines
import keras
import numpy as np
from baselines import CLASS_COUNT, FEATURE_COUNT
from keras import layers

import keras_maxout as km


class LayerSize(NamedTuple):
    """The size of a maxout layer: a convolution with `kernel_size`, otherwise dense."""

    input_shape: tuple[int, ...]
    units: int
    pieces: int
    kernel_size: int | None = None

    def __str__(self):
        description = f"{self.units}x{self.pieces} on {self.input_shape}"
        if self.kernel_size:
            description += f", kernel size {self.kernel_size}"
        return description


def make_normal_array(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def make_fit_epoch_runner(
    model, batch_size, step_count, optimizer="adam", **compile_options
):
    """Compiles a classifier, and returns a function that runs `fit` for one epoch."""
    x = make_normal_array(batch_size * step_count, *model.input_shape[1:])
    y = np.arange(len(x)) % CLASS_COUNT
    loss = "sparse_categorical_crossentropy"
    model.compile(optimizer, loss, metrics=["accuracy"], **compile_options)
    return lambda: model.fit(x, y, batch_size, verbose=0)


def build_maxout_mlp():
    return km.maxout_mlp((FEATURE_COUNT,))


def build_mlp_pair():
    """Returns the published MLP in both implementations, by name."""
    return {"baseline": baselines.build_keras_mlp(), "keras-maxout": build_maxout_mlp()}


def build_single_layer_pair(layer_size):
    """Returns a classifier with one maxout layer in both implementations, by name."""
    input_shape, units, pieces, kernel_size = layer_size
    if kernel_size:
        linear_layer = layers.Conv2D(units * pieces, kernel_size)
        maxout_layer = km.MaxoutConv2D(units, kernel_size, pieces=pieces)
    else:
        linear_layer = layers.Dense(units * pieces)
        maxout_layer = km.Maxout(units, pieces)

    def apply_baseline(x):
        return baselines.compute_strided_max(linear_layer(x), pieces)

    return {
        "baseline": _build_classifier(input_shape, apply_baseline),
        "keras-maxout": _build_classifier(input_shape, maxout_layer),
    }


def _build_classifier(input_shape, hidden_layer):
    features = keras.Input(input_shape, name="features")
    h = layers.Flatten()(hidden_layer(features))
    return keras.Model(features, layers.Dense(CLASS_COUNT, "softmax")(h))
