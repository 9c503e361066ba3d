"""A census as plain data, beside what the allocator and the system say."""

from __future__ import annotations

import re

import torch

from ..replay import devices
from ..report import DeviceMemory, Holder, Part
from .census import Census, Share

_MAX_HOLDERS, _MAX_PARTS = 12, 30
_LEAST_SHARE = 0.002
_UNITS = {
    "bytes": 1,
    "KiB": 2**10,
    "KB": 2**10,
    "MiB": 2**20,
    "MB": 2**20,
    "GiB": 2**30,
    "GB": 2**30,
}
_REQUEST = re.compile(rf"(?i:tried) to allocate ([\d.]+) ({'|'.join(_UNITS)})")


def is_of_this_process(error: BaseException) -> bool:
    """Whether torch's allocator here can have raised it. Servers and workers use the same words."""
    is_typed = type(error).__name__ == "OutOfMemoryError" and type(error).__module__[:5] == "torch"
    return is_typed or "CPUAllocator" in str(error) or any(devices.reserved_by_backend().values())


def requested_in(message: str) -> int:
    """The bytes of the allocation that failed, or 0."""
    found = _REQUEST.search(message)
    return int(float(found[1]) * _UNITS[found[2]]) if found else 0


def device_in(message: str) -> torch.device | None:
    """The device that is full, if the message says which."""
    if "CPUAllocator" in message:
        return devices.HOST
    kind, index = re.match(r"(?:CUDA|HIP|XPU) ", message), re.search(r"GPU (\d+) ", message)
    return (
        torch.device("xpu" if kind[0] == "XPU " else "cuda", int(index[1]))
        if kind and index
        else None
    )


def usage_of(census: Census, requested: int = 0) -> tuple[tuple[Holder, ...], DeviceMemory]:
    shares = census.shares
    attributed = sum(share.size for share in shares)
    count = min(sum(share.size >= attributed * _LEAST_SHARE for share in shares), _MAX_HOLDERS)
    holders = list(map(_holder, shares[: count + (len(shares) == count + 1)]))
    if rest := shares[len(holders) :]:
        parts = tuple(Part(share.title.replace("`", ""), share.size) for share in rest[:_MAX_PARTS])
        size, title = sum(share.size for share in rest), f"{len(rest):,} smaller holders"
        holders.append(Holder("other", title, size, None, title, parts))
    totals = devices.totals(census.device)
    allocated = max(totals.allocated, attributed)
    if allocated > attributed:
        what = "Python, libraries and arrays" if census.device == devices.HOST else "workspaces"
        title = f"not attributed, such as {what}"
        holders.append(Holder("other", "not attributed", allocated - attributed, None, title))
    reserved = max(totals.reserved, allocated)
    total = max(totals.total, reserved + totals.others)
    memory = DeviceMemory(str(census.device), total, allocated, reserved, totals.others, requested)
    return tuple(sorted(holders, key=lambda holder: -holder.bytes)), memory


def _holder(share: Share) -> Holder:
    parts = share.parts()
    named = tuple(
        Part(name or "the rest", size)
        for name, size in parts.items()
        if name or size >= share.size * _LEAST_SHARE
    )
    return Holder(
        share.role, share.name, share.size, None, share.title, named if len(named) > 1 else ()
    )
