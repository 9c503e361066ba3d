"""What the user calls a tensor or a module. Reads variables only: no user code runs."""

from __future__ import annotations

import ast
import collections
import inspect
import itertools
import time
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .torchapi import internals
from .torchapi.layout import Layout, packed_parameter

_MAX_DEPTH, _MAX_DEPTH_IN_MODELS = 10, 32
_MAX_ITEMS = 256
_MAX_SECONDS = 0.15
_SHELL_NAMES = {"In", "Out", "exit", "quit", "get_ipython", "open"}
_OPAQUE = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, type(None))


@dataclass(frozen=True, eq=False)
class Name:
    """A way to reach a value from a variable, such as `model.fc.weight`."""

    path: str
    root: str
    is_global: bool
    value: Any
    detour: int
    """How unlikely the user is to say it this way, such as through an optimizer's lists."""


def attributes(value: object) -> Mapping[str, Any]:
    """An object's own attributes, a module's parameters, buffers and children among them."""
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    if not issubclass(type(value), torch.nn.Module):
        return own if issubclass(type(own), dict) else {}
    found = {k: v for k, v in own.items() if not (k in internals.MODULE_TABLES or "_hooks" in k)}
    for table in internals.MODULE_TABLES:
        found.update(own.get(table, {}))
    return found


def children(value: Any) -> Iterator[tuple[str, object, int]]:
    kind = type(value)
    if issubclass(kind, dict):
        for key, item in list(itertools.islice(dict.items(value), _MAX_ITEMS)):
            yield (f"[{key!r}]", item, 0) if type(key) in (str, int) else ("[...]", item, 2)
    elif issubclass(kind, (list, tuple, collections.deque)):
        base: Any = next(t for t in (list, tuple, collections.deque) if issubclass(kind, t))
        for index, item in enumerate(itertools.islice(base.__iter__(value), _MAX_ITEMS)):
            yield f"[{index}]", item, 0
    elif not kind.__module__.startswith(("IPython", "ipykernel", "ipy_autograd", "matplotlib")):
        detour = 0 if issubclass(kind, torch.nn.Module) else 1
        detour += 3 if issubclass(kind, torch.optim.Optimizer) else 0
        for key, item in list(attributes(value).items()):
            yield f".{key}", item, detour + str(key).startswith("_")


def _is_hidden(name: Name) -> bool:
    """Whether the way leads through a private attribute, and through more than modules."""
    return 0 < name.path.count("._") < name.detour


def is_public(variable: str) -> bool:
    """Whether a global variable is neither private nor one of IPython's."""
    return not variable.startswith("_") and variable not in _SHELL_NAMES


def is_opaque(value: object) -> bool:
    return issubclass(type(value), _OPAQUE)


def locals_of(frame: types.FrameType) -> dict[str, object]:
    """A running function's variables. Before Python 3.13, asking leaves a copy on the frame."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or {"locals", "vars"} & set(code.co_names):
        return {}
    variables = frame.f_locals
    found = dict(variables)
    if type(variables) is dict and frame.f_trace is None:
        variables.clear()
    return found


class Names:
    """The tensors and modules that can be reached from some scopes' variables."""

    def __init__(self, scopes: Iterable[tuple[Mapping[str, object], bool]]) -> None:
        self.tensors: list[Name] = []
        self.modules: dict[int, Name] = {}
        self.optimizers: dict[int, Name] = {}
        self._by_storage: dict[int, list[Name]] = collections.defaultdict(list)
        self._holders: dict[int, list[object]] = collections.defaultdict(list)
        self._roots: dict[int, set[str]] = collections.defaultdict(set)
        self._seen: dict[int, object] = {}
        self._shortcuts: dict[str, str] = {}
        """For a library's private path to a module, the local variable that holds it too."""
        self._deadline = time.monotonic() + _MAX_SECONDS
        for variables, is_global in scopes:
            roots = [
                Name(key, key, is_global, value, 0)
                for key, value in list(variables.items())
                if (not is_global or is_public(key)) and not issubclass(type(value), _OPAQUE)
            ]
            for root in roots if is_global else ():
                self._roots[id(root.value)].add(root.root)
            for root in () if is_global else roots:
                if (known := self.modules.get(id(root.value))) and _is_hidden(known):
                    self._shortcuts.setdefault(known.path + ".", root.path + ".")
            # Modules first, so that a weight is named through its model, not its optimizer.
            self._walk([root for root in roots if issubclass(type(root.value), torch.nn.Module)])
            self._walk(roots)

    def _walk(self, level: list[Name]) -> None:
        for depth in range(_MAX_DEPTH_IN_MODELS):
            following = []
            for name in level:
                value = name.value
                is_module = issubclass(type(value), torch.nn.Module)
                if internals.is_tensor(value):
                    self._add_tensor(name)
                elif id(value) not in self._seen:
                    is_late = depth and time.monotonic() > self._deadline
                    if not is_module and (is_late or depth >= _MAX_DEPTH):
                        continue
                    self._seen[id(value)] = value
                    if is_module:
                        self.modules[id(value)] = name
                    elif issubclass(type(value), torch.optim.Optimizer):
                        self.optimizers[id(value)] = name
                    for step, child, detour in children(value):
                        if not issubclass(type(child), _OPAQUE):
                            self._holders[id(child)].append(value)
                            path, detour = name.path + step, name.detour + detour
                            following.append(Name(path, name.root, name.is_global, child, detour))
            level = following

    def _add_tensor(self, name: Name) -> None:
        self.tensors.append(name)
        if (storage := internals.storage_of(name.value)) is not None:
            self._by_storage[id(storage)].append(name)
        if name.value.requires_grad and type(name.value) is torch.nn.Parameter:
            gradient = name.value.grad
            if gradient is not None:
                self._holders[id(gradient)].append(name.value)
                path = name.path + ".grad"
                self._add_tensor(Name(path, name.root, name.is_global, gradient, name.detour))

    def on_storage(self, storage_id: int, part: Layout | None = None) -> list[Name]:
        """The names of the tensors on a storage, the most natural first.

        With `part`, not those of parameters that lie elsewhere on it.
        """

        def lies_elsewhere(name: Name) -> bool:
            packed = part and packed_parameter(name.value)
            return bool(part and packed and not packed.meets(part))

        def awkwardness(name: Name) -> tuple[int, ...]:
            is_view = internals.base_of(name.value) is not None
            bare_parameter = isinstance(name.value, torch.nn.Parameter) and "." not in name.path
            packed = part and packed_parameter(name.value)
            holds = bool(
                part and packed and packed.offset <= part.offset and part.end <= packed.end
            )
            return (
                not holds,
                is_view,
                name.detour + bare_parameter,
                not name.is_global,
                len(name.path),
            )

        names = itertools.filterfalse(lies_elsewhere, self._by_storage.get(storage_id, ()))
        return sorted(names, key=awkwardness)

    def shown(self, name: Name) -> str:
        """`self.head.weight` for `trainer._connector.model.head.weight`."""
        for private, local in self._shortcuts.items():
            if name.path.startswith(private):
                return local + name.path.removeprefix(private)
        return name.path

    def of(self, tensor: torch.Tensor) -> Name | None:
        """A name for this very tensor, not for another on its storage."""
        same = self.on_storage(id(internals.storage_of(tensor))) or self.tensors
        return next((name for name in same if name.value is tensor), None)

    def variables_reaching(self, values: Iterable[object]) -> set[str]:
        """Every global variable through which one of the values can be reached."""
        queue = [id(value) for value in values]
        seen = set(queue)
        for key in queue:
            for holder in map(id, self._holders.get(key, ())):
                if holder not in seen:
                    seen.add(holder)
                    queue.append(holder)
        return {root for key in seen for root in self._roots.get(key, ())}


def parameters_of(optimizer: object) -> list[torch.Tensor]:
    """A wrapper, such as Lightning's, has those of the optimizer that it holds."""
    own = attributes(optimizer)
    if "param_groups" not in own:
        held = (value for value in own.values() if issubclass(type(value), torch.optim.Optimizer))
        own = attributes(next(held, None))
    return [p for group in own.get("param_groups", ()) for p in group["params"]]


def variables_of(frame: types.FrameType) -> Mapping[str, object]:
    return collections.ChainMap(dict(frame.f_locals), frame.f_globals)


def look_up(node: ast.AST, variables: Mapping[str, object]) -> Any:
    """The value of `a.b[0]`, or None where finding out would run code."""
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        number = getattr(node.operand, "value", None)
        return -number if type(number) is int else None
    if isinstance(node, ast.Attribute):
        return attributes(look_up(node.value, variables)).get(node.attr)
    if isinstance(node, ast.Subscript):
        owner, index = look_up(node.value, variables), node.slice
        key = index.value if isinstance(index, ast.Constant) else look_up(index, variables)
        if type(owner) is dict and type(key) in (str, int):
            return owner.get(key)
        if issubclass(type(owner), torch.nn.Module) and type(key) in (str, int):
            parts = {**vars(owner)["_parameters"], **vars(owner)["_modules"]}
            if type(key) is int and -len(parts) <= key < len(parts):
                return list(parts.values())[key]
            return parts.get(key)
        if type(owner) in (list, tuple) and type(key) is int and -len(owner) <= key < len(owner):
            return owner[key]
    return None
