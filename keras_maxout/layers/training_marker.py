"""The layer that holds a preset's training settings inside its model."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, override

import keras
from keras import ops

from keras_maxout.layers.preprocessing import StatisticVariable
from keras_maxout.utils.types import Shape, Tensor
from keras_maxout.utils.validation import validate_float


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The settings that `compile` and `fit` take from a preset.

    Attributes:
        learning_rate: The peak learning rate.
        weight_decay: The weight decay of the kernels.
        batch_size_range: The minimum and the maximum batch size.
        attack: The L2 norm of the adversarial perturbation, as a fraction of the margin
            between the classes.
        rows_per_attack: Only one row in this many is perturbed, the hardest first.
        has_receptive_fields: Whether each unit of the first layer reads few features.
        image_shape: The shape of that layer's inputs, if its fields use coordinates.
        adapted_layer_name: The preprocessing layer that the first `fit` adapts.
        distortion_layer_name: The `RandomDistortion` that `fit` fades out.
        shuffle_seed: The seed of the order of the examples.
    """

    learning_rate: float
    weight_decay: float = 0.0
    batch_size_range: Sequence[int]
    attack: float = 0.0
    rows_per_attack: int = 1
    has_receptive_fields: bool = False
    image_shape: Sequence[int] | None = None
    adapted_layer_name: str | None = None
    distortion_layer_name: str | None = None
    shuffle_seed: int = 0

    def __post_init__(self) -> None:
        for name in ("learning_rate", "weight_decay", "attack"):
            validate_float(name, getattr(self, name), minimum=0, below=math.inf)


@keras.saving.register_keras_serializable(package="keras_maxout")
class TrainingMarker(keras.layers.Layer):
    """An identity layer at the point where adversarial training perturbs the features.

    As a layer, it keeps the settings through saving, copying and pruning.

    Args:
        settings: The fields of a `TrainingConfig`. Other keys are ignored.
        **kwargs: Base layer keyword arguments, such as `name` and `dtype`.

    Attributes:
        training_config: The `TrainingConfig`.
        epsilon: The L2 norm of the perturbation, which the first `fit` assigns.
        training_hook: If set, it receives the outputs of each call in training.
    """

    def __init__(self, settings: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        field_names = [field.name for field in dataclasses.fields(TrainingConfig)]
        self.training_config = TrainingConfig(
            **{name: settings[name] for name in field_names}
        )
        self.training_hook: Callable[[Tensor], None] | None = None
        self.supports_masking = True

    @override
    def build(self, input_shape: Shape) -> None:
        self.epsilon = StatisticVariable((), self.variable_dtype, "epsilon")

    @override
    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        outputs = ops.cast(inputs, self.compute_dtype)
        if training and self.training_hook is not None:
            self.training_hook(outputs)
        return outputs

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    @override
    def get_config(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self.training_config)
        return {**super().get_config(), "settings": settings}

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        settings = dict(config["settings"])
        if "hardest_half" in settings:  # Format 7.
            is_focused = settings["shrinkage"] or settings["image_shape"]
            settings["has_receptive_fields"] = bool(is_focused)
            settings["rows_per_attack"] = 2 if settings["hardest_half"] else 1
        return cls(**{**config, "settings": settings})
