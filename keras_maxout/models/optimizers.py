"""The optimizer of the presets: AdamW with a schedule and receptive fields."""

import math
from typing import Any, Self, override

import keras
from keras import ops

from keras_maxout.layers.training_marker import TrainingConfig
from keras_maxout.models.receptive_fields import find_focused_layer
from keras_maxout.utils.types import Tensor

# This lets a weight of 0 grow, at the square root of it times the learning rate.
_MIN_RELATIVE_SQUARE = 1e-3
_WARMUP_FRACTION = 1 / 30
# `ScheduledAdamW` divides by the schedule's factor.
_MIN_SCHEDULE_FACTOR = 1e-6


@keras.saving.register_keras_serializable(package="keras_maxout")
class FocusingAdamW(keras.optimizers.AdamW):
    """AdamW that keeps each unit of one kernel focused on a few features.

    The learning rate of the weights between a feature and a unit's pieces is scaled by
    their magnitude, relative to the unit's other weights. So weight decay outweighs
    the updates outside a receptive field. The field is the kernel itself, so it needs
    no state and survives pruning.

    Args:
        pieces: The number of strided pieces in a unit.
        kernel_index: The index of the kernel among the trainable variables, or `None`.
        **kwargs: The arguments of `keras.optimizers.AdamW`.
    """

    def __init__(
        self, pieces: int = 1, kernel_index: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.pieces = pieces
        self.kernel_index = kernel_index

    @override
    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)

        # `update_step` receives the Keras variable or its backend value.
        def is_focused_kernel(variable: Tensor) -> bool:
            if self.kernel_index is None:
                return False
            kernel = variables[self.kernel_index]
            return variable is kernel or variable is kernel.value

        self._is_focused_kernel = is_focused_kernel

    @override
    def update_step(
        self, gradient: Tensor, variable: Tensor, learning_rate: Tensor
    ) -> None:
        if self._is_focused_kernel(variable):
            squares = sum(ops.split(variable * variable, self.pieces, axis=1))
            relative_squares = ops.divide_no_nan(squares, ops.mean(squares, axis=0))
            factors = ops.sqrt(relative_squares + _MIN_RELATIVE_SQUARE)
            learning_rate = learning_rate * ops.tile(factors, (1, self.pieces))
        super().update_step(gradient, variable, learning_rate)

    @override
    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return {**config, "pieces": self.pieces, "kernel_index": self.kernel_index}

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        # In formats 5 to 7, either of these two options selects the focused update.
        if "shrinkage" in config:
            is_focused = any([config.pop("shrinkage"), config.pop("image_shape")])
            kernel_index = config.get("kernel_index", 0)
            config["kernel_index"] = kernel_index if is_focused else None
        return super().from_config(config, custom_objects)


@keras.saving.register_keras_serializable(package="keras_maxout")
class ScheduledAdamW(FocusingAdamW):
    """AdamW with a linear warm-up and a cosine decay, and no decay of the biases.

    Unlike a `LearningRateSchedule`, the schedule is in variables, so each `fit` can set
    its length without compiling the train step again. Each step rescales the current
    `learning_rate`, so a callback can assign to it. Outside `fit`, it is the peak rate.
    The arguments are those of `FocusingAdamW`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])

        def add_scalar(name: str, value: float) -> keras.Variable:
            initializer = keras.initializers.Constant(value)
            return self.add_variable(
                (), initializer, "float32", "only_first_replica", name=name
            )

        self._progress = add_scalar("progress", _WARMUP_FRACTION)
        self._progress_per_step = add_scalar("progress_per_step", 0)
        self._factor = add_scalar("factor", 1)

    def set_schedule(self, progress: float, progress_per_step: float) -> None:
        """Sets the completed fraction of the schedule, and the increment of a step."""
        self._progress.assign(progress)
        self._progress_per_step.assign(progress_per_step)

    def clear_schedule(self) -> None:
        """Returns to the peak learning rate, and keeps it constant."""
        self.set_schedule(_WARMUP_FRACTION, 0)
        self._update_learning_rate()

    @override
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        self._update_learning_rate()
        super().apply(grads, trainable_variables)
        self._progress.assign_add(self._progress_per_step.value)

    def _update_learning_rate(self) -> None:
        warmup_factor = self._progress / _WARMUP_FRACTION
        decay_progress = (self._progress - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION)
        decay_factor = (1 + ops.cos(math.pi * ops.clip(decay_progress, 0, 1))) / 2
        factor = ops.minimum(warmup_factor, decay_factor)
        factor = ops.maximum(factor, _MIN_SCHEDULE_FACTOR)
        self.learning_rate.assign(self.learning_rate * (factor / self._factor))
        self._factor.assign(factor)


def create_optimizer(model: keras.Model, config: TrainingConfig) -> ScheduledAdamW:
    """Returns the optimizer that `config` specifies for `model`."""
    options: dict[str, Any] = {
        "learning_rate": float(config.learning_rate),
        # With the float 0.0, Keras breaks the graph of `torch.compile`.
        "weight_decay": config.weight_decay or 0,
    }
    if layer := find_focused_layer(model, config):
        for index, variable in enumerate(model.trainable_variables):
            if variable is layer.kernel:
                # With other sets, each column is scaled by its own magnitude.
                is_strided = layer.index_sets.layout == "strided"
                pieces = layer.pieces if is_strided else 1
                options.update(pieces=pieces, kernel_index=index)
    return ScheduledAdamW(**options)
