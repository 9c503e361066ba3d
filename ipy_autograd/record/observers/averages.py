"""Measures whether the in-place updates of a half-precision copy of the weights change it."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from ...torchapi import internals
from ...torchapi.calls import Args, Call, tensors_in
from ...torchapi.layout import spread
from ..evidence.digests import values_of
from ..evidence.ledger import Ledger
from ..evidence.records import Event, StorageRecord, Write
from ..observer import Observer, Observers, PendingWrite
from .training import TrainingObserver

_HALF = (torch.float16, torch.bfloat16)
_BLENDS = ("lerp_", "add_", "__iadd__")
_SAMPLE, _MAX_TENSORS, _MAX_UPDATES = 256, 8, 8
_FEWEST_UPDATES = 3
_HARDLY = 0.1


@dataclass(eq=False)
class Average:
    """A tensor into which a trained weight is blended."""

    memory: StorageRecord
    values: torch.Tensor
    moved: list[torch.Tensor] = field(default_factory=list)
    """For each update, the share that it changed of the elements that differ from the weight."""


@dataclass
class Stalled:
    """An incident."""

    event: Event
    memory: StorageRecord
    share: float
    dtype: torch.dtype


class AverageObserver(Observer):
    """Samples each of a few averages once in a step, so that `mul_` and `add_` count together."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger, self._training = ledger, others.get(TrainingObserver)
        self.on_start()

    def on_start(self) -> None:
        self._averages: dict[StorageRecord, Average] = {}
        self._sources: dict[int, torch.Tensor] = {}
        self._event: Event | None = None

    def on_light(self) -> None:
        self.conclude()
        self._averages.clear()

    def before_change(self, call: Call, targets: list[torch.Tensor], args: Args) -> None:
        self._sources.clear()
        if targets[0].dtype in _HALF and call.name.endswith(_BLENDS) and self._training.optimizers:
            self._sources.update(zip(map(id, targets), tensors_in(args[1:2]), strict=False))

    def after_write(self, pending: PendingWrite, write: Write) -> None:
        source, target = self._sources.pop(id(pending.tensor), None), pending.tensor
        if source is None or source.shape != target.shape or internals.in_backward():
            return
        average = self._averages.get(pending.memory)
        if average is None:
            trained = {log.memory for log in list(self._training.leaves.values()) if log.is_held}
            is_copy = pending.memory not in trained and self.ledger.find(source) in trained
            if is_copy and len(self._averages) < _MAX_TENSORS:
                self._averages[pending.memory] = Average(pending.memory, spread(target, _SAMPLE))
        elif len(average.moved) < _MAX_UPDATES:
            values, goal = spread(target, _SAMPLE), spread(source, _SAMPLE).to(target)
            behind = (average.values != goal).sum()
            average.moved.append(torch.stack([(values != average.values).sum(), behind]).float())
            average.values, self._event = values, write.event

    def conclude(self) -> None:
        measured = [one for one in self._averages.values() if len(one.moved) >= _FEWEST_UPDATES - 1]
        if measured and self._event is not None:
            counts = values_of([count for one in measured for pair in one.moved for count in pair])
            changed, behind = sum(counts[::2]), sum(counts[1::2])
            if changed < _HARDLY * behind and behind >= _SAMPLE / 8:
                first = measured[0]
                stalled = Stalled(self._event, first.memory, changed / behind, first.values.dtype)
                self.ledger.add_incident(Stalled, stalled)
