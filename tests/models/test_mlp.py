import keras
import numpy as np
import pytest
from helpers import (
    RAGGED_SETS,
    assert_close,
    compute_column_norms,
    make_normal_array,
    to_numpy,
)

import keras_maxout as km


def get_layers_of_type(model, layer_class):
    return [layer for layer in model.layers if isinstance(layer, layer_class)]


def get_dropout_rates(model):
    return [layer.rate for layer in get_layers_of_type(model, keras.layers.Dropout)]


def test_maxout_mlp_defaults_to_published_network():
    model = km.maxout_mlp()
    assert (model.count_params(), model.compiled) == (1_233_610, False)
    assert (model.input_shape, model.output_shape) == ((None, 28, 28), (None, 10))
    assert get_dropout_rates(model) == [0.2, 0.5, 0.5]
    kernels = [weight for weight in model.weights if weight.name == "kernel"]
    assert [weight.constraint.max_value for weight in kernels] == [1.9365] * 3


def test_maxout_mlp_accepts_per_layer_settings():
    model = km.maxout_mlp(
        input_shape=(3,),
        hidden_units=(5, 6, 7),
        pieces=(2, 3, 4),
        index_sets=[None, RAGGED_SETS, None],
        input_dropout=0,
        hidden_dropout=(0.1, 0, 0.3),
        max_norm=None,
    )
    assert [layer.index_sets for layer in get_layers_of_type(model, km.Maxout)] == [
        km.IndexSets.strided(5, 2),
        km.IndexSets(RAGGED_SETS),
        km.IndexSets.strided(7, 4),
    ]
    assert get_dropout_rates(model) == [0.1, 0.3]
    assert not any(weight.constraint for weight in model.weights)


def test_preprocessing_receives_raw_inputs_and_is_saved(tmp_path):
    cropping_layer = keras.layers.Cropping1D((1, 0))
    rescaling_layer = keras.layers.Rescaling(0.5)
    mlp_options = {
        "hidden_units": (4,),
        "batch_norm": True,
        "hidden_noise": 0.2,
        "seed": 0,
    }
    model = km.maxout_mlp(
        input_shape=(3, 2),
        preprocessing=[cropping_layer, rescaling_layer],
        **mlp_options,
    )
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    x = make_normal_array(5, 3, 2)
    assert_close(
        model(x), km.maxout_mlp(input_shape=(2, 2), **mlp_options)(x[:, 1:] / 2)
    )
    layer_names = [layer.name for layer in model.layers[-5:]]
    assert layer_names == ["maxout_1", "norm_1", "noise_1", "dropout_1", "output"]
    assert model.get_layer("noise_1").stddev == 0.2


@pytest.mark.slow
def test_seed_makes_training_reproducible():
    def train_weights(seed):
        model = km.maxout_mlp(
            input_shape=(4,),
            hidden_units=(4,),
            output_units=3,
            seed=seed,
            hidden_noise=0.1,
        )
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(
            make_normal_array(12, 4),
            np.arange(12) % 3,
            batch_size=4,
            shuffle=False,
            verbose=0,
        )
        flat_weights = [weight.ravel() for weight in model.get_weights()]
        return np.concatenate(flat_weights).tolist()

    assert train_weights(0) == train_weights(0) != train_weights(1)


@pytest.mark.parametrize("seed", [None, 0])
def test_layers_have_independent_weights_and_masks(seed):
    model = km.maxout_mlp(
        input_shape=(64,), hidden_units=(64, 64), input_dropout=0.5, seed=seed
    )
    first_layer, second_layer = get_layers_of_type(model, km.Maxout)
    first_kernel = to_numpy(first_layer.kernel).ravel()
    second_kernel = to_numpy(second_layer.kernel).ravel()
    assert abs(np.corrcoef(first_kernel, second_kernel)[0, 1]) < 0.03
    ones = np.ones((100, 64), "float32")
    dropout_layers = get_layers_of_type(model, keras.layers.Dropout)
    dropout_masks = [
        to_numpy(layer(ones, training=True)).ravel() for layer in dropout_layers
    ]
    assert np.abs(np.corrcoef(dropout_masks) - np.eye(3)).max() < 0.05


@pytest.mark.parametrize(
    ("mlp_options", "expected_message"),
    [
        ({"output_units": 1}, "softmax over one unit"),
        ({"pieces": (2, 2, 2)}, "`pieces` must have one entry for each of the 2"),
        ({"index_sets": [RAGGED_SETS]}, "`index_sets` must have one entry"),
        ({"index_sets": km.IndexSets([[0], [1]])}, "`index_sets` must be a list"),
        ({"hidden_dropout": 1}, "`hidden_dropout` must be"),
        ({"hidden_units": 240}, "`hidden_units` must be a list"),
        ({"input_shape": (None, 3)}, "`input_shape` must be an integer"),
        ({"max_norm": -1}, "`max_norm` must be"),
        ({"preprocessing": abs}, "`preprocessing` must be a Keras layer"),
        ({"hidden_noise": -1}, "`hidden_noise` must be"),
        ({"batch_norm": "no"}, "`batch_norm` must be"),
    ],
)
def test_maxout_mlp_rejects_invalid_arguments(mlp_options, expected_message):
    with pytest.raises((ValueError, TypeError), match=expected_message):
        km.maxout_mlp(**mlp_options)


@pytest.mark.slow
def test_default_regressor_learns_steep_slope():
    x = np.linspace(-1, 1, 256)[:, None]
    model = km.maxout_mlp(
        input_shape=(1,),
        hidden_units=(32,),
        output_units=1,
        output_activation=None,
        seed=0,
    )
    model.compile(keras.optimizers.Adam(0.1), "mse")
    model.fit(x, 100 * x, epochs=20, verbose=0)
    first_output, last_output = to_numpy(model(x[[0, -1]])).ravel()
    assert last_output - first_output == pytest.approx(200, rel=0.03)


def test_default_regressor_loads_weights_saved_with_dropout(tmp_path):
    regularization_options = {
        "input_dropout": 0.2,
        "hidden_dropout": 0.5,
        "max_norm": 1.9365,
    }
    source_model = km.maxout_mlp(
        input_shape=(3,),
        hidden_units=(4,),
        output_units=1,
        output_activation=None,
        **regularization_options,
    )
    source_model.save_weights(tmp_path / "model.weights.h5")
    model = km.maxout_mlp(
        input_shape=(3,), hidden_units=(4,), output_units=1, output_activation=None
    )
    model.load_weights(tmp_path / "model.weights.h5")
    x = make_normal_array(5, 3)
    assert_close(model(x), source_model(x), tolerance=0)


def test_mixed_precision_keeps_preprocessing_and_outputs_in_float32():
    x = 1e6 * make_normal_array(20, 3)
    keras.config.set_dtype_policy("mixed_float16")
    try:
        pca_layer = km.PrincipalComponents(2)
        pca_layer.adapt(x)
        model = km.maxout_mlp(
            input_shape=(3,), hidden_units=(4,), output_units=2, preprocessing=pca_layer
        )
    finally:
        keras.config.set_dtype_policy("float32")
    assert model.get_layer("maxout_1").compute_dtype == "float16"
    assert keras.ops.dtype(model(x)) == "float32"
    assert_close(to_numpy(model(x)).sum(axis=1), np.ones(20), tolerance=1e-6)


def test_weight_ema_stays_near_max_norm():
    model = km.maxout_mlp(
        input_shape=(20,), hidden_units=(16,), output_units=3, max_norm=0.3, seed=0
    )
    kernels = [weight for weight in model.weights if weight.name == "kernel"]
    initial_norms = [compute_column_norms(kernel).max() for kernel in kernels]
    assert initial_norms == pytest.approx([0.3] * 2, rel=1e-5)
    optimizer = keras.optimizers.Adam(use_ema=True)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    model.fit(make_normal_array(40, 20), np.arange(40) % 3, batch_size=4, verbose=0)
    # One step of Adam moves a column by at most `learning_rate * sqrt(rows)`.
    final_norms = [compute_column_norms(kernel).max() for kernel in kernels]
    assert max(final_norms) < 0.3 + 0.001 * 20**0.5
