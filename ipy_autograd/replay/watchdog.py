"""Stopping a replay: when it would do harm, runs out of time, or is interrupted."""

from __future__ import annotations

import contextlib
import contextvars
import signal
import threading
import time
import types
from collections.abc import Callable, Collection, Iterator
from typing import NoReturn

from ..code.source import is_ours, is_users
from ..patches import Function
from ..torchapi import internals
from .workspace import Budget

_TICK, _RETRY = 0.05, 0.005
_UNWINDING = 0.5
"""The seconds for which `finally` blocks run undisturbed after a `Stop`."""
_MOST_DEFERRALS = 100
"""An interrupt that finds our code at work so many times in a row has found it blocked in a call."""
_OUT_OF_MEMORY = "it ran out of memory"
HOST_IS_FULL = "the machine was running out of memory"


class Stop(BaseException):
    """Ends a replay. Not an `Exception`, so that the user's handlers let it through."""

    def __init__(
        self, reason: str, cause: str = "guard", obstacle: object = None, action: str = ""
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.cause = cause
        """One of guard, obstacle, memory, graph, size, bulk, passes, time and interrupt."""
        self.obstacle = obstacle
        """What the user may allow: the id of an object, or the name of a package."""
        self.action = action
        """What the run was about to do, such as "use the network"."""

    @property
    def is_for_lack_of_room(self) -> bool:
        return self.reason in (_OUT_OF_MEMORY, HOST_IS_FULL)

    @property
    def is_final(self) -> bool:
        """Whether further runs would fare no better. Another edit may need less of the device."""
        return self.cause in ("memory", "graph") and self.reason != _OUT_OF_MEMORY

    def copy(self) -> Stop:
        return Stop(self.reason, self.cause, self.obstacle, self.action)


class Watchdog:
    """Stops a replay, and keeps doing so: code that swallows the `Stop` meets it again."""

    def __init__(self, budget: Budget, doing: str, allowed: Collection[object]) -> None:
        self.budget = budget
        self.doing = doing
        self.allowed = allowed
        """What the user has asked to go ahead with: ids of objects, and names of packages."""
        self.stop: Stop | None = None
        self.diverted: list[str] = []
        """What the run would have changed outside the process, in order."""
        self.engaged = False
        """The guards are up."""
        self.before_raising: Callable[[], None] = lambda: None
        self._thread = threading.get_ident()
        self._interruptible = False
        self._first_raised: float | None = None
        self._deferrals = 0

    def applies(self) -> bool:
        """Whether the calling thread is running the replay, under its guards."""
        return self.engaged and threading.get_ident() == self._thread

    def abort(self, reason: str, cause: str) -> NoReturn:
        self._raise(Stop(reason, cause))

    def need(self, key: int) -> NoReturn:
        """Stop because the run uses bulk data that was not saved. `key` is that object's id."""
        self._raise(Stop("it uses data that was not saved", "bulk", key))

    def note_out_of_memory(self) -> None:
        """An allocation was refused, which says nothing about the code."""
        self.stop = self.stop or Stop(_OUT_OF_MEMORY, "memory")

    def refuse(self, action: str, why: str = "", obstacle: object = None) -> NoReturn:
        """Stop before an action. With an `obstacle`, the user may ask for it all the same."""
        reason = ", ".join(filter(None, (f"it would {action}", why)))
        self._raise(Stop(reason, "guard" if obstacle is None else "obstacle", obstacle, action))

    def _raise(self, stop: Stop) -> NoReturn:
        self.stop = self.stop or stop
        self._first_raised, self._deferrals = self._first_raised or time.monotonic(), 0
        self.before_raising()
        raise self.stop.copy()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Lower the guards for a moment, and hold interrupts back."""
        before = self.engaged, self._interruptible
        self.engaged = self._interruptible = False
        try:
            with internals.unobserved():
                yield
        finally:
            self.engaged, self._interruptible = before

    def check(self) -> None:
        if stop := self._due():
            self._raise(stop)

    def _due(self) -> Stop | None:
        if self.stop is None and (left := self.budget.left) is not None and left < 0:
            self.stop = Stop("it ran out of time", "time")
        return self.stop

    @contextlib.contextmanager
    def interrupts_deferred(self) -> Iterator[None]:
        """An interrupt must not land in the middle of a snapshot, a rollback, or any other step
        of ours: half of one may leave the kernel without its event loop."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def on_interrupt(number: int, frame: types.FrameType | None) -> None:
            self.stop = self.stop or Stop("you interrupted it", "interrupt")
            if self._interruptible:
                self._deferrals += 1
                if not _in_our_code(frame) or self._deferrals > _MOST_DEFERRALS:
                    self._raise(self.stop)

        install = signal.signal
        before = install(signal.SIGINT, on_interrupt)
        try:
            yield
        finally:
            install(signal.SIGINT, signal.default_int_handler if before is None else before)

    @contextlib.contextmanager
    def watched(self, shortage: Callable[[], str | None]) -> Iterator[None]:
        """Keep time in a thread, which also breaks into loops that never call torch."""
        done = threading.Event()
        on_main = threading.current_thread() is threading.main_thread()

        def watch() -> None:
            while not done.wait(_RETRY if self._deferrals else _TICK):
                elapsed = time.monotonic() - self.budget.started
                if elapsed - self.budget.shown >= 1:
                    self.budget.shown = elapsed
                    self.budget.progress(
                        f"{self.doing}, {elapsed:.0f} s so far. Interrupt the kernel to stop."
                    )
                if self.stop is None and (reason := shortage()):
                    self.stop = Stop(reason, "memory")
                raised = self._first_raised
                is_unwinding = raised is not None and time.monotonic() - raised < _UNWINDING
                if self._due() and on_main and self._interruptible and not is_unwinding:
                    _signal_main_thread()

        watcher = threading.Thread(target=watch, name="ipy_autograd", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def run(self, work: Function) -> BaseException | None:
        """Run the user's code, open to interrupts. Returns what it raised."""
        try:
            try:
                self._interruptible = True
                self.check()
                contextvars.copy_context().run(work)
            finally:
                self._interruptible = False
        except BaseException as error:
            self._interruptible = False
            if isinstance(error, KeyboardInterrupt):
                self.stop = self.stop or Stop("you interrupted it", "interrupt")
            return error
        return None


def _in_our_code(frame: types.FrameType | None) -> bool:
    """Whether a frame is ours, or has been called by ours and not by the user's."""
    while frame is not None and not is_users(frame.f_code):
        if is_ours(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


def _signal_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # which also ends a sleep
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        signal.raise_signal(signal.SIGINT)
