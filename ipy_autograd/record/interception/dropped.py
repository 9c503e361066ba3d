"""Gradients that are gone when their pass ends, as FSDP's are once they have been sharded."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import torch
from torch.utils.hooks import RemovableHandle

from ...torchapi import internals
from ..containment import Containment
from ..evidence.digests import can_be_nan
from .pass_results import Results


class DroppedGradients:
    """Takes the norm of each as it arrives, in a run that has been seen to drop some."""

    def __init__(self, containment: Containment) -> None:
        self._containment = containment
        self._is_seen: bool | None = None
        self._handles: list[RemovableHandle] = []
        self._norms: dict[int, torch.Tensor] = {}

    @property
    def are_likely(self) -> bool:
        """Before the first pass has shown it, a process group is reason enough."""
        if self._is_seen is None:
            return torch.distributed.is_available() and torch.distributed.is_initialized()
        return self._is_seen

    def watch(self, nodes: Iterable[internals.Node]) -> None:
        """Call it before an outermost pass, and `close` after it."""
        for node in () if internals.compiles_backward() else nodes:
            if (leaf := internals.leaf_of(node)) is not None:
                hook = functools.partial(self._containment.run, self._note, id(leaf))
                self._handles.append(node.register_prehook(hook))

    def _note(self, key: int, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if (gradient := gradients[0]) is not None and can_be_nan(gradient):
            size = internals.norms([gradient])[0].nan_to_num()  # a norm may overflow by itself
            self._norms[key] = size.where(gradient.isfinite().all(), math.nan)

    def filled_in(self, results: Results) -> Results:
        """With its norm in the place of each gradient that is gone."""
        self._is_seen = any(gradient is None for _, gradient in results)
        if not self._norms:
            return results
        return [(leaf, self._norms.get(id(leaf)) if g is None else g) for leaf, g in results]

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._norms.clear()
