"""Speed suites for training the published MLP."""

import functools

import baselines
import keras
import numpy as np
from backends import BACKEND, compile_step
from baselines import CLASS_COUNT, FEATURE_COUNT, PIECES, UNITS
from keras import ops
from timing import compare_functions
from workloads import (
    build_maxout_mlp,
    build_mlp_pair,
    make_fit_epoch_runner,
    make_normal_array,
)

import keras_maxout as km


def benchmark_fit(batch_size=100, step_count=200, round_count=9):
    """Compares `maxout_mlp` with the baseline, using the same `compile` arguments."""
    compile_option_sets = [{"jit_compile": "auto"}]
    # The recipes' options are empty on PyTorch.
    if recipe_options := km.recipes.compile_options():
        compile_option_sets.append(recipe_options)
    for compile_options in compile_option_sets:
        functions = {
            name: make_fit_epoch_runner(
                model, batch_size, step_count, **compile_options
            )
            for name, model in build_mlp_pair().items()
        }
        title = f"fit, batch {batch_size}, {compile_options}"
        results = compare_functions(functions, round_count, steps_per_call=step_count)
        yield title, results


def benchmark_factory(batch_sizes=(100,), row_count=20_000, round_count=7):
    """Compares `compile()` with the baseline under Keras's default options."""
    x = make_normal_array(row_count, FEATURE_COUNT)
    y = np.arange(row_count) % CLASS_COUNT
    for batch_size in batch_sizes:
        models = build_mlp_pair()
        # Without weight decay, as in the published network, AdamW is Adam.
        loss = "sparse_categorical_crossentropy"
        models["baseline"].compile("adam", loss, metrics=["accuracy"])
        models["keras-maxout"].compile()
        functions = {
            name: functools.partial(model.fit, x, y, batch_size, verbose=0)
            for name, model in models.items()
        }
        results = compare_functions(functions, round_count, row_count / batch_size)
        yield f"compile(), batch {batch_size}", results


def benchmark_ablation(batch_size=100, step_count=200):
    """Times `fit` while this package's layers replace the baseline's, cumulatively."""
    models = {
        "baseline": baselines.build_keras_mlp(),
        "+ HashedDropout": baselines.build_keras_mlp(km.HashedDropout),
        "+ Maxout and MaxNorm": build_maxout_mlp(),
    }
    functions = {
        name: make_fit_epoch_runner(model, batch_size, step_count)
        for name, model in models.items()
    }
    results = compare_functions(functions, round_count=5, steps_per_call=step_count)
    yield "ablation", results


def benchmark_frameworks(batch_size=100, step_count=200):
    """Compares SGD training with its matrix products, and with other frameworks."""
    optimizer = keras.optimizers.SGD(baselines.LEARNING_RATE, baselines.MOMENTUM)
    compile_options = km.recipes.compile_options()
    functions = {
        "keras-maxout": make_fit_epoch_runner(
            build_maxout_mlp(), batch_size, step_count, optimizer, **compile_options
        ),
        "matrix products only": _make_matmul_epoch_runner(batch_size, step_count),
    }
    if BACKEND == "jax":
        x = make_normal_array(batch_size * step_count, FEATURE_COUNT)
        y = np.arange(len(x)) % CLASS_COUNT
        functions["plain JAX"] = baselines.make_jax_epoch_runner(x, y, batch_size)
        functions["plain PyTorch"] = baselines.make_torch_epoch_runner(x, y, batch_size)
        functions["thinc"] = baselines.make_thinc_epoch_runner(x, y, batch_size)
    yield "SGD", compare_functions(functions, round_count=5, steps_per_call=step_count)


def _make_matmul_epoch_runner(batch_size, step_count):
    """Returns a function that runs only the large matrix products of an epoch.

    A step has two in the forward pass and three in the backward pass. Their time is a
    lower bound for any implementation.
    """

    def compute_matrix_products(x, first_kernel, h, second_kernel, z_gradient):
        return [
            x @ first_kernel,
            h @ second_kernel,
            ops.transpose(x) @ z_gradient,
            ops.transpose(h) @ z_gradient,
            z_gradient @ ops.transpose(second_kernel),
        ]

    width = UNITS * PIECES
    arguments = [
        make_normal_array(batch_size, FEATURE_COUNT),
        make_normal_array(FEATURE_COUNT, width),
        make_normal_array(batch_size, UNITS),
        make_normal_array(UNITS, width),
        make_normal_array(batch_size, width),
    ]
    # TensorFlow's own matrix multiplication kernel is faster than XLA's.
    run_step = compile_step(compute_matrix_products, arguments, use_xla=False)

    def run_epoch():
        for _ in range(step_count):
            run_step()

    return run_epoch
