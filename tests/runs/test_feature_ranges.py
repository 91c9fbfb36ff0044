import json

import numpy as np
import pytest
from sklearn import datasets

import keras_maxout as km
from keras_maxout.runs.feature_ranges import (
    FeatureRangeValidator,
    measure_feature_ranges,
)


def make_validation_function(x_train, y_train):
    """Returns a function that validates examples, in batches of 7."""
    metrics = json.loads(json.dumps(measure_feature_ranges(x_train, y_train)))

    def validate_examples(x):
        validator = FeatureRangeValidator(metrics, x.shape[1:])
        for start_index in range(0, len(x), 7):
            validator.update(x[start_index : start_index + 7])
        validator.validate("the input")

    return validate_examples


def generate_table(row_count, seed):
    rng = np.random.default_rng(seed)
    return np.c_[
        rng.uniform(50, 110, row_count),
        rng.uniform(0, 100, row_count),
        rng.normal(0, 1, row_count),
        rng.lognormal(0, 1, row_count),
        rng.integers(1, 6, row_count),
    ].astype("float32")


def standardize_values(values):
    return (values - values.mean()) / values.std()


@pytest.mark.parametrize(
    ("column_index", "row_count", "transform"),
    [
        *((0, row_count, lambda x: x * 100) for row_count in (1, 9, 40)),
        *((0, row_count, lambda x: x / 100) for row_count in (1, 9, 40)),
        *((column_index, 9, lambda x: x * 100) for column_index in range(1, 5)),
        *((column_index, 200, lambda x: x / 100) for column_index in range(1, 5)),
        *((column_index, 40, standardize_values) for column_index in (0, 1, 3, 4)),
        (0, 40, lambda x: x + 273),
    ],
)
def test_rescaled_column_is_rejected(column_index, row_count, transform):
    validate_examples = make_validation_function(
        generate_table(400, seed=0), np.arange(400) % 2
    )
    x = generate_table(row_count, seed=1)
    validate_examples(x)
    x[:, column_index] = transform(x[:, column_index])
    with pytest.raises(ValueError, match=f"Column {column_index} of the input"):
        validate_examples(x)


@pytest.mark.parametrize("row_count", [1, 100])
@pytest.mark.parametrize(
    ("pixel_divisor", "transform"),
    [
        (1, lambda x: x / 16),
        (1, lambda x: x * 257),
        (1, lambda x: 255 - x),
        (1, standardize_values),
        (255, standardize_values),
    ],
    ids=["12_bit", "16_bit", "inverted", "standardized_uint8", "standardized"],
)
def test_rescaled_images_are_rejected(row_count, pixel_divisor, transform):
    dataset = km.load_data()
    validate_examples = make_validation_function(
        dataset.x_train / pixel_divisor, dataset.y_train
    )
    with pytest.raises(ValueError, match="same scale"):
        validate_examples(transform(dataset.x_test[:row_count] / pixel_divisor))


def generate_skewed_dataset():
    """Returns a `Dataset` with heavy-tailed and sparse columns.

    Column 12 is scaled by 0.001 in the rows where `y` is 1.
    """
    rng = np.random.default_rng(0)
    y = (rng.random(3000) < 0.04).astype(int)
    x = np.c_[
        rng.lognormal(0, 3, (3000, 4)),
        rng.standard_t(2, (3000, 4)),
        rng.poisson(0.02, (3000, 4)),
        rng.uniform(1, 2, 3000) * np.where(y, 0.001, 1),
        np.where(rng.random(3000) < 0.3, 0, rng.uniform(50, 99, 3000)),
    ]
    return km.Dataset.from_arrays(x, y)


@pytest.mark.parametrize(
    "dataset_name",
    ["mnist-sample", "skewed", "breast_cancer", "digits", "iris", "wine"],
)
def test_held_out_examples_are_accepted_in_any_batch(dataset_name):
    if dataset_name == "mnist-sample":
        dataset = km.load_data()
    elif dataset_name == "skewed":
        dataset = generate_skewed_dataset()
    else:
        x, y = getattr(datasets, f"load_{dataset_name}")(return_X_y=True)
        dataset = km.Dataset.from_arrays(x, y)
    validate_examples = make_validation_function(dataset.x_train, dataset.y_train)
    x_sorted_by_class = dataset.x_test[np.argsort(dataset.y_test, kind="stable")]
    for row_count in (1, 3, 6, 10, 1000):
        for start_index in range(0, len(x_sorted_by_class), row_count):
            validate_examples(x_sorted_by_class[start_index : start_index + row_count])
    with pytest.raises(ValueError, match="same scale"):
        validate_examples(1000 * dataset.x_test)


def test_atypical_value_shared_by_all_rows_is_accepted():
    validate_examples = make_validation_function(
        generate_table(400, seed=0), np.arange(400) % 2
    )
    x = generate_table(40, seed=1)
    x[:, 1] = 0.5
    validate_examples(x)
    x[:, 1] = np.linspace(0.4, 0.6, 40)
    with pytest.raises(ValueError, match="Column 1"):
        validate_examples(x)
