"""The plots, as SVG and as text: a run's history, the sizes by layer, and a probe's dependences."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..report import Dependence, LayerSizes, Report, Sample
from .words import clip, printable, width

_BARS = "▁▂▃▄▅▆▇█"
_TEXT_ROWS, _TEXT_BAR = 30, 14
_TALLEST = 450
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


def _svg(name: str, *args: object) -> str:
    from .markup import macros  # the text forms need no templates

    return getattr(macros("charts.svg"), name)(*args)


def _history_series(samples: Sequence[Sample]) -> list[tuple[str, LogScale, list[float | None]]]:
    series = {
        "loss": [one.loss for one in samples],
        "gradient norm": [one.gradient for one in samples],
    }
    return [(name, LogScale(values), values) for name, values in series.items()]


def history(samples: Sequence[Sample]) -> Picture:
    title = (
        "The size of the loss and the norm of the gradients at each backward pass, on a log scale."
    )
    crossed = " A cross is a value that is not finite." * any(
        None in (s.loss, s.gradient) for s in samples
    )
    return Picture(
        _svg("history", _history_series(samples), [s.step for s in samples], title),
        title + crossed,
        title,
    )


def history_lines(samples: Sequence[Sample]) -> list[str]:
    shown = samples[-24:]
    lines = [
        f"Backward passes {shown[0].step:,} to {shown[-1].step:,} of this loss, on a log scale:"
    ]
    for name, scale, values in _history_series(shown):
        bars = "".join("✗" if v is None else _BARS[round(7 * scale.share(v))] for v in values)
        finite = [value for value in values if value is not None]
        ends = " to ".join(f"{value:.2g}" for value in (*finite[:1], *finite[1:][-1:]))
        lines.append(f"  {name:<13} {bars}  {ends}".rstrip())
    return lines


def _layer_series(layers: Sequence[LayerSizes]) -> list[tuple[str, LogScale, list[float | None]]]:
    columns = [one.gradient for one in layers], [one.update for one in layers]
    return [
        (name, LogScale(values), values)
        for name, values in zip(_LAYER_SERIES, columns, strict=True)
        if any(value is not None for value in values)
    ]


def _tail(name: str, columns: int) -> str:
    return clip(printable(name)[::-1], columns)[::-1]


def by_layer(layers: Sequence[LayerSizes]) -> Picture:
    row = min(15, max(_TALLEST / len(layers), 1.5))
    stride, series = math.ceil(15 / row), _layer_series(layers)
    title = "Sizes by layer, on a log scale."
    caption = title + " A cross is zero." * any(0 in values for *_, values in series)
    caption += f" One layer in {stride} is named." * (stride > 1)
    names = [_tail(one.name, 30) for one in layers]
    return Picture(_svg("layers", series, names, row, stride, title), caption, title)


def layer_lines(layers: Sequence[LayerSizes]) -> list[str]:
    """In a deep model, a row stands for several layers, from the least of them to the greatest."""
    size, series = math.ceil(len(layers) / _TEXT_ROWS), _layer_series(layers)
    rows = [
        [
            "layer" if size == 1 else f"{size} layers from",
            *(f"{name} (log scale)" for name, *_ in series),
        ]
    ]
    for start in range(0, len(layers), size):
        rows.append([_tail(layers[start].name, 28)])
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
    return Picture(_svg("dependence", picture, shade, title), caption, title)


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
