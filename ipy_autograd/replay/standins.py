"""Objects that take the place of those that a replay must not touch."""

from __future__ import annotations

from typing import Any

from .brake import Brake

_PROTOCOL = """call iter next aiter anext await enter exit aenter aexit len getitem setitem delitem
    contains""".split()  # noqa: SIM905


class Sink:
    """Accepts anything and does nothing: stands in for a logger, a writer or a connection."""

    def __init__(self, brake: Brake, what: str) -> None:
        vars(self).update(_brake=brake, _what=what)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name.startswith("fetch"):
            self.__iter__()
        return self

    def __iter__(self) -> Any:
        self._brake.pull(f"it would read from {self._what}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self

    __getitem__ = __enter__ = __call__

    def __setitem__(self, *args: Any) -> None:
        pass

    __setattr__ = __exit__ = __setitem__


def tripwire(brake: Brake, target: Any, reason: str, obstacle: int) -> Any:
    """Stops the replay at its first use. Other threads get through to the target."""

    def touch() -> Any:
        if brake.applies():
            brake.pull(reason, "obstacle", obstacle)
        return target

    def forward(name: str) -> Any:
        return lambda self, *args, **kwargs: getattr(touch(), name)(*args, **kwargs)

    members: dict[str, Any] = {
        f"__{name}__": forward(f"__{name}__")
        for name in _PROTOCOL
        if hasattr(type(target), f"__{name}__")
    }
    members["__getattr__"] = lambda self, name: getattr(touch(), name)
    members["__setattr__"] = lambda self, name, value: setattr(touch(), name, value)
    members["__class__"] = property(lambda self: type(target))
    members["__bool__"] = lambda self: True
    return type("Tripwire", (), members)()
