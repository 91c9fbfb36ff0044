"""Selecting a preset for a dataset, by its profile and by cross-validation."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from keras import ops

from keras_maxout.datasets import Dataset
from keras_maxout.models.presets import FASHION_MNIST, MNIST, TABULAR, Preset
from keras_maxout.recipes.data_profile import DataProfile
from keras_maxout.recipes.training import count_steps, create_model

_FOLD_COUNT = 3
# One fold with this many rows is enough.
_SUFFICIENT_FOLD_SIZE = 1000

DEEP_TABLE = dataclasses.replace(TABULAR, batch_size_range=(256, 256))
SHALLOW_TABLE = Preset(
    hidden_units=(96, 64),
    pieces=2,
    batch_norm=False,
    scaling="robust",
    penalty=0.001,
    has_sparse_inputs=True,
    learning_rate=0.01,
    batch_size_range=(128, 128),
)
# This one finds a signal of low variance that is spread over many columns.
NEAR_LINEAR_TABLE = dataclasses.replace(
    SHALLOW_TABLE,
    hidden_units=(4,),
    penalty=0.005,
    has_sparse_inputs=False,
    learning_rate=0.02,
    batch_size_range=(256, 256),
)
CANDIDATES_BY_PROFILE = {
    DataProfile.EASY_IMAGES: [MNIST],
    DataProfile.HARD_IMAGES: [FASHION_MNIST],
    DataProfile.LARGE_TABLE: [dataclasses.replace(DEEP_TABLE, attack=0.0)],
    DataProfile.SMALL_TABLE: [
        DEEP_TABLE,
        SHALLOW_TABLE,
        dataclasses.replace(SHALLOW_TABLE, penalty=0.005),
        dataclasses.replace(SHALLOW_TABLE, penalty=0.02),
        NEAR_LINEAR_TABLE,
    ],
}


def select_preset(
    candidates: Sequence[Preset], data: Dataset, row_weights: np.ndarray, seed: int
) -> Preset:
    """Returns the candidate with the lowest score on held-out training rows.

    The score adds the errors and a quarter of the squared error of the probabilities,
    which is less noisy. A candidate with no errors ends the search.
    """
    y = data.y_train
    shuffled_indices = np.random.default_rng(seed).permutation(len(y))
    sorted_indices = shuffled_indices[np.argsort(y[shuffled_indices], kind="stable")]
    fold_count = min(_FOLD_COUNT, len(y))
    folds = [sorted_indices[start::_FOLD_COUNT] for start in range(fold_count)]
    if len(folds[0]) >= _SUFFICIENT_FOLD_SIZE:
        folds = folds[:1]
    held_out_indices = np.concatenate(folds)
    y_true = y[held_out_indices]
    one_hot_targets = np.equal.outer(y_true, np.arange(len(data.classes)))

    scores: list[float] = []
    for probabilities in _predict_folds(candidates, data, folds, row_weights, seed):
        is_error = probabilities.argmax(axis=1) != y_true
        if not is_error.any():
            return candidates[len(scores)]
        squared_errors = ((probabilities - one_hot_targets) ** 2).sum(axis=1)
        score = row_weights[held_out_indices] @ (is_error + squared_errors / 4)
        scores.append(np.nan_to_num(score, nan=np.inf))
    return candidates[int(np.argmin(scores))]


def _predict_folds(
    candidates: Sequence[Preset],
    data: Dataset,
    folds: list[np.ndarray],
    row_weights: np.ndarray,
    seed: int,
) -> Iterator[np.ndarray]:
    """Yields each candidate's probabilities for `folds`, trained on the other rows."""
    x, y = data.x_train, data.y_train
    for _, group in itertools.groupby(
        candidates, lambda preset: dataclasses.replace(preset, penalty=0)
    ):
        presets = list(group)
        model = create_model(presets[0], data, seed)
        model.compile(metrics=None)
        model.adapt(x, y)
        model.optimizer.build(model.trainable_variables)
        variables = [*model.variables, *model.optimizer.variables]
        initial_values = [np.array(variable.numpy()) for variable in variables]
        for preset in presets:
            # Adam is invariant to the loss scale, so this factor on the sample weights
            # applies `preset.penalty` and reuses the compiled train step.
            loss_scale = presets[0].penalty / preset.penalty if preset.penalty else 1
            fold_probabilities = []
            for fold in folds:
                for variable, value in zip(variables, initial_values, strict=True):
                    variable.assign(value)
                indices = np.delete(np.arange(len(y)), fold)
                model.fit(
                    x[indices],
                    y[indices],
                    sample_weight=row_weights[indices] * loss_scale,
                    steps_per_epoch=preset.epochs * count_steps(preset, len(indices)),
                    verbose=0,
                )
                fold_probabilities.append(ops.convert_to_numpy(model(x[fold])))
            yield np.concatenate(fold_probabilities)
