"""Tells when a trial has got further than the run that failed."""

from __future__ import annotations

import collections
import inspect
import time
import types
from collections.abc import Callable
from dataclasses import dataclass, field

from ..code.source import Sources, unedited_lines
from ..patches import Patches
from ..record.lines import LineTracer
from ..record.observer import BackwardPass, Observer
from ..torchapi import internals

Line = tuple[int | None, str | None, int]
_FEWEST_PASSES, MOST_PASSES = 3, 40
"""How many backward passes a trial makes beyond the failure, if the loop has that many left."""
_SECONDS_BEYOND = 1.0


@dataclass
class FailurePoint:
    """How far the failing cell gets unedited. The first run that is given one fills it in."""

    in_backward: bool
    passes: int | None = None
    """How many backward passes it starts."""
    lines: collections.Counter[Line] = field(default_factory=collections.Counter)
    """How often each of the user's lines runs."""
    texts: dict[tuple[int | None, str | None], str] = field(default_factory=dict)
    horizon: int | None = None
    """The last backward pass of each trial. The first that meets a long loop settles it."""


class Progress(Observer):
    """Follows one run of the failing cell. An edit moves lines, but never a backward pass."""

    def __init__(self, passed: Callable[[], None], end: Callable[[str], object]) -> None:
        """`passed` is called when the run gets past the point of failure, and `end` when it has
        gone far enough, with what it is about to do."""
        self._passed, self._end = passed, end
        self._is_started = False
        self._beyond_since: float | None = None
        self._passes = 0

    def start(
        self, point: FailurePoint, sources: Sources, patches: Patches, lines: LineTracer
    ) -> None:
        self.point, self.sources, self._is_started = point, sources, True
        self._measuring = point.passes is None
        self._lines = point.lines if self._measuring else collections.Counter[Line]()
        if self._measuring:
            point.passes = 0
        patches.callback(lines.remove, self._on_line)
        lines.add(self._on_line)

    def before_backward(self, backward: BackwardPass) -> None:
        if not self._is_started or internals.in_backward():
            return
        self._passes += 1
        if self._measuring:
            self.point.passes = self._passes
        elif self._passes > (self.point.passes or 0):
            self._passed()
            self._end_at_horizon()

    def after_backward(self, backward: BackwardPass) -> None:
        if not self._is_started or internals.in_backward() or backward.results is None:
            return
        if self.point.in_backward and not self._measuring and self._passes == self.point.passes:
            self._passed()

    def _end_at_horizon(self) -> None:
        point, now = self.point, time.monotonic()
        self._beyond_since = self._beyond_since or now
        made = self._passes - 1 - (point.passes or 0)
        is_slow = made >= _FEWEST_PASSES and now - self._beyond_since > _SECONDS_BEYOND
        if point.horizon is None and (is_slow or made >= MOST_PASSES):
            point.horizon = self._passes - 1
        if point.horizon is not None and self._passes > point.horizon:
            self._end(f"start backward pass {self._passes}")

    def _on_line(self, frame: types.FrameType, lasti: int, is_new_line: bool) -> None:
        in_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if not is_new_line or (self.point.in_backward and in_function):
            return
        unit, shift = self.sources.locate(frame.f_code)
        number: int | None = frame.f_lineno + shift
        original = self.point.texts.setdefault((unit.cell, unit.file), unit.text)
        if original != unit.text:
            number = unedited_lines(original, unit.text).get(frame.f_lineno + shift)
        if number is not None:
            line = unit.cell, unit.file, number
            self._lines[line] += 1
            before = self.point.lines[line]
            # An error in backward is passed by count, or at a line that the cell never came to.
            is_further = not before if self.point.in_backward else self._lines[line] > before
            if is_further and not self._measuring:
                self._passed()
