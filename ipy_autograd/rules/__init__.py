"""The rules, one for each kind. Nothing here imports torch until a rule is needed."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import pkgutil
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..errors import contained, host_has_room, is_out_of_memory
from ..needs import Condition, ReplayNeeds
from ..report import Finding, Graph, Label, Lines
from ..torchapi.message import Message

if TYPE_CHECKING:
    from ..record.context import RunContext
    from .rule import Rule

_TYPES = (RuntimeError, ValueError, TypeError, AttributeError, AssertionError, IndexError)
_IGNORE = re.compile(r"#\s*autograd:\s*ignore\[([^]]*)\]")


@functools.cache
def by_kind() -> dict[str, Rule]:
    names = (found.name for found in pkgutil.walk_packages(__path__, f"{__name__}."))
    rules = [getattr(importlib.import_module(name), "RULE", None) for name in names]
    return {rule.kind: rule for rule in reversed(rules) if rule is not None}


def classify(error: BaseException | None) -> Message | None:
    """The facts of an autograd error, or None for any other."""
    with contained():
        return _classify(error)
    return None


def _classify(error: BaseException | None) -> Message | None:
    if not isinstance(error, _TYPES) or "torch" not in sys.modules:
        return None
    text = error.args[0] if error.args else None  # not str(error), which can run user code
    if not isinstance(text, str) or (isinstance(error, AttributeError) and "NoneType" not in text):
        return None
    if is_out_of_memory(error) and not host_has_room():
        return None
    candidates = [
        (rule, situation, pattern)
        for rule in by_kind().values()
        for situation, pattern in rule.messages
        if re.search(pattern, text)
    ]
    for rule, situation, _ in sorted(candidates, key=lambda found: not found[2]):
        if rule.confirm is None or rule.confirm(error, situation):
            return Message(text, rule.kind, situation)
    return None


class Survey(NamedTuple):
    """What the rules make of one run."""

    findings: tuple[Finding, ...]
    """The one behind the error, if there was one, then the independent faults."""
    hints: tuple[Finding, ...]
    silenced: int
    broken: tuple[str, ...] = ()
    """The kinds whose rules met a bug."""


def survey(context: RunContext) -> Survey:
    rules = by_kind()
    explained, found, broken = [], list[Finding](), list[str]()
    if context.message and (explain := (rule := rules[context.message.kind]).explain):
        with contained():
            explained = with_rule_details(rule, explain(context), context)
            explained = [_if_compiling(finding, context) for finding in explained]
    if context.recorder:
        for rule in rules.values():
            told = {
                f.culprit and f.culprit.frames[-1].place for f in explained if f.kind == rule.kind
            }
            if rule.detect and not (rule.once and told):
                broken.append(rule.kind)
                with contained():
                    new = with_rule_details(rule, rule.detect(context), context)
                    found += [
                        f for f in new if (f.culprit and f.culprit.frames[-1].place) not in told
                    ]
                    broken.pop()
    return sorted_out(explained, found)._replace(broken=tuple(broken))


def _if_compiling(finding: Finding, context: RunContext) -> Finding:
    """The compiler's traceback ends at the call of the compiled code, which is no culprit. A replay
    runs that code eagerly, and finds the line."""
    from ..torchapi import internals

    if not internals.is_from_compiler(context.error):
        return finding
    needs = dataclasses.replace(finding.needs, compiled=True, while_compiling=True)
    if finding.culprit is None or finding.culprit.frames != getattr(context.failure, "frames", ()):
        return dataclasses.replace(finding, needs=needs)
    return dataclasses.replace(
        finding,
        culprit=None,
        labels=(Label("needed", "this calls the compiled code that does it", finding.culprit),),
        chain=Graph(),
        unknown="The line inside the compiled code is not known.",
        incomplete=True,
        needs=needs,
    )


def answered(finding: Finding, lines: Mapping[Condition, Lines]) -> Finding:
    """The finding again, with the answers to its question."""
    assert finding.needs.question is not None
    told = finding.needs.question.answered(lines)
    is_open = not all(one.site for one in lines.values())
    return dataclasses.replace(
        told,
        kind=finding.kind,
        lesson=finding.lesson,
        evidence="replayed" if told.culprit and not finding.culprit else finding.evidence,
        incomplete=False,
        needs=finding.needs if is_open else ReplayNeeds(),
    )


def sorted_out(explained: Sequence[Finding], found: list[Finding]) -> Survey:
    """`explained` are the findings behind an error, and `found` the silent ones."""
    rules = by_kind()
    kinds = {finding.kind for finding in found if not finding.is_hint}
    found = [finding for finding in found if kinds.isdisjoint(rules[finding.kind].follows_from)]
    found = [finding for finding in found if not (finding.is_hint and _is_a_librarys(finding))]
    kept = [finding for finding in found if not is_silenced(finding)]
    faults = sorted((f for f in kept if not f.is_hint), key=lambda f: not rules[f.kind].once)
    hints = tuple(finding for finding in kept if finding.is_hint)
    return Survey((*explained, *faults), hints, len(found) - len(kept))


def _is_a_librarys(finding: Finding) -> bool:
    """Whether it is about code that the user only calls, whose authors will have meant it."""
    marked = (*finding.suspects, *(label.site for label in finding.labels if not finding.suspects))
    sites = (finding.culprit,) if finding.culprit else marked
    return bool(sites) and all(site.frames[-1].library for site in sites)


def is_silenced(finding: Finding) -> bool:
    """By a comment on the blamed line or on one that called it; without one, on any marked line."""
    sites = [finding.culprit] if finding.culprit else [label.site for label in finding.labels]
    comments = (_IGNORE.search(frame.source) for site in sites for frame in site.frames)
    return any(finding.kind in re.split(r"[\s,]+", found[1]) for found in comments if found)


def with_rule_details(rule: Rule, findings: list[Finding], context: RunContext) -> list[Finding]:
    """The findings, with their rule's kind and lesson, and with how they were found."""
    recorder = context.recorder
    evidence = "inferred"
    if recorder is not None:
        evidence = "replayed" if recorder.ledger.is_replay else "recorded"
    return [
        dataclasses.replace(f, kind=rule.kind, lesson=rule.lesson, evidence=evidence)
        for f in findings
    ]
