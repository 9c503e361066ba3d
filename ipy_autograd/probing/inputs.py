"""Finds the tensors that a call is given and those that it returns, and names them."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..torchapi import internals

HIDING = -1e4
"""A score at or below this has been masked."""
_LAYOUT_WORDS = ("mask", "pos", "position", "positions", "len", "lens", "length", "lengths")


@dataclass(frozen=True)
class Input:
    """A tensor that the call is given. It is the same input in every pass."""

    number: int
    names: list[str] = field(compare=False)
    """What the user calls it, and then the parameters and keys under which it is passed."""
    shape: torch.Size = field(compare=False)
    is_float: bool = field(compare=False)
    is_layout: bool = field(compare=False)
    """It looks like a mask, lengths or positions, which only say how other inputs are arranged."""
    is_uniform: bool = field(compare=False)
    has_nan: bool = field(compare=False)

    def __str__(self) -> str:
        return f"`{self.names[0]}`" if self.names else f"input {self.number}"

    def is_called(self, *words: str) -> bool:
        return _has_word(self.names, words)

    def length(self, axis: int) -> int | None:
        return self.shape[axis] if axis < len(self.shape) else None


class Marker:
    """Puts other tensors in place of the inputs of one pass."""

    def __init__(self, replace: Callable[[Input, torch.Tensor], torch.Tensor]) -> None:
        self.inputs: list[Input] = []
        self.count = 0
        """How many times an input has been passed."""
        self._replace = replace
        self._known: dict[int, tuple[torch.Tensor, Input, torch.Tensor]] = {}

    def mark(self, count: int, value: Any, names: Sequence[str]) -> Any:
        """The value to use in place of an argument. `count` was read before it was evaluated: what
        the call has computed from its inputs is no input."""
        return self._marked(value, names) if count == self.count else value

    def _marked(self, value: Any, names: Sequence[str]) -> Any:
        if internals.is_tensor(value):
            return self._marked_tensor(value, names)
        if type(value) in (list, tuple):
            return type(value)(
                self._marked(item, [f"{name}[{index}]" for name in names])
                for index, item in enumerate(value)
            )
        if not any(True for _ in tensors_by_path(value)):
            return value
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(self._marked, value, ([name] for name in value._fields)))
        if isinstance(value, MutableMapping):
            value = copy.copy(value)
            for key, item in list(value.items()):
                value[key] = self._marked(item, [str(key)])
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for name in (one.name for one in dataclasses.fields(value)):
                object.__setattr__(value, name, self._marked(getattr(value, name, None), [name]))
        return value

    def _marked_tensor(self, tensor: torch.Tensor, names: Sequence[str]) -> torch.Tensor:
        if isinstance(tensor, torch.nn.Parameter) or not _is_readable(tensor):
            return tensor
        if id(tensor) not in self._known:
            with internals.unobserved():
                given = _described(len(self.inputs), tensor.detach(), names)
            self.inputs.append(given)
            self._known[id(tensor)] = tensor, given, self._replace(given, tensor)
        _, given, replacement = self._known[id(tensor)]
        given.names.extend(name for name in dict.fromkeys(names) if name not in given.names)
        self.count += 1
        return replacement


def _is_readable(tensor: torch.Tensor) -> bool:
    return internals.is_dense(tensor) and not tensor.is_quantized and tensor.numel() > 0


def _has_word(names: Sequence[str], words: Sequence[str]) -> bool:
    return any(word in words for name in names for word in re.findall("[a-z]+", name.lower()))


def _described(number: int, tensor: torch.Tensor, names: Sequence[str]) -> Input:
    is_float = tensor.is_floating_point() or tensor.is_complex()
    is_layout = not tensor.is_complex() and _is_layout(tensor, names)
    is_uniform = bool((tensor == tensor.flatten()[0]).all())
    has_nan = bool(tensor.isnan().any())
    return Input(number, [], tensor.shape, is_float, is_layout, is_uniform, has_nan)


def _is_layout(tensor: torch.Tensor, names: Sequence[str]) -> bool:
    if tensor.is_floating_point():
        hidden = tensor <= HIDING
        if hidden.any() and (hidden | (tensor == 0)).all():
            return True
    elif tensor.dtype is torch.bool or _has_word(names, _LAYOUT_WORDS):
        return True
    if not ((tensor == 0) | (tensor == 1)).all():
        return False
    if _has_word(names, ("mask", "masks")) or tensor.dim() == 0:
        return True
    if tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2]:
        return True
    # Padding is one run at either end of each sequence.
    turns = ((tensor.diff(dim=axis) != 0).sum(axis) for axis in range(tensor.dim()))
    return tensor.squeeze().dim() <= 2 and any(
        count.max() <= 1 for count in turns if count.numel() < tensor.numel()
    )


def parameter_names(function: object) -> list[str]:
    """Those of a function, or of a module's `forward`, that can be passed by position."""
    if isinstance(function, torch.nn.Module):
        function = function.forward
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return []
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def tensors_by_path(value: object, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a result, through tuples, lists, dicts and dataclasses."""
    if internals.is_tensor(value):
        if _is_readable(value):
            yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_by_path(item, f"{path}[{key!r}]")
    elif isinstance(value, (tuple, list)):
        for index, item in enumerate(value):
            yield from tensors_by_path(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value):
        for one in dataclasses.fields(value):
            yield from tensors_by_path(getattr(value, one.name, None), f"{path}.{one.name}")


def output_name(path: str) -> str:
    return f"`output{path}`" if path else "the output"
