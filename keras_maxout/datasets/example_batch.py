"""The batches of examples that the readers yield for prediction."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from keras_maxout.datasets.array_conversion import convert_features, convert_split
from keras_maxout.datasets.labels import Label


class ExampleBatch(NamedTuple):
    """Consecutive examples of a source.

    Attributes:
        example_ids: The row index or the file path of each example.
        x: The features, with one example per row.
        labels: The label of each example, or `None` where it has none.
        notes: Messages about what the reader skipped in the source.
    """

    example_ids: Sequence[int | Path]
    x: np.ndarray
    labels: Sequence[Label | None]
    notes: Sequence[str] = ()


def make_labelled_batch(
    x: ArrayLike, y: ArrayLike, x_origin: str, y_origin: str
) -> ExampleBatch:
    """Returns validated features and labels as a batch, named by row index."""
    x, y = convert_split(x, y, x_origin, y_origin)
    return ExampleBatch(range(len(x)), x, y.tolist())


def make_unlabelled_batch(x: ArrayLike, origin: str) -> ExampleBatch:
    """Returns validated features as a batch without labels, named by row index."""
    x = convert_features(x, origin)
    return ExampleBatch(range(len(x)), x, [None] * len(x))
