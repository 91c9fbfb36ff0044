"""Fine-tuning a trained classifier, as after pruning."""

import dataclasses
import hashlib
import itertools

import keras
import numpy as np
from keras import ops

from keras_maxout.datasets import Dataset
from keras_maxout.export import build_inference_model
from keras_maxout.graphs import ModelGraph, is_graph_model
from keras_maxout.layers import Maxout
from keras_maxout.layers.training_marker import TrainingMarker
from keras_maxout.models.functional import Functional
from keras_maxout.models.optimizers import create_optimizer
from keras_maxout.models.presets import Preset
from keras_maxout.ops import backend
from keras_maxout.recipes.callbacks import History
from keras_maxout.recipes.data_profile import profile_dataset
from keras_maxout.recipes.model_selection import CANDIDATES_BY_PROFILE
from keras_maxout.recipes.training import (
    Callbacks,
    count_steps,
    create_checkpoint_path,
    create_model,
    fit_resumably,
)
from keras_maxout.utils.sampling import sample_row_indices
from keras_maxout.utils.types import StrPath, Verbosity
from keras_maxout.utils.validation import validate_seed, validate_verbose

type Layers = list[keras.Layer]


def fine_tune(
    model: keras.Model,
    data: Dataset,
    *,
    epochs: int = 40,
    seed: int = 0,
    backup_dir: StrPath | None = None,
    verbose: Verbosity = True,
    callbacks: Callbacks = (),
    teacher: keras.Model | None = None,
    learning_rate: float | None = None,
    weight_decay: float = 0.15,
    attack: float | None = None,
) -> History:
    """Trains `model` further, in place, as `quick` does, and returns the history.

    An inference model, as the recipes return it, gets batch normalization and noise for
    the duration of the training. Any other model is trained as it is.

    Args:
        model: A model from raw features to class probabilities.
        data: The dataset. Only its training split is read.
        epochs: The number of epochs.
        seed: The random seed.
        backup_dir: As for `quick`.
        verbose: As for `quick`.
        callbacks: As for `quick`.
        teacher: A model whose probabilities replace the labels, such as the original
            of a pruned one. That transfers its regularization.
        learning_rate: The peak learning rate. Defaults to 0.008 for a network that gets
            batch normalization, and 0.004 for any other.
        weight_decay: As for `quick`.
        attack: As for `quick`.
    """
    seed = validate_seed(seed)
    verbose = validate_verbose(verbose)
    candidates = CANDIDATES_BY_PROFILE[profile_dataset(data)]
    if attack is None:
        # `model` has seen every row, so none can validate a candidate's perturbation.
        attack = candidates[0].attack if len(candidates) == 1 else 0.0
    layer_groups = _split_inference_model(model)
    if learning_rate is None:
        learning_rate = 0.008 if layer_groups else 0.004
    preset = dataclasses.replace(
        candidates[0],
        epochs=epochs,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        attack=attack,
        batch_norm=True,
        hidden_noise=candidates[0].hidden_noise / 2,
        shuffle_seed=seed,
    )
    targets = data.y_train
    if teacher is not None:
        targets = teacher.predict(data.x_train, batch_size=1000, verbose=0)
        targets = targets.astype("float32")
    arrays = [np.ascontiguousarray(array) for array in (targets, *model.get_weights())]
    digest = hashlib.sha256(b"".join(array.data for array in arrays)).hexdigest()

    if layer_groups:
        training_model = _add_batch_norm(*layer_groups, data, preset, seed)
    else:
        features = keras.Input(data.x_train.shape[1:])
        marker = TrainingMarker(vars(preset), dtype=features.dtype)
        training_model = Functional(features, model(marker(features)))
    jit_compile = True if backend.prefers_xla(training_model) else "auto"
    # The marker of a model with custom `preprocessing` has no receptive fields.
    optimizer = create_optimizer(training_model, preset)
    training_model.compile(optimizer, "crossentropy", jit_compile=jit_compile)
    history = fit_resumably(
        training_model,
        create_checkpoint_path(backup_dir, data, digest, preset),
        x=data.x_train,
        y=targets,
        steps_per_epoch=count_steps(preset, len(targets)),
        epochs=epochs,
        callbacks=callbacks,
        verbose=verbose,
    )
    if layer_groups:
        model.set_weights(build_inference_model(training_model).get_weights())
    return history


def _split_inference_model(model: keras.Model) -> tuple[Layers, Layers] | None:
    """Returns the preprocessing and kernel layers, or `None` for any other model."""
    if not is_graph_model(model):
        return None
    calls = ModelGraph(model).graphs_by_container[model].calls
    layers = [call.layer for call in calls]
    is_chain = layers == model.layers[-len(layers) :] and all(
        len(call.consumers) == 1 for call in calls
    )
    preprocessing = list(
        itertools.takewhile(lambda layer: not hasattr(layer, "kernel"), layers)
    )
    kernel_layers = layers[len(preprocessing) :]
    expected_classes = [Maxout] * max(len(kernel_layers) - 1, 1) + [keras.layers.Dense]
    is_inference_model = (
        is_chain
        and [type(layer) for layer in kernel_layers] == expected_classes
        and len({layer.min_zero for layer in kernel_layers[:-1]}) == 1
        and kernel_layers[-1].activation is keras.activations.softmax
        and not any(weight.constraint or weight.regularizer for weight in model.weights)
        and all(
            len(layer.weights) == len(layer.trainable_weights) == 2
            for layer in kernel_layers
        )
        # Dropout and noise layers have a seed variable that is not a weight.
        and all(
            len(layer.variables) == len(layer.non_trainable_weights)
            and not isinstance(layer, TrainingMarker)
            for layer in preprocessing
        )
    )
    return (preprocessing, kernel_layers) if is_inference_model else None


def _add_batch_norm(
    preprocessing: Layers,
    kernel_layers: Layers,
    data: Dataset,
    preset: Preset,
    seed: int,
) -> Functional:
    """Returns a model of `preset` that computes the same outputs as the layers."""
    hidden_layers = kernel_layers[:-1]
    model = create_model(
        preset,
        data,
        seed,
        hidden_units=[layer.units for layer in hidden_layers],
        index_sets=[layer.index_sets for layer in hidden_layers],
        min_zero=hidden_layers[0].min_zero,
        preprocessing=preprocessing,
    )
    new_layers = [layer for layer in model.layers if hasattr(layer, "kernel")]
    h = data.x_train[sample_row_indices(len(data.x_train))]
    for layer in preprocessing:
        h = layer(h)
    mean, stddev = np.zeros(1), np.ones(1)
    for index, (layer, new_layer) in enumerate(
        zip(kernel_layers, new_layers, strict=True), start=1
    ):
        kernel, bias = layer.get_weights()
        bias_shift = (mean[:, None] * kernel).sum(axis=0)
        new_layer.set_weights([kernel * stddev[:, None], bias + bias_shift])
        if layer in hidden_layers:
            h = ops.convert_to_numpy(layer(h)).astype("float32")
            batch_norm = model.get_layer(f"norm_{index}")
            mean, variance = h.mean(axis=0), h.var(axis=0)
            batch_norm.set_weights([mean, variance])
            stddev = np.sqrt(variance + batch_norm.epsilon)
    return model
