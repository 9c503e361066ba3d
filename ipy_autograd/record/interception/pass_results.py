"""What full and light recording both do with the result of a backward pass."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import cast

import torch

from ...torchapi import internals
from ...torchapi.calls import Args
from ..evidence.digests import can_be_nan, dense_and_sparse
from ..evidence.health import Growth, Reading, is_weight
from ..evidence.ledger import Ledger, Nan
from ..evidence.records import Event

Results = Sequence[tuple[torch.Tensor | None, torch.Tensor | None]]
"""Each gradient that a pass gave, after its leaf if it belongs to one."""


def measure(
    ledger: Ledger, place: object, loss: torch.Tensor | None, results: Results, inner: Results = ()
) -> Reading:
    """Test the loss and the gradients, and add them to the history of their loop.

    `place` identifies the line of an outermost pass, and is None for a nested one. `inner` are the
    results of the passes inside this one, which are only tested. The reading counts them last.
    """
    dense, sparse = dense_and_sparse(enumerate(gradient for _, gradient in results))
    nested = dense_and_sparse(enumerate((g for _, g in inner), len(results)))
    others = [*sparse, *nested[0], *nested[1]]
    leaves = [leaf for at, _ in dense if (leaf := results[at][0]) is not None]
    return measure_dense(ledger, place, loss, leaves, dict(dense), dict(others))


def measure_dense(
    ledger: Ledger,
    place: object,
    loss: torch.Tensor | None,
    leaves: Sequence[torch.Tensor],
    gradients: Mapping[int, torch.Tensor],
    others: Mapping[int, torch.Tensor],
) -> Reading:
    """Like `measure`, for gradients that are known to be readable, by their positions."""
    reading = ledger.health.measure(place, loss, leaves, gradients, others)
    if not ledger.is_replay:
        growth = ledger.health.growth(
            reading, leaves, lambda: ledger.timeline.now(sys._getframe(), "backward")
        )
        if growth is not None:
            ledger.add_incident((Growth, id(growth.series)), growth, is_urgent=True)
    return reading


def end_pass(ledger: Ledger, leaves: Sequence[torch.Tensor], is_training: bool) -> None:
    """Call it after an outermost pass, once the observers have judged it."""
    has_gone_wrong, ledger.has_gone_wrong = ledger.has_gone_wrong, False
    nan, ledger.nan = ledger.nan, Nan.NONE
    if is_training:
        ledger.health.scaling.scale = None
    if is_training or has_gone_wrong:
        ledger.on_training_pass(leaves, has_gone_wrong, nan)


def place_of(event: Event) -> object:
    """The innermost instruction outside torch, which is the same in light and full recording."""
    return next(iter(event.key), ())


def trains(inputs: Args, retains: bool) -> bool:
    """Whether a call of `autograd.grad` stands in for `backward`, so that its output is a loss."""
    return not retains and all(internals.is_tensor(one) and is_weight(one) for one in inputs)


def loss_of(roots: Sequence[object]) -> torch.Tensor | None:
    """The one number from which a pass starts, or the sum of several."""
    losses = [r for r in roots if internals.is_tensor(r) and can_be_nan(r) and r.numel() == 1]
    if not losses[1:]:
        return losses[0] if losses else None
    return cast(torch.Tensor, sum(one.detach().to(losses[0].device).sum() for one in losses))
