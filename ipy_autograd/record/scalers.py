"""Finds the `GradScaler` of a loop whose compiled code scales the loss, where no wrapper sees it."""

from __future__ import annotations

import torch

from ..torchapi import internals


class HiddenScale:
    """The scales that one loop may be using. An update writes the one that is in use, so the first
    step tells it from those of earlier runs."""

    def __init__(self, weight_version: int) -> None:
        self.scale: torch.Tensor | None = None
        self._weight_version = weight_version
        self._candidates = [
            (scale, internals.version(scale), scale.clone()) for scale in internals.all_scales()
        ]

    @property
    def step(self) -> int | None:
        """What tells one step of the scaler from the next. It is None if the loop has no scaler."""
        if self.scale is not None:
            return internals.version(self.scale)
        return -1 if self._candidates else None

    def settle(self, weight_version: int, visible: torch.Tensor | None) -> float | None:
        """If the scale has just become known, returns the factor that the earlier losses held.

        `visible` is a scale whose uses are seen, and so is not the one.
        """
        for scale, version, first in self._candidates:
            if scale is not visible and internals.version(scale) != version:
                self.scale, self._candidates = scale, []
                return first.item()
        if weight_version != self._weight_version:
            self._candidates = []
        return None
