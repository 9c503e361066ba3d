"""Makes the inputs of a probe differentiable. Integer inputs are followed to their embeddings."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..code.syntax import name_set
from ..patches import Function
from ..torchapi import internals, ops
from ..torchapi.calls import Args, Kwargs, describe, tensors_in
from .inputs import Input

_NUMERIC = ops.CASTS | name_set("add radd sub rsub mul rmul truediv type_as cat stack")
_Followed = tuple[torch.Tensor, Input, torch.Tensor]
"""An integer tensor, the input that it comes from, and the coordinates of its elements there."""


@dataclass(eq=False)
class Source:
    """A tensor of zeros that was added to an input, or to what an integer input has looked up."""

    zeros: torch.Tensor
    input: Input
    coordinates: torch.Tensor | None = None
    """For each index of a lookup, its flat position in the input, or -1 if it is from elsewhere."""

    def squares(self, gradient: torch.Tensor) -> torch.Tensor:
        """The square of a gradient's size at each element of the input."""
        squares = gradient.detach().abs().cpu().double().nan_to_num(0, 0, 0).square()
        if self.coordinates is None:
            return squares
        positions = self.coordinates.cpu().reshape(-1) + 1
        total = squares.new_zeros(self.input.shape.numel() + 1)
        total.index_add_(0, positions, squares.reshape(len(positions), -1).sum(1))
        return total[1:].reshape(self.input.shape)


class Sources(TorchFunctionMode):
    """While it is on, the tensors given to `admit` are followed to where gradients can reach them."""

    def __init__(self, is_tracking: bool) -> None:
        """Without `is_tracking`, nothing is made to require grad."""
        super().__init__()
        self.found: list[Source] = []
        self.read: set[Input] = set()
        """The integer inputs that have reached an embedding, or have been used as numbers."""
        self._is_tracking = is_tracking
        self._followed: dict[int, _Followed] = {}

    def admit(self, given: Input, values: torch.Tensor) -> torch.Tensor:
        """A copy of an input's values, for the call to use."""
        copy = values.clone()
        if given.is_float:
            return self._add_source(copy, given, None)
        with internals.unobserved():
            coordinates = torch.arange(copy.numel(), device=copy.device).reshape(copy.shape)
        self._followed[id(copy)] = copy, given, coordinates
        return copy

    def _add_source(
        self, values: torch.Tensor, given: Input, coordinates: torch.Tensor | None
    ) -> torch.Tensor:
        if not (self._is_tracking and torch.is_grad_enabled()) or internals.in_transform():
            return values
        zeros = torch.zeros_like(values, requires_grad=True)
        self.found.append(Source(zeros, given, coordinates))
        return values + zeros

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self._followed:
            return result
        with internals.unobserved():
            tensors = tensors_in((*args, *kwargs.values()))
            known = next(filter(None, (self._followed.get(id(one)) for one in tensors)), None)
            if known is None:
                return result
            name, (tensor, given, coordinates) = describe(func).name, known
            is_float = internals.is_tensor(result) and result.is_floating_point()
            if name in ("one_hot", *ops.LOOKUPS) or (is_float and name.strip("_") in _NUMERIC):
                self.read.add(given)
            if not _is_lookup(name, args, tensor, result):
                self._follow(name, func, args, kwargs, result, known)
                return result
        self.read.add(given)
        if name == "one_hot":
            self._followed[id(result)] = result, given, coordinates[..., None].expand(result.shape)
            return result
        return self._add_source(result, given, coordinates)

    def _follow(
        self,
        name: str,
        func: Function,
        args: Args,
        kwargs: Kwargs,
        result: object,
        known: _Followed,
    ) -> None:
        tensor, given, coordinates = known
        outputs = tensors_in(args[:1] if name == "__setitem__" else (result,))
        if not outputs or any(
            one.is_floating_point() or one.dtype is torch.bool for one in outputs
        ):
            return
        moved = [coordinates if one.shape == tensor.shape else None for one in outputs]
        if name in ops.MOVING_CALLS and args:
            operands = [self._coordinates(args[0], given), *args[1:]]
            if name == "__setitem__":
                operands[0], operands[2] = operands[0].clone(), self._coordinates(args[2], given)
            moved = []
            with contextlib.suppress(RuntimeError, TypeError, IndexError):
                found = func(*operands, **kwargs)
                moved = list(tensors_in(operands[:1] if name == "__setitem__" else (found,)))
        elif name.startswith(("new_", "cum", "sort", "arg")) or name.endswith("_like"):
            return
        for output, places in zip(outputs, moved, strict=False):
            if places is not None:
                self._followed[id(output)] = output, given, places.to(output.device)

    def _coordinates(self, value: Any, given: Input) -> Any:
        if type(value) in (list, tuple):
            return [self._coordinates(item, given) for item in value]
        if not internals.is_tensor(value):
            return -1
        known = self._followed.get(id(value))
        is_ours = known is not None and known[1] is given
        return known[2] if known and is_ours else torch.full_like(value, -1, dtype=torch.long)


def _is_lookup(name: str, args: Args, indices: torch.Tensor, result: Any) -> bool:
    """Whether a call turns each element of an integer tensor into floats of its own."""
    if not internals.is_tensor(result) or result.shape[: indices.dim()] != indices.shape:
        return False
    if name == "one_hot":
        return True
    if name in ops.CASTS:  # of an image or of one-hot rows, and not of a mask
        return result.is_floating_point() and (indices.dtype is torch.uint8 or indices.dim() > 2)
    is_indexed = name == "__getitem__" and args[1] is indices and indices.dtype is not torch.bool
    return result.is_floating_point() and (name == "embedding" or is_indexed)
