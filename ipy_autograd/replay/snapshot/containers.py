"""The contents of many containers, noted so that the few which have changed are found quickly.

Each module of a model has a dozen tables, and a replay changes hardly any. So they are compared in
batches, by loops that run in C.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import restoring
from .undo import UndoLog

PLAIN_CONTAINERS = {dict, collections.OrderedDict, list, set}
_BATCH = 128


class Noted(NamedTuple):
    """A container, its built-in class, what it held, and the variable that leads to it."""

    value: Any
    base: Any
    items: Any
    root: str


class _Table:
    """The containers of one built-in class."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.items: list[Any] = []
        self.roots: list[str] = []


class Containers:
    """Notes dicts, lists, deques and sets, and the class and the `__dict__` of other objects."""

    def __init__(self) -> None:
        self._tables: dict[type, _Table] = collections.defaultdict(_Table)
        self._empty, self._objects = _Table(), _Table()
        self._classes: list[type] = []

    def note(self, value: object, base: Any, root: str) -> Any:
        """Returns its contents, as a dict or a list."""
        items = dict(base.items(value)) if issubclass(base, dict) else list(base.__iter__(value))
        table = self._tables[base]
        table.values.append(value)
        table.items.append(items)
        table.roots.append(root)
        return items

    def note_empty(self, values: list[Any], root: str) -> None:
        """Their classes must be among `PLAIN_CONTAINERS`."""
        self._empty.values += values
        self._empty.roots += [root] * len(values)

    def note_object(self, value: object, own: object, root: str) -> None:
        self._objects.values.append(value)
        self._objects.items.append(own)
        self._objects.roots.append(root)
        self._classes.append(type(value))

    def changed(self) -> Iterator[Noted]:
        empty = self._empty
        for at in itertools.compress(itertools.count(), empty.values):
            value = empty.values[at]
            yield Noted(value, type(value), {} if isinstance(value, dict) else [], empty.roots[at])
        for base, table in self._tables.items():
            for start in range(0, len(table.values), _BATCH):
                batch = slice(start, start + _BATCH)
                values, items = table.values[batch], table.items[batch]
                if not _are_unchanged(base, values, items):
                    for value, held, root in zip(values, items, table.roots[batch], strict=True):
                        if not _are_unchanged(base, [value], [held]):
                            yield Noted(value, base, held, root)

    def restore(self, undo: UndoLog) -> None:
        for value, base, items, root in list(self.changed()):
            if issubclass(base, dict):
                undo.attempt(root, restoring.put_dict, value, items)
            else:
                undo.attempt(root, restoring.put_sequence, value, base, items)
        table = self._objects
        own = map(object.__getattribute__, table.values, itertools.repeat("__dict__"))
        classes = map(type, table.values)
        if not (
            restoring.are_same(own, table.items) and restoring.are_same(classes, self._classes)
        ):
            for root, *noted in zip(
                table.roots, table.values, self._classes, table.items, strict=True
            ):
                undo.attempt(root, restoring.put_identity, *noted)


def _are_unchanged(base: Any, values: list[Any], items: list[Any]) -> bool:
    if not all(map(operator.eq, map(base.__len__, values), map(len, items))):
        return False
    flat = itertools.chain.from_iterable
    if not restoring.are_same(flat(map(base.__iter__, values)), flat(items)):
        return False
    return not issubclass(base, dict) or restoring.are_same(
        flat(map(base.values, values)), flat(map(dict.values, items))
    )
