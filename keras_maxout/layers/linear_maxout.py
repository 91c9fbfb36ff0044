"""The base class of layers whose pieces come from a built-in linear layer."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, override

import keras
from keras import ops

from keras_maxout.constraints import build_within_max_norm
from keras_maxout.index_sets import IndexSets
from keras_maxout.initializers import MaxoutNormal
from keras_maxout.layers.index_sets_layer import (
    DEFAULT_PIECE_COUNT,
    IndexSetsLayer,
    MaxoutOutputs,
    validate_index_sets,
)
from keras_maxout.ops import gather_strided, reorder_contiguous_to_strided
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import IndexSetsLike, Shape, Tensor
from keras_maxout.utils.validation import validate_int

# The arguments that both `Dense` and the convolutions take for their weights.
WEIGHT_ARGUMENT_NAMES = (
    "use_bias",
    "kernel_initializer",
    "bias_initializer",
    "kernel_regularizer",
    "bias_regularizer",
    "kernel_constraint",
    "bias_constraint",
    "lora_rank",
    "lora_alpha",
)
# The size assumed for a dynamic dimension when costs are compared during tracing.
_ASSUMED_DYNAMIC_AXIS_SIZE = 64


def resolve_index_sets(
    units_argument_name: str,
    units: int | None,
    pieces: int | None,
    index_sets: IndexSetsLike | None,
) -> IndexSets:
    """Returns a layer's sets, from either `units` and `pieces` or `index_sets`.

    Error messages refer to `units` as `units_argument_name`.
    """
    if index_sets is not None:
        return validate_index_sets(
            index_sets, **{units_argument_name: units}, pieces=pieces
        )
    if units is None:
        raise ValueError(
            f"Pass `{units_argument_name}` or `index_sets`. Received neither."
        )
    if pieces is None:
        pieces = DEFAULT_PIECE_COUNT
    return IndexSets.strided(validate_int(units_argument_name, units), pieces)


def make_delegated_property(
    attribute_name: str, converter: Callable[[Any], Any] | None = None
) -> Any:
    """Returns a property that delegates to `attribute_name` of the linear layer.

    If `converter` is set, the property is writable until `build`, and stores
    `converter(value)`. Otherwise it is read-only.
    """

    def get_attribute(layer: LinearMaxout) -> Any:
        return getattr(layer._linear, attribute_name)

    def set_attribute(layer: LinearMaxout, value: Any) -> None:
        if layer.built or converter is None:
            raise AttributeError(
                f"Setting `{attribute_name}` on layer '{layer.name}' would have no "
                "effect. Pass options to the constructor, and weights to `set_weights`."
            )
        setattr(layer._linear, attribute_name, converter(value))

    return property(get_attribute, set_attribute)


def _get_activation_hint(activation: object) -> str:
    activation_name = getattr(activation, "__name__", activation)
    if activation_name == "relu":
        return "To apply a ReLU to its output, pass `min_zero=True`."
    if activation_name in ("softmax", "sigmoid"):
        is_softmax = activation_name == "softmax"
        layer_expression = "Softmax()" if is_softmax else "Activation('sigmoid')"
        return (
            f"Add `keras.layers.{layer_expression}`, or pass `from_logits=True` to the "
            "loss."
        )
    return "To apply another one to its output, add a `keras.layers.Activation`."


class LinearMaxout(IndexSetsLayer):
    """A built-in linear layer, followed by the max over index sets.

    The linear layer is a sublayer, not a base class: Keras's quantization and LoRA
    then work on it unchanged, whereas a quantized subclass would skip the max.

    Args:
        index_sets: The sets.
        min_zero: Whether every set also contains a constant 0.
        **kwargs: The arguments in the subclass's `_linear_argument_names`, and base
            layer keyword arguments.
    """

    _linear_class: ClassVar[type[keras.layers.Layer]]
    _linear_argument_names: ClassVar[tuple[str, ...]]
    _linear_attribute_name = ""

    kernel = make_delegated_property("kernel")
    bias = make_delegated_property("bias")
    lora_enabled = make_delegated_property("lora_enabled")
    lora_rank = make_delegated_property("lora_rank")
    lora_alpha = make_delegated_property("lora_alpha")
    use_bias = make_delegated_property("use_bias", bool)
    kernel_initializer = make_delegated_property(
        "kernel_initializer", keras.initializers.get
    )
    bias_initializer = make_delegated_property(
        "bias_initializer", keras.initializers.get
    )
    kernel_regularizer = make_delegated_property(
        "kernel_regularizer", keras.regularizers.get
    )
    bias_regularizer = make_delegated_property(
        "bias_regularizer", keras.regularizers.get
    )
    kernel_constraint = make_delegated_property(
        "kernel_constraint", keras.constraints.get
    )
    bias_constraint = make_delegated_property("bias_constraint", keras.constraints.get)

    def __init__(self, index_sets: IndexSets, min_zero: bool, **kwargs: Any) -> None:
        activation = kwargs.pop("activation", None)
        if activation not in (None, "linear"):
            raise ValueError(
                "`activation` is not supported, since the max is this layer's "
                f"activation. {_get_activation_hint(activation)} "
                + format_received(activation=activation)
            )
        # Any other argument goes to `keras.Layer`, whose error then names this class.
        linear_kwargs = {
            name: kwargs.pop(name)
            for name in self._linear_argument_names
            if name in kwargs
        }
        super().__init__(index_sets, min_zero, **kwargs)
        self._default_kernel_initializer = None
        if linear_kwargs.get("kernel_initializer") is None:
            self._default_kernel_initializer = MaxoutNormal(index_sets.sizes, min_zero)
            linear_kwargs["kernel_initializer"] = self._default_kernel_initializer
        linear_layer = self._linear_class(
            index_sets.width,
            dtype=self.dtype_policy,
            trainable=self.trainable,
            name="linear",
            **linear_kwargs,
        )
        # Saved files store the weights under this attribute name. It depends on the
        # sets, so weights for other sets are not assigned even by a load that fails
        # later or that skips mismatches.
        self._linear_attribute_name = f"linear_{self._compute_fingerprint().hex()[:16]}"
        setattr(self, self._linear_attribute_name, linear_layer)
        self.input_spec = linear_layer.input_spec
        self.supports_masking = linear_layer.supports_masking

    @property
    def axis(self) -> int:
        """The axis of the units in the output."""
        return -1

    @override
    def build(self, input_shape: Shape) -> None:
        if not self._linear.built:
            build_within_max_norm(self._linear, input_shape)
        self.input_spec = self._linear.input_spec
        if self.index_sets.layout == "contiguous":
            self._strided_sets = self._create_strided_sets()

    @override
    def call(
        self,
        inputs: Tensor,
        training: bool | None = None,
        mask: Tensor | None = None,
        *,
        return_indices: bool = False,
    ) -> MaxoutOutputs:
        index_sets = self.index_sets
        is_contiguous = index_sets.layout == "contiguous"
        if self.quantization_mode:
            z = self._linear(inputs, training=training)
        elif is_contiguous and self._should_reorder_kernel(inputs.shape):
            kernel = reorder_contiguous_to_strided(
                ops.convert_to_tensor(self.kernel), len(index_sets)
            )
            bias = self.bias
            if bias is not None:
                # XLA would fuse a transposed bias into the fold, which then does not
                # vectorize.
                bias = gather_strided(ops.convert_to_tensor(bias), index_sets)
            z = self._compute_pieces(inputs, kernel, bias)
            index_sets = self._strided_sets
        else:
            z = self._linear.call(inputs)
        return self._pool_pieces(z, index_sets, self.axis, mask, return_indices)

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        output_shape = list(self._linear.compute_output_shape(input_shape))
        output_shape[self.axis] = len(self.index_sets)
        return tuple(output_shape)

    def enable_lora(self, rank: int, *args: Any, **kwargs: Any) -> None:
        """Adds low-rank adaptation to the kernel, as on the built-in layer."""
        self._linear.enable_lora(rank, *args, **kwargs)

    @override
    def quantize(self, *args: Any, **kwargs: Any) -> None:
        """Quantizes the kernel, as on the built-in layer."""
        self._linear.quantize(*args, **kwargs)

    @override
    def quantized_call(self, *args: Any, **kwargs: Any) -> MaxoutOutputs:
        return self.call(*args, **kwargs)

    @property
    @override
    def dtype_policy(self) -> keras.DTypePolicy:
        # `keras.Layer.__init__` reads this before the linear layer exists.
        if self._linear_attribute_name:
            return self._linear.dtype_policy
        return super().dtype_policy

    @dtype_policy.setter
    def dtype_policy(self, value: keras.DTypePolicy | str) -> None:
        keras.layers.Layer.dtype_policy.fset(self, value)
        self._linear.dtype_policy = value

    @property
    @override
    def quantization_mode(self) -> str | None:
        if self._linear_attribute_name:
            return self._linear.quantization_mode
        return super().quantization_mode

    @override
    def get_config(self) -> dict[str, Any]:
        config = self._linear.get_config()
        for key in ("units", "filters", "activation", "activity_regularizer"):
            config.pop(key, None)
        if self.kernel_initializer is self._default_kernel_initializer:
            config["kernel_initializer"] = None
        return {**config, **super().get_config()}

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        if serialized_config := config.get("quantization_config"):
            quantization_config = keras.saving.deserialize_keras_object(
                serialized_config
            )
            config = {**config, "quantization_config": quantization_config}
        return super().from_config(config)

    @property
    def _linear(self) -> keras.layers.Layer:
        return getattr(self, self._linear_attribute_name)

    def _compute_pieces(
        self, inputs: Tensor, kernel: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Returns the output of the linear layer with this `kernel` and `bias`."""
        raise NotImplementedError

    def _should_reorder_kernel(self, input_shape: Shape) -> bool:
        """Returns whether the kernel size is less than the estimated size of `z`."""
        axis_sizes = [
            size if isinstance(size, int) else _ASSUMED_DYNAMIC_AXIS_SIZE
            for size in input_shape
        ]
        del axis_sizes[self.axis]
        return math.prod(axis_sizes) > math.prod(self.kernel.shape[:-1])
