"""How sites relate through the user's loops, and what carries a graph from one pass to the next."""

from __future__ import annotations

import ast
import re

from ...code import syntax
from ...record.context import RunContext
from ...report import Site
from ...torchapi import graphs, internals
from ...torchapi.internals import Node

_MAX_CANDIDATES = 64
_MAX_WALK = 5000


def loops_around(context: RunContext, site: Site | None) -> list[syntax.Loop]:
    """The loops of the user's code that a site is in, outermost first."""
    return [loop for _, loop in _loops_by_cell(context, site)]


def _loops_by_cell(context: RunContext, site: Site | None) -> list[tuple[int | None, syntax.Loop]]:
    found: list[tuple[int | None, syntax.Loop]] = []
    if site:
        for frame in site.frames:
            if not frame.library and (tree := context.sources.unit_of(frame).tree):
                path = syntax.path_in_scope(tree, frame.line)[1]
                found += [(frame.cell, part) for part in path if isinstance(part, syntax.Loop)]
    return found


def built_outside_loop(context: RunContext, forward: Site | None, backward: Site | None) -> bool:
    """A loop in an earlier run of the cell, edited since or not, counts as the same loop."""
    loops = _loops_by_cell(context, backward)
    if not (forward and loops):
        return False
    cell, loop = loops[-1]
    return not any(
        other is loop or (there != cell and _alike(other, loop))
        for there, other in _loops_by_cell(context, forward)
    )


def _alike(one: syntax.Loop, other: syntax.Loop) -> bool:
    """Whether two loops have most of their statements in common."""
    these, those = ({ast.dump(statement) for statement in loop.body} for loop in (one, other))
    return 2 * len(these & those) >= len(these)


def later(context: RunContext, earlier: Site | None, site: Site | None) -> str:
    """ ", one iteration later", where the loop variables show it."""
    if earlier is None or site is None:
        return ""
    before = [pair for frame in earlier.frames for pair in frame.loop]
    after = [pair for frame in site.frames for pair in frame.loop]
    changed = [(*a, b[1]) for a, b in zip(before, after, strict=False) if a[0] == b[0] and a != b]
    if not changed:
        return ""
    name, old, new = changed[0]
    around = loops_around(context, earlier)
    shared = [loop for loop in loops_around(context, site) if loop in around]
    counts = bool(shared) and syntax.loop_counter(shared[-1]) == name
    next_one = counts and old.isdigit() and new == str(int(old) + 1)
    return ", one iteration later" if next_one else ", in a later iteration"


def carriers(
    context: RunContext, node: Node | None, origin: Site | None, first: Site | None
) -> tuple[str, ...]:
    """The variables and attributes through which the old `node` got into the new graph."""
    rebound, kept = _carried_variables(context, first)
    read = {
        part.attr
        for frame in (origin.frames if origin else ())
        if not frame.library and (tree := context.sources.unit_of(frame).tree)
        for part in syntax.walk_scope(syntax.path_in_scope(tree, frame.line)[0])
        if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Load)
    }
    found: dict[str, None] = {}
    tracked = [name for name in context.names.tensors if internals.grad_fn(name.value) is not None]
    for name in tracked[:_MAX_CANDIDATES]:
        start = internals.grad_fn(name.value)
        path = re.sub(r"(\[[^\]]*\])+$", "", name.path)
        if "." in path:
            plausible = path.rpartition(".")[2] in read or bool(start and context.graph.get(start))
        else:
            plausible = path in rebound or (path in kept and start in context.graph)
        if plausible and node in graphs.walk([start], _MAX_WALK):
            found[as_carrier(name.path)] = None
    return tuple(found)


def as_carrier(path: str) -> str:
    """`state[:]` for `state[0]`."""
    return re.sub(r"\[\d+\]$", "[:]", path)


def listed(carriers: tuple[str, ...]) -> str:
    return " and ".join(f"`{carrier.removesuffix('[:]')}`" for carrier in carriers)


def words_for(carriers: tuple[str, ...]) -> dict[str, str]:
    """The carriers as the subject of a sentence, and its verb."""
    return {"carriers": listed(carriers), "carry": "carry" if carriers[1:] else "carries"}


def _carried_variables(context: RunContext, first: Site | None) -> tuple[set[str], set[str]]:
    """Names read after the earlier backward before being bound anew: those bound later, and all."""
    rebound: set[str] = set()
    kept: set[str] = set()
    stretches = [loop.body for loop in loops_around(context, context.failure)]
    for old, new in zip(
        first.frames if first else (),
        context.failure.frames if context.failure else (),
        strict=False,
    ):
        if old.place != new.place:
            if not new.library and (tree := context.sources.unit_of(new).tree):
                start = old.line if old.place[:2] == new.place[:2] else 0
                between = [
                    [s for s in block if start < s.lineno <= new.line]
                    for parent in (tree, *syntax.path_to(tree, new.line))
                    for block in syntax.blocks(parent)
                    if any(s.lineno > start and syntax.covers(s, new.line) for s in block)
                ]
                if between:
                    stretches = between[:1]
            break
    for body in stretches:
        reads = syntax.reads_before_binding(body)
        kept |= reads
        rebound |= reads & {name for statement in body for name in syntax.bound_by(statement)}
    return rebound, kept
