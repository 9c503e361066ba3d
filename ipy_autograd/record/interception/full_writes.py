"""Enters in-place writes into the ledger."""

from __future__ import annotations

from typing import Any

import torch

from ...torchapi import internals
from ...torchapi.calls import Args, Call, Kwargs, targets_of
from ...torchapi.layout import Layout
from ..evidence.ledger import Ledger
from ..evidence.records import Event, Write
from ..observer import Observer, Observers, PendingWrite

_BASIC_INDEX = (int, slice, type(None), type(...))


def indexed(tensor: torch.Tensor, index: Any) -> torch.Tensor | None:
    """The view that `tensor[index] = ...` writes through; None for a mask or a list of indices."""
    if all(type(part) in _BASIC_INDEX for part in (index if type(index) is tuple else [index])):
        try:
            return tensor.detach()[index]
        except (IndexError, TypeError, ValueError):
            return None  # the user's own call is about to say so
    return None


class WriteLog:
    """Compares versions around a write, and lets the observers look at it."""

    def __init__(self, ledger: Ledger, observers: Observers) -> None:
        self.ledger = ledger
        self.count = 0
        self.has_statistics = False
        self._before = observers.calling(Observer.before_write)
        self._after = observers.calling(Observer.after_write)

    def are_only_updated(self, statistics: list[torch.Tensor]) -> bool:
        """Whether no node can need their old values, so that their update needs no entry."""
        return all((memory := self.ledger.find(t)) and memory.is_only_updated for t in statistics)

    def note_use(self, call: Call, args: Args, kwargs: Kwargs, inputs: list[torch.Tensor]) -> None:
        if not (call.cause == "statistics" and targets_of(call, args, kwargs)):
            for tensor in inputs:
                if not tensor.requires_grad and (memory := self.ledger.find(tensor)):
                    memory.is_only_updated = False

    def begin(
        self, call: Call, targets: list[torch.Tensor], args: Args, kwargs: Kwargs
    ) -> list[PendingWrite]:
        pending = []
        for tensor in targets:
            if (memory := self.ledger.memory(tensor)) is not None:
                part = indexed(tensor, args[1]) if call.name == "__setitem__" else None
                record = self.ledger.record(memory, tensor)
                pending.append(
                    PendingWrite(tensor, memory, record, internals.version(tensor), part)
                )
                for notify in self._before:
                    notify(call, pending[-1], args, kwargs)
        return pending

    def finish(self, pending: list[PendingWrite], event: Event) -> None:
        event.sequence_nr, event.in_backward = internals.next_sequence_nr(), internals.in_backward()
        for write in pending:
            only = None
            if event.op == "data=":  # the tensor may now live on another storage
                is_same = self.ledger.find(write.tensor) is write.memory
                if is_same and Layout.of(write.tensor) == write.target.layout:
                    continue  # `p.data *= 2` assigns the tensor that it has just written
                only = internals.identity(write.tensor)
                write.memory = self.ledger.memory(write.tensor) or write.memory
                self.ledger.record(write.memory, write.tensor).flagged = write.target.flagged
            after = internals.version(write.tensor)
            if after == write.before and not write.cause:
                continue
            if write.cause == "statistics" and after == write.before and not self.ledger.is_replay:
                write.memory.is_only_updated = self.has_statistics = True
            self.count += 1
            entry = Write(event, write.before, after, write.target, write.cause, write.values, only)
            entry.index = None if write.part is None else Layout.of(write.part)
            self.ledger.add_write(write.memory, entry)
            for notify in self._after:
                notify(write, entry)
