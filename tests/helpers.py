"""Shared test code: a NumPy oracle, index sets, execution modes and subprocesses."""

import dataclasses
import functools
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from hypothesis import strategies as st
from keras import ops

import keras_maxout as km
from keras_maxout.recipes import model_selection
from keras_maxout.recipes.data_profile import DataProfile

BACKEND = keras.backend.backend()
RAGGED_SETS = [[0, 1, 2], [2, 3], [5], [1, 3, 5, 6]]
INDEX_SETS_CASES = {
    "strided": km.IndexSets.strided(4, 3),
    "contiguous": km.IndexSets.contiguous(4, 3),
    "sliding": km.IndexSets.sliding(4, 3, 2),
    "ragged": km.IndexSets(RAGGED_SETS),
    "large": km.IndexSets([range(40), [0, 1], range(3, 22), [7]]),
}
parametrize_index_sets = pytest.mark.parametrize(
    "index_sets", INDEX_SETS_CASES.values(), ids=INDEX_SETS_CASES
)
tensorflow_only = pytest.mark.skipif(
    BACKEND != "tensorflow", reason="needs the TensorFlow backend"
)


def compute_oracle_max(z, index_sets, axis=-1, min_zero=False):
    h = np.stack(
        [np.take(z, sorted(index_set), axis).max(axis) for index_set in index_sets],
        axis,
    )
    return np.maximum(h, 0) if min_zero else h


def compute_oracle_gradient(z, index_sets, upstream_gradient, axis=-1, min_zero=False):
    z = np.moveaxis(z, axis, -1)
    upstream_gradient = np.moveaxis(upstream_gradient, axis, -1)
    gradient = np.zeros(z.shape)
    for row_index in np.ndindex(z.shape[:-1]):
        z_row = z[row_index]
        gradient_row = gradient[row_index]
        for unit_index, index_set in enumerate(index_sets):
            # `max` returns the first of tied items, which is the lowest index.
            argmax_column = max(sorted(index_set), key=z_row.__getitem__)
            if z_row[argmax_column] > 0 or not min_zero:
                gradient_row[argmax_column] += upstream_gradient[row_index][unit_index]
    return np.moveaxis(gradient, -1, axis)


@st.composite
def draw_index_sets(draw):
    units = draw(st.integers(1, 4))
    pieces = draw(st.sampled_from([1, 2, 3, 5, 20]))
    subset_strategy = st.frozensets(st.integers(0, 24), min_size=1)
    strided_strategy = st.just(km.IndexSets.strided(units, pieces))
    contiguous_strategy = st.just(km.IndexSets.contiguous(units, pieces))
    stride_strategy = st.integers(1, 4)
    sliding_strategy = stride_strategy.map(
        lambda stride: km.IndexSets.sliding(units, pieces, stride)
    )
    subset_list_strategy = st.lists(
        subset_strategy, min_size=1, max_size=6, unique=True
    )
    irregular_strategy = subset_list_strategy.map(km.IndexSets)
    return draw(
        strided_strategy | contiguous_strategy | sliding_strategy | irregular_strategy
    )


@functools.cache
def load_mnist_subset(row_count):
    dataset = km.load_data()
    return dataclasses.replace(
        dataset,
        x_train=dataset.x_train[:row_count],
        y_train=dataset.y_train[:row_count],
    )


def use_table_candidate(monkeypatch, preset):
    """Skips model selection on small tables, in favor of `preset`."""
    candidates = model_selection.CANDIDATES_BY_PROFILE
    monkeypatch.setitem(candidates, DataProfile.SMALL_TABLE, [preset])


def make_normal_array(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def to_numpy(tensor):
    return np.asarray(ops.convert_to_numpy(tensor))


def assert_close(actual, expected, tolerance=1e-5):
    assert tuple(actual.shape) == np.shape(expected)
    np.testing.assert_allclose(
        to_numpy(actual).astype("float64"),
        to_numpy(expected),
        rtol=tolerance,
        atol=tolerance,
    )


def compute_gradient(function, x):
    return ops.grad(lambda x: ops.sum(function(x)))(ops.convert_to_tensor(x))


def compile_function(function, xla=True):
    """Returns `function` compiled, or unchanged on PyTorch, which has no XLA."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=xla, autograph=False)
    if BACKEND == "jax":
        import jax

        return jax.jit(function)
    return function


EXECUTION_MODES = {"eager": lambda function: function, "compiled": compile_function}
if BACKEND == "tensorflow":
    EXECUTION_MODES["graph"] = lambda function: compile_function(function, xla=False)
parametrize_execution_modes = pytest.mark.parametrize(
    "wrap_function", EXECUTION_MODES.values(), ids=EXECUTION_MODES
)


class FixedShapeConstraint(keras.constraints.Constraint):
    """A constraint that accepts weights of one shape only."""

    def __init__(self, *shape):
        self.shape = shape

    def __call__(self, w):
        return w * np.ones(self.shape, "float32")


def compute_column_norms(kernel):
    kernel = to_numpy(kernel).astype("float64")
    return np.linalg.norm(kernel.reshape(-1, kernel.shape[-1]), axis=0)


def run_python(*arguments, cwd=None, check=True, **environment_overrides):
    """Runs Python in a subprocess, and returns the `CompletedProcess`."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment_overrides},
        capture_output=True,
        text=True,
        timeout=600,
    )
    if check:
        assert process.returncode == 0, process.stderr[-3000:]
    return process


TWO_DEVICE_PREAMBLE = """
import contextlib, keras, numpy as np, keras_maxout as km

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * 2
    )
    scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()
else:
    devices = keras.distribution.list_devices("cpu")
    assert len(devices) == 2
    scope = keras.distribution.DataParallel(devices=devices).scope()
"""


def run_on_two_devices(script):
    """Runs a script in which `scope` distributes the training over two devices."""
    if BACKEND == "torch":
        pytest.skip("needs TensorFlow or JAX")
    return run_python("-c", TWO_DEVICE_PREAMBLE + script, JAX_NUM_CPU_DEVICES="2")
