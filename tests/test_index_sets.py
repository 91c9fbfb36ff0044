import copy
import json
import pickle

import numpy as np
import pytest
from helpers import draw_index_sets
from hypothesis import given
from scipy import sparse

from keras_maxout import IndexSets


def test_constructors_match_their_formulas():
    assert list(IndexSets.strided(2, 3)) == [(0, 2, 4), (1, 3, 5)]
    assert list(IndexSets.contiguous(2, 3)) == [(0, 1, 2), (3, 4, 5)]
    assert list(IndexSets.sliding(3, 3, 2)) == [(0, 1, 2), (2, 3, 4), (4, 5, 6)]
    assert IndexSets.sliding(2, 2, 5).width == 7


def test_equality_ignores_container_type_order_and_duplicates():
    mixed_type_index_sets = IndexSets(
        [[2, 0, 2], (1,), range(3, 5), {6, 5}, np.array([9, 7], "u1")]
    )
    list_index_sets = IndexSets([[0, 2], [1], [3, 4], [5, 6], [7, 9]])
    assert mixed_type_index_sets == list_index_sets
    assert hash(mixed_type_index_sets) == hash(list_index_sets)
    assert (len(mixed_type_index_sets), mixed_type_index_sets.width) == (5, 10)
    assert IndexSets([[0], [1]]) != IndexSets([[1], [0]])
    assert IndexSets([[0, 1], [2]]) != IndexSets([[0], [1, 2]])


@pytest.mark.parametrize(
    ("index_sets", "expected_layout"),
    [
        (np.array([[0, 2], [1, 3]]), "strided"),
        ([[0, 1], [2, 3]], "contiguous"),
        ([[0, 1], [1, 2]], "sliding"),
        ([[1, 3], [0, 2]], "irregular"),
        ([[0, 2], [1, 4]], "irregular"),
        ([[0, 3], [1, 4]], "irregular"),
    ],
)
def test_layout_is_detected_from_indices(index_sets, expected_layout):
    assert IndexSets(index_sets).layout == expected_layout


def test_index_sets_are_immutable():
    source_array = np.array([[0, 1], [2, 3]], "int32")
    index_sets = IndexSets(source_array)
    source_array[0, 0] = 3
    assert index_sets[0] == (0, 1)
    with pytest.raises(ValueError, match="read-only"):
        index_sets.indices[0] = 1
    with pytest.raises(AttributeError):
        index_sets.width = 9


@pytest.mark.parametrize(
    ("units", "pieces", "width"), [(20, 3, 50), (10, 2, 5), (1, 4, 4), (2, 1, 1000)]
)
def test_random_sets_are_distinct_seeded_and_have_requested_width(units, pieces, width):
    index_sets = IndexSets.random(units, pieces, width)
    assert (len(set(index_sets)), index_sets.width) == (units, width)
    assert {len(set(index_set)) for index_set in index_sets} == {pieces}
    assert index_sets == IndexSets(list(index_sets))
    assert index_sets == IndexSets.random(units, pieces, width, seed=0)
    if units > 1:
        assert index_sets != IndexSets.random(units, pieces, width, seed=1)


@given(draw_index_sets())
def test_index_sets_round_trip_through_json_pickle_and_copy(index_sets):
    loaded_index_sets = IndexSets.from_config(
        json.loads(json.dumps(index_sets.get_config()))
    )
    assert list(loaded_index_sets) == list(index_sets)
    assert (
        pickle.loads(pickle.dumps(index_sets))
        == copy.deepcopy(index_sets)
        == index_sets
    )


def test_config_of_regular_layout_has_constant_size():
    assert len(json.dumps(IndexSets.sliding(100_000, 5, 2).get_config())) < 80


def test_gather_plan_does_not_pad_small_sets_to_large_set():
    small_index_sets = [[index, index + 1] for index in range(5000)]
    index_sets = IndexSets([range(5000), *small_index_sets])
    padded_index_count = sum(
        index_table.size for index_table in index_sets.gather_plan.index_tables
    )
    assert padded_index_count <= 1.5 * 15_000


@pytest.mark.parametrize(
    ("index_sets", "error_type", "expected_message"),
    [
        ([], ValueError, "`index_sets` is empty"),
        ([[0], []], ValueError, r"index_sets\[1\] is empty"),
        ([[0, 1], [2], [1, 0, 0]], ValueError, r"\[2\] equals index_sets\[0\]"),
        ([[0], [1, -3]], ValueError, r"\[1\] contains the negative index -3"),
        ([[0, 1.5]], TypeError, r"\[0\] contains the non-integer 1.5"),
        ([[1, True]], TypeError, r"\[0\] contains the non-integer True"),
        (np.array([[True, False]]), TypeError, r"\[0\] contains the non-integer True"),
        ([0, 1], TypeError, r"\[0\] must be a collection"),
        ([[[0]]], TypeError, r"\[0\] contains the non-integer \[0\]"),
        ("01", TypeError, "must be a list"),
        ({(0,), (1,)}, TypeError, "must be a list"),
        ([[2**24]], ValueError, r"limit of 2\*\*24"),
        ([range(10**30)], ValueError, r"limit of 2\*\*24"),
    ],
)
def test_constructor_rejects_invalid_sets(index_sets, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        IndexSets(index_sets)


@pytest.mark.parametrize(
    ("constructor_name", "arguments", "expected_message"),
    [
        ("strided", (0, 2), "`units` must be at least 1"),
        ("contiguous", (2, 2.0), "`pieces` must be an integer"),
        ("sliding", (2, 2, 0), "`stride` must be at least 1"),
        ("strided", (10**9, 10**9), r"limit of 2\*\*24"),
        ("sliding", (10**6, 10**6, 1), r"limit of 2\*\*26"),
        ("random", (11, 2, 5), "fewer than 11 distinct sets"),
        ("random", (1, 6, 5), "fewer than 1 distinct sets"),
    ],
)
def test_regular_constructors_reject_invalid_arguments(
    constructor_name, arguments, expected_message
):
    with pytest.raises((ValueError, TypeError), match=expected_message):
        getattr(IndexSets, constructor_name)(*arguments)


@pytest.mark.parametrize(
    "groups", [["b", "a", "b"], np.array([10, 9, 10]), [(1, 0), (0, 5), (1, 0)]]
)
def test_from_groups_orders_units_by_sorted_label(groups):
    assert list(IndexSets.from_groups(groups)) == [(1,), (0, 2)]


@pytest.mark.parametrize(
    ("groups", "expected_message"),
    [
        ([], "is empty"),
        ([1.0, np.nan], r"groups\[1\] is missing"),
        (["a", None], r"groups\[1\] is missing"),
        (["a", 1], "of one type"),
        ([[0, 1], [2]], "a label for each column"),
        (np.eye(2), "a label for each column"),
        ("bab", "a label for each column"),
        ({"a": [0]}, "a label for each column"),
        (3, "a label for each column"),
        (range(2**24 + 1), "above the limit"),
    ],
)
def test_from_groups_rejects_invalid_groups(groups, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        IndexSets.from_groups(groups)


@pytest.mark.parametrize(
    "matrix_type",
    [list, np.bool_, np.float32, np.matrix, sparse.csc_matrix, sparse.coo_array],
)
@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_from_mask_accepts_dense_and_sparse_matrices(matrix_type):
    mask = matrix_type([[0, 1, 1, 0], [1, 0, 0, 0], [1, 1, 1, 0]])
    assert list(IndexSets.from_mask(mask)) == [(1, 2), (0,), (0, 1, 2)]


def test_from_mask_ignores_explicit_sparse_zero():
    mask = sparse.csr_array(([1, 0, 1], [0, 1, 2], [0, 3]))
    assert list(IndexSets.from_mask(mask)) == [(0, 2)]


@pytest.mark.parametrize(
    ("mask", "expected_message"),
    [
        ([[0, 2]], "only booleans or 0 and 1"),
        ([[np.nan, 1]], "only booleans or 0 and 1"),
        ([["1"]], "only booleans or 0 and 1"),
        (sparse.coo_array(([1, 1], ([0, 0], [0, 0]))), "only booleans or 0 and 1"),
        ([1, 0], "a row for each unit"),
        ([[1], [0, 1]], "a row for each unit"),
        ([[1, 0], [0, 0]], r"\[1\] is empty"),
        ([[1, 0], [1, 0]], r"\[1\] equals index_sets\[0\]"),
    ],
)
def test_from_mask_rejects_invalid_mask(mask, expected_message):
    with pytest.raises(ValueError, match=expected_message) as exception_info:
        IndexSets.from_mask(mask)
    assert "from_mask" not in str(exception_info.value)


@pytest.mark.parametrize(
    "mask",
    [
        np.array([[True, True, True], [False, False, True]]),
        [[1, 1, 0], [0, 1, 1]],
        np.eye(3),
        sparse.eye(3),
    ],
)
def test_constructor_error_for_mask_suggests_from_mask(mask):
    with pytest.raises((TypeError, ValueError), match=r"IndexSets\.from_mask"):
        IndexSets(mask)


@pytest.mark.parametrize(
    "mask", [np.array([[1, 1, 0, 0], [1, 1, 1, 1]]), [[1, 0, 1]], [[0, 1], [1, 1]]]
)
def test_constructor_rejects_binary_rows_with_duplicates(mask):
    with pytest.raises(ValueError, match="from_mask"):
        IndexSets(mask)
    assert list(IndexSets([[0, 1, 1], [1]])) == [(0, 1), (1,)]
