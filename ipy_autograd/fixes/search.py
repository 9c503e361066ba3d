"""Tries candidates, and grades each by what happened."""

from __future__ import annotations

import ast
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from ..code.source import unit_name
from ..errors import contained
from ..replay.plans import Plan, StepPlan
from ..report import Finding, Fix, Report, Site
from ..torchapi import internals
from .edits.editing import Candidate, Documents
from .edits.outdated import latest_code, with_older_classes
from .edits.versions import Versions, carried
from .policy import FixPolicy
from .steps.failed_run import EditedRun, FailedRun
from .steps.following import TOO_LONG, Follower
from .steps.procedure import Procedure
from .steps.swaps import Swaps, edited_statements
from .steps.writing import StepWriter
from .trials.baselines import PASSES, Baselines
from .trials.grading import Grader
from .trials.runner import NO_TIME, TrialRun

_MAX_SHOWN = 3
_MAX_TRIALS = 24
_MAX_EDITS = 6
_COSTLY_SECONDS, _COSTLY_CALLS = 1.0, 1000
"""If one trial takes longer or makes more torch calls, the first fix that passes is the only one."""
_ORDER = ("same-result", "runs", "untried")
_NO_NOTEBOOK = "Fixes are tried only in a notebook, and by `python -m ipy_autograd --fix`."
_NO_FAULT = "The fault did not recur when your code ran again, so this fix could not be tested."
_NOT_REACHED = "The edited code does not run in the failing step, so this fix could not be tested."
Identity = tuple[str | None, ...]


def with_fixes(
    report: Report,
    baselines: Baselines,
    runs: Sequence[FailedRun],
    policies: Mapping[str, FixPolicy],
) -> Report:
    """The report, with fixes for its findings and hints. A bug costs only the fixes of one.

    `runs` has the run as the error left it, and then as it was at its first NaN, if that is kept.
    """
    versions = Versions(baselines.runner.planner.cells)
    shown: set[object] = set()

    def fixed(finding: Finding) -> Finding:
        with contained():
            if finding.culprit or not policies[finding.kind].needs_culprit:
                failed = runs[-1] if policies[finding.kind].rewinds else runs[0]
                has_cause = policies[finding.kind].has_cause
                own = baselines.judged_by(finding, has_cause) if has_cause else baselines
                fixes = Trials(finding, report, own, failed, versions, policies).fixes()
                fixes = tuple(fix for fix in fixes if not fix.edits or fix.edits not in shown)
                shown.update(fix.edits for fix in fixes)
                return dataclasses.replace(
                    finding, fixes=fixes or (finding.fixes if has_cause else ())
                )
        return finding

    findings = tuple(map(fixed, report.findings))
    return dataclasses.replace(report, findings=findings, hints=tuple(map(fixed, report.hints)))


class Trials:
    """The trials for one finding."""

    def __init__(
        self,
        finding: Finding,
        report: Report,
        baselines: Baselines,
        failed: FailedRun,
        versions: Versions,
        policies: Mapping[str, FixPolicy],
    ) -> None:
        self.finding, self.report, self.runner = finding, report, baselines.runner
        self.failed, self.versions, self.policies = failed, versions, policies
        self.planner, self.policy = self.runner.planner, policies[finding.kind]
        others = (other for other in (*report.findings, *report.hints) if other is not finding)
        self._others = list(others)
        is_first = report.findings[:1] == (finding,)
        self._is_error = is_first and report.error is not None and not report.ended_by
        self._is_error &= failed.last_good is None
        self._continues = self._is_error or failed.last_good is not None
        self._search = baselines.for_fault(finding, self._meets_fault, is_first, self._is_error)
        self._baselines: list[Plan] = []
        self._no_baseline = ""
        self._grader = Grader(self.runner, finding, self.policy.meaning)
        self._follower = Follower(self.runner, failed)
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
            if candidate.is_last_resort and set(grades) - {"untried"}:
                continue
            fix = self._judge(candidate)
            if fix is not None and not any(_adds_nothing(fix, other) for other in found):
                found[:] = [other for other in found if other.edits != fix.edits] + [fix]
        found.sort(key=lambda fix: _ORDER.index(fix.grade))
        tried = [fix for fix in found if fix.grade != "untried"][:_MAX_SHOWN]
        return tuple(tried or found[:2])[: 1 if self.finding.is_hint else None]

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
                moved_on = dataclasses.replace(candidate, units=tuple(pairs))
                with internals.unobserved():
                    found = with_older_classes(
                        moved_on, finding, self.planner.sources, self.runner.live
                    )
                yield found

    def _judge(
        self, candidate: Candidate, depth: int = 1, faults: tuple[Identity, ...] = ()
    ) -> Fix | None:
        """The graded fix, or None for a candidate that must not be shown."""
        if not self.versions.current:
            return self._untried(candidate, _NO_NOTEBOOK)
        self._count += 1
        faults = faults or (self._identity(self.finding),)
        writer = self._writer(candidate)
        plan, run, excuse = self._try(candidate, writer.swaps)
        if plan is None or run is None:
            return self._untried(candidate, excuse) if depth == 1 else None
        if left := self._left(run):
            return self._go_on(candidate, left[0], depth, faults)
        if run.failed or (run.ended and run.ended.raised):
            return self._after_other_error(candidate, plan, run) if depth == 1 else None
        fix = self._grader.grade(candidate, plan, run)
        if fix is None or any(_adds_nothing(fix, other) for other in self._found):
            return fix
        if not (self._continues and self.planner.has_session):
            return self._with_steps(fix, writer)
        followed = self._follower.follow(writer, fix.grade == "same-result")
        later = followed.run
        if followed.meets_old_graph:
            return None
        if later and later.failed:
            if not later.findings:
                return None
            wider = dataclasses.replace(candidate, is_compared=False)
            if chained := self._go_on(wider, later.findings[0], depth, faults):
                return chained
            if _seen_before(self._identity(later.findings[0]), faults, candidate) or depth > 1:
                return None
            fix = _as_untried(
                fix, "meets another autograd error", later.findings[0].labels[-1].site
            )
        elif later and later.ended and later.ended.frames:
            action, site = later.ended.action, Site(later.ended.frames)
            if not later.ended.raised:
                note = f"The trial of its steps ended{_at(site)}, before it would {action}."
                fix = (
                    dataclasses.replace(fix, trial=f"{fix.trial} {note}")
                    if action != TOO_LONG
                    else fix
                )
            elif fix.grade == "same-result":  # so the error is not the edit's
                note = f"The trial of its steps went on to {action}{_at(site)}."
                fix = dataclasses.replace(fix, note=f"{fix.note} {note}".strip())
            else:
                fix = _as_untried(fix, action.replace("raise", "raises"), site)
        return _with_procedure(fix, followed.procedure)

    def _writer(self, candidate: Candidate) -> StepWriter:
        swaps = Swaps(candidate, self.runner.live, self.planner.has_session)
        return StepWriter(swaps, EditedRun(candidate, self.finding, self.versions), self.failed)

    def _try(self, candidate: Candidate, swaps: Swaps) -> tuple[Plan | None, TrialRun | None, str]:
        """The plan without the edit and the run with it, or else why there is no trial."""
        if self._count > _MAX_TRIALS:
            return None, None, NO_TIME
        excuse = ""
        for baseline in self._each_baseline():
            excuse = _NOT_REACHED
            if not _reaches(baseline, candidate, self.versions):
                continue
            with internals.unobserved():
                plan, edited = self._edited(baseline, candidate, swaps)
            if (run := self.runner.run(edited)) is None:
                return None, None, self.runner.stopped
            self._is_costly |= run.seconds > _COSTLY_SECONDS or run.calls > _COSTLY_CALLS
            self._is_costly |= bool(swaps.files)
            self._is_costly |= isinstance(plan, StepPlan) and plan.step.unit.library
            is_unseen = candidate.new_lines and run.lines and not candidate.new_lines & run.lines
            if not is_unseen or not (self._left(run) or run.failed):
                return plan, run, ""
            if run.error:
                return None, None, f"Its trial raised {run.error} before it came to the edit."
        return None, None, excuse or self._no_baseline

    def _each_baseline(self) -> Iterator[Plan]:
        for index in itertools.count():
            if index == len(self._baselines):
                if (plan := next(self._search, None)) is None:
                    self._no_baseline = self._no_baseline or self.runner.stopped or _NO_FAULT
                    return
                self._baselines.append(plan)
            yield self._baselines[index]

    def _edited(self, plan: Plan, candidate: Candidate, swaps: Swaps) -> tuple[Plan, Plan]:
        """The plan as far as the edit needs it to run, without the edit and with it."""
        edit = EditedRun(candidate, self.finding, self.versions).unit
        if not isinstance(plan, StepPlan):
            cells = [dataclasses.replace(cell, unit=edit(cell.unit)) for cell in plan.cells]
            texts = {line.strip() for cell in cells for line in cell.unit.text.splitlines()}
            pieces = swaps.pieces if texts & candidate.covered else swaps.preparation()
            cells = [*(piece.as_cell() for piece in pieces), *cells]
            return plan, dataclasses.replace(plan, cells=cells, files=swaps.files)
        step, new_lines = plan.step, candidate.new_lines | candidate.covered
        new_lines -= candidate.covered if swaps.live_lines([*self.planner.namespace]) else set()
        edited = step.edited(edit(step.unit), new_lines)
        longer = [dataclasses.replace(one, goes_on=True) for one in (step, edited)]
        tails = [list(map(ast.dump, one.statements.tail)) for one in longer]
        if tails[0] != tails[1]:  # the edit reaches past the last backward pass
            (step, edited), plan = longer, dataclasses.replace(plan, horizon=plan.horizon or PASSES)
        cells = [piece.as_cell() for piece in swaps.preparation()]
        plan = dataclasses.replace(plan, step=step)
        return plan, dataclasses.replace(plan, cells=cells, step=edited, files=swaps.files)

    def _after_other_error(self, candidate: Candidate, plan: Plan, run: TrialRun) -> Fix | None:
        """An error that is not autograd's may be the edit's fault, or the trial's."""
        frames = run.ended.frames if run.ended else run.failure.frames if run.failure else ()
        wanted = self._grader.reference(plan)
        is_alike = wanted is None or wanted.failed or (wanted.ended and wanted.ended.raised)
        at_edit = frames and Site(frames).user_frame.source.strip() in candidate.new_lines
        if at_edit or not is_alike or not (run.error or run.ended):
            return None
        error = run.ended.action.removeprefix("raise ") if run.ended else run.error
        return self._untried(
            candidate, f"Its trial raised {error}{_at(Site(frames) if frames else None)}."
        )

    def _left(self, run: TrialRun) -> list[Finding]:
        """The faults of a run that are the candidate's to mend."""
        found = [one for one in run.findings if run.failed or not self._is_independent(one)]
        for hint in run.hints:
            is_own = hint.kind == self.finding.kind and not self._is_independent(hint)
            if is_own and (self.finding.is_hint or not self.report.error):
                found.append(hint)
        return found

    def _is_independent(self, seen: Finding) -> bool:
        own = self._identity(seen)
        is_other_kind = not _may_be(seen, self.finding)
        return any(
            self._identity(one) == own or (is_other_kind and _may_be(seen, one))
            for one in self._others
        )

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

    def _meets_fault(self, run: TrialRun) -> bool:
        """A finding that asks for an earlier line has no culprit in a trial, so its kind must do."""
        own = self._identity(self.finding)
        return any(
            self._identity(one) == own or _may_be(one, self.finding)
            for one in (*run.findings, *run.hints)
        )

    def _untried(self, candidate: Candidate, note: str) -> Fix | None:
        if candidate.needs_trial or (candidate.redirects and not candidate.open_intent):
            return None  # only a trial could tell whether it helps, or loses a write
        maths = f"It may change the maths: {candidate.maths}." if candidate.maths else ""
        fix = Fix(candidate.title, "untried", candidate.edits(), f"{note} {maths}".strip())
        return self._with_steps(fix, self._writer(candidate))

    def _with_steps(self, fix: Fix, writer: StepWriter) -> Fix:
        """With steps that need no trial, or get none."""
        if not (self.planner.has_session and self.versions.current):
            return fix
        if self._continues:
            return _with_procedure(fix, self._follower.untried(writer))
        with internals.unobserved():
            return _with_procedure(fix, writer.after_silent_fault(self.versions.current[-1].unit))


def _may_be(seen: Finding, known: Finding) -> bool:
    return seen.kind == known.kind and seen.needs.question is not None


def _reaches(plan: Plan, candidate: Candidate, versions: Versions) -> bool:
    """Whether a plan runs each cell whose own statements are edited, unless live lines stand in."""
    units = [plan.step.unit] if isinstance(plan, StepPlan) else [cell.unit for cell in plan.cells]
    edited = {old for old, new in candidate.units if old.cell and edited_statements(old, new)}
    return bool(candidate.live) or edited <= set(map(versions.latest, units))


def _with_procedure(fix: Fix, procedure: Procedure) -> Fix:
    return dataclasses.replace(fix, steps=procedure.steps, loses=" ".join(procedure.loses))


def _as_untried(fix: Fix, what: str, site: Site | None) -> Fix:
    note = f"It gets past this error, but its trial then {what}{_at(site)}."
    return dataclasses.replace(fix, grade="untried", note=note, trial="")


def _at(site: Site | None) -> str:
    frame = site and site.user_frame
    return f" at line {frame.line} of {unit_name(frame)}" if frame and frame.cell != 0 else ""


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
