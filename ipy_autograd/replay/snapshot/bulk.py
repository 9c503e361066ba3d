"""Bulk data, such as a replay buffer or a data set, which a replay usually does not touch.

Saving it would cost more than the replay. So the first attempt puts a tripwire in its place, which
hands out single items. If the replay touches it in another way, the attempt is rolled back and
repeated with that object saved in full. The guarantee is the same either way: only the cost depends
on these limits.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy
import torch

from ..watchdog import Watchdog

MAX_ITEMS = 64
MAX_ARRAY_BYTES = 16 << 20
_CONTAINERS = (list, dict, collections.deque, collections.defaultdict, collections.OrderedDict)
_CHEAP_OR_NEEDED = (str, bytes, int, float, type(None), torch.nn.Parameter, torch.nn.Module)
_DATA_SOURCES = (torch.utils.data.Dataset, torch.utils.data.DataLoader)


def is_bulk(value: Any, in_step: bool) -> bool:
    """Whether to put off saving a value. A step starts from its batch, so it needs no data loader."""
    kind = type(value)
    if kind in _CONTAINERS:
        if len(value) <= MAX_ITEMS:
            return False
        first = next(iter(value))
        if issubclass(kind, dict) and not issubclass(type(first), torch.nn.Parameter):
            first = value[first]
        return not issubclass(type(first), _CHEAP_OR_NEEDED)
    if kind is numpy.ndarray:
        return value.nbytes > MAX_ARRAY_BYTES
    return in_step and issubclass(kind, _DATA_SOURCES)


class ArrayReader:
    """Lets a replay index a large array without saving it. The replay gets copies of the parts.

    A write to such a copy does no harm, but it makes the replay differ from the real run.
    `was_written` then says that the attempt must be repeated with the array saved.
    """

    def __init__(
        self, array: numpy.ndarray, watchdog: Watchdog, stop: Callable[[], object]
    ) -> None:
        self._array, self._watchdog, self._stop = array, watchdog, stop
        self._parts: list[tuple[numpy.ndarray, numpy.ndarray]] = []
        self._bytes = 0

    def members(self) -> dict[str, object]:
        """What a tripwire can answer without stopping."""
        array = self._array
        facts = {name: getattr(array, name) for name in ("shape", "dtype", "ndim", "size")}
        return facts | {"__len__": staticmethod(array.__len__), "__getitem__": self._read}

    def _read(self, index: Any) -> object:
        part = self._array[index]
        is_view = isinstance(part, numpy.ndarray) and numpy.may_share_memory(part, self._array)
        if not (is_view and self._watchdog.applies()):
            return part
        self._bytes += part.nbytes
        if self._bytes > self._array.nbytes // 4:
            self._stop()  # saving it whole costs little more
        copy = part.copy(order="K")
        copy.flags.writeable = part.flags.writeable
        self._parts.append((part, copy))
        return copy

    def was_written(self) -> bool:
        return any(part.tobytes() != copy.tobytes() for part, copy in self._parts)


class ItemReader:
    """Lets a replay index and extend a long container. Each item is saved when it is first taken."""

    def __init__(
        self, container: Any, watchdog: Watchdog, save: Callable[[list[object]], None]
    ) -> None:
        """`save` notes the container itself, and all that some of its items lead to."""
        self._container, self._watchdog, self._save = container, watchdog, save

    def members(self) -> dict[str, object]:
        """What a tripwire can answer without stopping."""
        names = ("__getitem__", "__setitem__", "append")
        methods = (name for name in names if hasattr(self._container, name))
        found = {name: staticmethod(functools.partial(self._call, name)) for name in methods}
        return {**found, "__len__": staticmethod(self._container.__len__)}

    def _call(self, name: str, *args: object) -> object:
        if not self._watchdog.applies():
            return getattr(self._container, name)(*args)
        self._save([])
        result = getattr(self._container, name)(*args)
        self._save(result if name == "__getitem__" and type(args[0]) is slice else [result])
        return result


def has_items(value: object) -> bool:
    return type(value) in _CONTAINERS and type(value) is not collections.defaultdict


def can_be_read_in_parts(value: object) -> TypeGuard[numpy.ndarray]:
    """The elements of an object array or a structured array can be written to themselves."""
    return type(value) is numpy.ndarray and value.dtype.kind not in "OV"
