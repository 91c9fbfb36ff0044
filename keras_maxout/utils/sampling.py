"""Deterministic sampling of rows, which bounds the time to compute a statistic."""

import numpy as np

# A nearest-neighbor estimate splits this sample into 1,500 queries and 10,000 others.
_DEFAULT_COUNT = 11_500


def sample_row_indices(row_count: int, max_count: int = _DEFAULT_COUNT) -> np.ndarray:
    """Returns up to `max_count` distinct row indices, in a fixed random order."""
    return np.random.default_rng(0).permutation(row_count)[:max_count]
