"""Shortens the traceback of an autograd error, and holds anomaly mode's warning back."""

from __future__ import annotations

import functools
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ..errors import contained
from ..patches import Function, Patches
from ..pruning import hide_recorder, pruned, shows_recorder
from ..render.words import counted
from ..rules import classify

_ANOMALY_WARNINGS = ("Error detected in ", "Previous calculation was induced by ")
_Held = tuple[Function, tuple[object, ...], dict[str, object]]


def _in_backward() -> bool:
    from ..torchapi import internals

    return internals.in_backward()


def _store_short(store: Function, error: BaseException, *args: object, **kwargs: object) -> object:
    """IPython 9 formats each error again for its history, and torch's files take it 0.25 s."""
    full = error.__traceback__
    with contained():
        short = pruned(full)[0] if full and classify(error) else None
        if full and short:  # IPython skips the first frame, which it takes to be its own
            first = full.tb_frame, full.tb_lasti, full.tb_lineno
            error.__traceback__ = types.TracebackType(short, *first)
    try:
        return store(error, *args, **kwargs)
    finally:
        error.__traceback__ = full


class Tracebacks(threading.local):
    """Stands between an error and IPython's display of it. Each subshell has its own errors."""

    def __init__(self, shell: InteractiveShell, in_cell: Callable[[], bool]) -> None:
        self.shell = shell
        self.error: BaseException | None = None
        """The autograd error that this cell has shown. `%%time` and `%run` may swallow it."""
        self.other_error: BaseException | None = None
        """Any other error that it has shown."""
        self._in_cell = in_cell
        self._held: list[_Held] = []
        self._folded = ""

    def install(self, patches: Patches) -> None:
        patches.wrap(self.shell, "showtraceback", self._show, lambda: True)
        patches.wrap(self.shell, "_format_exception_for_storage", _store_short, lambda: True)
        hold = functools.partial(self._hold, self._held)
        patches.wrap(warnings, "showwarning", hold, lambda: True)

    def end_cell(self) -> tuple[BaseException | None, str]:
        """Returns the error, and the anomaly warning that was folded into it."""
        self._release()
        self.other_error = None
        found, self.error, self._folded = (self.error, self._folded), None, ""
        return found

    def _hold(self, of_shell: list[_Held], show: Function, *args: object, **kwargs: object) -> None:
        """A nested backward pass warns on the device's thread, which works for the main shell."""
        with contained():
            is_anomaly = args and str(args[0]).lstrip().startswith(_ANOMALY_WARNINGS)
            if is_anomaly and self._in_cell():
                return self._held.append((show, args, kwargs))
            if is_anomaly and _in_backward():
                return of_shell.append((show, args, kwargs))
        return show(*args, **kwargs)

    def _release(self) -> None:
        while self._held:
            show, args, kwargs = self._held.pop(0)
            show(*args, **kwargs)

    def _show(
        self, show: Function, exc_tuple: Any = None, *args: object, **kwargs: object
    ) -> object:
        kind, error, full = exc_tuple or sys.exc_info()  # empty under `%tb`, which shows all
        short, hidden = None, 0
        with contained():
            if error is not None and classify(error):
                self._note_autograd_error(error)
                short, hidden = pruned(full)
            else:
                self._release()
                self.other_error = error if self._in_cell() else None
                if error is not None and shows_recorder(error):
                    hide_recorder(error)
                    exc_tuple = kind, error, error.__traceback__
        if short is None or error is None or args:
            return show(exc_tuple, *args, **kwargs)

        def with_count(emit: Function, kind: type, value: object, lines: list[str]) -> None:
            frames = counted(hidden, "frame")
            emit(kind, value, [*lines, f"({frames} of kernel and torch hidden; %tb shows all)"])

        with Patches() as temporarily:
            temporarily.wrap(self.shell, "_showtraceback", with_count, lambda: hidden > 0)
            temporarily.callback(setattr, sys, "last_traceback", full)
            temporarily.callback(setattr, error, "__traceback__", full)
            error.__traceback__ = short
            return show((kind, error, short), **{**kwargs, "tb_offset": 0})

    def _note_autograd_error(self, error: BaseException) -> None:
        self.error = error if self._in_cell() else None
        self._folded = "\n".join(str(args[0]) for _, args, _ in self._held)
        self._held.clear()
