"""Writing a SavedModel with named outputs, labels and metadata."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_maxout.export.signature import ServingSignature
from keras_maxout.utils.types import StrPath, Tensor

_METADATA_FILE = "assets.extra/metadata.json"
_BINARY_THRESHOLD = 0.5


def write_saved_model(
    model: keras.Model,
    directory: StrPath,
    signature: ServingSignature,
    **endpoint_options: Any,
) -> None:
    """Writes `model` as a SavedModel, on the TensorFlow or the JAX backend.

    Args:
        model: A model with one output. The endpoint `serve` returns it in the structure
            that `model` does: a tensor or a dict.
        directory: The destination. A failed export leaves its files unchanged.
        signature: Defines `serving_default`, `predict_labels` and the metadata.
        **endpoint_options: Keyword arguments for `ExportArchive.add_endpoint`.
    """
    import tensorflow as tf

    archive = keras.export.ExportArchive()
    serve = archive.track_and_add_endpoint(
        "serve", model, signature.input_signature, **endpoint_options
    )

    def compute_outputs(features: Tensor) -> dict[str, Tensor]:
        (outputs,) = keras.tree.flatten(serve(features))
        return {signature.output_name: outputs}

    def predict_labels(features: Tensor) -> dict[str, Tensor]:
        probabilities = compute_outputs(features)["probabilities"]
        if signature.is_binary:
            class_indices = tf.cast(probabilities[..., 0] > _BINARY_THRESHOLD, "int64")
        else:
            class_indices = tf.argmax(probabilities, axis=-1)
        labels = tf.gather(encode_labels(signature.classes), class_indices)
        return {"labels": labels, "probabilities": probabilities}

    functions_by_name: dict[str, Callable[[Tensor], dict[str, Tensor]]] = {
        "serving_default": compute_outputs
    }
    if signature.can_predict_labels:
        functions_by_name["predict_labels"] = predict_labels
    for name, function in functions_by_name.items():
        # With an `input_signature`, `add_endpoint` would expect a backend function.
        endpoint = tf.function(function, serve.input_signature, autograph=False)
        endpoint.get_concrete_function()
        archive.add_endpoint(name, endpoint)

    with _stage_files(directory) as staging_directory:
        archive.write_out(str(staging_directory), verbose=False)
        if signature.classes or signature.columns:
            metadata = {"classes": signature.classes, "columns": signature.columns}
            metadata_path = staging_directory / _METADATA_FILE
            metadata_path.parent.mkdir()
            metadata_path.write_text(json.dumps(metadata, indent=2) + "\n")


def encode_labels(classes: Sequence[int | str]) -> np.ndarray:
    """Returns `classes` as int64 if all of them fit, and otherwise as UTF-8 bytes."""
    if all(isinstance(label, int) and -(2**63) <= label < 2**63 for label in classes):
        return np.array(classes, "int64")
    # A label from a directory name can contain a surrogate, which UTF-8 cannot encode.
    encoded_labels = [str(label).encode(errors="backslashreplace") for label in classes]
    return np.array(encoded_labels, object)


@contextlib.contextmanager
def _stage_files(directory: StrPath) -> Iterator[Path]:
    """Yields a temporary directory, whose files then replace those in `directory`.

    Other files in `directory` are kept, except for the metadata of a previous export.
    """
    # Unlike `pathlib`, `gfile` supports the remote file systems that Keras exports to.
    from tensorflow.io import gfile

    with tempfile.TemporaryDirectory() as temporary_directory:
        staging_directory = Path(temporary_directory)
        yield staging_directory
        gfile.makedirs(os.fspath(directory))
        target_paths = {}
        try:
            # Copy every file before replacing any, since the disk may become full.
            for path in sorted(staging_directory.rglob("*")):
                relative_path = path.relative_to(staging_directory)
                target_path = gfile.join(os.fspath(directory), str(relative_path))
                if path.is_dir():
                    gfile.makedirs(target_path)
                else:
                    partial_path = f"{target_path}.partial"
                    target_paths[partial_path] = target_path
                    gfile.copy(str(path), partial_path, overwrite=True)
            metadata_path = gfile.join(os.fspath(directory), _METADATA_FILE)
            if gfile.exists(metadata_path):
                gfile.remove(metadata_path)
            for partial_path, target_path in target_paths.items():
                gfile.rename(partial_path, target_path, overwrite=True)
        finally:
            for partial_path in filter(gfile.exists, target_paths):
                gfile.remove(partial_path)
