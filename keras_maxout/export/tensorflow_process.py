"""Running an exporter on the TensorFlow backend from a process on another backend."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras

from keras_maxout.utils.errors import summarize_error

# The parent process writes both files, so they are trusted.
_EXPORT_SCRIPT = """
import pickle
import sys
from pathlib import Path

import keras

from keras_maxout.utils.errors import summarize_error

model_path, call_path = map(Path, sys.argv[1:])
export_function, arguments = pickle.loads(call_path.read_bytes())
try:
    model = keras.saving.load_model(model_path, compile=False, safe_mode=False)
    export_function(model, *arguments)
except Exception as error:
    sys.exit("\\n" + summarize_error(error))
"""


def export_in_subprocess(
    export_function: Callable[..., None], model: keras.Model, *arguments: object
) -> None:
    """Calls `export_function(model, *arguments)` on the TensorFlow backend.

    No other backend supports every format, and a SavedModel exported from JAX requires
    XLA at serving time.

    Args:
        export_function: A module-level function.
        model: A model that loads without `custom_objects`.
        *arguments: Values that can be pickled.

    Raises:
        OSError: The subprocess failed.
    """
    environment = {
        **os.environ,
        # The parent process holds the GPU memory, and exporting needs no GPU.
        "CUDA_VISIBLE_DEVICES": "-1",
        "KERAS_BACKEND": "tensorflow",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_path = Path(temporary_directory, "model.keras")
        call_path = Path(temporary_directory, "call.pickle")
        model.save(model_path)
        call_path.write_bytes(pickle.dumps((export_function, arguments)))
        process = subprocess.run(
            [sys.executable, "-P", "-c", _EXPORT_SCRIPT, model_path, call_path],
            env=environment,
            capture_output=True,
        )
    if process.returncode != 0:
        stderr_lines = process.stderr.decode(errors="replace").strip().splitlines()
        if not stderr_lines:
            raise OSError(f"exit status {process.returncode}")
        # The last line contains the exception.
        raise OSError(summarize_error(stderr_lines[-1]))
