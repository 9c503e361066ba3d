"""From a non-finite loss or gradient back to what first made such a number."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...torchapi import graphs, internals, ops
from ...torchapi.internals import Node
from ..evidence.digests import (
    Digest,
    OpDigest,
    bad_rows,
    first_bad_index,
    has_nan,
    is_finite,
    offenders,
)
from ..evidence.ledger import Ledger
from ..evidence.records import Event, StorageRecord, Write

_ROUNDING = 1e-4
"""How far a sum may miss the edge of a domain, relative to the size of its terms."""
_NEARBY = 16
"""How many nodes before an op are searched for an overflow that became a zero."""


@dataclass
class NanSource:
    """Where non-finite numbers came from.

    Its phase is "forward" or "backward" for an op that made them, "data" for a tensor that brought
    them into the graph, "weights" for a leaf that held them, "update" for the write that put them
    there, and "unknown" for an op that they merely reached.
    """

    phase: str
    event: Event | None
    op: str = ""
    values: str = ""
    """The offending indices, with what went in and what came out."""
    sequence_nr: int | None = None
    memory: StorageRecord | None = None
    """The data or the weights."""
    shape: tuple[int, ...] = ()
    is_half: bool = False
    """The values are infinities in float16, whose greatest number is 65504."""
    rows: Sequence[int] = ()
    """The positions along the first axis, which is usually the batch, that hold them."""
    is_at_edge: bool = False
    """The inputs lie at the edge of the op's domain, or outside it by no more than rounding."""
    outside: float | None = None
    """The input that lies furthest outside that domain, if rounding does not explain it."""
    ignored_label: object = None
    """For a loss over labels that were all ignored, that label."""


class NodeDigests(NamedTuple):
    """The gradients that a node received, and those that it gave to each of its inputs."""

    received: list[Digest]
    given: list[Digest | None]


class NanTracer:
    """Reads the digests that are not finite. It waits for the device as often as it likes."""

    def __init__(
        self, ledger: Ledger, bad: Mapping[int, OpDigest], clean_since: int | None
    ) -> None:
        """`clean_since` is the clock of the previous pass, if that was seen to be finite."""
        self.ledger, self.clean_since = ledger, clean_since
        self._nodes: dict[int, Node] = {}
        """By the id of its event, each node that the trace has passed."""
        self.bad = {number: kept for number, kept in bad.items() if not kept.output.is_finite}

    def forward(
        self, roots: Iterable[Node | None], numbers: Sequence[int] = ()
    ) -> NanSource | None:
        """What is behind the non-finite values of some nodes, or of some digests."""
        reached, leaves = self._behind(roots)
        return self._choose([*numbers, *reached], leaves)

    def _behind(self, roots: Iterable[Node | None]) -> tuple[list[int], list[torch.Tensor]]:
        """The digests and leaves from which a non-finite number can have come this far."""
        numbers: list[int] = []
        leaves, queue = [], [root for root in roots if root is not None]
        seen = set(queue)
        for node in queue:
            if (leaf := internals.leaf_of(node)) is not None:
                leaves.append(leaf)
                continue
            event = self.ledger.timeline.event_of(node)
            if event is not None and event.digest and event.digest not in self.bad:
                continue
            self._nodes[id(event)] = node
            numbers += (event.digest, *event.data_digests) if event else ()
            own = self.bad.get(event.digest) if event else None
            passes_on = own is None or not all(one.is_finite for one in own.inputs)
            for child, _ in node.next_functions:
                is_leaf = child is not None and internals.leaf_of(child) is not None
                if child is not None and child not in seen and (passes_on or is_leaf):
                    seen.add(child)
                    queue.append(child)
        return numbers, leaves

    def _choose(self, numbers: list[int], leaves: list[torch.Tensor]) -> NanSource | None:
        for leaf in leaves:
            if has_nan(leaf):
                return self.in_leaf(leaf)
        found: dict[int, OpDigest] = {}
        for number in numbers:  # it grows
            if number not in found and (kept := self.bad.get(number)):
                found[number] = kept
                numbers += kept.sources
        digests = [found[number] for number in sorted(found)]
        made = [kept for kept in digests if kept.data is None and not kept.asked]
        data = [kept for kept in digests if kept.data is not None]
        for kept in made:
            if kept.inputs and all(one.is_finite for one in kept.inputs):
                return self._overflow_before(kept) or _made_by(kept)
        for kept in data:
            if kept.output.has_nan:
                return _brought_by(kept)
        for kept in made:  # minus infinity is how masks are written, and is no fault until here
            unmasked = any(one.has_nan or one.has_positive_infinity for one in kept.inputs)
            if kept.output.has_nan and kept.inputs and not unmasked:
                return _made_by(kept)
        for kept in data:
            if kept.output.has_positive_infinity or not any(p.asked for p in digests):
                return _brought_by(kept)
        if leaf_source := next((self.in_leaf(t) for t in leaves if not is_finite(t)), None):
            return leaf_source
        return NanSource("unknown", made[0].event, made[0].op) if made else None

    def _overflow_before(self, kept: OpDigest) -> NanSource | None:
        """An op that fails on an exact zero may have got it from a division by an infinity, as in
        a softmax whose `exp` overflowed. The overflow is then the cause."""
        start = self._nodes.get(id(kept.event))
        if start is None or not any(bool((one.values == 0).any()) for one in kept.inputs):
            return None
        earlier = []
        for node in graphs.walk([start], _NEARBY):
            event = self.ledger.timeline.event_of(node)
            other = self.bad.get(event.digest) if event and node is not start else None
            if other and not other.asked and other.output.has_positive_infinity:
                earlier.append(other)
        made = (one for one in earlier if one.inputs and all(d.is_finite for d in one.inputs))
        first = min(made, key=lambda one: one.event.clock, default=None)
        return None if first is None else _made_by(first)

    def in_leaf(self, leaf: torch.Tensor) -> NanSource:
        memory, since = self.ledger.memory(leaf), self.clean_since
        writes = [w for w in memory.writes if w.event.clock > since] if memory and since else []
        where = f"at {first_bad_index(leaf)[0]}"
        if memory and len(writes) == 1 and _is_only_change(writes[0], memory, leaf):
            event, is_half = writes[0].event, leaf.dtype == torch.float16
            return NanSource("update", event, event.op, where, memory=memory, is_half=is_half)
        return NanSource("weights", None, values=where, memory=memory)

    def backward(
        self,
        digests: Mapping[Node, NodeDigests],
        goals: Collection[Node],
        inputs: Mapping[int, OpDigest],
    ) -> NanSource | None:
        """What is behind the non-finite gradients that reached one of the goals.

        `digests` are in the order in which the nodes ran, and `inputs` has the forward digests.
        """
        for node, kept in digests.items():
            bad = [g for g in kept.given if g is not None and not g.is_finite]
            if not (bad and all(one.is_finite for one in kept.received)):
                continue
            if goals and not _reaches(node, digests, goals):
                continue
            event = self.ledger.timeline.event_of(node)
            own = inputs.get(event.digest) or self.bad.get(event.digest) if event else None
            was_finite = own is not None and all(d.is_finite for d in (own.output, *own.inputs))
            if not was_finite and (earlier := self.forward([node])):
                return earlier
            if own and event and not all(one.is_finite for one in own.inputs):  # the op hid them
                children = (child for child, _ in node.next_functions)
                earlier = self.forward(children, event.data_digests)
                if earlier and earlier.phase != "unknown":
                    return earlier
            if internals.is_compiled(node):
                return NanSource("unknown", None)
            op = (event and event.op) or graphs.op_name(node)
            values = offenders(bad[0], own.inputs[:2] if own else ())
            is_half = bad[0].values.dtype == torch.float16 and not bad[0].has_nan
            number = internals.sequence_nr(node)
            source = NanSource("backward", event, op, values, number, is_half=is_half)
            source.rows, source.is_at_edge = bad_rows(bad[0]), True  # as its result was finite
            _place_in_domain(source, own.inputs if own else (), True)
            return source
        return None

    def anywhere(self, nodes: Mapping[Node, Event | None]) -> NanSource | None:
        """A value that the forward pass masked out can still spoil a gradient."""
        events = [event for event in nodes.values() if event is not None]
        numbers = [number for event in events for number in (event.digest, *event.data_digests)]
        leaves = [leaf for node in nodes if (leaf := internals.leaf_of(node)) is not None]
        return self._choose(numbers, leaves)


def _is_only_change(write: Write, memory: StorageRecord, leaf: torch.Tensor) -> bool:
    """Whether the leaf's version shows no unseen write since the one before this."""
    counted = [w for w in memory.writes if not w.target.own_counter and w.after is not None]
    counted = [w for w in counted if w.target.slot == write.target.slot]
    if counted and counted[-1].after != internals.version(leaf):
        return False
    return write not in counted[1:] or counted[-2].after == write.before


def _reaches(start: Node, digests: Mapping[Node, NodeDigests], goals: Collection[Node]) -> bool:
    """Whether a node's gradient can have stayed non-finite all the way to a goal."""
    queue, seen = [start], {start}
    for node in queue:
        if node in goals:
            return True
        kept = digests.get(node)
        for index, (child, _) in enumerate(node.next_functions):
            given = kept.given[index] if kept and index < len(kept.given) else None
            if child is not None and child not in seen and not (given and given.is_finite):
                seen.add(child)
                queue.append(child)
    return False


def _made_by(kept: OpDigest) -> NanSource:
    is_half = kept.output.values.dtype == torch.float16 and not kept.output.has_nan
    values = offenders(kept.output, kept.inputs[:2])
    source = NanSource("forward", kept.event, kept.op, values, is_half=is_half)
    source.rows = bad_rows(kept.output)
    _place_in_domain(source, kept.inputs, kept.output.has_nan)
    if kept.ignored is not None and bool(kept.ignored[1]):
        source.ignored_label = kept.ignored[0]
    return source


def _place_in_domain(source: NanSource, inputs: Sequence[Digest], is_nan: bool) -> None:
    op, known = source.op.strip("_"), [one.values for one in inputs if one.values.numel()]
    if not known or any(one.is_complex() for one in known):
        return
    if "div" in op:
        source.is_at_edge = is_nan and bool((known[-1] >= 0).all())
    elif op in ops.DOMAINS:
        (low, high), values = ops.DOMAINS[op], known[0].float().nan_to_num(0, 0, 0)
        least, greatest = float(values.min()), float(values.max())
        excess, furthest = max((low - least, least), (greatest - high, greatest))
        rounding = max(
            _ROUNDING, 4 * torch.finfo(known[0].dtype).eps if known[0].is_floating_point() else 0
        )
        source.is_at_edge = excess <= rounding * max(1.0, abs(least), abs(greatest))
        source.outside = None if source.is_at_edge else furthest


def _brought_by(kept: OpDigest) -> NanSource:
    assert kept.data is not None
    memory, layout = kept.data
    word = "NaN" if kept.output.has_nan else "an infinity"
    storage = memory.storage() if memory else None
    values = kept.output.values if kept.output.is_exact else None
    if values is None and storage is not None and layout.fits(storage):
        values = None if is_finite(layout.on(storage)) else layout.on(storage)
    index = [] if values is None else first_bad_index(values)[0]
    text = f"{word} at {index}" if index else word
    return NanSource("data", kept.event, kept.op, text, memory=memory, shape=tuple(layout.shape))
