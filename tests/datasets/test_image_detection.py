import numpy as np
import pytest

import keras_maxout as km
from keras_maxout.utils.image_detection import ImageDetector


@pytest.fixture(scope="module")
def digit_images():
    return km.load_data().x_train[:500]


@pytest.fixture(scope="module")
def permuted_images(digit_images):
    pixel_permutation = np.random.default_rng(0).permutation(28 * 28)
    return digit_images.reshape(len(digit_images), -1)[:, pixel_permutation]


def make_uniform_examples(*example_shape):
    return np.random.default_rng(0).uniform(size=(200, *example_shape))


@pytest.mark.parametrize(
    ("example_shape", "expected_shape"),
    [
        ((784,), (28, 28, 1)),
        ((25,), (5, 5, 1)),
        ((6, 9), (6, 9, 1)),
        ((6, 9, 3), (6, 9, 3)),
        ((5, 5, 4), (5, 5, 4)),
    ],
    ids=str,
)
def test_infer_shape_returns_height_width_channels(example_shape, expected_shape):
    assert ImageDetector(np.zeros((2, *example_shape))).infer_shape() == expected_shape


@pytest.mark.parametrize(
    "example_shape",
    [(785,), (16,), (4, 28), (8, 8, 5), (3, 28, 28), (8, 8, 8, 1)],
    ids=["not square", "small", "narrow", "5 channels", "channels first", "rank 4"],
)
def test_infer_shape_returns_none_for_non_image_shape(example_shape):
    assert ImageDetector(np.zeros((2, *example_shape))).infer_shape() is None


def test_has_pixel_range_accepts_any_scale(digit_images):
    assert ImageDetector(digit_images).has_pixel_range()
    assert ImageDetector(digit_images / 255 - 0.5).has_pixel_range()


def test_has_pixel_range_ignores_feature_order(permuted_images):
    assert ImageDetector(permuted_images).has_pixel_range()


def test_has_pixel_range_requires_64_features():
    assert ImageDetector(make_uniform_examples(64)).has_pixel_range()
    assert not ImageDetector(make_uniform_examples(63)).has_pixel_range()


def test_has_pixel_range_rejects_mixed_scales_and_constants():
    mixed_scale_features = make_uniform_examples(64) * np.logspace(0, 4, 64)
    assert not ImageDetector(mixed_scale_features).has_pixel_range()
    assert not ImageDetector(np.ones((200, 64))).has_pixel_range()


def test_has_spatial_correlation_accepts_flat_and_2d_images(digit_images):
    assert ImageDetector(digit_images).has_spatial_correlation()
    flat_images = digit_images.reshape(len(digit_images), -1)
    assert ImageDetector(flat_images).has_spatial_correlation()


def test_has_spatial_correlation_depends_on_feature_order(permuted_images):
    assert not ImageDetector(permuted_images).has_spatial_correlation()


@pytest.mark.parametrize(
    "x",
    [
        make_uniform_examples(8, 8),
        np.ones((200, 8, 8)),
        make_uniform_examples(8, 1).repeat(8, axis=2),
        make_uniform_examples(65).cumsum(axis=1),
    ],
    ids=["noise", "constant", "horizontal stripes", "non-image shape"],
)
def test_has_spatial_correlation_rejects_non_images(x):
    assert not ImageDetector(x).has_spatial_correlation()
