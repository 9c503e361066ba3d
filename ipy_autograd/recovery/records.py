"""What a loop keeps beside its training state: counters, logs, buffers and its own random generators."""

from __future__ import annotations

import argparse
import collections
import functools
import itertools
import operator
import random
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch

from ..code.source import is_users_class
from ..objects import attributes, is_opaque, is_training_state
from ..torchapi import internals

_COUNTS = (int, float, bool)
_TABLES = (dict, argparse.Namespace, types.SimpleNamespace)
_PLAIN_DICTS = (dict, collections.defaultdict, collections.OrderedDict)
_DEPTH, _WIDTH = 2, 32
_MOST_EACH, _MOST_IN_ALL = 1 << 17, 1 << 21
"""How many items or elements are copied. Of a list that is too long, only the length is kept."""


class _Record(NamedTuple):
    """One thing that can be put back. Both functions are given the object, while that is alive."""

    holder: Callable[[], Any]
    has_changed: Callable[[Any], object]
    put_back: Callable[[Any], object]


class _Entries:
    """A dictionary goes back key by key, so that entries from after the run stay."""

    def __init__(self, table: dict[Any, Any]) -> None:
        self.table, self._kept = table, dict(table)
        self.changed: list[Any] | None = None
        """The keys that the run has changed, once it has ended."""

    def changed_now(self) -> list[Any]:
        table, kept = self.table, self._kept
        return [key for key in kept | table if kept.get(key, self) is not table.get(key, self)]

    def restore(self) -> None:
        for key in self.changed_now() if self.changed is None else self.changed:
            if key in self._kept:
                self.table[key] = self._kept[key]
            else:
                self.table.pop(key, None)


class Records:
    """Notes what some values hold now."""

    def __init__(self) -> None:
        self._records: list[_Record] = []
        self._entries: list[_Entries] = []
        self._seen: set[int] = set()
        self._room = _MOST_IN_ALL

    @property
    def owners(self) -> Iterator[object]:
        yield from (record.holder() for record in self._records)
        yield from (entries.table for entries in self._entries)

    def restore(self) -> None:
        for record in self._changed():
            record.put_back(record.holder())
        for entries in self._entries:
            entries.restore()

    def forget_unchanged(self) -> None:
        """Call it when the run has ended, so that what the user changes later stays."""
        self._records = self._changed()
        for entries in self._entries:
            entries.changed = entries.changed_now()
        self._entries = [entries for entries in self._entries if entries.changed]

    def _changed(self) -> list[_Record]:
        held = ((record, record.holder()) for record in self._records)
        return [record for record, value in held if value is not None and record.has_changed(value)]

    def note(self, value: Any, depth: int = _DEPTH) -> None:
        if is_opaque(value) or is_training_state(value) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        kind = type(value)
        if kind in (list, set, collections.deque):
            self._note_items(value)
        elif kind is numpy.ndarray:
            self._note_array(value)
        elif internals.is_tensor(value):
            self._note_tensor(value)
        elif kind is numpy.random.Generator:
            state = value.bit_generator.state
            self._add(value, _always, lambda now: setattr(now.bit_generator, "state", state))
        elif kind is numpy.random.RandomState:
            self._add(value, _always, operator.methodcaller("set_state", value.get_state()))
        elif kind is random.Random:
            self._add(value, _always, operator.methodcaller("setstate", value.getstate()))
        elif issubclass(kind, _TABLES) or is_users_class(kind):
            if kind in _PLAIN_DICTS and "__builtins__" not in value and self._takes(len(value)):
                self._entries.append(_Entries(value))
            self.note_fields(value, depth)

    def note_fields(self, value: object, depth: int = _DEPTH) -> None:
        fields = list(itertools.islice(_fields(value).items(), 8 * _WIDTH))
        for key, item in fields:
            if type(item) in _COUNTS:
                self._note_count(value, key, item)
        others = (item for _, item in fields if type(item) not in _COUNTS)
        for item in itertools.islice(others, _WIDTH if depth else 0):
            self.note(item, depth - 1)

    def _add(self, value: object, *actions: Callable[[Any], object]) -> None:
        self._records.append(_Record(held_weakly(value), *actions))

    def _takes(self, size: int) -> bool:
        fits = size <= min(_MOST_EACH, self._room)
        self._room -= size * fits
        return fits

    def _note_count(self, owner: object, key: Any, count: object) -> None:
        put: Any = dict.__setitem__ if isinstance(owner, dict) else object.__setattr__
        self._add(
            owner, lambda now: _fields(now).get(key) is not count, lambda now: put(now, key, count)
        )

    def _note_items(self, items: Any) -> None:
        length = len(items)
        if self._takes(length):
            kept = list(items)
            self._add(items, functools.partial(_differs, kept), functools.partial(_refill, kept))
        elif type(items) is list:
            surplus = slice(length, None)
            self._add(items, lambda now: len(now) > length, lambda now: now.__delitem__(surplus))

    def _note_array(self, array: Any) -> None:
        if array.dtype.kind in "biuf" and array.flags.writeable and self._takes(array.size):
            kept = array.copy()
            self._add(
                array,
                lambda now: now.shape == kept.shape and now.tobytes() != kept.tobytes(),
                lambda now: numpy.copyto(now, kept),
            )

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        """It is held strongly, because a replay cannot stand in for one that is referred to weakly."""
        is_plain = type(tensor) is torch.Tensor and internals.is_dense(tensor)
        version = internals.version(tensor) if is_plain and tensor.is_contiguous() else None
        if version is not None and self._takes(tensor.numel()):
            kept = tensor.clone()
            self._records.append(
                _Record(
                    lambda: tensor,
                    lambda now: internals.version(now) != version and now.shape == kept.shape,
                    lambda now: now.detach().copy_(kept),
                )
            )


def held_weakly(value: object) -> Any:
    """If it can be. The user's own trainer holds the model, which must stay free to die."""
    return weakref.ref(value) if hasattr(value, "__weakref__") else lambda: value


def _fields(value: Any) -> dict[Any, object]:
    """The items of a dictionary, or the attributes of an object, those in slots among them."""
    if isinstance(value, dict):
        return value
    tables = (vars(base) for base in type(value).__mro__ if "__slots__" in vars(base))
    slots = (n for table in tables for n in table if type(table[n]) is types.MemberDescriptorType)
    return {name: getattr(value, name, None) for name in slots} | dict(attributes(value))


def _always(value: object) -> bool:
    return True


def _differs(kept: list[object], items: Any) -> bool:
    return len(items) != len(kept) or not all(map(operator.is_, items, kept))


def _refill(kept: list[object], items: Any) -> None:
    items.clear()
    (items.update if type(items) is set else items.extend)(kept)
