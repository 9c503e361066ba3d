"""Backward passes in light recording: where each was started, and whether what it gave is finite.

This runs at every step of a watched run, with cold caches, so a healthy pass takes few calls.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from ...patches import Function
from ...torchapi import graphs, internals
from ...torchapi.calls import Args, Kwargs
from ...torchapi.internals import is_tensor
from ..evidence.health import Reading
from ..evidence.ledger import Ledger
from ..evidence.records import Event, QuickEvent
from ..observer import Observer, Observers
from .dropped import DroppedGradients
from .known_weights import Expectation, KnownWeights
from .pass_results import Results, end_pass, loss_of, measure, measure_dense, place_of, trains

__tracebackhide__ = True  # for pytest
_MAX_PLACES = 256
Route = tuple[tuple[int, ...], int]
"""The stack of a pass, and how many nodes were made since the pass before."""


class LightPasses:
    """Stands in for the engine's entry point."""

    def __init__(self, ledger: Ledger, observers: Observers, dropped: DroppedGradients) -> None:
        self._dropped, self.known = dropped, KnownWeights(ledger.updates)
        self._sequence_nr = 0
        """That of the first node after the latest pass."""
        self.ledger, self._after = ledger, observers.calling(Observer.after_light_pass)
        self.count = 0
        self._inner: dict[int, torch.Tensor] = {}
        """By id, the parameters that passes inside the running one have reached."""
        self._places: dict[tuple[int, ...], object] = {}

    def run(self, engine: Function, args: Args, kwargs: Kwargs) -> object:
        ledger, timeline = self.ledger, self.ledger.timeline
        self.count += 1
        timeline.passes += 1
        event = timeline.quick(sys._getframe(), "backward")
        timeline.backward, timeline.token.failed = event, None
        try:
            timeline.outermost = event
            accumulates = kwargs.get("accumulate_grad")
            stack, size = (*map(id, event.codes), *event.offsets), internals.next_sequence_nr()
            route = stack, size - self._sequence_nr
            expected = ledger.containment.run(self._begin, args[0], accumulates and route)
            result = engine(*args, **kwargs)
            returned = None if accumulates else result
            ledger.containment.run(self._finish, event, route, args, returned, expected)
        finally:
            timeline.outermost, self._inner = None, {}
            self._sequence_nr = internals.next_sequence_nr()
            self._dropped.close()
        return result

    def _begin(self, roots: Args, route: Route | None) -> Expectation | None:
        self.ledger.health.scaling.note_roots(roots)
        if route and self._dropped.are_likely:
            self._dropped.watch(graphs.walk(map(graphs.node_of, roots)))
        return self.known.expect(route) if route else None

    def run_nested(self, engine: Function, args: Args, kwargs: Kwargs) -> object:
        """The weights inside a reentrant checkpoint are in no graph but that of its own pass."""
        result = engine(*args, **kwargs)
        if kwargs.get("accumulate_grad") and self.ledger.timeline.outermost:
            self.ledger.containment.run(self._note_inner, args[0])
        return result

    def _note_inner(self, roots: Args) -> None:
        for leaf in graphs.leaves_behind(roots):
            if isinstance(leaf, torch.nn.Parameter):
                self._inner[id(leaf)] = leaf

    def _finish(
        self,
        event: QuickEvent,
        route: Route,
        args: Args,
        returned: Any,
        expected: Expectation | None,
    ) -> None:
        ledger, stack = self.ledger, route[0]
        if (place := self._places.get(stack)) is None:
            place = self._add_place(stack, event)
        roots, _, retains, makes_graph, inputs = args[:5]
        if not retains:
            event.sequence_nr = internals.next_sequence_nr()
            ledger.timeline.light_passes[stack] = event
        if expected and not self._inner and (met := expected.met()):
            weights, gradients = met
            reading = measure_dense(
                ledger, place, loss_of(roots), weights, dict(enumerate(gradients)), {}
            )
            self._tell(event, reading, weights)
            end_pass(ledger, weights, True)
        elif returned is None:
            leaves, nodes = graphs.leaves_and_size(roots)
            ledger.updates.graph_size = nodes, len(leaves)
            self.known.learn(route, leaves)
            results = self._dropped.filled_in([(leaf, leaf.grad) for leaf in leaves])
            self._measure(event, place, loss_of(roots), results, is_training=True)
        elif not makes_graph:  # or else its gradients are tested when they reach a loss
            is_training = trains(inputs, retains)
            results = [(t, g) for t, g in zip(inputs, returned, strict=True) if is_tensor(t)]
            self._measure(
                event, place, loss_of(roots) if is_training else None, results, is_training
            )

    def _measure(
        self,
        event: Event,
        place: object,
        loss: torch.Tensor | None,
        results: Results,
        is_training: bool,
    ) -> None:
        inner = [(leaf, leaf.grad) for leaf in self._inner.values()]
        reading = measure(self.ledger, place, loss, results, inner)
        reached = [tensor for tensor, _ in (*results, *inner) if tensor is not None]
        self._tell(event, reading, reached)
        end_pass(self.ledger, [tensor for tensor in reached if tensor.is_leaf], is_training)

    def _tell(self, event: Event, reading: Reading, reached: list[torch.Tensor]) -> None:
        for notify in self._after:
            notify(event, reading, reached)

    def _add_place(self, stack: tuple[int, ...], event: QuickEvent) -> object:
        if len(self._places) > _MAX_PLACES:
            oldest = next(iter(self._places))
            del self._places[oldest]
            self.ledger.timeline.light_passes.pop(oldest, None)
        return self._places.setdefault(stack, place_of(event))
