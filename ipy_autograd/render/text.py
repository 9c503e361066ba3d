"""A report as plain text, in the manner of a compiler's error."""

from __future__ import annotations

import os
import re
import shutil
import textwrap
from collections.abc import Iterator
from typing import Any, TextIO

from ..report import Finding, Fix, Report
from . import charts, table, terms, usage, words

_COLOURS = {"headline": "1", "primary": "1;31", "secondary": "36", "dim": "2", "+": "32", "-": "31"}
_DIFF_LINES = 6


class _Writer:
    """Collects the lines of a report, wrapped and coloured."""

    def __init__(self, columns: int, colour: bool) -> None:
        self.columns = max(columns, 30)
        self.colour = colour
        self.lines: list[str] = []

    def paint(self, text: str, meaning: str) -> str:
        return f"\x1b[{_COLOURS[meaning]}m{text}\x1b[0m" if self.colour and meaning else text

    def say(self, text: str, meaning: str = "", first: str = "  ", rest: str = "  ") -> None:
        room = max(self.columns - max(len(first), len(rest)), 10)
        text = words.printable(text)
        room = room * len(text) // max(words.width(text), len(text), 1)
        for number, line in enumerate(textwrap.wrap(text, max(room, 5), break_on_hyphens=False)):
            self.lines.append((rest if number else first) + self.paint(line, meaning))

    def finding(self, finding: Finding) -> None:
        self.say(finding.headline, "headline", "autograd: ")
        digits = max((len(str(f.line)) for x in finding.labels for f in x.site.frames), default=1)
        gutter = f"    {' ' * digits} | "
        previous = None
        for row in words.excerpts(finding, self.columns - len(gutter)):
            if previous is None or row.place != previous.place:
                self.say(row.place, "dim")
            if previous is None or (row.place, row.source) != (previous.place, previous.source):
                self.lines.append(f"    {row.line:>{digits}} | {row.source}")
            previous = row
            meaning = "primary" if row.primary else "secondary"
            marks = ("^" if row.primary else "-") * max(
                words.width(row.source[row.start : row.end]), 1
            )
            underline = " " * words.width(row.source[: row.start]) + marks
            if len(gutter + underline) + 1 + words.width(row.text) <= self.columns:
                self.lines.append(gutter + self.paint(f"{underline} {row.text}", meaning))
            else:
                self.lines.append(gutter + self.paint(underline, meaning))
                self.say(row.text, meaning, gutter, gutter)
        for sentence in (finding.why, *words.remarks(finding), *words.suspect_lines(finding)):
            self.say(sentence)
        self.plot(charts.history_lines(finding.history) if finding.history else [])
        self.say(finding.advice, first="  Advice: ")  # nothing, where no advice is sure

    def plot(self, lines: list[str]) -> None:
        self.lines += (words.clip(f"  {line}", self.columns) for line in lines)

    def fix(self, number: int, fix: Fix, with_diff: bool) -> None:
        self.say(f"{words.fix_heading(number, fix)} {words.fix_note(fix)}")
        changes = [change for edit in fix.edits for change in _numbered(edit.diff)]
        indent = min((len(line) - len(line[1:].lstrip()) for _, line in changes), default=1)
        digits = max((len(str(at)) for at, _ in changes), default=1)
        if with_diff:
            for at, line in changes[:_DIFF_LINES]:
                shown = words.printable(f"{at:>{digits}} {line[0]} {line[indent:]}")
                self.lines.append("    " + self.paint(words.clip(shown, self.columns - 4), line[0]))
        if with_diff and len(changes) > _DIFF_LINES:
            self.say(
                f"… and {words.counted(len(changes) - _DIFF_LINES, 'more line')}", "dim", "    "
            )
        if with_diff:
            self.say(fix.trial, "dim", "    ", "    ")


def _numbered(diff: str) -> Iterator[tuple[int, str]]:
    """A diff's changes: a removed line with its old number, an added one with its new number."""
    at = {"-": 0, "+": 0}
    for line in diff.splitlines():
        if hunk := re.match(r"@@ -(\d+)\S* \+(\d+)", line):
            at = {"-": int(hunk[1]), "+": int(hunk[2])}
        elif line[:1] in at:
            yield at[line[0]], line
            at[line[0]] += 1
        else:
            at = {sign: number + 1 for sign, number in at.items()}


def to_text(
    report: Report,
    columns: int = 100,
    colour: bool = False,
    status: str = "",
    diagnosis: bool = True,
    fixes: bool = True,
) -> str:
    out = _Writer(columns, colour)
    if diagnosis and report.modules:
        out.lines += table.to_lines(report, out.columns)
        out.plot(terms.to_lines(report.terms, out.columns - 4) if report.terms else [])
        for sentence in terms.remarks(report.terms):
            out.say(sentence)
        out.plot(charts.layer_lines(report.layers) if report.layers else [])
    elif diagnosis and report.device_memory and not report.findings:
        out.lines += usage.to_lines(report, out.columns)
        out.lines[0] = f"autograd: {out.lines[0][0].lower()}{out.lines[0][1:]}"
    elif diagnosis and not report.findings:
        out.say(" ".join((words.clean_line(report), *report.notes)), first="autograd: ")
    for finding in report.findings:
        if diagnosis:
            out.finding(finding)
            out.say(words.bad_step_text(report) if finding is report.findings[0] else "")
            if report.device_memory and finding is report.findings[0]:
                out.plot(usage.to_lines(report, out.columns - 2))
        if fixes:
            for number, fix in words.numbered_fixes(report, finding):
                out.fix(number, fix, with_diff=fix is finding.fixes[0] or fix.grade == "untried")
    if diagnosis:
        for picture in report.dependences:
            out.plot(charts.dependence_lines(picture))
    for hint in report.hints:
        if diagnosis:
            out.say(words.hint_line(hint))
        if fixes:
            for number, fix in words.numbered_fixes(report, hint):
                out.fix(number, fix, with_diff=True)
    if diagnosis and report.findings:
        for sentence in words.footer(report, status):
            out.say(sentence, "dim")
    return "\n".join(out.lines)


def for_stream(report: Report, stream: TextIO, **parts: Any) -> str:
    """As wide as the terminal, and in colour if it is one and NO_COLOR is not set."""
    is_terminal = getattr(stream, "isatty", lambda: False)()
    colour = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    text = to_text(report, min(shutil.get_terminal_size((100, 24)).columns, 120), colour, **parts)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)
