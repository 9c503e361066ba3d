"""Measures what the steps of a fix do to the session, and what the failed run left in their way."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..objects import attributes, has_history, parameters_of, tensors_near
from ..patches import Patches
from ..record.context import RunContext
from ..record.observer import BackwardPass, Observer
from ..replay.snapshot.tensors import is_alias_node
from ..torchapi import graphs, internals
from .live import Live
from .outcome import distance, sampled

_MAX_WALK = 64
_SAMPLE = 256


class SessionChanges(Observer):
    """Watches one trial of steps. Afterwards it holds only names and flags."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self.old_graph = False
        """Backward came to a graph from before the steps, which a transaction hides from it."""
        self.stale: set[str] = set()
        """The tensors whose old gradients an optimizer used."""
        self.added_to: set[str] = set()
        """The tensors whose old gradients a backward pass added to."""
        self.has_stepped = False
        self.trains_new_weights = False
        self.strands_schedule = False
        """An optimizer stepped in place of the one that a learning-rate schedule controls."""
        self.replaced_data: set[str] = set()
        """The variables that held tensors or arrays without history, and now hold other values."""
        self.other_results: set[str] = set()
        """The variables that held computed tensors, and now hold other values."""
        self.emptied: set[str] = set()
        """The lists and dicts that have lost entries."""
        self.has_drawn = False
        """The steps used torch's random numbers."""
        with internals.unobserved():
            self._tensors = [
                (held.path, held.value)
                for held in live.everything
                if internals.is_tensor(held.value) and held.value.requires_grad
            ]
            self._reusable = [t for _, t in self._tensors if has_history(t) and _saves_nothing(t)]
            self._before = {root: _summary(live.namespace[root]) for root in live.roots}
            self._random = torch.get_rng_state()

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        with internals.unobserved():
            self._harmless = {internals.grad_fn(tensor) for tensor in self._reusable}
            self._gradients = {
                id(tensor): (path, tensor, tensor.grad)
                for path, tensor in self._tensors
                if not has_history(tensor) and tensor.grad is not None
            }
        self._new: dict[int, torch.Tensor] = {}
        patches.enter_context(register_module_parameter_registration_hook(self._made))
        for table in (self._harmless, self._gradients, self._new):
            patches.callback(table.clear)

    def close(self) -> None:
        self._tensors, self._reusable = [], []

    def _made(self, module: object, name: str, parameter: torch.Tensor) -> None:
        self._new[id(parameter)] = parameter

    def before_backward(self, backward: BackwardPass) -> None:
        nodes = backward.graph
        self.old_graph |= any(is_alias_node(n) and n not in self._harmless for n in nodes)
        leaves = [leaf for leaf in map(internals.leaf_of, nodes) if leaf is not None]
        self.trains_new_weights |= any(id(leaf) in self._new for leaf in leaves)
        if backward.accumulates:
            self.added_to |= self._still_old(leaves)

    def before_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        self.has_stepped = True
        if not has_closure:  # a closure may yet zero them
            self.stale |= self._still_old(parameters_of(optimizer))

    def _still_old(self, leaves: list[torch.Tensor]) -> set[str]:
        for key in [id(leaf) for leaf in leaves if id(leaf) in self._gradients]:
            _, leaf, gradient = self._gradients[key]
            if leaf.grad is not gradient or not (gradient.is_sparse or gradient.any()):
                del self._gradients[key]
        return {self._gradients[id(leaf)][0] for leaf in leaves if id(leaf) in self._gradients}

    def compare(self, context: RunContext) -> None:
        """Compare the variables with what they were. Call it before the rollback."""
        self.has_drawn = not torch.equal(self._random, torch.get_rng_state())
        for name, before in self._before.items():
            after = _summary(context.namespace.get(name)) if before else None
            if before is None or after is None:
                continue
            if before.is_history and after.length < before.length:
                self.emptied.add(name)
            elif not before.is_history and distance(after.values, before.values) > 1e-4:
                (self.other_results if before.is_computed else self.replaced_data).add(name)
        named = {id(value) for value in context.namespace.values()}
        for schedule in context.names.schedulers:
            own = attributes(schedule.value).get("optimizer")
            was_named = any(
                held.value is own and held.path == held.root for held in self._live.optimizers
            )
            self.strands_schedule |= was_named and id(own) not in named


class _Summary(NamedTuple):
    """Enough of a variable's value to tell whether it has changed."""

    values: numpy.ndarray
    is_computed: bool = False
    is_history: bool = False
    length: int = 0


def _summary(value: Any) -> _Summary | None:
    if type(value) in (list, dict) and not any(True for _ in tensors_near(value)):
        return _Summary(numpy.zeros(0), is_history=True, length=len(value))
    if type(value) is numpy.ndarray and value.dtype.kind in "biuf":
        return _Summary(value.flat[:: max(value.size // _SAMPLE, 1)].astype(float))
    if type(value) is torch.utils.data.Subset:
        return _Summary(numpy.array(value.indices[:_SAMPLE], dtype=float))
    tensors = [t for t in itertools.islice(tensors_near(value), 8) if not internals.is_lazy(t)]
    if not tensors or any(t.requires_grad and not has_history(t) for t in tensors):
        return None
    values = numpy.concatenate([sampled(tensor, _SAMPLE) for tensor in tensors])
    return _Summary(values, any(map(has_history, tensors)))


def _saves_nothing(tensor: torch.Tensor) -> bool:
    """Such a graph, as that of `weight.to(device)`, is good for any number of passes."""
    base = internals.base_of(tensor)
    nodes = graphs.walk([internals.grad_fn(tensor if base is None else base)], _MAX_WALK)
    saves = (any(True for _ in internals.saved_by(n)) or "CopySlices" in n.name() for n in nodes)
    return len(nodes) < _MAX_WALK and not any(saves)


def zeroing(live: Live, paths: set[str]) -> list[str]:
    """The lines that drop the gradients of these tensors."""
    left = {id(held.value): held for held in live.everything if held.path in paths}
    lines = []
    for optimizer in live.optimizers:
        if [left.pop(id(p)) for p in parameters_of(optimizer.value) if id(p) in left]:
            lines.append(f"{optimizer.path}.zero_grad()")
    for held in left.values():
        owner = next((o for o in live.trained(held.root) if held.path.startswith(o.path)), held)
        in_model = owner.is_a(torch.nn.Module) and held.is_a(torch.nn.Parameter)
        lines.append(f"{owner.path}.zero_grad()" if in_model else f"{held.path}.grad = None")
    return list(dict.fromkeys(lines))
