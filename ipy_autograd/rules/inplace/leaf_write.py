"""An in-place write, with grad mode on, to a leaf that requires grad or to a view of one."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ...fixes.edits.editing import Candidate, Documents, cst, keyword, only, without_argument
from ...fixes.policy import FixPolicy
from ...fixes.trials.reference import Meaning
from ...record.context import RunContext
from ...report import Finding
from ...torchapi import internals
from .. import needs_for
from ..builder import Explanation, FindingBuilder, Missing, details_of, facts_of, quoted
from ..fixers import copies, writes
from ..rule import Rule

_WHY = "Gradients are taken with respect to a leaf, so a tracked op may not overwrite it."
_ADVICE = {
    "update": "To set or update its values, write under `torch.no_grad()`.",
    "computation": "Compute a new tensor, or write to a clone. If it only collects results, drop its "
    "`requires_grad=True`: it gets that from them.",
    "constant": "If this only sets its start values, write under `torch.no_grad()`, or require grad "
    "afterwards. If gradients should flow through the write, compute a new tensor.",
    "moved": "Write to a clone of the leaf, or create the buffer without `requires_grad=True`.",
}


def explain(context: RunContext) -> list[Finding]:
    assert context.message is not None
    moved = context.message.situation == "moved"  # raised by backward, long after the write
    candidates = [] if moved else context.operands
    target = next((t for t in candidates if _leaf_behind(t) is not None), None)
    leaf = None if target is None else _leaf_behind(target)
    record = None if leaf is None else context.record(leaf)
    flagged = context.site(record.flagged if record else None)
    through = context.record(target) if target is not None and target is not leaf else None
    views = [b for b in through.lineage()[1:] if b.event] if through else []
    if record in views:
        views = views[views.index(record) + 1 :]
    origin = flagged or context.site(views[0].event if views else None)
    culprit = None if moved else context.failure
    name = None if leaf is None else context.own_name(leaf) or context.name(leaf)
    name = name or context.target_text(culprit)

    others = [t for t in context.operands if t is not target and internals.grad_fn(t) is not None]
    is_update = isinstance(leaf, torch.nn.Parameter) or (leaf is not None and leaf.grad is not None)
    situation = (
        "moved" if moved else "computation" if others else "update" if is_update else "constant"
    )
    builder = FindingBuilder(context)
    text = "this makes it a leaf that requires grad"
    made = builder.event("made", name or "leaf", text, flagged, details=details_of(leaf))
    last = builder.views(made, views, {views[0]: "this is a view of the leaf"} if views else None)
    written = builder.event("written", "write refused", "written in place here", culprit, True)
    builder.link(last, written, broken=True)
    missing = Missing(
        "The writing line is not known.", "The line that made it require grad is not known."
    )
    return [
        builder.finish(
            Explanation(
                f"{quoted(name, 'the target')} is a leaf that requires grad, and is written in place",
                _WHY,
                _ADVICE[situation],
            ),
            situation,
            missing,
            culprit=culprit,
            origin=origin,
            tensors=() if leaf is None else (facts_of(name, leaf),),
            needs=needs_for.fault_in(context, leaf),
        )
    ]


def _leaf_behind(tensor: torch.Tensor) -> torch.Tensor | None:
    for candidate in (internals.base_of(tensor), tensor):
        if candidate is not None and candidate.requires_grad:
            return candidate if internals.grad_fn(candidate) is None else None
    return None


def under_no_grad(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """Not for a write of computed values, which would lose their gradient."""
    if finding.situation in ("update", "constant") and finding.culprit:
        document, node = documents.open(finding.culprit.user_frame)
        if document is not None:
            statement = document.statement(node)
            changes = document.wrap_with(statement, f"{document.torch}.no_grad()")
            is_unsure = finding.situation == "constant"
            yield document.candidate(
                "update it under `torch.no_grad()`", changes, needs_trial=is_unsure
            )


def drop_the_flag(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    for frame in dict.fromkeys(
        (finding.origin.frames[-1], finding.origin.user_frame) if finding.origin else ()
    ):
        document, node = documents.open(frame)
        if isinstance(node, cst.Call) and (flag := keyword(node, "requires_grad")):
            changes = {node: without_argument(node, flag)}
            yield document.candidate(
                "drop `requires_grad=True`", changes, maths="it gets no `.grad`"
            )


RULE = Rule(
    "leaf-write",
    "A leaf is where gradients end up. A tracked write would turn it into the result "
    "of an op, and its gradient would have nowhere to go.",
    (
        ("view", r"a view of a leaf Variable that requires grad is being used in an in"),
        ("leaf", r"a leaf Variable that requires grad (?:is being|has been) used in an"),
        ("moved", r"leaf variable has been moved into the graph interior"),
    ),
    explain,
    fixing=FixPolicy(
        (
            under_no_grad,
            writes.inplace_false,
            *(
                only(fixer, "computation", "constant", "moved")
                for fixer in (drop_the_flag, copies.clone_the_view)
            ),
            writes.out_of_place,
            copies.clone_the_argument,
        ),
        meaning=Meaning(),
    ),
)
