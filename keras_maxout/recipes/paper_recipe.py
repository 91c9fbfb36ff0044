"""The published MNIST recipe, after the authors' settings in pylearn2."""

import math
from collections.abc import Callable
from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_maxout.datasets import Dataset
from keras_maxout.export import build_inference_model
from keras_maxout.layers import HashedDropout, RobustScaling
from keras_maxout.models.functional import Functional
from keras_maxout.models.presets import PAPER
from keras_maxout.recipes.callbacks import History, Logs
from keras_maxout.recipes.fit_options import batches
from keras_maxout.recipes.training import (
    Callbacks,
    count_steps,
    create_checkpoint_path,
    create_model,
    fit_resumably,
)
from keras_maxout.utils.image_detection import ImageDetector
from keras_maxout.utils.types import StrPath, Tensor, Verbosity
from keras_maxout.utils.validation import validate_int, validate_seed, validate_verbose

MAX_EPOCHS_WITHOUT_IMPROVEMENT = 100
_BATCH_SIZE = 100
_MAX_INITIAL_WEIGHT = 0.005


def paper(
    data: Dataset,
    *,
    epochs: int = 1000,
    seed: int = 0,
    backup_dir: StrPath | None = None,
    verbose: Verbosity = True,
    callbacks: Callbacks = (),
) -> tuple[keras.Model, History]:
    """Trains the published network with the published schedule, in two stages.

    Stage 1 holds out the last sixth of the training data, and keeps the epoch with the
    fewest errors on it. Stage 2 continues with all rows, until the loss on that sixth
    has fallen to the training loss of the kept epoch.

    The arguments and the result are those of `quick`, but `epochs` is the maximum for
    each stage.
    """
    epochs = validate_int("epochs", epochs)
    seed = validate_seed(seed)
    verbose = validate_verbose(verbose)
    x, y = data.x_train, data.y_train
    split_index = len(x) - max(1, len(x) // 6)
    training_rows, held_out_rows = slice(split_index), slice(split_index, None)
    if set(y[training_rows].tolist()) != set(y[held_out_rows].tolist()):
        # Rows sorted by class would hold out whole classes.
        shuffled_indices = np.random.default_rng(seed).permutation(len(x))
        x, y = x[shuffled_indices], y[shuffled_indices]
    model = create_published_model(data, seed)

    def compute_dropout_loss(rows: slice) -> float:
        y_pred = model(x[rows], training=True)
        losses = keras.losses.sparse_categorical_crossentropy(y[rows], y_pred)
        return float(ops.stop_gradient(ops.mean(losses)))

    def log_errors(epoch: int, logs: Logs) -> None:
        y_pred = ops.convert_to_numpy(ops.argmax(model(x[held_out_rows]), axis=1))
        logs["val_errors"] = np.count_nonzero(y_pred != y[held_out_rows])

    def log_loss(epoch: int, logs: Logs) -> None:
        logs["held_out_loss"] = compute_dropout_loss(held_out_rows)

    def fit_stage(
        rows: slice, log: Callable[[int, Logs], None], **options: Any
    ) -> History:
        step_count = count_steps(PAPER, len(x[rows]))
        return fit_resumably(
            model,
            create_checkpoint_path(backup_dir, data, "paper", rows, epochs, seed),
            x=batches(x[rows], y[rows], _BATCH_SIZE, step_count, seed),
            shuffle=False,
            epochs=epochs,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=log), *callbacks],
            verbose=verbose,
            **options,
        )

    optimizer = MomentumRampSGD(count_steps(PAPER, split_index))
    model.compile(optimizer, metrics=None)
    first_history = fit_stage(
        training_rows, log_errors, should_stop=_has_plateaued, monitor="val_errors"
    )
    target_loss = compute_dropout_loss(training_rows)
    step = int(ops.convert_to_numpy(optimizer.iterations))
    momentum = float(optimizer.compute_momentum(step - 1))
    model.compile(keras.optimizers.SGD(PublishedDecay(step), momentum), metrics=None)
    second_history = fit_stage(
        slice(None),
        log_loss,
        should_stop=lambda history: history["held_out_loss"][-1] <= target_loss,
    )
    history = {
        name: first_history.get(name, []) + second_history.get(name, [])
        for name in first_history | second_history
    }
    return build_inference_model(model), history


def _has_plateaued(history: History) -> bool:
    errors = history["val_errors"]
    return len(errors) - errors.index(min(errors)) > MAX_EPOCHS_WITHOUT_IMPROVEMENT


def create_published_model(data: Dataset, seed: int) -> Functional:
    """Returns the factory's model with the authors' input dropout and initializer."""
    x = data.x_train
    if ImageDetector(x).has_pixel_range():
        scale = 1 / float(np.ptp(x))
        scaling = keras.layers.Rescaling(scale, -float(x.min()) * scale, name="scaling")
    else:
        scaling = RobustScaling(name="scaling")
        scaling.adapt(x)
    preprocessing = [scaling, UnscaledDropout(PAPER.input_dropout, seed=seed)]
    model = create_model(
        PAPER, data, seed, input_dropout=0, preprocessing=preprocessing
    )
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if weight.name == "kernel":
            limit = _MAX_INITIAL_WEIGHT
            weight.assign(rng.uniform(-limit, limit, weight.shape))
    return model


class UnscaledDropout(HashedDropout):
    """Dropout that does not rescale the kept inputs."""

    @override
    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        return super().call(inputs, True) * (1 - self.rate) if training else inputs


class PublishedDecay(keras.optimizers.schedules.LearningRateSchedule):
    """The learning rate `max(0.1 / 1.000004**step, 1e-6)`, from `first_step` on."""

    def __init__(self, first_step: int = 0) -> None:
        self.first_step = first_step

    @override
    def __call__(self, step: Tensor) -> Tensor:
        # float32 cannot represent 1.000004 precisely enough for its powers.
        exponent = (ops.cast(step, "float32") + self.first_step) * math.log1p(4e-6)
        return ops.maximum(0.1 * ops.exp(-exponent), 1e-6)


class MomentumRampSGD(keras.optimizers.SGD):
    """SGD whose momentum rises from 0.5 to 0.7 over epochs 1 to 250.

    The momentum of `keras.optimizers.SGD` is a constant of the compiled step, which
    no callback can change. So it is 1 here, and `apply` decays the velocities.
    """

    def __init__(self, steps_per_epoch: int) -> None:
        super().__init__(PublishedDecay(), momentum=1.0)
        self.steps_per_epoch = steps_per_epoch

    def compute_momentum(self, step: Tensor) -> Tensor:
        """Returns the momentum at `step`."""
        epoch = ops.cast(step // self.steps_per_epoch, "float32")
        return 0.5 + 0.2 * ops.clip(epoch / 249, 0, 1)

    @override
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        if self.built:
            for velocity in self.momentums:
                velocity.assign(velocity * self.compute_momentum(self.iterations))
        super().apply(grads, trainable_variables)
