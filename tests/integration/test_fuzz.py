"""Corrupt files and configs raise a clear error or load, in bounded memory."""

import contextlib
import gzip
import io
import struct
import tracemalloc

import numpy as np
import pytest
from helpers import tensorflow_only
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_maxout as km
from keras_maxout.datasets.idx_reader import read_idx

# These tests are backend-independent, so they run on one backend only.
pytestmark = tensorflow_only
MAX_PEAK_BYTES = 50e6
# The deadline is far above the normal run time, so it detects only a hang.
FUZZ_SETTINGS = settings(max_examples=300, deadline=20_000)
SIZE_STRATEGY = st.integers(-2, 6) | st.sampled_from(
    [2**24 + 1, 2**31 - 1, 2**32 - 1, 10**30]
)
# Pairs of an offset and the byte to write there.
MUTATIONS_STRATEGY = st.lists(
    st.tuples(st.integers(0, 9999), st.integers(0, 255)), max_size=4
)
JSON_STRATEGY = st.recursive(
    SIZE_STRATEGY | st.none() | st.booleans() | st.floats() | st.text(max_size=3),
    lambda child_strategy: (
        st.lists(child_strategy, max_size=4)
        | st.dictionaries(st.text(), child_strategy)
    ),
    max_leaves=8,
)


@contextlib.contextmanager
def assert_bounded_memory():
    tracemalloc.start()
    try:
        yield
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < MAX_PEAK_BYTES


def corrupt_bytes(file_bytes, mutations):
    file_bytes = bytearray(file_bytes)
    for offset, byte_value in mutations:
        file_bytes[offset % len(file_bytes)] = byte_value
    return bytes(file_bytes)


@pytest.fixture(scope="module")
def corrupt_file_path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "data"


@FUZZ_SETTINGS
@given(
    st.lists(st.integers(0, 3), max_size=3),
    MUTATIONS_STRATEGY,
    st.booleans(),
    MUTATIONS_STRATEGY,
)
def test_read_idx_loads_or_rejects_corrupt_file(
    corrupt_file_path, shape, mutations, use_gzip, gzip_mutations
):
    idx_header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
    file_bytes = corrupt_bytes(idx_header + bytes(int(np.prod(shape))), mutations)
    compressed_bytes = corrupt_bytes(gzip.compress(file_bytes, mtime=0), gzip_mutations)
    corrupt_file_path.write_bytes(compressed_bytes if use_gzip else file_bytes)
    with assert_bounded_memory():
        try:
            assert file_bytes.endswith(read_idx(corrupt_file_path).tobytes())
        except ValueError as error:
            assert str(corrupt_file_path) in str(error)


@pytest.mark.slow
@FUZZ_SETTINGS
@given(MUTATIONS_STRATEGY, st.sampled_from([np.savez, np.savez_compressed]))
def test_load_data_loads_or_rejects_corrupt_npz(corrupt_file_path, mutations, save_npz):
    x = np.arange(8).reshape(4, 2)
    y = np.arange(4)
    npz_buffer = io.BytesIO()
    save_npz(npz_buffer, x_train=x, y_train=y, x_test=x, y_test=y)
    npz_path = corrupt_file_path.with_suffix(".npz")
    npz_path.write_bytes(corrupt_bytes(npz_buffer.getvalue(), mutations))
    with assert_bounded_memory():
        try:
            assert km.load_data(npz_path).x_train.tolist() == x.tolist()
        except ValueError as error:
            assert mutations
            assert str(npz_path) in str(error)


@pytest.mark.slow
@FUZZ_SETTINGS
@given(
    JSON_STRATEGY
    | st.fixed_dictionaries(
        {"layout": st.sampled_from(["strided", "contiguous", "sliding"])},
        optional=dict.fromkeys(
            ["units", "pieces", "stride"], SIZE_STRATEGY | JSON_STRATEGY
        ),
    )
    | st.fixed_dictionaries(
        {
            "layout": st.just("irregular"),
            "index_sets": (
                st.lists(st.lists(SIZE_STRATEGY | JSON_STRATEGY)) | JSON_STRATEGY
            ),
        }
    )
)
def test_index_sets_from_config_loads_or_rejects_random_config(config):
    with assert_bounded_memory():
        try:
            index_sets = km.IndexSets.from_config(config)
        except (TypeError, ValueError) as error:
            assert "Received: " in str(error)
        else:
            assert km.IndexSets(list(index_sets)) == index_sets
