"""MkDocs hooks that generate a page for each file linked as `../path`."""

import re
from pathlib import Path

from mkdocs.structure.files import File

SOURCE_LINK_REGEX = re.compile(r"\]\(\.\./([^)]+)\)")


def on_files(files, config):
    repository_root = Path(config.config_file_path).parent
    linked_paths = set()
    for page in files.documentation_pages():
        linked_paths.update(SOURCE_LINK_REGEX.findall(page.content_string))
    for linked_path in sorted(linked_paths):
        page_content = (repository_root / linked_path).read_text("utf-8")
        if linked_path.endswith(".py"):
            page_content = f"# {linked_path}\n\n````python\n{page_content}````\n"
        files.append(
            File.generated(config, f"source/{linked_path}.md", content=page_content)
        )


def on_page_markdown(markdown, **_):
    return SOURCE_LINK_REGEX.sub(r"](source/\1.md)", markdown)
