"""The input, output and labels that every exported file exposes."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from keras_maxout.utils.errors import format_received
from keras_maxout.utils.types import Shape
from keras_maxout.utils.validation import is_integer_type

INPUT_NAME = "features"


@dataclasses.dataclass(frozen=True)
class ServingSignature:
    """The interface of an exported model. Construction validates the label counts.

    Attributes:
        input_shape: The shape of `features`, including the batch axis.
        input_dtype: The dtype of `features`.
        output_count: The size of the last axis of the output.
        activation_name: The name of the output activation.
        classes: The labels in the order of the outputs, or empty if unknown.
        columns: The feature names in the order of the input, or empty if unknown.
    """

    input_shape: Shape
    input_dtype: str
    output_count: int
    activation_name: str
    classes: tuple[int | str, ...] = ()
    columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        class_count = 2 if self.is_binary else self.output_count
        if self.classes and len(self.classes) != class_count:
            raise ValueError(
                f"`classes` must have {class_count} labels for the outputs of the "
                f"model, but has {len(self.classes)}. "
                + format_received(classes=self.classes)
            )
        example_shape: Any = self.input_shape[1:]
        if self.columns and None not in example_shape:
            feature_count = math.prod(example_shape)
            if len(self.columns) != feature_count:
                raise ValueError(
                    f"`columns` must have {feature_count} names for the features of "
                    f"the model, but has {len(self.columns)}. "
                    + format_received(columns=self.columns)
                )

    @property
    def is_binary(self) -> bool:
        """Whether the only output is the probability of the second class."""
        return self.activation_name == "sigmoid" and self.output_count == 1

    @property
    def can_predict_labels(self) -> bool:
        """Whether the outputs select exactly one of the known `classes`."""
        is_single_label = self.activation_name == "softmax" or self.is_binary
        return bool(self.classes) and is_single_label

    @property
    def output_name(self) -> str:
        """The key of the output in `serving_default`."""
        if self.activation_name in ("softmax", "sigmoid"):
            return "probabilities"
        return "outputs"

    @property
    def input_signature(self) -> list[keras.InputSpec]:
        """The `input_signature` argument for Keras's exporters."""
        return [keras.InputSpec(self.input_dtype, self.input_shape, name=INPUT_NAME)]


def build_serving_model(model: keras.Model, signature: ServingSignature) -> keras.Model:
    """Returns a wrapper of `model` with the input and output names of `signature`."""
    features = keras.Input(
        signature.input_shape[1:], dtype=signature.input_dtype, name=INPUT_NAME
    )
    return keras.Model(features, {signature.output_name: model(features)})


def validate_classes(classes: Iterable[Any]) -> tuple[int | str, ...]:
    """Returns the argument `classes` as a tuple of distinct `int` and `str` values."""
    labels: list[int | str] = []
    for label in _validate_sequence("classes", classes):
        if isinstance(label, str):
            labels.append(str(label))
        elif isinstance(label, bool | np.bool_):
            labels.append(bool(label))
        elif is_integer_type(type(label)):
            labels.append(int(label))
        else:
            raise TypeError(
                "Each entry of `classes` must be an integer or a string. "
                + format_received(classes=classes)
            )
    if len(set(labels)) != len(labels):
        raise ValueError(
            f"`classes` must not have duplicates. {format_received(classes=classes)}"
        )
    return tuple(labels)


def validate_columns(columns: Iterable[Any]) -> tuple[str, ...]:
    """Returns the argument `columns` as a tuple of `str` values."""
    column_names = _validate_sequence("columns", columns)
    if not all(isinstance(column_name, str) for column_name in column_names):
        raise TypeError(
            "Each entry of `columns` must be a string. "
            + format_received(columns=columns)
        )
    return tuple(map(str, column_names))


def _validate_sequence(argument_name: str, values: object) -> list[Any]:
    is_unordered_or_text = isinstance(values, str | bytes | set | frozenset | dict)
    if is_unordered_or_text or not isinstance(values, Iterable):
        raise TypeError(
            f"`{argument_name}` must be a list, tuple or array. "
            + format_received(**{argument_name: values})
        )
    return list(values)
