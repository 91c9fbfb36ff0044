"""Measuring the properties of a dataset that determine a recipe's preset."""

import enum

import numpy as np
from keras import ops

from keras_maxout.datasets import Dataset
from keras_maxout.layers.preprocessing import MAX_PCA_FEATURES, PrincipalComponents
from keras_maxout.models.class_margin import compute_squared_distances
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.image_detection import ImageDetector
from keras_maxout.utils.sampling import sample_row_indices

_MIN_IMAGE_COUNT = 100
_COMPONENT_COUNT = 64
_MAX_EASY_ERROR_RATE = 0.12
# A table with more rows needs no model selection.
_MAX_SMALL_TABLE_ROW_COUNT = 20_000
_MIN_DISTORTED_SIDE_LENGTH = 8
_DETECTION_IMAGE_COUNT = 500


class DataProfile(enum.Enum):
    """The types of data that need different presets."""

    EASY_IMAGES = enum.auto()
    HARD_IMAGES = enum.auto()
    SMALL_TABLE = enum.auto()
    LARGE_TABLE = enum.auto()


def profile_dataset(data: Dataset) -> DataProfile:
    """Classifies the training split, independently of the order of its features."""
    row_indices = sample_row_indices(len(data.x_train))
    x, y = data.x_train[row_indices], data.y_train[row_indices]
    has_valid_size = x[0].size <= MAX_PCA_FEATURES and len(x) >= _MIN_IMAGE_COUNT
    if has_valid_size and ImageDetector(x).has_pixel_range():
        error_rate = _estimate_neighbor_error_rate(x, y)
        if error_rate is not None:
            is_easy = error_rate <= _MAX_EASY_ERROR_RATE
            return DataProfile.EASY_IMAGES if is_easy else DataProfile.HARD_IMAGES
    is_small = len(data.x_train) <= _MAX_SMALL_TABLE_ROW_COUNT
    return DataProfile.SMALL_TABLE if is_small else DataProfile.LARGE_TABLE


def validate_distortable_images(x: np.ndarray) -> None:
    """Raises `ValueError` unless `x` has images, or flattened square ones."""
    detector = ImageDetector(x[sample_row_indices(len(x), _DETECTION_IMAGE_COUNT)])
    image_shape = detector.infer_shape()
    if image_shape is None or min(image_shape[:2]) < _MIN_DISTORTED_SIDE_LENGTH:
        raise ValueError(
            "The recipe 'distort' needs images with sides of at least "
            f"{_MIN_DISTORTED_SIDE_LENGTH} pixels and any channels last. "
            + format_received(example_shape=x.shape[1:])
        )
    if not detector.has_spatial_correlation():
        raise ValueError(
            "The recipe 'distort' needs images, but adjacent features of this data are "
            "no more correlated than distant ones."
        )


def _estimate_neighbor_error_rate(x: np.ndarray, y: np.ndarray) -> float | None:
    """Returns the 1-nearest-neighbor error rate on the principal components of `x`.

    Returns `None` if the components lose the classes. They must halve the errors of the
    majority-class baseline and, in every class, nearly match a linear classifier on all
    features, which also detects a signal of low variance.
    """
    pca_layer = PrincipalComponents(_COMPONENT_COUNT)
    pca_layer.adapt(x)
    squared_distances = compute_squared_distances(ops.convert_to_numpy(pca_layer(x)))
    query_count = len(squared_distances)
    x_query, x_reference = np.split(x.reshape(len(x), -1), [query_count])
    y_query, y_reference = np.split(y, [query_count])
    neighbor_errors = y_reference[squared_distances.argmin(axis=1)] != y_query
    linear_errors = _predict_with_ridge(x_reference, y_reference, x_query) != y_query

    class_sizes = np.bincount(y_query)
    max_error_count = min(
        1.25 * linear_errors.sum() + query_count / 100,
        (query_count - class_sizes.max()) / 2,
    )
    excess_by_class = np.bincount(y_query, neighbor_errors.astype(int) - linear_errors)
    is_class_lost = excess_by_class > class_sizes / 5 + np.sqrt(class_sizes)
    if neighbor_errors.sum() > max_error_count or is_class_lost.any():
        return None
    return float(neighbor_errors.mean())


def _predict_with_ridge(
    x: np.ndarray, y: np.ndarray, x_query: np.ndarray
) -> np.ndarray:
    """Classifies `x_query` by least squares, with a small ridge on each feature."""
    mean = x.mean(axis=0)
    x = x - mean
    targets = np.equal.outer(y, np.arange(y.max() + 1))
    scatter = (x.T @ x).astype("float64")
    scatter += np.diag(1e-4 * scatter.diagonal() + 1e-30)
    weights = np.linalg.solve(scatter, x.T @ targets.astype(x.dtype))
    return ((x_query - mean) @ weights + targets.mean(axis=0)).argmax(axis=1)
