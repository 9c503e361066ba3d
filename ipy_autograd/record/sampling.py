"""Decides which steps of a watched run are recorded in full."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .evidence.ledger import Ledger, Mode
from .interception import torch_hooks
from .weak import expiring

FULL_PASSES, LIGHT_PASSES = 3, 200
"""The watch observes this many backward passes in full, then none of this many."""
FIRST_STEPS, FIRST_PASSES = 8, 40
"""When training starts, it observes this many optimizer steps in full, within this many passes."""
FULL_CALLS = 5000
"""It stops observing when this many calls go by without a backward pass."""


class Sampling:
    """Changes the recorder's mode between two steps."""

    def __init__(self, ledger: Ledger, set_mode: Callable[[Mode], None]) -> None:
        self._ledger, self._set_mode = ledger, set_mode
        self.is_on = False
        """Most steps are recorded without the observers."""
        self._window_start = 0
        """The count of passes when the observers last came or went."""
        self._calls_before = 0
        """The count of calls then, or at the last pass."""
        self._steps_to_observe = FIRST_STEPS
        self._optimizers: dict[int, object] = {}
        """By id, those that have been seen to step and that are alive."""

    def begin_cell(self) -> None:
        self._steps_to_observe = FIRST_STEPS
        self.begin_window()

    def begin_window(self) -> None:
        self._window_start, self._calls_before = self._ledger.timeline.passes, self._ledger.calls

    @property
    def _passes(self) -> int:
        return self._ledger.timeline.passes - self._window_start

    def has_gone_light(self) -> bool:
        """Call it for each observed call, while sampling is on."""
        if self._ledger.calls - self._calls_before > FULL_CALLS:
            self._set_mode(Mode.LIGHT)
            return True
        return False

    def after_pass(self) -> None:
        self._calls_before = self._ledger.calls
        self._alternate(FULL_PASSES)  # it waits that long for an optimizer's step

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self.is_on and id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = expiring(optimizer, self._optimizers, id(optimizer))
            if self._ledger.mode is Mode.LIGHT:  # another model starts to train
                self._window_start -= LIGHT_PASSES
            self._steps_to_observe = FIRST_STEPS
        if self._ledger.mode is not Mode.LIGHT or self._passes >= LIGHT_PASSES:
            self._steps_to_observe -= 1
            self._alternate(0)

    def _alternate(self, slack: int) -> None:
        passes = self._passes - slack
        if self._ledger.mode is Mode.LIGHT:
            if passes >= LIGHT_PASSES and not torch_hooks.is_inside_a_mode():
                self._set_mode(Mode.FULL)
        elif self.is_on and passes >= (FIRST_PASSES if self._steps_to_observe > 0 else FULL_PASSES):
            self._steps_to_observe = 0
            self._set_mode(Mode.LIGHT)
