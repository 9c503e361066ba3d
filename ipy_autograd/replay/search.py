"""Replays plan after plan until one explains the failure."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator

from ..record.context import RunContext
from ..report import Finding, Replay
from . import shortcuts
from .agreement import RunSummary, disagreement, doubts, same_values
from .guard import effects
from .planning import RUNS_PER_TRIAL, Planner
from .running import Plan
from .transaction import Attempt, Replayer

_SLOW = 1.0
"""Seconds of cell beyond which the last iteration is tried before the whole."""
_ANOTHER_WAY = "the failed run may have gone another way"
_OFFERS = {
    "obstacle": "go ahead all the same",
    "time": "run it to the end",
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
        self.iteration = ""
        """The loop counts at which the accepted replay failed."""

    def run(self, error: BaseException | None, recorded: bool) -> Replay:
        """`error` gives the failed frames, if they are still about."""
        reason = effects.obstacle()
        if reason is None and self.planner.cells[-1].unit.tree is None:
            reason = "the cell is not plain Python"
        if reason is not None:
            return Replay("skipped", f"{reason}. Use %%autograd_check instead")
        if thread := effects.busy_thread():
            risk = f"thread {thread!r} is running your code, and a rollback could undo its work"
            if self.budget.announce is None:
                return Replay("skipped", risk, offer="run it all the same")
            self.budget.announce(risk)
        success, setbacks = None, []
        for plan in self._plans(error, recorded):
            if plan.piece and success:
                continue
            result = self._replay(plan)
            last_try = not self.budget.covers(0)
            if result.status == "reproduced":
                success = result
            elif plan.piece is None or last_try:  # a shortcut that fails is not worth a word
                setbacks.append(result)
            if last_try or (success and not self.findings[0].incomplete):
                break
        offer = next((setback.offer for setback in setbacks if setback.offer), "")
        if success:
            return dataclasses.replace(success, offer=offer if self.findings[0].incomplete else "")
        if not setbacks:
            return Replay("skipped", "no earlier cell is known")
        return dataclasses.replace(setbacks[-1 if self.budget.interrupted else 0], offer=offer)

    def _plans(self, error: BaseException | None, recorded: bool) -> Iterator[Plan]:
        whole = (plan for plan in self.planner.plans() if len(plan.cells) > 1 or not recorded)
        pieces = shortcuts.plans(error, self.replayer.workspace) if error and not recorded else ()
        is_slow = self.planner.cells[-1].seconds > _SLOW
        return itertools.chain(pieces, whole) if is_slow else itertools.chain(whole, pieces)

    def _attempt(self, plan: Plan) -> Attempt[RunSummary]:
        """If the user has asked, go ahead with each obstacle, and say so."""
        doing = f"Replaying {plan.description or 'cell ' + ', '.join(map(str, plan.numbers))}"
        allowed: set[object] = set()
        while True:
            attempt = self.replayer.attempt(plan, doing, self.summarise, allowed=allowed)
            stop, announce = attempt.stop, self.budget.announce
            if stop is None or stop.obstacle is None or announce is None or plan.piece:
                return attempt
            announce(f"this replay will {stop.action}")
            self.replayer.harm[f"It did {stop.action}."] = None
            allowed.add(stop.obstacle)

    def _replay(self, plan: Plan) -> Replay:
        cells, first, sources = plan.numbers, self.first, self.planner.sources
        if not self.budget.covers(plan.seconds):
            estimate = f"about {max(plan.seconds, 1):.0f} s"
            trials = self.planner.from_scratch(cells, None).seconds * RUNS_PER_TRIAL
            offer = f"run it and try the fixes, for about {max(plan.seconds + trials, 1):.0f} s"
            excuse = f"it would take {estimate}, more than the time budget"
            return Replay("skipped", excuse, cells, offer=offer)
        started = time.monotonic()
        attempt = self._attempt(plan)
        seconds, seen = round(time.monotonic() - started, 2), attempt.seen
        if stop := attempt.stop:
            return Replay("stopped", stop.reason, cells, seconds, _OFFERS.get(stop.cause, ""))
        assert seen is not None
        if reason := disagreement(first, seen):
            return Replay("not-reproduced", reason, cells, seconds)
        findings, same = list(seen.findings), same_values(first.hints, seen.hints)
        is_exact = plan.closed and not attempt.read_files and (same or first.hints.values is None)
        if first.hints.needs_same_values and not (same or plan.closed):
            return Replay(
                "not-reproduced", "it met a NaN too, but on other numbers", cells, seconds
            )
        scopes = [] if is_exact else self.planner.scopes(plan.numbers, {u for u, _ in attempt.ran})
        for role in () if is_exact else ("culprit", "origin"):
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
        first.hints.variables |= seen.hints.variables
        self.iteration = seen.failure.iteration if seen.failure else ""
        # Take the replay's word on the fault that it was run for, and on nothing else.
        if _known_sites(findings[0]) >= _known_sites(self.findings[0]):
            kind = self.findings[0].kind
            rest = (finding for finding in self.findings if finding.kind != kind)
            self.findings = (*(finding for finding in findings if finding.kind == kind), *rest)
        return Replay("reproduced", plan.description, cells, seconds)


def _known_sites(finding: Finding) -> tuple[bool, bool]:
    return finding.culprit is not None, finding.origin is not None
