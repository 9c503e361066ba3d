"""Follows each clipping of gradients to the step that should use it."""

from __future__ import annotations

import types
from dataclasses import dataclass

import torch

from ...torchapi import internals
from ...torchapi.calls import Args, Call
from ..evidence.ledger import Ledger
from ..evidence.records import Event
from ..observer import Observer, Observers
from .training import TrainingObserver

_LARGE = 1000
"""A limit of this size only measures the norm, or has been multiplied by the scale."""
_FEWEST_CALLS = 2
"""They are counted from the first step on."""


@dataclass
class Clipping:
    """The calls at one place. It is an incident if they all have the same fault."""

    event: Event
    calls: int = 0
    early: int = 0
    """Calls at which no backward pass had left a gradient that a step was yet to use."""
    after_step: int = 0
    """Those of them that found gradients which a step had used."""
    empty: int = 0
    """Calls that were given no gradient, although some were waiting for their step."""
    scaled: int = 0

    @property
    def situation(self) -> str:
        counts = {"clipped-late": self.after_step, "clipped-early": self.early}
        counts |= {"clipped-nothing": self.empty, "clipped-scaled": self.scaled}
        return next((name for name, count in counts.items() if count == self.calls), "")


class ClippingObserver(Observer):
    """Torch's functions for clipping are known by the `no_grad` block that they open."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger, self._training = ledger, others.get(TrainingObserver)
        self.on_start()

    def on_start(self) -> None:
        self.found: dict[object, Clipping] = {}
        self._open: Clipping | None = None

    def on_light(self) -> None:
        self._open = None

    def on_grad_mode(self, enabled: bool, leaving: bool, frame: types.FrameType | None) -> None:
        if self._open is not None and enabled:
            self._close(self._open)
        elif not enabled and self._training.is_current and self._training.optimizers:
            limit = internals.limit_of_clipping(frame)
            if limit is not None and limit < _LARGE and not internals.in_backward():
                self._begin(self.ledger.timeline.now(frame, "clip"))

    def _begin(self, event: Event) -> None:
        waiting = [log for log in list(self._training.leaves.values()) if log.given and log.is_held]
        self._open = self.found.setdefault(event.key, Clipping(event))
        self._is_due, self._is_scaled = bool(waiting), all(log.is_scaled for log in waiting)
        self._has_written = self._has_written_others = False
        self._is_used = any(log.used for log in list(self._training.leaves.values()))

    def before_change(self, call: Call, targets: list[torch.Tensor], args: Args) -> None:
        if self._open is not None and not call.special:
            logs = list(map(self._training.log_of_gradient, targets))
            self._has_written = True
            self._has_written_others |= any(
                log is None or log.given and not log.is_held for log in logs
            )

    def _close(self, clipping: Clipping) -> None:
        self._open = None
        clipping.calls += 1
        if self._has_written_others or any(
            one.hidden for one in self._training.optimizers.values()
        ):
            return  # gradients that were set by hand, or whose step is not seen
        if self._is_due:
            clipping.empty += not self._has_written
            clipping.scaled += self._has_written and self._is_scaled
        else:
            clipping.early += 1
            clipping.after_step += self._has_written and self._is_used

    def conclude(self) -> None:
        for key, clipping in self.found.items():
            if clipping.calls >= _FEWEST_CALLS and clipping.situation:
                self.ledger.add_incident((Clipping, key), clipping)
            else:
                self.ledger.incidents.pop((Clipping, key), None)
