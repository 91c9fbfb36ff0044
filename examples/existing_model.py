"""Adds a maxout head to a trained convolutional network."""

import keras
from keras import layers

import keras_maxout as km

dataset = km.load_data("mnist-sample")
keras.utils.set_random_seed(0)


def train_and_evaluate_model(model: keras.Model) -> None:
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(dataset.x_train, dataset.y_train, batch_size=50, epochs=3, verbose=0)
    _, accuracy = model.evaluate(
        dataset.x_test, dataset.y_test, batch_size=500, verbose=0
    )
    print(f"{model.name}: {accuracy:.1%} test accuracy")


base_model = keras.Sequential(
    [
        keras.Input((28, 28)),
        layers.Reshape((28, 28, 1)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(16, 5, strides=2, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(name="features"),
        layers.Dense(10, activation="softmax"),
    ],
    name="base_model",
)
train_and_evaluate_model(base_model)

base_model.trainable = False
x = base_model.get_layer("features").output
x = km.Maxout(64, pieces=3, kernel_constraint=km.MaxNorm(2.0))(x)
x = km.HashedDropout(0.2)(x)
outputs = layers.Dense(10, activation="softmax")(x)
maxout_model = keras.Model(base_model.inputs[0], outputs, name="with_maxout_head")
train_and_evaluate_model(maxout_model)
