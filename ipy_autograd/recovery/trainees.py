"""Finds the objects of a running training: its models, weights, optimizers, schedules and scalers."""

from __future__ import annotations

import collections
import itertools
import math
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from ..code.source import is_users
from ..libraries import trainers
from ..objects import Name, Names, attributes, is_opaque, parameters_of, walk
from ..record.evidence.digests import can_be_nan, is_finite, norms
from ..record.evidence.health import is_weight
from ..replay.frames import named_globals, variables_now
from ..torchapi import internals
from ..torchapi.calls import tensors_in
from .shadows import Shadow, shadows_among

T = TypeVar("T")
_SMALL = 64 << 20
"""Up to this many bytes of tensors that do not seem to train are kept as well."""


class Trainees:
    """What the running frames lead to. It holds the user's objects, so it is short-lived."""

    def __init__(
        self,
        frames: Sequence[types.FrameType],
        leaves: Sequence[torch.Tensor],
        stepped: Iterable[Optimizer],
        is_written: Callable[[torch.Tensor], bool],
    ) -> None:
        """`frames` start with the outermost. `is_written` says whether a tensor is updated again
        and again, as a moving average is."""
        outer = [(frame.f_globals, True) for frame in frames if is_users(frame.f_code)][:1]
        self.names = Names([*outer, *((variables_now(frame), False) for frame in frames)])
        self._holders: dict[int, list[object]] = collections.defaultdict(list)
        roots = [Name("", "", False, value) for value in _named(frames)]
        near = self._near = list(walk(roots, {}, self._holders))
        trained = {id(leaf): leaf for leaf in leaves if is_weight(leaf)}
        holders = (name.value for name in self.names.optimizers.values())
        holders = (
            one for one in holders if not trained.keys().isdisjoint(map(id, parameters_of(one)))
        )
        named = (name.value for name in near if name.is_a(Optimizer))
        every = _distinct([*holders, *stepped, *named])
        self.optimizers: list[Optimizer] = [one for one in every if "state" in vars(one)]
        """The one whose weights the pass has reached comes first. Wrappers are left out."""
        trained |= {
            id(p): p for one in self.optimizers for p in parameters_of(one) if p.requires_grad
        }
        known = _distinct(
            [*(n.value for n in near), *(n.value for n in self.names.modules.values())]
        )
        modules = [one for one in known if issubclass(type(one), nn.Module)]
        self.models = _outermost(
            [m for m in modules if any(id(p) in trained for p in m.parameters())]
        )
        parts = (part for model in self.models for part in model.modules())
        self.modules: list[nn.Module] = _distinct(
            [*parts, *(n.value for n in near if n.is_a(nn.Module))]
        )
        tensors = _distinct(p for m in self.modules for p in m.parameters(recurse=False))
        others = [one for one in tensors if id(one) not in trained and not internals.is_lazy(one)]
        self.weights = list(filter(is_readable, (*trained.values(), *filter(is_written, others))))
        held = (one for optimizer in self.optimizers for one in parameters_of(optimizer))
        self.unreadable = sum(one.requires_grad and not is_readable(one) for one in held)
        """How many weights of the optimizers cannot be copied."""
        self.frozen: list[torch.Tensor] = [
            one for one in others if not is_written(one) and can_be_nan(one)
        ]
        self._is_written = is_written
        objects = (name.value for name in (*near, *self.names.schedulers))
        self.helpers = _distinct(one for one in objects if _has_state(one, every))
        """Schedules and scalers."""
        self.generators = [name.value for name in near if name.is_a(torch.Generator)]
        callers = (variables_now(frame).get("self") for frame in frames)
        self.trainer = next((one for one in callers if trainers.library_of(one)), None)

    def bystanders(self) -> list[torch.Tensor]:
        """The frozen weights, if they are small. A NaN may reach one by a write that was not seen."""
        return self.frozen if sum(one.nbytes for one in self.frozen) <= _SMALL else []

    def shadows(self) -> Iterator[tuple[Shadow, torch.Tensor]]:
        buffers = (one for module in self.modules for one in module.buffers(recurse=False))
        states = (state for optimizer in self.optimizers for state in optimizer.state.values())
        gradients = (one.grad for one in self.weights if one.is_leaf)
        kept = tensors_in(
            (*self.frozen, *buffers, *gradients, *itertools.chain(*map(_values, states)))
        )
        return shadows_among(self._near, self._holders, self.weights, kept, self._is_written)

    def buffers(self, module: nn.Module) -> dict[str, torch.Tensor]:
        """Without large constants, such as masks."""
        own = module.named_buffers(recurse=False)
        dense = ((name, one) for name, one in own if internals.is_dense(one))
        return {
            name: one for name, one in dense if one.nbytes <= _SMALL / 4 or self._is_written(one)
        }

    def spoilt_modules(self) -> Iterator[nn.Module]:
        """Those whose buffers the forward pass has spoilt. A mask may well hold infinities."""
        pairs = [(m, b) for m in self.modules for b in self.buffers(m).values() if can_be_nan(b)]
        sizes = norms([buffer for _, buffer in pairs]) if pairs else []
        for (module, buffer), size in zip(pairs, sizes, strict=True):
            is_norm = isinstance(module, internals.BATCH_NORM)
            if math.isnan(size) or (is_norm and not math.isfinite(size) and not is_finite(buffer)):
                yield module

    def state_dicts(self) -> dict[str, object]:
        """By the name of each model, optimizer, schedule and scaler, and of each bare weight."""
        inside = {id(one) for model in self.models for one in model.parameters()}
        bare = [one for one in self.weights if id(one) not in inside]
        found: dict[str, object] = {"random": torch.get_rng_state()}
        parts: list[Any] = [*self.models, *self.optimizers, *self.helpers, *bare]
        for one in parts:
            name = self._path_of(one) or type(one).__name__
            while name in found:
                name += "_"
            found[name] = one.detach() if internals.is_tensor(one) else one.state_dict()
        return found

    def _path_of(self, value: object) -> str:
        names = self.names
        known = (
            *names.modules.values(),
            *names.optimizers.values(),
            *names.schedulers,
            *names.tensors,
        )
        path = next((name.path for name in known if name.value is value), "")
        return "" if "._" in path else path

    def name_of(self, value: object) -> str:
        """As code if the user can type it, and else by its class."""
        return f"`{path}`" if (path := self._path_of(value)) else f"the {type(value).__name__}"


def is_readable(tensor: torch.Tensor) -> bool:
    """Not if its memory is gone, as that of FSDP's gathered weights is, or if a subclass hides it."""
    own = internals.local_part(tensor)
    return not internals.is_lazy(own) and (internals.is_dense(own) or own.is_sparse)


def are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    dense = [one for one in map(internals.local_part, tensors) if can_be_nan(one)]
    sizes = norms(dense) if dense else []
    return all(
        math.isfinite(size) or is_finite(one) for one, size in zip(dense, sizes, strict=True)
    )


def _named(frames: Sequence[types.FrameType]) -> list[object]:
    """The frames' variables, and the globals that their code names, also through the user's functions."""
    values = [value for frame in frames for value in variables_now(frame).values()]
    for frame in (frame for frame in frames if is_users(frame.f_code)):
        values += (frame.f_globals.get(name) for name in frame.f_code.co_names)
        values += named_globals(frame).values()
    seen = set()
    for value in values:  # it grows
        if type(value) is types.FunctionType and is_users(value.__code__) and value not in seen:
            seen.add(value)
            values += (value.__globals__.get(name) for name in value.__code__.co_names)
    return [value for value in values if not is_opaque(value)]


def _values(state: object) -> Iterable[object]:
    return state.values() if isinstance(state, dict) else ()


def _distinct(values: Iterable[T]) -> list[T]:
    return list({id(value): value for value in values}.values())


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def _has_state(value: object, optimizers: Sequence[Optimizer]) -> bool:
    """A schedule need not be of torch's class: it has a `state_dict`, and holds an optimizer."""
    if issubclass(type(value), torch.amp.GradScaler):
        return True
    if issubclass(type(value), (nn.Module, Optimizer)) or not hasattr(type(value), "state_dict"):
        return False
    return any(held is one for held in attributes(value).values() for one in optimizers)
