"""Notes where optimizers are built, and where a part of a model takes another's place."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ...patches import Function, Patches
from ...torchapi import internals, patch_points
from ..evidence.ledger import Ledger
from ..evidence.records import Event
from ..observer import Observer, Observers
from ..weak import WeakValues, expiring
from .updates import rates_of


class AssemblyObserver(Observer):
    """The tables are keyed by id, and forget an object when it dies."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self.built: dict[int, Event] = {}
        """For each optimizer and each learning-rate schedule."""
        self.first_rates: dict[int, list[float | None]] = {}
        """For each optimizer, the learning rates with which it was built."""
        self.schedules: WeakValues[int, LRScheduler] = WeakValues()
        self.replaced: dict[int, dict[str, Event]] = {}
        """For each module, its attributes that were given a new module or parameter."""
        self._expiries: dict[int, list[object]] = {}

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        def register(owner: torch.nn.Module, name: str, new: object) -> None:
            if when():
                self.ledger.containment.run(self._note_attribute, owner, name, new)

        patches.wrap(*patch_points.NEW_OPTIMIZER, self._build, when)
        patches.wrap(*patch_points.NEW_SCHEDULER, self._build, when)
        hooks = torch.nn.modules.module
        patches.callback(hooks.register_module_module_registration_hook(register).remove)
        patches.callback(hooks.register_module_parameter_registration_hook(register).remove)

    def _build(
        self, original: Function, optimizer: Optimizer, *args: object, **kwargs: object
    ) -> None:
        original(optimizer, *args, **kwargs)
        self.ledger.containment.run(self._note_optimizer, optimizer)

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        self.built[id(optimizer)] = self.ledger.timeline.now(sys._getframe())
        self._forget_at_death(optimizer, self.built)
        if isinstance(optimizer, LRScheduler):
            self.schedules[id(optimizer)] = optimizer
        else:
            self.first_rates[id(optimizer)] = rates_of(optimizer)
            self._forget_at_death(optimizer, self.first_rates)

    def _note_attribute(self, owner: torch.nn.Module, name: str, new: object) -> None:
        tables = (vars(owner).get(table, {}) for table in internals.MODULE_TABLES)
        old = next((table[name] for table in tables if name in table), None)
        if new is not None and old is not None and old is not new:
            if id(owner) not in self.replaced:
                self._forget_at_death(owner, self.replaced)
            event = self.ledger.timeline.now(sys._getframe())
            self.replaced.setdefault(id(owner), {})[name] = event

    def _forget_at_death(self, owner: object, table: dict[int, Any]) -> None:
        key = id(owner)
        known = self._expiries.setdefault(key, [expiring(owner, self._expiries, key)])
        known.append(expiring(owner, table, key))
