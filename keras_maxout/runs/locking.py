"""An inter-process lock that leaves no file or empty directory after its release."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def lock_directory(directory: Path, lock_path: Path) -> Iterator[None]:
    """Holds an exclusive lock, which the operating system releases if the process dies.

    Args:
        directory: The directory that the lock protects. It is created if necessary,
            and in that case removed afterwards if it is empty.
        lock_path: The lock file, in a subdirectory of `directory`. That subdirectory
            is also removed afterwards if it is empty.

    Raises:
        OSError: The lock is already held, or the lock file cannot be created.
    """
    # Importing `filelock` at module level would slow down `import keras_maxout`.
    import filelock

    lock_parent_directory = lock_path.parent
    created_directories = [
        path for path in lock_parent_directory.parents if not path.exists()
    ]
    # A `SoftFileLock` is not released when its process is killed.
    lock = filelock.FileLock(lock_path, blocking=False, fallback_to_soft=False)
    try:
        lock_parent_directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise OSError(
            f"The output directory '{directory}' is in use by another run. Wait for "
            "that run to finish or pass a different `out`."
        ) from error
    except OSError as error:
        raise OSError(f"Cannot write to '{directory}': {error}") from error
    try:
        yield
    finally:
        # Unlinking after the release could delete a file that another run has just
        # locked, and a third run could then lock a new one. This order is safe because
        # filelock rejects a file that was unlinked between its `open` and its `flock`.
        # On Windows an open file cannot be unlinked, and `release` deletes it.
        with contextlib.suppress(OSError):
            lock_path.unlink()
        lock.release()
        for path in (lock_parent_directory, *created_directories):
            remove_directory_if_empty(path)


def remove_directory_if_empty(directory: Path) -> None:
    """Removes `directory` if it exists and has no entries."""
    with contextlib.suppress(OSError):
        directory.rmdir()
