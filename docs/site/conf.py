"""Sphinx's settings for `tools/docs`. The pages stay plain Markdown, with no directives in them."""

import re
from typing import Any

project = html_title = "summarystore"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["*.md", "docs/**.md"]
myst_heading_anchors = 4
html_theme = "furo"
html_show_copyright = False


def add_navigation(app: Any, name: str, source: list[str]) -> None:
    """Make the sidebar from the README's table of pages, with a caption for each of its rows."""
    if name != root_doc:
        return
    for caption, cell in re.findall(
        r"^\| (.+?) \| (.+)", source[0].partition("## Manual")[2], re.M
    ):
        if pages := re.findall(r"\]\((\S+)\.md\)", cell):
            lines = ["```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```"]
            source[0] += "\n" + "\n".join(lines) + "\n"


def setup(app: Any) -> None:
    app.connect("source-read", add_navigation)
