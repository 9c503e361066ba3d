"""The host and each accelerator: their memory, and waiting for their work."""

from __future__ import annotations

import contextlib
import pathlib
import sys
import types
from collections.abc import Iterator
from typing import NamedTuple

import psutil
import torch

from ..torchapi import internals

HOST = torch.device("cpu")


def free_memory(device: torch.device) -> int:
    """For an accelerator, what torch has cached counts as free. One that does not say has none."""
    if device.type == "cpu":
        return min(free_on_host(), _free_addresses())
    backend = getattr(torch, device.type, None)
    with contextlib.suppress(AttributeError, RuntimeError):
        if device.type == "mps":
            return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        if backend is not None:
            cached = backend.memory_reserved(device) - backend.memory_allocated(device)
            free, total = backend.mem_get_info(device)
            share = getattr(backend, "get_per_process_memory_fraction", lambda _: 1)(device)
            return min(free + cached, int(total * share) - backend.memory_allocated(device))
    return 0


def spare_memory(device: torch.device) -> int:
    """Like `free_memory`, without torch's cache, which the next step of a training needs again."""
    backend, free = getattr(torch, device.type, None), free_memory(device)
    with contextlib.suppress(AttributeError, RuntimeError):
        if device.type == "mps":
            return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        if device != HOST and backend is not None:
            return free - backend.memory_reserved(device) + backend.memory_allocated(device)
    return free


def free_on_host() -> int:
    """Beyond this, the system kills the process. Beyond `ulimit -v`, an allocation only raises."""
    free = psutil.virtual_memory().available
    try:  # a container or a cluster job may use less than the machine has
        group = pathlib.Path("/sys/fs/cgroup")
        limit, used = (int((group / name).read_text()) for name in ("memory.max", "memory.current"))
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return min(free, limit - used + int(stats.get("inactive_file", 0)))
    except (OSError, ValueError):
        return free


def _free_addresses() -> int:
    """What `ulimit -v` leaves."""
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(process, "rlimit") else -1
    return limit - process.memory_info().vms if limit >= 0 else sys.maxsize


class Totals(NamedTuple):
    """What the allocator and the system say of one device, in bytes. What they do not say is 0."""

    total: int = 0
    allocated: int = 0
    reserved: int = 0
    others: int = 0


def totals(device: torch.device) -> Totals:
    """Under a limit, the device ends there, and other processes do not count."""
    if device == HOST:
        own, free = psutil.Process().memory_info().rss, free_memory(HOST)
        machine = psutil.virtual_memory()
        is_limited = free < 0.9 * machine.available
        total = own + max(free, 0) if is_limited else machine.total
        return Totals(total, own, own, max(total - own - free, 0) * (not is_limited))
    backend = getattr(torch, device.type, None)
    with contextlib.suppress(AttributeError, RuntimeError):
        if device.type == "mps":
            used = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
            return Totals(torch.mps.recommended_max_memory(), *used)
        if backend is not None:
            (free, total), reserved = backend.mem_get_info(device), backend.memory_reserved(device)
            share = getattr(backend, "get_per_process_memory_fraction", lambda _: 1)(device)
            others = max(total - free - reserved, 0)
            if total * share < total - others:
                total, others = int(total * share), 0
            return Totals(total, backend.memory_allocated(device), reserved, others)
    return Totals()


def empty_caches() -> None:
    for backend in internals.accelerators():
        with contextlib.suppress(AttributeError, RuntimeError):
            backend.empty_cache()


def reserved_by_backend() -> dict[types.ModuleType, int]:
    """By backend, the bytes that torch holds. No device that the user has not used is started."""
    found = {}
    for backend in internals.accelerators():
        with contextlib.suppress(AttributeError, RuntimeError):
            if backend.__name__ == "torch.mps":
                found[backend] = backend.driver_allocated_memory()
            else:
                found[backend] = sum(map(backend.memory_reserved, range(backend.device_count())))
    return found


def synchronize(device: torch.device) -> None:
    """Wait for every stream of a device. Torch orders no work between two streams."""
    if device.type == "mps":
        torch.mps.synchronize()
    elif device != HOST and (wait := getattr(vars(torch).get(device.type), "synchronize", None)):
        wait(device)


@contextlib.contextmanager
def caches_returned() -> Iterator[None]:
    """Torch would keep what the block has freed from other processes that share the device."""
    before = reserved_by_backend()
    try:
        yield
    finally:
        for backend, size in reserved_by_backend().items():
            if size > before.get(backend, 0):
                with contextlib.suppress(AttributeError, RuntimeError):
                    backend.empty_cache()
