"""Classifies a 28 x 28 image with an exported SavedModel, using TensorFlow only.

Usage: python serve.py [DIR]

DIR is an output directory of `keras-maxout train`, its `saved_model` subdirectory, or a
directory that `model.export` wrote.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

directory = Path(sys.argv[1] if len(sys.argv) > 1 else "maxout-run")
if (directory / "saved_model").is_dir():
    directory /= "saved_model"
saved_model = tf.saved_model.load(directory)
# Only a model that was exported with its classes has `predict_labels`.
if "predict_labels" in saved_model.signatures:
    serving_function = saved_model.signatures["predict_labels"]
else:
    serving_function = saved_model.signatures["serving_default"]

# A vertical stroke, in the value range of the training data: 0 to 255.
image = tf.pad(tf.fill((20, 2), 255.0), [[4, 4], [13, 13]])
input_spec = serving_function.structured_input_signature[1]["features"]
features = tf.reshape(tf.cast(image, input_spec.dtype), (1, *input_spec.shape[1:]))
outputs = serving_function(features=features)

probabilities = outputs["probabilities"].numpy()[0]
if len(probabilities) == 1:
    # One sigmoid unit is the probability of the second class.
    probabilities = np.array([1 - probabilities[0], probabilities[0]])
if "labels" in outputs:
    predicted_label = outputs["labels"].numpy()[0]
else:
    predicted_label = probabilities.argmax()
if isinstance(predicted_label, bytes):
    predicted_label = predicted_label.decode()
print(f"Predicted class: {predicted_label}, with probability {probabilities.max():.0%}")
