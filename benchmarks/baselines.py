"""Baseline implementations: maxout and the published MLP without this package."""

import functools

import keras
import numpy as np
from keras import layers, ops

MAX_NORM = 1.9365
LEARNING_RATE = 0.01
MOMENTUM = 0.5
INPUT_DROPOUT_RATE = 0.2
HIDDEN_DROPOUT_RATE = 0.5
FEATURE_COUNT = 784
UNITS = 240
PIECES = 5
CLASS_COUNT = 10
KERNEL_SHAPES = [
    (FEATURE_COUNT, UNITS * PIECES),
    (UNITS, UNITS * PIECES),
    (UNITS, CLASS_COUNT),
]


def compute_strided_max(z, pieces):
    """Returns the max over strided sets, as TensorFlow Addons implemented it.

    This is the fastest baseline for regular sets.
    """
    example_shape = (*z.shape[1:-1], pieces, -1)
    if keras.backend.is_keras_tensor(z):
        z = layers.Reshape(example_shape)(z)
    else:
        # Outside a model, PyTorch would construct the layer again in each timed call.
        z = ops.reshape(z, (z.shape[0], *example_shape))
    return ops.max(z, axis=-2)


def compute_strided_argmax(z, pieces):
    grouped_shape = (-1, *z.shape[1:-1], pieces, z.shape[-1] // pieces)
    return ops.argmax(ops.reshape(z, grouped_shape), axis=-2)


def make_padded_gather_max(index_sets):
    """Returns a max function for `index_sets` that pads each with its first index."""
    max_set_size = max(map(len, index_sets))
    padded_index_sets = [
        indices + indices[:1] * (max_set_size - len(indices)) for indices in index_sets
    ]
    index_table = np.array(padded_index_sets, "int32")
    return lambda z: ops.max(ops.take(z, index_table, axis=-1), axis=-1)


def build_keras_mlp(dropout_class=layers.Dropout):
    max_norm = keras.constraints.MaxNorm(MAX_NORM)
    inputs = keras.Input((FEATURE_COUNT,), name="features")
    h = dropout_class(INPUT_DROPOUT_RATE)(inputs)
    for _ in range(2):
        z = layers.Dense(UNITS * PIECES, kernel_constraint=max_norm)(h)
        h = compute_strided_max(z, PIECES)
        h = dropout_class(HIDDEN_DROPOUT_RATE)(h)
    outputs = layers.Dense(CLASS_COUNT, "softmax", kernel_constraint=max_norm)(h)
    return keras.Model(inputs, outputs)


def make_torch_epoch_runner(x, y, batch_size):
    """Returns a function that trains the MLP for one epoch in plain PyTorch."""
    import torch
    from torch.nn import functional

    linear_layers = torch.nn.ModuleList(
        torch.nn.Linear(*shape) for shape in KERNEL_SHAPES
    )
    optimizer = torch.optim.SGD(linear_layers.parameters(), LEARNING_RATE, MOMENTUM)

    def run_epoch():
        for features, labels in _iter_shuffled_batches(x, y, batch_size):
            h = functional.dropout(torch.from_numpy(features), INPUT_DROPOUT_RATE)
            for layer in linear_layers[:-1]:
                h = layer(h).view(batch_size, UNITS, PIECES).max(dim=2).values
                h = functional.dropout(h, HIDDEN_DROPOUT_RATE)
            optimizer.zero_grad()
            logits = linear_layers[-1](h)
            functional.cross_entropy(logits, torch.from_numpy(labels)).backward()
            optimizer.step()
            with torch.no_grad():
                for layer in linear_layers:
                    layer.weight.renorm_(p=2, dim=0, maxnorm=MAX_NORM)

    return run_epoch


def make_jax_epoch_runner(x, y, batch_size):
    """Returns a function that trains the MLP for one epoch in plain JAX."""
    import jax
    import jax.numpy as jnp

    def apply_dropout(key, h, rate):
        keep_mask = jax.random.bernoulli(key, 1 - rate, h.shape)
        return jnp.where(keep_mask, h / (1 - rate), 0)

    def apply_max_norm(kernel):
        return kernel * jnp.minimum(1, MAX_NORM / jnp.linalg.norm(kernel, axis=0))

    def compute_loss(weights, keys, features, labels):
        *hidden_weights, (output_kernel, output_bias) = weights
        h = apply_dropout(keys[0], features, INPUT_DROPOUT_RATE)
        for key, (kernel, bias) in zip(keys[1:], hidden_weights, strict=True):
            h = (h @ kernel + bias).reshape(batch_size, UNITS, PIECES).max(axis=2)
            h = apply_dropout(key, h, HIDDEN_DROPOUT_RATE)
        log_probabilities = jax.nn.log_softmax(h @ output_kernel + output_bias)
        return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()

    def update_velocity(velocity, gradient):
        return MOMENTUM * velocity - LEARNING_RATE * gradient

    @functools.partial(jax.jit, donate_argnums=0)
    def run_step(training_state, features, labels):
        weights, velocities, key = training_state
        key, *dropout_keys = jax.random.split(key, 4)
        gradients = jax.grad(compute_loss)(weights, dropout_keys, features, labels)
        velocities = jax.tree.map(update_velocity, velocities, gradients)
        weights = jax.tree.map(jnp.add, weights, velocities)
        weights = [(apply_max_norm(kernel), bias) for kernel, bias in weights]
        return weights, velocities, key

    key = jax.random.key(0)
    weights = [
        (jax.random.normal(key, shape) / 30, jnp.zeros(shape[1]))
        for shape in KERNEL_SHAPES
    ]
    training_state = weights, jax.tree.map(jnp.zeros_like, weights), key

    def run_epoch():
        nonlocal training_state
        for features, labels in _iter_shuffled_batches(x, y, batch_size):
            training_state = run_step(training_state, features, labels)
        jax.block_until_ready(training_state)

    return run_epoch


def make_thinc_epoch_runner(x, y, batch_size):
    """Returns a function that trains the MLP for one epoch in thinc."""
    from thinc.api import Dropout, Maxout, Softmax, chain

    first_layer = Maxout(UNITS, FEATURE_COUNT, nP=PIECES)
    second_layer = Maxout(UNITS, UNITS, nP=PIECES)
    output_layer = Softmax(CLASS_COUNT, UNITS)
    model = chain(
        Dropout(INPUT_DROPOUT_RATE),
        first_layer,
        Dropout(HIDDEN_DROPOUT_RATE),
        second_layer,
        Dropout(HIDDEN_DROPOUT_RATE),
        output_layer,
    )
    model.initialize()
    velocities = {
        (layer, parameter_name): np.zeros_like(layer.get_param(parameter_name))
        for layer in (first_layer, second_layer, output_layer)
        for parameter_name in ("W", "b")
    }

    # thinc's SGD has neither momentum nor max-norm.
    def update_weights():
        for (layer, parameter_name), velocity in velocities.items():
            weight = layer.get_param(parameter_name)
            gradient = layer.get_grad(parameter_name)
            velocity *= MOMENTUM
            velocity -= gradient
            weight += velocity
            gradient.fill(0)
            if parameter_name == "W":
                norms = np.sqrt(np.einsum("...i,...i", weight, weight))[..., None]
                weight *= MAX_NORM / np.maximum(norms, MAX_NORM)

    def run_epoch():
        one_hot_y = np.eye(CLASS_COUNT, dtype="float32")[y]
        for features, targets in _iter_shuffled_batches(x, one_hot_y, batch_size):
            probabilities, backpropagate = model.begin_update(features)
            backpropagate((probabilities - targets) * (LEARNING_RATE / batch_size))
            update_weights()

    return run_epoch


def _iter_shuffled_batches(x, y, batch_size):
    for batch_indices in np.random.permutation(len(x)).reshape(-1, batch_size):
        yield x[batch_indices], y[batch_indices]
