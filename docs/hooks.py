"""What the site has beyond docs/: the README as its front page, the files that pages link to, and the reference."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import raykg

_ROOT = Path(__file__).parents[1]
_LINK_OUT_OF_DOCS = re.compile(r"\]\(\.\./([^)#]+)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the README, and each file of the repository that a page links to."""
    linked = {path for page in files.documentation_pages() for path in _LINK_OUT_OF_DOCS.findall(page.content_string)}
    for path in sorted(linked - {"README.md"}):
        files.append(File.generated(config, path, abs_src_path=str(_ROOT / path)))
    readme = (_ROOT / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Points links at the site's copies, and ends the API page with the docstring of every public name."""
    markdown = _LINK_OUT_OF_DOCS.sub(r"](\1", markdown.replace("](../README.md", "](index.md"))
    if page.file.src_uri != "api.md":
        return markdown
    inner = [f"{module}.{name}" for module in ("negatives", "train") for name in getattr(raykg, module).__all__]
    return "\n\n".join([markdown, "## Reference", *(f"::: raykg.{name}" for name in [*raykg.__all__, *inner])])
