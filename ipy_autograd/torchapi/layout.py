"""Which elements of a storage a tensor covers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch

from . import internals

EXACT_LIMIT = 1 << 22
"""Up to this many elements, overlaps are worked out element by element."""


class Layout(NamedTuple):
    """A tensor's shape, strides and offset on its storage."""

    shape: Sequence[int]
    stride: Sequence[int]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        fields = tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype
        return tuple.__new__(cls, fields)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """One past the last element."""
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return self.offset + reach + 1 if self.numel else self.offset

    def meets(self, other: Layout) -> bool:
        """Whether the stretches of bytes that the two span overlap."""
        mine, theirs = self.dtype.itemsize, other.dtype.itemsize
        return self.offset * mine < other.end * theirs and other.offset * theirs < self.end * mine

    def fits(self, storage: torch.UntypedStorage) -> bool:
        """A storage may have been shrunk or freed since."""
        return self.end * self.dtype.itemsize <= storage.nbytes()

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """A tensor with this layout that autograd knows nothing about. The layout must fit."""
        assert self.fits(storage)  # or else `set_` would enlarge it
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, tuple(self.shape), tuple(self.stride))

    def offsets(self) -> Any:
        """The storage position of each element, or None if there are too many."""
        if self.numel > EXACT_LIMIT:
            return None
        found = numpy.array(self.offset)
        for size, step in zip(self.shape, self.stride, strict=True):
            found = found[..., None] + numpy.arange(size) * step
        return found.ravel()

    def overlaps_itself(self) -> bool:
        reach = 1
        for step, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size > 1 and step < reach:
                offsets = self.offsets()
                return offsets is None or len(_distinct(offsets)) < len(offsets)
            reach += (size - 1) * step
        return False

    def shared_with(self, other: Layout) -> numpy.ndarray | None:
        """The storage positions that both cover, or None if that cannot be worked out."""
        if self.dtype != other.dtype:
            return None
        if self.end <= other.offset or other.end <= self.offset:
            return numpy.array([], dtype=int)
        mine, theirs = self.offsets(), other.offsets()
        if mine is None or theirs is None:
            return None
        return numpy.intersect1d(_distinct(mine), _distinct(theirs), assume_unique=True)

    def indices_at(self, positions: numpy.ndarray) -> str:
        """The smallest box of indices that holds the given storage positions: "[0, 3:20]"."""
        offsets = self.offsets()
        if offsets is None or not self.shape:
            return "[...]"
        where = numpy.nonzero(numpy.isin(offsets, positions).reshape(tuple(self.shape)))
        ranges = [(int(axis.min()), int(axis.max()) + 1) for axis in where]
        return "[" + ", ".join(f"{a}:{b}" if b - a > 1 else str(a) for a, b in ranges) + "]"


def _distinct(positions: numpy.ndarray) -> numpy.ndarray:
    """`numpy.unique` hashes, which takes about a second for each million."""
    ordered = numpy.sort(positions, kind="stable")
    return ordered[numpy.diff(ordered, prepend=-1) != 0]


def packed_parameter(tensor: torch.Tensor) -> Layout | None:
    """For a parameter that has only a part of its storage, or a view of one: where it lies."""
    base = internals.base_of(tensor)
    owner = tensor if base is None else base
    if (
        not isinstance(owner, torch.nn.Parameter)
        or (storage := internals.storage_of(owner)) is None
    ):
        return None
    layout = Layout.of(owner)
    is_whole = not layout.offset and layout.end * layout.dtype.itemsize >= storage.nbytes()
    return None if is_whole else layout


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def spread(tensor: torch.Tensor, limit: int) -> torch.Tensor:
    """A copy of a small tensor's elements, or of about `limit` evenly spread ones of a large one."""
    tensor, step = tensor.detach(), (tensor.numel() // limit) | 1
    if step == 1 or tensor.is_contiguous():
        return tensor.reshape(-1)[::step].clone()
    flat, index = torch.arange(0, tensor.numel(), step, device=tensor.device), []
    for size in reversed(tensor.shape):  # MPS has no `take`, and `reshape` would copy it all
        index.append(flat % size)
        flat = flat // size
    return tensor[tuple(index[::-1])]


def sample(tensor: torch.Tensor, limit: int) -> torch.Tensor:
    """Like `spread`. For a large tensor of floats, its sum is added, to which every element counts."""
    picks = spread(tensor, limit)
    if tensor.numel() <= limit or not tensor.is_floating_point():
        return picks
    return torch.cat([picks.float(), tensor.detach().sum(dtype=torch.float32).reshape(1)])


def differing(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """Which elements differ by more than adding and subtracting again would explain."""
    if not before.is_floating_point() or not before.numel():
        return before != after
    before, after, eps = before.float(), after.float(), torch.finfo(before.dtype).eps
    scale = before.nan_to_num(0, 0, 0).abs().median()  # with `dim`, deterministic mode refuses it
    close = (before - after).abs() <= 8 * eps * (scale + after.abs().nan_to_num(0, 0, 0))
    return ~(close | (before == after) | (before.isnan() & after.isnan()))
