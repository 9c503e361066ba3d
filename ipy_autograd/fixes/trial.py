"""Tries candidates, and grades each by what happened."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..code.source import Role, Unit, role_of, unit_name
from ..patches import contained
from ..render.words import counted
from ..replay.progress import FailurePoint
from ..replay.transaction import Ending
from ..report import Finding, Fix, Report
from ..torchapi import internals
from . import reference
from .editing import Candidate, Documents
from .following import Follower
from .outdated import latest_code
from .policy import FixPolicy
from .runner import Cells, Run, Runner, Script
from .steps import Route, Router
from .versions import Versions, carried

_MAX_SHOWN = 3
_MAX_TRIALS = 24
_MAX_EDITS = 6
_RUNS_IN_SESSION = 2.5
_ORDER = ("same-result", "runs", "untried")
Identity = tuple[str | None, ...]


def with_fixes(
    report: Report, runner: Runner, policies: Mapping[str, FixPolicy]
) -> tuple[Finding, ...]:
    """The report's findings, each with its fixes. A bug costs only the fixes of one finding."""
    findings = list(report.findings)
    for index, finding in enumerate(findings):
        if finding.culprit:
            with contained():
                versions = Versions(runner.planner.cells)
                fixes = Trials(finding, report, runner, versions, policies).fixes()
                findings[index] = dataclasses.replace(finding, fixes=fixes)
    return tuple(findings)


@dataclass
class _Course:
    """Unedited code that meets the fault. A trial proves nothing unless there is such a one."""

    script: Script
    route: Route | None = None
    """Its steps, if it starts from the session's objects rather than from scratch."""
    reference: Run | None = None
    has_reference: bool = False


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
        others = (other for other in report.findings if other is not finding)
        self._independent = set(map(self._identity, others))
        self._courses: dict[Cells | None, tuple[_Course | None, str]] = {}
        self._follower = Follower(finding, self.policy, runner, report.replay.cells, self._left)
        self._found: list[Fix] = []
        self._count = 0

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
            if grades.count("same-result") >= 2:
                break
            fix = self._judge(candidate)
            if fix is not None and not any(_adds_nothing(fix, other) for other in found):
                found[:] = [other for other in found if other.edits != fix.edits] + [fix]
        found.sort(key=lambda fix: _ORDER.index(fix.grade))
        tried = [fix for fix in found if fix.grade != "untried"][:_MAX_SHOWN]
        return tuple(
            [*tried, *filter(self._is_in_library, found)][: len(tried) + 1] if tried else found[:2]
        )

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
            return self._untried(candidate, "", with_steps=False)
        with internals.unobserved():
            router = Router(candidate, self.planner, self.versions, self.runner.live)
        course = self._course_for(candidate) if self._count < _MAX_TRIALS else None
        self._count += 1
        route, run = None, None
        if course is not None and course.route is None:
            script = self._edited(course.script, candidate, router)
            if (run := self.runner.run(script)) is not None and not self._left(run):
                run = self.runner.look_ahead(script, run)
        elif course is not None:
            route, run = self._follower.follow(router, course.script.point, None)
        if course is None or run is None:
            return self._untried(candidate, self.runner.stopped) if depth == 1 else None
        if left := self._left(run):
            return self._go_on(candidate, left[0], depth, faults or (self._identity(self.finding),))
        if run.failed or (course.route and route is None):
            return None
        fix = self._grade(candidate, course, run, route)
        if fix is None or any(_adds_nothing(fix, other) for other in self._found):
            return fix
        if route is None:
            route, followed = self._follower.follow(router, course.script.point, run)
            if route is None:
                return self._unfollowed(candidate, router, followed) if depth == 1 else None
        return self._follower.with_steps(fix, route)

    def _left(self, run: Run) -> list[Finding]:
        """The faults of a run that are the candidate's to mend."""
        return [f for f in run.findings if run.failed or self._identity(f) not in self._independent]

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

    def _course_for(self, candidate: Candidate) -> _Course | None:
        """From scratch where that can be done, since only that runs an edit as Run All will."""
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
            if course := self._course(cells):
                return course
        return self._course(None)

    def _course(self, numbers: Cells | None) -> _Course | None:
        if numbers not in self._courses:
            course = self._new_course(numbers)
            self._courses[numbers] = course, self.runner.stopped
        course, self.runner.stopped = self._courses[numbers]
        return course

    def _new_course(self, numbers: Cells | None) -> _Course | None:
        if numbers is not None:
            cells = [cell for cell in self.planner.cells if cell.number in numbers]
            options = [_Course(Script(cells, size=self.planner.size_of(numbers)))]
        else:
            with internals.unobserved():
                router = Router(Candidate("", ()), self.planner, self.versions, self.runner.live)
                routes = list(router.routes(self.report.replay.cells))
            options = [_Course(Script([p.as_cell() for p in r.pieces]), r) for r in routes]
        for course in options:
            seconds = sum(cell.seconds for cell in course.script.cells)
            runnable = all(cell.unit.tree for cell in course.script.cells)
            if not (
                course.script.cells
                and runnable
                and self.runner.has_time(seconds * _RUNS_IN_SESSION)
            ):
                break
            if self.report.error:
                point = FailurePoint(self.planner.hints.in_backward)
                course.script = dataclasses.replace(course.script, point=point)
            if (run := self.runner.run(course.script)) is None:
                break
            if self._identity(self.finding) in map(self._identity, run.findings):
                return course
        return None

    def _edited(self, script: Script, candidate: Candidate, router: Router) -> Script:
        """A repaired cell takes the place of its earlier versions too."""
        edits: dict[int | None, Unit] = {}
        for old, new in candidate.units:
            edits[old.cell] = new
            for earlier in self.versions.earlier(old) if old.cell else ():
                edits[earlier.number] = dataclasses.replace(new, cell=earlier.number)
        cells = [dataclasses.replace(c, unit=edits.get(c.number, c.unit)) for c in script.cells]
        cells = [piece.as_cell() for piece in router.reload] + cells
        return dataclasses.replace(script, cells=cells, files=router.files)

    def _reference(self, course: _Course) -> Run | None:
        if (meaning := self.policy.meaning) and not course.has_reference:
            course.has_reference = True
            course.reference = self.runner.run(
                course.script, lambda: reference.as_written(meaning, self.finding.situation), False
            )
        return course.reference

    def _grade(
        self, candidate: Candidate, course: _Course, run: Run, route: Route | None
    ) -> Fix | None:
        is_alike = not (route and course.route) or route.work == course.route.work
        wanted, differences, starves = self._reference(course) if is_alike else None, None, False
        if wanted and not wanted.failed and _place(wanted.ended) == _place(run.ended):
            differences = run.outcome.differences(wanted.outcome)
            starves = run.outcome.lacks_gradients_of(wanted.outcome)
        elif run.ended and run.ended.raised:
            return None  # the code as written does not, so the edit is to blame
        reach = _reach(run, candidate)
        if self.planner.hints.compiled:
            reach += " It was tried without compilation."
        if route and candidate.covered:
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

    def _unfollowed(self, candidate: Candidate, router: Router, run: Run | None) -> Fix | None:
        """The edit has passed from a fresh start, but its steps have not."""
        if run is None:
            note = f"It ran from a fresh start, but its steps were not tried. {self.runner.stopped}"
        else:
            note = "It ran from a fresh start, but no steps were found that work in this session."
        known = dataclasses.replace(candidate, guess=False, redirects=False)
        return self._untried(known, note.strip(), with_steps=run is None)

    def _untried(self, candidate: Candidate, note: str, with_steps: bool = True) -> Fix | None:
        if candidate.guess or (candidate.redirects and not candidate.open_intent):
            return None  # only a trial could tell whether it helps, or loses a write
        maths = f"It may change the maths: {candidate.maths}." if candidate.maths else ""
        fix = Fix(candidate.title, "untried", candidate.edits(), f"{note} {maths}".strip())
        if not with_steps:
            return fix
        with internals.unobserved():
            router = Router(candidate, self.planner, self.versions, self.runner.live)
            return self._follower.with_steps(fix, self._follower.likeliest(router))


def _place(ending: Ending | None) -> object:
    return ending and (ending.action, ending.frame and ending.frame.source.strip())


def _reach(run: Run, candidate: Candidate) -> str:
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
            lacks = f"With such calls left out, it made {passes} without an error."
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
