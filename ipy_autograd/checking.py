"""`check()`. Importing this imports neither torch nor IPython."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from .code.source import CellFinder, Sources, Unit
from .errors import contained
from .latest import publish
from .patches import nothing
from .report import BadStep, Report
from .rules import classify

if TYPE_CHECKING:
    from .replay.workspace import Budget

_SECONDS_FOR_FIXES = 60
ON_NAN = ("continue", "stop")


def checked_on_nan(choice: str) -> str:
    if choice not in ON_NAN:
        raise ValueError(f'on_nan must be "continue" or "stop", not {choice!r}')
    return choice


class Notebook(NamedTuple):
    """What the extension tells a check that runs in one of its cells."""

    find_cell: CellFinder
    budget: Callable[[], Budget | None]
    """What its settings allow an automatic replay."""


_notebooks: list[Notebook] = []


@contextlib.contextmanager
def inside(notebook: Notebook) -> Iterator[None]:
    """For as long as the extension is loaded. Errors then get its panel, and need no note."""
    _notebooks.append(notebook)
    try:
        yield
    finally:
        _notebooks.remove(notebook)


def sources_here() -> Sources:
    """Inside a notebook, they know its cells."""
    return Sources(_notebooks[-1].find_cell) if _notebooks else Sources()


class CheckedRun:
    """A recorded run outside a notebook's hook. Only the watch runs anything twice: the one step
    whose loss or gradient is not finite."""

    def __init__(
        self,
        watch: bool = False,
        tell: Callable[[Report], None] = nothing,
        keeps_steps: bool = False,
        auto_replay: bool = True,
        on_nan: str = "continue",
        can_rewind: bool = False,
    ) -> None:
        """While the watch is on, `tell` is given the report on such a step at once. `keeps_steps`
        prepares for `try_fixes`. With `can_rewind`, the state before a NaN outlives the run."""
        from .replay.randomness import RandomState
        from .replay.workspace import Budget, Workspace
        from .session import Session

        self.session = Session(Workspace({}, sources_here()))
        budget = _notebooks[-1].budget if _notebooks else Budget
        self.session.tell_at_once(tell, budget if auto_replay else lambda: None)
        self.session.monitor.keeps_steps = keeps_steps
        self.session.on_nan(on_nan, can_rewind or keeps_steps)
        self._argv, self._started = list(sys.argv), time.monotonic()
        self._random = RandomState.capture() if keeps_steps else None
        with contained():
            self.session.monitor.start(light=watch)

    def report(self, error: BaseException | None) -> Report | None:
        """The report on the run so far, or None after a bug of ours."""
        if isinstance(error, SystemExit):  # as Hydra exits, once it has printed an error
            error = error.__context__ if classify(error.__context__) else None
        with contained():
            self.session.conclude(error)
            publish(report := self.session.propose_fixes())
            if error is not None and classify(error) and not hasattr(error, "autograd_report"):
                error.autograd_report = report  # type: ignore[attr-defined]
            return report
        return None

    def try_fixes(self, error: BaseException | None) -> Report | None:
        """For a script that has ended: stop, then replay it and try the fixes."""
        from .replay.workspace import Budget, CellRun

        workspace, seconds = self.session.workspace, time.monotonic() - self._started
        with contained():
            script = CellRun(
                Unit(1, None, f"%run {shlex.join(self._argv)}"), 0, self._random, True, seconds
            )
            script.failed = error is not None
            workspace.cells, workspace.is_interactive = [script], False
            self.session.conclude(error if classify(error) else None)
            self.session.monitor.stop()
            budget = Budget(_SECONDS_FOR_FIXES + 10 * seconds)
            self.session.investigate(error, budget, True, [nothing] * 3)
            replay = dataclasses.replace(self.session.report.replay, cells=(), offer="")
            bad_step = self.session.report.bad_step
            bad_step = bad_step and BadStep(bad_step.when, "")  # the copy ends with the process
            return self.session.update(replay=replay, next_step="", bad_step=bad_step)
        return None

    def stop(self) -> None:
        with contained():
            self.session.monitor.stop()
            self.session.monitor.forget_step()

    def finish(self, error: BaseException | None) -> Report | None:
        try:
            return self.report(error)
        finally:
            self.stop()


class check:
    """Record a block, as `%%autograd_check` records a cell. Afterwards, `report` is its report.

    With `watch`, it records lightly, as `%autograd_watch` does. At a NaN it then replays the step,
    unless `auto_replay` is off here or in the notebook's settings, and keeps the last good state for
    `rewind`. With `on_nan="stop"`, a NaN raises a `FloatingPointError` before the update.

    An autograd error passes through, with the report in its `autograd_report` attribute and, from
    Python 3.11, as a note that the traceback shows.
    """

    report: Report | None = None

    def __init__(
        self, *, watch: bool = False, auto_replay: bool = True, on_nan: str = "continue"
    ) -> None:
        self._watch, self._auto_replay, self._on_nan = watch, auto_replay, checked_on_nan(on_nan)

    def __enter__(self) -> check:
        from .record.recorder import current_recorder

        if (outer := current_recorder()) and outer.ledger.is_replay:
            return self  # a replay of the block is recorded already
        self._earlier = id(getattr(sys, "last_value", None))
        self._run = CheckedRun(
            self._watch,
            lambda report: print(report, file=sys.stderr),
            auto_replay=self._auto_replay,
            on_nan=self._on_nan,
            can_rewind=self._watch,
        )
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if "_run" not in vars(self):
            return
        caught = getattr(sys, "last_value", None)  # pytest tells its fixtures of no error
        if error is None and id(caught) != self._earlier and classify(caught):
            error = caught
        self.report = vars(self).pop("_run").finish(error)
        is_explained = self.report and getattr(error, "autograd_report", None) is self.report
        if is_explained and not _notebooks and hasattr(error, "add_note"):
            error.add_note(f"\n{self.report}")  # type: ignore[union-attr]
