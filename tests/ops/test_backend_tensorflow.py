import pytest
from helpers import EXECUTION_MODES, tensorflow_only
from keras import ops

from keras_maxout.ops import backend


@tensorflow_only
@pytest.mark.parametrize(
    ("execution_mode", "expected_flag"),
    [("eager", False), ("graph", False), ("compiled", True)],
)
def test_is_xla_context_canary_for_private_tensorflow_api(
    execution_mode, expected_flag
):
    """Fails if `tf.__internal__.get_enclosing_xla_context` moves or changes meaning."""
    xla_context_flags = []

    def record_xla_context(x):
        xla_context_flags.append(backend.is_xla_context())
        return x

    # XLA also compiles a plain `tf.function` that a compiled function calls.
    for function in (record_xla_context, EXECUTION_MODES["graph"](record_xla_context)):
        EXECUTION_MODES[execution_mode](function)(ops.zeros(1))
    assert xla_context_flags == [expected_flag, expected_flag]
