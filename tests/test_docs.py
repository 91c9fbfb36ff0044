"""The code blocks and docstring examples run as written, and links resolve."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
from helpers import BACKEND

import keras_maxout as km

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def extract_python_code(page_path):
    code_blocks = re.findall(
        r"```python\n(.*?)```", page_path.read_text("utf-8"), re.DOTALL
    )
    return "\n".join(code_blocks)


def has_code_for_current_backend(page_path):
    code = extract_python_code(page_path)
    required_backend = "torch" if "import torch" in code else "tensorflow"
    return bool(code) and required_backend == BACKEND


@pytest.mark.slow
@pytest.mark.parametrize(
    "page_path",
    [page_path for page_path in PAGE_PATHS if has_code_for_current_backend(page_path)],
    ids=lambda page_path: page_path.name,
)
def test_page_code_blocks_run(page_path):
    exec(compile(extract_python_code(page_path), page_path, "exec"), {})


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda page_path: page_path.name)
def test_page_relative_links_resolve(page_path):
    link_targets = re.findall(r"\]\((?!http)([^)#]+)", page_path.read_text("utf-8"))
    broken_links = [
        target for target in link_targets if not (page_path.parent / target).exists()
    ]
    assert broken_links == []


@pytest.mark.slow
def test_docstring_examples_pass():
    module_infos = pkgutil.walk_packages(km.__path__, "keras_maxout.")
    module_names = [module_info.name for module_info in module_infos]
    module_names.remove("keras_maxout.__main__")
    # Each backend's module imports that backend, which may not be installed.
    for other_backend in {"tensorflow", "jax", "torch"} - {BACKEND}:
        module_names.remove(f"keras_maxout.ops.backend_{other_backend}")
    doctest_results = [
        doctest.testmod(importlib.import_module(name)) for name in module_names
    ]
    assert sum(result.attempted for result in doctest_results) > 0
    assert sum(result.failed for result in doctest_results) == 0
