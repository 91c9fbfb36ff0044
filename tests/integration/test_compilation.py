"""Each layer compiles as one graph, and an eager call never involves the host."""

import collections
import contextlib

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    INDEX_SETS_CASES,
    RAGGED_SETS,
    assert_close,
    compute_gradient,
    make_normal_array,
)
from keras import ops

import keras_maxout as km
from keras_maxout.models.presets import PRESETS

torch_only = pytest.mark.skipif(BACKEND != "torch", reason="needs PyTorch")
pytestmark = pytest.mark.slow

PARTITIONS = [
    km.IndexSets.strided(4, 3),
    km.IndexSets.contiguous(4, 3),
    km.IndexSets([[0, 5, 6], [1], [2, 4], [3]]),
]
# For each layer class: its sets, its other arguments and the shape of a batch.
LAYER_CASES = {
    km.Maxout: (INDEX_SETS_CASES.values(), {}, (6, 3)),
    km.MaxoutConv1D: (INDEX_SETS_CASES.values(), {"kernel_size": 2}, (4, 5, 3)),
    km.MaxoutConv2D: (INDEX_SETS_CASES.values(), {"kernel_size": 2}, (2, 5, 5, 3)),
    km.MaxoutPooling: (INDEX_SETS_CASES.values(), {}, (6, 40)),
    km.MaxoutActivation: (PARTITIONS, {"axis": (2, 1)}, (6, 2, 2)),
}
parametrize_layer_classes = pytest.mark.parametrize("layer_class", LAYER_CASES)


def create_layer_function(layer_class):
    """Returns a function that calls a layer of each layout, its input and weights."""
    index_sets_cases, options, shape = LAYER_CASES[layer_class]
    layers = []
    for case_index, index_sets in enumerate(index_sets_cases):
        layer = layer_class(
            index_sets=index_sets, min_zero=case_index % 2 == 1, **options
        )
        layer.build(shape)
        layers.append(layer)

    def call_layers(x):
        return [layer(x, return_indices=True) for layer in layers]

    weights = [weight for layer in layers for weight in layer.weights]
    return call_layers, ops.array(make_normal_array(*shape)), weights


def create_preset_function(preset):
    """Returns a preset's forward pass in training, its input and its variables."""
    x = make_normal_array(20, 8, 8)
    model = km.maxout_mlp((8, 8), (6,), preset=preset, seed=0)
    model.compile()
    model.adapt(x, np.arange(20) % 10)
    return lambda x: model(x, training=True), ops.array(x), model.variables


def assert_compiles_as_one_graph(function, x, variables):
    import torch

    torch.compiler.reset()
    initial_values = [variable.numpy().copy() for variable in variables]
    x.requires_grad_()
    leaves = [x, *(variable.value for variable in variables if variable.trainable)]
    compiled_function = torch.compile(function, fullgraph=True, backend="aot_eager")
    results = []
    # The compiled call is first, so that no eager call prepares anything for it.
    for run in (compiled_function, function):
        for variable, value in zip(variables, initial_values, strict=True):
            variable.assign(value)
        # The second call has other noise than the first.
        outputs = keras.tree.flatten([run(x), run(x)])
        loss = sum((output * output).sum() for output in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, leaves)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, tolerance=1e-4)


@contextlib.contextmanager
def forbid_host_transfers():
    """Fails if data is copied from the host to the device, or read on the host."""
    if BACKEND == "jax":
        import jax

        with jax.transfer_guard("disallow"):
            yield
    elif BACKEND == "torch":
        from torch.utils._python_dispatch import TorchDispatchMode

        operation_counts = collections.Counter()

        class OperationCounter(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                operation_counts[function.overloadpacket.__name__] += 1
                return function(*args, **(kwargs or {}))

        with OperationCounter():
            yield
        assert operation_counts
        assert not {"lift_fresh", "_local_scalar_dense"} & operation_counts.keys()
    else:
        pytest.skip("needs JAX or PyTorch")


@torch_only
@parametrize_layer_classes
def test_layer_compiles_as_one_graph(layer_class):
    assert_compiles_as_one_graph(*create_layer_function(layer_class))


@torch_only
@pytest.mark.parametrize("preset", PRESETS)
def test_preset_compiles_as_one_graph_in_training(preset):
    assert_compiles_as_one_graph(*create_preset_function(preset))


@torch_only
def test_fit_with_jit_compile_is_one_graph_and_matches_eager_fit():
    import torch
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    x, y = make_normal_array(16, 4), np.arange(16) % 10
    weights = []
    for jit_compile in (True, False):
        model = km.maxout_mlp((4,), (4,), index_sets=[RAGGED_SETS], seed=0)
        model.compile(jit_compile=jit_compile)
        with torch.compiler.set_stance(force_backend="aot_eager"):
            model.fit(x, y, batch_size=8, verbose=0)
        assert model.jit_compile == jit_compile
        weights.append(model.get_weights())
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
    for actual, expected in zip(*weights, strict=True):
        assert_close(actual, expected)


@torch_only
def test_layer_trains_after_first_call_in_inference_mode():
    import torch

    layer = km.MaxoutPooling(index_sets=[[0, 2], [2], [1, 2]])
    layer.build((1, 3))
    with torch.inference_mode():
        layer(ops.ones((1, 3)))
    assert_close(compute_gradient(layer, ops.ones((1, 3))), [[1, 1, 1]])


@parametrize_layer_classes
def test_second_layer_call_has_no_host_transfer(layer_class):
    function, x, _ = create_layer_function(layer_class)
    function(x)
    with forbid_host_transfers():
        function(x)


@pytest.mark.parametrize(
    "layer_class",
    [
        km.HashedDropout,
        km.HashedNoise,
        km.RandomDistortion,
        km.PrincipalComponents,
        km.RangeScaling,
        km.RobustScaling,
    ],
)
def test_second_auxiliary_layer_call_has_no_host_transfer(layer_class):
    arguments = {km.HashedDropout: [0.5], km.HashedNoise: [0.5]}
    arguments[km.PrincipalComponents] = [3]
    layer = layer_class(*arguments.get(layer_class, []))
    x = make_normal_array(6, 4, 4)
    if hasattr(layer, "adapt"):
        layer.adapt(x)
    x = ops.array(x)
    layer(x, training=True)
    with forbid_host_transfers():
        layer(x, training=True)


def test_second_max_norm_call_has_no_host_transfer():
    constraint = km.MaxNorm(1)
    kernel = keras.Variable(make_normal_array(6, 4))
    constraint(kernel)
    with forbid_host_transfers():
        constraint(kernel)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.add(x, np.ones(2, "float32")),
        lambda x: ops.cond(x[0] > 0, lambda: x, lambda: -x),
    ],
    ids=["array", "branch"],
)
def test_host_transfer_is_detected(function):
    x = ops.ones(2)
    with (
        pytest.raises(Exception, match=r"Disallowed|assert not"),
        forbid_host_transfers(),
    ):
        function(x)
