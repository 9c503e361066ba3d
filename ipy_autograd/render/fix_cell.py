"""A fix as one cell to run now, and the instructions that go with it."""

from __future__ import annotations

import re
import textwrap
import zlib

from ..report import Fix
from . import words

MAGIC = "%%autograd_steps"
_CHECK = "%%autograd_check"
_CELL_MAGIC = re.compile(r"(?m)^(?=[ \t]*%%)")


def key_of(fix: Fix) -> str:
    """Tells the cell of one fix from those of others."""
    texts = [step.source for step in fix.steps] + [edit.source for edit in fix.edits]
    return f"{zlib.crc32(' '.join(texts).encode(errors='replace')):08x}"


def as_cell(fix: Fix, saves_files: bool = True) -> str:
    """Its first line lets it run only once, and only after the failure that it is for."""
    parts = [(step.note, step.source) for step in fix.steps]
    calls = [
        f"ipy_autograd.edit_file(\n    {edit.file!r},\n{_argument(old)}\n{_argument(new)}\n)"
        for edit in fix.edits
        for old, new in edit.replacements
    ]
    if calls and saves_files:
        parts.insert(
            0,
            (
                f"Save the edit in {words.files_of(fix)}.",
                "\n".join(["import ipy_autograd", *calls]),
            ),
        )
    # A cell magic is allowed only in a cell's first line.
    blocks = [f"{_comment(note)}\n{_plain(source)}" for note, source in parts]
    text = "\n\n".join([_comment(fix.loses), *blocks] if fix.loses else blocks)
    check = _CHECK + "\n" if any(_CHECK in source for _, source in parts) else ""
    return f"{MAGIC} {key_of(fix)}\n{check}{text}" if parts else ""


def _argument(text: str) -> str:
    """A string literal for each line."""
    return "\n".join(f"    {line!r}" for line in text.splitlines(keepends=True)) + ","


def _comment(text: str) -> str:
    return textwrap.fill(words.printable(text), 98, initial_indent="# ", subsequent_indent="# ")


def _plain(source: str) -> str:
    head = re.match(r"(?:[ \t]*(?:%%.*|#.*)?\n)*", source)
    split = head.end() if head else 0
    return (_CELL_MAGIC.sub("# ", source[:split]) + textwrap.dedent(source[split:])).strip("\n")


def instructions(fix: Fix, is_saved: bool = False) -> str:
    lines = [fix.stale and f"This fix may be out of date: {fix.stale}", fix.loses]
    for edit in (edit for edit in fix.edits if edit.cell is None):
        if is_saved:
            lines.append(f"The edit is saved in {edit.file}.")
        elif edit.replacements:
            lines.append(f"The steps first save this edit in {edit.file}:\n{edit.diff}")
        else:
            lines.append(f"First change {edit.file} yourself:\n{edit.diff}")
    cells = [edit for edit in fix.edits if edit.cell is not None]
    if fix.steps:
        lines.append("The steps have not been run. Run their cell to go on in this session.")
    elif cells:
        lines.append(
            "This fix has no steps. After the edit, a cell that you run again repeats all that it did."
        )
    for edit in cells:
        changes = "\n".join(line for line in edit.diff.splitlines() if not line.startswith("@@"))
        start = words.clip(words.printable(edit.first_line), 60)
        which = f", the one that starts with the line `{start}`" if start else ""
        if edit.source.startswith(MAGIC):
            which = "the cell from which you took these steps"
        else:
            which = f"cell {edit.cell}{which}"
        lines.append(
            f"{'So that Run All works, also change' if fix.steps else 'Change'} {which}:\n{changes}"
        )
    return "\n".join(filter(None, lines))
