"""Code that brings existing objects up to date with a new definition, so that none is rebuilt."""

from __future__ import annotations

import enum
import itertools
import sys
import types
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TypeGuard

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..code.source import Role, modules_from, role_of
from ..objects import Name, attributes
from .live import Live

_MAX_LISTED = 3
"""With more objects of a class than this in one model, a loop finds them."""


@dataclass
class Renewal:
    """What to run once some definitions have been run again."""

    lines: list[str] = field(default_factory=list)
    roots: dict[str, None] = field(default_factory=dict)
    """The variables whose objects change."""
    factories: set[str] = field(default_factory=set)
    """Functions whose hooks have been removed, and that must be called again to make new ones."""


def renewal(live: Live, definitions: dict[tuple[str, str], str]) -> Renewal:
    """`definitions` has, by module and name, the code for each new class or function."""
    result = Renewal()
    for (module, name), code in definitions.items():
        instances = [held for held in live.everything if _is_instance(held, module, name)]
        for root, group in itertools.groupby(instances, lambda held: held.root):
            result.lines += _new_class(live, root, list(group), name, code)
            result.roots[root] = None
    for held in live.of_type((types.FunctionType, types.MethodType)):
        function = getattr(held.value, "__func__", held.value)
        outer, _, inner = getattr(function, "__qualname__", "").partition(".")
        if (new := definitions.get((function.__module__, outer))) is None:
            continue
        owner = live.path_of(held.value.__self__) if type(held.value) is types.MethodType else None
        if owner or not inner:
            result.lines.append(f"{held.path} = {f'{owner}.{inner}' if owner else new}")
        elif "_hooks[" in held.path:
            result.lines.append(_removal(live, held))
            result.factories.add(outer)
        result.roots[held.root] = None
    return result


def _is_instance(held: Name, module: str, name: str) -> bool:
    kind = type(held.value)
    is_plain = not held.is_a((enum.Enum, tuple))
    return is_plain and (kind.__module__, kind.__qualname__) == (module, name)


def _new_class(live: Live, root: str, instances: list[Name], name: str, code: str) -> list[str]:
    namesakes = [held for held in live.under(root) if type(held.value).__name__ == name]
    is_model = live.under(root)[0].is_a(nn.Module) and instances[0].is_a(nn.Module)
    if len(instances) <= _MAX_LISTED or not is_model or len(namesakes) > len(instances):
        return [f"{held.path}.__class__ = {code}" for held in instances]
    return [for_each(live, root, name, f"__class__ = {code}")]


def for_each(live: Live, root: str, kind: str, assignment: str) -> str:
    """A loop that sets an attribute of each module of a class, by name, in a model."""
    part = live.unused_name("_part")
    test = f"type({part}).__name__ == {kind!r}"
    return f"for {part} in {root}.modules():\n    if {test}:\n        {part}.{assignment}"


def _removal(live: Live, hook: Name) -> str:
    key = hook.path.rpartition("[")[2][:-1]
    handles = live.of_type(RemovableHandle)
    handle = next((h for h in handles if str(attributes(h.value).get("id")) == key), None)
    return f"{handle.path}.remove()" if handle else f"del {hook.path}"


def modules_to_reload(paths: Iterable[str]) -> list[types.ModuleType]:
    """Those of some files, and then the user's modules that have taken a definition from them."""
    found = [module for path in paths for module in modules_from(path)]
    found = [module for module in found if module.__name__ != "__main__"]
    users = [
        module
        for name, module in (list(sys.modules.items()) if found else ())
        if type(module) is types.ModuleType and name != "__main__"
        if (file := vars(module).get("__file__")) and role_of(file) is Role.USER
    ]
    for changed in found:
        for module in users:
            values = list(vars(module).values())
            if module not in found and any(_comes_from(v, [changed.__name__]) for v in values):
                found.append(module)
    return found


def reloading(live: Live, modules: list[types.ModuleType]) -> tuple[list[str], Renewal, set[str]]:
    """The lines that load modules again, what must follow them, and the variables that they bind."""
    lines, rebound = ["import importlib"], set()
    definitions: dict[tuple[str, str], str] = {}
    for module in modules:
        name = module.__name__
        if variable := live.name_for(module):
            lines.append(f"importlib.reload({variable})")
        else:
            variable = live.unused_name("_" + name.rpartition(".")[2])
            lines.append(f"{variable} = importlib.reload(importlib.import_module({name!r}))")
        own = {key for key, value in vars(module).items() if _comes_from(value, [name])}
        definitions |= {(name, key): f"{variable}.{key}" for key in sorted(own)}
        for alias, value in live.namespace.items():
            if alias[0] != "_" and _comes_from(value, [name]) and value.__name__ in own:
                renamed = "" if alias == value.__name__ else f" as {alias}"
                lines.append(f"from {name} import {value.__name__}{renamed}")
                rebound.add(alias)
    return lines, renewal(live, definitions), rebound


def _comes_from(value: object, modules: Collection[str]) -> TypeGuard[type | types.FunctionType]:
    return issubclass(type(value), (type, types.FunctionType)) and value.__module__ in modules
