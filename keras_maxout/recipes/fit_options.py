"""The presets' fastest `compile` arguments and input pipeline, for any model."""

# Without string annotations, `inspect.signature` would evaluate `tf`, which is not
# imported at run time.
from __future__ import annotations

from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_maxout.models.functional import MAX_STEPS_PER_EXECUTION
from keras_maxout.models.input_pipeline import create_batches

if TYPE_CHECKING:
    import tensorflow as tf


def compile_options() -> dict[str, Any]:
    """Returns the arguments of `compile` that train fastest on this backend.

    Except on PyTorch, the batch hooks of callbacks then run once in 50 batches.
    """
    if keras.backend.backend() == "torch":
        return {}
    return {"jit_compile": True, "steps_per_execution": MAX_STEPS_PER_EXECUTION}


def batches(
    x: ArrayLike,
    y: ArrayLike,
    batch_size: int,
    steps: int | None = None,
    seed: int | None = None,
) -> tf.data.Dataset:
    """Returns a `tf.data.Dataset` of batches, reshuffled for each epoch.

    When `fit` receives arrays, TensorFlow copies them and autotunes their pipeline in a
    thread with a growing sleep interval. The end of an epoch often waits for that
    thread, which can double a short epoch. This pipeline does neither.

    Args:
        x: The features.
        y: The targets.
        batch_size: The number of rows in a batch.
        steps: The number of batches in an epoch, all full. Defaults to one pass.
        seed: The seed of the row order. `keras.utils.set_random_seed` also fixes it.
    """
    return create_batches([np.asarray(x), np.asarray(y)], batch_size, steps, seed)
