"""An index of the user's code: its scopes, and what each statement reads, binds and assigns.

Each fact is computed once for each scope, so the time to write a report grows no faster than the code.
"""

from __future__ import annotations

import ast
import collections
import functools
from collections.abc import Iterator
from typing import NamedTuple, cast

from ..report import Site
from . import syntax
from .source import Sources, Unit

_GROWERS = ("append", "extend", "add", "insert", "update", "setdefault", "appendleft")
_EMPTY = ast.Module([], [])


class Assignment(NamedTuple):
    """A value that a scope gives to a variable or an attribute, or adds to a container."""

    value: ast.expr
    element: int | None
    """If the value is unpacked, the position of the element that the name gets."""
    node: ast.AST


class Scope:
    """A function, or the top level of a cell or a file. Get one from `scope_at` or `scopes_in`."""

    def __init__(self, unit: Unit, node: ast.AST, name: str) -> None:
        self.unit, self.node, self.name = unit, node, name

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        """The scope's syntax, without the bodies of the functions and classes that it defines."""
        return list(syntax.walk_scope(self.node))

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: n for n in ast.walk(self.node) for child in ast.iter_child_nodes(n)}

    @functools.cached_property
    def parameters(self) -> frozenset[str]:
        arguments = getattr(self.node, "args", None)
        found = ast.walk(arguments) if arguments else ()
        return frozenset(node.arg for node in found if isinstance(node, ast.arg))

    @functools.cached_property
    def assignments(self) -> dict[str, list[Assignment]]:
        """By the code of each target, such as `self.losses`, all that flows into it."""
        found = collections.defaultdict(list)
        for node in self.nodes:
            for target, value, element in flows_in(node):
                found[syntax.container_of(target)].append(Assignment(value, element, node))
        return dict(found)

    @functools.cached_property
    def uses(self) -> dict[str, list[ast.expr]]:
        """By their code, the variables, attributes and subscripts that it mentions."""
        found: dict[str, list[ast.expr]] = collections.defaultdict(list)
        for node in ast.walk(self.node):
            if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
                found[ast.unparse(node)].append(node)
        return dict(found)

    def site(self, node: ast.AST, sources: Sources) -> Site:
        return Site((sources.frame_at(self.unit, node, self.name),))


def flows_in(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr, int | None]]:
    """Each target that this very node assigns or adds to, with the parts of its `Assignment`."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from _unpacked(target, node.value)
    elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
        yield node.target, node.value, None
    elif isinstance(node, ast.For):
        yield from ((n, node.iter, None) for n in ast.walk(node.target) if isinstance(n, ast.Name))
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _GROWERS:
        container = cast(ast.Attribute, node.func).value
        yield from ((container, argument, None) for argument in node.args)


def _unpacked(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr, int | None]]:
    if not isinstance(target, (ast.Tuple, ast.List)):
        yield target, value, None
        return
    for position, part in enumerate(target.elts):
        part = part.value if isinstance(part, ast.Starred) else part
        if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts):
            yield from _unpacked(part, value.elts[position])
        else:
            yield from ((name, value, position) for name, _, _ in _unpacked(part, value))


@functools.lru_cache(4096)
def _scope(unit: Unit, node: ast.AST, name: str) -> Scope:
    return Scope(unit, node, name)


def scope_at(unit: Unit, line: int) -> Scope:
    """The function or the top level that runs a line."""
    node = syntax.path_in_scope(unit.tree or _EMPTY, line)[0]
    return _scope(unit, node, getattr(node, "name", "<module>"))


def scopes_in(unit: Unit, node: ast.AST, name: str = "<module>") -> Iterator[Scope]:
    """A definition or a top level, followed by the functions inside it."""
    scope = _scope(unit, node, name)
    is_class = isinstance(node, ast.ClassDef)
    if not is_class:
        yield scope
    for inner in scope.nodes:
        if isinstance(inner, (*syntax.SCOPES, ast.ClassDef)):
            own = getattr(inner, "name", "<lambda>")
            yield from scopes_in(unit, inner, f"{name}.{own}" if is_class else own)


class Effects(NamedTuple):
    """What one statement does with variables, judging by its text."""

    reads: frozenset[str]
    """The variables whose earlier value it may use."""
    binds: frozenset[str]
    always_binds: frozenset[str]
    """The variables that it binds on every path."""
    writes: frozenset[str]
    """The variables through which it writes in place, or sets an attribute or an item."""
    calls: frozenset[str]
    """The names of the functions and methods that it calls."""


@functools.lru_cache(1 << 15)
def effects_of(statement: ast.stmt) -> Effects:
    nodes = [statement]
    if not isinstance(statement, syntax.DEFINITIONS):
        nodes += syntax.walk_scope(statement)  # type: ignore[arg-type]
    written = [syntax.written_by(node) for node in nodes]
    for node in nodes:
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            written.append(node)
    return Effects(
        frozenset(syntax.reads_before_binding([statement])),
        frozenset(syntax.bound_by(statement)),
        frozenset(_always_bound(statement)),
        frozenset(filter(None, map(syntax.root_name, written))),
        frozenset(filter(None, map(syntax.callee, nodes))),
    )


def _always_bound(statement: ast.stmt) -> set[str]:
    def by_block(block: list[ast.stmt]) -> set[str]:
        return {name for inner in block for name in _always_bound(inner)}

    if isinstance(statement, ast.If):
        return by_block(statement.body) & by_block(statement.orelse)
    if isinstance(statement, (ast.With, ast.Try, ast.For)):
        return by_block(statement.body)
    return set() if isinstance(statement, (ast.While, ast.Match)) else syntax.bound_by(statement)
