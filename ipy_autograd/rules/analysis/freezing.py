"""The code that freezes weights, and the code that sets out to unfreeze them and fails."""

from __future__ import annotations

import ast
import difflib
import inspect
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from ...code import syntax
from ...code.index import scope_at
from ...objects import Name, attributes, look_up
from ...record.context import RunContext
from . import assignments
from .assignments import Line

_FLAG = "requires_grad"
_SWITCHES = {
    True: re.compile(r"([\w.\[\]'-]+)\.requires_grad(?: = True|_\((?:True)?\))"),
    False: re.compile(r"([\w.\[\]'-]+)\.requires_grad(?: = False|_\(False\))"),
}


class FailedUnfreezing(NamedTuple):
    """A line that was meant to let the weights of a module learn."""

    line: Line
    holder: Name
    attribute: str = ""
    """The plain attribute that it has set, if it has set one."""


def freezing_lines(context: RunContext) -> dict[int, Line]:
    """By the id of each weight, the latest statement that is sure to have frozen it."""
    scopes = [(line, context.namespace) for line in assignments.top_level(context)]
    kinds: dict[type, list[Line]] = {}
    for name in context.names.modules.values():
        kind = type(name.value)
        if kind not in kinds:
            lines = assignments.in_methods(context, kind, ["__init__"])
            kinds[kind] = [
                x for x in lines if isinstance(x.node, ast.stmt) and switched_by(x, False)
            ]
        scopes += [(line, {"self": name.value}) for line in kinds[kind]]
    found: dict[int, Line] = {}
    for line, variables in scopes:
        if (holder := switched_by(line, False)) and assignments.has_run(line):
            value = look_up(holder, variables)
            for weight in value.parameters() if isinstance(value, nn.Module) else [value]:
                found.setdefault(id(weight), line)
    return found


def switched_by(line: Line, on: bool) -> ast.expr | None:
    """`m` for `m.requires_grad_(on)`, and for `p.requires_grad = on` in a loop over its parameters."""
    if hasattr(line.node, "body") or line.unit.tree is None:
        return None
    if (found := _SWITCHES[on].fullmatch(ast.unparse(line.node))) is None:
        return None
    for loop in syntax.path_to(line.unit.tree, getattr(line.node, "lineno", 0)):
        if isinstance(loop, ast.For) and found[1] in syntax.names_in(loop.target):
            return getattr(getattr(loop.iter, "func", None), "value", None)
    return ast.parse(found[1], mode="eval").body


def failed_unfreezing(context: RunContext) -> Iterator[FailedUnfreezing]:
    yield from _plain_attributes(context)
    yield from _helpers(context)


def _is_frozen(value: nn.Module | torch.Tensor) -> bool:
    weights = list(value.parameters()) if isinstance(value, nn.Module) else [value]
    return bool(weights) and not any(weight.requires_grad for weight in weights)


def _plain_attributes(context: RunContext) -> Iterator[FailedUnfreezing]:
    """Python accepts `module.requires_grad = True` and `weight.require_grad = True`, and torch
    reads neither."""
    weights = (name for name in context.names.tensors if isinstance(name.value, nn.Parameter))
    seen = set()
    for name in (*context.names.modules.values(), *weights):
        flags = [
            key for key, value in attributes(name.value).items() if value is True and "grad" in key
        ]
        if flags:
            for flag in difflib.get_close_matches(_FLAG, flags, cutoff=0.85):
                if flag in seen or not _is_frozen(name.value):
                    continue
                seen.add(flag)
                lines = [
                    line for line in _stores(context, flag) if _may_be(context, line, name.value)
                ]
                if len({ast.unparse(line.node) for line in lines}) == 1:
                    yield FailedUnfreezing(lines[0], name, flag)


def _stores(context: RunContext, flag: str) -> Iterator[Line]:
    for unit, tree in assignments.units_of(context, None):
        if flag in unit.text:
            for node in ast.walk(tree):
                is_off = getattr(getattr(node, "value", None), "value", True) is False
                if not is_off and any(
                    getattr(t, "attr", "") == flag for t in assignments.targets(node)
                ):
                    yield Line(unit, node, scope_at(unit, getattr(node, "lineno", 0)).name)


def _may_be(context: RunContext, line: Line, holder: object) -> bool:
    """Whether an assignment's target can be an attribute of the holder."""
    owner = getattr(assignments.targets(line.node)[0], "value", None)
    value = look_up(owner, context.namespace) if owner and line.function == "<module>" else None
    return value is None or isinstance(value, nn.Module) == isinstance(holder, nn.Module)


def _helpers(context: RunContext) -> Iterator[FailedUnfreezing]:
    """A function that the recorded cell calls to switch a module on, and that changes no flag."""
    unit = next((unit for unit, _ in context.cells()), None)
    for line in assignments.top_level(context):
        call = line.node.value if isinstance(line.node, ast.Expr) else None
        if line.unit is not unit:
            break
        if not isinstance(call, ast.Call) or not assignments.has_run(line):
            continue
        owner = getattr(call.func, "value", None)
        given = [part for part in (owner, *call.args) if part is not None]
        names = (context.names.modules.get(id(look_up(part, context.namespace))) for part in given)
        holder = next(filter(None, names), None)
        if holder is None or not _is_frozen(holder.value) or _was_flagged(context, holder.value):
            continue
        if inner := _switch_in(context, call, holder.value):
            yield FailedUnfreezing(inner, holder)


def _was_flagged(context: RunContext, module: nn.Module) -> bool:
    records = map(context.record, module.parameters())
    return any(record and record.flagged for record in records)


def _switch_in(context: RunContext, call: ast.Call, module: nn.Module) -> Line | None:
    """The one assignment to `requires_grad` in the called function, if this call gives it True."""
    is_method = isinstance(call.func, ast.Attribute)
    function = (
        inspect.getattr_static(module, syntax.callee(call), None)
        if is_method
        else look_up(call.func, context.namespace)
    )
    if not inspect.isfunction(function):
        return None
    unit, shift = context.sources.locate(function.__code__)
    definitions = (n for n in ast.walk(unit.tree or ast.Pass()) if isinstance(n, ast.FunctionDef))
    start = function.__code__.co_firstlineno + shift
    definition = next((n for n in definitions if syntax.first_line(n) == start), None)
    if definition is None or unit.library:
        return None
    parameters = [argument.arg for argument in definition.args.args][is_method:]
    passed = dict(zip(parameters, call.args, strict=False)) | {
        k.arg or "": k.value for k in call.keywords
    }
    stores = [
        n
        for n in ast.walk(definition)
        if any(getattr(t, "attr", "") == _FLAG for t in assignments.targets(n))
    ]
    if len(stores) != 1:
        return None
    value = getattr(stores[0], "value", None)
    value = passed.get(value.id) if isinstance(value, ast.Name) else value
    is_on = isinstance(value, ast.Constant) and value.value is True
    # With further arguments, such as an epoch or a count of layers, it may be meant to do nothing yet.
    is_plain = all(
        one is value or look_up(one, context.namespace) is module for one in passed.values()
    )
    return Line(unit, stores[0], definition.name) if is_on and is_plain else None
