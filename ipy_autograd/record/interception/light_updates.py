"""Optimizer steps in light recording: one note for a step, not one for each parameter."""

from __future__ import annotations

import bisect
import types
from dataclasses import dataclass

import torch

from ...torchapi import internals
from ..evidence.ledger import Ledger
from ..evidence.records import Event, StorageRecord, TensorRecord, Write

_BATCH = 32
_MAX_GROUPS = 64


@dataclass
class _Group:
    """The parameters that one call of an optimizer's kernel updates."""

    targets: list[tuple[StorageRecord, TensorRecord] | None]
    versions: list[int] | None = None
    """Theirs after the latest step."""
    clock: int = -1
    """When they were last stepped, among the steps that have been settled."""


class LightUpdates:
    """Enters a step into the ledger only if it is among the latest, or if a recorded node that is
    still alive was made just before it."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._groups: dict[tuple[int, ...], _Group] = {}
        self._steps: list[tuple[_Group, Event, list[int], list[int]]] = []

    def add(
        self, parameters: list[torch.Tensor], before: list[int], frame: types.FrameType | None
    ) -> None:
        key, timeline = tuple(map(id, parameters)), self.ledger.timeline
        group = self._groups.get(key)
        if group is None or (group.versions != before and self._has_moved(group, parameters[0])):
            if len(self._groups) >= _MAX_GROUPS:
                self._groups.clear()
            group = self._groups[key] = _Group(list(map(self._target, parameters)))
        event = timeline.quick(frame, "step")
        after = group.versions = internals.versions(parameters)
        self._steps.append((group, event, before, after))
        timeline.end_interval()
        if len(self._steps) >= 2 * _BATCH:
            self._settle(_BATCH, everything=False)

    def _has_moved(self, group: _Group, first: torch.Tensor) -> bool:
        """A new model may have an old one's ids."""
        target = group.targets[0]
        return target is not None and target[0] is not self.ledger.find(first)

    def _target(self, parameter: torch.Tensor) -> tuple[StorageRecord, TensorRecord] | None:
        memory = self.ledger.memory(parameter)
        return (memory, self.ledger.record(memory, parameter)) if memory else None

    def flush(self) -> None:
        self._settle(len(self._steps), everything=True)

    def forget_groups(self) -> None:
        """Parameters may have moved to other storages since, which no version shows."""
        self._groups.clear()

    def _settle(self, count: int, everything: bool) -> None:
        clocks = self.ledger.timeline.live_clocks()
        for group, event, before, after in self._steps[:count]:
            index = bisect.bisect_left(clocks, group.clock)
            if everything or (index < len(clocks) and clocks[index] <= event.clock):
                for target, old, new in zip(group.targets, before, after, strict=True):
                    if target is not None and old != new:
                        self.ledger.add_write(target[0], Write(event, old, new, target[1]))
            group.clock = event.clock
        del self._steps[:count]
