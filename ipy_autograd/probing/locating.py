"""Finds the op behind what a probe has seen, by comparing traced passes.

A change of one sample starts out confined to that sample, and a change of a position to the positions
from there on. The op at which it leaves them, and after which it never returns, is the leak. Tensors
change their layout on the way, so every axis or run of axes that could hold the samples is considered.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import torch

from ..code.syntax import name_set
from ..record.evidence.records import Event
from ..torchapi import ops
from .tracing import ALLOCATIONS, Layout, Trace, Value, layouts, whole_layouts

_PRODUCTS = name_set("matmul rmatmul mm bmm baddbmm einsum tensordot cdist")
_MOVES = ops.MOVING_CALLS | name_set("getitem setitem pad contiguous clone detach to float data")
_TRIANGLES = name_set("tril triu")
_COMPARISONS = name_set("lt le gt ge")
_MOST_SUSPECTS = 3


@dataclass(frozen=True)
class Cause:
    """The op to blame, or else those that it could be."""

    event: Event | None = None
    situation: str = ""
    origin: Event | None = None
    suspects: tuple[Event, ...] = ()


class Reach(enum.Enum):
    """Where in a tensor two passes differ."""

    NOWHERE = "They do not."
    OWN = "Only in the samples that were changed, or from the first changed position on."
    MOVED = "In as many samples as were changed, but in the place of others."
    SPREAD = "In other samples too, or at earlier positions."
    UNKNOWN = "Somewhere, but the tensor has no axis that could be the batch, or time."


class Comparison:
    """Two traces, of which the second had changed inputs."""

    def __init__(self, before: Trace, after: Trace, floor: float) -> None:
        """A relative difference up to `floor` is rounding error."""
        self.before, self.after, self._floor = before, after, floor

    def twin(self, value: Value) -> Value | None:
        twin = self.before.values.get(value.key)
        return twin if twin is not None and twin.shape == value.shape else None

    def places(self, value: Value, layout: Layout) -> set[int]:
        """Those at which it differs."""
        twin = self.twin(value)
        if twin is None:
            return set(range(layout.length))
        if layout not in value.digests or layout not in twin.digests:
            return set()
        one, other = value.digests[layout].cpu(), twin.digests[layout].cpu()
        sizes = torch.maximum(one[0], other[0])
        limits = self._floor * sizes.clamp(min=float(sizes.mean()))
        return set(((one - other).abs().amax(0) > limits).nonzero()[:, 0].tolist())

    def differs(self, value: Value) -> bool:
        return self.twin(value) is None or any(self.places(value, one) for one in value.digests)

    def operands(self, value: Value) -> list[Value]:
        """With the tensor that Python has read, if the op's numbers or its very running differ."""
        twin = self.before.values.get(value.key)
        is_steered = twin is None or twin.numbers != value.numbers
        is_steered = is_steered or not any(map(self.differs, value.operands))
        return [*value.operands, *([value.escaped] if is_steered and value.escaped else [])]


def _walk(
    start: Value, operands: Callable[[Value], Iterable[Value]], enters: Callable[[Value], bool]
) -> list[Value]:
    """The path to `start` from the earliest value behind it that is reached through such values."""
    users: dict[Value, Value | None] = {start: None}
    queue = [start]
    for value in queue:
        for operand in operands(value):
            if operand not in users and enters(operand):
                users[operand] = value
                queue.append(operand)
    path = [min(users, key=lambda value: value.order)]
    while (user := users[path[-1]]) is not None:
        path.append(user)
    return path


def _behind(start: Value) -> list[Value]:
    """Every value that it was computed from, earliest first."""
    found, queue = {start}, [start]
    for value in queue:
        queue += (fresh := set(value.operands) - found)
        found |= fresh
    return sorted(found, key=lambda value: value.order)


class LeakFinder:
    """Follows a change from an output that it must not reach back to where it first strayed."""

    def __init__(
        self, comparison: Comparison, length: int, allowed: Collection[int], is_causal: bool
    ) -> None:
        self._comparison, self._length = comparison, length
        self._allowed, self._is_causal = set(allowed), is_causal
        self._reaches: dict[Value, Reach] = {}

    def cause(self, path: str) -> Cause:
        start = self._comparison.after.outputs.get(path)
        if start is None or self._reach(start) in (Reach.NOWHERE, Reach.OWN):
            return Cause()
        operands = self._comparison.operands
        found = _walk(start, operands, lambda v: self._reach(v) in (Reach.SPREAD, Reach.UNKNOWN))
        reaches = {self._reach(one) for one in operands(found[0])}
        # Samples may be sorted and put back. They are misplaced only if they meet others, or stay so.
        if Reach.MOVED in reaches and (Reach.OWN in reaches or self._reach(start) is Reach.MOVED):
            moved = _walk(found[0], operands, lambda value: self._reach(value) is Reach.MOVED)
            found = moved[:-1] + found
        return (self._is_causal and self._wrong_mask(found)) or self._mixing_op(found)

    def _reach(self, value: Value) -> Reach:
        if value not in self._reaches:
            self._reaches[value] = self._measure(value)
        return self._reaches[value]

    def _measure(self, value: Value) -> Reach:
        if not self._comparison.differs(value):
            return Reach.NOWHERE
        if self._comparison.twin(value) is None:
            return Reach.UNKNOWN
        ways = list(layouts(value.shape, self._length))
        if self._is_causal and self._is_pairwise(value) and self._applies_mask(value):
            ways = [way for way in ways if way.after == self._length] or ways  # along the queries
        found = [self._comparison.places(value, way) for way in ways]
        if any(places <= self._allowed for places in found):
            return Reach.OWN
        if not self._is_causal and any(len(places) <= len(self._allowed) for places in found):
            return Reach.MOVED
        return Reach.SPREAD if found else Reach.UNKNOWN

    def _is_pairwise(self, value: Value) -> bool:
        return value.shape.count(self._length) > 1

    def _applies_mask(self, value: Value) -> bool:
        is_fixed = (one is None or not self._comparison.differs(one) for one in value.masks)
        return value.op in _TRIANGLES or any(is_fixed)

    def _wrong_mask(self, path: list[Value]) -> Cause | None:
        """Scores pair every query with every key. That is no fault: the mask has to undo it."""
        scores = self._scores_from(path)
        applied = [value for value in scores if self._applies_mask(value)]
        applied = applied or [value for value in scores if value.op in ("masked_fill", "where")]
        applied = applied or list(filter(self._applies_mask, self._weights_of(path[0])))
        if not applied:
            is_attention = any("attention" in one.op or one.op == "softmax" for one in scores)
            return Cause(path[0].event, "unmasked") if is_attention else None
        masks = [one for one in applied[-1].masks if one and not self._comparison.differs(one)]
        behind = {value for mask in masks for value in _behind(mask)}
        compared = [one for one in behind if one.op in _COMPARISONS and self._is_pairwise(one)]
        makers = [one for one in behind if one.op in _TRIANGLES]
        makers = makers or [one for one in compared if not one.numbers]
        return Cause(applied[-1].event, "mask", makers[0].event if len(makers) == 1 else None)

    def _scores_from(self, path: list[Value]) -> list[Value]:
        """If the path starts by pairing positions, its values up to the next product."""
        first, count = path[0], math.prod(path[0].shape)
        if "attention" in first.op:
            return [first]
        is_broadcast = all(math.prod(one.shape) < count for one in first.operands)
        if not (self._is_pairwise(first) and (first.op in _PRODUCTS or is_broadcast)):
            return []
        return [first, *itertools.takewhile(self._is_score, path[1:])]

    def _weights_of(self, product: Value) -> list[Value]:
        """How the matrix was made by which a product mixes the positions, earliest first."""
        found, value = list[Value](), product
        while product.op in ("matmul", "bmm") and len(product.operands) == 2 and value.operands:
            value = value.operands[0]
            if not self._is_score(value) or value.op in ops.MOVING_CALLS:
                break
            found.insert(0, value)
        return found

    def _is_score(self, value: Value) -> bool:
        return (
            self._is_pairwise(value) and value.op not in _PRODUCTS and "attention" not in value.op
        )

    def _has_axis(self, value: Value) -> bool:
        if self._reach(value) is Reach.UNKNOWN:
            return False
        count = math.prod(value.shape)
        is_reshaped = any(math.prod(one.shape) == count for one in value.operands)
        # A slice or a padding may take the axis away, and leave another that has its length by chance.
        sources = value.operands[:1] if value.op in _MOVES else []
        had = max((one.shape.count(self._length) for one in sources), default=0)
        is_kept = value.shape.count(self._length) >= had
        return is_reshaped or (is_kept and bool(whole_layouts(value.shape, self._length)))

    def _share_an_axis(self, values: list[Value]) -> bool:
        """If two axes are equally long, one of the values may have had them exchanged earlier."""
        ways = whole_layouts(values[0].shape, self._length)
        return len(ways) < 2 or any(
            all(self._comparison.places(value, way) <= self._allowed for value in values)
            for way in ways
        )

    def _mixing_op(self, path: list[Value]) -> Cause:
        """Where the axis cannot be seen, as in a loop over positions, any op there may be the one."""
        first = path[0]
        changed = [one for one in first.operands if self._comparison.differs(one)]
        if first.op in ALLOCATIONS or not changed:  # it came by way of numpy, or of a kernel
            return Cause(suspects=first_lines(v.event for v in (first.escaped, first) if v))
        alike = [one for one in changed if one.shape == first.shape]
        if first.op in ops.BROADCASTS and len(alike) > 1 and not self._share_an_axis(alike):
            return Cause(suspects=first_lines(one.event for one in (*alike, first) if one.operands))
        count = math.prod(first.shape) * self._length
        is_pooled = first.op in _PRODUCTS or all(count <= math.prod(one.shape) for one in changed)
        is_fixed = self._comparison.twin(first) is not None and first.op not in _MOVES
        if self._has_axis(first) or (is_pooled and is_fixed):
            return Cause(first.event)
        zone = list(itertools.takewhile(lambda value: not self._has_axis(value), path))
        rest = path[len(zone) : len(zone) + 1]
        if all(value.op in _MOVES and self._comparison.twin(value) for value in zone):
            # They have only changed the layout, as padding does.
            return Cause(rest[0].event if rest and rest[0].op not in _MOVES else first.event)
        lines = first_lines(value.event for value in (*zone, *rest))
        return Cause(first.event) if len(lines) == 1 else Cause(suspects=lines)


def first_lines(events: Iterable[Event]) -> tuple[Event, ...]:
    """One event for each of the first few lines."""
    found: dict[object, Event] = {}
    for event in events:
        for code, offset, _ in event.stack[:1]:
            line = next((n for start, end, n in code.co_lines() if start <= offset < end), None)
            found.setdefault((code, line), event)
    return tuple(found.values())[:_MOST_SUSPECTS]


def first_nan(trace: Trace, path: str) -> Cause:
    """The first op that gives a NaN which reaches an output."""
    start = trace.outputs.get(path)
    if start is None or not start.has_nan:
        return Cause()
    first = _walk(start, lambda value: value.operands, lambda value: value.has_nan)[0]
    if first.op in ALLOCATIONS:
        return Cause(suspects=(first.event,))
    if first.was_given_nan:
        return Cause(first.event, "given")
    return Cause(first.event, "infinite" if any(v.has_infinity for v in first.operands) else "")


def where_lost(comparison: Comparison, path: str) -> Cause:
    """The last op before an output whose operand changes with the inputs, while its result does not."""
    start = comparison.after.outputs.get(path)
    differs = functools.cache(comparison.differs)
    for value in reversed(_behind(start) if start else []):
        operands = value.operands[:1] if value.op in ops.READS_ONLY_FIRST else value.operands
        reads_values = not (value.op.endswith("_like") or value.op in ops.READS_ONLY_SHAPE)
        if reads_values and not differs(value) and any(map(differs, operands)):
            return Cause(value.event, "zero-weight" if value.has_zero_weight else "")
    return Cause()
