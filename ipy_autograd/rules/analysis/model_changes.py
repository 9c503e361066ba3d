"""The statements since an optimizer was built that may have changed a model. None was recorded, so
some may not have run, and some may have handed the same parameters back."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ...code import syntax
from ...objects import Name, look_up
from ...record.context import RunContext
from . import assignments, freezing
from .assignments import Line

_KEEP_PARAMETERS = syntax.name_set("""
    train eval zero_grad parameters named_parameters state_dict requires_grad_ print clip_grad_norm_
""")


class Change(NamedTuple):
    """A statement that assigns or unfreezes what now holds some leaves."""

    line: Line
    holder: ast.expr
    leaves: list[Name]
    unfreezes: bool
    is_sure: bool

    @property
    def rebinds(self) -> bool:
        """Whether it gives a variable a whole new value."""
        return not self.unfreezes and isinstance(self.holder, ast.Name)


def under(value: object, leaves: list[Name]) -> list[Name]:
    parts = value.parameters() if issubclass(type(value), nn.Module) else [value]  # type: ignore[attr-defined]
    ids = set(map(id, parts))
    return [name for name in leaves if id(name.value) in ids]


def since(context: RunContext, built: Line) -> Iterator[Line]:
    """Newest first."""
    return itertools.takewhile(lambda x: x.node is not built.node, assignments.top_level(context))


def changes(context: RunContext, built: Line, leaves: list[Name]) -> Iterator[Change]:
    skips_frozen = "requires_grad" in ast.unparse(built.node)
    for line in since(context, built):
        value = getattr(line.node, "value", None)
        if value:
            for target in assignments.targets(line.node):
                found = under(look_up(target, context.namespace), leaves)
                if (
                    found
                    and isinstance(
                        value, (ast.Call, ast.Tuple, ast.Name, ast.Attribute, ast.Subscript)
                    )
                    and not _returns_self(value, target)
                ):
                    is_sure = not _is_given(target, value) and assignments.has_run(line, built)
                    yield Change(line, target, found, False, is_sure)
        holder = freezing.switched_by(line, on=True) if skips_frozen else None
        if holder and (found := under(look_up(holder, context.namespace), leaves)):
            yield Change(line, holder, found, True, assignments.has_run(line, built))


def modules_in(node: ast.AST, context: RunContext) -> list[object]:
    """The modules that the calls in some code are given, or are methods of."""
    values = (look_up(part, context.namespace) for call in _calls_in(node) for part in _given(call))
    return [value for value in values if issubclass(type(value), nn.Module)]


def may_change_a_model(statement: ast.AST, context: RunContext, holders: set[str]) -> bool:
    """`holders` are the variables through which the model can be reached."""

    def may_change(call: ast.Call) -> bool:
        function = look_up(call.func, context.namespace)
        if inspect.isfunction(function) and function.__globals__ is context.namespace:
            return True
        return syntax.callee(call) not in _KEEP_PARAMETERS and any(
            issubclass(type(look_up(part, context.namespace)), nn.Module)
            or getattr(part, "id", None) in holders
            for part in _given(call)
        )

    if hasattr(statement, "body"):
        return False  # its statements come one by one
    stores = not all(isinstance(target, ast.Name) for target in assignments.targets(statement))
    return stores or any(map(may_change, _calls_in(statement)))


def _calls_in(node: ast.AST) -> list[ast.Call]:
    return [call for call in ast.walk(node) if isinstance(call, ast.Call)]


def _given(call: ast.Call) -> list[ast.expr]:
    """A call's arguments, and the object whose method it calls."""
    owner = [call.func.value] if isinstance(call.func, ast.Attribute) else []
    return [*owner, *call.args, *(keyword.value for keyword in call.keywords)]


def _is_given(target: ast.expr, value: ast.expr) -> bool:
    """As in `model = wrap(model)`."""
    parts = (part for call in _calls_in(value) for part in _given(call))
    return ast.unparse(target) in map(ast.unparse, parts)


def _returns_self(value: ast.expr, target: ast.expr) -> bool:
    """As in `model = model.to(device)`."""
    name = syntax.callee(value)
    method = f"{ast.unparse(target)}.{name}"
    is_method = isinstance(value, ast.Call) and ast.unparse(value.func) == method
    return is_method and hasattr(nn.Module, name)
