import json

import keras
import numpy as np
import pytest

import keras_maxout as km
from keras_maxout.runs.inputs import load_model_and_data


def make_image_dataset(*example_shape, max_value=255, labels=("b", "c")):
    x = np.linspace(0, max_value, 4 * 64).reshape(4, *example_shape)
    y = [*labels, *labels]
    return km.Dataset.from_arrays(x, y, x, y)


@pytest.fixture
def run_directory(tmp_path):
    km.maxout_mlp((8, 8), (4,), 3).save(tmp_path / "model.keras")
    metrics = {"classes": ["c", "a", "b"], "largest_feature": 255}
    (tmp_path / "metrics.json").write_text(json.dumps(metrics))
    return tmp_path


@pytest.mark.parametrize("example_shape", [(8, 8), (8, 8, 1), (1, 8, 8), (64,)])
def test_dataset_is_converted_to_model_input_shape_and_class_order(
    run_directory, example_shape
):
    _, dataset = load_model_and_data(run_directory, make_image_dataset(*example_shape))
    assert dataset.x_train.shape == (4, 8, 8)
    assert dataset.y_test.tolist() == [2, 0, 2, 0]


@pytest.mark.parametrize(
    ("dataset", "expected_message"),
    [
        (make_image_dataset(4, 16), r"shape \(8, 8\), but the data has \(4, 16\)"),
        (make_image_dataset(8, 8, max_value=1), "Rescale both to the same value range"),
        (make_image_dataset(8, 8, labels=("b", "z")), "the label 'z'"),
    ],
    ids=["shape", "scale", "label"],
)
def test_mismatched_dataset_is_rejected(run_directory, dataset, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        load_model_and_data(run_directory, dataset)


@pytest.mark.parametrize(
    ("classes", "labels", "expected_class_indices"),
    [
        ([2, 10, 11], ("2", "10"), [0, 1]),
        (["10", "11", "2"], (2, 10), [2, 0]),
        ([0, 1], ("coat", "shirt"), [0, 1]),
        (["shirt", "coat"], (0, 1), [0, 1]),
    ],
)
def test_labels_match_across_representations(
    run_directory, classes, labels, expected_class_indices
):
    (run_directory / "metrics.json").write_text(json.dumps({"classes": classes}))
    _, dataset = load_model_and_data(
        run_directory, make_image_dataset(64, labels=labels)
    )
    assert list(dataset.classes) == classes
    assert dataset.y_test[:2].tolist() == expected_class_indices


def test_boolean_classes_do_not_match_names_by_order(run_directory):
    (run_directory / "metrics.json").write_text(json.dumps({"classes": [False, True]}))
    dataset = make_image_dataset(64, labels=("coat", "shirt"))
    with pytest.raises(ValueError, match="the label 'coat'"):
        load_model_and_data(run_directory, dataset)


def test_missing_truncated_or_unsafe_model_is_rejected(run_directory):
    model_path = run_directory / "model.keras"
    dataset = make_image_dataset(64)
    with pytest.raises(FileNotFoundError, match=r"model file .* does not exist"):
        load_model_and_data(run_directory / "absent.keras", dataset)
    model_path.write_bytes(model_path.read_bytes()[:500])
    with pytest.raises(ValueError, match="is truncated"):
        load_model_and_data(model_path, dataset)
    lambda_layer = keras.layers.Lambda(lambda x: x)
    keras.Sequential([keras.Input((64,)), lambda_layer]).save(model_path)
    with pytest.raises(ValueError, match=r"Cannot load .*Lambda"):
        load_model_and_data(model_path, dataset)


@pytest.mark.parametrize("command_function", [km.runs.inspect, km.runs.prune])
def test_unwritable_output_directory_is_rejected_first(run_directory, command_function):
    unwritable_path = run_directory / "model.keras" / "subdirectory"
    with pytest.raises(OSError, match="Cannot write to"):
        command_function(run_directory, make_image_dataset(64), out=unwritable_path)
