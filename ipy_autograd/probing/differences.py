"""Measures how an output differs between two passes."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from .changes import summed_to

_MASKED = -1e8
_CHUNK = 1 << 24
"""Logits can fill much of a device, so this many elements are compared at a time."""


class Difference:
    """Sums of squares, along each axis that could hold the samples or the positions."""

    def __init__(
        self, before: torch.Tensor, now: torch.Tensor, lengths: Collection[int], is_fair: bool
    ) -> None:
        self.shape = before.shape
        self.is_fair = is_fair
        """Both passes drew the same random numbers."""
        self._others = [axis for axis, length in enumerate(before.shape) if length not in lengths]
        self._is_discrete = not (before.is_floating_point() or before.is_complex())
        kept = [axis for axis in range(before.dim()) if axis not in self._others]
        if kept and before.numel() > _CHUNK:
            axis = max(kept, key=lambda axis: before.shape[axis])
            step = max(before.shape[axis] * _CHUNK // before.numel(), 1)
            parts = map(self._sums, before.split(step, axis), now.split(step, axis))
            self._changes, self._sizes = torch.cat(list(parts), axis + 1)
        else:
            self._changes, self._sizes = self._sums(before, now)

    def _sums(self, before: torch.Tensor, now: torch.Tensor) -> torch.Tensor:
        """Those of the change, and of the larger of the two values."""

        def total(values: torch.Tensor) -> torch.Tensor:
            unit = float(values.abs().max()) or 1.0
            squares = (values / unit).abs().square()
            squares = squares.sum(self._others, keepdim=True) if self._others else squares
            return squares.cpu().double() * unit * unit

        if self._is_discrete:
            return torch.stack([total((before != now).float())] * 2)
        before, now = _unmasked(before), _unmasked(now)
        return torch.stack([total(now - before), torch.maximum(total(before), total(now))])

    def along(self, axes: Sequence[int]) -> torch.Tensor:
        """At each place, the change as a share of the output's size. It is 1 for integers that differ."""
        changes = summed_to(self._changes, axes)
        if self._is_discrete:
            return changes.clamp(max=1)
        sizes = summed_to(self._sizes, axes)
        return (changes / sizes.clamp(min=float(sizes.mean()) or 1.0)).sqrt()

    def largest(self) -> float:
        return float(self.along(range(min(len(self.shape), 2))).max())


def _unmasked(values: torch.Tensor) -> torch.Tensor:
    """In at least single precision, and without the masked scores that would dwarf the rest."""
    values = values.to(torch.promote_types(values.dtype, torch.float))
    is_masked = values.real <= _MASKED
    return values.masked_fill(is_masked | ~values.isfinite(), 0)
