"""The loss, or a tensor whose gradient is wanted, is not attached to any graph."""

from __future__ import annotations

import ast

from ...fixes.policy import FixPolicy
from ...record.context import RunContext
from ...record.observers.cuts import CutObserver
from ...record.records import Cut
from ...report import Finding
from ...torchapi import internals
from ...torchapi.calls import tensors_in
from ..analysis import cutting
from ..builder import Explanation, FindingBuilder, Missing, details_of, facts_of, quoted
from ..fixers import paths
from ..rule import Rule

_FORCED = "Setting `requires_grad` on the loss would hide the error and train nothing."
_CONSTANT = (
    "It is a constant: nothing that the model computed went into it.",
    "Skip the backward pass for such a batch, or derive the zero from an output: `out.sum() * 0`.",
)


def explain(context: RunContext) -> list[Finding]:
    assert context.message is not None
    is_input = context.message.situation == "input"
    is_recomputed = context.message.situation == "recomputed"
    asked = context.inputs if is_input else context.roots
    if is_recomputed:  # the loss itself is attached
        asked = tensors_in((context.frames[-1].f_locals.get(internals.RECOMPUTED),))
    tensor = next((t for t in asked if not t.requires_grad), None)
    passes = sum(map(internals.is_engine, context.frames))
    is_nested = is_recomputed or passes > 1
    is_loss = not (is_input or is_nested)
    record = None if tensor is None else context.record(tensor)
    cuts = record.cuts if record else ()
    if record and record.flagged:  # it was told not to require grad
        cuts = (Cut("frozen", record.flagged),)
    if is_recomputed:  # its first run has grad mode off by no line, and that cuts nothing
        cuts = tuple(c for c in cutting.resolved(context, cuts) if c.kind != "mode" or c.event)
    verdict = cutting.judge(context, cuts)
    text = verdict.label
    if record and record.constant and is_loss and not cuts:
        verdict = cutting.CutBlame(context.site(record.constant), "constant", "", *_CONSTANT)
        text = "the loss is made here, as a new constant"
    context.suspect_tensor(tensor)
    if is_nested:
        context.follow_node(None)
    if verdict.site is None:
        _follow_arguments(context)
        context.hints.suspect_calls = {"detach", "item", "numpy", "no_grad", "argmax", "tolist"}
    name = None if tensor is None else context.own_name(tensor)

    role = "loss" if is_loss else "input" if is_input else "output"
    builder = FindingBuilder(context)
    source = builder.node("tensor", "parameters", "where gradients should go")
    cut = builder.event("cut", "cut", text, verdict.site, True)
    end = builder.node("tensor", name or role, "does not require grad", details_of(tensor))
    builder.link(source, cut)
    builder.link(cut, end, "no history", broken=True)
    builder.link(
        end, builder.event("needed", "backward", "a gradient is asked for here", context.failure)
    )
    subject = quoted(name, "the loss" if is_loss else f"an {role}")
    if is_recomputed:
        subject = "the output of a checkpointed function"
    outcome = "so it cannot get a gradient" if is_input else "so there is nothing to differentiate"
    return [
        builder.finish(
            Explanation(
                f"{subject} is not attached to the graph, {outcome}",
                verdict.why
                or "No path of tracked ops leads to it from a tensor that requires grad.",
                verdict.advice if verdict.situation or not is_loss else _FORCED,
            ),
            verdict.situation,
            Missing(verdict.unknown),
            culprit=verdict.site,
            suspects=verdict.suspects,
            tensors=() if tensor is None else (facts_of(name, tensor),),
        )
    ]


def _follow_arguments(context: RunContext) -> None:
    """The cut may lie behind any variable of the failing call."""
    frames = context.failure.frames if context.failure else ()
    node = context.sources.node_at(frames[0]) if frames else None
    names = {n.id for n in ast.walk(node) if isinstance(n, ast.Name)} if node else set()
    context.hints.variables |= names & {name.root for name in context.names.tensors}


RULE = Rule(
    "no-grad-path",
    "Autograd follows tensors, op by op, from the loss back to the parameters. It "
    "cannot follow Python numbers, numpy arrays, integers, or anything done with grad mode off.",
    (
        ("output", r"element \d+ of (?:tensors|variables) does not require grad"),
        ("input", r"(?:the|The) differentiated Tensors? (?:at \w+ \d+ )?does not req"),
        ("recomputed", r"none of output has requires_grad=True, this checkpoint"),
        ("output", r"of the user-provided function does not require gradients"),
    ),
    explain,
    observers=(CutObserver,),
    fixing=FixPolicy(paths.FIXERS, is_cut=True),
)
