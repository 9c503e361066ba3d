"""Follows each parameter's gradient from backward, through zeroing, to an optimizer's step."""

from __future__ import annotations

import itertools
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from ...objects import attributes, parameters_of
from ...patches import Patches
from ...torchapi import internals, ops
from ...torchapi.calls import Args, Call, tensors_in
from ..evidence.digests import can_be_nan, norms
from ..evidence.ledger import Ledger
from ..evidence.records import Event, StorageRecord
from ..observer import BackwardPass, Observer, Observers, Op
from ..weak import expiring
from .cuts import mark_of
from .dead_ends import DeadEndObserver
from .passes import PassLog, PassTracker, Recurring

_MAX_OPTIMIZERS, FEWEST_RESTARTS = 64, 3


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
    passes: list[PassLog] = field(default_factory=list)
    """The passes whose results its gradient holds, and that its optimizer has not applied."""
    group: int = 0
    """The index of its parameter group."""
    size: float | None = None
    """The norm of its gradient after the latest pass that reached it, without a scaler's factor."""
    seen: int = 0
    """How many passes have given it a gradient."""
    zeros: int = 0
    """How many of those in a row, up to the latest, left its gradient all zeros."""
    unscaled: tuple[Event, torch.Tensor] | None = None
    """When a `GradScaler` has divided its gradient since the latest pass, and the factor."""
    is_scaled: bool = False
    """The gradient still holds a scaler's factor."""
    has_had_gradient: bool = False
    """Some pass has left it one that is not None."""
    updates: int = 0
    """How many steps of any optimizer have held it."""
    is_input: bool = False
    """The user's code has read its gradient, or has asked `autograd.grad` for one."""

    @property
    def is_weight(self) -> bool:
        """Whether it looks meant to learn. An input is made anew, or is differentiated for its own sake."""
        return self.is_parameter or (self.seen > 1 and not self.is_input)

    @property
    def has_only_zeros(self) -> bool:
        return 0 < self.seen == self.zeros

    @property
    def writes(self) -> list[Event]:
        """The writes to the leaf since it was first seen to train."""
        return [write.event for write in self.memory.writes if write.event.clock > self.since]


@dataclass(eq=False)
class OptimizerLog:
    """The steps of one optimizer, or of one leaf that is updated by hand."""

    optimizer: Callable[[], Optimizer | None]
    step: Event
    leaves: list[LeafLog] = field(default_factory=list)
    """The optimizer's parameters that require grad."""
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
    discarded: dict[object, Recurring] = field(default_factory=dict)
    """The passes whose gradients were zeroed unused, though the step had others."""
    mixed: dict[object, Recurring] = field(default_factory=dict)
    """The passes of another optimizer's loss whose gradients it applied too."""
    frozen: int = 0
    """How many of its parameters did not require grad at the last step."""
    hidden: int = 0
    """How many of the others are wrappers, such as FSDP's shards, whose values cannot be read."""
    scaled: int = 0
    """Steps that applied gradients which still held a scaler's factor."""
    scaled_at: Event | None = None


@dataclass
class Unsettled:
    """An incident: the logs hold something that the rules should look at."""

    optimizer: Optimizer | None = None


class TrainingObserver(Observer):
    """Keeps a log for each optimizer, and for each leaf that gets a gradient."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self.dead_ends = others.get(DeadEndObserver)
        self.leaves: dict[int, LeafLog] = {}
        self.optimizers: dict[int, OptimizerLog] = {}
        self.by_hand: dict[LeafLog, OptimizerLog] = {}
        self.passes = 0
        """The number of passes that added to `.grad`."""
        self.is_current = False
        """The logs are of the running cell. Until it trains, those of an earlier one are kept."""
        self._gradients: dict[int, LeafLog] = {}
        self._tracker = PassTracker()
        self.unscaled_twice: tuple[Event, Event] | None = None
        self._in_step = False
        self._differentiated: set[int] = set()
        self.discards: dict[int, tuple[Event, int]] = {}
        """By the id of an optimizer, where and how often it has zeroed gradients that nothing used."""
        self.restarts: dict[object, tuple[Event, int]] = {}
        """By its stack, a step and how often in a row it was the only one of an optimizer with state."""
        self.updates = 0
        """How many optimizer steps the recording had seen when these logs ended."""
        self._is_cleared_unseen: bool | None = None
        self._zeroing: tuple[object, Event] | None = None

    def on_start(self) -> None:
        self.is_current = False

    def _begin(self) -> None:
        if not self.is_current:
            self.is_current, self._is_cleared_unseen, self.passes = True, None, 0
            self.unscaled_twice = None
            self._tracker.forget()
            for table in (
                self.leaves,
                self.optimizers,
                self.by_hand,
                self._gradients,
                self.dead_ends,
                self.discards,
                self.restarts,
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

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        """While the recorder was off, a trainer may have unscaled the gradients, as it does to clip them."""
        for log in list(self.leaves.values()):
            log.is_scaled = False

    def on_light(self) -> None:
        self._gradients.clear()
        self._tracker.forget()
        for log in list(self.leaves.values()):
            log.given = log.zeroed = log.used = log.reused = log.unscaled = None
            log.passes, log.is_scaled = [], False

    def before_backward(self, backward: BackwardPass) -> None:
        if not backward.accumulates:
            leaves = (
                leaf for leaf in map(internals.leaf_of, backward.receivers) if leaf is not None
            )
            self._differentiated = {*map(id, leaves), *itertools.islice(self._differentiated, 256)}
            return
        self._begin()
        self._in_step, self.passes = False, self.passes + 1
        get_zeros, reached = self.dead_ends.look(backward), []
        is_scaled = self.ledger.health.scaling.scale is not None
        for node in backward.receivers:
            if (leaf := internals.leaf_of(node)) is None or (log := self.log(leaf)) is None:
                continue
            reached.append(log)
            log.is_input |= id(leaf) in self._differentiated
            log.given, log.zeroed, log.unscaled, log.is_scaled = (
                backward.event,
                None,
                None,
                is_scaled,
            )
            log.was_reached |= node not in get_zeros
            if log.used and (gradient := leaf.grad) is not None:
                is_same = log.used == (internals.identity(gradient), internals.version(gradient))
                log.reused = backward.event if is_same and self._is_left(gradient) else None
            log.used = None
        if not internals.in_backward():
            self._tracker.begin(backward.event, backward.retains, reached)

    def after_untracked_op(self, op: Op) -> None:
        """A pass is of use without a step if the user's code reads its gradients."""
        if not self.is_current or self._in_step or (op.wrote and len(op.inputs) < 2):
            return
        if internals.in_backward():
            for running in self._tracker.open[-1:]:
                running.is_read = True
        elif "norm" not in op.call.name and not internals.in_transform():
            for tensor in op.inputs[len(tensors_in(op.args[:1])) if op.wrote else 0 :]:
                if not tensor.requires_grad and (log := self.log_of_gradient(tensor)):
                    self._tracker.read(log)
                    log.is_input = True

    def on_escape(self, name: str, tensor: torch.Tensor, result: object) -> None:
        if (
            self._gradients
            and internals.is_tensor(tensor)
            and (log := self.log_of_gradient(tensor))
        ):
            log.is_input = True

    def _is_left(self, gradient: torch.Tensor) -> bool:
        """Whether a gradient is still there. It may have been cleared unseen, so the first one is read."""
        if self._is_cleared_unseen is None and can_be_nan(gradient):
            self._is_cleared_unseen = not norms([gradient])[0]
        return self._is_cleared_unseen is False

    def after_backward(self, backward: BackwardPass) -> None:
        if len(self._gradients) > 2 * len(self.leaves):
            self._gradients = {log.gradient_address: log for log in list(self.leaves.values())}
        factor = backward.reading.scale if backward.reading else 1.0
        if backward.accumulates:
            for node, gradient in backward.results or ():
                log = self.leaves.get(id(internals.leaf_of(node)))
                if log is not None and (size := backward.norms.get(node)) is not None:
                    log.size, log.seen = size / factor, log.seen + 1
                    log.zeros, log.has_had_gradient = 0 if size else log.zeros + 1, True
                elif log is not None and gradient is None:
                    log.size, log.seen, log.zeros = 0.0, log.seen + 1, log.zeros + 1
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
        elif call.name.endswith("unscale_"):
            self._unscale(tensors_in(args[:1]), args[-1])
        elif not call.special and not internals.in_backward():
            for target in targets:
                self._write(call.name, target)

    def _unscale(self, gradients: list[torch.Tensor], factor: torch.Tensor) -> None:
        """A scaler also calls this op with a factor of one, only to look for infinities."""
        event = self.ledger.timeline.now(sys._getframe(), "unscale_")
        for log in filter(None, map(self.log_of_gradient, gradients)):
            if log.unscaled and not self.unscaled_twice and log.unscaled[1] != 1 and factor != 1:
                self.unscaled_twice = log.unscaled[0], event
                self._unsettle()
            log.used, log.unscaled, log.is_scaled = None, (event, factor), False

    def log_of_gradient(self, tensor: torch.Tensor) -> LeafLog | None:
        """The leaf whose gradient this is. The address of an earlier gradient may have been reused."""
        address = tensor.data_ptr() if internals.is_dense(tensor) else 0
        log = self._gradients.get(address)
        return log if log is not None and log.gradient_address == address else None

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        if self.is_current and not self._in_step:
            is_unused = False
            for parameter in parameters_of(optimizer):
                if (log := self.leaves.get(id(parameter))) and parameter.grad is not None:
                    is_unused |= bool(log.given and not log.is_input and not log.writes)
                    log.gradient_address = 0
                    self._change(log, clears=True)
            if is_unused and not self.optimizers:
                event, count = self.discards.get(id(optimizer)) or (self._zeroing_event(), 0)
                self.discards[id(optimizer)] = event, count + 1

    def _write(self, name: str, target: torch.Tensor) -> None:
        if not target.is_leaf or internals.in_transform() or not internals.is_dense(target):
            return
        if log := self.log_of_gradient(target):
            if name.endswith(ops.RESCALING):
                log.used, log.is_scaled = None, False
            else:
                self._change(log, clears=name.endswith(ops.ZEROING))
        elif name in ops.UPDATES and (log := self.leaves.get(id(target))) and log.given:
            self._step_by_hand(log, target)

    def _change(self, log: LeafLog, clears: bool) -> None:
        log.used = log.reused = log.unscaled = None
        log.is_scaled = False
        if not clears:
            self._tracker.read(log)
            log.was_reached, log.zeroed, log.passes, log.zeros = True, None, [], 0
        elif log.zeroed is None:
            log.zeroed = self._zeroing_event()
            self._tracker.clear(log, log.zeroed)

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
            self._tracker.read(log)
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
        if not (has_closure or self._in_step):
            self._count(optimizer, steps)
            self._in_step = True

    def count_step(self, optimizer: Optimizer, frame: types.FrameType | None) -> None:
        """Count a step that did not run, as when a `GradScaler` raised in this frame instead."""
        self._begin()
        steps = OptimizerLog(weakref.ref(optimizer), self.ledger.timeline.now(frame, "step"))
        self.optimizers[id(optimizer)] = steps
        self._count(optimizer, steps)

    def after_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._in_step, parameters = False, parameters_of(optimizer)
        if steps := self.optimizers.get(id(optimizer)):
            if has_closure:
                self._count(optimizer, steps)
            self._note_restart(optimizer, steps)
        for parameter in parameters:
            if (log := self.leaves.get(id(parameter))) and log.given:
                self._use(log, parameter.grad)

    def _note_restart(self, optimizer: Optimizer, steps: OptimizerLog) -> None:
        if steps.steps > 1:
            self.restarts.pop(steps.step.key, None)
        elif steps.leaves and steps.leaves[0].updates > 1 and attributes(optimizer).get("state"):
            count = self.restarts.get(steps.step.key, (steps.step, 0))[1] + 1
            self.restarts[steps.step.key] = steps.step, count
            if count >= FEWEST_RESTARTS:
                self._unsettle()

    def _count(self, optimizer: Optimizer, steps: OptimizerLog) -> None:
        steps.leaves, steps.frozen, steps.hidden = [], 0, 0
        emptied, stale, scaled, is_fed = None, None, None, False
        for index, group in enumerate(attributes(optimizer).get("param_groups", ())):
            for parameter in group["params"]:
                steps.frozen += not parameter.requires_grad
                steps.hidden += parameter.requires_grad and internals.is_wrapper(parameter)
                if not (
                    parameter.requires_grad and parameter.is_leaf and (log := self.log(parameter))
                ):
                    continue
                steps.leaves.append(log)
                log.is_held, log.group, log.updates = True, index, log.updates + 1
                log.stepped_with = log.zeroed is None and parameter.grad is not None
                is_fed |= log.stepped_with and log.was_reached
                stale = stale or (log if log.reused else None)
                scaled = log.given if log.is_scaled else scaled
                if log.given is not None and log.zeroed is not None:
                    emptied = log.given, log.zeroed
        steps.steps += 1
        steps.fed += is_fed
        self._tracker.step(list(steps.leaves), steps.discarded, steps.mixed)
        if scaled and not internals.unscales_in_step(optimizer):
            steps.scaled, steps.scaled_at = steps.scaled + 1, scaled
        if stale:
            self._count_stale(steps, stale)
        if emptied and not is_fed:
            steps.emptied, steps.emptied_at = steps.emptied + 1, steps.emptied_at or emptied
        if steps.emptied or steps.discarded or steps.mixed or steps.scaled or not steps.leaves:
            self._unsettle()

    def conclude(self) -> None:
        self.updates = self.ledger.updates.total if self.is_current else self.updates
        if self.is_current and self.discards and not self.optimizers:
            self._unsettle()
        if not (self.is_current and self.optimizers):
            return
        held = (log for steps in self.optimizers.values() for log in steps.leaves)
        has_terms = any(end.is_term for end in self.dead_ends.found.values())
        is_starved = any(log.zeros or not log.was_reached for log in held)
        if has_terms or is_starved or self.orphans():
            self._unsettle()

    def orphans(self) -> list[LeafLog]:
        """The leaves that get gradients, and that nothing has written or stepped."""
        if any(steps.hidden for steps in self.optimizers.values()):
            return []  # they may be the gathered copies of what an optimizer holds
        return [
            log
            for log in list(self.leaves.values())
            if log.was_reached and not (log.is_held or log.writes)
        ]
