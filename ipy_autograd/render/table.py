"""The table of `%autograd_why`, as text and as HTML that needs no style sheet."""

from __future__ import annotations

import textwrap

from ..code.source import unit_name
from ..report import Answer, ModuleRow, Report
from .markup import prose
from .words import clip, printable, width

_HEADS = ("module", "tensors", "requires grad", "gradient", "optimizer", "moved")


def _answers(row: ModuleRow) -> tuple[Answer, ...]:
    return row.requires_grad, row.gradient, row.optimizer, row.moved


def _reason(answer: Answer) -> str:
    frame = answer.site.user_frame if answer.site else None
    where = f": `{frame.source.strip()}` ({unit_name(frame)}, line {frame.line})" if frame else ""
    return f"{answer.reason}{where}." if answer.reason else ""


def _cells(report: Report) -> tuple[list[list[str]], list[str]]:
    """The rows, and the reasons that their numbers refer to."""
    reasons: dict[str, int] = {}
    rows = []
    for row in report.modules:
        cells = [printable(row.name), f"{row.tensors:,}"]
        for answer in _answers(row):
            number = (text := _reason(answer)) and reasons.setdefault(text, len(reasons) + 1)
            cells.append(f"{answer.text} [{number}]" if number else answer.text)
        rows.append(cells)
    return rows, [f"[{number}] {text}" for text, number in reasons.items()]


def to_lines(report: Report, columns: int) -> list[str]:
    rows, reasons = _cells(report)
    rows.insert(0, list(_HEADS))
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], max(columns - sum(widths[1:]) - 12, 24))
    lines = ["autograd: which parameters learn"]
    for name, *rest in rows:
        if width(name) > widths[0]:
            lines.append("  " + clip(name[::-1], columns - 2)[::-1])
            name = ""
        cells = zip((name, *rest), widths, strict=True)
        lines.append("  " + "  ".join(c + " " * (size - width(c)) for c, size in cells).rstrip())
    for text in (*reasons, *report.notes):
        lines += textwrap.wrap(
            printable(text), columns, initial_indent="  ", subsequent_indent="    "
        )
    return lines


def to_html(report: Report) -> str:
    """Sanitisers may drop styles and `<th>`, so the heads are bold cells."""
    rows, reasons = _cells(report)
    left = 'style="text-align:left"'
    body = f"<tr>{''.join(f'<td {left}><b>{head}</b></td>' for head in _HEADS)}</tr>"
    for row, (name, count, *answers) in zip(report.modules, rows, strict=True):
        body += f"<tr><td {left}><code>{prose(name.strip())}</code></td><td>{count}</td>"
        for answer, text in zip(_answers(row), answers, strict=True):
            body += f"<td {left}>{f'<b>{prose(text)}</b>' if answer.is_no else prose(text)}</td>"
        body += "</tr>"
    notes = "".join(f"<div>{prose(text)}</div>" for text in (*reasons, *report.notes))
    return f"<div><b>autograd: which parameters learn</b><table>{body}</table>{notes}</div>"
