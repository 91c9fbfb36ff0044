"""Writing the results of `train` and `prune` to the output directory."""

import importlib.util
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from keras_maxout.export import exporters
from keras_maxout.export.verification import ExportReport, verify_exports
from keras_maxout.runs.checksums import compute_checksum
from keras_maxout.runs.console import LogFunction
from keras_maxout.runs.inputs import infer_image_shape
from keras_maxout.runs.metrics import Metrics, RunResult
from keras_maxout.runs.output_directory import OutputDirectory
from keras_maxout.runs.training_figures import save_training_figures
from keras_maxout.utils.errors import summarize_error
from keras_maxout.utils.run_files import (
    HISTORY_FILE,
    METRICS_FILE,
    MODEL_FILE,
    TRAINING_FIGURE_FILES,
)


def list_result_files(format_names: Sequence[str]) -> list[str]:
    """Returns the file and directory names that `write_results` may write."""
    export_file_names = [
        exporters.FORMATS[format_name].file_name for format_name in format_names
    ]
    return [
        MODEL_FILE,
        *export_file_names,
        METRICS_FILE,
        HISTORY_FILE,
        *TRAINING_FIGURE_FILES,
    ]


def write_results(
    output_directory: OutputDirectory,
    result: RunResult,
    format_names: Sequence[str],
    log: LogFunction,
) -> None:
    """Writes the model, its verified exports, the figures, the history and the metrics.

    Args:
        output_directory: The destination, whose lock the caller holds.
        result: The run. Its `metrics` gain the keys `model_sha256` and `exports`.
        format_names: Keys of `exporters.FORMATS`.
        log: Receives a line for each export, and the names of the files.

    Raises:
        OSError: The model cannot be saved or exported.
    """
    with output_directory.stage_files(log) as staging_directory:
        model_path = staging_directory / MODEL_FILE
        try:
            result.model.save(model_path)
            exporters.export_model(
                result.model,
                format_names,
                staging_directory,
                result.data.x_train,
                result.data.classes,
                result.data.columns,
            )
        # On a full disk, each library raises its own exception type.
        except Exception as error:
            raise OSError(
                f"Cannot write the model to '{output_directory.path}': "
                f"{summarize_error(error)}. The checkpoints are kept; fix the cause "
                "and run the same command again to resume."
            ) from error
        result.metrics["model_sha256"] = compute_checksum(model_path)
        result.metrics["exports"] = _verify_and_filter_exports(
            result, model_path, format_names, log
        )
        if importlib.util.find_spec("matplotlib"):
            image_shape = infer_image_shape(result.data.x_test)
            save_training_figures(staging_directory, result, image_shape)
        _write_json(staging_directory / HISTORY_FILE, result.history)
        _write_json(staging_directory / METRICS_FILE, result.metrics)


def raise_for_failed_exports(metrics: Metrics) -> None:
    """Raises `ValueError` if `write_results` omitted an export."""
    error_messages = [
        f"{report['file']} failed verification and was omitted: {report['problem']}."
        for report in metrics["exports"].values()
        if report["problem"]
    ]
    if error_messages:
        raise ValueError(f"{' '.join(error_messages)} The other files were written.")


def _verify_and_filter_exports(
    result: RunResult, model_path: Path, format_names: Sequence[str], log: LogFunction
) -> dict[str, ExportReport]:
    """Returns a report for each format, and deletes the exports that fail."""
    export_reports = {}
    dataset = result.data
    for format_name, report in verify_exports(
        result.model,
        model_path,
        format_names,
        dataset.x_test,
        dataset.y_test,
        dataset.classes,
    ):
        export_reports[format_name] = report
        if report["test_errors"] is not None:
            log(
                f"{report['file']}: {report['test_errors']:,} test errors, "
                f"{report['bytes']:,} bytes"
            )
        if report["problem"]:
            _remove_path(model_path.with_name(report["file"]))
    return export_reports


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
