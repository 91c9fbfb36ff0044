"""Draws index-sets.png in the directory of this script."""

from pathlib import Path

from matplotlib.figure import Figure

from keras_maxout import IndexSets, plots

INDEX_SETS_BY_TITLE = {
    "IndexSets.strided(3, 2), as in Maxout(3, pieces=2)": IndexSets.strided(3, 2),
    "IndexSets.contiguous(3, 2)": IndexSets.contiguous(3, 2),
    "IndexSets.sliding(3, 3, stride=2)": IndexSets.sliding(3, 3, 2),
    "IndexSets([[0, 1, 2], [2, 3], [5]])": IndexSets([[0, 1, 2], [2, 3], [5]]),
}

figure = Figure(figsize=(9, 4.4), layout="constrained")
axes = figure.subplots(2, 2).flat
for ax, (title, index_sets) in zip(axes, INDEX_SETS_BY_TITLE.items(), strict=True):
    plots.index_sets(index_sets, ax=ax)
    ax.set_title(title, family="monospace", fontsize=9.5)
figure.savefig(Path(__file__).with_name("index-sets.png"), dpi=100)
