import numpy as np
import pytest

from keras_maxout.models.class_margin import estimate_class_margin


def test_class_margin_ignores_neighbors_of_same_class():
    x = np.array([[0.1], [0.0], [3.1], [3.2]])
    assert estimate_class_margin(x, np.array([0, 0, 1, 1])) == pytest.approx(3)
