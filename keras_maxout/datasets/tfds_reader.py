"""Downloading and reading datasets by name, through tensorflow-datasets."""

import contextlib
import dataclasses
import math
from typing import TYPE_CHECKING, NoReturn

import keras
import numpy as np

from keras_maxout.datasets.array_conversion import NUMERIC_DTYPE_KINDS
from keras_maxout.datasets.dataset import Dataset
from keras_maxout.datasets.messages import SUPPORTED_SOURCES_HINT
from keras_maxout.datasets.validation import FLOAT32_BYTES, validate_byte_count
from keras_maxout.utils.errors import get_root_cause, summarize_error

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder, DatasetInfo

_CONNECT_TIMEOUT_SECONDS = 20
_READ_TIMEOUT_SECONDS = 1


def load_dataset(dataset_name: str) -> Dataset:
    """Returns a classification dataset, which is downloaded if it is not prepared."""
    builder = _create_builder(dataset_name)
    feature_keys, label_key = _get_supervised_keys(builder.info)
    bytes_per_example = _compute_bytes_per_example(builder.info, feature_keys)
    if not builder.is_prepared():
        _prepare_dataset(builder)
    split_infos = builder.info.splits
    if "train" not in split_infos:
        raise ValueError(
            f"'{dataset_name}' has no 'train' split, only {list(split_infos)}."
        )

    def read_split(split_name: str) -> tuple[np.ndarray, np.ndarray]:
        split_byte_count = split_infos[split_name].num_examples * bytes_per_example
        validate_byte_count(
            split_byte_count, f"The {split_name} split of '{dataset_name}'"
        )
        return _read_split_arrays(builder, split_name, feature_keys, label_key)

    description = f"{dataset_name} from tensorflow-datasets"
    x_test = None
    y_test = None
    # Some datasets have a single split, and some set all their test labels to -1.
    for split_name in ("test", "validation"):
        if split_name not in split_infos:
            continue
        x, y = read_split(split_name)
        if y.min() >= 0:
            x_test, y_test = x, y
            description += f", tested on {split_name}"
            break
    x_train, y_train = read_split("train")
    dataset = Dataset.from_arrays(x_train, y_train, x_test, y_test, name=description)
    class_names = builder.info.features[label_key].names
    classes = tuple(class_names[index] for index in dataset.classes)
    return dataclasses.replace(dataset, classes=classes)


def _create_builder(dataset_name: str) -> DatasetBuilder:
    import tensorflow_datasets as tfds

    try:
        return tfds.builder(dataset_name)
    except tfds.core.DatasetNotFoundError as error:
        raise FileNotFoundError(
            f"'{dataset_name}' is not a file, a directory or a tensorflow-datasets "
            "name. " + SUPPORTED_SOURCES_HINT
        ) from error
    # An invalid version, configuration or argument raises an exception of any type.
    except Exception as error:
        # Only the first line of the message states the cause.
        first_line, _, _ = str(error).strip().partition("\n")
        error_summary = summarize_error(first_line if first_line else error)
        raise ValueError(
            f"'{dataset_name}' is not a file or a directory, and tensorflow-datasets "
            f"rejects the name: {error_summary}"
        ) from error


def _get_supervised_keys(dataset_info: DatasetInfo) -> tuple[list[str], str]:
    """Returns the feature keys, excluding the label key, and the label key."""
    import tensorflow_datasets as tfds

    error_message = f"'{dataset_info.name}' is not a classification dataset."
    if not dataset_info.supervised_keys:
        raise ValueError(error_message)
    input_keys, label_key, *_ = dataset_info.supervised_keys
    label_feature = (
        dataset_info.features[label_key] if isinstance(label_key, str) else None
    )
    if not isinstance(label_feature, tfds.features.ClassLabel):
        raise ValueError(error_message)
    feature_keys = [key for key in keras.tree.flatten(input_keys) if key != label_key]
    return feature_keys, label_key


def _compute_bytes_per_example(
    dataset_info: DatasetInfo, feature_keys: list[str]
) -> int:
    """Returns the size of one example's features, as stored or as float32 if larger.

    Raises:
        ValueError: A feature is not numeric, or has a variable shape.
    """
    tensor_info_by_key = dataset_info.features.get_tensor_info()
    byte_count = 0
    tensor_infos = keras.tree.flatten([tensor_info_by_key[key] for key in feature_keys])
    for tensor_info in tensor_infos:
        dtype = np.dtype(tensor_info.np_dtype)
        if None in tensor_info.shape or dtype.kind not in NUMERIC_DTYPE_KINDS:
            raise ValueError(
                f"The features of '{dataset_info.name}' must be numeric with a fixed "
                f"shape, but one has dtype {dtype} and shape {tensor_info.shape}."
            )
        byte_count += math.prod(tensor_info.shape) * max(dtype.itemsize, FLOAT32_BYTES)
    return byte_count


def _read_split_arrays(
    builder: DatasetBuilder, split_name: str, feature_keys: list[str], label_key: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a split's features, flattened and concatenated if several, and labels."""
    import tensorflow_datasets as tfds

    arrays_by_key = tfds.as_numpy(builder.as_dataset(split_name, batch_size=-1))
    feature_arrays = keras.tree.flatten([arrays_by_key[key] for key in feature_keys])
    y = arrays_by_key[label_key]
    if len(feature_arrays) > 1:
        return np.hstack([array.reshape(len(y), -1) for array in feature_arrays]), y
    return feature_arrays[0], y


def _prepare_dataset(builder: DatasetBuilder) -> None:
    url_infos = builder.url_infos if builder.url_infos is not None else {}
    urls = list(url_infos)
    if urls and builder.BUILDER_CONFIGS:
        # `url_infos` lists the files of every configuration.
        requested_urls = dict.fromkeys(_find_requested_urls(builder))
        urls = [url for url in requested_urls if url in url_infos]
    download_byte_count = sum(int(url_infos[url].size) for url in urls)
    validate_byte_count(download_byte_count, f"The download of '{builder.name}'")
    # Offline, `download_and_prepare` retries for minutes, and no option limits the
    # retries.
    if urls and not _can_connect_to_url(urls[0]):
        raise OSError(
            f"Cannot download '{builder.name}' (no connection). Check the network, or "
            "pass local files or 'mnist-sample', which require no download."
        )
    try:
        builder.download_and_prepare()
    # A builder runs dataset-specific code, which raises exceptions of any type.
    except Exception as error:
        root_cause = get_root_cause(error)
        if isinstance(root_cause, ModuleNotFoundError):
            raise ModuleNotFoundError(
                f"'{builder.name}' requires the module {root_cause.name}. Install it."
            ) from error
        raise OSError(
            f"Cannot prepare '{builder.name}': {summarize_error(error)}"
        ) from error


class _DownloadRecorder:
    """A stub download manager that records its first request and aborts the builder."""

    def __init__(self) -> None:
        self.urls: list[str] = []

    def download(self, resources: object) -> NoReturn:
        for resource in keras.tree.flatten(resources):
            self.urls.append(getattr(resource, "url", resource))
        raise InterruptedError

    download_and_extract = download


def _find_requested_urls(builder: DatasetBuilder) -> list[str]:
    """Returns the URLs that the builder's configuration requests first."""
    recorder = _DownloadRecorder()
    # tensorflow-datasets has no public API that lists one configuration's URLs, so this
    # calls the private `_split_generators`, which can raise any exception.
    with contextlib.suppress(Exception):
        builder._split_generators(recorder)
    return recorder.urls


def _can_connect_to_url(url: str) -> bool:
    import requests
    import urllib3

    try:
        requests.head(url, timeout=(_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS))
    except requests.RequestException as error:
        # A reachable server can time out or close the connection on a HEAD request, and
        # still serve GET. So only `MaxRetryError` counts as a failure to connect.
        return not isinstance(error.__context__, urllib3.exceptions.MaxRetryError)
    return True
