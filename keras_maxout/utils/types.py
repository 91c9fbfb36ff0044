"""Type aliases for the arguments of the package."""

import os
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal

import keras

# A tensor of the current backend. The backends share no base class.
type Tensor = Any
# A tensor, or a nested list, tuple or dict of tensors.
type Nested = Any
# A `keras.random.SeedGenerator`, or one of its states as a tensor.
type Seed = Any
type Shape = tuple[int | None, ...]
type IndexSetsLike = Iterable[Collection[int]]
# The dict-like object that Keras passes to `save_own_variables`. Its class is private.
type VariableStore = Any
type StrPath = str | os.PathLike[str]
type Verbosity = bool | Literal["auto", 0, 1, 2]

# Keras resolves each of these from a name, a serialized config or a callable.
type Identifier = str | dict[str, Any] | Callable[..., Tensor]
type InitializerLike = keras.Initializer | Identifier
type RegularizerLike = keras.Regularizer | Identifier
type ConstraintLike = keras.constraints.Constraint | Identifier
type LossLike = keras.Loss | Identifier
