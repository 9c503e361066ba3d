"""What happens before and after each cell."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from ..code.source import Sources, top_level_steps
from ..errors import contained, host_has_room, is_out_of_memory
from ..latest import publish
from ..needs import Condition
from ..patches import Patches, loaded, nothing
from ..replay.workspace import Budget, CellRun, Workspace
from ..report import Fix, Lines, Report, Term
from ..rules import classify
from .channels import muter
from .check_magic import is_checked, is_wrapped
from .history import History
from .recording import Recording
from .requests import ExecutionInfo, ExecutionResult, Requests
from .settings import AutogradCheck
from .steps_magic import key_in
from .tracebacks import Tracebacks

if TYPE_CHECKING:
    from ..capture import CapturedStep
    from ..rules.learning.why import Seen
    from ..session import Session
    from .panel import Panel

_ONLY_MAGICS = re.compile(r"(?m)(?:\s*(?:%(?!%|time|run)|#).*$)*\s*")
_OVER = "they have run, or the failure that they continue is over"
_NO_ROOM = (
    "autograd: too little memory is left to explain this. `%autograd_memory --free` lets go of what "
    "the failed run holds."
)
_NOT_RECORDED = (
    "autograd: this cell is not checked, because one on another subshell is being recorded."
)


@contextlib.contextmanager
def _contained(clean_up: Callable[[], object] = nothing) -> Iterator[None]:
    try:
        with contained(clean_up):
            yield
    except KeyboardInterrupt:
        print("ipy_autograd: interrupted.", file=sys.stderr)


def _drop_last_good() -> None:
    if drop := loaded("ipy_autograd.recovery.last_good:drop"):
        drop()


class _Cell(threading.local):
    """The running cell. Each subshell has its own."""

    session: Session | None = None
    """If it is being recorded."""
    is_checked = False
    id: str | None = None
    early_panel: Panel | None = None
    """The panel that has shown a fault while the cell was running."""


class Hook:
    """Starts and concludes sessions as cells run."""

    def __init__(self, shell: InteractiveShell, settings: AutogradCheck) -> None:
        self.shell = shell
        self.settings = settings
        self.history = History(shell)
        self._requests = Requests(shell)
        self._tracebacks = Tracebacks(shell, self._requests.in_cell)
        self._recording = Recording(self._new_session)
        self._cell = _Cell()
        self._working = threading.RLock()
        self._last: Session | None = None
        self._panel: Panel | None = None
        self._error_id = 0
        self._parameters: dict[int, Seen] = {}
        self._step: CapturedStep | None = None
        """The latest training step that was recorded, for `%autograd_why`."""

    def install(self, undo: Patches) -> None:
        self._tracebacks.install(undo)
        for event in (self.pre_execute, self.pre_run_cell, self.post_run_cell):
            self.shell.events.register(event.__name__, event)
            undo.callback(self.shell.events.unregister, event.__name__, event)
        undo.callback(self._recording.close)
        undo.callback(self._stop_recording)
        undo.callback(self._forget)
        undo.callback(_drop_last_good)
        undo.callback(setattr, self, "_step", None)

    def pre_execute(self) -> None:
        """A request on another thread waits for a replay, whose rollback would undo its work."""
        with _contained(), self._working:
            pass

    def pre_run_cell(self, info: ExecutionInfo) -> None:
        with _contained():
            cell, text = self._cell, info.raw_cell
            if (key := key_in(text)) is not None and self.why_steps_are_skipped(key):
                text = ""
            checked = is_checked(text)
            if not self._requests.begin(info, checked):
                return
            with self._working:
                cell.is_checked, cell.id = checked, getattr(info, "cell_id", None)
                if self._step and self._step.holds_variables and not _ONLY_MAGICS.fullmatch(text):
                    self._step = None
                self.history.begin(text, cell.id)
                self._recording.watching = self.settings.watch
                self._begin_recording(text, checked)
                if checked and cell.session is None:
                    print(_NOT_RECORDED, file=sys.stderr)

    def set_watch(self, is_on: bool) -> None:
        """The rest of the running cell is recorded too. The setting outlasts `%reload_ext`."""
        if not is_on and self._cell.session is not None:
            self.parameters()  # the recording ends with this cell
        self.settings.watch = self.shell.config.AutogradCheck.watch = is_on
        self._recording.watching |= is_on
        if is_on and self._cell.session is None and self._requests.in_cell():
            self._begin_recording("", False)

    def _begin_recording(self, text: str, is_checked: bool) -> None:
        cell, settings = self._cell, self.settings
        cell.session, cell.early_panel = self._recording.begin_cell(text, cell.id, is_checked), None
        if (session := cell.session) is not None:
            session.monitor.keeps_steps = settings.auto_replay
            session.on_nan(settings.on_nan)
            session.tell_at_once(self._show_early, self.budget_in_cell)

    def budget_in_cell(self) -> Budget | None:
        settings = self.settings
        return Budget(settings.time_budget, settings.memory) if settings.auto_replay else None

    def _show_early(self, report: Report) -> None:
        """Show a fault while its cell still runs. A notebook moves it to the end when the cell ends."""
        if self._cell.early_panel is not None:
            self._cell.early_panel.withdraw()
        self._cell.early_panel = self._new_panel()
        self._cell.early_panel.diagnosis(report)

    def post_run_cell(self, result: ExecutionResult | None) -> None:
        with _contained():
            if self._requests.end(result):
                self._after_cell(result)

    def _after_cell(self, result: ExecutionResult | None) -> None:
        with self._working, _contained(self._end_cell):
            other = self._tracebacks.other_error
            error, warning = self._tracebacks.end_cell()
            if self._cell.is_checked and result and is_wrapped(result.info.raw_cell):
                error = error or other
            error = (result and result.error_in_exec) or error
            self.history.end(result, error)
            ran = result is not None and result.error_before_exec is None
            self._recording.end_cell(succeeded=ran and error is None)
            if end_cell := loaded("ipy_autograd.recovery.last_good:end_cell"):
                end_cell()
            if is_out_of_memory(error) and not host_has_room():
                print(_NO_ROOM, file=sys.stderr)
            elif classify(error):
                self._investigate(self._conclude(error, self.history.cells), error, warning)
            elif self._cell.session is None or not ran:
                return
            elif self._cell.is_checked and not self.history.cells[-1].interrupted:
                self._investigate(self._conclude(error, self.history.cells), error, warning)
            elif self.settings.watch and self._cell.session.has_incidents:
                self._tell_once(self._conclude(error, self.history.cells), error)

    def _tell_once(self, session: Session, error: BaseException | None) -> None:
        if findings := self._recording.untold(session):
            session.update(findings=findings)
            self._investigate(session, error, "")
        elif session.has_failed:
            self.set_watch(False)
            print(f"{' '.join(session.report.notes)} The watch is off.", file=sys.stderr)

    def workspace(self) -> Workspace:
        sources, cells = Sources(self.history.find_cell), list(self.history.cells)
        return Workspace(
            self.shell.user_ns, sources, cells, self.settings.record_cells, muter(self.shell)
        )

    def _new_session(self) -> Session:
        from ..session import Session

        return Session(self.workspace())

    def _stop_recording(self) -> None:
        session, self._cell.session = self._cell.session, None
        try:
            if session is not None:
                session.monitor.stop()
        finally:
            self._recording.pause()

    def _end_cell(self) -> None:
        session = self._cell.session
        self._stop_recording()
        if session is not None:
            self._keep_step(session)
            session.monitor.forget_step()
        self._cell.is_checked, self._recording.watching = False, self.settings.watch
        self._cell.early_panel = None
        self._recording.release()

    def _keep_step(self, session: Session) -> None:
        if (step := session.monitor.latest_step) is not None:
            self._step, session.monitor.latest_step = step, None

    def terms(self) -> tuple[tuple[Term, ...], str]:
        """Those of the latest recorded step, and a sentence on where they come from."""
        from .why_magic import terms_of

        with self._working:
            return terms_of(self._step, self.workspace(), Budget(None, self.settings.memory))

    def _forget(self, is_superseded: bool = False) -> None:
        if self._panel is not None:
            self._panel.retire(self.with_staleness if is_superseded else None)
        if self._last is not None:
            self._last.workspace.sources.close()
        self._last = self._panel = None

    def _conclude(self, error: BaseException | None, cells: list[CellRun]) -> Session:
        session = self._cell.session or self._new_session()
        session.workspace.cells = list(cells)
        session.conclude(error)
        self._parameters |= session.parameters
        self._keep_step(session)
        self._stop_recording()
        return session

    def _remember(self, session: Session, error: BaseException | None) -> None:
        self._forget(is_superseded=True)
        self._last, self._error_id = session, id(error)

    def _new_panel(self) -> Panel:
        from .panel import panel_for

        if self._panel is not None:
            self._panel.retire()
        self._panel = panel_for(self.shell)
        return self._panel

    def _investigate(self, session: Session, error: BaseException | None, warning: str) -> None:
        if early := self._cell.early_panel:  # `clear_output` may have erased it
            early.withdraw()
        self._panel = None if early else self._panel
        self._remember(session, error)
        publish(session.update(anomaly_warning=warning))
        if session.report.findings or error is None:
            self._panel = panel = early or self._new_panel()
            settings = self.settings
            budget = self._budget(settings.time_budget, panel) if settings.auto_replay else None
            session.investigate(error, budget, settings.try_fixes, panel.steps)
            busy = self._requests.any_cell
            panel.offer(session.report, lambda: self._work_as_asked(session, panel), busy)
            self._record_next(session)

    def _record_next(self, session: Session) -> None:
        frames = session.workspace.sources.frames(session.workspace.cells[-1].ended_at)
        if frames and session.report.findings:
            cells = self.settings.record_cells if session.wants_recording else 0
            self._recording.note_failure(
                session.report, self._cell.id, frames[0].source.strip(), cells
            )

    def _budget(self, seconds: float | None, panel: Panel) -> Budget:
        announce = panel.announce if seconds is None else None
        return Budget(seconds, self.settings.memory, panel.progress, announce)

    def _has_moved_on(self, session: Session) -> bool:
        since = self.history.since(session.workspace.cells[-1])
        return any(not _ONLY_MAGICS.fullmatch(cell.unit.text) for cell in since)

    def with_staleness(self, fix: Fix) -> Fix:
        """A fix of the last report, with the reason why it may no longer suit the session."""
        from ..fixes.staleness import why_stale

        if self._last is None:
            return fix
        cells = self._last.workspace.cells
        later, before = self.history.since(cells[-1]), self._last.fingerprints
        reason = why_stale(fix, cells, later, before, self.shell.user_ns)
        resumes = any("@ipy_autograd.resume(" in step.source for step in fix.steps)
        if resumes and self._last.report.error and self._last_error() is None:
            reason = "a later error has taken the place of the failed call's variables."
        return dataclasses.replace(fix, stale=reason)

    def why_steps_are_skipped(self, key: str) -> str:
        """Empty if they belong to the last failure, and nothing has continued or replaced its run."""
        if self._last is None:
            return _OVER
        from ..fixes.staleness import has_run_again, replaced
        from ..render.fix_cell import key_of

        report, workspace = self._last.report, self._last.workspace
        keys = {key_of(fix) for one in (*report.findings, *report.hints) for fix in one.fixes}
        failed = workspace.cells[-1]
        later, frames = self.history.since(failed), workspace.sources.frames(failed.ended_at)
        is_followed = any(key_in(cell.unit.text) in keys for cell in later)
        line = frames[0].source.strip() if frames else ""
        if key not in keys or is_followed or has_run_again(failed, later, line):
            return _OVER
        names = replaced(self._last.models, self.shell.user_ns)
        return (
            f"`{names[0]}` is no longer the object of the run that they continue" if names else ""
        )

    def _work_as_asked(self, session: Session, panel: Panel) -> None:
        if session.wants_replay and self._has_moved_on(session):
            session.update(
                "Other cells have run since the error, so the replay used today's variables."
            )
        with self._working:
            self._stop_recording()  # a replay has its own recorder
            session.investigate(self._last_error(), self._budget(None, panel), True, panel.steps)
            self._record_next(session)

    def _last_error(self) -> BaseException | None:
        """IPython keeps the failed frames for `%debug`. We do not keep them ourselves."""
        error = getattr(sys, "last_value", None)
        return error if id(error) == self._error_id and classify(error) else None

    def probe(self, line: str) -> None:
        from .panel import panel_for
        from .probe_magic import probe_line

        panel = panel_for(self.shell)
        with self._working:
            report = probe_line(line, self.workspace(), self._budget(None, panel))
            self._forget(is_superseded=True)
        panel.diagnosis(report)

    def lines_of(self, conditions: Sequence[Condition]) -> Mapping[Condition, Lines]:
        """The earlier lines that made some conditions true."""
        from ..replay.conditions import lines_of
        from ..session import standalone_replayer

        workspace = self.workspace()
        with self._working, standalone_replayer(workspace, self.budget_in_cell()) as replayer:
            found = lines_of(conditions, workspace, replayer)
        for sentence in replayer.harm if replayer else ():
            print(f"autograd: {sentence}", file=sys.stderr)
        return found

    def replay_last(self) -> None:
        error = getattr(sys, "last_value", None)
        session = self._last
        self._stop_recording()
        if session is None and error is not None and classify(error):
            session = self._conclude(error, self._cells_up_to(error))  # it came before we did
            self._remember(session, error)
        if session is None or not session.report.findings:
            raise UsageError("there is no autograd error to replay")
        with _contained():
            self._work_as_asked(session, self._new_panel())

    def _cells_up_to(self, error: BaseException) -> list[CellRun]:
        sources = Sources(self.history.find_cell)
        frames = sources.frames(sources.stack_of(error.__traceback__))
        numbers = [cell.number for cell in self.history.cells]
        if not frames or frames[0].cell not in numbers:
            raise UsageError("the cell of the last autograd error is not in the history")
        cells = self.history.cells[: numbers.index(frames[0].cell) + 1]
        cells[-1].ended_at = top_level_steps(error)
        return cells

    def parameters(self) -> dict[int, Seen]:
        """What recordings have shown of the parameters that still exist."""
        if self._cell.session is not None:
            self._parameters |= self._cell.session.remember()
        self._parameters = {k: v for k, v in self._parameters.items() if v.storage() is not None}
        return self._parameters

    def show(self, report: Report) -> None:
        from .panel import panel_for

        panel = panel_for(self.shell)
        panel.diagnosis(report)
        panel.fixes(report)
