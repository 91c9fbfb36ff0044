"""Text that several error messages about data share."""

from collections.abc import Sequence

SUPPORTED_SOURCES_HINT = (
    "Expected a .csv, .tsv or .npz file; a directory with a train and a test CSV file, "
    "with IDX files, or with a subdirectory of images for each class; a "
    "tensorflow-datasets name; or 'mnist-sample'. In Python, `Dataset.from_arrays` "
    "accepts arrays and data frames."
)
UNSUPPORTED_DATA_HINT = (
    "For text columns, missing values or regression, see examples/mixed_table.py."
)
_MAX_LISTED_NAME_COUNT = 30
# An elided list keeps this many names at its start and at its end.
_HEAD_AND_TAIL_NAME_COUNT = 5


def format_names(names: Sequence[str]) -> str:
    """Returns `names` quoted and comma-separated, eliding the middle of a long list."""
    quoted_names = [repr(str(name)) for name in names]
    if len(quoted_names) > _MAX_LISTED_NAME_COUNT:
        quoted_names[_HEAD_AND_TAIL_NAME_COUNT:-_HEAD_AND_TAIL_NAME_COUNT] = ["..."]
    return ", ".join(quoted_names)
