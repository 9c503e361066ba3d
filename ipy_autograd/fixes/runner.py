"""Runs cells for the trials of one report, each time in a transaction."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..code import syntax
from ..libraries import tqdm
from ..record.context import RunContext
from ..record.observer import Observer
from ..replay.planning import RUNS_PER_TRIAL, Planner
from ..replay.progress import MOST_PASSES
from ..replay.running import Plan
from ..replay.transaction import Ending, Replayer, Setup
from ..report import Finding, Frame
from .live import Live
from .lookahead import without_reporting
from .outcome import Outcome
from .session_changes import SessionChanges

Cells = tuple[int, ...]
Diagnose = Callable[[RunContext], Sequence[Finding]]
"""Gives the findings of a run, followed by its hints."""
_MAX_LEFT_OUT = 5
NO_TIME = "There was no time left for its trial."


@dataclass
class TrialRun:
    """What a trial came to."""

    failed: bool
    findings: tuple[Finding, ...]
    outcome: Outcome
    ended: Ending | None = None
    lines: frozenset[str] = frozenset()
    """The user's lines that ran, stripped. Empty if a debugger has the trace function."""
    in_loop: bool = False
    """The run ended inside a loop, or inside a library that may have one."""
    hints: tuple[Finding, ...] = ()
    error: str = ""
    """The type of the error that it failed with, if that was not one of autograd's."""
    seconds: float = 0.0
    further: int = 0
    """How many more backward passes it made when its reporting was left out."""


class Runner:
    """Knows the time that is left, and why the latest run gave no result."""

    def __init__(
        self,
        planner: Planner,
        replayer: Replayer | None,
        diagnose: Diagnose,
        steps: Iterable[Plan] = (),
    ) -> None:
        """Without a `replayer`, nothing is run. `steps` are the training steps that may meet the fault."""
        self.steps = list(steps) if replayer else []
        self.planner, self.replayer, self.diagnose = planner, replayer, diagnose
        self.live = Live(planner.namespace)
        self.stopped = ""

    def has_time(self, seconds: float) -> bool:
        return self.replayer is not None and self.replayer.budget.covers(seconds)

    def from_scratch(self, edited: set[int], replayed: Cells) -> Cells | None:
        """The cells that make all that the edits touch anew; None if there is no time or no way."""
        if self.replayer is None:
            return None
        left = self.replayer.budget.left
        refused = {cell.number for cell in self.planner.cells if cell.refused}
        required = edited | (set(replayed) - refused)  # no edit would reach an earlier try
        plan = self.planner.from_scratch(required, None if left is None else left / RUNS_PER_TRIAL)
        runnable = all(cell.unit.tree and not cell.unsafe for cell in plan.cells)
        return plan.numbers if runnable and self.has_time(plan.seconds * RUNS_PER_TRIAL) else None

    def run(
        self,
        plan: Plan,
        setup: Setup = contextlib.nullcontext,
        diagnose: bool = True,
        observers: Sequence[Observer] = (),
    ) -> TrialRun | None:
        """None if it was stopped, or there is no time or memory for it."""
        outcomes: list[Outcome] = []

        def start() -> list[Observer]:
            outcomes.append(Outcome())
            return [outcomes[-1], *observers]

        def observe(context: RunContext) -> TrialRun:
            if context.error is None:
                outcomes[-1].note_variables(context, plan.step is not None)
            for observer in observers:
                if isinstance(observer, SessionChanges):
                    observer.compare(context)
            found = self.diagnose(context) if diagnose else ()
            run = TrialRun(
                context.error is not None, tuple(f for f in found if not f.is_hint), outcomes[-1]
            )
            run.hints = tuple(finding for finding in found if finding.is_hint)
            run.error = (
                "" if context.error is None or context.message else type(context.error).__name__
            )
            return run

        if self.replayer is None:
            return None
        self.stopped = ""
        if not self.has_time(0 if plan.horizon else plan.seconds):
            self.stopped = NO_TIME
            return None
        is_trial, started = (
            plan.point is not None and plan.point.passes is not None,
            time.monotonic(),
        )
        attempt = self.replayer.attempt(plan, "Trying fixes", observe, setup, observers=start)
        if (stop := attempt.stop) and attempt.seen is None:
            self.stopped = f"Its trial stopped: {stop.reason}."
        if stop and stop.action and attempt.cell and attempt.cell is not plan.cells[-1]:
            for cell in self.planner.cells:
                cell.unsafe |= cell.number == attempt.cell.number and bool(attempt.cell.random)
        if (run := attempt.seen) is None:
            return None
        if is_trial and plan.point and plan.point.horizon is None and not run.failed:
            plan.point.horizon = (plan.point.passes or 0) + MOST_PASSES
        run.ended, run.seconds = attempt.ended, time.monotonic() - started
        run.lines = frozenset(unit.line(line).strip() for unit, line in attempt.ran)
        run.in_loop = any(map(self._is_in_loop, attempt.ended.frames)) if attempt.ended else False
        return run

    def _is_in_loop(self, frame: Frame) -> bool:
        tree = self.planner.sources.unit_of(frame).tree
        path = syntax.path_in_scope(tree, frame.line)[1] if tree else []
        return any(isinstance(statement, syntax.Loop) for statement in path)

    def look_ahead(self, plan: Plan, run: TrialRun) -> TrialRun:
        """For a trial that ended in a loop: a run that finds a fault further on, or else `run`."""
        bars = {root for root in self.live.roots if tqdm.is_bar(self.live.namespace[root])}
        latest: TrialRun | None = run
        for _ in range(_MAX_LEFT_OUT):
            if not (latest and latest.in_loop and latest.ended and not latest.ended.raised):
                break
            frames = [frame for frame in latest.ended.frames if not frame.library]
            quieter = next(filter(None, (_quieter(plan, f, bars) for f in frames[::-1])), None)
            if quieter is None:
                break
            plan = quieter
            if (latest := self.run(plan)) is not None:
                if latest.failed and latest.findings:
                    return latest
                run.further = max(latest.outcome.count - run.outcome.count, 0)
                run.lines |= latest.lines
        return run


def _quieter(plan: Plan, frame: Frame, bars: set[str]) -> Plan | None:
    for index, cell in enumerate(plan.cells):
        if cell.number == frame.cell and (unit := without_reporting(cell.unit, frame, bars)):
            cells = list(plan.cells)
            cells[index] = dataclasses.replace(cell, unit=unit)
            return dataclasses.replace(plan, cells=cells)
    file = plan.files.get(frame.file or "")
    if file and (unit := without_reporting(file, frame, bars)):
        return dataclasses.replace(plan, files={**plan.files, frame.file or "": unit})
    return None
