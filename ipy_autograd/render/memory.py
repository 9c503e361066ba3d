"""The memory map as SVG: one grid of the storage's elements for each tensor on it."""

from __future__ import annotations

import math

from markupsafe import Markup

from ..report import MemoryMap, Region
from .dot import STYLES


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
    if len(memory.regions) != 2:
        return ()
    first, second = (region.runs for region in memory.regions)
    pairs = ((max(a, c), min(b, d)) for a, b in first for c, d in second)
    return tuple(pair for pair in pairs if pair[0] < pair[1])


def caption(memory: MemoryMap) -> str:
    unit = "one element" if memory.scale == 1 else f"{memory.scale:,} elements"
    part = f"first {memory.cells:,} of the {memory.total:,} elements" if memory.total else "memory"
    user = f" behind `{memory.name}`" if memory.name else ""
    sentences = [f"The {part}{user}, with {unit} in each cell."]
    if memory.row and memory.row != memory.columns * memory.scale:
        length = memory.columns * memory.scale
        sentences.append(
            f"A line here has {length:,} elements, and a row of the tensor has {memory.row:,}."
        )
    if shared_runs(memory):
        sharers = "both tensors" if len(memory.regions) == 2 else "several indices"
        sentences.append(
            f"A crossed cell {'is' if memory.scale == 1 else 'has an element that is'} used by {sharers}."
        )
    return " ".join((*sentences, memory.note)).strip()


def to_svg(memory: MemoryMap, region: Region) -> str:
    """The SVG holds only numbers and our own words. A style sheet may replace the colours."""
    size = 16 if memory.columns <= 24 else 8 if memory.columns > 40 else 12
    rows = math.ceil(memory.cells / memory.columns)
    width, height = memory.columns * size, rows * size
    grid = "".join(f"M{x} 0v{height}" for x in range(0, width + 1, size))
    grid += "".join(f"M0 {y}h{width}" for y in range(0, height + 1, size))
    cross = f"l{size - 4} {size - 4}m0 {4 - size}l{4 - size} {size - 4}"
    crosses = "".join(
        f"M{cell % memory.columns * size + 2} {cell // memory.columns * size + 2}{cross}"
        for start, stop in shared_runs(memory)
        for cell in range(start, stop)
    )
    style = region.role if region.role in STYLES else "guilty"
    return Markup(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width + 2}" height="{height + 2}" '
        f'viewBox="-1 -1 {width + 2} {height + 2}">'
        f'<path class="ag-cells ag-{style}" fill="{STYLES[style].outline}" opacity=".55" '
        f'd="{_blocks(region.runs, memory.columns, size)}"/>'
        f'<path class="ag-grid" stroke="#d5d9e0" d="{grid}"/>'
        f'<path class="ag-cross" stroke="#1f2937" fill="none" d="{crosses}"/></svg>'
    )
