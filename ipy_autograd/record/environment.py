"""The versions and the devices of a run, for a bug report."""

from __future__ import annotations

import platform

import torch

from ..report import Environment
from .context import RunContext


def environment_of(context: RunContext, own_version: str) -> Environment:
    devices = ", ".join(sorted(map(str, _devices(context))))
    has_others = torch.cuda.is_initialized() or torch.backends.mps.is_available()
    device = devices or ("not known" if has_others else "cpu")
    return Environment(platform.python_version(), str(torch.__version__), own_version, device)


def _devices(context: RunContext) -> set[torch.device]:
    """The devices of the failing call's tensors, or else of all that the recording saw."""
    if context.message and (tensors := context.roots or context.operands):
        return {tensor.device for tensor in tensors}
    records = list(context.recorder.ledger.storages.values()) if context.recorder else []
    storages = (record.storage() for record in records)
    return {storage.device for storage in storages if storage is not None}
