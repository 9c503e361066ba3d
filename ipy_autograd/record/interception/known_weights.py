"""Spares light recording the walk of each graph, which costs a fifth of a deep model's step.

Once a walk has shown that a pass reaches exactly the weights of some optimizers, later passes from
the same place, with as many new nodes, take those optimizers' own lists.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from ...torchapi import internals
from ..evidence.digests import can_be_nan
from ..evidence.updates import Updates

_MAX_ROUTES = 256
_gradient_of = operator.attrgetter("grad")


@dataclass(slots=True)
class _Route:
    optimizers: list[weakref.ref[Optimizer]]
    count: int
    """How many weights they hold."""
    ends: tuple[int, int]
    """The positions among those of the weight that is nearest to the loss, and of the furthest."""

    def weights(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        for reference in self.optimizers:
            for group in getattr(reference(), "param_groups", ()):
                found += group["params"]
        return found if len(found) == self.count else []


class Expectation:
    """The weights that the coming pass should reach."""

    def __init__(self, route: _Route, weights: list[torch.Tensor]) -> None:
        self._weights, self._ends = weights, [weights[at] for at in route.ends]
        self._nearest = route.ends[0]
        self._before = list(map(_stamp, self._ends))

    def met(self) -> tuple[list[torch.Tensor], list[torch.Tensor]] | None:
        """After the pass: the weights that have a gradient, the nearest first, and the gradients.
        None if it has left either end as it was, so that it may have run through another model."""
        if any(
            _stamp(end) in (None, old) for end, old in zip(self._ends, self._before, strict=True)
        ):
            return None
        weights = self._weights
        weights.insert(0, weights.pop(self._nearest))
        gradients = list(map(_gradient_of, weights))
        if type(None) in map(type, gradients):
            weights = [one for one in weights if one.grad is not None]
            gradients = [one.grad for one in weights]
        return weights, gradients


def _stamp(weight: torch.Tensor) -> tuple[int, int | None] | None:
    gradient = weight.grad
    return None if gradient is None else (internals.identity(gradient), internals.version(gradient))


class KnownWeights:
    """It keeps neither a weight nor an optimizer alive."""

    def __init__(self, updates: Updates) -> None:
        self._updates = updates
        self._routes: dict[object, _Route] = {}

    def forget(self) -> None:
        self._routes.clear()

    def expect(self, key: object) -> Expectation | None:
        route = self._routes.get(key)
        return Expectation(route, weights) if route and (weights := route.weights()) else None

    def learn(self, key: object, leaves: Sequence[torch.Tensor]) -> None:
        """`leaves` are those that a pass has just reached, the nearest first."""
        self._routes.pop(key, None)
        reached, holders, held = set(map(id, leaves)), [], list[torch.Tensor]()
        for optimizer in self._updates.optimizers():
            own = [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]
            if not reached.isdisjoint(map(id, own)) and set(map(id, held)).isdisjoint(map(id, own)):
                holders.append(weakref.ref(optimizer))
                held += own
        places = {id(weight): at for at, weight in enumerate(held)}
        fed = {id(weight): weight.grad for weight in held if weight.grad is not None}
        if leaves and fed.keys() == reached and all(map(can_be_nan, fed.values())):
            if len(self._routes) >= _MAX_ROUTES:
                del self._routes[next(iter(self._routes))]
            ends = places[id(leaves[0])], places[id(leaves[-1])]
            self._routes[key] = _Route(holders, len(held), ends)
