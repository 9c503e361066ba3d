"""The loss, or a tensor whose gradient is wanted, is not attached to any graph."""

from __future__ import annotations

import ast

import torch

from ...fixes.policy import FixPolicy
from ...needs import ReplayNeeds
from ...record.context import RunContext
from ...record.evidence.records import Cut
from ...record.observers.cuts import CutObserver
from ...report import Facts, Finding, Site
from ...torchapi import internals
from ...torchapi.calls import tensors_in
from .. import needs_for
from ..analysis import cutting
from ..builder import Explanation, FindingBuilder, Missing, details_of, facts_of, quoted
from ..fixers import paths
from ..rule import Rule
from .refusals import NOTHING_TO_HOOK, is_inside_a_model

_FORCED = "Setting `requires_grad` on the loss would hide the error and train nothing."
_CONSTANT = (
    "It is a constant: nothing that the model computed went into it.",
    "Skip the backward pass for such a batch, or derive the zero from an output: `out.sum() * 0`.",
)


def explain(context: RunContext) -> list[Finding]:
    assert context.message is not None
    is_input = context.message.situation == "input"
    is_recomputed = context.message.situation == "recomputed"
    is_hooked = context.message.situation == "hook"
    asked = context.inputs if is_input else context.roots
    if is_hooked:
        asked, is_input = context.operands[:1], True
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
    if record and record.constant and is_loss and not cutting.resolved(context, cuts):
        verdict = cutting.CutBlame(context.site(record.constant), "constant", "", *_CONSTANT)
        text = "the loss is made here, as a new constant"
    name = None if tensor is None else context.own_name(tensor)
    needs = verdict.needs | needs_for.fault_in(context, tensor)
    if is_input and not is_hooked and tensor is not None and context.recorder and not cuts:
        record = context.record(tensor)
        if site := context.site(record.event if record else None):
            return [_never_required(context, tensor, name, site)]
        needs |= ReplayNeeds(earlier=True)
    if is_nested:
        needs |= needs_for.paths_to(context)
    if verdict.site is None:
        needs |= _arguments(context)
    role = "tensor" if is_hooked else "input" if is_input else "loss" if is_loss else "output"
    builder = FindingBuilder(context)
    source = builder.node("tensor", "parameters", "where gradients should go")
    cut = builder.event("cut", "cut", text, verdict.site, True)
    end = builder.node("tensor", name or role, "does not require grad", details_of(tensor))
    builder.link(source, cut)
    builder.link(cut, end, "no history", broken=True)
    builder.link(
        end, builder.event("needed", "backward", "a gradient is asked for here", context.failure)
    )
    subject = quoted(name, f"the {role}" if is_loss or is_hooked else f"an {role}")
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
            needs=needs,
        )
    ]


def _never_required(
    context: RunContext, tensor: torch.Tensor, name: str | None, site: Site
) -> Finding:
    """No path was cut: the tensor was plain data from the start."""
    builder, subject = FindingBuilder(context), quoted(name, "an input")
    text = "it is made here, and does not require grad"
    made = builder.event("made", name or "input", text, site, True, details=details_of(tensor))
    asked = builder.event("needed", "grad", "its gradient is asked for here", context.failure)
    builder.link(made, asked, "not tracked", broken=True)
    return builder.finish(
        Explanation(
            f"{subject} does not require grad, so it cannot get a gradient",
            "Autograd tracks a tensor only from the moment that it requires grad.",
            f"Call `{name or 'x'}.requires_grad_()` before the forward pass that uses it.",
        ),
        "never-required",
        Missing("The line that made it is not known."),
        culprit=site,
        facts=Facts(names=(name,) if name else ()),
        tensors=(facts_of(name, tensor),),
    )


def _arguments(context: RunContext) -> ReplayNeeds:
    """The cut may lie behind any variable of the failing call."""
    frames = context.failure.frames if context.failure else ()
    node = context.sources.node_at(frames[0]) if frames else None
    names = {n.id for n in ast.walk(node) if isinstance(n, ast.Name)} if node else set()
    return ReplayNeeds(variables=frozenset(names & {name.root for name in context.names.tensors}))


RULE = Rule(
    "no-grad-path",
    "Autograd follows tensors, op by op, from the loss back to the parameters. It "
    "cannot follow Python numbers, numpy arrays, integers, or anything done with grad mode off.",
    (
        ("output", r"element \d+ of (?:tensors|variables) does not require grad"),
        *(("hook", pattern) for pattern in NOTHING_TO_HOOK),
        ("input", r"(?:the|The) differentiated Tensors? (?:at \w+ \d+ )?does not req"),
        ("recomputed", r"none of output has requires_grad=True, this checkpoint"),
        ("output", r"of the user-provided function does not require gradients"),
    ),
    explain,
    observers=(CutObserver,),
    confirm=lambda error, situation: situation != "hook" or is_inside_a_model(error),
    fixing=FixPolicy(paths.FIXERS, is_cut=True),
)
