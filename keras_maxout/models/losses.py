"""Choosing and classifying the `loss` argument of `compile`."""

import keras
from keras import activations, losses, ops

from keras_maxout.utils.types import LossLike, Tensor

_REGRESSION_LOSSES = (
    (losses.Huber, losses.huber),
    (losses.LogCosh, losses.log_cosh),
    (losses.MeanAbsoluteError, losses.mean_absolute_error),
    (losses.MeanAbsolutePercentageError, losses.mean_absolute_percentage_error),
    (losses.MeanSquaredError, losses.mean_squared_error),
    (losses.MeanSquaredLogarithmicError, losses.mean_squared_logarithmic_error),
    (losses.Poisson, losses.poisson),
)
_CROSSENTROPY_LOSSES = (
    (losses.BinaryCrossentropy, losses.binary_crossentropy),
    (losses.BinaryFocalCrossentropy, losses.binary_focal_crossentropy),
    (losses.CategoricalCrossentropy, losses.categorical_crossentropy),
    (losses.CategoricalFocalCrossentropy, losses.categorical_focal_crossentropy),
    (losses.KLDivergence, losses.kl_divergence),
    (losses.SparseCategoricalCrossentropy, losses.sparse_categorical_crossentropy),
)
# Only `compile` accepts these aliases, and selects a variant from the shapes.
_CROSSENTROPY_ALIASES = ("ce", "crossentropy")
_SPARSE_LOSSES = (
    (losses.SparseCategoricalCrossentropy, losses.sparse_categorical_crossentropy),
)


def select_loss_and_metric(output_layer: keras.layers.Dense) -> tuple[str, str]:
    """Returns the loss and the metric that suit the activation of `output_layer`."""
    if output_layer.activation is activations.softmax:
        return "crossentropy", "accuracy"
    if output_layer.activation is activations.sigmoid:
        return "binary_crossentropy", "binary_accuracy"
    if output_layer.activation is activations.linear and output_layer.units == 1:
        return "mean_squared_error", "mean_absolute_error"
    raise ValueError(
        "Pass a `loss` to `compile`. It is chosen automatically only for a softmax, a "
        "sigmoid or one linear output."
    )


def has_class_indices(loss: LossLike | None, y: Tensor, class_count: int) -> bool:
    """Returns whether `loss` reads each value of `y` as the index of an output."""
    if not hasattr(y, "shape") or tuple(y.shape[1:]) not in ((), (1,)):
        return False
    if _is_crossentropy_alias(loss):
        return class_count > 1
    return any(
        getattr(sparse_loss, "ignore_class", None) is None
        for sparse_loss in _select_losses(loss, _SPARSE_LOSSES)
    )


def is_valid_label(y: Tensor, class_count: int) -> Tensor:
    """Returns a mask of the values in `y` that are class indices."""
    y = ops.cast(y, "float32")
    return y == ops.clip(ops.round(y), 0, class_count - 1)


def format_label_requirement(class_count: int) -> str:
    """Returns the error message for a label that is not a class index."""
    return (
        f"Each label must be an integer from 0 to {class_count - 1}, since the model "
        f"has `output_units={class_count}`."
    )


def is_regression_loss(loss: LossLike | None) -> bool:
    """Returns whether `loss`, or one in a structure of losses, is for regression."""
    return bool(_select_losses(loss, _REGRESSION_LOSSES))


def is_crossentropy_loss(loss: LossLike | None) -> bool:
    """Returns whether `loss`, or one in a structure of losses, is a cross-entropy."""
    return bool(_select_losses(loss, _CROSSENTROPY_LOSSES))


def is_probability_loss(loss: LossLike | None) -> bool:
    """Returns whether `loss`, or one in a structure of losses, clips probabilities."""
    crossentropy_losses = _select_losses(loss, _CROSSENTROPY_LOSSES)
    return any(
        not getattr(crossentropy_loss, "from_logits", False)
        for crossentropy_loss in crossentropy_losses
    )


def _select_losses(
    loss: LossLike | None, class_function_pairs: tuple[tuple[type, LossLike], ...]
) -> list[LossLike | None]:
    """Returns the losses in `loss` that match a pair by its class or its function."""
    loss_classes, loss_functions = zip(*class_function_pairs, strict=True)
    selected_losses = []
    for identifier in keras.tree.flatten(loss):
        if _is_crossentropy_alias(identifier):
            identifier = losses.categorical_crossentropy
        resolved_loss = losses.get(identifier)
        if isinstance(resolved_loss, loss_classes) or resolved_loss in loss_functions:
            selected_losses.append(resolved_loss)
    return selected_losses


def _is_crossentropy_alias(identifier: LossLike | None) -> bool:
    return isinstance(identifier, str) and identifier.lower() in _CROSSENTROPY_ALIASES
