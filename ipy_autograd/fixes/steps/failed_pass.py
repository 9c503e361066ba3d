"""What a backward pass that failed has left behind: a graph that is used up, and some gradients."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ...objects import Name, parameters_of
from ...record.evidence.digests import norms
from ...torchapi import graphs, internals
from ...torchapi.internals import Node
from ..edits.live import Live, as_code


@dataclass(frozen=True)
class Gradients:
    """How the steps deal with the gradients that the failed pass had already added."""

    zeroing: Sequence[str] = ()
    """The lines that drop them."""
    kept: str = ""
    """If they stay, code for the tensors to which the pass must not add a second time."""
    hold_earlier_work: bool = False
    """Earlier passes have added to them, and no optimizer has used that yet."""


class FailedPass:
    """Holds the failed graph, so it must not outlive the search for fixes."""

    def __init__(self, roots: Sequence[torch.Tensor], reached: Mapping[int, bool]) -> None:
        """For `reached`, see `Ledger.reached`. Without `roots`, the error was not in a pass."""
        self.roots, self._reached = roots, reached
        self._graph = graphs.walk(map(graphs.node_of, roots))

    def close(self) -> None:
        vars(self).clear()

    @functools.cached_property
    def loss(self) -> float | None:
        dense = filter(internals.is_dense, self.roots)
        scalars = [root for root in dense if root.numel() == 1 and root.is_floating_point()]
        return scalars[0].item() if scalars else None

    def has_used_up(self, tensor: torch.Tensor) -> bool:
        """Whether a backward pass through the history of a tensor could fail."""
        if internals.storage_of(tensor) is None and not tensor.is_sparse:
            return False  # a compiler's or a transform's own tensor
        base = internals.base_of(tensor)
        if base is not None and internals.is_stale_view(tensor):
            return True
        nodes = graphs.walk([internals.grad_fn(tensor if base is None else base)])
        return any(map(self._is_used_up, nodes))

    def _is_used_up(self, node: Node) -> bool:
        saved = list(internals.saved_by(node))
        if node in self._graph:
            return bool(saved) or "CopySlices" in node.name()
        return any(one.problem for one in saved)

    def gradients(self, live: Live) -> Gradients:
        leaves = [leaf for leaf in map(internals.leaf_of, self._graph) if leaf is not None]
        is_known = all(id(leaf) in self._reached for leaf in leaves)
        if is_known:
            reached = {key for key, has_gradient in self._reached.items() if has_gradient}
        else:
            reached = set(map(id, _with_gradient(leaves)))
        held = [
            name for name in live.everything if id(name.value) in reached and as_code(name.path)
        ]
        if not (self.roots and held):
            return Gradients()
        lines, zeroed = _zeroing(live, held)
        if not is_known:  # a pass that fails leaves at least one of its leaves as it was
            return Gradients(lines, hold_earlier_work=len(reached) == len(leaves))
        if _with_gradient([one for one in (*leaves, *zeroed) if id(one) not in reached]):
            return Gradients(lines, _listing(live, held), True)
        return Gradients(lines)


def _with_gradient(leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    pairs = [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]
    dense = [(leaf, gradient) for leaf, gradient in pairs if internals.is_dense(gradient)]
    sizes = norms([gradient for _, gradient in dense]) if dense else []
    empty = {id(leaf) for (leaf, _), size in zip(dense, sizes, strict=True) if size == 0}
    return [leaf for leaf, _ in pairs if id(leaf) not in empty]


def _zeroing(live: Live, tensors: Collection[Name]) -> tuple[list[str], list[torch.Tensor]]:
    """The lines that drop the gradients of these tensors, and all whose gradients they drop."""
    left, lines, zeroed = {id(held.value): held for held in tensors}, [], []
    for owner in (*live.of_type(nn.Module), *live.optimizers):
        weights = _weights_of(owner)
        if [left.pop(id(weight)) for weight in weights if id(weight) in left]:
            lines.append(f"{owner.path}.zero_grad()")
            zeroed += weights
    return [*lines, *(f"{held.path}.grad = None" for held in left.values())], zeroed


def _listing(live: Live, tensors: Collection[Name]) -> str:
    """Code for a list of exactly these tensors, by the largest modules that hold no others."""
    left, parts = {id(held.value): held for held in tensors}, []
    for module in live.of_type(nn.Module):
        weights = set(map(id, _weights_of(module)))
        if weights and weights <= left.keys():
            parts.append(f"*{module.path}.parameters()")
            left = {key: held for key, held in left.items() if key not in weights}
    return f"[{', '.join([*parts, *(held.path for held in left.values())])}]"


def _weights_of(owner: Name) -> list[torch.Tensor]:
    if not owner.is_a(nn.Module):
        return parameters_of(owner.value)
    modules, found = [owner.value], list[torch.Tensor]()
    for module in modules:
        found += (p for p in vars(module).get("_parameters", {}).values() if p is not None)
        modules += (m for m in vars(module).get("_modules", {}).values() if m is not None)
    return found
