"""Splits a loss into the terms that were added up."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from . import graphs, ops
from .internals import Node

_MAX_TERMS = 4096


class Term(NamedTuple):
    """One operand of a sum. A loss that is no sum is its own term, without a `total`."""

    node: Node
    """That of the term's value."""
    total: Node | None = None
    position: int = 0
    """Which of the sum's operands it is."""


def split(roots: Iterable[Node | None]) -> list[Term]:
    """Through constant factors, signs, means and `stack`, with the left operand first."""
    found: list[Term] = []
    pending = [Term(root) for root in roots if root is not None][::-1]
    seen: set[Node] = set()
    while pending and len(found) < _MAX_TERMS:
        term = pending.pop()
        total = _sum_behind(term.node)
        if total is None or total in seen:
            found.append(term)
        else:
            seen.add(total)
            operands = enumerate(child for child, _ in total.next_functions)
            pending += [Term(child, total, at) for at, child in operands if child is not None][::-1]
    return found


def _sum_behind(node: Node) -> Node | None:
    """Past a reduction, a difference with a constant is a part of one term, as in `(y - 1).mean()`."""
    is_reduced = False
    while True:
        name, children = graphs.op_name(node), [c for c, _ in node.next_functions if c is not None]
        if (name in ops.SUMS or (name == "stack" and is_reduced)) and len(children) > 1:
            return node
        if not (len(children) == 1 and graphs.is_linear(node)):
            return None
        is_reduced |= name in ("mean", "sum")
        if name in ops.SUMS and not is_reduced and _sum_behind(children[0]) is None:
            return node if len(node.next_functions) > 1 else None
        node = children[0]
