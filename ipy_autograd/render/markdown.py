"""A report as Markdown, for an issue or a chat. All of the user's text stays inside code fences."""

from __future__ import annotations

import re

from ..report import Report
from . import words
from .text import to_text


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"


def to_markdown(report: Report) -> str:
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in report.findings))
    title = kinds or (
        "ended early" if report.ended_by else "hints" if report.hints else "no faults"
    )
    title = "not all weights learn" if report.doubts and title == "no faults" else title
    title = "which parameters learn" if report.modules else title
    title = "memory" if report.holders and not kinds else title
    parts = [f"### autograd: {title}", _fenced(to_text(report, fixes=False), "text")]
    for finding in (*report.findings, *report.hints):
        for number, fix in words.numbered_fixes(report, finding):
            said = (words.fix_heading(number, fix), words.fix_note(fix), fix.trial)
            heading = words.printable("# " + " ".join(filter(None, said)))
            parts.append(_fenced("\n".join([heading, *(edit.diff for edit in fix.edits)]), "diff"))
    if report.error is not None:
        parts.append(_fenced(f"{report.error.type}: {report.error.message}", "text"))
    if environment := words.environment_line(report):
        parts.append(_fenced(environment, "text"))
    return "\n\n".join(parts) + "\n"
