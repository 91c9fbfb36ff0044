"""The `train` command: trains a classifier with a recipe, saves it and exports it."""

from collections.abc import Sequence
from typing import Any

from keras_maxout.datasets import SAMPLE_DATASET_NAME
from keras_maxout.export.exporters import validate_formats
from keras_maxout.recipes import RECIPES
from keras_maxout.runs.console import (
    format_test_errors,
    ignore_retracing_warnings,
    make_logger,
)
from keras_maxout.runs.inputs import DataSource, load_dataset
from keras_maxout.runs.metrics import evaluate_run
from keras_maxout.runs.options import (
    DEFAULT_FORMATS,
    DEFAULT_OUTPUT_DIRECTORY,
    validate_training_options,
)
from keras_maxout.runs.output_directory import OutputDirectory
from keras_maxout.runs.results import (
    list_result_files,
    raise_for_failed_exports,
    write_results,
)
from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import StrPath


def train(
    data: DataSource = SAMPLE_DATASET_NAME,
    *,
    recipe: str = "quick",
    label: str | None = None,
    epochs: int | None = None,
    seed: int = 0,
    out: StrPath = DEFAULT_OUTPUT_DIRECTORY,
    formats: Sequence[str] = DEFAULT_FORMATS,
    overwrite: bool = False,
    verbose: bool = True,
) -> dict[str, Any]:
    """Trains a classifier, evaluates it on the test split and writes it to `out`.

    This function implements `keras-maxout train`. An interrupted run resumes after its
    last completed epoch when it is repeated with the same data and arguments.

    Args:
        data: A `Dataset`, or any source that `load_data` accepts.
        recipe: `"quick"`, `"best"`, `"distort"` or `"paper"`.
        label: The label column of a CSV file, as for `load_data`.
        epochs: Overrides the recipe's number of epochs.
        seed: The random seed.
        out: The output directory for `model.keras`, the exports, `metrics.json`,
            `history.json` and, if matplotlib is installed, the figures.
        formats: The export formats: any of `"saved_model"`, `"litert"`,
            `"litert_int8"` and `"onnx"`.
        overwrite: Whether to remove the files that a previous run wrote to `out`.
        verbose: Whether to print the progress and the result.

    Returns:
        The content of `metrics.json`.

    Raises:
        ValueError: An argument or the data is invalid, or an exported file failed
            verification. In the last case, the other files are written.
        FileExistsError: A file in `out` may not be replaced.
        OSError: `out` is not writable, or is in use by another run.
        FloatingPointError: The training diverged.
        ModuleNotFoundError: A format requires an extra that is not installed.
    """
    log = make_logger(verbose)
    if recipe not in RECIPES:
        raise ValueError(
            f"`recipe` must be one of {list(RECIPES)}. {format_received(recipe=recipe)}"
        )
    recipe_options = validate_training_options(seed, epochs, min_epochs=1)
    formats = validate_formats(formats)
    dataset = load_dataset(data, label)
    log(dataset)

    output_directory = OutputDirectory(out, list_result_files(formats), overwrite)
    with (
        output_directory.acquire_lock(recipe, recipe_options) as checkpoint_directory,
        ignore_retracing_warnings(),
    ):
        model, history = RECIPES[recipe](
            dataset, backup_dir=checkpoint_directory, verbose=verbose, **recipe_options
        )
        result = evaluate_run(model, dataset, history, recipe, recipe_options["seed"])
        write_results(output_directory, result, formats, log)
    log(format_test_errors(result.metrics))
    raise_for_failed_exports(result.metrics)
    return result.metrics
