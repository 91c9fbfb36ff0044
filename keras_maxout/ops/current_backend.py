"""Selects the `Backend` for the configured Keras backend, importing no other."""

import keras

from keras_maxout.ops.backend_base import Backend


def _create_backend(backend_name: str) -> Backend:
    if backend_name == "tensorflow":
        from keras_maxout.ops.backend_tensorflow import TensorFlowBackend

        return TensorFlowBackend()
    if backend_name == "jax":
        from keras_maxout.ops.backend_jax import JaxBackend

        return JaxBackend()
    if backend_name == "torch":
        from keras_maxout.ops.backend_torch import TorchBackend

        return TorchBackend()
    return Backend()


backend = _create_backend(keras.backend.backend())
