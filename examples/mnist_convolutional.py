"""Trains a convolutional maxout network on MNIST.

Usage: python mnist_convolutional.py [DATA [EPOCHS]]
"""

import sys

import keras
from keras import layers

import keras_maxout as km

dataset = km.load_data(sys.argv[1] if len(sys.argv) > 1 else "mnist-sample")
epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 10
keras.utils.set_random_seed(0)

max_norm = km.MaxNorm(1.9365)
model = keras.Sequential(
    [
        keras.Input(dataset.x_train.shape[1:]),
        layers.Reshape((28, 28, 1)),
        layers.Rescaling(1 / 255),
        km.HashedDropout(0.1),
        km.MaxoutConv2D(24, 5, pieces=2, kernel_constraint=max_norm),
        layers.MaxPooling2D(2),
        km.HashedDropout(0.2),
        km.MaxoutConv2D(48, 5, pieces=2, kernel_constraint=max_norm),
        layers.MaxPooling2D(2),
        layers.Flatten(),
        km.HashedDropout(0.3),
        km.Maxout(128, pieces=2, kernel_constraint=max_norm),
        km.HashedDropout(0.3),
        layers.Dense(10, activation="softmax"),
    ]
)
batches = km.recipes.batches(dataset.x_train, dataset.y_train, 100)
learning_rate_schedule = keras.optimizers.schedules.CosineDecay(
    0.002, epochs * len(batches)
)
model.compile(
    keras.optimizers.Adam(learning_rate_schedule), "sparse_categorical_crossentropy"
)
model.fit(batches, epochs=epochs, shuffle=False, verbose=2)

probabilities = model.predict(dataset.x_test, batch_size=1000, verbose=0)
error_count = (probabilities.argmax(axis=1) != dataset.y_test).sum()
print(f"{error_count} test errors of {len(dataset.y_test)}")
