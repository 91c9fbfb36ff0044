"""The commands of `keras-maxout` as Python functions."""

from keras_maxout.runs.inspect_command import inspect
from keras_maxout.runs.predict_command import predict
from keras_maxout.runs.prune_command import prune
from keras_maxout.runs.train_command import train

__all__ = ["inspect", "predict", "prune", "train"]
