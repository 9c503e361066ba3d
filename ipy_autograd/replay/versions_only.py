"""Lets a replay look for a line in a fraction of the memory that its step took.

Most errors concern versions, views and the shape of the graph. So once a forward pass has grown
large, its nodes keep only the versions of what they save. The gradients are then meaningless, and
the weights are given zeros in their place.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable

import torch

from ..patches import Patches
from ..record.observer import BackwardPass, Observer, Op, PendingWrite
from ..torchapi import graphs, internals, saved_values
from ..torchapi.calls import Args, Call, Kwargs
from ..torchapi.internals import Node
from ..torchapi.message import Message
from ..torchapi.saved_values import VersionOnly

_MOST_BYTES = 32 << 20
"""Values are dropped each time that a forward pass has computed this much."""
_LEAST_BYTES = 16 << 10
"""A smaller result is not counted."""
_DONE = "ipy_autograd.versions_only"


class VersionsOnly(Observer):
    """Drops the values that the nodes of a replay save."""

    def __init__(self, wording: Message | None) -> None:
        self._wording, self._bytes = wording, 0
        self._pending: list[Node | None] = []
        self._by_storage: dict[int, list[weakref.ref[VersionOnly]]] = collections.defaultdict(list)
        self._has_dropped = False
        self._hooks = Patches()

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        patches.callback(self._pending.clear)
        patches.callback(self._hooks.close)

    def after_tracked_op(self, op: Op) -> None:
        for output in op.outputs:
            is_plain = type(output) is torch.Tensor and internals.is_dense(output)
            if is_plain and output.nbytes >= _LEAST_BYTES and internals.base_of(output) is None:
                self._bytes += output.nbytes
                self._pending.append(internals.grad_fn(output))
        if self._bytes > _MOST_BYTES and not internals.in_transform():
            nodes = list(filter(self._is_due, graphs.walk(self._pending, enters=self._is_due)))
            saved_values.replace(nodes, self._stand_in)
            for node in nodes:
                node.metadata[_DONE] = True
            self._pending.clear()
            self._bytes = 0

    def _is_due(self, node: Node) -> bool:
        return self.ledger.timeline.event_of(node) is not None and _DONE not in node.metadata

    def _stand_in(self, tensor: torch.Tensor) -> VersionOnly | None:
        """Integers stay, since a kernel may use them as addresses."""
        memory = self.ledger.find(tensor)
        is_older = memory is not None and not memory.born
        if is_older or not (tensor.is_floating_point() or tensor.dtype is torch.bool):
            return None
        kept, self._has_dropped = VersionOnly(tensor, self._wording), True
        self._by_storage[id(tensor.untyped_storage())].append(weakref.ref(kept))
        return kept

    def before_write(self, call: Call, write: PendingWrite, args: Args, kwargs: Kwargs) -> None:
        for reference in self._by_storage.pop(id(internals.storage_of(write.tensor)), ()):
            if (kept := reference()) is not None:
                kept.take_values_back()

    def before_backward(self, backward: BackwardPass) -> None:
        """A pass that is bound to fail keeps no gradients, for which there may be no room."""
        self._pending.clear()
        self._bytes = 0
        if self._has_dropped and backward.accumulates and not internals.in_backward():
            saved = (one for node in backward.nodes for one in internals.saved_by(node))
            hook = _drop if any(one.problem for one in saved) else _zero
            for node in backward.receivers:
                self._hooks.callback(node.register_prehook(hook).remove)

    def after_backward(self, backward: BackwardPass) -> None:
        if not internals.in_backward():
            self._hooks.close()


def _drop(gradients: tuple[torch.Tensor | None, ...]) -> tuple[None]:
    return (None,)


def _zero(gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if one is None else torch.zeros_like(one) for one in gradients)
