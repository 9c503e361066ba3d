"""Whether a replay met the same fault as the run that failed, and can be believed."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..code.index import Scope
from ..code.source import Sources
from ..needs import ReplayNeeds
from ..record.context import RunContext
from ..report import Error, Finding, Site
from .rivals import Likeness, RanLine, Spelling, branches_within, rivals


@dataclass(frozen=True)
class RunSummary:
    """What one run came to, as plain data."""

    error: Error | None
    gist: str
    failure: Site | None
    findings: tuple[Finding, ...]
    in_backward: bool
    """The error came out of the engine."""
    spelling: Spelling
    reached: Mapping[int, bool]
    """See `Ledger.reached`."""

    @classmethod
    def of(cls, context: RunContext, findings: tuple[Finding, ...]) -> RunSummary:
        error = None
        if context.error is not None:
            text = context.message.text if context.message else repr(context.error.args[:1])[1:-2]
            error = Error(type(context.error).__name__, text)
        gist = context.message.gist if context.message else ""
        modules = context.names.modules.values() if findings else ()
        layers = frozenset(kind.__name__ for name in modules for kind in type(name.value).__mro__)
        reached = dict(context.recorder.ledger.reached if context.recorder and error else {})
        spelling = Spelling(context.modules, layers)
        return cls(error, gist, context.failure, findings, context.in_backward, spelling, reached)

    @property
    def needs(self) -> ReplayNeeds:
        """A replay is run for the first finding."""
        return self.findings[0].needs if self.findings else ReplayNeeds()


def disagreement(first: RunSummary, replay: RunSummary) -> str | None:
    """How the replay ended differently, or None if it met the same fault."""
    if first.error is None:  # a silent fault
        wanted = first.findings[0]
        same = any(
            f.kind == wanted.kind and _same_line(f.culprit, wanted.culprit)
            for f in replay.findings[:1]
        )
        known = wanted.culprit is None and any(f.kind == wanted.kind for f in replay.findings[:1])
        return None if same or known else "it did not meet the same fault"
    if replay.gist and not replay.findings:
        return "its diagnosis failed"
    is_alike = [f.kind for f in replay.findings[:1]] == [f.kind for f in first.findings[:1]]
    if first.needs.while_compiling and is_alike:
        return None
    if replay.error is None:
        return "it ran without an error"
    if not replay.gist:
        return f"it raised {replay.error.type} instead"
    if not is_alike:
        return "it raised a different autograd error"
    is_reworded = first.needs.compiled
    if not (is_reworded or replay.gist == first.gist) or not _same_line(
        first.failure, replay.failure
    ):
        return "it raised a different autograd error"
    recorded = [f.culprit for f in first.findings[:1] if f.evidence == "recorded" and f.culprit]
    if recorded and not is_reworded and not _same_line(recorded[0], replay.findings[0].culprit):
        return "another line caused it this time"
    subjects = {first.needs.subject, replay.needs.subject}
    if is_reworded:  # the first of several overwritten tensors may be another
        subjects -= {facts.name for facts in replay.findings[0].tensors}
        subjects = subjects and {first.needs.subject, replay.needs.subject}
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


def doubts(
    site: Site | None,
    first: RunSummary,
    replay: RunSummary,
    scopes: list[Scope],
    ran: Collection[RanLine],
    sources: Sources,
) -> list[Site] | None:
    """None if the failed run must have passed a site of the replay too; else where it may have been."""
    if site is None or _same_line(site, first.failure):
        return None
    needs = first.needs if site is replay.findings[0].culprit else ReplayNeeds()
    same = same_values(first.needs, replay.needs)
    same_ops = needs.graph is not None and needs.graph == replay.needs.graph
    others = rivals(site, scopes, ran, needs, first.spelling, Likeness(same, same_ops), sources)
    return others if others or (not same and branches_within(site.user_frame, sources)) else None


def same_values(one: ReplayNeeds, other: ReplayNeeds) -> bool:
    if one.values is None or other.values is None or len(one.values) != len(other.values):
        return False
    return all(
        math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-8) or (a != a and b != b)
        for a, b in zip(one.values, other.values, strict=True)
    )
