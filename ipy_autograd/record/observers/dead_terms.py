"""Finds the terms of a loss that have a gradient, and give none of it to a weight."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.utils.hooks import RemovableHandle

from ...torchapi import graphs, internals, ops, terms
from ...torchapi.internals import Node
from ..evidence.digests import can_be_nan, values_of
from ..evidence.ledger import Ledger
from ..evidence.records import Event
from ..observer import BackwardPass, Observer, Observers
from .training import TrainingObserver

LOOKS = 2
"""A term is dead if it is so in this many passes after the first, where much starts at zero."""
_MAX_TERMS, _MAX_EXITS = 16, 64
"""A term with more ways to the weights than this is a model's own loss, and is left to `zeros.py`."""
_CANCELLED = 1e-6
_LIMITS = frozenset(
    ("relu", "clamp", "clamp_min", "clamp_max", "maximum", "minimum", "max", "where")
)
_NEARBY = 3
Edge = tuple[Node, int]


@dataclass
class DeadTerm:
    """An incident."""

    made: Event
    needed: Event
    cancels: bool
    """Its gradients are not zero, but they add up to zero."""
    passes: int = 0


@dataclass(eq=False)
class _Watched:
    """One term in one pass."""

    top: Node
    """Its last op that is not linear."""
    is_limited: bool
    """A margin or a clamp lies near its top, and may be meant to switch it off."""
    wanted: list[torch.Tensor] = field(default_factory=list)
    parts: list[torch.Tensor] = field(default_factory=list)
    totals: list[torch.Tensor] = field(default_factory=list)
    sums: dict[Edge, torch.Tensor] = field(default_factory=dict)


class DeadTermObserver(Observer):
    """Measures the gradients that leave the part of the graph which only one term uses."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger, self._training = ledger, others.get(TrainingObserver)
        self._running: list[tuple[list[_Watched], list[RemovableHandle]]] = []
        self.on_start()

    def on_start(self) -> None:
        self._passes = collections.Counter[object]()
        self._suspects: dict[object, DeadTerm] = {}

    def before_backward(self, backward: BackwardPass) -> None:
        self._running.append(([], []))
        if not backward.accumulates or internals.in_backward() or internals.compiles_backward():
            return
        self._passes[backward.event.key] += 1
        if not 1 < self._passes[backward.event.key] <= 1 + LOOKS:
            return
        found = terms.split(map(graphs.node_of, backward.roots))
        logs = {
            node: self._training.leaves.get(id(internals.leaf_of(node)))
            for node in backward.receivers
        }
        weights = [node for node, log in logs.items() if log and (log.is_held or log.is_parameter)]
        is_all_zero = bool(weights) and all(logs[node].zeros for node in weights)  # type: ignore[union-attr]
        if weights and (1 < len(found) <= _MAX_TERMS or is_all_zero):
            self._watch(backward, found, weights, is_all_zero)

    def _watch(
        self,
        backward: BackwardPass,
        found: list[terms.Term],
        weights: list[Node],
        is_all_zero: bool,
    ) -> None:
        watched, handles = self._running[-1]
        useful = graphs.leading_to(backward.graph, weights) | set(weights)
        behind = [graphs.walk([term.node]) for term in found]
        users = collections.Counter(itertools.chain.from_iterable(behind))
        for nodes in behind:
            own = {node for node in nodes if users[node] == 1 and internals.leaf_of(node) is None}
            exits = [
                (node, at, edge)
                for node in own
                for at, edge in enumerate(node.next_functions)
                if edge[0] in useful and edge[0] not in own
            ]
            top = next((n for n in nodes if n in own and not graphs.is_linear(n)), None)
            is_hidden = any(internals.custom_function(node) for node in own)
            if (
                top is None
                or is_hidden
                or not exits
                or (len(exits) > _MAX_EXITS and not is_all_zero)
            ):
                continue
            bends = (node for node in nodes if node in own and not _only_moves(node))
            near = map(graphs.op_name, itertools.islice(bends, _NEARBY))
            one = _Watched(top, not _LIMITS.isdisjoint(near))
            watched.append(one)
            run = self.ledger.containment.run
            handles.append(top.register_hook(functools.partial(run, _note_top, one)))
            counts = collections.Counter(edge for *_, edge in exits)
            for node, at, edge in exits:
                hook = functools.partial(
                    run, _note_exit, one, at, edge if counts[edge] > 1 else None
                )
                handles.append(node.register_hook(hook))
            for node in filter(_is_difference, own):
                handles.append(node.register_hook(functools.partial(run, _note_difference, one)))

    def after_backward(self, backward: BackwardPass) -> None:
        watched, handles = self._running.pop() if self._running else ([], [])
        for handle in handles:
            handle.remove()
        for one in watched if backward.results is not None else ():
            if (event := backward.nodes.get(one.top)) and one.wanted:
                self._judge(one, event, backward.event)

    def _judge(self, one: _Watched, made: Event, needed: Event) -> None:
        totals = [*one.totals, *(internals.norms(list(one.sums.values())) if one.sums else ())]
        sizes = iter(values_of([size.float() for size in (*one.wanted, *one.parts, *totals)]))
        wanted, parts, total = (
            sum(itertools.islice(sizes, len(s))) for s in (one.wanted, one.parts, totals)
        )
        cancels = parts > 0 and total <= _CANCELLED * parts
        if wanted > 0 and (cancels or not (total or one.is_limited)):
            dead = self._suspects.setdefault(made.key, DeadTerm(made, needed, cancels))
            dead.passes = needed.passes if not dead.passes else dead.passes
            if needed.passes > dead.passes:
                self.ledger.add_incident((DeadTerm, made.key), dead)


def _only_moves(node: Node) -> bool:
    return graphs.is_linear(node) or graphs.op_name(node) in ops.COPYING_NODES


def _is_difference(node: Node) -> bool:
    """Of a tensor and itself, whose two gradients cancel at once."""
    return graphs.op_name(node) in ("sub", "div") and len(set(node.next_functions)) == 1 < len(
        node.next_functions
    )


def _readable(gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
    return [one for one in gradients if one is not None and can_be_nan(one)]


def _note_top(one: _Watched, given: Sequence[torch.Tensor], received: object) -> None:
    one.wanted += internals.norms(dense) if (dense := _readable(given)) else []


def _note_difference(one: _Watched, given: Sequence[torch.Tensor], received: object) -> None:
    one.parts += internals.norms(dense) if (dense := _readable(given)) else []


def _note_exit(
    one: _Watched, at: int, edge: Edge | None, given: Sequence[torch.Tensor], received: object
) -> None:
    """`edge` is None for the only exit to its node. No gradient is kept, since the engine would then
    stop adding to it in place."""
    if (gradient := given[at]) is None:
        return
    if not can_be_nan(gradient):
        one.totals.append(torch.ones((), device="cpu"))
    elif edge is None:
        one.totals += internals.norms([gradient])
    elif (earlier := one.sums.get(edge)) is None:
        one.sums[edge] = gradient.detach().clone()
    else:
        one.parts += internals.norms([gradient])
        one.sums[edge] = (
            earlier.to(gradient.device) + gradient.detach()
            if earlier.shape == gradient.shape
            else earlier.abs().sum() + gradient.detach().abs().sum()
        )
