"""Follows a value through Python variables, where no tensor carries it: `.item()`, numpy, lists.

A backward slice over the source, without regard to order or branches. It errs towards finding too
much, and too much means "unknown".
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...code import syntax
from ...code.source import Sources
from ...report import Frame, Site

_GROWERS = ("append", "extend", "add", "insert", "update")


class Slice:
    """The expressions of one function whose values may end up in some starting expressions."""

    def __init__(self, sources: Sources, frame: Frame, starts: list[ast.AST]) -> None:
        self.unit = sources.unit_of(frame)
        tree = self.unit.tree or ast.Module([], [])
        self.scope = syntax.path_in_scope(tree, frame.line)[0]
        self.nodes: dict[ast.AST, int | None] = {}
        """Each with the index of the tuple element that is wanted of it, if only one is."""
        self.free: set[str] = set()
        pending: list[tuple[ast.AST, int | None]] = [(start, None) for start in starts]
        seen: set[str] = set()
        while pending:
            expression, index = pending.pop()
            for node in ast.walk(expression):
                self.nodes[node] = index if node is expression else None
                name = ast.unparse(node) if isinstance(node, (ast.Name, ast.Attribute)) else None
                if name and name not in seen:
                    seen.add(name)
                    values = list(self._assigned_to(name))
                    pending += values
                    if isinstance(node, ast.Name):
                        self.free.add(name)

    def _assigned_to(self, name: str) -> Iterator[tuple[ast.AST, int | None]]:
        for node in syntax.walk_scope(self.scope):
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    yield from _matching(name, target, node.value)
            elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
                yield from _matching(name, node.target, node.value)
            elif isinstance(node, ast.For) and name in syntax.names_in(node.target):
                yield node.iter, None
            elif (
                isinstance(node, ast.Call)
                and isinstance(node.func, ast.Attribute)
                and node.func.attr in _GROWERS
                and _holder(node.func.value) == name
            ):
                yield from ((argument, None) for argument in node.args)

    def parameters(self) -> bool:
        """Whether the slice draws on the function's arguments."""
        arguments = getattr(self.scope, "args", None)
        names = (
            {a.arg for a in ast.walk(arguments) if isinstance(a, ast.arg)} if arguments else set()
        )
        return bool((names - {"self"}) & self.free)


def _holder(node: ast.AST) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    return ast.unparse(node)


def _matching(name: str, target: ast.AST, value: ast.AST) -> Iterator[tuple[ast.AST, int | None]]:
    if not isinstance(target, (ast.Tuple, ast.List)):
        if _holder(target) == name:
            yield value, None
        return
    for index, part in enumerate(target.elts):
        if name in map(ast.unparse, ast.walk(part)):
            paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
            yield (value.elts[index], None) if paired else (value, index)  # type: ignore[attr-defined]


def reaches(sources: Sources, escape: Site, entry: Site) -> bool:
    """Whether what left torch at `escape` may be what came back at `entry`."""
    frames = [frame for frame in entry.frames if not frame.library]
    leaving = [frame for frame in escape.frames if not frame.library]
    for frame in reversed(frames):
        if (start := sources.node_at(frame)) is None:
            return False
        found = Slice(sources, frame, [start])
        for depth, other in enumerate(leaving):
            node = sources.node_at(other)
            if node in found.nodes and _returned(sources, leaving[depth + 1 :], found.nodes[node]):
                return True
        if not found.parameters():
            break
    return False


def _returned(sources: Sources, frames: list[Frame], index: int | None) -> bool:
    """Whether each of these nested calls returns what its frame was computing."""
    for frame in frames:
        tree = sources.unit_of(frame).tree
        if tree is None or frame.function.endswith(">"):  # a lambda or a comprehension
            continue
        results: list[ast.AST] = []
        for node in syntax.walk_scope(syntax.path_in_scope(tree, frame.line)[0]):
            if isinstance(node, (ast.Return, ast.Yield)) and node.value is not None:
                parts = node.value.elts if isinstance(node.value, ast.Tuple) else []
                results.append(
                    parts[index] if index is not None and index < len(parts) else node.value
                )
        found, node_here = Slice(sources, frame, results), sources.node_at(frame)
        if node_here not in found.nodes:
            return False
        index = found.nodes[node_here]
    return True
