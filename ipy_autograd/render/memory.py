"""The memory map: its caption, and an SVG for each tensor, of cells or of axes."""

from __future__ import annotations

import math

from ..report import MemoryMap, Region
from . import axes
from .dot import STYLES
from .markup import macros
from .words import counted, joined


def _blocks(runs: tuple[tuple[int, int], ...], columns: int, size: int) -> str:
    """Path data for the rectangles that some runs of cells make."""
    parts = []
    for start, stop in runs:
        while start < stop:
            row, column = divmod(start, columns)
            count = min(stop - start, columns - column)
            parts.append(f"M{column * size} {row * size}h{count * size}v{size}h{-count * size}z")
            start += count
    return "".join(parts)


def shared_runs(memory: MemoryMap) -> tuple[tuple[int, int], ...]:
    """The cells to cross. A report of an earlier release does not list them."""
    if memory.crossed is not None:
        return memory.crossed
    if len(memory.regions) != 2 or memory.scale > 1:
        return ()
    first, second = (region.runs for region in memory.regions)
    pairs = ((max(a, c), min(b, d)) for a, b in first for c, d in second)
    return tuple(pair for pair in pairs if pair[0] < pair[1])


def _sharers(memory: MemoryMap) -> str:
    return "both tensors" if len(memory.regions) == 2 else "several indices"


def caption(memory: MemoryMap) -> str:
    sentences = _about_axes(memory) if memory.shape else _about_cells(memory)
    for region in memory.regions:
        if region.is_bound:
            marks = "dots" if memory.shape else "pale cells"
            sentences.append(f"The {marks} show only the bounds of “{region.title}”.")
    if memory.shared is None and any(region.is_bound for region in memory.regions):
        sentences.append("Whether the two have an element in common is not known.")
    return " ".join((*sentences, memory.note)).strip()


def _about_cells(memory: MemoryMap) -> list[str]:
    unit = "one element" if memory.scale == 1 else f"{memory.scale:,} elements"
    part = f"first {memory.cells:,} of the {memory.total:,} elements" if memory.total else "memory"
    user = f" behind `{memory.name}`" if memory.name else ""
    sentences = [f"The {part}{user}, with {unit} in each cell."]
    if memory.scale > 1:
        sentences.append("A cell is coloured if any of them is used.")
    if memory.row and memory.row != (length := memory.columns * memory.scale):
        sentences.append(
            f"A line here has {length:,} elements, and a row of the tensor has {memory.row:,}."
        )
    if shared_runs(memory):
        verb = "is" if memory.scale == 1 else "has an element that is"
        sentences.append(f"A crossed cell {verb} used by {_sharers(memory)}.")
    return sentences


def _about_axes(memory: MemoryMap) -> list[str]:
    user = f" behind `{memory.name}`" if memory.name else ""
    sentences = [f"The memory{user} as a tensor of shape {list(memory.shape)}, axis by axis."]
    drawn = [region for region in memory.regions if not region.is_bound]
    if any(bar.partly for region in drawn for bar in axes.bars(memory, region)):
        sentences.append("Dots continue a step.")
    if memory.shared:
        used = f"{counted(memory.shared, 'element')} {'is' if memory.shared == 1 else 'are'} used"
        where = axes.slice_text(axes.ranges_of(memory.shared_ranges))
        marked = f": `{where}`, which is underlined" if memory.shared_ranges else ""
        sentences.append(f"{used} by {_sharers(memory)}{marked}.")
    elif split := axes.apart(memory):
        sentences.append(f"They lie apart along {joined([f'dim {n}' for n in split])}.")
    return sentences


def to_svg(memory: MemoryMap, region: Region) -> str:
    """The SVG holds only numbers and our own words."""
    style = region.role if region.role in STYLES else "guilty"
    templates, colour = macros("memory.svg"), STYLES[style].outline
    if memory.shape:
        return templates.axes(axes.bars(memory, region), axes.WIDTH, style, colour)
    size = 16 if memory.columns <= 24 else 8 if memory.columns > 36 else 12
    width, height = memory.columns * size, math.ceil(memory.cells / memory.columns) * size
    grid = "".join(f"M{x} 0v{height}" for x in range(0, width + 1, size))
    grid += "".join(f"M0 {y}h{width}" for y in range(0, height + 1, size))
    cross = f"l{size - 4} {size - 4}m0 {4 - size}l{4 - size} {size - 4}"
    crosses = "".join(
        f"M{cell % memory.columns * size + 2} {cell // memory.columns * size + 2}{cross}"
        for start, stop in shared_runs(memory)
        for cell in range(start, stop)
    )
    blocks = _blocks(region.runs, memory.columns, size)
    return templates.cells(width, height, style, colour, blocks, region.is_bound, grid, crosses)
