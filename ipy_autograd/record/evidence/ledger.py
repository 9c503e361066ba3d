"""What happened to each storage: the tensors that were made on it, and the writes."""

from __future__ import annotations

import bisect
import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...patches import nothing
from ...torchapi import internals
from ...torchapi.internals import PLAIN_TENSORS, identity, is_dense
from ...torchapi.layout import Layout, packed_parameter
from ..containment import Containment
from ..lines import LineTracer
from ..weak import expiring
from .health import Health
from .records import RECENT_WRITES, Event, QuickEvent, StorageRecord, TensorRecord, Write
from .timeline import Timeline
from .updates import Updates

_MAX_TENSORS = 4096
_MAX_DEPTH = 32
_MAX_INCIDENTS = 256


class Mode(enum.Enum):
    """How closely the recorder looks."""

    LIGHT = "notes in-place methods and tests each backward pass; the observers are off"
    FULL = "sees every torch call, and notes what a diagnosis could not find out later"
    REPLAY = "sees every torch call, and notes everything"


class Nan(enum.Enum):
    """What a backward pass means for the weights."""

    NONE = "it was finite, or a loss scaler skips its step as it should"
    HARMLESS = "it was not finite, but its update is skipped or has finite gradients"
    SPOILS = "its update will spoil the weights"


class Ledger:
    """The records of one recording, which the recorder and its observers share."""

    def __init__(
        self, timeline: Timeline, containment: Containment, mode: Mode = Mode.FULL
    ) -> None:
        self.containment = containment
        self.timeline = timeline
        self.mode = mode
        self.digests_every_op = False
        self.health = Health(self.memory, containment.unseen)
        self.lines = LineTracer(containment)
        self.incidents: dict[object, Any] = {}
        """The faults that observers have noticed, each under a key of their choice."""
        self.urgent: set[object] = set()
        """The keys of those that ruin the weights, and are explained while the run goes on."""
        self.has_gone_wrong = False
        """One of those was added during the running pass."""
        self.nan = Nan.NONE
        """For the running pass, also if a NaN of its loop has been reported before."""
        self.updates = Updates()
        self.calls = 0
        """How many torch calls were observed."""
        self.on_incident: Callable[[], None] = nothing
        self.on_training_pass: Callable[[Sequence[torch.Tensor], bool, Nan], None] = nothing
        """Hears of each outermost `backward()`, with its leaves, `has_gone_wrong` and `nan`."""
        self.flush: Callable[[], None] = nothing
        """Enters the optimizer steps that light recording has put off."""
        self.reached: dict[int, bool] = {}
        """By id, whether the latest pass added to each leaf's gradient. It is whole only if that failed."""
        self.storages: dict[int, StorageRecord] = {}

    @property
    def is_replay(self) -> bool:
        return self.mode is Mode.REPLAY

    def add_incident(self, key: object, incident: object, is_urgent: bool = False) -> None:
        if is_urgent:
            self.urgent.add(key)
            self.has_gone_wrong = True
        if is_urgent or len(self.incidents) < _MAX_INCIDENTS:
            self.incidents[key] = incident
            self.on_incident()

    def find(self, tensor: torch.Tensor) -> StorageRecord | None:
        try:
            return None if tensor.is_nested else self.storages.get(id(tensor.untyped_storage()))
        except RuntimeError:
            return None

    def memory(self, tensor: torch.Tensor) -> StorageRecord | None:
        """The record of a tensor's storage, opened on first sight."""
        if found := self.find(tensor):
            return found
        storage = internals.storage_of(tensor)
        if storage is None:
            return None
        key = id(storage)
        found = self.storages[key] = StorageRecord(expiring(storage, self.storages, key))
        return found

    def find_record(self, tensor: torch.Tensor) -> TensorRecord | None:
        memory = self.find(tensor)
        return None if memory is None else memory.records.get(identity(tensor))

    def record(self, memory: StorageRecord, tensor: torch.Tensor) -> TensorRecord:
        """A tensor's record, or a blank one if we did not see it."""
        key = identity(tensor)
        found = memory.records.get(key)
        layout = Layout.of(tensor)
        if found is None or found.layout != layout:  # the address was reused, or `t_()` was called
            found = memory.records[key] = TensorRecord(None, layout)
            if layout.offset and (packed := packed_parameter(tensor)):
                found.slot = packed.offset
        return found

    def add_record(
        self, memory: StorageRecord, tensor: torch.Tensor, event: Event, parent: TensorRecord | None
    ) -> TensorRecord:
        record = TensorRecord(event, Layout.of(tensor))
        if parent is not None:
            if parent.depth >= _MAX_DEPTH and parent.parent:  # `x = x[1:]` in a long loop
                parent = parent.parent
            record.parent, record.depth = parent, parent.depth + 1
            record.own_counter, record.slot = parent.own_counter, parent.slot
        if len(memory.records) >= _MAX_TENSORS:
            for key in list(memory.records)[1 : _MAX_TENSORS // 2]:
                del memory.records[key]
        memory.records[identity(tensor)] = record
        return record

    def add_output(self, output: torch.Tensor, inputs: list[torch.Tensor], event: Event) -> None:
        """Note what an op returned: a new tensor, or a view of one of its inputs."""
        if id(output) in map(id, inputs) or (memory := self.memory(output)) is None:
            return
        storage, are_dense = output.untyped_storage(), True
        for source in inputs:
            try:
                theirs = None if source.is_nested else source.untyped_storage()
            except RuntimeError:
                theirs = None
            if theirs is storage:
                self._add_view(memory, output, source, event)
                return
            # The values of a sparse tensor are as old as it is, though no input shows their storage.
            if theirs is None or (type(source) not in PLAIN_TENSORS and not is_dense(source)):
                are_dense = False
        if not memory.records:
            memory.born = are_dense and storage.resizable()
        record = self.add_record(memory, output, event, None)
        record.own_counter = event.op == "data"
        if output.requires_grad and event.interval is None:
            record.flagged = event  # a factory that was given `requires_grad=True`

    def _add_view(
        self, memory: StorageRecord, view: torch.Tensor, source: torch.Tensor, event: Event
    ) -> None:
        record = self.add_record(memory, view, event, self.record(memory, source))
        if event.op == "data":
            record.own_counter = True
        is_slice = event.op == "__getitem__" and internals.base_of(source) is None
        if is_slice and not torch.is_inference_mode_enabled():  # asking torch is slow
            is_restricted = not torch.is_grad_enabled() and internals.base_of(view) is not None
            restriction = internals.NO_GRAD_VIEW if is_restricted else ""
        else:
            restriction = internals.restriction(view)
        if restriction:
            record.restriction, record.version = restriction, internals.version(view)

    def describe(
        self, tensors: list[torch.Tensor]
    ) -> tuple[tuple[StorageRecord, int | None, Layout], ...]:
        found = ((self.memory(tensor), tensor) for tensor in tensors)
        return tuple((m, internals.version(t), Layout.of(t)) for m, t in found if m is not None)

    def add_write(self, memory: StorageRecord, write: Write) -> None:
        if write.event.op == "step" and isinstance(write.event, QuickEvent):  # it is entered late
            bisect.insort(memory.writes, write, key=lambda other: other.event.clock)
        else:
            memory.writes.append(write)
        memory.look = None
        self.timeline.end_interval()
        if len(memory.writes) >= memory.prune_at:
            self._prune(memory)
        elif len(memory.writes) > 3 and memory.writes[-4].values is not None:
            self._prune(memory, recent=2)  # samples are heavy

    def _prune(self, memory: StorageRecord, recent: int = RECENT_WRITES) -> None:
        """Keep the writes that can still be the first after a save or a view, and the latest."""
        clocks = self.timeline.live_clocks()
        versions = {record.version for record in memory.records.values() if record.restriction}
        kept: list[Write] = []
        latest: dict[int, tuple[Write, int]] = {}  # by parameter: the last kept, the last's clock
        for write in memory.writes[:-recent]:
            keeper, clock = latest.get(write.target.slot, (write, -1))
            index = bisect.bisect_left(clocks, clock)
            saved_between = index < len(clocks) and clocks[index] <= write.event.clock
            if keeper is write or saved_between or write.before in versions:
                kept.append(keeper := write)
            else:
                keeper.hidden += write.hidden + 1
            latest[write.target.slot] = keeper, write.event.clock
        memory.writes = kept + memory.writes[-recent:]
        memory.prune_at = max(4 * RECENT_WRITES, 2 * len(memory.writes))

    def forget_views(self) -> None:
        """Light recording would not notice that another view has taken one's place, or a new use."""
        for memory in list(self.storages.values()):
            memory.is_only_updated = False
            if len(memory.records) > 1:
                memory.records = {k: r for k, r in memory.records.items() if r.parent is None}

    def close(self) -> None:
        for memory in list(self.storages.values()):
            memory.writes.clear()
            memory.records.clear()
        self.storages.clear()
