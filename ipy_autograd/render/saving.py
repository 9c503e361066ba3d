"""Saves a report. Problems with the path are `ValueError`s with a message for the user."""

from __future__ import annotations

import json
import os
from pathlib import Path

from ..report import Report

_SUFFIXES = (".html", ".md", ".json")


def checked_path(name: str, infix: str = "") -> Path:
    if name.startswith("-"):
        raise ValueError(f"{name!r} looks like an option: give only the name of the file")
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"cannot tell the format of {name!r}: end it in .html, .md or .json")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {name!r}: the folder {path.parent} does not exist")
    return path.with_name(path.stem + infix + path.suffix)


def save(report: Report, path: Path) -> None:
    from .html import to_page
    from .markdown import to_markdown

    formats = {
        ".html": to_page,
        ".md": to_markdown,
        ".json": lambda report: json.dumps(report.to_dict(), indent=1) + "\n",
    }
    content = formats[path.suffix.lower()](report)
    try:
        path.write_text(content, encoding="utf-8", errors="replace")
    except OSError as problem:
        raise ValueError(f"cannot write {path}: {problem.strerror}") from None
