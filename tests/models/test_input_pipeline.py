import numpy as np
import pytest

import keras_maxout as km
from keras_maxout.models import input_pipeline


def test_batches_have_each_row_once_in_new_order_per_epoch():
    dataset = km.recipes.batches(np.arange(25) * 2, np.arange(25), 10)
    first_x, first_y = np.hstack(list(dataset.as_numpy_iterator()))
    _, second_y = np.hstack(list(dataset.as_numpy_iterator()))
    assert (first_x == 2 * first_y).all()
    assert sorted(first_y) == sorted(second_y) == list(range(25))
    assert first_y.tolist() != second_y.tolist()


def test_batches_repeat_small_set_evenly_in_seeded_order():
    def read_rows(seed):
        dataset = km.recipes.batches(np.arange(6), np.arange(6), 4, steps=6, seed=seed)
        return np.stack([x for x, _ in dataset.as_numpy_iterator()])

    assert read_rows(0).shape == (6, 4)
    assert np.bincount(read_rows(0).ravel()).tolist() == [4] * 6
    assert read_rows(0).tolist() == read_rows(0).tolist() != read_rows(1).tolist()


def test_batches_reject_different_row_counts():
    with pytest.raises(ValueError, match=r"row_counts=\[3, 4\]"):
        km.recipes.batches(np.ones(3), np.ones(4), 2)


def test_batches_read_array_without_copy():
    x = np.zeros((4, 3))
    dataset = km.recipes.batches(x, np.zeros(4), 4)
    x += 1
    [(x_batch, _)] = dataset.as_numpy_iterator()
    assert (x_batch == 1).all()


@pytest.mark.parametrize(
    ("row_count", "expected_size"), [(7, 7), (900, 100), (10_000, 200), (10**6, 500)]
)
def test_batch_size_follows_row_count(row_count, expected_size):
    assert input_pipeline.select_batch_size(row_count, (100, 500)) == expected_size


def test_sample_is_bounded_and_uniform_over_sorted_batches(monkeypatch):
    monkeypatch.setattr(input_pipeline, "SAMPLE_VALUE_COUNT", 4000)
    batches = [(np.full((100, 2), i), np.full(100, i)) for i in range(200)]
    x, y, _ = input_pipeline.sample_batches(batches, steps=None)
    assert 900 < len(x) <= 2000
    assert (x[:, 0] == y).all()
    assert y.mean() == pytest.approx(100, abs=8)


def test_sample_of_infinite_generator_loses_no_batch(monkeypatch):
    monkeypatch.setattr(input_pipeline, "SAMPLE_VALUE_COUNT", 25)
    generator = ((np.full((10, 1), i), np.zeros(10)) for i in range(10**9))
    x, _, batches = input_pipeline.sample_batches(generator, steps=None)
    assert len(x) == 30
    assert [next(batches)[0][0, 0] for _ in range(5)] == [0, 1, 2, 3, 4]
