"""Trains a regression model on a table with text and missing values, and exports it.

The SavedModel takes the raw columns. String inputs need the TensorFlow backend, and
the table needs pandas.

Usage: python mixed_table.py [FILE.csv TARGET]
"""

import sys

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers, ops

import keras_maxout as km

EPOCHS = 30
BATCH_SIZE = 64


def generate_rent_table(row_count=3000):
    rng = np.random.default_rng(0)
    town = rng.choice(["Aarau", "Genève", "Zug"], row_count)
    area = rng.uniform(30, 150, row_count)
    age = rng.uniform(0, 100, row_count)
    rent = area * np.where(town == "Zug", 35, 22) + 8 * abs(age - 50)
    table = pd.DataFrame({"town": town, "area": area, "age": age})
    is_missing = rng.random(table.shape) < 0.02
    return table.mask(is_missing).assign(rent=rent)


def convert_to_tensors(table):
    """Returns a tensor for each column. A missing number is NaN, missing text is ""."""
    numeric_column_names = table.select_dtypes(["number", "bool"]).columns
    tensors_by_input_name = {}
    for column_index, (column_name, column) in enumerate(table.items()):
        if column_name in numeric_column_names:
            column_values = column.to_numpy("float32")
        else:
            column_values = column.fillna("").to_numpy(str)
        tensors_by_input_name[f"column_{column_index}"] = tf.constant(
            column_values[:, None]
        )
    return tensors_by_input_name


def encode_column(column, training_values):
    """One-hot encodes text. Standardizes numbers and adds a missing-value indicator."""
    if column.dtype == "string":
        lookup_layer = layers.StringLookup(max_tokens=200, output_mode="one_hot")
        lookup_layer.adapt(training_values)
        return lookup_layer(column)
    is_missing = ops.isnan(column)
    standard_deviation = np.nanstd(training_values)
    if standard_deviation == 0:
        standard_deviation = 1
    standardized_column = (column - np.nanmean(training_values)) / standard_deviation
    imputed_column = ops.where(is_missing, 0.0, standardized_column)
    return ops.hstack([imputed_column, ops.cast(is_missing, "float32")])


keras.utils.set_random_seed(0)
if len(sys.argv) > 1:
    table = pd.read_csv(sys.argv[1])
    target_column = sys.argv[2]
else:
    table = generate_rent_table()
    target_column = "rent"
table = table.dropna(subset=target_column).sample(frac=1, random_state=0)
train_row_count = len(table) * 4 // 5
y = table.pop(target_column).to_numpy("float32")
y_train, y_test = np.split(y, [train_row_count])
x_train = convert_to_tensors(table[:train_row_count])
x_test = convert_to_tensors(table[train_row_count:])

inputs = {
    name: keras.Input((1,), dtype=column_values.dtype.name, name=name)
    for name, column_values in x_train.items()
}
features = ops.hstack(
    [
        encode_column(inputs[name], column_values.numpy())
        for name, column_values in x_train.items()
    ]
)
mlp = km.maxout_mlp(
    input_shape=features.shape[1:],
    hidden_units=(64, 32),
    output_units=1,
    pieces=2,
    output_activation=None,
)
# The MLP predicts the standardized target, and this layer restores its scale.
rescaling_layer = layers.Rescaling(float(y_train.std()), offset=float(y_train.mean()))
model = keras.Model(inputs, rescaling_layer(mlp(features)))
step_count = EPOCHS * train_row_count // BATCH_SIZE
learning_rate_schedule = keras.optimizers.schedules.CosineDecay(0.01, step_count)
model.compile(keras.optimizers.AdamW(learning_rate_schedule), "mae")
model.fit(x_train, y_train, batch_size=BATCH_SIZE, epochs=EPOCHS, verbose=0)
model.export("table_saved_model", verbose=False)

saved_model = tf.saved_model.load("table_saved_model")
predictions = saved_model.serve(x_test).numpy().ravel()
model_error = np.abs(y_test - predictions).mean()
baseline_error = np.abs(y_test - np.median(y_train)).mean()
print("Inputs:", dict(zip(inputs, table.columns, strict=True)))
print(f"Mean absolute error in {target_column}: {model_error:.4g}")
print(f"Baseline that predicts the median: {baseline_error:.4g}")
