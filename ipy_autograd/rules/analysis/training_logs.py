"""What the rules on learning share: the logs of a run that trained, and names for its leaves."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ...objects import parameters_of
from ...record.context import RunContext
from ...record.observers.dead_ends import DeadEnd
from ...record.observers.training import LeafLog, OptimizerLog, TrainingObserver
from ...record.records import Cut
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


def cuts_of(context: RunContext, training: TrainingObserver) -> list[tuple[DeadEnd, Cut]]:
    """Each value in a loss that has no history, with each cut behind it."""
    ends = training.dead_ends.found.values()
    return [(end, cut) for end in ends for cut in cutting.resolved(context, [end.cut])]


def trained(context: RunContext) -> tuple[list[Any], object]:
    """Weak references to the optimizers that stepped, and an object that stands for the model."""
    training = context.observed(TrainingObserver)
    if training is None or not training.is_current:
        return [], None
    first = next(iter(training.leaves.values()), None)
    return [steps.optimizer for steps in training.optimizers.values()], first and first.memory


def assume_steps(context: RunContext, optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """A replayed step may end with its backward pass. Count the optimizers' steps that would follow."""
    training = context.observed(TrainingObserver)
    for optimizer in optimizers if training and training.passes and not context.error else ():
        assert training is not None
        reached = any(id(parameter) in training.leaves for parameter in parameters_of(optimizer))
        if reached and id(optimizer) not in training.optimizers:
            training.count_step(optimizer, None)


def summary(context: RunContext) -> str:
    """What a run without findings had no chance to show."""
    training = context.observed(TrainingObserver)
    if training is None or not training.is_current or not training.passes:
        passes = context.recorder and context.recorder.timeline.passes
        what = "No `backward()` ran" if passes else "No backward pass ran"
        return f"{what}, so nothing is known about whether a model learns."
    looked = "Checked: writes to saved tensors, NaN"
    most = max(
        (s.steps for s in (*training.optimizers.values(), *training.by_hand.values())), default=0
    )
    if not most:
        return f"{looked}. No optimizer stepped, so whether the weights change was not checked."
    if not training.optimizers:
        return f"{looked}, zeroing. Not checked: whether every weight is updated."
    zeroing = ", zeroing" if most > 1 else ""
    lacks = "" if most > 1 else "zeroing, which takes two steps, or "
    return (
        f"{looked}, cut paths, what the optimizers hold{zeroing}. "
        f"Not checked: {lacks}whether the loss, the data and the learning rate are right."
    )
