"""Measures what an optimizer's step does to the weights, on a sample of them and at a few steps."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy
import torch
from torch.optim import Optimizer

from ...objects import attributes, parameters_of
from ...torchapi.layout import spread
from ..evidence.digests import can_be_nan
from ..evidence.ledger import Ledger
from ..observer import Observer, Observers
from .training import LeafLog, OptimizerLog, TrainingObserver, Unsettled

_SAMPLE = 256
_FIRST_STEPS = 4
"""After these, a step is measured whenever the count has doubled."""
KEPT_STEPS = 3


class Movement(NamedTuple):
    """What one step did to a sample of one weight."""

    fed: int
    """How many elements had a gradient."""
    changed: int
    """How many of those it changed."""
    ratio: float
    """The norm of the change over that of the weight."""
    rate: float | None
    stands_for: float
    """How many of the weight's elements one of the sample stands for."""


@dataclass(eq=False)
class _Measured:
    """The samples of one step. They stay on the device until someone asks."""

    rates: list[float | None]
    samples: dict[LeafLog, list[torch.Tensor]]
    """For each weight: its gradient, and its values before and after."""
    number: int
    """Its number among the optimizer's steps that the recording has seen."""
    sizes: dict[LeafLog, int]
    movements: dict[LeafLog, Movement] | None = None


@dataclass(eq=False)
class UpdateLog:
    """The learning rates and the measured steps of one optimizer."""

    steps: int = 0
    idle: dict[int, int] = field(default_factory=dict)
    """By group, how many steps in a row, up to the latest, had a learning rate of zero."""
    measured: list[_Measured] = field(default_factory=list)
    has_moved: set[LeafLog] = field(default_factory=set)
    leaves: list[LeafLog] = field(default_factory=list)
    """The weights that the optimizer held at the latest of those steps."""

    def movements(self) -> list[dict[LeafLog, Movement]]:
        """The movements of the latest steps that were measured, oldest first."""
        for step in self.measured:
            if step.movements is None:
                step.movements, step.samples = _read(step), {}
                self.has_moved.update(log for log, one in step.movements.items() if one.ratio)
        return [step.movements for step in self.measured if step.movements]

    def unmoved(self) -> set[LeafLog]:
        """The weights that never moved, though their samples had a gradient or their rate was zero."""
        still = (
            log
            for step in self.movements()
            for log, one in step.items()
            if one.fed or one.rate == 0
        )
        return set(still) - self.has_moved

    def is_stalled(self) -> bool:
        """Whether the latest steps changed less than half of the elements that had a gradient."""
        moves = [one for step in self.movements() for one in step.values()]
        return not moves or share_changed(moves) < 0.5


def share_changed(moves: Sequence[Movement]) -> float:
    """Of all the elements that had a gradient, as their samples show it. With none, it is 1."""
    fed = sum(one.fed * one.stands_for for one in moves)
    return sum(one.changed * one.stands_for for one in moves) / fed if fed else 1.0


def rates_of(optimizer: object) -> list[float | None]:
    """None for a group without a learning rate, or with one that lies on a device."""
    rates = (group.get("lr") for group in attributes(optimizer).get("param_groups", ()))
    return [
        float(rate) if isinstance(rate, numbers.Real) or getattr(rate, "is_cpu", False) else None
        for rate in rates
    ]


class UpdateObserver(Observer):
    """Keeps an `UpdateLog` for each of the training observer's optimizers."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self._training = others.get(TrainingObserver)
        self.logs: dict[OptimizerLog, UpdateLog] = {}
        self._running: dict[int, _Measured] = {}
        self._is_due = False

    def on_light(self) -> None:
        """The first step of the next sample is measured."""
        self._is_due = True

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        steps = self._training.optimizers[id(optimizer)]
        if steps not in self.logs:
            current = self._training.optimizers.values()
            self.logs = {one: self.logs.get(one) or UpdateLog() for one in current}
        log, rates = self.logs[steps], rates_of(optimizer)
        log.steps += 1
        if log.idle or 0 in rates:
            log.idle = {at: log.idle.get(at, 0) + 1 for at, rate in enumerate(rates) if rate == 0}
        is_due, self._is_due = self._is_due, False
        is_due |= log.steps <= _FIRST_STEPS or not log.steps & (log.steps - 1)
        if is_due or log.leaves != steps.leaves:
            log.leaves, samples, sizes = list(steps.leaves), {}, {}
            for leaf, parameter in self._weights(optimizer):
                gradient, values = parameter.grad, spread(parameter, _SAMPLE)
                is_dense = gradient is not None and can_be_nan(gradient)
                fed = (
                    spread(cast(torch.Tensor, gradient), _SAMPLE)
                    if is_dense
                    else torch.zeros_like(values)
                )
                samples[leaf], sizes[leaf] = [fed, values], parameter.numel()
            self._running[id(optimizer)] = _Measured(
                rates, samples, self.ledger.updates.count(optimizer) + 1, sizes
            )

    def after_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        step = self._running.pop(id(optimizer), None)
        log = self.logs.get(self._training.optimizers.get(id(optimizer))) if step else None  # type: ignore[arg-type]
        if step is None or log is None:
            return
        for leaf, parameter in self._weights(optimizer):
            step.samples.get(leaf, []).append(spread(parameter, _SAMPLE))
        log.measured = [*log.measured[1 - KEPT_STEPS :], step]
        if len(log.measured) < KEPT_STEPS:
            return
        # The rules need the optimizer, which may be a local variable. Only one is kept alive.
        if log.is_stalled():
            self.ledger.add_incident(UpdateLog, Unsettled(optimizer))
        elif self.ledger.incidents.get(UpdateLog) == Unsettled(optimizer):
            del self.ledger.incidents[UpdateLog]

    def _weights(self, optimizer: Optimizer) -> list[tuple[LeafLog, torch.Tensor]]:
        found = ((self._training.leaves.get(id(p)), p) for p in parameters_of(optimizer))
        return [(log, p) for log, p in found if log and can_be_nan(p) and not p.is_complex()]

    def conclude(self) -> None:
        if self._training.is_current:
            for log in self.logs.values():
                if log.idle or log.is_stalled():
                    self.ledger.add_incident(Unsettled, Unsettled())


def _read(step: _Measured) -> dict[LeafLog, Movement]:
    """Read the measurements, with one transfer from each device."""
    whole = {
        log: parts
        for log, parts in step.samples.items()
        if len(parts) == 3 and len({(len(part), part.device) for part in parts}) == 1
    }
    found = {}
    for device in {parts[0].device for parts in whole.values()}:
        own = {log: parts for log, parts in whole.items() if parts[0].device == device}
        table = torch.cat([torch.stack(parts) for parts in own.values()], 1).cpu().double().numpy()
        owners = numpy.repeat(numpy.arange(len(own)), [len(parts[0]) for parts in own.values()])
        gradient, old, new = table
        with numpy.errstate(all="ignore"):
            terms = gradient != 0, (gradient != 0) & (old != new), old**2, new**2, (new - old) ** 2
        sums = (numpy.bincount(owners, term, len(own)).tolist() for term in terms)
        for log, fed, changed, before, after, change in zip(own, *sums, strict=True):
            ratio = math.sqrt(change / size) if (size := max(before, after)) else 0.0
            rate = step.rates[log.group] if log.group < len(step.rates) else None
            found[log] = Movement(
                int(fed), int(changed), ratio, rate, step.sizes[log] / max(len(own[log][0]), 1)
            )
    return found
