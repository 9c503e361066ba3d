"""Gradients arrive and the optimizer steps, but the weights do not move."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch

from ...fixes.edits.editing import Candidate, Documents, cst, method_name
from ...fixes.policy import FixPolicy
from ...needs import Condition
from ...objects import attributes, parameters_of
from ...record.context import RunContext
from ...record.observers.assembly import AssemblyObserver
from ...record.observers.averages import AverageObserver, Stalled
from ...record.observers.dtypes import DtypeObserver
from ...record.observers.training import LeafLog, OptimizerLog, TrainingObserver
from ...record.observers.updates import (
    KEPT_STEPS,
    UpdateLog,
    UpdateObserver,
    rates_of,
    share_changed,
)
from ...render.words import counted, listed
from ...report import Facts, Finding, Lines, Site
from .. import needs_for
from ..analysis import learning_rates, training_logs
from ..builder import Explanation, FindingBuilder, Missing, quoted
from ..rule import Rule

_FEWEST_STEPS = 3
_HARDLY = 0.1
"""If a step changes less than this share of the elements, the updates are rounding away."""
_TINY_RATE = 1e-8
_HALF = (torch.float16, torch.bfloat16)
_NAMES_A_HALF = r"float16|\bhalf\b"
_SPELLS_ZERO = re.compile(r"""\blr['"]?]? ?[=:] ?0(\.0*)?(?![\d.e])""")


def detect(context: RunContext) -> list[Finding]:
    training, updates = training_logs.training_of(context), context.observed(UpdateObserver)
    found = []
    if training and updates:
        for steps, log in updates.logs.items():
            assert training is not None
            if (optimizer := steps.optimizer()) is not None and steps.fed >= _FEWEST_STEPS:
                found.append(
                    _zero_rate(context, training, steps, log)
                    or _rounded_away(context, optimizer, steps, log)
                )
    found += (_stalled_average(context, one) for one in context.incidents(Stalled) if training)
    return list(filter(None, found))


def _stalled_average(context: RunContext, stalled: Stalled) -> Finding:
    dtype, names = str(stalled.dtype).removeprefix("torch."), context.names_on(stalled.memory)
    share = f"{stalled.share:.1%}" if stalled.share else "none"
    words = Explanation(
        f"the updates of {quoted(context.name(stalled.memory), 'a moving average')} round away in {dtype}",
        f"They changed {share} of the sampled elements that differ from the trained weights. An update "
        f"that is below half the spacing of {dtype} is lost.",
        "Keep the moving average in float32.",
    )
    update = context.site(stalled.event)

    def tell(cause: Lines) -> Finding:
        builder = FindingBuilder(context)
        builder.chain(
            builder.event("made", dtype, f"the values become {dtype} here", cause.site, True)
            if cause.site
            else None,
            builder.node("tensor", "average", dtype),
            builder.event("needed", "update", "this hardly changes it", update),
            breaks="rounds away",
        )
        return builder.finish(words, "average", suspects=cause.suspects)

    return needs_for.asking(tell, _conversion(context, names[0].value) if names else None)


def _zero_rate(
    context: RunContext, training: TrainingObserver, steps: OptimizerLog, log: UpdateLog
) -> Finding | None:
    optimizer = steps.optimizer()
    still_zero = {at for at, rate in enumerate(rates_of(optimizer)) if rate == 0}
    least = max(_FEWEST_STEPS, log.steps / 2)
    groups = {at: count for at, count in log.idle.items() if count >= least and at in still_zero}
    fed = [leaf for leaf in steps.leaves if leaf.size]
    idle = [leaf for leaf in fed if leaf.group in groups]
    moves = (one for step in log.movements() for leaf, one in step.items() if leaf in idle)
    if not idle or any(one.ratio and one.rate == 0 for one in moves):
        return None  # an optimizer of the user's own need not use `lr`
    held = attributes(optimizer)["param_groups"]
    is_scheduled = all(held[at].get("initial_lr") for at in groups)
    schedule = learning_rates.scheduler(context, optimizer) if is_scheduled else None
    # A rate of zero is also a way to freeze the early layers of a model.
    nearest_to_loss = next(leaf for leaf in training.leaves.values() if leaf in fed)
    is_partial = len(idle) < len(fed)
    may_freeze = nearest_to_loss not in idle
    count = min(groups.values())
    when = (
        f"all {counted(count, 'step')}"
        if count == log.steps
        else f"the last {count:,} of {log.steps:,} steps"
    )
    name = training_logs.optimizer_name(context, steps)
    subject = (
        _subject(context, idle) if is_partial else f"the weights of {quoted(name, 'the optimizer')}"
    )
    advice, text = "Give them a learning rate above zero.", "the learning rate is set here"
    if schedule:
        advice = "Check the schedule's number of steps, and that its `step()` is called."
        text = "the schedule is built here"
    why = f"They get gradients, but the rate was zero at {when} that were checked, and it still is."
    words = Explanation(f"the learning rate is zero for {subject}", why, advice)
    update = context.line(steps.step)

    def tell(setter: Lines) -> Finding:
        builder = FindingBuilder(context)
        builder.chain(
            builder.event("made", "learning rate", text, setter.site, True),
            builder.node("tensor", "lr", "0"),
            builder.event("needed", "step", "this leaves them as they are", update),
            breaks="no update",
        )
        sites = (setter.site,) if setter.site else setter.suspects
        is_spelt_out = any(_SPELLS_ZERO.search(site.user_frame.source) for site in sites)
        is_hint = is_partial and (is_spelt_out or may_freeze)
        return builder.finish(words, "zero-rate", is_hint=is_hint, suspects=setter.suspects)

    return needs_for.asking(tell, schedule or learning_rates.setter(context, optimizer, [*groups]))


def _subject(context: RunContext, logs: list[LeafLog]) -> str:
    names = training_logs.names_of(context, logs)
    return listed(names, len(logs)) if names else counted(len(logs), "parameter")


def _rounded_away(
    context: RunContext, optimizer: torch.optim.Optimizer, steps: OptimizerLog, log: UpdateLog
) -> Finding | None:
    measured = log.movements()
    if len(measured) < KEPT_STEPS or not type(optimizer).__module__.startswith("torch.optim."):
        return None  # another optimizer may gather small updates until they count
    moves = [one for step in measured for one in step.values() if one.rate and one.fed]
    changed = share_changed(moves)
    rates = [max((one.rate or 0 for one in step.values()), default=0) for step in measured]
    rates.append(max(filter(None, rates_of(optimizer)), default=0))
    if changed >= _HARDLY or rates != sorted(rates, reverse=True):
        return None  # during a warm-up, the steps are yet to grow
    weights = [p for p in parameters_of(optimizer) if p.requires_grad]
    halves = [p for p in weights if p.dtype in _HALF]
    rate, name = rates[-2], training_logs.optimizer_name(context, steps)
    dtype = str((halves or weights)[0].dtype).removeprefix("torch.")
    share = f"{changed:.1%}" if changed else "none"
    why = (
        f"At a learning rate of {rate:g}, a step changed {share} of the elements that had a "
        f"gradient, judging by a sample. An update that is below half the spacing of {dtype} is lost."
    )
    groups = range(len(rates_of(optimizer)))
    if len(halves) == len(weights):
        culprit, text = _conversion(context, halves[0]), f"the weights become {dtype} here"
        advice = "Keep the weights that learn in float32, and leave the casting to `autocast`."
    elif rate < _TINY_RATE and not learning_rates.schedules_of(context, optimizer):
        culprit, text = (
            learning_rates.setter(context, optimizer, groups),
            "the learning rate is set here",
        )
        advice = "Raise the learning rate."
    else:
        return None
    words = Explanation(
        f"the updates of {quoted(name, 'the optimizer')} round away in {dtype}", why, advice
    )
    roots, is_half = sorted(training_logs.variables_holding(context, halves)), bool(halves)
    update, facts = context.line(steps.step), Facts(names=(name or "", *roots[:1]))

    def tell(cause: Lines) -> Finding:
        builder = FindingBuilder(context)
        builder.chain(
            builder.event("made", dtype if is_half else "learning rate", text, cause.site, True),
            builder.node("tensor", "weights", dtype),
            builder.event("needed", "step", "this hardly changes them", update),
            breaks="rounds away",
        )
        missing = Missing("The line that chose the dtype is not known." if is_half else None)
        situation = "rounded" if is_half else "tiny-rate"
        return builder.finish(words, situation, missing, facts=facts, suspects=cause.suspects)

    return needs_for.asking(tell, culprit)


def _conversion(context: RunContext, weight: torch.Tensor) -> Site | Condition | None:
    memory = context.memory(weight)
    return context.site(memory.converted if memory else None) or needs_for.condition(
        context,
        context.names.of(weight),
        lambda subject, _: subject.dtype in _HALF,
        _NAMES_A_HALF,
        undo=lambda subject: setattr(subject, "data", subject.data.float()),
    )


def keep_float32(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_user_line(finding.culprit)
    if (
        finding.situation != "rounded"
        or document is None
        or not all(finding.facts.names[:2])
        or len(finding.facts.names) < 2
    ):
        return
    optimizer, model = finding.facts.names
    statement = document.statement(node)
    dtypes = [
        n
        for n in document.nodes(cst.Attribute, statement)
        if n.attr.value in ("bfloat16", "float16", "half")
    ]
    if len(dtypes) != 1:
        return
    is_method = (
        isinstance(call := document.parent(dtypes[0]), cst.Call)
        and method_name(call) == dtypes[0].attr.value
    )
    yield document.candidate(
        "keep the weights in float32",
        {dtypes[0].attr: cst.Name("float" if is_method else "float32")},
        maths="the weights keep small updates, and take twice the memory",
        # Loading an optimizer's state casts it to the dtype of each parameter.
        live=(f"{model}.float()", f"{optimizer}.load_state_dict({optimizer}.state_dict())"),
        needs_trial=True,
    )


RULE = Rule(
    "no-update",
    "A step adds the learning rate times a direction to each weight, and rounds the sum to the "
    "weight's dtype. If the rate is zero, or the sum rounds to the old value, nothing is learned.",
    detect=detect,
    observers=(TrainingObserver, UpdateObserver, AssemblyObserver, DtypeObserver, AverageObserver),
    fixing=FixPolicy((keep_float32,)),
    follows_from=("grad-scaler",),
)
