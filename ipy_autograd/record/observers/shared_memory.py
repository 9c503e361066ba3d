"""Writes from outside torch: numpy changing memory that a node has saved.

No torch function runs for these, so the memory is compared after each line of the user's code,
and only while a node that used it is waiting for its backward pass.
"""

from __future__ import annotations

import ctypes
import types
import weakref
from collections.abc import Callable

import torch
from torch.nn import Parameter

from ...patches import Patches
from ...torchapi import internals, ops
from ...torchapi.calls import Args, Call
from ...torchapi.layout import Layout, differing, sample
from ..evidence.ledger import Ledger, Mode
from ..evidence.records import Event, StorageRecord, TensorRecord, Write
from ..observer import BackwardPass, Observer, Observers, Op, PendingWrite
from ..weak import WeakValues
from .silent_writes import SAMPLE, SilentWriteObserver

LINE_BUDGET = 1 << 20
"""Bytes compared after each line. Memory beyond it is compared once, at backward."""


class WatchedMemory:
    """A stretch of shared memory with a copy of what it held. It lives as long as its events."""

    def __init__(self, memory: StorageRecord, tensor: torch.Tensor, by_line: bool) -> None:
        self.memory = memory
        size = tensor.element_size()
        layout = Layout.of(tensor)
        self._start = tensor.untyped_storage().data_ptr()
        self.length = (layout.end - layout.offset) * size
        self.by_line = by_line
        if by_line:
            self.layout = Layout((self.length // size,), (1,), layout.offset, layout.dtype)
            self._window = (ctypes.c_char * self.length).from_address(tensor.data_ptr())
            self.bytes = self._window.raw
        else:
            self.layout, self.values = layout, sample(tensor, SAMPLE)

    def _storage(self) -> torch.UntypedStorage | None:
        """None once the memory has been freed or moved."""
        storage = self.memory.storage()
        return storage if storage is not None and storage.data_ptr() == self._start else None

    def has_changed(self) -> bool:
        """For memory that is compared after each line."""
        return self._storage() is not None and self._window.raw != self.bytes

    def replaced(self, thorough: bool) -> torch.Tensor | None:
        """What the memory held, if it has changed since the last look."""
        if (storage := self._storage()) is None:
            return None
        if self.by_line:
            before, self.bytes = self.bytes, self._window.raw
            if before == self.bytes:
                return None
            with internals.unobserved():
                return torch.frombuffer(bytearray(before), dtype=self.layout.dtype)
        if not thorough:
            return None
        values, self.values = self.values, sample(self.layout.on(storage), SAMPLE)
        return values if differing(values, self.values).any() else None


class SharedMemoryObserver(Observer):
    """Watches memory that numpy shares while a node may need it."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self.silent = others.get(SilentWriteObserver)
        self._watches: WeakValues[object, WatchedMemory] = WeakValues()
        self._by_line: WeakValues[int, WatchedMemory] = WeakValues()
        self._exports: list[tuple[weakref.ref[object], WatchedMemory]] = []

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        patches.callback(self.ledger.lines.remove, self._poll)
        if self._by_line:  # from an earlier cell
            self.ledger.lines.add(self._poll)

    def on_light(self) -> None:
        """A change that is made while nobody looks must not be blamed on a later line."""
        self._watches.clear()
        self._by_line.clear()

    def after_tracked_op(self, op: Op) -> None:
        for tensor in op.inputs:
            if not tensor.requires_grad or type(tensor) is Parameter:
                self.watch(tensor, op.event)

    def after_routine_op(self, call: Call, args: Args, result: torch.Tensor, event: Event) -> None:
        for value in args:
            if type(value) is Parameter:
                self.watch(value, event)

    def watch(self, tensor: torch.Tensor, event: Event) -> None:
        """A node has just used this tensor."""
        try:
            if tensor.untyped_storage().resizable():  # torch owns it alone
                return
        except RuntimeError:
            return
        if watch := self._watch(tensor, event.clock):
            event.watches += (watch,)

    def after_write(self, pending: PendingWrite, write: Write) -> None:
        """Torch's own write must not be found later, and taken for one of numpy's."""
        if self._watches:
            for watch in self._watches.values():
                if watch.memory is pending.memory:
                    watch.replaced(thorough=True)

    def on_escape(self, name: str, tensor: torch.Tensor, result: object) -> None:
        """Numpy has just got hold of a tensor that a node may have saved already."""
        if name in ops.EXPORTS and (watch := self._watch(tensor, self.ledger.timeline.clock)):
            self._exports = [*self._exports[-7:], (weakref.ref(result), watch)]

    def _watch(self, tensor: torch.Tensor, clock: int) -> WatchedMemory | None:
        memory = self.ledger.memory(tensor)
        if memory is None or not tensor.is_cpu or tensor.is_quantized or not tensor.numel():
            return None
        layout = Layout.of(tensor)
        key = id(memory), layout.offset, layout.end
        watch = self._watches.get(key)
        if watch is None and len(self._watches) < 64:
            used = sum([other.length for other in self._by_line.values()])
            fits = used + (layout.end - layout.offset) * tensor.element_size() <= LINE_BUDGET
            watch = self._watches[key] = WatchedMemory(
                memory, tensor, fits and self.ledger.lines.add(self._poll)
            )
            if watch.by_line:
                self._by_line[id(watch)] = watch
        elif watch is not None and not watch.by_line:
            self._compare(watch, None, clock - 1)  # an earlier change must not count as a later one
        return watch

    def before_backward(self, backward: BackwardPass) -> None:
        for watch in self._watches.values():
            self._compare(watch, None)
        self.silent.check_graph(backward)

    def after_backward(self, backward: BackwardPass) -> None:
        if backward.results is not None and not backward.retains:
            self._exports = []
            if self._watches:
                for event in backward.nodes.values():
                    if event is not None and event.watches:
                        event.watches = ()

    def _compare(
        self,
        watch: WatchedMemory,
        ran: tuple[types.FrameType, int] | None,
        clock: int | None = None,
    ) -> None:
        """`ran` is the frame, and the instruction, whose line has just run."""
        values = watch.replaced(thorough=ran is None)
        if values is None:
            return
        event = self.ledger.timeline.now(ran and ran[0], "numpy")
        event.exact = False
        if ran and event.stack:
            code, _, loop = event.stack[0]
            event.stack = ((code, ran[1], loop), *event.stack[1:])
        event.clock = event.clock if clock is None else clock
        write = Write(event, None, None, TensorRecord(None, watch.layout), "numpy", values)
        self.silent.latest = event.clock
        self.ledger.add_write(watch.memory, write)

    def _poll(self, frame: types.FrameType, lasti: int, is_new_line: bool) -> None:
        watches = self._by_line.values()
        for watch in filter(WatchedMemory.has_changed, watches):
            self._compare(watch, (frame, lasti))
        if self._exports:
            self._exports = [(a, w) for a, w in self._exports if a() is not None or not w.by_line]
        if not watches or self.ledger.mode is Mode.LIGHT:
            self.ledger.lines.remove(self._poll)
