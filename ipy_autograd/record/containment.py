"""The one way in which the recorder's own code runs inside the user's program."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from typing import TypeVar, cast

from ..errors import apology, is_bug, is_device_failure, strict
from ..torchapi.internals import dispatch_modes, is_jit_tracing, unobserved, untraced

T = TypeVar("T")
COMPILED_CODE = "Ops inside torch.compile were not seen."
STEP_IN_BACKWARD = "Gradients that an optimizer used up inside the backward pass were not tested."
_NO_CONTEXT = contextlib.nullcontext()
_FORGETS_TO_RESUME = sys.version_info[:2] == (3, 11)
"""There `sys.call_tracing` only permits tracing, which starts again when it is next resumed."""
if sys.version_info >= (3, 11):
    _thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    _suspend_tracing, _resume_tracing = (
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{verb}Tracing", ctypes.pythonapi))
        for verb in ("Enter", "Leave")
    )


class Containment:
    """Runs our own work where no mode or tracer sees them. A bug ends the recording, not the program."""

    fatal = False
    """A bug raises."""

    def __init__(self) -> None:
        self.active = self.failed = False
        self.unseen: dict[str, None] = {}
        """What the recording missed, in words."""

    def run(self, work: Callable[..., T], *args: object) -> T | None:
        if not self.active:
            return None
        try:
            with unobserved():
                if not (dispatch_modes() or is_jit_tracing()):
                    return work(*args)
                with untraced():
                    return work(*args)
        except Exception as bug:
            self.give_up(bug)
            if is_device_failure(bug):  # the user's own, which their next wait may not raise again
                raise
            return None

    def clean_up(self, work: Callable[..., object], *args: object) -> None:
        """Like `run`, for work that is due even after a bug."""
        try:
            hidden = untraced() if dispatch_modes() else _NO_CONTEXT
            with unobserved(), hidden:
                work(*args)
        except Exception as bug:
            self.give_up(bug)

    def give_up(self, bug: Exception) -> None:
        if self.fatal or (strict() and is_bug(bug)):
            raise bug
        if not self.failed:
            self.unseen[f"{apology(bug)} The rest ran unrecorded."] = None
        self.active, self.failed = False, True


class ReplayContainment(Containment):
    """In a replay a bug raises, because the run must not go on unguarded.

    The guard's profile function would also be called for each call that our own steps make, which
    costs ten times what the steps do, so Python's tracing is suspended while they run.
    """

    fatal = True

    def run(self, work: Callable[..., T], *args: object) -> T | None:
        return without_tracing(super().run, work, *args)


def without_tracing(work: Callable[..., T], *args: object) -> T:
    """Call something that Python's trace and profile functions need not see."""
    if sys.version_info < (3, 11):
        return work(*args)
    thread = _thread_state()
    try:
        _suspend_tracing(thread)  # Python raises no interrupt between `try` and this call
        return work(*args)
    finally:
        _resume_tracing(thread)


def with_tracing(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """Inside `without_tracing`, call something that they must see."""
    call = functools.partial(function, *args, **kwargs)
    return cast(T, sys.call_tracing(*((_resumed, (call,)) if _FORGETS_TO_RESUME else (call, ()))))


def _resumed(call: Callable[[], T]) -> T:
    thread = _thread_state()
    try:
        _suspend_tracing(thread)
    finally:
        _resume_tracing(thread)
    return call()
