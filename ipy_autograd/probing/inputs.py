"""Makes the inputs of a probe differentiable. Integer inputs are followed to their embeddings."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..objects import has_history
from ..patches import Function
from ..torchapi import graphs, internals, ops
from ..torchapi.calls import Args, Kwargs, describe, tensors_in


@dataclass(eq=False)
class Source:
    """A tensor of zeros that was added to an input, or to what an integer input has looked up."""

    zeros: torch.Tensor
    input: torch.Tensor
    coordinates: torch.Tensor | None = None
    """For each index of a lookup, its flat position in the input, or -1 if it is from elsewhere."""

    def sizes(self, gradient: torch.Tensor | None) -> torch.Tensor:
        """The square of a gradient's size at each element of the input."""
        if gradient is None:
            return torch.zeros(self.input.shape, device="cpu")
        squares = gradient.detach().abs().cpu().double().nan_to_num(0, 0, 0).square()
        if self.coordinates is None:
            return squares
        positions = self.coordinates.cpu().reshape(-1) + 1
        total = squares.new_zeros(self.input.numel() + 1)
        total.index_add_(0, positions, squares.reshape(len(positions), -1).sum(1))
        return total[1:].reshape(self.input.shape)


class Inputs(TorchFunctionMode):
    """While it is on, the tensors given to `mark` are followed to where gradients can reach them."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []
        self.sources: list[Source] = []
        self._followed: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
        """By the id of an integer tensor: itself, the input that it comes from, and its coordinates."""
        self._marked: dict[int, torch.Tensor] = {}

    def mark(self, value: Any) -> Any:
        """The value to use in place of an argument. What the call has computed is no input."""
        if internals.is_tensor(value):
            return self._mark_tensor(value)
        if type(value) in (list, tuple):
            return type(value)(map(self.mark, value))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(self.mark, value))
        if isinstance(value, MutableMapping) and tensors_in(value.values()):
            value = copy.copy(value)
            for key, item in list(value.items()):
                value[key] = self.mark(item)
        return value

    def _mark_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._marked or id(tensor) in self._followed:
            return self._marked.get(id(tensor), tensor)
        is_computed = has_history(tensor) and any(
            leaf is source.zeros
            for leaf in graphs.leaves_behind([tensor])
            for source in self.sources
        )
        if is_computed or not internals.is_dense(tensor) or isinstance(tensor, torch.nn.Parameter):
            return tensor
        if tensor.is_floating_point() or tensor.is_complex():
            is_square = tensor.dim() == 2 and tensor.shape[0] == tensor.shape[1]
            if self.tensors and (
                is_square and self.tensors[0].shape != tensor.shape or tensor.isinf().any()
            ):
                return tensor  # an attention mask
            self.tensors.append(tensor)
            self._marked[id(tensor)] = self._add_source(tensor, tensor, None)
            return self._marked[id(tensor)]
        self.tensors.append(tensor)
        coordinates = torch.arange(tensor.numel(), device=tensor.device).reshape(tensor.shape)
        self._followed[id(tensor)] = tensor, tensor, coordinates
        return tensor

    def _add_source(
        self, values: torch.Tensor, given: torch.Tensor, coordinates: torch.Tensor | None
    ) -> torch.Tensor:
        zeros = torch.zeros_like(values, requires_grad=True)
        self.sources.append(Source(zeros, given, coordinates))
        return values + zeros

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        with internals.unobserved():
            tensors = tensors_in((*args, *kwargs.values()))
            known = next(filter(None, (self._followed.get(id(one)) for one in tensors)), None)
            if known is None:
                return result
            name, (tensor, given, coordinates) = describe(func).name, known
            if not _is_lookup(name, args, tensor, result):
                self._follow(name, func, args, kwargs, result, known)
                return result
        if name == "one_hot":
            self._followed[id(result)] = result, given, coordinates[..., None].expand(result.shape)
            return result
        return self._add_source(result, given, coordinates) if torch.is_grad_enabled() else result

    def _follow(
        self,
        name: str,
        func: Function,
        args: Args,
        kwargs: Kwargs,
        result: object,
        known: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    ) -> None:
        tensor, given, coordinates = known
        outputs = tensors_in(args[:1] if name == "__setitem__" else (result,))
        if not outputs or any(
            one.is_floating_point() or one.dtype is torch.bool for one in outputs
        ):
            return
        moved = [coordinates if one.shape == tensor.shape else None for one in outputs]
        if name in ops.MOVING_CALLS:
            operands = [self._coordinates(args[0], given), *args[1:]]
            if name == "__setitem__":
                operands[0], operands[2] = operands[0].clone(), self._coordinates(args[2], given)
            moved = []
            with contextlib.suppress(RuntimeError, TypeError):
                found = func(*operands, **kwargs)
                moved = list(tensors_in(operands[:1] if name == "__setitem__" else (found,)))
        elif name.startswith(("new_", "cum", "sort", "arg")) or name.endswith("_like"):
            return
        for output, places in zip(outputs, moved, strict=False):
            if places is not None:
                self._followed[id(output)] = output, given, places.to(output.device)

    def _coordinates(self, value: Any, given: torch.Tensor) -> Any:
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


def tensors_by_path(value: object, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a result, through tuples, lists, dicts and dataclasses."""
    if internals.is_tensor(value):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_by_path(item, f"{path}[{key!r}]")
    elif isinstance(value, (tuple, list)):
        for index, item in enumerate(value):
            yield from tensors_by_path(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_by_path(getattr(value, field.name), f"{path}.{field.name}")
