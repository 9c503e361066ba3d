"""A parameter that should learn gets no gradient, or only zeros."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...fixes.edits.editing import Candidate, Documents, cst
from ...fixes.policy import FixPolicy
from ...record.context import RunContext
from ...record.evidence.records import Cut
from ...record.observers.dead_ends import DeadEnd
from ...record.observers.dead_terms import DeadTermObserver
from ...record.observers.training import LeafLog, TrainingObserver
from ...record.observers.updates import rates_of
from ...record.observers.zeros import ZeroObserver
from ...render.words import listed
from ...report import Finding
from ..analysis import cutting, training_logs
from ..builder import Explanation, FindingBuilder, Missing
from ..fixers import order, paths
from ..rule import Rule
from . import frozen, zero_gradient

_NOT_A_WAY_TO_FREEZE = (
    "escape", "exported", "rebuilt", "discrete", "gradient", "sparse", "gathered", "untracked",
    "cast", "compared", "checkpoint", "flat", "rounded", "normal", "sample", "sample-only",
    "rewrapped",
)  # fmt: skip
"""People freeze a part of a model with `detach` or `no_grad`. Nobody does so with these."""


@dataclass
class _Starved:
    """The leaves behind one cut."""

    blame: cutting.CutBlame
    end: DeadEnd
    logs: list[LeafLog] = field(default_factory=list)
    is_whole: bool = False
    """The weights include a whole parameter group, and nobody gives frozen weights a learning rate."""


def detect(context: RunContext) -> list[Finding]:
    training = training_logs.training_of(context)
    if training is None or not training.optimizers or not training.passes:
        return []
    found = [
        *findings(context, training),
        *zero_gradient.zero_gradients(context, training),
        *frozen.findings(context, training),
    ]
    return found or list(zero_gradient.dead_terms(context))


def findings(context: RunContext, training: TrainingObserver | None) -> list[Finding]:
    if training is None or not training.optimizers or not training.passes:
        return []
    is_starved = any(
        not log.was_reached for one in training.optimizers.values() for log in one.leaves
    )
    groups = _starved(
        context, training, training_logs.cuts_of(context, training) if is_starved else []
    )
    found = [_starved_finding(context, group) for group in groups]
    told = {group.blame.site.user_frame.place for group in groups if group.blame.site}
    held = {log.mark for steps in training.optimizers.values() for log in steps.leaves}
    for end, cut in training_logs.cuts_of(context, training, through_calls=False):
        if end.is_term and cut.kind != "frozen" and not held.isdisjoint(cut.upstream):
            blame = cutting.judge(context, [cut])
            is_librarys = blame.situation == "library-mode"  # such as a target or a baseline
            if blame.site and blame.site.user_frame.place not in told and not is_librarys:
                told.add(blame.site.user_frame.place)
                found.append(_term_finding(context, blame, end))
    return found


def _starved(
    context: RunContext, training: TrainingObserver, cuts: list[tuple[DeadEnd, Cut]]
) -> list[_Starved]:
    groups: dict[object, _Starved] = {}
    blames: dict[tuple[Cut, ...], cutting.CutBlame] = {}
    for steps in training.optimizers.values():
        rates = enumerate(rates_of(steps.optimizer()))
        reached = {log.group for log in steps.leaves if log.was_reached}
        reached |= {index for index, rate in rates if rate == 0}
        for log in (log for log in steps.leaves if not log.was_reached):
            if not (behind := [(end, cut) for end, cut in cuts if log.mark in cut.upstream]):
                continue
            key = tuple(cut for _, cut in behind)
            blame = blames[key] = blames.get(key) or cutting.judge(context, key)
            place = blame.site and blame.site.user_frame.place
            group = groups.setdefault(place, _Starved(blame, behind[0][0]))
            group.logs.append(log)
            group.is_whole |= log.group not in reached
    return list(groups.values())


def _may_be_meant(group: _Starved) -> bool:
    blame = group.blame
    if any(event.op != "step" for log in group.logs for event in log.writes):
        return True  # it is updated in another way, as a moving average is
    if group.is_whole:
        return False
    is_accident = blame.situation in _NOT_A_WAY_TO_FREEZE
    return not (is_accident and blame.site) or bool(blame.site and blame.site.frames[-1].library)


def _starved_finding(context: RunContext, group: _Starved) -> Finding:
    names, count = training_logs.names_of(context, group.logs), len(group.logs)
    subject = listed(names, count) if names else "a parameter" if count == 1 else "some parameters"
    zeros = group.end.cut.kind == "flat"
    headline = f"{subject} {'gets' if count == 1 else 'get'} {'only zeros for a' if zeros else 'no'} gradient"
    start = names[0] if names else "parameter"
    return _finding(context, group.blame, group.end, headline, start, _may_be_meant(group))


def _term_finding(context: RunContext, blame: cutting.CutBlame, end: DeadEnd) -> Finding:
    headline = "a term of the loss is a constant, so it changes no weight"
    return _finding(context, blame, end, headline, "parameters", blame.situation != "gradient")


def _finding(
    context: RunContext,
    blame: cutting.CutBlame,
    end: DeadEnd,
    headline: str,
    start: str,
    is_hint: bool,
) -> Finding:
    words = Explanation(headline, blame.why, blame.advice)
    builder = FindingBuilder(context)
    builder.chain(
        builder.node("tensor", start, "in the optimizer"),
        builder.event("cut", blame.op or "cut", blame.label, blame.site, True),
        builder.event("needed", "backward", "this backward stops there", context.site(end.needed)),
        breaks="zeros" if end.cut.kind == "flat" else "no history",
    )
    return builder.finish(
        words,
        blame.situation,
        Missing(blame.unknown),
        suspects=blame.suspects,
        is_hint=is_hint or bool(blame.suspects),
    )


def call_requires_grad(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_user_line(finding.culprit)
    if finding.facts.op and isinstance(node, cst.Assign):
        owner = document.code(node.targets[0].target).removesuffix(f".{finding.facts.op}")
        line = f"{owner}.requires_grad_({document.code(node.value)})"
        changes = document.replace(node, line)
        whole = order.in_block(document, document.statement(node), document.module)
        is_top_level = finding.culprit and finding.culprit.user_frame.function == "<module>"
        is_alone = whole is not None and not document.effects(whole).calls - {"parameters"}
        again = document.code(whole).replace(document.code(node), line)
        yield document.candidate(
            "call `requires_grad_`",
            changes,
            live=(again,) if is_top_level and is_alone else (),
            maths="those weights now learn",
            needs_trial=True,
        )


RULE = Rule(
    "missing-gradient",
    "Backward raises an error only if the whole loss has no history. If just one path is cut, the "
    "loss still falls, and the parameters behind the cut stay as they are.",
    detect=detect,
    observers=(TrainingObserver, ZeroObserver, DeadTermObserver),
    fixing=FixPolicy(
        paths.FIXERS, {"zeros": (), "still-frozen": (call_requires_grad,)}, is_cut=True
    ),
)
