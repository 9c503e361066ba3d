"""Which global names a cell reads, binds and may change, judging by its text."""

from __future__ import annotations

import ast
import builtins
import dis
import itertools
import types
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from ..code import syntax
from ..code.source import Role, Unit, role_of
from ..objects import attributes
from ..torchapi import internals

_HARMLESS_METHODS = {
    *("items", "keys", "values", "get", "format", "join", "state_dict", "index", "count", "copy"),
    *("parameters", "named_parameters", "buffers", "named_buffers", "modules", "named_modules"),
}
_ACTIVE_TENSOR_METHODS = {"backward", "register_hook", "retain_grad", "to", "add", "sort", "type"}
_ACTIVE_FUNCTIONS = {"backward", "grad", "next", "setattr", "delattr", "exec", "eval"}


@dataclass(frozen=True)
class Usage:
    """The global names that one cell uses."""

    reads: frozenset[str]
    binds: frozenset[str]
    changes: frozenset[str]

    @property
    def affects(self) -> frozenset[str]:
        return self.binds | self.changes


def usage_of(unit: Unit, namespace: Mapping[str, object]) -> Usage:
    tree = unit.tree or ast.Module([], [])
    binds = syntax.bound_by(tree)
    changes: set[str] = set()
    called: set[str] = set()
    for node in syntax.walk_scope(tree):
        if (target := syntax.written_by(node)) is not None:
            changes.update(filter(None, [syntax.root_name(target)]))
        elif isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(
            node.ctx, ast.Load
        ):
            changes.update(filter(None, [syntax.root_name(node)]))
        elif isinstance(node, ast.Call) and _may_change_things(node, namespace):
            called.update(syntax.names_in(node))
    reached = globals_behind(called, namespace)
    changes |= called | reached
    for _ in range(3):  # a write through `part = table[:2]` reaches `table`
        for node in syntax.walk_scope(tree):
            if isinstance(node, (ast.Assign, ast.For)):
                targets, value = (
                    (node.targets, node.value)
                    if isinstance(node, ast.Assign)
                    else ([node.target], node.iter)
                )
                if any(changes.intersection(syntax.bound_by(target)) for target in targets):
                    changes.update(filter(None, [syntax.root_name(value)]))
    direct = syntax.reads_before_binding(tree.body)
    reads = direct | (globals_behind(direct | called, namespace) - binds)
    data = {name for name in changes if not is_definition(namespace.get(name, len))}
    return Usage(frozenset(reads), frozenset(binds), frozenset(data))


def is_definition(value: object) -> bool:
    kinds = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
    return issubclass(type(value), kinds)


def size_of(values: Iterable[Any]) -> Counter[torch.device]:
    """By device, roughly the bytes of the tensors and arrays in some values."""
    total, seen = Counter[torch.device](), set[int]()
    pending = [(value, 1.0, 0) for value in values]
    while pending and len(seen) < 20_000:
        value, weight, depth = pending.pop()
        kind = type(value)
        if id(value) in seen or is_definition(value) or depth > 12:
            continue
        seen.add(id(value))
        if issubclass(kind, torch.Tensor):
            storage = internals.storage_of(value)
            if storage is not None and id(storage) not in seen:
                seen.add(id(storage))
                total[storage.device] += int(weight * storage.nbytes())
        elif issubclass(kind, numpy.ndarray):
            total[torch.device("cpu")] += int(weight * value.nbytes)
        elif kind in (list, tuple, dict):  # a long one is judged by its first items
            items = list(itertools.islice(value.values() if kind is dict else value, 16))
            pending += [(item, weight * len(value) / len(items), depth + 1) for item in items]
        else:
            pending += [(item, weight, depth + 1) for item in list(attributes(value).values())]
    return total


def _may_change_things(call: ast.Call, namespace: Mapping[str, object]) -> bool:
    name, root = syntax.callee(call), syntax.root_name(call) or ""
    if name in _ACTIVE_FUNCTIONS:
        return True
    owner = namespace.get(root, getattr(builtins, root, None))
    if root not in namespace and hasattr(builtins, root):
        return False
    if isinstance(owner, types.ModuleType):
        return role_of(vars(owner).get("__file__") or "<string>") is Role.USER
    if not isinstance(call.func, ast.Attribute):
        return True
    tensor_method = hasattr(torch.Tensor, name) and name not in _ACTIVE_TENSOR_METHODS
    return not (tensor_method or name in _HARMLESS_METHODS)


def globals_behind(names: set[str], namespace: Mapping[str, Any]) -> set[str]:
    """The globals that the functions, classes and objects behind these names use."""
    found: set[str] = set()
    pending = [namespace[name] for name in names if name in namespace]
    seen: dict[int, object] = {}
    while pending and len(seen) < 5000:
        value = pending.pop()
        if id(value) in seen or issubclass(type(value), (types.ModuleType, torch.Tensor)):
            continue
        seen[id(value)] = value
        if type(value) is types.FunctionType:
            if value.__globals__ is namespace:
                used = _globals_of(value.__code__) & namespace.keys()
                found |= used
                pending += [namespace[name] for name in used]
            pending += attributes(value).values()
        elif issubclass(type(value), type):
            pending += [
                m for k in value.__mro__ if k.__module__ == "__main__" for m in vars(k).values()
            ]
        elif type(value) in (staticmethod, classmethod, types.MethodType):
            pending.append(value.__func__)
        elif issubclass(type(value), torch.nn.Module) or type(value).__module__ == "__main__":
            pending += [type(value), *attributes(value).values()]
    return found


def _globals_of(code: types.CodeType) -> set[str]:
    names = {
        i.argval for i in dis.get_instructions(code) if i.opname.endswith(("_GLOBAL", "_NAME"))
    }
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _globals_of(constant)
    return names
