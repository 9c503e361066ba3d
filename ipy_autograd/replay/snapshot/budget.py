"""Counts the bytes that a snapshot copies, finds a place for them, and refuses what would not fit."""

from __future__ import annotations

import collections
from collections.abc import Callable

import torch

from ...errors import is_out_of_memory
from ...render.words import size_text
from ...torchapi.layout import bytes_of
from ..devices import HOST, free_memory, free_on_host, synchronize
from ..watchdog import HOST_IS_FULL, Watchdog

_WORTH_ASKING = 16 << 20
"""Free memory is looked up once in this many bytes."""
_SHARE_OF_FREE = 0.5
"""The replay's own activations need room too. What an accelerator cannot take goes to the host."""


class MemoryBudget:
    """The bytes that one snapshot may still copy."""

    def __init__(self, watchdog: Watchdog, may_use_devices: bool = True) -> None:
        self.watchdog, self._may_use_devices = watchdog, may_use_devices
        self.has_used_devices = False
        self.used = 0
        self._unchecked = collections.Counter[torch.device]()
        self._room: dict[torch.device, float] = {}

    def spend(self, size: int, device: torch.device = HOST, what: str = "its snapshot") -> None:
        self._count(size, what)
        self._require(size, device, what)

    def copy(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """A storage's bytes. They are whole on return, whichever stream writes to it next."""
        synchronize(storage.device)
        copy = self._copy(storage)
        synchronize(storage.device)
        return copy

    def _copy(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """On the storage's own device if that has room to spare, and else on the host."""
        size, device, what = storage.nbytes(), storage.device, "its snapshot"
        self._count(size, what)
        if device != HOST and self._may_use_devices:
            if device not in self._room:
                self._room[device] = self._free(device) * _SHARE_OF_FREE
            if size <= self._room[device]:
                self._room[device] -= size
                self.has_used_devices = True
                try:
                    return bytes_of(storage).clone()
                except RuntimeError as error:  # the replay has filled it since
                    if not is_out_of_memory(error):
                        raise
                    self._room[device] = 0
        self._require(size, HOST, what)
        return bytes_of(storage).to(HOST, copy=True)

    def _count(self, size: int, what: str) -> None:
        limit = self.watchdog.budget.memory
        if limit is not None and self.used + size > limit:
            self.watchdog.abort(
                f"{what} would need {size_text(self.used + size)}, over the memory budget of "
                f"{size_text(limit)}",
                "memory",
            )
        self.used += size

    def _require(self, size: int, device: torch.device, what: str) -> None:
        self._unchecked[device] += size
        if self._unchecked[device] < _WORTH_ASKING:
            return
        self._unchecked[device] = 0
        free = self._free(device)
        # A full host kills the kernel. A full accelerator raises, so there it is worth a try.
        if size > free * _SHARE_OF_FREE if device == HOST else 0 < free < size:
            self.watchdog.abort(
                f"{what} would need {size_text(size)} more, and {device} has only "
                f"{size_text(free)} free",
                "memory",
            )

    def _free(self, device: torch.device) -> int:
        with self.watchdog.released():
            return free_memory(device)

    def watch_host(self) -> Callable[[], str | None]:
        """A check for the watchdog: running out of host memory would kill the kernel."""
        reserve = min(free_on_host() // 4, 2 << 30)
        return lambda: HOST_IS_FULL if free_on_host() < reserve else None
