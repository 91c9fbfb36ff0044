import numpy as np
import pandas as pd
import pytest

import keras_maxout as km

DATA_FRAME = pd.DataFrame({"size": np.arange(10) / 2, "color": ["r", "g"] * 5})


def test_hold_out_uses_only_training_rows(blobs):
    dataset = blobs.hold_out(10)
    assert np.array_equal(np.vstack([dataset.x_train, dataset.x_test]), blobs.x_train)
    assert dataset.y_test.tolist() == blobs.y_train[-10:].tolist()


def test_hold_out_rejects_holding_out_entire_class():
    y = ["a", "a", "b", "b"]
    with pytest.raises(ValueError, match="all examples of the class 'b'"):
        km.Dataset.from_arrays(range(4), y, range(4), y).hold_out(2)


def test_from_arrays_accepts_channel_axis_but_rejects_scale_mismatch():
    x = np.arange(256, dtype="uint8").reshape(4, 8, 8)
    y = np.arange(4)
    assert km.Dataset.from_arrays(x, y, x[..., None], y).x_test.tolist() == x.tolist()
    error_pattern = r"x_test .* maximum 1, .* x_train .* maximum 255"
    with pytest.raises(ValueError, match=error_pattern):
        km.Dataset.from_arrays(x, y, x / 255, y)


def test_from_arrays_error_names_source_of_held_out_rows():
    x, y = np.ones((10, 64)), np.arange(10) % 2
    x[0] = 255
    origins = ["images.idx", "labels.idx", "test-images.idx", "test-labels.idx"]
    with pytest.raises(ValueError, match=r"in the held-out rows of images\.idx have"):
        km.Dataset.from_arrays(x, y, origins=origins)


def test_from_arrays_rejects_oversized_array_before_conversion():
    x = np.broadcast_to(np.uint8(0), (2, 2**30))
    with pytest.raises(ValueError, match="above the limit"):
        km.Dataset.from_arrays(x, [0, 1], x, [0, 1])


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_from_arrays_rejects_column_below_float32_precision(dtype):
    def make_dataset(timestamps):
        x = np.c_[np.full(60, 0.1), timestamps].astype(dtype)
        y = np.arange(60) % 2
        return km.Dataset.from_arrays(x, y, x, y)

    start_time = 1_700_000_000
    per_second_timestamps = start_time + np.arange(60)
    timestamps_with_outlier = np.where(
        per_second_timestamps == start_time, 0, per_second_timestamps
    )
    for timestamps in (per_second_timestamps, timestamps_with_outlier):
        with pytest.raises(ValueError, match=r"Column 1 of x_train .* for float32"):
            make_dataset(timestamps)
    hourly_timestamps = start_time + 3600 * np.arange(60)
    assert len(np.unique(make_dataset(hourly_timestamps).x_train[:, 1])) == 60


def test_from_arrays_holds_out_stratified_fifth_without_test_split():
    y = np.repeat(["a", "b", "c", "d"], [50, 20, 4, 1])
    dataset = km.Dataset.from_arrays(range(75), y)
    assert np.bincount(dataset.y_test, minlength=4).tolist() == [10, 4, 0, 0]
    assert sorted([*dataset.x_train[:, 0], *dataset.x_test[:, 0]]) == list(range(75))
    test_row_indices = dataset.x_test[:, 0].astype(int)
    assert [dataset.classes[i] for i in dataset.y_test] == y[test_row_indices].tolist()
    assert "held-out fifth" in repr(dataset)
    assert (
        dataset.x_test.tolist() == km.Dataset.from_arrays(range(75), y).x_test.tolist()
    )
    with pytest.raises(ValueError, match=r"75 distinct labels.*regression"):
        km.Dataset.from_arrays(range(75), range(75))


def test_from_arrays_converts_mixed_dtypes_and_matches_columns_by_name():
    x = pd.get_dummies(DATA_FRAME)
    y = DATA_FRAME["color"].astype("category")
    dataset = km.Dataset.from_arrays(x, y, x.iloc[:, ::-1], y)
    expected_rows = [[0, 0, 1], [0.5, 1, 0]]
    assert dataset.x_train[:2].tolist() == dataset.x_test[:2].tolist() == expected_rows
    assert dataset.columns == ("size", "color_g", "color_r")
    assert dataset.classes == ("g", "r")
    with pytest.raises(ValueError, match="lacks the column 'size'"):
        km.Dataset.from_arrays(x, y, x.rename(columns={"size": "weight"}), y)


@pytest.mark.parametrize(
    ("x", "y", "error_pattern"),
    [
        (DATA_FRAME, DATA_FRAME["color"], "'r' in row 0, column 'color'"),
        (
            pd.get_dummies(DATA_FRAME).replace(1.5, np.nan),
            DATA_FRAME["color"],
            "row 3, column 'size'",
        ),
        (
            DATA_FRAME[["size"]],
            DATA_FRAME["color"].where(DATA_FRAME.index != 4),
            "y_train.*row 4",
        ),
    ],
    ids=["text feature", "missing feature", "missing label"],
)
def test_from_arrays_error_names_invalid_cell(x, y, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        km.Dataset.from_arrays(x, y)


def test_from_arrays_rejects_duplicate_column_names():
    with pytest.raises(ValueError, match="several columns named 'size'"):
        km.Dataset.from_arrays(DATA_FRAME[["size", "size"]], DATA_FRAME["color"])
