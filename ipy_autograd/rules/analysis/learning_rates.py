"""The lines that built an optimizer and its schedule."""

from __future__ import annotations

import ast

from ...code import syntax
from ...code.index import scopes_in
from ...objects import attributes, look_up
from ...record.context import RunContext
from ...record.observers.assembly import AssemblyObserver
from ...report import Site
from . import assignments
from .assignments import Line


def builder_of(context: RunContext, optimizer: object) -> Line | Site | None:
    """The assignment that made an optimizer or a schedule, or else the recorded call that built it."""
    assembly = context.observed(AssemblyObserver)
    site = context.site(assembly.built.get(id(optimizer))) if assembly else None

    def fits(line: Line) -> bool:
        value = getattr(line.node, "value", None)
        maker = look_up(value.func, context.namespace) if isinstance(value, ast.Call) else None
        is_other = isinstance(maker, type) and maker is not type(optimizer)
        targets = (look_up(t, context.namespace) for t in assignments.targets(line.node))
        return not is_other and any(target is optimizer for target in targets)

    lines = list(filter(fits, assignments.top_level(context))) if optimizer else []
    lines = [line for line in lines if line.is_on(context, site)] or lines
    return lines[0] if lines and (not lines[1:] or assignments.has_run(lines[0])) else site


def schedules_of(context: RunContext, optimizer: object) -> list[object]:
    """The outermost of the schedules that control an optimizer."""
    assembly = context.observed(AssemblyObserver)
    known = [name.value for name in context.names.schedulers if name.path == name.root]
    known = known or [name.value for name in context.names.schedulers]
    known = known or (assembly.schedules.values() if assembly else [])
    return [one for one in known if attributes(one).get("optimizer") is optimizer]


def setter(context: RunContext, optimizer: object, by_schedule: bool = False) -> Site | None:
    """The line that set an optimizer's learning rate, if just one line can have."""
    schedules = schedules_of(context, optimizer) if by_schedule else [optimizer]
    if len(schedules) != 1 or hand_setters(context):
        return None
    built = builder_of(context, schedules[0])
    return built.site(context) if isinstance(built, Line) else built


def hand_setters(context: RunContext) -> list[Line]:
    """The user's assignments to a group's `"lr"`."""
    return [
        Line(unit, node, scope.name)
        for unit, tree in assignments.units_of(context, None)
        if "lr" in unit.text
        for scope in scopes_in(unit, tree)
        for node in scope.nodes
        if isinstance(node, (ast.Assign, ast.AugAssign))
        and ast.unparse(syntax.written_by(node) or ast.Pass()).endswith("['lr']")
    ]


def is_never_zero(context: RunContext, built: Line | Site | None) -> bool:
    """Whether the statement that built an optimizer gave all of it a rate that is plainly not zero."""
    call = getattr(built.node, "value", None) if isinstance(built, Line) else None
    if (
        not isinstance(call, ast.Call)
        or not call.args
        or syntax.callee(call.args[0]) != "parameters"
    ):
        return False
    given = [*call.args[1:2], *(k.value for k in call.keywords if k.arg in ("lr", None))]
    rates = (
        getattr(one, "value", None)
        if isinstance(one, ast.Constant)
        else look_up(one, context.namespace)
        for one in given
    )
    return all(type(rate) in (int, float) and rate for rate in rates)
