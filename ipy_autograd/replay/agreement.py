"""Whether a replay met the same fault as the run that failed, and can be believed."""

from __future__ import annotations

import ast
import math
from dataclasses import dataclass
from typing import Any

from .. import syntax
from ..evidence.scene import Leads, Scene
from ..report import Error, Finding, Frame, Site
from ..source import Sources


@dataclass(frozen=True)
class Account:
    """What one run came to, as plain data."""

    error: Error | None
    gist: str
    failure: Site | None
    findings: tuple[Finding, ...]
    leads: Leads

    @classmethod
    def of(cls, scene: Scene, findings: tuple[Finding, ...]) -> Account:
        error = None
        if scene.error is not None:
            text = scene.message.text if scene.message else repr(scene.error.args[:1])[1:-2]
            error = Error(type(scene.error).__name__, text)
        gist = scene.message.gist if scene.message else ""
        return cls(error, gist, scene.failure, findings, scene.leads)


def disagreement(first: Account, replay: Account) -> str | None:
    """How the replay ended differently, or None if it met the same fault."""
    if first.error is None:  # a silent fault
        wanted = first.findings[0]
        same = any(
            f.kind == wanted.kind and _same_line(f.culprit, wanted.culprit)
            for f in replay.findings[:1]
        )
        known = wanted.culprit is None and any(f.kind == wanted.kind for f in replay.findings[:1])
        return None if same or known else "it did not meet the same fault"
    if replay.error is None:
        return "it ran without an error"
    if not replay.gist:
        return f"it raised {replay.error.type} instead"
    if replay.gist != first.gist or not _same_line(first.failure, replay.failure):
        return "it raised a different autograd error"
    subjects = {first.leads.subject, replay.leads.subject}
    if len(subjects) > 1 and "" not in subjects:
        return "it failed on another tensor"
    return None


def _same_line(one: Site | None, other: Site | None) -> bool:
    if one is None or other is None:
        return one is other
    return (one.frames[-1].place, one.user_frame.place) == (
        other.frames[-1].place,
        other.user_frame.place,
    )


def doubt(first: Account, replay: Account, sources: Sources, drew_random: bool) -> str | None:
    """Why a replay that started from other values may have found another culprit than the real one.

    A counter or a random draw can send it down another branch, to a line that fails the same way.
    """
    culprit = replay.findings[0].culprit
    if (
        culprit is None
        or _same_line(culprit, first.failure)
        or _same_values(first.leads, replay.leads)
    ):
        return None
    if drew_random and first.leads.values is not None and _chosen_at_run_time(culprit, sources):
        return "a random draw may have chosen another line this time"
    for frame in culprit.frames:
        if not frame.library and (rival := _rival(frame, frame is culprit.frames[-1], sources)):
            return f"line {frame.line} did it this time, but line {rival.lineno} may have then"
    return None


def _same_values(one: Leads, other: Leads) -> bool:
    if one.values is None or other.values is None or len(one.values) != len(other.values):
        return False
    return all(
        math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-8) or (a != a and b != b)
        for a, b in zip(one.values, other.values, strict=True)
    )


def _chosen_at_run_time(culprit: Site, sources: Sources) -> bool:
    """Whether some call on the way goes through a variable, so may go elsewhere another time."""
    for frame, inner in zip(culprit.frames, culprit.frames[1:], strict=False):
        name = syntax.callee(sources.node_at(frame))
        if not (frame.library or inner.library) and not inner.function.endswith(
            (name or "?", "forward")
        ):
            return True
    return False


def _rival(frame: Frame, innermost: bool, sources: Sources) -> Any:
    """Another statement, under other conditions, that could write what this frame's does."""
    unit = sources.unit_of(frame)
    if unit.tree is None:
        return None
    scope, path = syntax.path_in_scope(unit.tree, frame.line)
    node = unit.node_at(frame)
    target = syntax.written_by(node) if innermost else None
    if target is not None:
        names = {syntax.root_name(target)}
    else:
        names = {syntax.root_name(argument) for argument in getattr(node, "args", ())}
    mine = _conditions(path, frame.line)
    for other in syntax.walk_scope(scope):
        if (
            not isinstance(other, (ast.Assign, ast.AugAssign, ast.Call))
            or other.lineno == frame.line
        ):
            continue
        theirs = _conditions(syntax.path_in_scope(unit.tree, other.lineno)[1], other.lineno)
        if theirs == mine:
            continue
        if syntax.root_name(syntax.written_by(other)) in names - {None}:
            return other
        instead = any((test, not arm) in mine for test, arm in theirs)
        given = {syntax.root_name(argument) for argument in getattr(other, "args", ())} - {None}
        if instead and names & given and syntax.callee(other) != "print":
            return other
    return None


def _conditions(path: list[ast.stmt], line: int) -> set[tuple[ast.stmt, bool]]:
    return {
        (statement, line <= (statement.body[-1].end_lineno or 0))
        for statement in path
        if isinstance(statement, ast.If) and line >= statement.body[0].lineno
    }
