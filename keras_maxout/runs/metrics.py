"""The measurements that `train` and `prune` record in `metrics.json`."""

import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_maxout._version import __version__
from keras_maxout.datasets import Dataset
from keras_maxout.recipes import History
from keras_maxout.runs.feature_ranges import measure_feature_ranges

# The content of `metrics.json`.
type Metrics = dict[str, Any]

LATENCY_BATCH_SIZE = 1000
_LATENCY_REPEAT_COUNT = 21
_MAX_CONFUSION_CLASSES = 1000
_WORST_CLASS_COUNT = 3


class RunResult(NamedTuple):
    """A trained classifier and its evaluation.

    Attributes:
        model: Maps raw features to class probabilities.
        data: The data that it was trained and evaluated on.
        history: The logs of each epoch.
        test_probabilities: The outputs of `model` on the test split.
        metrics: The content of `metrics.json`.
    """

    model: keras.Model
    data: Dataset
    history: History
    test_probabilities: np.ndarray
    metrics: Metrics


def evaluate_run(
    model: keras.Model, dataset: Dataset, history: History, recipe_name: str, seed: int
) -> RunResult:
    """Returns the `RunResult` of `model`: its test metrics and training settings."""
    test_probabilities = dataset.test_scores(model)
    y_predicted = test_probabilities.argmax(axis=1)
    majority_class = np.bincount(dataset.y_train).argmax()
    confusion_matrix = None
    if len(dataset.classes) <= _MAX_CONFUSION_CLASSES:
        confusion_matrix = dataset.confusion(dataset.y_test, y_predicted).tolist()
    metrics = {
        "test_errors": int(np.count_nonzero(y_predicted != dataset.y_test)),
        "test_examples": len(dataset.y_test),
        "commonest_class": dataset.classes[majority_class],
        "guessing_errors": int(np.count_nonzero(dataset.y_test != majority_class)),
        "worst_classes": _find_worst_classes(dataset, y_predicted),
        "seconds": round(sum(history["seconds"]), 1),
        "recipe": recipe_name,
        "epochs": len(history["loss"]),
        "seed": seed,
        "data": dataset.name,
        "classes": list(dataset.classes),
        "label": dataset.label,
        "columns": list(dataset.columns),
        "headerless_width": dataset.headerless_width,
        **measure_feature_ranges(dataset.x_train, dataset.y_train),
        "parameters": model.count_params(),
        "backend": keras.backend.backend(),
        "versions": _get_library_versions(),
        "confusion": confusion_matrix,
    }
    return RunResult(model, dataset, history, test_probabilities, metrics)


def compute_pruning_metrics(
    original_model: keras.Model, pruned_model: keras.Model, dataset: Dataset
) -> Metrics:
    """Returns the entries that `prune` adds to `metrics.json`."""
    original_milliseconds, pruned_milliseconds = _measure_latencies(
        [original_model, pruned_model], dataset.x_train
    )
    return {
        "milliseconds": pruned_milliseconds,
        "before": {
            "parameters": original_model.count_params(),
            "test_errors": dataset.count_errors(original_model),
            "milliseconds": original_milliseconds,
        },
    }


def _find_worst_classes(
    dataset: Dataset, y_predicted: np.ndarray
) -> list[dict[str, Any]]:
    """Returns the classes with the highest non-zero test error rates, highest first."""
    example_counts = np.bincount(dataset.y_test)
    error_counts = np.bincount(dataset.y_test, y_predicted != dataset.y_test).astype(
        int
    )
    error_rates = error_counts / example_counts.clip(1)
    worst_class_indices = np.argsort(-error_rates, kind="stable")[:_WORST_CLASS_COUNT]
    return [
        {
            "class": dataset.classes[class_index],
            "errors": int(error_counts[class_index]),
            "of": int(example_counts[class_index]),
        }
        for class_index in worst_class_indices
        if error_counts[class_index] > 0
    ]


def _get_library_versions() -> dict[str, str]:
    versions = {"keras-maxout": __version__}
    for module_name in ("keras", keras.backend.backend(), "numpy"):
        versions[module_name] = sys.modules[module_name].__version__
    return versions


def _measure_latencies(models: Sequence[keras.Model], x: np.ndarray) -> list[float]:
    """Returns each model's median milliseconds per batch, from interleaved calls."""
    batch = keras.ops.convert_to_tensor(x[np.arange(LATENCY_BATCH_SIZE) % len(x)])
    call_seconds = np.zeros((_LATENCY_REPEAT_COUNT, len(models)))
    for repeat_index in range(_LATENCY_REPEAT_COUNT):
        for model_index, model in enumerate(models):
            start_time = time.perf_counter()
            model.predict_on_batch(batch)
            call_seconds[repeat_index, model_index] = time.perf_counter() - start_time
    return np.round(1000 * np.median(call_seconds, axis=0), 2).tolist()
