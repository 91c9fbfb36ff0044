"""Rewriting the data arguments of a preset's `fit` call."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_maxout.layers.training_marker import TrainingConfig
from keras_maxout.models import losses
from keras_maxout.models.input_pipeline import (
    convert_to_array,
    convert_to_labels,
    create_batches,
    is_array,
    sample_batches,
    select_batch_size,
)
from keras_maxout.ops import backend
from keras_maxout.utils.errors import format_received

_ARRAY_ARGUMENT_NAMES = ("x", "y", "sample_weight")


def prepare_fit_data(
    model: keras.Model,
    arguments: dict[str, Any],
    config: TrainingConfig,
    should_adapt: bool,
) -> None:
    """Validates the labels, adapts `model`, and batches any arrays in `arguments`."""
    x = arguments["x"]
    if not is_array(x) or not is_array(arguments["y"]):
        if should_adapt:
            x, y, arguments["x"] = sample_batches(x, arguments["steps_per_epoch"])
            _validate_labels(model, y)
            model.adapt(x, y)
        return

    if hasattr(x, "columns") and not model.columns:
        model.columns = tuple(str(column) for column in x.columns)
    names = [name for name in _ARRAY_ARGUMENT_NAMES if arguments[name] is not None]
    arguments.update({name: convert_to_array(arguments[name]) for name in names})
    _validate_labels(model, arguments["y"])
    _split_arrays(arguments, names)
    if should_adapt:
        model.adapt(arguments["x"], arguments["y"])
    batch_size = arguments["batch_size"]
    if batch_size is None:
        batch_size = select_batch_size(len(arguments["x"]), config.batch_size_range)
        batch_size += -batch_size % backend.count_replicas(model)
    if arguments["shuffle"] is True:
        # A resumed or repeated call does not repeat the order of the first one.
        iteration = int(ops.convert_to_numpy(model.optimizer.iterations))
        _batch_arrays(arguments, batch_size, config.shuffle_seed + iteration)
    arguments["batch_size"] = batch_size


def _validate_labels(model: keras.Model, y: np.ndarray) -> None:
    class_count = model.output_shape[-1]
    if not losses.has_class_indices(model.loss, y, class_count):
        return
    invalid_labels = y[~np.isin(y, np.arange(class_count))]
    if invalid_labels.size:
        requirement = losses.format_label_requirement(class_count)
        label = invalid_labels.item(0)
        raise ValueError(f"{requirement} {format_received(label=label)}")


def _split_arrays(arguments: dict[str, Any], names: list[str]) -> None:
    """Replaces `validation_split` by `validation_data`."""
    arrays = [arguments[name] for name in names]
    validation_split = arguments.pop("validation_split")
    if validation_split and arguments["validation_data"] is None:
        split_index = math.floor(len(arrays[0]) * (1 - validation_split))
        if not 0 < split_index < len(arrays[0]):
            raise ValueError(
                f"`validation_split` must leave some of the {len(arrays[0])} rows in "
                f"each split. {format_received(validation_split=validation_split)}"
            )
        arguments["validation_data"] = tuple(array[split_index:] for array in arrays)
        arrays = [array[:split_index] for array in arrays]
    arguments.update(zip(names, arrays, strict=True))


def _batch_arrays(arguments: dict[str, Any], batch_size: int, seed: int) -> None:
    """Replaces the training arrays by `create_batches`."""
    arrays = [arguments.pop("x"), arguments.pop("y")]
    sample_weight = arguments.pop("sample_weight")
    class_weight = arguments.pop("class_weight")
    if class_weight is not None:
        if sample_weight is not None:
            raise ValueError("Pass either `class_weight` or `sample_weight`, not both.")
        labels = convert_to_labels(arrays[1])
        sample_weight = np.ones(len(labels), keras.config.floatx())
        for label, weight in class_weight.items():
            sample_weight[labels == label] = weight
    if sample_weight is not None:
        arrays.append(sample_weight)
    steps = arguments.pop("steps_per_epoch")
    if steps is None and arguments["batch_size"] is None:
        # A smaller last batch would be compiled separately, and would disturb the
        # moving statistics. Repeated rows fill it instead.
        steps = math.ceil(len(arrays[0]) / batch_size)
    arguments.update(x=create_batches(arrays, batch_size, steps, seed), shuffle=False)
