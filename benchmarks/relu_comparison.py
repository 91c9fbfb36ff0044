"""Compares maxout with ReLU, at equal parameter counts and at equal training time.

Every model gets the same tuning: the best of four learning rates on a held-out sixth of
the training split. It then trains on the whole split once for each seed. Each run
appends one line of JSON to --log and is not repeated, so a comparison can resume.
"""

import argparse
import functools
import json
import math
from pathlib import Path

import keras
import numpy as np
from keras import layers
from timing import time_interleaved

import keras_maxout as km

BATCH_SIZE = 250
LEARNING_RATES = (0.001, 0.003, 0.01, 0.03)
MLP_EPOCHS = 10
PRETRAINING_EPOCHS = 4
FINE_TUNING_EPOCHS = 3
PARAMETER_COUNT_BY_SIZE = {"small": 25_000, "large": 250_000}
TIMED_STEP_COUNT = 100
TIMED_ROUND_COUNT = 7
# The name of the ReLU model in the output and in the keys of the log.
RELU_MODEL_NAME = "rectifiers"


def build_mlp(_dataset, seed, *, parameter_count, pieces, dropout_rate):
    """Builds an MLP with two hidden layers of equal width; ReLU if `pieces` is 1."""
    # Solve for `units`. Excluding the output biases, `parameter_count` is
    # pieces * units * (784 + 1) + pieces * units * (units + 1) + 10 * units.
    units = round(np.roots([pieces, 786 * pieces + 10, -parameter_count]).max())
    if pieces > 1:
        hidden_layers = [km.Maxout(units, pieces) for _ in range(2)]
    else:
        hidden_layers = [
            layers.Dense(units, "relu", kernel_initializer="he_normal")
            for _ in range(2)
        ]
    model = keras.Sequential([keras.Input((28, 28)), layers.Flatten()])
    model.add(layers.Rescaling(1 / 255))
    for layer_index, layer in enumerate(hidden_layers):
        model.add(layer)
        model.add(km.HashedDropout(dropout_rate, seed=1000 * (2 * seed + layer_index)))
    model.add(layers.Dense(10))
    return model


def build_convnet():
    """Builds a small ResNet, with batch normalization and one residual connection."""

    def apply_conv_block(h, filters, strides=1):
        h = layers.Conv2D(filters, 3, strides, padding="same", use_bias=False)(h)
        return layers.BatchNormalization(momentum=0.9)(h)

    images = keras.Input((28, 28))
    h = layers.Rescaling(1 / 255)(layers.Reshape((28, 28, 1))(images))
    h = layers.ReLU()(apply_conv_block(h, 12, strides=2))
    h = layers.ReLU()(apply_conv_block(h, 24, strides=2))
    h = layers.ReLU()(h + apply_conv_block(h, 24))
    return keras.Model(images, layers.Dense(10)(layers.Flatten()(h)))


def compile_model(model, learning_rate, step_count):
    learning_rate_schedule = keras.optimizers.schedules.CosineDecay(
        learning_rate, step_count
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.AdamW(learning_rate_schedule, weight_decay=0.05), loss
    )


def train_model(model, dataset, learning_rate, step_count, seed):
    batches = km.recipes.batches(
        dataset.x_train, dataset.y_train, BATCH_SIZE, step_count, seed
    )
    compile_model(model, learning_rate, step_count)
    model.fit(batches, shuffle=False, verbose=0)


def measure_step_seconds(models, dataset):
    """Returns the median seconds per training step of each value of `models`."""
    batches = km.recipes.batches(
        dataset.x_train, dataset.y_train, BATCH_SIZE, TIMED_STEP_COUNT
    )
    functions = {}
    for model_name, model in models.items():
        compile_model(model, learning_rate=0.001, step_count=1000)
        functions[model_name] = functools.partial(
            model.fit, batches, shuffle=False, verbose=0
        )
    seconds_by_name = time_interleaved(functions, TIMED_ROUND_COUNT)
    return [
        float(np.median(seconds)) / TIMED_STEP_COUNT
        for seconds in seconds_by_name.values()
    ]


class ComparisonRunner:
    """Runs comparisons on one data set, and caches each measurement in a log file.

    A model builder is a function from `(dataset, seed)` to an uncompiled model.
    """

    def __init__(self, data_source, seeds, log_path):
        self.seeds = seeds
        self.log_path = log_path
        self.dataset = km.load_data(data_source)
        self.tuning_dataset = self.dataset.hold_out(len(self.dataset.x_train) // 6)
        self.steps_per_epoch = math.ceil(len(self.dataset.x_train) / BATCH_SIZE)

    def compare_mlps(self, size_name):
        """Compares MLPs of equal parameter counts, with and without dropout."""
        piece_count_by_model = {RELU_MODEL_NAME: 1, "2 pieces": 2, "4 pieces": 4}
        for dropout_rate in (0.0, 0.25):
            model_builders = {
                model_name: functools.partial(
                    build_mlp,
                    parameter_count=PARAMETER_COUNT_BY_SIZE[size_name],
                    pieces=pieces,
                    dropout_rate=dropout_rate,
                )
                for model_name, pieces in piece_count_by_model.items()
            }
            title = f"{size_name}, dropout {dropout_rate}"
            self._compare_models(
                title, model_builders, MLP_EPOCHS * self.steps_per_epoch
            )

    def compare_fine_tuning(self):
        """Compares fine-tuning a pretrained ReLU convnet and its `from_relu` copy."""
        pretrained_weights_cache = {}

        def build_pretrained_model(dataset, seed):
            cache_key = (id(dataset), seed)
            if cache_key not in pretrained_weights_cache:
                model = build_convnet()
                step_count = PRETRAINING_EPOCHS * self.steps_per_epoch
                train_model(model, dataset, 0.01, step_count, seed + 100)
                pretrained_weights_cache[cache_key] = model.get_weights()
            model = build_convnet()
            model.set_weights(pretrained_weights_cache[cache_key])
            return model

        def build_converted_model(dataset, seed):
            return km.from_relu(build_pretrained_model(dataset, seed), verbose=False)

        model_builders = {
            RELU_MODEL_NAME: build_pretrained_model,
            "2 pieces": build_converted_model,
        }
        step_count = FINE_TUNING_EPOCHS * self.steps_per_epoch
        self._compare_models("converted", model_builders, step_count)

    def _compare_models(self, title, model_builders, step_count):
        """Compares models at `step_count` steps and at the first's training time."""

        @functools.cache
        def build_models():
            keras.utils.set_random_seed(0)
            return {
                model_name: build_model(self.tuning_dataset, 0)
                for model_name, build_model in model_builders.items()
            }

        step_seconds = self._get_cached_measurement(
            f"{title}, seconds",
            lambda: measure_step_seconds(build_models(), self.dataset),
        )
        parameter_counts = self._get_cached_measurement(
            f"{title}, sizes",
            lambda: [model.count_params() for model in build_models().values()],
        )
        for (model_name, build_model), model_step_seconds, parameter_count in zip(
            model_builders.items(), step_seconds, parameter_counts, strict=True
        ):
            description = f"{title}, {model_name}"
            learning_rate = self._select_learning_rate(
                description, build_model, step_count
            )
            equal_time_step_count = round(
                step_count * step_seconds[0] / model_step_seconds
            )
            step_count_by_budget = {"steps": step_count, "time": equal_time_step_count}
            for budget_name, budget_step_count in step_count_by_budget.items():
                error_counts = [
                    self._count_errors(
                        description,
                        build_model,
                        self.dataset,
                        learning_rate,
                        budget_step_count,
                        seed,
                    )
                    for seed in self.seeds
                ]
                print(
                    f"{description}, {parameter_count:,} parameters, "
                    f"learning rate {learning_rate}, equal {budget_name} "
                    f"({budget_step_count} steps): {np.mean(error_counts):.0f} ± "
                    f"{np.std(error_counts, ddof=1):.0f} {error_counts}",
                    flush=True,
                )

    def _select_learning_rate(self, description, build_model, step_count):
        def count_validation_errors(learning_rate):
            return self._count_errors(
                description,
                build_model,
                self.tuning_dataset,
                learning_rate,
                step_count,
                seed=0,
            )

        return min(LEARNING_RATES, key=count_validation_errors)

    def _count_errors(
        self, description, build_model, dataset, learning_rate, step_count, seed
    ):
        def train_and_count_errors():
            keras.utils.set_random_seed(seed)
            model = build_model(dataset, seed)
            train_model(model, dataset, learning_rate, step_count, seed)
            return dataset.count_errors(model)

        split_name = "test" if dataset is self.dataset else "validation"
        cache_key = (
            f"{description}, {split_name}, {step_count} steps, {learning_rate}, {seed}"
        )
        return self._get_cached_measurement(cache_key, train_and_count_errors)

    def _get_cached_measurement(self, cache_key, measure_value):
        """Returns the value logged for `cache_key`, or logs `measure_value()`."""
        log_lines = (
            self.log_path.read_text().splitlines() if self.log_path.exists() else []
        )
        logged_values = dict(json.loads(line) for line in log_lines)
        if cache_key in logged_values:
            return logged_values[cache_key]
        value = measure_value()
        with self.log_path.open("a") as log_file:
            print(json.dumps([cache_key, value]), file=log_file)
        return value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=[*PARAMETER_COUNT_BY_SIZE, "converted"])
    parser.add_argument("data", nargs="?", default="fashion_mnist")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--log", type=Path, default=Path("rectifiers.jsonl"))
    arguments = parser.parse_args()
    runner = ComparisonRunner(arguments.data, arguments.seeds, arguments.log)
    if arguments.network == "converted":
        runner.compare_fine_tuning()
    else:
        runner.compare_mlps(arguments.network)


if __name__ == "__main__":
    main()
