"""A callback that adds piece usage to the logs of `fit`."""

from collections.abc import Iterator
from typing import Any, override

import keras

from keras_maxout.inspection.batching import DEFAULT_BATCH_SIZE, InputData
from keras_maxout.inspection.usage import piece_usage
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.validation import validate_int


class PieceUsageLogger(keras.callbacks.Callback):
    """Logs the number of dead pieces and linear units per layer after each epoch.

    The log keys are `<layer>/dead_pieces` and `<layer>/linear_units`. List this
    callback before those that read the logs, such as `TensorBoard`.

    Args:
        x: The inputs to count wins on, in any format that `piece_usage` accepts except
            an iterator.
        batch_size: The number of rows per batch, if `x` consists of arrays.

    Raises:
        TypeError: If `x` is an iterator, or `batch_size` is not an integer.
        ValueError: If `batch_size` is less than 1.
    """

    def __init__(self, x: InputData, batch_size: int = DEFAULT_BATCH_SIZE) -> None:
        super().__init__()
        if isinstance(x, Iterator):
            raise TypeError(
                "`x` must not be an iterator or generator, because it is read after "
                f"every epoch. {format_received(x=x)}"
            )
        self.x = x
        self.batch_size = validate_int("batch_size", batch_size)

    @override
    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        usage_by_layer_name = piece_usage(self.model, self.x, self.batch_size)
        for layer_name, layer_usage in usage_by_layer_name.items():
            logs[f"{layer_name}/dead_pieces"] = len(layer_usage.dead_pieces)
            logs[f"{layer_name}/linear_units"] = len(layer_usage.linear_units)
