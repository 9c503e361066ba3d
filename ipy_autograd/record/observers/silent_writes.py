"""Faults that torch lets pass: saved tensors that change unnoticed, and overlapping operands."""

from __future__ import annotations

from dataclasses import dataclass

import numpy
import torch

from ...torchapi import graphs, internals, ops
from ...torchapi.calls import Args, Call, Kwargs, tensors_in
from ...torchapi.internals import Node
from ...torchapi.layout import Layout, differing, sample
from ..evidence.records import Event, StorageRecord, TensorRecord, Write
from ..observer import BackwardPass, Observer, PendingWrite

SAMPLE = 1 << 14
"""A write of up to this many elements is compared exactly; a larger one by a sample."""


@dataclass
class SilentWrite:
    """A saved tensor that backward read after it had changed."""

    memory: StorageRecord
    layout: Layout
    write: Write
    saved: Event | None
    op: str
    needed: Event
    sequence_nr: int | None = None
    count: int = 1


@dataclass
class OverlapTrial:
    """What an op that reads its own target should give."""

    written: torch.Tensor
    expected: torch.Tensor
    source: TensorRecord


@dataclass
class SilentOverlap:
    """A line that read memory which it was writing, and that torch let run."""

    memory: StorageRecord
    write: Write
    source: TensorRecord
    wrong: int = 0
    count: int = 0


class SilentWriteObserver(Observer):
    """Samples what an unversioned write replaces, and looks for its effect at backward."""

    latest = -1
    """The clock of the latest write that no node will notice."""
    _overlap: tuple[PendingWrite, OverlapTrial] | None = None

    def before_write(self, call: Call, write: PendingWrite, args: Args, kwargs: Kwargs) -> None:
        if call.name == "data=":
            write.values = self.replaces_values(write.tensor, args[1])
            write.cause = "" if write.values is None else "assigned"
        elif call.name not in ops.METADATA_WRITES:
            written = write.tensor if write.part is None else write.part
            write.cause, write.values = self.before(call, write.memory, write.target, written)
            if len(args) > 1 and write.tensor is args[0]:
                trial = self.try_overlap(call, written, args, kwargs)
                self._overlap = (write, trial) if trial else None

    def after_write(self, pending: PendingWrite, write: Write) -> None:
        if write.cause:
            self.latest = write.event.clock
        if self._overlap is not None and self._overlap[0] is pending:
            self.judge_overlap(self._overlap[1], pending.memory, write)
            self._overlap = None

    def before(
        self, call: Call, memory: StorageRecord, record: TensorRecord, written: torch.Tensor
    ) -> tuple[str, torch.Tensor | None]:
        """If a coming write may go unnoticed: why, and a sample of what it replaces."""
        cause = call.cause or ("data" if record.own_counter else "hooks" if memory.packs else "")
        if not cause and not written.requires_grad:
            root = record.lineage()[0]
            unexplained = root.event is None and not memory.born
            if unexplained and internals.sharers(memory.storage()) > len(memory.records):
                cause = "alias"  # perhaps `.data`, taken before the recording
        if not cause or written.is_quantized:
            return "", None
        return cause, sample(written, SAMPLE)

    def replaces_values(self, tensor: torch.Tensor, new: torch.Tensor) -> torch.Tensor | None:
        """A flag that stays on the device until a node turns out to have saved the tensor."""
        if not internals.is_tensor(new) or internals.storage_of(new) is None:
            return None
        if (tensor.shape, tensor.dtype, tensor.device) != (new.shape, new.dtype, new.device):
            return None  # a move or a cast, which backward would refuse loudly
        return differing(sample(tensor, SAMPLE), sample(new, SAMPLE)).any()

    def check_graph(self, backward: BackwardPass) -> None:
        """Has anything that the nodes will read changed?"""
        wanted, needed = backward.wanted, backward.event
        if self.latest >= 0:
            for node, event in backward.nodes.items():
                if self.latest <= (event.clock if event else -1):
                    continue
                for saved in internals.saved_by(node, event is None or event.hooked):
                    if (
                        saved.tensor is None
                        or saved.problem
                        or not graphs.is_read(node, saved.slot, wanted)
                    ):
                        continue
                    if write := self.find_write(saved.tensor, event, node):
                        self.report(saved.tensor, write, event, graphs.op_name(node), needed, node)

    def find_write(
        self, saved: torch.Tensor, event: Event | None, node: Node | None
    ) -> Write | None:
        """The first write after `event` whose effect on `saved` is still there."""
        memory = self.ledger.find(saved)
        if memory is None:
            return None
        layout, earlier = Layout.of(saved), list[Layout]()
        for write in memory.writes:
            if event and (write.event.clock <= event.clock or _inside(write, event, node)):
                continue
            if write.only is not None:
                if (
                    write.only == internals.identity(saved)
                    and write.values is not None
                    and write.values
                ):
                    return write
            elif write.values is not None and _still_shows(write, memory, layout, earlier):
                return write
            if write.hidden:
                break
            earlier.append(write.layout)
        return None

    def report(
        self,
        saved: torch.Tensor,
        write: Write,
        event: Event | None,
        op: str,
        needed: Event,
        node: Node | None,
    ) -> None:
        memory = self.ledger.find(saved)
        assert memory is not None
        key = write.event.key[:1], event and event.key, tuple(saved.shape)
        if known := self.ledger.incidents.get(key):
            known.count += 1
        else:
            number = None if node is None else internals.sequence_nr(node)
            op = (event and event.op) or op
            incident = SilentWrite(memory, Layout.of(saved), write, event, op, needed, number)
            self.ledger.add_incident(key, incident)

    def try_overlap(
        self, call: Call, written: torch.Tensor, args: Args, kwargs: dict[str, object]
    ) -> OverlapTrial | None:
        """If an op reads memory that it writes, work out its result from copies."""
        memory = self.ledger.find(written)
        assign = call.name == "__setitem__"
        operands = args[2:] if assign else args[1:]
        source = next((t for t in tensors_in(operands) if self.ledger.find(t) is memory), None)
        if source is None or memory is None or (assign and written is args[0]):
            return None
        target, read = Layout.of(written), Layout.of(source)
        shared = None if target == read else target.shared_with(read)
        if shared is None or not len(shared) or target.overlaps_itself():
            return None
        copies = [a.detach().clone() if internals.is_tensor(a) else a for a in operands]
        expected = written.detach().clone()
        if "generator" in kwargs or call.name.startswith(("bernoulli", "normal")):
            return None  # running it twice would move the random state
        try:
            with torch.no_grad():
                getattr(expected, "copy_" if assign else call.name)(*copies, **kwargs)
        except (AttributeError, RuntimeError, TypeError):
            return None  # not a method, or a call that is about to fail for the user too
        return OverlapTrial(written, expected, self.ledger.record(memory, source))

    def judge_overlap(self, trial: OverlapTrial, memory: StorageRecord, write: Write) -> None:
        wrong = bool(differing(trial.expected, trial.written.detach()).any())
        key = SilentOverlap, write.event.key[:1]
        known = self.ledger.incidents.get(key)
        if known is None or (wrong and not known.wrong):
            known = SilentOverlap(memory, write, trial.source, count=known.count if known else 0)
            self.ledger.add_incident(key, known)
        known.count += 1
        known.wrong += wrong


def _inside(write: Write, event: Event, node: Node | None) -> bool:
    """A custom Function's node is made before its forward runs, but saves only when that ends."""
    if node is None or not internals.custom_function(node):
        return False
    same_call = write.event.key[1:][-len(event.key) :] == event.key
    return same_call and write.event.sequence_nr == event.sequence_nr


def _still_shows(write: Write, memory: StorageRecord, saved: Layout, earlier: list[Layout]) -> bool:
    assert write.values is not None
    storage, layout = memory.storage(), write.layout
    if storage is None or layout in earlier or not layout.fits(storage):
        return False
    shared = layout.shared_with(saved)
    if shared is not None and not len(shared):
        return False
    exact = write.values.numel() == layout.numel
    changed = differing(write.values, sample(layout.on(storage), layout.numel if exact else SAMPLE))
    if not exact or shared is None:
        return bool(changed.any()) and not earlier
    positions = layout.offsets()[changed.cpu().numpy()]
    positions = positions[numpy.isin(positions, shared)]
    for other in earlier:  # an earlier write knows better what these elements held when saved
        if (covered := other.offsets()) is None:
            return False
        positions = positions[~numpy.isin(positions, covered)]
    return bool(len(positions))
