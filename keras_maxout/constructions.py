"""Keras models whose weights are computed in closed form instead of trained."""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_maxout.index_sets import IndexSets
from keras_maxout.layers import Maxout
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.validation import validate_float, validate_int

MAX_TABLE_INPUT_COUNT = 20
MAX_PARITY_BIT_COUNT = 4096
# The bound on scalar arguments, which keeps them finite in float32.
_MAX_ARGUMENT_MAGNITUDE = 1e30
# The maximum error of `piecewise_linear` at a knot, relative to the largest `|y|`.
_MAX_RELATIVE_KNOT_ERROR = 1e-3
_APPROXIMATION_SAMPLE_COUNT = 2**14 + 1
# `approximation` does not bisect a segment that spans fewer sample intervals.
_MIN_SEGMENT_LENGTH = 8
_EVALUATION_BATCH_SIZE = 2048


class _LayerSpec(NamedTuple):
    """An unbuilt layer, and the weights to assign to it once it is built."""

    layer: keras.Layer
    weights: list[ArrayLike]


def rectifier() -> keras.Model:
    """Returns a model of one unit that computes the ReLU, `max(0, x)`."""
    return leaky_rectifier(0)


def leaky_rectifier(slope: float = 0.2) -> keras.Model:
    """Builds the leaky ReLU, `max(slope * x, x)`, as one unit.

    Args:
        slope: The slope for negative inputs, below 1.

    Returns:
        A model with one input feature and one output.

    Raises:
        ValueError: `slope` is not below 1.
    """
    slope = validate_float("slope", slope, minimum=-_MAX_ARGUMENT_MAGNITUDE, below=1)
    maxout_spec = _make_maxout_spec([[slope, 1]], [0, 0], IndexSets.strided(1, 2))
    return _build_model(1, [maxout_spec])


def absolute_value() -> keras.Model:
    """Returns a model of one unit that computes the absolute value, `max(-x, x)`."""
    return leaky_rectifier(-1)


def piecewise_linear(x: ArrayLike, y: ArrayLike) -> keras.Model:
    """Builds the linear interpolant of the knots `(x, y)` as a difference of two units.

    Each unit is convex. The first has the knots where the slope increases, and the
    second those where it decreases. Outside the knots, the model extrapolates linearly.

    Args:
        x: Two or more strictly increasing numbers.
        y: The function's value at each element of `x`.

    Returns:
        A model with one input feature and one output.

    Raises:
        ValueError: `x` or `y` is invalid, or the float32 error at a knot exceeds 0.1%
            of the largest `abs(y)`.

    Examples:
        >>> tent = piecewise_linear([0, 1, 2], [0, 1, 0])
        >>> print(tent.predict(np.array([[0.5], [1], [1.75]]), verbose=0).ravel())
        [0.5  1.   0.25]
    """
    x = np.asarray(x, "float64")
    y = np.asarray(y, "float64")
    _validate_knots(x, y)
    # Centering the inputs keeps the intercepts small, and so precise in float32.
    center = float(np.float32((x[0] + x[-1]) / 2))
    centered_x = x - center
    slopes = np.diff(y) / np.diff(x)
    slope_changes = np.diff(slopes)
    added_pieces = _compute_convex_pieces(
        centered_x[1:-1],
        slope_changes,
        first_slope=slopes[0],
        first_intercept=y[0] - slopes[0] * centered_x[0],
    )
    subtracted_pieces = _compute_convex_pieces(
        centered_x[1:-1], -slope_changes, first_slope=0, first_intercept=0
    )
    kernel, bias = np.hstack([added_pieces, subtracted_pieces])
    added_piece_count = added_pieces.shape[1]
    index_sets = IndexSets(
        [range(added_piece_count), range(added_piece_count, len(bias))]
    )
    layer_specs = [
        _LayerSpec(keras.layers.Rescaling(1.0, offset=-center), weights=[]),
        _make_maxout_spec([kernel], bias, index_sets),
        _make_dense_spec([[1], [-1]]),
    ]
    model = _build_model(1, layer_specs)

    knot_error = _compute_max_error(model, x, y)
    tolerance = _MAX_RELATIVE_KNOT_ERROR * np.abs(y).max()
    if knot_error > tolerance:
        raise ValueError(
            "The slope between the knots `x` and `y` changes too sharply for float32: "
            f"the error at a knot is {knot_error:.2g}, but must be at most "
            f"{tolerance:.2g}."
        )
    return model


def approximation(
    function: Callable[[np.ndarray], ArrayLike], low: float, high: float, error: float
) -> keras.Model:
    """Approximates a continuous function on `[low, high]` with `piecewise_linear`.

    Args:
        function: Maps an array of points to an array of values.
        low: The lower bound of the interval.
        high: The upper bound of the interval.
        error: The maximum absolute error, checked at 16,385 evenly spaced points.

    Returns:
        A model with one input feature and one output.

    Raises:
        ValueError: An argument is out of range, `function` does not return one finite
            value for each point, or `error` is too small for these points or float32.
    """
    error = validate_float("error", error, minimum=0, below=math.inf)
    upper_bound = validate_float(
        "high", high, minimum=-_MAX_ARGUMENT_MAGNITUDE, below=_MAX_ARGUMENT_MAGNITUDE
    )
    low = validate_float(
        "low", low, minimum=-_MAX_ARGUMENT_MAGNITUDE, below=upper_bound
    )
    x = np.linspace(low, high, _APPROXIMATION_SAMPLE_COUNT, dtype="float32")
    x = np.unique(x).astype("float64")
    y = np.asarray(function(x), "float64")
    if y.shape != x.shape or not np.isfinite(y).all():
        raise ValueError(
            f"`function` must return finite values of shape {x.shape}, one for each "
            f"point. {format_received(shape=y.shape, values=y)}"
        )
    knot_indices = _select_knot_indices(x, y, error)
    model = piecewise_linear(x[knot_indices], y[knot_indices])
    actual_error = _compute_max_error(model, x, y)
    if actual_error > error:
        raise ValueError(
            "`error` is too small for float32: with rounding, the model's maximum "
            f"error is {actual_error:.2g}. {format_received(error=error)}"
        )
    return model


def truth_table(
    inputs: int, outputs: ArrayLike | Callable[[np.ndarray], ArrayLike]
) -> keras.Model:
    """Builds any function of inputs that are -1 or 1, with one unit for each row.

    The unit for the row `r` is `max(0, r @ x - inputs + 1)`: 1 for that row, and 0
    for any other.

    Args:
        inputs: The number of inputs, at most 20.
        outputs: One value or vector for each row, in the order of
            `itertools.product([-1, 1], repeat=inputs)`; or a function that returns
            them for the array of all rows.

    Returns:
        A model with `inputs` input features and one hidden layer.

    Raises:
        ValueError: `inputs` is out of range, or `outputs` does not have one finite
            entry for each row.
    """
    row_count = 2 ** _validate_input_count("inputs", inputs, MAX_TABLE_INPUT_COUNT)
    row_indices = np.arange(row_count, dtype="int32")
    # The first input is the most significant bit of the row index.
    bit_shifts = np.arange(inputs, dtype="int8")[::-1]
    bits = (row_indices[:, None] >> bit_shifts) & 1
    rows = bits * 2 - 1
    if callable(outputs):
        outputs = outputs(rows)
    output_values = np.asarray(outputs, "float32")
    if output_values.shape[:1] != (row_count,) or not np.isfinite(output_values).all():
        raise ValueError(
            f"`outputs` must have a finite value for each of {row_count} rows. "
            + format_received(outputs=output_values)
        )
    hidden_layer_spec = _make_maxout_spec(
        kernel=rows.T,
        bias=np.full(row_count, 1 - inputs),
        index_sets=IndexSets.strided(row_count, 1),
        min_zero=True,
    )
    output_layer_spec = _make_dense_spec(output_values.reshape(row_count, -1))
    return _build_model(inputs, [hidden_layer_spec, output_layer_spec])


def xor() -> keras.Model:
    """Returns a model of one unit, `|a - b|`: the XOR of two inputs that are 0 or 1."""
    return parity(2)


def parity(bits: int) -> keras.Model:
    """Builds a binary tree of XOR units that computes the parity of its inputs.

    Each layer halves the number of features. The numbers of units and of non-zero
    weights are linear in `bits`, but the kernels are dense, which limits `bits`.

    Args:
        bits: The number of inputs, at most 4,096. Each input is 0 or 1.

    Returns:
        A model whose output is 1 if an odd number of inputs is 1, and 0 otherwise.

    Raises:
        ValueError: `bits` is out of range.
    """
    bits = _validate_input_count("bits", bits, MAX_PARITY_BIT_COUNT)
    layer_specs = [_make_pairwise_xor_spec(bits)]
    while (feature_count := layer_specs[-1].layer.units) > 1:
        layer_specs.append(_make_pairwise_xor_spec(feature_count))
    return _build_model(bits, layer_specs)


def _validate_input_count(argument_name: str, value: int, maximum: int) -> int:
    if validate_int(argument_name, value) > maximum:
        raise ValueError(
            f"`{argument_name}` must be at most {maximum}, or the model is too large "
            f"to build. {format_received(**{argument_name: value})}"
        )
    return int(value)


def _validate_knots(x: np.ndarray, y: np.ndarray) -> None:
    has_valid_shape = x.ndim == 1 and x.shape == y.shape and len(x) > 1
    if not (has_valid_shape and np.isfinite([x, y]).all() and (np.diff(x) > 0).all()):
        raise ValueError(
            "`x` and `y` must be equally long vectors of two or more finite numbers, "
            f"and `x` must increase strictly. {format_received(x=x, y=y)}"
        )


def _compute_convex_pieces(
    knots: np.ndarray,
    slope_changes: np.ndarray,
    first_slope: float,
    first_intercept: float,
) -> np.ndarray:
    """Returns the affine pieces of a convex function: slopes, then intercepts, as rows.

    The function's slope increases by `slope_changes[i]` at `knots[i]` if that change
    is positive. The other knots are ignored.
    """
    intercept_changes = -slope_changes * knots
    piece_deltas = np.array([slope_changes, intercept_changes])[:, slope_changes > 0]
    first_piece = [first_slope, first_intercept]
    return np.cumsum(np.column_stack([first_piece, piece_deltas]), axis=1)


def _select_knot_indices(x: np.ndarray, y: np.ndarray, max_error: float) -> np.ndarray:
    """Returns knot indices whose interpolant is within `max_error / 2` of `y`.

    Inaccurate segments are bisected until none remains. The other half of `max_error`
    is reserved for rounding and for inputs between samples.
    """
    knot_indices = np.array([0, len(x) - 1])
    while True:
        interpolated_y = np.interp(x, x[knot_indices], y[knot_indices])
        inaccurate_indices = np.flatnonzero(np.abs(interpolated_y - y) > max_error / 2)
        if len(inaccurate_indices) == 0:
            return knot_indices
        segment_indices = np.unique(np.searchsorted(knot_indices, inaccurate_indices))
        start_indices = knot_indices[segment_indices - 1]
        end_indices = knot_indices[segment_indices]
        if (end_indices - start_indices).min() < _MIN_SEGMENT_LENGTH:
            raise ValueError(
                "`function` changes too fast to be approximated within `error` from "
                f"{len(x):,} samples. {format_received(error=max_error)}"
            )
        knot_indices = np.union1d(knot_indices, (start_indices + end_indices) // 2)


def _compute_max_error(model: keras.Model, x: np.ndarray, y: np.ndarray) -> float:
    """Returns the maximum of `abs(model(x) - y)`, or infinity if that is NaN."""
    batch_count = math.ceil(len(x) / _EVALUATION_BATCH_SIZE)
    batches = np.array_split(x.astype("float32")[:, None], batch_count)
    outputs = np.concatenate([ops.convert_to_numpy(model(batch)) for batch in batches])
    return float(np.nan_to_num(np.abs(outputs[:, 0] - y).max(), nan=np.inf))


def _make_pairwise_xor_spec(feature_count: int) -> _LayerSpec:
    """Returns a layer spec that maps each feature pair `(a, b)` to `|a - b|`.

    Each unit is `max(a - b, b - a)`. If `feature_count` is odd, the last feature
    passes through unchanged.
    """
    paired_indices = np.arange(feature_count - feature_count % 2)
    partner_indices = paired_indices ^ 1
    kernel = np.eye(feature_count, dtype="float32")
    kernel[paired_indices, partner_indices] = -1
    start_indices = range(0, feature_count, 2)
    index_sets = IndexSets(
        [
            range(start_index, min(start_index + 2, feature_count))
            for start_index in start_indices
        ]
    )
    return _make_maxout_spec(kernel, np.zeros(feature_count), index_sets)


def _make_maxout_spec(
    kernel: ArrayLike, bias: ArrayLike, index_sets: IndexSets, min_zero: bool = False
) -> _LayerSpec:
    layer = Maxout(index_sets=index_sets, min_zero=min_zero, kernel_initializer="zeros")
    return _LayerSpec(layer, [kernel, bias])


def _make_dense_spec(kernel: ArrayLike) -> _LayerSpec:
    unit_count = np.shape(kernel)[1]
    layer = keras.layers.Dense(unit_count, use_bias=False, kernel_initializer="zeros")
    return _LayerSpec(layer, [kernel])


def _build_model(feature_count: int, layer_specs: list[_LayerSpec]) -> keras.Model:
    layers = [layer_spec.layer for layer_spec in layer_specs]
    for layer in layers:
        # A global mixed-precision policy would round the exact weights.
        layer.dtype_policy = "float32"
    model = keras.Sequential([keras.Input((feature_count,)), *layers])
    weights = [weight for layer_spec in layer_specs for weight in layer_spec.weights]
    model.set_weights([np.asarray(weight, "float32") for weight in weights])
    return model
