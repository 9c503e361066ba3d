"""Follows data that has left the graph, so that a loss without a path can name where it left."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import traceback
import types
from collections.abc import Callable

import numpy
import torch
from torch import Tensor
from torch.nn import Parameter

from ...code.source import Role, role_of
from ...patches import Function, Patches
from ...torchapi import graphs, internals, ops, patch_points
from ...torchapi.calls import Args, tensors_in
from ...torchapi.internals import Node
from ..evidence.ledger import Ledger
from ..evidence.records import Cut, Event
from ..observer import Observer, Observers, Op

_MAX_CUTS, _MAX_ESCAPES, _MAX_NUMBERS = 8, 16, 256
_ROUND_DIGITS = 4
"""A number of so few digits may be anyone's, and does not tell where it came from."""


def mark(node: Node) -> int:
    leaf = internals.leaf_of(node)
    return -internals.identity(leaf) if leaf is not None else internals.sequence_nr(node) or 0


def mark_of(tensor: torch.Tensor) -> int:
    node = internals.grad_fn(tensor)
    return -internals.identity(tensor) if node is None else mark(node)


class CutObserver(Observer):
    """Marks each tensor that does not require grad with the cuts that lie behind it."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self.any = False
        self._escapes: tuple[Cut, ...] = ()
        self._escaped: dict[float, Cut] = {}
        """By the first number that it gave, each of the latest escapes."""
        self.off_by: Event | None = None
        """Who turned grad mode off, while it is off."""
        self._inferring_by: Event | None = None
        self._suspended: list[Event | None] = []
        self._cuts: dict[object, Cut] = {}
        self._walks, self._reach = (200, 20_000) if ledger.is_replay else (8, 500)

    def on_start(self) -> None:
        self._cuts = {}  # a new cell may run the same lines on another model

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        patches.wrap(*patch_points.CHECKPOINT_FORWARD, self._run_checkpoint, when)

    def _run_checkpoint(self, forward: Function, *args: object) -> object:
        """A reentrant checkpoint turns grad mode off unseen, and keeps a graph only through its inputs."""
        outer = self.off_by
        self.off_by = outer or self.ledger.containment.run(self._if_it_cuts, args)
        try:
            return forward(*args)
        finally:
            self.off_by = outer

    def _if_it_cuts(self, args: Args) -> Event | None:
        if any(tensor.requires_grad for tensor in tensors_in(args)):
            return None
        return self.ledger.timeline.now(sys._getframe(), "checkpoint")

    @property
    def cuts(self) -> list[Cut]:
        return list(self._cuts.values())

    def on_grad_mode(self, enabled: bool, leaving: bool, frame: types.FrameType | None) -> None:
        if enabled:
            if not leaving:
                self._suspended = [*self._suspended[-16:], self.off_by]
            self.off_by = None
        elif leaving:
            self.off_by = self._suspended.pop() if self._suspended else None
        else:
            self.off_by = self.ledger.timeline.now(frame, "no_grad")
            self.off_by.decorated = _decorated_by_caller(frame)

    def on_inference_mode(self, frame: types.FrameType | None) -> None:
        self._inferring_by = self.ledger.timeline.now(frame, "inference_mode")
        self._inferring_by.decorated = _decorated_by_caller(frame)

    def after_tracked_op(self, op: Op) -> None:
        if self.any:
            event, foreign = op.event, []
            for tensor in op.inputs:
                if not tensor.requires_grad or (op.wrote and tensor is op.inputs[0]):
                    record = self.ledger.find_record(tensor)  # it may require grad only since then
                    event.cuts += record.cuts if record else ()
                    if not tensor.requires_grad and (record is None or record.event is None):
                        foreign.append(tensor)
            if self._escapes and (foreign or float in map(type, op.args)):
                event.cuts += (self._entry(event, op.args, foreign),)
        for output in op.outputs:
            if not output.requires_grad or op.call.special:
                self._mark(op, output)

    def after_untracked_op(self, op: Op) -> None:
        for output in op.outputs:
            if not output.requires_grad or op.call.special or op.call.name in ops.FROM_PYTHON:
                self._mark(op, output)

    def _mark(self, op: Op, output: torch.Tensor) -> None:
        call = op.call
        may_be_cut = self.any or op.wrote or call.special or any(map(_can_learn, op.inputs))
        if not may_be_cut and output.numel() != 1:  # a single value may be a constant loss
            return
        record = self.ledger.find_record(output)
        if call.special and call.name != "data=":  # `autograd.grad` or `nn.Parameter`
            if record is not None:
                record.cuts = (self.cut("op", op.event, op.inputs),)
                record.cuts[0].is_constant = bool(op.kwargs.get("create_graph"))
        elif record is not None and record.event is op.event:
            if may_be_cut:
                record.cuts = self.flow(call.name, op.args, op.inputs, output, op.event)
            if output.numel() == 1 and all(cut.kind == "entry" for cut in record.cuts):
                record.constant = self._constant(op)
        elif op.wrote and not output.requires_grad and id(output) in map(id, op.inputs):
            cuts = self.flow(call.name, op.args, op.inputs, output, op.event)
            if cuts and (memory := self.ledger.memory(output)):
                for one in self.ledger.record(memory, output).lineage():
                    one.cuts = one.cuts if one.cuts == cuts else self.merge(one.cuts, cuts)
            if record is not None and record.constant:
                record.constant = self._constant(op)

    def _constant(self, op: Op) -> Event | None:
        name = op.call.name
        if name.startswith("new_") or name.endswith("_like"):
            return None if op.inputs[1:] else op.event
        first = None
        for tensor in op.inputs:
            record = self.ledger.find_record(tensor)
            if record is None or record.constant is None:
                return None
            first = first or record.constant
        return first or op.event

    def cut(self, kind: str, event: Event | None, tensors: list[torch.Tensor]) -> Cut:
        self.any = True
        if (found := self._cuts.get(key := (kind, event and event.key))) is None:
            found = self._cuts[key] = Cut(kind, event)
        if not found.walks and event and event.entry and event.entry.co_name == "sample":
            found.distribution = _sampled()
        if kind == "frozen":
            found.upstream.update(map(mark_of, tensors))
        elif tensors and found.walks < self._walks:
            found.walks += 1
            found.upstream.update(map(mark_of, tensors))
            nodes = graphs.walk(map(internals.grad_fn, tensors), self._reach)
            found.upstream.update(map(mark, nodes))
        return found

    def on_escape(self, name: str, tensor: torch.Tensor, result: object) -> None:
        if not internals.is_tensor(tensor):
            return
        record = None if tensor.requires_grad else self.ledger.find_record(tensor)
        if tensor.requires_grad or (record and record.cuts):
            event = self.ledger.timeline.now(sys._getframe(), name)
            cut = self.cut("escape", event, [] if record else [tensor])
            cut.inherited = record.cuts if record else ()
            others = (other for other in self._escapes[1 - _MAX_ESCAPES :] if other is not cut)
            self._escapes = (*others, cut)
            if (number := _first_number(result)) is not None:
                if len(self._escaped) >= _MAX_NUMBERS:
                    del self._escaped[next(iter(self._escaped))]
                self._escaped[number] = cut

    def _entry(self, event: Event, args: Args, foreign: list[torch.Tensor]) -> Cut:
        """An op is given numbers from Python, or tensors that no torch function was seen to make."""
        entry = self.cut("entry", event, [])
        entry.escapes = self._escapes
        arrays = [one[(0,) * one.ndim].item() for one in foreign if _is_on_an_array(one)]
        for value in (*args, *arrays):
            entry.source = self._escaped.get(_first_number(value) or 0.0, entry.source)
        return entry

    def flow(
        self, name: str, args: Args, inputs: list[torch.Tensor], output: torch.Tensor, event: Event
    ) -> tuple[Cut, ...]:
        """The cuts behind an op's output, which does not require grad."""
        if internals.in_transform():
            return ()
        if not _reads_all_inputs(name):
            if name.endswith("_like") or name in ops.READS_ONLY_SHAPE:
                return ()
            if name.endswith(ops.LOSS_ENDINGS) and inputs[1:]:
                return self._flow_into_loss(inputs, output, event)
            inputs = self._read_by(name, inputs, output)
        found: tuple[Cut, ...] = ()
        tracked, foreign = [], []
        for tensor in inputs:
            if tensor.requires_grad:
                tracked.append(tensor)
            elif (record := self.ledger.find_record(tensor)) is not None and record.cuts:
                found = self.merge(found, record.cuts) if found else record.cuts
            elif type(tensor) is not Tensor and isinstance(tensor, Parameter):
                frozen = self.cut("frozen", record.flagged if record else None, [tensor])
                frozen.subject = id(internals.storage_of(tensor))
                found = self.merge(found, (frozen,))
            elif record is None or record.event is None:
                foreign.append(tensor)  # `from_numpy` and `torch.Tensor(...)` pass no function mode
        if tracked:
            return self.merge((self._cut_by(name, tracked, output, event),), found)
        if self._escapes and (foreign or name in ops.FROM_PYTHON or float in map(type, args)):
            return self.merge(found, (self._entry(event, args, foreign),))
        return found

    def _read_by(
        self, name: str, inputs: list[torch.Tensor], output: torch.Tensor
    ) -> list[torch.Tensor]:
        if name in ops.ONE_OUTPUT_PER_INPUT:
            return [t for t in inputs if self.ledger.find(t) is self.ledger.find(output)]
        if name in ops.READS_ONLY_FIRST:
            return inputs[:1]
        return inputs[1:] if name == "new_tensor" else inputs

    def _flow_into_loss(
        self, inputs: list[torch.Tensor], output: torch.Tensor, event: Event
    ) -> tuple[Cut, ...]:
        first, rest = (self.flow("", (), part, output, event) for part in (inputs[:1], inputs[1:]))
        for cut in rest:
            cut.is_target = cut not in first
        return self.merge(first, rest)

    def _cut_by(
        self, name: str, tracked: list[torch.Tensor], output: torch.Tensor, event: Event
    ) -> Cut:
        """An op has taken tensors that require grad, and its output does not."""
        discrete = not (output.is_floating_point() or output.is_complex())
        is_inferring = torch.is_inference_mode_enabled()
        if (torch.is_grad_enabled() and not is_inferring) or name in ("detach", "data") or discrete:
            found = self.cut("op", event, tracked)
            found.discrete = discrete
        else:
            found = self.cut("mode", self._inferring_by if is_inferring else self.off_by, tracked)
            found.first_op = found.first_op or event
        return found

    @staticmethod
    def merge(old: tuple[Cut, ...], new: tuple[Cut, ...]) -> tuple[Cut, ...]:
        merged = dict.fromkeys(old + new)
        if len(merged) <= _MAX_CUTS:
            return tuple(merged)
        return tuple(sorted(merged, key=lambda cut: cut.kind in ("entry", "frozen")))[:_MAX_CUTS]


@functools.cache
def _reads_all_inputs(name: str) -> bool:
    unusual = ops.READS_ONLY_SHAPE | ops.READS_ONLY_FIRST | ops.ONE_OUTPUT_PER_INPUT
    return not (name in unusual or name.endswith(("_like", "new_tensor", *ops.LOSS_ENDINGS)))


def _first_number(value: object) -> float | None:
    """The first float of a number, a nested list or an array, unless it is a round one."""
    while type(value) in (list, tuple) and value:
        value = value[0]  # type: ignore[index]
    if type(value) is numpy.ndarray and value.size and value.dtype.kind == "f":
        value = value.item(0)
    if type(value) is float and math.isfinite(value) and value != round(value, _ROUND_DIGITS):
        return value
    return None


def _is_on_an_array(tensor: torch.Tensor) -> bool:
    """Whether it has floats in memory that numpy shares."""
    is_plain = tensor.is_cpu and tensor.is_floating_point() and internals.is_dense(tensor)
    return is_plain and tensor.numel() > 0 and not tensor.untyped_storage().resizable()


def _can_learn(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or type(tensor) is not torch.Tensor  # it may be a parameter


def _sampled() -> tuple[str, bool] | None:
    """The distribution whose `sample` the user has called."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = itertools.takewhile(lambda f: role_of(f.f_code.co_filename) is Role.NOISE, frames)
    owners = [frame.f_locals.get("self") for frame in inside if frame.f_code.co_name == "sample"]
    if not (owners and isinstance(owners[-1], torch.distributions.Distribution)):
        return None
    return type(owners[-1]).__name__, bool(owners[-1].has_rsample)


def _decorated_by_caller(frame: types.FrameType | None) -> types.CodeType | None:
    """If `@torch.no_grad()` is switching the mode, the function that it decorates."""
    for _ in range(6):
        if frame is None or frame.f_globals.get("__name__", "").partition(".")[0] not in (
            "torch",
            "ipy_autograd",
        ):
            break
        if frame.f_code.co_name == "decorate_context":
            return getattr(frame.f_locals.get("func"), "__code__", None)
        frame = frame.f_back
    return None
