"""Objects that take the place of those that a replay must not touch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ...code.syntax import name_set
from ...patches import Function
from ..allowlist import Callee
from ..watchdog import Watchdog

MAY_HAVE_EFFECTS = "which may have side effects"
_OPERATORS = name_set("add sub mul matmul truediv floordiv mod pow and or xor lshift rshift")
_PROTOCOL = {f"{side}{name}" for name in _OPERATORS for side in ("", "r", "i")} | name_set("""
    call iter next aiter anext await enter exit aenter aexit len getitem setitem delitem contains
    reversed bool neg abs invert lt le gt ge reduce_ex
    """)


class Sink:
    """Accepts anything and does nothing: stands in for a logger, a writer or a connection."""

    def __init__(self, watchdog: Watchdog, what: str) -> None:
        vars(self).update(_watchdog=watchdog, _what=what)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name.startswith("fetch"):
            self.__iter__()
        return self

    def __iter__(self) -> Any:
        self._watchdog.refuse(f"read from {self._what}")

    def __call__(self, *args: object, **kwargs: object) -> object:
        self._watchdog.diverted.append(self._what)
        return self

    __getitem__ = __enter__ = __call__

    def __setitem__(self, *args: object) -> None:
        pass

    __setattr__ = __exit__ = __setitem__


def call_tripwire(watchdog: Watchdog, target: object, callee: Callee) -> object:
    if callee.package in watchdog.allowed:
        return target
    stop = functools.partial(watchdog.refuse, f"call `{callee}`", MAY_HAVE_EFFECTS, callee.package)
    return tripwire(watchdog, target, stop)


def tripwire(
    watchdog: Watchdog, target: Any, stop: Callable[[], object], **harmless: object
) -> object:
    """A stand-in that calls `stop` when the replay uses it. Other threads reach the target.

    `harmless` has the members that may be used freely.
    """

    def touch() -> object:
        if watchdog.applies():
            stop()
        return target

    def forward(name: str) -> Function:
        return lambda self, *args, **kwargs: getattr(touch(), name)(*args, **kwargs)

    members: dict[str, object] = {
        f"__{name}__": forward(f"__{name}__")
        for name in _PROTOCOL
        if hasattr(type(target), f"__{name}__")
    }
    members["__getattr__"] = lambda self, name: getattr(touch(), name)
    members["__setattr__"] = lambda self, name, value: setattr(touch(), name, value)
    members["__class__"] = property(lambda self: type(target))
    members["__instancecheck__"] = lambda self, value: isinstance(value, target)
    members["__subclasscheck__"] = lambda self, kind: issubclass(kind, target)
    return type("Tripwire", (), members | harmless)()
