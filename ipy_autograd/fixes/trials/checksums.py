"""Checksums of tensors that allow for rounding. Every element counts, and the work stays on the device."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy
import torch

from ...torchapi import internals

Checksum = numpy.ndarray
"""For each block of elements, a weighted sum and the norm."""
_MOST_BLOCKS = 1024
_CHUNK = 1 << 22
"""At most about this many elements are converted at a time."""
_STACKED = 1 << 20
"""At most this many elements of several tensors are copied side by side."""
_STAND_INS = {"nan": 271.8, "posinf": 314.1, "neginf": -161.8}
"""A number that is not finite would hide the others of its block."""


def checksum(tensor: torch.Tensor | None) -> Checksum:
    """A tensor of up to 1,024 elements has a block for each."""
    return checksums([tensor])[0]


def checksums(tensors: Iterable[torch.Tensor | None]) -> list[Checksum]:
    """Small tensors of one size share their kernels, and their wait for the device."""
    readable = list(map(_readable, tensors))
    found = [numpy.zeros((2, 0))] * len(readable)
    alike: dict[tuple[int, object, object], dict[int, torch.Tensor]] = collections.defaultdict(dict)
    for index, tensor in enumerate(readable):
        if tensor is not None:
            alike[tensor.numel(), tensor.dtype, tensor.device][index] = tensor
    for (count, _, _), members in alike.items():
        indices, at_once = list(members), max(_STACKED // count, 1)
        for batch in (indices[at : at + at_once] for at in range(0, len(indices), at_once)):
            rows = [members[index].reshape(-1) for index in batch]
            stacked = torch.stack(rows) if len(rows) > 1 else rows[0][None]
            for index, one in zip(batch, _of_rows(stacked), strict=True):
                found[index] = one
    return found


def _readable(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None or tensor.is_meta or tensor.is_quantized or internals.is_lazy(tensor):
        return None
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if not internals.is_dense(tensor) or not tensor.numel():
        return None
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _of_rows(rows: torch.Tensor) -> numpy.ndarray:
    size = -(-rows.shape[1] // _MOST_BLOCKS)
    weights, parts = _weights(size).to(rows.device), []
    for chunk in rows.split(size * max(_CHUNK // size, 1), dim=1):
        values = chunk.float().nan_to_num(**_STAND_INS)
        padded = torch.nn.functional.pad(values, (0, -values.shape[1] % size))
        blocks = padded.view(len(rows), -1, size)
        parts.append(torch.stack([(blocks * weights).sum(2), blocks.norm(dim=2)], 1))
    return torch.cat(parts, 2).cpu().double().numpy()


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
    if numpy.array_equal(one, other):
        return 0.0
    sizes = numpy.nan_to_num(other[1])
    scale = sizes + numpy.median(sizes) + 1e-2 * min(1, sizes.max()) + 1e-7
    with numpy.errstate(invalid="ignore"):
        gaps = numpy.where(one == other, 0, numpy.abs(one - other))
    return float(numpy.nan_to_num(gaps / scale, nan=0.0, posinf=math.inf).max())


def of_numbers(numbers: Any) -> Checksum:
    values = numpy.nan_to_num(numpy.array(numbers, dtype=float), **_STAND_INS)  # type: ignore[call-overload]
    return numpy.stack([values, numpy.abs(values)])
