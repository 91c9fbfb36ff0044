"""`from_relu` and `prune` preserve everything in a model that they do not replace."""

import collections
import random

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, make_normal_array, to_numpy
from keras import layers, ops

import keras_maxout as km

FEATURE_COUNT = 4
INPUT_BATCH = make_normal_array(3, FEATURE_COUNT)
COPY_FUNCTIONS = {
    "from_relu": lambda model, x: km.from_relu(model, 3, verbose=False),
    "prune": km.prune,
}
parametrize_copy_functions = pytest.mark.parametrize(
    "copy_model", COPY_FUNCTIONS.values(), ids=COPY_FUNCTIONS
)
INPUT_OPTION_CASES = [
    {"batch_size": 3},
    {"dtype": "float16"},
    {"name": "x"},
    {"optional": True},
]
if BACKEND != "torch":
    INPUT_OPTION_CASES.append({"sparse": True})
if BACKEND == "tensorflow":
    INPUT_OPTION_CASES.append({"ragged": True})


class DenseBlock(keras.Layer):
    """A layer with no `build` method and no `**kwargs` in `__init__`."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(FEATURE_COUNT, "tanh")

    def call(self, x, gain=1.0):
        return gain * self.dense(x)


class LayerWrapper(keras.Layer):
    """A layer that wraps another and has no `get_config` method."""

    def __init__(self, layer, **kwargs):
        super().__init__(**kwargs)
        self.layer = layer

    def call(self, x):
        return self.layer(x)


class SerializableWrapper(LayerWrapper):
    def get_config(self):
        return {**super().get_config(), "layer": layers.serialize(self.layer)}

    @classmethod
    def from_config(cls, config):
        return cls(**{**config, "layer": layers.deserialize(config["layer"])})


class TransposedDense(keras.Layer):
    def __init__(self, kernel, **kwargs):
        super().__init__(**kwargs)
        self.tied_kernel = kernel

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.tied_kernel))


class ClipConstraint(keras.constraints.Constraint):
    """An unregistered constraint whose config omits `limit`."""

    def __init__(self, limit):
        self.limit = limit

    def __call__(self, weight):
        return ops.clip(weight, -self.limit, self.limit)


class RandomModelGenerator:
    """Generates nested models with shared layers, on `FEATURE_COUNT` features."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.kernel_layers = []

    def sample_layer_options(self):
        return {
            "kernel_initializer": "zeros",
            "use_bias": self.rng.choice([True, True, False]),
            "kernel_constraint": self.rng.choice(
                [None, km.MaxNorm(9), ClipConstraint(9)]
            ),
            "bias_regularizer": self.rng.choice([None, "l2"]),
            "dtype": self.rng.choice(["float32", "float32", "mixed_float16"]),
        }

    def create_kernel_layer(self, layer_class, *args):
        layer = layer_class(FEATURE_COUNT, *args, **self.sample_layer_options())
        layer.build((None, FEATURE_COUNT))
        self.kernel_layers.append(layer)
        return layer

    def create_tied_layer_pair(self):
        dense_layer = self.create_kernel_layer(layers.Dense, "relu")
        return [TransposedDense(dense_layer.kernel), dense_layer]

    def sample_layer_chain(self, nesting_depth):
        shared_layer = self.rng.choice(self.kernel_layers)
        chain_factories = [
            lambda: [self.create_kernel_layer(layers.Dense, "relu")],
            lambda: [self.create_kernel_layer(layers.Dense), layers.LeakyReLU(0.5)],
            lambda: [self.create_kernel_layer(km.Maxout, 4)],
            lambda: [layers.Dense(8), layers.BatchNormalization(), km.MaxoutPooling()],
            lambda: [DenseBlock()],
            lambda: [shared_layer],
            lambda: [
                self.rng.choice([LayerWrapper, SerializableWrapper])(shared_layer)
            ],
            self.create_tied_layer_pair,
        ]
        if nesting_depth > 0:
            chain_factories += [
                lambda: [self.create_sequential_model(nesting_depth - 1)],
                lambda: [self.create_functional_model(nesting_depth - 1)],
            ]
        return self.rng.choice(chain_factories)()

    def create_sequential_model(self, nesting_depth, *leading_layers):
        layer_chains = [
            self.sample_layer_chain(nesting_depth) for _ in range(2 + nesting_depth)
        ]
        unique_layers = dict.fromkeys(
            layer for chain in layer_chains for layer in chain
        )
        return keras.Sequential(
            [keras.Input((FEATURE_COUNT,)), *leading_layers, *unique_layers]
        )

    def apply_random_layers(self, nesting_depth, x, skip_inputs):
        for _ in range(2 + nesting_depth):
            skip_inputs = [*skip_inputs, x]
            for layer in self.sample_layer_chain(nesting_depth):
                call_kwargs = self.rng.choice([{}, {"training": False}])
                if isinstance(layer, DenseBlock):
                    call_kwargs["gain"] = 0.5
                x = layer(x, **call_kwargs)
            x = self.rng.choice([x, x + self.rng.choice(skip_inputs)])
        return x

    def create_functional_model(self, nesting_depth):
        x = keras.Input((FEATURE_COUNT,))
        return keras.Model(x, self.apply_random_layers(nesting_depth, x, []))

    def create_model_and_inputs(self, is_sequential):
        """Returns a model with a ReLU and a prunable layer, and a batch of 2 inputs."""
        relu_dense = layers.Dense(FEATURE_COUNT, "relu", name="relu")
        maxout_layer = km.Maxout(FEATURE_COUNT, 9, name="max")
        self.create_kernel_layer(layers.Dense, "relu")
        if is_sequential:
            model = self.create_sequential_model(1, relu_dense, maxout_layer)
            x = make_normal_array(2, FEATURE_COUNT)
        else:
            inputs = [keras.Input((FEATURE_COUNT,), name=name) for name in "ab"]
            h = maxout_layer(relu_dense(inputs[0] + inputs[1]))
            pack_pair = self.rng.choice(
                [list, tuple, lambda pair: dict(zip("ab", pair, strict=True))]
            )
            outputs = [self.apply_random_layers(1, h, [inputs[1]]), h]
            model = keras.Model(pack_pair(inputs), pack_pair(outputs))
            x = pack_pair(make_normal_array(2, 2, FEATURE_COUNT))
        for seed, weight in enumerate(model.weights):
            weight_value = make_normal_array(*weight.shape, seed=seed) / 2
            weight.assign(
                weight_value**2 + 0.5 if "variance" in weight.name else weight_value
            )
        for layer_or_weight in [*iter_layers(model), *model.weights]:
            if self.rng.random() < 0.3:
                layer_or_weight.trainable = not layer_or_weight.trainable
        return model, x


def iter_layers(layer):
    """Yields `layer` and its descendants in pre-order, once for each parent."""
    yield layer
    wrapped_layers = [
        getattr(layer, attribute_name, None) for attribute_name in ("layer", "dense")
    ]
    for sublayer in [*getattr(layer, "layers", ()), *wrapped_layers]:
        if sublayer is not None:
            yield from iter_layers(sublayer)


def describe_layers(model):
    """Returns, by layer name, the properties that a copy of `model` must preserve."""
    all_layers = list(iter_layers(model))
    layer_names_by_weight_id = collections.defaultdict(set)
    for layer in all_layers:
        for weight in layer.weights:
            layer_names_by_weight_id[id(weight)].add(layer.name)

    def describe_weight(weight):
        return (
            weight.name,
            weight.trainable,
            weight.dtype,
            sorted(layer_names_by_weight_id[id(weight)]),
            type(weight.constraint).__name__,
            type(weight.regularizer).__name__,
        )

    def count_instances(layer_name):
        return len({id(layer) for layer in all_layers if layer.name == layer_name})

    return {
        layer.name: (
            layer.trainable,
            layer.dtype_policy.name,
            count_instances(layer.name),
            sorted(describe_weight(weight) for weight in layer.weights),
        )
        for layer in all_layers
        if not isinstance(layer, layers.LeakyReLU | layers.Activation)
    }


def get_model_signature(model):
    if isinstance(model, keras.Sequential):
        input_output_tensors = (model.inputs, model.outputs)
    else:
        input_output_tensors = (model.input, model.output)
    return keras.tree.map_structure(
        lambda x: f"{x.shape} {x.dtype}", input_output_tensors
    )


def get_layer_and_weight_ids(model):
    return {
        id(layer_or_weight) for layer_or_weight in [*iter_layers(model), *model.weights]
    }


def assert_equivalent_copy(model, model_copy, x, tolerance=1e-5):
    assert type(model_copy) is type(model)
    assert get_model_signature(model_copy) == get_model_signature(model)
    assert describe_layers(model_copy) == describe_layers(model)
    assert not get_layer_and_weight_ids(model) & get_layer_and_weight_ids(model_copy)
    keras.tree.map_structure(
        lambda actual, expected: assert_close(actual, expected, tolerance),
        model_copy(x),
        model(x),
    )


def build_model_with_relu_and_maxout(*leading_layers, inputs=None):
    """Returns a model of `leading_layers`, then a ReLU and a prunable layer."""
    if inputs is None:
        inputs = keras.Input((FEATURE_COUNT,))
    return keras.Sequential(
        [inputs, *leading_layers, layers.Dense(3, "relu"), km.Maxout(2, 9)]
    )


@pytest.mark.parametrize("seed", range(10))
def test_copy_of_random_model_is_equivalent(seed):
    model_generator = RandomModelGenerator(seed)
    model, x = model_generator.create_model_and_inputs(is_sequential=seed % 3 == 0)
    original_description = describe_layers(model)
    original_weights = model.get_weights()
    converted_model = COPY_FUNCTIONS["from_relu"](model, x)
    pruned_model = COPY_FUNCTIONS["prune"](model, x)
    assert isinstance(converted_model.get_layer("relu"), km.Maxout)
    assert pruned_model.get_layer("max").kernel.shape[1] <= 2 * FEATURE_COUNT
    has_float16 = any(layer.compute_dtype == "float16" for layer in iter_layers(model))
    tolerance = 0.02 if has_float16 else 1e-4
    for model_copy in (converted_model, pruned_model):
        assert_equivalent_copy(model, model_copy, x, tolerance)
    assert describe_layers(model) == original_description
    np.testing.assert_equal(model.get_weights(), original_weights)


@parametrize_copy_functions
def test_copy_preserves_unfrozen_layer_in_frozen_base(copy_model):
    base_model = build_model_with_relu_and_maxout(
        layers.BatchNormalization(), layers.BatchNormalization()
    )
    base_model.trainable = False
    base_model.layers[1].trainable = True
    base_model.layers[-1].trainable = True
    model = keras.Sequential([keras.Input((FEATURE_COUNT,)), base_model])
    model_copy = copy_model(model, INPUT_BATCH)
    assert_equivalent_copy(model, model_copy, INPUT_BATCH)
    assert len(model_copy.trainable_weights) == 4
    model_copy(INPUT_BATCH, training=True)
    frozen_layer, unfrozen_layer = model_copy.layers[0].layers[:2]
    assert to_numpy(unfrozen_layer.moving_mean).all()
    assert not to_numpy(frozen_layer.moving_mean).any()


@parametrize_copy_functions
def test_copy_supports_custom_layer_config_styles(copy_model):
    class LazyDense(keras.Layer):
        def build(self, input_shape):
            self.dense = layers.Dense(input_shape[-1], lambda z: z * z)

        def call(self, x):
            return self.dense(x)

    class WrapperWithBuild(SerializableWrapper):
        def build(self, input_shape):
            self.layer.build(input_shape)

    class SubclassedModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.layer = keras.Sequential([DenseBlock(), layers.Dense(FEATURE_COUNT)])

        def call(self, x):
            return self.layer(x)

    class NegatedModel(keras.Model):
        def call(self, x):
            return -super().call(x)

    def compute_cube(z):
        return z**3

    x = keras.Input((FEATURE_COUNT,))
    dense_block = DenseBlock()
    model = build_model_with_relu_and_maxout(
        dense_block,
        LazyDense(),
        WrapperWithBuild(layers.Dense(FEATURE_COUNT, compute_cube)),
        SubclassedModel(),
        NegatedModel(x, layers.Dense(FEATURE_COUNT, "relu")(x)),
    )
    model_copy = copy_model(model, INPUT_BATCH)
    assert_equivalent_copy(model, model_copy, INPUT_BATCH)
    assert model_copy.layers[0].dense.kernel.path == dense_block.dense.kernel.path


@parametrize_copy_functions
@pytest.mark.parametrize(
    "create_tied_layer",
    [LayerWrapper, SerializableWrapper, lambda layer: TransposedDense(layer.kernel)],
    ids=["wrapper", "serializable_wrapper", "shared_weight"],
)
def test_copy_preserves_weight_sharing_and_shapes_of_tied_layers(
    copy_model, create_tied_layer
):
    relu_dense = layers.Dense(FEATURE_COUNT, "relu")
    maxout_layer = km.Maxout(FEATURE_COUNT, 9)
    for layer in (relu_dense, maxout_layer):
        layer.build(INPUT_BATCH.shape)
    model = build_model_with_relu_and_maxout(
        create_tied_layer(relu_dense),
        relu_dense,
        maxout_layer,
        LayerWrapper(maxout_layer),
    )
    model_copy = copy_model(model, INPUT_BATCH)
    assert_equivalent_copy(model, model_copy, INPUT_BATCH)
    assert len(model_copy.weights) == 8
    assert type(model_copy.layers[1]) is layers.Dense
    assert model_copy.layers[2].index_sets == maxout_layer.index_sets


@parametrize_copy_functions
def test_copy_preserves_weights_tied_to_sublayers_and_operations(copy_model):
    x = keras.Input((FEATURE_COUNT,))
    dense_block = DenseBlock()
    relu_dense = layers.Dense(FEATURE_COUNT, "relu")
    h = ops.matmul(relu_dense(dense_block(dense_block.dense(x))), relu_dense.kernel)
    model = keras.Model(x, [h, build_model_with_relu_and_maxout()(x)])
    model_copy = copy_model(model, INPUT_BATCH)
    assert_equivalent_copy(model, model_copy, INPUT_BATCH)
    saturating_weights = [
        np.zeros((FEATURE_COUNT, FEATURE_COUNT)),
        np.full(FEATURE_COUNT, 20.0),
    ]
    model_copy.get_layer(dense_block.dense.name).set_weights(saturating_weights)
    model_copy.get_layer(relu_dense.name).kernel.assign(
        np.ones((FEATURE_COUNT, FEATURE_COUNT))
    )
    assert_close(model_copy(INPUT_BATCH)[0], np.full(INPUT_BATCH.shape, 16))


@parametrize_copy_functions
def test_copy_rejects_tied_weights_it_cannot_preserve(copy_model):
    dense_layer = layers.Dense(FEATURE_COUNT, name="source")
    with pytest.raises(ValueError, match="would stay tied to 'source'"):
        copy_model(
            build_model_with_relu_and_maxout(
                dense_layer, layers.Lambda(lambda x: x @ dense_layer.kernel)
            ),
            INPUT_BATCH,
        )
    dense_block = DenseBlock()
    dense_block.weight_outside_config = dense_layer.kernel
    with pytest.raises(ValueError, match=r"Cannot copy layer.*tied layers and weights"):
        copy_model(
            build_model_with_relu_and_maxout(dense_layer, dense_block), INPUT_BATCH
        )


@parametrize_copy_functions
@pytest.mark.parametrize(
    "input_options", INPUT_OPTION_CASES, ids=lambda options: next(iter(options))
)
def test_copy_preserves_input_options(copy_model, input_options):
    def describe_input(model):
        return model.get_config()["layers"][0]["config"], model.inputs[0].name

    x = keras.Input((FEATURE_COUNT,), **input_options)
    sequential_model = build_model_with_relu_and_maxout(
        inputs=keras.Input((FEATURE_COUNT,), **input_options)
    )
    functional_model = keras.Model([x], {"y": [build_model_with_relu_and_maxout()(x)]})
    for model in (sequential_model, functional_model):
        model_copy = copy_model(model, INPUT_BATCH)
        assert describe_input(model_copy) == describe_input(model)
        assert get_model_signature(model_copy) == get_model_signature(model)


@parametrize_copy_functions
def test_copy_accepts_omitted_optional_input(copy_model):
    class OptionalAdd(keras.Layer):
        def call(self, x, y=None):
            return x if y is None else x + y

    inputs = [
        keras.Input((FEATURE_COUNT,)),
        keras.Input((FEATURE_COUNT,), optional=True),
    ]
    model = keras.Model(
        inputs, build_model_with_relu_and_maxout()(OptionalAdd()(*inputs))
    )
    x = [INPUT_BATCH, None]
    assert_equivalent_copy(model, copy_model(model, x), x)


@parametrize_copy_functions
def test_copy_preserves_model_subclass_with_custom_train_step(copy_model):
    class CustomModel(keras.Model):
        def train_step(self, *args):
            raise NotImplementedError

    x = keras.Input((FEATURE_COUNT,))
    model = CustomModel(x, build_model_with_relu_and_maxout()(x))
    assert type(copy_model(model, INPUT_BATCH)) is CustomModel


@parametrize_copy_functions
def test_copy_preserves_state_of_builtin_layers(copy_model):
    token_ids = np.array([[7, 9, 7, 0], [9, 3, 3, 0]])
    lookup_layer = layers.IntegerLookup(mask_token=0)
    lookup_layer.adapt(token_ids)
    quantized_dense = layers.Dense(FEATURE_COUNT)
    model = build_model_with_relu_and_maxout(
        lookup_layer,
        layers.Embedding(9, FEATURE_COUNT, mask_zero=True),
        layers.Bidirectional(layers.SimpleRNN(2)),
        LayerWrapper(quantized_dense),
        inputs=keras.Input((4,), dtype="int32"),
    )
    quantized_dense.quantize("int8")
    assert_equivalent_copy(model, copy_model(model, token_ids), token_ids)


@parametrize_copy_functions
def test_copy_preserves_state_outside_config_and_weights(copy_model):
    class AffineScaling(keras.Layer):
        def __init__(self, factors):
            super().__init__()
            self.factors = 2 * factors
            self.offset = 0

        def call(self, x):
            return x * self.factors + self.offset

    scaling_layer = AffineScaling(INPUT_BATCH[0])
    rnn = layers.SimpleRNN(FEATURE_COUNT, stateful=True, unroll=True)
    model = build_model_with_relu_and_maxout(
        scaling_layer, rnn, inputs=keras.Input((1, FEATURE_COUNT), batch_size=3)
    )
    scaling_layer.offset = 1
    sequences = INPUT_BATCH[:, None]
    model(sequences)
    assert_equivalent_copy(model, copy_model(model, sequences), sequences)


@parametrize_copy_functions
def test_copy_does_not_update_layers_called_with_training_true(copy_model):
    x = keras.Input((FEATURE_COUNT,))
    batch_norm = layers.BatchNormalization()
    h = layers.Dropout(0.5, seed=1)(batch_norm(x, training=True), training=True)
    model = keras.Model(x, [h, build_model_with_relu_and_maxout()(x)])
    model_copy = copy_model(model, INPUT_BATCH)
    assert not to_numpy(batch_norm.moving_mean).any()
    assert_equivalent_copy(model, model_copy, INPUT_BATCH)


@parametrize_copy_functions
def test_copy_keeps_lora_weights_separate_from_frozen_kernel(copy_model):
    model = build_model_with_relu_and_maxout()
    for layer in model.layers:
        layer.enable_lora(2, lora_alpha=3)
    model.set_weights([make_normal_array(*weight.shape) for weight in model.weights])
    assert_equivalent_copy(model, copy_model(model, INPUT_BATCH), INPUT_BATCH, 1e-4)


@parametrize_copy_functions
def test_copy_trains_identically_to_original(copy_model):
    def create_wrapped_dense_layer():
        return LayerWrapper(layers.Dense(FEATURE_COUNT, name="duplicate_name"))

    original_model = build_model_with_relu_and_maxout(
        create_wrapped_dense_layer(), create_wrapped_dense_layer()
    )
    original_model.layers[2].trainable = False
    original_model.layers[3].trainable = False
    model_copy = copy_model(original_model, INPUT_BATCH)
    for model in (model_copy, original_model):
        model.compile(keras.optimizers.SGD(1e-4), "mse", jit_compile=False)
        for _ in range(2):
            model.train_on_batch(INPUT_BATCH, np.ones((3, 2)))
    actual_weights = model_copy.trainable_weights
    expected_weights = original_model.trainable_weights
    for actual, expected in zip(actual_weights, expected_weights, strict=True):
        assert_close(actual, expected, 1e-6)
