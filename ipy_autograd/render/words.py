"""The sentences and source excerpts that every format shares."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from wcwidth import wcswidth

from ..code.source import unit_name
from ..report import Edit, Finding, Fix, Frame, Label, Report, TensorFacts
from .expressions import shortened

_EVIDENCE = {
    "recorded": "Recorded from your own run.",
    "inferred": "Inferred from what the error left behind.",
}
GRADES = {"same-result": "same result", "runs": "runs", "untried": "untried"}


@dataclass(frozen=True)
class Excerpt:
    """One source line with one underlined span."""

    place: str
    line: int
    source: str
    start: int
    end: int
    text: str
    role: str
    primary: bool
    label: int
    key: str
    """Equal for excerpts of the same line."""


def counted(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def listed(names: Sequence[str], total: int | None = None) -> str:
    """The first few of some names, as code."""
    shown = [f"`{name}`" for name in names[:3]]
    if more := (len(names) if total is None else total) - len(shown):
        shown.append(f"{more:,} more")
    return joined(shown)


def joined(parts: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def width(text: str) -> int:
    return max(wcswidth(text), 0)


def printable(text: str) -> str:
    """Tabs as spaces, and no character that would steer a terminal or turn the line around."""
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(
        "�" if unicodedata.category(c) in hidden else c for c in text.replace("\t", "    ")
    )


def place_of(frame: Frame) -> str:
    if frame.file is None:
        unit = f"Cell {frame.cell}"
    elif frame.library:
        unit = frame.file.rpartition("-packages" + os.sep)[2]
        if unit == frame.file and frame.package:
            unit = frame.package + unit.rpartition(os.sep + frame.package)[2]
    else:
        inside = frame.file.startswith(os.getcwd() + os.sep)
        unit = os.path.relpath(frame.file) if inside else frame.file
    return printable(unit if frame.function == "<module>" else f"{unit}, in {frame.function}")


def line_key(frame: Frame) -> str:
    return f"{frame.cell if frame.file is None else place_of(frame)}:{frame.line}"


def _excerpt(frame: Frame, text: str, label: Label, index: int, columns: int) -> Excerpt:
    source = frame.source.rstrip()
    indent = len(source) - len(source.lstrip())
    start, end = indent, len(source)
    if frame.span is not None and frame.span[0] == frame.line:
        start = max(frame.span[1], indent)
        end = min(frame.span[3], end) if frame.span[2] == frame.line else end
    before, marked, after = map(printable, (source[indent:start], source[start:end], source[end:]))
    if width(before + marked + after) > columns:
        marked = clip(shortened(marked, max(columns - 2, 8)), max(columns - 2, 8))
        room = max(columns - width(marked), 2)
        before = clip(before[::-1], max(room // 2, room - width(after)))[::-1]
        after = clip(after, max(room - width(before), 1))
    start, end = len(before), len(before + marked)
    place, line = place_of(frame), before + marked + after
    return Excerpt(
        place, frame.line, line, start, end, text, label.role, label.primary, index, line_key(frame)
    )


def clip(text: str, columns: int) -> str:
    if width(text) <= columns:
        return text
    text = text[:columns]
    while text and width(text) > columns - 1:
        text = text[:-1]
    return text + "…"


def excerpts(finding: Finding, columns: int) -> list[Excerpt]:
    labels = enumerate(finding.labels)
    return [row for index, label in labels for row in excerpts_of(label, index, columns)]


def excerpts_of(label: Label, index: int, columns: int) -> list[Excerpt]:
    """A label's line. Inside a library, the user's line that led there comes first."""
    site, text = label.site, label.text
    if site.module:
        text += f", in {site.module}"
    if site.iteration:
        text += f" ({site.iteration})"
    mine, innermost = site.user_frame, site.frames[-1]
    if mine is innermost or not label.primary and label.role == "needed":
        return [_excerpt(mine, printable(text), label, index, columns)]
    folded = len(site.frames) - site.frames.index(mine) - 2
    through = f", through {counted(folded, 'library frame')}" if folded else ""
    return [
        _excerpt(mine, f"leads to the line below{through}", label, index, columns),
        _excerpt(innermost, printable(text), label, index, columns),
    ]


def tensor_line(facts: TensorFacts) -> str:
    """The shape is that of the view that was used, which the named tensor need not have."""
    parts = [facts.dtype] if facts.dtype else []
    if facts.shape:
        parts.append(f"used with shape {list(facts.shape)}")
    if facts.views:
        parts.append(f"through {' → '.join(facts.views)}")
    if facts.saved_version is not None:
        parts.append(f"saved at version {facts.saved_version}, now at {facts.version}")
    return ": ".join(filter(None, (facts.name and f"`{facts.name}`", ", ".join(parts))))


def remarks(finding: Finding) -> list[str]:
    """What is said below the source, apart from the why, the suspects and the advice."""
    stale = [] if finding.culprit else [tensor_line(facts) + "." for facts in finding.tensors[:1]]
    return [*stale, *finding.notes, *filter(None, [finding.unknown])]


def explanation(finding: Finding) -> str:
    return " ".join((finding.why, *remarks(finding)))


def bad_step_text(report: Report) -> str:
    step = report.bad_step
    return " ".join(filter(None, (step.when, step.state, step.unkept))) if step else ""


def suspect_lines(finding: Finding) -> list[str]:
    return [
        f"Suspect, unproven: `{frame.source.strip()}` ({unit_name(frame)}, line {frame.line})."
        for frame in (site.user_frame for site in finding.suspects)
    ]


def hint_line(hint: Finding) -> str:
    frame = hint.culprit and hint.culprit.user_frame
    where = f" ({unit_name(frame)}, line {frame.line})" if frame else ""
    return f"Hint [{hint.kind}]: {hint.headline}{where}. {hint.why}"


def cells_text(numbers: tuple[int, ...]) -> str:
    return f"{'cells' if len(numbers) > 1 else 'cell'} {', '.join(map(str, numbers))}"


def has_untried(report: Report) -> bool:
    """Whether a fix is waiting for a trial."""
    fixes = (fix for finding in report.findings for fix in finding.fixes)
    return any(fix.grade == "untried" and not fix.stale for fix in fixes)


def replay_line(report: Report) -> str:
    replay = report.replay
    evidence = _EVIDENCE.get(report.findings[0].evidence, "") if report.findings else ""
    if report.next_step and evidence == _EVIDENCE["recorded"]:
        evidence = "Only a part of the work behind this error was recorded."
    elif report.dependences:
        evidence = report.unchecked
    if replay.status == "reproduced":
        cells = cells_text(replay.cells) if replay.cells else ""
        what = (
            f"{replay.reason} (from {cells})" if replay.reason and cells else replay.reason or cells
        )
        line = f"Replayed {what} under anomaly mode in {max(replay.seconds, 0.1):.1f} s."
        if replay.restored and not replay.verified:
            line += " Every change that it was seen to make has been undone."
        elif replay.restored and report.error:
            line += " Your variables are as the error left them."
        elif replay.restored:
            line += " Your variables are as your own run left them."
    elif replay.status == "not-needed":
        return evidence
    else:
        stopped = "Replay stopped and rolled back" if replay.restored else "Replay stopped"
        start = {"skipped": "Not replayed", "stopped": stopped}
        line = f"{start.get(replay.status, 'Not reproduced by a replay')}: {replay.reason}."
    if replay.offer:
        line += f" `%autograd_replay` will {replay.offer}."
    elif has_untried(report) and replay.status == "reproduced" and replay.cells:
        line += " `%autograd_replay` will try the fixes, with no time limit."
    return f"{evidence} {line}".strip()


def _ended_early(report: Report) -> str:
    ended = f"run ended early, with {report.ended_by}."
    return f"{ended} Only what ran before it was checked: {report.checked}."


def clean_line(report: Report) -> str:
    """What a report without findings says."""
    if report.ended_by:
        return f"the {_ended_early(report)} That part gave no finding."
    if not report.checked:
        return "nothing was checked."
    first = f"no faults found in {report.checked}."
    if report.hints:
        verb = "needs" if len(report.hints) == 1 else "need"
        count = counted(len(report.hints), "hint")
        first = f"{count} {verb} your judgement, from {report.checked}."
    elif report.doubts:
        first = f"No cause was found in {report.checked}."
    if report.doubts and report.hints:
        first = first[0].upper() + first[1:]
    return " ".join(filter(None, (*report.doubts, first, report.unchecked, *_silenced(report))))


def clean_sign(report: Report) -> str:
    """A tick is only for a training whose every weight is accounted for, or for a clean probe."""
    if report.ended_by or report.hints or report.doubts:
        return "⚠"
    return "✓" if report.is_learning or report.dependences else "○"


def _silenced(report: Report) -> list[str]:
    count = counted(report.silenced, "finding")
    return [f"Comments silenced {count}."] if report.silenced else []


def size_text(size: float) -> str:
    for unit, name in ((2**30, "GB"), (2**20, "MB"), (2**10, "kB")):
        if size >= unit:
            number = f"{size / unit:,.{0 if size >= 100 * unit else 1}f}"
            return f"{number.removesuffix('.0')} {name}"
    return f"{size:.0f} bytes"


def footer(report: Report, status: str = "", next_step: bool = True) -> list[str]:
    """The sentences that end a report with findings."""
    how = f"{replay_line(report)} {report.next_step if next_step else ''}".strip()
    ended = [f"The {_ended_early(report)}"] if report.ended_by else []
    return [status or how, *ended, *_silenced(report), *report.notes]


def environment_line(report: Report) -> str:
    """Empty for a report that was saved without it."""
    if (used := report.environment) is None:
        return ""
    versions = f"Python {used.python}, torch {used.torch}, ipy_autograd {used.ipy_autograd}"
    return f"{versions}; device: {used.device}."


def edited_place(edit: Edit) -> str:
    return os.path.basename(edit.file or "") if edit.cell is None else f"cell {edit.cell}"


def fix_place(fix: Fix) -> str:
    return f", in {' and '.join(map(edited_place, fix.edits))}" if fix.edits else ""


def fix_heading(number: int, fix: Fix) -> str:
    return f"Fix {number} ({GRADES.get(fix.grade, fix.grade)}){fix_place(fix)}: {fix.title}."


def fix_note(fix: Fix) -> str:
    """What the user must know before following a fix."""
    return " ".join(
        filter(None, (fix.stale and f"It may be out of date: {fix.stale}", fix.loses, fix.note))
    )


def numbered_fixes(report: Report, finding: Finding) -> list[tuple[int, Fix]]:
    """Fixes are numbered through the findings and then the hints, as `%autograd_fix` counts them."""
    every = (*report.findings, *report.hints)
    before = sum(len(other.fixes) for other in every[: every.index(finding)])
    return list(enumerate(finding.fixes, before + 1))


def files_of(fix: Fix) -> str:
    """The user's files that a fix edits, in words."""
    return " and ".join(printable(edited_place(edit)) for edit in fix.edits if edit.replacements)


def after_fix(fix: Fix) -> str:
    """What it takes to follow a fix in the session that failed."""
    notes = [step.note for step in fix.steps]
    if notes and (files := files_of(fix)):
        return f"First save this edit in {files}. Then, to go on in this session: {' '.join(notes)}"
    return f"To go on in this session: {' '.join(notes)}" if notes else ""


def how_to_follow(number: int, fix: Fix) -> str:
    if files_of(fix):
        return f"`%autograd_fix {number} --write` saves the edit, and gives a cell that goes on."
    return f"`%autograd_fix {number}` gives a cell that applies it in this session."
