"""Tries candidates, and grades each by what happened."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ..code.source import Role, Unit, role_of, unit_name
from ..patches import contained
from ..render.words import counted
from ..replay.progress import FailurePoint
from ..replay.running import Plan
from ..replay.step import EXTRA_TURNS
from ..replay.transaction import Ending
from ..report import Finding, Fix, Report
from ..torchapi import internals
from . import reference
from .editing import Candidate, Documents
from .following import Follower
from .outdated import latest_code
from .policy import FixPolicy
from .runner import NO_TIME, Cells, Runner, TrialRun
from .steps import Procedure, ProcedureWriter
from .versions import Versions, carried

_MAX_SHOWN = 3
_MAX_TRIALS = 24
_MAX_EDITS = 6
_RUNS_IN_SESSION = 2.5
_FEW_ITERATIONS = 50
_QUICK = 1.0
"""Cells that ran for less than this many seconds are tried from scratch, as Run All would run them.
If one trial takes longer, the first fix that passes is the only one."""
_ORDER = ("same-result", "runs", "untried")
_NO_NOTEBOOK = "Fixes are tried only in a notebook, and by `python -m ipy_autograd --fix`."
Identity = tuple[str | None, ...]


def with_fixes(report: Report, runner: Runner, policies: Mapping[str, FixPolicy]) -> Report:
    """The report, with fixes for its findings and hints. A bug costs only the fixes of one."""
    versions = Versions(runner.planner.cells)

    def fixed(finding: Finding) -> Finding:
        with contained():
            if finding.culprit:
                fixes = Trials(finding, report, runner, versions, policies).fixes()
                return dataclasses.replace(finding, fixes=fixes)
        return finding

    findings = tuple(map(fixed, report.findings))
    return dataclasses.replace(report, findings=findings, hints=tuple(map(fixed, report.hints)))


@dataclass
class Baseline:
    """A run of the original code that meets the fault. Without one, a trial proves nothing."""

    plan: Plan
    procedure: Procedure | None = None
    """The steps of the run, if it starts from the session's objects rather than from scratch."""
    references: list[TrialRun | None] = field(default_factory=list)
    """Runs of the code as written, with torch's refusals lifted."""


class Trials:
    """The trials for one finding."""

    def __init__(
        self,
        finding: Finding,
        report: Report,
        runner: Runner,
        versions: Versions,
        policies: Mapping[str, FixPolicy],
    ) -> None:
        self.finding, self.report, self.runner = finding, report, runner
        self.versions, self.policies = versions, policies
        self.planner, self.policy = runner.planner, policies[finding.kind]
        others = (other for other in (*report.findings, *report.hints) if other is not finding)
        self._independent = set(map(self._identity, others))
        self._baselines: dict[Cells | str, tuple[Baseline | None, str]] = {}
        self._follower = Follower(finding, self.policy, runner, report.replay.cells, self._left)
        self._found: list[Fix] = []
        self._count = 0
        self._is_costly = False

    def fixes(self) -> tuple[Fix, ...]:
        with internals.unobserved():
            outdated = latest_code(
                self.finding, self.planner.sources, self.versions, self.runner.live
            )
        found = self._found
        for candidate in itertools.chain(outdated, self._propose(self.finding, None)):
            grades = [fix.grade for fix in found]
            if len(grades) - grades.count("untried") >= _MAX_SHOWN and "same-result" in grades:
                break
            if grades.count("same-result") >= 2 or (self._is_costly and set(grades) - {"untried"}):
                break
            fix = self._judge(candidate)
            if fix is not None and not any(_adds_nothing(fix, other) for other in found):
                found[:] = [other for other in found if other.edits != fix.edits] + [fix]
        found.sort(key=lambda fix: _ORDER.index(fix.grade))
        tried = [fix for fix in found if fix.grade != "untried"][:_MAX_SHOWN]
        own = [fix for fix in found if not self._is_in_library(fix)]
        return tuple(tried or own[:2] or found[:2])[: 1 if self.finding.is_hint else None]

    def _is_in_library(self, fix: Fix) -> bool:
        return any(edit.file and role_of(edit.file) is not Role.USER for edit in fix.edits)

    def _propose(self, finding: Finding, so_far: Candidate | None) -> Iterator[Candidate]:
        """Each with its edits made to the latest version of their cells, after those `so_far`."""
        edits = dict(so_far.units if so_far else ())
        cells = [edits.get(cell.unit, cell.unit) for cell in self.versions.current]
        documents = Documents(self.planner.sources, cells, self.runner.live, finding)
        proposals = self.policies[finding.kind].propose(finding, documents)
        while True:
            with internals.unobserved():
                candidate = next(proposals, None)
            if candidate is None:
                return
            pairs = []
            for old, new in candidate.units:
                files = (after for after in edits.values() if old.file and after.file == old.file)
                latest = self.versions.latest(old)
                target = next(files, edits.get(latest, latest))
                if (moved := carried(old, new, target)) is not None and old.cell != 0:
                    pairs.append((target, moved))
            if len(pairs) == len(candidate.units):
                yield dataclasses.replace(candidate, units=tuple(pairs))

    def _judge(
        self, candidate: Candidate, depth: int = 1, faults: tuple[Identity, ...] = ()
    ) -> Fix | None:
        """The graded fix, or None for a candidate that must not be shown."""
        if files := [old.file for old, _ in candidate.units if old.file and old.library]:
            note = f"{os.path.basename(files[0])} belongs to an installed package."
            return self._untried(candidate, note, with_steps=False)
        if not self.versions.current:
            return self._untried(candidate, _NO_NOTEBOOK, with_steps=False)
        with internals.unobserved():
            writer = ProcedureWriter(candidate, self.planner, self.versions, self.runner.live)
        self._count += 1
        baseline, procedure, run = None, None, None
        if self._count <= _MAX_TRIALS:
            for baseline in self._baselines_for(candidate, writer):
                procedure, run = self._try(candidate, writer, baseline)
                is_unseen = run and candidate.new_lines and not candidate.new_lines & run.lines
                if not (baseline.plan.step and (run is None or is_unseen)):
                    break
                run = None
        if baseline is None or run is None:
            return self._untried(candidate, self._excuse()) if depth == 1 else None
        if left := self._left(run):
            return self._go_on(candidate, left[0], depth, faults or (self._identity(self.finding),))
        if run.error and not candidate.new_lines & run.lines and candidate.new_lines:
            excuse = f"Its trial raised {run.error} before it came to the edit."
            return self._untried(candidate, excuse) if depth == 1 else None
        if run.failed or (baseline.procedure and procedure is None):
            return None
        fix = self._grade(candidate, baseline, run, procedure)
        if fix is None or any(_adds_nothing(fix, other) for other in self._found):
            return fix
        if not self.planner.has_session:
            return fix
        if procedure is None:
            return self._with_steps(fix, candidate, writer, baseline, run, depth)
        return self._follower.with_steps(fix, procedure)

    def _try(
        self, candidate: Candidate, writer: ProcedureWriter, baseline: Baseline
    ) -> tuple[Procedure | None, TrialRun | None]:
        self._follower.is_brief = baseline.plan.step is not None
        if baseline.procedure is not None:
            return self._follower.follow(writer, baseline.plan.point, None)
        plan = self._edited(baseline.plan, candidate, writer)
        run = self.runner.run(plan)
        if run is not None and plan.step is not None:
            self._is_costly |= run.seconds > _QUICK or plan.step.unit.library or bool(writer.files)
        elif run is not None and not self._left(run):
            self._is_costly |= run.seconds > _QUICK
            run = self.runner.look_ahead(plan, run)
        return None, run

    def _with_steps(
        self,
        fix: Fix,
        candidate: Candidate,
        writer: ProcedureWriter,
        baseline: Baseline,
        run: TrialRun,
        depth: int,
    ) -> Fix | None:
        """Find and measure the steps of an edit that has passed its trial."""
        with internals.unobserved():
            likeliest = self._follower.likeliest(writer)
        is_plain = baseline.plan.step is not None and likeliest.is_plain
        followed = None
        if not (is_plain and run.seconds > _QUICK and not any(s.ran for s in writer.last)):
            is_same = fix.grade == "same-result"
            procedure, followed = self._follower.follow(writer, baseline.plan.point, run, is_same)
            if procedure is not None:
                return self._follower.with_steps(fix, procedure)
        if is_plain and followed is None:  # the trial has run all that the steps add to the cell
            note = f"{fix.note} The rest of the cell was not run again."
            return self._follower.with_steps(dataclasses.replace(fix, note=note), likeliest)
        return self._unfollowed(candidate, followed) if depth == 1 else None

    def _excuse(self) -> str:
        """Why a candidate got no trial."""
        if self.runner.stopped or self.runner.replayer is None:
            return self.runner.stopped
        if self._count > _MAX_TRIALS or not self.runner.has_time(
            self.planner.cells[-1].seconds * _RUNS_IN_SESSION
        ):
            return NO_TIME
        return "The fault did not recur when your code ran again, so this fix could not be tested."

    def _left(self, run: TrialRun) -> list[Finding]:
        """The faults of a run that are the candidate's to mend."""
        found = [
            f for f in run.findings if run.failed or self._identity(f) not in self._independent
        ]
        for hint in run.hints:
            is_own = (
                hint.kind == self.finding.kind and self._identity(hint) not in self._independent
            )
            if is_own and (self.finding.is_hint or not self.report.error):
                found.append(hint)
        return found

    def _go_on(
        self, candidate: Candidate, fault: Finding, depth: int, faults: tuple[Identity, ...]
    ) -> Fix | None:
        """One edit may uncover the next fault."""
        identity = self._identity(fault)
        if depth >= _MAX_EDITS or not fault.culprit or _seen_before(identity, faults, candidate):
            return None
        policy = self.policies[fault.kind]
        if (policy.is_cut or fault.situation in policy.cut_situations) and not self.policy.is_cut:
            return None  # the edit itself has cut the graph
        for following in itertools.islice(self._propose(fault, candidate), 3):
            fix = self._judge(candidate.then(following), depth + 1, (*faults, identity))
            if fix is not None and fix.grade != "untried":
                return fix
        return None

    def _identity(self, finding: Finding) -> Identity:
        """The same fault, even after an edit has moved its lines."""
        origin = finding.origin if self.policies[finding.kind].by_origin else None
        sites = finding.culprit, origin
        return finding.kind, *(site.user_frame.source.strip() if site else None for site in sites)

    def _baselines_for(self, candidate: Candidate, writer: ProcedureWriter) -> Iterator[Baseline]:
        """Quick cells are tried from scratch. Anything else is tried on the training step first."""
        sites = (label.site for label in self.finding.labels)
        has_trainer = any(
            f.library for site in sites for f in site.frames[: site.frames.index(site.user_frame)]
        )
        is_long = self.planner.needs.iterations > _FEW_ITERATIONS
        is_slow = is_long or self.planner.cells[-1].seconds > _QUICK
        is_step_first = bool(writer.files or has_trainer or is_slow)
        if is_step_first and writer.swaps_only and (baseline := self._baseline("step")):
            yield baseline
        baseline = self._from_scratch(candidate)
        if baseline is None and self.planner.has_session:
            baseline = self._baseline("session")
        if baseline is None and not is_step_first and writer.swaps_only:
            baseline = self._baseline("step")
        if baseline is not None:
            yield baseline

    def _from_scratch(self, candidate: Candidate) -> Baseline | None:
        units = [old for old, _ in candidate.units]
        edited = {unit.cell for unit in units if unit.cell}
        replayed, tried = self.report.replay.cells, list[Cells]()
        # An earlier cell that turns out not to be safe is left out of the next plan.
        while (
            units and (cells := self.runner.from_scratch(edited, replayed)) and cells not in tried
        ):
            tried.append(cells)
            if not self.planner.remakes_all(edited, cells, any(unit.file for unit in units)):
                break
            if baseline := self._baseline(cells):
                return baseline
        return None

    def _baseline(self, start: Cells | str) -> Baseline | None:
        """`start` is "step", "session", or the cells to run from scratch."""
        if start not in self._baselines:
            baseline = self._on_a_step() if start == "step" else self._on_cells(start)
            self._baselines[start] = baseline, self.runner.stopped
        baseline, self.runner.stopped = self._baselines[start]
        return baseline

    def _on_a_step(self) -> Baseline | None:
        for plan in self.runner.steps:
            assert plan.step is not None
            if plan.is_confirmed and self.report.findings[:1] == (self.finding,):
                return Baseline(plan)
            longer = dataclasses.replace(plan.step, extra_turns=EXTRA_TURNS)
            for step in (plan.step,) if self.report.error else (plan.step, longer):
                if self._meets_fault(
                    self.runner.run(found := dataclasses.replace(plan, step=step))
                ):
                    return Baseline(found)
        return None

    def _meets_fault(self, run: TrialRun | None) -> bool:
        found = (*run.findings, *run.hints) if run else ()
        return self._identity(self.finding) in map(self._identity, found)

    def _on_cells(self, start: Cells | str) -> Baseline | None:
        if isinstance(start, tuple):
            cells = [cell for cell in self.planner.cells if cell.number in start]
            options = [Baseline(Plan(cells, size=self.planner.size_of(start)))]
        else:
            with internals.unobserved():
                writer = ProcedureWriter(
                    Candidate("", ()), self.planner, self.versions, self.runner.live
                )
                procedures = list(writer.procedures(self.report.replay.cells))
            options = [Baseline(Plan([p.as_cell() for p in r.pieces]), r) for r in procedures]
        for baseline in options:
            plan = baseline.plan
            is_python = plan.cells and all(cell.unit.tree for cell in plan.cells)
            if not (is_python and self.runner.has_time(plan.seconds * _RUNS_IN_SESSION)):
                break
            plan.point = FailurePoint(self.planner.needs.in_backward) if self.report.error else None
            if (run := self.runner.run(plan)) is None:
                break
            if self._meets_fault(run):
                return baseline
        return None

    def _edited(self, plan: Plan, candidate: Candidate, writer: ProcedureWriter) -> Plan:
        """The same run with the edits. A repaired cell takes the place of its earlier versions too."""
        edits: dict[int | None, Unit] = {}
        for old, new in candidate.units:
            edits[old.cell] = new
            if old.cell:
                for earlier in self.versions.earlier(old):
                    edits[earlier.number] = dataclasses.replace(new, cell=earlier.number)
        if (step := plan.step) is not None:
            unit = writer.files.get(step.unit.file or "") or (
                edits.get(step.unit.cell) if step.unit.cell else None
            )
            step = step.edited(unit, candidate.new_lines) if unit else step
            cells = [piece.as_cell() for piece in writer.preparation()]
            return dataclasses.replace(plan, cells=cells, step=step, files=writer.files)
        cells = [dataclasses.replace(c, unit=edits.get(c.number, c.unit)) for c in plan.cells]
        cells = [piece.as_cell() for piece in writer.reload] + cells
        return dataclasses.replace(plan, cells=cells, files=writer.files)

    def _reference(self, baseline: Baseline, index: int = 0) -> TrialRun | None:
        """A run of the code as written. A second one shows how much two runs differ by chance."""
        if (meaning := self.policy.meaning) is None:
            return None
        if index >= len(baseline.references):
            step = baseline.plan.step
            weights = (
                step is None
                or step.turns > 1
                or not self.report.error
                or self.planner.needs.spans_steps
            )
            setup = functools.partial(
                reference.as_written, meaning, self.finding.situation, weights
            )
            observers = [reference.KeepGraph()] if meaning.keep_graph else []
            baseline.references.append(self.runner.run(baseline.plan, setup, False, observers))
        return baseline.references[index]

    def _grade(
        self, candidate: Candidate, baseline: Baseline, run: TrialRun, procedure: Procedure | None
    ) -> Fix | None:
        is_alike = (
            not (procedure and baseline.procedure) or procedure.work == baseline.procedure.work
        )
        wanted, differences, starves = self._reference(baseline) if is_alike else None, None, False
        if wanted and not wanted.failed and _place(wanted.ended) == _place(run.ended):
            differences = run.outcome.differences(wanted.outcome)
            if differences and (again := self._reference(baseline, 1)):
                differences = run.outcome.differences(
                    wanted.outcome, again.outcome.noise(wanted.outcome)
                )
            if wanted.outcome.learning - run.outcome.learning:
                return None  # a weight that is meant to learn has lost its gradient
            starves = run.outcome.lacks_gradients_of(wanted.outcome)
        elif run.ended and run.ended.raised:
            return None  # the code as written does not, so the edit is to blame
        reach = _reach(run, candidate)
        if baseline.plan.step is not None:
            reach += f" It was tried on {baseline.plan.step.description}."
        if self.planner.needs.compiled:
            reach += " It was tried without compilation."
        if procedure and candidate.covered:
            reach += " It was tried through its steps, not from a fresh start."
        if differences == [] and (run.outcome.passes or not run.ended):
            start = "Up to there, its" if run.ended else "Its"
            equal = f"{start} values and gradients equal those of the code as written."
            ending, _, rest = reach.partition("\n")
            note = " ".join(f"{ending} {equal} {rest}".split())
            return Fix(candidate.title, "same-result", candidate.edits(), note)
        if candidate.redirects and (starves or not candidate.open_intent):
            return None
        note = f"It changes the maths: {candidate.maths}." if candidate.maths else ""
        if differences:
            more = f" and {len(differences) - 2} more" if len(differences) > 2 else ""
            note += f" This changes {', '.join(differences[:2])}{more}."
        elif not note and (run.ended or (self.policy.meaning and not wanted)):
            note = "No gradient was compared."
        elif not note:
            note = "The code as written gives no result to compare it with."
        return Fix(candidate.title, "runs", candidate.edits(), " ".join(f"{note} {reach}".split()))

    def _unfollowed(self, candidate: Candidate, run: TrialRun | None) -> Fix | None:
        """The edit has passed its own trial, but its steps have not."""
        if run is None:
            note = f"The edit works, but its steps for this session were not tried. {self.runner.stopped}"
        else:
            note = (
                "The edit passed its trial, but no steps were found that apply it to this session."
            )
        known = dataclasses.replace(candidate, needs_trial=False, redirects=False)
        return self._untried(known, note.strip(), with_steps=run is None)

    def _untried(self, candidate: Candidate, note: str, with_steps: bool = True) -> Fix | None:
        if candidate.needs_trial or (candidate.redirects and not candidate.open_intent):
            return None  # only a trial could tell whether it helps, or loses a write
        maths = f"It may change the maths: {candidate.maths}." if candidate.maths else ""
        fix = Fix(candidate.title, "untried", candidate.edits(), f"{note} {maths}".strip())
        if not (with_steps and self.planner.has_session):
            return fix
        with internals.unobserved():
            writer = ProcedureWriter(candidate, self.planner, self.versions, self.runner.live)
            return self._follower.with_steps(fix, self._follower.likeliest(writer))


def _place(ending: Ending | None) -> object:
    return ending and (ending.action, ending.frame and ending.frame.source.strip())


def _reach(run: TrialRun, candidate: Candidate) -> str:
    """Where a trial ended, and, after a line break, what it has not shown."""
    ending, lacks = "", ""
    if run.ended is not None:
        frame = run.ended.frame
        where = f" at line {frame.line} of {unit_name(frame)}" if frame and frame.cell != 0 else ""
        ending = (
            f"The trial got past the error, and ended{where}, before it would {run.ended.action}."
        )
        if run.further:
            passes = counted(run.further, "more backward pass", "es")
            lacks = f"With logging and progress bars skipped, {passes} ran without an error."
        elif run.in_loop:
            lacks = "Later iterations were not tried."
    if run.lines and candidate.new_lines and not candidate.new_lines & run.lines:
        lacks += " It did not come to the edited line."
    return f"{ending}\n{lacks}"


def _adds_nothing(fix: Fix, earlier: Fix) -> bool:
    """Whether a fix is an earlier one, perhaps with more edits that do not improve its grade."""

    def changes(one: Fix) -> set[tuple[int | None, str]]:
        lines = ((edit.cell, line) for edit in one.edits for line in edit.diff.splitlines())
        return {(cell, line) for cell, line in lines if line[:1] in "+-"}

    is_better = _ORDER.index(fix.grade) < _ORDER.index(earlier.grade)
    return bool(earlier.edits) and changes(fix) >= changes(earlier) and not is_better


def _seen_before(parts: Identity, faults: tuple[Identity, ...], candidate: Candidate) -> bool:
    """Whether a fault is one of the earlier ones. A line that was edited may be any of theirs."""
    edited = {
        line.strip()
        for old, new in candidate.units
        for line in set(new.text.splitlines()) - set(old.text.splitlines())
    }
    return any(
        all(a == b or a in edited for a, b in zip(parts, fault, strict=True)) for fault in faults
    )
