"""Every tensor that some variables lead to, under the name of what holds it."""

from __future__ import annotations

import collections
import gc
import itertools
import re
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from ..code.source import is_users_module
from ..objects import Name, is_opaque, is_public, split_path, walk
from ..torchapi import internals

T = TypeVar("T")
_OUTPUTS = re.compile(r"Out|_{1,3}|_i?\d+|_oh")
_ITEM = re.compile(r"\[(\d+|\.\.\.)\]")
_PLAIN = frozenset((list, tuple, dict, set))
_BULK, _SHALLOW = 64, 3
_MANY = 8
"""More holders than this inside one container or object go by its name."""
_SHARED = (type, types.ModuleType, types.FunctionType, types.FrameType, BaseException)
"""A sweep ends at these, which lead to all else."""
_NOT_DATA = ("IPython", "ipykernel", "ipy_autograd", "matplotlib", "logging", "zmq", "asyncio")


@dataclass
class Reach:
    """Each list has the tensors that were met first under a name."""

    weights: dict[str, list[Name]] = field(default_factory=lambda: collections.defaultdict(list))
    """By outermost model, its parameters and buffers."""
    optimizers: list[Name] = field(default_factory=list)
    tensors: dict[str, list[torch.Tensor]] = field(
        default_factory=lambda: collections.defaultdict(list)
    )
    owners: dict[str, str] = field(default_factory=dict)
    """For a name that starts with a local variable, its function."""
    seen: dict[int, object] = field(default_factory=dict)
    covered: set[int] = field(default_factory=set)
    """The ids of all that has been walked or swept."""

    def add(self, variables: Mapping[str, object], function: str = "") -> None:
        roots = [Name(key, key, not function, value) for key, value in _roots(variables, function)]
        roots.sort(key=lambda name: not name.is_a(nn.Module))
        models = list(itertools.takewhile(lambda name: name.is_a(nn.Module), roots))
        models.sort(key=lambda name: -sum(1 for _ in walk([name], {}) if _.is_a(nn.Module)))
        found: dict[str, list[torch.Tensor]] = collections.defaultdict(list)
        for group in (*([model] for model in models), roots[len(models) :]):
            self._walk(group, found)
        for name, tensors in _merged(found).items():
            name += f" in {function}" if function and name in self.tensors else ""
            self.tensors[name] += tensors
            self.owners[name] = function

    def _walk(self, roots: list[Name], found: dict[str, list[torch.Tensor]]) -> None:
        containers: list[Name] = []
        models: dict[str, list[str]] = collections.defaultdict(list)
        own: set[int] = set()
        for name in walk(roots, self.seen):
            model = next((path for path in models[name.root] if _is_under(name.path, path)), None)
            self.covered.add(id(name.value))
            if name.is_a(nn.Module):
                tables = (vars(name.value).get(table, {}) for table in internals.MODULE_TABLES[:2])
                own.update(id(one) for table in tables for one in table.values())
                models[name.root] += [] if model else [name.path]
            elif name.is_a(torch.optim.Optimizer):
                self.optimizers.append(name)
            elif model and id(name.value) in own:
                self.weights[model].append(name)
            elif internals.is_tensor(name.value):
                found[_holder(name.path, model)].append(name.value)
            else:
                containers.append(name)
        # The walk takes only the start of a long container, so the rest is swept up without names.
        for name in sorted(containers, key=lambda one: -len(one.path)):
            model = next((path for path in models[name.root] if _is_under(name.path, path)), None)
            if tensors := _swept(name.value, self.covered):
                found[_holder(name.path, model)] += tensors


def _roots(variables: Mapping[str, object], function: str) -> Iterator[tuple[str, object]]:
    """IPython's `Out` comes last, and holds the same as `_` and `_3`."""
    items = list(variables.items())
    shown = [(k, v) for k, v in items if function or is_public(k)]
    private = [
        (k, v) for k, v in items if k[:1] == "_" and k[:2] != "__" and not _OUTPUTS.fullmatch(k)
    ]
    outputs = (
        [(f"Out[{k}]", v) for k, v in out.items()]
        if type(out := variables.get("Out")) is dict
        else []
    )
    latest = [(k, variables[k]) for k in ("_", "__", "___") if k in variables]
    for key, value in shown if function else (*shown, *private, *outputs, *latest):
        is_own_module = type(value) is types.ModuleType and is_users_module(value)
        if is_own_module or not (is_opaque(value) or isinstance(value, BaseException)):
            yield key, value


def _is_under(path: str, outer: str) -> bool:
    return path.startswith((outer + ".", outer + "["))


def _holder(path: str, model: str | None) -> str:
    """`log['loss']` for `log['loss'][3][0]`. The indices of a model's layers stay."""
    start = (
        path.rindex(".") if model and "." in path else path.find("]") if path[:4] == "Out[" else 0
    )
    item = _ITEM.search(path, start)
    return path[: item.start()] if item else path


def _merged(found: Mapping[str, list[torch.Tensor]]) -> dict[str, list[torch.Tensor]]:
    parents = collections.Counter(split_path(name)[0] for name in found)
    merged: dict[str, list[torch.Tensor]] = collections.defaultdict(list)
    for name, tensors in found.items():
        parent = split_path(name)[0]
        merged[parent if parents[parent] > _MANY else name] += tensors
    return {
        name: list({id(one): one for one in tensors}.values()) for name, tensors in merged.items()
    }


def _swept(start: object, seen: set[int]) -> list[torch.Tensor]:
    """The collector's view, a level at a time, so that a million objects cost little Python."""
    found: list[torch.Tensor] = []
    level = [] if _is_shared(type(start)) else [start]
    while level:
        referents = list(filter(gc.is_tracked, gc.get_referents(*level)))
        kinds = set(map(type, referents))
        if ends := {kind for kind in kinds if _is_shared(kind) or issubclass(kind, torch.Tensor)}:
            tensors = [one for one in of_types(referents, torch.Tensor) if id(one) not in seen]
            seen.update(map(id, tensors))
            found += tensors
            goes_on = (kinds - ends).__contains__
            referents = list(itertools.compress(referents, map(goes_on, map(type, referents))))
        if len(referents) > _BULK and _hold_nothing(referents):
            break
        fresh = dict(zip(map(id, referents), referents, strict=True))
        for key in seen.intersection(fresh):
            del fresh[key]
        seen.update(fresh)
        level = list(fresh.values())
    return found


def _hold_nothing(objects: list[object]) -> bool:
    """Whether some plain containers end in numbers and text within a few levels. This keeps no
    record of what it has seen, which would take most of the time."""
    for _ in range(_SHALLOW):
        if not _PLAIN.issuperset(map(type, objects)):
            return False
        referents = gc.get_referents(*objects)
        if len(referents) > _BULK * len(objects):
            return False
        if not (objects := list(filter(gc.is_tracked, referents))):
            return True
    return False


def _is_shared(kind: type) -> bool:
    return issubclass(kind, _SHARED) or str(kind.__module__).startswith(_NOT_DATA)


def of_types(values: Collection[Any], base: type[T]) -> list[T]:
    """Like a filter by `isinstance`, which would be slower and would run a proxy's code."""
    kinds = list(map(type, values))
    wanted = {kind for kind in set(kinds) if issubclass(kind, base)}
    return list(itertools.compress(values, map(wanted.__contains__, kinds))) if wanted else []
