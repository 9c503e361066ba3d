"""Follows a value through Python, where no tensor carries it: `.item()`, numpy, lists.

The recording has the escapes that came before an entry, and the one whose very numbers came back.
Numbers that Python code has changed on the way cannot be recognised. Among the escapes of the user's
own code, the text then rules out those whose result the entry does not use.
"""

from __future__ import annotations

import ast

from ...code.index import scope_at
from ...code.slicing import value_slice
from ...code.source import Sources, is_users
from ...record.context import RunContext
from ...record.evidence.records import Cut, Event
from ...report import Frame


def sources_of(context: RunContext, entry: Cut, through_calls: bool) -> list[Cut]:
    """The escapes whose values an entry may have brought back.

    Without `through_calls`, a value that is given to a function, such as a simulator's `step`, is
    not taken to come back in its result.
    """
    found = [entry.source] if entry.source else []
    for escape in entry.escapes:
        if escape is entry.source or _users_steps(escape.event) == _users_steps(entry.event):
            continue  # both lie in one call of a library, of which the user's text says nothing
        leaving, entering = (_users_frames(context, cut.event) for cut in (escape, entry))
        if _reaches(context.sources, leaving, entering, through_calls):
            found.append(escape)
    return found


def _users_steps(event: Event | None) -> list[tuple[int, int]]:
    return [(id(code), at) for code, at, _ in (event.stack if event else ()) if is_users(code)]


def _users_frames(context: RunContext, event: Event | None) -> tuple[Frame, ...]:
    return context.sources.frames(tuple(s for s in event.stack if is_users(s[0]))) if event else ()


def _reaches(
    sources: Sources, leaving: tuple[Frame, ...], entering: tuple[Frame, ...], through_calls: bool
) -> bool:
    for frame in reversed(entering):
        if (start := sources.node_at(frame)) is None:
            return False
        starts = _inputs_of(start, frame is entering[-1])
        found = value_slice(scope_at(sources.unit_of(frame), frame.line), starts, through_calls)
        for depth, other in enumerate(leaving):
            node, inner = sources.node_at(other), leaving[depth + 1 :]
            if node in found.nodes and _returned(sources, inner, found.nodes[node], through_calls):
                return True
        if not found.uses_parameters:
            break
    return False


def _inputs_of(running: ast.AST, is_innermost: bool) -> tuple[ast.AST, ...]:
    """A loop's body is no input of its iterator, and a call's result is none of the code inside it."""
    if isinstance(running, (ast.For, ast.comprehension)):
        return (running.iter,)
    is_call = isinstance(running, ast.Call) and not is_innermost
    return tuple(ast.iter_child_nodes(running)) if is_call else (running,)


def _returned(
    sources: Sources, frames: tuple[Frame, ...], element: int | None, through_calls: bool
) -> bool:
    """Whether each of these nested calls returns what its frame was computing."""
    for frame in frames:
        unit = sources.unit_of(frame)
        if unit.tree is None or frame.function.endswith(">"):  # a lambda or a comprehension
            continue
        scope, results = scope_at(unit, frame.line), list[ast.AST]()
        for node in scope.nodes:
            if isinstance(node, (ast.Return, ast.Yield)) and node.value is not None:
                parts = node.value.elts if isinstance(node.value, ast.Tuple) else []
                is_part = element is not None and element < len(parts)
                results.append(parts[element or 0] if is_part else node.value)
        found, node_here = value_slice(scope, tuple(results), through_calls), sources.node_at(frame)
        if node_here not in found.nodes:
            return False
        element = found.nodes[node_here]
    return True
