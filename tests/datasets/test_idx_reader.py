import gzip
import struct

import numpy as np
import pytest

import keras_maxout as km

IMAGES = np.arange(24, dtype="u1").reshape(4, 2, 3)
LABELS = np.array([0, 1, 2, 1], "u1")


def encode_idx(array, header_row_count=None):
    if header_row_count is None:
        header_row_count = len(array)
    shape = (header_row_count, *array.shape[1:])
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *shape) + array.tobytes()


def write_idx_dataset(directory, path_template="{}-{}-idx{}-ubyte", encode_bytes=bytes):
    for split_name in ("train", "t10k"):
        for array_name, array in (("images", IMAGES), ("labels", LABELS)):
            path = directory / path_template.format(split_name, array_name, array.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode_bytes(encode_idx(array)))


def assert_expected_dataset(dataset):
    assert dataset.x_train.dtype == dataset.x_test.dtype == "float32"
    assert dataset.x_train.tolist() == dataset.x_test.tolist() == IMAGES.tolist()
    assert dataset.y_train.tolist() == dataset.y_test.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("path_template", "encode_bytes"),
    [
        ("{}-{}-idx{}-ubyte", bytes),
        ("{}-{}.idx{}-ubyte", bytes),
        ("{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-{}-idx{}-ubyte.gz", bytes),
        ("MNIST/raw/{}-{}-idx{}-ubyte", bytes),
        ("emnist-digits-{}-{}-idx{}-ubyte", bytes),
        ("{0}-{1}-idx{2}-ubyte/{0}-{1}.idx{2}-ubyte", bytes),
    ],
)
def test_idx_directory_loads_with_any_naming_and_compression(
    tmp_path, path_template, encode_bytes
):
    write_idx_dataset(tmp_path, path_template, encode_bytes)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"macOS metadata")
    assert_expected_dataset(km.load_data(tmp_path))


def test_idx_directory_loads_with_compressed_and_uncompressed_copies(tmp_path):
    write_idx_dataset(tmp_path)
    write_idx_dataset(tmp_path, "{}-{}-idx{}-ubyte.gz", gzip.compress)
    assert_expected_dataset(km.load_data(str(tmp_path)))


def test_idx_file_or_prefix_selects_one_of_several_datasets(tmp_path):
    write_idx_dataset(tmp_path, "emnist-digits-{}-{}-idx{}-ubyte")
    write_idx_dataset(
        tmp_path, "emnist-letters-{}-{}-idx{}-ubyte", encode_bytes=lambda _: b"other"
    )
    with pytest.raises(ValueError, match="several IDX datasets") as error_info:
        km.load_data(tmp_path)
    _, _, prefix_list_text = str(error_info.value).partition("one of: ")
    digits_prefix, letters_prefix = prefix_list_text.split(", ")
    assert letters_prefix == str(tmp_path / "emnist-letters")
    for suffix in ("", "-", "-t10k-labels-idx1-ubyte"):
        assert_expected_dataset(km.load_data(digits_prefix + suffix))


def test_idx_directory_with_two_nested_datasets_is_rejected(tmp_path):
    write_idx_dataset(tmp_path / "MNIST" / "raw")
    write_idx_dataset(tmp_path / "FashionMNIST" / "raw")
    with pytest.raises(ValueError, match="several IDX datasets"):
        km.load_data(tmp_path)


def test_qmnist_labels_are_read_from_first_column(tmp_path):
    label_table = np.c_[LABELS, np.full((4, 7), 2600)].astype(">i4")
    label_file_bytes = struct.pack(">HBB2I", 0, 12, 2, 4, 8) + label_table.tobytes()
    for split_name in ("train", "test"):
        images_path = tmp_path / f"qmnist-{split_name}-images-idx3-ubyte"
        images_path.write_bytes(encode_idx(IMAGES))
        labels_path = tmp_path / f"qmnist-{split_name}-labels-idx2-int.gz"
        labels_path.write_bytes(gzip.compress(label_file_bytes))
    assert_expected_dataset(km.load_data(tmp_path))


@pytest.mark.parametrize(
    ("file_name", "file_bytes", "error_pattern"),
    [
        (
            "train-images-idx3-ubyte",
            gzip.compress(encode_idx(IMAGES), mtime=0)[:-12],
            "is truncated",
        ),
        ("train-images-idx3-ubyte", encode_idx(IMAGES)[:-1], "is truncated"),
        ("train-images-idx3-ubyte", b"", "is truncated"),
        ("train-images-idx3-ubyte", encode_idx(IMAGES) + b"x", "too long"),
        (
            "train-images-idx3-ubyte",
            encode_idx(IMAGES, header_row_count=2**31),
            "above the limit",
        ),
        (
            "t10k-images-idx3-ubyte",
            b"<html>404</html>",
            "IDX header.*Received: zero_padding=15464, dtype_code=116, rank=109",
        ),
        (
            "t10k-labels-idx1-ubyte",
            encode_idx(LABELS[:3]),
            "3 labels for the 4 examples",
        ),
    ],
    ids=[
        "truncated gzip",
        "truncated data",
        "empty",
        "trailing bytes",
        "oversized header",
        "html",
        "label count",
    ],
)
def test_corrupt_idx_file_error_names_file(
    tmp_path, file_name, file_bytes, error_pattern
):
    write_idx_dataset(tmp_path)
    (tmp_path / file_name).write_bytes(file_bytes)
    with pytest.raises(ValueError, match=f"{file_name}.*{error_pattern}"):
        km.load_data(tmp_path)


def test_missing_idx_file_error_names_array(tmp_path):
    write_idx_dataset(tmp_path)
    (tmp_path / "t10k-images-idx3-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match="no IDX file for t10k-images"):
        km.load_data(tmp_path)
