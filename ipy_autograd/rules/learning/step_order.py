"""Gradients are never zeroed, or are zeroed between backward and the step."""

from __future__ import annotations

from collections.abc import Iterator

from ...fixes.editing import Candidate, Documents, cst
from ...fixes.policy import FixPolicy
from ...record.context import RunContext
from ...record.observers.training import OptimizerLog, TrainingObserver
from ...render.words import counted
from ...report import Facts, Finding
from ..analysis import training_logs
from ..builder import Explanation, FindingBuilder, Missing, quoted
from ..fixers import order
from ..rule import Rule


def detect(context: RunContext) -> list[Finding]:
    return findings(context, training_logs.training_of(context))


def findings(context: RunContext, training: TrainingObserver | None) -> list[Finding]:
    found: dict[object, Finding] = {}
    for steps in (*training.optimizers.values(), *training.by_hand.values()) if training else ():
        finding = None
        if steps.stale >= 2 or 0 < steps.stale == steps.steps - 1:
            finding = _stale(context, steps)
        elif steps.emptied and not steps.fed:
            finding = _emptied(context, steps)
        if finding is not None and finding.culprit:
            found.setdefault(finding.culprit.frames[-1].place, finding)
    return list(found.values())


def _stale(context: RunContext, steps: OptimizerLog) -> Finding | None:
    assert steps.stale_at is not None
    backward, log = steps.stale_at
    by_hand = steps.optimizer() is None and not log.is_held
    if by_hand and log.memory in map(context.memory, context.optimized.values()):
        return None  # a perturbation between two passes, as in sharpness-aware training
    optimizer, name = training_logs.optimizer_name(context, steps), context.name(log.memory)
    culprit, builder = context.site(backward), FindingBuilder(context)
    step = builder.event("made", "step", "this applies the gradients", context.site(steps.step))
    kept = builder.node("tensor", f"{name}.grad" if name else "gradient", "not zeroed")
    again = builder.event("written", "backward", "this adds to the same ones", culprit, True)
    builder.link(step, kept)
    builder.link(kept, again, "old + new", broken=True)
    zeroing = f"`{optimizer}.zero_grad()`" if optimizer else "`zero_grad()`"
    return builder.finish(
        Explanation(
            f"the gradient of {quoted(name, 'a parameter')} is not zeroed between steps",
            f"Backward adds to `.grad`, so {steps.stale} of the {counted(steps.steps, 'step')} that "
            "were checked also applied gradients that an earlier step had applied.",
            "Set `.grad` to None after each update."
            if by_hand
            else f"Call {zeroing} after each step.",
        ),
        "never-zeroed",
        Missing(None),
        culprit=culprit,
        facts=Facts(
            "by-hand" if by_hand else "",
            names=tuple(filter(None, [name if by_hand else optimizer])),
        ),
    )


def _emptied(context: RunContext, steps: OptimizerLog) -> Finding:
    assert steps.emptied_at is not None
    backward, culprit = map(context.site, steps.emptied_at)
    optimizer, builder = training_logs.optimizer_name(context, steps), FindingBuilder(context)
    given = builder.event("made", "backward", "this computes the gradients", backward)
    zeroed = builder.event("written", "zeroed", "this throws them away", culprit, True)
    step = builder.event("needed", "step", "this finds none", context.site(steps.step))
    builder.link(given, zeroed)
    builder.link(zeroed, step, "no gradients", broken=True)
    return builder.finish(
        Explanation(
            f"the gradients are zeroed before {quoted(optimizer, 'the optimizer')} can use them",
            "No step that was checked had a gradient from backward.",
            "Zero the gradients after the step, or before the backward pass.",
        ),
        "zeroed-early",
        Missing(None),
        culprit=culprit,
    )


def zero_after_the_step(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    maths = "each step applies the gradients of its own backward passes"
    if finding.situation == "zeroed-early":
        document, statements = order.together(documents, finding.culprit, finding.site("needed"))
        if document is not None:
            block = order.common_block(document, statements)
            zeroing, step = (order.in_block(document, s, block) for s in statements)
            changes = {zeroing: cst.RemovalSentinel.REMOVE, step: [step, *order.bare([zeroing])]}
            yield document.candidate("zero the gradients after the step", changes, maths=maths)
        return
    site = finding.site("made")
    document, node = documents.open_users(site)
    if document is None:
        return
    statement = document.statement(node)
    lines = [f"{name}.zero_grad()" for name in finding.facts.names]
    if finding.facts.op:
        target = (
            node.target
            if isinstance(node, cst.AugAssign)
            else getattr(getattr(node, "func", None), "value", None)
        )
        leaves = [document.code(target).removesuffix(".data")] if target else []
        after = [s for s in document.parent(statement).body if ".grad" in document.code(s)]
        updates = (n for s in after for n in document.nodes(cst.AugAssign, s))
        leaves += [document.code(update.target).removesuffix(".data") for update in updates]
        lines, statement = (
            ["; ".join(f"{n}.grad = None" for n in dict.fromkeys(leaves))],
            (after or [statement])[-1],
        )
    elif isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute):
        owner = node.args[0].value if node.args else node.func.value  # `scaler.step(optimizer)`
        lines.insert(0, f"{document.code(owner)}.zero_grad()")
    for line in dict.fromkeys(filter(None, lines)):
        changes = document.insert_after(statement, line)
        yield document.candidate("zero the gradients after the step", changes, maths=maths)


RULE = Rule(
    "step-order",
    "Backward adds to `.grad`, a step applies whatever is there, and only zeroing clears it. Each "
    "step needs them in that order: backward, step, zero.",
    detect=detect,
    observers=(TrainingObserver,),
    fixing=FixPolicy(
        (zero_after_the_step,), leaves_gradients=True, cut_situations=("zeroed-early",)
    ),
)
