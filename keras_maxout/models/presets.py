"""The presets of `maxout_mlp`: architecture, preprocessing and training settings."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, override

from keras_maxout.layers.training_marker import TrainingConfig
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import RegularizerLike
from keras_maxout.utils.validation import validate_int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset(TrainingConfig):
    """Training settings, and the defaults of the `maxout_mlp` arguments of these names.

    Attributes:
        scaling: The adapted layer: `PrincipalComponents`, `RangeScaling`,
            `RobustScaling` or none.
        component_count: The maximum number of principal components.
        is_augmented: Whether to distort the images, and to halve a large one's sides.
        penalty: The strength of an L2 penalty that replaces `kernel_regularizer`.
        has_sparse_inputs: Whether the penalty on the first kernel is a `GroupLasso`.
        initial_scale: A factor on the initial kernels, if there is batch normalization.
            Normalization then makes a constant learning rate act as a decaying one,
            which helps an optimizer that has no schedule.
        epochs: The number of epochs in a recipe.
    """

    hidden_units: Sequence[int]
    pieces: int
    input_dropout: float = 0.0
    hidden_dropout: float = 0.0
    max_norm: float | None = None
    batch_norm: bool = True
    hidden_noise: float = 0.0
    kernel_regularizer: RegularizerLike | None = None
    penalty: float = 0.0
    has_sparse_inputs: bool = False
    scaling: Literal["components", "range", "robust"] | None
    component_count: int = 0
    is_augmented: bool = False
    initial_scale: float = 1.0
    epochs: int = 20

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        validate_int("epochs", self.epochs)


PAPER = Preset(
    hidden_units=(240, 240),
    pieces=5,
    input_dropout=0.2,
    hidden_dropout=0.5,
    max_norm=1.9365,
    batch_norm=False,
    scaling=None,
    learning_rate=0.002,
    batch_size_range=(100, 100),
)
MNIST = Preset(
    hidden_units=(224, 144, 144, 112),
    pieces=3,
    hidden_noise=0.25,
    scaling="components",
    component_count=128,
    has_receptive_fields=True,
    initial_scale=0.1,
    learning_rate=0.012,
    weight_decay=0.55,
    batch_size_range=(100, 500),
    attack=0.31,
    rows_per_attack=3,
)
MNIST_LARGE = dataclasses.replace(
    MNIST,
    hidden_units=(400, 200, 200, 160, 128),
    pieces=2,
    component_count=160,
    initial_scale=1.0,
    learning_rate=0.007,
    weight_decay=0.6,
    attack=0.32,
    epochs=60,
)
MNIST_AUGMENTED = dataclasses.replace(
    MNIST,
    hidden_units=(224, 144, 112, 96),
    pieces=4,
    hidden_noise=0.1,
    scaling="range",
    initial_scale=1.0,
    is_augmented=True,
    learning_rate=0.01,
    weight_decay=0.08,
    attack=0.09,
    epochs=80,
)
FASHION_MNIST = Preset(
    hidden_units=(300, 160, 160, 160),
    pieces=3,
    hidden_noise=0.3,
    scaling="components",
    component_count=256,
    has_receptive_fields=True,
    learning_rate=0.006,
    weight_decay=0.25,
    batch_size_range=(100, 250),
    attack=0.29,
    epochs=30,
)
TABULAR = Preset(
    hidden_units=(96, 64, 64, 64),
    pieces=2,
    hidden_noise=0.3,
    scaling="robust",
    learning_rate=0.01,
    weight_decay=0.3,
    batch_size_range=(32, 256),
    attack=0.2,
)

PRESETS = {
    "paper": PAPER,
    "mnist": MNIST,
    "mnist_large": MNIST_LARGE,
    "mnist_augmented": MNIST_AUGMENTED,
    "fashion_mnist": FASHION_MNIST,
    "tabular": TABULAR,
}


def get_preset(preset: str | Preset) -> Preset:
    """Returns the preset with the name `preset`, or `preset` itself."""
    if isinstance(preset, Preset):
        return preset
    if not isinstance(preset, str) or preset not in PRESETS:
        raise ValueError(
            f"`preset` must be one of {list(PRESETS)}. {format_received(preset=preset)}"
        )
    return PRESETS[preset]
