"""Small copies of what ops took and gave, which stay on the device until a NaN needs explaining."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import torch

from ...torchapi import internals
from ...torchapi.internals import is_dense
from ...torchapi.layout import Layout
from .records import DataLook, Event, StorageRecord

K = TypeVar("K")
_MAX_PENDING = 2048
_KEPT = 512
_SMALL = 1 << 14
_TINY = 32
"""Python adds up this many numbers sooner than torch starts an op."""
_READABLE = {torch.half, torch.bfloat16, torch.float, torch.double}
_READABLE |= {torch.chalf, torch.cfloat, torch.cdouble}
_READ_AT_ONCE = {torch.bfloat16, torch.float, torch.double}
"""In float16, a sum of ordinary values overflows."""


class Digest(NamedTuple):
    """A small tensor's values, or else the least and the greatest, of each row if there is room."""

    values: torch.Tensor
    shape: torch.Size

    @property
    def is_exact(self) -> bool:
        return self.values.shape == self.shape

    @property
    def is_finite(self) -> bool:
        return bool(self.values.isfinite().all())

    @property
    def has_nan(self) -> bool:
        return bool(self.values.isnan().any())

    @property
    def has_positive_infinity(self) -> bool:
        return bool((self.values == math.inf).any())


def can_be_nan(tensor: torch.Tensor | None) -> bool:
    """Whether it holds floats that ordinary ops can read. 8-bit floats have no such ops."""
    return tensor is not None and tensor.dtype in _READABLE and is_dense(tensor)


def dense_and_sparse(
    gradients: Iterable[tuple[K, torch.Tensor | None]],
) -> tuple[list[tuple[K, torch.Tensor]], list[tuple[K, torch.Tensor]]]:
    """The gradients that can be tested, each with its key. A sparse one is given as its values."""
    dense, sparse = [], []
    for key, gradient in gradients:
        if gradient is not None and can_be_nan(gradient):
            dense.append((key, gradient))
        elif type(gradient) is torch.Tensor and gradient.is_sparse:
            values = getattr(gradient, internals.SPARSE_VALUES)()
            if can_be_nan(values):
                sparse.append((key, values))
    return dense, sparse


def digest(tensor: torch.Tensor, limit: int) -> Digest:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.numel() <= limit:
        return tuple.__new__(Digest, (tensor.clone(), tensor.shape))
    real = tensor.abs() if tensor.is_complex() else tensor
    if limit > _SMALL and real.dim() > 1 and real.is_contiguous() and 2 * len(real) < limit:
        return Digest(torch.stack(torch.aminmax(real.flatten(1), dim=1), 1), tensor.shape)
    return Digest(torch.stack(torch.aminmax(real)), tensor.shape)


def values_of(scalars: Sequence[torch.Tensor]) -> list[float]:
    """The number in each tensor, in one read from each device."""
    with contextlib.suppress(RuntimeError):  # most often they lie on one device, and have no axes
        if (stacked := internals.without_grad(torch.stack, list(scalars))).ndim == 1:
            return cast(list[float], stacked.real.tolist())
    found = {}
    for device in {scalar.device for scalar in scalars}:
        own = [one.reshape(()) if one.ndim else one for one in scalars if one.device == device]
        found[device] = iter(internals.without_grad(torch.stack, own).real.tolist())
    return [next(found[scalar.device]) for scalar in scalars]


def norms(tensors: Sequence[torch.Tensor]) -> list[float]:
    return values_of(internals.norms(tensors))


def is_finite_on_host(tensor: torch.Tensor) -> bool:
    """Reading the CPU waits for nothing, so a tensor there is tested at once, and needs no copy.

    False means that it may not be finite, or that it is not such a tensor.
    """
    if tensor.dtype not in _READ_AT_ONCE:
        return tensor.dtype not in _READABLE
    if not (tensor.is_cpu and is_dense(tensor)):
        return False
    if (count := tensor.numel()) == 1:
        return math.isfinite(tensor.item())
    if count <= _TINY and tensor.ndim <= 2:
        values = tensor.tolist()
        return math.isfinite(sum(values if tensor.ndim == 1 else map(sum, values)))
    return math.isfinite((tensor.detach() if tensor.requires_grad else tensor).sum().item())


def has_nan(tensor: torch.Tensor) -> bool:
    return can_be_nan(tensor) and digest(tensor, 0).has_nan


def is_finite(tensor: torch.Tensor) -> bool:
    return not can_be_nan(tensor) or digest(tensor, 0).is_finite


def first_bad_index(tensor: torch.Tensor) -> tuple[list[int], int]:
    """Where the first NaN is, or else the first infinity, and how many there are."""
    bad = tensor.detach().isnan()
    bad = bad if bad.any() else ~tensor.detach().isfinite()
    flat, index = int(bad.reshape(-1).to(torch.uint8).argmax()), []
    for size in reversed(tensor.shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return index[::-1], int(bad.sum())


def offenders(output: Digest, operands: Iterable[Digest]) -> str:
    """The first non-finite results, each with what went in."""
    values = output.values
    bad = values.isnan() if output.has_nan else ~values.isfinite()
    count, parts = int(bad.sum()), []
    for index in map(tuple, bad.nonzero()[: 3 if output.is_exact else 1].tolist()):
        given = ", ".join(filter(None, (_operand_at(one, output, index) for one in operands)))
        where = f" at {list(index)}" if index and output.is_exact else ""
        parts.append(f"{values[index].item():g}{where}" + (f" ({given})" if given else ""))
    return "; ".join(parts) + (f"; {count - 3} more" if count > 3 and output.is_exact else "")


def bad_rows(output: Digest) -> list[int]:
    """The positions along the first axis that hold a non-finite value, unless all or none do."""
    if output.values.dim() < (1 if output.is_exact else 2):
        return []
    is_bad = ~output.values.isfinite().reshape(len(output.values), -1).all(1)
    return [] if is_bad.all() else is_bad.nonzero()[:, 0].tolist()


def _operand_at(operand: Digest, output: Digest, index: tuple[int, ...]) -> str:
    values = operand.values
    if not values.numel():
        return "the input is empty"
    if operand.is_exact and output.is_exact:
        try:
            return f"input = {values.expand(output.shape)[index].item():g}"
        except RuntimeError:
            return ""
    if values.is_complex():
        return ""
    return f"input from {values.min().item():g} to {values.max().item():g}"


@dataclass(slots=True, eq=False)
class OpDigest:
    """An op's result, or a tensor without history as it enters the graph."""

    event: Event
    op: str
    output: Digest
    inputs: Sequence[Digest] = ()
    sources: tuple[int, ...] = ()
    """The numbers of the digests behind its operands that have no history."""
    data: tuple[StorageRecord | None, Layout] | None = None
    """For a tensor that enters the graph, where it is."""
    asked: bool = False
    """The user gave the op an infinity or a NaN, as for a mask."""
    look: DataLook | None = None
    """Where to note that it is finite."""
    ignored: tuple[object, torch.Tensor] | None = None
    """For a loss over labels: the label that it ignores, and whether every label was that one."""


class OpDigests:
    """The digests that have not been read, and those that may be non-finite. Others are dropped."""

    def __init__(self) -> None:
        self.count = 0
        self.pending: dict[int, OpDigest] = {}
        self.bad: dict[int, OpDigest] = {}
        self.has_looks = False
        """A pending digest is of a whole data set, and reading it saves digesting each batch."""

    def add(self, kept: OpDigest) -> int:
        if len(self.pending) >= _MAX_PENDING:
            self.read()
        self.count += 1
        self.pending[self.count] = kept
        self.has_looks |= kept.look is not None
        return self.count

    def read(self) -> None:
        """Keep those of the pending digests that may not be finite."""
        pending, self.pending, self.has_looks = self.pending, {}, False
        tensors = [kept.output.values for kept in pending.values()]
        sizes = norms(tensors) if tensors else []
        for (number, kept), size in zip(pending.items(), sizes, strict=True):
            if kept.look is not None:
                kept.look.is_finite = math.isfinite(size)
            elif not math.isfinite(size) and len(self.bad) < 2 * _MAX_PENDING:
                self.bad[number] = kept

    def drop(self, numbers: Iterable[int]) -> None:
        """Their graph has been freed, by a pass that was finite."""
        for number in filter(None, numbers):
            self.pending.pop(number, None)

    def forget_old(self) -> None:
        if len(self.bad) > _KEPT:
            self.bad = dict(list(self.bad.items())[-_KEPT:])
