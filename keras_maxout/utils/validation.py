"""Validation of arguments and optional dependencies."""

import importlib.util
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from keras_maxout.utils.errors import format_received


def require_extra(extra: str, *module_names: str) -> None:
    """Raises `ModuleNotFoundError` unless the modules of `extra` are installed."""
    for module_name in module_names:
        if not importlib.util.find_spec(module_name):
            raise ModuleNotFoundError(
                f"The module '{module_name}' is required. "
                f"Install keras-maxout[{extra}]."
            )


def is_auto(value: object) -> bool:
    """Returns whether an argument is `"auto"`, without comparing an array's items."""
    return isinstance(value, str) and value == "auto"


def is_integer_type(value_type: type) -> bool:
    """Returns whether `value_type` is a Python or NumPy integer type, but not bool."""
    return issubclass(value_type, numbers.Integral) and value_type is not bool


def validate_int(name: str, value: Any, minimum: int | None = 1) -> int:
    """Returns the argument `name` as an `int` of at least `minimum`."""
    if not is_integer_type(type(value)):
        raise TypeError(_format_argument_error(name, value, "an integer"))
    if minimum is not None and value < minimum:
        raise ValueError(_format_argument_error(name, value, f"at least {minimum}"))
    return int(value)


def validate_float(name: str, value: Any, minimum: float, below: float) -> float:
    """Returns the argument `name` as a `float` in the interval `[minimum, below)`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(_format_argument_error(name, value, "a number"))
    if not minimum <= float(value) < below:
        requirement = f"at least {minimum:g} and below {below:g}"
        raise ValueError(_format_argument_error(name, value, requirement))
    return float(value)


def validate_bool(name: str, value: Any) -> bool:
    """Returns the argument `name` as a `bool`, rejecting other truthy values."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(_format_argument_error(name, value, "True or False"))
    return bool(value)


def validate_axes(axis: int | Sequence[int]) -> list[int]:
    """Returns the argument `axis`, an integer or a sequence of them, as a list."""
    axes = axis if isinstance(axis, Sequence) else [axis]
    return [validate_int("axis", value, minimum=None) for value in axes]


def validate_verbose(verbose: Any) -> Literal[0, 1, 2]:
    """Returns the level of a `verbose` argument, as `keras.Model.fit` defines it."""
    if verbose == "auto":
        return 1
    if verbose not in (0, 1, 2):
        raise ValueError(
            _format_argument_error("verbose", verbose, "'auto', 0, 1 or 2")
        )
    return int(verbose)  # type: ignore[return-value]


def validate_seed(seed: Any) -> int:
    """Returns `seed` as a non-negative `int` that fits in int32."""
    if validate_int("seed", seed, minimum=0) >= 2**31:
        raise ValueError(_format_argument_error("seed", seed, "below 2**31"))
    return int(seed)


def derive_seeds(seed: int | None, count: int) -> list[int | None]:
    """Returns `count` independent seeds, or `[None] * count` if `seed` is `None`."""
    if seed is None:
        return [None] * count
    random_generator = np.random.default_rng(validate_seed(seed))
    return random_generator.integers(2**30, size=count).tolist()


def _format_argument_error(name: str, value: Any, requirement: str) -> str:
    return f"`{name}` must be {requirement}. {format_received(**{name: value})}"
