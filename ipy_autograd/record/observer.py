"""What the recorder tells its observers."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from ..patches import Function, Patches
from ..torchapi.calls import Args, Call, Kwargs
from ..torchapi.internals import Node
from .evidence.health import Reading
from .evidence.ledger import Ledger
from .evidence.records import Event, StorageRecord, TensorRecord, Write

AnObserver = TypeVar("AnObserver", bound="Observer")


@dataclass(slots=True)
class Op:
    """One torch call that has returned."""

    call: Call
    args: Args
    kwargs: Kwargs
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    event: Event
    has_node: bool = False
    wrote: bool = False


@dataclass(slots=True)
class PendingWrite:
    """A write that is about to happen."""

    tensor: torch.Tensor
    memory: StorageRecord
    target: TensorRecord
    before: int | None
    part: torch.Tensor | None
    """For `tensor[index] = ...`, the view that is written."""
    cause: str = ""
    values: torch.Tensor | None = None


@dataclass
class BackwardPass:
    """One run of the engine."""

    event: Event
    roots: Sequence[object]
    graph: dict[Node, Node | None]
    nodes: dict[Node, Event | None]
    """The nodes that will run, each with the event that made it."""
    wanted: Collection[Node]
    """`nodes` and `receivers` together."""
    receivers: list[Node]
    """The nodes that get a final gradient."""
    retains: bool
    accumulates: bool
    """The pass is a `backward`, which adds to `.grad`, and not `autograd.grad`."""
    keep_graph: bool = False
    """An observer wants the graph to outlive the pass."""
    results: list[tuple[Node, torch.Tensor | None]] | None = None
    """Each receiver with its gradient, once the pass has succeeded."""
    norms: dict[Node, float] = field(default_factory=dict)
    """The norm of each of those gradients that holds floats."""
    reading: Reading | None = None
    spoilt: Sequence[Node] = ()
    """The receivers whose gradients are not finite."""
    gradients: list[tuple[torch.Tensor, int | None]] = field(default_factory=list)
    """Each `.grad` that the pass adds to, with its version."""

    @functools.cached_property
    def kinds(self) -> dict[type, Node]:
        """One of `nodes` for each of their types."""
        return dict(zip(map(type, self.nodes), self.nodes, strict=True))


class Observer:
    """Watches a recording for one thing. The recorder calls the methods that it overrides."""

    is_only_for_replays = False

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger

    def on_start(self) -> None:
        """A run, or another cell of it, begins."""

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        """The recorder is being turned on. `when` says whether the calling thread is being recorded."""

    def on_light(self) -> None:
        """Light recording takes over, and some steps will go by unobserved."""

    def conclude(self) -> None:
        """The incidents are about to be read."""

    def before_call(self, func: Function, args: Args, kwargs: Kwargs) -> None:
        """In a replay, any torch function is about to run."""

    def before_change(self, call: Call, targets: list[torch.Tensor], args: Args) -> None:
        """The values or the attributes of tensors are about to change."""

    def before_write(self, call: Call, write: PendingWrite, args: Args, kwargs: Kwargs) -> None:
        """One tensor's values are about to change."""

    def after_write(self, pending: PendingWrite, write: Write) -> None:
        """One tensor's values have just changed."""

    def after_op(self, op: Op) -> None:
        """A call has made or written tensors."""

    def after_tracked_op(self, op: Op) -> None:
        """Like `after_op`, for a call that has made a node."""

    def after_untracked_op(self, op: Op) -> None:
        """Like `after_op`, for a call that has made none."""

    def after_routine_op(self, call: Call, args: Args, result: torch.Tensor, event: Event) -> None:
        """Is called instead of those for a common op, such as `relu`, whose tensors all require grad
        and that is given no float. `args` includes the values of its keywords."""

    def on_node(self, event: Event) -> None:
        """A node is being made."""

    def on_escape(self, name: str, tensor: torch.Tensor, result: object) -> None:
        """A tensor's values have gone to Python or numpy."""

    def on_grad_mode(self, enabled: bool, leaving: bool, frame: types.FrameType | None) -> None:
        """Grad mode changes. `leaving` says that a `with` block is ending."""

    def on_inference_mode(self, frame: types.FrameType | None) -> None:
        """Inference mode has been turned on."""

    def before_backward(self, backward: BackwardPass) -> None:
        """The engine is about to run."""

    def after_backward(self, backward: BackwardPass) -> None:
        """The engine has just run, or failed."""

    def after_light_pass(
        self, event: Event, reading: Reading, reached: Sequence[torch.Tensor]
    ) -> None:
        """Light recording has measured a pass. `reached` has the tensor of each of its gradients."""

    def before_zero_grad(self, optimizer: torch.optim.Optimizer) -> None:
        """`zero_grad` is about to run. In a replay, `before_change` is called for each gradient instead."""

    def before_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        """An optimizer's `step` is about to run."""

    def after_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        """An optimizer's `step` has just run."""


class Observers:
    """The observers of one recording, one of each class."""

    def __init__(self, ledger: Ledger, wanted: Iterable[type[Observer] | Observer]) -> None:
        """A class is built here. An observer that belongs to no rule may come ready made."""
        self.ledger = ledger
        self.all: dict[type[Observer], Observer] = {}
        for one in wanted:
            if isinstance(one, Observer):
                self.all[type(one)], one.ledger = one, ledger
            elif ledger.is_replay or not one.is_only_for_replays:
                self.get(one)

    def get(self, kind: type[AnObserver]) -> AnObserver:
        if kind not in self.all:
            self.all[kind] = kind(self.ledger, self)
        found = self.all[kind]
        assert isinstance(found, kind)
        return found

    def calling(self, method: Callable[..., None]) -> list[Callable[..., None]]:
        """Each observer's own version of one of `Observer`'s methods."""
        name = method.__name__
        return [getattr(o, name) for o in self.all.values() if getattr(type(o), name) is not method]
