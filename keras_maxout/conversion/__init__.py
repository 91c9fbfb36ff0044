"""Converting a ReLU network to a maxout network with the same outputs."""

from keras_maxout.conversion.convert import from_relu

__all__ = ["from_relu"]
