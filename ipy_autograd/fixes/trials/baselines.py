"""Finds the run on which a finding's fixes are tried: the least code that meets its fault."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from ...record.context import RunContext
from ...replay.plans import CellPlan, Plan, StepPlan
from ...replay.progress import FailurePoint
from ...replay.step import EXTRA_TURNS
from ...report import Finding
from .runner import Runner, TrialRun

PASSES = 8
"""A trial that may run on into a long loop ends after this many backward passes."""
_RUNS = 3
"""Whole cells run as they are, with the edit, and as the reference."""


class Baselines:
    """That is the training step. Whole cells serve only where the fault lies outside any step."""

    def __init__(
        self, runner: Runner, met: Sequence[Plan], steps: Callable[[], Iterator[StepPlan]]
    ) -> None:
        """`met` are the replays that met the first finding's fault."""
        self.runner, self._met, self._find_steps = runner, met, steps

    def judged_by(
        self, finding: Finding, has_cause: Callable[[Finding, RunContext], bool]
    ) -> Baselines:
        """The same, with runs that meet a finding's fault wherever they have its cause."""
        runner = copy.copy(self.runner)
        runner.diagnose = lambda run: (
            [finding] if has_cause(finding, run) else self.runner.diagnose(run)
        )
        runner.needs_gradients = False
        return Baselines(runner, (), self._find_steps)

    @functools.cached_property
    def _steps(self) -> list[StepPlan]:
        return list(itertools.islice(self._find_steps(), 2))

    def for_fault(
        self,
        finding: Finding,
        meets_fault: Callable[[TrialRun], bool],
        is_first: bool,
        is_error: bool,
    ) -> Iterator[Plan]:
        """Each is known to meet the fault. Without one, a trial would prove nothing."""
        if self.runner.replayer is None:
            return
        frames = finding.culprit.frames if finding.culprit else ()
        marked = frozenset(frame.source.strip() for frame in frames if not frame.library)
        for plan, is_known in self._of_steps(marked, is_first, is_error):
            run = None if is_known else self.runner.run(plan)
            if is_known or (run and meets_fault(run)):
                if run is not None:
                    self.runner.note_end(run)
                yield plan
                break
        for plan in self._of_cells(is_first, is_error):
            if (run := self.runner.run(plan)) and meets_fault(run):
                yield plan

    def _of_steps(
        self, marked: frozenset[str], is_first: bool, is_error: bool
    ) -> Iterator[tuple[Plan, bool]]:
        met = [plan for plan in self._met if isinstance(plan, StepPlan) and is_first]
        is_in_backward = is_error and self.runner.planner.in_backward
        if met and (is_in_backward or met[0].step.statements.differentiates):
            yield met[0], True
        steps = [(plan, dataclasses.replace(plan.step, new_lines=marked)) for plan in self._steps]
        if not any(step.statements.differentiates for _, step in steps):
            # The error came in the forward pass. The widest step leads on to the gradients.
            for plan, step in reversed(steps):
                longer = dataclasses.replace(step, goes_on=True)
                yield dataclasses.replace(plan, step=longer, horizon=PASSES), False
            steps = []
        for plan, step in steps:
            yield dataclasses.replace(plan, step=step), False
            if not is_error:
                longer = dataclasses.replace(step, extra_turns=EXTRA_TURNS)
                yield dataclasses.replace(plan, step=longer), False

    def _of_cells(self, is_first: bool, is_error: bool) -> Iterator[Plan]:
        planner = self.runner.planner
        met = [plan for plan in self._met if isinstance(plan, CellPlan) and is_first]
        is_python = planner.cells and planner.cells[-1].unit.tree
        for plan in met or itertools.islice(planner.plans() if is_python else (), 1):
            if not is_error:
                yield dataclasses.replace(plan, horizon=3 * PASSES)
            elif self.runner.has_time(plan.seconds * _RUNS):
                yield dataclasses.replace(plan, point=FailurePoint(planner.in_backward))
