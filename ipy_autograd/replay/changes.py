"""Tells what a run has changed between two moments of its transaction."""

from __future__ import annotations

import collections
import io
import operator
import types
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch

from ..objects import has_history, tensors_near
from ..record.lines import Listener
from ..record.observer import Observer
from ..torchapi import internals
from .randomness import RandomState
from .snapshot import restoring
from .snapshot.containers import Noted
from .snapshot.python_objects import Snapshot
from .snapshot.tensors import TensorState
from .watchdog import Watchdog

_SEQUENCES = (list, collections.deque, set)
_OTHERS = {types.CellType, type, numpy.ndarray, io.StringIO, io.BytesIO}
_NUMBERS = (int, float, bool, str, type(None))


class Change(NamedTuple):
    """Something that is no longer as it was."""

    subject: str
    """In words: the variable that leads to it, or a file."""
    is_part_of_forward: bool = False
    """Any forward pass may change it: a module's counter or statistic, or a tensor that a hook keeps."""


@dataclass
class Moment:
    """The state of a run, as far as it takes to notice a change."""

    changed: dict[int, Noted]
    """By id, the containers that differed from the snapshot."""
    contents: dict[int, Any]
    diverted: int
    written: set[int]
    random: RandomState


@dataclass(frozen=True)
class RunAccess:
    """What the observer of a trial may know of its transaction, and do to it."""

    snapshot: Snapshot
    tensors: TensorState
    watchdog: Watchdog
    lines: Callable[[Listener], bool]
    """Adds a listener to the user's lines for the rest of the run, if no debugger is in the way."""

    def now(self) -> Moment:
        with self.watchdog.released():
            changed = {id(one.value): one for one in self.snapshot.containers.changed()}
            contents = {
                id(one[0]): _contents(one[0]) for one in (*changed.values(), *self._others())
            }
            written = set(self.tensors.changed_storages())
            diverted = len(self.watchdog.diverted)
            return Moment(changed, contents, diverted, written, RandomState.capture())

    def _others(self) -> list[tuple[object, str]]:
        """The objects that can change, other than containers."""
        found = [one for one in self.snapshot.visited if type(one[0]) in _OTHERS]
        return [*found, *self.snapshot.iterators]

    def has_drawn_since(self, moment: Moment) -> bool:
        with self.watchdog.released():
            return not moment.random.equals(RandomState.capture())

    def changes_since(self, moment: Moment) -> list[Change]:
        """Binding a variable, and replacing one computed tensor by another, do not count."""
        with self.watchdog.released():
            found = [Change(what) for what in self.watchdog.diverted[moment.diverted :]]
            modules = [v for v, _ in self.snapshot.visited if issubclass(type(v), torch.nn.Module)]
            found += self._of_objects(moment, modules)
            found += self._of_tensors(moment, modules)
            return list(dict.fromkeys(found))

    def _of_objects(self, moment: Moment, modules: list[Any]) -> Iterator[Change]:
        tables = {id(table) for m in modules for table in (vars(m), vars(m).get("_buffers"))}
        changed = {id(one.value): one for one in self.snapshot.containers.changed()}
        containers = (moment.changed | changed).values()
        originals = {key: one.items for key, one in changed.items()}
        for value, root in (*((one.value, one.root) for one in containers), *self._others()):
            before, after = (
                moment.contents.get(id(value), originals.get(id(value))),
                _contents(value),
            )
            if before is None or after is None:
                continue
            if type(before) is int:
                pairs: list[tuple[Any, Any]] = [(before, after)]
            elif type(before) is dict:
                keys = before.keys() | after.keys()
                pairs = [(before.get(key), after.get(key)) for key in keys]
            elif len(before) == len(after):
                pairs = list(zip(before, after, strict=True))
            else:
                pairs = [(len(before), len(after))]
            if pairs := [pair for pair in pairs if not _is_equivalent(*pair)]:
                are_tensors = all(internals.is_tensor(new) for _, new in pairs)
                yield Change(root, are_tensors or id(value) in tables)

    def _of_tensors(self, moment: Moment, modules: list[Any]) -> Iterator[Change]:
        held = (value for m in modules for value in (*vars(m).values(), *m._buffers.values()))
        own = {id(internals.storage_of(t)) for t in filter(internals.is_tensor, held)}
        changed = set(self.tensors.changed_storages()) - moment.written
        for value, root in self.snapshot.visited if changed else ():
            if internals.is_tensor(value) and (key := id(internals.storage_of(value))) in changed:
                yield Change(root, key in own)


class TrialObserver(Observer):
    """An observer that is made for one trial, and is given access to it before it starts."""

    access: RunAccess

    def at_mark(self, part: str) -> None:
        """The code has come to a call of `syntax.MARK`."""


def _contents(value: Any) -> Any:
    """A dict or a list of what an object holds, or a number that changes with it."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict(restoring.dict_base(value).items(value))
    if base := next((base for base in _SEQUENCES if issubclass(kind, base)), None):
        return list(base.__iter__(value))
    if kind is types.CellType:
        return [] if value == types.CellType() else [value.cell_contents]
    if kind is type:
        return dict(vars(value))
    if kind is numpy.ndarray and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes())
    if kind in (io.StringIO, io.BytesIO) and not value.closed:
        return value.tell()
    is_iterator = kind.__module__ == "builtins" and hasattr(kind, "__length_hint__")
    return operator.length_hint(value) if is_iterator else None


def _is_equivalent(before: object, after: object) -> bool:
    if before is after or (type(before) is type(after) in _NUMBERS and before == after):
        return True
    if internals.is_tensor(before) and internals.is_tensor(after) and _are_equal(before, after):
        return True
    return any(map(has_history, tensors_near(after))) and (
        before is None or any(map(has_history, tensors_near(before)))
    )


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    are_alike = (one.dtype, one.device) == (other.dtype, other.device)
    return are_alike and all(map(internals.is_dense, (one, other))) and torch.equal(one, other)
