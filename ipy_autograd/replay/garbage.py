"""Keeps the finalizers of a replay's objects, and those of older garbage, from running unguarded."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import itertools
import types
import weakref
from collections.abc import Iterator

from ..code.source import is_users

_FROZEN_BY_PYTHON = 2000
"""Python 3.12 starts with a few hundred frozen objects. More than that are the user's doing."""
_WRITABLE_FILES = {io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper}


class Heap:
    """The objects that existed before the first replay of one request."""

    def __init__(self) -> None:
        everything = gc.get_objects()
        kinds = list(map(type, everything))  # there may be millions, so each is read only once
        wanted = {*_WRITABLE_FILES, types.FunctionType, *filter(_has_users_finalizer, set(kinds))}
        found = list(itertools.compress(everything, map(wanted.__contains__, kinds)))
        self.open_files = [value for value in found if type(value) in _WRITABLE_FILES]
        """Every file object of the process. Writes to these raise no audit event."""
        self.functions = [value for value in found if type(value) is types.FunctionType]
        self._older = {id(value) for value in found if type(value) is not types.FunctionType}
        # Unfreezing would undo a `gc.freeze()` of the user's.
        self._may_freeze = gc.get_freeze_count() < _FROZEN_BY_PYTHON

    def set_aside(self) -> None:
        """Inside `kept_apart`, let collections skip all that has been made so far."""
        if self._may_freeze:
            gc.freeze()

    @contextlib.contextmanager
    def kept_apart(self) -> Iterator[None]:
        """Older garbage is not finalized inside the block, and the block's is not finalized after it."""
        registry = vars(weakref.finalize)["_registry"]
        finalizers, callbacks = set(registry), gc.callbacks[:]
        gc.callbacks.clear()  # those of JAX or a profiler would be taken for calls of the replay
        if self._may_freeze:
            gc.freeze()
        try:
            yield
        finally:
            gc.callbacks[:] = callbacks
            # Another thread, such as a variable inspector, may still hold what the replay made.
            for finalizer in registry.keys() - finalizers:
                finalizer.detach()
            survivors = gc.get_objects()
            kinds = set(filter(_has_users_finalizer, set(map(type, survivors))))
            if kinds:
                for value in survivors:
                    if type(value) in kinds and id(value) not in self._older:
                        _disarm(value)
            if self._may_freeze:
                gc.unfreeze()


@contextlib.contextmanager
def collection(is_on: bool) -> Iterator[None]:
    """Our own work allocates much, and would start full collections that find nothing."""
    was_on = gc.isenabled()
    (gc.enable if is_on else gc.disable)()
    try:
        yield
    finally:
        (gc.enable if was_on else gc.disable)()


def _has_users_finalizer(kind: type) -> bool:
    found = (vars(base)["__del__"] for base in kind.__mro__ if "__del__" in vars(base))
    finalizer = next(found, None)
    return type(finalizer) is types.FunctionType and is_users(finalizer.__code__)


def _disarm(value: object) -> None:
    """Leak the object on purpose. A reference from Python would be dropped at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
