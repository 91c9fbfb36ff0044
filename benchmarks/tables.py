"""Compares `quick` with scikit-learn's MLP and logistic regression on tabular data.

Without arguments it runs synthetic data sets, each of which targets one failure mode
of a recipe. Otherwise pass CSV files with no header and the label in the last column,
or names of scikit-learn's data sets, such as wine. `quick` gets the raw features, and
the baselines standardized ones. Each seed tests on another quarter of a real data set.
"""

import argparse
import collections
import warnings
from pathlib import Path

import numpy as np
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import keras_maxout as km

ROW_COUNT = 1800
TRAIN_ROW_COUNT = 800
# The bound on maxout's error rate is MAX_ERROR_RATIO times the MLP's error rate, plus
# ERROR_RATE_TOLERANCE.
MAX_ERROR_RATIO = 1.15
ERROR_RATE_TOLERANCE = 0.015


def generate_synthetic_datasets(seed):
    """Yields `(name, x, y)`. The first `TRAIN_ROW_COUNT` rows are for training."""
    rng = np.random.default_rng(seed)

    y = rng.integers(2, size=ROW_COUNT)
    x = np.column_stack([rng.uniform(0, 100, (ROW_COUNT, 6)), y])
    yield "a flag among percentages", x, y

    x = rng.integers(1, 6, (ROW_COUNT, 8))
    y = x[:, 0] > 3
    x[0, 0] = 99
    yield "ratings with a 99", x, y

    ages = rng.integers(18, 80, ROW_COUNT)
    x = np.column_stack([ages, rng.normal(size=(ROW_COUNT, 4))])
    x[0, 0] = -9999
    yield "ages with a -9999", x, ages > 48

    x = rng.normal(size=(ROW_COUNT, 50))
    yield "one useful column of 50", x, x[:, 0] > 0

    x = rng.normal(size=(ROW_COUNT, 20))
    yield "a rare class", x, x[:, 0] + x[:, 1] > 2.2

    categories = rng.integers(30, size=(ROW_COUNT, 5))
    x = np.eye(30)[categories].reshape(ROW_COUNT, -1)
    scores = x @ rng.normal(size=150)
    yield "one-hot categories", x, scores > np.median(scores)

    x = rng.normal(size=(ROW_COUNT, 10))
    is_training_row = np.arange(ROW_COUNT) < TRAIN_ROW_COUNT
    is_label_flipped = (rng.random(ROW_COUNT) < 0.2) & is_training_row
    y = x @ rng.normal(size=10) > 0
    yield "a fifth of the labels wrong", x, y ^ is_label_flipped

    x = rng.normal(size=(ROW_COUNT, 8)) @ rng.normal(size=(8, 200))
    y = rng.integers(2, size=ROW_COUNT)
    noise = rng.normal(size=x.shape) / 10
    signal = np.outer(y - 0.5, rng.normal(size=200)) / 20
    x += noise + signal
    yield "a signal of low variance", x, y


def load_real_dataset(data_source):
    """Returns `(x, y)` from a CSV file or from a data set of scikit-learn."""
    if not data_source.endswith(".csv"):
        return getattr(datasets, f"load_{data_source}")(return_X_y=True)
    cells = np.loadtxt(data_source, str, delimiter=",")
    return cells[:, :-1].astype(float), cells[:, -1]


def iter_splits(data_sources, seed):
    """Yields a name and `(x_train, y_train, x_test, y_test)` for each data set."""
    if not data_sources:
        for dataset_name, x, y in generate_synthetic_datasets(seed):
            x_train, x_test = np.split(x, [TRAIN_ROW_COUNT])
            y_train, y_test = np.split(y, [TRAIN_ROW_COUNT])
            yield dataset_name, (x_train, y_train, x_test, y_test)
    for data_source in data_sources:
        x, y = load_real_dataset(data_source)
        x_train, x_test, y_train, y_test = train_test_split(
            x, y, random_state=seed, stratify=y
        )
        yield Path(data_source).stem, (x_train, y_train, x_test, y_test)


def count_baseline_errors(split, seed):
    """Returns the test errors of scikit-learn's MLP and of logistic regression."""
    x_train, y_train, x_test, y_test = split
    classifiers = MLPClassifier(max_iter=1000, random_state=seed), LogisticRegression()
    error_counts = []
    for classifier in classifiers:
        pipeline = make_pipeline(StandardScaler(), classifier).fit(x_train, y_train)
        error_counts.append(np.count_nonzero(pipeline.predict(x_test) != y_test))
    return error_counts


def count_maxout_errors(split, seed, preset_epochs=None):
    """Returns the test errors of `quick`, or of the preset after `preset_epochs`."""
    dataset = km.Dataset.from_arrays(*split)
    if preset_epochs is None:
        model, _ = km.recipes.quick(dataset, seed=seed, verbose=False)
    else:
        model = km.maxout_mlp(
            dataset.x_train.shape[1:],
            output_units=len(dataset.classes),
            seed=seed,
            preset="tabular",
        )
        model.compile()
        model.fit(dataset.x_train, dataset.y_train, epochs=preset_epochs, verbose=0)
    return dataset.count_errors(model)


def print_result_row(dataset_name, row_and_error_counts):
    """Prints the number of test rows, then the errors of maxout and the baselines."""
    row_count, maxout_error_count, mlp_error_count, _ = row_and_error_counts
    line = f"{dataset_name:30}" + "".join(
        f"{count:8}" for count in row_and_error_counts
    )
    error_bound = MAX_ERROR_RATIO * mlp_error_count + ERROR_RATE_TOLERANCE * row_count
    if maxout_error_count > error_bound:
        line += "  exceeds the error bound"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument(
        "--preset-epochs",
        type=int,
        help="instead of `quick`, fit the preset 'tabular' for this many epochs",
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    counts_by_dataset = collections.defaultdict(int)
    print(f"{'':30}    rows  maxout     MLP  linear")
    for seed in arguments.seeds:
        for dataset_name, split in iter_splits(arguments.tables, seed):
            *_, y_test = split
            row_and_error_counts = [
                len(y_test),
                count_maxout_errors(split, seed, arguments.preset_epochs),
                *count_baseline_errors(split, seed),
            ]
            counts_by_dataset[dataset_name] += np.array(row_and_error_counts)
            print_result_row(dataset_name, row_and_error_counts)
    print("All seeds:")
    for dataset_name, row_and_error_counts in counts_by_dataset.items():
        print_result_row(dataset_name, row_and_error_counts)
    # Add-one smoothing keeps a count of zero errors from dominating the mean.
    smoothed_counts = np.array(list(counts_by_dataset.values())) + 1
    _, maxout_counts, mlp_counts, linear_counts = smoothed_counts.T
    for baseline_name, baseline_counts in (
        ("the MLP", mlp_counts),
        ("the better baseline", np.minimum(mlp_counts, linear_counts)),
    ):
        mean_ratio = np.exp(np.log(maxout_counts / baseline_counts).mean())
        print(f"Error ratio to {baseline_name}, geometric mean: {mean_ratio:.2f}")


if __name__ == "__main__":
    main()
