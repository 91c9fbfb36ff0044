"""The SHA-256 checksums that identify the files which a run wrote."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

# One line per file, in the format of `sha256sum`.
CHECKSUM_FILE = ".keras-maxout.sha256"

_CHECKSUM_LENGTH = 64
_FIELD_SEPARATOR = "  "
# No run writes a symbolic link, so its checksum must match no recorded one.
_SYMLINK_CHECKSUM = "link"
# The metadata files that a file manager creates in any directory that it displays.
_METADATA_FILE_REGEX = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")


def compute_checksum(path: Path) -> str:
    """Returns the SHA-256 checksum of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_checksums(directory: Path, entry_names: Sequence[str]) -> dict[str, str]:
    """Returns the checksum of each file under `entry_names`, by relative path."""
    checksums = {}
    for entry_name in entry_names:
        entry_path = directory / entry_name
        for path in (entry_path, *sorted(entry_path.rglob("*"))):
            relative_path = path.relative_to(directory).as_posix()
            if path.is_symlink():
                checksums[relative_path] = _SYMLINK_CHECKSUM
            elif path.is_file() and not _METADATA_FILE_REGEX.fullmatch(path.name):
                checksums[relative_path] = compute_checksum(path)
    return checksums


def read_checksums(directory: Path) -> dict[str, str]:
    """Returns the checksums recorded in `directory`, by relative path."""
    checksum_file_path = directory / CHECKSUM_FILE
    if not checksum_file_path.exists():
        return {}
    path_offset = _CHECKSUM_LENGTH + len(_FIELD_SEPARATOR)
    lines = checksum_file_path.read_text("utf-8").splitlines()
    return {line[path_offset:]: line[:_CHECKSUM_LENGTH] for line in lines}


def write_checksums(directory: Path, checksums: Mapping[str, str]) -> None:
    """Records `checksums`, whose keys are relative paths, in `directory`."""
    lines = [
        f"{checksum}{_FIELD_SEPARATOR}{relative_path}\n"
        for relative_path, checksum in checksums.items()
    ]
    (directory / CHECKSUM_FILE).write_text("".join(lines), "utf-8")
