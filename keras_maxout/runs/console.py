"""The console output of the commands."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from keras_maxout.runs.metrics import LATENCY_BATCH_SIZE, Metrics

type LogFunction = Callable[[object], None]


def write_stdout(text: str) -> None:
    """Writes and flushes `text` as UTF-8, regardless of the stream's encoding."""
    # The output stream of a notebook, or a `StringIO`, accepts only text.
    if not hasattr(sys.stdout, "buffer"):
        sys.stdout.write(text)
        return
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(errors="replace"))
    sys.stdout.buffer.flush()


def make_logger(verbose: bool) -> LogFunction:
    """Returns a function that prints one message if `verbose` is true."""

    def log_message(message: object) -> None:
        if verbose:
            write_stdout(f"{message}\n")

    return log_message


@contextlib.contextmanager
def ignore_retracing_warnings() -> Iterator[None]:
    """Suppresses the `tf.function` retracing warning that several models trigger.

    TensorFlow counts traces per Python function, and all Keras models share their step
    functions.
    """

    def should_log_record(record: logging.LogRecord) -> bool:
        return "triggered tf.function retracing" not in record.getMessage()

    logger = logging.getLogger("tensorflow")
    logger.addFilter(should_log_record)
    try:
        yield
    finally:
        logger.removeFilter(should_log_record)


def format_test_errors(metrics: Metrics) -> str:
    """Returns a summary of the test errors: total, baseline and worst classes."""
    summary = (
        f"{metrics['test_errors']:,} test errors of {metrics['test_examples']:,}; "
        f"the majority-class baseline ({metrics['commonest_class']!r}) makes "
        f"{metrics['guessing_errors']:,}"
    )
    if metrics["test_errors"] == 0:
        return summary
    class_summaries = [
        "{class!r} ({errors:,} of {of:,})".format_map(class_metrics)
        for class_metrics in metrics["worst_classes"]
    ]
    return f"{summary}\nHighest error rates: {', '.join(class_summaries)}"


def format_pruning_table(metrics: Metrics) -> str:
    """Returns a table of the size, errors and latency before and after pruning."""
    row_title_by_metric = {
        "parameters": "parameters",
        "test_errors": f"test errors of {metrics['test_examples']:,}",
        "milliseconds": f"ms for {LATENCY_BATCH_SIZE:,} examples",
    }
    lines = [f"{'':26}{'before':>12}{'after':>12}"]
    for metric_key, title in row_title_by_metric.items():
        lines.append(
            f"{title:26}{metrics['before'][metric_key]:12,}{metrics[metric_key]:12,}"
        )
    return "\n".join(lines)


def format_prediction_counts(
    counts: dict[str, int], output_path: Path | None
) -> list[str]:
    """Returns the lines that summarize the result of `predict`."""
    lines = []
    if counts["labelled"]:
        lines.append(
            f"{counts['errors']:,} errors of {counts['labelled']:,} labelled examples"
        )
    if counts["other_labels"]:
        lines.append(
            f"{counts['other_labels']:,} examples have a label that is not among the "
            "model's classes"
        )
    if output_path is not None:
        lines.append(f"Wrote {counts['examples']:,} predictions to {output_path}")
    return lines
