"""Decides which steps of a watched run are recorded in full."""

from __future__ import annotations

import math
import re
import sys
import weakref
from collections.abc import Callable

import torch

from ..code.source import is_users
from .evidence.ledger import Ledger, Mode
from .interception import torch_hooks
from .weak import expiring

FULL_PASSES, LIGHT_PASSES = 3, 200
"""The watch observes this many backward passes in full, then none of this many."""
FIRST_STEPS, FIRST_PASSES = 8, 40
"""When training starts, it observes this many optimizer steps in full, within this many passes."""
FULL_CALLS = 5000
"""It stops observing when this many calls go by without a backward pass."""
_observed: weakref.WeakKeyDictionary[torch.optim.Optimizer, set[int]] = weakref.WeakKeyDictionary()
"""For each optimizer, the loops and cells that were observed without a finding, in any recording."""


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
        """By id, those that have stepped in the running cell and that are alive."""
        self._cell = 0
        self._seen: list[tuple[weakref.ref[torch.optim.Optimizer], int]] = []
        """The loop of each of the first steps that the running cell has observed."""

    def begin_cell(self) -> None:
        self._steps_to_observe = FIRST_STEPS
        self._optimizers.clear()
        self.begin_window()

    def note_cell(self, text: str) -> None:
        """A cell that has been observed before, perhaps with other numbers, starts lightly."""
        self._cell = hash(re.sub(r"\d+", "0", text))
        if self.is_on and text and any(self._cell in known for known in list(_observed.values())):
            self._set_mode(Mode.LIGHT)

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
        is_light = self._ledger.mode is Mode.LIGHT
        if self.is_on and id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = expiring(optimizer, self._optimizers, id(optimizer))
            if self._is_known(optimizer) and not self._seen:
                self._steps_to_observe = 0
                self._set_mode(Mode.LIGHT)
                return
            if is_light:  # another model, or another loop, starts to train
                self._window_start -= LIGHT_PASSES
            self._steps_to_observe = FIRST_STEPS
        if self.is_on and not is_light and self._steps_to_observe > 0:
            self._seen.append((weakref.ref(optimizer), self._loop(optimizer)))
        if not is_light or self._passes >= LIGHT_PASSES:
            self._steps_to_observe -= 1
            self._alternate(0)

    def _is_known(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether this very loop has trained this model under the watch before, with no finding."""
        known = _observed.get(optimizer, ())
        return bool(known) and not self._ledger.incidents and self._loop(optimizer) in known

    def _loop(self, optimizer: torch.optim.Optimizer) -> int:
        """Equal for the same loops and functions, graph and order of magnitude of each rate. The
        constants in the code, such as the number of steps, do not count."""
        codes = (code for code, *_ in self._ledger.timeline.now(sys._getframe()).stack)
        code = [(c.co_code, c.co_names) for c in codes if is_users(c)]
        rates = (group.get("lr") for group in getattr(optimizer, "param_groups", ()))
        sizes = [
            round(math.log10(r)) if type(r) is float and 0 < r < math.inf else r == 0
            for r in rates
            if not torch.is_tensor(r)
        ]
        return hash((*code, *sizes, self._ledger.updates.graph_size))

    def end_cell(self, has_findings: bool) -> None:
        is_whole = len(self._seen) >= FIRST_STEPS - 1 and not has_findings
        for reference, loop in self._seen if is_whole else ():
            if (optimizer := reference()) is not None:
                _observed.setdefault(optimizer, set()).update((loop, self._cell))
        self._seen.clear()

    def _alternate(self, slack: int) -> None:
        passes = self._passes - slack
        if self._ledger.mode is Mode.LIGHT:
            if passes >= LIGHT_PASSES and not torch_hooks.is_inside_a_mode():
                self._set_mode(Mode.FULL)
        elif self.is_on and passes >= (FIRST_PASSES if self._steps_to_observe > 0 else FULL_PASSES):
            self._steps_to_observe = 0
            self._set_mode(Mode.LIGHT)
