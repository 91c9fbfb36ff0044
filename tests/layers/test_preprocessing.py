import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, make_normal_array, to_numpy

import keras_maxout as km


def adapt_layer(layer, x):
    layer.adapt(x)
    return layer


def compute_pairwise_distances(x):
    return np.linalg.norm(x[:, None] - x, axis=-1)


def test_principal_components_preserve_distance_ratios():
    flat_examples = (
        make_normal_array(50, 3) @ make_normal_array(3, 12, seed=1) * 40 + 100
    )
    x = flat_examples.reshape(50, 4, 3)
    h = to_numpy(adapt_layer(km.PrincipalComponents(3), x)(x))
    assert (np.diff(h.var(axis=0)) < 0).all()
    assert h.var(axis=0).mean() == pytest.approx(1, rel=1e-4)
    actual_distances = compute_pairwise_distances(h)
    expected_distances = compute_pairwise_distances(flat_examples)
    assert_close(
        actual_distances * expected_distances.sum() / actual_distances.sum(),
        expected_distances,
        tolerance=1e-3,
    )


def test_localized_components_recover_independent_groups_of_features():
    group_indices = np.arange(12) % 3
    # The correlation makes each principal component a mixture of the groups.
    x = (make_normal_array(200, 3) + make_normal_array(200, 1, seed=1))[
        :, group_indices
    ]
    layer = adapt_layer(km.PrincipalComponents(3, localized=True), x)
    directions = to_numpy(layer.directions)
    assert (np.abs(directions) > 1e-4).sum(axis=1).tolist() == [1] * 12
    principal_outputs = to_numpy(adapt_layer(km.PrincipalComponents(3), x)(x))
    assert_close(
        compute_pairwise_distances(to_numpy(layer(x))),
        compute_pairwise_distances(principal_outputs),
        tolerance=1e-3,
    )


def test_robust_scaling_standardizes_columns_of_any_scale():
    x = make_normal_array(500, 3) * [1e-12, 1, 1e25] + [0, 1000, 0]
    h = to_numpy(adapt_layer(km.RobustScaling(), x)(x))
    assert_close(h, (x - x.mean(axis=0)) / x.std(axis=0), tolerance=1e-3)


@pytest.mark.parametrize("row_count", [30, 1000])
def test_robust_scaling_handles_outlier_sparse_indicator_and_constant(row_count):
    normal_column = make_normal_array(row_count, 1)
    sparse_indicator_column = np.arange(row_count) == 7
    constant_column = np.full(row_count, 0.1)
    x = np.column_stack([normal_column, sparse_indicator_column, constant_column])
    x[0, 0] = -9999
    layer = adapt_layer(km.RobustScaling(), x)
    h = to_numpy(layer(x))
    assert h[1:, 0].std() > 0.7
    assert -7 < h[0, 0] < -3
    assert 4 < h[7, 1] - h[0, 1] <= 16
    assert not h[:, 2].any()
    assert_close(layer(np.array([[np.nan, 0, 5]])), [[np.nan, h[0, 1], 0]])


@pytest.mark.parametrize(
    "create_layer", [lambda: km.PrincipalComponents(2), km.RobustScaling]
)
def test_preprocessing_rejects_missing_adapt_and_invalid_data(create_layer):
    with pytest.raises(ValueError, match="Call its `adapt`"):
        create_layer()(make_normal_array(2, 3))
    with pytest.raises(ValueError, match="has a NaN"):
        create_layer().adapt(make_normal_array(9, 3) * np.nan)
    with pytest.raises(ValueError, match="array of examples"):
        create_layer().adapt(iter([make_normal_array(9, 3)]))
    with pytest.raises(ValueError, match="shape"):
        adapt_layer(create_layer(), make_normal_array(9, 3))(make_normal_array(2, 6))
    with pytest.raises(ValueError, match="after the batch axis must be defined"):
        create_layer()(keras.Input((None, 3)))


@pytest.mark.parametrize("feature_count", [2, 5000])
def test_principal_components_rejects_feature_count_out_of_range(feature_count):
    with pytest.raises(ValueError, match="from `components` to 4096 features"):
        km.PrincipalComponents(3).adapt(make_normal_array(4, feature_count))


def build_model(layer):
    return keras.Sequential([keras.Input((3,)), layer, keras.layers.Dense(1)])


@pytest.mark.parametrize(
    "create_layer", [lambda: km.PrincipalComponents(2), km.RobustScaling]
)
def test_model_raises_until_preprocessing_is_adapted(tmp_path, create_layer):
    x = make_normal_array(8, 3)
    model = build_model(create_layer())
    model.compile("sgd", "mse")
    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    failing_calls = [
        lambda: model.fit(x, x[:, 0], verbose=0),
        lambda: loaded_model.predict(x, verbose=0),
    ]
    if BACKEND != "torch":
        failing_calls.append(
            lambda: model.export(str(tmp_path / "exported"), verbose=False)
        )
    for failing_call in failing_calls:
        with pytest.raises(Exception, match="Call its `adapt`"):
            failing_call()
    model.layers[0].adapt(x)
    assert np.isfinite(model.fit(x, x[:, 0], verbose=0).history["loss"][0])

    model_copy = build_model(create_layer())
    model_copy.set_weights(model.get_weights())
    assert_close(model_copy.predict(x, verbose=0), model(x))


@pytest.mark.skipif(BACKEND == "jax", reason="JAX has no native checkpoint")
def test_native_checkpoint_restores_adapted_layer(tmp_path):
    x = make_normal_array(8, 3)
    source_layer = adapt_layer(km.RobustScaling(name="a"), x)
    target_layer = km.RobustScaling(name="a")
    target_layer.build(x.shape)
    if BACKEND == "torch":
        target_layer.load_state_dict(source_layer.state_dict())
    else:
        import tensorflow as tf

        checkpoint = tf.train.Checkpoint(weights=source_layer.weights)
        checkpoint_path = checkpoint.save(tmp_path / "checkpoint")
        tf.train.Checkpoint(weights=target_layer.weights).restore(checkpoint_path)
    assert_close(target_layer(x), source_layer(x), tolerance=0)
