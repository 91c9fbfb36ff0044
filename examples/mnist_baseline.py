"""Trains a strong MNIST baseline with `compile` and `fit`, and exports it.

Usage: python mnist_baseline.py [DATA [EPOCHS]]
"""

import sys

import keras_maxout as km

dataset = km.load_data(sys.argv[1] if len(sys.argv) > 1 else "mnist-sample")
epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 20

model = km.maxout_mlp(preset="mnist")
model.compile()
model.fit(dataset.x_train, dataset.y_train, epochs=epochs)
model.export("mnist_saved_model")

print(f"{dataset.count_errors(model)} test errors of {len(dataset.y_test)}")
