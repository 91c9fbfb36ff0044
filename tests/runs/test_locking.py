import fcntl
from pathlib import Path

import filelock
import pytest

from keras_maxout.runs.locking import lock_directory

OUTPUT_DIRECTORY = Path("parent/run")
LOCK_PATH = OUTPUT_DIRECTORY / ".checkpoints" / "lock"


def test_release_removes_lock_file_and_created_directories(tmp_path):
    with lock_directory(OUTPUT_DIRECTORY, LOCK_PATH):
        assert LOCK_PATH.exists()
    assert not any(tmp_path.iterdir())


def test_lock_acquired_right_after_release_excludes_third_run(monkeypatch):
    second_lock = lock_directory(OUTPUT_DIRECTORY, LOCK_PATH)
    original_release = filelock.FileLock.release

    def release_then_start_second_run(lock):
        monkeypatch.setattr(filelock.FileLock, "release", original_release)
        original_release(lock)
        second_lock.__enter__()

    with lock_directory(OUTPUT_DIRECTORY, LOCK_PATH):
        monkeypatch.setattr(filelock.FileLock, "release", release_then_start_second_run)
    with (
        pytest.raises(OSError, match="in use"),
        lock_directory(OUTPUT_DIRECTORY, LOCK_PATH),
    ):
        pass
    second_lock.__exit__(None, None, None)


def test_lock_file_unlinked_between_open_and_flock_is_not_acquired(monkeypatch):
    original_flock = fcntl.flock

    def unlink_file_then_flock(file_descriptor, operation):
        LOCK_PATH.unlink(missing_ok=True)
        original_flock(file_descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", unlink_file_then_flock)
    with (
        pytest.raises(OSError, match="in use"),
        lock_directory(OUTPUT_DIRECTORY, LOCK_PATH),
    ):
        pass
