"""Transactional writes to an output directory that never overwrite a user's file."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from keras_maxout.runs.checksums import (
    CHECKSUM_FILE,
    compute_checksums,
    read_checksums,
    write_checksums,
)
from keras_maxout.runs.console import LogFunction
from keras_maxout.runs.locking import lock_directory, remove_directory_if_empty
from keras_maxout.utils.types import StrPath


class OutputDirectory:
    """The directory that a run writes to.

    A run holds `acquire_lock` throughout, and writes its files inside `stage_files`.

    Args:
        path: The directory, which need not exist.
        output_names: The files and subdirectories that the run may write in it.
        overwrite: Whether the outputs of a previous run may be replaced.
        keep_other_outputs: Whether `overwrite` keeps those outputs of a previous run
            that are not in `output_names`.
        input_paths: Files that the run reads, which are never replaced.
    """

    def __init__(
        self,
        path: StrPath,
        output_names: Sequence[str],
        overwrite: bool,
        keep_other_outputs: bool = False,
        input_paths: Iterable[Path] = (),
    ) -> None:
        self.path = Path(path).expanduser()
        self._output_names = output_names
        self._overwrite = overwrite
        self._keep_other_outputs = keep_other_outputs or not overwrite
        self._input_paths = [input_path.resolve() for input_path in input_paths]
        # These names are fixed: interrupted runs of released versions use them too.
        self._state_directory = self.path / ".checkpoints"
        self._lock_path = self._state_directory / "lock"
        self._transaction_directory = self._state_directory / "publishing"
        self._staging_directory = self._transaction_directory / "new"
        self._backup_directory = self._transaction_directory / "old"
        # The journal lists the staged names, and exists only during a commit.
        self._journal_path = self._transaction_directory / "moving"

    @contextlib.contextmanager
    def acquire_lock(self, *run_settings: object) -> Iterator[Path]:
        """Locks the directory, and checks that the run may write its outputs.

        Args:
            *run_settings: Values whose `repr` identifies the run when it resumes.

        Yields:
            The path of a checkpoint directory that is specific to `run_settings`. It is
            deleted if the block succeeds, and kept otherwise.

        Raises:
            FileExistsError: An existing file may not be replaced.
            OSError: The directory is not writable, or another run holds the lock.
        """
        settings_hash = hashlib.sha256(repr(run_settings).encode()).hexdigest()
        checkpoint_directory = self._state_directory / settings_hash
        with lock_directory(self.path, self._lock_path):
            self._roll_back_transaction()
            self._validate_replaced_names(self._find_replaced_names())
            try:
                yield checkpoint_directory
            finally:
                remove_directory_if_empty(checkpoint_directory)
            shutil.rmtree(checkpoint_directory, ignore_errors=True)

    @contextlib.contextmanager
    def stage_files(self, log: LogFunction) -> Iterator[Path]:
        """Replaces the previous outputs with the staged files if the block succeeds.

        Args:
            log: Receives the names that were removed and written.

        Yields:
            The staging directory to write the files to.

        Raises:
            FileExistsError: An existing file may not be replaced.
        """
        try:
            self._backup_directory.mkdir(parents=True)
            self._staging_directory.mkdir()
            yield self._staging_directory
            replaced_names = self._find_replaced_names()
            self._validate_replaced_names(replaced_names)
            staged_names = sorted(
                staged_path.name for staged_path in self._staging_directory.iterdir()
            )
            self._stage_checksums(staged_names, replaced_names)
            self._commit_transaction(staged_names, replaced_names)
        finally:
            self._roll_back_transaction()
        if replaced_names:
            log(f"Removed the previous {', '.join(replaced_names)}")
        log(f"Wrote {', '.join(staged_names)} to {self.path.absolute()}")

    def _stage_checksums(
        self, staged_names: Sequence[str], replaced_names: Sequence[str]
    ) -> None:
        changed_names = {*staged_names, *replaced_names}
        checksums = {
            relative_path: checksum
            for relative_path, checksum in read_checksums(self.path).items()
            if _get_top_level_name(relative_path) not in changed_names
        }
        checksums.update(compute_checksums(self._staging_directory, staged_names))
        write_checksums(self._staging_directory, checksums)

    def _commit_transaction(
        self, staged_names: Sequence[str], replaced_names: Sequence[str]
    ) -> None:
        # Preserve the permission bits of each replaced output.
        for name in self._filter_existing_names(staged_names):
            shutil.copymode(self.path / name, self._staging_directory / name)
        journal_names = [*staged_names, CHECKSUM_FILE]
        self._journal_path.write_text("\n".join(journal_names))
        for name in self._filter_existing_names([CHECKSUM_FILE, *replaced_names]):
            (self.path / name).rename(self._backup_directory / name)
        for name in journal_names:
            (self._staging_directory / name).rename(self.path / name)
        self._journal_path.unlink()

    def _roll_back_transaction(self) -> None:
        """Reverts a failed or interrupted commit, and deletes the transaction files."""
        if self._journal_path.exists():
            journal_names = self._journal_path.read_text().split("\n")
            for name in self._filter_existing_names(journal_names):
                if not (self._staging_directory / name).exists():
                    (self.path / name).rename(self._staging_directory / name)
            for backup_path in self._backup_directory.iterdir():
                backup_path.rename(self.path / backup_path.name)
            self._journal_path.unlink()
        shutil.rmtree(self._transaction_directory, ignore_errors=True)

    def _find_replaced_names(self) -> list[str]:
        """Returns the existing entries that a commit would overwrite or remove."""
        candidate_names = list(self._output_names)
        if not self._keep_other_outputs:
            candidate_names.extend(map(_get_top_level_name, read_checksums(self.path)))
        return self._filter_existing_names(candidate_names)

    def _validate_replaced_names(self, replaced_names: Sequence[str]) -> None:
        """Raises `FileExistsError` unless all of `replaced_names` may be deleted."""
        for name in replaced_names:
            replaced_path = self.path.resolve() / name
            if any(
                input_path.is_relative_to(replaced_path)
                for input_path in self._input_paths
            ):
                raise FileExistsError(
                    f"Cannot overwrite '{replaced_path}': it is an input of this run. "
                    "Pass a different `out`."
                )
        recorded_checksums = read_checksums(self.path)
        actual_checksums = compute_checksums(self.path, replaced_names)
        for relative_path, checksum in actual_checksums.items():
            if recorded_checksums.get(relative_path) != checksum:
                raise FileExistsError(
                    f"Cannot overwrite '{self.path / relative_path}': its SHA-256 "
                    f"checksum matches no entry in '{self.path / CHECKSUM_FILE}'. Move "
                    "the file or pass a different `out`."
                )
        if replaced_names and not self._overwrite:
            raise FileExistsError(
                f"'{self.path}' already contains {', '.join(replaced_names)}. Pass a "
                "different `out`, or replace them with --overwrite (`overwrite=True` "
                "in Python)."
            )

    def _filter_existing_names(self, names: Sequence[str]) -> list[str]:
        """Returns those of `names` that are entries of the directory, sorted."""
        return sorted(path.name for path in self.path.iterdir() if path.name in names)


def _get_top_level_name(relative_path: str) -> str:
    return relative_path.split("/")[0]
