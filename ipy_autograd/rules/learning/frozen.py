"""The findings of `missing-gradient` for weights that are frozen against the user's wish."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterator

import torch
from torch import nn

from ...needs import Condition
from ...objects import Name, attributes, parameters_of
from ...record.context import RunContext
from ...record.observers.training import TrainingObserver
from ...report import Facts, Finding, Lines, Site
from ...torchapi import internals
from .. import needs_for
from ..analysis import training_logs
from ..builder import Explanation, FindingBuilder, Missing, quoted

_FLAG = "requires_grad"


def freezing_of(context: RunContext, weight: torch.Tensor) -> Site | Condition | None:
    """The recorded line that froze a weight, or else the question for it."""
    record = context.record(weight)
    return context.site(record.flagged if record else None) or needs_for.condition(
        context,
        context.names.of(weight),
        lambda subject, _: not subject.requires_grad,
        "requires_grad|freez|frozen",
        undo=lambda subject: subject.is_floating_point() and subject.requires_grad_(),
    )


def findings(context: RunContext, training: TrainingObserver) -> list[Finding]:
    logs = list(training.optimizers.values())
    update = context.site(logs[0].step)
    found = [_not_unfrozen(context, *pair, update) for pair in _plain_attributes(context)]
    weights = [p for steps in logs for p in parameters_of(steps.optimizer())]
    if found or any(one.leaves or one.hidden or one.optimizer() is None for one in logs):
        return found
    if any(log.is_parameter for log in training.orphans()):
        return []  # other weights get the gradients, which is `optimizer-mismatch`
    name = quoted(training_logs.optimizer_name(context, logs[0]), "the optimizer")
    modules = (name for name in context.names.tensors if isinstance(name.value, nn.Parameter))
    headline = f"every weight that {name} holds is frozen" if weights else f"{name} holds no weight"
    weights = weights or [one.value for one in modules]
    words = Explanation(
        headline,
        "Backward raises no error, because something else in the loss requires grad.",
        "Turn `requires_grad` back on for the parameters that should learn.",
    )

    def tell(first: Lines, last: Lines) -> Finding:
        sites = {site.user_frame.place: site for site in (first.site, last.site) if site}
        culprit = last.site if first.site and len(sites) == 1 else None
        builder = FindingBuilder(context)
        builder.chain(
            builder.event("cut", "freeze", "`requires_grad` is turned off here", culprit, True),
            builder.node("tensor", "weights", "frozen"),
            builder.event("needed", "step", "this does not update them", update),
            breaks="no gradient",
        )
        suspects = () if culprit else tuple(sites.values()) or last.suspects
        missing = Missing("The line that froze them is not known.")
        return builder.finish(words, "frozen", missing, suspects=suspects)

    if not weights or any(weight.requires_grad for weight in weights):
        return [tell(Lines(), Lines())]
    ends = map(functools.partial(freezing_of, context), (weights[0], weights[-1]))
    return [needs_for.asking(tell, *ends)]


def _plain_attributes(context: RunContext) -> Iterator[tuple[Name, str]]:
    """Python accepts `module.requires_grad = True` and `weight.require_grad = True`, and torch
    reads neither."""
    weights = (name for name in context.names.tensors if isinstance(name.value, nn.Parameter))
    seen = set()
    for name in (*context.names.modules.values(), *weights):
        own = attributes(name.value).items()
        flags = [key for key, value in own if value is True and "grad" in key and key not in seen]
        for flag in difflib.get_close_matches(_FLAG, flags, cutoff=0.85) if flags else ():
            is_module = isinstance(name.value, nn.Module)
            held = list(name.value.parameters()) if is_module else [name.value]
            if held and not any(weight.requires_grad for weight in held):
                seen.add(flag)
                yield name, flag


def _not_unfrozen(context: RunContext, holder: Name, flag: str, update: Site | None) -> Finding:
    path = holder.path
    subject = (
        f"`{path}` is" if internals.is_tensor(holder.value) else f"the weights of `{path}` are"
    )
    why = f"`{path}.{flag}` is a plain attribute, which torch does not read."
    words = Explanation(f"{subject} still frozen", why, "Call `requires_grad_(True)`.")

    def tell(setter: Lines) -> Finding:
        builder = FindingBuilder(context)
        builder.chain(
            builder.event("cut", "unfreeze", "this has no effect on them", setter.site, True),
            builder.node("tensor", path, "frozen"),
            builder.event("needed", "step", "this does not update them", update),
            breaks="no gradient",
        )
        # A class may keep a flag of its own under that name, and then it is no attempt to unfreeze.
        is_hint = setter.site is None or setter.site.frames[-1].library
        return builder.finish(
            words, "still-frozen", facts=Facts(flag), suspects=setter.suspects, is_hint=is_hint
        )

    is_set = needs_for.condition(
        context,
        holder,
        lambda subject, _: attributes(subject).get(flag) is True,
        flag,
        undo=lambda subject: vars(subject).pop(flag, None),
    )
    return needs_for.asking(tell, is_set)
