"""Speed suites for the commands and their input files. They run on TensorFlow only."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from backends import BACKEND
from baselines import FEATURE_COUNT
from timing import compare_functions

import keras_maxout as km

# A CSV file repeats a block of this many MNIST examples, so its row count must be a
# multiple of this value.
CSV_BLOCK_ROW_COUNT = 3000


def benchmark_startup(data_source="mnist-sample"):
    """Times the import of Keras, `--help`, `load_data` and the start of `train`."""
    if BACKEND != "tensorflow":
        return
    functions = {
        "import keras": lambda: _run_python("-c", "import keras"),
        "--help": lambda: _run_python("-m", "keras_maxout_cli", "--help"),
        "load_data": lambda: km.load_data(data_source),
        "train, to the end of epoch 1": lambda: _run_python(
            "-m", "keras_maxout_cli", "train"
        ),
    }
    yield "start-up", compare_functions(functions, round_count=3)


def benchmark_csv_files(train_row_count=42_000, predict_row_counts=(60_000, 600_000)):
    """Times loading a file like Kaggle's digits, and measures `predict`'s memory."""
    if BACKEND != "tensorflow":
        return
    import pyarrow.csv

    with tempfile.TemporaryDirectory() as directory:
        path_by_row_count = _write_mnist_csv_files(
            directory, [train_row_count, *predict_row_counts]
        )
        train_csv_path = path_by_row_count[train_row_count]
        functions = {
            "load_data": lambda: km.load_data(train_csv_path),
            "pyarrow.csv.read_csv": lambda: pyarrow.csv.read_csv(train_csv_path),
        }
        yield f"{train_row_count:,} digits", compare_functions(functions, round_count=5)

        run_directory = Path(directory, "run")
        km.train(train_csv_path, epochs=1, out=run_directory, formats=[], verbose=False)
        functions = {
            f"{row_count:,} rows": functools.partial(
                km.predict,
                run_directory,
                path_by_row_count[row_count],
                out=run_directory / "labels.csv",
                overwrite=True,
                verbose=False,
            )
            for row_count in predict_row_counts
        }
        yield "predict", compare_functions(functions, round_count=1)


def _run_python(*arguments):
    """Runs Python in a new process until it exits or reports its first epoch."""
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=directory,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process,
    ):
        for line in process.stdout:
            if "Epoch 1/" in line:
                break
        process.kill()


def _write_mnist_csv_files(directory, row_counts):
    """Writes one file for each row count, and returns the paths by row count."""
    dataset = km.load_data()
    rows = np.column_stack(
        [dataset.y_train, dataset.x_train.reshape(-1, FEATURE_COUNT)]
    )
    rows = rows.astype(int)[:CSV_BLOCK_ROW_COUNT]
    header = ",".join(["label", *(f"pixel{index}" for index in range(FEATURE_COUNT))])
    csv_block = "".join(",".join(map(str, row)) + "\n" for row in rows.tolist())
    path_by_row_count = {
        row_count: Path(directory, f"{row_count}.csv") for row_count in row_counts
    }
    for row_count, csv_path in path_by_row_count.items():
        with csv_path.open("w") as csv_file:
            csv_file.write(f"{header}\n")
            for _ in range(row_count // len(rows)):
                csv_file.write(csv_block)
    return path_by_row_count
