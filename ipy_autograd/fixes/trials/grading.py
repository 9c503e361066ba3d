"""Compares the trial of a candidate with a run of the code as written, and words its grade."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from ...code.source import unit_name
from ...objects import look_up_path
from ...replay.plans import Plan, StepPlan
from ...replay.transaction import Ending
from ...report import Finding, Fix
from ...torchapi import internals
from ..edits.editing import Candidate
from . import reference
from .checksums import Checksum, checksum
from .reference import Meaning
from .runner import Runner, TrialRun


class Grader:
    """Grades the candidates of one finding."""

    def __init__(self, runner: Runner, finding: Finding, meaning: Meaning | None) -> None:
        self._runner, self._finding, self._meaning = runner, finding, meaning
        self._references: dict[object, list[TrialRun | None]] = {}

    def reference(self, plan: Plan, index: int = 0) -> TrialRun | None:
        """A run of the code as written. A second one shows how much two runs differ by chance."""
        if (meaning := self._meaning) is None:
            return None
        step = plan.step if isinstance(plan, StepPlan) else None
        runs = self._references.setdefault((step.frame, step.goes_on) if step else plan.numbers, [])
        if index >= len(runs):
            setup = functools.partial(reference.as_written, meaning, self._finding.situation)
            observers = (lambda: [reference.KeepGraph()]) if meaning.keep_graph else tuple
            runs.append(self._runner.run(plan, setup, observers, diagnose=False))
        return runs[index]

    def grade(self, candidate: Candidate, plan: Plan, run: TrialRun) -> Fix | None:
        """`plan` is the trial's, without the edit. None for a candidate that must not be shown."""
        wanted, differences, starves = self.reference(plan), None, False
        if wanted and not wanted.failed and _place(wanted.ended) == _place(run.ended):
            unchanged = functools.partial(_checksum_of, self._variables(plan))
            differences = run.outcome.differences(wanted.outcome, unchanged)
            if differences and (again := self.reference(plan, 1)):
                noise = again.outcome.noise(wanted.outcome)
                differences = run.outcome.differences(wanted.outcome, unchanged, noise)
            if wanted.outcome.learning - run.outcome.learning:
                return None  # a weight that is meant to learn has lost its gradient
            starves = run.outcome.lacks_gradients_of(wanted.outcome)
        where = self._where(plan, run)
        has_gradients = bool(run.outcome.passes)
        if differences == [] and candidate.is_compared and (has_gradients or not run.ended):
            what = "values and gradients" if has_gradients else "values"
            trial = f"{where}, its {what} equal those of the code as written."
            trial += "" if has_gradients else " No backward pass followed."
            return Fix(candidate.title, "same-result", candidate.edits(), trial=trial)
        if candidate.redirects and differences != [] and (starves or not candidate.open_intent):
            return None
        note = f"It changes the maths: {candidate.maths}." if candidate.maths else ""
        trial = f"{where}, it ran without the fault."
        if differences:
            more = f" and {len(differences) - 2} more" if len(differences) > 2 else ""
            changes = f"This changes {', '.join(differences[:2])}{more}."
            note, trial = (note, f"{trial} {changes}") if note else (changes, trial)
        elif differences == []:
            note = ""
            trial += " Its values equal those of the code as written, as far as they were compared."
        elif not note and self._meaning and not wanted:
            trial += " No gradient was compared."
        elif not note:
            trial += " The code as written gives no result to compare it with."
        return Fix(candidate.title, "runs", candidate.edits(), note, trial=trial)

    def _variables(self, plan: Plan) -> Mapping[str, object]:
        return plan.step.frame.scope if isinstance(plan, StepPlan) else self._runner.live.namespace

    def _where(self, plan: Plan, run: TrialRun) -> str:
        """The start of a sentence on how far the trial went."""
        text = f"On {plan.step.description}" if isinstance(plan, StepPlan) else "In its trial"
        if self._runner.planner.needs.compiled:
            text += ", without compilation"
        if (frame := run.ended and run.ended.frame) and frame.cell != 0:
            text += f", up to line {frame.line} of {unit_name(frame)}"
        return text


def _checksum_of(variables: Mapping[str, object], path: str) -> Checksum | None:
    with internals.unobserved():
        value = look_up_path(path, variables)
        return checksum(value) if internals.is_tensor(value) else None


def _place(ending: Ending | None) -> object:
    return ending and (ending.action, ending.frame and ending.frame.source.strip())
