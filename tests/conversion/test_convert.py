import keras
import numpy as np
import pytest
from helpers import (
    FixedShapeConstraint,
    assert_close,
    compute_gradient,
    make_normal_array,
    tensorflow_only,
    to_numpy,
)
from keras import layers

import keras_maxout as km


def create_dense_layer(units=4, activation=None, **kwargs):
    return layers.Dense(units, activation, bias_initializer="random_normal", **kwargs)


def convert_and_verify_model(model, x, piece_count=2):
    """Returns `from_relu(model)`, asserting equal outputs and unmodified `model`."""
    expected_outputs = model(x)
    original_config = repr(model.get_config())
    converted_model = km.from_relu(model, piece_count)
    keras.tree.map_structure(assert_close, converted_model(x), expected_outputs)
    assert repr(model.get_config()) == original_config
    assert not set(map(id, converted_model.weights)) & set(map(id, model.weights))
    return converted_model


def get_layer_class_names(model):
    return [type(layer).__name__ for layer in model.layers]


def randomize_weights(model):
    """Returns `model` with random weights; variances and PReLU slopes are in [0, 1]."""
    for seed, weight in enumerate(model.weights):
        value = make_normal_array(*weight.shape, seed=seed) / 2
        is_bounded = "variance" in weight.name or weight.name == "alpha"
        weight.assign(np.abs(np.tanh(value)) if is_bounded else value)
    return model


RELU_LAYER_FACTORIES = {
    "fused_relu": lambda: [create_dense_layer(activation="relu")],
    "fused_leaky_relu": lambda: [
        create_dense_layer(activation="leaky_relu", use_bias=False)
    ],
    "relu_layer": lambda: [create_dense_layer(), layers.ReLU()],
    "negative_slope": lambda: [create_dense_layer(), layers.ReLU(negative_slope=0.1)],
    "leaky_relu_layer": lambda: [create_dense_layer(), layers.LeakyReLU(0.3)],
    "activation_layer": lambda: [create_dense_layer(), layers.Activation("relu")],
    "fused_layer": lambda: [create_dense_layer(activation=layers.LeakyReLU(0.1))],
    "fused_operation": lambda: [create_dense_layer(activation=keras.ops.relu)],
    "prelu": lambda: [
        create_dense_layer(),
        layers.PReLU(keras.initializers.RandomUniform(-1, 1)),
    ],
}


@pytest.mark.parametrize(
    "create_layers", RELU_LAYER_FACTORIES.values(), ids=RELU_LAYER_FACTORIES
)
def test_dense_with_relu_becomes_one_maxout_layer(create_layers):
    model = keras.Sequential([keras.Input((3,)), *create_layers()])
    x = make_normal_array(20, 3)
    converted_model = convert_and_verify_model(model, x, piece_count=3)
    assert get_layer_class_names(converted_model) == ["Maxout"]
    assert_close(compute_gradient(converted_model, x), compute_gradient(model, x))


def test_grouped_and_causal_convolutions_become_maxout_convolutions():
    model = keras.Sequential(
        [
            keras.Input((6, 6, 2)),
            layers.Conv2D(4, 3, activation="relu", bias_initializer="ones"),
            layers.Conv2D(6, 2, groups=2),
            layers.LeakyReLU(),
            layers.Reshape((9, 6)),
            layers.Conv1D(3, 2, padding="causal", activation="relu"),
        ]
    )
    converted_model = convert_and_verify_model(model, make_normal_array(4, 6, 6, 2))
    expected_class_names = ["MaxoutConv2D", "MaxoutConv2D", "Reshape", "MaxoutConv1D"]
    assert get_layer_class_names(converted_model) == expected_class_names


def test_report_groups_skipped_layers_by_reason(capsys):
    class CustomBlock(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = create_dense_layer(activation="relu")

        def call(self, inputs):
            return self.dense(inputs)

    inputs = keras.Input((2, 3))
    hidden_layers = (
        create_dense_layer(activation="relu"),
        *(layers.ReLU(max_value=6, name=f"clipped_{i}") for i in range(3)),
        layers.Activation("relu6"),
        layers.ReLU(threshold=0.1, name="thresholded"),
        layers.LeakyReLU(2.0, name="concave"),
        create_dense_layer(activation="gelu", name="smooth"),
        create_dense_layer(activation="tanh"),
        layers.Softmax(),
        CustomBlock(name="custom"),
        layers.SimpleRNN(2, activation="relu", name="rnn"),
    )
    h = inputs
    for layer in hidden_layers:
        h = layer(h)
    convert_and_verify_model(keras.Model(inputs, h), make_normal_array(20, 2, 3))
    assert capsys.readouterr().out.splitlines() == [
        "Converted 1 ReLU: 1 by widening, 0 to MaxoutActivation",
        "Skipped 4 (clipped_0, clipped_1, clipped_2, ...): "
        "clipped at a maximum value, so not convex",
        "Skipped 1 (thresholded): discontinuous at its `threshold`, so not convex",
        "Skipped 1 (concave): negative slope is greater than 1, so not convex",
        "Skipped 1 (smooth): gelu is not piecewise linear",
        "Skipped 2 (custom, rnn): nested in a recurrent or custom layer",
        "Parameters: 90 -> 106 (+17.8%)",
    ]


def test_shared_layer_is_widened_only_if_all_consumers_match():
    input_a = keras.Input((4,), name="a")
    input_b = keras.Input((4,), name="b")
    leaky_relu = layers.LeakyReLU(0.5)
    shared_dense = create_dense_layer(name="shared")
    branched_output = create_dense_layer(name="branched")(input_a)
    mixed_slope_dense = create_dense_layer(name="mixed_slope")
    h = leaky_relu(leaky_relu(shared_dense(input_a)))
    h = h * leaky_relu(shared_dense(input_b))
    h = h + leaky_relu(branched_output) + branched_output
    h = layers.ReLU()(mixed_slope_dense(h)) + leaky_relu(mixed_slope_dense(input_b))
    z = create_dense_layer(name="linear_output")(h)
    model = keras.Model({"a": input_a, "b": input_b}, {"z": z, "h": leaky_relu(z)})
    model.compile("sgd", lambda y_true, y_pred: y_pred)
    x = {"a": make_normal_array(9, 4), "b": make_normal_array(9, 4, seed=1)}
    converted_model = convert_and_verify_model(model, x)
    maxout_layer_names = [
        layer.name for layer in converted_model.layers if isinstance(layer, km.Maxout)
    ]
    assert maxout_layer_names == ["shared"]
    # The remaining calls of `leaky_relu` share one `MaxoutActivation`.
    assert get_layer_class_names(converted_model).count("MaxoutActivation") == 2
    assert len(converted_model.weights) == len(model.weights) + 4


def test_conversion_supports_nested_frozen_adapted_and_custom_layers():
    class DoublingLayer(layers.Layer):
        def call(self, x):
            return 2 * x

    x = make_normal_array(9, 5, 4) + 3
    normalization = layers.Normalization()
    normalization.adapt(x)
    shared_dense = create_dense_layer(activation="relu", name="shared")
    base_model = keras.Sequential(
        [keras.Input((5, 4)), create_dense_layer(), layers.ReLU()], name="base"
    )
    base_model.trainable = False
    block_input = keras.Input((5, 4))
    block_model = keras.Model(
        block_input, shared_dense(block_input) + block_input, name="block"
    )
    features = keras.Input((5, 4))
    h = shared_dense(block_model(base_model(normalization(layers.Masking()(features)))))
    time_distributed_dense = create_dense_layer(activation="relu")
    h = layers.TimeDistributed(time_distributed_dense, name="per_step")(h)
    h = layers.Lambda(lambda z: keras.ops.tanh(z))(DoublingLayer()(h))
    model = keras.Model(features, layers.GRU(2)(h))
    converted_model = convert_and_verify_model(model, x)
    converted_base_model = converted_model.get_layer("base")
    assert get_layer_class_names(converted_base_model) == ["Maxout"]
    assert not any(weight.trainable for weight in converted_base_model.weights)
    converted_shared_layer = converted_model.get_layer("shared")
    converted_block_model = converted_model.get_layer("block")
    assert converted_block_model.get_layer("shared") is converted_shared_layer
    assert isinstance(converted_shared_layer, km.Maxout)
    assert isinstance(converted_model.get_layer("per_step").layer, km.Maxout)


@pytest.mark.parametrize("piece_count", [2, 5])
def test_training_updates_every_new_piece(tmp_path, piece_count):
    # The inputs are non-negative, as after a ReLU. Each unit is active on half of them.
    x = make_normal_array(640, 20).clip(0)
    y = make_normal_array(640, 1, seed=1)
    hidden_layer = create_dense_layer(30, "relu")
    model = keras.Sequential([keras.Input((20,)), hidden_layer, create_dense_layer(1)])
    hidden_layer.bias.assign(-np.median(x @ to_numpy(hidden_layer.kernel), axis=0))
    converted_model = convert_and_verify_model(model, x, piece_count)
    converted_layers = converted_model.layers
    initial_kernels = [to_numpy(layer.kernel).copy() for layer in converted_layers]
    converted_model.compile("sgd", "mse")
    converted_model.fit(x, y, batch_size=128, verbose=0)
    for layer, initial_kernel in zip(converted_layers, initial_kernels, strict=True):
        assert np.any(to_numpy(layer.kernel) != initial_kernel, axis=0).all()
    converted_model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded_model(x), converted_model(x))


def test_tied_layer_keeps_shape_and_fused_activation(capsys):
    inputs = keras.Input((4,))
    tied_linear_dense = create_dense_layer()
    tied_relu_dense = create_dense_layer(activation="relu", name="tied_fused")
    h = layers.ReLU()(tied_linear_dense(inputs))
    h = keras.ops.matmul(h, tied_linear_dense.kernel)
    h = keras.ops.matmul(tied_relu_dense(h), tied_relu_dense.kernel)
    model = keras.Model(inputs, h)
    converted_model = km.from_relu(model)
    x = make_normal_array(5, 4)
    assert_close(converted_model(x), model(x))
    expected_class_names = ["Dense", "MaxoutActivation", "Dense"]
    assert get_layer_class_names(converted_model)[1:] == expected_class_names
    expected_line = "Skipped 1 (tied_fused): weights are tied to another layer"
    assert expected_line in capsys.readouterr().out


@pytest.mark.parametrize(
    "constraint",
    [keras.constraints.NonNeg(), km.MaxNorm(0.5)],
    ids=["non_neg", "max_norm"],
)
def test_widened_kernel_satisfies_constraint_and_keeps_regularizer(constraint):
    dense = create_dense_layer(
        9, "relu", kernel_constraint=constraint, kernel_regularizer="l2"
    )
    model = keras.Sequential([keras.Input((6,)), dense])
    dense.kernel.assign(constraint(dense.kernel))
    converted_model = convert_and_verify_model(
        model, make_normal_array(5, 6), piece_count=4
    )
    kernel = to_numpy(converted_model.layers[0].kernel)
    np.testing.assert_allclose(to_numpy(constraint(kernel)), kernel, rtol=1e-6)
    assert_close(converted_model.losses[0], 2 * model.losses[0])


@pytest.mark.parametrize(
    "layer_options",
    [
        {"kernel_constraint": "unit_norm"},
        {"bias_constraint": FixedShapeConstraint(4)},
        {"activity_regularizer": "l2"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_layer_with_incompatible_constraint_or_regularizer_is_not_widened(
    layer_options,
):
    model = keras.Sequential(
        [keras.Input((3,)), create_dense_layer(**layer_options), layers.LeakyReLU()]
    )
    converted_model = convert_and_verify_model(model, make_normal_array(5, 3))
    assert get_layer_class_names(converted_model) == ["Dense", "MaxoutActivation"]


@pytest.mark.parametrize(
    ("piece_count", "convolution_options", "batch_norm_options"),
    [
        (2, {}, {}),
        (3, {"use_bias": False}, {"scale": False, "center": False}),
        (4, {"groups": 2}, {"axis": 2}),
    ],
    ids=["defaults", "no_bias_or_affine", "grouped_with_prelu"],
)
def test_batch_norm_block_matches_in_training_and_inference(
    piece_count, convolution_options, batch_norm_options
):
    convolution = layers.Conv1D(4, 2, **convolution_options)
    batch_norm = layers.BatchNormalization(**batch_norm_options)
    relu = layers.PReLU(shared_axes=[1]) if piece_count == 4 else layers.ReLU()
    model = keras.Sequential([keras.Input((5, 2)), convolution, batch_norm, relu])
    randomize_weights(model)
    x = make_normal_array(50, 5, 2)
    converted_model = convert_and_verify_model(model, x, piece_count)
    expected_class_names = ["Conv1D", "BatchNormalization", "MaxoutPooling"]
    assert get_layer_class_names(converted_model) == expected_class_names
    assert_close(converted_model(x, training=True), model(x, training=True))
    # The training call updated the moving statistics of both models equally.
    assert_close(converted_model(x), model(x))


@pytest.mark.parametrize(
    ("piece_count", "weight_names"), [(2, {"kernel"}), (4, {"gamma", "beta"})]
)
def test_training_updates_every_piece_after_batch_norm(piece_count, weight_names):
    model = keras.Sequential(
        [
            keras.Input((3,)),
            create_dense_layer(),
            layers.BatchNormalization(),
            layers.ReLU(),
        ]
    )
    converted_model = km.from_relu(model, piece_count)
    initial_weight_values = converted_model.get_weights()
    converted_model.compile("sgd", "mse")
    x = make_normal_array(400, 3)
    y = make_normal_array(400, 4, seed=1) + 1
    converted_model.fit(x, y, batch_size=200, verbose=0)
    trained_weights = converted_model.weights
    for initial_value, weight in zip(
        initial_weight_values, trained_weights, strict=True
    ):
        if weight.name in weight_names:
            assert np.atleast_2d(initial_value != to_numpy(weight)).any(axis=0).all()


# Each case expects either "pooling" or the `axis` of a `MaxoutActivation`.
POOLING_AND_ACTIVATION_CASES = {
    "einsum_dense": (
        lambda x: layers.EinsumDense("abcd,de->abce", (4, 4, 5), "relu", "e")(x),
        "pooling",
    ),
    "einsum_dense_ellipsis": (
        lambda x: layers.EinsumDense("...d,de->...e", 5, "relu")(x),
        "pooling",
    ),
    "einsum_dense_spatial_bias": (
        lambda x: layers.EinsumDense("abcd,de->abce", (4, 4, 5), "relu", "c")(x),
        -1,
    ),
    "depthwise": (lambda x: layers.DepthwiseConv2D(2, activation="leaky_relu")(x), -1),
    "transposed": (lambda x: layers.Conv2DTranspose(2, 2, activation="relu")(x), -1),
    "prelu": (lambda x: layers.PReLU()(x), (1, 2, -1)),
    "prelu_shared_axes": (lambda x: layers.PReLU(shared_axes=[1, 3])(x), 2),
    "time_distributed": (
        lambda x: layers.TimeDistributed(
            layers.SeparableConv1D(2, 2, activation="relu")
        )(x),
        -1,
    ),
    "batch_norm_axis_1": (
        lambda x: keras.Sequential([layers.BatchNormalization(1), layers.ReLU()])(x),
        1,
    ),
    "ops_relu": (keras.ops.relu, -1),
    "ops_leaky_relu": (lambda x: keras.ops.leaky_relu(x, 0.3), -1),
    "activations_relu": (lambda x: keras.activations.relu(x, negative_slope=0.4), -1),
    "scalar_output": (lambda x: keras.ops.relu(keras.ops.sum(x, axis=(1, 2, 3))), ()),
}


@pytest.mark.parametrize(
    ("apply_layers", "expected_pooling_or_axis"),
    POOLING_AND_ACTIVATION_CASES.values(),
    ids=POOLING_AND_ACTIVATION_CASES,
)
def test_other_convex_relus_become_pooling_or_activation(
    tmp_path, apply_layers, expected_pooling_or_axis
):
    features = keras.Input((4, 4, 3))
    x = make_normal_array(6, 4, 4, 3)
    model = randomize_weights(keras.Model(features, apply_layers(features)))
    converted_model = convert_and_verify_model(model, x, piece_count=3)
    (layer_usage,) = km.piece_usage(converted_model, x).values()
    is_pooling = isinstance(layer_usage.layer, km.MaxoutPooling)
    assert expected_pooling_or_axis == (
        "pooling" if is_pooling else layer_usage.layer.axis
    )
    converted_model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded_model(x), converted_model(x))


@pytest.mark.parametrize(
    "create_layer", [create_dense_layer, layers.Identity], ids=["dense", "identity"]
)
def test_converted_relu_operation_drops_mask(create_layer):
    tokens = keras.Input((3,), dtype="int32")
    h = keras.ops.relu(create_layer()(layers.Embedding(5, 4, mask_zero=True)(tokens)))
    model = randomize_weights(keras.Model(tokens, layers.GlobalAveragePooling1D()(h)))
    convert_and_verify_model(model, np.array([[1, 2, 0], [3, 0, 0]]))


def test_new_layers_inherit_trainable_flag_and_dtype_policy():
    inputs = keras.Input((3,))
    h = keras.ops.relu(layers.LayerNormalization(trainable=False)(inputs))
    h = layers.PReLU()(create_dense_layer(trainable=False)(h))
    h = keras.ops.relu(layers.LayerNormalization(dtype="mixed_float16")(h))
    converted_model = convert_and_verify_model(
        keras.Model(inputs, h), make_normal_array(5, 3)
    )
    activation_layers = [
        layer
        for layer in converted_model.layers
        if isinstance(layer, km.MaxoutActivation)
    ]
    trainable_flags = [bool(layer.trainable_weights) for layer in activation_layers]
    assert trainable_flags == [False, True, True]
    assert activation_layers[-1].dtype_policy.name == "mixed_float16"


def test_quantized_layer_gets_separate_maxout_activation():
    model = keras.Sequential([keras.Input((4,)), create_dense_layer(activation="relu")])
    model.quantize("int8")
    converted_model = convert_and_verify_model(model, make_normal_array(5, 4))
    assert get_layer_class_names(converted_model) == ["Dense", "MaxoutActivation"]


def test_split_layer_moves_name_and_activity_regularizer_to_output_layer():
    inputs = keras.Input((4, 3))
    layer_options = {"activation": "relu", "activity_regularizer": "l2"}
    outputs = [
        layers.DepthwiseConv1D(2, name=name, **layer_options)(inputs) for name in "ab"
    ]
    model = keras.Model(inputs, outputs)
    converted_model = convert_and_verify_model(model, make_normal_array(5, 4, 3))
    assert converted_model.output_names == ["a", "b"]
    assert_close(sum(converted_model.losses), sum(model.losses))


def build_residual_transformer_model():
    def apply_conv_batch_norm(h, filters, kernel_size):
        z = layers.Conv2D(filters, kernel_size, padding="same")(h)
        return layers.BatchNormalization()(z)

    images = keras.Input((4, 4, 2))
    h = layers.Activation("relu")(apply_conv_batch_norm(images, 4, 3))
    residual = layers.ReLU()(apply_conv_batch_norm(h, 8, 1))
    h = layers.ReLU()(h + apply_conv_batch_norm(residual, 4, 3))
    h = layers.Reshape((16, 4))(h)
    h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 2)(h, h))
    hidden_output = layers.EinsumDense("abc,cd->abd", (None, 16), "relu", "d")(h)
    h = h + layers.EinsumDense("abc,cd->abd", (None, 4), bias_axes="d")(hidden_output)
    h = keras.ops.relu(create_dense_layer(8)(layers.GlobalAveragePooling1D()(h)))
    return keras.Model(images, create_dense_layer(1)(h))


@pytest.mark.slow
@tensorflow_only
def test_converted_model_trains_prunes_saves_and_exports(tmp_path, capsys):
    import tensorflow as tf

    x = make_normal_array(40, 4, 4, 2)
    converted_model = convert_and_verify_model(build_residual_transformer_model(), x)
    assert "Converted 5 ReLUs: 4 by widening, 1 to" in capsys.readouterr().out
    converted_model.compile("sgd", "mse")
    history = converted_model.fit(x, x[:, 0, 0, :1], 40, epochs=3, verbose=0).history
    losses = history["loss"]
    assert losses[-1] < losses[0]
    assert_close(km.prune(converted_model, x)(x), converted_model(x))
    max_parameters = int(converted_model.count_params() * 0.7)
    pruned_model = km.prune(converted_model, x, max_parameters=max_parameters)
    kernel_shapes = [
        layer.kernel.shape
        for layer in pruned_model.layers
        if type(layer) is layers.EinsumDense
    ]
    assert kernel_shapes[1][0] < 16
    pruned_model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), pruned_model(x))
    pruned_model.export(str(tmp_path / "saved_model"))
    loaded_model = tf.saved_model.load(tmp_path / "saved_model")
    assert_close(loaded_model.serve(x), pruned_model(x))


def test_merged_relu_keeps_activity_regularizer_and_output_name():
    inputs = keras.Input((3,))
    h = layers.ReLU(activity_regularizer="l2")(create_dense_layer()(inputs))
    model = keras.Model(
        inputs, [layers.ReLU(name=name)(create_dense_layer()(h)) for name in "ab"]
    )
    converted_model = convert_and_verify_model(model, make_normal_array(5, 3))
    assert get_layer_class_names(converted_model).count("Maxout") == 3
    assert converted_model.output_names == ["a", "b"]
    assert_close(converted_model.losses[0], model.losses[0])


def test_initializers_are_copied_unless_shape_specific():
    fixed_shape_initializer = keras.initializers.Constant(make_normal_array(3, 4))
    dense = create_dense_layer(4, "relu", kernel_initializer=fixed_shape_initializer)
    model = keras.Sequential([keras.Input((3,)), dense])
    maxout_layer = convert_and_verify_model(model, make_normal_array(5, 3)).layers[0]
    assert isinstance(maxout_layer.bias_initializer, keras.initializers.RandomNormal)
    assert isinstance(maxout_layer.kernel_initializer, km.MaxoutNormal)


def test_from_relu_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="built Sequential or functional"):
        km.from_relu(keras.Sequential([create_dense_layer()]))
    with pytest.raises(ValueError, match="`pieces` must be at least 2"):
        km.from_relu(km.maxout_mlp((2,), (2,)), pieces=1)
