"""`check()` and `last_report()`. Importing this imports neither torch nor IPython."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from .patches import apology, strict
from .report import Report

if TYPE_CHECKING:
    from .source import CellFinder

_latest: Report | None = None
find_cell: CellFinder | None = None
"""Set while the extension is loaded. Errors then get its panel, and need no note."""


def last_report() -> Report | None:
    """The report of the latest autograd error or check, or None before any."""
    return _latest


def publish(report: Report) -> None:
    global _latest
    _latest = report


class check:
    """Record a block, as `%%autograd_check` records a cell. Afterwards, `report` is its report.

    An autograd error passes through, with the report in its `autograd_report` attribute and, from
    Python 3.11, as a note that the traceback shows. Nothing is ever run twice.
    """

    report: Report | None = None
    _variables: dict[str, Any] | None = None
    """Where tensors get their names, if not from the scope of the `with` statement."""

    def __enter__(self) -> check:
        from .evidence.recorder import Recorder, current_recorder
        from .source import Sources

        self._outer = current_recorder()
        self._recorder = self._outer or Recorder(Sources(find_cell) if find_cell else Sources())
        if self._outer is None:
            self._recorder.timeline.root = sys._getframe(1).f_code
            self._recorder.start()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        recorder, caller = self._recorder, sys._getframe(1)
        try:
            if self._outer is None:
                recorder.stop()
            self._conclude(error, self._variables or {**caller.f_globals, **caller.f_locals})
        except Exception as bug:
            if strict():
                raise
            print(apology(bug), file=sys.stderr)
        finally:
            if self._outer is None:
                recorder.close()
            del self._recorder, self._outer

    def _conclude(self, error: BaseException | None, variables: dict[str, Any]) -> None:
        from .investigate import Investigation
        from .messages import classify
        from .replay.workspace import Workspace

        workspace = Workspace(variables, self._recorder.timeline.sources)
        failure = None if isinstance(error, SystemExit) else error
        investigation = Investigation(failure, workspace, self._recorder)
        if self._outer is None:
            investigation.find_fixes(None)
            publish(investigation.report)
        self.report = investigation.report
        if error is not None and classify(error):
            error.autograd_report = self.report  # type: ignore[attr-defined]
            if find_cell is None and hasattr(error, "add_note"):
                error.add_note(f"\n{self.report}")
