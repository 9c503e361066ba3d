"""What a recording keeps. None of it holds one of the user's tensors, a node or a frame."""

from __future__ import annotations

import copy
import functools
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ...code.source import Role, Stack, role_of
from ...torchapi.layout import Layout

RECENT_WRITES = 16


class RecordingToken:
    """Stands for one recording on the nodes that outlive it."""

    failed: Event | None = None
    """The event of the node that failed in the latest backward pass."""


class WriteInterval:
    """The time between two writes. It lives as long as a node that was made in it."""

    __slots__ = ("__weakref__", "clock", "token")

    def __init__(self, clock: int, token: RecordingToken) -> None:
        self.clock = clock
        self.token = token


class Event:
    """Where the program was when something happened. Anomaly mode keeps one on each node."""

    stack: Stack
    clock: int
    passes: int
    """How many backward passes had started."""
    entry: types.CodeType | None
    """The torch function that the innermost visible frame called."""
    module: tuple[int, type] | None
    op: str = ""
    owner: object = None
    """For the event of a backward pass, its timeline's token."""
    interval: WriteInterval | None = None
    sequence_nr: int = -1
    operands: tuple[tuple[StorageRecord, int | None, Layout], ...] = ()
    """Memory, version and layout of what the op touched, where torch may hide what it saved."""
    cuts: tuple[Cut, ...] = ()
    digest: int = 0
    """The number of the digest of the op's result, if it has one."""
    data_digests: tuple[int, ...] = ()
    """The digests of the op's operands that have no history."""
    watches: tuple[object, ...] = ()
    exact: bool = True
    """The innermost step of the stack points at the very expression, not only at the line."""
    hooked: bool = False
    """Saved-tensor hooks were active."""
    in_backward: bool = False
    """For a write, the engine was running."""
    decorated: types.CodeType | None = None
    """For a grad-mode switch made by a decorator, the function that it decorates."""

    text: list[str] | None = None
    """The stack as torch formats it, if the user has anomaly mode on."""

    _key: tuple[tuple[int, int], ...] | None = None

    @property
    def key(self) -> tuple[tuple[int, int], ...]:
        """Equal for events that came from the same instructions."""
        if self._key is None:
            self._key = tuple([(id(code), lasti) for code, lasti, _ in self.stack])
        return self._key

    def __iter__(self) -> Iterator[str]:
        """Torch reads the "stack" only when the node has failed, which tells us which one did."""
        if self.interval is not None and self.interval.token.failed is None:
            self.interval.token.failed = self
        return iter(self.text or [])

    def copy(self) -> list[str]:
        """`torch.compile` treats the "stack" as a list."""
        return []


class QuickEvent(Event):
    """An event of light recording: bare code and offsets, which are sorted out only if asked for."""

    codes: list[types.CodeType]
    offsets: list[int]
    entry = module = None
    hooked = True

    @functools.cached_property
    def stack(self) -> Stack:  # type: ignore[override]
        steps = zip(self.codes, self.offsets, strict=True)
        return tuple((c, i, ()) for c, i in steps if role_of(c.co_filename) is not Role.NOISE)


@dataclass(eq=False)
class Cut:
    """A place where data stops being tracked.

    Its kind is "op" (detach, argmax, ...), "mode" (grad mode was off), "frozen" (a parameter that
    does not learn), "escape" (to Python or numpy), "entry" (back from there) or "flat" (an op whose
    derivative is zero).
    """

    kind: str
    event: Event | None
    """None if it happened before the recording."""
    discrete: bool = False
    """What comes out is a mask or indices."""
    upstream: set[int] = field(default_factory=set)
    """Ids of the graph upstream of this cut: a node's sequence number, or minus a leaf's address."""
    walks: int = 0
    inherited: tuple[Cut, ...] = ()
    """For an escape of data that had been cut already, those cuts."""
    escapes: tuple[Cut, ...] = ()
    """For an entry, the latest escapes before it."""
    source: Cut | None = None
    """For an entry, the escape that gave the very numbers which came back."""
    first_op: Event | None = None
    """For grad mode that was off, the first op that it kept out of the graph."""
    is_constant: bool = False
    """For `autograd.grad`: it was asked to build a graph, and its result depends on nothing."""
    is_target: bool = False
    """The cut's result has gone into a loss function as the target."""
    has_escaped: bool = False
    """The cut's result has gone on to Python or numpy, and from there into the loss."""
    distribution: tuple[str, bool] | None = None
    """For a call of `sample`: the distribution's name, and whether it has `rsample`."""
    subject: int = 0
    """For a frozen parameter, the id of its storage."""


class TensorRecord:
    """How one tensor came to be on a storage. Most ops make one, so the defaults stay on the class."""

    parent: TensorRecord | None = None
    restriction: str = ""
    version: int | None = None
    """For a view with a restriction, the version at which it was made."""
    own_counter: bool = False
    """The tensor came through `.data`, so its writes increment no version counter that a node checks."""
    flagged: Event | None = None
    """When `requires_grad` was last set."""
    cuts: tuple[Cut, ...] = ()
    constant: Event | None = None
    """For one number that was computed from no data at all, where it started."""
    depth: int = 0
    slot: int = 0
    """For a parameter or a view of one, that parameter's offset on the storage."""

    def __init__(self, event: Event | None, layout: Layout) -> None:
        self.event = event
        """None for a tensor that is older than the recording."""
        self.layout = layout

    def lineage(self) -> list[TensorRecord]:
        """From the first tensor on the storage to this one."""
        chain = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        return chain[::-1]


@dataclass(slots=True, eq=False)
class Write:
    """One in-place write to a storage, with the versions before and after it."""

    event: Event
    before: int | None
    after: int | None
    target: TensorRecord
    cause: str = ""
    """Why no node will notice it, if none will: "data", "fused", "statistics", "numpy", ..."""
    values: torch.Tensor | None = None
    """For such a write, a sample of what it replaced; with `only`, whether that was different."""
    only: int | None = None
    """For `p.data = new`, the one tensor that is affected."""
    index: Layout | None = None
    """For `x[index] = value`, the part of `x` that was written."""
    hidden: int = 0
    """How many later writes were forgotten."""

    @property
    def layout(self) -> Layout:
        return self.index or self.target.layout


@dataclass(slots=True, eq=False)
class DataLook:
    """What is known of the values of a tensor without history, at one version."""

    key: tuple[int, int | None]
    """The tensor's identity and version."""
    passes: int | None
    """How many backward passes had started at its first use. None once all of it has a digest."""
    is_finite: bool = False


class StorageRecord:
    """The record of one storage. It does not keep the storage alive."""

    born: bool = False
    digests: tuple[int, ...] = ()
    """The numbers of the digests behind its values, if they have no history."""
    look: DataLook | None = None
    """Since its latest write."""
    packs: dict[int, Event] | None = None
    """When a saved-tensor hook last took each tensor."""
    converted: Event | None = None
    """For float16 or float64 values, the op at which they first had that dtype."""
    is_only_updated: bool = False
    """It holds running statistics that nothing but their own update has used since the last."""
    prune_at: int = 4 * RECENT_WRITES
    part: Layout | None = None
    """For the record of one of several parameters on the storage, where that one lies."""

    def __init__(self, storage: weakref.ref[torch.UntypedStorage]) -> None:
        self.storage = storage
        self.records: dict[int, TensorRecord] = {}
        self.writes: list[Write] = []

    def of_parameter(self, layout: Layout) -> StorageRecord:
        """Each weight of a cuDNN RNN has a stretch of one storage, and a version of its own."""
        own = copy.copy(self)
        own.writes = [write for write in self.writes if write.target.layout.meets(layout)]
        own.part = layout
        return own

    def first_write_from(self, version: int, since: int = -1) -> Write | None:
        """The write that moved the counter off `version`, if exactly one can have."""
        found = [
            write
            for write in self.writes
            if write.before is not None
            and write.after is not None
            and write.before <= version < write.after
            and write.event.clock >= since
            and not write.target.own_counter
        ]
        return found[0] if len(found) == 1 else None
