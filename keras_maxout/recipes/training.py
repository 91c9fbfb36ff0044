"""The recipes' training path: the factory, then a `fit` that resumes after a kill."""

import hashlib
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_maxout.datasets import Dataset
from keras_maxout.models import maxout_mlp
from keras_maxout.models.functional import Functional
from keras_maxout.models.input_pipeline import MIN_STEPS_PER_EPOCH, select_batch_size
from keras_maxout.models.presets import Preset
from keras_maxout.recipes.callbacks import Checkpoint, History, Logs, ProgressBar
from keras_maxout.utils.types import StrPath

type Callbacks = Sequence[keras.callbacks.Callback]


def create_model(
    preset: Preset, data: Dataset, seed: int, **options: Any
) -> Functional:
    """Returns `maxout_mlp` for `data`. With one piece, the units are ReLUs."""
    options.setdefault("min_zero", preset.pieces == 1)
    model = maxout_mlp(
        data.x_train.shape[1:],
        output_units=len(data.classes),
        seed=seed,
        preset=preset,
        **options,
    )
    model.classes = data.classes
    model.columns = data.columns
    return model


def count_steps(preset: Preset, row_count: int) -> int:
    """Returns the number of steps in a recipe's epoch, which repeats a small set."""
    batch_size = select_batch_size(row_count, preset.batch_size_range)
    return max(math.ceil(row_count / batch_size), MIN_STEPS_PER_EPOCH)


def create_checkpoint_path(
    backup_dir: StrPath | None, data: Dataset, *settings: object
) -> Path | None:
    """Returns a path that is unique to the training data, backend and `settings`."""
    if backup_dir is None:
        return None
    Path(backup_dir).mkdir(parents=True, exist_ok=True)
    run_key = (data.training_digest(), keras.backend.backend(), settings)
    return Path(backup_dir, hashlib.sha256(repr(run_key).encode()).hexdigest()[:16])


def fit_resumably(
    model: keras.Model,
    checkpoint_path: Path | None,
    *,
    epochs: int,
    should_stop: Callable[[History], bool] = lambda history: False,
    monitor: str | None = None,
    callbacks: Callbacks = (),
    verbose: int = 1,
    start_time: float | None = None,
    **fit_options: Any,
) -> History:
    """Calls `model.fit`, resuming from `checkpoint_path` if that file exists.

    Args:
        model: A built and compiled model.
        checkpoint_path: The file that receives the state after each epoch.
        epochs: The maximum number of epochs, including those before a resumption.
        should_stop: Ends the training when it returns true for the history.
        monitor: A log entry. If set, the model ends in the state of its minimum.
        callbacks: Further callbacks. What they add to the logs is in the history.
        verbose: 0, 1 or 2, as for `quick`.
        start_time: The `time.perf_counter` from which the first epoch is timed.
        **fit_options: The data, and other arguments of `fit`.

    Returns:
        The logs of every epoch, with its duration in `seconds`.

    Raises:
        FloatingPointError: The loss or a weight is not finite.
    """
    start_time = start_time or time.perf_counter()
    checkpoint = Checkpoint(model, checkpoint_path, monitor, start_time)
    history = checkpoint.history
    initial_epoch = len(history.get("loss", ()))
    if verbose and initial_epoch:
        print(f"Resuming after epoch {initial_epoch}")

    def check_stop_condition(epoch: int, logs: Logs) -> None:
        if should_stop(history):
            model.stop_training = True

    stop_callback = keras.callbacks.LambdaCallback(on_epoch_end=check_stop_condition)
    callbacks = [*callbacks, checkpoint, stop_callback]
    if verbose:
        callbacks.append(ProgressBar(in_place=verbose == 1 and sys.stdout.isatty()))

    has_stopped = initial_epoch > 0 and should_stop(history)
    if initial_epoch < epochs and not has_stopped:
        model.fit(
            initial_epoch=initial_epoch,
            epochs=epochs,
            callbacks=callbacks,
            verbose=0,
            **fit_options,
        )
    if monitor:
        checkpoint.restore_best_epoch()
    return history
