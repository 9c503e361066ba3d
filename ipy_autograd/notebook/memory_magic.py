"""`%autograd_memory`: the picture at any time, and letting go of what errors hold."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping

from ..errors import is_out_of_memory
from ..memory import tracebacks
from ..memory.census import Census
from ..memory.usage import usage_of
from ..render.words import size_text
from ..report import Report
from ..torchapi import internals


def picture(namespace: Mapping[str, object]) -> Report:
    error = getattr(sys, "last_value", None)
    with internals.unobserved():
        holders, memory = usage_of(
            Census(namespace, error if is_out_of_memory(error) else None, None)
        )
    return Report(holders=holders, device_memory=memory)


def free(namespace: Mapping[str, object], keeps_trained: bool) -> str:
    """Returns what was done, in sentences."""
    with internals.unobserved():
        census = Census(namespace, None, None)
        sizes = [
            (weakref.ref(item.storage), item.size) for one in census.shares for item in one.items
        ]
        place = "the host" if census.device.type == "cpu" else census.device
        del census
        kept = tracebacks.free(namespace, keeps_trained)
    size = sum(size for storage, size in sizes if storage() is None)
    text = f"Freed {size_text(size)} on {place}." if size else f"No error held anything on {place}."
    for function, name in kept[:1]:
        text += (
            f" The variables of `{function}` stay, because nothing else holds its `{name}`, which has "
            "been trained. `%debug` reaches it, and `%autograd_memory --free --all` drops it."
        )
    return text
