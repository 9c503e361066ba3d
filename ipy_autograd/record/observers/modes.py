"""Notices a module that began to train in training mode, and goes on in eval mode."""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from ...patches import Function, Patches
from ...torchapi import internals, patch_points
from ..evidence.ledger import Ledger
from ..evidence.records import Event
from ..observer import BackwardPass, Observer, Observers
from .training import TrainingObserver

_FEWEST_PASSES = 2
_MAX_SWITCHES = 256


@dataclass(eq=False)
class LeftInEval:
    """A call of `eval()` during a training. It is an incident once passes have trained in that mode."""

    module: weakref.ref[nn.Module]
    event: Event
    places: frozenset[object]
    """The stacks of the backward passes that had run before it."""
    passes: int = 0
    latest: Event | None = None
    """The latest pass in that mode, until a step comes."""
    needed: Event | None = None
    layer: str = ""
    """The class of a layer that behaves differently in eval mode."""
    has_evaluated: bool = False
    """Gradients were off at some time between it and the next pass, as for a validation."""


class ModeObserver(Observer):
    """Hears of `eval()` in light recording too, and judges the passes that are observed."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger, self._training = ledger, others.get(TrainingObserver)
        self._is_inside = False
        self.on_start()

    def on_start(self) -> None:
        self._switches: dict[int, LeftInEval] = {}
        self._places: set[object] = set()

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        patches.wrap(*patch_points.SET_MODE, self._train, lambda: not self._is_inside and when())

    def _train(self, original: Function, module: nn.Module, mode: bool = True) -> object:
        """`eval` calls this, also where a library has overridden it, and this calls the children's."""
        if self._places and mode is False:
            self.ledger.containment.run(self._note, module)
        self._is_inside = True
        try:
            return original(module, mode)
        finally:
            self._is_inside = False

    def _note(self, module: nn.Module) -> None:
        if module.training and len(self._switches) < _MAX_SWITCHES:
            event = self.ledger.timeline.now(sys._getframe(), "eval")
            self._switches[id(module)] = LeftInEval(
                weakref.ref(module),
                event,
                frozenset(self._places),
                has_evaluated=not torch.is_grad_enabled(),
            )

    def on_grad_mode(self, enabled: bool, leaving: bool, frame: types.FrameType | None) -> None:
        for switch in () if enabled else self._switches.values():
            switch.has_evaluated |= switch.event.passes == self.ledger.timeline.passes

    def before_backward(self, backward: BackwardPass) -> None:
        if not backward.accumulates or internals.in_backward():
            return
        self._places.add(backward.event.key)
        for key, switch in list(self._switches.items()):
            module = switch.module()
            if module is None or module.training:
                del self._switches[key]
            elif backward.event.key in switch.places:
                switch.latest = backward.event

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """The passes of an attack, or of a saliency map, reach no step."""
        for switch in self._switches.values():
            module, latest, switch.latest = switch.module(), switch.latest, None
            if module is not None and latest is not None and self._applies(module, latest):
                self._count(switch, module, latest)

    def _applies(self, module: nn.Module, backward: Event) -> bool:
        """Whether the gradients of its weights are those of that pass, and an optimizer holds them."""
        logs = map(self._training.leaves.get, map(id, module.parameters()))
        return any(log and log.is_held and log.given is backward and not log.zeroed for log in logs)

    def _count(self, switch: LeftInEval, module: nn.Module, needed: Event) -> None:
        layers = (one for one in module.modules() if not one.training and _depends_on_mode(one))
        if (layer := next(layers, None)) is not None and layer is not module:
            switch.passes, switch.needed, switch.layer = (
                switch.passes + 1,
                needed,
                type(layer).__name__,
            )
            if switch.passes == _FEWEST_PASSES:
                self.ledger.add_incident((LeftInEval, switch.event.key), switch)


def _depends_on_mode(layer: nn.Module) -> bool:
    if isinstance(layer, internals.BATCH_NORM):
        return layer.track_running_stats
    rate = vars(layer).get("p" if "Dropout" in type(layer).__name__ else "dropout")
    return type(layer).__module__.startswith(torch.nn.__name__) and bool(
        type(rate) is float and rate
    )
