import numpy as np
import pytest
from helpers import use_table_candidate

from keras_maxout.recipes.model_selection import DEEP_TABLE, NEAR_LINEAR_TABLE


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_table_file(change_working_directory, blobs):
    """Saves `blobs` as table.npz."""
    class_names = np.array(blobs.classes)
    np.savez(
        "table.npz",
        x_train=blobs.x_train,
        y_train=class_names[blobs.y_train],
        x_test=blobs.x_test,
        y_test=class_names[blobs.y_test],
    )


@pytest.fixture
def use_largest_candidate(monkeypatch):
    """Restricts model selection on small tables to the largest candidate."""
    use_table_candidate(monkeypatch, DEEP_TABLE)


@pytest.fixture
def use_smallest_candidate(monkeypatch):
    """Restricts model selection on small tables to the smallest candidate."""
    use_table_candidate(monkeypatch, NEAR_LINEAR_TABLE)
