"""Detecting features whose scale differs from that of a model's training data.

The checks apply to statistics of each example: the columns of a table, or the mean
and the largest magnitude of an image. Each check requires a fraction of the examples
to lie outside an interval, and the fewer examples there are, the wider that interval
is. Outliers, and batches of a single class, therefore pass.
"""

from typing import Any

import numpy as np

from keras_maxout.datasets.validation import squeeze_shape, validate_pixel_scale
from keras_maxout.utils.image_detection import ImageDetector

# `limits` extend the training range at each end by this multiple of its width.
_COLUMN_MARGIN = 2
_IMAGE_MEAN_MARGIN = 1
# The ratio between `typical_magnitudes` and the quartiles of every class, and the
# minimum ratio between a column's `magnitude_limits` and any training magnitude.
_MAGNITUDE_MARGIN_FACTOR = 10
# With fewer rows, the majority of a table's rows can be outliers by chance.
_MIN_MAJORITY_ROW_COUNT = 10
# With fewer rows, all rows can lie outside `typical_magnitudes` by chance.
_MIN_ATYPICAL_ROW_COUNT = 6
# With fewer rows, all rows can be outliers by chance.
_MIN_ALL_OUTLIERS_ROW_COUNT = 3
_MIN_ATYPICAL_FRACTION = 0.9
# `typical_magnitudes` include at least these quantiles of the non-zero magnitudes.
_TAIL_QUANTILES = (0.03, 0.97)
# A non-integer in this interval is evidence of a standardized column.
_MIN_NEGATIVE_Z_SCORE = -4
_MAX_NEGATIVE_Z_SCORE = -0.1
# A pixel below `-peak / ratio` is evidence of a centered image.
_PEAK_TO_NEGATIVE_PIXEL_RATIO = 20
_RELATIVE_ROUNDING_ERROR = 1e-9
_MAX_UINT8 = 255
_MAX_FLOAT32 = float(np.finfo("float32").max)
_TRAINING_DATA_NAME = "the model's training data"


def measure_feature_ranges(x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    """Returns the entries of `metrics.json` that describe the training examples.

    Args:
        x: The training examples.
        y: Their class indices.
    """
    is_image = x.ndim > 2 or ImageDetector(x).has_pixel_range()
    statistic_values, magnitudes = _compute_statistics(x, is_image)
    min_values = statistic_values.min(axis=0).astype(float)
    max_values = statistic_values.max(axis=0).astype(float)
    margin = (max_values - min_values) * _get_relative_margin(is_image)
    sorted_row_indices = np.argsort(y, kind="stable")
    class_offsets = np.flatnonzero(np.diff(y[sorted_row_indices])) + 1
    row_indices_by_class = np.split(sorted_row_indices, class_offsets)
    magnitude_limits = []
    typical_magnitudes = []
    for column_index, column_magnitudes in enumerate(magnitudes.T):
        # A model ignores a constant column, but most images share their peak value.
        is_constant = (
            not is_image and min_values[column_index] == max_values[column_index]
        )
        if is_constant or not column_magnitudes.any():
            magnitude_limits.append((0.0, _MAX_FLOAT32))
            typical_magnitudes.append((0.0, _MAX_FLOAT32))
            continue
        column_magnitudes = column_magnitudes.astype(float)
        magnitude_limits.append(_compute_magnitude_limits(column_magnitudes, is_image))
        typical_magnitudes.append(
            _compute_typical_magnitudes(column_magnitudes, row_indices_by_class)
        )
    return {
        "smallest_feature": float(x.min()),
        "largest_feature": float(x.max()),
        "limits": [(min_values - margin).tolist(), (max_values + margin).tolist()],
        "magnitude_limits": np.transpose(magnitude_limits).tolist(),
        "typical_magnitudes": np.transpose(typical_magnitudes).tolist(),
    }


class FeatureRangeValidator:
    """Compares batches of examples with a run's `metrics.json`, in constant memory.

    Args:
        metrics: The content of `metrics.json`.
        example_shape: The input shape of the model, without the batch axis.
    """

    def __init__(self, metrics: dict[str, Any], example_shape: tuple[int, ...]) -> None:
        self._metrics = metrics
        self._value_limits = np.array(metrics.get("limits", [[0.0], [0.0]]))
        has_single_statistic = self._value_limits.shape[1] == 1
        has_several_features = len(squeeze_shape(example_shape)) > 0
        self._is_image = has_single_statistic and has_several_features

        # Removing the margins from `limits` recovers the training range.
        lower_limit, upper_limit = self._value_limits
        relative_margin = _get_relative_margin(self._is_image)
        range_width = (upper_limit - lower_limit) / (1 + 2 * relative_margin)
        min_values = lower_limit + relative_margin * range_width
        min_values[np.abs(min_values) < _RELATIVE_ROUNDING_ERROR * range_width] = 0
        max_values = min_values + range_width
        self._has_nonzero_range = range_width > 0
        self._includes_zero = (min_values <= 0) & (max_values >= 0)
        if self._is_image:
            self._is_non_negative = metrics.get("smallest_feature", -1) >= 0
        else:
            self._is_non_negative = self._has_nonzero_range & (min_values >= 0)

        derived_magnitude_limits, derived_typical_magnitudes = (
            self._derive_magnitude_intervals(min_values, max_values)
        )
        self._magnitude_limits = np.array(
            metrics.get("magnitude_limits", derived_magnitude_limits)
        )
        self._typical_magnitudes = np.array(
            metrics.get("typical_magnitudes", derived_typical_magnitudes)
        )
        self._row_count = 0
        self._feature_count = 0
        self._max_feature_value = -np.inf
        self._first_row_magnitudes: np.ndarray | None = None
        self._row_counts_by_mask: dict[str, np.ndarray] = {}

    def update(self, x: np.ndarray) -> None:
        """Counts the examples in the batch `x` that lie outside each interval."""
        self._row_count += len(x)
        self._feature_count = x[0].size
        self._max_feature_value = max(self._max_feature_value, float(x.max()))
        statistic_values, magnitudes = _compute_statistics(x, self._is_image)
        if self._first_row_magnitudes is None:
            self._first_row_magnitudes = magnitudes[0].copy()
        # Zero is the same on every scale, and often encodes a missing value.
        is_nonzero = magnitudes > 0
        if self._is_image:
            min_pixels = x.reshape(len(x), -1).min(axis=1, keepdims=True)
            is_centered = min_pixels < -magnitudes / _PEAK_TO_NEGATIVE_PIXEL_RATIO
        else:
            is_centered = (
                (statistic_values > _MIN_NEGATIVE_Z_SCORE)
                & (statistic_values < _MAX_NEGATIVE_Z_SCORE)
                # An integer such as -1 encodes a missing value, and is not a z-score.
                & (statistic_values != np.round(statistic_values))
            )
        is_outside_limits = _is_outside_interval(statistic_values, self._value_limits)
        is_atypical = _is_outside_interval(magnitudes, self._typical_magnitudes)
        min_magnitude, max_magnitude = self._magnitude_limits
        masks_by_name = {
            "nonzero": is_nonzero,
            "differs_from_first": magnitudes != self._first_row_magnitudes,
            "outside_limits": self._has_nonzero_range & is_outside_limits,
            "centered": self._is_non_negative & is_centered,
            "too_small": is_nonzero & (magnitudes < min_magnitude),
            "too_large": magnitudes > max_magnitude,
            "atypical": is_nonzero & is_atypical,
        }
        for mask_name, mask in masks_by_name.items():
            previous_counts = self._row_counts_by_mask.get(mask_name, 0)
            self._row_counts_by_mask[mask_name] = previous_counts + mask.sum(axis=0)

    def validate(self, source_name: object) -> None:
        """Raises `ValueError` if the examples passed to `update` are on another scale.

        Args:
            source_name: Identifies the examples in the error message.
        """
        if max_training_value := self._metrics.get("largest_feature"):
            validate_pixel_scale(
                self._feature_count,
                self._max_feature_value,
                str(source_name),
                max_training_value,
                _TRAINING_DATA_NAME,
            )
        is_rescaled = self._find_rescaled_statistics()
        if not is_rescaled.any():
            return
        if self._is_image:
            raise ValueError(
                f"The pixel values in {source_name} are far higher or lower than those "
                f"in {_TRAINING_DATA_NAME}. Pass images with the same scale and "
                "background."
            )
        column_names = self._metrics.get("columns")
        if not column_names:
            column_names = range(self._feature_count)
        raise ValueError(
            f"Column {column_names[is_rescaled.argmax()]!r} of {source_name} lies far "
            f"outside its value range in {_TRAINING_DATA_NAME}. Pass it on the same "
            "scale and do not standardize it: the model includes its own preprocessing."
        )

    def _find_rescaled_statistics(self) -> np.ndarray:
        """Returns a mask of the statistics that fail any check."""
        row_counts_by_mask = self._row_counts_by_mask
        row_count = self._row_count
        is_too_small = row_counts_by_mask["too_small"] > row_count / 2
        if row_count < _MIN_ALL_OUTLIERS_ROW_COUNT and not self._is_image:
            # If the range includes 0, a single value can be arbitrarily close to it.
            is_too_small &= ~self._includes_zero
        is_too_large = row_counts_by_mask["too_large"] > row_count / 2

        nonzero_counts = row_counts_by_mask["nonzero"]
        is_atypical = (
            row_counts_by_mask["atypical"] >= _MIN_ATYPICAL_FRACTION * nonzero_counts
        )
        if not self._is_image:
            # Rows of one group can share a value, which is a single observation.
            is_atypical &= row_counts_by_mask["differs_from_first"] > 0
        is_atypical &= nonzero_counts >= _MIN_ATYPICAL_ROW_COUNT

        is_rescaled = is_too_small | is_too_large | is_atypical
        if row_count >= _MIN_MAJORITY_ROW_COUNT or self._is_image:
            is_rescaled |= row_counts_by_mask["outside_limits"] > row_count / 2
            is_rescaled |= row_counts_by_mask["centered"] > row_count / 4
        elif row_count >= _MIN_ALL_OUTLIERS_ROW_COUNT:
            is_rescaled |= row_counts_by_mask["outside_limits"] == row_count
        return is_rescaled

    def _derive_magnitude_intervals(
        self, min_values: np.ndarray, max_values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `magnitude_limits` and `typical_magnitudes` for a training range.

        The `metrics.json` of a run up to format 5 has neither key.
        """
        magnitude_limits = np.zeros((2, len(min_values)))
        magnitude_limits[1] = _MAX_FLOAT32
        typical_magnitudes = magnitude_limits.copy()
        if self._is_image:
            # Nearly every 8-bit image has a pixel above a tenth of the range.
            if self._metrics.get("largest_feature") == _MAX_UINT8 and min_values[0] > 0:
                typical_magnitudes[0] = _MAX_UINT8 / _MAGNITUDE_MARGIN_FACTOR
        else:
            for column_index in np.flatnonzero(
                (min_values > 0) & (min_values < max_values)
            ):
                margin_factor = (
                    _MAGNITUDE_MARGIN_FACTOR
                    * max_values[column_index]
                    / min_values[column_index]
                )
                magnitude_limits[0, column_index] = (
                    min_values[column_index] / margin_factor
                )
        return magnitude_limits, typical_magnitudes


def _get_relative_margin(is_image: bool) -> int:
    return _IMAGE_MEAN_MARGIN if is_image else _COLUMN_MARGIN


def _compute_statistics(x: np.ndarray, is_image: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns values and magnitudes, each of shape `(examples, statistics)`."""
    x = x.reshape(len(x), -1)
    if not is_image:
        return x, np.abs(x)
    peak_magnitudes = np.maximum(
        x.max(axis=1, keepdims=True), -x.min(axis=1, keepdims=True)
    )
    return x.mean(axis=1, keepdims=True), peak_magnitudes


def _compute_magnitude_limits(
    magnitudes: np.ndarray, is_image: bool
) -> tuple[float, float]:
    """Returns one column's `magnitude_limits`, which should contain even outliers."""
    nonzero_magnitudes = magnitudes[magnitudes > 0]
    if len(nonzero_magnitudes) < _MIN_MAJORITY_ROW_COUNT:
        return 0.0, _MAX_FLOAT32
    min_magnitude, lower_quartile, max_magnitude = np.quantile(
        nonzero_magnitudes, [0, 0.25, 1]
    )
    # The longer a tail is in the training data, the further new data can exceed it.
    if is_image:
        # The maximum of many pixels varies less than a single value does.
        lower_limit = min_magnitude / max(
            _MAGNITUDE_MARGIN_FACTOR / 2, max_magnitude / min_magnitude
        )
    else:
        lower_limit = min_magnitude / (
            _MAGNITUDE_MARGIN_FACTOR * max_magnitude / min_magnitude
        )
    upper_limit = max_magnitude * max(
        _MAGNITUDE_MARGIN_FACTOR, max_magnitude / lower_quartile
    )
    return lower_limit, min(upper_limit, _MAX_FLOAT32)


def _compute_typical_magnitudes(
    magnitudes: np.ndarray, row_indices_by_class: list[np.ndarray]
) -> tuple[float, float]:
    """Returns an interval that contains most non-zero magnitudes of every class."""
    min_quartile = np.inf
    max_quartile = 0.0
    for row_indices in row_indices_by_class:
        class_magnitudes = magnitudes[row_indices]
        sorted_magnitudes = np.sort(class_magnitudes[class_magnitudes > 0])
        nonzero_count = len(sorted_magnitudes)
        if nonzero_count > 0:
            min_quartile = min(min_quartile, sorted_magnitudes[nonzero_count // 4])
            max_quartile = max(max_quartile, sorted_magnitudes[3 * nonzero_count // 4])
    # If the values span many orders of magnitude, many lie beyond the scaled quartiles.
    lower_quantile, upper_quantile = np.quantile(
        magnitudes[magnitudes > 0], _TAIL_QUANTILES
    )
    lower_limit = min(min_quartile / _MAGNITUDE_MARGIN_FACTOR, lower_quantile)
    upper_limit = max(max_quartile * _MAGNITUDE_MARGIN_FACTOR, upper_quantile)
    return lower_limit, upper_limit


def _is_outside_interval(values: np.ndarray, interval: np.ndarray) -> np.ndarray:
    return (values < interval[0]) | (values > interval[1])
