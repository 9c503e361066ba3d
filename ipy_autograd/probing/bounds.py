"""Refuses an index that is out of range before a kernel gets it.

Changed inputs may lead to one. A GPU would answer with an assertion that destroys every tensor there.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..code.syntax import name_set
from ..torchapi import internals
from ..torchapi.calls import Args, Kwargs

_ALONG_AN_AXIS = name_set("""
    gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill index_reduce
    """)
_BY_SUBSCRIPT = name_set("__getitem__ __setitem__ index_put")
_Use = tuple[Any, int, int]
"""Some indices, the least that is valid, and the length of what they index."""


def check(name: str, args: Args, kwargs: Kwargs) -> None:
    """Raises `IndexError`, as the CPU's kernel would."""
    name = name if name.startswith("__") else name.removesuffix("_")
    for indices, least, length in _uses(name, args, kwargs):
        is_integer = internals.is_tensor(indices) and indices.dtype in (torch.long, torch.int)
        is_readable = is_integer and internals.is_dense(indices)
        if is_readable and ((indices < least) | (indices >= length)).any():
            raise IndexError(f"an index of `{name}` is out of range for a length of {length}")


def _uses(name: str, args: Args, kwargs: Kwargs) -> Iterator[_Use]:
    def argument(place: int, keyword: str) -> Any:
        return args[place] if place < len(args) else kwargs.get(keyword)

    first = argument(0, "input")
    if not internals.is_tensor(first) or first.is_nested:
        return
    if name in ("embedding", "embedding_bag"):
        second = argument(1, "weight")
        indices, table = (second, first) if first.is_floating_point() else (first, second)
        yield indices, 0, len(table)
    elif name == "one_hot" and (classes := argument(1, "num_classes") or -1) > 0:
        yield first, 0, classes
    elif name in ("cross_entropy", "nll_loss") and first.dim():
        labels = argument(1, "target")
        yield labels[labels != kwargs.get("ignore_index", -100)], 0, first.shape[first.dim() > 1]
    elif name in _ALONG_AN_AXIS and first.dim() and type(axis := argument(1, "dim")) is int:
        length = first.shape[axis]
        yield argument(2, "index"), -length if name == "index_fill" else 0, length
    elif name == "take_along_dim" and (axis := argument(2, "dim")) is not None:
        yield argument(1, "indices"), -first.shape[axis], first.shape[axis]
    elif name == "masked_scatter":
        places = argument(1, "mask").expand(
            torch.broadcast_shapes(first.shape, argument(1, "mask").shape)
        )
        yield places.sum(), 0, argument(2, "source").numel() + 1
    elif name in _BY_SUBSCRIPT:
        yield from _subscripts(first.shape, argument(1, "indices"))


def _subscripts(shape: torch.Size, subscript: object) -> Iterator[_Use]:
    def width(part: object) -> int:
        if internals.is_tensor(part) and part.dtype in (torch.bool, torch.uint8):
            return part.dim()
        return 0 if part is None or part is Ellipsis or type(part) is bool else 1

    parts = subscript if isinstance(subscript, tuple) else (subscript,)
    axis = 0
    for part in parts:
        if 0 <= axis < len(shape):
            yield part, -shape[axis], shape[axis]
        axis += len(shape) - sum(map(width, parts)) if part is Ellipsis else width(part)
