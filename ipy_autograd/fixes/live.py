"""The objects of the session that failed, each with code that reaches it. It runs no user code."""

from __future__ import annotations

import ast
import collections
import functools
import itertools
import keyword
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..code.source import Role, role_of
from ..objects import attributes, is_public, parameters_of
from ..replay.usage import is_definition
from ..torchapi import internals

_MAX_DEPTH = 16
_MAX_ITEMS = 64
_MAX_OBJECTS = 20_000
_PLAIN = (str, bytes, int, float, bool, type(None))
_SCALER = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
_WITH_STATE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, _SCALER)


@dataclass(frozen=True, eq=False)
class Held:
    """A value, and an expression for it such as `model.blocks[2].act`."""

    path: str
    root: str
    value: object

    def is_a(self, kind: type | tuple[type, ...]) -> bool:
        return issubclass(type(self.value), kind)


class Live:
    """What can be reached from the user's variables. It must not outlive the search for fixes."""

    def __init__(self, namespace: Mapping[str, object]) -> None:
        self.namespace = namespace
        self._reached: dict[str, list[Held]] = {}

    def close(self) -> None:
        vars(self).clear()

    def under(self, root: str) -> list[Held]:
        """A variable's value and all that it holds, nearest first."""
        if root not in self._reached:
            found = [Held(root, root, self.namespace[root])] if root in self.namespace else []
            seen, level = {id(held.value) for held in found}, list(found)
            for depth in range(_MAX_DEPTH):
                following = []
                for held in level if len(found) < _MAX_OBJECTS else ():
                    for step, child in _children(held.value, depth):
                        is_new = id(child) not in seen or type(child) is types.FunctionType
                        if is_new and type(child) not in _PLAIN:
                            seen.add(id(child))
                            following.append(Held(held.path + step, root, child))
                found += following
                level = following
            self._reached[root] = found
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
    def everything(self) -> list[Held]:
        """Each object once, by its most natural path. A function is there once for each holder."""
        optimizers_last = sorted(self.roots, key=lambda n: self.under(n)[0].is_a(_WITH_STATE))
        found: dict[object, Held] = {}
        for held in itertools.chain.from_iterable(map(self.under, optimizers_last)):
            found.setdefault(held.path if held.is_a(types.FunctionType) else id(held.value), held)
        return list(found.values())

    def of_type(self, kind: type | tuple[type, ...]) -> list[Held]:
        return [held for held in self.everything if held.is_a(kind)]

    def path_of(self, value: object) -> str | None:
        return next((held.path for held in self.everything if held.value is value), None)

    def look_up(self, path: str) -> object:
        """The value of `a.b[0]`, or of `a.b.0` as a finding names it. None if there is none."""
        root = path.replace("[", ".").partition(".")[0]
        wanted = _dotted(path)
        return next((held.value for held in self.under(root) if _dotted(held.path) == wanted), None)

    def trained(self, root: str) -> list[Held]:
        """What a variable holds of the training: its outermost models, optimizers and weights."""
        found: list[Held] = []
        for held in self.under(root):
            if self._is_trained(held) and not any(_is_inside(held, outer) for outer in found):
                found.append(held)
        return found

    def is_trained(self, root: str) -> bool:
        return any(map(self._is_trained, self.under(root)))

    def _is_trained(self, held: Held) -> bool:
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
    def optimizers(self) -> list[Held]:
        return self.of_type(torch.optim.Optimizer)

    def holds_graph(self, root: str) -> bool:
        """Whether a variable that is no model holds a tensor with a history."""
        tensors = (held.value for held in self.under(root))
        computed = (t for t in tensors if internals.is_tensor(t) and has_history(t))
        return any(True for _ in computed) and not self.is_trained(root)

    def unused_name(self, name: str) -> str:
        """A name for a step's own variable, which hides none of the user's."""
        while name in self.namespace:
            name += "_"
        return name

    def name_for(self, module: types.ModuleType) -> str | None:
        return next((n for n, v in self.namespace.items() if v is module and n[0] != "_"), None)


def has_history(tensor: torch.Tensor) -> bool:
    is_view = internals.base_of(tensor) is not None  # asking a view for its node can rebuild it
    return tensor.requires_grad and (is_view or tensor.grad_fn is not None)


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    file = vars(module).get("__file__") if module else None
    return kind.__module__ == "__main__" or (bool(file) and role_of(str(file)) is Role.USER)


def as_code(path: str) -> str | None:
    """A path as a finding gives it, if it can be assigned to as it is written."""
    try:
        ast.parse(f"{path} = 0")
    except SyntaxError:
        return None
    return None if "[...]" in path else path


def _dotted(path: str) -> str:
    for noise, instead in (("get_submodule(", ""), ("[", "."), ("]", ""), (")", ""), ("'", "")):
        path = path.replace(noise, instead)
    return path


def _is_inside(held: Held, outer: Held) -> bool:
    return held.path.startswith((outer.path + ".", outer.path + "["))


def _children(value: Any, depth: int) -> Iterator[tuple[str, object]]:
    kind = type(value)
    if issubclass(kind, dict):
        for key, item in itertools.islice(dict.items(value), _MAX_ITEMS):
            if type(key) in (str, int):
                yield f"[{key!r}]", item
    elif kind in (list, tuple, collections.deque):
        for index, item in enumerate(itertools.islice(value, _MAX_ITEMS)):
            yield f"[{index}]", item
    elif issubclass(kind, nn.Module):
        yield from _parts(value)
    elif not (is_definition(value) or issubclass(kind, (torch.Tensor, *_WITH_STATE))):
        # Of a library's object, such as a trainer, only the models and tensors that it shows.
        is_users = is_users_class(kind) or kind is types.SimpleNamespace
        for key, item in list(attributes(value).items()) if is_users or not depth else ():
            shown = key[:1] != "_" and issubclass(type(item), (nn.Module, torch.Tensor))
            if _is_name(key) and (is_users or shown):
                yield f".{key}", item


def _parts(module: object) -> Iterator[tuple[str, object]]:
    children = vars(module).get("_modules", {}).items()  # TorchScript's table has no `__iter__`
    positions = {key: index for index, (key, _) in enumerate(children)}
    is_sequence = issubclass(type(module), (nn.Sequential, nn.ModuleList))
    for key, item in list(attributes(module).items()):
        if _is_name(key):
            yield f".{key}", item
        elif key in positions:
            yield f"[{positions[key]}]" if is_sequence else f".get_submodule({key!r})", item
        elif issubclass(type(module), nn.ParameterList):
            yield f"[{key}]", item
    for key, hooks in vars(module).items():
        if key.endswith("_hooks") and hooks:
            yield f".{key}", hooks


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key)
