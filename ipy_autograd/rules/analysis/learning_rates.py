"""What built an optimizer, and what set its learning rate."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ...needs import Condition
from ...objects import attributes
from ...record.context import RunContext
from ...record.observers.assembly import AssemblyObserver
from ...record.observers.updates import rates_of
from ...report import Site
from .. import needs_for

_SETS_A_RATE = r"\blr\b|load_state_dict|LR\(|sched"


def builder_of(context: RunContext, optimizer: object) -> Site | Condition | None:
    """The recorded line that built an optimizer or a schedule, or else the question for it."""
    assembly = context.observed(AssemblyObserver)
    if site := context.site(assembly.built.get(id(optimizer)) if assembly else None):
        return site
    names = (*context.names.optimizers.values(), *context.names.schedulers)
    name = next((name for name in names if name.value is optimizer), None)
    return needs_for.condition(context, name, lambda *_: True, type(optimizer).__name__)


def schedules_of(context: RunContext, optimizer: object) -> list[object]:
    """The outermost of the schedules that control an optimizer."""
    assembly = context.observed(AssemblyObserver)
    known = [name.value for name in context.names.schedulers if name.path == name.root]
    known = known or [name.value for name in context.names.schedulers]
    known = known or (assembly.schedules.values() if assembly else [])
    return [one for one in known if attributes(one).get("optimizer") is optimizer]


def setter(
    context: RunContext, optimizer: object, groups: Collection[int]
) -> Site | Condition | None:
    """What gave some parameter groups the rates that they have now, or that their schedule scales."""
    assembly, wanted = context.observed(AssemblyObserver), _own_rates(optimizer, groups)
    first = assembly.first_rates.get(id(optimizer)) if assembly else None
    if first is not None and wanted == [rate for at, rate in enumerate(first) if at in groups]:
        return builder_of(context, optimizer)

    def has_them(subject: object, variables: Mapping[str, object]) -> bool:
        return _own_rates(subject, groups) == wanted

    name = context.names.optimizers.get(id(optimizer))
    return needs_for.condition(context, name, has_them, _SETS_A_RATE)


def _own_rates(optimizer: object, groups: Collection[int]) -> list[Any]:
    """A schedule keeps the rate that it scales. A rate of zero stays zero, whatever that one is."""
    pairs = zip(attributes(optimizer).get("param_groups", ()), rates_of(optimizer), strict=True)
    rates = (rate and float(group.get("initial_lr") or rate) for group, rate in pairs)
    return [rate for at, rate in enumerate(rates) if at in groups]


def scheduler(context: RunContext, optimizer: object) -> Site | Condition | None:
    """What built the one schedule whose latest rates are those of an optimizer."""
    schedules = schedules_of(context, optimizer)
    if len(schedules) != 1 or attributes(schedules[0]).get("_last_lr") != rates_of(optimizer):
        return None
    built = builder_of(context, schedules[0])
    if isinstance(built, Site) or "_schedulers" in attributes(schedules[0]):
        return built

    def is_scheduled(subject: object, variables: Mapping[str, object]) -> bool:
        return any("initial_lr" in group for group in attributes(subject).get("param_groups", ()))

    name = context.names.optimizers.get(id(optimizer))
    return needs_for.condition(context, name, is_scheduled, _SETS_A_RATE)
