"""Light recording: notes the in-place methods of tensors, without a function mode.

A function mode sees every torch call, which makes a small model's step half as long again. Here,
only a write runs any of our code. A write that slips past, as one through `out=` or from native
code does, shows as a gap in the tensor's versions, so it is never blamed on another line.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from ...patches import Function, Patches
from ...torchapi import internals, ops, patch_points
from ...torchapi.calls import Args
from ...torchapi.internals import PLAIN_TENSORS
from ...torchapi.layout import Layout, packed_parameter
from ..evidence.ledger import Ledger
from ..evidence.records import TensorRecord, Write
from .full_writes import indexed

__tracebackhide__ = True  # for pytest
_MAX_RECORDS = 64


class _Method:
    """Takes the place of one in-place method on `torch.Tensor`.

    Looked up on the class, it gives the original. So a tensor subclass, a function mode, `pickle`
    and `torch.compile` meet the functions that they know.
    """

    def __init__(self, log: LightWrites, name: str, original: Function) -> None:
        self.log, self.original, self.bind = log, original, original.__get__
        self.__name__, self.__doc__ = name, original.__doc__  # a bound method is pickled by name

    def __get__(self, tensor: Any, owner: type | None = None) -> object:
        is_noted = self.log.is_noting and type(tensor) in PLAIN_TENSORS
        # A batch norm only counts its batches. In a deep model, those are most of the writes.
        if is_noted and sys._getframe(1).f_code is not internals.BATCH_NORM_FORWARD:
            return types.MethodType(self, tensor)
        return self.bind(tensor, owner)

    def patched_call(self, tensor: torch.Tensor, /, *args: object, **kwargs: object) -> object:
        log = self.log
        before = log.contained(internals.version, tensor) if log.is_mine() else None
        result = self.original(tensor, *args, **kwargs)
        if before is not None:
            log.contained(log.note, self.__name__, tensor, before, args)
        return result

    __call__ = patched_call


class _Data:
    """Takes the place of `Tensor.data`, whose result counts its versions apart from the tensor's."""

    def __init__(self, log: LightWrites) -> None:
        self._log, self._original = log, cast(Any, torch.Tensor).data

    def __get__(self, tensor: Any, owner: type | None = None) -> object:
        if tensor is None:
            return self._original
        data, log = self._original.__get__(tensor), self._log
        if log.is_noting and type(tensor) in PLAIN_TENSORS and log.is_mine():
            log.contained(log.note_data, data)
        return data

    def __set__(self, tensor: torch.Tensor, value: object) -> None:
        self._original.__set__(tensor, value)

    def __delete__(self, tensor: torch.Tensor) -> None:
        self._original.__delete__(tensor)


class LightWrites:
    """Enters the writes of light recording into the ledger."""

    def __init__(self, ledger: Ledger, is_mine: Callable[[], bool]) -> None:
        self.ledger, self.is_mine = ledger, is_mine
        self.contained = ledger.containment.run
        self.is_noting = False
        """While it is off, looking up a method gives the original."""
        self._is_installed = False
        self._wrappers = Patches()
        self.count = 0

    def install(self, patches: Patches) -> None:
        """The wrappers stay through the steps that are observed in full, since changing a class is slow."""
        if not self._is_installed:
            patches.callback(self._wrappers.close)
            patches.callback(setattr, self, "_is_installed", False)
            self._is_installed = True
            self._wrap()

    def _wrap(self) -> None:
        for owner, name in patch_points.inplace_methods(ops.INPLACE_OPERATORS):
            self._wrappers.set(owner, name, _Method(self, name, getattr(owner, name)))
        self._wrappers.set(*patch_points.DATA, _Data(self))

    @contextlib.contextmanager
    def unwrapped(self) -> Iterator[None]:
        """For a compiler, which reads the dictionary of the class and would find the wrappers."""
        try:
            self._wrappers.close()
            yield
        finally:
            if self._is_installed:
                self._wrap()

    def note_data(self, data: torch.Tensor) -> None:
        if memory := self.ledger.memory(data):
            if len(memory.records) > _MAX_RECORDS:
                memory.records = dict(list(memory.records.items())[-_MAX_RECORDS // 2 :])
            self.ledger.record(memory, data).own_counter = True

    def note(self, name: str, tensor: torch.Tensor, before: int, args: Args) -> None:
        after, memory = internals.version(tensor), self.ledger.memory(tensor)
        if memory is None or after == before or internals.in_transform():
            return
        base = internals.base_of(tensor)
        known = memory.records.get(internals.identity(tensor if base is None else base))
        target = TensorRecord(None, Layout.of(tensor))
        target.own_counter = bool(known and known.own_counter)
        if packed := target.layout.offset and packed_parameter(tensor):
            target.slot = packed.offset
        event = self.ledger.timeline.quick(sys._getframe(), name)
        event.in_backward = internals.in_backward()
        write = Write(event, before, after, target)
        if name == "__setitem__" and (part := indexed(tensor, args[0])) is not None:
            write.index = Layout.of(part)
        self.count += 1
        self.ledger.add_write(memory, write)
