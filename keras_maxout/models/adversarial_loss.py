"""The adversarial training loss of `Adversarial` and of the presets."""

import contextlib
import threading
from collections.abc import Iterator

import keras
from keras import ops

from keras_maxout.models.losses import is_probability_loss
from keras_maxout.ops import backend
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.layer_tree import flatten_layers
from keras_maxout.utils.types import Nested, Tensor

# The floating-point inputs of a model, by their index in the flattened inputs.
type FloatInputs = dict[int, Tensor]


class AdversarialLoss:
    """Averages the loss of `trainer` over clean and perturbed inputs of `network`.

    Args:
        trainer: The compiled model.
        network: The part of `trainer` from the perturbed tensors to the outputs.
        rows_per_attack: Only one row in this many is perturbed: those with the largest
            gradient norm. The adversarial loss of the others is 0.
    """

    def __init__(
        self, trainer: keras.Model, network: keras.Model, rows_per_attack: int
    ) -> None:
        self._trainer = trainer
        self._network = network
        self._rows_per_attack = rows_per_attack
        # Each replica of a distributed step is traced in a separate thread.
        self._step_context = threading.local()

    def record_inputs(self, inputs: Nested) -> None:
        """Records the inputs and the state from which `network` is about to run."""
        initial_state = [
            (variable, ops.copy(variable))
            for variable in self._network.non_trainable_variables
        ]
        self._step_context.snapshot = (inputs, initial_state)

    def compute(
        self,
        clean_loss: Tensor,
        y: Nested,
        sample_weight: Nested,
        epsilon: Tensor,
    ) -> Tensor:
        """Returns the loss of the recorded pass, or `clean_loss` if there is none."""
        if not hasattr(self._step_context, "snapshot"):
            return clean_loss
        x, initial_state = vars(self._step_context).pop("snapshot")
        float_inputs = self._get_float_inputs(x)
        all_variables = [*self._trainer.variables, *self._trainer.metrics_variables]
        current_state = [(variable, variable) for variable in all_variables]
        clean_pass_state = current_state + initial_state
        shared_variables = self._get_shared_backward_variables()

        def recompute_loss(
            float_inputs: FloatInputs,
            shared_variable_values: list[Tensor],
            row_indices: Tensor | None = None,
        ) -> Tensor:
            batch = (_replace_float_inputs(x, float_inputs), y, sample_weight)
            if row_indices is not None:
                batch = _gather_rows(*batch, row_indices, 1 / self._rows_per_attack)
            # The pass starts from the state of the clean pass, so XLA computes the
            # clean pass only once. Updates of the state are discarded.
            shared_variable_mapping = zip(
                shared_variables, shared_variable_values, strict=False
            )
            state_mapping = [*clean_pass_state, *shared_variable_mapping]
            with keras.StatelessScope(state_mapping, collect_losses=True):
                return self._compute_batch_loss(*batch)

        primals = (float_inputs, [ops.copy(variable) for variable in shared_variables])
        with _use_full_precision(self._network):
            gradients = ops.grad(recompute_loss, argnums=(0, 1))(*primals)
        gradients = keras.tree.map_structure(ops.stop_gradient, gradients)
        if shared_variables:
            clean_loss = _attach_gradients(clean_loss, primals, gradients)

        input_gradients, _ = gradients
        adversarial_inputs = {}
        total_gradient_norm: Tensor = 0
        for input_index, input_gradient in input_gradients.items():
            direction, gradient_norm = _normalize_per_example(input_gradient)
            adversarial_inputs[input_index] = (
                float_inputs[input_index] + epsilon * direction
            )
            total_gradient_norm += gradient_norm
        hardest_row_indices = None
        if self._rows_per_attack > 1:
            batch_size = ops.shape(total_gradient_norm)[0]
            start = batch_size * (self._rows_per_attack - 1) // self._rows_per_attack
            hardest_row_indices = ops.argsort(total_gradient_norm)[start:]
        adversarial_loss = recompute_loss(adversarial_inputs, [], hardest_row_indices)
        return (clean_loss + adversarial_loss) / 2

    def _compute_batch_loss(
        self, x: Nested, y: Nested, sample_weight: Nested
    ) -> Tensor:
        y_pred = self._network(x, training=True)
        if is_probability_loss(self._trainer.loss):
            y_pred = keras.tree.map_structure(_shift_into_unclipped_range, y_pred)
        return keras.Model.compute_loss(self._trainer, x, y, y_pred, sample_weight)

    def _get_shared_backward_variables(self) -> list[keras.Variable]:
        """Returns the variables that share a backward pass with the input gradient.

        That pass also computes their gradient of the clean loss. The list is empty if
        Keras adds regularization terms or a loss scale to that loss outside the pass.
        """
        if isinstance(self._trainer.optimizer, keras.optimizers.LossScaleOptimizer):
            return []
        return [] if self._trainer.losses else self._network.trainable_variables

    def _get_float_inputs(self, x: Nested) -> FloatInputs:
        """Returns the floating-point inputs as dense tensors."""
        flat_inputs = keras.tree.flatten(x)
        # A model casts to the dtypes that it declares, such as uint8 images to float32.
        input_specs = getattr(self._network, "inputs", None)
        if not input_specs:
            input_specs = flat_inputs
        float_inputs = {}
        input_pairs = zip(flat_inputs, input_specs, strict=True)
        for input_index, (tensor, input_spec) in enumerate(input_pairs):
            if tensor is not None and keras.backend.is_float_dtype(input_spec.dtype):
                dense_tensor = ops.convert_to_tensor(tensor, sparse=False)
                float_inputs[input_index] = ops.cast(dense_tensor, input_spec.dtype)
        if not float_inputs:
            input_dtypes = [input_spec.dtype for input_spec in input_specs]
            raise ValueError(
                "Adversarial training requires a floating-point input to perturb. "
                + format_received(dtypes=input_dtypes)
            )
        return float_inputs


@contextlib.contextmanager
def _use_full_precision(model: keras.Model) -> Iterator[None]:
    """Runs the `mixed_float16` layers of `model` in float32 within the context.

    The input gradients of one batch span more orders of magnitude than float16 has, so
    no single loss scale prevents those of high-confidence examples from underflowing.
    """
    original_policies = {
        layer: layer.dtype_policy
        for layer in flatten_layers(model)
        if layer.dtype_policy.name == "mixed_float16"
    }
    for layer in original_policies:
        layer.dtype_policy = "float32"
    try:
        yield
    finally:
        for layer, policy in original_policies.items():
            layer.dtype_policy = policy


def _shift_into_unclipped_range(probabilities: Tensor) -> Tensor:
    """Returns `probabilities`, shifted into the range that Keras's losses do not clip.

    A clipped probability has no gradient. The shift is a constant, so the gradient
    passes through it.
    """
    if backend.has_cached_logits(probabilities):
        return probabilities
    margin = 10 * keras.config.epsilon()
    shift = ops.clip(probabilities, margin, 1 - margin) - probabilities
    # Another output of the same model can be unbounded, and must not be shifted.
    shift = ops.where(ops.abs(shift) <= 2 * margin, shift, ops.zeros_like(shift))
    return probabilities + ops.stop_gradient(shift)


def _attach_gradients(loss: Tensor, primals: Nested, gradients: Nested) -> Tensor:
    """Returns the value of `loss`, with the precomputed `gradients` for `primals`."""
    linear_terms = []
    for primal, gradient in zip(
        keras.tree.flatten(primals), keras.tree.flatten(gradients), strict=True
    ):
        # This term has the value 0 and the derivative `gradient`.
        linear_term = ops.sum(gradient * (primal - ops.stop_gradient(primal)))
        linear_terms.append(ops.cast(linear_term, loss.dtype))
    return ops.stop_gradient(loss) + sum(linear_terms)


def _replace_float_inputs(x: Nested, float_inputs: FloatInputs) -> Nested:
    flat_inputs = keras.tree.flatten(x)
    for input_index, tensor in float_inputs.items():
        flat_inputs[input_index] = tensor
    return keras.tree.pack_sequence_as(x, flat_inputs)


def _gather_rows(
    x: Nested, y: Nested, sample_weight: Nested, row_indices: Tensor, fraction: float
) -> tuple[Nested, Nested, Nested]:
    """Returns `fraction` of a batch, with each row's weight in the whole batch."""

    def gather_tensor(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else ops.take(tensor, row_indices, axis=0)

    def scale_sample_weight(row_weights: Tensor | None) -> Tensor:
        return fraction if row_weights is None else row_weights * fraction

    x, y, sample_weight = keras.tree.map_structure(gather_tensor, (x, y, sample_weight))
    return x, y, keras.tree.map_structure(scale_sample_weight, sample_weight)


def _normalize_per_example(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each example's gradient with an L2 norm of 1 or 0, and its norm."""
    feature_axes = tuple(range(1, len(gradient.shape)))
    # The square of a high-confidence example's gradient underflows, so rescale first.
    max_magnitude = ops.max(ops.abs(gradient), feature_axes, keepdims=True)
    scaled_gradient = ops.divide_no_nan(gradient, max_magnitude)
    sum_of_squares = ops.sum(
        scaled_gradient * scaled_gradient, feature_axes, keepdims=True
    )
    scaled_norm = ops.sqrt(sum_of_squares)
    direction = ops.divide_no_nan(scaled_gradient, scaled_norm)
    return direction, ops.ravel(max_magnitude * scaled_norm)
