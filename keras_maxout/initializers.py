"""The initializer that preserves the scale of activations through maxout layers."""

import math
from collections.abc import Sequence
from typing import Any, override

import keras
import numpy as np

from keras_maxout.utils.errors import format_received
from keras_maxout.utils.validation import validate_bool, validate_int

# The bound of the numerical integral over the normal density, in standard deviations.
_INTEGRATION_LIMIT = 9
_INTEGRATION_BIN_COUNT = 4000


@keras.saving.register_keras_serializable(package="keras_maxout")
class MaxoutNormal(keras.initializers.VarianceScaling):
    """Draws normal weights that preserve the mean square through a maxout layer.

    The variance is `c / fan_in`, where `c = 1 / E[max(k standard normals)**2]` for
    `k` pieces (Tseran and Montúfar, arXiv 2301.06956). The activations of a deep maxout
    network vanish with Glorot initialization, and explode with He initialization.

    Args:
        pieces: The number of pieces in a unit, or a sequence with one for each unit.
        min_zero: Whether every set also contains a constant 0.
        seed: If set, every call returns the same weights.

    Examples:
        >>> round(MaxoutNormal(pieces=5).scale, 3)
        0.556
    """

    def __init__(
        self,
        pieces: int | Sequence[int] | np.ndarray = 2,
        min_zero: bool = False,
        seed: int | None = None,
    ) -> None:
        unique_set_sizes, unit_counts = np.unique(pieces, return_counts=True)
        set_sizes = [validate_int("pieces", size) for size in unique_set_sizes.tolist()]
        if not set_sizes:
            raise ValueError(f"`pieces` is empty. {format_received(pieces=pieces)}")
        self.pieces = set_sizes[0] if len(set_sizes) == 1 else np.ravel(pieces).tolist()
        self.min_zero = validate_bool("min_zero", min_zero)
        mean_squares = _compute_mean_squares(set_sizes, self.min_zero)
        scale = float(1 / np.average(mean_squares, weights=unit_counts))
        super().__init__(scale, "fan_in", "untruncated_normal", seed=seed)

    @override
    def get_config(self) -> dict[str, Any]:
        seed = super().get_config()["seed"]
        return {"pieces": self.pieces, "min_zero": self.min_zero, "seed": seed}


def _compute_mean_squares(set_sizes: list[int], min_zero: bool) -> list[float]:
    """Returns `E[max(k standard normals)**2]` for each `k` in `set_sizes`."""
    lower_limit = 0 if min_zero else -_INTEGRATION_LIMIT
    bin_edges = np.linspace(lower_limit, _INTEGRATION_LIMIT, _INTEGRATION_BIN_COUNT + 1)
    normal_cdf = np.array([math.erfc(-edge / math.sqrt(2)) / 2 for edge in bin_edges])
    squared_bin_centers = ((bin_edges[1:] + bin_edges[:-1]) / 2) ** 2
    # The CDF of the max of `size` standard normals is `normal_cdf**size`.
    return [
        float(squared_bin_centers @ np.diff(normal_cdf**size)) for size in set_sizes
    ]
