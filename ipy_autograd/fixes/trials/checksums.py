"""Checksums of tensors that allow for rounding. Every element counts, and the work stays on the device."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy
import torch

from ...torchapi import internals

Checksum = numpy.ndarray
"""For each block of elements, a weighted sum and the norm."""
_MOST_BLOCKS = 1024
_CHUNK = 1 << 22
"""At most about this many elements are converted at a time."""
_STAND_INS = {"nan": 271.8, "posinf": 314.1, "neginf": -161.8}
"""A number that is not finite would hide the others of its block."""


def checksum(tensor: torch.Tensor | None) -> Checksum:
    """A tensor of up to 1,024 elements has a block for each."""
    if tensor is None or tensor.is_meta or tensor.is_quantized or internals.is_lazy(tensor):
        return numpy.zeros((2, 0))
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if not internals.is_dense(tensor) or not tensor.numel():
        return numpy.zeros((2, 0))
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    size = -(-tensor.numel() // _MOST_BLOCKS)
    weights, parts = _weights(size).to(tensor.device), []
    for chunk in tensor.reshape(-1).split(size * max(_CHUNK // size, 1)):
        values = chunk.float().nan_to_num(**_STAND_INS)
        blocks = torch.nn.functional.pad(values, (0, -len(values) % size)).view(-1, size)
        parts.append(torch.stack([(blocks * weights).sum(1), blocks.norm(dim=1)]))
    return torch.cat(parts, 1).cpu().double().numpy()


@functools.lru_cache(16)
def _numbers(size: int) -> numpy.ndarray:
    generator = numpy.random.default_rng(0)
    return (generator.uniform(1, 2, size) * generator.choice((-1, 1), size)).astype("float32")


def _weights(size: int) -> torch.Tensor:
    """They differ from place to place, so that elements which change places change the sum."""
    return torch.from_numpy(_numbers(size) / 2)


def distance(one: Any, other: Any) -> float:
    """The largest difference between two checksums, relative to the size of their values."""
    if one is None or one.shape != other.shape:
        return math.inf
    if not one.size:
        return 0.0
    sizes = numpy.nan_to_num(other[1])
    scale = sizes + numpy.median(sizes) + 1e-2 * min(1, sizes.max()) + 1e-7
    with numpy.errstate(invalid="ignore"):
        gaps = numpy.where(one == other, 0, numpy.abs(one - other))
    return float(numpy.nan_to_num(gaps / scale, nan=0.0, posinf=math.inf).max())


def of_numbers(numbers: Any) -> Checksum:
    values = numpy.nan_to_num(numpy.array(numbers, dtype=float), **_STAND_INS)  # type: ignore[call-overload]
    return numpy.stack([values, numpy.abs(values)])
