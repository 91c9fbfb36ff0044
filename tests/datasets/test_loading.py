import gzip
import pickle

import pandas as pd
import pytest
from PIL import Image

import keras_maxout as km
from keras_maxout.datasets.csv_header import ExpectedColumns
from keras_maxout.datasets.loading import iter_example_batches


def test_default_source_is_prefix_of_mnist():
    dataset = km.load_data()
    assert (dataset.x_train.shape, dataset.x_test.shape) == (
        (5000, 28, 28),
        (1000, 28, 28),
    )
    assert dataset.y_train[:5].tolist() == [5, 0, 4, 1, 9]
    assert dataset.y_test[:5].tolist() == [7, 2, 1, 0, 4]
    assert (dataset.x_train.max(), dataset.classes) == (255, tuple(range(10)))


def test_pickle_source_is_rejected_without_unpickling(tmp_path):
    marker_path = tmp_path / "unpickled"

    class MarkerFileWriter:
        def __reduce__(self):
            return open, (marker_path, "w")

    pickle_path = tmp_path / "mnist.pkl.gz"
    pickle_path.write_bytes(gzip.compress(pickle.dumps(MarkerFileWriter())))
    for source in (pickle_path, tmp_path):
        with pytest.raises(ValueError, match=r"\.csv.*IDX.*images.*from_arrays"):
            km.load_data(source)
    assert not marker_path.exists()


def test_missing_source_error_names_path():
    with pytest.raises(FileNotFoundError, match=r"no file or directory 'absent\.npz'"):
        km.load_data("absent.npz")


@pytest.mark.parametrize("column_index", [0, 2])
def test_integer_label_error_suggests_column_name(tmp_path, column_index):
    csv_path = tmp_path / "table.csv"
    csv_path.write_text("".join(f"{i % 2},{i / 3},{i % 2}\n" for i in range(20)))
    with pytest.raises(TypeError, match=f"as a string.* label={column_index}$"):
        km.load_data(csv_path, label=column_index)
    assert km.load_data(csv_path, label=str(column_index)).label == str(column_index)


def test_data_frame_source_error_suggests_from_arrays():
    with pytest.raises(TypeError, match=r"from_arrays\(features, labels\).*DataFrame"):
        km.train(pd.DataFrame({"size": [0.5, 1.0], "color": ["r", "g"]}))


def test_iter_example_batches_skips_figures_only_in_run_directory(tmp_path):
    image_paths = [tmp_path / "photos/curves.png", tmp_path / "run/digit.png"]
    for image_path in [*image_paths, tmp_path / "run/curves.png"]:
        image_path.parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4)).save(image_path)
    (tmp_path / "run/model.keras").touch()
    [batch] = iter_example_batches(tmp_path, (4, 4), ExpectedColumns(), classes=[0, 1])
    assert list(batch.example_ids) == image_paths
