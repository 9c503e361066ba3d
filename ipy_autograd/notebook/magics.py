"""The magics. They parse, and hand the work to the hook."""

from __future__ import annotations

import dataclasses
import re
import sys
import traceback

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from ..code.source import clear, is_users
from ..errors import host_has_room
from ..file_edits import are_saved, save_edits
from ..latest import last_report, publish
from ..report import Report
from ..rewinding import rewind
from .check_magic import MISPLACED
from .hook import Hook


@magics_class
class AutogradMagics(Magics):
    """Explains PyTorch's autograd errors."""

    def __init__(self, shell: InteractiveShell, hook: Hook) -> None:
        super().__init__(shell)
        self.hook = hook

    @cell_magic
    def autograd_check(self, line: str, cell: str) -> None:
        """Run this cell once, recorded, and report autograd errors and silent faults."""
        if line.strip():
            raise UsageError("%%autograd_check takes no arguments")
        raise UsageError(MISPLACED)

    @line_magic("%autograd_check")  # type: ignore[arg-type]
    def misplaced_check(self, line: str) -> None:
        """What IPython makes of %%autograd_check below a line of code."""
        raise UsageError(MISPLACED)

    @cell_magic
    def autograd_steps(self, line: str, cell: str) -> None:
        """Run the steps of a fix once, after the failure that they continue. %autograd_fix writes it."""
        raise UsageError("%%autograd_steps must be the first line of its cell")

    @line_magic
    def autograd_replay(self, line: str) -> None:
        """Replay the last autograd error now, with no time limit, and try its fixes."""
        if _argument(line):
            raise UsageError("%autograd_replay takes no arguments")
        self.hook.replay_last()

    @line_magic
    def autograd_watch(self, line: str) -> None:
        """Record every cell, lightly: %autograd_watch on|off. With no argument, say whether it is on."""
        word = _argument(line).lower()
        if word in ("on", "off"):
            self.hook.set_watch(word == "on")
        elif word:
            raise UsageError(f"%autograd_watch takes `on` or `off`, not {word!r}")
        else:
            print(f"autograd: the watch is {'on' if self.hook.settings.watch else 'off'}.")

    @line_magic
    def autograd_rewind(self, line: str) -> None:
        """Go back to the last state before a NaN: %autograd_rewind [--drop | --force].

        --drop only frees the copy. --force also overwrites weights that are finite again.
        """
        if (word := _argument(line)) not in ("", "--drop", "--force"):
            raise UsageError(f"%autograd_rewind takes --drop or --force, not {word!r}")
        try:
            print(f"autograd: {rewind(drop=word == '--drop', force=word == '--force')}")
        except LookupError as problem:  # as under Run All, once the fault is mended
            print(f"autograd: nothing was changed, because {problem}.", file=sys.stderr)

    @line_magic
    def autograd_memory(self, line: str) -> None:
        """Show what holds the device's memory: %autograd_memory [--free [--all]].

        --free lets go of what the failed run and earlier tracebacks hold. With --all, that includes a
        trained model that only a traceback holds.
        """
        words = sorted(_argument(line).split())
        if words not in ([], ["--free"], ["--all", "--free"]):
            raise UsageError("%autograd_memory takes --free, --free --all, or nothing")
        if "torch" not in sys.modules:
            return print("autograd: torch has not been imported, so no tensor holds any memory.")
        if words and not host_has_room():
            _clear_frames_of_step()
            if host_has_room():
                return print("autograd: the memory of the failed step has been freed.")
        if not host_has_room():
            raise UsageError(
                "too little memory is left to look at it: `del` a large variable first"
            )
        from . import memory_magic

        namespace = self.hook.shell.user_ns
        if words:
            return print(f"autograd: {memory_magic.free(namespace, '--all' not in words)}")
        picture, last = memory_magic.picture(namespace), last_report()
        if last and last.findings:  # its fixes must stay at hand
            publish(
                dataclasses.replace(
                    last, holders=picture.holders, device_memory=picture.device_memory
                )
            )
        else:
            publish(picture)
        return self.hook.show(picture)

    @line_magic
    def autograd_why(self, line: str) -> None:
        """Say which parts of a model learn, and why not: %autograd_why [MODEL]."""
        from .why_magic import table_for

        table = table_for(
            _argument(line), self.hook.workspace(), self.hook.parameters(), self.hook.lines_of
        )
        terms, note = self.hook.terms()
        table = dataclasses.replace(table, terms=terms, notes=(*table.notes, note))
        last = last_report()  # its fixes must stay at hand
        publish(
            dataclasses.replace(last, modules=table.modules, layers=table.layers, terms=terms)
            if last and last.findings
            else table
        )
        self.hook.show(table)

    @line_magic
    @no_var_expand
    def autograd_probe(self, line: str) -> None:
        """Test one call for leaks and wrong custom derivatives: %autograd_probe [--causal] CALL."""
        self.hook.probe(line.strip())

    @line_magic
    def autograd_fix(self, line: str) -> None:
        """Put the steps of a fix into this cell, without running them: %autograd_fix [N] [--write].

        With --write, the fix's edits to your files are saved first.
        """
        from ..render import fix_cell

        words, report = _argument(line).split(), last_report() or Report()
        fixes = [fix for finding in (*report.findings, *report.hints) for fix in finding.fixes]
        if option := next((w for w in words if w != "--write" and re.match(r"--?\D", w)), None):
            raise UsageError(f"%autograd_fix has no option {option}: its only one is --write")
        if not fixes:  # as under Run All, once the fault is mended. That must not stop here.
            return print("autograd: there is no fix to follow.", file=sys.stderr)
        word = " ".join(word for word in words if word != "--write") or "1"
        if not word.isdecimal() or not 1 <= int(word) <= len(fixes):
            choice = "1" if len(fixes) == 1 else f"a number from 1 to {len(fixes)}"
            raise UsageError(f"there is no fix {word!r}: give {choice}")
        fix, writes = self.hook.with_staleness(fixes[int(word) - 1]), "--write" in words
        try:
            save_edits(fix.edits if writes else ())
        except ValueError as problem:
            raise UsageError(str(problem)) from None
        is_saved = writes or are_saved(fix.edits)
        if code := fix_cell.as_cell(fix, saves_files=not is_saved):
            assert self.shell is not None
            cell = self.hook.history.cells[-1].unit.text.strip()
            is_alone = cell.startswith("%autograd_fix") and "\n" not in cell
            self.shell.set_next_input(code, replace=is_alone)
        return print(fix_cell.instructions(fix, is_saved))

    @line_magic
    def autograd_report(self, line: str) -> None:
        """Show the last report again, or save it: %autograd_report FILE (.html, .md or .json)."""
        from ..render import saving

        report, name = _report(), _argument(line)
        if not name:
            return self.hook.show(report)
        try:
            path = saving.checked_path(name[1:-1] if name[0] == name[-1] in "'\"" else name)
            saving.save(report, path)
        except ValueError as problem:
            raise UsageError(str(problem)) from None
        return print(f"Saved {path}")


def _clear_frames_of_step() -> None:
    """Those of the last error, without any that may own a model. This takes next to no memory."""
    for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None)):
        if frame.f_code.co_name == "forward" or not is_users(frame.f_code):
            clear(frame)


def _report() -> Report:
    if (report := last_report()) is None:
        raise UsageError("there is no report yet: no autograd error, and no %%autograd_check")
    return report


def _argument(line: str) -> str:
    """What follows a magic's name, without a trailing comment."""
    return re.sub(r"""("[^"]*"|'[^']*')|(?:^|\s)#.*""", lambda found: found[1] or "", line).strip()
