"""What the recorder does around each backward pass."""

from __future__ import annotations

import re
import sys
import types
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import cast

from ..patches import Function
from ..torchapi import graphs, internals
from ..torchapi.calls import Args, Kwargs
from ..torchapi.internals import Node
from ..torchapi.layout import Layout
from .ledger import Ledger
from .observer import BackwardPass, Observer, Observers
from .records import Event, QuickEvent, TensorRecord, Write

__tracebackhide__ = True  # for pytest
_MAX_PLACES = 256
_ANOMALY_TEXT = re.compile(r"Error detected in|\s*Previous calc")
_ANOMALY_WARNING = ("ignore", _ANOMALY_TEXT, UserWarning, None, 0)


class NoAnomalyWarning:
    """Not `catch_warnings`, which would make each of the user's warnings show again."""

    def __enter__(self) -> None:
        self._filters = cast(list[object], warnings.filters)
        self._filters.insert(0, _ANOMALY_WARNING)

    def __exit__(self, *error: object) -> None:
        if _ANOMALY_WARNING in self._filters:
            self._filters.remove(_ANOMALY_WARNING)


class BackwardRecorder:
    """Stands in for the engine's entry point."""

    def __init__(self, ledger: Ledger, observers: Observers, mode: object) -> None:
        self.ledger = ledger
        self._mode = mode
        self._has_made_graphs = False
        self._before = observers.calling(Observer.before_backward)
        self._after = observers.calling(Observer.after_backward)

    def run(
        self, engine: Function, roots: Sequence[object], *args: object, **kwargs: object
    ) -> object:
        timeline, containment = self.ledger.timeline, self.ledger.containment
        is_compiling = internals.fx_is_tracing_stacks() and not self.ledger.thorough
        traced = is_compiling or internals.is_tracing_symbols()  # a replay guards every real pass
        if len(args) < 4 or internals.in_transform() or traced:
            return engine(roots, *args, **kwargs)
        outer = timeline.backward if internals.in_backward() else None
        self._has_made_graphs |= bool(args[2])
        if not self.ledger.full:
            return self._run_lightly(engine, roots, args, kwargs)
        accumulates = bool(kwargs.get("accumulate_grad"))
        backward = containment.run(self._prepare, roots, args[1], args[3], accumulates)
        if backward is None:
            return engine(roots, *args, **kwargs)
        try:
            if backward.keep_graph:
                args = (args[0], True, *args[2:])
            result = self._run_in_mode(engine, roots, args, kwargs)
            containment.run(self._finish, backward, args[3], () if accumulates else result)
            return result
        finally:
            containment.clean_up(self._clean_up, backward, outer)

    def _run_in_mode(self, engine: Function, roots: object, args: Args, kwargs: Kwargs) -> Args:
        """A mode is off while its handler runs. Ours must be on, to see what hooks write."""
        if self._mode in internals.modes():
            return engine(roots, *args, **kwargs)
        try:
            internals.push_mode(self._mode)
            return engine(roots, *args, **kwargs)
        finally:
            internals.remove_mode(self._mode)

    def after_failure(self, roots: Sequence[object]) -> None:
        failed = self.ledger.timeline.token.failed
        for node in graphs.walk(map(graphs.node_of, roots)):
            if failed is None or internals.anomaly_trace(node) is failed:
                internals.break_anomaly_cycles(node)

    def _run_lightly(self, engine: Function, roots: object, args: Args, kwargs: Kwargs) -> object:
        """Note only where the pass was started."""
        timeline, is_nested = self.ledger.timeline, internals.in_backward()
        event = self.ledger.containment.run(self._start, timeline.quick)
        try:
            result = self._run_in_mode(engine, roots, args, kwargs)
        finally:
            timeline.outermost = timeline.outermost if is_nested else None
        if isinstance(event, QuickEvent) and not args[1]:
            if len(timeline.light_passes) > _MAX_PLACES:
                del timeline.light_passes[next(iter(timeline.light_passes))]
            timeline.light_passes[(*map(id, event.raw[::2]), *event.raw[1::2])] = event
        return result

    def _start(self, capture: Callable[[types.FrameType, str], Event]) -> Event:
        timeline, is_nested = self.ledger.timeline, internals.in_backward()
        timeline.passes += 0 if is_nested else 1
        event = timeline.backward = capture(sys._getframe(), "backward")
        event.owner, timeline.token.failed = timeline.token, None
        timeline.outermost = timeline.outermost if is_nested else event
        return event

    def _prepare(
        self, roots: Sequence[object], retains: bool, inputs: Args, accumulates: bool
    ) -> BackwardPass:
        timeline = self.ledger.timeline
        event = self._start(timeline.now)
        graph = graphs.walk(map(graphs.node_of, roots), enters=self._made_after(inputs))
        for node in graph if self._has_made_graphs else ():
            internals.forget_dead_parent(node)
        running: Collection[Node] = graph
        wanted: Collection[Node] = graph
        if inputs:
            receivers = graphs.nodes_for(graph, inputs)
            running = graphs.leading_to(graph, receivers)
            wanted = {*running, *receivers}
        else:
            receivers = [node for node in graph if type(node) is internals.ACCUMULATOR]
        ordered = [node for node in graph if node in running] if inputs else graph
        nodes = dict(zip(ordered, map(timeline.event_of, ordered), strict=True))
        backward = BackwardPass(event, roots, graph, nodes, wanted, receivers, retains, accumulates)
        for notify in self._before:
            notify(backward)
        for leaf in map(internals.leaf_of, receivers):
            if leaf is not None and leaf.grad is not None:
                backward.gradients.append((leaf.grad, internals.version(leaf.grad)))
        return backward

    def _made_after(self, inputs: Args) -> Callable[[Node], bool] | None:
        """A node that is older than all the inputs cannot lead to one, and the engine skips it too."""
        event_of = self.ledger.timeline.event_of
        clocks = [e.clock if (e := event_of(graphs.node_of(value))) else -1 for value in inputs]
        if min(clocks, default=-1) < 0:
            return None
        oldest = min(clocks)
        return lambda node: (event := event_of(node)) is not None and event.clock >= oldest

    def _finish(self, backward: BackwardPass, inputs: Args, returned: Args) -> None:
        if returned:
            by_leaf = {id(internals.leaf_of(node)): node for node in backward.receivers}
            nodes = (graphs.node_of(value) or by_leaf.get(id(value)) for value in inputs)
            backward.results = [(n, g) for n, g in zip(nodes, returned, strict=False) if n]
        else:
            leaves = ((node, internals.leaf_of(node)) for node in backward.receivers)
            backward.results = [(node, leaf.grad) for node, leaf in leaves if leaf is not None]
        for gradient, before in backward.gradients:
            after, memory = internals.version(gradient), self.ledger.memory(gradient)
            if memory is not None and after != before:
                target = TensorRecord(None, Layout.of(gradient))
                self.ledger.add_write(memory, Write(backward.event, before, after, target))

    def _clean_up(self, backward: BackwardPass, outer: Event | None) -> None:
        timeline = self.ledger.timeline
        timeline.backward, timeline.outermost = (
            outer or timeline.backward,
            outer and timeline.outermost,
        )
        for notify in self._after:
            notify(backward)
