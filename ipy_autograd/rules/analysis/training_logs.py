"""What the rules on learning share: the logs of a run that trained, and names for its leaves."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ...objects import parameters_of
from ...record.context import RunContext
from ...record.evidence.records import Cut
from ...record.observers.dead_ends import DeadEnd
from ...record.observers.training import LeafLog, OptimizerLog, TrainingObserver
from . import cutting


def training_of(context: RunContext) -> TrainingObserver | None:
    """None if the run did not train, or an autograd error cut it short."""
    found = context.observed(TrainingObserver)
    return found if found and found.is_current and context.message is None else None


def names_of(context: RunContext, logs: Iterable[LeafLog]) -> list[str]:
    """Without those that can be reached only through an optimizer."""
    names = (context.name(log.memory) for log in logs)
    return [name for name in names if name and ".param_groups[" not in name]


def optimizer_name(context: RunContext, steps: OptimizerLog) -> str | None:
    name = context.names.optimizers.get(id(steps.optimizer()))
    return name.path if name and "._" not in name.path else None


def variables_holding(context: RunContext, weights: Iterable[torch.Tensor]) -> set[str]:
    """The variables of the models that have some weights."""
    names = filter(None, map(context.names.of, weights))
    return {name.root for name in names if ".param_groups[" not in name.path}


def cuts_of(
    context: RunContext, training: TrainingObserver, through_calls: bool = True
) -> list[tuple[DeadEnd, Cut]]:
    """Each value in a loss that has no history, with each cut behind it."""
    ends = training.dead_ends.found.values()
    return [
        (end, cut) for end in ends for cut in cutting.resolved(context, [end.cut], through_calls)
    ]


def trained(context: RunContext) -> tuple[list[Any], object]:
    """Weak references to the optimizers that stepped, and an object that stands for the model."""
    training = context.observed(TrainingObserver)
    if training is None or not training.is_current:
        return [], None
    first = next(iter(training.leaves.values()), None)
    return [steps.optimizer for steps in training.optimizers.values()], first and first.memory


def has_zero_loss(context: RunContext) -> bool:
    """Whether the latest loss of some training loop was exactly zero."""
    return context.recorder is not None and context.recorder.ledger.health.has_zero_loss()


def assume_steps(context: RunContext, optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """A replayed step may end with its backward pass. Count the optimizers' steps that would follow."""
    training = context.observed(TrainingObserver)
    if training and training.passes and not context.error:
        for optimizer in optimizers:
            reached = any(
                id(parameter) in training.leaves for parameter in parameters_of(optimizer)
            )
            if reached and id(optimizer) not in training.optimizers:
                training.count_step(optimizer, None)
