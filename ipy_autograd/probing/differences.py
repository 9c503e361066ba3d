"""Measures how an output differs between two passes."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from .changes import summed_to

_MASKED = -1e8


class Difference:
    """Sums of squares, along each axis that could hold the samples or the positions."""

    def __init__(
        self, before: torch.Tensor, now: torch.Tensor, lengths: Collection[int], is_fair: bool
    ) -> None:
        self.shape = before.shape
        self.is_fair = is_fair
        """Both passes drew the same random numbers."""
        others = [axis for axis, length in enumerate(before.shape) if length not in lengths]

        def total(values: torch.Tensor) -> torch.Tensor:
            squares = values.abs().square()
            return (squares.sum(others, keepdim=True) if others else squares).cpu().double()

        self._sizes: torch.Tensor | None = None
        if not (before.is_floating_point() or before.is_complex()):
            self._changes = total((before != now).float())
            return
        before, now = (_unmasked(one) for one in (before, now))
        unit = max(float(before.abs().max()), float(now.abs().max())) or 1.0
        self._changes = total((now - before) / unit)
        self._sizes = torch.maximum(total(before / unit), total(now / unit))

    def along(self, axes: Sequence[int]) -> torch.Tensor:
        """At each place, the change as a share of the output's size. It is 1 for integers that differ."""
        changes = summed_to(self._changes, axes)
        if self._sizes is None:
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
