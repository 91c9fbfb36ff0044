"""Counts the errors of a preset, a recipe or a variant of one, for each seed.

Each run appends one line of JSON to --log. A run that is already there is skipped, and
an interrupted recipe resumes from its checkpoint. To judge a change, cross-validate it
under a new --name, and --compare it with an earlier one. The method `by-hand` instead
times an epoch of the baseline implementation.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import time
from pathlib import Path

import baselines
import keras
import numpy as np

import keras_maxout as km
from keras_maxout.models.presets import PRESETS

FOLD_COUNT = 6


def fit_preset(dataset, seed, backup_dir, preset="mnist", compile=(), **fields):
    """Trains a preset, with other values for `fields`, by plain `compile` and `fit`."""
    start_time = time.perf_counter()
    preset = dataclasses.replace(PRESETS[preset], **fields)
    model = km.maxout_mlp(dataset.x_train.shape[1:], preset=preset, seed=seed)
    model.compile(*compile)
    history = model.fit(
        dataset.x_train, dataset.y_train, epochs=preset.epochs, verbose=0
    ).history
    history["seconds"] = [time.perf_counter() - start_time]
    return km.export.build_inference_model(model), history


RECIPES_BY_METHOD = {
    "preset": fit_preset,
    **km.recipes.RECIPES,
    # ReLU units. These widths give about as many parameters as `quick` has on MNIST.
    "rectifier": functools.partial(
        km.recipes.quick, pieces=1, hidden_units=(400, 260, 260, 200)
    ),
}
BASELINE_METHOD = "by-hand"


def select_fold(dataset, fold_index):
    """Returns the training split, with one contiguous block as its test split."""
    x, y = dataset.x_train, dataset.y_train
    rows = np.array_split(np.arange(len(x)), FOLD_COUNT)[fold_index]
    return dataclasses.replace(
        dataset,
        x_train=np.delete(x, rows, axis=0),
        y_train=np.delete(y, rows),
        x_test=x[rows],
        y_test=y[rows],
    )


def read_runs(log_path, name, data_name):
    """Returns the logged runs of a name on a dataset, by their seed and fold."""
    lines = log_path.read_text().splitlines() if log_path.exists() else []
    return {
        (run["seed"], run["fold"]): run
        for run in map(json.loads, lines)
        if (run["name"], run["data"]) == (name, data_name)
    }


def compute_paired_difference(runs, baseline_runs):
    """Returns the mean difference in errors, its standard error and the pair count."""
    differences = [
        run["errors"] - baseline_runs[key]["errors"]
        for key, run in runs.items()
        if key in baseline_runs
    ]
    pair_count = len(differences)
    if pair_count < 2:
        raise ValueError(
            "--compare needs two runs with the same seed and fold in each."
        )
    standard_error = np.std(differences, ddof=1) / np.sqrt(pair_count)
    return np.mean(differences), standard_error, pair_count


def run_method(arguments, dataset, seed, fold_index):
    """Trains once, and returns the log entry. A fold of `None` is the test split."""
    training_seed = seed
    if fold_index is not None:
        dataset = select_fold(dataset, fold_index)
        # Folds that shared their initial weights would not be independent.
        training_seed = seed * FOLD_COUNT + fold_index
    model, history = RECIPES_BY_METHOD[arguments.method](
        dataset, seed=training_seed, backup_dir=arguments.backup, **arguments.settings
    )
    return {
        "data": dataset.name,
        "seed": seed,
        "fold": fold_index,
        "errors": dataset.count_errors(model),
        "seconds": round(sum(history["seconds"]), 1),
        "parameters": model.count_params(),
        "method": arguments.method,
        "settings": arguments.settings,
        "history": history,
    }


def evaluate_method(arguments):
    dataset = km.load_data(arguments.data)
    name = arguments.name or f"{arguments.method} {json.dumps(arguments.settings)}"
    fold_indices = [None]
    if arguments.folds is not None:
        fold_indices = arguments.folds or range(FOLD_COUNT)
    logged_runs = read_runs(arguments.log, name, dataset.name)
    for run in logged_runs.values():
        if (run["method"], run["settings"]) != (arguments.method, arguments.settings):
            raise ValueError(f"--name {name!r} is in --log with other settings.")
    runs = {}
    for key in itertools.product(arguments.seeds, fold_indices):
        run = logged_runs.get(key)
        if run is None:
            run = {"name": name, **run_method(arguments, dataset, *key)}
            with arguments.log.open("a") as log_file:
                print(json.dumps(run), file=log_file)
        runs[key] = run
        fields = ("seed", "fold", "errors", "seconds", "parameters")
        print({field: run[field] for field in fields}, flush=True)
    print(f"Mean errors: {np.mean([run['errors'] for run in runs.values()]):.1f}")
    if arguments.compare:
        baseline_runs = read_runs(arguments.log, arguments.compare, dataset.name)
        mean, standard_error, count = compute_paired_difference(runs, baseline_runs)
        print(f"Difference: {mean:+.1f} ± {standard_error:.1f} over {count} pairs")


def time_baseline_epochs(data_source):
    """Times epochs of the published recipe's first stage, with built-in layers only."""
    dataset = km.load_data(data_source).hold_out(10_000)
    x_train = dataset.x_train.reshape(-1, baselines.FEATURE_COUNT) / 255
    x_validation = dataset.x_test.reshape(-1, baselines.FEATURE_COUNT) / 255
    model = baselines.build_keras_mlp()
    optimizer = keras.optimizers.SGD(learning_rate=0.1, momentum=0.5)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    epoch_end_times = []
    timing_callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: epoch_end_times.append(time.perf_counter())
    )
    model.fit(
        x_train,
        dataset.y_train,
        batch_size=100,
        epochs=9,
        verbose=2,
        validation_data=(x_validation, dataset.y_test),
        callbacks=[timing_callback],
    )
    epoch_seconds = np.diff(epoch_end_times).mean()
    print(f"{epoch_seconds:.2f} seconds per epoch, excluding the first")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=[*RECIPES_BY_METHOD, BASELINE_METHOD])
    parser.add_argument("data", nargs="?", default="mnist")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument(
        "--folds",
        type=int,
        nargs="*",
        choices=range(FOLD_COUNT),
        help="evaluate on these sixths of the training split; by default, on all six",
    )
    parser.add_argument("--name", help="the name of these runs in the log")
    parser.add_argument("--compare", metavar="NAME", help="the baseline in the log")
    parser.add_argument(
        "--settings",
        type=json.loads,
        default={},
        help="keyword arguments of the method, as JSON",
    )
    parser.add_argument("--log", type=Path, default=Path("accuracy.jsonl"))
    parser.add_argument("--backup", type=Path, default=Path("maxout-run/.checkpoints"))
    arguments = parser.parse_args()
    if arguments.method == BASELINE_METHOD:
        time_baseline_epochs(arguments.data)
    else:
        evaluate_method(arguments)


if __name__ == "__main__":
    main()
