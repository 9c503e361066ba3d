"""What the recorder does around each backward pass, unless it records lightly."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import cast

from ...patches import Function
from ...torchapi import graphs, internals
from ...torchapi.calls import Args, Kwargs
from ...torchapi.internals import Node
from ...torchapi.layout import Layout
from ..evidence.ledger import Ledger
from ..evidence.records import Event, TensorRecord, Write
from ..observer import BackwardPass, Observer, Observers
from .dropped import DroppedGradients
from .pass_results import Results, end_pass, loss_of, measure, place_of, trains
from .torch_hooks import call_without

__tracebackhide__ = True  # for pytest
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

    def __init__(
        self, ledger: Ledger, observers: Observers, mode: object, dropped: DroppedGradients
    ) -> None:
        self.ledger, self._dropped = ledger, dropped
        self._mode = mode
        self._has_made_graphs = False
        self._before = observers.calling(Observer.before_backward)
        self._after = observers.calling(Observer.after_backward)

    def run(
        self, engine: Function, roots: Sequence[object], args: Args, kwargs: Kwargs, is_nested: bool
    ) -> object:
        ledger, containment = self.ledger, self.ledger.containment
        accumulates = bool(kwargs.get("accumulate_grad"))
        outer = ledger.timeline.backward if is_nested else None
        self._has_made_graphs |= bool(args[2])
        backward = containment.run(self._prepare, roots, args[1], args[3], accumulates, is_nested)
        if backward is None:
            return engine(roots, *args, **kwargs)
        try:
            if backward.keep_graph:
                args = (args[0], True, *args[2:])
            result = self._run_in_mode(backward, engine, args, kwargs)
            containment.run(self._finish, backward, args[3], () if accumulates else result)
            return result
        finally:
            containment.clean_up(self._clean_up, backward, outer)

    def _run_in_mode(
        self, backward: BackwardPass, engine: Function, args: Args, kwargs: Kwargs
    ) -> object:
        """A mode is off while its handler runs. Ours must be on, to see what hooks write.

        It keeps out of a compiled pass. Compiled autograd would show it fake tensors, and the
        storages that it notes would outlive their place in the pool of a CUDA graph.
        """
        roots, is_compiled = (
            backward.roots,
            any(map(internals.is_compiled, backward.kinds.values())),
        )
        if internals.compiles_backward() or (is_compiled and not self.ledger.is_replay):
            return call_without(self._mode, engine, (roots, *args), kwargs)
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

    def _prepare(
        self,
        roots: Sequence[object],
        retains: bool,
        inputs: Args,
        accumulates: bool,
        is_nested: bool,
    ) -> BackwardPass:
        timeline = self.ledger.timeline
        timeline.passes += not is_nested
        event = timeline.now(sys._getframe(), "backward")
        timeline.begin_pass(event, is_nested)
        if not is_nested:
            self.ledger.reached.clear()
            self.ledger.health.scaling.note_roots(roots)
        graph = graphs.walk(map(graphs.node_of, roots), enters=self._made_after(inputs))
        if self._has_made_graphs:
            for node in graph:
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
        if accumulates and not is_nested and self._dropped.are_likely:
            self._dropped.watch(receivers)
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
        self._measure(backward, backward.accumulates or trains(inputs, backward.retains))

    def _measure(self, backward: BackwardPass, has_loss: bool) -> None:
        nodes = [node for node, _ in backward.results or ()]
        results: Results = [
            (internals.leaf_of(node), gradient) for node, gradient in backward.results or ()
        ]
        place = None if internals.in_backward() else place_of(backward.event)
        if backward.accumulates and place is not None:
            results = self._dropped.filled_in(results)
        loss = loss_of(backward.roots) if has_loss else None
        reading = backward.reading = measure(self.ledger, place, loss, results)
        backward.norms = {nodes[position]: norm for position, norm in reading.norms.items()}
        backward.spoilt = [nodes[position] for position in reading.bad]

    def _clean_up(self, backward: BackwardPass, outer: Event | None) -> None:
        ledger, timeline = self.ledger, self.ledger.timeline
        timeline.backward = outer or timeline.backward
        timeline.outermost = outer and timeline.outermost
        if outer is None:
            self._dropped.close()
            ledger.updates.graph_size = len(backward.graph), len(backward.receivers)
        for notify in self._after:
            notify(backward)
        if backward.accumulates and (backward.results is None or outer is not None):
            self._note_reached(backward)
        if backward.reading is not None and outer is None:
            leaves = map(internals.leaf_of, backward.receivers)
            end_pass(ledger, [leaf for leaf in leaves if leaf is not None], backward.accumulates)

    def _note_reached(self, backward: BackwardPass) -> None:
        before = {id(gradient): version for gradient, version in backward.gradients}
        for leaf in map(internals.leaf_of, backward.receivers):
            if leaf is not None:
                gradient = leaf.grad
                is_new = gradient is not None and before.get(id(gradient)) != internals.version(
                    gradient
                )
                self.ledger.reached[id(leaf)] = is_new or self.ledger.reached.get(id(leaf), False)
