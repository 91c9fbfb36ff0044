"""Deciding which directories of images are splits, and which are classes."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from keras_maxout.datasets.image_decoder import is_image_file
from keras_maxout.datasets.messages import format_names

# In order of precedence as the test split.
_PATTERN_BY_SPLIT_NAME = {
    "train": "train(ing)?",
    "test": "test(ing)?",
    "validation": "val|valid|validation|dev|eval|evaluation|holdout",
    "unlabelled": "pred|predict|predictions?|unlabell?ed",
}
_STOP_WORD_PATTERN = "sets?|data|datasets?|images?|imgs?|split|files|dir"
_IGNORED_ENTRY_PREFIXES = (".", "__MACOSX", "@eaDir")

# Receives the entry names of one directory, and returns those to skip.
type SkippedEntryFinder = Callable[[Collection[str]], Collection[str]]


@dataclasses.dataclass
class ImageDirectory:
    """The image files directly in a directory, and its subdirectories with images."""

    path: Path
    files: list[Path]
    subdirectories: list[ImageDirectory]

    @property
    def name(self) -> str:
        """The directory's name in Unicode normalization form NFC."""
        return _normalize_name(self.path)

    def iter_files(self) -> Iterator[Path]:
        """Yields the image files at any depth."""
        for subdirectory in self.subdirectories:
            yield from subdirectory.iter_files()
        yield from self.files


@dataclasses.dataclass
class ImageLayout:
    """The class of each image file by split, and a note on each unused split."""

    train_label_by_file: dict[Path, str]
    test_label_by_file: dict[Path, str]
    notes: list[str]


def scan_directory(
    path: Path, find_skipped_entries: SkippedEntryFinder
) -> ImageDirectory:
    """Returns the tree of images below `path`, excluding hidden and skipped entries.

    Args:
        path: The root directory.
        find_skipped_entries: Returns the entries to skip in each directory.

    Raises:
        ValueError: A symbolic link is dangling, or makes a directory reachable twice.
    """
    visited_path_by_resolved_path: dict[Path, Path] = {}

    def scan_subtree(directory: Path) -> ImageDirectory:
        resolved_path = directory.resolve()
        if resolved_path in visited_path_by_resolved_path:
            visited_path = visited_path_by_resolved_path[resolved_path]
            raise ValueError(
                f"{directory} and {visited_path} are the same directory, so its images "
                "would be read twice. Remove the symbolic link."
            )
        visited_path_by_resolved_path[resolved_path] = directory
        entries = sorted(directory.iterdir(), key=_normalize_name)
        skipped_names = find_skipped_entries([entry.name for entry in entries])
        files = []
        subdirectories = []
        for entry in entries:
            if (
                entry.name.startswith(_IGNORED_ENTRY_PREFIXES)
                or entry.name in skipped_names
            ):
                continue
            if entry.is_file():
                if is_image_file(entry):
                    files.append(entry)
            elif entry.is_dir():
                subdirectory = scan_subtree(entry)
                if subdirectory.files or subdirectory.subdirectories:
                    subdirectories.append(subdirectory)
            elif not entry.exists():
                raise ValueError(f"{entry} is a dangling symbolic link.")
        return ImageDirectory(directory, files, subdirectories)

    return scan_subtree(path)


def infer_layout(root: ImageDirectory) -> ImageLayout:
    """Returns the split and class of every image, and a note on each unused split.

    Raises:
        ValueError: An image is outside every class, or the nesting is ambiguous.
    """
    root = _unwrap_directory(root)
    directories_by_split = _group_directories_by_split(root)
    if not directories_by_split:
        return ImageLayout(_infer_file_labels(root), {}, [])
    _reject_unlabelled_files(root)
    train_directories = directories_by_split.pop("train")
    if None in directories_by_split:
        non_split_directory = directories_by_split[None][0]
        raise ValueError(
            f"{non_split_directory.path} is a sibling of {train_directories[0].path}, "
            "but is not named as a test or validation split. Rename or move it."
        )
    train_directory = _get_single_directory(train_directories)
    train_label_by_file = _infer_file_labels(_unwrap_directory(train_directory))
    class_names = set(train_label_by_file.values())
    test_label_by_file: dict[Path, str] = {}
    notes = []
    for split_name, directories in directories_by_split.items():
        directory = _unwrap_directory(directories[0])
        # Keras's image loader requires unlabelled images in a placeholder class.
        subdirectory_names = {child.name for child in directory.subdirectories}
        has_known_class = bool(subdirectory_names & class_names)
        is_labelled = len(subdirectory_names) > 1 or has_known_class
        if is_labelled and not test_label_by_file and split_name != "unlabelled":
            notes.append(f"tested on {_get_single_directory(directories).name!r}")
            test_label_by_file = _infer_file_labels(directory)
        else:
            unused_directory_names = [
                unused_directory.name for unused_directory in directories
            ]
            notes.append(f"{format_names(unused_directory_names)} left out")
    return ImageLayout(train_label_by_file, test_label_by_file, notes)


def select_prediction_directory(root: ImageDirectory) -> ImageDirectory:
    """Returns the test split if `root` contains only splits, or else `root`."""
    root = _unwrap_directory(root)
    directories_by_split = _group_directories_by_split(root)
    test_split_name = "test" if "test" in directories_by_split else "validation"
    test_directories = directories_by_split.get(test_split_name)
    if root.files or None in directories_by_split or not test_directories:
        return root
    return _unwrap_directory(_get_single_directory(test_directories))


def _normalize_name(path: Path) -> str:
    # macOS stores file names in decomposed form (NFD).
    return unicodedata.normalize("NFC", path.name)


def _unwrap_directory(directory: ImageDirectory) -> ImageDirectory:
    """Descends while a directory's only child is a directory with subdirectories."""
    while not directory.files and len(directory.subdirectories) == 1:
        [subdirectory] = directory.subdirectories
        if not subdirectory.subdirectories:
            break
        directory = subdirectory
    return directory


def _parse_split_name(directory_name: str) -> tuple[str | None, bool]:
    """Returns the split in `directory_name`, and whether the rest is stop words."""
    words = [
        word.lower()
        for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", directory_name)
    ]
    words = [word for word in words if not re.fullmatch(_STOP_WORD_PATTERN, word)]
    for split_name, pattern in _PATTERN_BY_SPLIT_NAME.items():
        word_pattern = f"({pattern})({_STOP_WORD_PATTERN})?"
        if any(re.fullmatch(word_pattern, word) for word in words):
            return split_name, len(words) == 1
    return None, False


def _group_directories_by_split(
    root: ImageDirectory,
) -> dict[str | None, list[ImageDirectory]]:
    """Returns the subdirectories by split name, with the key `None` for all others.

    The result is empty if the subdirectories are classes. A name alone does not decide
    that: `train`, `freight_train`, `test_tube` and `valid` can all be classes.
    """
    directories_by_split: dict[str | None, list[ImageDirectory]] = {
        split_name: [] for split_name in (*_PATTERN_BY_SPLIT_NAME, None)
    }
    for subdirectory in root.subdirectories:
        split_name, _ = _parse_split_name(subdirectory.name)
        directories_by_split[split_name].append(subdirectory)
    has_class_directories = any(
        directory.subdirectories for directory in directories_by_split["train"]
    )
    has_test_split = any(directories_by_split[name] for name in ("test", "validation"))
    has_split_majority = 2 * len(directories_by_split[None]) < len(root.subdirectories)
    is_split_layout = has_class_directories or (has_test_split and has_split_majority)
    if directories_by_split["train"] and is_split_layout:
        return {
            split_name: directories
            for split_name, directories in directories_by_split.items()
            if directories
        }
    return {}


def _get_single_directory(directories: list[ImageDirectory]) -> ImageDirectory:
    if len(directories) > 1:
        raise ValueError(
            f"{directories[0].path} and {directories[1].path} are named as the same "
            "split. Merge them, or move one."
        )
    return directories[0]


def _reject_unlabelled_files(directory: ImageDirectory) -> None:
    if directory.files:
        raise ValueError(
            f"{directory.files[0]} is not in a class directory. {directory.path} must "
            "contain a subdirectory for each class or split, and no image files."
        )


def _infer_file_labels(directory: ImageDirectory) -> dict[Path, str]:
    """Returns the label of each image: the name of the subdirectory containing it."""
    _reject_unlabelled_files(directory)
    child_paths_by_name: dict[str, list[Path]] = {}
    for class_directory in directory.subdirectories:
        split_name, is_exact_match = _parse_split_name(class_directory.name)
        is_allowed_class_name = class_directory.name.lower() in ("train", "valid")
        if split_name and is_exact_match and not is_allowed_class_name:
            raise ValueError(
                f"{class_directory.path} is named as a split, but is at the level of "
                "the classes. Arrange images as train/<class>/ and test/<class>/, or "
                "rename it."
            )
        for child in class_directory.subdirectories:
            child_paths_by_name.setdefault(child.name, []).append(child.path)
    # A single repeated name, as in `cat/images` and `dog/images`, is not a class.
    repeated_path_groups = [
        paths for paths in child_paths_by_name.values() if len(paths) > 1
    ]
    if repeated_path_groups and len(child_paths_by_name) > 1:
        first_path, second_path, *_ = repeated_path_groups[0]
        raise ValueError(
            f"{first_path} and {second_path} have the same name, so either level "
            "of directories could be the classes. Arrange images as <class>/, or as "
            "train/<class>/ and test/<class>/."
        )
    return {
        file: class_directory.name
        for class_directory in directory.subdirectories
        for file in class_directory.iter_files()
    }
