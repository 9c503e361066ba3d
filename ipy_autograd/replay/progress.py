"""Tells when a trial has got further than the run that failed."""

from __future__ import annotations

import collections
import difflib
import functools
import inspect
import time
import types
from collections.abc import Callable
from dataclasses import dataclass, field

from ..code.source import Sources
from ..patches import Patches
from ..record.lines import LineTracer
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


class Progress:
    """Follows one run of the failing cell. An edit moves lines, but never a backward pass."""

    def __init__(
        self,
        point: FailurePoint,
        sources: Sources,
        passed: Callable[[], None],
        end: Callable[[str], object],
    ) -> None:
        self.point = point
        self.sources = sources
        self._passed, self._end = passed, end
        self._beyond_since: float | None = None
        self._measuring = point.passes is None
        self._passes = 0
        self._lines = point.lines if self._measuring else collections.Counter[Line]()

    def start(self, patches: Patches, lines: LineTracer) -> None:
        if self._measuring:
            self.point.passes = 0
        patches.wrap(*internals.ENGINE, self._backward, lambda: not internals.in_backward())
        patches.callback(lines.remove, self._on_line)
        lines.add(self._on_line)

    def _backward(self, engine: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._passes += 1
        if self._measuring:
            self.point.passes = self._passes
        elif self._passes > (self.point.passes or 0):
            self._passed()
            self._end_at_horizon()
        result = engine(*args, **kwargs)
        if self.point.in_backward and not self._measuring and self._passes == self.point.passes:
            self._passed()
        return result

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
            number = _unedited_lines(original, unit.text).get(frame.f_lineno + shift)
        if number is not None:
            line = unit.cell, unit.file, number
            self._lines[line] += 1
            before = self.point.lines[line]
            # An error in backward is passed by count, or at a line that the cell never came to.
            is_further = not before if self.point.in_backward else self._lines[line] > before
            if is_further and not self._measuring:
                self._passed()


@functools.lru_cache(8)
def _unedited_lines(old: str, new: str) -> dict[int, int]:
    """For each line that an edit left alone, the number that it had."""
    matcher = difflib.SequenceMatcher(None, old.split("\n"), new.split("\n"), autojunk=False)
    return {
        b + i + 1: a + i + 1 for a, b, size in matcher.get_matching_blocks() for i in range(size)
    }
