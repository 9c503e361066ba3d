"""Recording across cells: for `%autograd_watch`, and after a failure that was not explained."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..latest import untold
from ..report import Finding, Report

if TYPE_CHECKING:
    from ..monitor import Monitor
    from ..session import Session


@dataclass
class _Retry:
    """A failure that the user has been asked to meet again."""

    cell_id: str | None
    line: str
    """The line of the cell that failed, by which an edited cell is known too."""
    cells_left: int


class Recording:
    """One recording that spans cells. It is paused between them, and exists only while it is needed."""

    def __init__(self, new_session: Callable[[], Session]) -> None:
        self.watching = False
        self._new_session = new_session
        self._span: Monitor | None = None
        self._retry: _Retry | None = None
        self._is_retry = False
        self._told: set[object] = set()
        self._thread: int | None = None
        """The one whose cell is being recorded. Torch's modes belong to a thread."""

    @property
    def _is_taken(self) -> bool:
        return self._thread not in (None, threading.get_ident())

    def begin_cell(self, text: str, cell_id: str | None, is_checked: bool) -> Session | None:
        """The cell's own session, if it is recorded."""
        if self._is_taken:
            return None
        retry = self._retry
        same_id = retry is not None and cell_id is not None and cell_id == retry.cell_id
        self._is_retry = retry is not None and (
            same_id or retry.line in map(str.strip, text.split("\n"))
        )
        if self.watching or retry:
            if self._span is None:
                self._span = self._new_session().monitor
                self._span.start(light=True)
            else:
                self._span.begin_cell()
        elif not is_checked:
            return None
        self._thread = threading.get_ident()
        session = self._new_session()
        session.monitor.start(light=not (is_checked or self._is_retry))
        if session.monitor.recorder is not None:
            session.monitor.recorder.sampling.note_cell(text)
        return session

    def pause(self) -> None:
        if self._is_taken:
            return
        self._thread = None
        if self._span is not None:
            self._span.end_cell()

    def end_cell(self, succeeded: bool) -> None:
        if self._is_taken:
            return
        if self._retry is not None:
            self._retry.cells_left -= 1
            if self._retry.cells_left <= 0 or (self._is_retry and succeeded):
                self._retry = None
        self._is_retry = False

    def note_failure(self, report: Report, cell_id: str | None, line: str, cells: int) -> None:
        """`cells` is how many to record for it: none, if recording would not help."""
        if cells:
            self._retry = _Retry(cell_id, line, cells)
        elif self._retry is not None and self._retry.line == line and report.findings[0].culprit:
            self._retry = None

    def untold(self, session: Session) -> tuple[Finding, ...]:
        """The silent faults that the watch has not told of yet, and those that it told of at once."""
        findings = session.report.findings
        fresh = untold(findings, self._told, session.model)
        return tuple(one for one in findings if one in fresh or one in session.told_early)

    def release(self) -> None:
        """Drop the evidence, unless it is still wanted."""
        if self._span is not None and not (self.watching or self._retry or self._is_taken):
            span, self._span = self._span, None
            span.stop()

    def close(self) -> None:
        self.watching, self._retry = False, None
        self.release()
