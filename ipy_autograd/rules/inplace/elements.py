"""The elements that tensors share, by their indices and in words."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from ...render.axes import slice_text
from ...render.words import counted
from ...torchapi.layout import Layout, Ranges, count_of, distinct

Elements = Layout | numpy.ndarray
"""Some elements of a storage: those that a layout covers, or their positions."""


class Indices(NamedTuple):
    """The smallest slice of a tensor that holds some of its elements."""

    ranges: Ranges
    is_exact: bool
    """The slice holds no others."""


def indices_in(tensor: Layout, elements: Elements) -> Indices | None:
    """The tensor must cover the elements. None if they make no slice, and are too many to list."""
    if isinstance(elements, Layout):
        if (ranges := tensor.ranges_of(elements)) is not None:
            return Indices(_rounded(ranges, tensor.shape), True)
        if (listed := elements.compact().offsets()) is None:
            return None
        elements = distinct(listed)
    if tensor.is_nested() and not tensor.is_expanded():
        index, count = tensor.index_of(elements), len(elements)
    elif (offsets := tensor.offsets()) is not None:
        is_among = numpy.isin(offsets, elements).reshape(tuple(tensor.shape))
        index, count = list(numpy.nonzero(is_among)), int(is_among.sum())
    else:
        return None
    ranges = tuple(
        range(axis.min(), axis.max() + 1, numpy.gcd.reduce(axis - axis.min()) or 1)
        for axis in index
    )
    return Indices(_rounded(ranges, tensor.shape), math.prod(map(len, ranges)) == count)


def _rounded(ranges: Ranges, shape: Sequence[int]) -> Ranges:
    """With the stops that people write: `0:36:3`, and not `0:34:3`."""
    return tuple(
        range(one.start, min(one[-1] + one.step, size), one.step)
        for one, size in zip(ranges, shape, strict=True)
    )


def repeated_in(tensor: Layout) -> Elements | None:
    """What a tensor shows at several indices, or None if that cannot be worked out."""
    if tensor.is_expanded() and tensor.compact().is_nested():
        return tensor.compact()
    if (offsets := tensor.offsets()) is None:
        return None
    ordered = numpy.sort(offsets, kind="stable")
    return distinct(ordered[1:][numpy.diff(ordered) == 0])


def overlap_text(target: Layout, operand: Layout) -> str:
    shared = target.overlap(operand)
    if shared is None or not (count := count_of(shared)):
        return ""
    mine, theirs = indices_in(target, shared), indices_in(operand, shared)
    if mine is None or theirs is None:
        return f"The target and the operand share {counted(count, 'element')} in memory."
    both = f"Target{slice_text(mine.ranges)} and operand{slice_text(theirs.ranges)}"
    if not (mine.is_exact and theirs.is_exact):
        return f"{both} share {counted(count, 'element')} in memory."
    what = "element" if count == 1 else f"{count:,} elements"
    order = f", in another order: {example}" if (example := reordering(target, operand)) else ""
    return f"{both} are the same {what} in memory{order}."


def reordering(target: Layout, operand: Layout) -> str:
    """If two tensors have the same elements in another order, one example of it."""
    is_alike = tuple(target.shape) == tuple(operand.shape) and target.compact() == operand.compact()
    if is_alike and operand.is_nested() and not operand.is_expanded():
        for axis in reversed(range(len(target.shape))):
            index = _index(target, axis, min(target.shape[axis] - 1, 1))
            other = list(map(int, operand.index_of(target.position_of(index))))
            if other != index:
                return f"target{index} is operand{other}"
    return ""


def repetition_text(target: Layout) -> str:
    compact = target.compact()
    if compact.is_nested():
        places = compact.numel
    elif (offsets := compact.offsets()) is not None:
        places = len(distinct(offsets))
    else:
        return ""
    if places == target.numel:
        return ""
    twins = _twins(target)
    example = f": target{twins[0]} is target{twins[1]}" if twins else ""
    return f"The target's {target.numel:,} elements have only {counted(places, 'place')} in memory{example}."


def _twins(tensor: Layout) -> tuple[list[int], list[int]] | None:
    """Two indices of one element, if there are some that differ along one or two axes."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
    for axis in axes:
        if not tensor.stride[axis]:
            return _index(tensor, axis, 0), _index(tensor, axis, 1)
    for outer, inner in itertools.combinations(axes, 2):
        meeting = math.lcm(tensor.stride[outer], tensor.stride[inner])
        down, across = meeting // tensor.stride[outer], meeting // tensor.stride[inner]
        if down < tensor.shape[outer] and across < tensor.shape[inner]:
            return _index(tensor, inner, across), _index(tensor, outer, down)
    return None


def _index(tensor: Layout, axis: int, at: int) -> list[int]:
    """The index that is zero on every other axis."""
    return [at if other == axis else 0 for other in range(len(tensor.shape))]
