"""Captures where the program is, cheaply, and numbers the events of a recording."""

from __future__ import annotations

import itertools
import threading
import types
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ...code.source import Role, Sources, Stack, loop_values, role_of
from ...objects import may_read_locals, read_locals
from ...torchapi import internals
from ..weak import WeakValues
from .records import Event, QuickEvent, RecordingToken, WriteInterval

_ROOTS = {"run_code": "interactiveshell.py", "run_from_here": "running.py"}
_Place = tuple[tuple[types.CodeType, int, tuple[()]], tuple[str, ...]]
"""An instruction as a step of a stack, which events share, and the variables of its loops."""

_Walk = tuple[Stack, types.CodeType | None, tuple[int, type] | None, bool]
"""An event's stack, entry and module, and whether the walk came to the start of the thread."""
_numbers = itertools.count()


@dataclass(slots=True, eq=False)
class _Role:
    """What the frames of one code object mean for a stack."""

    is_users: bool = False
    is_root: bool = False
    shows_loops: bool = False
    places: dict[int, _Place] = field(default_factory=dict)


_NOISE, _MODULE_CALL, _RUNNER = _Role(), _Role(), _Role()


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
        self.keeps_stacks = True
        """A run that nobody diagnoses needs only the order of its events."""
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
        self._keys = [f"<ipy_autograd {next(_numbers)}>" for _ in range(2)]
        """The names under which a frame keeps a walk, without and with a frame of the user's inside."""
        self._codes: dict[int, _Role] = {}
        self._kept: list[types.CodeType] = []
        """That code, so that no other gets one of its ids."""

    def now(self, frame: types.FrameType | None, op: str = "") -> Event:
        stack, entry, module, is_whole = self._walk(frame if self.keeps_stacks else None, False)
        if is_whole and self.outermost and threading.get_ident() != self.thread:
            stack += self.outermost.stack  # on a device's thread, the stack starts at the node
            entry, module = entry or self.outermost.entry, module or self.outermost.module
        event = Event()
        event.stack, event.entry, event.module = stack, entry, module
        event.op, event.passes = op, self.passes
        event.clock = self.clock = self.clock + 1
        return event

    def _walk(self, frame: types.FrameType | None, has_user: bool) -> _Walk:
        """What lies outside a module's call stays the same while that runs, so its frame keeps it."""
        steps: list[Any] = []
        entry, codes = None, self._codes
        while frame is not None:
            code = frame.f_code
            role = codes.get(id(code)) or self._learn(code)
            if role is _NOISE:
                if not steps:
                    entry = code
            elif role is _MODULE_CALL:
                variables, key = frame.f_locals, self._keys[has_user]
                if (outer := variables.get(key)) is None:
                    outer = variables[key] = self._walk(frame.f_back, has_user)
                running, entry = variables["self"], entry if steps else outer[1] or code
                return (*steps, *outer[0]), entry, (id(running), type(running)), outer[3]
            elif role is _RUNNER:
                break
            else:
                step, names = role.places.get(frame.f_lasti) or self._learn_place(role, frame)
                steps.append(
                    (code, step[1], read_locals(frame, loop_values, names)) if names else step
                )
                has_user = has_user or role.is_users
                if role.is_root and has_user:
                    break
            frame = frame.f_back
        return tuple(steps), entry, None, frame is None

    def _learn_place(self, role: _Role, frame: types.FrameType) -> _Place:
        code, lasti = frame.f_code, frame.f_lasti
        names = self.sources.loop_names(code, lasti) if role.shows_loops else ()
        place = role.places[lasti] = (code, lasti, ()), names
        return place

    def quick(self, frame: types.FrameType | None, op: str = "") -> QuickEvent:
        """Like `now`, without loop counts and the running module."""
        event, last = QuickEvent(), self._cell_runner
        codes = event.codes = []
        offsets = event.offsets = []
        while frame is not None and (code := frame.f_code) is not last:
            codes.append(code)
            offsets.append(frame.f_lasti)
            frame = frame.f_back
        if frame is None and self.outermost and threading.get_ident() != self.thread:
            codes += (step[0] for step in self.outermost.stack)
            offsets += (step[1] for step in self.outermost.stack)
        event.clock = self.clock = self.clock + 1
        event.passes, event.op = self.passes, op
        return event

    def begin_pass(self, event: Event, is_nested: bool) -> None:
        self.backward, event.owner, self.token.failed = event, self.token, None
        if not is_nested:
            self.outermost = event

    def restart(self, sources: Sources) -> None:
        """A new cell starts. Files may have changed, and the last cell's code is not needed."""
        self.sources, self._codes, self.thread = sources, {}, threading.get_ident()
        self._kept = []

    def _learn(self, code: types.CodeType) -> _Role:
        if code is internals.MODULE_CALL:
            role = _MODULE_CALL
        elif is_runner(code):
            role, self._cell_runner = _RUNNER, code
        elif (kind := role_of(code.co_filename)) is Role.NOISE:
            role = _NOISE
        else:
            is_users = kind is not Role.LIBRARY
            role = _Role(is_users, id(code) in self.roots, is_users and may_read_locals(code))
        self._codes[id(code)] = role
        self._kept.append(code)
        return role

    def adopt(self, event: Event) -> None:
        """Note that a node will hold this event."""
        if self._interval is None:
            self._interval = WriteInterval(event.clock, self.token)
            self._intervals[event.clock] = self._interval
        event.interval = self._interval

    def end_interval(self) -> None:
        self._interval = None

    def live_clocks(self) -> list[int]:
        """When the nodes that are still alive were made, to the nearest write."""
        return sorted(self._intervals.keys())

    def event_of(self, node: internals.Node | None) -> Event | None:
        """When a node was made, if that was during this recording."""
        found = None if node is None else internals.anomaly_trace(node)
        if isinstance(found, Event) and found.interval and found.interval.token is self.token:
            return found
        return None
