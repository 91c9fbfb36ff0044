import keras
import numpy as np
import pytest
from helpers import make_normal_array, to_numpy

import keras_maxout as km

# Tseran and Montúfar, arXiv 2301.06956.
PUBLISHED_SCALES = {2: 1.0, 3: 0.78391, 4: 0.64461, 5: 0.55555, 8: 0.41675, 10: 0.36872}


@pytest.mark.parametrize(("pieces", "expected_scale"), PUBLISHED_SCALES.items())
def test_maxout_normal_scale_matches_published_value(pieces, expected_scale):
    assert km.MaxoutNormal(pieces).scale == pytest.approx(expected_scale, abs=2e-5)


def test_maxout_normal_equals_he_normal_for_relu():
    weights = to_numpy(km.MaxoutNormal(1, min_zero=True)((500, 400)))
    assert weights.var() == pytest.approx(2 / 500, rel=0.02)


@pytest.mark.parametrize(
    "layer_options",
    [
        {"units": 256, "pieces": 5},
        {"units": 256, "pieces": 2, "min_zero": True},
        {"index_sets": [range(8 * i, 8 * i + 1 + i % 8) for i in range(256)]},
    ],
)
def test_maxout_normal_preserves_activation_scale_through_20_layers(layer_options):
    x = make_normal_array(64, 256)
    for _ in range(20):
        x = km.Maxout(**layer_options)(x)
    root_mean_square = np.sqrt(np.mean(to_numpy(x) ** 2))
    assert 1 / 3 < root_mean_square < 3


def test_maxout_normal_config_keeps_pieces_and_seed():
    initializer = km.MaxoutNormal([1, 5, 5], min_zero=True, seed=3)
    config = keras.initializers.serialize(initializer)
    restored_initializer = keras.initializers.get(config)
    expected = to_numpy(initializer((4, 4)))
    actual = to_numpy(restored_initializer((4, 4)))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("pieces", [0, 2.5, True, []])
def test_maxout_normal_rejects_invalid_pieces(pieces):
    with pytest.raises((ValueError, TypeError), match="pieces"):
        km.MaxoutNormal(pieces)
