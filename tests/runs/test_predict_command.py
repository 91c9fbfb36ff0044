import csv
import io
import json
import os
import shutil
import stat
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import keras_maxout as km
from keras_maxout.datasets import csv_parser
from keras_maxout.runs.feature_ranges import measure_feature_ranges
from keras_maxout_cli import main

RELEASE_FIXTURE_DIRECTORIES = sorted(
    path.parent for path in Path(__file__).parents[1].glob("fixtures/*/run")
)
CLASS_NAMES = ["=cmd()", "b,é", "c"]
FEATURE_FRAME = pd.DataFrame(9 * np.eye(3)[[0, 1, 2] * 10], columns=list("uvw"))
IMAGES = 255 * np.eye(64, dtype="u1")[[0, 1, 2] * 10].reshape(30, 8, 8)


def write_run_directory(dataset_source, input_shape, **prune_options):
    """Writes a run whose model predicts the argmax of the first three features."""
    model = km.maxout_mlp(input_shape, (3,), 3, pieces=1)
    model.set_weights(
        [np.eye(np.prod(input_shape), 3), np.zeros(3), np.eye(3), np.zeros(3)]
    )
    prune_options.update(remove=0, epochs=0, formats=[], verbose=False)
    km.runs.prune(model, dataset_source, out="run", **prune_options)


@pytest.fixture
def write_table_run():
    FEATURE_FRAME.assign(category=CLASS_NAMES * 10).to_csv("train.csv", index=False)
    write_run_directory("train.csv", (3,), label="category")


@pytest.fixture
def write_image_run():
    write_run_directory(km.Dataset.from_arrays(IMAGES, [-1, 5, 10] * 10), (8, 8))


def run_predict(capsys, input_path):
    """Returns the predicted rows without the header, and the standard error."""
    assert main(["predict", "run", str(input_path)]) == 0
    captured = capsys.readouterr()
    header, *rows = csv.reader(io.StringIO(captured.out))
    assert header == ["input", "label", "probability"]
    return rows, captured.err


def predict_labels(capsys, input_path):
    rows, _ = run_predict(capsys, input_path)
    return [label for _, label, _ in rows]


def test_columns_are_matched_by_name_and_labels_are_escaped(write_table_run, capsys):
    FEATURE_FRAME[:3].iloc[:, ::-1].assign(note="unused").to_csv("new.csv", sep=";")
    rows, stderr = run_predict(capsys, "new.csv")
    expected_probability = f"{np.exp(9) / (np.exp(9) + 2):.4f}"
    assert rows == [
        ["0", "'=cmd()", expected_probability],
        ["1", "b,é", expected_probability],
        ["2", "c", expected_probability],
    ]
    assert stderr == ""

    FEATURE_FRAME[:4].assign(category=["c", "b,é", None, "z"]).to_csv("test.csv")
    _, stderr = run_predict(capsys, ".")
    assert stderr.splitlines() == [
        "1 errors of 2 labelled examples",
        "1 examples have a label that is not among the model's classes",
    ]
    assert km.runs.inspect("run", "train.csv", out="inspection", verbose=False)


@pytest.mark.slow
def test_headerless_file_may_omit_label_column(capsys):
    np.savetxt("train.csv", np.c_[[4, 5, 6] * 10, FEATURE_FRAME], delimiter=",")
    write_run_directory("train.csv", (3,), label="0")
    _, stderr = run_predict(capsys, "train.csv")
    assert stderr == "0 errors of 30 labelled examples\n"
    np.savetxt("new.csv", FEATURE_FRAME[:3], delimiter=",")
    assert predict_labels(capsys, "new.csv") == ["4", "5", "6"]


@pytest.mark.parametrize(
    ("input_frame", "expected_message"),
    [
        (FEATURE_FRAME.rename(columns={"v": "x"}), "new.csv lacks the column 'v'"),
        (
            FEATURE_FRAME.assign(w=FEATURE_FRAME.u + 1000),
            "Column 'w' of new.csv lies far outside",
        ),
        (
            FEATURE_FRAME.where(FEATURE_FRAME.index.to_series() < 29, "?"),
            "line 31, has '?' in column 'u'",
        ),
    ],
)
def test_mismatched_table_is_rejected_without_output(
    write_table_run, capsys, monkeypatch, input_frame, expected_message
):
    monkeypatch.setattr(csv_parser, "MAX_CHUNK_ROW_COUNT", 7)
    input_frame.to_csv("new.csv")
    initial_paths = sorted(Path().iterdir())
    for output_arguments in ([], ["--out", "labels.csv"]):
        assert main(["predict", "run", "new.csv", *output_arguments]) == 1
        captured = capsys.readouterr()
        assert expected_message in captured.err
        assert (captured.out, sorted(Path().iterdir())) == ("", initial_paths)


def test_output_file_requires_overwrite_and_must_not_be_input(write_table_run):
    prediction_counts = km.predict("run", "train.csv", out="run/labels.csv")
    assert prediction_counts == {
        "examples": 30,
        "labelled": 30,
        "errors": 0,
        "other_labels": 0,
    }
    with pytest.raises(FileExistsError, match="--overwrite"):
        km.predict("run", "train.csv", out="run/labels.csv")
    km.predict("run", "train.csv", out="run/labels.csv", overwrite=True)
    assert pd.read_csv("run/labels.csv")["input"].tolist() == list(range(30))
    for input_path in ("train.csv", "run/model.keras", "run/metrics.json"):
        with pytest.raises(FileExistsError, match="among the inputs"):
            km.predict("run", "train.csv", out=input_path, overwrite=True)
    with pytest.raises(ValueError, match="labels are unknown"):
        km.predict(Path("run/model.keras").rename("best.keras"), "train.csv")


def test_images_are_identified_by_path(write_image_run, capsys):
    image_paths = ["=new/10/a.png", "=new/10/b.png", "=new/unlabelled.png"]
    Path("=new/10").mkdir(parents=True)
    for image, image_path in zip(IMAGES[1:], image_paths, strict=False):
        Image.fromarray(image).convert("RGB").save(image_path)
    rows, stderr = run_predict(capsys, "=new")
    assert [row[0] for row in rows] == [f"'{image_path}" for image_path in image_paths]
    assert [row[1] for row in rows] == ["5", "10", "-1"]
    assert stderr == "1 errors of 2 labelled examples\n"
    assert run_predict(capsys, image_paths[1]) == (rows[1:2], "")


def test_npz_idx_and_csv_inputs_give_same_labels(write_image_run, capsys):
    np.savez("single.npz", IMAGES[..., None])
    np.savez("splits.npz", x_train=IMAGES[::-1], x_test=IMAGES)
    idx_header = struct.pack(">HBB3I", 0, 8, 3, 30, 8, 8)
    Path("t10k-images-idx3-ubyte").write_bytes(idx_header + IMAGES.tobytes())
    pd.DataFrame(IMAGES.reshape(30, 64)).add_prefix("pixel").to_csv("flat.csv")
    for input_path in (
        "single.npz",
        "splits.npz",
        "t10k-images-idx3-ubyte",
        "flat.csv",
    ):
        assert predict_labels(capsys, input_path) == ["-1", "5", "10"] * 10


@pytest.mark.parametrize(
    ("image", "expected_message"),
    [
        (Image.new("L", (4, 16)), r"4x16 pixels, but .* \(8, 8\)"),
        (Image.new("RGB", (8, 8), "red"), "in colour, but"),
        (Image.fromarray(IMAGES[0] // 255), "Rescale both to the same value range"),
        (Image.fromarray(255 - IMAGES[0]), "same scale and background"),
        (Image.fromarray(np.uint16(IMAGES[0]) * 16), "same scale and background"),
    ],
)
def test_image_with_different_shape_or_scale_is_rejected(
    write_image_run, image, expected_message
):
    metrics = json.loads(Path("run/metrics.json").read_text())
    metrics |= measure_feature_ranges(
        IMAGES * np.linspace(0.5, 1, 30)[:, None, None], np.arange(30) % 3
    )
    Path("run/metrics.json").write_text(json.dumps(metrics))
    image.save("new.png")
    with pytest.raises(ValueError, match=rf"new\.png .*{expected_message}"):
        km.predict("run", "new.png")


@pytest.mark.slow
def test_peak_memory_is_independent_of_row_count(write_table_run, monkeypatch):
    monkeypatch.setattr(csv_parser, "MAX_CHUNK_ROW_COUNT", 1000)

    def measure_peak_memory(row_count):
        Path("new.csv").write_text("u,v,w\n" + "9,0,0\n" * row_count)
        tracemalloc.start()
        prediction_counts = km.predict(
            "run", "new.csv", out="labels.csv", overwrite=True
        )
        assert prediction_counts["examples"] == row_count
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(3000) + 500_000 > measure_peak_memory(60_000)


@pytest.mark.parametrize("label_column", ["label", 3])
@pytest.mark.parametrize("has_index", [False, True])
def test_header_of_column_indices_is_not_predicted(capsys, label_column, has_index):
    feature_frame = FEATURE_FRAME.set_axis(range(3), axis=1)
    label_series = pd.Series([4, 5, 6] * 10, name=label_column)
    feature_frame.join(label_series).to_csv("train.csv", index=has_index)
    write_run_directory("train.csv", (3,), label=str(label_column))
    feature_frame[:3].to_csv("new.csv", index=has_index)
    rows, _ = run_predict(capsys, "new.csv")
    assert [row[:2] for row in rows] == [["0", "4"], ["1", "5"], ["2", "6"]]


def test_headerless_row_of_0_and_1_is_predicted(capsys):
    Path("train.csv").write_text("1,0,a\n0,1,b\n" * 10)
    model = km.maxout_mlp((2,), (2,), 2, pieces=1)
    model.set_weights([np.eye(2), np.zeros(2)] * 2)
    prune_options = {"remove": 0, "epochs": 0, "formats": [], "verbose": False}
    km.runs.prune(model, "train.csv", label="2", out="run", **prune_options)
    Path("new.csv").write_text("0,1\n1,0\n")
    assert predict_labels(capsys, "new.csv") == ["b", "a"]


def test_headerless_columns_are_matched_by_column_count(capsys):
    np.savetxt(
        "train.csv", np.c_[range(30), [4, 5, 6] * 10, FEATURE_FRAME], delimiter=","
    )
    write_run_directory("train.csv", (3,), label="1")
    np.savetxt("new.csv", np.c_[range(3), FEATURE_FRAME[:3]], delimiter=",")
    assert predict_labels(capsys, "new.csv") == ["4", "5", "6"]
    np.savetxt("new.csv", np.c_[FEATURE_FRAME, FEATURE_FRAME], delimiter=",")
    with pytest.raises(ValueError, match="line 1, has 6 cells and no header"):
        km.predict("run", "new.csv")


def test_title_line_is_reported_and_quoted_cell_may_span_lines(write_table_run, capsys):
    Path("new.csv").write_text('May\nu,v,w,note\n9,0,0,"a\n\n1,2,3,b"\n0,0,9,\n')
    rows, stderr = run_predict(capsys, "new.csv")
    assert [row[:2] for row in rows] == [["0", "'=cmd()"], ["1", "c"]]
    assert stderr == "title 'May' on line 1 skipped\n"


@pytest.mark.slow
def test_numeric_labels_match_in_any_notation(write_image_run):
    pixel_frame = pd.DataFrame(IMAGES[:4].reshape(4, 64)).add_prefix("pixel")
    pixel_frame.assign(label=["-1.0", "+5", "5e0", "?"]).to_csv("new.csv")
    prediction_counts = km.predict("run", "new.csv", out="labels.csv")
    assert prediction_counts == {
        "examples": 4,
        "labelled": 3,
        "errors": 1,
        "other_labels": 0,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("image_paths", "example_count", "labelled_count"),
    [
        (["new.png", "old/5/a.png", "old/10/a.png"], 3, 2),
        (["new.png", "train/5/a.png", "test/5/a.png"], 3, 2),
        (["new/a.png", "train/5/a.png", "test/5/a.png"], 3, 2),
        (["training_set/5/a.png", "test_set/test_set/5/a.png"], 1, 1),
    ],
)
def test_every_image_is_predicted_unless_directory_has_only_splits(
    write_image_run, image_paths, example_count, labelled_count
):
    for image_path in image_paths:
        Path("images", image_path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[1]).save(Path("images", image_path))
    prediction_counts = km.predict("run", "images", out="labels.csv")
    assert (prediction_counts["examples"], prediction_counts["labelled"]) == (
        example_count,
        labelled_count,
    )


def test_grayscale_model_accepts_lossy_grayscale_webp(write_image_run, capsys):
    image = np.zeros((8, 8), "u1")
    image[0, :3] = 20, 200, 35
    image[1:] = np.random.default_rng(0).integers(256, size=(7, 8))
    Image.fromarray(image).save("new.webp", quality=90)
    with Image.open("new.webp") as decoded_image:
        assert np.ptp(decoded_image, axis=-1).any()
    assert predict_labels(capsys, "new.webp") == ["5"]


def test_model_with_wrong_checksum_is_rejected(write_table_run):
    km.maxout_mlp((3,), (3,), 3).save("run/model.keras")
    Path("run/.keras-maxout.sha256").unlink()
    with pytest.raises(ValueError, match=r"checksum of 'run.model\.keras' is not"):
        km.predict("run", "train.csv")


def test_overwrite_keeps_permissions_and_symlink(write_table_run):
    private_path = Path("private.csv")
    private_path.touch(0o600)
    Path("link.csv").symlink_to(private_path)
    for output_path in (private_path, "link.csv"):
        private_path.write_text("previous")
        km.predict("run", "train.csv", out=output_path, overwrite=True)
        assert len(pd.read_csv(private_path)) == 30
        assert stat.S_IMODE(private_path.stat().st_mode) == 0o600
    assert Path("link.csv").is_symlink()


def test_special_file_is_never_replaced(write_table_run):
    os.mkfifo("pipe")
    with pytest.raises(OSError, match="Cannot write to 'pipe'"):
        km.predict("run", "train.csv", out="pipe", overwrite=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Glyph")
def test_standard_output_is_utf8_under_any_locale(monkeypatch):
    FEATURE_FRAME.assign(label=["犬", "猫", "鳥"] * 10).to_csv("train.csv", index=False)
    write_run_directory("train.csv", (3,))
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr("sys.stdout", stdout)
    km.predict("run", "train.csv")
    assert "\n1,猫," in stdout.buffer.getvalue().decode()
    km.runs.prune("run", "train.csv", remove=0, epochs=0, formats=[], out="pruned")
    assert "majority-class baseline ('犬')" in stdout.buffer.getvalue().decode()


@pytest.mark.parametrize(
    "fixture_directory", RELEASE_FIXTURE_DIRECTORIES, ids=lambda path: path.name
)
def test_released_run_directory_predicts_and_validates_input(fixture_directory):
    shutil.copytree(fixture_directory / "run", "run")
    prediction_counts = km.predict(
        "run", fixture_directory / "run-input.csv", out="labels.csv"
    )
    pd.testing.assert_frame_equal(
        pd.read_csv("labels.csv"),
        pd.read_csv(fixture_directory / "run-expected.csv"),
        atol=2e-4,
    )
    assert (prediction_counts["labelled"], prediction_counts["errors"]) == (12, 0)
    input_frame = pd.read_csv(fixture_directory / "run-input.csv")[:9]
    for scale_factor in (0.01, 100):
        input_frame.assign(weight=scale_factor * input_frame["weight"]).to_csv(
            "new.csv"
        )
        with pytest.raises(ValueError, match="Column 'weight'"):
            km.predict("run", "new.csv")
    km.maxout_mlp((2,), (2,), 2).save("run/model.keras")
    with pytest.raises(ValueError, match="checksum"):
        km.predict("run", fixture_directory / "run-input.csv")
