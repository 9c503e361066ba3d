"""Replays the failing step, and then more and more code, until a run explains the failure."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from ..patches import nothing
from ..record.context import RunContext
from ..render.words import cells_text
from ..report import Finding, Replay
from .agreement import RunSummary, disagreement, doubts, same_values
from .guard import effects
from .planning import Planner
from .running import Plan
from .step_inputs import watch_for_changes
from .transaction import Replayer

_WORTH_AN_ORIGIN = 1.0
"""Once the culprit is known, cells that ran longer than this many seconds are not replayed."""
_ANOTHER_WAY = "the failed run may have gone another way"
_CHANGES_BATCH = "the step changes its own inputs, so it could not start from the same numbers"
_NOT_PYTHON = "the cell is not plain Python. Use %%autograd_check instead"
_OFFERS = {
    "obstacle": "go ahead all the same",
    "time": "run it to the end",
    "size": "save them all and run it",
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
        self.step: Plan | None = None
        """The step that met the fault again, on which fixes can be tried."""
        self.cells: list[Plan] = []
        """The whole cells that did, the fewest first."""
        self.reached: Mapping[int, bool] = {}
        """See `Ledger.reached`."""
        self.iteration = ""
        """The loop counts at which the accepted replay failed."""

    def run(self, steps: Iterable[Plan], recorded: bool, only_steps: bool = False) -> Replay:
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
            if has_culprit and plan.step and not plan.step.prepares_batch:
                continue
            result = self._replay(plan)
            if result.status == "reproduced":
                success = result
            else:
                (of_steps if plan.step else of_cells).append(result)
            if not self.budget.covers(0) or (success and not self.findings[0].incomplete):
                break
        setbacks = of_cells + of_steps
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
        return bool(self.step and self.step.step and self.step.step.unit.library)

    def _plans(self, steps: Iterable[Plan], recorded: bool) -> Iterator[Plan]:
        """A graph that was built across cells needs those cells, so they come first."""
        planner = self.planner
        plans = planner.plans() if planner.cells[-1].unit.tree else ()
        cells = (plan for plan in plans if len(plan.cells) > 1 or not recorded)
        return itertools.chain(*((cells, steps) if planner.is_built_earlier() else (steps, cells)))

    def _replay(self, plan: Plan) -> Replay:
        first, sources = self.first, self.planner.sources
        cells = plan.numbers or tuple(cell.number for cell in self.planner.cells[-1:])
        if not self.budget.covers(plan.seconds):
            estimate = f"about {max(plan.seconds, 1):.0f} s"
            offer = "run it and try the fixes"
            excuse = f"it would take {estimate}, more than the time budget"
            return Replay("skipped", excuse, cells, offer=offer)
        started = time.monotonic()
        doing = f"Replaying {plan.step.description if plan.step else cells_text(plan.numbers)}"
        has_changed = watch_for_changes(plan.step.batch if plan.step else [])
        attempt = self.replayer.attempt_as_asked(
            plan, doing, lambda context: (has_changed(), self.summarise(context))
        )
        seconds = round(time.monotonic() - started, 2)
        if stop := attempt.stop:
            return Replay("stopped", stop.reason, cells, seconds, _OFFERS.get(stop.cause, ""))
        assert attempt.seen is not None
        changes_batch, seen = attempt.seen
        if changes_batch:
            return Replay("not-reproduced", _CHANGES_BATCH, cells, seconds)
        if reason := disagreement(first, seen):
            return Replay("not-reproduced", reason, cells, seconds)
        findings, same = list(seen.findings), same_values(first.needs, seen.needs)
        is_exact = plan.closed and not attempt.read_files and (same or first.needs.values is None)
        is_repeated = plan.prepare is not nothing and attempt.has_same_results
        if first.needs.same_values_matter and not (same or plan.closed or is_repeated):
            return Replay(
                "not-reproduced", "it met a NaN too, but on other numbers", cells, seconds
            )
        if plan.step is not None:
            scopes = self.planner.scopes_of_step(plan.step, attempt.reachable)
        else:
            scopes = [] if is_exact else self.planner.scopes(cells, {u for u, _ in attempt.ran})
        seen_already = first.findings[0].evidence == "recorded" and first.findings[0].culprit
        if not is_exact:
            for role in ("origin",) if seen_already else ("culprit", "origin"):
                site = getattr(findings[0], role)
                if (others := doubts(site, first, seen, scopes, attempt.ran, sources)) is None:
                    continue
                fork = f"line {site.user_frame.line} did it this time, but {_ANOTHER_WAY}"
                if role == "culprit":
                    suspects = dataclasses.replace(self.findings[0], suspects=(site, *others[:4]))
                    self.findings = (suspects, *self.findings[1:])
                    return Replay("not-reproduced", fork, cells, seconds)
                unknown = f"The first marked line is not certain: {fork}."
                findings[0] = dataclasses.replace(
                    findings[0], origin=None, unknown=unknown, incomplete=True
                )
        if plan.step and plan.step.prepares_batch and findings[0].incomplete:
            return Replay("not-reproduced", "it found nothing in the batch's preparation", cells)
        first.needs.variables |= seen.needs.variables
        self.iteration = seen.failure.iteration if seen.failure else ""
        # Take the replay's word on the fault that it was run for, and on nothing else.
        adds_nothing = plan.step and first.error is None and findings[0].culprit is None
        if _known_sites(findings[0]) >= _known_sites(self.findings[0]) and not adds_nothing:
            kind = self.findings[0].kind
            findings[0] = dataclasses.replace(findings[0], history=self.findings[0].history)
            rest = (finding for finding in self.findings if finding.kind != kind)
            self.findings = (*(finding for finding in findings if finding.kind == kind), *rest)
        if plan.step and seen.findings[0].culprit:
            earlier = None if plan.step.prepares_batch else self.step
            self.step = earlier or plan
        if seen.findings[0].culprit and not plan.step:
            self.cells.append(plan)
        self.reached = self.reached or seen.reached
        return Replay("reproduced", plan.step.description if plan.step else "", cells, seconds)


def _known_sites(finding: Finding) -> tuple[bool, bool]:
    return finding.culprit is not None, finding.origin is not None
