"""The accuracy benchmark holds out each row once, and pairs its runs."""

import argparse
import importlib
from pathlib import Path

import numpy as np
import pytest

import keras_maxout as km


@pytest.fixture
def accuracy(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("accuracy")


def test_folds_partition_training_split(accuracy, blobs):
    folds = [accuracy.select_fold(blobs, index) for index in range(6)]
    assert (np.vstack([fold.x_test for fold in folds]) == blobs.x_train).all()
    assert (np.hstack([fold.y_test for fold in folds]) == blobs.y_train).all()
    for fold in folds:
        assert len(fold.y_train) == 80
        assert set(fold.x_train[:, 0]).isdisjoint(fold.x_test[:, 0])


def test_cross_validation_resumes_and_pairs_folds(
    accuracy, blobs, monkeypatch, tmp_path, capsys
):
    error_counts = [10, 50, 90, 48, 86]

    def run_method(arguments, dataset, seed, fold_index):
        run = {"data": dataset.name, "seed": seed, "fold": fold_index, "seconds": 1}
        run.update(method=arguments.method, settings=arguments.settings, parameters=1)
        return {**run, "errors": error_counts.pop(0)}

    def evaluate(name, folds, compare=None, **settings):
        options = {"method": "quick", "data": "", "seeds": [0], "settings": settings}
        options.update(name=name, folds=folds, compare=compare, log=tmp_path / "log")
        accuracy.evaluate_method(argparse.Namespace(**options))

    monkeypatch.setattr(km, "load_data", lambda _: blobs)
    monkeypatch.setattr(accuracy, "run_method", run_method)
    evaluate("old", [0, 1])
    evaluate("old", [0, 1, 2])
    evaluate("new", [1, 2], compare="old")
    assert "Difference: -3.0 ± 1.0 over 2 pairs" in capsys.readouterr().out
    with pytest.raises(ValueError, match="other settings"):
        evaluate("old", [0], epochs=3)
