"""Reading `.npz` files in the layouts of Keras and MedMNIST, without unpickling.

The key of an array is its name in lower case.
"""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_maxout.datasets.dataset import Dataset
from keras_maxout.datasets.example_batch import (
    ExampleBatch,
    make_labelled_batch,
    make_unlabelled_batch,
)
from keras_maxout.datasets.messages import format_names
from keras_maxout.datasets.validation import validate_byte_count

# The keys of the features and of the labels of a split, in order of precedence.
_TRAIN_KEY_PAIRS = [("x_train", "y_train"), ("train_images", "train_labels")]
_TEST_KEY_PAIRS = [
    ("x_test", "y_test"),
    ("test_images", "test_labels"),
    ("val_images", "val_labels"),
]
_SPLIT_KEYS = {key for pair in _TRAIN_KEY_PAIRS + _TEST_KEY_PAIRS for key in pair}


def can_read_path(path: Path) -> bool:
    """Returns whether `path` is a file with the suffix `.npz`."""
    return path.suffix.lower() == ".npz" and path.is_file()


def load_dataset(path: Path) -> Dataset:
    """Returns the training split, and the test split if there is a labelled one."""
    array_names_by_key = _read_array_names_by_key(path)
    train_array_names = _find_split_array_names(array_names_by_key, _TRAIN_KEY_PAIRS)
    test_array_names = _find_split_array_names(array_names_by_key, _TEST_KEY_PAIRS)
    if not train_array_names:
        raise _make_missing_arrays_error(
            path, "x_train and y_train, or train_images and train_labels"
        )
    arrays = [_read_array(path, name) for name in train_array_names + test_array_names]
    # A held-out test split originates in the training arrays.
    test_origin_names = test_array_names if test_array_names else train_array_names
    origins = [f"{name} of {path}" for name in train_array_names + test_origin_names]
    return Dataset.from_arrays(*arrays, name=str(path.absolute()), origins=origins)


def iter_batches(path: Path) -> Iterator[ExampleBatch]:
    """Yields the test split, or else the training split, or else the only array."""
    x_array_name, y_array_name = _find_prediction_array_names(path)
    x_origin = f"{x_array_name} of {path}"
    if y_array_name:
        y = _read_array(path, y_array_name)
        x = _read_array(path, x_array_name)
        yield make_labelled_batch(x, y, x_origin, f"{y_array_name} of {path}")
    else:
        yield make_unlabelled_batch(_read_array(path, x_array_name), x_origin)


def _find_split_array_names(
    array_names_by_key: dict[str, str], key_pairs: list[tuple[str, str]]
) -> list[str]:
    """Returns the array names of the first complete key pair, or an empty list."""
    for x_key, y_key in key_pairs:
        if x_key in array_names_by_key and y_key in array_names_by_key:
            return [array_names_by_key[x_key], array_names_by_key[y_key]]
    return []


def _find_prediction_array_names(path: Path) -> tuple[str, str | None]:
    """Returns the names of the features to predict and of their labels, if any."""
    array_names_by_key = _read_array_names_by_key(path)
    for x_key, y_key in _TEST_KEY_PAIRS + _TRAIN_KEY_PAIRS:
        if x_key in array_names_by_key:
            return array_names_by_key[x_key], array_names_by_key.get(y_key)
    if len(array_names_by_key) == 1:
        [x_array_name] = array_names_by_key.values()
        return x_array_name, None
    raise _make_missing_arrays_error(path, "x_test, test_images or a single array")


def _make_missing_arrays_error(path: Path, expected_names: str) -> ValueError:
    actual_names = format_names(_read_array_names(path))
    return ValueError(
        f"{path} must contain {expected_names}, but contains {actual_names}."
    )


def _read_array_names_by_key(path: Path) -> dict[str, str]:
    array_names_by_key: dict[str, str] = {}
    for name in _read_array_names(path):
        key = name.lower()
        if key not in array_names_by_key:
            array_names_by_key[key] = name
        elif key in _SPLIT_KEYS:
            raise ValueError(
                f"{path} contains both {array_names_by_key[key]!r} and {name!r}. "
                "Remove one."
            )
    return array_names_by_key


def _read_array_names(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return sorted({name.removesuffix(".npy") for name in archive.namelist()})
    # On a corrupt file, zipfile and NumPy raise exceptions of many types.
    except Exception as error:
        raise ValueError(f"Cannot read {path} as an .npz file: {error}") from error


def _read_array(path: Path, array_name: str) -> np.ndarray:
    member_name = f"{array_name}.npy"
    try:
        with zipfile.ZipFile(path) as archive:
            validate_byte_count(archive.getinfo(member_name).file_size, "the array")
            with archive.open(member_name) as file:
                return np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:
        raise ValueError(f"Cannot read {array_name} of {path}: {error}") from error
