"""Saved-tensor hooks, which switch the version check off, and checkpointing, which uses them."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...patches import Function, Patches
from ...torchapi import internals, patch_points
from ...torchapi.calls import Args, Call, tensors_in
from ..evidence.ledger import Ledger, Mode
from ..evidence.records import Event, StorageRecord
from ..observer import BackwardPass, Observer, Observers, Op
from .silent_writes import SilentWriteObserver

_MAX_TRACE = 20_000
_REGION = "ipy_autograd.region"


class TracedOp(NamedTuple):
    """One op of a checkpointed region."""

    event: Event
    shapes: str
    parameters: tuple[int, ...]
    numbers: tuple[str, ...]
    """The floats that it was given, if it has a node."""


OpTrace = list[TracedOp]


@dataclass
class Divergence:
    """The first op that a region's second run did with other parameters or numbers."""

    region: Event
    first: TracedOp
    second: TracedOp
    needed: Event | None


@dataclass
class Region:
    """One `checkpoint` call."""

    event: Event
    forward: OpTrace = field(default_factory=list)
    recomputed: OpTrace = field(default_factory=list)


class SavedHooksObserver(Observer):
    """Checks what hooks hand back to backward, and notes the ops of checkpointed regions."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self.silent = others.get(SilentWriteObserver)
        self._contained = ledger.containment.run
        self.trace: OpTrace | None = None
        self.failed: Region | None = None
        self._outer_traces: list[OpTrace | None] = []
        self._unpacking: Region | None = None
        self._recording: Callable[[], bool] = lambda: False

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        self._recording = when
        patches.wrap(*patch_points.PUSH_SAVED_HOOKS, self._push, when)
        patches.wrap(*patch_points.POP_SAVED_HOOKS, self._pop, when)
        for point in (patch_points.CHECKPOINT_FORWARD, patch_points.CHECKPOINT_BACKWARD):
            patches.wrap(*point, self._run_reentrant, when)
        patches.callback(setattr, self, "_recording", lambda: False)

    def on_node(self, event: Event) -> None:
        if self._outer_traces:
            event.hooked = True

    def after_op(self, op: Op) -> None:
        trace = self.trace
        if (
            trace is not None
            and len(trace) < _MAX_TRACE
            and op.event.op != "detach"
            and not op.call.special
        ):
            shapes = (f"{t.dtype} {list(t.shape)}"[6:] for t in op.outputs if not t.is_nested)
            learning = (t for t in op.inputs if type(t) is torch.nn.Parameter and t.requires_grad)
            numbers = (repr(v) for v in op.args if type(v) is float) if op.has_node else ()
            trace.append(
                TracedOp(op.event, ", ".join(shapes), tuple(map(id, learning)), tuple(numbers))
            )

    def after_routine_op(self, call: Call, args: Args, result: torch.Tensor, event: Event) -> None:
        if self.trace is not None:
            self.after_op(Op(call, args, {}, tensors_in(args), [result], event, True))

    def _run_reentrant(self, run: Function, ctx: internals.Node, *args: object) -> object:
        """The forward or the backward of a reentrant checkpoint, which uses no hooks."""
        trace = (
            self._contained(self._enter_reentrant, ctx)
            if self.ledger.mode is not Mode.LIGHT
            else None
        )
        outer, self.trace = self.trace, trace
        try:
            result = run(ctx, *args)
        finally:
            self.trace = outer
        if trace is not None and trace is (region := ctx.metadata[_REGION]).recomputed:
            self._contained(self._compare, region, False)
        return result

    def _enter_reentrant(self, ctx: internals.Node) -> OpTrace:
        if region := ctx.metadata.get(_REGION):
            region.recomputed = []
            return region.recomputed
        region = ctx.metadata[_REGION] = Region(
            self.ledger.timeline.now(sys._getframe(), "checkpoint")
        )
        return region.forward

    def _compare(self, region: Region, with_numbers: bool) -> None:
        """The second run may stop early, and either may fill a cache that the other finds."""
        runs = (
            [op for op in trace if op.parameters or (with_numbers and op.numbers)]
            for trace in (region.forward, region.recomputed)
        )
        for first, second in zip(*runs, strict=False):
            if first.event.op != second.event.op:
                break
            if first.parameters != second.parameters or (
                with_numbers and first.numbers != second.numbers
            ):
                found = Divergence(region.event, first, second, self.ledger.timeline.outermost)
                self.ledger.add_incident((Divergence, first.event.key), found)
                break
        region.recomputed = []

    def before_backward(self, backward: BackwardPass) -> None:
        self.failed = None

    def _push(self, original: Function, pack: Function, unpack: Function) -> None:
        entered = self._contained(self._enter, pack, unpack)
        pack, unpack, trace = entered or (pack, unpack, self.trace)
        original(pack, unpack)
        self._outer_traces.append(self.trace)
        self.trace = trace

    def _enter(self, pack: Function, unpack: Function) -> tuple[Any, Any, OpTrace | None]:
        owner = getattr(unpack, "__qualname__", "").partition(".")[0]
        region, trace = None, self.trace
        if owner == internals.CHECKPOINT_HOOK:
            region = Region(self.ledger.timeline.now(sys._getframe(), "checkpoint"))
            trace = region.forward
        elif owner == internals.RECOMPUTATION_HOOK and self._unpacking is not None:
            trace = self._unpacking.recomputed = []
        if self.ledger.mode is not Mode.LIGHT and isinstance(
            pack, (types.FunctionType, types.BuiltinFunctionType, types.MethodType)
        ):
            wrappers = self._packer(pack), self._unpacker(unpack, region)
            for wrapper, hook in zip(wrappers, (pack, unpack), strict=True):
                vars(wrapper).update(getattr(hook, "__dict__", {}))  # torch marks its own hooks
            pack, unpack = wrappers
        return pack, unpack, trace

    def _pop(self, original: Function) -> None:
        original()
        if self._outer_traces:
            self.trace = self._outer_traces.pop()

    def _packer(self, pack: Function) -> Function:
        def noting(tensor: torch.Tensor) -> object:
            packed = pack(tensor)
            note = self._contained(self._note_pack, tensor, packed) if self._recording() else None
            return packed, *(note or (None, None))

        return noting

    def _note_pack(self, tensor: torch.Tensor, packed: object) -> tuple[object, Event]:
        event = self.ledger.timeline.now(sys._getframe())
        if memory := self.ledger.memory(tensor):
            if memory.packs is None or len(memory.packs) > 64:
                memory.packs = {}
            kept = packed if internals.is_tensor(packed) else tensor
            memory.packs[internals.identity(kept)] = event
        return memory, event

    def _unpacker(self, unpack: Function, region: Region | None) -> Function:
        def checking(note: Any) -> object:
            packed, memory, event = note
            outer, self._unpacking = self._unpacking, region
            try:
                tensor = unpack(packed)
            except Exception:
                self.failed = self.failed or region
                raise
            finally:
                self._unpacking = outer
            if region is not None and region.recomputed and self._recording():
                self._contained(self._compare, region, True)
            if event is not None and self._recording():
                self._contained(self._check, tensor, memory, event)
            return tensor

        return checking

    def _check(self, tensor: torch.Tensor, memory: StorageRecord | None, event: Event) -> None:
        found = self.ledger.find(tensor) if internals.is_tensor(tensor) else None
        if found is None or not internals.in_backward():
            return
        # Checkpointing hands back a recomputed tensor, which was packed during the recomputation.
        packed = event if found is memory else (found.packs or {}).get(internals.identity(tensor))
        if packed is None or not (write := self.silent.find_write(tensor, packed, None)):
            return
        if write.cause != "statistics" or not internals.trains():
            needed = self.ledger.timeline.backward or event
            self.silent.report(tensor, write, packed, "this op", needed, None)
