"""`quick`, `best` and `distort`: the recipes that select a preset and train it."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_maxout.datasets import Dataset
from keras_maxout.export import build_inference_model
from keras_maxout.models.presets import MNIST_AUGMENTED, MNIST_LARGE, Preset
from keras_maxout.recipes.callbacks import History
from keras_maxout.recipes.data_profile import (
    DataProfile,
    profile_dataset,
    validate_distortable_images,
)
from keras_maxout.recipes.model_selection import CANDIDATES_BY_PROFILE, select_preset
from keras_maxout.recipes.training import (
    Callbacks,
    count_steps,
    create_checkpoint_path,
    create_model,
    fit_resumably,
)
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import Nested, StrPath, Verbosity
from keras_maxout.utils.validation import (
    validate_float,
    validate_int,
    validate_seed,
    validate_verbose,
)

_BEST_EPOCHS = 40


def quick(
    data: Dataset,
    *,
    epochs: int | None = None,
    seed: int = 0,
    backup_dir: StrPath | None = None,
    verbose: Verbosity = True,
    callbacks: Callbacks = (),
    validation_data: Nested = None,
    hidden_units: Sequence[int] | None = None,
    width: float = 1,
    pieces: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    attack: float | None = None,
    class_weight: Mapping[int, float] | None = None,
) -> tuple[keras.Model, History]:
    """Trains a strong baseline in little time, on images or on a table.

    A setting that is `None` comes from the preset that is selected for the data.

    Args:
        data: The dataset. Only its training split is read.
        epochs: The number of epochs, over which the learning rate decays to 0. An epoch
            repeats a small set until it has 50 batches.
        seed: The random seed.
        backup_dir: A directory for checkpoints. An interrupted call resumes after its
            last epoch when it is repeated with the same data and arguments.
        verbose: As for `fit`: 0 is silent, 1 or `"auto"` shows a progress bar, and 2
            prints a line for each epoch.
        callbacks: As for `fit`. Their `model` takes raw features.
        validation_data: As for `fit`: raw features and class indices.
        hidden_units: The number of units in each hidden layer.
        width: A factor on those numbers.
        pieces: The number of pieces in a unit. With 1, the units are ReLUs.
        learning_rate: The peak learning rate of AdamW.
        weight_decay: AdamW's weight decay of the kernels.
        attack: The L2 norm of the adversarial perturbation, as a fraction of the margin
            between the classes.
        class_weight: As for `fit`: the loss weight for indices in `data.classes`, 1 by
            default. Model selection weights its errors in the same way.

    Returns:
        An inference model from raw features to class probabilities, and a dict with the
        `loss` and `seconds` of each epoch. The first epoch includes all preparation.

    Raises:
        FloatingPointError: The training diverged.
    """
    return _run_recipe(_list_quick_candidates, **locals())


def best(
    data: Dataset,
    *,
    epochs: int | None = None,
    seed: int = 0,
    backup_dir: StrPath | None = None,
    verbose: Verbosity = True,
    callbacks: Callbacks = (),
    validation_data: Nested = None,
    hidden_units: Sequence[int] | None = None,
    width: float = 1,
    pieces: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    attack: float | None = None,
    class_weight: Mapping[int, float] | None = None,
) -> tuple[keras.Model, History]:
    """Trains a larger network than `quick`, also without the features' coordinates.

    On images such as MNIST's, it trains the preset `"mnist_large"`. On other data, it
    is `quick`, twice as wide and for 40 epochs. The arguments and the result are those
    of `quick`.
    """
    return _run_recipe(_list_best_candidates, **locals())


def distort(
    data: Dataset,
    *,
    epochs: int | None = None,
    seed: int = 0,
    backup_dir: StrPath | None = None,
    verbose: Verbosity = True,
    callbacks: Callbacks = (),
    validation_data: Nested = None,
    hidden_units: Sequence[int] | None = None,
    width: float = 1,
    pieces: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    attack: float | None = None,
    class_weight: Mapping[int, float] | None = None,
) -> tuple[keras.Model, History]:
    """Trains the preset `"mnist_augmented"`, which distorts each image in each epoch.

    It suits images whose class is invariant to that, such as handwriting. The result is
    still an MLP. The arguments and the result are those of `quick`.

    Raises:
        ValueError: The examples are not images, or flattened square ones.
    """
    return _run_recipe(_list_distort_candidates, **locals())


def _list_quick_candidates(data: Dataset) -> list[Preset]:
    return CANDIDATES_BY_PROFILE[profile_dataset(data)]


def _list_best_candidates(data: Dataset) -> list[Preset]:
    profile = profile_dataset(data)
    if profile is DataProfile.EASY_IMAGES:
        return [MNIST_LARGE]
    return [
        _scale_width(dataclasses.replace(preset, epochs=_BEST_EPOCHS), 2)
        for preset in CANDIDATES_BY_PROFILE[profile]
    ]


def _list_distort_candidates(data: Dataset) -> list[Preset]:
    validate_distortable_images(data.x_train)
    return [MNIST_AUGMENTED]


def _scale_width(preset: Preset, width: float) -> Preset:
    unit_counts = [validate_int("hidden_units", count) for count in preset.hidden_units]
    hidden_units = [max(round(count * width), 1) for count in unit_counts]
    return dataclasses.replace(preset, hidden_units=hidden_units)


def _compute_row_weights(
    data: Dataset, class_weight: Mapping[int, float]
) -> np.ndarray:
    weights = np.ones(len(data.classes), "float32")
    for class_index, weight in class_weight.items():
        if class_index not in range(len(weights)):
            raise ValueError(
                "Each key of `class_weight` must be an index in `data.classes`, from 0 "
                f"to {len(weights) - 1}. {format_received(class_weight=class_weight)}"
            )
        weights[int(class_index)] = validate_float("class_weight", weight, 0, math.inf)
    return weights[data.y_train]


def _run_recipe(
    list_candidates: Callable[[Dataset], list[Preset]],
    data: Dataset,
    seed: int,
    backup_dir: StrPath | None,
    verbose: Verbosity,
    callbacks: Callbacks,
    validation_data: Nested,
    width: float,
    class_weight: Mapping[int, float] | None,
    **settings: Any,
) -> tuple[keras.Model, History]:
    """Trains the best candidate, with each of `settings` that is not `None`."""
    start_time = time.perf_counter()
    seed = validate_seed(seed)
    verbose = validate_verbose(verbose)
    width = validate_float("width", width, minimum=0.01, below=100)
    row_weights = _compute_row_weights(data, class_weight or {})
    overrides = {name: value for name, value in settings.items() if value is not None}
    candidates = [
        _scale_width(dataclasses.replace(preset, **overrides), width)
        for preset in list_candidates(data)
    ]
    preset = candidates[0]
    if len(candidates) > 1:
        if verbose:
            print("Choosing the regularization on held-out training rows", flush=True)
        preset = select_preset(candidates, data, row_weights, seed)
    model = create_model(preset, data, seed)
    model.compile(metrics=None)
    history = fit_resumably(
        model,
        create_checkpoint_path(backup_dir, data, seed, preset, class_weight),
        x=data.x_train,
        y=data.y_train,
        class_weight=class_weight,
        steps_per_epoch=count_steps(preset, len(data.x_train)),
        epochs=preset.epochs,
        callbacks=callbacks,
        validation_data=validation_data,
        verbose=verbose,
        start_time=start_time,
    )
    return build_inference_model(model), history
