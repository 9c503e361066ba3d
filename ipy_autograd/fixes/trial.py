"""Tries candidates, and grades each by what happened."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..evidence.scene import Scene
from ..report import Finding, Fix
from ..source import Sources, Unit
from . import reference
from .editing import Candidate, Desk
from .outcome import Outcome

Cells = tuple[int, ...]
_MAX_SHOWN = 3
_MAX_TRIALS = 24
_MAX_EDITS = 6
_CUT_PATHS = ("no-grad-path", "unused-input")


@dataclass
class Bench:
    """What trials need from the conductor."""

    sources: Sources
    cells: list[Unit]
    plan: Callable[[set[int]], Cells | None]
    """The cells to run for edits to these ones; None if there is no time or no way."""
    run: Callable[[Cells, dict[int, Unit], Any, Any], Any]
    """Runs cells, with edits, in a transaction. None if the run was stopped."""
    diagnose: Callable[[Scene], tuple[Finding, ...]]
    dependents: Callable[[set[int], Cells], Cells]
    models_made_by: Callable[[Cells], tuple[str, ...]]
    outlives: Callable[[str, Cells], bool]
    """Whether the variable that a line of code starts with keeps its value as these cells start."""


@dataclass
class _Run:
    failed: bool
    findings: tuple[Finding, ...]
    outcome: Outcome


class Trials:
    """The trials for one finding."""

    def __init__(
        self,
        finding: Finding,
        others: tuple[Finding, ...],
        bench: Bench,
        propose: Callable[[Finding, Desk], Iterator[Candidate]],
    ) -> None:
        self.finding = finding
        self.bench = bench
        self.propose = propose
        self._independent = {_identity(other) for other in others}
        self._references: dict[Cells, Outcome | None] = {}
        self._reproduces: dict[Cells, bool] = {}
        self._count = 0

    def fixes(self) -> tuple[Fix, ...]:
        found: list[Fix] = []
        for candidate in self.propose(self.finding, Desk(self.bench.sources, self.bench.cells)):
            grades = [fix.grade for fix in found]
            if len(grades) - grades.count("untried") >= _MAX_SHOWN and "same-result" in grades:
                break
            if grades.count("same-result") >= 2:
                break
            fix = self._judge(candidate)
            if fix is not None and not any(_adds_nothing(fix, other) for other in found):
                found.append(fix)
        order = ("same-result", "runs", "untried")
        found.sort(key=lambda fix: order.index(fix.grade))
        tried = [fix for fix in found if fix.grade != "untried"][:_MAX_SHOWN]
        in_files = [fix for fix in found if any(edit.cell is None for edit in fix.edits)]
        return tuple([*tried, *in_files[:1]] if tried else found[:2])

    def _run(self, cells: Cells, edits: dict[int, Unit], as_written: bool = False) -> _Run | None:
        outcome = Outcome()

        @contextlib.contextmanager
        def setup() -> Iterator[None]:
            meaning = reference.as_written(self.finding.kind, self.finding.situation)
            with meaning if as_written else contextlib.nullcontext(), outcome.collecting():
                yield

        def observe(scene: Scene) -> _Run:
            if scene.error is None:
                outcome.note_variables(scene)
            findings = () if as_written else self.bench.diagnose(scene)
            return _Run(scene.error is not None, findings, outcome)

        return self.bench.run(cells, edits, observe, setup)

    def _judge(
        self, candidate: Candidate, depth: int = 1, faults: tuple[Any, ...] = ()
    ) -> Fix | None:
        """The graded fix, or None for a candidate that must not be shown."""
        if files := [os.path.basename(old.file) for old, _ in candidate.units if old.file]:
            return self._untried(candidate, f"Make this edit in {' and '.join(files)} yourself.")
        edits = {old.cell or 0: new for old, new in candidate.units}
        cells = self.bench.plan(set(edits)) if self._count < _MAX_TRIALS else None
        if cells is None or not self._shows_fault(cells):
            return self._untried(candidate, "") if depth == 1 else None
        self._count += 1
        run = self._run(cells, edits)
        if run is None:
            return self._untried(candidate, "") if depth == 1 else None
        left = [f for f in run.findings if run.failed or _identity(f) not in self._independent]
        if not left:
            return None if run.failed else self._grade(candidate, cells, run.outcome)
        faults = faults or (_identity(self.finding),)
        if depth >= _MAX_EDITS or not left[0].culprit or _seen_before(left[0], faults, candidate):
            return None
        if left[0].kind in _CUT_PATHS and self.finding.kind not in _CUT_PATHS:
            return None  # the edit itself has cut the graph
        desk = Desk(
            self.bench.sources, [edits.get(unit.cell or 0, unit) for unit in self.bench.cells]
        )
        for following in itertools.islice(self.propose(left[0], desk), 3):
            fix = self._judge(candidate.then(following), depth + 1, (*faults, _identity(left[0])))
            if fix is not None and fix.grade != "untried":
                return fix
        return None

    def _shows_fault(self, cells: Cells) -> bool:
        """A trial proves nothing unless the same cells, unedited, meet the fault."""
        if cells not in self._reproduces:
            run = self._run(cells, {})
            found = {_identity(finding) for finding in run.findings} if run else set()
            self._reproduces[cells] = _identity(self.finding) in found
        return self._reproduces[cells]

    def _grade(self, candidate: Candidate, cells: Cells, outcome: Outcome) -> Fix | None:
        if cells not in self._references:
            has_meaning = self.finding.kind in reference.MEANINGFUL
            run = self._run(cells, {}, as_written=True) if has_meaning else None
            self._references[cells] = run.outcome if run and not run.failed else None
        wanted = self._references[cells]
        differences = outcome.differences(wanted) if wanted else None
        if differences == []:
            note = "Its values and gradients equal those of the code as written."
            return self._fix(candidate, "same-result", note, cells)
        starves = wanted is not None and outcome.lacks_gradients_of(wanted)
        if candidate.redirects and (starves or not candidate.open_intent):
            return None
        note = f"It changes the maths: {candidate.maths}." if candidate.maths else ""
        if differences:
            more = f" and {len(differences) - 2} more" if len(differences) > 2 else ""
            note += f" This changes {', '.join(differences[:2])}{more}."
        elif not note:
            note = "The code as written gives no result to compare it with."
        return self._fix(candidate, "runs", note.strip(), cells)

    def _untried(self, candidate: Candidate, note: str) -> Fix | None:
        if candidate.guess or (candidate.redirects and not candidate.open_intent):
            return None  # only a trial could tell whether it helps, or loses a write
        maths = f"It may change the maths: {candidate.maths}." if candidate.maths else ""
        every = tuple(unit.cell or 0 for unit in self.bench.cells)
        return self._fix(candidate, "untried", f"{note} {maths}".strip(), every)

    def _fix(self, candidate: Candidate, grade: str, note: str, cells: Cells) -> Fix:
        edited = {old.cell for old, _ in candidate.units if old.cell is not None}
        rerun = self.bench.dependents(edited, cells) if self.bench.cells else ()
        if grade != "untried" and not self._works_from_here(candidate, rerun, cells):
            rerun = cells
        return Fix(
            candidate.title,
            grade,
            candidate.edits(),
            note,
            rerun,
            zero_grad=self.finding.kind in _STOP_IN_BACKWARD,
            remakes=self.bench.models_made_by(rerun),
            reset="\n".join(line for line in candidate.reset if self.bench.outlives(line, rerun)),
        )

    def _works_from_here(self, candidate: Candidate, rerun: Cells, tried: Cells) -> bool:
        """The trial began from scratch, but the user begins from what the failed run left."""
        if set(rerun) >= set(tried) or candidate.reset:
            return True
        run = self._run(rerun, {old.cell or 0: new for old, new in candidate.units})
        return run is None or not run.failed


_STOP_IN_BACKWARD = (
    *("modified-after-save", "backward-twice", "nan-gradient", "bad-custom-backward"),
    *("checkpoint-mismatch", "silent-write"),
)


def _adds_nothing(fix: Fix, earlier: Fix) -> bool:
    """Whether a fix is an earlier one, perhaps with more edits that do not improve its grade."""

    def changes(one: Fix) -> set[tuple[int | None, str]]:
        lines = ((edit.cell, line) for edit in one.edits for line in edit.diff.splitlines())
        return {(cell, line) for cell, line in lines if line[:1] in "+-"}

    is_better = fix.grade == "same-result" != earlier.grade
    return fix.edits == earlier.edits or (changes(fix) > changes(earlier) and not is_better)


def _seen_before(finding: Finding, faults: tuple[Any, ...], candidate: Candidate) -> bool:
    """Whether a fault is one of the earlier ones. A line that was edited may be any of theirs."""
    edited = {
        line.strip()
        for old, new in candidate.units
        for line in set(new.text.splitlines()) - set(old.text.splitlines())
    }
    parts = _identity(finding)
    return any(
        all(a == b or a in edited for a, b in zip(parts, fault, strict=True)) for fault in faults
    )


def _identity(finding: Finding) -> Any:
    """The same fault, even after an edit has moved its lines."""
    sites = (finding.culprit, finding.origin if finding.kind == "modified-after-save" else None)
    return finding.kind, *(site and site.user_frame.source.strip() for site in sites)
