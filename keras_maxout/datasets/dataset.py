"""The in-memory dataset that every reader returns."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Self

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_maxout.datasets.array_conversion import convert_split, get_column_names
from keras_maxout.datasets.labels import (
    Label,
    encode_labels,
    find_classes,
    reject_regression_target,
)
from keras_maxout.datasets.messages import UNSUPPORTED_DATA_HINT
from keras_maxout.datasets.validation import (
    find_column_indices,
    squeeze_shape,
    validate_pixel_scale,
)
from keras_maxout.utils.errors import format_received

_ARRAY_NAMES = ("x_train", "y_train", "x_test", "y_test")
# Without a test split, every fifth example of each class is held out.
_HOLDOUT_STRIDE = 5
_PREDICT_CHUNK_ROW_COUNT = 10_000
_PREDICT_BATCH_SIZE = 1000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A training and a test split. Create one with `load_data` or `from_arrays`.

    Attributes:
        x_train: The training features as float32, in the scale and shape of the source.
        y_train: For each training example, the index of its label in `classes`.
        x_test: The test features, in the format of `x_train`.
        y_test: The test class indices, in the format of `y_train`.
        classes: The labels of the source, in the order of a model's outputs.
        name: A description of the source.
        columns: The feature names, if the source is a table.
        label: The name of the label column, if the source is a CSV file.
        headerless_width: The column count, if the source is a CSV file with no header.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    classes: tuple[Label, ...]
    name: str
    columns: tuple[str, ...] = ()
    label: str | None = None
    headerless_width: int | None = None

    @classmethod
    def from_arrays(
        cls,
        x_train: ArrayLike,
        y_train: ArrayLike,
        x_test: ArrayLike | None = None,
        y_test: ArrayLike | None = None,
        *,
        name: str = "arrays",
        origins: Sequence[str] | None = None,
    ) -> Self:
        """Validates and converts arrays or data frames.

        Args:
            x_train: Finite numbers, with one example per row.
            y_train: Integers or strings, as a vector or a column; or one-hot rows.
            x_test: The test features, in the format of `x_train`. The columns of a
                data frame are matched by name. If `None`, a deterministic, stratified
                fifth of the training examples is held out.
            y_test: The test labels, each of which must occur in `y_train`.
            name: The name of the dataset in messages and results.
            origins: The names of the four arrays in error messages.

        Returns:
            A dataset with float32 features, and labels encoded as class indices.

        Raises:
            ValueError: A feature or a label is invalid, there is only one class, or
                the splits differ in shape, columns, pixel scale or labels.
        """
        if not origins:
            origins = [f"{array_name} of {name}" for array_name in _ARRAY_NAMES]
        x_train_origin, y_train_origin, x_test_origin, y_test_origin = origins
        if (x_test is None) != (y_test is None):
            raise ValueError("Pass both `x_test` and `y_test`, or neither.")

        column_names = get_column_names(x_train)
        x_train, train_labels = convert_split(
            x_train, y_train, x_train_origin, y_train_origin
        )
        if x_train.ndim == 2 and train_labels.dtype.kind in "iu":
            reject_regression_target(train_labels, y_train_origin)
        classes = find_classes(train_labels, y_train_origin)
        y_train = encode_labels(train_labels.tolist(), classes)
        _validate_unique_columns(column_names, x_train_origin)

        if x_test is None or y_test is None:
            is_held_out = _compute_holdout_mask(y_train, y_train_origin)
            x_test, y_test = x_train[is_held_out], y_train[is_held_out]
            x_train, y_train = x_train[~is_held_out], y_train[~is_held_out]
            x_test_origin = f"the held-out rows of {x_train_origin}"
            name += ", tested on a held-out fifth of each class"
        else:
            test_column_names = get_column_names(x_test)
            x_test, test_labels = convert_split(
                x_test, y_test, x_test_origin, y_test_origin
            )
            y_test = encode_labels(test_labels.tolist(), classes)
            if column_names and test_column_names and test_column_names != column_names:
                column_indices = find_column_indices(
                    column_names, test_column_names, x_test_origin
                )
                x_test = x_test[:, column_indices]

        _validate_test_features(x_test, x_train, x_test_origin, x_train_origin)
        x_test = x_test.reshape(len(x_test), *x_train.shape[1:])
        if len(classes) < 2:
            raise ValueError(
                f"{y_train_origin} has only one class, but classification requires at "
                "least two."
            )
        if (y_test < 0).any():
            unknown_label = test_labels.item(int(y_test.argmin()))
            raise ValueError(
                f"{y_test_origin} has the label {unknown_label!r:.40}, which does not "
                f"occur in {y_train_origin}."
            )
        return cls(x_train, y_train, x_test, y_test, classes, name, column_names)

    def hold_out(self, count: int) -> Self:
        """Splits the training examples into a training and a validation split.

        Tune hyperparameters on the result, and reserve the original test split for
        the final evaluation.

        Args:
            count: The number of rows to hold out from the end of the training split.

        Returns:
            A dataset whose test split is the held-out rows.

        Raises:
            ValueError: A split would be empty, or a class would be held out entirely.
        """
        if not 0 < count < len(self.x_train):
            raise ValueError(
                f"`count` must be from 1 to {len(self.x_train) - 1}. "
                + format_received(count=count)
            )
        y_train, y_test = self.y_train[:-count], self.y_train[-count:]
        missing_class_indices = set(y_test).difference(y_train)
        if missing_class_indices:
            missing_class = self.classes[min(missing_class_indices)]
            raise ValueError(
                f"The last {count} rows of {self.name} contain all examples of the "
                f"class {missing_class!r}. Shuffle the rows first."
            )
        return dataclasses.replace(
            self,
            x_train=self.x_train[:-count],
            y_train=y_train,
            x_test=self.x_train[-count:],
            y_test=y_test,
            name=f"{self.name}, last {count} training examples held out",
        )

    def with_columns(self, columns: Sequence[str]) -> Self:
        """Selects and reorders the feature columns by name.

        Args:
            columns: The names of the columns to keep, in their new order.

        Returns:
            A dataset with these columns, or this one if `columns` or `self.columns`
                is empty.

        Raises:
            ValueError: The dataset lacks one of `columns`.
        """
        if not columns or not self.columns or self.columns == tuple(columns):
            return self
        column_indices = find_column_indices(columns, self.columns, self.name)
        return dataclasses.replace(
            self,
            x_train=self.x_train[:, column_indices],
            x_test=self.x_test[:, column_indices],
            columns=tuple(columns),
        )

    def test_scores(self, model: keras.Model) -> np.ndarray:
        """Runs `model` on the test split.

        Args:
            model: A model that accepts `x_test`.

        Returns:
            The model's outputs as float32, with one row per test example.
        """
        # `predict` copies its whole input, so chunks limit the peak memory.
        chunk_start_indices = range(
            _PREDICT_CHUNK_ROW_COUNT, len(self.x_test), _PREDICT_CHUNK_ROW_COUNT
        )
        score_chunks = [
            model.predict(chunk, batch_size=_PREDICT_BATCH_SIZE, verbose=0)
            for chunk in np.split(self.x_test, chunk_start_indices)
        ]
        return np.concatenate(score_chunks, dtype="float32")

    def count_errors(self, model: keras.Model) -> int:
        """Counts the test examples that `model` misclassifies.

        Args:
            model: A model that accepts `x_test` and returns one score per class.

        Returns:
            The number of examples whose highest score is not that of their class.
        """
        y_predicted = self.test_scores(model).argmax(axis=1)
        return int(np.count_nonzero(y_predicted != self.y_test))

    def confusion(self, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Computes a confusion matrix.

        Args:
            true: The true class index of each example.
            predicted: The predicted class index of each example.

        Returns:
            The example counts by true class (rows) and predicted class (columns).
        """
        confusion_matrix = np.zeros((len(self.classes), len(self.classes)), "int64")
        np.add.at(confusion_matrix, (true, predicted), 1)
        return confusion_matrix

    def training_digest(self) -> str:
        """Returns the hexadecimal SHA-256 digest of the training split and classes."""
        digest = hashlib.sha256(repr((self.x_train.shape, self.classes)).encode())
        for array in (self.x_train, self.y_train):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def __repr__(self) -> str:
        return (
            f"{self.name}: {len(self.x_train):,} training and {len(self.x_test):,} "
            f"test examples of shape {self.x_train.shape[1:]}, "
            f"{len(self.classes)} classes"
        )


def _validate_unique_columns(column_names: Sequence[str], origin: str) -> None:
    for name, count in collections.Counter(column_names).items():
        if count > 1:
            raise ValueError(f"{origin} has several columns named {name!r}.")


def _validate_test_features(
    x_test: np.ndarray, x_train: np.ndarray, test_origin: str, train_origin: str
) -> None:
    """Raises `ValueError` if the splits differ in pixel scale or in squeezed shape."""
    if squeeze_shape(x_test.shape[1:]) != squeeze_shape(x_train.shape[1:]):
        raise ValueError(
            f"{test_origin} has examples of shape {x_test.shape[1:]}, but "
            f"{train_origin} has {x_train.shape[1:]}."
        )
    validate_pixel_scale(
        x_train[0].size, x_test.max(), test_origin, x_train.max(), train_origin
    )


def _compute_holdout_mask(y: np.ndarray, origin: str) -> np.ndarray:
    """Returns a mask that selects a deterministic, stratified fifth of the rows."""
    classes, class_start_indices, class_example_counts = np.unique(
        np.sort(y), return_index=True, return_counts=True
    )
    if len(y) < _HOLDOUT_STRIDE or 2 * len(classes) > len(y):
        raise ValueError(
            f"{origin} has {len(classes):,} distinct labels in {len(y):,} rows, too "
            f"few rows per class to hold out a test split. {UNSUPPORTED_DATA_HINT}"
        )
    # Unlike `default_rng`, `RandomState` has the same stream in every NumPy version.
    shuffled_indices = np.random.RandomState(0).permutation(len(y))
    sort_order = np.argsort(y[shuffled_indices], kind="stable")
    class_sorted_indices = shuffled_indices[sort_order]
    is_held_out = np.zeros(len(y), bool)
    is_held_out[class_sorted_indices[_HOLDOUT_STRIDE - 1 :: _HOLDOUT_STRIDE]] = True
    # The only example of a class stays in the training split.
    singleton_indices = class_sorted_indices[
        class_start_indices[class_example_counts == 1]
    ]
    is_held_out[singleton_indices] = False
    return is_held_out
