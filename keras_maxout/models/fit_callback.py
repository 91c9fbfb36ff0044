"""The callback through which the factory's model follows its `fit` call."""

from typing import Any, override

import keras
from keras import ops

from keras_maxout.models.optimizers import ScheduledAdamW

# The distortion fades out over this fraction of the epochs, or the minimum if larger.
# So the last updates, and the moving statistics, are from undistorted images.
_FADE_FRACTION = 0.2
_MIN_FADE_EPOCHS = 6


class FitCallback(keras.callbacks.Callback):
    """Spans the schedules over the epochs of `fit`, and reports invalid labels."""

    def __init__(self, distortion_layer_name: str | None) -> None:
        super().__init__()
        self._distortion_layer_name = distortion_layer_name
        self._previous_iteration: int | None = None

    @override
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        epoch_count = self.params["epochs"]
        if self._distortion_layer_name:
            fade_epoch_count = max(_FADE_FRACTION * epoch_count, _MIN_FADE_EPOCHS)
            strength = min((epoch_count - epoch - 0.5) / fade_epoch_count, 1)
            self.model.get_layer(self._distortion_layer_name).strength.assign(strength)
        optimizer = get_scheduled_optimizer(self.model)
        if optimizer is None:
            return
        # A stream of unknown length has a constant rate until its first epoch ends.
        iteration = int(ops.convert_to_numpy(optimizer.iterations))
        step_count = self.params["steps"]
        if not step_count and self._previous_iteration is not None:
            step_count = iteration - self._previous_iteration
        self._previous_iteration = iteration
        if step_count:
            optimizer.set_schedule(epoch / epoch_count, 1 / (epoch_count * step_count))

    @override
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.raise_for_invalid_labels()

    @override
    def on_train_end(self, logs: Any = None) -> None:
        if optimizer := get_scheduled_optimizer(self.model):
            optimizer.clear_schedule()


def get_scheduled_optimizer(model: keras.Model) -> ScheduledAdamW | None:
    """Returns the optimizer of `model` if it is a preset's, without loss scaling."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    return optimizer if isinstance(optimizer, ScheduledAdamW) else None


def has_batch_hooks(callback: keras.callbacks.Callback) -> bool:
    """Returns whether `callback` overrides a hook for training or test batches."""
    for prefix in ("on", "on_train", "on_test"):
        for hook_name in (f"{prefix}_batch_begin", f"{prefix}_batch_end"):
            hook = getattr(getattr(callback, hook_name), "__func__", None)
            if hook is not getattr(keras.callbacks.Callback, hook_name):
                return True
    return False
