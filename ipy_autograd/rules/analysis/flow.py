"""Follows a value through Python variables, where no tensor carries it: `.item()`, numpy, lists.

It errs towards finding too much, and too much means that the culprit is unknown.
"""

from __future__ import annotations

import ast

from ...code.index import scope_at
from ...code.slicing import value_slice
from ...code.source import Sources
from ...report import Frame, Site


def reaches(sources: Sources, escape: Site, entry: Site) -> bool:
    """Whether what left torch at `escape` may be what came back at `entry`."""
    frames = [frame for frame in entry.frames if not frame.library]
    leaving = [frame for frame in escape.frames if not frame.library]
    for frame in reversed(frames):
        if (start := sources.node_at(frame)) is None:
            return False
        found = value_slice(scope_at(sources.unit_of(frame), frame.line), (start,))
        for depth, other in enumerate(leaving):
            node = sources.node_at(other)
            if node in found.nodes and _returned(sources, leaving[depth + 1 :], found.nodes[node]):
                return True
        if not found.uses_parameters:
            break
    return False


def _returned(sources: Sources, frames: list[Frame], element: int | None) -> bool:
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
        found, node_here = value_slice(scope, tuple(results)), sources.node_at(frame)
        if node_here not in found.nodes:
            return False
        element = found.nodes[node_here]
    return True
