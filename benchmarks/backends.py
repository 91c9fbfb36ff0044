"""Compiling and differentiating a function with each backend's own API."""

import keras

BACKEND = keras.backend.backend()


def compile_step(function, arguments, with_gradients=False, use_xla=True):
    """Returns a function without arguments that computes `function(*arguments)`.

    The returned function blocks until the result is ready.

    Args:
        function: Maps tensors to a tensor. PyTorch runs it eagerly.
        arguments: The arrays to pass to `function`.
        with_gradients: Whether to also compute the gradient for each argument.
        use_xla: Whether TensorFlow compiles with XLA. The other backends ignore it.
    """
    tensors = [keras.ops.convert_to_tensor(argument) for argument in arguments]
    if BACKEND == "jax":
        return _compile_jax_step(function, tensors, with_gradients)
    if BACKEND == "tensorflow":
        return _compile_tensorflow_step(function, tensors, with_gradients, use_xla)
    return _make_torch_step(function, tensors, with_gradients)


def _compile_jax_step(function, tensors, with_gradients):
    import jax

    def compute_output_and_gradients(*inputs):
        output, compute_vjp = jax.vjp(function, *inputs)
        return output, compute_vjp(output)

    compiled_step = jax.jit(
        compute_output_and_gradients if with_gradients else function
    )
    return lambda: jax.block_until_ready(compiled_step(*tensors))


def _compile_tensorflow_step(function, tensors, with_gradients, use_xla):
    import tensorflow as tf

    def compute_output_and_gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = function(*inputs)
        gradients = tape.gradient(output, inputs, output_gradients=output)
        return output, [tf.convert_to_tensor(gradient) for gradient in gradients]

    compiled_step = tf.function(
        compute_output_and_gradients if with_gradients else function,
        jit_compile=use_xla,
    )
    return lambda: compiled_step(*tensors)


def _make_torch_step(function, tensors, with_gradients):
    import torch

    def run_step():
        with torch.set_grad_enabled(with_gradients):
            output = function(
                *(tensor.requires_grad_(with_gradients) for tensor in tensors)
            )
        if with_gradients:
            output = torch.autograd.grad(output, tensors, grad_outputs=output)
        if tensors[0].is_cuda:
            torch.cuda.synchronize()
        return output

    return run_step
