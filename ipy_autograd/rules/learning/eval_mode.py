"""A module that began to train in training mode goes on in eval mode."""

from __future__ import annotations

from collections.abc import Iterator

from ...code.slicing import backward_slice
from ...fixes.edits.editing import Candidate, Documents, cst, method_name
from ...fixes.policy import FixPolicy
from ...record.context import RunContext
from ...record.observers.modes import LeftInEval, ModeObserver
from ...render.words import counted
from ...report import Finding
from ..builder import Explanation, FindingBuilder, quoted
from ..fixers import order
from ..rule import Rule


def detect(context: RunContext) -> list[Finding]:
    return [_finding(context, one) for one in context.incidents(LeftInEval) if not context.message]


def _finding(context: RunContext, switch: LeftInEval) -> Finding:
    name = context.names.modules.get(id(switch.module()))
    subject = quoted(name.path if name and "._" not in name.path else None, "a module")
    words = Explanation(
        f"{subject} goes on training in eval mode",
        f"It began in training mode. In the {counted(switch.passes, 'step')} that were "
        f"checked after this call, its `{switch.layer}` behaved as it does for inference.",
        "Call `train()` after the evaluation.",
    )
    builder = FindingBuilder(context)
    builder.chain(
        builder.event("written", "eval", "nothing undoes this", context.site(switch.event), True),
        builder.event(
            "needed", "backward", "this trains in eval mode", context.site(switch.needed)
        ),
    )
    return builder.finish(words, is_hint=not switch.has_evaluated)


def train_again(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """Before the forward pass, in the block that holds both the training and the evaluation."""
    document, statements = order.together(documents, finding.culprit, finding.site("needed"))
    source, call = documents.open_user_line(finding.culprit)
    if document is None or method_name(call) != "eval" or not isinstance(call.func, cst.Attribute):
        return
    block = order.common_block(document, statements)
    evaluation, first = (block.body.index(order.in_block(document, s, block)) for s in statements)
    earlier = block.body[evaluation + 1 if evaluation < first else 0 : first]
    forward, _ = backward_slice(
        earlier,
        document.effects(block.body[first]).reads,
        document.effects,
        lambda statement, needed: bool(order.binds(document, statement) & needed),
    )
    line = f"{source.code(call.func.value)}.train()"
    yield document.candidate(
        "call `train()` before the training",
        document.insert_before([*forward, block.body[first]][0], line),
        maths="dropout and batch norm stay on while it trains",
        needs_trial=source is not document
        or finding.culprit is None
        or len(finding.culprit.frames) > 1,
    )


RULE = Rule(
    "eval-mode",
    "`eval()` turns dropout off and freezes the statistics of batch norms, until `train()` is called. "
    "Neither the end of a `no_grad` block nor a backward pass does that.",
    detect=detect,
    observers=(ModeObserver,),
    fixing=FixPolicy((train_again,)),
)
