"""Reads from the graph what each loss function was given, and finds inputs that it is not meant for."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import numpy
import torch

from ...torchapi import graphs, internals, ops
from ...torchapi.internals import Node
from ..evidence.ledger import Ledger
from ..evidence.records import Event
from ..observer import BackwardPass, Observer, Observers, Op

_PASSES = 12
_LOOKED_AT = (
    ops.TAKES_LOGITS | ops.TAKES_LOG_PROBABILITIES | ops.COMPARES | ops.ARITHMETIC | ops.NORMALISES
) | {"binary_cross_entropy"}
_COMPARE_SCORES = ops.NORMALISES | {"cross_entropy"}
_SINGLE = ("one-score", "one-class")
_MAX_PENDING, _NEARBY = 256, 32


@dataclass
class Misuse:
    """An incident. Its situation is one of those that `loss_misuse.py` explains."""

    situation: str
    cause: Event
    loss: Event
    shapes: tuple[tuple[int, ...], ...] = ()
    axis: int = 0
    """The axis that a softmax runs over, or the one that a broadcast operand lacks."""
    may_be_meant: bool = False
    needed: Event | None = None


class LossObserver(Observer):
    """Looks at the ops before the first few passes. A suspicion counts once a pass runs through it."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self._axes: weakref.WeakKeyDictionary[Event, tuple[int, tuple[int, ...]]] = (
            weakref.WeakKeyDictionary()
        )
        """For each softmax: its axis, and the shape of its input."""
        self.on_start()

    def on_start(self) -> None:
        self._passes = 0
        self._pending: list[Misuse] = []
        self._tables: dict[object, Misuse] = {}
        """By their stacks, the broadcasts among tensors without history since the last pass."""
        self._has_had_several: set[object] = set()
        """The stacks at which a softmax or a loss has been given several scores."""
        self._awaits_several = False

    def after_op(self, op: Op) -> None:
        name = op.call.name
        if name not in _LOOKED_AT or not (op.inputs and op.outputs):
            return
        if self._passes >= _PASSES and not (self._awaits_several and name in _COMPARE_SCORES):
            return
        if name in ops.ARITHMETIC or name in ops.COMPARES:
            self._pending = [one for one in self._pending if not self._meets_a_table(one, op)]
        if name in ops.ARITHMETIC and op.inputs[0].ndim == op.inputs[-1].ndim:
            return
        if len(self._pending) > _MAX_PENDING or not all(map(internals.is_dense, op.inputs)):
            return
        found = None
        if name in ops.ARITHMETIC or name in ops.COMPARES:
            found = self._broadcast(op) if len(op.inputs) > 1 else None
        elif op.has_node:
            found = self._single_score(op) if name in ops.NORMALISES else None
            found = found or self._wrong_input(op)
        if self._passes >= _PASSES:
            return
        if found and op.has_node:
            self._pending.append(found)
        elif found and len(self._tables) < _MAX_PENDING:
            self._tables[op.event.key] = found

    def _single_score(self, op: Op) -> Misuse | None:
        scores = op.inputs[0]
        axis = op.kwargs.get("dim", op.args[1] if op.args[1:] else None)
        if type(axis) is not int or not scores.dim():
            return None
        axis, shape = axis % scores.dim(), tuple(scores.shape)
        self._axes[op.event] = axis, shape
        if self._has_several(op, shape[axis]) or scores.numel() == 1:
            return None
        # A layer of one output always gives one score. An attention over one key just happens to.
        source = _behind(internals.grad_fn(scores), ops.REARRANGES | {"tanh", "relu", "div"})
        is_layer = source is not None and graphs.op_name(source) in ops.LAYERS
        is_by_design = is_layer and axis == len(shape) - 1
        return Misuse("one-score", op.event, op.event, (shape,), axis, not is_by_design)

    def _has_several(self, op: Op, scores: int) -> bool:
        """A last batch of one, or the first token of a sequence, proves nothing of the others."""
        key = op.event.key
        if scores != 1 and key not in self._has_had_several:
            self._has_had_several.add(key)
            for situation in _SINGLE:
                self.ledger.incidents.pop((Misuse, situation, key), None)
        return key in self._has_had_several

    def _wrong_input(self, op: Op) -> Misuse | None:
        name, given = op.call.name, op.inputs[0]
        has_classes = name == "cross_entropy" and given.dim() > 1
        if has_classes and not self._has_several(op, given.shape[1]) and given.numel() > 1:
            return Misuse("one-class", op.event, op.event, (tuple(given.shape),))
        if name.startswith("binary_cross") and op.inputs[1:] and not given.requires_grad:
            target = _behind(internals.grad_fn(op.inputs[1]), ops.REARRANGES | ops.PICKS)
            if target is not None:
                is_score = graphs.op_name(target) in ops.LAYERS
                return Misuse("swapped", op.event, op.event, may_be_meant=not is_score)
        source = _behind(internals.grad_fn(given), ops.REARRANGES | ops.PICKS)
        if source is None or (made := self.ledger.timeline.event_of(source)) is None:
            return None
        if name == "logsumexp" and getattr(op.event.entry, "co_name", "") != "__init__":
            return None  # only that of `Categorical(logits=...)` is known to stand for a softmax
        is_probability = made.op in ("softmax", "sigmoid")
        if name in ops.TAKES_LOGITS:
            return Misuse("probabilities", made, op.event) if is_probability else None
        if (
            name not in ops.TAKES_LOG_PROBABILITIES
            or op.kwargs.get("reduction") == "none"
            and name == "nll_loss"
        ):
            return None  # without a reduction, `nll_loss` is also used to pick elements
        if is_probability:
            return Misuse("not-logarithms", made, op.event)
        unscaled = _behind(source, ops.REARRANGES | {"div"})  # as by a temperature
        if unscaled is not None and graphs.op_name(unscaled) in ops.GIVES_LOGITS:
            return Misuse("logits", op.event, op.event)
        return self._wrong_axis(op) if name != "kl_div" else None

    def _wrong_axis(self, op: Op) -> Misuse | None:
        given = op.inputs[0]
        source = _behind(internals.grad_fn(given), ops.REARRANGES | {"log"})
        made = self.ledger.timeline.event_of(source)
        if made is None or made not in self._axes or given.dim() < 2:
            return None
        axis, shape = self._axes[made]
        classes = given.shape[-1 if op.call.name == "ctc_loss" else 1]
        if shape[axis] == classes or shape.count(classes) < 1:
            return None
        wanted = len(shape) - 1 - shape[::-1].index(classes)
        return Misuse("axis", made, op.event, (shape, (wanted,)), axis)

    def _broadcast(self, op: Op) -> Misuse | None:
        first, second = op.inputs[:2]
        if first.dim() == second.dim():
            return self._earlier_table(op) if op.call.name in ops.COMPARES else None
        flat, column = (first, second) if first.dim() < second.dim() else (second, first)
        if flat.numel() != column.numel() or flat.numel() < 2:
            return self._earlier_table(op) if op.call.name in ops.COMPARES else None
        shapes = tuple(first.shape), tuple(second.shape)
        lacking = [
            axis
            for axis in range(1, column.dim())
            if column.shape[:axis] + column.shape[axis + 1 :] == flat.shape
        ]
        if not lacking or flat.shape[0] == 1 or _broadcast_shape(*shapes) is None:
            return None
        if op.call.name not in ops.COMPARES and self._may_be_pairwise(column, flat, op.event):
            return None
        return Misuse("broadcast", op.event, op.event, shapes, lacking[-1])

    def _may_be_pairwise(self, column: torch.Tensor, flat: torch.Tensor, use: Event) -> bool:
        """Distances, kernels and ranking losses set a model's outputs against each other."""
        is_one_tensor = self.ledger.memory(column) is self.ledger.memory(flat)
        are_outputs = column.requires_grad and flat.requires_grad
        return is_one_tensor or are_outputs or self._is_made_a_column(column, flat, use)

    def _meets_a_table(self, misuse: Misuse, op: Op) -> bool:
        """Whether an op combines a broadcast's result with another table of all pairs."""
        if misuse.situation != "broadcast" or misuse.loss.op in ops.COMPARES or not op.inputs[1:]:
            return False
        operands, event_of = op.inputs[:2], self.ledger.timeline.event_of
        if any(one.is_nested or one.shape != _broadcast_shape(*misuse.shapes) for one in operands):
            return False
        behind = (graphs.walk([internals.grad_fn(one)], _NEARBY) for one in operands)
        return sum(misuse.loss in map(event_of, nodes) for nodes in behind) == 1

    def _is_made_a_column(self, column: torch.Tensor, flat: torch.Tensor, use: Event) -> bool:
        """Whether the code gave it the extra axis in order to get a table of all pairs."""
        record, node = self.ledger.find_record(column), internals.grad_fn(column)
        made = self.ledger.timeline.event_of(node) or (record.event if record else None)
        if made is None or made.op not in ops.ADDS_AN_AXIS:
            return False
        is_one_function = [step[0] for step in made.stack[:1]] == [
            step[0] for step in use.stack[:1]
        ]
        return column.requires_grad == flat.requires_grad or (
            is_one_function and made.clock >= use.clock - 2
        )

    def _earlier_table(self, op: Op) -> Misuse | None:
        """A target that a broadcast has made square, as `reward + gamma * value` can."""
        given, target = (tuple(tensor.shape) for tensor in op.inputs[:2])
        fitting = [
            t
            for t in self._tables.values()
            if _broadcast_shape(*t.shapes) == target and given in t.shapes
        ]
        if given == target or len(fitting) != 1:
            return None
        return Misuse("broadcast", fitting[0].cause, op.event, fitting[0].shapes, fitting[0].axis)

    def before_backward(self, backward: BackwardPass) -> None:
        self._passes += backward.accumulates
        pending, self._pending, self._tables = self._pending, [], {}
        nodes = {event: node for node, event in backward.nodes.items()} if pending else {}
        for misuse in pending:
            node = nodes.get(misuse.loss)
            if node is None:
                continue
            if misuse.loss.op in ops.ARITHMETIC and not _is_only_averaged(backward.graph, node):
                continue
            if misuse.situation == "logits" and any(e and e.op == "logsumexp" for e in nodes):
                continue  # a cross-entropy that is written out in two terms
            if misuse.situation in _SINGLE:
                if misuse.cause.key in self._has_had_several:
                    continue
                self._awaits_several = True
            misuse.needed = backward.event
            key = Misuse, misuse.situation, misuse.cause.key
            if key not in self.ledger.incidents:
                self.ledger.add_incident(key, misuse)


def _behind(node: Node | None, passed: frozenset[str] | set[str]) -> Node | None:
    """The first node behind some ops of one operand."""
    while node is not None and graphs.op_name(node) in passed and node.next_functions:
        node = node.next_functions[0][0]
    return node


def _broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return tuple(numpy.broadcast_shapes(*shapes))
    except ValueError:
        return None


def _is_only_averaged(graph: dict[Node, Node | None], node: Node) -> bool:
    """Whether a table goes through nothing but elementwise ops into one sum or mean of all of it."""
    for later in graphs.path_to_root(graph, node):
        if later.name() in ("MeanBackward0", "SumBackward0"):
            return True
        if graphs.op_name(later) not in ops.ELEMENTWISE:
            return False
        if graphs.op_name(later).endswith("_loss"):
            return True
    return False
