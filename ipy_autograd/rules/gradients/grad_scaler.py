"""`GradScaler` is given parameters that it cannot scale, or is called out of order."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ...fixes.edits.editing import Candidate, Documents, cst, method_name, only
from ...fixes.policy import FixPolicy
from ...needs import ReplayNeeds
from ...objects import parameters_of
from ...record.context import RunContext
from ...record.evidence.records import Event
from ...record.observers.assembly import AssemblyObserver
from ...record.observers.dtypes import DtypeObserver
from ...record.observers.training import OptimizerLog, TrainingObserver
from ...render.words import listed
from ...report import Finding
from .. import needs_for
from ..analysis import training_logs
from ..builder import Explanation, FindingBuilder, Missing
from ..fixers import paths
from ..learning import clipping, missing_gradient, optimizer_mismatch, step_order
from ..rule import Rule

_ORDER = "Each update needs one `unscale_` at most, then one `step`, then `update`."
_EXPLANATIONS = {
    "half": Explanation(
        "`GradScaler` cannot unscale the gradients of float16 parameters",
        "Dividing float16 gradients by the scale could make them underflow.",
        "Keep the parameters that learn in float32, and leave the casting to `autocast`.",
    ),
    "no-gradients": Explanation(
        "`GradScaler` found no gradient in the optimizer",
        "None of the parameters that it holds had one at the step.",
        "",
    ),
    "not-scaled": Explanation(
        "`GradScaler` is asked to step, but has scaled no loss",
        "It makes its scale at the first call of `scale`.",
        "Call `scaler.scale(loss).backward()`.",
    ),
    "no-step": Explanation(
        "`GradScaler` is updated, but has seen no gradients since its last update",
        "It adjusts its scale by what `step` or `unscale_` has found.",
        "Call `update()` only after `scaler.step(optimizer)`.",
    ),
    "unscaled": Explanation(
        "the gradients have been unscaled already",
        "`unscale_` has run for this optimizer, and `update` has not since.",
        f"{_ORDER} When you accumulate gradients, unscale only just before the step.",
    ),
    "stepped": Explanation(
        "`GradScaler` has stepped this optimizer already", "`update` has not run since.", _ORDER
    ),
}


def explain(context: RunContext) -> list[Finding]:
    assert context.message is not None
    situation = context.message.situation
    held = (v for v in context.torch_locals() if issubclass(type(v), torch.optim.Optimizer))
    parameters = parameters_of(optimizer := next(held, None))
    words, culprit, text, note = _EXPLANATIONS[situation], context.failure, "", ""
    needs = ReplayNeeds()
    if situation == "half":
        parameters = [p for p in parameters if p.requires_grad and p.dtype == torch.float16]
        names = [name for p in parameters if (name := context.name(p))]
        note = f"In float16: {listed(names, len(parameters))}." if names else ""
        first = next(iter(parameters), None)
        memory, text = context.memory(first), "they become float16 here"
        culprit = context.site(memory.converted if memory else None)
        needs = needs_for.calls_of("half") | needs_for.fault_in(context, first)
    elif situation == "no-gradients":
        needs = needs_for.storages(context, *parameters[:1])
        if cause := optimizer and _why_no_gradients(context, optimizer):
            return [needs_for.prefixed(f"{words.headline}: ", cause, needs)]
        culprit = None
    elif situation == "not-scaled":
        latest = context.recorder and context.recorder.timeline.backward
        culprit, text = context.site(latest or None), "this loss is not scaled"
        needs = needs_for.calls_of("backward")

    is_failing_line = culprit is context.failure
    builder = FindingBuilder(context)
    builder.chain(
        builder.node("tensor", "scaler"),
        None if is_failing_line else builder.event("made", "cause", text, culprit, True),
        builder.event("needed", "refused", "refused here", context.failure, is_failing_line),
    )
    missing = Missing("The line that is to blame is not known.")
    return [builder.finish(words, situation, missing, notes=[note], needs=needs)]


def detect(context: RunContext) -> list[Finding]:
    if (training := training_logs.training_of(context)) is None:
        return []
    if training.unscaled_twice:
        return [_unscaled_twice(context, *training.unscaled_twice)]
    steps = (one for one in training.optimizers.values() if 1 < one.scaled == one.steps)
    return [_never_unscaled(context, one) for one in steps] or [
        *clipping.findings(context, ("clipped-scaled",))
    ]


def _unscaled_twice(context: RunContext, first: Event, second: Event) -> Finding:
    """`scaler.step` has to unscale, so the blame goes to a call of `unscale_` if there is one."""
    is_first = (
        getattr(first.entry, "co_name", "") == "unscale_" != getattr(second.entry, "co_name", "")
    )
    words = Explanation(
        "`GradScaler` unscales the same gradients twice",
        "It remembers what it has unscaled by the optimizer object, and these two calls were "
        "given different objects. The gradients end up too small by the factor of the scale.",
        "Give `unscale_` and `step` the same optimizer, not a wrapper and the optimizer inside it.",
    )
    builder = FindingBuilder(context)
    builder.chain(
        builder.event(
            "made", "unscale", "this divides them by the scale", context.site(first), is_first
        ),
        builder.event(
            "needed", "unscale", "this divides them again", context.site(second), not is_first
        ),
        breaks="too small",
    )
    return builder.finish(words, "twice")


def _never_unscaled(context: RunContext, steps: OptimizerLog) -> Finding:
    words = Explanation(
        "the optimizer applies gradients that `GradScaler` has not unscaled",
        "The loss was multiplied by the scale, so the gradients are too large by that factor, and "
        "a step with an overflow is not skipped.",
        "Call `scaler.step(optimizer)` and then `scaler.update()`.",
    )
    builder = FindingBuilder(context)
    builder.chain(
        builder.event(
            "made", "backward", "this computes scaled gradients", context.site(steps.scaled_at)
        ),
        builder.event(
            "needed", "step", "this applies them as they are", context.site(steps.step), True
        ),
        breaks="too large",
    )
    return builder.finish(words, "never-unscaled")


def _why_no_gradients(context: RunContext, optimizer: torch.optim.Optimizer) -> Finding | None:
    """One of the faults that raise nothing without a scaler."""
    if (training := context.observed(TrainingObserver)) is None:
        return None
    training.count_step(optimizer, context.frames[-1])
    for rule in (step_order, missing_gradient, optimizer_mismatch):
        for finding in rule.findings(context, training):
            if (finding.culprit or finding.needs.question) and not finding.is_hint:
                return finding
    return None


def stay_in_float32(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_user_line(finding.culprit)
    if method_name(node) not in ("half", "to") or len(node.args) > 1:
        return
    model, outer = node.func.value, document.parent(node)
    owner = outer.targets[0].target if isinstance(outer, cst.Assign) else model
    changes = document.remove(outer) if isinstance(outer, cst.Expr) else {node: model}
    if owner is not model or not isinstance(model, cst.Call):
        yield document.candidate(
            "leave the parameters in float32",
            changes,
            maths="the weights keep their precision, and take twice the memory",
            live=(f"{document.code(owner)}.float()",),
        )


def scale_the_loss(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    step = documents.open_site(finding.site("needed"))[1]
    if method_name(node) == "backward" and isinstance(getattr(step, "func", None), cst.Attribute):
        scale = step.func.with_changes(attr=cst.Name("scale"))
        changes = {node.func.value: cst.Call(scale, [cst.Arg(node.func.value)])}
        yield document.candidate("scale the loss", changes)


RULE = Rule(
    "grad-scaler",
    "`GradScaler` multiplies the loss so that float16 gradients do not underflow, divides the "
    "gradients of float32 parameters before the step, and then adjusts its scale.",
    (
        ("half", r"Attempting to unscale FP16 gradients"),
        ("no-gradients", r"No inf checks were recorded for this optimizer"),
        ("no-step", r"No inf checks were recorded prior to update"),
        ("not-scaled", r"Attempted \w+ but _scale is None"),
        ("unscaled", r"unscale_\(\) has already been called on this optimizer"),
        (
            "stepped",
            r"unscale_\(\) is being called after step|step\(\) has already been called since",
        ),
    ),
    explain,
    detect,
    observers=(DtypeObserver, TrainingObserver, AssemblyObserver),
    fixing=FixPolicy(
        (
            only(stay_in_float32, "half"),
            only(scale_the_loss, "not-scaled"),
            only(clipping.unscale_first, "clipped-scaled"),
            only(step_order.move_the_zeroing, "zeroed-early"),
            *optimizer_mismatch.RULE.fixing.fixers,
            *paths.FIXERS,
        )
    ),
)
