"""The class of the models that `maxout_mlp` returns."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, Self, override

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_maxout.export import ExportableModel
from keras_maxout.layers.training_marker import TrainingConfig, TrainingMarker
from keras_maxout.models import input_pipeline, losses
from keras_maxout.models.adversarial_loss import AdversarialLoss
from keras_maxout.models.class_margin import estimate_class_margin
from keras_maxout.models.fit_callback import FitCallback, has_batch_hooks
from keras_maxout.models.fit_data import prepare_fit_data
from keras_maxout.models.optimizers import create_optimizer
from keras_maxout.models.presets import PAPER
from keras_maxout.models.receptive_fields import (
    apply_receptive_fields,
    find_focused_layer,
)
from keras_maxout.ops import backend
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.layer_tree import find_layer
from keras_maxout.utils.sampling import sample_row_indices
from keras_maxout.utils.types import LossLike, Nested, Tensor
from keras_maxout.utils.validation import is_auto

MAX_STEPS_PER_EXECUTION = 50
_STEP_FUNCTION_NAMES = ("train_function", "test_function", "predict_function")


def _add_label_check(method: Callable[..., Nested]) -> Callable[..., Nested]:
    @functools.wraps(method)
    def run_and_check(model: Functional, *args: Any, **kwargs: Any) -> Nested:
        results = method(model, *args, **kwargs)
        model.raise_for_invalid_labels()
        return results

    return run_and_check


@keras.saving.register_keras_serializable(package="keras_maxout")
class Functional(ExportableModel):
    """A functional model whose `compile` and `fit` apply the settings of a preset.

    The class must keep this name: weights files name a nested model after its class.
    It must not override `__init__` or `call`, or `prune` could not copy it.

    Attributes:
        classifier_defaults: The arguments of `maxout_mlp` that took a classifier's
            default although the outputs are not probabilities. They are not saved.
    """

    classifier_defaults: tuple[str, ...] = ()
    _training_config: TrainingConfig | None = None
    _adversarial_loss: AdversarialLoss | None = None

    @override
    def compile(
        self,
        optimizer: keras.Optimizer | str | None = "auto",
        loss: LossLike | None = "auto",
        loss_weights: Nested = None,
        metrics: Nested = "auto",
        weighted_metrics: Nested = None,
        run_eagerly: bool = False,
        steps_per_execution: int | str = "auto",
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
    ) -> None:
        """Configures the model for training. Each argument also takes Keras's values.

        With the preset `"paper"` and a `loss` other than `"auto"`, `compile` and `fit`
        have Keras's defaults throughout.

        Args:
            optimizer: `"auto"` is the preset's AdamW, with a warm-up and a cosine decay
                over the `epochs` of each `fit` call.
            loss: `"auto"` is the cross-entropy for a softmax (of class indices or
                one-hot rows) or a sigmoid, and the squared error for one linear output.
            loss_weights: As in Keras.
            metrics: `"auto"` is the accuracy or the absolute error if `loss` is
                `"auto"`, and otherwise no metric.
            weighted_metrics: As in Keras.
            run_eagerly: As in Keras.
            steps_per_execution: With `"auto"`, `fit` runs up to 50 steps at a time
                under XLA, unless a callback has batch hooks.
            jit_compile: If `loss` is `"auto"` too, `"auto"` also enables XLA for
                TensorFlow on a CPU.
            auto_scale_loss: As in Keras.
        """
        arguments = {
            "loss": loss,
            "metrics": metrics,
            "steps_per_execution": steps_per_execution,
            "jit_compile": jit_compile,
        }
        auto_names = [name for name, value in arguments.items() if is_auto(value)]
        marker = find_layer(self, TrainingMarker)
        config = marker.training_config if marker else None
        auto_metrics = None
        if is_auto(loss):
            loss, metric = losses.select_loss_and_metric(self.layers[-1])
            auto_metrics = [metric]
            config = config or PAPER
            if is_auto(jit_compile) and not run_eagerly and backend.prefers_xla(self):
                jit_compile = True
        self.validate_loss(loss)
        if is_auto(optimizer):
            optimizer = create_optimizer(self, config) if config else "rmsprop"
        super().compile(
            optimizer,
            loss,
            loss_weights,
            auto_metrics if is_auto(metrics) else metrics,
            weighted_metrics,
            run_eagerly,
            1 if is_auto(steps_per_execution) else steps_per_execution,
            jit_compile,
            auto_scale_loss,
        )
        self._auto_argument_names = frozenset(auto_names)
        self._training_config = config
        self._step_function_cache = _StepFunctionCache()
        if marker and marker.training_config.attack:
            network = keras.Model(marker.output, self.output)
            rows_per_attack = marker.training_config.rows_per_attack
            self._adversarial_loss = AdversarialLoss(self, network, rows_per_attack)
            marker.training_hook = self._adversarial_loss.record_inputs

    @override
    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        if config:
            config.update(dict.fromkeys(self._auto_argument_names, "auto"))
        return config

    @override
    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Keras's implementation only warns if a subclass overrides `compile`, which
        # would load the model uncompiled and without its optimizer state.
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer:
            self.optimizer.build(self.trainable_variables)

    @override
    def get_config(self) -> dict[str, Any]:
        # Keras omits the policy, on which the optimizer's loss scaling depends.
        return {**super().get_config(), "dtype_policy": self.dtype_policy.name}

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        dtype_policy = config.pop("dtype_policy", keras.config.dtype_policy())
        model = super().from_config(config, custom_objects)
        model.dtype_policy = dtype_policy
        return model

    def adapt(self, x: ArrayLike, y: ArrayLike) -> None:
        """Adapts the preset's preprocessing, and scales its adversarial perturbation.

        The first `fit` calls this. Call it yourself before any other way of training,
        or to adapt to other data. The first call also gives the units of an image
        preset their receptive fields.

        Args:
            x: The training examples.
            y: Their targets.
        """
        marker = find_layer(self, TrainingMarker)
        if marker is None:
            return
        config = marker.training_config
        x = input_pipeline.convert_to_array(x)
        y = input_pipeline.convert_to_array(y)
        if len(x) != len(y):
            raise ValueError(
                "`x` and `y` must have the same number of rows. "
                + format_received(x_shape=x.shape, y_shape=y.shape)
            )
        row_indices = sample_row_indices(len(x))

        def compute_sample(tensor: keras.KerasTensor) -> np.ndarray:
            return ops.convert_to_numpy(keras.Model(self.input, tensor)(x[row_indices]))

        if config.adapted_layer_name:
            layer = self.get_layer(config.adapted_layer_name)
            layer.adapt(x if layer is self.layers[1] else compute_sample(layer.input))
        features = compute_sample(marker.output)
        focused_layer = find_focused_layer(self, config)
        if focused_layer and not marker.epsilon.is_assigned():
            apply_receptive_fields(focused_layer, features, config.image_shape)
        class_margin = 0.0
        # A regression target has no classes, and so gets no perturbation.
        is_regressor = self.compiled and losses.is_regression_loss(self.loss)
        if config.attack and not is_regressor:
            labels = input_pipeline.convert_to_labels(y[row_indices])
            class_margin = estimate_class_margin(features, labels)
        marker.epsilon.assign(config.attack * class_margin)

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:  # noqa: D102
        if not self.compiled:
            return super().fit(*args, **kwargs)
        bound_arguments = inspect.signature(super().fit).bind(*args, **kwargs)
        bound_arguments.apply_defaults()
        arguments = bound_arguments.arguments
        config = self._training_config
        callbacks = arguments["callbacks"] or []
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = callbacks.callbacks
        callbacks = keras.tree.flatten(callbacks)
        fit_callback = FitCallback(config.distortion_layer_name if config else None)
        arguments["callbacks"] = [fit_callback, *callbacks]
        if not self.classes and losses.is_crossentropy_loss(self.loss):
            self.classes = tuple(range(max(self.output_shape[-1], 2)))
        if config is None:
            return super().fit(**arguments)

        marker = find_layer(self, TrainingMarker)
        should_adapt = marker is not None and not marker.epsilon.is_assigned()
        prepare_fit_data(self, arguments, config, should_adapt)
        step_count = self.steps_per_execution
        is_step_count_auto = "steps_per_execution" in self._auto_argument_names
        is_xla = self.jit_compile and keras.backend.backend() != "torch"
        if is_step_count_auto and is_xla and not any(map(has_batch_hooks, callbacks)):
            # Keras would exceed a step limit that is not a multiple of `step_count`.
            step_count = math.gcd(
                MAX_STEPS_PER_EXECUTION,
                arguments.get("steps_per_epoch") or 0,
                arguments["validation_steps"] or 0,
            )
        with self._use_steps_per_execution(step_count):
            return super().fit(**arguments)

    evaluate = _add_label_check(keras.Model.evaluate)
    train_on_batch = _add_label_check(keras.Model.train_on_batch)
    test_on_batch = _add_label_check(keras.Model.test_on_batch)

    @override
    def compute_loss(
        self,
        x: Nested = None,
        y: Nested = None,
        y_pred: Nested = None,
        sample_weight: Nested = None,
        training: bool = True,
    ) -> Tensor:
        class_count = self.output_shape[-1]
        is_valid_batch = None
        # Without XLA, the backend checks the labels of a model that has no preset.
        should_check = self._training_config or self.jit_compile
        if should_check and losses.has_class_indices(self.loss, y, class_count):
            is_valid = losses.is_valid_label(y, class_count)
            y = ops.where(is_valid, y, ops.zeros_like(y))
            is_valid_batch = ops.all(is_valid)
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        marker = find_layer(self, TrainingMarker)
        if training and marker and self._adversarial_loss:
            if not marker.epsilon.is_assigned():
                raise ValueError("Call `fit` or `adapt` before this way of training.")
            epsilon = marker.epsilon.value
            loss = self._adversarial_loss.compute(loss, y, sample_weight, epsilon)
        if is_valid_batch is None:
            return loss
        # XLA cannot raise an error. This loss has no gradient, and no other cause.
        return ops.where(is_valid_batch, loss, -math.inf)

    def raise_for_invalid_labels(self) -> None:
        """Raises `ValueError` if `compute_loss` has seen a label with no output."""
        loss_tracker = self.metrics[0]
        if float(loss_tracker.result()) == -math.inf:
            self.reset_metrics()
            raise ValueError(losses.format_label_requirement(self.output_shape[-1]))

    def validate_loss(self, loss: LossLike | None) -> None:
        """Raises `ValueError` if dropout or max-norm would bias a fit of `loss`."""
        if self.classifier_defaults and losses.is_regression_loss(loss):
            suggested_arguments = ", ".join(
                "max_norm=None" if argument_name == "max_norm" else f"{argument_name}=0"
                for argument_name in self.classifier_defaults
            )
            raise ValueError(
                "The default dropout and max-norm of `maxout_mlp` are for classifiers: "
                "they bias a regressor's outputs and limit its slope. For this loss, "
                f"pass `{suggested_arguments}`, or other values, to `maxout_mlp`."
            )

    @contextlib.contextmanager
    def _use_steps_per_execution(self, step_count: int) -> Iterator[None]:
        """Sets `steps_per_execution` temporarily, since it makes `predict` slower."""
        original_step_count = self.steps_per_execution
        self._step_function_cache.switch(self, step_count)
        try:
            yield
        finally:
            self._step_function_cache.switch(self, original_step_count)


class _StepFunctionCache:
    """Keeps a model's compiled functions for each value of `steps_per_execution`."""

    def __init__(self) -> None:
        self._functions: dict[tuple[str, int], Any] = {}

    def switch(self, model: keras.Model, step_count: int) -> None:
        for name in _STEP_FUNCTION_NAMES:
            self._functions[name, model.steps_per_execution] = getattr(model, name)
            setattr(model, name, self._functions.get((name, step_count)))
        model.steps_per_execution = step_count
