"""Program slices: the statements or expressions that a value depends on, or that depend on it."""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from .index import Effects, Scope

T = TypeVar("T")
_NUMERIC = frozenset((*vars(builtins), "math", "statistics", "np", "numpy", "torch"))


def backward_slice(
    earlier: Sequence[T],
    needed: Iterable[str],
    effects: Callable[[T], Effects],
    takes: Callable[[T, set[str]], bool],
) -> tuple[list[T], set[str]]:
    """The statements that make some variables, and the variables that these still need.

    It goes through `earlier` from last to first. `takes` is given each statement with the
    variables that are needed after it, and decides whether the statement belongs to the slice.
    """
    taken, needed = [], set(needed)
    for statement in reversed(earlier):
        if takes(statement, needed):
            taken.append(statement)
            needed -= effects(statement).always_binds
            needed |= effects(statement).reads
    return taken[::-1], needed


def forward_slice(
    later: Sequence[T], changed: Iterable[str], effects: Callable[[T], Effects]
) -> list[T]:
    """The statements that bind something computed from the changed variables."""
    taken, changed = [], set(changed)
    for statement in later:
        if effects(statement).binds and changed & effects(statement).reads:
            taken.append(statement)
            changed |= effects(statement).binds
    return taken


class ValueSlice(NamedTuple):
    """The expressions of one scope whose values may end up in some starting expressions."""

    nodes: dict[ast.AST, int | None]
    """Each expression, with the position of the element that is wanted if only one is."""
    uses_parameters: bool


@functools.lru_cache(256)
def value_slice(
    scope: Scope, starts: tuple[ast.AST, ...], through_calls: bool = True
) -> ValueSlice:
    """The slice ignores order and branches, so it errs towards finding too much.

    Without `through_calls`, it leaves out the arguments of all calls but those of Python's and the
    numeric libraries' own functions.
    """
    nodes: dict[ast.AST, int | None] = {}
    pending: list[tuple[ast.AST, int | None]] = [(start, None) for start in starts]
    seen: set[str] = set()
    while pending:
        expression, element = pending.pop()
        for node in ast.walk(expression) if through_calls else _parts(expression, starts):
            nodes[node] = element if node is expression else None
            name = ast.unparse(node) if isinstance(node, (ast.Name, ast.Attribute)) else None
            if name and name not in seen:
                seen.add(name)
                pending += [found[:2] for found in scope.assignments.get(name, ())]
    return ValueSlice(nodes, bool(seen & scope.parameters - {"self"}))


def _parts(node: ast.AST, starts: tuple[ast.AST, ...]) -> Iterator[ast.AST]:
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call) and node not in starts:
        root = ast.unparse(node.func).partition(".")[0]
        children = children if root in _NUMERIC else [node.func]
    for child in children:
        yield from _parts(child, starts)
