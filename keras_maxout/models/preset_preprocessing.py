"""Creating the preprocessing layers of a preset."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_maxout.layers import (
    PrincipalComponents,
    RandomDistortion,
    RangeScaling,
    RobustScaling,
)
from keras_maxout.models.presets import Preset
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.image_detection import infer_image_shape

_MIN_POOLED_SIDE_LENGTH = 28


def create_preprocessing(
    preset: Preset, input_shape: Sequence[int], dtype: str, seed: int | None
) -> tuple[list[keras.Layer], Preset]:
    """Returns the layers, and a copy of `preset` that names them for `fit`."""
    layers = []
    fields: dict[str, Any] = {}
    if preset.is_augmented:
        image_shape = infer_image_shape(input_shape)
        if image_shape is None:
            raise ValueError(
                "This preset needs images with any channels last, or flattened square "
                f"images. {format_received(input_shape=tuple(input_shape))}"
            )
        layers.append(keras.layers.Reshape(image_shape, dtype=dtype, name="images"))
        options: dict[str, Any] = {"data_format": "channels_last", "dtype": dtype}
        layers.append(RandomDistortion(seed=seed, name="distortion", **options))
        height, width, channel_count = image_shape
        if min(height, width) >= _MIN_POOLED_SIDE_LENGTH:
            layers.append(keras.layers.AveragePooling2D(2, name="pooling", **options))
            image_shape = (height // 2, width // 2, channel_count)
        fields.update(image_shape=image_shape, distortion_layer_name="distortion")
    if preset.scaling == "components":
        count = min(preset.component_count, math.prod(input_shape))
        localized = preset.has_receptive_fields
        layers.append(
            PrincipalComponents(count, localized, dtype=dtype, name="components")
        )
    elif preset.scaling == "range":
        layers.append(RangeScaling(dtype=dtype, name="scaling"))
    elif preset.scaling == "robust":
        layers.append(RobustScaling(dtype=dtype, name="scaling"))
    if preset.scaling:
        fields["adapted_layer_name"] = layers[-1].name
    return layers, dataclasses.replace(preset, **fields)
