"""The `inspect` command: writes a table and figures of a model's piece usage."""

from keras_maxout.inspection import Usage, piece_usage
from keras_maxout.runs.console import make_logger
from keras_maxout.runs.inputs import (
    DataSource,
    ModelSource,
    infer_image_shape,
    load_model_and_data,
)
from keras_maxout.runs.inspection_figures import save_inspection_figures
from keras_maxout.runs.options import DEFAULT_OUTPUT_DIRECTORY
from keras_maxout.runs.output_directory import OutputDirectory
from keras_maxout.utils.run_files import INSPECTION_FIGURE_FILES, PIECE_USAGE_FILE
from keras_maxout.utils.types import StrPath
from keras_maxout.utils.validation import require_extra


def inspect(
    model: ModelSource,
    data: DataSource,
    *,
    label: str | None = None,
    out: StrPath = DEFAULT_OUTPUT_DIRECTORY,
    overwrite: bool = False,
    verbose: bool = True,
) -> Usage:
    """Measures a model's piece usage on the training split, and plots its layers.

    This function implements `keras-maxout inspect`.

    Args:
        model: A model, a `.keras` file, or an output directory of `train` or `prune`.
        data: A `Dataset`, or any source that `load_data` accepts.
        label: The label column of a CSV file. Defaults to the column that the model
            was trained on.
        out: The output directory for `usage.txt` and the figures.
        overwrite: Whether those files may replace the ones of a previous call.
        verbose: Whether to print the usage table.

    Returns:
        The result of `piece_usage`.

    Raises:
        ValueError: The model cannot be loaded, or `data` does not match it.
        FileExistsError: A file in `out` may not be replaced.
        OSError: `out` is not writable, or is in use by another run.
        ModuleNotFoundError: The `plot` extra is not installed.
    """
    require_extra("plot", "matplotlib")
    log = make_logger(verbose)
    output_directory = OutputDirectory(
        out,
        [*INSPECTION_FIGURE_FILES, PIECE_USAGE_FILE],
        overwrite,
        keep_other_outputs=True,
    )
    model, dataset = load_model_and_data(model, data, label)
    image_shape = infer_image_shape(dataset.x_train)
    example_shape = dataset.x_train.shape[1:] if image_shape is None else image_shape
    with output_directory.acquire_lock("inspect"):
        usage = piece_usage(model, dataset.x_train)
        log(usage)
        with output_directory.stage_files(log) as staging_directory:
            (staging_directory / PIECE_USAGE_FILE).write_text(f"{usage}\n", "utf-8")
            save_inspection_figures(
                staging_directory, model, dataset, usage, example_shape
            )
    return usage
