"""Label validation in `Dataset.from_arrays`, which every reader calls."""

import numpy as np
import pytest

import keras_maxout as km

RANDOM_GENERATOR = np.random.default_rng(0)


def infer_classes(labels):
    x = np.zeros((len(labels), 1))
    return km.Dataset.from_arrays(x, labels, x, labels).classes


@pytest.mark.parametrize(
    "labels",
    [
        ["cat", "dog", "NA"],
        ["B", "M", "NA"],
        ["cat", "dog", "?"],
        ["cat", "dog", ""],
        ["True", "False", "None"],
        np.array([0, 1, np.nan]).astype(str),
    ],
)
def test_missing_value_marker_is_rejected(labels):
    with pytest.raises(ValueError, match="in row 2, which is not a valid label"):
        infer_classes(labels)


def test_nan_among_string_labels_is_rejected():
    with pytest.raises(ValueError, match="nan in row 2"):
        infer_classes(["cat", "dog", np.nan])


@pytest.mark.parametrize(
    "classes",
    [
        ("AS", "EU", "NA"),
        ("!", "?", "a"),
        ("Insomnia", "None"),
        ("A", "a", "b"),
        ("1", "2", "3+"),
        ("0", "1", "A", "B"),
    ],
)
def test_valid_class_similar_to_missing_value_or_other_class_is_accepted(classes):
    assert infer_classes(list(classes) * 10) == classes


def test_labels_differing_only_in_case_are_rejected():
    with pytest.raises(ValueError, match="'Cat' and 'cat', which differ only in"):
        infer_classes(["cat", "Cat", "dog"])


@pytest.mark.parametrize(
    "regression_target",
    [
        RANDOM_GENERATOR.normal(150, 50, 442).astype(int),
        RANDOM_GENERATOR.integers(18, 90, 5000),
        RANDOM_GENERATOR.lognormal(2, 1, 1000).astype(int),
        np.r_[0:308, RANDOM_GENERATOR.integers(308, size=1000)],
    ],
    ids=["normal", "ages", "counts", "zero_based_range"],
)
def test_integer_regression_target_is_rejected_unless_labels_are_strings(
    regression_target,
):
    with pytest.raises(ValueError, match="like a regression target"):
        infer_classes(regression_target)
    string_labels = [f"c{value}" for value in regression_target]
    assert len(infer_classes(string_labels)) == len(set(regression_target))


@pytest.mark.parametrize(
    "labels",
    [
        RANDOM_GENERATOR.integers(1000, size=30_000),
        np.repeat(np.arange(40), 2),
        np.repeat(np.arange(1, 51), np.arange(1, 51) ** 2 // 40 + 1),
        RANDOM_GENERATOR.integers(ord("A"), ord("Z") + 1, 1000),
        RANDOM_GENERATOR.choice(np.arange(10, 9000, 110), 5000),
    ],
    ids=["1,000 classes", "few-shot", "long tail", "character codes", "product codes"],
)
def test_many_integer_classes_are_accepted(labels):
    assert infer_classes(labels) == tuple(np.unique(labels))
