"""The `prune` command: prunes a classifier, fine-tunes it, saves it and exports it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_maxout import pruning
from keras_maxout.datasets import Dataset
from keras_maxout.export import ExportableModel
from keras_maxout.export.exporters import validate_formats
from keras_maxout.layers import PrincipalComponents
from keras_maxout.recipes import History, fine_tune
from keras_maxout.runs.console import (
    format_pruning_table,
    format_test_errors,
    ignore_retracing_warnings,
    make_logger,
)
from keras_maxout.runs.inputs import (
    DataSource,
    ModelSource,
    get_model_path,
    load_model_and_data,
)
from keras_maxout.runs.metrics import compute_pruning_metrics, evaluate_run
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
from keras_maxout.utils.layer_tree import flatten_layers
from keras_maxout.utils.run_files import METRICS_FILE, MODEL_FILE
from keras_maxout.utils.types import StrPath
from keras_maxout.utils.validation import validate_float

_DEFAULT_REMOVED_FRACTION = 0.62
_MAX_SAMPLE_SIZE = 5000
_BATCH_SIZE = 1000
_PROBABILITY_SUM_TOLERANCE = 0.02
# An output corresponds to a class only if their confusion matrix cell has this count
# or more.
_MIN_CORRESPONDING_COUNT = 5
_DATA_MISMATCH_HINT = (
    "Pass the data that the model was trained on. To preserve its class order, keep it "
    f"as {MODEL_FILE} next to its {METRICS_FILE}."
)


def prune(
    model: ModelSource,
    data: DataSource,
    *,
    label: str | None = None,
    remove: float | None = None,
    epochs: int | None = None,
    seed: int = 0,
    out: StrPath = DEFAULT_OUTPUT_DIRECTORY,
    formats: Sequence[str] = DEFAULT_FORMATS,
    overwrite: bool = False,
    verbose: bool = True,
) -> dict[str, Any]:
    """Prunes a classifier on the training split, fine-tunes it and writes it to `out`.

    This function implements `keras-maxout prune`. An interrupted run resumes as it does
    for `train`.

    Args:
        model: A model from features to class probabilities, its `.keras` file, or an
            output directory of `train`.
        data: A `Dataset`, or any source that `load_data` accepts.
        label: The label column of a CSV file. Defaults to the column that the model
            was trained on.
        remove: The minimum fraction of the parameters to remove. 0 removes only the
            pieces that never win. The default is 62% of those outside any
            `PrincipalComponents`, which cannot be pruned.
        epochs: Overrides the number of epochs of `fine_tune`. 0 skips fine-tuning.
        seed: The random seed.
        out: The output directory, which receives the same files as for `train`.
        formats: The export formats, as for `train`.
        overwrite: Whether to remove the files that a previous run wrote to `out`.
        verbose: Whether to print the progress and the result.

    Returns:
        The content of `metrics.json`. Its key `before` has the metrics of the original
        model.

    Raises:
        ValueError: An argument is invalid, `model` is not a classifier of `data`, or an
            exported file failed verification. In the last case, the other files are
            written.
        FileExistsError: A file in `out` may not be replaced.
        OSError: `out` is not writable, or is in use by another run.
        FloatingPointError: The fine-tuning diverged.
        ModuleNotFoundError: A format requires an extra that is not installed.
    """
    log = make_logger(verbose)
    if remove is not None:
        remove = validate_float("remove", remove, minimum=0, below=1)
    recipe_options = validate_training_options(seed, epochs, min_epochs=0)
    formats = validate_formats(formats)
    input_paths = [] if isinstance(model, keras.Model) else [get_model_path(model)]
    output_directory = OutputDirectory(
        out, list_result_files(formats), overwrite, input_paths=input_paths
    )
    model, dataset = load_model_and_data(model, data, label)
    log(dataset)

    run_settings = ("prune", remove, recipe_options)
    with (
        output_directory.acquire_lock(*run_settings) as checkpoint_directory,
        ignore_retracing_warnings(),
    ):
        _validate_classifier(model, dataset)
        max_parameter_count = _compute_parameter_budget(model, remove)
        pruned_model = pruning.prune(model, dataset.x_train, max_parameter_count)
        if isinstance(pruned_model, ExportableModel):
            pruned_model.classes = dataset.classes
            pruned_model.columns = dataset.columns
        history: History = {"loss": [], "seconds": []}
        if epochs != 0:
            history = fine_tune(
                pruned_model,
                dataset,
                teacher=model,
                backup_dir=checkpoint_directory,
                verbose=verbose,
                **recipe_options,
            )
        result = evaluate_run(
            pruned_model, dataset, history, "prune", recipe_options["seed"]
        )
        result.metrics.update(compute_pruning_metrics(model, pruned_model, dataset))
        write_results(output_directory, result, formats, log)
    log(format_pruning_table(result.metrics))
    log(format_test_errors(result.metrics))
    raise_for_failed_exports(result.metrics)
    return result.metrics


def _compute_parameter_budget(model: keras.Model, remove: float | None) -> int:
    """Returns the maximum number of parameters in the pruned model."""
    if remove is not None:
        return max(1, int(model.count_params() * (1 - remove)))
    fixed_count = sum(
        layer.count_params()
        for layer in flatten_layers(model)
        if isinstance(layer, PrincipalComponents)
    )
    prunable_count = model.count_params() - fixed_count
    return fixed_count + int(prunable_count * (1 - _DEFAULT_REMOVED_FRACTION))


def _validate_classifier(model: keras.Model, dataset: Dataset) -> None:
    """Raises `ValueError` unless `model` predicts the classes of `dataset`."""
    shuffled_indices = np.random.default_rng(0).permutation(len(dataset.y_train))
    sample_indices = shuffled_indices[:_MAX_SAMPLE_SIZE]
    x = dataset.x_train[sample_indices]
    y = dataset.y_train[sample_indices]
    outputs = model.predict(x, batch_size=_BATCH_SIZE, verbose=0)
    if not _is_probability_matrix(outputs, len(dataset.classes)):
        raise ValueError(
            f"`model` must end in a softmax over the {len(dataset.classes)} classes of "
            "`data`. For any other model, call `keras_maxout.prune` and then `fit`."
        )
    confusion_matrix = dataset.confusion(y, outputs.argmax(axis=1))
    _validate_accuracy(confusion_matrix)
    _validate_class_order(confusion_matrix, dataset.classes)


def _is_probability_matrix(outputs: Any, class_count: int) -> bool:
    # A model with several outputs returns a list or a dict, which has no shape.
    return (
        getattr(outputs, "shape", ())[1:] == (class_count,)
        and (outputs >= 0).all()
        and np.allclose(outputs.sum(axis=1), 1, atol=_PROBABILITY_SUM_TOLERANCE)
    )


def _validate_accuracy(confusion_matrix: np.ndarray) -> None:
    """Rejects an accuracy that is at most two standard deviations above chance."""
    example_count = confusion_matrix.sum()
    correct_count = confusion_matrix.trace()
    true_class_counts = confusion_matrix.sum(axis=1)
    predicted_class_counts = confusion_matrix.sum(axis=0)
    chance_correct_count = true_class_counts @ predicted_class_counts / example_count
    chance_accuracy = chance_correct_count / example_count
    binomial_variance = chance_correct_count * (1 - chance_accuracy)
    if correct_count <= chance_correct_count + 2 * np.sqrt(binomial_variance):
        raise ValueError(
            f"The accuracy of `model` on `data` is at chance level: {correct_count:,} "
            f"of {example_count:,} training examples. {_DATA_MISMATCH_HINT}"
        )


def _validate_class_order(
    confusion_matrix: np.ndarray, classes: Sequence[object]
) -> None:
    """Rejects an output that corresponds to a class with a different index.

    An output corresponds to a class if their cell of `confusion_matrix` holds the
    majority of both its row and its column.
    """
    true_class_counts = confusion_matrix.sum(axis=1)
    predicted_class_counts = confusion_matrix.sum(axis=0)
    is_majority = (
        confusion_matrix
        > np.maximum.outer(true_class_counts, predicted_class_counts) / 2
    )
    is_corresponding = is_majority & (confusion_matrix >= _MIN_CORRESPONDING_COUNT)
    is_mostly_misclassified = confusion_matrix.diagonal() < true_class_counts / 2
    mismatch_indices = np.argwhere(is_corresponding & is_mostly_misclassified)
    if len(mismatch_indices) > 0:
        class_index, output_index = mismatch_indices[0]
        raise ValueError(
            f"Output {output_index} of `model` corresponds to the label "
            f"{classes[class_index]!r}, not {classes[output_index]!r}. "
            + _DATA_MISMATCH_HINT
        )
