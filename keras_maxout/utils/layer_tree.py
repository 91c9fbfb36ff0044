"""Traversal of nested Keras layers."""

import keras


def get_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the direct sublayers of `layer`, excluding input layers."""
    # `layers` is defined only on `keras.Model`, but its getter accepts any layer.
    sublayers = keras.Model.layers.fget(layer)
    return [
        sublayer
        for sublayer in sublayers
        if not isinstance(sublayer, keras.layers.InputLayer)
    ]


def flatten_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns `layer` and all of its descendants in pre-order, without duplicates."""
    layers = [layer]
    for sublayer in get_sublayers(layer):
        layers += flatten_layers(sublayer)
    return list(dict.fromkeys(layers))


def find_layer[T](model: keras.Model, layer_class: type[T]) -> T | None:
    """Returns the first direct sublayer of `model` that is a `layer_class`."""
    matches = (layer for layer in model.layers if isinstance(layer, layer_class))
    return next(matches, None)


def get_own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the weights of `layer` that belong to none of its sublayers."""
    sublayer_weight_ids = {
        id(weight) for sublayer in get_sublayers(layer) for weight in sublayer.weights
    }
    return [weight for weight in layer.weights if id(weight) not in sublayer_weight_ids]
