"""Runs cells for the trials of one report, each time in a transaction."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ..code import syntax
from ..code.source import Unit
from ..record.context import RunContext
from ..replay.planning import RUNS_PER_TRIAL, Planner
from ..replay.progress import MOST_PASSES, FailurePoint
from ..replay.running import Plan
from ..replay.transaction import Ending, Replayer, Setup
from ..replay.workspace import CellRun
from ..report import Finding, Frame
from .live import Live
from .lookahead import without_reporting
from .outcome import Outcome

Cells = tuple[int, ...]
Diagnose = Callable[[RunContext], tuple[Finding, ...]]
_MAX_LEFT_OUT = 5


@dataclass(frozen=True)
class Script:
    """What one trial runs."""

    cells: Sequence[CellRun]
    files: Mapping[str, Unit] = field(default_factory=dict)
    point: FailurePoint | None = None
    size: Mapping[torch.device, int] = field(default_factory=dict)


@dataclass
class Run:
    """What a trial came to."""

    failed: bool
    findings: tuple[Finding, ...]
    outcome: Outcome
    ended: Ending | None = None
    lines: frozenset[str] = frozenset()
    """The user's lines that ran, stripped. Empty if a debugger has the trace function."""
    in_loop: bool = False
    """It ended inside a loop, or inside a library that may have one."""
    further: int = 0
    """How many more backward passes it made when its reporting was left out."""


class Runner:
    """Knows the time that is left, and why the latest run gave no result."""

    def __init__(self, planner: Planner, replayer: Replayer | None, diagnose: Diagnose) -> None:
        """Without a `replayer`, nothing is run."""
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
        self, script: Script, setup: Setup = contextlib.nullcontext, diagnose: bool = True
    ) -> Run | None:
        """None if it was stopped, or there is no time or memory for it."""
        outcome = Outcome()

        @contextlib.contextmanager
        def collecting() -> Iterator[None]:
            with setup(), outcome.collecting():
                yield

        def observe(context: RunContext) -> Run:
            if context.error is None:
                outcome.note_variables(context)
            findings = self.diagnose(context) if diagnose else ()
            return Run(context.error is not None, findings, outcome)

        plan = Plan(list(script.cells), size=script.size, point=script.point)
        plan.files, self.stopped = dict(script.files), ""
        if self.replayer is None or not self.has_time(plan.seconds):
            return None
        is_trial = script.point is not None and script.point.passes is not None
        attempt = self.replayer.attempt(plan, "Trying fixes", observe, collecting)
        if (stop := attempt.stop) and (stop.action or stop.cause == "memory"):
            self.stopped = f"Its trial stopped: {stop.reason}."
        if stop and stop.action and attempt.cell and attempt.cell is not script.cells[-1]:
            for cell in self.planner.cells:
                cell.unsafe |= cell.number == attempt.cell.number and bool(attempt.cell.random)
        if (run := attempt.seen) is None:
            return None
        if is_trial and script.point and script.point.horizon is None and not run.failed:
            script.point.horizon = (script.point.passes or 0) + MOST_PASSES
        run.ended = attempt.ended
        run.lines = frozenset(unit.line(line).strip() for unit, line in attempt.ran)
        run.in_loop = any(map(self._is_in_loop, attempt.ended.frames)) if attempt.ended else False
        return run

    def _is_in_loop(self, frame: Frame) -> bool:
        tree = self.planner.sources.unit_of(frame).tree
        path = syntax.path_in_scope(tree, frame.line)[1] if tree else []
        return any(isinstance(statement, syntax.Loop) for statement in path)

    def look_ahead(self, script: Script, run: Run) -> Run:
        """For a trial that ended in a loop: a run that finds a fault further on, or else `run`."""
        bars = {root for root in self.live.roots if _is_bar(self.live.namespace[root])}
        latest: Run | None = run
        for _ in range(_MAX_LEFT_OUT):
            if not (latest and latest.in_loop and latest.ended and not latest.ended.raised):
                break
            frames = [frame for frame in latest.ended.frames if not frame.library]
            quieter = next(filter(None, (_quieter(script, f, bars) for f in frames[::-1])), None)
            if quieter is None:
                break
            script = quieter
            if (latest := self.run(script)) is not None:
                if latest.failed and latest.findings:
                    return latest
                run.further = max(latest.outcome.count - run.outcome.count, 0)
                run.lines |= latest.lines
        return run


def _is_bar(value: object) -> bool:
    return type(value).__module__.startswith("tqdm")


def _quieter(script: Script, frame: Frame, bars: set[str]) -> Script | None:
    for index, cell in enumerate(script.cells):
        if cell.number == frame.cell and (unit := without_reporting(cell.unit, frame, bars)):
            cells = list(script.cells)
            cells[index] = dataclasses.replace(cell, unit=unit)
            return dataclasses.replace(script, cells=cells)
    file = script.files.get(frame.file or "")
    if file and (unit := without_reporting(file, frame, bars)):
        return dataclasses.replace(script, files={**script.files, frame.file or "": unit})
    return None
