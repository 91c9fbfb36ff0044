import numpy as np
import pytest
from helpers import assert_close, load_mnist_subset, make_normal_array, to_numpy

import keras_maxout as km
from keras_maxout.models.receptive_fields import (
    apply_receptive_fields,
    compute_receptive_fields,
)


def get_first_kernel(model):
    return to_numpy(model.get_layer("maxout_1").kernel).copy()


def test_field_covers_one_group_of_correlated_features():
    group_indices = np.random.default_rng(0).permutation(120) % 4
    features = make_normal_array(400, 4)[:, group_indices]
    features += make_normal_array(400, 120, seed=1)
    fields = compute_receptive_fields(features, unit_count=40, image_shape=None)
    share_by_group = np.eye(4)[group_indices].T @ fields**2 / 120
    assert (share_by_group.max(axis=0) > 0.99).all()
    assert set(share_by_group.argmax(axis=0)) == {0, 1, 2, 3}


def test_field_from_coordinates_is_local_and_centered_on_varying_pixels():
    images = make_normal_array(50, 12, 20, 2)
    images[:, :6] = 1
    fields = compute_receptive_fields(images.reshape(50, -1), 30, (12, 20, 2))
    for field in fields.T.reshape(30, 12, 20, 2):
        y, x, _ = np.unravel_index(field.argmax(), field.shape)
        window = field[max(y - 4, 0) : y + 5, max(x - 4, 0) : x + 5]
        assert y >= 6
        assert (window**2).sum() > 0.9 * field.size


def test_pieces_of_unit_share_its_field_and_unused_column_has_none():
    layer = km.Maxout(index_sets=[[0, 3], [1]], kernel_initializer="ones")
    layer.build((None, 20))
    features = make_normal_array(50, 20)
    apply_receptive_fields(layer, features, None)
    first, second = compute_receptive_fields(features, 2, None).T
    assert_close(layer.kernel, np.column_stack([first, second, np.ones(20), first]))


@pytest.mark.parametrize("preset", ["mnist", "mnist_augmented"])
def test_only_first_adapt_applies_fields(preset):
    dataset = load_mnist_subset(300)
    model = km.maxout_mlp(preset=preset, hidden_units=(4,))
    initial_kernel = get_first_kernel(model)
    model.adapt(dataset.x_train, dataset.y_train)
    kernel = get_first_kernel(model)
    assert np.median(kernel / initial_kernel) < 0.02
    model.adapt(dataset.x_train[:200], dataset.y_train[:200])
    assert_close(get_first_kernel(model), kernel, tolerance=0)


@pytest.mark.parametrize("has_user_preprocessing", [False, True])
def test_frozen_layer_or_user_preprocessing_gets_no_fields(has_user_preprocessing):
    preprocessing = None if has_user_preprocessing else "auto"
    model = km.maxout_mlp((30,), (4,), 3, preset="mnist", preprocessing=preprocessing)
    model.get_layer("maxout_1").trainable = has_user_preprocessing
    initial_kernel = get_first_kernel(model)
    model.compile()
    model.adapt(make_normal_array(60, 30), np.arange(60) % 3)
    assert model.optimizer.kernel_index is None
    assert_close(get_first_kernel(model), initial_kernel, tolerance=0)


@pytest.mark.parametrize("preset", ["mnist", "mnist_augmented"])
def test_constant_images_give_finite_outputs(preset):
    model = km.maxout_mlp((8, 8), (4,), 3, preset=preset)
    model.adapt(np.ones((6, 8, 8)), np.arange(6) % 3)
    assert np.isfinite(to_numpy(model(np.zeros((1, 8, 8))))).all()


def test_model_without_hidden_layer_compiles_and_adapts():
    model = km.maxout_mlp((30,), (), 3, preset="mnist")
    model.compile()
    model.adapt(make_normal_array(60, 30), np.arange(60) % 3)
    assert model.optimizer.kernel_index is None
