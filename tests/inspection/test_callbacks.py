import keras
import pytest
from helpers import make_normal_array

import keras_maxout as km


def test_piece_usage_logger_writes_to_tensorboard_and_rejects_iterator(tmp_path):
    model = km.maxout_mlp((1,), (6,), 2, seed=0)
    x = make_normal_array(32, 1)
    model.compile("sgd", "sparse_categorical_crossentropy")
    callbacks = [km.PieceUsageLogger(x), keras.callbacks.TensorBoard(tmp_path)]
    history = model.fit(x, x > 0, epochs=2, callbacks=callbacks, verbose=0).history
    dead_piece_count = len(km.piece_usage(model, x)["maxout_1"].dead_pieces)
    assert history["maxout_1/dead_pieces"][-1] == dead_piece_count > 0
    event_file_bytes = b"".join(
        event_path.read_bytes() for event_path in tmp_path.rglob("events.*")
    )
    assert b"maxout_1/linear_units" in event_file_bytes
    with pytest.raises(TypeError, match="`x` must not be an iterator or generator"):
        km.PieceUsageLogger(iter([x]))
