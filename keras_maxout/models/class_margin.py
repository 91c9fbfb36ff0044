"""Distances between training examples, which set the scale of the perturbation."""

import math

import numpy as np

_MAX_QUERY_COUNT = 1500
_MARGIN_QUANTILE = 0.1


def compute_squared_distances(x: np.ndarray) -> np.ndarray:
    """Returns the distances from the first rows of `x` (queries) to all the others."""
    x = x.reshape(len(x), -1)
    query_count = min(math.ceil(len(x) / 4), _MAX_QUERY_COUNT)
    queries, references = np.split(x - x.mean(axis=0), [query_count])
    squared_norms = (queries**2).sum(axis=1)[:, None] + (references**2).sum(axis=1)
    return squared_norms - 2 * queries @ references.T


def estimate_class_margin(x: np.ndarray, y: np.ndarray) -> float:
    """Returns the distance within which a tenth of the rows have another class."""
    squared_distances = compute_squared_distances(x)
    query_labels, reference_labels = np.split(y, [len(squared_distances)])
    is_other_class = query_labels[:, None] != reference_labels
    min_squared_distances = squared_distances.min(
        axis=1, where=is_other_class, initial=squared_distances.max(initial=0)
    )
    return float(np.quantile(np.sqrt(min_squared_distances.clip(0)), _MARGIN_QUANTILE))
