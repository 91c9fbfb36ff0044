import keras
import numpy as np
import pytest
from helpers import RAGGED_SETS, assert_close, make_normal_array, to_numpy
from keras import layers

import keras_maxout as km
from keras_maxout.export import build_inference_model
from keras_maxout.utils.layer_tree import flatten_layers

FEATURES = make_normal_array(9, 2, 3)


def randomize_weights(model):
    for seed, weight in enumerate(model.weights):
        values = make_normal_array(*weight.shape, seed=seed) / 2
        weight.assign(values**2 + 0.5 if "variance" in weight.name else values)


def build_trained_model(**mlp_options):
    model = km.maxout_mlp(
        input_shape=(2, 3),
        hidden_units=(5, 4),
        output_units=3,
        index_sets=[None, RAGGED_SETS],
        min_zero=True,
        batch_norm=True,
        hidden_noise=0.5,
        **mlp_options,
    )
    randomize_weights(model)
    return model


def get_layer_names(model, layer_class):
    sublayers = flatten_layers(model)
    return [layer.name for layer in sublayers if isinstance(layer, layer_class)]


def test_inference_model_matches_trained_model_and_leaves_it_unchanged(tmp_path):
    scaling_layer = km.RobustScaling(name="scaling")
    model = build_trained_model(preprocessing=scaling_layer)
    scaling_layer.adapt(FEATURES)
    model.classes, model.columns = (3, 5, 7), tuple("abcdef")
    model.compile("sgd", "categorical_crossentropy")
    config, expected = model.get_config(), to_numpy(model(FEATURES))

    inference_model = build_inference_model(model)
    assert type(inference_model) is type(model)
    assert not inference_model.compiled
    assert inference_model.input.name == "features"
    expected_names = ["scaling", "maxout_1", "maxout_2", "output"]
    assert [layer.name for layer in inference_model.layers[1:]] == expected_names
    inference_model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded_model(FEATURES), expected)
    assert (loaded_model.classes, loaded_model.columns) == ((3, 5, 7), tuple("abcdef"))

    for layer in inference_model.layers[2:]:
        assert layer.kernel_constraint is None
        randomize_weights(layer)
    assert_close(model(FEATURES), expected, 0)
    assert model.get_config() == config


@pytest.mark.parametrize(
    ("transforms", "expected_batch_norm_names"),
    [
        (["prune"], []),
        (["lora"], []),
        (["int8"], ["norm_1"]),
        (["int4"], ["norm_1"]),
        (["lora", "int8"], ["norm_1"]),
    ],
    ids=str,
)
def test_inference_model_matches_transformed_model(
    transforms, expected_batch_norm_names
):
    # LoRA does not support a kernel constraint.
    model = build_trained_model(max_norm=None)
    for transform in transforms:
        if transform == "prune":
            model = km.prune(model, FEATURES)
        elif transform == "lora":
            model.get_layer("maxout_2").enable_lora(2)
            randomize_weights(model)
        else:
            model.get_layer("maxout_2").quantize(transform)
    inference_model = build_inference_model(model)
    assert_close(inference_model(FEATURES), model(FEATURES))
    batch_norm_names = get_layer_names(inference_model, layers.BatchNormalization)
    assert batch_norm_names == expected_batch_norm_names


def test_inference_model_keeps_float32_normalization_before_half_precision():
    input_norm = layers.BatchNormalization(name="input_norm")
    keras.config.set_dtype_policy("mixed_float16")
    try:
        preprocessing = [layers.Flatten(dtype="float32"), input_norm]
        model = build_trained_model(preprocessing=preprocessing, input_dropout=0)
    finally:
        keras.config.set_dtype_policy("float32")
    input_norm.moving_mean.assign(np.full(6, 1e5))
    inference_model = build_inference_model(model)
    assert_close(inference_model(FEATURES + 1e5), model(FEATURES + 1e5), 0.01)
    assert get_layer_names(inference_model, layers.BatchNormalization) == ["input_norm"]


def test_inference_model_converts_nested_models_and_shared_layers(tmp_path):
    shared_layer = layers.Dense(3, use_bias=False)
    model = build_trained_model(
        preprocessing=[
            keras.Sequential([layers.GaussianNoise(0.1)]),
            layers.BatchNormalization(axis=1, name="row_norm"),
            shared_layer,
            layers.BatchNormalization(),
            shared_layer,
            keras.Sequential([km.maxout_mlp((2, 3), (4,), 5, batch_norm=True)]),
        ]
    )
    inference_model = build_inference_model(model)
    assert get_layer_names(inference_model, layers.BatchNormalization) == ["row_norm"]
    assert get_layer_names(inference_model, layers.Dropout | layers.GaussianNoise) == []
    inference_model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded_model(FEATURES), model(FEATURES))


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
def test_inference_model_keeps_integer_input_and_custom_activation():
    features = keras.Input((4, 4), dtype="uint8", name="features")
    h = km.RandomDistortion()(features)
    # In uint8, this subtraction would wrap around.
    h = layers.Lambda(lambda x: x - 128)(h)
    outputs = layers.Dense(2, activation=lambda z: z * z)(h)
    model = type(build_trained_model())(features, outputs)
    inference_model = build_inference_model(model)
    assert inference_model.input.dtype == "uint8"
    x = np.arange(32, dtype="uint8").reshape(2, 4, 4)
    assert_close(inference_model(x), model(x))
