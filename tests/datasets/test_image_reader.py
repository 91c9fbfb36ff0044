import struct
import unicodedata

import numpy as np
import pytest
from PIL import Image

import keras_maxout as km
from keras_maxout.datasets import validation

IMAGES = np.arange(240, dtype="u1").reshape(10, 4, 6)
CLASS_NAMES = ("thé", "train")
EXIF_ORIENTATION_TAG = 0x0112


def write_two_class_directories(
    directory, save_image=Image.Image.save, suffix="png", class_names=CLASS_NAMES
):
    for image_index, image in enumerate(IMAGES):
        image_path = (
            directory / class_names[image_index // 5] / f"{image_index}.{suffix}"
        )
        image_path.parent.mkdir(parents=True, exist_ok=True)
        save_image(Image.fromarray(image), image_path)


def save_exif_rotated_image(image, path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def save_white_is_zero_tiff(image, path):
    """Writes a 16-bit TIFF, and then changes its photometric interpretation to 0."""
    Image.fromarray(65535 - np.uint16(image) * 257).save(path)
    tag_header = struct.pack("<HHI", 262, 3, 1)
    path.write_bytes(path.read_bytes().replace(tag_header + b"\1", tag_header + b"\0"))


def save_16_bit_image(image, path):
    Image.fromarray(np.uint16(image) * 257).save(path)


def make_image_writer(image, **save_options):
    return lambda path: image.save(path, **save_options)


def make_multi_frame_writer(image_format):
    return make_image_writer(
        Image.new("L", (6, 4)),
        format=image_format,
        save_all=True,
        append_images=[Image.new("L", (6, 4), 255)],
    )


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:50])


def replace_file_with_dangling_link(path):
    path.unlink()
    path.symlink_to("absent.png")


@pytest.mark.parametrize(
    ("save_image", "suffix"),
    [
        (Image.Image.save, "BMP"),
        (Image.Image.save, "gif"),
        (lambda image, path: image.convert("RGB").save(path), "png"),
        (lambda image, path: image.convert("RGBA").save(path), "png"),
        (save_16_bit_image, "png"),
        (save_exif_rotated_image, "png"),
        (Image.Image.save, "jp2"),
        (Image.Image.save, "tga"),
        (lambda image, path: image.save(path, "PNG"), "unknown"),
        (save_16_bit_image, "pgm"),
        (save_white_is_zero_tiff, "tif"),
    ],
)
def test_image_encodings_load_identically(tmp_path, save_image, suffix):
    write_two_class_directories(tmp_path / "train")
    decomposed_class_names = [
        unicodedata.normalize("NFD", class_name) for class_name in CLASS_NAMES
    ]
    write_two_class_directories(
        tmp_path / "test", save_image, suffix, decomposed_class_names
    )
    ignored_file_names = (
        "Thumbs.db",
        "._0.png",
        ".ipynb_checkpoints/0.png",
        "../empty/a.txt",
    )
    for file_name in ignored_file_names:
        ignored_path = tmp_path / "train/thé" / file_name
        ignored_path.parent.mkdir(exist_ok=True)
        ignored_path.write_text("not an image")
    dataset = km.load_data(tmp_path)
    assert dataset.x_train.tolist() == dataset.x_test.tolist() == IMAGES.tolist()
    assert dataset.y_train.tolist() == dataset.y_test.tolist() == [0] * 5 + [1] * 5
    assert dataset.classes == CLASS_NAMES


@pytest.mark.parametrize(
    ("relative_directories", "expected_split_sizes"),
    [
        (["."], (8, 2)),
        (["train"], (8, 2)),
        (["Training", "Testing"], (10, 10)),
        (["unpacked/train", "unpacked/val"], (10, 10)),
        (["training_set", "test_set"], (10, 10)),
        (["seg_train/seg_train", "seg_test/seg_test"], (10, 10)),
        (["Train_data", "Test_data"], (10, 10)),
        (["TrainImages", "mnist-validation"], (10, 10)),
        (["train/train"], (8, 2)),
        (["train/train", "test"], (10, 10)),
    ],
)
def test_common_directory_layouts_load(
    tmp_path, relative_directories, expected_split_sizes
):
    for directory in relative_directories:
        write_two_class_directories(tmp_path / directory)
    (tmp_path / "maxout-run").mkdir()
    for file_name in ("model.keras", "curves.png"):
        (tmp_path / "maxout-run" / file_name).write_text("from an earlier run")
    dataset = km.load_data(tmp_path)
    assert (len(dataset.x_train), len(dataset.x_test)) == expected_split_sizes
    assert dataset.classes == CLASS_NAMES


def test_one_color_image_converts_dataset_to_three_channels(tmp_path):
    write_two_class_directories(tmp_path / "train")
    write_two_class_directories(tmp_path / "test")
    Image.new("RGB", (6, 4), (9, 8, 7)).save(tmp_path / "test/thé/0.png")
    dataset = km.load_data(tmp_path)
    assert dataset.x_train.tolist() == np.stack([IMAGES] * 3, -1).tolist()
    assert dataset.x_test[:2, 0, 0].tolist() == [[9, 8, 7], [24, 24, 24]]


@pytest.mark.parametrize(
    ("overwrite_file", "error_pattern"),
    [
        (Image.new("L", (5, 4)).save, r"has 5x4 pixels, but .*0\.png has 6x4"),
        (Image.new("LA", (6, 4)).save, "as an image: it has transparent pixels"),
        (truncate_file, "as an image"),
        (
            make_image_writer(Image.new("I;16", (6, 4)), transparency=0),
            ".* transparent pixels",
        ),
        (
            make_image_writer(Image.new("I", (6, 4), 200), format="TIFF"),
            ".* of mode I,",
        ),
        (
            make_image_writer(Image.new("F", (6, 4), 0.5), format="TIFF"),
            ".* of mode F,",
        ),
        (make_multi_frame_writer("TIFF"), ".* several frames"),
        (make_multi_frame_writer("GIF"), ".* several frames"),
        (make_multi_frame_writer("PNG"), ".* several frames"),
        (make_multi_frame_writer("WEBP"), ".* several frames"),
        (replace_file_with_dangling_link, "is a dangling symbolic link"),
    ],
)
def test_invalid_image_error_names_file(tmp_path, overwrite_file, error_pattern):
    write_two_class_directories(tmp_path)
    overwrite_file(tmp_path / "train/7.png")
    with pytest.raises(ValueError, match=rf"7\.png {error_pattern}"):
        km.load_data(tmp_path)


def test_size_limit_applies_before_second_image_is_decoded(tmp_path, monkeypatch):
    write_two_class_directories(tmp_path)
    (tmp_path / "thé/1.png").write_text("never read")
    monkeypatch.setattr(validation, "MAX_BYTES", 4 * IMAGES.size - 1)
    with pytest.raises(ValueError, match="above the limit"):
        km.load_data(tmp_path)


def write_image_directories(root_directory, *relative_directories):
    for directory in relative_directories:
        (root_directory / directory).mkdir(parents=True, exist_ok=True)
        for image_index, image in enumerate(IMAGES[:5]):
            Image.fromarray(image).save(
                root_directory / directory / f"{image_index}.png"
            )


@pytest.mark.parametrize(
    ("relative_directories", "error_pattern"),
    [
        (["a/zero", "a/one", "b/zero", "b/one"], "either level"),
        (["zero/train", "zero/test", "one/train", "one/test"], "either level"),
        (["train", "test"], r"0\.png is not in a class"),
        (["train_a", "train_b", "test_a", "test_b"], "named as the same split"),
        (["zero", "one", "test"], "test is named as a split"),
        (["test/zero", "val/one"], "test is named as a split"),
        (["zero", "one", "."], r"0\.png is not in a class"),
        (["train/zero", "train/one", "train"], r"0\.png is not in a class"),
        (["train/zero", "train/one", "test/zero", "test"], r"0\.png is not in a class"),
        (["train/zero", "train/one", "extra/zero"], "extra is a sibling"),
    ],
)
def test_ambiguous_layout_is_rejected(tmp_path, relative_directories, error_pattern):
    write_image_directories(tmp_path, *relative_directories)
    with pytest.raises(ValueError, match=error_pattern):
        km.load_data(tmp_path)


@pytest.mark.parametrize(
    "relative_directories",
    [
        ["car", "train"],
        ["invalid", "valid"],
        ["bullet_train", "car", "cat", "test_tube"],
        ["cat/images", "dog/images"],
        ["cat/siamese", "dog/pug"],
    ],
)
def test_class_directories_may_contain_split_names_or_subdirectories(
    tmp_path, relative_directories
):
    write_image_directories(tmp_path, *relative_directories)
    expected_classes = tuple(
        directory.split("/")[0] for directory in relative_directories
    )
    assert km.load_data(tmp_path).classes == expected_classes


@pytest.mark.parametrize("directory", ["test", "test/unknown", "seg_pred/seg_pred"])
def test_unused_split_is_reported(tmp_path, directory):
    write_image_directories(tmp_path, "train/zero", "train/one", "val/one", directory)
    dataset = km.load_data(tmp_path)
    assert (len(dataset.x_train), len(dataset.x_test)) == (10, 5)
    assert f"'{directory.split('/')[0]}' left out" in repr(dataset)
    assert "tested on 'val'" in repr(dataset)


@pytest.mark.parametrize("suffix", ["jfif", "jpe", "pbm", "jp2", "webp"])
def test_grayscale_image_in_any_pillow_format_has_one_channel(tmp_path, suffix):
    write_image_directories(tmp_path, "one", "zero")
    (tmp_path / "two").mkdir()
    for image_index in range(5):
        Image.fromarray(IMAGES[image_index]).save(
            tmp_path / f"two/{image_index}.{suffix}"
        )
    dataset = km.load_data(tmp_path)
    assert (dataset.classes, dataset.x_train.shape) == (
        ("one", "two", "zero"),
        (12, 4, 6),
    )


def test_unsupported_image_format_error_names_file(tmp_path):
    write_two_class_directories(tmp_path)
    (tmp_path / "train/photo.HEIC").write_bytes(b"ftypheic")
    with pytest.raises(ValueError, match=r"photo\.HEIC as an image"):
        km.load_data(tmp_path)


def test_images_in_directory_with_run_file_are_read(tmp_path):
    write_two_class_directories(tmp_path)
    (tmp_path / "train/usage.txt").write_text("terms of use")
    assert km.load_data(tmp_path).classes == CLASS_NAMES


def test_symbolic_link_is_followed_unless_directory_repeats(tmp_path):
    write_image_directories(tmp_path, "data/zero", "elsewhere")
    (tmp_path / "data/one").symlink_to(tmp_path / "elsewhere")
    assert km.load_data(tmp_path / "data").classes == ("one", "zero")
    (tmp_path / "data/zero/loop").symlink_to(tmp_path / "data")
    with pytest.raises(ValueError, match=r"loop and .* are the same directory"):
        km.load_data(tmp_path / "data")
