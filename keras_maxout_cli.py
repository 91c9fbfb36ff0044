"""The `keras-maxout` command.

This module is outside the package because importing `keras_maxout` imports Keras,
which takes seconds. Arguments are parsed, and the process is configured, before that.
"""

import argparse
import importlib.util
import os
import runpy
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

# These duplicate values of `keras_maxout`, which the parser must not import. A test
# checks that they match.
_RECIPE_NAMES = ("quick", "paper", "best", "distort")
_FORMAT_NAMES = ("saved_model", "litert", "litert_int8", "onnx")
_DEFAULT_DATA_SOURCE = "mnist-sample"
_DEFAULT_RECIPE = "quick"
_DEFAULT_FORMATS = ("saved_model",)
_DEFAULT_OUTPUT_DIRECTORY = "maxout-run"
_DEFAULT_REMOVED_FRACTION = 0.62

_DATA_HELP = (
    "a CSV, TSV or .npz file; a directory of CSV files, IDX files or one image "
    f"subdirectory per class; a tensorflow-datasets name; or {_DEFAULT_DATA_SOURCE}"
)
_INTERRUPTED_MESSAGE = "\nInterrupted. Run the same command again to resume.\n"
_INTERRUPTED_EXIT_STATUS = 130
_STDERR_DESCRIPTOR = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command in the current process, without changing process-wide state.

    Args:
        argv: The command-line arguments. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status.

    Raises:
        SystemExit: After `--help`, `--version` or a usage error.
    """
    arguments = _build_parser().parse_args(argv)
    try:
        return _run_command(arguments)
    except BrokenPipeError:
        return 0
    except KeyboardInterrupt:
        sys.stderr.write(_INTERRUPTED_MESSAGE)
        return _INTERRUPTED_EXIT_STATUS


def run_console_script() -> int:
    """Parses `sys.argv`, configures the process and runs the command.

    Returns:
        The exit status.

    Raises:
        SystemExit: After `--help`, `--version` or a usage error.
    """
    arguments = _build_parser().parse_args()
    original_stderr_descriptor = os.dup(_STDERR_DESCRIPTOR)
    _install_sigint_handler(original_stderr_descriptor)
    _import_keras_silently(original_stderr_descriptor)
    try:
        return _run_command(arguments)
    except BrokenPipeError:
        # A reader such as `head` closed the pipe. Redirect `sys.stdout` to the null
        # device, since flushing it at exit would raise the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _install_sigint_handler(original_stderr_descriptor: int) -> None:
    """Installs a SIGINT handler that calls `os._exit`, unless SIGINT is ignored.

    Keras, TensorFlow and the garbage collector can each suppress a `KeyboardInterrupt`.
    A run can be resumed after a kill at any point, so no cleanup is needed.
    """

    def handle_sigint(signal_number: int, frame: object) -> None:
        os.write(original_stderr_descriptor, _INTERRUPTED_MESSAGE.encode())
        os._exit(_INTERRUPTED_EXIT_STATUS)

    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, handle_sigint)


def _import_keras_silently(original_stderr_descriptor: int) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # TensorFlow logs some lines during its import regardless of the log level.
    with Path(os.devnull).open("w") as null_device:
        os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
    try:
        importlib.import_module("keras")
    finally:
        os.dup2(original_stderr_descriptor, _STDERR_DESCRIPTOR)


def _run_command(arguments: argparse.Namespace) -> int:
    """Runs the command, prints any expected error, and returns the exit status."""
    from keras_maxout import runs

    command_options = vars(arguments)
    command_function = getattr(runs, command_options.pop("command"))
    try:
        command_function(**command_options)
    except BrokenPipeError:
        # `BrokenPipeError` is an `OSError`, but is not a failure of the command.
        raise
    except (OSError, ValueError, FloatingPointError, ModuleNotFoundError) as error:
        print(f"keras-maxout: error: {error}", file=sys.stderr)
        return 1
    return 0


def _read_version() -> str:
    """Returns `__version__` from `_version.py`, without importing the package."""
    package_spec = importlib.util.find_spec("keras_maxout")
    assert package_spec is not None and package_spec.origin is not None
    version_path = Path(package_spec.origin).with_name("_version.py")
    return runpy.run_path(str(version_path))["__version__"]


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-maxout", description="Maxout networks for Keras 3."
    )
    parser.add_argument("--version", action="version", version=_read_version())
    subparsers = parser.add_subparsers(title="commands", required=True)

    def add_command(command_name: str, summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(
            command_name, help=summary, description=summary
        )
        subparser.set_defaults(command=command_name)
        return subparser

    _add_train_arguments(
        add_command("train", "train a classifier, evaluate it and export it")
    )
    _add_predict_arguments(
        add_command("predict", "write the predicted label of each example as CSV")
    )
    _add_inspect_arguments(
        add_command("inspect", "tabulate and plot the piece usage of a model")
    )
    _add_prune_arguments(
        add_command("prune", "prune a classifier, fine-tune it and export it")
    )
    return parser


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="?",
        default=_DEFAULT_DATA_SOURCE,
        metavar="DATA",
        help=f"{_DATA_HELP} (the default)",
    )
    parser.add_argument(
        "--recipe",
        choices=_RECIPE_NAMES,
        default=_DEFAULT_RECIPE,
        help="the training recipe; default: %(default)s",
    )
    _add_training_options(parser)
    _add_label_and_output_options(parser)


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an output directory of train or prune"
    )
    parser.add_argument(
        "data", metavar="INPUT", help=f"with or without labels: one image; {_DATA_HELP}"
    )
    parser.add_argument(
        "--out", metavar="FILE", help="the output file; default: standard output"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace FILE if it exists"
    )


def _add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_and_data_arguments(parser)
    _add_label_and_output_options(parser)


def _add_prune_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_and_data_arguments(parser)
    parser.add_argument(
        "--remove",
        type=float,
        metavar="FRACTION",
        help="the minimum fraction of the parameters to remove; default: "
        f"{_DEFAULT_REMOVED_FRACTION} of those outside the projection onto principal "
        "components",
    )
    _add_training_options(parser)
    _add_label_and_output_options(parser)


def _add_model_and_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a .keras file, or an output directory of train"
    )
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--epochs",
        type=int,
        metavar="N",
        help="the number of epochs; default: set by the recipe",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="the random seed; default: %(default)s",
    )
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=_FORMAT_NAMES,
        default=_DEFAULT_FORMATS,
        metavar="NAME",
        help=f"the export formats: %(choices)s; default: {' '.join(_DEFAULT_FORMATS)}",
    )


def _add_label_and_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--label",
        metavar="COLUMN",
        help="the label column of a CSV file; default: label, class, target or y",
    )
    parser.add_argument(
        "--out",
        default=_DEFAULT_OUTPUT_DIRECTORY,
        metavar="DIR",
        help="the output directory; default: %(default)s",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the output of a previous run in DIR",
    )


if __name__ == "__main__":
    sys.exit(run_console_script())
