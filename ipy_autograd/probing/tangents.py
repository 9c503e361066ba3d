"""The directions in which a model can move a tensor. A covariance, say, only ever stays symmetric."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.autograd.graph import GradientEdge

from ..torchapi import internals

_NEAREST = 32
"""How many of the ops before a tensor may constrain it."""


def directions(
    edge: GradientEdge,
    like: torch.Tensor,
    count: int,
    noise: Callable[[torch.Tensor], torch.Tensor],
) -> list[torch.Tensor]:
    """What random changes of the operands of those ops do to it. Empty if that cannot be found."""
    inside: set[object] = set()
    border: dict[tuple[internals.Node, int], None] = {(edge.node, edge.output_nr): None}  # type: ignore[dict-item]
    while len(inside) < _NEAREST:
        nodes = [n for n, _ in border if n.next_functions and not internals.custom_function(n)]
        if not nodes:
            break
        latest = max(nodes, key=lambda node: internals.sequence_nr(node) or 0)
        inside.add(latest)
        border = {pair: None for pair in border if pair[0] is not latest}
        border |= {(n, at): None for n, at in latest.next_functions if n and n not in inside}
    if not inside:
        return []
    seed = torch.zeros_like(like, requires_grad=True)
    try:
        ends = [GradientEdge(*pair) for pair in border]  # type: ignore[arg-type]
        pulled = torch.autograd.grad([edge], ends, [seed], create_graph=True, allow_unused=True)
        linear = [one for one in pulled if one is not None and one.requires_grad]
        return [
            torch.autograd.grad(linear, seed, list(map(noise, linear)), retain_graph=True)[0]
            for _ in range(count)
        ]
    except Exception:  # not every op has a second derivative
        return []
