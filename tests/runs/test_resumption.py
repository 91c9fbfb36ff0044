import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import tensorflow_only, use_table_candidate

import keras_maxout as km
from keras_maxout.recipes.model_selection import SHALLOW_TABLE
from keras_maxout_cli import main

# A single candidate skips model selection. `SHALLOW_TABLE` compiles quickly.
SINGLE_CANDIDATE_SCRIPT = """
import sys
from keras_maxout.recipes import model_selection as selection
from keras_maxout_cli import run_console_script
profile = selection.DataProfile.SMALL_TABLE
selection.CANDIDATES_BY_PROFILE[profile] = [selection.SHALLOW_TABLE]
sys.exit(run_console_script())
"""
TRAINING_ARGUMENTS = ["table.npz", "--epochs", "40"]


def send_signal_after_third_epoch(python_arguments, signal_number):
    """Sends `signal_number` to a Python subprocess and returns its exit status."""
    command = [sys.executable, "-u", *python_arguments]
    # A background job ignores SIGINT, and its child processes would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, previous_handler)
        # `any` stops reading at the first match.
        assert any("Epoch 3/" in line for line in process.stdout)
        process.send_signal(signal_number)
        process.communicate()
    return process.returncode


def assert_command_resumes(cli_arguments, capsys):
    output_directory = Path("maxout-run")
    assert [path.name for path in output_directory.iterdir()] == [".checkpoints"]
    assert main(cli_arguments) == 0
    stdout = capsys.readouterr().out
    assert "Resuming after epoch" in stdout
    assert "Epoch 2/" not in stdout
    history = json.loads((output_directory / "history.json").read_text())
    assert len(history["loss"]) == 40


@pytest.mark.slow
@tensorflow_only
@pytest.mark.single_backend
@pytest.mark.usefixtures("write_table_file")
def test_train_resumes_after_sigkill(monkeypatch, capsys):
    use_table_candidate(monkeypatch, SHALLOW_TABLE)
    cli_arguments = ["train", *TRAINING_ARGUMENTS]
    python_arguments = ["-c", SINGLE_CANDIDATE_SCRIPT, *cli_arguments]
    exit_status = send_signal_after_third_epoch(python_arguments, signal.SIGKILL)
    assert exit_status == -signal.SIGKILL
    assert_command_resumes(cli_arguments, capsys)


@pytest.mark.slow
@tensorflow_only
@pytest.mark.single_backend
@pytest.mark.usefixtures("write_table_file")
def test_prune_resumes_after_sigint(monkeypatch, blobs, capsys):
    with monkeypatch.context() as scoped_monkeypatch:
        use_table_candidate(scoped_monkeypatch, SHALLOW_TABLE)
        model, _ = km.recipes.quick(
            blobs, epochs=2, hidden_units=(30, 30), verbose=False
        )
    model.save("original.keras")
    cli_arguments = ["prune", "original.keras", *TRAINING_ARGUMENTS]
    python_arguments = ["-m", "keras_maxout_cli", *cli_arguments]
    exit_status = send_signal_after_third_epoch(python_arguments, signal.SIGINT)
    assert exit_status == 130
    assert_command_resumes(cli_arguments, capsys)


def test_checkpoint_directory_name_matches_released_version(monkeypatch, blobs):
    def raise_error_with_directory_name(dataset, backup_dir, **options):
        raise FloatingPointError(backup_dir.name)

    monkeypatch.setitem(km.recipes.RECIPES, "quick", raise_error_with_directory_name)
    # The SHA-256 hash of "('quick', {'seed': 5, 'epochs': 3})".
    expected_directory_name = (
        "4528797ad614097bc30a75305e48a4cf884bfeaba32328ab811e0f5172469b18"
    )
    with pytest.raises(FloatingPointError, match=expected_directory_name):
        km.train(blobs, epochs=3, seed=5)
