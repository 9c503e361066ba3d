"""Makes the memory map: a small storage element by element, and a large one by its axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from ...record.evidence.records import Write
from ...report import MemoryMap, Region
from ...torchapi import ops
from ...torchapi.layout import Layout, count_of, shapes_for
from .elements import Elements, Indices, indices_in, repeated_in

_FEW_CELLS = 128
_MAX_CELLS = 512
"""Between the two, a storage is drawn as cells only if its tensors are not slices of one shape."""
_MAX_COLUMNS = 56
_MAX_ROWS = 8
_PICKING = ("index_", "scatter_", "masked_", "put_", "fill_diagonal_", "tril_", "triu_")


class Part(NamedTuple):
    """A tensor to draw."""

    role: str
    title: str
    layout: Layout
    is_bound: bool = False
    """Only some of its elements are meant, and the recording does not say which."""


def picks_elements(op: str, is_sliced: bool) -> bool:
    """Whether an op writes only where a mask or a list of indices says."""
    return not is_sliced if op == "__setitem__" else op.startswith(_PICKING) or op in ops.LOOKUPS


def written_by(write: Write) -> Part:
    is_bound = write.cause == "numpy" or picks_elements(write.event.op, write.index is not None)
    return Part("written", "written", write.layout, is_bound)


def memory_map(
    name: str | None,
    bases: Sequence[Layout],
    parts: Sequence[Part],
    note: str = "",
    is_the_fault: bool = False,
) -> MemoryMap | None:
    """Draws one or two tensors on the first of `bases` that spans them.

    Tensors that each fill the storage are drawn only if their overlap `is_the_fault`.
    """
    layouts = [part.layout for part in parts]
    if any(layout.dtype != bases[0].dtype or not layout.numel for layout in layouts):
        return None
    base = _base(bases, layouts)
    size = base.end - base.offset
    if not is_the_fault and all(layout.compact().numel == size for layout in layouts):
        return None
    shared = layouts[0].overlap(layouts[1]) if layouts[1:] else repeated_in(layouts[0])
    if not layouts[1:] and (shared is None or not count_of(shared)):
        return None
    if shared is not None and count_of(shared) and any(part.is_bound for part in parts):
        shared = None
    whole = _shape_to_slice(base, layouts)
    if size <= (_FEW_CELLS if whole else _MAX_CELLS):
        return _by_cells(name or "", base, parts, shared, note)
    return _by_axes(name or "", whole or base, parts, shared, note)


def _base(bases: Sequence[Layout], layouts: Sequence[Layout]) -> Layout:
    """If no known tensor has all the elements between the layouts' ends, a flat one does."""
    start, end = min(one.offset for one in layouts), max(one.end for one in layouts)
    for base in bases:
        is_dense = base.compact().stride in ((), (1,)) and not base.overlaps_itself()
        if is_dense and base.dtype == bases[0].dtype and base.offset <= start and end <= base.end:
            return base
    return Layout((max(end, bases[0].end),), (1,), 0, bases[0].dtype)


def _shape_to_slice(base: Layout, layouts: Sequence[Layout]) -> Layout | None:
    """The base, or a view of it, of which each layout is a slice. Attention heads split an axis."""
    strides = [step for size, step in zip(base.shape, base.stride, strict=True) if size > 1]
    views = (shapes_for(layouts, base.offset, base.end, kept) for kept in (strides, ()))
    for whole in itertools.chain([base], *views):
        fits = whole.end == base.end or len(base.shape) == 1  # a flat one may have been guessed
        if fits and all(whole.ranges_of(layout) is not None for layout in layouts):
            return whole
    return None


def _by_axes(
    name: str, whole: Layout, parts: Sequence[Part], shared: Elements | None, note: str
) -> MemoryMap | None:
    def triples(indices: Indices) -> tuple[tuple[int, int, int], ...]:
        return tuple((one.start, one.stop, one.step) for one in indices.ranges)

    regions = []
    for role, title, layout, is_bound in parts:
        if (indices := indices_in(whole, layout)) is None:
            return None
        regions.append(Region(role, title, (), triples(indices), is_bound or not indices.is_exact))
    common = indices_in(whole, shared) if shared is not None and count_of(shared) else None
    return MemoryMap(
        name,
        cells=0,
        columns=0,
        scale=1,
        regions=tuple(regions),
        note=note,
        crossed=(),
        shape=tuple(whole.shape),
        shared=None if shared is None else count_of(shared),
        shared_ranges=triples(common) if common and common.is_exact else (),
    )


def _by_cells(
    name: str, base: Layout, parts: Sequence[Part], shared: Elements | None, note: str
) -> MemoryMap:
    cells = base.end - base.offset
    row = base.shape[-1] if len(base.shape) > 1 and base.stride[-1] == 1 else 0
    columns = row if 0 < row <= _MAX_COLUMNS else _MAX_COLUMNS
    columns *= min(_MAX_COLUMNS // columns, math.ceil(cells / columns / _MAX_ROWS))

    def runs(elements: Elements) -> tuple[tuple[int, int], ...]:
        positions = elements.compact().offsets() if isinstance(elements, Layout) else elements
        covered = numpy.zeros(cells + 2, dtype=numpy.int8)
        covered[positions - base.offset + 1] = 1
        edges = numpy.flatnonzero(numpy.diff(covered)).tolist()
        return tuple(zip(edges[::2], edges[1::2], strict=True))

    return MemoryMap(
        name,
        cells,
        min(columns, cells),
        scale=1,
        regions=tuple(Region(p.role, p.title, runs(p.layout), (), p.is_bound) for p in parts),
        note=note,
        crossed=() if shared is None else runs(shared),
        row=row,
        shared=None if shared is None else count_of(shared),
    )
