"""The second line of defence of a rollback, for the writes that no recorder sees.

Before the first attempt of a request, each small storage in reach is copied, and each large one gets
a checksum. After every attempt they are compared, and a small one that differs is put back.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ..torchapi.layout import bytes_of
from .devices import HOST
from .snapshot.undo import UndoLog

_SMALL, _MOST_COPIED = 256 << 10, 16 << 20
"""The bytes of a storage that is copied, and of all such copies."""
_MOST_READ_ON_HOST = 2 << 30
"""Beyond this many bytes, checksums on the CPU would take longer than a replay."""
_BLOCK = 4093
"""A checksum is the sum of each block of this many words. Rows of a usual length do not line up
with a prime, so rows that change places change the sums."""


@dataclass
class _Original:
    """What a storage held before the first attempt."""

    storage: weakref.ref[torch.UntypedStorage]
    size: int
    shape: list[int]
    is_copy: bool
    values: torch.Tensor

    def read(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return bytes_of(storage) if self.is_copy else _checksum(storage)


class Verifier:
    """Knows the values of the tensors that the attempts of one request could reach."""

    def __init__(self) -> None:
        self.is_complete = True
        """Every tensor in reach has been compared."""
        self._originals: dict[int, _Original] = {}
        self._copied = self._read_on_host = 0

    def note(self, tensors: Iterable[torch.Tensor], are_all: bool) -> None:
        """The tensors must have a storage, and `are_all` says that no others are in reach."""
        self.is_complete &= are_all
        for tensor in sorted(tensors, key=lambda one: one.untyped_storage().nbytes()):
            storage = tensor.untyped_storage()
            known = self._originals.get(id(storage))
            if known is None or known.storage() is not storage:
                self._note(storage, list(tensor.shape))

    def _note(self, storage: torch.UntypedStorage, shape: list[int]) -> None:
        size = storage.nbytes()
        is_on_host = storage.device == HOST
        is_shared = is_on_host and storage.is_shared()
        is_copy = size <= _SMALL and self._copied + size <= _MOST_COPIED and not is_shared
        if is_copy:
            self._copied += size
        elif is_on_host:
            self._read_on_host += size
            if self._read_on_host > _MOST_READ_ON_HOST:
                self.is_complete = False
                return
        values = bytes_of(storage).clone() if is_copy else _checksum(storage)
        self._originals[id(storage)] = _Original(weakref.ref(storage), size, shape, is_copy, values)

    def verify(self, undo: UndoLog) -> None:
        """Call it when the rollback has ended. It waits once for each device."""
        differences = collections.defaultdict(list)
        for original in self._originals.values():
            storage = original.storage()
            if storage is not None and storage.nbytes() != original.size:
                undo.fail(f"native code had resized a {original.shape} tensor unseen")
            elif storage is not None:
                differs = original.read(storage).ne(original.values).any()
                differences[storage.device].append((original, storage, differs))
        for compared in differences.values():
            verdicts = torch.stack([differs for *_, differs in compared]).tolist()
            for (original, storage, _), has_changed in zip(compared, verdicts, strict=True):
                if has_changed and original.is_copy:
                    bytes_of(storage).copy_(original.values)
                elif has_changed and storage.device == HOST and storage.is_shared():
                    self.is_complete = False  # another process may have written to it
                elif has_changed:
                    undo.fail(f"native code had written to a {original.shape} tensor unseen")


def _checksum(storage: torch.UntypedStorage) -> torch.Tensor:
    """Sums of 32-bit words that wrap round, so any change of one word changes the result."""
    data = bytes_of(storage)
    whole = len(data) - len(data) % (4 * _BLOCK)
    sums = data[:whole].view(torch.int32).view(-1, _BLOCK).sum(1, dtype=torch.int32)
    return torch.cat([sums.view(torch.uint8), data[whole:]])
