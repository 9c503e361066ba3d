"""Finds the op at which a gradient becomes zero, for weights that get nothing but zeros."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.utils.hooks import RemovableHandle

from ...torchapi import graphs, internals, ops
from ...torchapi.internals import Node
from ..evidence.digests import can_be_nan, norms
from ..evidence.ledger import Ledger
from ..evidence.records import Event
from ..observer import BackwardPass, Observer, Observers
from .training import LeafLog, TrainingObserver

LATE_ZEROS = 20
"""A weight that once had a gradient is looked at after this many passes in a row without one."""
_MAX_LOOKS = 6
Flags = list[torch.Tensor | None]


@dataclass(eq=False)
class Blockage:
    """An op that was given a gradient, and passed on only zeros."""

    event: Event
    op: str
    needed: Event
    is_last: bool
    """Nothing but sums and constant factors lies between it and the loss."""
    is_open_elsewhere: bool
    """The same line passed a gradient on at another call."""
    is_switched_off: bool
    """The op multiplies by a single constant, such as the weight of a term of the loss."""
    factors: int
    """How many of its inputs require grad."""
    has_layers_behind: bool
    leaves: list[LeafLog] = field(default_factory=list)
    is_one_operand: bool = False
    """It passed a gradient on to its other operands."""
    is_custom: bool = False
    has_all_data: bool = False
    """Every layer that takes data lies behind it."""
    factor: Event | None = None
    """For a product with a tensor that has no history and is all zeros, where that was made."""


@dataclass
class _Look:
    """The hooks of one pass, and what they saw. The flags stay on the device until it ends."""

    suspects: dict[Node, LeafLog]
    handles: list[RemovableHandle] = field(default_factory=list)
    flags: dict[Node, tuple[Flags, Flags]] = field(default_factory=dict)
    constants: set[Node] = field(default_factory=set)
    factors: dict[Node, tuple[Event, torch.Tensor | None]] = field(default_factory=dict)


class ZeroObserver(Observer):
    """Costs nothing until a pass has left some weight's gradient all zeros."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self._training = others.get(TrainingObserver)
        self._running: list[_Look | None] = []
        self.on_start()

    def on_start(self) -> None:
        self.found: dict[LeafLog, list[Blockage]] = {}
        """For each weight, what stopped its gradient in the latest pass that was looked at."""
        self._looks = 0

    def before_backward(self, backward: BackwardPass) -> None:
        suspects, logs = {}, self._training.leaves
        if backward.accumulates and self._looks < _MAX_LOOKS:
            for node in backward.receivers:
                log = logs.get(id(internals.leaf_of(node)))
                if (
                    log
                    and log.zeros
                    and (log.zeros == log.seen <= 2 or log.zeros == LATE_ZEROS - 1)
                ):
                    suspects[node] = log
        look = _Look(suspects) if suspects and not internals.compiles_backward() else None
        self._running.append(look)
        if look is None:
            return
        self._looks += 1
        for node in graphs.leading_to(backward.graph, suspects):
            hook = functools.partial(self.ledger.containment.run, _note, look, node)
            look.handles.append(node.register_hook(hook))
            if graphs.op_name(node) == "mul" and _has_constant_factor(node):
                look.constants.add(node)
            elif graphs.op_name(node) == "mul" and graphs.is_linear(node):
                self._note_factor(look, node)

    def _note_factor(self, look: _Look, node: Node) -> None:
        for saved in internals.saved_by(node):
            record = None if saved.tensor is None else self.ledger.find_record(saved.tensor)
            if record and not internals.in_transform() and (made := record.lineage()[0].event):
                look.factors[node] = made, _is_nonzero(saved.tensor)

    def after_backward(self, backward: BackwardPass) -> None:
        if (look := self._running.pop() if self._running else None) is None:
            return
        for handle in look.handles:
            handle.remove()
        if backward.results is not None:
            self._judge(backward, look)
        look.flags.clear()

    def _judge(self, backward: BackwardPass, look: _Look) -> None:
        flags = [flag for pair in look.flags.values() for part in pair for flag in part]
        known = [
            flag for flag in (*flags, *(f for _, f in look.factors.values())) if flag is not None
        ]
        is_set = dict(zip(map(id, known), norms(known) if known else (), strict=True))
        closed, open_places, partly = [], set(), {}
        for node, (received, given) in look.flags.items():
            bias = ops.BIAS_INPUT.get(graphs.op_name(node))
            passes_on = any(is_set.get(id(flag)) for at, flag in enumerate(given) if at != bias)
            if not passes_on and any(is_set.get(id(flag)) for flag in received):
                closed.append(node)
            elif passes_on and _may_close_one_operand(node):
                edges = zip((child for child, _ in node.next_functions), given, strict=False)
                partly[node] = [
                    child for child, flag in edges if child and not is_set.get(id(flag))
                ]
        if closed:
            for node, event in backward.nodes.items():
                if event is not None and node not in closed and type(node) in map(type, closed):
                    open_places.add(event.key)
        for log in look.suspects.values():
            self.found.pop(log, None)
        for node in closed:
            if (event := backward.nodes.get(node)) is None:
                continue
            behind = graphs.walk([node])
            blockage = Blockage(
                event,
                event.op or graphs.op_name(node),
                backward.event,
                all(
                    map(
                        graphs.is_linear,
                        itertools.islice(graphs.path_to_root(backward.graph, node), 1, None),
                    )
                ),
                event.key in open_places,
                node in look.constants,
                sum(child is not None for child, _ in node.next_functions),
                any(graphs.op_name(one) in (*ops.BIAS_INPUT, "mm") for one in behind),
            )
            for leaf, log in look.suspects.items():
                if leaf in behind and log.zeros:
                    blockage.leaves.append(log)
                    self.found.setdefault(log, []).append(blockage)
            made, flag = look.factors.get(node, (None, None))
            blockage.factor = None if is_set.get(id(flag)) else made
        for node, children in partly.items():
            self._judge_operands(backward, look, node, children)

    def _judge_operands(
        self, backward: BackwardPass, look: _Look, node: Node, children: list[Node]
    ) -> None:
        """For the weights whose gradient no whole op was seen to stop."""
        behind, event = graphs.walk(children), backward.nodes.get(node)
        logs = [log for leaf, log in look.suspects.items() if leaf in behind and log.zeros]
        logs = [log for log in logs if all(one.is_one_operand for one in self.found.get(log, ()))]
        if event is None or not logs:
            return
        blockage = Blockage(
            event,
            event.op or graphs.op_name(node),
            backward.event,
            False,
            False,
            False,
            0,
            False,
            logs,
            True,
        )
        blockage.is_custom = internals.custom_function(node) is not None
        fed = [one for one in backward.nodes if _takes_data(one)]
        blockage.has_all_data = bool(fed) and all(one in behind for one in fed)
        for log in logs:
            self.found.setdefault(log, []).append(blockage)


def _may_close_one_operand(node: Node) -> bool:
    function = internals.custom_function(node)
    is_own = function is not None and not function.__module__.startswith("torch.")
    return is_own or graphs.op_name(node) in ("cat", "stack")


def _takes_data(node: Node) -> bool:
    """Whether it is a layer whose input has no history."""
    name = graphs.op_name(node)
    if name == "embedding":
        return True
    return name in ops.LAYERS and node.next_functions[name == "addmm"][0] is None


def _note(
    look: _Look, node: Node, given: Sequence[torch.Tensor], received: Sequence[torch.Tensor]
) -> None:
    edges = (child for child, _ in node.next_functions)
    passed_on = [None if edge is None else one for edge, one in zip(edges, given, strict=False)]
    look.flags[node] = list(map(_is_nonzero, received)), list(map(_is_nonzero, passed_on))


def _is_nonzero(gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:
        return None
    return gradient.any().float() if can_be_nan(gradient) else torch.ones((), device="cpu")


def _has_constant_factor(node: Node) -> bool:
    if all(child is not None for child, _ in node.next_functions):
        return len(node.next_functions) == 1
    saved = [one.tensor for one in internals.saved_by(node) if one.tensor is not None]
    return all(tensor.numel() == 1 for tensor in saved)
