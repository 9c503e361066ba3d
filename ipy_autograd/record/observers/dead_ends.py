"""Notes the values in a loss through which no gradient flows back."""

from __future__ import annotations

from dataclasses import dataclass

from ...torchapi import graphs, internals, ops
from ...torchapi.internals import Node
from ..evidence.ledger import Ledger
from ..evidence.records import Cut, Event
from ..observer import BackwardPass, Observer, Observers
from .cuts import CutObserver, mark

_PASSES = 12


@dataclass
class DeadEnd:
    """A cut whose result is used on the way to a loss."""

    cut: Cut
    used: Event | None
    needed: Event
    is_term: bool = False
    """The value is only added to the loss."""


class DeadEndObserver(Observer):
    """Looks through the graphs of the first few passes."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self._cuts = others.get(CutObserver)
        self._is_flat: dict[type, bool] = {}
        self.clear()

    def clear(self) -> None:
        self.found: dict[object, DeadEnd] = {}
        self._passes = 0

    def look(self, backward: BackwardPass) -> set[Node]:
        """Returns the receivers that get nothing but zeros."""
        self._passes += 1
        if self._passes <= _PASSES and self._cuts.any:
            terms = graphs.walk(
                (n for n in map(graphs.node_of, backward.roots) if n and graphs.is_linear(n)),
                enters=graphs.is_linear,
            )
            for node, event in backward.nodes.items():
                if event is not None and event.cuts:
                    is_term = node in terms and graphs.op_name(node) in ops.SUMS
                    for cut in event.cuts:
                        key = cut.kind, cut.event and cut.event.key, is_term
                        self.found.setdefault(key, DeadEnd(cut, event, backward.event, is_term))
            for leaf in map(internals.leaf_of, backward.receivers):
                memory = None if leaf is None else self.ledger.find(leaf)
                if memory:
                    for record in memory.records.values():  # cut, then made a leaf
                        if made := record.event or record.flagged:
                            for cut in record.cuts:
                                key = cut.kind, cut.event and cut.event.key, False
                                self.found.setdefault(key, DeadEnd(cut, made, backward.event))
        return self._behind_flat_ops(backward)

    def _behind_flat_ops(self, backward: BackwardPass) -> set[Node]:
        is_flat = self._is_flat
        for kind, node in backward.kinds.items():
            if kind not in is_flat:
                is_flat[kind] = graphs.op_name(node) in ops.FLAT and not internals.custom_function(
                    node
                )
        flat = (
            [node for node in backward.nodes if is_flat[type(node)]]
            if any(is_flat.values())
            else []
        )
        if not flat:
            return set()
        roots = map(graphs.node_of, backward.roots)
        live = graphs.walk(
            (n for n in roots if n and not is_flat.get(type(n))),
            enters=lambda node: not is_flat.get(type(node)),
        )
        if self._passes <= _PASSES:
            for node in flat:
                if (event := backward.nodes[node]) and ("flat", event.key) not in self.found:
                    cut = Cut("flat", event, upstream=set(map(mark, graphs.walk([node], 2000))))
                    self.found["flat", event.key] = DeadEnd(cut, event, backward.event)
        return {node for node in backward.receivers if node not in live}
