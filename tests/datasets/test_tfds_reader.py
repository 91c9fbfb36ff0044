import hashlib
import http.server
import socket
import threading
import time
import types

import numpy as np
import pytest
from helpers import run_python, tensorflow_only

import keras_maxout as km
from keras_maxout.datasets import tfds_reader

pytestmark = tensorflow_only
EMPTY_FILE_SHA256 = hashlib.sha256().hexdigest()
# Maps each split name to `(example_count, is_labelled)`.
SPLIT_SPECS = {"train": (10, True)}


@pytest.fixture
def register_builder(tmp_path, monkeypatch):
    """A function that registers a builder whose label is the example index modulo 2."""
    import tensorflow_datasets as tfds

    def register_builder_class(
        dataset_name,
        split_specs,
        make_input_feature,
        make_input_value,
        label_feature=None,
        input_keys="x",
        url=None,
        download_byte_count=0,
    ):
        class StubBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                class_label = tfds.features.ClassLabel(names=["even", "odd"])
                feature_specs = {
                    "x": make_input_feature(tfds.features),
                    "y": class_label if label_feature is None else label_feature,
                }
                return tfds.core.DatasetInfo(
                    builder=self,
                    features=tfds.features.FeaturesDict(feature_specs),
                    supervised_keys=(input_keys, "y"),
                )

            @property
            def url_infos(self):
                if url is None:
                    return None
                url_info = tfds.download.checksums.UrlInfo(
                    download_byte_count, EMPTY_FILE_SHA256, "file"
                )
                return {url: url_info}

            def _split_generators(self, download_manager):
                if url:
                    download_manager.download(url)
                return {
                    split_name: self._generate_examples(example_count, is_labelled)
                    for split_name, (example_count, is_labelled) in split_specs.items()
                }

            def _generate_examples(self, example_count, is_labelled):
                for example_index in range(example_count):
                    label = example_index % 2 if is_labelled else -1
                    yield (
                        example_index,
                        {"x": make_input_value(example_index), "y": label},
                    )

        type(dataset_name, (StubBuilder,), {"__module__": "tensorflow_datasets.local"})
        return dataset_name

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    return register_builder_class


def test_validation_split_replaces_unlabelled_test_split(register_builder):
    dataset_name = register_builder(
        "tiny_images",
        {"train": (6, True), "validation": (4, True), "test": (3, False)},
        lambda features: features.Image(shape=(2, 2, 1)),
        lambda i: np.full((2, 2, 1), i, "uint8"),
    )
    # The second call reads the prepared dataset.
    for dataset in (km.load_data(dataset_name), km.load_data(dataset_name)):
        assert (dataset.x_train.shape, len(dataset.x_test)) == ((6, 2, 2, 1), 4)
        assert (dataset.x_train[:, 0, 0, 0] % 2).tolist() == dataset.y_train.tolist()
        assert dataset.classes == ("even", "odd")
        assert "tested on validation" in dataset.name


def test_single_split_table_holds_out_20_percent(register_builder):
    dataset_name = register_builder(
        "tiny_table",
        {"train": (20, True)},
        lambda features: {
            "a": np.int64,
            "b": features.Tensor(shape=(2,), dtype=np.float32),
        },
        lambda i: {"a": i, "b": [0.5, -i]},
    )
    dataset = km.load_data(dataset_name)
    assert (len(dataset.x_train), len(dataset.x_test)) == (16, 4)
    feature_rows = np.vstack([dataset.x_train, dataset.x_test]).tolist()
    assert sorted(feature_rows) == [[i, 0.5, -i] for i in range(20)]


def test_unsupported_dataset_is_rejected_before_preparation(register_builder, tmp_path):
    register_builder("tiny_text", {}, lambda features: features.Text(), None)
    with pytest.raises(ValueError, match="must be numeric with a fixed shape"):
        km.load_data("tiny_text")
    register_builder(
        "tiny_regression",
        {},
        lambda features: np.float32,
        None,
        label_feature=np.float32,
    )
    with pytest.raises(ValueError, match="not a classification dataset"):
        km.load_data("tiny_regression")
    with pytest.raises(FileNotFoundError, match="'mnsit' is not a file"):
        km.load_data("mnsit")
    assert not any(tmp_path.iterdir())


def test_label_key_is_excluded_from_features(register_builder):
    input_keys = {"x": "x", "y": "y"}
    register_builder(
        "tiny_penguins", SPLIT_SPECS, lambda _: np.float32, float, input_keys=input_keys
    )
    assert km.load_data("tiny_penguins").x_train.shape == (8, 1)


@pytest.mark.parametrize(
    "dataset_name", ["mnist:1.0.0", "mnist/a=1", "mnist/other", "a b"]
)
def test_invalid_version_or_argument_raises_one_line_error(
    register_builder, dataset_name
):
    error_pattern = f"^'{dataset_name}' is not a file[^\n]*$"
    with pytest.raises((ValueError, OSError), match=error_pattern):
        km.load_data(dataset_name)


def test_missing_module_error_names_module(register_builder):
    def import_missing_module(example_index):
        from tensorflow_datasets.core.lazy_imports_lib import _try_import

        _try_import("not_installed.io")

    register_builder(
        "tiny_svhn", SPLIT_SPECS, lambda _: np.float32, import_missing_module
    )
    with pytest.raises(ModuleNotFoundError, match="requires the module not_installed"):
        km.load_data("tiny_svhn")


@pytest.fixture
def loopback_server(monkeypatch):
    """A loopback server that answers GET with an empty file.

    It closes the connection on HEAD, after a delay if the path contains "slow".
    """
    request_methods = []

    class EmptyFileHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            request_methods.append("HEAD")
            if "slow" in self.path:
                time.sleep(5)

        def do_GET(self):
            request_methods.append("GET")
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server_address = ("127.0.0.1", 0)
    with http.server.ThreadingHTTPServer(
        server_address, EmptyFileHandler
    ) as http_server:
        threading.Thread(target=http_server.serve_forever).start()
        url = f"http://127.0.0.1:{http_server.server_port}"
        yield types.SimpleNamespace(url=url, request_methods=request_methods)
        http_server.shutdown()


@pytest.mark.parametrize("head_behavior", ["slow", "dropped"])
def test_download_proceeds_after_slow_or_dropped_head_request(
    register_builder, loopback_server, head_behavior
):
    download_url = f"{loopback_server.url}/{head_behavior}"
    dataset_name = register_builder(
        f"tiny_{head_behavior}",
        SPLIT_SPECS,
        lambda _: np.float32,
        float,
        url=download_url,
    )
    assert len(km.load_data(dataset_name).x_train) == 8
    assert loopback_server.request_methods == ["HEAD", "GET"]


def test_oversized_download_is_rejected_before_any_request(
    register_builder, loopback_server
):
    download_options = {"url": loopback_server.url, "download_byte_count": 39 * 10**9}
    register_builder(
        "tiny_quickdraw", SPLIT_SPECS, lambda _: np.float32, float, **download_options
    )
    with pytest.raises(ValueError, match=r"download of .* above the limit"):
        km.load_data("tiny_quickdraw")
    assert loopback_server.request_methods == []


@pytest.mark.slow
def test_offline_download_fails_with_one_message_and_no_retries(tmp_path):
    # Every request goes to a proxy on loopback that refuses the connection.
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        proxy_url = f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}"
        process = run_python(
            "-m",
            "keras_maxout_cli",
            "train",
            "mnist",
            cwd=tmp_path,
            check=False,
            TFDS_DATA_DIR=str(tmp_path),
            http_proxy=proxy_url,
            https_proxy=proxy_url,
            no_proxy="",
            NO_PROXY="",
        )
    assert process.returncode == 1
    assert "Cannot download 'mnist' (no connection)" in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr
    assert "Retrying" not in process.stderr
    assert not any(tmp_path.iterdir())


def test_download_limit_counts_only_files_of_selected_builder_config(
    register_builder, monkeypatch
):
    probed_urls = []
    monkeypatch.setattr(tfds_reader, "_can_connect_to_url", probed_urls.append)
    with pytest.raises(OSError, match="Cannot download 'imagenet_resized'"):
        km.load_data("imagenet_resized/8x8")
    probed_file_names = [url.rpartition("/")[2] for url in probed_urls]
    assert probed_file_names == ["Imagenet8_train_npz.zip"]
    with pytest.raises(ValueError, match="requires 14,093,455,784 bytes"):
        km.load_data("imagenet_resized/64x64")
