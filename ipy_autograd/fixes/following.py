"""Follows a fix as the user will: runs its steps from the session as the error left it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ..objects import has_history
from ..replay.progress import FailurePoint
from ..report import Finding, Fix
from ..torchapi import internals
from .leftovers import Leftovers, zeroing
from .policy import FixPolicy
from .runner import Cells, Run, Runner, Script
from .steps import Route, Router

_NEW_MODEL = "The steps build the model anew, as the failed run did: its training is lost."
_TRAINERS = {
    ("lightning", ".fit("): "Lightning starts the run again with a new optimizer, whose state is "
    "lost unless you give `fit` a `ckpt_path`.",
    ("transformers", "rainer.train("): "The Trainer starts the run and its schedule again, "
    "unless you give `train` a checkpoint to resume from.",
}


class Follower:
    """Finds the steps that work, for the fixes of one finding."""

    def __init__(
        self,
        finding: Finding,
        policy: FixPolicy,
        runner: Runner,
        replayed: Cells,
        faults_of: Callable[[Run], list[Finding]],
    ) -> None:
        self.finding, self.policy, self.runner = finding, policy, runner
        self.replayed, self.faults_of = replayed, faults_of

    def follow(
        self, router: Router, point: FailurePoint | None, fresh: Run | None
    ) -> tuple[Route | None, Run | None]:
        """The first route that works, and its run. Without one, the first run that failed, or
        None if the trials were cut short. `fresh` is the edit's run from a fresh start."""
        with internals.unobserved():
            routes = list(router.routes(self.replayed))
        failure = None
        for route in routes:
            run, seen = self._run(route, router, point)
            if run is None:
                return None, None
            if self._works(run, seen, router, point, fresh):
                by_hand = self.policy.leaves_gradients and not seen.has_stepped
                if stale := seen.added_to if by_hand else seen.stale:
                    route = route.zeroing(zeroing(self.runner.live, stale))
                    run, seen = self._run(route, router, point)
                    if run is None or not self._works(run, seen, router, point, fresh):
                        return None, run
                if fresh is None:
                    run = self.runner.look_ahead(_script(route, router, point), run)
                    if run.failed:
                        return None, run
                has_trained = point is None or (point.passes or 0) > 1
                if seen.trains_new_weights and has_trained and not route.rebuilds:
                    route = dataclasses.replace(route, loses=f"{route.loses} {_NEW_MODEL}".strip())
                return route, run
            failure = failure or run
            if fresh is None and self.faults_of(run) and router.candidate.new_lines & run.lines:
                break  # the edit has run, so it is the edit that falls short
        return None, failure

    def _run(
        self, route: Route, router: Router, point: FailurePoint | None
    ) -> tuple[Run | None, Leftovers]:
        seen = Leftovers(self.runner.live)
        return self.runner.run(_script(route, router, point), seen.watching), seen

    def _works(
        self,
        run: Run,
        seen: Leftovers,
        router: Router,
        point: FailurePoint | None,
        fresh: Run | None,
    ) -> bool:
        if run.failed or self.faults_of(run) or seen.old_graph:
            return False
        raised = run.ended.action if run.ended and run.ended.raised else None
        if raised and fresh is not None and raised != (fresh.ended and fresh.ended.action):
            return False
        if run.ended and point and point.in_backward and run.outcome.count < (point.passes or 0):
            return False  # it took another way, and ended before the pass that had failed
        edited = router.candidate.new_lines
        edited = edited & fresh.lines if fresh else edited
        return not (edited and run.lines) or bool(edited & run.lines)

    def likeliest(self, router: Router) -> Route:
        """For a fix that is not tried."""
        route, live = next(router.routes(self.replayed)), self.runner.live
        needed = self.finding.site("needed")
        if not (self.policy.leaves_gradients and needed) or any(f.library for f in needed.frames):
            return route
        sources = self.runner.planner.sources
        above = (sources.unit_of(f).line(n) for f in needed.frames for n in range(1, f.line))
        if any("zero_grad" in line or ".grad = " in line for line in above):
            return route
        reads = {name for statement in router.last for name in statement.usage.reads}
        tensors = (held for name in reads for held in live.under(name))
        stale = {
            held.path
            for held in tensors
            if internals.is_tensor(tensor := held.value)
            if tensor.requires_grad and not has_history(tensor) and tensor.grad is not None
        }
        lines = zeroing(live, stale)
        return route.zeroing(lines) if lines else route

    def with_steps(self, fix: Fix, route: Route) -> Fix:
        loses = f"{route.loses} {self._trainer_note(route)}".strip()
        return dataclasses.replace(fix, steps=route.steps, loses=loses)

    def _trainer_note(self, route: Route) -> str:
        frames = (frame for label in self.finding.labels for frame in label.site.frames)
        packages = {frame.package.removeprefix("pytorch_") for frame in frames}
        code = route.pieces[-1].source if route.pieces else ""
        for (package, call), note in _TRAINERS.items():
            if call in code and package in packages:
                return note
        return ""


def _script(route: Route, router: Router, point: FailurePoint | None) -> Script:
    return Script([piece.as_cell() for piece in route.pieces], router.files, point)
