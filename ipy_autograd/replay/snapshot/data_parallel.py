"""DistributedDataParallel on one rank. Its reducer follows the iterations, and cannot be put back.

For the length of a replay, the model gets a new reducer. Its parameters stand for aliases, to which
the hooks of the old reducer are not attached.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...patches import Function, Patches, nothing
from ...torchapi import internals, patch_points
from ..watchdog import Watchdog
from .tensors import TensorState


def renew_reducers(values: Iterable[object], tensors: TensorState, watchdog: Watchdog) -> None:
    """Call it once the snapshot has saved the wrappers' attributes."""
    for value in values:
        if type(value) is DistributedDataParallel:
            _alias_parameters(value, tensors, watchdog)
            with watchdog.released():
                internals.renew_reducer(value)


def wrap_anew(
    tensors: TensorState,
    watchdog: Watchdog,
    init: Function,
    wrapper: object,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Stands in for the constructor, whose native calls only concern the new reducer."""
    with watchdog.released(), Patches() as patches:
        _alias_parameters(args[0] if args else kwargs["module"], tensors, watchdog)
        patches.set(*patch_points.SYNC_WEIGHTS, nothing)  # one rank has nobody to copy them from
        init(wrapper, *args, **kwargs)


def _alias_parameters(module: torch.nn.Module, tensors: TensorState, watchdog: Watchdog) -> None:
    with internals.unobserved():
        if not all(tensors.alias_leaf(p) for p in module.parameters() if p.requires_grad):
            watchdog.refuse("use DistributedDataParallel on a weight that cannot be aliased")
