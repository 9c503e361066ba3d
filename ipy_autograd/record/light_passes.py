"""Backward passes in light recording: where each was started, and whether what it gave is finite.

This runs at every step of a watched run, with cold caches, so a healthy pass takes few calls.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from ..patches import Function
from ..torchapi import graphs, internals
from ..torchapi.calls import Args, Kwargs
from ..torchapi.internals import is_tensor
from .backward import loss_of, note_growth, place_of, trains
from .ledger import Ledger
from .observers.nonfinite import NonFiniteObserver
from .probes import dense_and_sparse
from .records import Event, QuickEvent

__tracebackhide__ = True  # for pytest
_MAX_PLACES = 256
_SKIPPED_FRAMES = 4
"""Three frames of ours and one of torch's lie between the engine and any that a report shows."""


class LightPasses:
    """Stands in for the engine's entry point."""

    def __init__(self, ledger: Ledger, nonfinite: NonFiniteObserver) -> None:
        self.ledger, self._nonfinite = ledger, nonfinite
        self.count = 0
        self._inner: dict[int, torch.Tensor] = {}
        """By id, the parameters that passes inside the running one have reached."""
        self._places: dict[tuple[int, ...], object] = {}

    def run(self, engine: Function, args: Args, kwargs: Kwargs) -> object:
        ledger, timeline = self.ledger, self.ledger.timeline
        self.count += 1
        timeline.passes += 1
        event = timeline.quick(sys._getframe(_SKIPPED_FRAMES), "backward")
        timeline.backward, timeline.token.failed = event, None
        try:
            timeline.outermost = event
            if ledger.health.has_float16:
                ledger.containment.run(ledger.health.note_roots, args[0])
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
            leaves = graphs.leaves_behind(roots)
            is_simple = leaves and len(roots) == 1 and not self._inner
            if is_simple and ledger.health.add_if_healthy(place, roots[0], leaves, event.clock):
                ledger.on_training_pass(leaves, False)
            else:
                results = [(leaf, leaf.grad) for leaf in leaves]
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
        results: Sequence[tuple[torch.Tensor, Any]],
        is_training: bool,
    ) -> None:
        """`results` has each tensor that the pass reached, with its gradient."""
        ledger, (dense, others) = self.ledger, dense_and_sparse(results)
        for inner in dense_and_sparse((leaf, leaf.grad) for leaf in self._inner.values()):
            others += inner
        leaves, gradients = [leaf for leaf, _ in dense], [gradient for _, gradient in dense]
        reading = ledger.health.measure(place, loss, leaves, gradients, [g for _, g in others])
        has_gone_wrong = note_growth(ledger, reading, leaves)
        tested = [*leaves, *(leaf for leaf, _ in others)] if others else leaves
        if not (reading.is_finite or has_gone_wrong):
            has_gone_wrong = self._nonfinite.note_unobserved(reading, tested)
        elif reading.series:
            reading.series.clean_since, reading.series.skipped = event.clock, 0
        if is_training:
            ledger.health.scale = None
        if is_training or has_gone_wrong:
            ledger.on_training_pass([leaf for leaf in tested if leaf.is_leaf], has_gone_wrong)

    def _add_place(self, stack: tuple[int, ...], event: QuickEvent) -> object:
        if len(self._places) > _MAX_PLACES:
            oldest = next(iter(self._places))
            del self._places[oldest]
            self.ledger.timeline.light_passes.pop(oldest, None)
        return self._places.setdefault(stack, place_of(event))
