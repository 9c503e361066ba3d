"""The templates, which escape all that they are given, and the filters for the user's text."""

from __future__ import annotations

import base64
import functools
import itertools
import re
from typing import Any

import jinja2
from jinja2.ext import Extension
from markupsafe import Markup, escape
from pygments.lexers.python import PythonLexer
from pygments.token import Token

from . import words

_TOKENS = {
    Token.Keyword: "k",
    Token.Operator.Word: "k",
    Token.String: "s",
    Token.Number: "n",
    Token.Comment: "c",
}


class _JoinedLines(Extension):
    """A template's line breaks and indentation are not part of its output."""

    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        return re.sub(r"\n\s*", "", source)


def verbatim(text: str) -> Markup:
    """A dollar sign is split off, or the notebook would typeset what lies between two."""
    return escape(text).replace("$", Markup("<span>$</span>"))


def prose(text: str) -> Markup:
    """A sentence, with what it has between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(verbatim(words.printable(text)))))


def in_base64(text: str) -> str:
    return base64.b64encode(text.encode(errors="replace")).decode()


def highlighted(row: words.Excerpt) -> list[list[tuple[str, str]]]:
    """The tokens before, in and after the span of a source line, each with its kind."""
    kinds = [""] * len(row.source)
    for start, token, value in PythonLexer().get_tokens_unprocessed(row.source):
        kind = next((name for parent, name in _TOKENS.items() if token in parent), "")
        kinds[start : start + len(value)] = [kind] * len(value)
    return [
        [
            (kind, "".join(row.source[index] for index in group))
            for kind, group in itertools.groupby(range(*part), kinds.__getitem__)
        ]
        for part in itertools.pairwise((0, row.start, row.end, len(row.source)))
    ]


templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    extensions=[_JoinedLines],
    auto_reload=False,
)
templates.filters.update(
    verbatim=verbatim,
    prose=prose,
    base64=in_base64,
    printable=lambda text: words.printable(str(text)),
)


@functools.cache
def macros(name: str) -> Any:
    """A template's macros, as functions that return markup."""
    return templates.get_template(name).module
