"""The objects of the session that failed, each with code that reaches it. It runs no user code."""

from __future__ import annotations

import ast
import functools
import itertools
import math
import types
from collections.abc import Mapping

import torch
from torch import nn

from ...objects import Name, has_history, is_public, look_up_path, parameters_of, walk
from ...record.evidence.digests import can_be_nan, norms
from ...replay.usage import is_definition
from ...torchapi import internals

_PLAIN = (str, bytes, int, float, bool, type(None))
_MAX_DETOUR = 2
"""A longer detour leads through the private parts of a library's object, or through an optimizer."""
_WITH_STATE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


class Live:
    """What can be reached from the user's variables. It must not outlive the search for fixes."""

    def __init__(self, namespace: Mapping[str, object]) -> None:
        self.namespace = namespace
        self._reached: dict[str, list[Name]] = {}

    def close(self) -> None:
        vars(self).clear()

    def under(self, root: str) -> list[Name]:
        """A variable's value and all that a user would reach through it, nearest first."""
        if root not in self._reached:
            start = [Name(root, root, True, self.namespace[root])] if root in self.namespace else []
            names = (name for name in walk(start, {}) if name.detour <= _MAX_DETOUR)
            distinct: dict[int, Name] = {}
            for name in names:
                if "[...]" not in name.path:
                    distinct.setdefault(id(name.value), name)
            self._reached[root] = list(distinct.values())
        return self._reached[root]

    @functools.cached_property
    def roots(self) -> list[str]:
        """The variables: models first, the largest at the head, and then the others."""
        names = [
            name
            for name, value in list(self.namespace.items())
            if is_public(name)
            if not is_definition(value) and type(value) not in _PLAIN
        ]
        return sorted(names, key=lambda n: -len(self.under(n)) * self.under(n)[0].is_a(nn.Module))

    @functools.cached_property
    def everything(self) -> list[Name]:
        """Each object once, by its most natural path."""
        optimizers_last = sorted(self.roots, key=lambda n: self.under(n)[0].is_a(_WITH_STATE))
        found: dict[int, Name] = {}
        for name in itertools.chain.from_iterable(map(self.under, optimizers_last)):
            found.setdefault(id(name.value), name)
        return list(found.values())

    def of_type(self, kind: type | tuple[type, ...]) -> list[Name]:
        return [held for held in self.everything if held.is_a(kind)]

    def path_of(self, value: object) -> str | None:
        return next((held.path for held in self.everything if held.value is value), None)

    def look_up(self, path: str) -> object:
        return look_up_path(path, self.namespace)

    def trained(self, root: str) -> list[Name]:
        """What a variable holds of the training: its outermost models, optimizers and weights."""
        found: list[Name] = []
        for held in self.under(root):
            if self._is_trained(held) and not any(outer.contains(held) for outer in found):
                found.append(held)
        return found

    def is_trained(self, root: str) -> bool:
        return any(map(self._is_trained, self.under(root)))

    def _is_trained(self, held: Name) -> bool:
        value = held.value
        if internals.is_tensor(value):
            if isinstance(value, nn.Parameter) or id(value) in self._optimised:
                return True
            is_leaf = internals.base_of(value) is None and value.is_leaf
            return is_leaf and value.requires_grad and bool(internals.version(value))
        if held.is_a(nn.Module):
            return any(vars(value).get(table) for table in internals.MODULE_TABLES)
        return held.is_a(_WITH_STATE)

    @functools.cached_property
    def _optimised(self) -> set[int]:
        return {id(p) for held in self.optimizers for p in parameters_of(held.value)}

    @functools.cached_property
    def optimizers(self) -> list[Name]:
        return self.of_type(torch.optim.Optimizer)

    def holds_graph(self, root: str) -> bool:
        """Whether a variable that is no model holds a tensor with a history."""
        tensors = (held.value for held in self.under(root))
        computed = (t for t in tensors if internals.is_tensor(t) and has_history(t))
        return any(True for _ in computed) and not self.is_trained(root)

    def is_spoilt(self, root: str) -> bool:
        """Whether a variable holds a weight that is not finite."""
        weights = (held.value for held in self.under(root) if held.is_a(nn.Parameter))
        return any(id(weight) in self._non_finite for weight in weights)

    @functools.cached_property
    def _non_finite(self) -> set[int]:
        weights = [held.value for held in self.of_type(nn.Parameter)]
        weights = [w for w in weights if not internals.is_lazy(w) and can_be_nan(w)]
        sizes = norms(weights) if weights else []
        return {id(w) for w, size in zip(weights, sizes, strict=True) if math.isnan(size)}

    def sharing_memory(self, roots: set[str]) -> set[str]:
        """The variables whose tensor lies on the same storage as that of one of these."""
        storages = {self._storages[root] for root in roots & self._storages.keys()}
        return {root for root, storage in self._storages.items() if storage in storages}

    @functools.cached_property
    def _storages(self) -> dict[str, int]:
        tensors = ((n, v) for n, v in self.namespace.items() if internals.is_tensor(v))
        return {n: s.data_ptr() for n, v in tensors if (s := internals.storage_of(v)) is not None}

    def unused_name(self, name: str) -> str:
        """A name for a step's own variable, which hides none of the user's."""
        while name in self.namespace:
            name += "_"
        return name

    def name_for(self, module: types.ModuleType) -> str | None:
        return next((n for n, v in self.namespace.items() if v is module and n[0] != "_"), None)


def as_code(path: str) -> str | None:
    """A path as a finding gives it, if it can be assigned to as it is written."""
    try:
        ast.parse(f"{path} = 0")
    except SyntaxError:
        return None
    return None if "[...]" in path else path
