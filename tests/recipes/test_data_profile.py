import dataclasses

import numpy as np
import pytest
from helpers import load_mnist_subset, make_normal_array
from sklearn import datasets

import keras_maxout as km
from keras_maxout.recipes.data_profile import (
    DataProfile,
    profile_dataset,
    validate_distortable_images,
)
from keras_maxout.utils.image_detection import infer_image_shape


def test_profile_rejects_projection_that_drops_low_variance_signal():
    dataset = load_mnist_subset(5000)
    assert profile_dataset(dataset) is DataProfile.EASY_IMAGES
    # Only a value of 1 in one corner separates the eleventh class from the first.
    x, y = dataset.x_train.copy(), dataset.y_train.copy()
    is_marked = (y == 0) & (np.arange(len(y)) % 2 == 0)
    x[is_marked, 0, 0] = 1
    y[is_marked] = 10
    marked_dataset = km.Dataset.from_arrays(x, y, x, y)
    assert profile_dataset(marked_dataset) is DataProfile.SMALL_TABLE


def test_profile_ignores_feature_order():
    dataset = load_mnist_subset(5000)
    x = np.random.default_rng(0).permutation(dataset.x_train.reshape(-1, 784), axis=1)
    shuffled_dataset = dataclasses.replace(dataset, x_train=x)
    assert profile_dataset(shuffled_dataset) is DataProfile.EASY_IMAGES


def test_image_validation_accepts_cropped_color_and_flat_images():
    x = load_mnist_subset(500).x_train
    images_by_shape = {
        (26, 28, 1): 255 - x[:, 2:],
        (28, 28, 3): np.stack([x / 255] * 3, -1),
        (8, 8, 1): datasets.load_digits().data,
    }
    for expected_shape, images in images_by_shape.items():
        validate_distortable_images(images)
        assert infer_image_shape(images.shape[1:]) == expected_shape


@pytest.mark.parametrize(
    ("transform", "expected_message"),
    [
        (lambda x: x[:, :30], r"example_shape=\(30,\)"),
        (lambda x: x.reshape(-1, 1, 28, 28), "channels last"),
        (
            lambda x: np.random.default_rng(0).permutation(x, axis=1),
            "no more correlated",
        ),
        (
            lambda x: (
                make_normal_array(500, 64) + 3 * make_normal_array(500, 1, seed=1)
            ),
            "no more correlated",
        ),
    ],
)
def test_distort_rejects_non_image_data_in_one_line(transform, expected_message):
    dataset = load_mnist_subset(500)
    x, y = transform(dataset.x_train.reshape(-1, 784)), dataset.y_train
    with pytest.raises(ValueError, match=f"^.*{expected_message}.*$"):
        km.recipes.distort(km.Dataset.from_arrays(x, y, x, y))
