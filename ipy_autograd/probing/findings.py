"""Puts what a probe has measured into words."""

from __future__ import annotations

from ..record.context import RunContext
from ..report import Finding
from ..rules import with_rule_details
from ..rules.builder import Explanation, FindingBuilder, Missing, op_words
from ..rules.gradients import bad_custom_backward
from ..rules.learning import information_leak
from .dependence import Leak
from .derivatives import Mismatch

_LEAKS = {
    "sample": (
        "the output for one sample depends on another sample",
        "another sample's values enter here",
        "Check the axes at this line. A `view` or `reshape` cannot take the place of a transpose, and a "
        "recurrent or attention layer needs `batch_first=True` for a batch on axis 0.",
    ),
    "position": (
        "an output depends on a later position",
        "a later position's values enter here",
        "Check the mask, the padding or the shift that this line uses: position t may see only 0 to t.",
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


def of_leak(context: RunContext, leak: Leak) -> Finding:
    headline, text, advice = _LEAKS[leak.axis]
    site, output = context.site(leak.cause), f"`output{leak.path}`" if leak.path else "the output"
    why = f"The gradient of {output} for {leak.axis} {leak.output} reaches the input"
    why += f" of {leak.axis} {leak.given}"
    why += (
        ", more than any other."
        if leak.strength >= 1
        else f", at {leak.strength:.2g} of its largest size."
    )
    words = Explanation(headline, why, advice if site else "")
    builder = FindingBuilder(context)
    builder.chain(
        builder.node("tensor", "input", f"{leak.axis} {leak.given}"),
        builder.event("written", op_words(leak.cause.op) if leak.cause else "", text, site, True),
        builder.node("tensor", "output", f"{leak.axis} {leak.output}"),
        breaks="leaks",
    )
    return with_rule_details(
        information_leak.RULE,
        [builder.finish(words, leak.axis, Missing("The line that lets it in is not known."))],
        context,
    )[0]


def of_mismatch(context: RunContext, mismatch: Mismatch) -> Finding:
    function, applied = mismatch.application.function, context.site(mismatch.application.event)
    fault, why = (text.format(number=mismatch.number) for text in _MISMATCHES[mismatch.situation])
    is_hint = mismatch.situation in _MEANT
    returned = bad_custom_backward.return_site(context, function, applied, mismatch.returned)
    words = Explanation(
        f"the gradient that `{function.__name__}.backward` gives {mismatch.argument} {fault}",
        f"{why}." if is_hint else f"{why}, in three random directions, on the inputs of this call.",
        "",
    )
    builder = FindingBuilder(context)
    builder.chain(
        builder.event("made", "applied", "the Function is applied here", applied),
        builder.event("returned", "returns", "this returns that gradient", returned, True),
    )
    finding = builder.finish(
        words,
        "values",
        Missing("Which `return` ran is not known."),
        origin=applied,
        is_hint=is_hint,
    )
    return with_rule_details(bad_custom_backward.RULE, [finding], context)[0]
