"""The figures of `train` and `prune`: learning curves and test errors."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_maxout import plots
from keras_maxout.datasets import Dataset
from keras_maxout.runs.metrics import RunResult
from keras_maxout.utils.run_files import TRAINING_FIGURE_FILES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DPI = 120
_MAX_ANNOTATED_CLASSES = 30
_MAX_LABEL_LENGTH = 12
_MAX_HORIZONTAL_LABEL_LENGTH = 3
# Cells above this fraction of the color scale are dark, and get white text.
_DARK_CELL_THRESHOLD = 0.6
_MAX_PLOTTED_IMAGES = 40
_IMAGES_PER_ROW = 8
# Grayscale and RGB.
_SUPPORTED_CHANNEL_COUNTS = (1, 3)


def save_training_figures(
    directory: Path, result: RunResult, image_shape: tuple[int, int, int] | None
) -> None:
    """Saves those of `TRAINING_FIGURE_FILES` that apply to `result`.

    Args:
        directory: The directory to write to.
        result: The run to plot.
        image_shape: The `(height, width, channels)` of an example, or `None` if the
            examples are not images.
    """
    curves_file, confusion_file, misclassified_file = TRAINING_FIGURE_FILES
    dataset = result.data
    metrics = result.metrics
    figures_by_file_name = {}
    if result.history["loss"]:
        figures_by_file_name[curves_file] = plots.learning_curves(result.history)
    if metrics["confusion"] is not None:
        figures_by_file_name[confusion_file] = plot_confusion_matrix(
            np.array(metrics["confusion"]), dataset.classes
        )
    has_errors = metrics["test_errors"] > 0
    if has_errors and image_shape and image_shape[-1] in _SUPPORTED_CHANNEL_COUNTS:
        figures_by_file_name[misclassified_file] = plot_misclassified_images(
            dataset, result.test_probabilities, image_shape
        )
    for file_name, figure in figures_by_file_name.items():
        figure.savefig(directory / file_name, dpi=_DPI)


def plot_confusion_matrix(
    confusion_matrix: np.ndarray, classes: Sequence[object]
) -> Figure:
    """Returns a heatmap of `confusion_matrix` in which only the errors are colored.

    Args:
        confusion_matrix: The example counts by true class (rows) and predicted class.
        classes: The label of each class.
    """
    figure_height = 4 + 0.2 * min(len(classes), _MAX_ANNOTATED_CLASSES)
    (ax,) = plots.panels(1, size=(figure_height + 0.5, figure_height))
    error_counts = np.where(np.eye(len(confusion_matrix)), np.nan, confusion_matrix)
    max_error_count = max(np.nanmax(error_counts), 1)
    ax.set_facecolor("0.9")
    ax.imshow(error_counts, "Reds", vmin=0, vmax=max_error_count)
    ax.set(xlabel="predicted class", ylabel="true class", title="Test examples")
    if len(classes) > _MAX_ANNOTATED_CLASSES:
        return ax.figure

    tick_labels = [_truncate_label(label) for label in classes]
    ticks = range(len(classes))
    max_label_length = max(len(label) for label in tick_labels)
    rotation = 90 if max_label_length > _MAX_HORIZONTAL_LABEL_LENGTH else 0
    ax.set_xticks(ticks, tick_labels, rotation=rotation, parse_math=False)
    ax.set_yticks(ticks, tick_labels, parse_math=False)
    text_style = {"ha": "center", "va": "center", "size": "small"}
    for true_index, predicted_index in np.argwhere(confusion_matrix):
        error_count = error_counts[true_index, predicted_index]
        is_dark = error_count > _DARK_CELL_THRESHOLD * max_error_count
        color = "white" if is_dark else "black"
        example_count = confusion_matrix[true_index, predicted_index]
        ax.text(predicted_index, true_index, example_count, color=color, **text_style)
    return ax.figure


def plot_misclassified_images(
    dataset: Dataset, probabilities: np.ndarray, image_shape: tuple[int, int, int]
) -> Figure:
    """Returns a figure of the misclassified test images with the highest confidence.

    Args:
        dataset: A dataset with at least one misclassified test example.
        probabilities: The outputs of the model on the test split.
        image_shape: The `(height, width, channels)` of a grayscale or RGB example.
    """
    y_predicted = probabilities.argmax(axis=1)
    error_indices = np.flatnonzero(y_predicted != dataset.y_test)
    confidences = probabilities[error_indices].max(axis=1)
    plotted_indices = error_indices[np.argsort(-confidences)][:_MAX_PLOTTED_IMAGES]
    images = dataset.x_test[plotted_indices].reshape(-1, *image_shape)
    pixel_range = np.ptp(images)
    if pixel_range == 0:
        pixel_range = 1
    images = (images - images.min()) / pixel_range

    row_count = math.ceil(len(images) / _IMAGES_PER_ROW)
    (ax,) = plots.panels(1, size=(1.3 * _IMAGES_PER_ROW, 1.5 * row_count + 0.4))
    figure = ax.figure
    ax.remove()
    figure.suptitle(
        f"{len(images)} of {len(error_indices):,} test errors, highest confidence first"
    )
    for panel_index, example_index in enumerate(plotted_indices):
        ax = figure.add_subplot(
            row_count, _IMAGES_PER_ROW, panel_index + 1, xticks=[], yticks=[]
        )
        ax.imshow(images[panel_index], "gray_r", vmin=0, vmax=1)
        true_label = _truncate_label(dataset.classes[dataset.y_test[example_index]])
        predicted_label = _truncate_label(dataset.classes[y_predicted[example_index]])
        title = f"{true_label}\npredicted {predicted_label}"
        ax.set_title(title, size="small", parse_math=False)
    return figure


def _truncate_label(label: object) -> str:
    text = str(label)
    if len(text) <= _MAX_LABEL_LENGTH:
        return text
    return f"{text[: _MAX_LABEL_LENGTH - 1]}…"
