"""Optimizers and loss scalers. A built-in update is one write, and not hundreds of ops."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ...patches import Function, Patches
from ...torchapi import internals, patch_points
from ...torchapi.calls import Args, Call, Kwargs, tensors_in
from ..containment import STEP_IN_BACKWARD
from ..evidence.ledger import Ledger, Mode
from ..observer import Observer, Observers, PendingWrite
from . import torch_hooks
from .full_writes import WriteLog
from .light_updates import LightUpdates
from .light_writes import LightWrites

__tracebackhide__ = True  # for pytest
_UPDATE = Call("step", False, None, "", True, False)
_FUSED_UPDATE = Call("step", False, None, "fused", True, False)


class OptimizerRecorder:
    """Stands round `step`, `zero_grad` and the kernels that update the parameters."""

    def __init__(
        self,
        mode: object,
        ledger: Ledger,
        observers: Observers,
        writes: tuple[WriteLog, LightWrites],
        after_update: Callable[[torch.optim.Optimizer], None],
    ) -> None:
        self._mode, self._ledger, self._after_update = mode, ledger, after_update
        self._writes, self._light_writes = writes
        self._contained = ledger.containment.run
        self.light_updates = LightUpdates(ledger)
        self.is_stepping = False
        """The mode has left torch's stack for the length of a `step`."""
        self._before_change = observers.calling(Observer.before_change)
        self._before_zero_grad = observers.calling(Observer.before_zero_grad)
        self._before = observers.calling(Observer.before_step)
        self._after = observers.calling(Observer.after_step)

    def install(self, patches: Patches, when: Callable[[], bool]) -> list[patch_points.Point]:
        """Returns the kernels that it has wrapped."""
        self._is_mine, kernels = when, patch_points.optimizer_kernels()
        for module, name in kernels:
            patches.wrap(module, name, self._run_kernel, when, packed=True)
        patches.wrap(*patch_points.SCALE_LOSS, self._scale, when)
        patches.wrap(*patch_points.UPDATE_SCALE, self._update_scale, when)
        torch_hooks.add_step_hooks(patches, self._before_step, self._end_step)
        return kernels

    def zero_grad(self, original: Function, *args: object, **kwargs: object) -> object:
        """Dropping gradients writes nothing, so the mode need not see it."""
        if args[1:] or kwargs:
            return original(*args, **kwargs)
        for notify in self._before_zero_grad:
            self._contained(notify, *args)
        return torch_hooks.call_without(self._mode, original, args, kwargs)

    def _scale(self, original: Function, scaler: object, *args: object, **kwargs: object) -> object:
        scaled = original(scaler, *args, **kwargs)
        scale = self._contained(internals.scale_of, scaler)
        self._contained(self._ledger.health.scaling.note_scale, scale)
        return scaled

    def _update_scale(
        self, original: Function, scaler: Any, *args: object, **kwargs: object
    ) -> None:
        original(scaler, *args, **kwargs)
        self._contained(
            self._ledger.health.note_update, self._contained(internals.scale_of, scaler)
        )

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Args, kwargs: Kwargs) -> None:
        """A built-in optimizer looks at its tensors hundreds of times, and the mode need not see it."""
        if internals.is_compiling() or self._ledger.mode is Mode.LIGHT or not self._is_mine():
            return  # dynamo guards what it reads, so it is asked first
        has_closure = _has_closure(args, kwargs)
        if internals.in_backward():
            self._ledger.containment.unseen[STEP_IN_BACKWARD] = None
        for notify in self._before:
            self._contained(notify, optimizer, has_closure)
        is_plain = internals.writes_only_in_kernel(optimizer) and not has_closure
        if is_plain and not self._ledger.is_replay:
            self.is_stepping |= internals.remove_mode(self._mode)

    def _end_step(self, optimizer: torch.optim.Optimizer, args: Args, kwargs: Kwargs) -> None:
        if internals.is_compiling() or not self._is_mine():
            return
        self.come_back()
        self._ledger.health.note_update()
        self._ledger.updates.add(optimizer, self._ledger.timeline.passes)
        if self._ledger.mode is not Mode.LIGHT:
            for notify in self._after:
                self._contained(notify, optimizer, _has_closure(args, kwargs))
        self._after_update(optimizer)

    def come_back(self) -> None:
        """Put the mode back, if it has left."""
        if self.is_stepping:
            self.is_stepping = False
            if self._ledger.mode is not Mode.LIGHT:
                internals.insert_mode(self._mode)

    def _run_kernel(self, kernel: Function, args: Args, kwargs: Kwargs) -> object:
        if torch.is_grad_enabled() or not args or internals.in_transform():  # it is in the graph
            return kernel(*args, **kwargs)
        if self._ledger.mode is not Mode.LIGHT:
            return self._run_observed(kernel, args, kwargs)
        before = self._contained(internals.versions, args[0])
        try:
            self._light_writes.is_noting = False
            return kernel(*args, **kwargs)
        finally:
            self._light_writes.is_noting = self._ledger.mode is Mode.LIGHT
            if before:
                self._contained(self.light_updates.add, args[0], before, sys._getframe())

    def _run_observed(self, kernel: Function, args: Args, kwargs: Kwargs) -> object:
        call = _FUSED_UPDATE if kwargs.get("fused") else _UPDATE
        if self._ledger.is_replay and (targets := tensors_in((*args, *kwargs.values()))):
            for notify in self._before_change:
                self._contained(notify, call, targets, ())
        self._ledger.calls += 1
        pending = self._contained(self._writes.begin, call, list(args[0]), (), {})
        try:
            result = torch_hooks.call_without(self._mode, kernel, args, kwargs)
        except BaseException:
            self.come_back()  # the optimizer will call no hook
            raise
        if pending:
            self._contained(self._note_update, pending)
        return result

    def _note_update(self, pending: list[PendingWrite]) -> None:
        self._writes.finish(pending, self._ledger.timeline.now(sys._getframe(), "step"))


def _has_closure(args: Args, kwargs: Kwargs) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))
