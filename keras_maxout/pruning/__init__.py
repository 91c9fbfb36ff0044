"""Removing the least important pieces and units from a trained model."""

from keras_maxout.pruning.prune import prune

__all__ = ["prune"]
