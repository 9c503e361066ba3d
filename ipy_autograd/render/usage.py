"""What holds a device's memory, as the rows and segments that every format shares."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

from ..report import Part, Report
from .words import clip, printable, size_text

COLOURS = {
    "weights": "#3b6fb6",
    "gradients": "#8fb3e0",
    "optimizer": "#8a63c9",
    "activations": "#e0862b",
    "tensors": "#3f9d6b",
    "other": "#8b929c",
    "reserved": "#c4c9d1",
    "others": "#5d636c",
    "free": "transparent",
}
_BAR, _TEXT_PARTS = 20, 4


class Row(NamedTuple):
    """One segment of the bar."""

    role: str
    title: str
    bytes: int
    share: float
    parts: tuple[Part, ...] = ()


def heading(report: Report) -> str:
    memory = report.device_memory
    assert memory is not None
    place = "the host" if memory.device == "cpu" else f"`{memory.device}`"
    return f"What holds the {size_text(memory.total)} of {place}"


def rows(report: Report) -> list[Row]:
    """They add up to the whole device."""
    memory = report.device_memory
    assert memory is not None
    others = (
        "other processes" if memory.device == "cpu" else "other processes, and the driver's own"
    )
    found = [
        *((one.role, one.title or one.name, one.bytes, one.parts) for one in report.holders),
        (
            "reserved",
            "reserved by torch's allocator, and not in use",
            memory.reserved - memory.allocated,
            (),
        ),
        ("others", others, memory.others, ()),
        ("free", "free", memory.total - memory.reserved - memory.others, ()),
    ]
    total = max(memory.total, 1)
    return [
        Row(role, title, size, size / total, parts)
        for role, title, size, parts in found
        if size > 0
    ]


def to_lines(report: Report, columns: int) -> list[str]:
    lines = [f"{heading(report)}:"]
    for row in rows(report):
        bar = "█" * round(row.share * _BAR) or "▏"
        lines.append(f"  {size_text(row.bytes):>10} {bar:<{_BAR}} {printable(row.title)}")
        largest = sorted(row.parts, key=lambda part: -part.bytes)[:_TEXT_PARTS]
        if largest and row.share >= 0.1:
            named = ", ".join(f"{printable(part.name)} {size_text(part.bytes)}" for part in largest)
            more = f" and {len(row.parts) - len(largest):,} more" * (len(row.parts) > len(largest))
            lines += textwrap.wrap(
                named + more,
                max(columns - 2, 40),
                initial_indent=" " * 13,
                subsequent_indent=" " * 13,
            )
    return [clip(line, columns) for line in lines]
