"""Running statistics of the inputs of a kernel, to compensate for removed inputs."""

import numpy as np

# With more inputs, the covariance matrix takes too much memory and time.
_MAX_COVARIANCE_INPUT_COUNT = 4096
# The three terms of the ridge penalty of an input.
_RIDGE_VARIANCE_FACTOR = 1e-4
_RIDGE_SQUARED_MEAN_FACTOR = 1e-9
_MIN_RIDGE_PENALTY = 1e-30


class RunningMoments:
    """Accumulates the first and second moments of the inputs of a kernel.

    Args:
        input_count: The number of inputs, which is the length of each added row.
    """

    def __init__(self, input_count: int) -> None:
        self._row_count = 0
        self._input_sums = np.zeros(input_count)
        self._sums_of_squares = np.zeros(input_count)
        self._gram_matrix = None
        if input_count <= _MAX_COVARIANCE_INPUT_COUNT:
            self._gram_matrix = np.zeros((input_count, input_count))

    def add_rows(self, rows: np.ndarray) -> None:
        """Updates the moments with a matrix of shape `(row_count, input_count)`."""
        rows = rows.astype("float64")
        self._row_count += len(rows)
        self._input_sums += rows.sum(axis=0)
        self._sums_of_squares += (rows * rows).sum(axis=0)
        if self._gram_matrix is not None:
            self._gram_matrix += rows.T @ rows

    @property
    def means(self) -> np.ndarray:
        """The mean of each input."""
        return self._input_sums / self._row_count

    @property
    def variances(self) -> np.ndarray:
        """The variance of each input."""
        return np.abs(self._sums_of_squares / self._row_count - self.means**2)

    def fold_removed_inputs(
        self, kernel: np.ndarray, input_mask: np.ndarray, has_bias: bool
    ) -> np.ndarray:
        """Replaces the removed inputs by a least-squares estimate from the kept ones.

        Args:
            kernel: A kernel with the inputs along its second-to-last axis.
            input_mask: Whether each input is kept.
            has_bias: Whether the layer has a bias. If so, the estimate uses centered
                inputs, and the caller must correct the bias for the mean shift.

        Returns:
            The kept rows of `kernel`, plus the estimated contribution of the others.
        """
        folded_kernel = kernel[..., input_mask, :].astype("float64")
        if self._gram_matrix is None:
            return folded_kernel
        means = self.means if has_bias else np.zeros_like(self._input_sums)
        second_moments = self._gram_matrix[input_mask] / self._row_count
        # The rows are the kept inputs, and the columns are all inputs.
        covariance = second_moments - np.outer(means[input_mask], means)
        kept_covariance = covariance[:, input_mask]
        # The ridge penalty prevents huge coefficients for constant or duplicate inputs.
        kept_covariance += np.diag(
            _RIDGE_VARIANCE_FACTOR * kept_covariance.diagonal()
            + _RIDGE_SQUARED_MEAN_FACTOR * means[input_mask] ** 2
            + _MIN_RIDGE_PENALTY
        )
        coefficients = np.linalg.solve(kept_covariance, covariance[:, ~input_mask])
        folded_kernel += coefficients @ kernel[..., ~input_mask, :]
        return folded_kernel
