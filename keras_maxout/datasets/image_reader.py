"""Reading directories of images as a `Dataset`, or as batches of examples.

Every visible file that Pillow can open is read as displayed, is in a split that is
reported as unused, or is named in an error.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from keras_maxout.datasets.dataset import Dataset
from keras_maxout.datasets.example_batch import ExampleBatch
from keras_maxout.datasets.image_decoder import decode_image, is_image_file
from keras_maxout.datasets.image_layout import (
    ImageDirectory,
    SkippedEntryFinder,
    infer_layout,
    scan_directory,
    select_prediction_directory,
)
from keras_maxout.datasets.labels import Label, encode_labels
from keras_maxout.datasets.messages import SUPPORTED_SOURCES_HINT
from keras_maxout.datasets.validation import (
    MAX_CHUNK_VALUE_COUNT,
    validate_float32_size,
)
from keras_maxout.utils.validation import require_extra


def can_read_path(path: Path) -> bool:
    """Returns whether `path` is an image file or any directory."""
    return path.is_dir() or (path.is_file() and is_image_file(path))


def load_dataset(path: Path, find_skipped_entries: SkippedEntryFinder) -> Dataset:
    """Returns the dataset in the class directories of `path`, or of its splits."""
    layout = infer_layout(_find_images(path, find_skipped_entries))
    x = _stack_images([*layout.train_label_by_file, *layout.test_label_by_file], path)
    train_image_count = len(layout.train_label_by_file)
    dataset_name = str(path.absolute())
    if layout.notes:
        dataset_name += f" ({'; '.join(layout.notes)})"
    train_origin = str(path)
    test_origin = f"The test split of {path}"
    x_test = None
    y_test = None
    if layout.test_label_by_file:
        x_test = x[train_image_count:]
        y_test = list(layout.test_label_by_file.values())
    return Dataset.from_arrays(
        x[:train_image_count],
        list(layout.train_label_by_file.values()),
        x_test,
        y_test,
        name=dataset_name,
        origins=[train_origin, train_origin, test_origin, test_origin],
    )


def iter_batches(
    path: Path,
    example_shape: tuple[int, ...],
    classes: Sequence[Label],
    find_skipped_entries: SkippedEntryFinder,
) -> Iterator[ExampleBatch]:
    """Yields one image, a test split, or else all images, in `example_shape`."""
    root_directory = select_prediction_directory(
        _find_images(path, find_skipped_entries)
    )
    batch_size = MAX_CHUNK_VALUE_COUNT // math.prod(example_shape) + 1
    labelled_files = _iter_labelled_files(root_directory, classes)
    for batch in itertools.batched(labelled_files, batch_size, strict=False):
        image_paths, labels = zip(*batch, strict=True)
        x = np.array(
            [
                _decode_image_to_shape(image_path, example_shape)
                for image_path in image_paths
            ],
            "float32",
        )
        yield ExampleBatch(image_paths, x, labels)


def _find_images(
    path: Path, find_skipped_entries: SkippedEntryFinder
) -> ImageDirectory:
    if path.is_dir():
        root_directory = scan_directory(path, find_skipped_entries)
    else:
        root_directory = ImageDirectory(path.parent, [path], [])
    if not root_directory.files and not root_directory.subdirectories:
        raise ValueError(
            f"{path} contains no data in a supported format. {SUPPORTED_SOURCES_HINT}"
        )
    require_extra("pictures", "PIL")
    return root_directory


def _iter_labelled_files(
    directory: ImageDirectory, classes: Sequence[Label], label: str | None = None
) -> Iterator[tuple[Path, str | None]]:
    """Yields each file and its label.

    The label is the name of its outermost ancestor in `classes`, or else of its parent.
    """
    subdirectories = directory.subdirectories
    subdirectory_names = [subdirectory.name for subdirectory in subdirectories]
    class_indices = encode_labels(subdirectory_names, classes)
    for subdirectory, class_index in zip(subdirectories, class_indices, strict=True):
        if class_index >= 0:
            yield from (
                (image_path, subdirectory.name)
                for image_path in subdirectory.iter_files()
            )
        else:
            yield from _iter_labelled_files(subdirectory, classes, subdirectory.name)
    yield from ((image_path, label) for image_path in directory.files)


def _stack_images(image_paths: list[Path], origin: Path) -> np.ndarray:
    """Returns equally sized images as one array, with channels only if any is RGB."""
    x = decode_image(image_paths[0])[None]
    for index, image_path in enumerate(image_paths):
        pixels = decode_image(image_path)
        if pixels.shape[:2] != x.shape[1:3]:
            raise ValueError(
                f"{image_path} has {_format_image_size(pixels.shape)}, but "
                f"{image_paths[0]} has {_format_image_size(x.shape[1:])}. Resize all "
                "images to one size."
            )
        # `x` is allocated for the first image, and again for the first color image.
        if index == 0 or pixels.size > x[0].size:
            validate_float32_size(len(image_paths) * pixels.size, origin)
            previous_images = x[:index]
            x = np.empty((len(image_paths), *pixels.shape), "float32")
            x[:index] = previous_images
        x[index] = pixels
    return x[..., 0] if x.shape[-1] == 1 else x


def _decode_image_to_shape(
    image_path: Path, example_shape: tuple[int, ...]
) -> np.ndarray:
    """Returns an image in `example_shape`, which may be flat or have a channel axis."""
    pixels = decode_image(image_path)
    height, width, channel_count = pixels.shape
    if channel_count == 1 and example_shape == (height, width):
        return pixels[..., 0]
    for output_channel_count in (channel_count, 3):
        image_shape = (height, width, output_channel_count)
        flat_shape = (math.prod(image_shape),)
        if example_shape in (image_shape, flat_shape):
            return np.broadcast_to(pixels, image_shape).reshape(example_shape)
    color_note = " in colour" if channel_count == 3 else ""
    raise ValueError(
        f"{image_path} has {_format_image_size(pixels.shape)}{color_note}, but the "
        f"model expects examples of shape {example_shape}."
    )


def _format_image_size(image_shape: tuple[int, ...]) -> str:
    return f"{image_shape[1]}x{image_shape[0]} pixels"
