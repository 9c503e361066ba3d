"""A copy of what training needs, and its way back into the live objects."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..libraries import trainers
from ..replay.randomness import RandomState
from ..torchapi import internals
from .copies import Copies, Copy
from .trainees import Trainees, are_finite, is_readable

_DATA = (torch.Tensor, dict, list, int, float, str, type(None))


class TrainingState:
    """It holds modules, schedules and the trainer weakly, so that a model can still be deleted."""

    def __init__(self, found: Trainees) -> None:
        self.copies = Copies()
        self._weight_ids = {id(one) for one in (*found.weights, *found.frozen)}
        self._weights = [(one, self._copy(one)) for one in found.weights]
        self._bystanders = [(one, self._copy(one)) for one in found.bystanders()]
        self._shadows = [(shadow, self._copy(one)) for shadow, one in found.shadows()]
        self._buffers: list[tuple[weakref.ref[Any], _Table]] = [
            (weakref.ref(module), self._saved(buffers))
            for module in found.modules
            if (buffers := found.buffers(module))
        ]
        self._attributes: list[tuple[weakref.ref[Any], _Table]] = [
            (weakref.ref(owner), self._saved(_data_of(owner)))
            for owner in (*found.optimizers, *found.helpers)
        ]
        self._generators = [(one, one.get_state()) for one in found.generators]
        self._random = RandomState.capture()
        self._progress: tuple[weakref.ref[Any], Callable[[Any], None]] | None = None
        if library := trainers.library_of(found.trainer):
            self._progress = weakref.ref(found.trainer), library.saved_progress(found.trainer)

    def _copy(self, tensor: torch.Tensor) -> Copy:
        return self.copies.add(internals.local_part(tensor))

    def _saved(self, value: Any) -> Any:
        """Plain containers anew, and a copy of each tensor that is not a weight."""
        if internals.is_tensor(value):
            is_weight = id(value) in self._weight_ids or isinstance(value, nn.Parameter)
            return value if is_weight or not is_readable(value) else self._copy(value)
        if isinstance(value, dict):
            return _Table(value, {key: self._saved(item) for key, item in value.items()})
        return _Items(map(self._saved, value)) if type(value) is list else value

    @property
    def owners(self) -> Iterator[object]:
        """The objects that `restore` changes."""
        references: list[Any] = [*self._buffers, *self._attributes, *filter(None, [self._progress])]
        yield from (owner for reference, _ in references if (owner := reference()) is not None)
        yield from (shadow.holder() for shadow, _ in self._shadows)
        yield from (one for one, _ in (*self._weights, *self._bystanders, *self._generators))

    def restore(self) -> None:
        with torch.no_grad():
            for weight, kept in self._weights:
                if _can_take(weight, values := kept.values()):
                    internals.local_part(weight).copy_(values)
            shadows: Any = ((shadow.current(), kept) for shadow, kept in self._shadows)
            for tensor, kept in (*self._bystanders, *shadows):
                if _can_take(tensor, values := kept.values()) and not are_finite([tensor]):
                    tensor.copy_(values)
            for reference, saved in self._buffers:
                if (module := reference()) is not None:
                    _put_back(vars(module)["_buffers"], saved)
            for reference, saved in self._attributes:
                if (owner := reference()) is not None:
                    _put_back(vars(owner), saved)
        if self._progress and (trainer := self._progress[0]()) is not None:
            self._progress[1](trainer)
        for generator, state in self._generators:
            generator.set_state(state)
        self._random.restore()


class _Items(list[Any]):
    """The saved form of a list."""


class _Table:
    """The saved form of a dictionary."""

    def __init__(self, original: dict[Any, Any], items: dict[Any, Any]) -> None:
        self.empty, self.items = copy.copy(original), items
        self.empty.clear()


def _data_of(owner: object) -> dict[str, object]:
    """Without what a library has patched in, and without tables of hooks."""
    own = vars(owner).items()
    return {
        name: one for name, one in own if isinstance(one, _DATA) and not name.endswith("_hooks")
    }


def _can_take(target: object, values: torch.Tensor) -> bool:
    if not (internals.is_tensor(target) and is_readable(target)):
        return False
    return internals.local_part(target).shape == values.shape


def _put_back(table: dict[Any, Any], saved: _Table) -> None:
    for key, item in saved.items.items():
        table[key] = _restored(table.get(key), item)


def _restored(current: Any, saved: Any) -> Any:
    """The current object with the saved contents if it can take them, and else a new one."""
    if isinstance(saved, Copy):
        values = saved.values()
        is_fit = _can_take(current, values) and current.dtype == values.dtype
        if not is_fit or current.requires_grad:
            return values.to(saved.device, copy=True)
        internals.local_part(current).copy_(values)
        return current
    if isinstance(saved, _Table):
        table = current if type(current) is type(saved.empty) else copy.copy(saved.empty)
        for key in [key for key in table if key not in saved.items]:
            del table[key]
        _put_back(table, saved)
        return table
    if isinstance(saved, _Items):
        items = current if type(current) is list else []
        items[:] = [
            _restored(items[at] if at < len(items) else None, one) for at, one in enumerate(saved)
        ]
        return items
    return saved
