"""Recipes: functions from a `Dataset` to a trained model and its history."""

from collections.abc import Callable

import keras

from keras_maxout.recipes.callbacks import History
from keras_maxout.recipes.fine_tuning import fine_tune
from keras_maxout.recipes.fit_options import batches, compile_options
from keras_maxout.recipes.paper_recipe import paper
from keras_maxout.recipes.preset_recipes import best, distort, quick

__all__ = [
    "RECIPES",
    "History",
    "batches",
    "best",
    "compile_options",
    "distort",
    "fine_tune",
    "paper",
    "quick",
]

RECIPES: dict[str, Callable[..., tuple[keras.Model, History]]] = {
    "quick": quick,
    "paper": paper,
    "best": best,
    "distort": distort,
}
