"""The style sheets and scripts of the panel."""

from __future__ import annotations

import functools
import re
import zlib
from importlib import resources

from markupsafe import Markup


@functools.cache
def read(name: str) -> Markup:
    text = (resources.files(__package__) / name).read_text(encoding="utf-8")
    return Markup(re.sub(r"\n\s*", "\n", text))


@functools.cache
def scope() -> str:
    """The live panel's class. It follows the style sheet, so no release restyles another's panel."""
    return f"ag-{zlib.crc32(read('panel.css').encode()):08x}"


def style_sheet() -> Markup:
    return read("panel.css").replace(".SCOPE", f".{scope()}")
