"""Validation of the size, scale, precision and columns of data from any source.

An `origin` argument identifies the array or file in an error message.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_maxout.datasets.messages import format_names
from keras_maxout.utils.image_detection import MIN_PIXEL_COUNT

FLOAT32_BYTES = 4
MAX_BYTES = 2**32
# A source that need not fit in memory is read about this many values at a time.
MAX_CHUNK_VALUE_COUNT = 2**21

_MAX_PRECISION_SAMPLE_VALUE_COUNT = 2**22
# A column's value range must be at least this multiple of its rounding error.
_MIN_RANGE_TO_ERROR_RATIO = 50
# A column that varies only in the last digits of float64 counts as constant.
_CONSTANT_RELATIVE_TOLERANCE = 1e-12


def validate_byte_count(byte_count: int, origin: str | Path) -> None:
    """Raises `ValueError` if `byte_count` exceeds `MAX_BYTES`. Call before reading."""
    if byte_count > MAX_BYTES:
        raise ValueError(
            f"{origin} requires {byte_count:,} bytes, above the limit of 4 GiB."
        )


def validate_float32_size(value_count: int, origin: str | Path) -> None:
    """Raises `ValueError` if `value_count` float32 values exceed `MAX_BYTES`."""
    validate_byte_count(FLOAT32_BYTES * value_count, f"{origin}, as float32,")


def validate_pixel_scale(
    feature_count: int,
    max_value: float,
    origin: str,
    reference_max_value: float,
    reference_origin: str,
) -> None:
    """Validates that the data and a reference do not mix [0, 1] and [0, 255] pixels.

    Args:
        feature_count: The number of features in one example.
        max_value: The largest feature value of the data to validate.
        origin: The name of that data in the error message.
        reference_max_value: The largest feature value of the reference data.
        reference_origin: The name of the reference data in the error message.

    Raises:
        ValueError: One maximum indicates [0, 1] and the other [0, 255].
    """
    smaller_max, larger_max = sorted([max_value, reference_max_value])
    has_scale_mismatch = 0 < smaller_max <= 1 and 200 <= larger_max <= 255
    if feature_count >= MIN_PIXEL_COUNT and has_scale_mismatch:
        raise ValueError(
            f"The features in {origin} have maximum {max_value:g}, but those in "
            f"{reference_origin} have maximum {reference_max_value:g}. Rescale both "
            "to the same value range."
        )


def validate_float32_precision(
    x: np.ndarray, origin: str | Path, column_keys: Sequence[str | int]
) -> None:
    """Raises `ValueError` if a column's range is lost to rounding in float32.

    This happens to a column whose values vary little around a large offset.
    """
    sample_stride = x.size // _MAX_PRECISION_SAMPLE_VALUE_COUNT + 1
    sample_rows = x[::sample_stride]
    # Quantiles exclude outliers, such as 0 for a missing timestamp, from the range.
    low_quantiles, high_quantiles = np.quantile(sample_rows, [0.05, 0.95], axis=0)
    value_ranges = high_quantiles - low_quantiles
    rounding_errors = np.quantile(
        np.abs(sample_rows - sample_rows.astype("float32")), 0.9, axis=0
    )
    is_varying = value_ranges > _CONSTANT_RELATIVE_TOLERANCE * np.abs(high_quantiles)
    is_imprecise = _MIN_RANGE_TO_ERROR_RATIO * rounding_errors > value_ranges
    is_invalid = is_varying & is_imprecise
    if is_invalid.any():
        column_index = int(is_invalid.argmax())
        raise ValueError(
            f"Column {column_keys[column_index]!r} of {origin} has a range of "
            f"{value_ranges[column_index]:g} at an offset of "
            f"{low_quantiles[column_index]:g}, which is too small for float32 "
            "precision. Subtract the offset."
        )


def squeeze_shape(shape: Sequence[int]) -> list[int]:
    """Returns `shape` without its axes of length 1, such as a single channel."""
    return [size for size in shape if size != 1]


def find_column_indices(
    required_names: Sequence[str], column_names: Sequence[str], origin: str
) -> list[int]:
    """Returns the index in `column_names` of each of `required_names`.

    Raises:
        ValueError: A required column is missing.
    """
    index_by_name = {name: index for index, name in enumerate(column_names)}
    missing_names = [name for name in required_names if name not in index_by_name]
    if missing_names:
        raise ValueError(f"{origin} lacks the column {format_names(missing_names)}.")
    return [index_by_name[name] for name in required_names]
