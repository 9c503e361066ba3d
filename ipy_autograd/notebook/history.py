"""The cells that have run, with what a replay needs to know about each one's start."""

from __future__ import annotations

import linecache
import re
import sys
import threading
import time
import types

from IPython.core.interactiveshell import InteractiveShell

from ..code.source import Role, Unit, role_of, top_level_steps
from ..patches import loaded
from ..replay.randomness import RandomState
from ..replay.workspace import CellRun
from .requests import ExecutionResult

_KEPT_RANDOM_STATES = 64
_SECONDS_PER_IMPORT = 0.004
"""A replay finds its modules imported, so that part of a cell's time does not count."""
_MAGIC_HEAD = re.compile(r"(?:[ \t]*(?:%%.*)?\n)*")


class History:
    """The cells that have run, in order."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell
        raw = shell.history_manager.input_hist_raw if shell.history_manager else []
        self.cells = [CellRun(Unit(n, None, text)) for n, text in enumerate(raw) if text.strip()]
        self._next_number = shell.execution_count
        self._running: dict[int, tuple[CellRun, float, int]] = {}
        """By thread: the cell, and the time and the count of modules at its start."""
        self._thread = threading.get_ident()

    def begin(self, text: str, cell_id: str | None = None) -> None:
        cell = CellRun(Unit(self._next_number, None, text), 0, RandomState.capture(), True)
        cell.cell_id = cell_id
        if torch := loaded("torch"):
            from ..torchapi.internals import next_sequence_nr

            cell.sequence_nr, cell.grad_mode = next_sequence_nr(), torch.is_grad_enabled()
        if threading.get_ident() != self._thread:  # a subshell numbers its nodes apart
            cell.sequence_nr = None
        self._append(cell)
        self._next_number += 1
        if len(self.cells) > _KEPT_RANDOM_STATES:
            self.cells[-_KEPT_RANDOM_STATES - 1].random = None
        self._running[threading.get_ident()] = cell, time.monotonic(), len(sys.modules)

    def _append(self, cell: CellRun) -> None:
        if self.cells and self.cells[-1].number == cell.number:  # it was run outside the history
            self.cells.pop()
        self.cells.append(cell)

    def end(self, result: ExecutionResult | None, error: BaseException | None) -> None:
        """Afterwards, the cell that has ended is the last."""
        running = self._running.pop(threading.get_ident(), None)
        if running is not None:
            cell, started, modules = running
            if cell is not self.cells[-1]:
                self.cells = [*(other for other in self.cells if other is not cell), cell]
            imports = (len(sys.modules) - modules) * _SECONDS_PER_IMPORT
            self.cells[-1].seconds = max(time.monotonic() - started - imports, 0.0)
        elif result is not None and result.execution_count:  # the cell that loaded us
            self._append(CellRun(Unit(result.execution_count, None, result.info.raw_cell)))
        if self.cells and (running is not None or error is not None):
            self.cells[-1].failed = error is not None
            self.cells[-1].ended_at = top_level_steps(error)
            self.cells[-1].interrupted = result is None or isinstance(error, KeyboardInterrupt)
        if not self._running:
            self._next_number = self.shell.execution_count

    def since(self, cell: CellRun) -> list[CellRun]:
        if cell in self.cells:
            return self.cells[self.cells.index(cell) + 1 :]
        return [other for other in self.cells if other.number >= cell.number]

    def find_cell(self, code: types.CodeType) -> tuple[Unit, int] | None:
        """The cell that some code was compiled from, and the lines that IPython dropped above it."""
        name = code.co_filename
        if name.startswith("<timed "):
            return self._find_timed(code)
        numbered = re.match(r"<ipython-input-(\d+)-", name)
        entry = linecache.cache.get(name, ())
        if role_of(name) is not Role.USER or len(entry) < 4:
            return None
        compiled = "".join(entry[2]).strip()
        named = int(numbered[1]) if numbered else None
        # The same text may have run several times. A terminal's file name says which run it was.
        cells = sorted(self.cells, key=lambda c: (c.number != named, -c.number))
        unit = next((cell.unit for cell in cells if self._compiles_to(cell, compiled)), None)
        if unit is None:
            return None
        text = unit.text
        if not text.lstrip().startswith("%%"):
            return unit, _blank_lines(text) - _blank_lines("".join(entry[2]))
        if compiled.startswith("get_ipython().run_cell_magic("):
            return unit, _blank_lines(text)
        return unit, text.rstrip().count("\n") - "".join(entry[2]).rstrip().count("\n")

    def _compiles_to(self, cell: CellRun, compiled: str) -> bool:
        text = cell.unit.text.strip()
        if text == compiled or (
            text.startswith("%%") and cell.unit.tree and text.endswith(compiled.removeprefix("# "))
        ):
            return True
        parsed = self.shell.history_manager.input_hist_parsed if self.shell.history_manager else []
        return cell.number < len(parsed) and parsed[cell.number].strip() == compiled

    def _find_timed(self, code: types.CodeType) -> tuple[Unit, int] | None:
        """`%%time` compiles every cell under one name."""
        for cell in reversed(self.cells):
            head = _MAGIC_HEAD.match(cell.unit.text)
            if head and "%%time" in head[0]:
                shift = head[0].count("\n")
                line = cell.unit.line(code.co_firstlineno + shift)
                if code.co_name.startswith("<") or f" {code.co_name}" in line or "@" in line:
                    return cell.unit, shift
            elif code.co_name == "<module>" and "%time " in cell.unit.text:
                return None  # the frame of the `%time` line says it all
        return None


def _blank_lines(text: str) -> int:
    return text[: len(text) - len(text.lstrip())].count("\n")
