"""Defaults and validation of the options that several commands share."""

from typing import Any

from keras_maxout.utils.validation import validate_int, validate_seed

DEFAULT_OUTPUT_DIRECTORY = "maxout-run"
DEFAULT_FORMATS = ("saved_model",)


def validate_training_options(
    seed: int, epochs: int | None, min_epochs: int
) -> dict[str, Any]:
    """Returns `seed` and, unless it is `None`, `epochs` as arguments for a recipe.

    The `repr` of the result is part of the hash that names the checkpoint directory,
    so its keys and their order must stay the same for a run to resume.
    """
    recipe_options = {"seed": validate_seed(seed)}
    if epochs is not None:
        recipe_options["epochs"] = validate_int("epochs", epochs, minimum=min_epochs)
    return recipe_options
