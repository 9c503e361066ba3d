"""Replays the failing step, and then more and more code, until a run explains the failure."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..patches import nothing
from ..record.context import RunContext
from ..render.words import cells_text
from ..report import Finding, Replay
from .agreement import RunSummary, disagreement, doubts, same_values
from .guard import effects
from .planning import Planner
from .plans import CellPlan, Plan, StepPlan
from .step_inputs import watch_for_changes
from .transaction import Attempt, Replayer

_WORTH_AN_ORIGIN = 1.0
"""Once the culprit is known, cells that ran longer than this many seconds are not replayed."""
_ANOTHER_WAY = "the failed run may have gone another way"
_CHANGES_BATCH = "the step changes its own inputs, so it could not start from the same numbers"
_NOT_PYTHON = "the cell is not plain Python. Use %%autograd_check instead"
_OFFERS = {
    "obstacle": "go ahead all the same",
    "time": "run it to the end",
    "size": "save them all and run it",
    "graph": "free that graph and go on",
    "interrupt": "try again",
}


class ReplaySearch:
    """One request's replays. `findings` improve as they succeed."""

    def __init__(
        self,
        first: RunSummary,
        findings: tuple[Finding, ...],
        planner: Planner,
        replayer: Replayer,
        summarise: Callable[[RunContext], RunSummary],
    ) -> None:
        self.first, self.findings, self.planner = first, findings, planner
        self.replayer, self.budget, self.summarise = replayer, replayer.budget, summarise
        self.met_by_step: StepPlan | None = None
        """The step that met the fault again, on which fixes can be tried."""
        self.met_by_cells: list[CellPlan] = []
        """The whole cells that did, the fewest first."""
        self.reached: Mapping[int, bool] = {}
        """See `Ledger.reached`."""
        self.iteration = ""
        """The loop counts at which the accepted replay failed."""

    def run(self, steps: Iterable[StepPlan], recorded: bool, only_steps: bool = False) -> Replay:
        """`recorded` says that the failing cell was recorded in full, so that it alone adds nothing."""
        if (reason := effects.obstacle()) is not None:
            return Replay("skipped", f"{reason}. Use %%autograd_check instead")
        if thread := effects.busy_thread(self.planner.sources):
            risk = f"thread {thread!r} is running your code, and a rollback could undo its work"
            if self.budget.announce is None:
                return Replay("skipped", risk, offer="run it all the same")
            self.budget.announce(risk)
        success, of_steps, of_cells = None, list[Replay](), list[Replay]()
        for plan in steps if only_steps else self._plans(steps, recorded):
            has_culprit = success is not None and self.findings[0].culprit is not None
            is_costly = plan.seconds > _WORTH_AN_ORIGIN or self._has_replayed_a_trainer()
            if has_culprit and self.budget.seconds is not None and is_costly:
                break
            if has_culprit and isinstance(plan, StepPlan) and not plan.step.prepares_batch:
                continue
            result = self._replay(plan)
            if result.status == "reproduced":
                success = result
            else:
                (of_steps if isinstance(plan, StepPlan) else of_cells).append(result)
            if not self.budget.covers(0) or (success and not self.findings[0].incomplete):
                break
        setbacks = [*(one for one in of_steps if one.status == "stopped"), *of_cells, *of_steps]
        offer = next((setback.offer for setback in setbacks if setback.offer), "")
        if success:
            return dataclasses.replace(success, offer=offer if self.findings[0].incomplete else "")
        if not setbacks and only_steps:
            return Replay("skipped", "no training step was found that can run on its own")
        if not setbacks:
            is_python = self.planner.cells[-1].unit.tree is not None
            return Replay("skipped", "no earlier cell is known" if is_python else _NOT_PYTHON)
        interrupted = (s for s in setbacks if s.offer == _OFFERS["interrupt"])
        return dataclasses.replace(next(interrupted, setbacks[0]), offer=offer)

    def _has_replayed_a_trainer(self) -> bool:
        """Whether the step that met the fault is a library's, whose whole cell would start it again."""
        return bool(self.met_by_step and self.met_by_step.step.unit.library)

    def _plans(self, steps: Iterable[StepPlan], recorded: bool) -> Iterator[Plan]:
        """A graph that was built across cells needs those cells, so they come first."""
        planner = self.planner
        plans = planner.plans() if planner.cells[-1].unit.tree else ()
        cells = (plan for plan in plans if len(plan.cells) > 1 or not recorded)
        return itertools.chain(*((cells, steps) if planner.is_built_earlier() else (steps, cells)))

    def _replay(self, plan: Plan) -> Replay:
        cells = plan.numbers or tuple(cell.number for cell in self.planner.cells[-1:])
        if not self.budget.covers(plan.seconds):
            estimate = f"about {max(plan.seconds, 1):.0f} s"
            offer = "run it and try the fixes"
            excuse = f"it would take {estimate}, more than the time budget"
            return Replay("skipped", excuse, cells, offer=offer)
        step = plan.step if isinstance(plan, StepPlan) else None
        started, doing = (
            time.monotonic(),
            f"Replaying {step.description if step else cells_text(cells)}",
        )
        has_changed = watch_for_changes(step.batch if step else [])
        in_numbers = self.first.error is None or self.first.needs.same_values_matter
        attempt = self.replayer.attempt_as_asked(
            dataclasses.replace(plan, needs_gradients=in_numbers),
            doing,
            lambda context: (has_changed(), self.summarise(context)),
        )
        seconds = round(time.monotonic() - started, 2)
        if stop := attempt.stop:
            return Replay("stopped", stop.reason, cells, seconds, _OFFERS.get(stop.cause, ""))
        assert attempt.seen is not None
        changes_batch, seen = attempt.seen
        reason = (
            _CHANGES_BATCH if changes_batch else self._why_it_does_not_count(plan, attempt, seen)
        )
        if not reason:
            finding, reason = self._certain_part(plan, attempt, seen)
        if not reason and step and step.prepares_batch and finding.incomplete:
            reason = "it found nothing in the batch's preparation"
        if reason:
            return Replay("not-reproduced", reason, cells, seconds)
        self._accept(plan, seen, finding)
        return Replay("reproduced", step.description if step else "", cells, seconds)

    def _why_it_does_not_count(self, plan: Plan, attempt: Attempt[Any], seen: RunSummary) -> str:
        if reason := disagreement(self.first, seen):
            return reason
        if isinstance(plan, StepPlan):
            is_repeated = plan.prepare is not nothing and attempt.has_same_results
        else:
            is_repeated = isinstance(plan, CellPlan) and plan.closed
        is_same = is_repeated or same_values(self.first.needs, seen.needs)
        if self.first.needs.same_values_matter and not is_same:
            return "it met a NaN too, but on other numbers"
        return ""

    def _certain_part(
        self, plan: Plan, attempt: Attempt[Any], seen: RunSummary
    ) -> tuple[Finding, str]:
        """The replay's finding, without an origin that the failed run need not have passed. If that
        holds for its culprit, also the reason why it does not count."""
        first, finding = self.first, seen.findings[0]
        is_same = first.needs.values is None or same_values(first.needs, seen.needs)
        if isinstance(plan, CellPlan) and plan.closed and is_same and not attempt.read_files:
            return finding, ""
        if isinstance(plan, StepPlan):
            scopes = self.planner.scopes_of_step(plan.step, attempt.reachable)
        else:
            scopes = self.planner.scopes(plan.numbers, {unit for unit, _ in attempt.ran})
        was_recorded = first.findings[0].evidence == "recorded" and first.findings[0].culprit
        for site in (finding.origin,) if was_recorded else (finding.culprit, finding.origin):
            others = doubts(site, first, seen, scopes, attempt.ran, self.planner.sources)
            if site is None or others is None:
                continue
            fork = f"line {site.user_frame.line} did it this time, but {_ANOTHER_WAY}"
            if site is finding.culprit and not was_recorded:
                suspects = dataclasses.replace(self.findings[0], suspects=(site, *others[:4]))
                self.findings = (suspects, *self.findings[1:])
                return finding, fork
            unknown = f"The first marked line is not certain: {fork}."
            finding = dataclasses.replace(finding, origin=None, unknown=unknown, incomplete=True)
        return finding, ""

    def _accept(self, plan: Plan, seen: RunSummary, finding: Finding) -> None:
        """Take the replay's word on the fault that it was run for, and on nothing else."""
        self.planner.variables |= seen.needs.variables
        self.iteration = seen.failure.iteration if seen.failure else ""
        self.reached = self.reached or seen.reached
        is_step, known = isinstance(plan, StepPlan), self.findings[0]
        marks_more = finding.culprit or len(finding.labels) > len(known.labels)
        adds_nothing = is_step and self.first.error is None and not marks_more
        if _known_sites(finding) >= _known_sites(known) and not adds_nothing:
            own = (dataclasses.replace(finding, history=known.history), *seen.findings[1:])
            rest = (other for other in self.findings if other.kind != known.kind)
            self.findings = (*(one for one in own if one.kind == known.kind), *rest)
        if isinstance(plan, StepPlan) and seen.findings[0].culprit:
            self.met_by_step = (None if plan.step.prepares_batch else self.met_by_step) or plan
        elif isinstance(plan, CellPlan) and seen.findings[0].culprit:
            self.met_by_cells.append(plan)


def _known_sites(finding: Finding) -> tuple[bool, bool]:
    return finding.culprit is not None, finding.origin is not None
