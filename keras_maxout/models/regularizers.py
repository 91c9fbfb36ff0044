"""The penalty that lets a network ignore uninformative features."""

from typing import Any, override

import keras
from keras import ops

from keras_maxout.utils.types import Tensor

_SQRT_EPSILON = 1e-12


@keras.saving.register_keras_serializable(package="keras_maxout")
class GroupLasso(keras.Regularizer):
    """Penalizes the L2 norm of each input's row of a kernel, times `strength`."""

    def __init__(self, strength: float) -> None:
        self.strength = strength

    @override
    def __call__(self, kernel: Tensor) -> Tensor:
        row_norms = ops.sqrt(ops.sum(kernel * kernel, axis=1) + _SQRT_EPSILON)
        return self.strength * ops.sum(row_norms)

    @override
    def get_config(self) -> dict[str, Any]:
        return {"strength": self.strength}
