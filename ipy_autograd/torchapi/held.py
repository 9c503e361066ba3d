"""The tensors that a graph keeps alive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from . import internals
from .calls import tensors_in
from .internals import Node

_NESTED_HOOKS = 2


def checkpoint_inputs(raw: Any, seen: set[int]) -> Iterator[Any]:
    """For a `SavedTensor` of a checkpointed region, those of the region's inputs, once."""
    hooks = [raw.unpack_hook]
    for _ in range(_NESTED_HOOKS):  # the recorder wraps torch's hook
        values = [value for hook in hooks for value in _closed_over(hook)]
        for value in values:
            if id(value) not in seen and (inputs := internals.inputs_of_checkpoint(value)):
                seen.add(id(value))
                yield from inputs
        hooks = values


def _closed_over(function: object) -> Iterator[object]:
    cells = function.__closure__ if type(function) is type(_closed_over) else None
    for cell in cells or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue


def held_by(nodes: Iterable[Node]) -> Iterator[tuple[Node, torch.Tensor]]:
    """What each node has saved, also through hooks, a checkpoint or its `ctx`. A leaf that is no
    parameter is held too, with its gradient, even after the backward pass."""
    regions: set[int] = set()
    for node in nodes:
        if (leaf := internals.leaf_of(node)) is not None:
            own = [] if isinstance(leaf, torch.nn.Parameter) else [leaf, leaf.grad]
        elif not internals.SEES_SAVED:
            own = [saved.tensor for saved in internals.saved_by(node, False)]
        else:
            own = list(vars(node).values()) if internals.custom_function(node) else []
            for raw in internals.raw_saved_by(node):
                own.append(raw.data)
                if raw.unpack_hook is not None:
                    own += (one.data for one in checkpoint_inputs(raw, regions))
        for tensor in tensors_in(own):
            yield node, tensor
