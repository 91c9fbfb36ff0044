"""Adversarial training for any Keras model, through `compile` and `fit`."""

import math
from typing import Any, Self, override

import keras

from keras_maxout.models.adversarial_loss import AdversarialLoss
from keras_maxout.models.functional import Functional
from keras_maxout.utils.types import Nested, Tensor
from keras_maxout.utils.validation import validate_bool, validate_float


@keras.saving.register_keras_serializable(package="keras_maxout")
class Adversarial(keras.Model):
    """Trains `model` on each example and on an adversarial perturbation of it.

    The training loss is the mean of the compiled loss at `x` and at
    `x + epsilon * g / norm(g)`, where `g` is the gradient of that loss with respect to
    the example (Goodfellow and others, arXiv 1412.6572, here with the L2 norm). Sample
    weights apply to both terms. Metrics, `evaluate`, `predict` and every non-trainable
    weight, such as a moving average, depend on `x` only.

    Compile and fit this wrapper. Then save or export `model`, which shares its weights
    and does not depend on the wrapper.

    Args:
        model: Any model. Each floating-point input is perturbed by `epsilon`. Declare
            token ids as integers to exclude them.
        epsilon: The L2 norm of the perturbation, in the scale of the inputs.
        preprocessing: A layer that is applied to the inputs first. Its outputs are
            perturbed, so `epsilon` is in their scale. For inference, apply it before
            `model`.
        hardest_half: Whether to save time by perturbing only the half of each batch
            with the largest `norm(g)`. The adversarial loss of the other half is 0.
        **kwargs: Base model keyword arguments, such as `name`.

    Examples:
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        >>> trainer = Adversarial(model, epsilon=0.1)
        >>> trainer.compile("adam", "mse")
        >>> trainer.count_params() == model.count_params()
        True
    """

    def __init__(
        self,
        model: keras.Model,
        epsilon: float,
        preprocessing: keras.Layer | None = None,
        hardest_half: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.preprocessing = preprocessing
        self.model = model
        self.epsilon = validate_float("epsilon", epsilon, minimum=0, below=math.inf)
        self.hardest_half = validate_bool("hardest_half", hardest_half)
        # The wrapper has no weights of its own. If it were saved unbuilt, it would load
        # without its optimizer state.
        self.built = True
        rows_per_attack = 2 if self.hardest_half else 1
        self._adversarial_loss = AdversarialLoss(self, model, rows_per_attack)

    @override
    def call(self, inputs: Nested, training: bool | None = None) -> Nested:
        if self.preprocessing is not None:
            inputs = self.preprocessing(inputs, training=training)
        if training and self.epsilon:
            self._adversarial_loss.record_inputs(inputs)
        return self.model(inputs, training=training)

    @override
    def compute_loss(
        self,
        x: Nested = None,
        y: Nested = None,
        y_pred: Nested = None,
        sample_weight: Nested = None,
        training: bool = True,
    ) -> Tensor:
        if training and isinstance(self.model, Functional):
            self.model.validate_loss(self.loss)
        clean_loss = super().compute_loss(x, y, y_pred, sample_weight)
        if not training:
            return clean_loss
        return self._adversarial_loss.compute(
            clean_loss, y, sample_weight, self.epsilon
        )

    @override
    def get_config(self) -> dict[str, Any]:
        sublayers = {"model": self.model, "preprocessing": self.preprocessing}
        return {
            **super().get_config(),
            **keras.saving.serialize_keras_object(sublayers),
            "epsilon": self.epsilon,
            "hardest_half": self.hardest_half,
        }

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        sublayer_configs = {
            name: config.get(name) for name in ("model", "preprocessing")
        }
        sublayers = keras.saving.deserialize_keras_object(sublayer_configs)
        return cls(**{**config, **sublayers})
