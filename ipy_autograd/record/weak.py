"""Weak references whose callbacks run no Python code.

Python handles a signal at its next bytecode, and drops whatever a callback raises. Backward frees
many objects, so a callback in Python, as `WeakSet` and `finalize` have, would swallow interrupts.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Generic, TypeVar

K = TypeVar("K")
T = TypeVar("T")


def expiring(target: T, table: dict[K, Any], key: K) -> weakref.ref[T]:
    """While this reference is kept, the target's death takes `key` out of the table."""
    return weakref.ref(target, functools.partial(table.pop, key))


class WeakValues(Generic[K, T]):
    """A table that forgets a value when it dies."""

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[T]] = {}

    def __len__(self) -> int:
        return len(self._references)

    def __setitem__(self, key: K, value: T) -> None:
        self._references[key] = expiring(value, self._references, key)

    def get(self, key: K) -> T | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def keys(self) -> list[K]:
        return list(self._references)

    def values(self) -> list[T]:
        references = list(self._references.values())
        return [value for reference in references if (value := reference()) is not None]

    def clear(self) -> None:
        self._references.clear()
