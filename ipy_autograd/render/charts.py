"""The plots, as SVG and as text: a run's history, the sizes by layer, and a probe's dependences."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..report import Dependence, LayerSizes, Report, Sample
from .words import clip, printable, width

_BARS = "▁▂▃▄▅▆▇█"
_TEXT_ROWS, _TEXT_BAR = 30, 14
_WIDEST, _TALLEST = 500, 450
"""In pixels. A panel in a window of 700 has room for a little more than this width."""
_LAYER_SERIES = ("gradient norm", "update / weight")


class Picture(NamedTuple):
    """An SVG image, the sentences that go with it, and what to call it where it cannot be seen."""

    svg: str
    caption: str
    description: str

    @property
    def address(self) -> str:
        from .markup import in_base64

        on_white = str(self.svg).replace("<svg ", '<svg style="background:#fff" ', 1)
        return f"data:image/svg+xml;base64,{in_base64(on_white)}"


class LogScale:
    """From the power of ten below the least size to the one above the greatest."""

    def __init__(self, values: Iterable[float | None]) -> None:
        powers = [math.log10(abs(value)) for value in values if value] or [0.0]
        self.low = math.floor(min(powers))
        self.high = max(math.ceil(max(powers)), self.low + 1)

    def share(self, value: float) -> float:
        return (math.log10(abs(value)) - self.low) / (self.high - self.low) if value else 0.0

    def ticks(self, most: int) -> list[tuple[float, str]]:
        step = math.ceil((self.high - self.low) / (most - 1))
        return [
            (
                (power - self.low) / (self.high - self.low),
                f"{10.0**power:g}" if -3 < power < 4 else f"1e{power}",
            )
            for power in range(self.low, self.high + 1, step)
        ]


class LinearScale:
    """For values with a sign. It takes in zero, and ends at round numbers."""

    def __init__(self, values: Iterable[float | None]) -> None:
        known = [0.0, *(value for value in values if value is not None)]
        unit = 10.0 ** max(math.floor(math.log10(max(map(abs, known)) or 1)), -300)
        self.unit, self.low, self.high = (
            unit,
            math.floor(min(known) / unit),
            math.ceil(max(known) / unit),
        )

    def share(self, value: float) -> float:
        return (value / self.unit - self.low) / (self.high - self.low or 1)

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """The two ends, and zero if there is room between them."""
        middle = [0] if most > 2 and 0.15 < self.share(0) < 0.85 else []
        ticks = (count * self.unit for count in (self.low, *middle, self.high))
        return [(self.share(tick), f"{tick:g}") for tick in ticks]


class Series(NamedTuple):
    """The values of one plot."""

    name: str
    scale: LogScale | LinearScale
    values: list[float | None]


def _svg(name: str, *args: object) -> str:
    from .markup import macros  # the text forms need no templates

    return getattr(macros("charts.svg"), name)(*args)


def _history_series(samples: Sequence[Sample]) -> list[Series]:
    losses, norms = [one.loss for one in samples], [one.gradient for one in samples]
    is_signed = any(loss is not None and loss < 0 for loss in losses)
    return [
        Series("loss", (LinearScale if is_signed else LogScale)(losses), losses),
        Series("gradient norm", LogScale(norms), norms),
    ]


def _scales(series: Sequence[Series]) -> str:
    is_log = all(isinstance(one.scale, LogScale) for one in series)
    return "on a log scale" if is_log else "with the gradient norm on a log scale"


def history(samples: Sequence[Sample]) -> Picture:
    series = _history_series(samples)
    title = f"The loss and the norm of the gradients at each backward pass, {_scales(series)}."
    is_crossed = any(None in one.values for one in series)
    caption = title + (" A cross is a value that is not finite." if is_crossed else "")
    return Picture(
        _svg("history", series, [s.step for s in samples], title, _WIDEST), caption, title
    )


def history_lines(samples: Sequence[Sample]) -> list[str]:
    shown = samples[-24:]
    series, passes = _history_series(shown), f"{shown[0].step:,} to {shown[-1].step:,}"
    lines = [f"Backward passes {passes} of this line, {_scales(series)}:"]
    for name, scale, values in series:
        bars = "".join("✗" if v is None else _BARS[round(7 * scale.share(v))] for v in values)
        finite = [value for value in values if value is not None]
        ends = " to ".join(f"{value:.2g}" for value in (*finite[:1], *finite[1:][-1:]))
        lines.append(f"  {name:<13} {bars}  {ends}".rstrip())
    return lines


def _layer_series(layers: Sequence[LayerSizes]) -> list[Series]:
    columns = [one.gradient for one in layers], [one.update for one in layers]
    return [
        Series(name, LogScale(values), values)
        for name, values in zip(_LAYER_SERIES, columns, strict=True)
        if any(value is not None for value in values)
    ]


def _names(layers: Sequence[LayerSizes], columns: int) -> list[str]:
    """Where names are too long, the parts that all of them have go first, and then their starts."""
    paths = [printable(one.name).split(".") for one in layers]
    names = [".".join(path) for path in paths]
    if max(map(width, names)) > columns and len(set(names)) > 1:
        common = set(paths[0]).intersection(*paths)
        for index, path in enumerate(paths):
            runs = itertools.groupby(path, lambda part: part in common and not part.isdigit())
            names[index] = "".join("…" if is_common else ".".join(run) for is_common, run in runs)
    return [_clipped(name, columns) for name in names]


def _clipped(name: str, columns: int) -> str:
    """It keeps its end, and the number of its block."""
    tail = clip(name[::-1], columns)[::-1]
    number = re.search(r"\[\d+\]|\b\d+\b", name)
    if number is None or number.start() > len(name) - len(tail) or tail == name:
        return tail
    return f"…{number[0]}{clip(name[::-1], columns - len(number[0]) - 1)[::-1]}"


def by_layer(layers: Sequence[LayerSizes]) -> Picture:
    row = min(15, max(_TALLEST / len(layers), 1.5))
    stride, series = math.ceil(15 / row), _layer_series(layers)
    title = "Sizes by layer, on a log scale."
    caption = title + " A cross is zero." * any(0 in values for *_, values in series)
    caption += f" One layer in {stride} is named." * (stride > 1)
    svg = _svg("layers", series, _names(layers, 26), row, stride, title, _WIDEST)
    return Picture(svg, caption, title)


def layer_lines(layers: Sequence[LayerSizes]) -> list[str]:
    """In a deep model, a row stands for several layers, from the least of them to the greatest."""
    size, series = math.ceil(len(layers) / _TEXT_ROWS), _layer_series(layers)
    rows = [
        [
            "layer" if size == 1 else f"{size} layers from",
            *(f"{name} (log scale)" for name, *_ in series),
        ]
    ]
    names = _names(layers, 28)
    for start in range(0, len(layers), size):
        rows.append([names[start]])
        for _, scale, values in series:
            known = [value for value in values[start : start + size] if value is not None]
            least, most = (
                round(_TEXT_BAR * scale.share(pick(known, default=0))) for pick in (min, max)
            )
            ends = dict.fromkeys(f"{pick(known):.2g}" for pick in (min, max) if known)
            rows[-1].append(
                f"{'█' * least + '░' * (most - least):<{_TEXT_BAR}} {' to '.join(ends) or '?'}"
            )
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(c + " " * (n - width(c)) for c, n in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]


def _rule(picture: Dependence) -> str:
    return "off the diagonal" if picture.axis == "sample" else "to the right of the diagonal"


def _left_out(picture: Dependence) -> str:
    if picture.length <= len(picture.outputs):
        return ""
    return f"Only {len(picture.outputs)} of the {picture.length:,} outputs are drawn."


def dependence(picture: Dependence) -> Picture:
    def shade(size: float) -> float:
        return round(max(0.2, 0.9 + math.log10(size) / 4), 2) if size else 0.0

    title = f"Which input {picture.axis}s each output depends on."
    caption = f"{title} The cells {_rule(picture)} must be empty."
    caption += " A slash marks one that is empty, and a cross marks a leak."
    caption = f"{caption} {_left_out(picture)}".strip()
    return Picture(_svg("dependence", picture, shade, title, _WIDEST), caption, title)


def dependence_lines(picture: Dependence) -> list[str]:
    size = len(str(max(picture.inputs))) + 1
    head = f"input {picture.axis}"
    lines = [head + "".join(f"{given:>{size}}" for given in picture.inputs)]
    for output, row in zip(picture.outputs, picture.sizes, strict=True):
        marks = (
            "·✗"[bool(value)] if picture.must_be_empty(output, given) else " ■"[bool(value)]
            for given, value in zip(picture.inputs, row, strict=True)
        )
        lines.append(
            f"{f'output {output}':<{len(head)}}" + "".join(f"{mark:>{size}}" for mark in marks)
        )
    legend = "■ depends on it; · must not, and does not; ✗ must not, but does"
    return [*lines, legend, *filter(None, [_left_out(picture)])]


def of_report(report: Report) -> list[Picture]:
    """The pictures that belong to the whole report."""
    return [
        *map(dependence, report.dependences),
        *([by_layer(report.layers)] if report.layers else []),
    ]
