"""The base class of models that export with named inputs, outputs and labels."""

import os
import warnings
from collections.abc import Iterable
from typing import Any, Self, override

import keras

from keras_maxout.export.inference_model import build_inference_model
from keras_maxout.export.saved_model import write_saved_model
from keras_maxout.export.signature import (
    ServingSignature,
    build_serving_model,
    validate_classes,
    validate_columns,
)
from keras_maxout.export.tensorflow_process import export_in_subprocess
from keras_maxout.utils.errors import format_received, summarize_error
from keras_maxout.utils.types import Nested, Shape, StrPath


class ExportableModel(keras.Model):
    """A functional model with one input and one output, which exports its labels.

    This class must not override `__init__` or `call`: `prune` and `from_relu` copy a
    model only as a class that inherits both from Keras.

    Attributes:
        classes: The labels in the order of the outputs, or empty if unknown.
        columns: The feature names in the order of the input, or empty if unknown.
    """

    classes: tuple[int | str, ...] = ()
    columns: tuple[str, ...] = ()

    @override
    def export(
        self,
        filepath: StrPath,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Nested = None,
        *,
        classes: Iterable[int | str] | None = None,
        columns: Iterable[str] | None = None,
        **kwargs: Any,
    ) -> None:
        """Exports the model without training-only layers or batch normalization.

        A SavedModel, LiteRT or ONNX file maps `features` to `probabilities`, or to
        `outputs` if the model does not end in a softmax or sigmoid. If the classes are
        known and exclusive, a SavedModel also has the signature `predict_labels`.

        Args:
            filepath: The path of the exported file or directory.
            format: A format of `keras.Model.export`.
            verbose: Whether to print a message. Defaults to `True`.
            input_signature: The shape and dtype of the input, as for
                `keras.Model.export`.
            classes: Overrides the attribute: one integer or string for each output, or
                two for a single sigmoid unit.
            columns: Overrides the attribute: one name for each feature.
            **kwargs: The options of `keras.Model.export` for `format`.

        Raises:
            ValueError: The number of `classes` or `columns` does not match the model.
            RuntimeError: On PyTorch, the model cannot be exported by a subprocess on
                the TensorFlow backend.
        """
        signature = ServingSignature(
            *_get_input_shape_and_dtype(self, input_signature),
            output_count=self.output.shape[-1],
            activation_name=_get_activation_name(self.layers[-1]),
            classes=validate_classes(self.classes if classes is None else classes),
            columns=validate_columns(self.columns if columns is None else columns),
        )
        filepath = os.fspath(filepath)
        model = build_inference_model(self)
        if format == "tf_saved_model":
            _export_saved_model(model, filepath, signature, **kwargs)
            if verbose or verbose is None:
                print(_describe_saved_model(filepath, signature))
            return

        # Only the converters of the TensorFlow backend take names from a dict output.
        is_tensorflow = keras.backend.backend() == "tensorflow"
        if is_tensorflow and format in ("litert", "onnx"):
            model = build_serving_model(model, signature)
        keras.Model.export(
            model, filepath, format, verbose, signature.input_signature, **kwargs
        )
        if format == "onnx" and not is_tensorflow:
            _rename_onnx_output(filepath, signature.output_name)

    @override
    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if classes := validate_classes(self.classes):
            config["classes"] = list(classes)
        if columns := validate_columns(self.columns):
            config["columns"] = list(columns)
        return config

    @classmethod
    @override
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Self:
        config = dict(config)
        classes = tuple(config.pop("classes", ()))
        columns = tuple(config.pop("columns", ()))
        model = super().from_config(config, custom_objects)
        model.classes = classes
        model.columns = columns
        return model


def _get_input_shape_and_dtype(
    model: keras.Model, input_signature: Nested
) -> tuple[Shape, str]:
    import tensorflow as tf

    specs = model.inputs
    if input_signature is not None:
        specs = keras.tree.flatten(input_signature)
    if len(specs) != 1 or specs[0].shape is None or specs[0].dtype is None:
        raise ValueError(
            "`input_signature` must define the shape and dtype of one input. "
            + format_received(input_signature=input_signature)
        )
    (spec,) = specs
    shape = tuple(spec.shape)
    # As in Keras, only a spec fixes the batch size, and an example tensor does not.
    if not isinstance(spec, keras.InputSpec | tf.TensorSpec):
        shape = (None, *shape[1:])
    return shape, keras.backend.standardize_dtype(spec.dtype)


def _get_activation_name(output_layer: keras.Layer) -> str:
    activation = getattr(output_layer, "activation", output_layer)
    if isinstance(activation, keras.layers.Softmax):
        return "softmax"
    return getattr(activation, "__name__", "")


def _export_saved_model(
    model: keras.Model,
    directory: str,
    signature: ServingSignature,
    **endpoint_options: Any,
) -> None:
    backend_name = keras.backend.backend()
    # The only endpoint options are those of JAX's own exporter. Keras rejects them on
    # the other backends.
    if backend_name == "tensorflow" or endpoint_options:
        write_saved_model(model, directory, signature, **endpoint_options)
        return

    # An error of the model itself, such as an unadapted layer's, is raised here.
    example_shape = [size or 1 for size in model.input.shape[1:]]
    model(keras.ops.zeros((1, *example_shape), model.input.dtype))
    try:
        export_in_subprocess(write_saved_model, model, directory, signature)
    # Saving a custom layer can raise any exception type.
    except Exception as error:
        message = (
            "A subprocess on the TensorFlow backend, which cannot load custom layers "
            f"or functions, failed to export the model: {summarize_error(error)}"
        )
        if backend_name != "jax":
            raise RuntimeError(
                f"{message} If the model has any, export it from a program that runs "
                "with `KERAS_BACKEND=tensorflow`."
            ) from error
        write_saved_model(model, directory, signature)
        warnings.warn(
            f"{message} It was exported from JAX instead, and requires XLA to run.",
            stacklevel=3,
        )


def _describe_saved_model(directory: str, signature: ServingSignature) -> str:
    features = f"features ({signature.input_dtype}, shape {signature.input_shape})"
    lines = [
        f"Saved artifact at '{directory}', with these signatures:",
        f"  serving_default: {features} -> {signature.output_name}",
    ]
    if signature.can_predict_labels:
        lines.append(f"  predict_labels: {features} -> labels, probabilities")
    return "\n".join(lines)


def _rename_onnx_output(filepath: str, output_name: str) -> None:
    import onnx

    onnx_model = onnx.load(filepath)
    (output,) = onnx_model.graph.output
    identity_node = onnx.helper.make_node("Identity", [output.name], [output_name])
    onnx_model.graph.node.append(identity_node)
    output.name = output_name
    onnx.save(onnx_model, filepath)
