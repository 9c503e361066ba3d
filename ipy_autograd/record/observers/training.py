"""Follows each parameter's gradient from backward, through zeroing, to an optimizer's step."""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from ...objects import parameters_of
from ...torchapi import internals
from ...torchapi.calls import Args, Call
from ..ledger import Ledger
from ..observer import BackwardPass, Observer, Observers
from ..probes import can_be_nan, norms
from ..records import Event, StorageRecord
from ..weak import expiring
from .cuts import mark_of
from .dead_ends import DeadEndObserver

_ZEROING = ("zero_", "fill_", "zeros_")
_SCALING = ("mul_", "div_", "clamp_", "clip_", "_min_", "_max_", "unscale_", "nan_to_num_")
_UPDATES = ("sub_", "add_", "__isub__", "__iadd__")
_MAX_OPTIMIZERS = 64


@dataclass(slots=True, eq=False)
class LeafLog:
    """What has happened to one leaf's gradient. It holds no weak reference to the leaf, because
    `swap_tensors` refuses a tensor that has one."""

    memory: StorageRecord
    mark: int
    is_parameter: bool
    since: int
    expiry: object
    was_reached: bool = False
    """A backward pass, or the user's own code, has given it a gradient."""
    is_held: bool = False
    """By an optimizer that has stepped."""
    given: Event | None = None
    """The latest pass that added to its gradient since it was last stepped."""
    zeroed: Event | None = None
    """What has cleared its gradient since the latest pass."""
    used: tuple[int, int | None] | None = None
    """The identity and the version of the gradient that a step has used, until that is cleared."""
    reused: Event | None = None
    """The pass that has added to such a gradient."""
    stepped_with: bool | None = None
    """Whether it had a gradient at the last step."""
    gradient_address: int = 0

    @property
    def writes(self) -> list[Event]:
        """Those since it was first seen to train."""
        return [write.event for write in self.memory.writes if write.event.clock > self.since]


@dataclass(eq=False)
class OptimizerLog:
    """The steps of one optimizer, or of one leaf that is updated by hand."""

    optimizer: Callable[[], Optimizer | None]
    step: Event
    leaves: list[LeafLog] = field(default_factory=list)
    """Those that require grad."""
    steps: int = 0
    fed: int = 0
    """Steps at which some leaf had a gradient."""
    stale: int = 0
    """Steps that applied gradients which an earlier step had applied."""
    stale_at: tuple[Event, LeafLog] | None = None
    emptied: int = 0
    """Steps whose gradients had all been cleared since backward."""
    emptied_at: tuple[Event, Event] | None = None
    """The pass, and the zeroing."""
    norms: dict[int, torch.Tensor] = field(default_factory=dict)
    """By the id of each parameter, its norm before the last step."""


class Unsettled:
    """An incident: the logs hold something that the rules should look at."""


class TrainingObserver(Observer):
    """Keeps a log for each optimizer, and for each leaf that gets a gradient."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self.dead_ends = others.get(DeadEndObserver)
        self.leaves: dict[int, LeafLog] = {}
        self.optimizers: dict[int, OptimizerLog] = {}
        self.by_hand: dict[LeafLog, OptimizerLog] = {}
        self.passes = 0
        """Those that added to `.grad`."""
        self.is_current = False
        """The logs are of the running cell. Until it trains, those of an earlier one are kept."""
        self._gradients: dict[int, LeafLog] = {}
        self._in_step = False
        self._is_cleared_unseen: bool | None = None
        self._zeroing: tuple[object, Event] | None = None

    def on_start(self) -> None:
        self.is_current = False

    def _begin(self) -> None:
        if not self.is_current:
            self.is_current, self._is_cleared_unseen, self.passes = True, None, 0
            for table in (
                self.leaves,
                self.optimizers,
                self.by_hand,
                self._gradients,
                self.dead_ends,
            ):
                table.clear()

    def log(self, leaf: torch.Tensor) -> LeafLog | None:
        key, leaves = id(leaf), self.leaves
        found = leaves.get(key)
        if found is None and (memory := self.ledger.memory(leaf)):
            expiry = expiring(leaf.untyped_storage(), leaves, key)
            is_parameter = isinstance(leaf, torch.nn.Parameter)
            found = leaves[key] = LeafLog(
                memory, mark_of(leaf), is_parameter, self.ledger.timeline.clock, expiry
            )
        return found

    def on_light(self) -> None:
        self._gradients.clear()
        for log in list(self.leaves.values()):
            log.given = log.zeroed = log.used = log.reused = None

    def before_backward(self, backward: BackwardPass) -> None:
        if not backward.accumulates:
            return
        self._begin()
        self._in_step, self.passes = False, self.passes + 1
        get_zeros = self.dead_ends.look(backward)
        for node in backward.receivers:
            if (leaf := internals.leaf_of(node)) is None or (log := self.log(leaf)) is None:
                continue
            log.given, log.zeroed = backward.event, None
            log.was_reached |= node not in get_zeros
            if log.used and (gradient := leaf.grad) is not None:
                is_same = log.used == (internals.identity(gradient), internals.version(gradient))
                log.reused = backward.event if is_same and self._is_left(gradient) else None
            log.used = None

    def _is_left(self, gradient: torch.Tensor) -> bool:
        """It may have been cleared where we cannot see. One look tells."""
        if self._is_cleared_unseen is None and can_be_nan(gradient):
            self._is_cleared_unseen = not norms([gradient])[0]
        return self._is_cleared_unseen is False

    def after_backward(self, backward: BackwardPass) -> None:
        if len(self._gradients) > 2 * len(self.leaves):
            self._gradients = {log.gradient_address: log for log in list(self.leaves.values())}
        for node, gradient in backward.results or () if backward.accumulates else ():
            log = self.leaves.get(id(internals.leaf_of(node)))
            if log is not None and gradient is not None and gradient.layout is torch.strided:
                log.gradient_address = gradient.data_ptr()
                self._gradients[log.gradient_address] = log

    def before_change(self, call: Call, targets: list[torch.Tensor], args: Args) -> None:
        if self._in_step or not self.is_current:
            return
        if call.name == "grad=":
            if log := self.leaves.get(id(targets[0])):
                log.gradient_address = 0
                self._change(log, clears=len(args) < 2 or args[1] is None)
        elif call.name == "data=" and (log := self.leaves.get(id(targets[0]))):
            if memory := self.ledger.memory(args[1]):  # the leaf moves to that storage
                log.memory = memory
                log.expiry = expiring(args[1].untyped_storage(), self.leaves, id(targets[0]))
        elif not call.special and not internals.in_backward():
            for target in targets:
                self._write(call.name, target)

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        for parameter in parameters_of(optimizer) if self.is_current and not self._in_step else ():
            if (log := self.leaves.get(id(parameter))) and parameter.grad is not None:
                log.gradient_address = 0
                self._change(log, clears=True)

    def _write(self, name: str, target: torch.Tensor) -> None:
        if not target.is_leaf or internals.in_transform() or not internals.is_dense(target):
            return
        log = self._gradients.get(target.data_ptr())
        if log is not None and log.gradient_address == target.data_ptr():
            if name.endswith(_SCALING):
                log.used = None
            else:
                self._change(log, clears=name.endswith(_ZEROING))
        elif name in _UPDATES and (log := self.leaves.get(id(target))) and log.given:
            self._step_by_hand(log, target)

    def _change(self, log: LeafLog, clears: bool) -> None:
        log.used = log.reused = None
        if not clears:
            log.was_reached, log.zeroed = True, None
        elif log.zeroed is None:
            log.zeroed = self._zeroing_event()

    def _zeroing_event(self) -> Event:
        """One event serves all the gradients that one call clears."""
        timeline = self.ledger.timeline
        if self._zeroing is None or self._zeroing[0] != (timeline.clock, timeline.passes):
            event = timeline.now(sys._getframe(), "zero_grad")
            self._zeroing = (timeline.clock, timeline.passes), event
        return self._zeroing[1]

    def _step_by_hand(self, log: LeafLog, leaf: torch.Tensor) -> None:
        if log.is_held or leaf.grad is None:
            return
        if log not in self.by_hand and len(self.by_hand) < _MAX_OPTIMIZERS:
            event = self.ledger.timeline.now(sys._getframe(), "step")
            self.by_hand[log] = OptimizerLog(lambda: None, event, [log])
        if steps := self.by_hand.get(log):
            steps.steps += 1
            self._count_stale(steps, log)
            self._use(log, leaf.grad)

    def _count_stale(self, steps: OptimizerLog, log: LeafLog) -> None:
        if log.reused is not None:
            steps.stale, steps.stale_at = steps.stale + 1, steps.stale_at or (log.reused, log)
            self._unsettle()

    def _unsettle(self) -> None:
        if Unsettled not in self.ledger.incidents:
            self.ledger.add_incident(Unsettled, Unsettled())

    @staticmethod
    def _use(log: LeafLog, gradient: torch.Tensor | None) -> None:
        if log.given is not None and gradient is not None:
            log.used = internals.identity(gradient), internals.version(gradient)
        log.given = log.reused = None

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """With a closure, the gradients come only inside the step."""
        self._begin()
        steps = self.optimizers.get(id(optimizer))
        if steps is None or steps.optimizer() is not optimizer:
            if len(self.optimizers) >= _MAX_OPTIMIZERS:
                del self.optimizers[next(iter(self.optimizers))]
            event = self.ledger.timeline.now(sys._getframe(), "step")
            steps = self.optimizers[id(optimizer)] = OptimizerLog(weakref.ref(optimizer), event)
        parameters = parameters_of(optimizer)
        if not (has_closure or self._in_step):
            self._count(parameters, steps)
            self._in_step = True
        if held := [p for p in parameters if id(p) in self.leaves and can_be_nan(p)]:
            steps.norms = dict(zip(map(id, held), internals.norms(held), strict=True))

    def count_step(self, optimizer: Optimizer, frame: types.FrameType | None) -> None:
        """Count a step that did not run, as when a `GradScaler` raised in this frame instead."""
        self._begin()
        steps = OptimizerLog(weakref.ref(optimizer), self.ledger.timeline.now(frame, "step"))
        self.optimizers[id(optimizer)] = steps
        self._count(parameters_of(optimizer), steps)

    def after_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._in_step, parameters = False, parameters_of(optimizer)
        if has_closure and (steps := self.optimizers.get(id(optimizer))):
            self._count(parameters, steps)
        for parameter in parameters:
            if (log := self.leaves.get(id(parameter))) and log.given:
                self._use(log, parameter.grad)

    def _count(self, parameters: list[torch.Tensor], steps: OptimizerLog) -> None:
        steps.leaves, emptied, stale, is_fed = [], None, None, False
        for parameter in parameters:
            if not (parameter.requires_grad and parameter.is_leaf and (log := self.log(parameter))):
                continue
            steps.leaves.append(log)
            log.is_held = True
            log.stepped_with = log.zeroed is None and parameter.grad is not None
            is_fed |= log.stepped_with and log.was_reached
            stale = stale or (log if log.reused else None)
            if log.given is not None and log.zeroed is not None:
                emptied = log.given, log.zeroed
        steps.steps += 1
        steps.fed += is_fed
        if stale:
            self._count_stale(steps, stale)
        if emptied and not is_fed:
            steps.emptied, steps.emptied_at = steps.emptied + 1, emptied
            self._unsettle()

    def conclude(self) -> None:
        if not (self.is_current and self.optimizers):
            return
        held = (log for steps in self.optimizers.values() for log in steps.leaves)
        has_terms = any(end.is_term for end in self.dead_ends.found.values())
        if has_terms or self.orphans() or not all(log.was_reached for log in held):
            self._unsettle()

    def orphans(self) -> list[LeafLog]:
        """The leaves that get gradients, and that nothing has written or stepped."""
        return [
            log
            for log in list(self.leaves.values())
            if log.was_reached and not (log.is_held or log.writes)
        ]
