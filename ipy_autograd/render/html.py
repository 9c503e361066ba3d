"""A report as HTML that needs no kernel and no network, in three outputs.

The *report* is the static report, with the live panel inside a comment. Its *companion* has the
still pictures, and the script that puts the live panel in place of both. Sanitisers drop comments
and scripts, so the live panel appears only where the page is trusted.

They are apart because nbconvert's sanitiser prints `<img>` and `<script>` as text. It passes over
an output that has a JavaScript form, as the companion does. So an export gets its pictures from a
third output, the *sheet*, which is one SVG image.
"""

from __future__ import annotations

import textwrap

from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from ..report import Report
from . import assets, charts, dot, figure, fix_cell, manual, memory, table, terms, usage, words
from .charts import Picture
from .diff_view import diff_lines
from .markdown import to_markdown
from .markup import highlighted, macros, templates

_NARROW = 560
"""A still graph that is wider than this many pixels is drawn from top to bottom."""

templates.globals.update(
    {
        module.__name__.rpartition(".")[2]: module
        for module in (
            assets,
            charts,
            dot,
            figure,
            fix_cell,
            manual,
            memory,
            table,
            terms,
            usage,
            words,
        )
    },
    COLUMNS=figure.COLUMNS,
    diff_lines=diff_lines,
    highlighted=highlighted,
    to_markdown=to_markdown,
)


def to_html(
    report: Report,
    status: str = "",
    graphs: bool = True,
    key: str = "page",
    is_latest: bool = True,
    revision: int = 0,
) -> str:
    """`key` is a word that ties the report to its other outputs. With `is_latest`, the magics act
    on this report. The panel hides the echo of its own `revision`."""
    return str(macros("outputs.html").main(report, status, graphs, key, is_latest, str(revision)))


def companion_script(key: str) -> str:
    return f"({assets.read('wake.js').strip().removesuffix(';')})({htmlsafe_json_dumps(key)});"


def companion(report: Report, graphs: bool = True, key: str = "page") -> str:
    shown = pictures(report) if graphs else []
    return str(macros("outputs.html").companion(report, shown, key, Markup(companion_script(key))))


def echo(report: Report) -> str:
    """The static report with its pictures, for a page that no longer hears of updates."""
    return str(macros("outputs.html").echo(report, pictures(report)))


def to_page(report: Report) -> str:
    return str(
        macros("outputs.html").page(report, pictures(report), Markup(companion_script("page")))
    )


def pictures(report: Report) -> list[Picture]:
    """The still pictures of a report."""
    found = charts.of_report(report)
    for finding in report.findings[: figure.MAX_DRAWN]:
        if finding.history:
            found.append(charts.history(finding.history))
        if finding.chain.nodes and (views := figure.drawings(finding)):
            fitting = (svg for svg in views["chain"] if dot.size_of(svg)[0] <= _NARROW)
            caption = finding.headline if len(report.findings) > 1 else ""
            found.append(
                Picture(next(fitting, views["chain"][-1]), caption, f"Graph: {finding.headline}")
            )
        for index, region in enumerate(finding.memory.regions if finding.memory else ()):
            assert finding.memory is not None
            caption = (
                f"{'' if index else memory.caption(finding.memory)} {region.title.capitalize()}:"
            )
            found.append(
                Picture(
                    memory.to_svg(finding.memory, region),
                    caption.strip(),
                    f"Memory: {region.title}",
                )
            )
    return found


def sheet(report: Report) -> str:
    """All the still pictures as one SVG image; empty if there are none."""
    parts, top, width = [], 0.0, 620.0
    for picture in pictures(report):
        lines = textwrap.wrap(picture.caption.replace("`", ""), 100)
        parts.append((top, lines, picture.svg))
        across, down = dot.size_of(picture.svg)
        top, width = top + 16 * len(lines) + down + 12, max(width, across + 8)
    return str(macros("charts.svg").sheet(parts, width, top)) if parts else ""
