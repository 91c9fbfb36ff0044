import keras
import numpy as np
import pytest
from helpers import assert_close, make_normal_array, to_numpy
from scipy import ndimage

import keras_maxout as km


def compute_source_coordinates(strength, image_count, image_size):
    """Returns the source coordinates of each pixel, and the undistorted grid."""
    coordinates = np.moveaxis(np.indices(image_size, "float32"), 0, -1)
    identity_grid = np.tile(coordinates, (image_count, 1, 1, 1))
    layer = km.RandomDistortion(strength, seed=3)
    return to_numpy(layer(identity_grid, training=True)), identity_grid


@pytest.mark.parametrize(
    "data_format", ["no_channels", "channels_last", "channels_first"]
)
def test_distortion_matches_bilinear_interpolation(data_format):
    images = make_normal_array(4, 9, 14)
    source_coordinates, _ = compute_source_coordinates(
        strength=2, image_count=4, image_size=(9, 14)
    )
    expected = [
        ndimage.map_coordinates(
            image, np.moveaxis(coordinates, -1, 0), order=1, mode="nearest"
        )
        for image, coordinates in zip(images, source_coordinates, strict=True)
    ]
    channel_axis = {"channels_last": -1, "channels_first": 1}.get(data_format)
    if channel_axis is None:
        data_format = None
    else:
        images = np.stack([images, -images], channel_axis)
        expected = np.stack([expected, -np.array(expected)], channel_axis)
    layer = km.RandomDistortion(strength=2, seed=3, data_format=data_format)
    assert_close(layer(images, training=True), np.array(expected), tolerance=1e-4)
    assert_close(layer(images), images, tolerance=0)


@pytest.mark.slow
def test_displacements_have_documented_standard_deviation():
    source_coordinates, identity_grid = compute_source_coordinates(
        strength=0.5, image_count=4000, image_size=(21, 41)
    )
    displacements = (source_coordinates - identity_grid) / 0.5
    center_stddev = np.hypot(0.05 / np.sqrt(3), 0.035) * np.array([21, 41])
    center_displacements = displacements[:, 10, 20]
    assert center_displacements.std(axis=0) == pytest.approx(center_stddev, rel=0.04)
    assert np.abs(center_displacements.mean(axis=0)).max() < 0.1
    # Right of the center, rotation adds to `dy`, and scaling adds to `dx`.
    off_center_stddev = np.hypot(center_stddev, np.array([0.2, 0.15]) * 14 / np.sqrt(3))
    actual_stddev = displacements[:, 10, 34].std(axis=0)
    assert actual_stddev == pytest.approx(off_center_stddev, rel=0.04)


def test_strength_is_assignable_during_compiled_fit():
    layer = km.RandomDistortion(seed=0)
    model = km.maxout_mlp(
        input_shape=(6, 6),
        hidden_units=(4,),
        output_units=2,
        pieces=2,
        input_dropout=0,
        hidden_dropout=0,
        max_norm=None,
        preprocessing=layer,
    )
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    strength_scheduler = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: layer.strength.assign(float(epoch < 2))
    )
    x = make_normal_array(8, 6, 6)
    y = np.arange(8) % 2
    losses = model.fit(
        x,
        y,
        epochs=3,
        batch_size=8,
        callbacks=[strength_scheduler],
        shuffle=False,
        verbose=0,
    ).history["loss"]
    assert losses[2] == pytest.approx(model.evaluate(x, y, verbose=0), rel=1e-5)
    assert np.diff(np.sort(losses)).min() > 1e-4


def test_uint8_input_and_mixed_precision_match_float32():
    x = np.random.default_rng(0).integers(256, size=(2, 300, 8), dtype="uint8")
    float32_outputs = km.RandomDistortion(seed=0, dtype="float32")(x, training=True)
    float16_layer = km.RandomDistortion(seed=0, dtype="mixed_float16")
    float16_outputs = float16_layer(x, training=True)
    assert np.abs(to_numpy(float32_outputs) - to_numpy(float16_outputs)).max() < 0.5


@pytest.mark.parametrize("input_shape", [(784,), (None, 8, 1), (1, 8), (4, 4, 4, 4)])
def test_distortion_rejects_non_image_shape(input_shape):
    with pytest.raises(ValueError, match="defined height and width"):
        km.RandomDistortion()(keras.Input(input_shape))
