"""The assignments and calls in the user's text. They give labels and suspects, and no culprit."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Collection
from typing import NamedTuple

import torch

from ...code import syntax
from ...code.index import scopes_in
from ...code.source import Unit
from ...objects import look_up
from ...record.context import RunContext
from ...report import Site


class Line(NamedTuple):
    """A statement or an expression, and the function that it is in."""

    unit: Unit
    node: ast.AST
    function: str = "<module>"

    def site(self, context: RunContext) -> Site:
        return Site((context.sources.frame_at(self.unit, self.node, self.function),))


def units_of(context: RunContext, site: Site | None) -> list[tuple[Unit, ast.Module]]:
    """The cells, newest first, and then the user's files that a site passes through."""
    frames = (frame for frame in (site.frames if site else ()) if frame.file and not frame.library)
    files = dict.fromkeys(map(context.sources.unit_of, frames))
    return [*context.history(), *((unit, unit.tree) for unit in files if unit.tree)]


def targets(node: ast.AST) -> list[ast.expr]:
    """What a statement assigns to, with tuples taken apart."""
    found = list(node.targets) if isinstance(node, ast.Assign) else []
    found += [node.target] if isinstance(node, ast.AnnAssign) and node.value else []
    for target in found:
        found += target.elts if isinstance(target, (ast.Tuple, ast.List)) else ()
    return [target for target in found if not isinstance(target, (ast.Tuple, ast.List))]


def in_methods(context: RunContext, kind: type, names: Collection[str] = ()) -> list[Line]:
    """All the syntax in some methods of a class and its bases, by default in all but torch's."""
    found = []
    for base in kind.__mro__:
        for name, member in vars(base).items():
            function = member.__func__ if isinstance(member, staticmethod) else member
            code = inspect.unwrap(function).__code__ if inspect.isfunction(function) else None
            if (
                code is None
                or (names and name not in names)
                or base.__module__.startswith("torch.")
            ):
                continue
            unit, shift = context.sources.locate(code)
            start = code.co_firstlineno + shift
            if unit.tree:
                for node in ast.walk(unit.tree):
                    if isinstance(node, ast.FunctionDef) and start == syntax.first_line(node):
                        parts = (part for statement in node.body for part in ast.walk(statement))
                        found += [Line(unit, part, f"{base.__name__}.{name}") for part in parts]
    return found


def in_constructor(context: RunContext, kind: type, attribute: str) -> list[Line]:
    """Where a class's `__init__` assigns to one of its attributes."""
    lines = in_methods(context, kind, ["__init__"])
    found = [x for x in lines if f"self.{attribute}" in map(ast.unparse, targets(x.node))]
    return [line for line in found if line.function == found[0].function]


def calls(context: RunContext, site: Site | None) -> list[Line]:
    """Every call in the cells and in a site's files. Of several alike, the newest."""
    found: dict[tuple[str, str], Line] = {}
    for unit, tree in units_of(context, site):
        for scope in scopes_in(unit, tree, "<module>"):
            for node in syntax.walk_scope(scope.node):
                if isinstance(node, ast.Call):
                    key = scope.name, unit.line(node.lineno).strip() + ast.unparse(node)
                    found.setdefault(key, Line(unit, node, scope.name))
    return list(found.values())


def compilations(context: RunContext) -> list[Line]:
    """The user's calls of `torch.compile` and `module.compile`, and their uses as decorators."""

    def compiles(function: ast.expr) -> bool:
        owner = look_up(getattr(function, "value", function), context.namespace)
        is_method = getattr(function, "attr", "") == "compile" and issubclass(
            type(owner), torch.nn.Module
        )
        return is_method or look_up(function, context.namespace) is torch.compile

    found = [x for x in calls(context, context.failure) if compiles(x.node.func)]  # type: ignore[attr-defined]
    decorated = {
        getattr(node, "name", ""): Line(unit, decorator)
        for unit, tree in reversed(units_of(context, context.failure))
        for node in ast.walk(tree)
        for decorator in getattr(node, "decorator_list", ())
        if compiles(decorator)
    }
    return [*found, *decorated.values()]
