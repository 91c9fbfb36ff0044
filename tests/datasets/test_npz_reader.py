import struct

import numpy as np
import pytest

import keras_maxout as km

IMAGES = np.arange(24, dtype="u1").reshape(4, 2, 3)
LABELS = np.array([0, 1, 2, 1], "u1")


def write_npz(directory, **array_overrides):
    arrays_by_name = {
        "x_train": IMAGES,
        "y_train": LABELS,
        "x_test": IMAGES,
        "y_test": LABELS,
    }
    npz_path = directory / "données 1.npz"
    np.savez(npz_path, **(arrays_by_name | array_overrides))
    return npz_path


def assert_dataset_matches_images_and_labels(dataset):
    assert dataset.x_train.dtype == dataset.x_test.dtype == "float32"
    assert dataset.x_train.tolist() == dataset.x_test.tolist() == IMAGES.tolist()
    assert dataset.y_train.tolist() == dataset.y_test.tolist() == LABELS.tolist()


def test_medmnist_test_split_takes_precedence_over_validation(tmp_path):
    images_by_split = {"train": IMAGES, "val": IMAGES + 1, "test": IMAGES}
    arrays_by_name = {}
    for split_name, images in images_by_split.items():
        arrays_by_name[f"{split_name}_images"] = images
        arrays_by_name[f"{split_name}_labels"] = LABELS[:, None]
    np.savez(tmp_path / "pathmnist.npz", **arrays_by_name)
    assert_dataset_matches_images_and_labels(km.load_data(tmp_path / "pathmnist.npz"))


def test_npz_keys_match_case_insensitively(tmp_path):
    npz_path = tmp_path / "data.npz"
    np.savez(npz_path, X_train=IMAGES, Y_train=LABELS, X_TEST=IMAGES, y_test=LABELS)
    assert_dataset_matches_images_and_labels(km.load_data(npz_path))
    with pytest.raises(ValueError, match="both 'X_train' and 'x_train'"):
        km.load_data(write_npz(tmp_path, X_train=IMAGES))


@pytest.mark.parametrize(
    ("labels", "expected_classes"),
    [
        (LABELS[:, None], (0, 1, 2)),
        (np.eye(3)[LABELS], (0, 1, 2)),
        (LABELS * 10.0 - 1, (-1, 9, 19)),
        (np.array(["a", "b", "é"])[LABELS], ("a", "b", "é")),
        (np.array([b"a", b"b", b"c"])[LABELS], ("a", "b", "c")),
    ],
    ids=["column", "one-hot", "float", "unicode", "bytes"],
)
def test_npz_classes_keep_original_label_values(tmp_path, labels, expected_classes):
    dataset = km.load_data(write_npz(tmp_path, y_train=labels, y_test=labels))
    assert_dataset_matches_images_and_labels(dataset)
    assert dataset.classes == expected_classes


@pytest.mark.parametrize(
    ("array_overrides", "error_pattern"),
    [
        ({"x_test": np.where(IMAGES == 7, np.nan, IMAGES)}, "x_test.*NaN.*row 1"),
        ({"x_train": IMAGES * 1e300}, "x_train.*outside the float32 range"),
        ({"x_test": IMAGES[:0], "y_test": LABELS[:0]}, "x_test.*no examples"),
        ({"x_test": IMAGES[:, :1]}, r"x_test.*shape \(1, 3\)"),
        ({"x_train": IMAGES.astype(str)}, "x_train.*must be numeric"),
        ({"y_test": LABELS + 1}, "y_test.*label 3"),
        ({"y_train": LABELS / 4}, "y_train.*0.25 in row 1"),
        ({"y_train": LABELS * 0}, "y_train.*one class"),
        ({"y_train": np.ones((4, 3))}, "y_train.*not one-hot"),
        ({"y_train": LABELS.astype(object)}, "y_train.*allow_pickle=False"),
    ],
)
def test_invalid_npz_array_error_names_array(tmp_path, array_overrides, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        km.load_data(write_npz(tmp_path, **array_overrides))


def test_npz_without_training_split_is_rejected(tmp_path):
    np.savez(tmp_path / "other.npz", images=IMAGES)
    with pytest.raises(ValueError, match=r"other\.npz.*must contain x_train"):
        km.load_data(tmp_path / "other.npz")


def test_npz_that_is_not_zip_archive_is_rejected(tmp_path):
    idx_header = struct.pack(">HBB3I", 0, 8, 3, *IMAGES.shape)
    (tmp_path / "other.npz").write_bytes(idx_header + IMAGES.tobytes())
    with pytest.raises(ValueError, match=r"as an \.npz file"):
        km.load_data(tmp_path / "other.npz")
