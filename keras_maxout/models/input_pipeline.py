"""Batching and sampling the data that `fit` receives."""

import itertools
import math
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_maxout.layers.preprocessing import SAMPLE_VALUE_COUNT
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import Nested, Tensor

if TYPE_CHECKING:
    import tensorflow as tf

# A small dataset gets smaller batches, and a recipe repeats it, to reach this count.
MIN_STEPS_PER_EPOCH = 50
_PREFETCH_BATCH_COUNT = 4


def select_batch_size(row_count: int, batch_size_range: Sequence[int]) -> int:
    """Returns the size in `batch_size_range` that is closest to 50 steps an epoch."""
    min_size, max_size = batch_size_range
    batch_size = np.clip(row_count // MIN_STEPS_PER_EPOCH, min_size, max_size)
    return min(int(batch_size), row_count)


def create_batches(
    arrays: Sequence[np.ndarray], batch_size: int, steps: int | None, seed: int | None
) -> tf.data.Dataset:
    """Returns shuffled batches of `arrays`, as `recipes.batches` describes them."""
    import tensorflow as tf

    row_count = len(arrays[0])
    if not row_count or any(len(array) != row_count for array in arrays):
        raise ValueError(
            "The arrays must have the same positive number of rows. "
            + format_received(row_counts=[len(array) for array in arrays])
        )
    epoch_row_count = steps * batch_size if steps else row_count
    start_indices = tf.data.Dataset.range(0, epoch_row_count, batch_size)

    def create_index_batches(epoch_seed: Tensor) -> tf.data.Dataset:
        shape = (math.ceil(epoch_row_count / row_count), row_count)
        sort_keys = tf.random.stateless_uniform(shape, [epoch_seed, 0], dtype="float64")
        indices = tf.reshape(tf.argsort(sort_keys), [-1])[:epoch_row_count]
        return start_indices.map(lambda start: indices[start : start + batch_size])

    def gather_batch(row_indices: Tensor) -> tuple[Tensor, ...]:
        # NumPy gathers the rows, since a tensor would be a copy of all the data.
        tensors = tf.numpy_function(
            lambda indices: [array[indices] for array in arrays],
            [row_indices],
            [tf.as_dtype(array.dtype) for array in arrays],
        )
        static_size = None if epoch_row_count % batch_size else batch_size
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.set_shape([static_size, *array.shape[1:]])
        return tuple(tensors)

    # `shuffle` would handle each row separately. `from_generator` retunes the memory
    # allocator of the whole process, which slows every later step.
    dataset = (
        tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
        .take(1)
        .flat_map(create_index_batches)
        .apply(tf.data.experimental.assert_cardinality(len(start_indices)))
        .map(gather_batch)
    )
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.prefetch(_PREFETCH_BATCH_COUNT).with_options(options)


def is_array(data: Nested) -> bool:
    """Returns whether `data` is one dense array, tensor or data frame."""
    leaves = keras.tree.flatten(data)
    return len(leaves) == 1 and hasattr(leaves[0], "__array__")


def convert_to_array(data: Nested) -> np.ndarray:
    """Returns the features or the targets as an array, without copying an array."""
    if isinstance(data, Mapping):
        data = data.get("features", data)
    [data] = keras.tree.flatten(data)
    array = np.asarray(ops.convert_to_numpy(data) if ops.is_tensor(data) else data)
    # A data frame with boolean and numeric columns has no common dtype.
    if array.dtype == object and not isinstance(array.flat[0], str | bytes):
        return array.astype(keras.config.floatx())
    return array


def convert_to_labels(y: np.ndarray) -> np.ndarray:
    """Returns the label of each row of `y`, which may be one-hot."""
    y = y.reshape(len(y), -1)
    return y[:, 0] if y.shape[1] == 1 else y.argmax(axis=1)


def sample_batches(
    batches: Iterable[Any], steps: int | None
) -> tuple[np.ndarray, np.ndarray, Iterable[Any]]:
    """Returns `x` and `y` sampled from one epoch, and the unconsumed `batches`.

    The sample is uniform over the first `steps` batches, so they may be sorted by
    class. A generator can be read only once, so its sample is its first batches.
    """
    is_generator = isinstance(batches, types.GeneratorType)
    rng = np.random.default_rng(0)
    consumed_batches = []
    x_chunks, y_chunks = [], []
    value_count, sampling_rate = 0, 1.0
    for batch in itertools.islice(batches, steps):
        x, y = (convert_to_array(data) for data in batch[:2])
        is_sampled = rng.random(len(x)) < sampling_rate
        x_chunks.append(x[is_sampled])
        y_chunks.append(y[is_sampled])
        value_count += x_chunks[-1].size
        if is_generator:
            consumed_batches.append(batch)
        if value_count > SAMPLE_VALUE_COUNT:
            if is_generator:
                break
            x, y = np.concatenate(x_chunks), np.concatenate(y_chunks)
            is_sampled = rng.random(len(x)) < 0.5
            x_chunks, y_chunks = [x[is_sampled]], [y[is_sampled]]
            value_count, sampling_rate = x_chunks[0].size, sampling_rate / 2
    if is_generator:
        batches = (batch for batch in itertools.chain(consumed_batches, batches))
    return np.concatenate(x_chunks), np.concatenate(y_chunks), batches
