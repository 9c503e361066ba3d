"""A kind's page of the docs, as HTML. The panel carries it, so it is there wherever the panel is."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from markdown_it import MarkdownIt
from markupsafe import Markup

_PACKAGE = Path(__file__).parent.parent
_FOLDERS = (_PACKAGE / "docs", _PACKAGE.parent / "docs")
"""In a wheel, and in a checkout."""


@functools.cache
def page_of(kind: str) -> str:
    """Empty for a kind that has no page. Links become plain text: the other pages stay behind."""
    pages = (page for folder in _FOLDERS for page in folder.rglob("*.md") if page.stem == kind)
    if (page := next(pages, None)) is None:
        return ""
    parser = MarkdownIt("commonmark", {"html": False}).enable("table").disable("image")
    html = re.sub(r"<a [^>]*>|</a>", "", parser.render(page.read_text(encoding="utf-8")))
    # Real headings would show in the notebook's table of contents.
    return Markup(re.sub(r"<h\d>(.*?)</h\d>", r"<p><b>\1</b></p>", html))
