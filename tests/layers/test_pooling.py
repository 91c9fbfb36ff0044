import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    compute_oracle_max,
    make_normal_array,
    parametrize_index_sets,
    to_numpy,
)

import keras_maxout as km

INPUT_ROW = [1, 5, 3, 2, 0, 9]


@pytest.mark.parametrize(
    ("layer_options", "z", "expected_h"),
    [
        ({"pieces": 2}, INPUT_ROW, [2, 5, 9]),
        ({"index_sets": km.IndexSets.contiguous(3, 2)}, INPUT_ROW, [5, 3, 9]),
        ({}, [1, 5, 3, 2], [3, 5]),
        ({"index_sets": [[0, 1, 2], [3]]}, [1, 4, 2, -3], [4, -3]),
    ],
    ids=["addons", "contiguous", "max-feature-map", "background"],
)
def test_pooling_matches_known_values(layer_options, z, expected_h):
    h = km.MaxoutPooling(**layer_options)(np.array([z]))
    assert to_numpy(h).tolist() == [expected_h]


def test_output_width_is_static_with_dynamic_dimensions():
    x = keras.Input((None, 6))
    h = km.MaxoutPooling(pieces=2)(x)
    assert h.shape == (None, None, 3)
    model = keras.Model(x, keras.layers.Dense(2)(h))
    for timestep_count in (4, 7, 1):
        outputs = model.predict(
            make_normal_array(timestep_count, timestep_count, 6), verbose=0
        )
        assert outputs.shape[1:] == (timestep_count, 2)


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    "input_shape", [(2, 6), (2, 6, 3), (2, 6, 5, 9), (2, 6, 1, 2, 3)]
)
def test_pooling_supports_ranks_2_to_5_with_channels_first_or_last(input_shape, axis):
    z = make_normal_array(*input_shape)
    index_sets = km.IndexSets.strided(input_shape[axis] // 3, 3)
    h = km.MaxoutPooling(pieces=3, axis=axis)(z)
    assert_close(h, compute_oracle_max(z, index_sets, axis), tolerance=0)


@parametrize_index_sets
def test_pooling_supports_axis_between_dynamic_dimensions(index_sets):
    layer = km.MaxoutPooling(index_sets=index_sets, axis=2)
    model = keras.Sequential([keras.Input((None, index_sets.width, None)), layer])
    for dimension_size in (2, 3, 5):
        z = make_normal_array(
            dimension_size, dimension_size + 1, index_sets.width, dimension_size
        )
        expected = compute_oracle_max(z, index_sets, axis=2)
        assert_close(model.predict(z, verbose=0), expected, tolerance=0)


def test_pooling_supports_inner_axis():
    z = make_normal_array(2, 6, 5)
    expected = z.reshape(2, 3, 2, 5).max(axis=1)
    assert_close(km.MaxoutPooling(pieces=3, axis=1)(z), expected, tolerance=0)


@pytest.mark.parametrize(
    ("layer_options", "input_shape", "error_pattern"),
    [
        ({"pieces": 4}, (6,), "pieces=4 does not divide the pooled axis of size 6"),
        ({"index_sets": [[0], [1, 6]]}, (6,), r"index_sets\[1\] contains the index 6"),
        ({"axis": 2}, (6,), "`axis` must be an axis after the batch"),
        ({"axis": -2}, (6,), "`axis` must be an axis after the batch"),
        ({"axis": 0}, (6,), "batch axis"),
        ({"axis": 1}, (None, 6), "must be defined and positive"),
        ({"pieces": 2, "index_sets": [[0]]}, (6,), "already determines `pieces`"),
    ],
)
def test_pooling_rejects_invalid_arguments(layer_options, input_shape, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        km.MaxoutPooling(**layer_options)(keras.Input(input_shape))


def test_pooling_rejects_masked_axis():
    masked_inputs = keras.layers.Masking()(keras.Input((4, 6)))
    with pytest.raises(ValueError, match="masked axis"):
        km.MaxoutPooling(axis=1)(masked_inputs)
