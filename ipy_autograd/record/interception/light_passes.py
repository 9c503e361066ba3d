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
from ..evidence.ledger import Ledger
from ..evidence.records import Event, QuickEvent
from ..observer import Observer, Observers
from .pass_results import Results, end_pass, loss_of, measure, place_of, trains

__tracebackhide__ = True  # for pytest
_MAX_PLACES = 256


class LightPasses:
    """Stands in for the engine's entry point."""

    def __init__(self, ledger: Ledger, observers: Observers) -> None:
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
            ledger.containment.run(ledger.health.scaling.note_roots, args[0])
            result = engine(*args, **kwargs)
            returned = None if kwargs.get("accumulate_grad") else result
            ledger.containment.run(self._finish, event, args, returned)
        finally:
            timeline.outermost, self._inner = None, {}
        return result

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

    def _finish(self, event: QuickEvent, args: Args, returned: Any) -> None:
        ledger, stack = self.ledger, (*map(id, event.codes), *event.offsets)
        if (place := self._places.get(stack)) is None:
            place = self._add_place(stack, event)
        roots, _, retains, makes_graph, inputs = args[:5]
        if not retains:
            event.sequence_nr = internals.next_sequence_nr()
            ledger.timeline.light_passes[stack] = event
        if returned is None:
            results: Results = [(leaf, leaf.grad) for leaf in graphs.leaves_behind(roots)]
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
        for notify in self._after:
            notify(event, reading, reached)
        end_pass(self.ledger, [tensor for tensor in reached if tensor.is_leaf], is_training)

    def _add_place(self, stack: tuple[int, ...], event: QuickEvent) -> object:
        if len(self._places) > _MAX_PLACES:
            oldest = next(iter(self._places))
            del self._places[oldest]
            self.ledger.timeline.light_passes.pop(oldest, None)
        return self._places.setdefault(stack, place_of(event))
