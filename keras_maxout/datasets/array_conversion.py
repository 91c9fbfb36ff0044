"""Converting arrays and data frames to validated features and labels.

An `origin` argument identifies the array in an error message.
"""

import numbers
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from keras_maxout.datasets.messages import UNSUPPORTED_DATA_HINT
from keras_maxout.datasets.validation import (
    validate_float32_precision,
    validate_float32_size,
)

# Values of `np.dtype.kind`: bool, signed integer, unsigned integer and float.
NUMERIC_DTYPE_KINDS = "biuf"
# Object, variable-width string and fixed-width string.
_STRING_DTYPE_KINDS = "OTU"


def convert_split(
    x: ArrayLike, y: ArrayLike, x_origin: str, y_origin: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the converted features and labels, which must be equal in length."""
    features = convert_features(x, x_origin)
    labels = _convert_labels(y, y_origin)
    if len(features) != len(labels):
        raise ValueError(
            f"{y_origin} has {len(labels)} labels for the {len(features)} examples in "
            f"{x_origin}."
        )
    return features, labels


def get_column_names(x: ArrayLike) -> tuple[str, ...]:
    """Returns the column names of a data frame, or `()` for any other array."""
    return tuple(str(name) for name in getattr(x, "columns", ()))


def convert_features(raw_features: ArrayLike, origin: str) -> np.ndarray:
    """Returns finite float32 features of rank 2 or more, with one example per row."""
    x = np.asarray(raw_features)
    column_names = get_column_names(raw_features)
    if x.ndim == 0 or x.size == 0:
        raise ValueError(f"{origin} contains no examples: its shape is {x.shape}.")
    validate_float32_size(x.size, origin)
    # Without column names, error messages identify a column by its index.
    column_keys = column_names if column_names else range(x.size // len(x))
    if x.dtype.kind == "O" and x.ndim == 2:
        x = _convert_object_features(x, origin, column_keys)
    if x.dtype.kind not in NUMERIC_DTYPE_KINDS:
        raise ValueError(f"{origin} must be numeric, but has dtype {x.dtype}.")
    if x.ndim == 1:
        x = x[:, None]
    with np.errstate(over="ignore"):
        features = np.ascontiguousarray(x, "float32")
    if x.dtype.kind == "f":
        _validate_finite_features(features.reshape(len(x), -1), origin, column_keys)
    if not np.can_cast(x.dtype, "float32"):
        validate_float32_precision(x.reshape(len(x), -1), origin, column_keys)
    return features


def _convert_object_features(
    x: np.ndarray, origin: str, column_keys: Sequence[str | int]
) -> np.ndarray:
    """Returns the object array of a data frame with mixed dtypes as float64."""
    for column_key, column in zip(column_keys, x.T, strict=True):
        non_numeric_types = {
            cell_type
            for cell_type in set(map(type, column))
            if not issubclass(cell_type, numbers.Real | np.bool_)
        }
        if non_numeric_types:
            row_index = next(
                index
                for index, cell in enumerate(column)
                if type(cell) in non_numeric_types
            )
            raise ValueError(
                f"{origin} has {column[row_index]!r:.40} in row {row_index}, "
                f"column {column_key!r}, which is not a number. "
                + UNSUPPORTED_DATA_HINT
            )
    return x.astype("float64")


def _validate_finite_features(
    x: np.ndarray, origin: str, column_keys: Sequence[str | int]
) -> None:
    is_finite = np.isfinite(x)
    if not is_finite.all():
        row_index, column_index = divmod(int(is_finite.argmin()), x.shape[1])
        raise ValueError(
            f"{origin} has a NaN, an infinity or a value outside the float32 range in "
            f"row {row_index}, column {column_keys[column_index]!r}. Impute or drop "
            "such values."
        )


def _convert_labels(raw_labels: ArrayLike, origin: str) -> np.ndarray:
    """Returns a vector of integers, of booleans, or of strings with dtype `object`."""
    # NumPy's fixed-width string dtype would pad every label to the longest.
    y = np.asarray(raw_labels, object if isinstance(raw_labels, list | tuple) else None)
    if y.dtype.kind in _STRING_DTYPE_KINDS:
        y = _convert_object_labels(y.astype(object), origin)
    if y.dtype.kind == "S":
        y = np.char.decode(y, "utf-8").astype(object)
    is_numeric = y.dtype.kind in NUMERIC_DTYPE_KINDS
    if not is_numeric and not all(isinstance(label, str) for label in y.flat):
        raise ValueError(
            f"{origin} must contain numbers or strings, but has dtype {y.dtype}."
        )
    y = _convert_to_label_vector(y, origin)
    if y.dtype.kind == "f":
        return _convert_float_labels(y, origin)
    return y


def _convert_object_labels(y: np.ndarray, origin: str) -> np.ndarray:
    """Returns strings unchanged, and other objects in the dtype that NumPy infers."""
    is_string = np.array([isinstance(label, str) for label in y.flat])
    if not is_string.any():
        return np.array(y.tolist())
    if not is_string.all():
        row_index = is_string.argmin()
        raise ValueError(
            f"{origin} has {y.flat[row_index]!r:.40} in row {row_index}, but other "
            "labels are strings. Correct the label or drop the row."
        )
    return y


def _convert_to_label_vector(y: np.ndarray, origin: str) -> np.ndarray:
    """Converts `y` from shape `(n,)`, `(n, 1)` or one-hot rows to a label vector."""
    if y.ndim == 1:
        return y
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    if y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        return y.argmax(axis=1)
    raise ValueError(
        f"{origin} must contain one label or one one-hot row per example, but has "
        f"shape {y.shape} and is not one-hot."
    )


def _convert_float_labels(y: np.ndarray, origin: str) -> np.ndarray:
    is_int64 = (np.abs(y) < np.float64(2**63)) & (y == np.round(y))
    if not is_int64.all():
        row_index = is_int64.argmin()
        raise ValueError(
            f"{origin} has {y[row_index]} in row {row_index}, but a numeric label must "
            f"be a 64-bit integer. {UNSUPPORTED_DATA_HINT}"
        )
    return y.astype("int64")
