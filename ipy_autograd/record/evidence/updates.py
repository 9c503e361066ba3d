"""The optimizers that a recording has seen step, in every mode."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from torch.optim import Optimizer

from ..weak import expiring


@dataclass(slots=True)
class _Steps:
    optimizer: weakref.ref[Optimizer]
    count: int = 0
    passes: int = 0
    """How many backward passes had started at the latest."""


class Updates:
    """It forgets an optimizer when that dies."""

    def __init__(self) -> None:
        self._steps: dict[int, _Steps] = {}
        self.total = 0
        self.first_pass = 0
        """How many backward passes had started when the running cell began."""
        self.graph_size = 0, 0
        """The nodes and the leaves of the latest pass whose graph was walked."""

    def add(self, optimizer: Optimizer, passes: int) -> None:
        if (steps := self._steps.get(key := id(optimizer))) is None:
            steps = self._steps[key] = _Steps(expiring(optimizer, self._steps, key))
        steps.count, self.total = steps.count + 1, self.total + 1
        steps.passes = passes

    def count(self, optimizer: Optimizer) -> int:
        return steps.count if (steps := self._steps.get(id(optimizer))) else 0

    def optimizers(self) -> list[Optimizer]:
        """Those that have stepped in the running cell."""
        own = (one for one in list(self._steps.values()) if one.passes > self.first_pass)
        return [found for one in own if (found := one.optimizer()) is not None]

    def passes_since(self, optimizers: Sequence[Optimizer], passes: int) -> int:
        """Since the latest step of any optimizer. It is 1 if none of these has stepped."""
        if not any(map(self.count, optimizers)):
            return 1
        return passes - max(self.first_pass, *(one.passes for one in list(self._steps.values())))
