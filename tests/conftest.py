import gc

import keras
import numpy as np
import pytest
from helpers import make_normal_array
from hypothesis import settings

import keras_maxout as km

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
settings.load_profile("seeded")

# Otherwise the garbage collector spends a tenth of the time on the backends' objects.
gc.freeze()
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def set_random_seed():
    keras.utils.set_random_seed(0)


@pytest.fixture
def blobs():
    """Three well-separated classes, in columns of very different scales."""
    y = np.arange(120) % 3
    class_centers = 8 * np.eye(3)
    column_scales = [1e-3, 1, 1e4]
    column_offsets = [0, 1e3, 0]
    x = (make_normal_array(120, 3) + class_centers[y]) * column_scales + column_offsets
    labels = np.array(["ash", "elm", "oak"])[y]
    return km.Dataset.from_arrays(x[:96], labels[:96], x[96:], labels[96:])
