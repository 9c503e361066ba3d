"""The table of `%autograd_why`: its cells, and its text form."""

from __future__ import annotations

import textwrap

from ..code.source import unit_name
from ..report import Answer, ModuleRow, Report
from .words import clip, printable, width

HEADS = ("module", "tensors", "requires grad", "gradient", "optimizer", "moved")


def answers(row: ModuleRow) -> tuple[Answer, ...]:
    return row.requires_grad, row.gradient, row.optimizer, row.moved


def _reason(answer: Answer) -> str:
    frame = answer.site.user_frame if answer.site else None
    where = f": `{frame.source.strip()}` ({unit_name(frame)}, line {frame.line})" if frame else ""
    return f"{answer.reason}{where}." if answer.reason else ""


def cells(report: Report) -> tuple[list[list[str]], list[str]]:
    """The rows, and the reasons that their numbers refer to."""
    reasons: dict[str, int] = {}
    rows = []
    for row in report.modules:
        texts = [printable(row.name), f"{row.tensors:,}"]
        for answer in answers(row):
            number = (text := _reason(answer)) and reasons.setdefault(text, len(reasons) + 1)
            texts.append(f"{answer.text} [{number}]" if number else answer.text)
        rows.append(texts)
    return rows, [f"[{number}] {text}" for text, number in reasons.items()]


def to_lines(report: Report, columns: int) -> list[str]:
    rows, reasons = cells(report)
    rows.insert(0, list(HEADS))
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], max(columns - sum(widths[1:]) - 12, 24))
    lines = ["autograd: which parameters learn"]
    for name, *rest in rows:
        if width(name) > widths[0]:
            lines.append("  " + clip(name[::-1], columns - 2)[::-1])
            name = ""
        padded = (
            c + " " * (size - width(c)) for c, size in zip((name, *rest), widths, strict=True)
        )
        lines.append("  " + "  ".join(padded).rstrip())
    for text in (*reasons, *report.notes):
        lines += textwrap.wrap(
            printable(text), columns, initial_indent="  ", subsequent_indent="    "
        )
    return lines
