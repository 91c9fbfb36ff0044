"""Detecting whether an array of examples contains images."""

import math
from collections.abc import Sequence

import numpy as np

MIN_PIXEL_COUNT = 64
_MIN_SIDE_LENGTH = 5
_MAX_CHANNEL_COUNT = 4


def infer_image_shape(example_shape: Sequence[int]) -> tuple[int, int, int] | None:
    """Returns `(height, width, channels)`, or `None` if no image has this shape.

    Channels must be last. A flat example counts as a square grayscale image.
    """
    shape = tuple(example_shape)
    if len(shape) == 1:
        side_length = math.isqrt(shape[0])
        shape = (side_length, side_length)
    if len(shape) == 2:
        shape = (*shape, 1)
    if len(shape) != 3 or math.prod(shape) != math.prod(example_shape):
        return None
    height, width, channel_count = shape
    if min(height, width) < _MIN_SIDE_LENGTH or channel_count > _MAX_CHANNEL_COUNT:
        return None
    return height, width, channel_count


class ImageDetector:
    """Tests an array of examples for the three properties of images.

    Each caller requires the properties that it depends on. A permutation-invariant
    recipe may use only `has_pixel_range`, which ignores the order of the features.

    Args:
        x: The examples, along the first axis.
    """

    def __init__(self, x: np.ndarray) -> None:
        self._x = x

    def infer_shape(self) -> tuple[int, int, int] | None:
        """Returns `infer_image_shape` of one example's shape."""
        return infer_image_shape(self._x.shape[1:])

    def has_pixel_range(self) -> bool:
        """Returns whether there are many features that mostly share one value range."""
        feature_ranges = np.ptp(self._x.reshape(len(self._x), -1), axis=0)
        if len(feature_ranges) < MIN_PIXEL_COUNT:
            return False
        half_range = np.ptp(self._x) / 2
        return bool(half_range > 0 and np.median(feature_ranges) >= half_range)

    def has_spatial_correlation(self) -> bool:
        """Returns whether adjacent pixels correlate more than distant ones do."""
        image_shape = self.infer_shape()
        if image_shape is None:
            return False
        images = self._x.reshape(-1, *image_shape)
        value_range = np.ptp(images)
        images = images - images.mean(axis=0)
        if value_range != 0:
            images = images / value_range
        variance = (images * images).mean()
        for axis in (1, 2):
            max_shift = images.shape[axis] // 2
            adjacent_covariance = (images * np.roll(images, 1, axis)).mean()
            distant_covariance = (images * np.roll(images, max_shift, axis)).mean()
            if adjacent_covariance - distant_covariance <= variance / 10:
                return False
        return True
