"""Follows a fix as the user will: runs its steps from the session as the error left it."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import re
from collections.abc import Callable

from ..code import syntax
from ..code.index import effects_of, scope_at
from ..libraries import huggingface, pytorch_lightning
from ..objects import has_history
from ..render.words import listed
from ..replay.progress import FailurePoint
from ..replay.running import Plan
from ..report import Finding, Fix
from ..torchapi import internals
from .policy import FixPolicy
from .runner import Cells, Runner, TrialRun
from .session_changes import SessionChanges, zeroing
from .steps import Procedure, ProcedureWriter

_NEW_MODEL = "The steps build the model again, as the failed run did, so its training is lost."
_MEASURED_PASSES = 2
"""After a trial on the training step, the steps are measured for this many backward passes."""
_TRAINERS = {
    **dict.fromkeys(
        pytorch_lightning.PACKAGES, (pytorch_lightning.TRAINS, pytorch_lightning.TRAINER_RESTARTS)
    ),
    "transformers": (huggingface.TRAINS, huggingface.TRAINER_RESTARTS),
}
"""By package, the method that trains, and what calling it a second time loses."""


class Follower:
    """Finds the steps that work, for the fixes of one finding."""

    def __init__(
        self,
        finding: Finding,
        policy: FixPolicy,
        runner: Runner,
        replayed: Cells,
        faults_of: Callable[[TrialRun], list[Finding]],
    ) -> None:
        self.finding, self.policy, self.runner = finding, policy, runner
        self.replayed, self.faults_of = replayed, faults_of
        self.is_brief = False
        """The edit has been tried on the training step, so the steps need only be seen to start."""

    def follow(
        self,
        writer: ProcedureWriter,
        point: FailurePoint | None,
        fresh: TrialRun | None,
        is_same: bool = False,
    ) -> tuple[Procedure | None, TrialRun | None]:
        """The first procedure that works, and its run. Without one, the first run that failed, or
        None if the trials were cut short.

        `fresh` is the run in which the edit has passed already. `is_same` says that the fix is
        said to change no result.
        """
        with internals.unobserved():
            procedures = list(writer.procedures(self.replayed))
        failure = None
        for procedure in procedures:
            run, seen = self._run(procedure, writer, point)
            if run is None:
                return None, None
            if self._works(run, seen, writer, point, fresh):
                by_hand = self.policy.leaves_gradients and not seen.has_stepped
                if stale := seen.added_to if by_hand else seen.stale:
                    procedure = procedure.zeroing(zeroing(self.runner.live, stale))
                    run, seen = self._run(procedure, writer, point)
                    if run is None or not self._works(run, seen, writer, point, fresh):
                        return None, run
                if fresh is None:
                    run = self.runner.look_ahead(self._plan(procedure, writer, point), run)
                    if run.failed:
                        return None, run
                if measured := self._with_losses(procedure, writer, seen, point, is_same):
                    return measured, run
            failure = failure or run
            if fresh is None and self.faults_of(run) and writer.candidate.new_lines & run.lines:
                break  # the edit has run, so it is the edit that falls short
        return None, failure

    def _with_losses(
        self,
        procedure: Procedure,
        writer: ProcedureWriter,
        seen: SessionChanges,
        point: FailurePoint | None,
        is_same: bool,
    ) -> Procedure | None:
        """The procedure, with all that it was seen to change. None if that is more than a fix may."""
        live = self.runner.live
        older = {name for s in writer.earlier for name in s.binds} - {
            n for s in writer.last for n in s.binds
        }
        keeps_training = any(map(live.is_trained, set(live.roots) - set(procedure.rebuilds)))
        data = seen.replaced_data - procedure.recomputes
        if not keeps_training:
            data &= older  # running a cell again gives its own variables new values, as ever
        is_comparable = is_same and not (seen.has_drawn or live.optimizers)
        if seen.strands_schedule or (
            is_comparable and seen.other_results & older - procedure.recomputes
        ):
            return None
        if data & older and keeps_training and not procedure.rebuilds:
            return None
        if data:
            procedure = procedure.losing(f"They give {listed(sorted(data))} new values.")
        if seen.emptied:
            procedure = procedure.losing(
                f"They drop the entries of {listed(sorted(seen.emptied))}."
            )
        has_trained = point is None or (point.passes or 0) > 1
        if seen.trains_new_weights and has_trained and not procedure.rebuilds:
            procedure = procedure.losing(_NEW_MODEL)
        return dataclasses.replace(procedure, loses=re.sub("^They", "The steps", procedure.loses))

    def _run(
        self, procedure: Procedure, writer: ProcedureWriter, point: FailurePoint | None
    ) -> tuple[TrialRun | None, SessionChanges]:
        with contextlib.closing(SessionChanges(self.runner.live)) as seen:
            return self.runner.run(self._plan(procedure, writer, point), observers=[seen]), seen

    def _plan(
        self, procedure: Procedure, writer: ProcedureWriter, point: FailurePoint | None
    ) -> Plan:
        pieces = list(procedure.pieces)
        if not self.is_brief:
            return Plan([piece.as_cell() for piece in pieces], files=writer.files, point=point)
        if procedure.unreached:  # no run has shown that these lines are safe
            source = "\n".join(pieces[-1].source.split("\n")[: -procedure.unreached])
            pieces[-1] = dataclasses.replace(pieces[-1], source=source)
        cells = [piece.as_cell() for piece in pieces]
        return Plan(cells, files=writer.files, horizon=_MEASURED_PASSES)

    def _works(
        self,
        run: TrialRun,
        seen: SessionChanges,
        writer: ProcedureWriter,
        point: FailurePoint | None,
        fresh: TrialRun | None,
    ) -> bool:
        if run.failed or self.faults_of(run) or seen.old_graph:
            return False
        raised = run.ended.action if run.ended and run.ended.raised else None
        if raised and fresh is not None and raised != (fresh.ended and fresh.ended.action):
            return False
        if run.ended and point and point.in_backward and run.outcome.count < (point.passes or 0):
            return False  # it took another way, and ended before the pass that had failed
        edited = writer.candidate.new_lines
        edited = edited & fresh.lines if fresh else edited
        return self.is_brief or not (edited and run.lines) or bool(edited & run.lines)

    def likeliest(self, writer: ProcedureWriter) -> Procedure:
        """For a fix that is not tried."""
        procedure, live = next(writer.procedures(self.replayed)), self.runner.live
        needed = self.finding.site("needed")
        if not (self.policy.leaves_gradients and needed) or any(f.library for f in needed.frames):
            return procedure
        sources = self.runner.planner.sources
        for frame in needed.frames:
            earlier = (
                n
                for n in scope_at(sources.unit_of(frame), frame.line).nodes
                if getattr(n, "lineno", frame.line) < frame.line
            )
            if any(map(_clears_gradients, earlier)):
                return procedure
        reads = {name for statement in writer.last for name in statement.usage.reads}
        tensors = (held for name in reads for held in live.under(name))
        stale = {
            held.path
            for held in tensors
            if internals.is_tensor(tensor := held.value)
            if tensor.requires_grad and not has_history(tensor) and tensor.grad is not None
        }
        lines = zeroing(live, stale)
        return procedure.zeroing(lines) if lines else procedure

    def with_steps(self, fix: Fix, procedure: Procedure) -> Fix:
        loses = f"{procedure.loses} {self._trainer_note(procedure)}".strip()
        return dataclasses.replace(fix, steps=procedure.steps, loses=loses)

    def _trainer_note(self, procedure: Procedure) -> str:
        frames = (frame for label in self.finding.labels for frame in label.site.frames)
        tree = procedure.pieces[-1].as_cell().unit.tree if procedure.pieces else None
        calls = {
            call
            for statement in (tree.body if tree else ())
            for call in effects_of(statement).calls
        }
        notes = (_TRAINERS.get(frame.package, ("", "")) for frame in frames)
        return next((note for method, note in notes if method in calls), "")


def _clears_gradients(node: ast.AST) -> bool:
    is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return syntax.callee(node) == "zero_grad" or (is_stored and getattr(node, "attr", "") == "grad")
