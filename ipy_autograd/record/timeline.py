"""Captures where the program is, cheaply, and numbers the events of a recording."""

from __future__ import annotations

import inspect
import threading
import types
from collections.abc import Collection
from typing import Any

from ..code.source import Role, Sources, loop_values, role_of
from ..objects import locals_of, may_read_locals
from ..torchapi import internals
from .records import Event, QuickEvent, RecordingToken, WriteInterval
from .weak import WeakValues

_NOISE, _MODULE_CALL, _ROOT, _LIBRARY, _USER = range(5)
_ROOTS = {"run_code": "interactiveshell.py", "run_from_here": "running.py"}
_Place = tuple[tuple[types.CodeType, int, tuple[()]], tuple[str, ...]]
"""An instruction as a step of a stack, which events share, and the variables of its loops."""


def is_runner(code: types.CodeType) -> bool:
    """Whether some code is what runs a cell, in IPython or in a replay."""
    return code.co_name in _ROOTS and code.co_filename.endswith(_ROOTS[code.co_name])


class Timeline:
    """Makes the events of one recording."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.token = RecordingToken()
        self.clock = 0
        self.passes = 0
        self.backward: Event | None = None
        """The start of the latest backward pass."""
        self.outermost: Event | None = None
        """The start of the running pass that the recorded thread is waiting for."""
        self.thread = threading.get_ident()
        self.light_passes: dict[tuple[object, ...], Event] = {}
        """By its stack, the latest pass from each place that freed its graph unobserved."""
        self._cell_runner: types.CodeType | None = None
        self.roots: Collection[int] = ()
        """The ids of the code that was running when the recording began. Stacks end there."""
        self._interval: WriteInterval | None = None
        self._intervals: WeakValues[int, WriteInterval] = WeakValues()
        self._codes: dict[int, tuple[int, dict[int, _Place], types.CodeType]] = {}

    def now(self, frame: types.FrameType | None, op: str = "") -> Event:
        event = Event()
        steps: list[Any] = []
        entry = module = None
        codes, roots, has_user = self._codes, self.roots, False
        while frame is not None:
            code = frame.f_code
            role, places, _ = codes.get(key := id(code)) or self._learn(code)
            if role == _NOISE:
                if not steps:
                    entry = code
            elif role == _MODULE_CALL:
                entry = entry if steps else code
                if module is None:
                    running = frame.f_locals["self"]
                    module = id(running), type(running)
            elif role == _ROOT:
                break
            else:
                lasti, has_user = frame.f_lasti, has_user or role == _USER
                if (place := places.get(lasti)) is None:
                    names = self._loop_names(code, lasti) if role == _USER else ()
                    place = places[lasti] = (code, lasti, ()), names
                step, names = place
                if names:
                    is_function = code.co_flags & inspect.CO_OPTIMIZED
                    variables = locals_of(frame) if is_function else frame.f_locals
                    step = code, lasti, loop_values(names, variables)  # type: ignore[assignment]
                steps.append(step)
            if has_user and key in roots:
                break
            frame = frame.f_back
        if frame is None and self.outermost and threading.get_ident() != self.thread:
            steps += self.outermost.stack  # on a device's thread, the stack starts at the node
            entry, module = entry or self.outermost.entry, module or self.outermost.module
        self.clock += 1
        event.stack, event.entry, event.module = tuple(steps), entry, module
        event.op, event.clock, event.passes = op, self.clock, self.passes
        return event

    def _loop_names(self, code: types.CodeType, lasti: int) -> tuple[str, ...]:
        return self.sources.loop_names(code, lasti) if may_read_locals(code) else ()

    def quick(self, frame: types.FrameType | None, op: str = "") -> QuickEvent:
        """Like `now`, without loop counts and the running module."""
        event, last = QuickEvent(), self._cell_runner
        raw = event.raw = []
        while frame is not None and (code := frame.f_code) is not last:
            raw += code, frame.f_lasti
            frame = frame.f_back
        if frame is None and self.outermost and threading.get_ident() != self.thread:
            raw += (part for step in self.outermost.stack for part in step[:2])
        event.clock = self.clock = self.clock + 1
        event.passes, event.op = self.passes, op
        return event

    def restart(self, sources: Sources) -> None:
        """A new cell starts. Files may have changed, and the last cell's code is not needed."""
        self.sources, self._codes, self.thread = sources, {}, threading.get_ident()

    def _learn(self, code: types.CodeType) -> tuple[int, dict[int, _Place], types.CodeType]:
        role = {Role.NOISE: _NOISE, Role.LIBRARY: _LIBRARY}.get(role_of(code.co_filename), _USER)
        if code is internals.MODULE_CALL:
            role = _MODULE_CALL
        elif is_runner(code):
            role, self._cell_runner = _ROOT, code
        self._codes[id(code)] = role, {}, code
        return self._codes[id(code)]

    def adopt(self, event: Event) -> None:
        """Note that a node will hold this event."""
        if self._interval is None:
            self._interval = WriteInterval(event.clock, self.token)
            self._intervals[id(self._interval)] = self._interval
        event.interval = self._interval

    def end_interval(self) -> None:
        self._interval = None

    def live_clocks(self) -> list[int]:
        """When the nodes that are still alive were made, to the nearest write."""
        return sorted(interval.clock for interval in self._intervals.values())

    def event_of(self, node: internals.Node | None) -> Event | None:
        """When a node was made, if that was during this recording."""
        found = None if node is None else internals.anomaly_trace(node)
        if isinstance(found, Event) and found.interval and found.interval.token is self.token:
            return found
        return None
