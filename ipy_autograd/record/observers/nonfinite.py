"""Notices a non-finite loss or gradient, with one read from the device for each backward pass."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from ...objects import parameters_of
from ...torchapi import graphs, internals, ops
from ...torchapi.calls import Args, Call, tensors_in
from ...torchapi.internals import Node
from ...torchapi.layout import Layout
from ..evidence.digests import (
    Digest,
    OpDigest,
    OpDigests,
    can_be_nan,
    digest,
    is_finite,
    is_finite_on_host,
)
from ..evidence.health import Reading, Series
from ..evidence.ledger import Ledger, Nan
from ..evidence.records import DataLook, Event, StorageRecord
from ..observer import BackwardPass, Observer, Observers, Op
from .nan_tracing import NanSource, NanTracer, NodeDigests

_MAX_SOURCES = 8
_GREATEST = torch.finfo(torch.bfloat16).max
_MAX_WHOLE = 1 << 24
"""The most elements of a data set that are digested at once, in place of each batch."""
_SKIPS_BY_NAN, _SKIPS_BY_OVERFLOW = 3, 24
"""A scaler that is finding its scale skips fewer steps in a row than this."""


@dataclass
class BadGradient:
    """The first backward pass that had a non-finite loss or gradient."""

    nan_source: NanSource | None
    needed: Event
    leaves: list[StorageRecord | None]
    """The memory of each leaf whose gradient is not finite."""
    is_only_in_loss: bool = False
    """The gradients were tested, and are finite."""
    skipped: int = 0
    """Under a `GradScaler`, how many steps in a row were like this."""
    series: Series | None = None
    graph: int | None = None
    """See `Reading`."""


@dataclass
class _Hooks:
    """The digests of one backward pass."""

    handles: list[RemovableHandle] = field(default_factory=list)
    digests: dict[Node, NodeDigests] = field(default_factory=dict)
    inner_sources: dict[Node | None, NanSource] = field(default_factory=dict)
    """What passes inside this one have found, by the node that ran each, such as a reentrant
    checkpoint's. The key is None where the NaN has reached a weight."""
    inner_weights: list[StorageRecord | None] = field(default_factory=list)
    hosts: set[int | None] = field(default_factory=set)
    """The sequence numbers of the nodes that ran a `backward` that was not finite. They only hand
    on what it gave."""
    inputs: dict[int, OpDigest] = field(default_factory=dict)
    """The forward digests that those passes have read, the finite ones included."""

    def inner_source(self) -> NanSource | None:
        """The first whose NaN got out. A custom backward may clean up after its own pass."""
        for node, source in self.inner_sources.items():
            kept = None if node is None else self.digests.get(node)
            gradients = [*kept.received, *kept.given] if kept else []
            if node is None or any(one and not one.is_finite for one in gradients):
                return source
        return None


class NonFiniteObserver(Observer):
    """Digests the ops that can make a NaN, and the data that enters the graph."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self.latest: NanSource | None = None
        """What is behind the pass that anomaly mode has stopped."""
        self._digests = OpDigests()
        self._limit = 1 << 16 if ledger.digests_every_op else 512
        self._masks = False
        self._has_other_scaler = False
        """The ops of a scaler have run whose scaling of the loss was not seen."""
        self._has_marked = False
        """Some tensor without history has a digest behind it, which ops must pass on."""
        self._skipping: BadGradient | None = None
        self._clean_since: int | None = None
        self._overwritten: Digest | None = None
        self._nan_free: dict[type, bool] = {}
        self._passes: list[_Hooks | None] = []

    def on_light(self) -> None:
        self._digests.pending.clear()
        self._clean_since = self._skipping = None

    def _is_digested(self, call: Call, result: torch.Tensor) -> bool:
        if call.is_nan_free and not self.ledger.digests_every_op:
            if not self._masks and result.dtype is not torch.float16:
                return False
            name = call.name.rstrip("_")
            overflows = result.dtype is torch.float16 and name in ops.CAN_OVERFLOW
            return overflows or (self._masks and name in ops.MIXES_INFINITIES)

        return not (call.special or "empty" in call.name or call.name in ops.METADATA_WRITES)

    def before_change(self, call: Call, targets: list[torch.Tensor], args: Args) -> None:
        is_scalers = call.name.startswith(internals.SCALER_PREFIX)
        if is_scalers and not (self._has_other_scaler or self.ledger.health.scaling.has_scaler):
            self._has_other_scaler = True
            if (incident := self.ledger.incidents.get(BadGradient)) and incident.leaves:
                del self.ledger.incidents[BadGradient]  # the scaler is about to skip that step
        target = targets[0]
        is_wanted = args and self._is_digested(call, target) and not internals.in_transform()
        if is_wanted and call.name == "__setitem__":  # a digest reads a whole buffer for each row
            is_wanted = not _stays_finite(target, args[-1])
        self._overwritten = (
            digest(target, self._limit) if is_wanted and can_be_nan(target) else None
        )

    def after_untracked_op(self, op: Op) -> None:
        if op.call.special or not op.outputs:
            return
        call, output = op.call, op.outputs[0]
        is_assignment = op.wrote and call.name == "__setitem__"
        is_digested = (
            self._overwritten is not None if is_assignment else self._is_digested(call, output)
        )
        if not (is_digested or self._has_marked):
            return
        if not op.wrote and internals.base_of(output) is not None:
            if call.name == "__getitem__":
                return
            data = (tensor for tensor in op.inputs if not tensor.requires_grad)
            if self.ledger.find(output) in map(self.ledger.find, data):
                return
        if is_digested and not internals.in_transform() and is_finite_on_host(output):
            self._mark(op.outputs if self._has_marked else (), ())
        else:
            self._follow(op, [t for t in op.inputs if not t.requires_grad], is_digested)

    def after_tracked_op(self, op: Op) -> None:
        if op.call.special or not op.outputs or internals.in_transform():
            return
        is_digested, data = self._is_digested(op.call, op.outputs[0]), []
        if is_digested and not self.ledger.digests_every_op and _has_whole_domain(op):
            is_digested = False
        self.ledger.health.scaling.has_float16 |= op.outputs[0].dtype is torch.float16
        updates_statistics = (
            op.call.cause == "statistics"
            and op.call.targets
            and tensors_in(op.call.targets(op.args, op.kwargs))
        )
        for tensor in op.inputs[:1] if updates_statistics else op.inputs:
            if not tensor.requires_grad and not (
                self._is_known_finite(tensor, op.event) or is_finite_on_host(tensor)
            ):
                data.append(tensor)
        if is_digested or data:
            self._follow(op, data, is_digested)

    def _follow(self, op: Op, data: list[torch.Tensor], is_digested: bool) -> None:
        """Digest an op, and its operands that have no history and may not be finite."""
        if internals.in_transform() or BadGradient in self.ledger.incidents:
            return
        call, output = op.call, op.outputs[0]
        is_view = not op.wrote and internals.base_of(output) is not None
        is_digested = is_digested and can_be_nan(output) and (not is_view or not call.is_nan_free)
        inputs = self._inputs(op) if is_digested else {}
        sources: tuple[int, ...] = ()
        for tensor in data:
            memory = self.ledger.memory(tensor) if can_be_nan(tensor) else None
            if memory is None or (tensor is output and id(tensor) not in inputs):
                sources += memory.digests if memory else ()
            elif op.has_node or (is_digested and not memory.digests):
                values = inputs.get(id(tensor)) or digest(tensor, self._limit)
                where = memory, Layout.of(tensor)
                kept = OpDigest(op.event, call.name, values, (), memory.digests, where)
                sources += (self._digests.add(kept),)
            else:
                sources += memory.digests
        if op.has_node:
            op.event.data_digests = sources
        if is_digested:
            op.event.digest = self._add_digest(op, list(inputs.values()), sources)
            sources = (op.event.digest,)
        if sources:
            self._mark(op.outputs, sources[-_MAX_SOURCES:])

    def _mark(self, outputs: Sequence[torch.Tensor], sources: tuple[int, ...]) -> None:
        for output in outputs:
            if not output.requires_grad and (memory := self.ledger.find(output)):
                memory.digests = sources
                self._has_marked |= bool(sources) and output.is_floating_point()

    def _is_known_finite(self, tensor: torch.Tensor, event: Event) -> bool:
        """Data that outlasts a step, or that batches are sliced from, gets one digest as a whole."""
        memory, base = self.ledger.find(tensor), internals.base_of(tensor)
        if memory is None or not tensor.untyped_storage().resizable():  # numpy may write to it
            return False
        whole = tensor if base is None else base
        key, look = (internals.identity(whole), internals.version(whole)), memory.look
        if look is None or look.key != key:
            look = memory.look = DataLook(key, event.passes)
        elif look.passes is not None and look.passes != event.passes:
            look.passes = None
            is_plain = can_be_nan(whole) and whole.dtype is tensor.dtype and whole.is_contiguous()
            if is_plain and whole.numel() <= _MAX_WHOLE:
                self._digests.add(OpDigest(event, "", digest(whole, 0), look=look))
        return look.is_finite

    def _inputs(self, op: Op) -> dict[int, Digest]:
        found = {}
        for index, tensor in enumerate(op.inputs):
            if op.wrote and tensor is op.outputs[0]:
                if self._overwritten is not None and "out" not in op.kwargs:
                    found[id(tensor)] = self._overwritten
            elif id(tensor) in found or (index > 1 and type(tensor) is torch.nn.Parameter):
                continue
            elif can_be_nan(tensor):
                found[id(tensor)] = digest(tensor, self._limit)
        return found

    def _add_digest(self, op: Op, inputs: list[Digest], sources: tuple[int, ...]) -> int:
        asked = False
        for value in (*op.args, *op.kwargs.values()):
            if type(value) is float and not math.isfinite(value):
                asked = self._masks = True
        output = digest(op.outputs[0], self._limit)
        kept = OpDigest(op.event, op.call.name, output, inputs, sources, None, asked)
        if (
            op.call.name in ops.TAKES_LABELS
            and len(op.inputs) > 1
            and not op.inputs[1].is_floating_point()
            and op.inputs[1].numel()
        ):
            ignored = op.kwargs.get("ignore_index", -100)
            kept.ignored = ignored, op.inputs[1].eq(cast(int, ignored)).all()
        return self._digests.add(kept)

    def before_backward(self, backward: BackwardPass) -> None:
        """Hook the nodes that can make a NaN, unless the first bad gradient is known already."""
        checks = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        if BadGradient in self.ledger.incidents and not checks:
            self._passes.append(None)
            return
        hooks, nan_free = _Hooks(), self._nan_free
        self._passes.append(hooks)
        for kind, node in backward.kinds.items():
            if kind not in nan_free:
                nan_free[kind] = (
                    graphs.op_name(node) in ops.NAN_FREE_NODES and not self.ledger.digests_every_op
                )
        if not (all(map(nan_free.get, backward.kinds)) or internals.compiles_backward()):
            for node in backward.nodes:
                if not nan_free[type(node)] and internals.leaf_of(node) is None:
                    hook = functools.partial(self.ledger.containment.run, self._note, hooks, node)
                    hooks.handles.append(node.register_hook(hook))

    def _note(
        self,
        hooks: _Hooks,
        node: Node,
        given: Sequence[torch.Tensor],
        received: Sequence[torch.Tensor],
    ) -> None:
        """The nodes that run before the first that may give a bad gradient need no digest."""
        if not hooks.digests and all(one is None or is_finite_on_host(one) for one in given):
            return
        hooks.digests[node] = NodeDigests(
            [digest(one, self._limit) for one in received if can_be_nan(one)],
            [digest(one, self._limit) if can_be_nan(one) else None for one in given],
        )

    def after_backward(self, backward: BackwardPass) -> None:
        if (hooks := self._passes.pop() if self._passes else None) is None:
            if backward.reading and not internals.in_backward():
                self._note_known(backward.reading)
            return
        try:
            if backward.results is not None and self._passes and internals.in_backward():
                self._pass_outward(backward, hooks, self._passes[-1])
            elif backward.results is not None:
                self._judge(backward, hooks)
            elif torch.is_anomaly_enabled():
                failed = self.ledger.timeline.token.failed
                goals = {node for node, event in backward.nodes.items() if event is failed}
                inputs = self._digests.pending
                self._digests.read()
                self.latest = self._in_gradients(backward, hooks, goals, inputs)
        finally:
            for handle in hooks.handles:
                handle.remove()
            hooks.digests.clear()
            hooks.inner_sources.clear()

    def _pass_outward(self, backward: BackwardPass, hooks: _Hooks, outer: _Hooks | None) -> None:
        """An inner pass may only have been handed its NaN, so the outermost one is judged."""
        if outer is None or backward.reading is None:
            return
        if backward.reading.is_finite and not hooks.inner_weights:
            self._drop_digests(backward)
            return
        spoilt = map(internals.leaf_of, backward.spoilt if backward.accumulates else ())
        weights = [self.ledger.memory(leaf) for leaf in spoilt if isinstance(leaf, Parameter)]
        outer.inner_weights += weights + hooks.inner_weights
        if backward.accumulates and (host := internals.running_node()) is not None:
            outer.hosts.add(internals.sequence_nr(host))
        outer.inputs.update(hooks.inputs | self._digests.pending)
        self._digests.read()
        leaves = (leaf for leaf in map(internals.leaf_of, backward.graph) if leaf is not None)
        if all(isinstance(leaf, Parameter) or is_finite(leaf) for leaf in leaves):
            goals = set(backward.spoilt)
            source = hooks.inner_source() or self._in_gradients(
                backward, hooks, goals, outer.inputs
            )
            if source and source.phase != "unknown":
                node = None if weights or hooks.inner_weights else internals.running_node()
                outer.inner_sources.setdefault(node, source)

    def _drop_digests(self, backward: BackwardPass) -> None:
        if self._digests.pending and not backward.retains:
            self._digests.drop(event.digest for event in backward.nodes.values() if event)

    def _judge(self, backward: BackwardPass, hooks: _Hooks) -> None:
        reading = backward.reading
        if reading is None or BadGradient in self.ledger.incidents:
            return
        if reading.is_finite and not hooks.inner_weights:
            self._clean_since, self._skipping = backward.event.clock, None
            if reading.series:
                reading.series.clean_since, reading.series.skipped = backward.event.clock, 0
            self._drop_digests(backward)
            if self._digests.has_looks:
                self._digests.read()
            self._digests.forget_old()
            return
        if reading.series and reading.series.is_quiet:
            self._note_known(reading)
            return
        inputs, bad = hooks.inputs | self._digests.pending, backward.spoilt
        self._digests.read()
        incident = self._skipping
        if incident is None or incident.nan_source is None or incident.nan_source.is_half:
            source = None
            if not reading.is_loss_finite:
                source = self._tracer().forward(map(graphs.node_of, backward.roots))
            if source is None or source.phase == "unknown":
                source = hooks.inner_source() or source
            source = source or self._in_gradients(backward, hooks, set(bad), inputs)
            leaves = [leaf for node in bad if (leaf := internals.leaf_of(node)) is not None]
            memories = list(dict.fromkeys([*map(self.ledger.memory, leaves), *hooks.inner_weights]))
            is_only_in_loss = bool(reading.norms) and not (bad or memories)
            incident = BadGradient(
                source, backward.event, memories, is_only_in_loss, 0, reading.series, reading.graph
            )
        self._clean_since = None
        weights = [t for t in map(internals.leaf_of, backward.receivers) if t is not None]
        is_spoilt = bad or hooks.inner_weights
        incident.skipped = self._count_skip(reading, weights) if is_spoilt else 0
        if incident.skipped:
            self._skipping, source = incident, incident.nan_source
            by_scale = reading.is_loss_finite and (source is None or source.phase == "unknown")
            by_scale |= source is not None and source.phase == "backward" and source.is_half
            scalings = map(backward.nodes.get, filter(None, map(graphs.node_of, backward.roots)))
            by_scale |= source is not None and source.is_half and source.event in scalings
            self._digests.forget_old()
            is_patient = by_scale or not self.ledger.is_replay
            if is_patient and incident.skipped < (
                _SKIPS_BY_OVERFLOW if by_scale else _SKIPS_BY_NAN
            ):
                return
        self._add(incident)

    def after_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        """The step that a scaler was expected to skip has been taken."""
        incident = self._skipping
        if incident is not None and not all(map(is_finite, parameters_of(optimizer))):
            incident.skipped, self._skipping = 0, None
            self._add(incident)

    def _count_skip(self, reading: Reading, leaves: Sequence[torch.Tensor]) -> int:
        """How many steps in a row a loss scaler has skipped with this one, or 0 if none will.

        With gradient accumulation, one overflow stays in the gradients for many passes.
        """
        scaling, series = self.ledger.health.scaling, reading.series
        step = scaling.step
        is_by_other_means = scaling.is_by_other_means and not reading.is_loss_nan
        if series is None or not (step is not None or self._has_other_scaler or is_by_other_means):
            return 0
        is_new = step is None or step != series.scaler_step or not series.skipped
        weights = (leaf for leaf in leaves if isinstance(leaf, Parameter))
        if (series.skipped or scaling.scale is None) and not all(map(is_finite, weights)):
            return 0  # the step before was not skipped
        series.skipped, series.scaler_step = series.skipped + is_new, step
        return series.skipped

    def _note_known(self, reading: Reading) -> None:
        """After a report, the run may have got over its NaN, or may only have diverged so far."""
        scaling = self.ledger.health.scaling
        is_scaled = scaling.step is not None or self._has_other_scaler
        if not (reading.is_finite or is_scaled or scaling.is_by_other_means):
            self.ledger.nan = Nan.SPOILS if reading.bad else Nan.HARMLESS

    def _add(self, incident: BadGradient) -> None:
        is_harmless = incident.skipped or incident.is_only_in_loss
        self.ledger.nan = Nan.HARMLESS if is_harmless else Nan.SPOILS
        self.ledger.health.mark_reported(incident.series)
        self.ledger.add_incident(BadGradient, incident, is_urgent=True)

    def after_light_pass(
        self, event: Event, reading: Reading, leaves: Sequence[torch.Tensor]
    ) -> None:
        series = reading.series
        if series and reading.is_finite:
            series.clean_since, series.skipped = event.clock, 0
        if (
            reading.is_finite
            or (series and series.is_quiet)
            or BadGradient in self.ledger.incidents
        ):
            self._note_known(reading)
            return
        skipped = self._count_skip(reading, leaves) if reading.bad else 0
        by_scale = reading.is_loss_finite or self.ledger.health.scaling.is_by_other_means
        if 0 < skipped < (_SKIPS_BY_OVERFLOW if by_scale else _SKIPS_BY_NAN):
            return
        event = self.ledger.timeline.now(sys._getframe(), "backward")
        memories = [self.ledger.memory(leaves[index]) for index in reading.bad]
        self.ledger.flush()
        weights = (leaf for leaf in leaves if leaf.is_leaf)
        tracer = NanTracer(
            self.ledger, {}, self.ledger.health.clean_since(series) if series else None
        )
        source = next((tracer.in_leaf(leaf) for leaf in weights if not is_finite(leaf)), None)
        is_only_in_loss = bool(reading.norms) and not memories
        self._add(
            BadGradient(source, event, memories, is_only_in_loss, skipped, series, reading.graph)
        )

    def _tracer(self) -> NanTracer:
        self.ledger.flush()
        return NanTracer(self.ledger, self._digests.bad, self._clean_since)

    def _in_gradients(
        self, backward: BackwardPass, hooks: _Hooks, goals: set[Node], inputs: dict[int, OpDigest]
    ) -> NanSource | None:
        tracer = self._tracer()
        source = tracer.backward(hooks.digests, goals, inputs)
        if source and source.phase == "backward" and source.sequence_nr in hooks.hosts:
            return None
        return source or tracer.anywhere(backward.nodes)

    def source_of(self, tensor: torch.Tensor) -> NanSource | None:
        self._digests.read()
        memory = self.ledger.find(tensor)
        return self._tracer().forward([internals.grad_fn(tensor)], memory.digests if memory else ())


def _has_whole_domain(op: Op) -> bool:
    """Whether this call makes no NaN short of an overflow, although other calls of its op may."""
    if op.outputs[0].dtype is torch.float16 or not op.inputs:
        return False
    if op.call.name == "mean":
        return op.inputs[0].numel() > 0
    return (
        op.call.name == "pow" and len(op.args) == 2 and type(op.args[1]) is int and op.args[1] > 0
    )


def _stays_finite(target: torch.Tensor, value: object) -> bool:
    """Whether assigning a value is known to bring in neither a non-finite number nor a history."""
    if target.requires_grad or target.dtype is torch.float16:
        return False
    if internals.is_tensor(value):
        return (
            not value.requires_grad and value.dtype is not torch.double and is_finite_on_host(value)
        )
    return isinstance(value, (int, float)) and abs(value) < _GREATEST
