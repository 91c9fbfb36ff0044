"""The Keras layers: maxout, dropout and noise, preprocessing and augmentation."""

from keras_maxout.layers.activation import MaxoutActivation
from keras_maxout.layers.convolution import MaxoutConv1D, MaxoutConv2D
from keras_maxout.layers.dense import Maxout
from keras_maxout.layers.distortion import RandomDistortion
from keras_maxout.layers.noise import HashedDropout, HashedNoise
from keras_maxout.layers.pooling import MaxoutPooling
from keras_maxout.layers.preprocessing import (
    PrincipalComponents,
    RangeScaling,
    RobustScaling,
)

__all__ = [
    "HashedDropout",
    "HashedNoise",
    "Maxout",
    "MaxoutActivation",
    "MaxoutConv1D",
    "MaxoutConv2D",
    "MaxoutPooling",
    "PrincipalComponents",
    "RandomDistortion",
    "RangeScaling",
    "RobustScaling",
]
