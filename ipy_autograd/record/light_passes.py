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
from .backward import loss_of, note_growth, place_of
from .ledger import Ledger
from .observers.nonfinite import NonFiniteObserver
from .probes import can_be_nan
from .records import Event, QuickEvent

__tracebackhide__ = True  # for pytest
_MAX_PLACES = 256
_SKIPPED_FRAMES = 4
"""Three frames of ours and one of torch's lie between the engine and any that a report shows."""


class LightPasses:
    """Stands in for the engine's entry point, for an outermost pass."""

    def __init__(self, ledger: Ledger, nonfinite: NonFiniteObserver) -> None:
        self.ledger, self._nonfinite = ledger, nonfinite
        self.count = 0
        self._places: dict[tuple[int, ...], object] = {}

    def run(self, engine: Function, roots: Args, args: Args, kwargs: Kwargs) -> object:
        timeline = self.ledger.timeline
        self.count += 1
        timeline.passes += 1
        event = timeline.quick(sys._getframe(_SKIPPED_FRAMES), "backward")
        timeline.begin_pass(event, False)
        try:
            result = engine(roots, *args, **kwargs)
        finally:
            timeline.outermost = None
        returned = None if kwargs.get("accumulate_grad") else result
        self.ledger.containment.run(self._finish, event, roots, args[1], returned)
        return result

    def _finish(self, event: QuickEvent, roots: Args, retains: bool, returned: Any) -> None:
        ledger, stack = self.ledger, (*map(id, event.codes), *event.offsets)
        if (place := self._places.get(stack)) is None:
            place = self._add_place(stack, event)
        if not retains:
            event.sequence_nr = internals.next_sequence_nr()
            ledger.timeline.light_passes[stack] = event
        if returned is not None:
            return  # a gradient that `autograd.grad` returns is tested when it reaches a loss
        leaves = graphs.leaves_behind(roots)
        if leaves and ledger.health.add_if_calm(place, roots[0], leaves, event.clock):
            ledger.on_training_pass(leaves, False)
        else:
            self._measure(event, place, loss_of(roots), leaves)

    def _measure(
        self, event: Event, place: object, loss: torch.Tensor | None, reached: Sequence[torch.Tensor]
    ) -> None:
        ledger, leaves, gradients = self.ledger, [], []
        for leaf in reached:
            if (gradient := leaf.grad) is not None and can_be_nan(gradient):
                leaves.append(leaf)
                gradients.append(gradient)
        reading = ledger.health.measure(place, loss, leaves, gradients)
        has_gone_wrong = note_growth(ledger, reading, leaves)
        if not (reading.is_finite or has_gone_wrong):
            has_gone_wrong = self._nonfinite.note_unobserved(reading, leaves)
        elif reading.series:
            reading.series.clean_since, reading.series.skipped = event.clock, 0
            reading.series.note_sizes(leaves, gradients)
        ledger.health.scale = None
        ledger.on_training_pass(leaves, has_gone_wrong)

    def _add_place(self, stack: tuple[int, ...], event: QuickEvent) -> object:
        if len(self._places) > _MAX_PLACES:
            oldest = next(iter(self._places))
            del self._places[oldest]
            self.ledger.timeline.light_passes.pop(oldest, None)
        return self._places.setdefault(stack, place_of(event))
