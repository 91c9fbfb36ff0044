import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python, tensorflow_only

import keras_maxout as km
import keras_maxout_cli
from keras_maxout.export import exporters
from keras_maxout.runs import prune_command
from keras_maxout_cli import main

INTERRUPTED_MESSAGE = "Interrupted. Run the same command again to resume."
# The script that an installer generates for the `keras-maxout` entry point.
CONSOLE_SCRIPT = """
import sys
from keras_maxout_cli import run_console_script
sys.exit(run_console_script())
"""


@pytest.fixture(autouse=True)
def set_up_working_directory(tmp_path, monkeypatch, blobs):
    monkeypatch.chdir(tmp_path)
    np.savez("table.npz", x_train=blobs.x_train, y_train=blobs.y_train)


@pytest.mark.parametrize(
    ("cli_arguments", "expected_message"),
    [
        (["absent.npz"], "There is no file or directory 'absent.npz'"),
        (["--epochs", "0"], "`epochs` must be at least 1"),
        (["--seed", "-1"], "`seed` must be at least 0"),
        (["--seed", str(2**40)], "`seed` must be below"),
        (["table.npz", "--recipe", "distort", "--out", "new/run"], "needs images"),
        (["--out", "existing"], "metrics.json': its SHA-256 checksum matches no"),
        (
            ["--out", "existing", "--overwrite"],
            "metrics.json': its SHA-256 checksum matches no",
        ),
        (["--out", "table.npz/run"], "Cannot write to"),
    ],
)
def test_error_is_reported_in_one_line_before_training(
    tmp_path, capsys, cli_arguments, expected_message
):
    (tmp_path / "existing").mkdir()
    (tmp_path / "existing" / "metrics.json").write_text("{}")
    assert main(["train", *cli_arguments]) == 1
    captured = capsys.readouterr()
    (error_line,) = captured.err.splitlines()
    assert expected_message in error_line
    assert "Epoch" not in captured.out
    assert {path.name for path in tmp_path.iterdir()} == {"existing", "table.npz"}


def test_missing_extra_is_reported_before_training(monkeypatch, capsys):
    onnx_format = exporters.ExportFormat("model.onnx", ("missing_module",))
    monkeypatch.setitem(exporters.FORMATS, "onnx", onnx_format)
    assert main(["train", "--formats", "onnx"]) == 1
    assert capsys.readouterr() == (
        "",
        "keras-maxout: error: The module 'missing_module' is required. "
        "Install keras-maxout[onnx].\n",
    )


def test_parser_choices_match_package():
    assert tuple(km.recipes.RECIPES) == keras_maxout_cli._RECIPE_NAMES
    assert tuple(exporters.FORMATS) == keras_maxout_cli._FORMAT_NAMES
    removed_fraction = prune_command._DEFAULT_REMOVED_FRACTION
    assert removed_fraction == keras_maxout_cli._DEFAULT_REMOVED_FRACTION


@pytest.mark.parametrize("command_name", km.runs.__all__)
def test_parser_defaults_match_function_signature(monkeypatch, command_name):
    parameters = inspect.signature(getattr(km.runs, command_name)).parameters
    expected_arguments = {
        name: parameter.default for name, parameter in parameters.items()
    }
    del expected_arguments["verbose"]
    required_parameter_names = [
        name
        for name, default in expected_arguments.items()
        if default is inspect.Parameter.empty
    ]
    expected_arguments.update({name: name for name in required_parameter_names})
    actual_arguments = {}
    monkeypatch.setattr(km.runs, command_name, actual_arguments.update)
    assert main([command_name, *required_parameter_names]) == 0
    assert actual_arguments == expected_arguments


@pytest.mark.parametrize(
    ("cli_arguments", "expected_exit_status", "expected_output"),
    [
        (["train", "--help"], 0, "--recipe {quick,paper,best,distort}"),
        (["--version"], 0, km.__version__),
        (["train", "--recipe", "unknown"], 2, "invalid choice: 'unknown'"),
    ],
    ids=["help", "version", "usage_error"],
)
def test_argument_parsing_imports_no_package(
    cli_arguments, expected_exit_status, expected_output
):
    script = """
import sys
sys.modules.update(dict.fromkeys(["keras", "numpy", "tensorflow"]))
from keras_maxout_cli import run_console_script
try:
    run_console_script()
finally:
    assert "keras_maxout" not in sys.modules
"""
    process = run_python("-c", script, *cli_arguments, check=False)
    assert process.returncode == expected_exit_status, process.stderr
    assert expected_output in process.stdout + process.stderr


def test_version_flag_reads_source_instead_of_installed_metadata():
    shutil.copytree(km.__path__[0], "checkout/keras_maxout")
    shutil.copy(keras_maxout_cli.__file__, "checkout")
    Path("checkout/keras_maxout/_version.py").write_text('__version__ = "9.9"')
    process = run_python("-m", "keras_maxout_cli", "--version", PYTHONPATH="checkout")
    assert process.stdout == "9.9\n"


@pytest.mark.slow
@tensorflow_only
def test_package_import_and_main_load_only_keras_and_change_no_state():
    script = """
import contextlib, logging, os, random, signal, sys
import keras, numpy as np

def get_process_state():
    return (
        dict(os.environ),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        list(logging.root.handlers),
        signal.getsignal(signal.SIGINT),
        os.fstat(2).st_ino,
    )

def list_imported_packages():
    return {name.split(".")[0] for name in sys.modules} - sys.stdlib_module_names

sys.argv[0] = "keras-maxout"
initial_state = get_process_state()
initial_packages = list_imported_packages()
import keras_maxout
new_packages = list_imported_packages() - initial_packages
assert new_packages == {"keras_maxout"}, new_packages
assert get_process_state() == initial_state

from keras_maxout_cli import main
with contextlib.suppress(SystemExit):
    main(["train", "--help"])
assert main(["train", "--epochs", "0"]) == 1
assert get_process_state() == initial_state
"""
    assert "--recipe {quick,paper,best,distort}" in run_python("-c", script).stdout


def run_train_with_sigint(launch_arguments, audit_event, argument_suffix):
    """Runs `train` in a subprocess, and returns the `CompletedProcess`.

    An audit hook raises SIGINT inside `contextlib.suppress`, at the `audit_event` whose
    first argument ends with `argument_suffix`.
    """
    Path("keras-maxout").write_text(CONSOLE_SCRIPT)
    Path("sitecustomize.py").write_text(f"""
import contextlib, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

def raise_and_suppress_sigint(event, arguments):
    if event == {audit_event!r} and str(arguments[0]).endswith({argument_suffix!r}):
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGINT)
        os._exit(0)

sys.addaudithook(raise_and_suppress_sigint)
""")
    return run_python(
        *launch_arguments,
        "train",
        "table.npz",
        check=False,
        PYTHONPATH=os.pathsep.join([".", os.environ.get("PYTHONPATH", "")]),
        # With oneDNN enabled, TensorFlow logs during its import.
        TF_ENABLE_ONEDNN_OPTS="1",
    )


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize(
    ("launch_arguments", "audit_event", "argument_suffix"),
    [
        (["keras-maxout"], "open", "table.npz"),
        (["-m", "keras_maxout_cli"], "import", "numpy"),
    ],
    ids=["script_during_command", "module_during_import"],
)
def test_sigint_exits_even_if_library_suppresses_exceptions(
    launch_arguments, audit_event, argument_suffix
):
    process = run_train_with_sigint(launch_arguments, audit_event, argument_suffix)
    assert process.returncode == 130
    assert process.stderr.strip() == INTERRUPTED_MESSAGE


@pytest.mark.slow
@tensorflow_only
def test_sigint_exits_package_run_as_module():
    process = run_train_with_sigint(["-m", "keras_maxout"], "open", "table.npz")
    assert process.returncode == 130
    # Python imports the package first, so TensorFlow's import log precedes the message.
    assert process.stderr.splitlines()[-1] == INTERRUPTED_MESSAGE


def test_closed_stdout_pipe_exits_silently():
    # The stubs avoid the import of Keras.
    stub_script = """
import sys, types, keras_maxout_cli
sys.modules["keras"] = types.ModuleType("keras")
def train(**options):
    print("Epoch 1", flush=True)
keras_maxout_cli._read_version = str
sys.modules["keras_maxout"] = types.SimpleNamespace(
    runs=types.SimpleNamespace(train=train)
)
"""
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as closed_pipe:
        process = subprocess.run(
            [sys.executable, "-c", stub_script + CONSOLE_SCRIPT, "train"],
            stdout=closed_pipe,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONUNBUFFERED": ""},
        )
    assert (process.returncode, process.stderr) == (0, b"")
