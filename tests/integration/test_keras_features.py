"""The layers work with the features of Keras, its backends and related libraries."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    INDEX_SETS_CASES,
    assert_close,
    compute_gradient,
    compute_oracle_gradient,
    compute_oracle_max,
    make_normal_array,
    parametrize_index_sets,
    run_on_two_devices,
    run_python,
    tensorflow_only,
    to_numpy,
)

import keras_maxout as km

REPOSITORY_ROOT = Path(__file__).parents[2]
INPUT_BATCH = make_normal_array(8, 3)

parametrize_strided_and_ragged = pytest.mark.parametrize(
    "index_sets",
    [INDEX_SETS_CASES["strided"], INDEX_SETS_CASES["ragged"]],
    ids=["strided", "ragged"],
)


def build_maxout_without_bias(index_sets):
    """Returns a built `Maxout` without a bias, and its kernel."""
    layer = km.Maxout(index_sets=index_sets, use_bias=False)
    layer.build(INPUT_BATCH.shape)
    return layer, layer.get_weights()[0]


def build_deterministic_mlp(index_sets, output_units, max_norm, output_activation):
    return km.maxout_mlp(
        input_shape=(3,),
        hidden_units=(4,),
        output_units=output_units,
        pieces=2,
        index_sets=[index_sets],
        input_dropout=0,
        hidden_dropout=0,
        max_norm=max_norm,
        output_activation=output_activation,
        seed=0,
    )


@parametrize_strided_and_ragged
def test_time_distributed_matches_oracle(index_sets):
    layer, kernel = build_maxout_without_bias(index_sets)
    x = make_normal_array(2, 5, 3)
    actual = keras.layers.TimeDistributed(layer)(x)
    assert_close(actual, compute_oracle_max(x @ kernel, index_sets))


@pytest.mark.slow
@parametrize_strided_and_ragged
def test_fit_gives_same_model_for_arrays_tf_data_and_py_dataset(index_sets):
    import tensorflow as tf

    y = make_normal_array(8, 4)
    batch_size = 5

    class TwoBatchDataset(keras.utils.PyDataset):
        def __len__(self):
            return 2

        def __getitem__(self, batch_index):
            row_slice = slice(batch_index * batch_size, (batch_index + 1) * batch_size)
            return INPUT_BATCH[row_slice], y[row_slice]

    def compute_trained_outputs(*training_data, **fit_options):
        model = build_deterministic_mlp(
            index_sets, output_units=4, max_norm=1, output_activation=None
        )
        model.compile("sgd", "mse")
        model.fit(*training_data, shuffle=False, verbose=0, **fit_options)
        return model(INPUT_BATCH)

    expected = compute_trained_outputs(INPUT_BATCH, y, batch_size=batch_size)
    tf_dataset = tf.data.Dataset.from_tensor_slices((INPUT_BATCH, y)).batch(batch_size)
    assert_close(compute_trained_outputs(tf_dataset), expected)
    assert_close(compute_trained_outputs(TwoBatchDataset()), expected)


def compute_hessian_row_sums(function, x):
    """Returns the row sums of the Hessian of `sum(function(x))`, shaped like `x`."""
    if BACKEND == "torch":
        import torch

        hessian = torch.autograd.functional.hessian(lambda x: function(x).sum(), x)
        return hessian.sum((0, 1))
    if BACKEND == "jax":
        import jax

        return jax.hessian(lambda x: function(x).sum())(x).sum((0, 1))
    return compute_gradient(lambda x: compute_gradient(function, x), x)


@parametrize_index_sets
def test_second_derivatives_match_oracle(index_sets):
    layer, kernel = build_maxout_without_bias(index_sets)
    actual = compute_hessian_row_sums(
        lambda x: layer(x) ** 2, keras.ops.array(INPUT_BATCH)
    )

    # Each unit adds `2 * outer(w, w)` to the Hessian, where `w` is its winning column.
    z = INPUT_BATCH @ kernel
    expected = np.zeros(INPUT_BATCH.shape)
    for one_hot_unit in np.eye(len(index_sets)):
        upstream_gradient = np.tile(one_hot_unit, (len(INPUT_BATCH), 1))
        winning_columns = (
            compute_oracle_gradient(z, index_sets, upstream_gradient) @ kernel.T
        )
        expected += 2 * winning_columns * winning_columns.sum(axis=1, keepdims=True)
    assert_close(actual, expected)


@parametrize_strided_and_ragged
@pytest.mark.skipif(BACKEND == "tensorflow", reason="needs PyTorch or JAX")
def test_kernel_gradient_matches_oracle_in_native_torch_and_jax(index_sets):
    layer, kernel = build_maxout_without_bias(index_sets)
    if BACKEND == "torch":
        import torch

        module = torch.nn.Sequential(torch.nn.Identity(), layer)
        module(torch.from_numpy(INPUT_BATCH)).sum().backward()
        (kernel_gradient,) = (parameter.grad for parameter in module.parameters())
    else:
        import jax

        def sum_outputs(kernel):
            outputs, _ = layer.stateless_call([kernel], [], INPUT_BATCH)
            return outputs.sum()

        kernel_gradient = jax.jit(jax.grad(sum_outputs))(kernel)
    z_gradient = compute_oracle_gradient(
        INPUT_BATCH @ kernel, index_sets, np.ones((8, 4))
    )
    assert_close(kernel_gradient, INPUT_BATCH.T @ z_gradient)


@pytest.mark.slow
@parametrize_strided_and_ragged
def test_scikit_learn_grid_search_selects_learning_rate(index_sets):
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    # The wrappers also pass the features, as the keyword argument `X`.
    def build_model(y, learning_rate, **_):
        output_units = y.shape[1]
        is_regression = output_units == 1
        activation = None if is_regression else "softmax"
        loss = "mse" if is_regression else "categorical_crossentropy"
        model = build_deterministic_mlp(
            index_sets, output_units, max_norm=None, output_activation=activation
        )
        model.compile(keras.optimizers.Adam(learning_rate), loss)
        return model

    x = make_normal_array(300, 3)
    cv_splits = [(np.arange(240), np.arange(240, 300))]
    y_by_wrapper_class = {
        keras.wrappers.SKLearnClassifier: x[:, 0] > 0,
        keras.wrappers.SKLearnRegressor: x[:, 0],
    }
    for wrapper_class, y in y_by_wrapper_class.items():
        pipeline = make_pipeline(StandardScaler(), wrapper_class(build_model))
        step_name, _ = pipeline.steps[-1]
        parameter_name = f"{step_name}__model_kwargs"
        parameter_grid = {
            parameter_name: [{"learning_rate": 0.0}, {"learning_rate": 0.05}]
        }
        grid_search = GridSearchCV(pipeline, parameter_grid, cv=cv_splits, refit=False)
        grid_search.fit(x * 100, y, **{f"{step_name}__epochs": 5})
        assert grid_search.best_params_ == {parameter_name: {"learning_rate": 0.05}}
        assert grid_search.best_score_ > 0.8


# Trains without and with the distribution `scope`, compares the weights, and prints the
# largest norm of a kernel column.
DISTRIBUTED_TRAINING_SCRIPT = """
x = np.random.default_rng(0).normal(size=(40, 6)).astype("float32")
y = (x[:, 0] > 0).astype("int32")
weights_per_run = []
for context in (contextlib.nullcontext(), scope):
    with context:
        model = km.maxout_mlp(
            input_shape=(6,),
            hidden_units=(4, 3),
            output_units=2,
            pieces=2,
            index_sets=[None, [[0, 1, 2], [2, 3], [4]]],
            input_dropout=0,
            hidden_dropout=0,
            max_norm=0.5,
            seed=0,
        )
        model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
        weights_per_run.append(model.get_weights())
single_device_weights, distributed_weights = weights_per_run
for actual, expected in zip(distributed_weights, single_device_weights):
    np.testing.assert_allclose(actual, expected, atol=1e-5)
kernels = distributed_weights[::2]
print(max(np.linalg.norm(kernel, axis=0).max() for kernel in kernels))
"""


@pytest.mark.slow
def test_data_parallel_training_matches_single_device():
    process = run_on_two_devices(DISTRIBUTED_TRAINING_SCRIPT)
    max_column_norm = float(process.stdout.split()[-1])
    assert max_column_norm == pytest.approx(0.5)


@pytest.mark.skipif(BACKEND != "jax", reason="needs the JAX backend")
def test_model_parallel_layout_from_docs_shards_kernels_and_matches_single_device():
    markdown_text = (REPOSITORY_ROOT / "docs/integration.md").read_text("utf-8")
    layout_code = markdown_text[markdown_text.index("def model_parallel") :].split(
        "```"
    )[0]
    script = layout_code + "scope = model_parallel(devices).scope()\n"
    # Two devices can only shard a kernel with an even number of columns.
    script += DISTRIBUTED_TRAINING_SCRIPT.replace("[2, 3], [4]", "[2, 3], [5]")
    script += "print(model.weights[0].value.addressable_data(0).shape)"
    shard_shape = run_on_two_devices(script).stdout.splitlines()[-1]
    assert shard_shape == "(6, 4)"


@pytest.mark.slow
@tensorflow_only
@pytest.mark.single_backend
def test_multi_worker_training_matches_single_worker(tmp_path):
    def train_model_with_workers(worker_count):
        run_python(
            REPOSITORY_ROOT / "examples/two_workers.py", worker_count, cwd=tmp_path
        )
        return keras.saving.load_model(tmp_path / "model.keras").get_weights()

    single_worker_weights = train_model_with_workers(1)
    multi_worker_weights = train_model_with_workers(2)
    weight_pairs = zip(multi_worker_weights, single_worker_weights, strict=True)
    for actual, expected in weight_pairs:
        assert_close(actual, expected, tolerance=1e-4)
    kernels = multi_worker_weights[::2]
    max_column_norm = max(
        np.linalg.norm(to_numpy(kernel), axis=0).max() for kernel in kernels
    )
    assert max_column_norm == pytest.approx(0.9, abs=1e-5)


@pytest.mark.slow
@tensorflow_only
def test_keras_tuner_searches_units_and_pieces(tmp_path):
    import keras_tuner

    def build_model(hyperparameters):
        units = hyperparameters.Choice("units", [1])
        pieces = hyperparameters.Choice("pieces", [1, 4])
        layer = km.Maxout(units, pieces)
        model = keras.Sequential([keras.Input((1,)), layer])
        model.compile(keras.optimizers.Adam(0.1), "mse")
        return model

    x = make_normal_array(256, 1)
    tuner = keras_tuner.GridSearch(build_model, "loss", directory=tmp_path)
    tuner.search(x, np.abs(x), epochs=5, verbose=0)
    (best_model,) = tuner.get_best_models()
    assert best_model.layers[0].index_sets == km.IndexSets.strided(1, 4)
    assert best_model.evaluate(x, np.abs(x), verbose=0) < 0.02


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_plot_model_draws_each_maxout_layer_as_one_node(tmp_path):
    model = km.maxout_mlp(input_shape=(5,), hidden_units=(7,), output_units=2)
    plot_options = {"show_shapes": True, "show_layer_activations": True}
    keras.utils.plot_model(
        model, tmp_path / "model.png", expand_nested=True, **plot_options
    )
    assert (tmp_path / "model.png").read_bytes().startswith(b"\x89PNG")
    nodes = keras.utils.model_to_dot(model, **plot_options).get_nodes()
    node_labels = [node.get_label() for node in nodes if node.get_label()]
    (maxout_label,) = [label for label in node_labels if "Maxout" in label]
    assert "(None, 5)" in maxout_label
    assert "(None, 7)" in maxout_label
