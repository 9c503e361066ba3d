"""Finds the op that lets another sample or a later position in, with one backward pass.

The gradient of one output starts out confined to that output's own sample, or to the positions up to
its own. The op at which it leaves them, and after which it never returns, is the leak. Tensors change
their layout on the way, so every axis or run of axes that could hold the samples is considered.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..record.evidence.digests import can_be_nan
from ..record.evidence.ledger import Ledger
from ..record.evidence.records import Event
from ..torchapi import graphs, internals, ops
from ..torchapi.internals import Node


class Target(NamedTuple):
    """The output whose gradient is followed."""

    is_causal: bool
    length: int
    output: int
    is_significant: Callable[[torch.Tensor], torch.Tensor]


class Reach(enum.Enum):
    """Where in a tensor a gradient lies."""

    NOWHERE = "It is zero."
    OWN = "Only in the output's own sample, or up to its own position."
    MOVED = "In one sample, but in another's place."
    SPREAD = "In other samples too, or at later positions."
    UNKNOWN = "The tensor has no axis that could be the batch, or time."


def leaking_op(
    ledger: Ledger,
    output: torch.Tensor,
    seed: torch.Tensor,
    sources: Sequence[torch.Tensor],
    target: Target,
) -> Event | None:
    seen: dict[Node, tuple[set[Reach], list[Reach]]] = {}
    shared: set[Node | None] = set()
    """The nodes of operands that were broadcast over the axis. An axis of theirs fits only by chance."""

    def note(node: Node, given: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> None:
        arrived = {_reach(one, target) for one in received} - {Reach.NOWHERE}
        passed_on = [_reach(one, target) for one in given]
        size = max((one.numel() for one in received if one is not None), default=0)
        broadcasts = graphs.op_name(node) in ops.BROADCASTS and arrived == {Reach.OWN}
        for index, (child, _) in enumerate(node.next_functions[: len(given)]):
            if passed_on[index] is Reach.SPREAD:
                count = given[index].numel()
                if (broadcasts and count < size) or (node in shared and count <= size):
                    passed_on[index] = Reach.UNKNOWN
                    shared.add(child)
        seen[node] = {Reach.UNKNOWN} if node in shared else arrived, passed_on

    graph = graphs.walk([internals.grad_fn(output)])
    nodes = graphs.leading_to(graph, graphs.nodes_for(graph, sources))
    handles = [n.register_hook(functools.partial(ledger.containment.run, note, n)) for n in nodes]
    try:
        torch.autograd.grad(output, sources, seed, retain_graph=True, allow_unused=True)
    finally:
        for handle in handles:
            handle.remove()
    node = _culprit(seen, set(graphs.nodes_for(graph, sources)))
    return ledger.timeline.event_of(node)


def _culprit(seen: dict[Node, tuple[set[Reach], list[Reach]]], ends: set[Node]) -> Node | None:
    """`seen` has, for each node, the reach of what it received and of what it gave to each input."""
    leads_out, spreads, moves = set(ends), [], []
    for node in sorted(seen, key=lambda node: internals.sequence_nr(node) or 0):
        arrived, given = seen[node]
        edges = zip((child for child, _ in node.next_functions), given, strict=False)
        leaving = {reach for child, reach in edges if child in leads_out} - {
            Reach.NOWHERE,
            Reach.OWN,
        }
        if leaving:
            leads_out.add(node)
        if Reach.SPREAD in leaving and arrived and Reach.SPREAD not in arrived:
            spreads.append(node)
        elif (
            Reach.MOVED in leaving
            and arrived
            and Reach.MOVED not in arrived
            and Reach.SPREAD not in arrived
        ):
            moves.append(node)
    inherited = _spread_already(seen)
    own = [node for node in spreads if node not in inherited]
    first = next(iter(own or spreads or moves), None)
    if (
        first is None
        or seen[first][0] != {Reach.UNKNOWN}
        or graphs.op_name(first) not in ops.MOVING_NODES
    ):
        return first
    # It has only changed the layout, as padding does. The mixing is in the first op that computes.
    zone = [first]
    for node in sorted(seen, key=lambda node: internals.sequence_nr(node) or 0):
        if (
            any(child in zone for child, _ in node.next_functions)
            and Reach.UNKNOWN in seen[node][1]
        ):
            if graphs.op_name(node) not in ops.MOVING_NODES:
                return node
            zone.append(node)
    return first


def _spread_already(seen: dict[Node, tuple[set[Reach], list[Reach]]]) -> set[Node | None]:
    """The nodes whose gradient had spread before it came into a layout with no such axis.

    It then reappears as spread when it leaves that layout, as at the padding of a causal convolution.
    """
    found: set[Node | None] = set()
    for node in sorted(seen, key=lambda node: -(internals.sequence_nr(node) or 0)):
        arrived, given = seen[node]
        if Reach.SPREAD in arrived or node in found:
            edges = zip(node.next_functions, given, strict=False)
            found.update(child for (child, _), reach in edges if reach is Reach.UNKNOWN)
    return found


def _reach(gradient: torch.Tensor | None, target: Target) -> Reach:
    if gradient is None or not can_be_nan(gradient) or not gradient.any():
        return Reach.NOWHERE
    mask = target.is_significant(gradient.detach().abs().float())
    found = Reach.UNKNOWN
    for shape in _layouts(tuple(mask.shape), target.length):
        places = mask.reshape(shape).any(2).any(0).nonzero()[:, 0].tolist()
        if (
            max(places, default=0) <= target.output
            if target.is_causal
            else places == [target.output]
        ):
            return Reach.OWN
        is_moved = len(places) == 1 and not target.is_causal
        found = Reach.MOVED if is_moved or found is Reach.MOVED else Reach.SPREAD
    return found


def _layouts(shape: tuple[int, ...], length: int) -> Iterator[tuple[int, int, int]]:
    """The ways to see a tensor as (before, length, after), along the boundaries of its axes."""
    starts = [math.prod(shape[:axis]) for axis in range(len(shape) + 1)]
    whole = [
        start
        for start, end in itertools.combinations(dict.fromkeys(starts), 2)
        if end == start * length
    ]
    merged = []
    for start, size in zip(starts, shape, strict=False):
        if size % length == 0 and (size != shape[-1] or len(shape) == 1):
            merged += [start, start * size // length]
    for before in whole or dict.fromkeys(merged):
        yield before, length, starts[-1] // (before * length)
