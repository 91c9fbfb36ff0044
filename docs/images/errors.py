"""Draws errors.png from the first table in results.md, its only source of data."""

import re
from pathlib import Path

import numpy as np

import keras_maxout as km

IMAGE_DIRECTORY = Path(__file__).parent


def read_first_table(markdown_path):
    """Returns the cells of each row of a Markdown table, excluding the header."""
    table_text = re.search(r"(\|.*\n)+", markdown_path.read_text("utf-8"))[0]
    _header, _separator, *row_lines = table_text.splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in row_lines]


def configure_panel(ax, title):
    ax.set(title=title, xscale="log", xlim=(10, 4000), ylim=(20, 100))
    ax.set(xlabel="seconds of training on two cores", ylabel="test errors of 10,000")
    ax.xaxis.set_major_formatter("{x:g}")


def plot_measured_result(ax, method_name, training_seconds, error_counts):
    """Draws a dot for each seed, and a labeled bar at their mean."""
    x = [training_seconds] * len(error_counts)
    (seed_markers,) = ax.plot(x, error_counts, "o", alpha=0.5, markersize=4)
    color = seed_markers.get_color()
    mean_error_count = np.mean(error_counts)
    ax.plot(
        training_seconds,
        mean_error_count,
        "_",
        color=color,
        markersize=16,
        markeredgewidth=2,
    )
    ax.text(
        training_seconds * 1.2, mean_error_count, method_name, color=color, va="center"
    )


def plot_published_result(ax, method_name, error_count):
    ax.axhline(error_count, color="0.6", linestyle=":")
    ax.text(11, error_count + 0.7, method_name, color="0.4", size="small")


result_rows = read_first_table(IMAGE_DIRECTORY.parent / "results.md")
panel_axes = iter(km.plots.panels(2, size=(5, 3.8)))
for method_cell, _, errors_cell, _, time_cell in result_rows:
    # Remove the Markdown emphasis and any remark in parentheses.
    method_name = re.sub(r"[`*]| \(.*", "", method_cell)
    error_counts = [int(count) for count in re.findall(r"\d+", errors_cell)]
    if not error_counts:
        # A row without results is the heading of the next panel.
        ax = next(panel_axes)
        configure_panel(ax, title=method_name)
    elif time_cell:
        training_seconds = float(time_cell.split()[0].replace(",", ""))
        plot_measured_result(ax, method_name, training_seconds, error_counts)
    else:
        plot_published_result(ax, method_name, error_counts[0])
ax.figure.savefig(IMAGE_DIRECTORY / "errors.png", dpi=100)
