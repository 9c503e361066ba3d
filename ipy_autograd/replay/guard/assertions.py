"""Keeps a replay from tripping an assertion on a device, which would destroy every tensor there."""

from __future__ import annotations

import torch

from ...patches import Function
from ...record.observer import Observer
from ...torchapi import internals, ops
from ...torchapi.calls import Args, Kwargs, tensors_in


class DeviceAssertions(Observer):
    """Gives probabilities that a kernel would refuse to the CPU's, which raises an ordinary error."""

    def before_call(self, func: Function, args: Args, kwargs: Kwargs) -> None:
        name = getattr(func, "__name__", "")
        if name not in ops.TAKES_PROBABILITIES or internals.in_transform():
            return
        with internals.unobserved(), torch.no_grad():
            given = tensors_in((*args, *kwargs.values()))[:2]
            on_device = [one for one in given if not one.is_cpu and internals.is_dense(one)]
            if not all(_are_valid(name, one) for one in on_device):
                func(*map(_on_host, args), **{k: _on_host(v) for k, v in kwargs.items()})


def _are_valid(name: str, values: torch.Tensor) -> bool:
    if name == "multinomial":  # its weights need not add up to one
        return bool((values.isfinite() & (values >= 0)).all() & (values.sum(-1) > 0).all())
    return bool(((values >= 0) & (values <= 1)).all())


def _on_host(value: object) -> object:
    if isinstance(value, torch.Generator):
        return None
    return value.float().cpu() if internals.is_tensor(value) else value
