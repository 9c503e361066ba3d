"""Gives a part of an input other values, of a kind that the model is likely to accept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from .inputs import HIDING, Input

Axes = tuple[int, ...]
_DRAWS = 8


@dataclass(frozen=True, eq=False)
class Change:
    """New values for some samples or positions of some inputs."""

    axes: Mapping[Input, Axes]
    where: torch.Tensor | None = None
    """Which places along those axes get new values. None stands for every element."""
    is_gentle: bool = False
    """Only values that the input holds elsewhere are used, which keeps it inside any domain."""

    def applied(self, given: Input, tensor: torch.Tensor) -> torch.Tensor:
        if given not in self.axes:
            return tensor
        axes = tuple(range(tensor.dim())) if self.where is None else self.axes[given]
        first = tuple(range(len(axes)))
        moved = tensor.cpu().movedim(axes, first)
        rows = moved.reshape(moved.shape[: len(axes)].numel(), -1)
        generator = torch.Generator().manual_seed(given.number)
        if not given.is_float:
            others = _other_integers(rows, generator)
        elif self.is_gentle:
            others = _other_rows(rows, generator)
        else:
            others = _other_floats(rows, generator, self.where is None)
        if self.where is not None:
            others = torch.where(self.where.reshape(-1, 1), others, rows)
        return torch.empty_like(tensor).copy_(others.reshape(moved.shape).movedim(first, axes))


@dataclass(frozen=True, eq=False)
class Shortening:
    """Takes the last place off some axes of some inputs."""

    axes: Mapping[Input, Axes]

    def applied(self, given: Input, tensor: torch.Tensor) -> torch.Tensor:
        for axis in self.axes.get(given, ()):
            tensor = tensor.narrow(axis, 0, tensor.shape[axis] - 1)
        return tensor


def summed_to(values: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """The sum over all other axes, with these in the order given."""
    moved = values.movedim(tuple(axes), tuple(range(len(axes))))
    return moved.reshape(*moved.shape[: len(axes)], -1).sum(-1)


def _other_rows(
    rows: torch.Tensor, generator: torch.Generator, fixed: torch.Tensor | None = None
) -> torch.Tensor:
    """For each row, a copy of one that differs from it. `fixed` elements neither move nor go."""
    others = rows.clone()
    for _ in range(_DRAWS):
        same = (others == rows).all(1).nonzero()[:, 0]
        donors = torch.randint(len(rows), same.shape, generator=generator, device="cpu")
        if fixed is None:
            others[same] = rows[donors]
        else:
            others[same] = torch.where(fixed[same] | fixed[donors], rows[same], rows[donors])
    return others


def _other_integers(rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Each column may have a vocabulary of its own, so values stay in their column if they can."""
    if rows.dtype is torch.bool:
        return ~rows
    fixed = _is_filler(rows)
    others = _other_rows(rows, generator, fixed)
    unchanged = (others == rows).all(1, keepdim=True) & ~fixed
    neighbours = torch.where(rows > 0, rows - 1, (rows == 0).to(rows.dtype) + rows)
    return torch.where(unchanged, neighbours, others)


def _is_filler(rows: torch.Tensor) -> torch.Tensor:
    """Where the ids have runs of their commonest value. A model may count such padding, or the
    placeholders of an image."""
    values, counts = rows.unique(return_counts=True)
    found = rows == values[counts.argmax()]
    if len(values) <= 3:
        return torch.zeros_like(found)
    flat, (most, second) = found.flatten(), counts.topk(2).values.tolist()
    in_runs = int((flat[1:] & flat[:-1]).sum())
    return found & (most > 2 * second and 2 * in_runs >= most)


def _other_floats(rows: torch.Tensor, generator: torch.Generator, is_free: bool) -> torch.Tensor:
    """Larger values than the input has, so that its maximum and its spread change too. Unless
    `is_free`, whole numbers stay whole, and an input with no negative value gets none."""
    others = _other_rows(rows, generator)
    ordinary = rows.isfinite() & others.isfinite() & (rows.real > HIDING) & (others.real > HIDING)
    is_whole = not rows.is_complex() and bool((rows == rows.round()).all())
    if is_whole and not is_free and bool((others != rows).any(1).all()):
        return others
    size = float(rows[ordinary].abs().double().mean().nan_to_num()) or 1.0
    noise = torch.randn(rows.shape, generator=generator, device="cpu")
    if is_free or rows.is_complex() or bool((rows < 0).any()):
        others = 2 * others + size * noise
    else:
        others = (others + size * noise.abs() / 4) * (noise / 2).exp()
    return torch.where(ordinary, others.to(rows.dtype), rows)
