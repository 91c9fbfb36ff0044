"""Measuring how often each piece of a maxout layer wins its unit."""

from keras_maxout.inspection.callbacks import PieceUsageLogger
from keras_maxout.inspection.usage import LayerUsage, Usage, piece_usage

__all__ = ["LayerUsage", "PieceUsageLogger", "Usage", "piece_usage"]
