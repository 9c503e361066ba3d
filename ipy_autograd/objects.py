"""The one walk over the user's objects, which gives each a path that is valid Python.

It only reads variables and attribute tables, so none of the user's code runs. Its limits count
objects, not seconds, so an answer does not depend on the load of the machine.
"""

from __future__ import annotations

import ast
import collections
import dis
import inspect
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any, TypeVar

import torch
from torch import nn

from .code.source import is_users_module
from .torchapi import internals
from .torchapi.layout import Layout, packed_parameter

T = TypeVar("T")
_MAX_DEPTH, _MAX_DEPTH_IN_MODELS = 10, 32
_MAX_ITEMS = 256
_MAX_OBJECTS = 20_000
"""Beyond this many objects, the walk follows only modules."""
_SHELL_NAMES = {"In", "Out", "exit", "quit", "get_ipython", "open"}
_OPAQUE = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, type(None))
_MODULE_INTERNALS = {*internals.MODULE_TABLES, *(k for k in vars(nn.Module()) if "_hooks" in k)}
_TRAINING_STATE = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)


@dataclass(eq=False, slots=True)
class Name:
    """A way to reach a value from a variable, such as `model.blocks[2].weight`."""

    path: str
    root: str
    is_global: bool
    value: Any
    detour: int = 0
    """How unlikely the user is to say it this way, such as through an optimizer's lists."""

    def is_a(self, kind: type | tuple[type, ...]) -> bool:
        return issubclass(type(self.value), kind)

    def contains(self, other: Name) -> bool:
        return other.path.startswith((self.path + ".", self.path + "["))


def last_attribute(path: str) -> str:
    """`losses` for `self.losses` and for `self.losses["val"]`."""
    return re.sub(r"\[.*?\]", "", path).rpartition(".")[2]


def split_path(path: str) -> tuple[str, str]:
    """`net` and `[2]` for `net[2]`; `net[2]` and `.weight` for `net[2].weight`."""
    found = re.search(r"(\.\w+(\(.*?\))?|\[[^\[\]]*\])$", path)
    return (path[: found.start()], found[0]) if found else (path, "")


def step_to(module: object, key: str) -> str:
    """The code that takes a child, a parameter or a buffer from a module."""
    if key.isidentifier() and not iskeyword(key):
        return f".{key}"
    children = vars(module).get("_modules", {})
    if issubclass(type(module), (nn.ModuleDict, nn.ParameterDict)):
        return f"[{key!r}]"
    if issubclass(type(module), (nn.ModuleList, nn.ParameterList)):
        return f"[{key}]"
    if key not in children:
        return f".get_parameter({key!r})"
    if issubclass(type(module), nn.Sequential):
        return f"[{list(children.keys()).index(key)}]"
    return f".get_submodule({key!r})"


def attributes(value: object) -> Mapping[str, Any]:
    """An object's own attributes, a module's parameters, buffers and children among them."""
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    if not issubclass(type(value), torch.nn.Module):
        return own if issubclass(type(own), dict) else {}
    found = {key: own[key] for key in itertools.filterfalse(_MODULE_INTERNALS.__contains__, own)}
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
    elif kind is types.ModuleType:  # only the data of the user's own files, such as a cache
        for key, item in list(vars(value).items()):
            if not (key.startswith("__") or is_opaque(item)):
                yield f".{key}", item, 1
    elif not kind.__module__.startswith(("IPython", "ipykernel", "ipy_autograd", "matplotlib")):
        detour = 0 if issubclass(kind, torch.nn.Module) else 1
        detour += 3 if issubclass(kind, torch.optim.Optimizer) else 0
        is_module = issubclass(kind, torch.nn.Module)
        for key, item in list(attributes(value).items()):
            if not issubclass(type(item), _OPAQUE):
                step = step_to(value, key) if is_module else f".{key}"
                yield step, item, detour + str(key).startswith("_")


def walk(
    roots: list[Name], seen: dict[int, object], holders: dict[int, list[object]] | None = None
) -> Iterator[Name]:
    """All that some variables lead to, nearest first.

    Each tensor comes once for each reference to it, and any other object once. `seen` holds the
    objects that earlier walks have covered. `holders` is filled with the owners of each object.
    """
    level, count = roots, len(seen)
    for depth in range(_MAX_DEPTH_IN_MODELS):
        following = []
        for name in level:
            count += 1
            if internals.is_tensor(name.value):
                yield name
                continue
            is_too_far = depth >= _MAX_DEPTH or (depth > 0 and count > _MAX_OBJECTS)
            if id(name.value) in seen or (is_too_far and not name.is_a(nn.Module)):
                continue
            seen[id(name.value)] = name.value
            yield name
            for step, child, detour in children(name.value):
                if not is_opaque(child):
                    count += 1
                    if holders is not None:
                        holders[id(child)].append(name.value)
                    path, detour = name.path + step, name.detour + detour
                    following.append(Name(path, name.root, name.is_global, child, detour))
        level = following


def _is_hidden(name: Name) -> bool:
    """Whether the way leads through a private attribute, and through more than modules."""
    return 0 < name.path.count("._") < name.detour


def is_public(variable: str) -> bool:
    """Whether a global variable is neither private nor one of IPython's."""
    return not variable.startswith("_") and variable not in _SHELL_NAMES


def is_opaque(value: object) -> bool:
    return issubclass(type(value), _OPAQUE)


def may_read_locals(code: types.CodeType) -> bool:
    """Before Python 3.13, asking a function's frame for its variables rewrites the one dictionary
    that `locals()` and `vars()` return there, and in which `exec` keeps what it assigns."""
    is_copied = sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED
    if not is_copied or {"locals", "vars", "exec"}.isdisjoint(code.co_names):
        return True
    for one, following in itertools.pairwise(dis.get_instructions(code)):
        if one.opname == "LOAD_GLOBAL" and one.argval in ("locals", "vars", "exec"):
            has_argument = following.opname.startswith("LOAD_")
            if not (one.argval == "vars" and has_argument):
                return False
    return True


def locals_of(frame: types.FrameType) -> dict[str, object]:
    """The variables of a running frame, or none if asking could disturb it."""
    return read_locals(frame, dict) if may_read_locals(frame.f_code) else {}


def read_locals(frame: types.FrameType, read: Callable[..., T], *args: object) -> T:
    """Call `read(*args, variables)`, for a frame of which `may_read_locals` holds."""
    variables = frame.f_locals
    found = read(*args, variables)
    # The copy on the frame would keep activations alive after the function drops them. A tracer
    # writes it back into the frame, and a library may be reading it, as `DataFrame.query` does.
    is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict
    if is_copy and frame.f_trace is None and sys.getrefcount(variables) <= 3:
        variables.clear()
    return found


class Names:
    """The tensors and modules that can be reached from some scopes' variables."""

    def __init__(self, scopes: Iterable[tuple[Mapping[str, object], bool]]) -> None:
        self.tensors: list[Name] = []
        self.modules: dict[int, Name] = {}
        self.optimizers: dict[int, Name] = {}
        self.schedulers: list[Name] = []
        self._by_storage: dict[int, list[Name]] = collections.defaultdict(list)
        self._holders: dict[int, list[object]] = collections.defaultdict(list)
        self._roots: dict[int, set[str]] = collections.defaultdict(set)
        self._seen: dict[int, object] = {}
        self._shortcuts: dict[str, str] = {}
        """For a library's private path to a module, the local variable that holds it too."""
        for variables, is_global in scopes:
            roots = [
                Name(key, key, is_global, value, 0)
                for key, value in list(variables.items())
                if (not is_global or is_public(key))
                and (
                    not is_opaque(value)
                    or (type(value) is types.ModuleType and is_users_module(value))
                )
            ]
            if is_global:
                for root in roots:
                    self._roots[id(root.value)].add(root.root)
            if not is_global:
                for root in roots:
                    if (known := self.modules.get(id(root.value))) and _is_hidden(known):
                        for opening in ".[":
                            self._shortcuts.setdefault(known.path + opening, root.path + opening)
            # Modules first, so that a weight is named through its model, not its optimizer.
            self._walk([root for root in roots if issubclass(type(root.value), torch.nn.Module)])
            self._walk(roots)

    def _walk(self, roots: list[Name]) -> None:
        for name in walk(roots, self._seen, self._holders):
            if internals.is_tensor(name.value):
                self._add_tensor(name)
            elif name.is_a(nn.Module):
                self.modules[id(name.value)] = name
            elif name.is_a(torch.optim.Optimizer):
                self.optimizers[id(name.value)] = name
            elif name.is_a(torch.optim.lr_scheduler.LRScheduler):
                self.schedulers.append(name)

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
        if issubclass(type(owner), dict) and type(key) in (str, int):
            return dict.get(owner, key)
        if issubclass(type(owner), torch.nn.Module) and type(key) in (str, int):
            parts = {**vars(owner).get("_parameters", {}), **vars(owner).get("_modules", {})}
            if type(key) is int and -len(parts) <= key < len(parts):
                return list(parts.values())[key]
            return parts.get(key)
        if type(owner) in (list, tuple) and type(key) is int and -len(owner) <= key < len(owner):
            return owner[key]
    return None


def look_up_path(path: str, variables: Mapping[str, object]) -> Any:
    """Like `look_up`, for a path as text."""
    try:
        return look_up(ast.parse(path, mode="eval").body, variables)
    except SyntaxError:
        return None


def has_history(tensor: torch.Tensor) -> bool:
    is_view = internals.base_of(tensor) is not None  # asking a view for its node can rebuild it
    return tensor.requires_grad and (is_view or tensor.grad_fn is not None)


def tensors_near(value: object, depth: int = 2) -> Iterator[torch.Tensor]:
    """The tensors in a value such as a batch or a model's output, without entering a model."""
    if internals.is_tensor(value):
        yield value
    elif depth and not (is_opaque(value) or issubclass(type(value), _TRAINING_STATE)):
        for step, child, _ in itertools.islice(children(value), 32):
            if not step.startswith("._"):
                yield from tensors_near(child, depth - 1)


def is_training_state(value: object) -> bool:
    """Whether a value is a model, an optimizer, a schedule, a scaler or a tensor that requires grad."""
    if internals.is_tensor(value):
        return value.requires_grad
    return issubclass(type(value), _TRAINING_STATE)
