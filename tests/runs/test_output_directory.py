import itertools
import shutil
from pathlib import Path

import pytest

from keras_maxout.runs.output_directory import OutputDirectory

OUTPUT_NAMES = ("model.keras", "saved_model", "metrics.json")
OUTPUT_FILES = ("model.keras", "saved_model/variables/data", "metrics.json")
CHECKSUM_MISMATCH_MESSAGE = "its SHA-256 checksum matches no entry"


def write_files(directory, relative_paths, content):
    for relative_path in relative_paths:
        file_path = directory / relative_path
        file_path.parent.mkdir(parents=True, exist_ok=True)
        file_path.write_text(content)


def simulate_run(
    output_path,
    content,
    relative_paths=OUTPUT_FILES,
    overwrite=True,
    **directory_options,
):
    """Writes `content` to each output file, and returns the logged messages."""
    output_names = [relative_path.split("/")[0] for relative_path in relative_paths]
    output_directory = OutputDirectory(
        output_path, output_names, overwrite, **directory_options
    )
    log_messages = []
    with (
        output_directory.acquire_lock(),
        output_directory.stage_files(log_messages.append) as staging_directory,
    ):
        write_files(staging_directory, relative_paths, content)
    return log_messages


def read_non_hidden_files(directory):
    content_by_path = {}
    for path in directory.rglob("*"):
        relative_path = path.relative_to(directory).as_posix()
        if path.is_file() and not relative_path.startswith("."):
            content_by_path[relative_path] = path.read_text()
    return content_by_path


def test_overwrite_removes_only_outputs_of_previous_runs(tmp_path):
    write_files(tmp_path, ["model.onnx", "notes.txt"], "user")
    simulate_run(tmp_path, "old", [*OUTPUT_FILES, "model.tflite"])
    simulate_run(tmp_path, "old", ["usage.txt"], overwrite=False)
    simulate_run(tmp_path, "old", ["usage.txt"], keep_other_outputs=True)
    with pytest.raises(FileExistsError, match="--overwrite"):
        simulate_run(tmp_path, "new", overwrite=False)
    assert simulate_run(tmp_path, "new")[0] == (
        "Removed the previous metrics.json, model.keras, model.tflite, saved_model, "
        "usage.txt"
    )
    user_files = {"model.onnx": "user", "notes.txt": "user"}
    expected_files = dict.fromkeys(OUTPUT_FILES, "new") | user_files
    assert read_non_hidden_files(tmp_path) == expected_files


@pytest.mark.parametrize("has_previous_run", [False, True])
@pytest.mark.parametrize("user_file", ["model.keras", "saved_model/notes.txt"])
def test_acquire_lock_rejects_conflicting_user_file(
    tmp_path, user_file, has_previous_run
):
    if has_previous_run:
        simulate_run(tmp_path, "old")
    write_files(tmp_path, [user_file], "user")
    initial_files = read_non_hidden_files(tmp_path)
    expected_message = f"{user_file}': {CHECKSUM_MISMATCH_MESSAGE}"
    with (
        pytest.raises(FileExistsError, match=expected_message),
        OutputDirectory(tmp_path, OUTPUT_NAMES, overwrite=True).acquire_lock(),
    ):
        pass
    assert read_non_hidden_files(tmp_path) == initial_files


def test_user_file_created_during_run_is_not_replaced(tmp_path):
    output_directory = OutputDirectory(tmp_path, OUTPUT_NAMES, overwrite=True)
    with (
        pytest.raises(FileExistsError, match=CHECKSUM_MISMATCH_MESSAGE),
        output_directory.acquire_lock(),
        output_directory.stage_files(print) as staging_directory,
    ):
        write_files(staging_directory, OUTPUT_FILES, "new")
        write_files(tmp_path, ["model.keras"], "user")
    assert read_non_hidden_files(tmp_path) == {"model.keras": "user"}


def test_symlink_and_symlinked_input_are_not_replaced(tmp_path):
    simulate_run(tmp_path / "run", "old")
    symlink_path = tmp_path / "model.keras"
    symlink_path.symlink_to(tmp_path / "run/model.keras")
    with pytest.raises(FileExistsError, match=CHECKSUM_MISMATCH_MESSAGE):
        simulate_run(tmp_path, "new")
    with pytest.raises(FileExistsError, match="is an input of this run"):
        simulate_run(tmp_path / "run", "new", input_paths=[symlink_path])


def test_acquire_lock_rejects_concurrent_run(tmp_path):
    output_directory = OutputDirectory(tmp_path, OUTPUT_NAMES, overwrite=True)
    with output_directory.acquire_lock() as checkpoint_directory:
        write_files(checkpoint_directory, ["state"], "first")
        for _ in range(2):
            with pytest.raises(OSError, match="in use by another run"):
                simulate_run(tmp_path, "second")
        assert read_non_hidden_files(checkpoint_directory) == {"state": "first"}
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("failing_rename_index", range(8))
def test_failure_or_kill_at_any_rename_keeps_previous_outputs(
    tmp_path, monkeypatch, failing_rename_index
):
    failed_directory = tmp_path / "failed"
    killed_directory = tmp_path / "killed"
    simulate_run(failed_directory, "old")
    original_rename = Path.rename
    rename_indices = itertools.count()

    def rename_with_injected_error(source_path, target_path):
        if next(rename_indices) == failing_rename_index:
            shutil.copytree(failed_directory, killed_directory)
            raise OSError("disk full")
        return original_rename(source_path, target_path)

    monkeypatch.setattr(Path, "rename", rename_with_injected_error)
    with pytest.raises(OSError, match="disk full"):
        simulate_run(failed_directory, "new")
    expected_files = dict.fromkeys(OUTPUT_FILES, "old")
    assert read_non_hidden_files(failed_directory) == expected_files
    with OutputDirectory(killed_directory, OUTPUT_NAMES, overwrite=True).acquire_lock():
        assert read_non_hidden_files(killed_directory) == expected_files


def test_acquire_lock_rolls_back_commit_of_released_version(tmp_path):
    simulate_run(tmp_path, "old", ["model.keras"])
    transaction_directory = tmp_path / ".checkpoints/publishing"
    write_files(tmp_path, [".checkpoints/lock"], "")
    write_files(transaction_directory, ["moving"], "model.keras\n.keras-maxout.sha256")
    write_files(transaction_directory, ["new/.keras-maxout.sha256"], "")
    (transaction_directory / "old").mkdir()
    for file_name in ("model.keras", ".keras-maxout.sha256"):
        (tmp_path / file_name).rename(transaction_directory / "old" / file_name)
    write_files(tmp_path, ["model.keras"], "new")
    with OutputDirectory(tmp_path, OUTPUT_NAMES, overwrite=True).acquire_lock():
        assert read_non_hidden_files(tmp_path) == {"model.keras": "old"}
    assert not (tmp_path / ".checkpoints").exists()


def test_overwrite_ignores_file_manager_metadata_and_keeps_permissions(tmp_path):
    simulate_run(tmp_path, "old")
    metadata_files = ["saved_model/.DS_Store", "saved_model/variables/Thumbs.db"]
    write_files(tmp_path, metadata_files, "")
    (tmp_path / "model.keras").chmod(0o600)
    simulate_run(tmp_path, "new")
    assert read_non_hidden_files(tmp_path) == dict.fromkeys(OUTPUT_FILES, "new")
    assert (tmp_path / "model.keras").stat().st_mode & 0o777 == 0o600
