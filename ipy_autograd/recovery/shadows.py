"""Plain tensors that follow the weights, such as moving averages and a hand-written momentum."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..objects import Name, attributes
from ..record.evidence.digests import can_be_nan
from .records import held_weakly

_LEAST_ROOM, _COPIES_OF_THE_WEIGHTS = 64 << 20, 3


class Shadow(NamedTuple):
    """It is found through its holder, because an update may put a new tensor in its place."""

    holder: Callable[[], Any]
    """Gives a container, an object, or the tensor itself."""
    key: object = None

    def current(self) -> object:
        holder = self.holder()
        if self.key is None or holder is None:
            return holder
        return _items(holder).get(self.key)


def shadows_among(
    near: Sequence[Name],
    holders: Mapping[int, list[object]],
    weights: Sequence[torch.Tensor],
    kept: Sequence[torch.Tensor],
    is_written: Callable[[torch.Tensor], bool],
) -> Iterator[tuple[Shadow, torch.Tensor]]:
    """Those that have the shape of a weight, or are written again and again, but not the `kept` ones.

    Saved checkpoints have those shapes too, so the written ones come first, and the size is limited.
    """
    shapes = {one.shape for one in weights}
    known = {one.untyped_storage().data_ptr() for one in (*weights, *kept) if can_be_nan(one)}
    tensors = {id(name.value): name.value for name in near if name.is_a(torch.Tensor)}
    plain = (one for one in tensors.values() if can_be_nan(one) and not one.requires_grad)
    written = {
        one: is_written(one) for one in plain if one.untyped_storage().data_ptr() not in known
    }
    room = max(_LEAST_ROOM, _COPIES_OF_THE_WEIGHTS * sum(one.nbytes for one in weights))
    for tensor in sorted(written, key=written.__getitem__, reverse=True):
        if (written[tensor] or tensor.shape in shapes) and tensor.nbytes <= room:
            room -= tensor.nbytes
            yield _located(tensor, holders.get(id(tensor), ())), tensor


def _located(tensor: torch.Tensor, holders: Sequence[Any]) -> Shadow:
    for holder in holders:
        for key in (key for key, item in _items(holder).items() if item is tensor):
            return Shadow(held_weakly(holder), key)
    return Shadow(lambda: tensor)


def _items(holder: object) -> Mapping[Any, object]:
    if type(holder) is list:
        return dict(enumerate(holder))
    return dict(dict.items(holder)) if isinstance(holder, dict) else attributes(holder)
