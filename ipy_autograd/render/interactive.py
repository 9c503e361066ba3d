"""The interactive panel: the answer, then the fixes, then the pictures."""

from __future__ import annotations

import base64

from ..report import Finding, Fix, Label, MemoryMap, Report
from . import assets, dot, figure, fix_cell, manual, memory, words
from .diff_view import diff_lines
from .markdown import to_markdown
from .markup import COLUMNS, attribute, escape, highlighted, prose

_MAX_FRAMES = 24
_MAX_COPIED = 20_000


def _source(finding: Finding) -> str:
    rows, place = [], None
    for row in words.excerpts(finding, COLUMNS):
        if row.place != place:
            rows.append(f'<div class="ag-place">{escape(row.place)}</div>')
        place = row.place
        style = "guilty" if row.primary else row.role if row.role in dot.STYLES else "op"
        rows.append(
            f'<div class="ag-row ag-{style}" data-label="{row.label}" '
            f'data-line="{attribute(row.key)}" tabindex="0" role="button">{highlighted(row)} '
            f'<span class="ag-say"><b>{"✗" if row.primary else "←"} {row.label + 1}</b> '
            f"{prose(row.text)}</span></div>"
        )
    return f'<div class="ag-source">{"".join(rows)}</div>' if rows else ""


def _stack(label: Label) -> str:
    """Innermost first."""
    lines = [figure.frame_line(frame) for frame in reversed(label.site.frames)]
    if len(lines) > _MAX_FRAMES:
        half = _MAX_FRAMES // 2
        lines[half:-half] = [f"… {len(lines) - 2 * half} more frames"]
    return "<pre>" + escape("\n".join(lines)) + "</pre>"


def _memory(picture: MemoryMap) -> str:
    grids = "".join(
        f"<figure>{memory.to_svg(picture, region)}<figcaption>{prose(region.title)}</figcaption></figure>"
        for region in picture.regions
    )
    return f'<div class="ag-memory">{grids}<p>{prose(memory.caption(picture))}</p></div>'


def _copy(text: str, content: str) -> str:
    packed = base64.b64encode(content.encode(errors="replace")).decode()
    return f'<button type="button" data-copy="{packed}">{text}</button>'


def _fix(number: int, fix: Fix, is_open: bool) -> str:
    diff = "".join(
        f'<span class="ag-{kind}">{escape(text)}</span>' for kind, text in diff_lines(fix)
    )
    cell = fix_cell.as_cell(fix)
    copies = {"Copy the fix": cell or "\n".join(edit.diff for edit in fix.edits)}
    copies["Copy the code"] = "\n\n".join(edit.code for edit in fix.edits if edit.code)
    copies["Copy the patch"] = "".join(edit.patch for edit in fix.edits)
    buttons = " ".join(_copy(*pair) for pair in copies.items() if 0 < len(pair[1]) <= _MAX_COPIED)
    how = f" `%autograd_fix {number}` puts that into a new cell." if cell and not fix.stale else ""
    return (
        f'<details class="ag-fix"{" open" if is_open else ""}><summary><b>Fix {number}</b> '
        f'<span class="ag-grade ag-{attribute(fix.grade)}">{words.GRADES.get(fix.grade, "")}</span> '
        f'{prose(fix.title)}. <span class="ag-dim">{prose(words.fix_note(fix))}</span></summary>'
        + (f'<pre class="ag-diff">{diff}</pre>' if diff else "")
        + f'<p class="ag-dim">{buttons} {prose(words.after_fix(fix) + how)}</p></details>'
    )


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>{content}</details>" if content else ""


def _rule(finding: Finding) -> str:
    if not (page := manual.page_of(finding.kind)):
        return f"<p>{prose(finding.lesson)}</p>" if finding.lesson else ""
    kind = attribute(finding.kind)
    link = f'<a href="#{kind}" data-do="manual">the page on {kind}</a>'
    return (
        f"<p>{prose(finding.lesson)} More in {link}.</p>"
        f'<div class="ag-manual" tabindex="-1" hidden>{page}</div>'
    )


def _torch(report: Report) -> str:
    if report.error is None:
        return ""
    error, warning = report.error, report.anomaly_warning[-12_000:]
    said = f"{error.type}: {error.message[:4000]}\n\n{warning}"
    return f"<pre>{escape(said.strip())}</pre>"


def _more(report: Report, finding: Finding, drawn: bool) -> str:
    stacks = "".join(
        f"<p>{number}. {prose(label.text)}</p>{_stack(label)}"
        for number, label in enumerate(finding.labels, 1)
    )
    tensors = "".join(f"<li>{prose(words.tensor_line(f))}</li>" for f in finding.tensors[:200])
    is_first = finding is report.findings[0]
    parts = {
        "The rule": _rule(finding),
        "Stacks": stacks if drawn else "",
        "Tensors": tensors and f"<ul>{tensors}</ul>",
        "What torch said": _torch(report) if is_first else "",
        "Versions": prose(words.environment_line(report)) if is_first else "",
    }
    return f'<div class="ag-more">{"".join(_folded(*part) for part in parts.items())}</div>'


def _finding(report: Report, finding: Finding, drawn: bool, status: str) -> str:
    fixes = words.numbered_fixes(report, finding)
    suspects = "".join(f"<li>{prose(line)}</li>" for line in words.suspect_lines(finding))
    step = report.next_step if finding is report.findings[0] and not status else ""
    return (
        f'<div class="ag-finding"><div class="ag-head"><b>{prose(finding.headline)}</b> '
        f'<span class="ag-kind">{escape(finding.kind)}</span></div>{_source(finding)}'
        f"<p>{' '.join(map(prose, (finding.why, *words.remarks(finding))))}</p>"
        f"{suspects and f'<ul>{suspects}</ul>'}{step and f'<p><b>Next</b> {prose(step)}</p>'}"
        f"{finding.advice and f'<p><b>Advice</b> {prose(finding.advice)}</p>'}"
        f"{''.join(_fix(number, fix, fix is finding.fixes[0]) for number, fix in fixes)}"
        f"{figure.to_html(finding) if drawn and finding.chain.nodes else ''}"
        f"{_memory(finding.memory) if drawn and finding.memory else ''}"
        f"{_more(report, finding, drawn)}</div>"
    )


def to_html(report: Report, status: str, graphs: bool) -> str:
    findings = "".join(
        _finding(report, finding, graphs and index < figure.MAX_DRAWN, status)
        for index, finding in enumerate(report.findings)
    )
    hints = "".join(f'<p class="ag-aside">{prose(words.hint_line(h))}</p>' for h in report.hints)
    footer = " ".join(words.footer(report, status, next_step=False))
    return (
        f'<div class="ag-panel {assets.scope()}"><style>{assets.style_sheet()}</style>{findings}{hints}'
        f'<p class="ag-foot"><span role="status">{prose(footer)}'
        f"</span> {_copy('Copy as Markdown', to_markdown(report))}</p>"
        f"<script>{assets.read('panel.js')}</script></div>"
    )
