"""The report for a page that runs no script and takes no style sheet.

Its text uses only the tags that the strictest sanitiser keeps, and hides nothing. Inline styles
are decoration, in colours that suit a light page and a dark one.
"""

from __future__ import annotations

import base64

from ..report import Finding, Fix, Report
from . import dot, figure, memory, words
from .diff_view import diff_lines
from .markup import COLUMNS, attribute, escape, prose

_BOX = "border-left:4px solid #dc4444;padding:2px 12px;overflow-wrap:anywhere"
_BLOCK = "margin:6px 0"
_CODE = "margin:6px 0;padding:4px 8px;background-color:rgba(128,128,128,0.12)"
_DIM = "margin:6px 0;opacity:0.8"
_PLAIN = "background-color:transparent"
_TINTS = {"added": "rgba(40,160,80,0.2)", "removed": "rgba(220,60,60,0.2)"}
_NARROW = 560
"""A still graph that is wider than this many pixels is drawn from top to bottom."""


def _block(content: str, style: str = _BLOCK) -> str:
    return f'<div style="{style}">{content}</div>' if content else ""


def _source(finding: Finding) -> str:
    rows, place = [], None
    for row in words.excerpts(finding, COLUMNS):
        if row.place != place:
            rows.append(f"<div><i>{escape(row.place)}</i></div>")
        place = row.place
        before, marked = row.source[: row.start], row.source[row.start : row.end]
        code = f"{escape(before)}<b>{escape(marked)}</b>{escape(row.source[row.end :])}"
        said = f"<b>✗ {prose(row.text)}</b>" if row.primary else f"← {prose(row.text)}"
        rows.append(f'<div><code style="{_PLAIN}">{row.line} | {code}</code> {said}</div>')
    return _block("".join(rows), _CODE)


def _fix(number: int, fix: Fix) -> str:
    lines = "\n".join(
        f'<span style="background-color:{_TINTS.get(kind, "transparent")}">{escape(text)}</span>'
        for kind, text in diff_lines(fix)
        if kind != "gap"
    )
    return (
        _block(f"<b>{prose(words.fix_heading(number, fix))}</b> {prose(words.fix_note(fix))}")
        + (f'<pre style="{_CODE}">{lines}</pre>' if lines else "")
        + _block(prose(words.after_fix(fix)), _DIM)
    )


def _finding(report: Report, finding: Finding, status: str) -> str:
    step = report.next_step if finding is report.findings[0] and not status else ""
    return "".join(
        (
            _block(f"<b>{prose(finding.headline)}</b> ({escape(finding.kind)})"),
            _source(finding),
            _block(" ".join(map(prose, (finding.why, *words.remarks(finding))))),
            *(_block(prose(line)) for line in words.suspect_lines(finding)),
            _block(step and f"<b>Next:</b> {prose(step)}"),
            _block(finding.advice and f"<b>Advice:</b> {prose(finding.advice)}"),
            *(_fix(number, fix) for number, fix in words.numbered_fixes(report, finding)),
            _block(f"<b>The rule:</b> {prose(finding.lesson)}" if finding.lesson else "", _DIM),
        )
    )


def hints(report: Report) -> str:
    return "".join(_block(prose(words.hint_line(hint)), _DIM) for hint in report.hints)


def environment(report: Report) -> str:
    return _block(prose(words.environment_line(report)), _DIM)


def to_html(report: Report, status: str) -> str:
    findings = "".join(_finding(report, finding, status) for finding in report.findings)
    footer = _block(prose(" ".join(words.footer(report, status, next_step=False))), _DIM)
    return _block(findings + hints(report) + footer + environment(report), _BOX)


def without_findings(report: Report) -> str:
    said = prose(" ".join((words.clean_line(report), *report.notes)))
    return f"<div>{'⚠' if report.ended_by else '✓'} autograd: {said}</div>"


def _image(svg: str, description: str) -> str:
    """An image cannot see the page's theme, so it has a background. It scrolls and never shrinks."""
    on_white = svg.replace("<svg ", '<svg style="background:#fff" ', 1)
    address = f"data:image/svg+xml;base64,{base64.b64encode(on_white.encode()).decode()}"
    image = f'<img style="max-width:none" alt="{attribute(description)}" src="{address}">'
    return _block(image, "overflow:auto;margin:2px 0")


def _pictures(finding: Finding) -> str:
    parts = []
    if finding.chain.nodes and (views := figure.drawings(finding)):
        fitting = (svg for svg in views["chain"] if dot.width_of(svg) <= _NARROW)
        parts.append(_image(next(fitting, views["chain"][-1]), f"Graph: {finding.headline}"))
    if picture := finding.memory:
        parts.append(_block(prose(memory.caption(picture))))
        for region in picture.regions:
            parts.append(f"<div><i>{prose(region.title)}</i></div>")
            parts.append(_image(memory.to_svg(picture, region), f"Memory: {region.title}"))
    return "".join(parts)


def pictures(report: Report) -> str:
    """Still pictures of the graphs and the memory maps."""
    parts = []
    for finding in report.findings[: figure.MAX_DRAWN]:
        if drawn := _pictures(finding):
            named = len(report.findings) > 1
            parts += [_block(f"<b>{prose(finding.headline)}</b>") if named else "", drawn]
    return _block("".join(parts), _BOX)
