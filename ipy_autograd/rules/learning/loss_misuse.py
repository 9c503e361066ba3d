"""A loss function is given something other than what it is defined for."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy

from ...fixes.edits.editing import Candidate, Document, Documents, cst, keyword, method_name, only
from ...fixes.policy import FixPolicy
from ...record.context import RunContext
from ...record.observers.losses import LossObserver, Misuse
from ...record.observers.training import TrainingObserver
from ...report import Facts, Finding
from ..builder import Explanation, FindingBuilder, filled, op_words
from ..rule import Rule

# The headline, why, the advice, and what is written beside the cause.
_EXPLANATIONS = {
    "probabilities": (
        "`{loss}` takes logits, but is given the output of `{op}`",
        "The loss turns its input into probabilities itself. Inputs between 0 and 1 can never "
        "give a confident prediction, so the loss stays high and its gradients are weak.",
        "Give it the values from before the `{op}`.",
        "`{op}` makes probabilities here",
    ),
    "not-logarithms": (
        "`{loss}` takes log-probabilities, but is given the output of `{op}`",
        "It takes no logarithm itself, so what it computes is not the likelihood.",
        "Give it the logarithm of the probabilities, as `log_softmax` computes it.",
        "`{op}` makes probabilities here",
    ),
    "logits": (
        "`{loss}` takes log-probabilities, but its input has not been normalised",
        "No `log_softmax` lies between the last layer and the loss, so the model can lower the loss "
        "by raising all of its outputs.",
        "Apply `log_softmax` over the classes first.",
        "this is given raw scores",
    ),
    "axis": (
        "`{op}` normalises over axis {axis}, but the classes lie along axis {wanted}",
        "Its input has shape {first}, and `{loss}` reads axis {wanted} as the classes. So the "
        "probabilities of one sample's classes do not add up to one.",
        "Pass `dim={wanted}`.",
        "this normalises over axis {axis}",
    ),
    "one-score": (
        "`{op}` runs over an axis of size 1, so its result is a constant",
        "Its input has shape {first}, and it normalises over axis {axis}. A single score always gets "
        "probability one, so no gradient passes.",
        "Normalise over the axis along which the scores compete, or use `sigmoid` for a single score.",
        "this normalises over axis {axis}",
    ),
    "one-class": (
        "`{loss}` is given a single class, so the loss is always zero",
        "Its input has shape {first}, and a single score always gets probability one.",
        "For one output, use `binary_cross_entropy_with_logits`.",
        "axis 1 has size 1 here",
    ),
    "swapped": (
        "`{loss}` is given the model's output as its target",
        "Its first argument has no history, and its second has. The loss is linear in its target, so "
        "it pushes the outputs one way without end.",
        "Pass the prediction first, and the labels second.",
        "only the target of this can learn",
    ),
    "broadcast": (
        "shapes {first} and {second} broadcast to {table} in the loss",
        "Each sample is combined with every sample of the batch, not only with its own.",
        "Give both the same shape, with `unsqueeze({axis})` or `squeeze({axis})`.",
        "{first} meets {second} here",
    ),
}
_LOSS_NAMES = {"logsumexp": "Categorical(logits=...)"}


def detect(context: RunContext) -> list[Finding]:
    found: dict[object, Finding] = {}
    training = context.observed(TrainingObserver)
    has_stepped = bool(training and (training.optimizers or training.by_hand))
    for misuse in context.incidents(Misuse):
        if not has_stepped and not re.search("loss|entropy|kl_div", misuse.loss.op):
            continue  # without an update, a sum of products need not be a loss
        cause, loss = context.site(misuse.cause), context.site(misuse.loss)
        if cause and loss and not (cause.frames[-1].library and loss.frames[-1].library):
            found.setdefault(cause.user_frame.place, _finding(context, misuse))
    return list(found.values())


def _finding(context: RunContext, misuse: Misuse) -> Finding:
    op, loss = op_words(misuse.cause.op), _LOSS_NAMES.get(misuse.loss.op, op_words(misuse.loss.op))
    first, second = (list(shape) for shape in (*misuse.shapes, (), ())[:2])
    words: dict[str, object] = {
        "op": op,
        "loss": loss,
        "axis": misuse.axis,
        "first": first,
        "second": second,
    }
    number = misuse.axis
    if misuse.situation == "broadcast":
        words["table"] = list(numpy.broadcast_shapes(*misuse.shapes))
    elif misuse.situation == "axis":
        words["wanted"] = number = second[0]
    elif misuse.situation == "one-score":
        others = [axis for axis, size in enumerate(first) if axis and size > 1]
        number = others[0] if len(others) == 1 else -1
    headline, why, advice, text = filled(_EXPLANATIONS[misuse.situation], **words)
    builder = FindingBuilder(context)
    cause, result = builder.event("made", op, text, context.site(misuse.cause), True), None
    if misuse.loss is not misuse.cause:
        result = builder.event("op", loss, f"`{loss}` takes the result", context.site(misuse.loss))
    elif misuse.situation == "broadcast":
        result = builder.node("tensor", "every pair", str(words["table"]))
    trained = builder.event(
        "needed", "backward", "this trains on that loss", context.site(misuse.needed)
    )
    builder.chain(cause, result, trained, breaks="wrong loss")
    flat = "first" if len(first) < len(second) else "second"
    return builder.finish(
        Explanation(headline, why, advice),
        misuse.situation,
        facts=Facts(op, number, (misuse.loss.op, flat)),
        is_hint=misuse.may_be_meant,
    )


def _operands(document: Document, node: object) -> list[cst.BaseExpression]:
    """The operands of an operator, or of a loss function or module that the user's line calls itself."""
    if isinstance(node, cst.BinaryOperation):
        return [node.left, node.right]
    if not isinstance(node, cst.Call) or any(argument.star for argument in node.args):
        return []
    given = [argument.value for argument in node.args if not argument.keyword]
    is_method = isinstance(node.func, cst.Attribute) and method_name(node) in ("sub", "add", "mul")
    subject = document.subject(node)
    return [subject, *given] if is_method and subject and subject not in given else given


def give_it_what_it_takes(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """The model's own output stays as it is, since other code may rely on it."""
    document, node = documents.open_user_line(finding.site("op") or finding.culprit)
    given = next(iter(_operands(document, node)), None) if document else None
    loss, op = finding.facts.names[0], finding.facts.op
    if given is None or loss == "logsumexp" or finding.culprit is None:
        return
    maths = "the loss now gets the values that it takes"
    inner = document.subject(given) if method_name(given) == op else None
    if inner is not None and finding.situation == "probabilities":
        yield document.candidate(f"leave out the `{op}`", {given: inner}, maths=maths)
        return
    if finding.situation == "logits":
        axis = 1 if loss == "nll_loss" else -1
        title, call = "apply `log_softmax` first", f"log_softmax({axis})"
    elif (
        loss == "binary_cross_entropy_with_logits"
        or op == "sigmoid"
        and finding.situation == "probabilities"
    ):
        title, call = "turn the probabilities back into logits", "logit(1e-6)"
    else:
        title, call = "take the logarithm of the probabilities", "clamp_min(1e-12).log()"
    yield document.candidate(title, document.call_on(given, call), maths=maths, needs_trial=True)


def change_the_axis(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_user_line(finding.culprit)
    axis = finding.facts.count
    if axis < 0 or method_name(node) != finding.facts.op:
        return
    positional = [
        arg for arg in node.args if not arg.keyword and arg.value is not document.subject(node)
    ]
    if positional and not keyword(node, "dim"):
        changes = document.replace(positional[0].value, str(axis))
    else:
        changes = document.set_keyword(node, "dim", str(axis))
    maths = f"the scores along axis {axis} now compete"
    yield document.candidate(f"normalise over axis {axis}", changes, maths=maths)


def add_the_axis(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_user_line(finding.culprit)
    operands = _operands(document, node) if document else []
    if len(operands) >= 2:
        flat = operands[finding.facts.names[1] == "second"]
        yield document.candidate(
            f"give `{document.code(flat)}` the same shape",
            document.call_on(flat, f"unsqueeze({finding.facts.count})"),
            maths="each sample now meets only its own counterpart",
            needs_trial=True,
        )


RULE = Rule(
    "loss-misuse",
    "A loss function computes a number from whatever it is given. It cannot tell logits from "
    "probabilities, or a broadcast from the shape that was meant, and the loss may still fall.",
    detect=detect,
    observers=(LossObserver, TrainingObserver),
    fixing=FixPolicy(
        (
            only(give_it_what_it_takes, "probabilities", "not-logarithms", "logits"),
            only(change_the_axis, "axis", "one-score"),
            only(add_the_axis, "broadcast"),
        )
    ),
)
