"""Stand-ins for long lists and dicts, whose items are snapshotted only as they are handed out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

LARGE = 2000
Touch = Callable[[object, Iterable[object]], None]
"""Takes the stand-in, and the keys of the items that are about to be handed out."""
_HAND_OUT_ALL = (
    "copy sort popitem values items __add__ __mul__ __rmul__ __reversed__ __or__ __ror__"
)


def stand_in(original: list[object] | dict[object, object], touch: Touch) -> object:
    """A shallow copy. The original is then out of the replay's reach, and needs no restoring."""
    base: type = type(original)

    def every_key(self: Any) -> Iterable[object]:
        return range(len(self)) if base is list else list(dict.keys(self))

    def keys_for(self: Any, key: Any) -> Iterable[object]:
        if base is dict:
            return [key] if key in self else []
        chosen = range(len(self))[key]
        return chosen if isinstance(chosen, range) else [chosen]

    def handing_out(name: str, one: bool) -> object:
        def method(self: object, *args: object, **kwargs: object) -> object:
            touch(self, keys_for(self, args[0] if args else -1) if one else every_key(self))
            return getattr(base, name)(self, *args, **kwargs)

        return method

    def iterate(self: Any) -> Iterator[object]:
        if base is dict:  # overridden all the same, or `dict(self)` would read it directly
            yield from dict.__iter__(self)
        index = 0
        while base is list and index < len(self):
            yield self[index]
            index += 1

    members = {n: handing_out(n, False) for n in _HAND_OUT_ALL.split() if hasattr(base, n)}
    names = ("__getitem__", "pop", "get", "setdefault")
    members |= {name: handing_out(name, True) for name in names if hasattr(base, name)}
    members["__iter__"] = iterate
    members["__reduce_ex__"] = lambda self, protocol: (base, (self.copy(),))
    if base is list:
        members["__radd__"] = lambda self, other: other + self.copy()
    return type(base.__name__, (base,), members)(original)
