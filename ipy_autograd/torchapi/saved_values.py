"""Takes the values out of the tensors that a graph has saved, and leaves the graph as it is."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from . import held, internals
from .internals import Node
from .layout import Layout
from .message import Message

_LEAST_BYTES = 4096
_FREED = Message(
    "ipy_autograd has freed the values that this graph had saved. Run its forward pass again."
)


class Freed(internals.StandIn):
    """Stands for a saved tensor that is gone for good."""

    @property
    def problem(self) -> Message | None:
        return _FREED

    def unpack(self) -> torch.Tensor:
        raise RuntimeError(_FREED.text)


class VersionOnly(internals.StandIn):
    """Stands for a saved tensor by its shape and its version counter. Backward is given ones."""

    def __init__(self, tensor: torch.Tensor, wording: Message | None) -> None:
        """`wording` is an error of torch's, whose text is used if this tensor fails in that way."""
        self._wording, self._version = wording, internals.version(tensor) or 0
        self._storage, self._layout = weakref.ref(tensor.untyped_storage()), Layout.of(tensor)
        self.tensor: torch.Tensor = tensor.detach()
        self.tensor.data = tensor.new_ones(()).expand(tensor.shape)  # this keeps the counter

    def take_values_back(self) -> None:
        """Call it before a write to its memory, which a diagnosis will then want to look at."""
        if (storage := self._storage()) is not None:
            shape, stride = tuple(self._layout.shape), tuple(self._layout.stride)
            view = self.tensor.new_empty(0).set_(storage, self._layout.offset, shape, stride)
            self.tensor.data = view

    @property
    def problem(self) -> Message | None:
        now = internals.version(self.tensor) or 0
        if now == self._version:
            return None
        return Message.of_stale(tuple(self.tensor.shape), self._version, now, self._wording)

    def unpack(self) -> torch.Tensor:
        with internals.unobserved():
            if problem := self.problem:
                raise RuntimeError(problem.text)
            shape, stride = tuple(self._layout.shape), tuple(self._layout.stride)
            if self._layout.overlaps_itself():
                return self.tensor
            return self.tensor.new_empty_strided(shape, stride).fill_(1)


def activations(
    nodes: Iterable[Node], with_checkpoints: bool = True
) -> Iterator[tuple[Node, Any, torch.Tensor]]:
    """Each node with each of its saved tensors, raw and as a tensor, that is dense and no weight."""
    regions: set[int] = set()
    for node in nodes:
        own = list(internals.raw_saved_by(node))
        own += (
            one
            for raw in own[:]
            if with_checkpoints
            for one in held.checkpoint_inputs(raw, regions)
        )
        for raw in own:
            if raw.unpack_hook is None and (tensor := raw.data) is not None:
                base = tensor if (base := internals.base_of(tensor)) is None else base
                is_weight = isinstance(base, torch.nn.Parameter)
                if type(tensor) is torch.Tensor and internals.is_dense(tensor) and not is_weight:
                    yield node, raw, tensor


def replace(
    nodes: Iterable[Node],
    stand_in: Callable[[torch.Tensor], internals.StandIn | None],
    with_checkpoints: bool = False,
) -> None:
    """Small tensors stay, and so do stale ones, which are the evidence of their error."""
    stale: dict[Node, bool] = {}
    for node, raw, tensor in activations(nodes, with_checkpoints):
        if tensor.untyped_storage().nbytes() < _LEAST_BYTES:
            continue
        if node not in stale:
            stale[node] = any(one.problem for one in internals.saved_by(node))
        if not stale[node] and (kept := stand_in(tensor)) is not None:
            raw.register_hooks(_giving(kept), type(kept).unpack)


def _giving(kept: object) -> Callable[[torch.Tensor], object]:
    return lambda tensor: kept


def free(nodes: Iterable[Node]) -> int:
    """Let go of the activations that some nodes have saved. Returns the bytes that this gave back."""
    sizes: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}

    def stand_in(tensor: torch.Tensor) -> Freed:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = weakref.ref(storage), storage.nbytes()
        return Freed()

    replace(nodes, stand_in, with_checkpoints=True)
    return sum(size for storage, size in sizes.values() if storage() is None)
