import itertools

import keras
import numpy as np
import pytest
from helpers import assert_close, make_normal_array, to_numpy

import keras_maxout as km
from keras_maxout.constructions import (
    absolute_value,
    approximation,
    leaky_rectifier,
    parity,
    piecewise_linear,
    rectifier,
    truth_table,
    xor,
)


def predict_scalars(model, x):
    inputs = np.asarray(x, "float32").reshape(len(x), -1)
    return to_numpy(model(inputs))[:, 0]


def get_unit_counts(model):
    return [layer.units for layer in model.layers if isinstance(layer, km.Maxout)]


def test_activations_are_exact_with_one_unit():
    x = make_normal_array(50)
    for model, expected in (
        (rectifier(), np.maximum(x, 0)),
        (leaky_rectifier(0.25), np.where(x > 0, x, x / 4)),
        (absolute_value(), np.abs(x)),
    ):
        assert get_unit_counts(model) == [1]
        assert_close(predict_scalars(model, x), expected, tolerance=0)


@pytest.mark.parametrize("x_offset", [0, 10**6])
@pytest.mark.parametrize(
    "y",
    [[3, 3, 3, 3], [0, 4, -2, 6], [0, 1, 4, 16], [1, 0, -2, -8]],
    ids=["constant", "non_monotonic", "convex", "concave"],
)
def test_piecewise_linear_interpolates_and_extrapolates_exactly(y, x_offset):
    knots = np.array([0, 1, 2, 4])
    model = piecewise_linear(knots + x_offset, y)
    assert get_unit_counts(model) == [2]

    extended_knots = [-2, *knots, 6]
    extended_y = [y[0] - 2 * (y[1] - y[0]), *y, 2 * y[-1] - y[-2]]
    x = np.arange(-8, 25) / 4
    expected = np.interp(x, extended_knots, extended_y)
    assert_close(predict_scalars(model, x + x_offset), expected, tolerance=0)


@pytest.mark.parametrize(
    "function",
    [np.sin, lambda x: np.abs(np.cos(x)), np.exp],
    ids=["sin", "abs_cos", "exp"],
)
def test_approximation_meets_error_bound_between_samples(function):
    x = np.random.default_rng(0).uniform(-3, 4, 500)
    model = approximation(function, -3, 4, error=0.01)
    assert np.abs(predict_scalars(model, x) - function(x)).max() <= 0.01


def test_xor_matches_truth_table():
    x = [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert predict_scalars(xor(), x).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("input_count", [1, 3, 9])
def test_truth_table_is_exact_with_one_active_unit_per_row(input_count):
    input_rows = np.array(
        list(itertools.product([-1, 1], repeat=input_count)), "float32"
    )
    expected_outputs = make_normal_array(len(input_rows), 2)
    model = truth_table(input_count, expected_outputs)
    assert_close(model.layers[0](input_rows), np.eye(len(input_rows)), tolerance=0)
    assert_close(model(input_rows), expected_outputs, tolerance=0)
    product_model = truth_table(input_count, lambda input_rows: input_rows.prod(axis=1))
    assert_close(
        predict_scalars(product_model, input_rows), input_rows.prod(axis=1), tolerance=0
    )


@pytest.mark.parametrize("bit_count", [*range(1, 13), 256])
def test_parity_is_exact_with_linear_size(bit_count):
    if bit_count <= 12:
        x = np.array(list(itertools.product([0, 1], repeat=bit_count)))
    else:
        x = np.random.default_rng(0).integers(2, size=(500, bit_count))
    model = parity(bit_count)
    actual = model.predict_on_batch(x.astype("float32"))[:, 0]
    assert_close(actual, x.sum(axis=1) % 2, tolerance=0)
    assert sum(get_unit_counts(model)) <= bit_count + 2
    assert sum(map(np.count_nonzero, model.get_weights())) <= 4 * bit_count


def test_construction_ignores_global_mixed_precision_policy():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        # float16 cannot represent 4097.
        model = piecewise_linear([0, 1], [0, 4097])
    finally:
        keras.config.set_dtype_policy("float32")
    assert predict_scalars(model, [1]).tolist() == [4097]


INVALID_ARGUMENT_CASES = {
    "slope_of_one": (lambda: leaky_rectifier(1), "`slope` must be"),
    "repeated_knot": (lambda: piecewise_linear([0, 0], [1, 2]), "`x` must increase"),
    "nan_value": (lambda: piecewise_linear([0, 1], [1, np.nan]), "finite"),
    "slope_beyond_float32": (
        lambda: piecewise_linear([0, 1e-9, 2e-9, 9], [0, 1, 0, 1]),
        "too sharply for float32",
    ),
    "discontinuous_function": (
        lambda: approximation(np.sign, -1, 2, error=0.1),
        "`function` changes too fast",
    ),
    "error_below_float32_precision": (
        lambda: approximation(lambda x: x + 1e7, 0, 1, error=0.01),
        "`error` is too small for float32",
    ),
    "low_above_high": (lambda: approximation(np.sin, 1, 0, error=0.1), "`low` must be"),
    "too_few_outputs": (lambda: truth_table(2, [0, 1]), "each of 4 rows"),
    "too_many_inputs": (lambda: truth_table(64, np.sum), "at most 20"),
    "too_many_bits": (lambda: parity(10**6), "at most 4096"),
    "zero_bits": (lambda: parity(0), "at least 1"),
}


@pytest.mark.parametrize(
    ("build_model", "expected_message"),
    INVALID_ARGUMENT_CASES.values(),
    ids=INVALID_ARGUMENT_CASES,
)
def test_construction_rejects_invalid_arguments(build_model, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        build_model()
