"""Models and weights saved by a released version load in every later version.

`save_fixtures` wrote the model files in `fixtures/`. Never regenerate them. To add a
format, run this file with the name of a new directory in `fixtures/` and the keys of
`MODEL_BUILDERS` to save:

    python tests/test_fixtures.py DIRECTORY MODEL [MODEL ...]
"""

import dataclasses
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import RAGGED_SETS, assert_close, make_normal_array, to_numpy

import keras_maxout as km
from keras_maxout.models.optimizers import FocusingAdamW
from keras_maxout.recipes.model_selection import SHALLOW_TABLE

FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"
INPUT_SHAPE = (4, 4, 2)
INPUTS = make_normal_array(6, *INPUT_SHAPE)
LABELS = np.arange(6) % 2
# With these arguments from CHANGELOG.md, a preset loads a weights file of format 7.
FORMAT_7_ARGUMENTS = {
    "mnist": lambda: {"preprocessing": km.PrincipalComponents(64)},
    "mnist_large": lambda: {"preprocessing": km.RangeScaling()},
    "mnist_augmented": lambda: {
        "preprocessing": [km.RandomDistortion(), km.RangeScaling()]
    },
    "fashion_mnist": dict,
}


def build_all_layers_model():
    return keras.Sequential(
        [
            keras.Input(INPUT_SHAPE),
            km.MaxoutConv2D(4, 2, kernel_constraint=km.MaxNorm(0.9)),
            keras.layers.Reshape((9, 4)),
            km.MaxoutConv1D(
                kernel_size=2, index_sets=km.IndexSets.contiguous(4, 2), groups=2
            ),
            km.MaxoutPooling(2, axis=1),
            km.HashedDropout(0.1, seed=1),
            km.Maxout(index_sets=km.IndexSets.sliding(7, 3, 2), min_zero=True),
            km.MaxoutPooling(index_sets=RAGGED_SETS),
            keras.layers.Flatten(),
            km.Maxout(index_sets=[[0, 2], [1]], kernel_initializer=km.MaxoutNormal(2)),
        ]
    )


def build_mlp_model():
    return km.maxout_mlp(INPUT_SHAPE, hidden_units=(3, 3), output_units=2, pieces=2)


def build_adversarial_model():
    return km.Adversarial(build_mlp_model(), epsilon=0.1)


def build_compressed_model():
    int8_layer = km.Maxout(4)
    int4_layer = km.Maxout(4)
    lora_layer = km.Maxout(index_sets=RAGGED_SETS)
    model = keras.Sequential(
        [keras.Input(INPUT_SHAPE), int8_layer, int4_layer, lora_layer]
    )
    int8_layer.quantize("int8")
    int4_layer.quantize("int4")
    lora_layer.enable_lora(2)
    return model


def build_preprocessed_model():
    scaling_layer = km.RobustScaling()
    scaling_layer.adapt(INPUTS)
    flat_inputs = INPUTS.reshape(len(INPUTS), -1)
    pca_layer = km.PrincipalComponents(5)
    pca_layer.adapt(flat_inputs)
    model = km.maxout_mlp(
        flat_inputs.shape[1:],
        hidden_units=(3,),
        output_units=2,
        pieces=2,
        batch_norm=True,
        hidden_noise=0.1,
        preprocessing=pca_layer,
    )
    return km.Adversarial(
        model, epsilon=0.1, preprocessing=scaling_layer, hardest_half=True
    )


def build_converted_model():
    relu_model = keras.Sequential(
        [
            keras.Input(INPUT_SHAPE),
            keras.layers.Conv2D(4, 2),
            keras.layers.BatchNormalization(),
            keras.layers.ReLU(),
            keras.layers.PReLU(),
            keras.layers.Flatten(),
        ]
    )
    base_model = km.from_relu(relu_model, pieces=3, verbose=False)
    grouped_index_sets = km.IndexSets.from_groups(["a", "b", "c", "a", "b"])
    h = km.Maxout(index_sets=grouped_index_sets)(base_model.outputs[0])
    activation_layer = km.MaxoutActivation(
        index_sets=[[0, 3], [1], [2, 4, 5]], min_zero=True
    )
    h, argmax_indices = activation_layer(h, return_indices=True)
    return keras.Model(
        base_model.inputs[0], h + keras.ops.cast(argmax_indices, "float32")
    )


def build_distorted_model():
    return km.Adversarial(
        build_mlp_model(),
        epsilon=0.1,
        preprocessing=km.RandomDistortion(0.5, seed=1),
    )


def build_image_preset_model():
    options = FORMAT_7_ARGUMENTS["mnist_large"]()
    return km.maxout_mlp(INPUT_SHAPE, (3,), 2, preset="mnist_large", **options)


def build_focused_preset_model():
    model = km.maxout_mlp(INPUT_SHAPE, (3,), 2, preset="mnist")
    model.adapt(INPUTS, LABELS)
    return model


def build_table_preset_model():
    preset = dataclasses.replace(SHALLOW_TABLE, hidden_units=(3, 3))
    model = km.maxout_mlp(INPUT_SHAPE, output_units=2, preset=preset)
    model.adapt(INPUTS, LABELS)
    model.classes = ("no", "yes")
    return model


# Each key is the stem of the fixture's file names.
MODEL_BUILDERS = {
    "every_layer": build_all_layers_model,
    "factory": build_mlp_model,
    "adversarial": build_adversarial_model,
    "compressed": build_compressed_model,
    "prepared": build_preprocessed_model,
    "converted": build_converted_model,
    "distorted": build_distorted_model,
    "image_preset": build_image_preset_model,
    "focused_preset": build_focused_preset_model,
    "table_preset": build_table_preset_model,
}


def has_optimizer_state(model_name):
    return model_name != "compressed"


def compile_model(model, model_name):
    if model_name.endswith("_preset"):
        model.compile()
        return
    optimizer = "adam"
    if model_name == "distorted":
        optimizer = FocusingAdamW(2, kernel_index=0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss)


@pytest.mark.parametrize(
    "outputs_path",
    sorted(FIXTURES_DIRECTORY.glob("*/*.npy")),
    ids=lambda outputs_path: f"{outputs_path.parent.name}/{outputs_path.stem}",
)
def test_released_model_and_weights_reproduce_saved_outputs(outputs_path):
    model_name = outputs_path.stem
    expected_outputs = np.load(outputs_path)
    loaded_model = keras.saving.load_model(outputs_path.with_suffix(".keras"))
    assert_close(loaded_model(INPUTS), expected_outputs, tolerance=1e-4)

    rebuilt_model = MODEL_BUILDERS[model_name]()
    if has_optimizer_state(model_name):
        assert to_numpy(loaded_model.optimizer.iterations) == 1
        compile_model(rebuilt_model, model_name)
        rebuilt_model.optimizer.build(rebuilt_model.trainable_variables)
    rebuilt_model.load_weights(outputs_path.with_suffix(".weights.h5"))
    assert_close(rebuilt_model(INPUTS), expected_outputs, tolerance=1e-4)


@pytest.mark.parametrize("preset", FORMAT_7_ARGUMENTS)
def test_preset_of_format_7_loads_with_its_training_settings(preset):
    path = FIXTURES_DIRECTORY / "format-7/presets" / preset
    with np.load(path.with_suffix(".npz")) as archive:
        x, expected_outputs = archive["inputs"], archive["outputs"]
    options = FORMAT_7_ARGUMENTS[preset]()
    rebuilt_model = km.maxout_mlp(x.shape[1:], (1,), 2, preset=preset, **options)
    rebuilt_model.compile()
    rebuilt_model.optimizer.build(rebuilt_model.trainable_variables)
    rebuilt_model.load_weights(path.with_suffix(".weights.h5"))
    loaded_model = keras.saving.load_model(path.with_suffix(".keras"))
    for model in (rebuilt_model, loaded_model):
        assert_close(model(x), expected_outputs, tolerance=1e-4)
        assert to_numpy(model.optimizer.iterations) == 1

    config = loaded_model.get_layer("marker").training_config
    assert config.rows_per_attack == (1 if preset == "fashion_mnist" else 2)
    is_focused = preset in ("mnist_large", "mnist_augmented")
    assert config.has_receptive_fields is is_focused
    assert loaded_model.optimizer.kernel_index == (0 if is_focused else None)


def save_fixtures(output_directory, model_names):
    """Saves each model, its weights and its outputs, in a new `output_directory`."""
    keras.utils.set_random_seed(0)
    output_directory.mkdir(parents=True)
    for model_name in model_names:
        model = MODEL_BUILDERS[model_name]()
        if has_optimizer_state(model_name):
            compile_model(model, model_name)
            model.train_on_batch(INPUTS, LABELS)
        model.save(output_directory / f"{model_name}.keras")
        model.save_weights(output_directory / f"{model_name}.weights.h5")
        np.save(output_directory / f"{model_name}.npy", to_numpy(model(INPUTS)))


if __name__ == "__main__":
    save_fixtures(FIXTURES_DIRECTORY / sys.argv[1], model_names=sys.argv[2:])
