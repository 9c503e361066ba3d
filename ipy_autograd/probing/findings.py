"""Puts what a probe has measured into words."""

from __future__ import annotations

import dataclasses

from .. import rules
from ..record.context import RunContext
from ..record.environment import environment_of
from ..render.words import counted, joined, listed
from ..report import Finding, Report, Site
from ..rules.builder import Explanation, FindingBuilder, Missing, op_words
from ..rules.gradients import bad_custom_backward, nan_gradient
from ..rules.graph import unused_input
from ..rules.learning import information_leak
from ..rules.rule import Rule
from ..version import __version__
from .dependence import Leak
from .derivatives import DIRECTIONS, Mismatch
from .inputs import output_name
from .locating import Cause
from .options import Options
from .outputs import ConstantOutput, NanOutput
from .questions import Answers

_HEADLINES = {
    "sample": "the output for one sample depends on another sample",
    "position": "an output depends on a later position",
}
# The label of the line, and the advice.
_LEAKS = {
    "sample": (
        "another sample's values enter here",
        "Check the axes at this line. A `view` or `reshape` cannot take the place of a transpose, and a "
        "recurrent or attention layer needs `batch_first=True` for a batch on axis 0.",
    ),
    "position": (
        "a later position's values enter here",
        "Check the axis, the padding or the shift that this line uses: position t may see only 0 to t.",
    ),
    "mask": (
        "this mask does not keep later positions out",
        "Position t may see only 0 to t. Check the mask's diagonal, which of its values mean hidden, "
        "and that it comes before the softmax.",
    ),
    "unmasked": (
        "this pairs each position with later ones, and no mask was seen to hide them",
        "Give this attention a causal mask: position t may see only 0 to t.",
    ),
}
# The end of the headline, and why.
_MISMATCHES = {
    "factor": (
        "is off by a factor of {number:.3g}",
        "It is {number:.3g} times the finite differences of `forward`",
    ),
    "values": (
        "is not the derivative of `forward`",
        "It differs from the finite differences of `forward` by {number:.0%}, and by no constant factor",
    ),
    "none": ("is None or zero", "Yet the result of `forward` changes with it"),
    "straight-through": (
        "is a surrogate",
        "The true derivative is zero here, as it is for a straight-through estimator",
    ),
    "identity": (
        "is changed on its way back",
        "`forward` returns its input as it is, as a layer that reverses, scales or clips gradients does",
    ),
}
_MEANT = ("none", "straight-through", "identity")
_NANS = {
    "": "the first NaN is made here, from finite values",
    "infinite": "the first NaN is made here, from an operand that holds an infinity",
    "given": "this reads a tensor that holds NaN already, such as a weight",
}
_NAN_LESSON = "Nearly every op passes a NaN on, so the one to mend is the first that gives one."
_CONSTANT_LESSON = (
    "A model whose output ignores its input can learn only the average target. Its loss falls at "
    "first, and then stays there."
)


def report(context: RunContext, answers: Answers, options: Options) -> Report | str:
    """The report, or why there is none."""
    derivatives, notes = answers.derivatives, list(answers.notes)
    mismatches = {(one.function, one.argument): one for one in reversed(derivatives.mismatches)}
    leaks = [verdict.leak for verdict in answers.verdicts if verdict.leak]
    found = [_of_nan(context, answers.nan)] if answers.nan else []
    found += [_of_constant(context, answers.constant)] if answers.constant else []
    found += [_of_leak(context, leak) for leak in leaks]
    found += [_of_mismatch(context, one) for one in reversed(mismatches.values())]
    has_fault = any(not finding.is_hint for finding in found)
    has_answer = found or derivatives.agreeing or derivatives.unchecked
    if answers.problem and not has_fault and (options.is_causal or not has_answer):
        return answers.problem
    if answers.problem:
        what = "Later positions" if options.is_causal else "Leaks"
        notes.append(f"{what} were not tested: {answers.problem}.")
    summaries = [verdict.summary for verdict in answers.verdicts]
    doubted = {*derivatives.unchecked, *(one.name for one in mismatches.values())}
    if right := [name for name in derivatives.agreeing if name not in doubted]:
        summaries.append(f"The backward of {listed(right)} agrees with finite differences.")
    for name, reason in derivatives.unchecked.items():
        how = "not checked at every call" if name in derivatives.agreeing else "not checked"
        notes.append(f"The backward of `{name}` was {how}: {reason}.")
    pictures = [one.leak.picture if one.leak else one.picture for one in answers.verdicts]
    passes = [counted(answers.forward, "forward pass", "es")]
    passes += [counted(answers.backward, "backward pass", "es")] if answers.backward else []
    kept = [finding for finding in found if not rules.is_silenced(finding)]
    summary = " ".join(filter(None, summaries))
    if summary and not any(pictures) and any(not finding.is_hint for finding in kept):
        notes.insert(0, summary)  # beside a finding, it is otherwise shown only with a picture
    return Report(
        findings=tuple(finding for finding in kept if not finding.is_hint),
        hints=tuple(finding for finding in kept if finding.is_hint),
        checked=joined(passes),
        unchecked=summary,
        dependences=tuple(filter(None, pictures)),
        notes=tuple(notes),
        silenced=len(found) - len(kept),
        environment=environment_of(context, __version__),
    )


def _of_kind(rule: Rule, finding: Finding, lesson: str = "") -> Finding:
    return dataclasses.replace(
        finding, kind=rule.kind, lesson=lesson or rule.lesson, evidence="replayed", incomplete=False
    )


def _suspects(context: RunContext, cause: Cause) -> tuple[Site, ...]:
    return tuple(filter(None, map(context.site, cause.suspects)))


def _op(cause: Cause) -> str:
    return op_words(cause.event.op) if cause.event else ""


def _unplaced(cause: Cause, otherwise: str) -> str:
    """What to say without a line. A model that is made of torch's own layers has none."""
    if cause.event is None:
        return otherwise
    layer = f", in a layer of type {cause.event.module[1].__name__}" if cause.event.module else ""
    return f"The op is `{_op(cause)}`{layer}. It is not called from a line of yours."


def _places(axis: str, places: list[int]) -> str:
    if len(places) == 1:
        return f"{axis} {places[0]}"
    if places == list(range(places[0], places[-1] + 1)):
        return f"{axis}s {places[0]} to {places[-1]}"
    return (
        f"{axis}s {joined(list(map(str, places)))}"
        if len(places) < 5
        else f"{len(places)} other {axis}s"
    )


def _why_leak(leak: Leak) -> str:
    changed = _places(leak.axis, leak.changed) + (f" of {leak.input}" if leak.input else "")
    if leak.crossing.path is None:
        others = "other samples" if leak.axis == "sample" else "earlier positions"
        why = f"The gradient of the outputs for {others} reaches {changed}."
    else:
        amount = "" if leak.is_discrete else f" by {float(f'{leak.size * 100:.2g}'):g}% of its size"
        output = f"{output_name(leak.crossing.path)} for {leak.axis} {leak.output}"
        why = f"Changing only {changed} changes {output}{amount}."
    if leak.crossing.is_doubtful:
        why += " At this precision, that can come of rounding error. A probe in float32 can tell."
    if leak.rivals:
        why += (
            f" No later position of {joined(list(map(str, leak.rivals)))} is seen. If {leak.input} is "
            "an encoder's input, that is as it should be. Say which input is causal with "
            "`--causal-input NAME`, or `causal_input=` in the function."
        )
    return why


def _of_leak(context: RunContext, leak: Leak) -> Finding:
    cause, builder = leak.cause, FindingBuilder(context)
    text, advice = _LEAKS[cause.situation or leak.axis]
    site, made = context.site(cause.event), context.site(cause.origin)
    if made and site and made.user_frame.source == site.user_frame.source:
        made = None
    headline = _HEADLINES[leak.axis] + (f" of {leak.input}" if leak.input else "")
    if made:
        builder.setting("mask", "the mask is made here", made)
    builder.chain(
        builder.node("tensor", "input", _places(leak.axis, leak.changed)),
        builder.event("written", _op(cause), text, site, True),
        builder.node(
            "tensor", "output", "" if leak.output is None else f"{leak.axis} {leak.output}"
        ),
        breaks="leaks",
    )
    finding = builder.finish(
        Explanation(headline, _why_leak(leak), advice if site else ""),
        leak.axis,
        Missing(_unplaced(cause, "The line that lets it in is not known.")),
        origin=made,
        suspects=_suspects(context, cause),
        is_hint=leak.crossing.is_doubtful or bool(leak.rivals),
    )
    return _of_kind(information_leak.RULE, finding)


def _of_nan(context: RunContext, nan: NanOutput) -> Finding:
    builder, site = FindingBuilder(context), None if nan.input else context.site(nan.cause.event)
    why = f"That is so for {nan.count:,} of its {counted(nan.total, 'value')}."
    if nan.cause.situation == "given" and not (site or nan.input):
        why += " An op reads a tensor that holds NaN already, such as a weight."
    if nan.input:
        why += f" There is NaN in {nan.input} already."
        first = builder.node("tensor", "input", "holds NaN")
    else:
        first = builder.event("made", _op(nan.cause), _NANS[nan.cause.situation], site, True)
    builder.chain(first, builder.node("tensor", "output", "NaN"))
    finding = builder.finish(
        Explanation(f"{output_name(nan.path)} is NaN", why, ""),
        missing=Missing(
            None if nan.input else _unplaced(nan.cause, "The line that makes it is not known.")
        ),
        suspects=_suspects(context, nan.cause),
    )
    return _of_kind(nan_gradient.RULE, finding, _NAN_LESSON)


def _of_constant(context: RunContext, constant: ConstantOutput) -> Finding:
    cause, builder = constant.cause, FindingBuilder(context)
    site, inputs = context.site(cause.event), joined(list(map(str, constant.inputs)))
    why = f"With other values in {inputs}, every output stayed exactly the same."
    if is_fresh := cause.situation == "zero-weight":
        why += " A trainable weight on the way is all zeros, as some are before training."
    text = "an operand of this changes with the input, but its result does not"
    builder.chain(
        builder.node("tensor", "input", "changed"),
        builder.event("made", _op(cause), text, site, True) if site else None,
        builder.node("tensor", "output", "the same"),
        breaks="lost",
    )
    finding = builder.finish(
        Explanation(f"the output does not depend on {inputs}", why, ""),
        missing=Missing(
            _unplaced(cause, "No op that leads to the output was seen to read changed values.")
        ),
        is_hint=is_fresh or constant.is_discrete,
    )
    return _of_kind(unused_input.RULE, finding, _CONSTANT_LESSON)


def _of_mismatch(context: RunContext, mismatch: Mismatch) -> Finding:
    function, applied = mismatch.function, context.site(mismatch.event)
    fault, why = (text.format(number=mismatch.number) for text in _MISMATCHES[mismatch.situation])
    is_hint = mismatch.situation in _MEANT
    if not is_hint:
        why += f", in {DIRECTIONS} random directions, on the inputs of this call"
    is_operator = bool(bad_custom_backward.operator_of(function))
    backward = (
        f"the backward of `{mismatch.name}`" if is_operator else f"`{mismatch.name}.backward`"
    )
    words = Explanation(
        f"the gradient that {backward} gives {mismatch.argument} {fault}", f"{why}.", ""
    )
    returned = bad_custom_backward.return_site(context, function, applied, mismatch.returned)
    builder = FindingBuilder(context)
    builder.chain(
        builder.event(
            "made",
            "applied",
            f"the {'operator' if is_operator else 'Function'} is applied here",
            applied,
        ),
        builder.event("returned", "returns", "this returns that gradient", returned, True),
    )
    missing = Missing("Which `return` ran is not known.")
    finding = builder.finish(words, "values", missing, origin=applied, is_hint=is_hint)
    return _of_kind(bad_custom_backward.RULE, finding)
