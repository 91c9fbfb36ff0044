"""The TensorFlow backend."""

import contextlib
from typing import override

import keras
import tensorflow as tf

from keras_maxout.ops.backend_base import Backend
from keras_maxout.utils.layer_tree import flatten_layers
from keras_maxout.utils.types import Tensor


class TensorFlowBackend(Backend):
    """The TensorFlow backend, which runs eagerly, in a graph, or under XLA."""

    @override
    def is_xla_context(self) -> bool:
        # TensorFlow has no public equivalent. A canary test covers this call.
        return tf.__internal__.get_enclosing_xla_context() is not None

    @override
    def count_replicas(self, model: keras.Model) -> int:
        return model.distribute_strategy.num_replicas_in_sync

    @override
    def prefers_xla(self, model: keras.Model) -> bool:
        return self.count_replicas(model) == 1 and all(
            layer.supports_jit for layer in flatten_layers(model)
        )

    @override
    def can_branch_on_values(self) -> bool:
        return not tf.config.get_visible_devices("GPU")

    @override
    def runs_int32_on_host(self) -> bool:
        # TensorFlow's own GPU kernels keep int32 tensors in host memory; XLA's do not.
        return not self.is_xla_context() and bool(tf.config.get_visible_devices("GPU"))

    @override
    def has_cached_logits(self, probabilities: Tensor) -> bool:
        return hasattr(probabilities, "_keras_logits")

    @override
    def create_eager_scope(self) -> contextlib.AbstractContextManager[object]:
        return tf.init_scope()

    @override
    def get_eager_device(self) -> str | None:
        # TensorFlow itself keeps a copy of a tensor on each device that reads it.
        return "default" if tf.executing_eagerly() else None
