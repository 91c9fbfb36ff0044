"""The names of the files that the commands write to an output directory."""

from collections.abc import Collection

MODEL_FILE = "model.keras"
METRICS_FILE = "metrics.json"
HISTORY_FILE = "history.json"
PIECE_USAGE_FILE = "usage.txt"
TRAINING_FIGURE_FILES = ("curves.png", "confusion.png", "mistakes.png")
INSPECTION_FIGURE_FILES = ("usage.png", "index_sets.png", "filters.png", "boundary.png")
# Output directories of version 0.1.0 also contain activations.png.
_ALL_FIGURE_FILES = frozenset(
    [*TRAINING_FIGURE_FILES, *INSPECTION_FIGURE_FILES, "activations.png"]
)


def find_run_figure_files(file_names: Collection[str]) -> frozenset[str]:
    """Returns the names of a command's figures among one directory's `file_names`."""
    if MODEL_FILE in file_names or PIECE_USAGE_FILE in file_names:
        return _ALL_FIGURE_FILES.intersection(file_names)
    return frozenset()
