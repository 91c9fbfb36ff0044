import json

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import BACKEND, assert_close, make_normal_array, tensorflow_only, to_numpy

import keras_maxout as km

FEATURES = 3 * make_normal_array(20, 2)
METADATA_FILE = "assets.extra/metadata.json"


class UnregisteredLayer(keras.Layer):
    def call(self, inputs):
        return 2 * inputs


def build_model(output_units=3, **mlp_options):
    return km.maxout_mlp(
        (2,), (4,), output_units, pieces=2, batch_norm=True, seed=0, **mlp_options
    )


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_saved_model_has_named_signatures_and_metadata(tmp_path, capsys):
    model = build_model()
    model.classes, model.columns = (1, 2, 3), ("größe", "age")
    classes = np.array(["é", "猫", "🙂"])
    model.export(tmp_path / "digits", classes=classes)
    assert "predict_labels" in capsys.readouterr().out
    assert model.classes == (1, 2, 3)

    expected = to_numpy(model(FEATURES))
    saved_model = tf.saved_model.load(tmp_path / "digits")
    assert_close(saved_model.serve(FEATURES).numpy(), expected)
    outputs = saved_model.signatures["serving_default"](features=FEATURES)
    assert list(outputs) == ["probabilities"]
    assert_close(outputs["probabilities"].numpy(), expected)
    outputs = saved_model.signatures["predict_labels"](features=FEATURES)
    assert_close(outputs["probabilities"].numpy(), expected)
    labels = [label.decode() for label in outputs["labels"].numpy()]
    assert labels == classes[expected.argmax(axis=1)].tolist()
    metadata = json.loads((tmp_path / "digits" / METADATA_FILE).read_text())
    assert metadata == {"classes": classes.tolist(), "columns": ["größe", "age"]}
    # Two kernels and two biases remain: no moving statistics and no dropout seed.
    assert len(saved_model.variables) == 4
    assert b"XlaCallModule" not in (tmp_path / "digits/saved_model.pb").read_bytes()


@tensorflow_only
def test_predict_labels_thresholds_one_sigmoid_unit(tmp_path):
    model = km.maxout_mlp((1,), (), 1, output_activation="sigmoid")
    model.set_weights([np.ones((1, 1)), np.zeros(1)])
    input_signature = [tf.TensorSpec((3, 1), "float32")]
    model.export(tmp_path, "tf_saved_model", False, input_signature, classes=[-1, 7])
    saved_model = tf.saved_model.load(tmp_path)
    predict_labels = saved_model.signatures["predict_labels"]
    labels = predict_labels(features=tf.constant([[-0.1], [0], [0.1]]))["labels"]
    assert labels.numpy().tolist() == [-1, -1, 7]
    assert predict_labels.structured_input_signature[1]["features"].shape == (3, 1)


@tensorflow_only
@pytest.mark.parametrize(
    ("activation", "output_name"), [("sigmoid", "probabilities"), (None, "outputs")]
)
def test_saved_model_has_no_predict_labels_without_exclusive_classes(
    tmp_path, activation, output_name
):
    build_model(output_activation=activation).export(tmp_path, classes=[1, 2, 3])
    signatures = tf.saved_model.load(tmp_path).signatures
    assert set(signatures) == {"serve", "serving_default"}
    assert list(signatures["serving_default"].structured_outputs) == [output_name]


@tensorflow_only
@pytest.mark.parametrize(
    ("labels", "expected_classes_json", "expected_label"),
    [
        ([False, True], "[false, true]", 1),
        ([2.0, 5.0], "[2, 5]", 5),
        ([b"no", b"yes"], '["no", "yes"]', b"yes"),
        (np.array([2, 5], "uint64"), "[2, 5]", 5),
    ],
)
def test_model_saves_and_exports_dataset_classes_of_each_dtype(
    tmp_path, labels, expected_classes_json, expected_label
):
    x, y = np.arange(20.0)[:, None], np.tile(labels, 10)
    model = km.maxout_mlp((1,), (), 2)
    model.set_weights([np.array([[0, 1]]), np.zeros(2)])
    model.classes = km.Dataset.from_arrays(x, y, x, y).classes
    model.save(tmp_path / "model.keras")
    keras.saving.load_model(tmp_path / "model.keras").export(tmp_path, verbose=False)
    metadata = json.loads((tmp_path / METADATA_FILE).read_text())
    assert json.dumps(metadata["classes"]) == expected_classes_json
    predict_labels = tf.saved_model.load(tmp_path).signatures["predict_labels"]
    assert predict_labels(features=tf.ones((1, 1)))["labels"] == expected_label


@tensorflow_only
def test_second_export_replaces_first_only_if_it_succeeds(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("kept")
    build_model().export(tmp_path, classes=[1, 2, 3])
    original_files = read_files(tmp_path)
    original_copy = tf.io.gfile.copy

    def copy_until_disk_is_full(source_path, target_path, **options):
        original_copy(source_path, target_path, **options)
        if source_path.endswith("variables.index"):
            raise OSError("No space left on device")

    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.setattr(tf.io.gfile, "copy", copy_until_disk_is_full)
        with pytest.raises(OSError, match="No space"):
            build_model(2).export(tmp_path)
    assert read_files(tmp_path) == original_files

    build_model(2).export(tmp_path)
    assert set(read_files(tmp_path)) == set(original_files) - {tmp_path / METADATA_FILE}


@pytest.mark.parametrize(
    ("options", "error_type", "message_pattern"),
    [
        ({"classes": [1, 2]}, ValueError, "`classes` must have 3 labels"),
        ({"classes": [1, 2, 2]}, ValueError, "duplicates"),
        ({"classes": "abc"}, TypeError, "must be a list"),
        ({"classes": [0.5, 1, 2]}, TypeError, "an integer or a string"),
        ({"columns": ["a"]}, ValueError, "`columns` must have 2 names"),
        ({"columns": [0, 1]}, TypeError, "must be a string"),
        ({"input_signature": []}, ValueError, "one input"),
        ({"format": "unknown"}, ValueError, "Unrecognized format"),
    ],
)
def test_export_rejects_invalid_argument(
    tmp_path, options, error_type, message_pattern
):
    with pytest.raises(error_type, match=message_pattern):
        build_model().export(tmp_path / "exported", **options)
    assert not (tmp_path / "exported").exists()


def test_export_rejects_unadapted_preprocessing(tmp_path):
    model = build_model(preprocessing=km.RobustScaling())
    with pytest.raises(ValueError, match="Call its `adapt`"):
        model.export(tmp_path / "exported")
    assert not (tmp_path / "exported").exists()


@pytest.mark.slow
def test_export_of_unregistered_layer_succeeds_except_on_torch(tmp_path):
    model = build_model(preprocessing=UnregisteredLayer())
    if BACKEND == "torch":
        with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
            model.export(tmp_path)
        assert read_files(tmp_path) == {}
        return
    if BACKEND == "jax":
        with pytest.warns(UserWarning, match="requires XLA"):
            model.export(tmp_path, classes=[0, 1, 2])
    else:
        model.export(tmp_path, classes=[0, 1, 2])
    saved_model = tf.saved_model.load(tmp_path)
    outputs = saved_model.signatures["predict_labels"](features=FEATURES)
    assert_close(outputs["probabilities"].numpy(), model(FEATURES))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(BACKEND == "jax", reason="needs TensorFlow or PyTorch")
def test_onnx_and_litert_files_have_same_names_as_saved_model(tmp_path):
    model = build_model()
    model.export(tmp_path / "model.onnx", format="onnx", opset_version=17)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (probabilities,) = session.run(["probabilities"], {"features": FEATURES})
    assert_close(probabilities, model(FEATURES))
    if BACKEND == "tensorflow":
        model.export(tmp_path / "model.tflite", format="litert")
        interpreter = Interpreter(str(tmp_path / "model.tflite"))
        runner = interpreter.get_signature_runner("serving_default")
        assert_close(runner(features=FEATURES)["probabilities"], model(FEATURES))


def test_config_has_classes_and_columns_only_if_known():
    model = build_model()
    assert not {"classes", "columns"} & set(model.get_config())
    model.classes = tuple(np.arange(3))
    restored_model = type(model).from_config(json.loads(json.dumps(model.get_config())))
    assert (restored_model.classes, restored_model.columns) == ((0, 1, 2), ())
