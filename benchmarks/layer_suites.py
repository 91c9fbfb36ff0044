"""Speed suites for single layers."""

import functools
import math
import tempfile
from pathlib import Path

import baselines
import keras
import numpy as np
from backends import BACKEND, compile_step
from keras import layers, ops
from timing import compare_functions
from workloads import (
    LayerSize,
    build_single_layer_pair,
    make_fit_epoch_runner,
    make_normal_array,
)

import keras_maxout as km

# Each entry is a batch size and a layer size.
SINGLE_LAYER_MODEL_CASES = (
    (32, LayerSize((20,), units=32, pieces=2)),
    (100, LayerSize((784,), units=240, pieces=5)),
    (1000, LayerSize((256,), units=240, pieces=5)),
    (32, LayerSize((128, 64), units=64, pieces=2)),
    (32, LayerSize((28, 28, 8), units=24, pieces=4, kernel_size=3)),
    (64, LayerSize((40, 40, 16), units=32, pieces=2, kernel_size=3)),
)
REGULAR_SET_CASES = (
    (1, LayerSize((784,), units=240, pieces=5)),
    (100, LayerSize((784,), units=240, pieces=5)),
    (32, LayerSize((16,), units=100_000, pieces=2)),
    (32, LayerSize((28, 28, 32), units=24, pieces=4)),
    (256, LayerSize((64,), units=64, pieces=17)),
    (256, LayerSize((64,), units=64, pieces=64)),
    (256, LayerSize((64,), units=8, pieces=1024)),
)
MAX_STEP_COUNT = 100
MAX_INPUT_ELEMENT_COUNT = 2**22


def benchmark_single_layer_models(cases=SINGLE_LAYER_MODEL_CASES):
    """Times `fit`, `predict` and an eager call of single-layer models."""
    for batch_size, layer_size in cases:
        models = build_single_layer_pair(layer_size)
        batch_element_count = batch_size * math.prod(layer_size.input_shape)
        step_count = min(MAX_STEP_COUNT, MAX_INPUT_ELEMENT_COUNT // batch_element_count)
        x = make_normal_array(batch_size * step_count, *layer_size.input_shape)
        description = f"batch {batch_size}, {layer_size}"

        functions = {
            name: make_fit_epoch_runner(model, batch_size, step_count)
            for name, model in models.items()
        }
        results = compare_functions(functions, round_count=9, steps_per_call=step_count)
        yield f"fit, {description}", results

        functions = {
            name: functools.partial(model.predict, x, batch_size, verbose=0)
            for name, model in models.items()
        }
        results = compare_functions(functions, round_count=9, steps_per_call=step_count)
        yield f"predict, {description}", results

        batch = ops.array(x[:batch_size])
        functions = {
            name: functools.partial(_call_model_eagerly, model, batch)
            for name, model in models.items()
        }
        yield f"call, {description}", compare_functions(functions, round_count=9)


def benchmark_regular_sets(cases=REGULAR_SET_CASES):
    """Times `Maxout` outside a model, with strided and with contiguous sets."""

    def make_baseline_function(pieces):
        return lambda x, kernel, bias: baselines.compute_strided_max(
            ops.add(ops.matmul(x, kernel), bias), pieces
        )

    def make_layer_function(index_sets, batch_shape):
        layer = km.Maxout(index_sets=index_sets)
        layer.build(batch_shape)
        return lambda x, kernel, bias: layer.stateless_call([kernel, bias], [], x)[0]

    for batch_size, (input_shape, units, pieces, _) in cases:
        batch_shape = (batch_size, *input_shape)
        strided_sets = km.IndexSets.strided(units, pieces)
        contiguous_sets = km.IndexSets.contiguous(units, pieces)
        functions = {
            "baseline": make_baseline_function(pieces),
            "strided": make_layer_function(strided_sets, batch_shape),
            "contiguous": make_layer_function(contiguous_sets, batch_shape),
        }
        arguments = [
            make_normal_array(*batch_shape),
            make_normal_array(input_shape[-1], units * pieces),
            make_normal_array(units * pieces),
        ]
        title = f"{units}x{pieces} on {batch_shape}"
        yield from _compare_forward_and_backward(title, functions, arguments)


def benchmark_irregular_sets(row_counts=(100, 768), units=240, pieces=5):
    """Compares `MaxoutPooling` on overlapping and ragged sets with a padded gather."""
    rng = np.random.default_rng(0)
    width = units * pieces
    ragged_set_sizes = rng.integers(1, 2 * pieces + 3, units)
    ragged_sets = [
        [unit_index, *rng.integers(units, width, set_size - 1)]
        for unit_index, set_size in enumerate(ragged_set_sizes)
    ]
    # One set of 100 pieces among sets of 2 is the worst case for padding.
    skewed_sets = [range(100), *([i, i + 1] for i in range(units))]
    layout_cases = [
        ("sliding", km.IndexSets.sliding(units, pieces, stride=2), row_counts),
        ("random", km.IndexSets.random(units, pieces, width // 2), row_counts),
        ("ragged", km.IndexSets(ragged_sets), row_counts),
        ("skewed", km.IndexSets(skewed_sets), row_counts[:1]),
    ]
    for layout_name, index_sets, case_row_counts in layout_cases:
        for row_count in case_row_counts:
            pooling_layer = km.MaxoutPooling(index_sets=index_sets)
            pooling_layer.build((row_count, index_sets.width))
            functions = {
                "padded gather": baselines.make_padded_gather_max(index_sets),
                "keras-maxout": pooling_layer.call,
            }
            title = f"{layout_name} sets {units}x{pieces}, {row_count} rows"
            z = make_normal_array(row_count, index_sets.width)
            yield from _compare_forward_and_backward(title, functions, [z])


def benchmark_activations(batch_shapes=((100, 512), (32, 28, 28, 32))):
    """Compares `MaxoutActivation` with `PReLU`, and `return_indices` with `argmax`."""
    pieces = 4

    def build_model(layer, batch_shape):
        features = keras.Input(batch_shape[1:])
        model = keras.Model(features, layer(features))
        model.compile("sgd", lambda _, h: ops.mean(h * h))
        return model

    def compute_winner_indices(z):
        _, indices = km.MaxoutPooling(pieces)(z, return_indices=True)
        return indices

    argmax_functions = {
        "argmax": functools.partial(baselines.compute_strided_argmax, pieces=pieces),
        "keras-maxout": compute_winner_indices,
    }
    for batch_shape in batch_shapes:
        x = make_normal_array(*batch_shape)
        y = make_normal_array(len(x))
        spatial_axes = list(range(1, x.ndim - 1))
        activation_layers = {
            "PReLU": layers.PReLU(shared_axes=spatial_axes),
            "keras-maxout": km.MaxoutActivation(),
        }
        for title, implementations, method_name, arguments in (
            ("activation", activation_layers, "train_on_batch", (x, y)),
            ("activation", activation_layers, "predict_on_batch", (x,)),
            ("indices", argmax_functions, "predict_on_batch", (x,)),
        ):
            functions = {}
            for implementation_name, layer in implementations.items():
                method = getattr(build_model(layer, batch_shape), method_name)
                functions[implementation_name] = functools.partial(method, *arguments)
            yield f"{title}, {method_name}, {batch_shape}", compare_functions(functions)


def benchmark_distortion(batch_shapes=((500, 28, 28, 1), (64, 96, 96, 3))):
    """Compares `RandomDistortion` with built-in layers for the same five transforms."""

    def make_train_step(augmentation_layers, x, jit_compile="auto"):
        model = keras.Sequential(
            [*augmentation_layers, layers.Flatten(), layers.Dense(1)]
        )
        model.compile("sgd", "mse", jit_compile=jit_compile)
        return functools.partial(model.train_on_batch, x, x[:, 0, 0, 0])

    # The built-in layers keep `jit_compile="auto"`: on TensorFlow, XLA cannot compile
    # them.
    jit_compile = km.recipes.compile_options().get("jit_compile", "auto")
    for batch_shape in batch_shapes:
        rotation_layer = layers.RandomRotation(0.03)
        built_in_layers = [
            layers.RandomZoom(0.15, 0.15),
            rotation_layer,
            layers.RandomShear(0.15),
            layers.RandomTranslation(0.05, 0.05),
            layers.RandomElasticTransform(),
        ]
        x = ops.array(make_normal_array(*batch_shape))
        functions = {
            "five built-in layers": make_train_step(built_in_layers, x),
            "RandomRotation only": make_train_step([rotation_layer], x),
            "keras-maxout": make_train_step([km.RandomDistortion()], x, jit_compile),
        }
        yield f"distortion, {batch_shape}", compare_functions(functions, round_count=5)


def benchmark_lifecycle(
    ragged_set_counts=(10_000, 100_000), large_set_counts=(10, 100)
):
    """Times building a layer, compiling and running one step, saving and loading."""
    rng = np.random.default_rng(0)
    for units in ragged_set_counts:
        extra_indices = rng.integers(units, 2 * units, (units, 8)).tolist()
        index_sets = [
            [unit_index, *row[: unit_index % 9]]
            for unit_index, row in enumerate(extra_indices)
        ]
        yield f"{units} ragged sets", _time_lifecycle(index_sets)
    for units in large_set_counts:
        index_sets = km.IndexSets.random(units, 1024, 200 * units)
        yield f"{units} sets of 1024", _time_lifecycle(index_sets)


def _call_model_eagerly(model, x):
    return ops.convert_to_numpy(model(x))


def _compare_forward_and_backward(title, functions, arguments):
    """Yields timings with and without gradients, and on TensorFlow also without XLA."""
    use_xla_by_suffix = {"": True}
    if BACKEND == "tensorflow":
        use_xla_by_suffix[", no XLA"] = False
    for xla_suffix, use_xla in use_xla_by_suffix.items():
        for pass_name, with_gradients in (("forward", False), ("with gradients", True)):
            step_functions = {
                name: compile_step(
                    function, arguments, with_gradients=with_gradients, use_xla=use_xla
                )
                for name, function in functions.items()
            }
            yield f"{title}, {pass_name}{xla_suffix}", compare_functions(step_functions)


def _time_lifecycle(index_sets):
    model = None

    def build_model():
        nonlocal model
        model = keras.Sequential([keras.Input((16,)), km.Maxout(index_sets=index_sets)])

    def compile_and_train_model():
        model.compile("sgd", "mse", jit_compile=BACKEND != "torch")
        model.train_on_batch(
            make_normal_array(8, 16), make_normal_array(8, len(index_sets))
        )

    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model.keras")
        stage_functions = {
            "build": build_model,
            "compile and step": compile_and_train_model,
            "save": lambda: model.save(model_path),
            "load": lambda: keras.saving.load_model(model_path),
        }
        return compare_functions(stage_functions, round_count=1)
