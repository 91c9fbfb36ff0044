"""Random affine and elastic image augmentation that is fast enough for an MLP."""

import math
from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_maxout.ops import backend, cache_on_device
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import Seed, Shape, Tensor
from keras_maxout.utils.validation import validate_float

# The magnitudes at `strength=1`.
_MAX_SCALING = 0.15
_MAX_ROTATION_RADIANS = 0.2
_MAX_SHEAR = 0.15
# These three are fractions of the image's side.
_MAX_TRANSLATION = 0.05
_ELASTIC_STDDEV = 0.035
_ELASTIC_KERNEL_WIDTH = 0.26
# The elastic deformation is a sum of Gaussians on a square grid of this size.
_ELASTIC_GRID_SIZE = 5


@keras.saving.register_keras_serializable(package="keras_maxout")
class RandomDistortion(keras.layers.Layer):
    """Applies a random affine and elastic deformation to each image in training.

    Pixels can have any value range. The interpolation is bilinear, and points outside
    the image take the value of the nearest edge pixel.

    Args:
        strength: A factor on every displacement. At 1, an image is scaled by up to 15%
            along each axis, rotated by up to 0.2 radians, sheared by up to 0.15,
            translated by up to 5% of its side, and deformed by a smooth field with a
            standard deviation of 3.5% of its side.
        seed: The random seed.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to
            `keras.config.image_data_format()`.
        **kwargs: Base layer keyword arguments, such as `name` and `dtype`.

    Call arguments:
        - `inputs`: A batch of images.
        - `training`: Whether to distort them.

    Input shape:
        `(batch_size, height, width)`, with an optional channel axis as `data_format`
        specifies.

    Output shape:
        The input shape.

    Attributes:
        strength: A variable, so that a callback can `assign` to it between epochs.

    Examples:
        >>> images = RandomDistortion()(ops.ones((2, 28, 28)), training=True)
        >>> tuple(images.shape)
        (2, 28, 28)
    """

    def __init__(
        self,
        strength: float = 1.0,
        seed: int | None = None,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._initial_strength = validate_float("strength", strength, 0, below=5)
        self.strength = self.add_weight(
            shape=(),
            initializer=keras.initializers.Constant(self._initial_strength),
            dtype="float32",
            trainable=False,
            autocast=False,
            name="strength",
        )
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.data_format = data_format or keras.config.image_data_format()
        if self.data_format not in ("channels_last", "channels_first"):
            raise ValueError(
                "`data_format` must be 'channels_last' or 'channels_first'. "
                + format_received(data_format=data_format)
            )

    @override
    def build(self, input_shape: Shape) -> None:
        image_shape: Any = input_shape[1:]
        image_rank = len(image_shape)
        self._is_channels_last = image_rank == 3 and self.data_format == "channels_last"
        image_size = image_shape[:2] if self._is_channels_last else image_shape[-2:]
        if image_rank not in (2, 3) or None in image_shape or min(image_size) < 2:
            raise ValueError(
                "`input_shape` must have a defined height and width of at least 2, and "
                "at most one channel axis. "
                + format_received(input_shape=tuple(input_shape))
            )
        self.input_spec = keras.InputSpec(shape=(None, *image_shape))

    @override
    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        images = ops.cast(inputs, self.compute_dtype)
        if not training:
            return images
        if self._is_channels_last:
            images = ops.moveaxis(images, -1, 1)
        seed = backend.draw_seed(self.seed_generator)
        outputs = _distort_images(images, self.strength.value, seed)
        if self._is_channels_last:
            outputs = ops.moveaxis(outputs, 1, -1)
        return outputs

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    @override
    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "strength": self._initial_strength,
            "seed": self.seed,
            "data_format": self.data_format,
        }


@backend.compile_function
def _distort_images(images: Tensor, strength: Tensor, seed: Seed) -> Tensor:
    """Distorts a batch of images whose last two axes are the height and the width."""
    height, width = images.shape[-2:]
    batch_size = ops.shape(images)[0]
    channel_count = math.prod(images.shape[1:-2])
    pixels = ops.reshape(images, (batch_size, channel_count, height * width))

    basis = _build_displacement_basis(height, width)
    coefficients = backend.draw_uniform((batch_size, basis.shape[0]), seed) * strength
    grid = _build_pixel_grid(height, width)
    y = ops.matmul(coefficients, basis[:, 0]) + grid[0]
    x = ops.matmul(coefficients, basis[:, 1]) + grid[1]

    outputs = _interpolate_bilinear(pixels, y, x, height, width)
    return ops.reshape(outputs, (batch_size, *images.shape[1:]))


@cache_on_device
def _build_pixel_grid(height: int, width: int) -> np.ndarray:
    """Returns the coordinates `(y, x)` as `(2, pixels)`."""
    return np.indices((height, width), "float32").reshape(2, -1)


@cache_on_device
def _build_displacement_basis(height: int, width: int) -> np.ndarray:
    """Returns the displacement fields `(dy, dx)` as `(fields, 2, pixels)`."""
    grid_y, grid_x = np.indices((height, width))
    y = grid_y.ravel() - grid_y.mean()
    x = grid_x.ravel() - grid_x.mean()
    zeros = np.zeros(height * width)

    gaussians = np.kron(_build_gaussians(height), _build_gaussians(width))
    # Each coefficient is uniform on [-1, 1], and so has a variance of 1/3.
    normalization_factors = np.sqrt(3 / (gaussians * gaussians).sum(axis=0))
    elastic_fields = gaussians * _ELASTIC_STDDEV * normalization_factors
    single_axis_fields = [zeros + _MAX_TRANSLATION, *elastic_fields]

    basis = [
        (_MAX_SCALING * y, zeros),
        (zeros, _MAX_SCALING * x),
        (_MAX_ROTATION_RADIANS * x, -_MAX_ROTATION_RADIANS * y),
        (zeros, _MAX_SHEAR * y),
    ]
    basis += [(height * field, zeros) for field in single_axis_fields]
    basis += [(zeros, width * field) for field in single_axis_fields]
    return np.array(basis, "float32")


def _build_gaussians(side_length: int) -> np.ndarray:
    """Returns one Gaussian for each grid point along an axis of `side_length`."""
    centers = np.linspace(0, 1, _ELASTIC_GRID_SIZE)[:, None]
    distances = np.linspace(0, 1, side_length) - centers
    return np.exp(-((distances / _ELASTIC_KERNEL_WIDTH) ** 2))


def _interpolate_bilinear(
    pixels: Tensor, y: Tensor, x: Tensor, height: int, width: int
) -> Tensor:
    """Returns the values of `pixels` at `(y, x)`, as `(batch, channels, points)`.

    `pixels` has the shape `(batch, channels, height * width)`, and `y` and `x` have the
    shape `(batch, points)`.
    """
    y = ops.clip(y, 0, height - 1)[:, None]
    x = ops.clip(x, 0, width - 1)[:, None]
    top_y = ops.minimum(ops.floor(y), height - 2)
    left_x = ops.minimum(ops.floor(x), width - 2)
    top_left_index = ops.cast(top_y, "int32") * width + ops.cast(left_x, "int32")
    top_left, top_right, bottom_left, bottom_right = (
        ops.take_along_axis(pixels, top_left_index + offset, axis=2)
        for offset in (0, 1, width, width + 1)
    )
    y_fraction = ops.cast(y - top_y, pixels.dtype)
    x_fraction = ops.cast(x - left_x, pixels.dtype)
    top_values = top_left + (top_right - top_left) * x_fraction
    bottom_values = bottom_left + (bottom_right - bottom_left) * x_fraction
    return top_values + (bottom_values - top_values) * y_fraction
