"""Which elements of a storage a tensor covers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from . import internals

EXACT_LIMIT = 1 << 22
"""Up to this many elements, overlaps are worked out element by element."""
_QUICK_TO_LIST = 4096
"""Up to this many, that is also quicker than working them out from the strides."""
_MAX_NEW_AXES = 3

Ranges = tuple[range, ...]
"""For each axis of a tensor, the indices that a slice takes."""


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

    def compact(self) -> Layout:
        """The same storage positions on as few axes as can be, with the largest stride first."""
        if not self.numel:
            return self._replace(shape=(0,), stride=(1,))
        shape, stride = list[int](), list[int]()
        for step, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size == 1 or step == 0:
                continue
            if stride and step % stride[-1] == 0 and step <= stride[-1] * shape[-1]:
                shape[-1] += (size - 1) * step // stride[-1]
            else:
                shape.append(size)
                stride.append(step)
        return self._replace(shape=tuple(shape[::-1]), stride=tuple(stride[::-1]))

    def is_nested(self) -> bool:
        """Whether each axis steps over all the finer ones. Expanded axes do not count."""
        reach = 1
        for step, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size > 1 and 0 < step < reach:
                return False
            reach += (size - 1) * step
        return True

    def is_expanded(self) -> bool:
        return any(
            size > 1 and not step for size, step in zip(self.shape, self.stride, strict=True)
        )

    def overlaps_itself(self) -> bool:
        if not self.numel:
            return False
        if self.is_expanded():
            return True
        if self.is_nested():
            return False
        offsets = self.offsets()
        return offsets is None or len(distinct(offsets)) < len(offsets)

    def position_of(self, index: Sequence[Any]) -> Any:
        return self.offset + sum(at * step for at, step in zip(index, self.stride, strict=True))

    def index_of(self, position: Any) -> list[Any]:
        """The index of a storage position, or of an array of them. The layout must be nested."""
        rest, index = position - self.offset, [position * 0] * len(self.shape)
        for axis in sorted(range(len(index)), key=lambda axis: -self.stride[axis]):
            if self.stride[axis]:
                index[axis] = numpy.clip(rest // self.stride[axis], 0, self.shape[axis] - 1)
                rest = rest - index[axis] * self.stride[axis]
        return index

    def holds(self, position: Any) -> Any:
        """Whether it covers a storage position, or each of an array. The layout must be nested."""
        return self.position_of(self.index_of(position)) == position

    def sliced(self, ranges: Ranges) -> Layout:
        stride = tuple(one.step * step for one, step in zip(ranges, self.stride, strict=True))
        offset = self.position_of([one.start for one in ranges])
        return Layout(tuple(map(len, ranges)), stride, offset, self.dtype)

    def ranges_of(self, other: Layout) -> Ranges | None:
        """The slice that covers just what the other covers, if there is one. Size costs nothing."""
        if not (self.numel and other.numel and self.is_nested()):
            return None
        wanted, ranges = other.compact(), []
        first, last = self.index_of(other.offset), self.index_of(other.end - 1)
        for start, end, size, stride in zip(first, last, self.shape, self.stride, strict=True):
            if not stride:
                ranges.append(range(size))
                continue
            steps = sorted({1, *(one // stride for one in wanted.stride if one % stride == 0)})
            fitting = (step for step in steps if wanted.holds(other.offset + step * stride))
            ranges.append(range(start, end + 1, next(fitting, 1) if end > start else 1))
        return tuple(ranges) if self.sliced(tuple(ranges)).compact() == wanted else None

    def overlap(self, other: Layout) -> Layout | numpy.ndarray | None:
        """What both cover: a compact layout, or else storage positions. None if it is not known."""
        if self.dtype != other.dtype:
            return None
        if not (self.numel and other.numel and self.meets(other)):
            return numpy.array([], dtype=int)
        for start in dict.fromkeys((0, min(self.offset, other.offset))):
            for whole in shapes_for((self, other), start, max(self.end, other.end)):
                mine, theirs = whole.ranges_of(self), whole.ranges_of(other)
                if mine is not None and theirs is not None:
                    return whole.sliced(tuple(map(_in_both, mine, theirs))).compact()
        few, many = sorted((self.compact(), other.compact()), key=lambda one: one.numel)
        if (positions := few.offsets()) is None:
            return None
        if many.is_nested():
            return distinct(positions[numpy.broadcast_to(many.holds(positions), positions.shape)])
        others = many.offsets()
        return None if others is None else distinct(positions[numpy.isin(positions, others)])

    def shared_with(self, other: Layout) -> numpy.ndarray | None:
        """The storage positions that both cover. Of a very large tensor, only that there are none."""
        is_small = self.numel + other.numel <= _QUICK_TO_LIST
        if is_small and self.dtype == other.dtype and self.meets(other):
            mine, theirs = distinct(self.offsets()), distinct(other.offsets())
            return numpy.intersect1d(mine, theirs, assume_unique=True)
        if (shared := self.overlap(other)) is None:
            return None
        if count_of(shared) and max(self.numel, other.numel) > EXACT_LIMIT:
            return None
        return shared.offsets() if isinstance(shared, Layout) else shared


def count_of(elements: Layout | numpy.ndarray) -> int:
    return elements.numel if isinstance(elements, Layout) else len(elements)


def distinct(positions: numpy.ndarray) -> numpy.ndarray:
    """`numpy.unique` hashes, which takes about a second for each million."""
    ordered = numpy.sort(positions, kind="stable")
    return ordered[numpy.diff(ordered, prepend=-1) != 0]


def _in_both(one: range, other: range) -> range:
    fine, coarse = sorted((one, other), key=lambda indices: indices.step)
    later = coarse[max(0, -((coarse.start - fine.start) // coarse.step)) :]
    stop = min(one.stop, other.stop)
    start = next((index for index in later[: fine.step] if index in fine), stop)
    return range(start, stop, math.lcm(one.step, other.step))


def shapes_for(
    parts: Sequence[Layout], start: int, end: int, strides: Sequence[int] = ()
) -> Iterator[Layout]:
    """Contiguous tensors over a stretch of a storage, of which the parts may be slices.

    Each has the given strides, and some of the parts'. Those with fewer axes come first.
    """
    own = sorted({step for part in parts for step in part.compact().stride} - {1, *strides})
    for count in range(_MAX_NEW_AXES + 1):
        for chosen in itertools.combinations(own[::-1], count):
            steps = sorted({1, *strides, *chosen}, reverse=True)
            pairs = list(itertools.pairwise(steps))
            if all(outer % inner == 0 for outer, inner in pairs):
                shape = -((start - end) // steps[0]), *(outer // inner for outer, inner in pairs)
                yield Layout(shape, tuple(steps), start, parts[0].dtype)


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
