"""Preprocessing layers that compute their statistics from training data in `adapt`."""

import math
from typing import Any, override

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_maxout.ops import backend
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.sampling import sample_row_indices
from keras_maxout.utils.types import Shape, Tensor
from keras_maxout.utils.validation import validate_bool, validate_int

MAX_PCA_FEATURES = 4096
# `adapt` reads a deterministic sample of about this many values.
SAMPLE_VALUE_COUNT = 2**24
_MIN_SAMPLE_ROW_COUNT = 2000
# The clipping interval of a feature has at most this length after `RobustScaling`.
_MAX_SCALED_RANGE = 16
_NAN_INITIALIZER = keras.initializers.Constant(math.nan)


class StatisticVariable(keras.Variable):
    """A non-trainable weight that is NaN until `adapt`, a load or a copy assigns it."""

    _is_assigned = False

    def __init__(self, shape: Shape, dtype: str, name: str) -> None:
        super().__init__(_NAN_INITIALIZER, shape, dtype, trainable=False, name=name)

    @override
    def assign(self, value: Tensor) -> Tensor:
        if not self._is_assigned and not backend.can_read_variables_while_tracing:
            self._is_assigned = not np.isnan(ops.convert_to_numpy(value)).all()
        return super().assign(value)

    @backend.mark_constant_result
    def is_assigned(self) -> bool:
        """Returns whether the variable has a value, also while a step is traced."""
        # A native checkpoint of TensorFlow or PyTorch restores without `assign`.
        if not self._is_assigned and backend.can_read_variables_while_tracing:
            with backend.create_eager_scope():
                self._is_assigned = not np.isnan(self.numpy()).all()
        return self._is_assigned


class _AdaptiveLayer(keras.layers.Layer):
    """Flattens and centers each example, with statistics in non-trainable weights."""

    def __init__(
        self, dtype: keras.DTypePolicy | str | None = None, **kwargs: Any
    ) -> None:
        # Raw features can exceed the range of float16, so ignore a mixed global policy.
        super().__init__(dtype=dtype or keras.config.floatx(), **kwargs)

    @override
    def build(self, input_shape: Shape) -> None:
        if None in input_shape[1:]:
            raise ValueError(
                "All dimensions of `input_shape` after the batch axis must be defined. "
                + format_received(input_shape=input_shape)
            )
        self.feature_count = _count_features(input_shape)
        self.mean = StatisticVariable(
            (self.feature_count,), self.variable_dtype, "mean"
        )

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], _count_features(input_shape)

    def _add_statistic(self, name: str, shape: Shape) -> keras.Variable:
        return self.add_weight(shape, _NAN_INITIALIZER, name=name, trainable=False)

    def _build_and_sample_rows(self, x: ArrayLike) -> np.ndarray:
        """Builds the layer for `x`, and returns a sample of `x` as float64 rows."""
        x = np.asarray(x)
        if x.ndim < 2 or not x.size or x.dtype.kind not in "biuf":
            raise ValueError(
                f"`x` must be a numeric array of examples. {format_received(x=x)}"
            )
        if not self.built:
            self.build((None, *x.shape[1:]))
        self._validate_feature_count(x)
        max_row_count = SAMPLE_VALUE_COUNT // self.feature_count
        max_row_count = max(max_row_count, _MIN_SAMPLE_ROW_COUNT)
        row_indices = np.sort(sample_row_indices(len(x), max_row_count))
        sample_shape = (len(row_indices), self.feature_count)
        sample = x[row_indices].reshape(sample_shape).astype("float64")
        if not np.isfinite(sample).all():
            raise ValueError(
                "`x` has a NaN or an infinity. Impute or drop such values."
            )
        return sample

    def _validate_feature_count(self, x: Tensor) -> None:
        if _count_features(x.shape) != self.feature_count:
            raise ValueError(
                f"Layer '{self.name}' expects {self.feature_count} features in each "
                f"example. {format_received(shape=tuple(x.shape))}"
            )

    def _flatten_and_center_inputs(self, inputs: Tensor) -> Tensor:
        self._validate_feature_count(inputs)
        if not self.mean.is_assigned():
            raise ValueError(
                f"Layer '{self.name}' has no statistics yet. Call its `adapt` on the "
                "training examples before `fit`, `predict` or `export`. In a model "
                "from a preset, the first `fit` does that."
            )
        x = ops.cast(inputs, self.compute_dtype)
        return ops.reshape(x, (-1, self.feature_count)) - self.mean


@keras.saving.register_keras_serializable(package="keras_maxout")
class PrincipalComponents(_AdaptiveLayer):
    """Projects each example onto the principal components of the training data.

    Call `adapt` first. The components are not whitened: they share one scale, which
    gives them a mean variance of 1 and preserves the ratios of distances. That suits
    features with a common scale, such as pixels.

    Args:
        components: The number of outputs.
        localized: Whether to rotate the components so that each resembles one input
            feature, which preserves distances. On images, each is then a small patch,
            although the order of the pixels is not used.
        **kwargs: Base layer keyword arguments, such as `name`.

    Call arguments:
        - `inputs`: The input tensor.

    Input shape:
        `(batch_size, ...)`, with from `components` to 4,096 values in each example.

    Output shape:
        `(batch_size, components)`

    Examples:
        >>> layer = PrincipalComponents(1)
        >>> layer.adapt([[0.0, 0], [3, 4]])
        >>> print(ops.convert_to_numpy(layer(np.array([[6.0, 8]]))).round(3))
        [[3.]]
    """

    def __init__(self, components: int, localized: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.components = validate_int("components", components)
        self.localized = validate_bool("localized", localized)

    @override
    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        if not self.components <= self.feature_count <= MAX_PCA_FEATURES:
            raise ValueError(
                f"Expected from `components` to {MAX_PCA_FEATURES} features in each "
                "example. "
                + format_received(components=self.components, input_shape=input_shape)
            )
        directions_shape = (self.feature_count, self.components)
        self.directions = self._add_statistic("directions", directions_shape)

    def adapt(self, x: ArrayLike) -> None:
        """Computes the mean and the principal directions.

        Args:
            x: The training examples, along the first axis.
        """
        sample = self._build_and_sample_rows(x)
        mean = sample.mean(axis=0)
        self.mean.assign(mean)
        sample -= mean
        # `eigh` returns the eigenvalues in ascending order.
        variances, directions = np.linalg.eigh(sample.T @ sample / len(sample))
        variances = variances[::-1][: self.components]
        directions = directions[:, ::-1][:, : self.components]
        if self.localized:
            directions = _localize_directions(directions)
        rms_stddev = math.sqrt(variances.mean())
        if rms_stddev != 0:
            directions = directions / rms_stddev
        # The sign of an eigenvector depends on the platform, so normalize it.
        peak_row_indices = np.abs(directions).argmax(axis=0)
        signs = np.sign(directions[peak_row_indices, np.arange(self.components)])
        self.directions.assign(directions * signs)

    @override
    def call(self, inputs: Tensor) -> Tensor:
        return ops.matmul(self._flatten_and_center_inputs(inputs), self.directions)

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], self.components

    @override
    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return {**config, "components": self.components, "localized": self.localized}


@keras.saving.register_keras_serializable(package="keras_maxout")
class RobustScaling(_AdaptiveLayer):
    """Flattens each example, clips outliers and standardizes each feature.

    Call `adapt` first. A feature is clipped to the interval between its 0.5% and 99.5%
    quantiles, extended by half its length on each side, and then standardized. A rare
    binary feature is not clipped, and its scale is bounded. A constant feature
    becomes 0.

    Args:
        dtype: The dtype policy. Defaults to `keras.config.floatx()`, even under mixed
            precision.
        **kwargs: Base layer keyword arguments, such as `name`.

    Call arguments:
        - `inputs`: The input tensor.

    Input shape:
        `(batch_size, ...)`

    Output shape:
        `(batch_size, features)`, where `features` is the size of one example.

    Examples:
        >>> layer = RobustScaling()
        >>> layer.adapt([[0.0], [10.0]])
        >>> print(ops.convert_to_numpy(layer(np.array([[10.0], [1000.0]]))).round(3))
        [[1.]
         [2.]]
    """

    @override
    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.scale = self._add_statistic("scale", (self.feature_count,))
        self.limits = self._add_statistic("limits", (2, self.feature_count))

    def adapt(self, x: ArrayLike) -> None:
        """Computes the clipping limits, the mean and the scale of each feature.

        Args:
            x: The training examples, along the first axis.
        """
        sample = np.sort(self._build_and_sample_rows(x), axis=0)
        # Trim 0.5% of the rows at each end, or at least one row, but at most 10%.
        trim_count = min(max(len(sample) // 200, 1), len(sample) // 10)
        low_quantile, high_quantile = sample[trim_count], sample[-1 - trim_count]
        clip_margin = (high_quantile - low_quantile) / 2
        # If the quantiles are equal, as for a rare binary feature, use the full range.
        all_rows = np.reshape(x, (-1, self.feature_count))
        full_range = (all_rows.min(axis=0), all_rows.max(axis=0))
        extended_range = (low_quantile - clip_margin, high_quantile + clip_margin)
        clip_limits = np.where(low_quantile < high_quantile, extended_range, full_range)

        sample = sample.clip(*clip_limits)
        mean = sample.mean(axis=0)
        clip_range = clip_limits[1] - clip_limits[0]
        stddev = np.maximum(sample.std(axis=0), clip_range / _MAX_SCALED_RANGE)
        scale = np.divide(1, stddev, out=np.zeros_like(stddev), where=clip_range > 0)
        self.set_weights([mean, scale, (clip_limits - mean) * scale])

    @override
    def call(self, inputs: Tensor) -> Tensor:
        # Clipping last prevents an exporter from folding `scale` into the next kernel.
        scaled_inputs = self._flatten_and_center_inputs(inputs) * self.scale
        lower_limit, upper_limit = ops.split(self.limits, 2)
        is_below_limit = scaled_inputs < lower_limit
        outputs = ops.where(scaled_inputs > upper_limit, upper_limit, scaled_inputs)
        return ops.where(is_below_limit, lower_limit, outputs)


@keras.saving.register_keras_serializable(package="keras_maxout")
class RangeScaling(_AdaptiveLayer):
    """Flattens each example, centers each feature and applies one scale to all.

    Call `adapt` first. The scale is 2 divided by the value range of the data, so pixels
    give the same outputs in any range.

    Examples:
        >>> layer = RangeScaling()
        >>> layer.adapt([[0.0, 0], [100, 200]])
        >>> print(ops.convert_to_numpy(layer(np.array([[100.0, 0]]))).round(3))
        [[ 0.5 -1. ]]
    """

    @override
    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.scale = self._add_statistic("scale", ())

    def adapt(self, x: ArrayLike) -> None:
        """Computes the means and the scale from the training examples `x`."""
        sample = self._build_and_sample_rows(x)
        value_range = np.ptp(sample)
        self.mean.assign(sample.mean(axis=0))
        self.scale.assign(2 / value_range if value_range else 1)

    @override
    def call(self, inputs: Tensor) -> Tensor:
        return self._flatten_and_center_inputs(inputs) * self.scale


def _localize_directions(directions: np.ndarray) -> np.ndarray:
    """Rotates orthonormal columns so that each is close to one coordinate axis."""
    # As in a pivoted QR decomposition, each pivot is the row that the earlier ones
    # explain least.
    residuals = directions.copy()
    pivot_indices = []
    for _ in range(directions.shape[1]):
        pivot_indices.append(np.linalg.norm(residuals, axis=1).argmax())
        pivot = residuals[pivot_indices[-1]]
        residuals -= np.outer(residuals @ pivot, pivot / (pivot @ pivot))
    # The product of the singular vectors is the closest rotation to the pivots.
    left_vectors, _, right_vectors = np.linalg.svd(directions[pivot_indices].T)
    return directions @ left_vectors @ right_vectors


def _count_features(batch_shape: Shape) -> int:
    return math.prod(batch_shape[1:])  # type: ignore[arg-type]
