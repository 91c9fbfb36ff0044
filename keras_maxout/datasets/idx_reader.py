"""Reading IDX files, the format of MNIST and its variants.

Each file contains one array of a dataset, identified by a key such as `train-images`.
The files of one dataset share a directory and a name prefix. The dataset is identified
by the glob pattern `<directory>/<prefix>*`, such as `data/emnist-digits-*`.
"""

import gzip
import io
import math
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_maxout.datasets.dataset import Dataset
from keras_maxout.datasets.example_batch import (
    ExampleBatch,
    make_labelled_batch,
    make_unlabelled_batch,
)
from keras_maxout.datasets.validation import FLOAT32_BYTES, validate_byte_count
from keras_maxout.utils.errors import format_received

type _PathsByArrayKey = dict[str, Path]

_FILE_NAME_REGEX = re.compile(
    r"(?!\.)(?P<prefix>.*?)(?P<split>train|t10k|test)-(?P<content>images|labels)"
    r"[-.]idx\d-(ubyte|int)(\.gz)?"
)
_TRAIN_KEYS = ("train-images", "train-labels")
_TEST_KEYS = ("t10k-images", "t10k-labels")
_DTYPE_BY_CODE = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_GZIP_MAGIC_BYTES = b"\x1f\x8b"
_MAX_RANK = 8
_READ_CHUNK_BYTES = 2**22


def can_read_path(path: Path) -> bool:
    """Returns whether `path` is an IDX file, or the directory or name prefix of one."""
    return bool(_find_datasets(path))


def load_dataset(path: Path) -> Dataset:
    """Returns the dataset that `path` identifies as a directory, file or prefix."""
    paths_by_key = _find_unique_dataset(path)
    has_test_split = "t10k-labels" in paths_by_key
    required_keys = (*_TRAIN_KEYS, *_TEST_KEYS) if has_test_split else _TRAIN_KEYS
    missing_keys = [key for key in required_keys if key not in paths_by_key]
    if missing_keys:
        raise FileNotFoundError(
            f"{path} has no IDX file for {', '.join(missing_keys)}. Expected file "
            "names such as train-images-idx3-ubyte, with or without .gz."
        )
    arrays = [_read_images_or_labels(paths_by_key[key]) for key in required_keys]
    # A held-out test split originates in the training files.
    test_origin_keys = _TEST_KEYS if has_test_split else _TRAIN_KEYS
    origins = [str(paths_by_key[key]) for key in (*_TRAIN_KEYS, *test_origin_keys)]
    return Dataset.from_arrays(*arrays, name=str(path.absolute()), origins=origins)


def iter_batches(path: Path) -> Iterator[ExampleBatch]:
    """Yields the test split as one batch.

    If there are no test images, or `path` is a training file, it yields the training
    split instead.
    """
    paths_by_key = _find_unique_dataset(path)
    is_train_file = path.is_file() and _parse_array_key(path) in _TRAIN_KEYS
    if is_train_file or "t10k-images" not in paths_by_key:
        images_key, labels_key = _TRAIN_KEYS
    else:
        images_key, labels_key = _TEST_KEYS
    if images_key not in paths_by_key:
        raise FileNotFoundError(f"{path} has no IDX file for {images_key}.")
    images_path = paths_by_key[images_key]
    if labels_key in paths_by_key:
        labels_path = paths_by_key[labels_key]
        y = _read_images_or_labels(labels_path)
        x = _read_images_or_labels(images_path)
        yield make_labelled_batch(x, y, str(images_path), str(labels_path))
    else:
        x = _read_images_or_labels(images_path)
        yield make_unlabelled_batch(x, str(images_path))


def read_idx(path: Path) -> np.ndarray:
    """Returns the array in one IDX file, which may be gzipped.

    Raises:
        ValueError: The file is empty, truncated, corrupt or too large.
    """
    with path.open("rb") as raw_file:
        # The suffix is unreliable: browsers decompress a download and keep its `.gz`.
        is_gzipped = raw_file.peek(len(_GZIP_MAGIC_BYTES)).startswith(_GZIP_MAGIC_BYTES)
        file = gzip.GzipFile(fileobj=raw_file) if is_gzipped else raw_file
        try:
            shape, dtype = _read_header(file, path)
            expected_byte_count = math.prod(shape) * dtype.itemsize
            # `read(expected_byte_count)` would allocate that size even if the header
            # is corrupt.
            array_bytes = bytearray()
            while chunk := file.read(_READ_CHUNK_BYTES):
                array_bytes += chunk
                if len(array_bytes) > expected_byte_count:
                    break
        except (struct.error, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(
                f"{path} is truncated or corrupt ({error}). Download it again."
            ) from error
    if len(array_bytes) != expected_byte_count:
        is_truncated = len(array_bytes) < expected_byte_count
        error_message = f"{path} is {'truncated' if is_truncated else 'too long'}"
        raise ValueError(
            f"{error_message}: its header specifies shape {shape}, or "
            f"{expected_byte_count:,} bytes."
        )
    return np.frombuffer(array_bytes, dtype).reshape(shape)


def _read_header(
    file: io.BufferedIOBase, path: Path
) -> tuple[tuple[int, ...], np.dtype]:
    """Returns the validated shape and dtype of the array in `file`."""
    zero_padding, dtype_code, rank = struct.unpack(">HBB", file.read(4))
    if zero_padding or dtype_code not in _DTYPE_BY_CODE or not 0 < rank <= _MAX_RANK:
        raise ValueError(
            f"{path} does not start with an IDX header. Expected zero_padding=0, a "
            f"dtype_code in {list(_DTYPE_BY_CODE)} and a rank from 1 to {_MAX_RANK}. "
            + format_received(
                zero_padding=zero_padding, dtype_code=dtype_code, rank=rank
            )
        )
    shape = struct.unpack(f">{rank}I", file.read(4 * rank))
    if 0 in shape:
        raise ValueError(f"{path} contains no examples: its shape is {shape}.")
    dtype = np.dtype(_DTYPE_BY_CODE[dtype_code])
    validate_byte_count(
        math.prod(shape) * max(dtype.itemsize, FLOAT32_BYTES),
        f"{path}, with shape {shape} in its header,",
    )
    return shape, dtype


def _read_images_or_labels(path: Path) -> np.ndarray:
    array = read_idx(path)
    # QMNIST's label files have the class first, then seven columns about the writer.
    return array[:, 0] if "labels-idx2-int" in path.name else array


def _parse_array_key(path: Path) -> str | None:
    """Returns a key such as `t10k-images`, or `None` for a non-IDX file name."""
    match = _FILE_NAME_REGEX.fullmatch(path.name)
    if not match:
        return None
    split_name = "train" if match["split"] == "train" else "t10k"
    return f"{split_name}-{match['content']}"


def _parse_dataset_pattern(path: Path) -> Path | None:
    """Returns the glob pattern of a file's dataset, or `None` for a non-IDX name."""
    match = _FILE_NAME_REGEX.fullmatch(path.name)
    if not match:
        return None
    directory = path.parent
    # Some archive tools extract each file into a directory with the file's name.
    if _parse_array_key(directory):
        directory = directory.parent
    return directory / f"{match['prefix']}*"


def _find_datasets(path: Path) -> dict[Path, _PathsByArrayKey]:
    """Returns the files of each dataset that `path` matches, by dataset pattern."""
    if path.is_dir():
        # Files directly in the directory take precedence over those in subdirectories.
        datasets_by_pattern = _glob_datasets(path, ["*idx*"])
        if datasets_by_pattern:
            return datasets_by_pattern
        return _glob_datasets(path, ["*/*idx*", "*/*/*idx*"])
    dataset_pattern = _parse_dataset_pattern(path)
    if dataset_pattern is None:
        dataset_pattern = path.with_name(f"{path.name}*")
    # A name prefix may omit its trailing hyphen.
    accepted_patterns = (dataset_pattern, dataset_pattern.with_name(f"{path.name}-*"))
    datasets_by_pattern = _glob_datasets(
        dataset_pattern.parent, ["*idx*", "*idx*/*idx*"]
    )
    return {
        pattern: paths_by_key
        for pattern, paths_by_key in datasets_by_pattern.items()
        if pattern in accepted_patterns
    }


def _glob_datasets(
    directory: Path, glob_patterns: list[str]
) -> dict[Path, _PathsByArrayKey]:
    """Returns the IDX files that match `glob_patterns`, by dataset pattern."""
    datasets_by_pattern: dict[Path, _PathsByArrayKey] = {}
    paths = [path for pattern in glob_patterns for path in directory.glob(pattern)]
    for path in sorted(paths):
        array_key = _parse_array_key(path)
        dataset_pattern = _parse_dataset_pattern(path)
        if array_key and dataset_pattern and path.is_file():
            paths_by_key = datasets_by_pattern.setdefault(dataset_pattern, {})
            paths_by_key.setdefault(array_key, path)
    return datasets_by_pattern


def _find_unique_dataset(path: Path) -> _PathsByArrayKey:
    datasets_by_pattern = _find_datasets(path)
    if len(datasets_by_pattern) > 1:
        path_prefixes = [
            str(pattern).removesuffix("*").removesuffix("-")
            for pattern in datasets_by_pattern
        ]
        raise ValueError(
            f"{path} contains several IDX datasets. Pass one of: "
            + ", ".join(path_prefixes)
        )
    return next(iter(datasets_by_pattern.values()))
