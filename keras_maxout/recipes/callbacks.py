"""The callbacks of a resumable `fit`."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import keras
import numpy as np

History = dict[str, list[float]]
type Logs = dict[str, Any]


class Checkpoint(keras.callbacks.Callback):
    """Records each epoch, or raises if it diverged, and restores an earlier record.

    Unlike `BackupAndRestore`, it includes the history, the seed generators and the best
    epoch, in one file that is replaced atomically.

    Args:
        model: A built and compiled model.
        path: The file to restore if it exists, and to write after each epoch.
        monitor: The log entry whose minimum is the best epoch.
        start_time: The `time.perf_counter` from which the first epoch is timed.

    Attributes:
        history: The logs of every finished epoch, with its duration in `seconds`.
    """

    def __init__(
        self,
        model: keras.Model,
        path: Path | None,
        monitor: str | None,
        start_time: float,
    ) -> None:
        super().__init__()
        model.optimizer.build(model.trainable_variables)
        self._variables = [*model.variables, *model.optimizer.variables]
        self._path = path
        self._monitor = monitor
        self._epoch_start_time = start_time
        self._best_values: list[np.ndarray] = []
        self.history: History = {}
        if path and path.exists():
            with np.load(path) as archive:
                history_json, *values = archive.values()
            self.history = json.loads(history_json.item())
            self._assign_variables(values[: len(self._variables)])
            self._best_values = values[len(self._variables) :]

    @override
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        values = [np.array(variable.numpy()) for variable in self._variables]
        if not all(np.isfinite(value).all() for value in [logs["loss"], *values]):
            raise FloatingPointError(
                f"Training diverged in epoch {epoch + 1}: the loss or a weight is not "
                "finite, so there is no model. Check the data for extreme values."
            )
        end_time = time.perf_counter()
        epoch_seconds = end_time - self._epoch_start_time
        self._epoch_start_time = end_time
        for metric_name, value in {**logs, "seconds": epoch_seconds}.items():
            self.history.setdefault(metric_name, []).append(float(value))
        if self._monitor and np.argmin(self.history[self._monitor]) == epoch:
            self._best_values = values
        if self._path:
            partial_path = self._path.with_name(f"{self._path.name}.partial.npz")
            history_json = json.dumps(self.history)
            np.savez(partial_path, history_json, *values, *self._best_values)
            partial_path.replace(self._path)

    def restore_best_epoch(self) -> None:
        """Assigns the values of the epoch that minimized `monitor` to the variables."""
        self._assign_variables(self._best_values)

    def _assign_variables(self, values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)


class ProgressBar(keras.callbacks.Callback):
    """Prints one bar for the whole run, `in_place` or on a new line for each epoch."""

    def __init__(self, in_place: bool) -> None:
        super().__init__()
        self._in_place = in_place
        self._epoch_end_times: list[float] = []

    @override
    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        from tqdm import tqdm

        # The first epoch includes compilation, so the estimate starts after it.
        self._epoch_end_times.append(time.perf_counter())
        timed_epoch_count = len(self._epoch_end_times) - 1
        bar_format = "Epoch {n}/{total} [{bar:20}] " + f"loss {logs['loss']:.4f}"
        if timed_epoch_count:
            bar_format += ", {remaining} left"
        progress_line = tqdm.format_meter(
            n=epoch + 1,
            total=self.params["epochs"],
            elapsed=self._epoch_end_times[-1] - self._epoch_end_times[0],
            initial=epoch + 1 - timed_epoch_count,
            bar_format=bar_format,
            ascii=" =",
        )
        print(progress_line, end="  \r" if self._in_place else "\n", flush=True)

    @override
    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._in_place:
            print()
