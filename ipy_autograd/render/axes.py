"""The memory map of a large tensor: one bar for each axis, with the indices that a tensor takes.

All the bars of an axis are cut into the same pieces. However few indices a piece has, it is wide
enough to see, so two tensors colour the same spot only where they take the same index.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..report import MemoryMap, Region

WIDTH = 216
_LEAST = 4
"""The width of the narrowest piece, in pixels."""
_FIRST_STEPS = 6
"""Of a long range with a step, this many indices are drawn, and the last one."""


class Bar(NamedTuple):
    """One axis of one tensor. Each stretch is a left edge and a width."""

    name: str
    text: str
    taken: list[tuple[float, float]]
    partly: list[tuple[float, float]]
    """Stretches in which the tensor takes only some indices."""
    shared: list[tuple[float, float]]
    is_apart: bool
    """The two tensors have no index in common along this axis."""


def range_text(indices: range) -> str:
    if len(indices) == 1:
        return str(indices.start)
    return f"{indices.start}:{indices.stop}" + (f":{indices.step}" if indices.step > 1 else "")


def slice_text(ranges: Iterable[range]) -> str:
    """As in "[0, 3:20, 0:8:2]"."""
    return f"[{', '.join(map(range_text, ranges)) or '...'}]"


def ranges_of(triples: Iterable[Sequence[int]]) -> list[range]:
    return [range(*triple) for triple in triples]


def _within(indices: range, piece: range) -> range:
    """The indices that lie in a piece without a step."""
    skipped = max(0, -((indices.start - piece.start) // indices.step))
    return range(
        indices.start + skipped * indices.step, min(indices.stop, piece.stop), indices.step
    )


def _meet(one: range, other: range) -> bool:
    fine, coarse = sorted((one, other), key=lambda indices: indices.step)
    return any(index in fine for index in _within(coarse, fine)[: fine.step])


def apart(memory: MemoryMap) -> list[int]:
    """The axes along which two tensors have no index in common."""
    if len(memory.regions) != 2:
        return []
    first, second = (ranges_of(region.ranges) for region in memory.regions)
    return [axis for axis, meets in enumerate(map(_meet, first, second)) if not meets]


def _pieces(size: int, ranges: Sequence[range]) -> dict[range, tuple[float, float]]:
    """The pieces of an axis, each with its left edge and its width."""
    cuts = {0, size}
    for indices in ranges:
        cuts |= {indices[0], indices[-1] + 1}
        if indices.step > 1:
            drawn = indices if size * _LEAST <= WIDTH else (*indices[:_FIRST_STEPS], indices[-1])
            cuts |= {index + side for index in drawn for side in (0, 1)}
    pieces = list(itertools.starmap(range, itertools.pairwise(sorted(cuts))))
    least = 0 if size * _LEAST <= WIDTH else min(_LEAST, WIDTH / len(pieces))
    widths = [least + (WIDTH - least * len(pieces)) * len(piece) / size for piece in pieces]
    edges = [round(edge, 1) for edge in itertools.accumulate(widths, initial=0.0)]
    return {
        piece: (left, round(right - left, 1))
        for piece, (left, right) in zip(pieces, itertools.pairwise(edges), strict=True)
    }


def bars(memory: MemoryMap, region: Region) -> list[Bar]:
    own, shared, split = ranges_of(region.ranges), ranges_of(memory.shared_ranges), apart(memory)
    every = [ranges_of(other.ranges) for other in memory.regions] + ([shared] if shared else [])
    found = []
    for axis, size in enumerate(memory.shape):
        text = f"all {size}" if len(own[axis]) == size else f"{range_text(own[axis])} of {size}"
        if region.is_bound and len(own[axis]) > 1:
            text = f"within {range_text(own[axis])}"
        bar = Bar(f"dim {axis}", text, [], [], [], axis in split)
        for piece, stretch in _pieces(size, [ranges[axis] for ranges in every]).items():
            count = len(_within(own[axis], piece))
            if count == len(piece) and not region.is_bound:
                bar.taken.append(stretch)
            elif count:
                bar.partly.append(stretch)
            if shared and len(_within(shared[axis], piece)) == len(piece):
                bar.shared.append(stretch)
        found.append(bar)
    return found
