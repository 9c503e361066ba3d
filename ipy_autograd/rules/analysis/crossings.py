"""The variables through which a new graph hangs on an old one, and what learns through them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...record.context import RunContext
from ...torchapi import graphs, internals
from ...torchapi.internals import Node
from . import loops

_MAX_NAMES = 4


class Crossing(NamedTuple):
    """A place where an old part of a graph joins the new one. Its names are like a finding's carriers."""

    names: tuple[str, ...]
    nodes: set[Node]
    leaves: list[torch.Tensor]
    """The leaves behind the old part."""
    only_there: list[torch.Tensor]
    """The leaves among them that the new part does not reach by itself."""


def find(context: RunContext, is_old: Callable[[Node], bool]) -> Crossing:
    def is_new(node: Node) -> bool:
        return internals.leaf_of(node) is not None or not is_old(node)

    roots = [node for node in map(internals.grad_fn, context.roots) if node and is_new(node)]
    new = graphs.walk(roots, enters=is_new)
    edge = {child for node in new for child, _ in node.next_functions if child and child not in new}
    by_node: dict[object, str] = {}
    for name in context.names.tensors:
        if (node := internals.grad_fn(name.value)) in edge:
            by_node.setdefault(node, loops.as_carrier(name.path))
    names = tuple(dict.fromkeys(by_node.values()))
    old = [node for node in graphs.walk(edge) if internals.leaf_of(node) is not None]
    leaves, only_there = (
        [leaf for node in nodes if (leaf := internals.leaf_of(node)) is not None]
        for nodes in (old, [node for node in old if node not in new])
    )
    return Crossing(names if len(names) <= _MAX_NAMES else (), edge, leaves, only_there)


def is_updated(context: RunContext, leaf: torch.Tensor | None, since: int) -> bool:
    memory = context.memory(leaf)
    return bool(memory and memory.writes and memory.writes[-1].event.clock > since)


def is_constant(context: RunContext, crossing: Crossing, since: int) -> bool:
    """Whether detaching it would leave every trained leaf with a gradient."""
    return bool(crossing.names) and not any(
        id(leaf) in context.optimized or is_updated(context, leaf, since)
        for leaf in crossing.only_there
    )


OLD_CONSTANT = (
    "{carriers} was computed once, before the loop, and brings its old graph into every loss.",
    "If it is meant to stay as it was, as old log-probabilities and targets are, detach it. "
    "If gradients should flow through it, compute it inside the loop.",
)
