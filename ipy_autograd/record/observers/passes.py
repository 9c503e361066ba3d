"""Follows each backward pass to the optimizer's step that uses it, or to the zeroing that ends it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from ..evidence.records import Event

_MAX_OPEN = 64


class Leaf(Protocol):
    """What is needed of a leaf's log."""

    is_held: bool
    passes: list[PassLog]


@dataclass(eq=False)
class PassLog:
    """One `backward()`, for as long as some gradient holds its result."""

    event: Event
    retains: bool
    leaves: list[Leaf] = field(default_factory=list)
    """The leaves that are nearest to the loss come first."""
    is_read: bool = False
    """The user's code has read one of its gradients, or a hook has run during it."""
    stepped_by: list[Leaf] | None = None
    """The leaves of the first optimizer that applied it."""
    cleared: Event | None = None


@dataclass
class Recurring:
    """Something that happened to a pass before each of several steps."""

    first: Event
    """The pass."""
    second: Event
    """The zeroing that discarded it, or the later pass to which it was added."""
    may_be_meant: bool
    steps: int = 0


class PassTracker:
    """The tables are keyed by the stacks of the passes, so they do not grow with the length of a run."""

    def __init__(self) -> None:
        self.open: list[PassLog] = []
        """The passes that no step has applied yet."""

    def forget(self) -> None:
        self.open.clear()

    def begin(self, event: Event, retains: bool, leaves: Iterable[Leaf]) -> None:
        log = PassLog(event, retains, list(leaves))
        self.open = [*self.open[-_MAX_OPEN:], log]
        for leaf in log.leaves:
            leaf.passes = [*leaf.passes[:1], *leaf.passes[1:][-_MAX_OPEN:], log]

    @staticmethod
    def clear(leaf: Leaf, zeroing: Event) -> None:
        for log in leaf.passes:
            log.cleared = log.cleared or zeroing
        leaf.passes = []

    @staticmethod
    def read(leaf: Leaf) -> None:
        for log in leaf.passes:
            log.is_read = True

    def step(
        self, leaves: list[Leaf], discarded: dict[object, Recurring], mixed: dict[object, Recurring]
    ) -> None:
        """An optimizer applies the gradients of some leaves. What is amiss is counted in its tables."""
        applied = {log: None for leaf in leaves for log in leaf.passes}
        for log in () if applied else self.open:
            log.is_read = (
                True  # it may be this optimizer's loss, which has failed to reach its weights
            )
        found = (self._leftover(leaf, leaves) for leaf in leaves if len(leaf.passes) > 1)
        if leftover := next(filter(None, found), None):
            mixed.setdefault(leftover.first.key, leftover).steps += 1
        for log in applied:
            log.stepped_by = log.stepped_by or leaves
        for leaf in leaves:
            leaf.passes = []
        lost = [log for log in self.open if log not in applied and self._is_lost(log, leaves)]
        self.open = [log for log in self.open if log not in applied and log not in lost]
        places = {log.event.key for log in applied} if lost else set()
        for place, log in {log.event.key: log for log in lost if not log.is_read}.items():
            if places and log.cleared:
                may_be_meant = log.retains and place not in places
                discarded.setdefault(
                    place, Recurring(log.event, log.cleared, may_be_meant)
                ).steps += 1

    @staticmethod
    def _is_lost(log: PassLog, leaves: list[Leaf]) -> bool:
        """Whether it reached some of the leaves, and no optimizer's leaf holds its result any more."""
        is_ours = log.cleared is not None and not set(leaves).isdisjoint(log.leaves)
        return is_ours and not any(leaf.is_held and log in leaf.passes for leaf in log.leaves)

    @staticmethod
    def _leftover(leaf: Leaf, leaves: list[Leaf]) -> Recurring | None:
        """A pass that another optimizer has applied, and to which this one's own loss was added."""
        first, last = leaf.passes[0], leaf.passes[-1]
        others = first.stepped_by
        if not others or last.stepped_by or leaf in others or first.is_read:
            return None
        if first.event.key == last.event.key:
            return None  # two optimizers that step at different intervals
        # A trunk that two heads share may well be meant to learn from both losses.
        own = set(leaves)
        nearest = next((one for one in first.leaves if one in own or one in others), None)
        is_adversary = nearest in own or not set(others).isdisjoint(last.leaves)
        return Recurring(first.event, last.event, not is_adversary)
