"""The memory of the host and of each accelerator."""

from __future__ import annotations

import contextlib
import pathlib
import re
import types
from collections.abc import Iterator

import psutil
import torch

from ..torchapi import internals

HOST = torch.device("cpu")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_STATUS_ALLOC_FAILED", re.I
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only CUDA's allocator has an error class for it. MPS, cuBLAS and the CPU's have a message."""
    text = error.args[0] if isinstance(error, RuntimeError) and error.args else None
    worded = isinstance(text, str) and bool(_OUT_OF_MEMORY.search(text))
    return worded or isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError))


def free_memory(device: torch.device) -> int:
    """For an accelerator, what torch has cached counts as free. One that does not say has none."""
    if device.type == "cpu":
        return _free_on_host()
    backend = getattr(torch, device.type, None)
    with contextlib.suppress(AttributeError, RuntimeError):
        if device.type == "mps":
            return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        if backend is not None:
            cached = backend.memory_reserved(device) - backend.memory_allocated(device)
            return backend.mem_get_info(device)[0] + cached
    return 0


def _free_on_host() -> int:
    free = psutil.virtual_memory().available
    try:  # a container or a cluster job may use less than the machine has
        group = pathlib.Path("/sys/fs/cgroup")
        limit, used = (int((group / name).read_text()) for name in ("memory.max", "memory.current"))
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return min(free, limit - used + int(stats.get("inactive_file", 0)))
    except (OSError, ValueError):
        return free


def _reserved() -> dict[types.ModuleType, int]:
    """By backend, the bytes that torch holds. No device that the user has not used is started."""
    found = {}
    for backend in internals.accelerators():
        with contextlib.suppress(AttributeError, RuntimeError):
            if backend.__name__ == "torch.mps":
                found[backend] = backend.driver_allocated_memory()
            else:
                found[backend] = sum(map(backend.memory_reserved, range(backend.device_count())))
    return found


@contextlib.contextmanager
def caches_returned() -> Iterator[None]:
    """Torch would keep what the block has freed from other processes that share the device."""
    before = _reserved()
    try:
        yield
    finally:
        for backend, size in _reserved().items():
            if size > before.get(backend, 0):
                with contextlib.suppress(AttributeError, RuntimeError):
                    backend.empty_cache()
