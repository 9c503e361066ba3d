"""One trace function for all who follow the user's code line by line."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from ..code.source import is_users
from ..patches import Function
from ..torchapi import internals
from .containment import Containment

Listener = Callable[[types.FrameType, int, bool], None]
"""Takes a frame, the instruction that it was last seen at, and whether a new line starts."""


class LineTracer:
    """Traces only the user's frames, and only while someone listens."""

    def __init__(self, containment: Containment) -> None:
        self._containment = containment
        self.listeners: list[Listener] = []
        self._is_users: dict[str, bool] = {}
        self._trace = (
            self._on_call
        )  # Python 3.11 may call it after it has dropped its own reference

    def add(self, listener: Listener) -> bool:
        """Returns False if a debugger or a coverage tool has the trace function."""
        if not self.listeners:
            if sys.gettrace() is not None or internals.in_backward():
                return False
            frame: types.FrameType | None = sys._getframe()
            while frame is not None:
                if is_users(frame.f_code):
                    frame.f_trace = self._tracer(frame)
                frame = frame.f_back
            internals.never_compile([LineTracer._on_call])
            sys.settrace(self._trace)
        if listener not in self.listeners:
            self.listeners = [*self.listeners, listener]
        return True

    def remove(self, listener: Listener) -> None:
        if self.listeners == [listener]:
            if sys.gettrace() == self._on_call:
                sys.settrace(None)
            frame: types.FrameType | None = sys._getframe()
            while frame is not None:
                if getattr(frame.f_trace, "__module__", None) == __name__:
                    frame.f_trace = None
                frame = frame.f_back
        self.listeners = [other for other in self.listeners if other != listener]

    def _on_call(self, frame: types.FrameType, event: str, arg: object) -> Any:
        if self._is_users.get(frame.f_code.co_filename) is False:
            return None
        return self._containment.run(self._enter, frame)

    def _enter(self, frame: types.FrameType) -> object:
        self._is_users[frame.f_code.co_filename] = is_users(frame.f_code)
        if not self._is_users[frame.f_code.co_filename]:
            return None
        if caller := frame.f_back:
            self._tell(caller, caller.f_lasti, False)
        return self._tracer(frame) if self.listeners else None

    def _tell(self, frame: types.FrameType, lasti: int, is_new_line: bool) -> None:
        for listener in self.listeners:
            listener(frame, lasti, is_new_line)

    def _tracer(self, frame: types.FrameType) -> Function:
        last = [frame.f_lasti]

        def on_line(frame: types.FrameType, event: str, arg: object) -> None:
            self._containment.run(self._tell, frame, last[0], event == "line")
            last[0] = frame.f_lasti

        return on_line
