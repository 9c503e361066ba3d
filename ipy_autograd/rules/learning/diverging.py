"""The loss and the gradients grow by orders of magnitude."""

from __future__ import annotations

import math
import statistics

import torch

from ...objects import attributes
from ...record.context import RunContext
from ...record.evidence.health import Growth, Point, Series
from ...record.observers.assembly import AssemblyObserver
from ...record.observers.training import TrainingObserver
from ...record.observers.updates import rates_of
from ...report import Finding, Lines
from .. import needs_for, pictures
from ..analysis import learning_rates
from ..builder import Explanation, FindingBuilder
from ..rule import Rule

_RECENT, _STILL_USUAL = 32, 3


def detect(context: RunContext) -> list[Finding]:
    return [_finding(context, growth) for growth in context.incidents(Growth)]


def _finding(context: RunContext, growth: Growth) -> Finding:
    series = growth.series
    last = next(point for point in reversed(series.points) if math.isfinite(point.loss))
    start = _last_calm(series)
    why = (
        f"It starts to grow after backward pass {start.number:,}, and reaches {last.loss:.2g} "
        f"at pass {last.number:,}."
    )
    if growth.weights and (name := context.name(growth.weights[0][0])):
        why += f" `{name}` has grown most, by a factor of {growth.weights[0][1]:.2g}."
    culprit, advice, rate = None, "", None
    if found := _optimizer(context, growth):
        optimizer, rate, groups = found
        why += f" The learning rate is {rate:g}."
        advice = "Lower the learning rate or warm it up, scale the inputs, or clip the gradients."
        if _is_raised(optimizer):
            culprit = learning_rates.scheduler(context, optimizer)
        else:
            culprit = learning_rates.setter(context, optimizer, groups)
    is_latest = last.number == series.count
    text = f"the loss has reached {last.loss:.2g} here" if is_latest else "the loss overflows here"
    headline = f"the loss is diverging: it has grown from {start.loss:.2g} to {last.loss:.2g}"
    needed, history = context.site(growth.needed), pictures.history(series)

    def tell(setter: Lines) -> Finding:
        builder, sets = FindingBuilder(context), "the learning rate is set here"
        builder.chain(
            builder.event("made", "learning rate", sets, setter.site, True)
            if setter.site
            else None,
            builder.node("tensor", "weights", "have grown"),
            builder.event("needed", "backward", text, needed),
        )
        words = Explanation(headline, why, advice)
        return builder.finish(words, history=history, suspects=setter.suspects)

    return needs_for.asking(tell, culprit)


def _last_calm(series: Series) -> Point:
    """The last pass whose loss was usual for the run, which may have fallen far below its first."""
    calm = [point for point in series.points if point.number <= series.calm_until]
    if not calm:  # it has grown for longer than the history reaches
        return series.early[0]._replace(number=series.calm_until)
    usual = statistics.median(abs(point.loss) for point in calm[-_RECENT:])
    return next(point for point in reversed(calm) if point.loss <= _STILL_USUAL * usual)


def _is_raised(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a schedule has taken the rate above the optimizer's own, or has replaced that."""
    groups = attributes(optimizer).get("param_groups", ())
    rates = zip(groups, rates_of(optimizer), strict=True)
    return any("max_lr" in g or (r or 0) > (g.get("initial_lr") or math.inf) for g, r in rates)


def _optimizer(
    context: RunContext, growth: Growth
) -> tuple[torch.optim.Optimizer, float, list[int]] | None:
    """The optimizer that holds the weights, its largest learning rate for them, and their groups."""
    training = context.observed(TrainingObserver)
    stepped = (steps.optimizer() for steps in training.optimizers.values()) if training else ()
    for optimizer in (*stepped, *(name.value for name in context.names.optimizers.values())):
        groups = attributes(optimizer).get("param_groups", ())
        rates = enumerate(zip(groups, rates_of(optimizer), strict=True))
        own = {at: r for at, (g, r) in rates if r and growth.leaves & set(map(id, g["params"]))}
        if own and optimizer is not None:
            return optimizer, max(own.values()), list(own)
    return None


RULE = Rule(
    "diverging",
    "A step that is too long overshoots the minimum and lands where the slope is steeper. The next "
    "step is then longer still, until the numbers overflow.",
    detect=detect,
    observers=(TrainingObserver, AssemblyObserver),
    is_urgent=True,
    follows_from=("step-order", "grad-scaler", "loss-misuse"),
)
