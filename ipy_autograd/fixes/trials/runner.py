"""Runs the trials of one report, each in a transaction."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ...objects import Names
from ...record.context import RunContext
from ...replay.changes import TrialObserver
from ...replay.frames import FrameState
from ...replay.planning import Planner
from ...replay.plans import CellPlan, Plan
from ...replay.progress import MOST_PASSES
from ...replay.transaction import TRYING, Ending, Replayer, Setup
from ...report import Finding, Site
from ..edits.live import Live
from .outcome import Outcome

Diagnose = Callable[[RunContext], Sequence[Finding]]
"""Gives the findings of a run, followed by its hints."""
NO_TIME = "There was no time left for its trial."


@dataclass
class TrialRun:
    """What a trial came to."""

    failed: bool
    findings: tuple[Finding, ...]
    hints: tuple[Finding, ...]
    outcome: Outcome
    error: str = ""
    """The type of the error that it failed with, if that was not one of autograd's."""
    failure: Site | None = None
    """Where such an error was raised."""
    ended: Ending | None = None
    lines: frozenset[str] = frozenset()
    """The user's lines that ran, stripped. Empty if a debugger has the trace function."""
    seconds: float = 0.0
    calls: int = 0
    """How many torch calls it made."""


class Runner:
    """Knows the time that is left, and why the latest run gave no result."""

    def __init__(self, planner: Planner, replayer: Replayer | None, diagnose: Diagnose) -> None:
        """Without a `replayer`, nothing is run."""
        self.planner, self.replayer, self.diagnose = planner, replayer, diagnose
        self.live = Live(planner.namespace)
        self.stopped = ""
        self.needs_gradients = True
        reason = replayer.budget.exhausted if replayer else ""
        self._why_nothing_runs = reason and f"It was not tried, because {reason}."
        self.was_refused = False
        """The latest run was stopped for what it was about to do, and not for its cost."""
        self._dead_ends: set[object] = set()

    def note_end(self, baseline: TrialRun) -> None:
        """A trainer that has finished may raise after its step, as where its progress bar is closed.
        Trials that come as far as the unedited code did have not failed."""
        if baseline.failure and baseline.failure.frames[-1].library and baseline.outcome.passes:
            self._dead_ends.add((baseline.error, baseline.failure.frames[-1].place))

    def close(self) -> None:
        self.live.close()

    def lives(self, frames: Iterable[FrameState]) -> list[Live]:
        return [self.live, *(Live(frame.variables) for frame in frames)]

    def has_time(self, seconds: float) -> bool:
        return self.replayer is not None and self.replayer.budget.covers(seconds)

    def run(
        self,
        plan: Plan,
        setup: Setup = contextlib.nullcontext,
        observers: Callable[[], Sequence[TrialObserver]] = tuple,
        diagnose: bool = True,
        only_errors: bool = False,
    ) -> TrialRun | None:
        """None if it was stopped, or there is no time or memory for it.

        With `only_errors`, no numbers are kept, and the run is diagnosed only if it fails.
        """
        outcome = Outcome()

        def start() -> list[TrialObserver]:
            nonlocal outcome
            outcome = Outcome()
            return [*(() if only_errors else (outcome,)), *observers()]

        def observe(context: RunContext) -> TrialRun:
            error = context.error
            if error is None and not only_errors:
                outcome.note_variables(
                    context, Names([(context.step.results if context.step else {}, False)]).tensors
                )
            is_wanted = diagnose and (context.message or not only_errors)
            found = self.diagnose(context) if is_wanted else ()
            findings, hints = (tuple(f for f in found if f.is_hint is h) for h in (False, True))
            run = TrialRun(error is not None, findings, hints, outcome)
            run.calls = context.recorder.ledger.calls if context.recorder else 0
            if error is not None and not context.message:
                frames = context.sources.frames(context.sources.stack_of(error.__traceback__))
                run.error, run.failure = type(error).__name__, Site(frames) if frames else None
            return run

        if self.replayer is None:
            return None
        self.stopped, self.was_refused = "", False
        if not self.has_time(0 if plan.horizon else plan.seconds):
            self.stopped = self._why_nothing_runs or NO_TIME
            return None
        point = plan.point if isinstance(plan, CellPlan) else None
        is_trial = point is not None and point.passes is not None
        started, recorded = (
            time.monotonic(),
            dataclasses.replace(plan, is_diagnosed=diagnose, needs_gradients=self.needs_gradients),
        )
        attempt = self.replayer.attempt(recorded, TRYING, observe, setup, observers=start)
        if (stop := attempt.stop) and attempt.seen is None:
            self.stopped, self.was_refused = f"Its trial stopped: {stop.reason}.", bool(stop.action)
            if stop.cause == "graph":
                self.stopped += " `%autograd_replay` will free that graph and try it."
            self._why_nothing_runs = self.stopped if stop.is_final else ""
        if (run := attempt.seen) is None:
            return None
        if is_trial and point and point.horizon is None and not run.failed:
            point.horizon = (point.passes or 0) + MOST_PASSES
        run.ended, run.seconds = attempt.ended, time.monotonic() - started
        if run.failure and (run.error, run.failure.frames[-1].place) in self._dead_ends:
            run.ended = Ending(f"raise {run.error}", run.failure.frames, False)
            run.failed, run.error, run.failure = False, "", None
        run.lines = frozenset(unit.line(line).strip() for unit, line in attempt.ran)
        return run
