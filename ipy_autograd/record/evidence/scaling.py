"""What is known of loss scaling, under which a step that overflows is skipped by design."""

from __future__ import annotations

import gc
from collections.abc import Container, Sequence

import torch
from torch.amp.grad_scaler import GradScaler

from ...torchapi import graphs, internals
from ..containment import COMPILED_CODE

_LEAST_SCALE = 128
"""A float16 loss that is multiplied by this much is taken to be scaled against underflow."""


class Scaling:
    """Follows the `GradScaler` of a run, and notices other ways in which its loss is scaled."""

    def __init__(self, unseen: Container[str]) -> None:
        self._unseen = unseen
        self.has_float16 = False
        """An op has been seen to give float16."""
        self.restart()

    def restart(self) -> None:
        self.scale: torch.Tensor | None = None
        """The scale of the `GradScaler` that has scaled the coming loss, if one has."""
        self._latest: tuple[torch.Tensor, int | None] | None = None
        """The scale that is in use, and the version that it has until the scaler's next update."""
        self._was_announced = self._has_seen_updates = False
        self._is_by_hand = self._is_hidden = False
        self._exists: bool | None = None
        """Whether the program has a `GradScaler`, once that has been asked."""

    def note_scale(self, scale: torch.Tensor | None) -> None:
        self.scale, self._was_announced = scale, True
        if scale is not None:
            self._latest = scale, internals.version(scale)

    def note_update(self, scale: torch.Tensor | None = None) -> bool:
        """An optimizer or a scaler has made its update outside compiled code. Returns whether that
        shows for the first time that the losses so far were scaled, as by compiled code."""
        is_unannounced = scale is not None and not self._was_announced
        is_news = is_unannounced and self._latest is None
        if scale is not None:
            self._latest = (scale, internals.version(scale)) if is_unannounced else self._latest
            self._was_announced = False
        self._has_seen_updates = True
        return is_news

    def note_roots(self, roots: Sequence[object]) -> None:
        """Call it before an outermost pass, which frees the factor that the loss was scaled by."""
        is_hidden = COMPILED_CODE in self._unseen and not self._has_seen_updates
        nodes = list(filter(None, map(graphs.node_of, roots))) if self.scale is None else []
        self._is_by_hand = self.has_float16 and any(
            graphs.constant_factor(n) >= _LEAST_SCALE for n in nodes
        )
        self._is_hidden = is_hidden and any(map(internals.may_scale, nodes))

    @property
    def is_by_other_means(self) -> bool:
        """Whether the loss of the running pass may have been scaled by something that was not seen.

        It may search the heap, so ask only about a pass that is not finite.
        """
        if self._is_hidden and self._exists is None:
            scalers = (one for one in gc.get_objects() if issubclass(type(one), GradScaler))
            self._exists = any(one.is_enabled() for one in scalers)
        return self._is_by_hand or (self._is_hidden and bool(self._exists))

    def scale_of(self, loss: torch.Tensor | None) -> torch.Tensor | None:
        """Also for a loss that was scaled together with another, or by compiled code."""
        if self.scale is not None or self.step is None or self._latest is None or loss is None:
            return self.scale
        return self._latest[0] if internals.may_scale(internals.grad_fn(loss)) else None

    @property
    def has_scaler(self) -> bool:
        return self._latest is not None

    @property
    def step(self) -> int | None:
        """What tells one step of the `GradScaler` from the next, if it may yet skip this pass."""
        scale, version = self._latest or (None, None)
        return version if scale is not None and internals.version(scale) == version else None
