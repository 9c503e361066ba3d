"""Copies of tensors, each in the nearest place that has room: its device, the host, or a file."""

from __future__ import annotations

import collections
import functools
import os
import shutil
import tempfile
from dataclasses import dataclass

import torch

from ..errors import is_out_of_memory
from ..replay.devices import HOST, spare_memory, synchronize

FILE = "file"
_SHARE_OF_SPARE = 0.5
"""The run goes on, and must not find less room than it needs."""


class NoRoom(Exception):
    """Neither the device, nor the host, nor the disk can take a copy."""


@dataclass(frozen=True, eq=False)
class Copy:
    """The values of one tensor."""

    kept: torch.Tensor | str
    """A tensor, or the path of a file."""
    device: torch.device
    """Where the tensor was."""

    def values(self) -> torch.Tensor:
        if isinstance(self.kept, str):
            return torch.load(self.kept, map_location=HOST, mmap=True, weights_only=True)
        return self.kept


class Copies:
    """Its files are removed when it dies, or when the process ends."""

    def __init__(self) -> None:
        self.sizes = collections.Counter[str]()
        """By the name of a device, or by `FILE`, the bytes that lie there."""
        self._room: dict[torch.device, float] = {}
        self._files = 0
        self.tensors: list[torch.Tensor] = []

    @functools.cached_property
    def folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="ipy_autograd-")

    def add(self, tensor: torch.Tensor) -> Copy:
        tensor, size = tensor.detach(), tensor.numel() * tensor.element_size()
        for device in dict.fromkeys((tensor.device, HOST)):
            if device not in self._room:
                synchronize(device)
                self._room[device] = spare_memory(device) * _SHARE_OF_SPARE
            if size <= self._room[device] and (copy := self._on(device, tensor)) is not None:
                self._room[device] -= size
                self.sizes[str(device)] += size
                self.tensors.append(copy)
                return Copy(copy, tensor.device)
        if size > shutil.disk_usage(self.folder.name).free * _SHARE_OF_SPARE:
            raise NoRoom
        self._files += 1
        path = os.path.join(self.folder.name, f"{self._files}.pt")
        if (values := self._on(HOST, tensor)) is None:  # a view would be saved with all of its base
            raise NoRoom
        torch.save(values, path)
        self.sizes[FILE] += size
        return Copy(path, tensor.device)

    def _on(self, device: torch.device, tensor: torch.Tensor) -> torch.Tensor | None:
        try:
            return tensor.to(device, copy=True)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._room[device] = 0
            return None

    def close(self) -> None:
        if folder := vars(self).pop("folder", None):
            folder.cleanup()
