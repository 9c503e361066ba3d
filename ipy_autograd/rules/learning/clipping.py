"""The findings on a clipping of gradients that no step uses, or that is in the wrong units."""

from __future__ import annotations

from collections.abc import Iterator

from ...fixes.edits.editing import Candidate, Documents, cst, method_name
from ...record.context import RunContext
from ...record.observers.clipping import Clipping
from ...report import Finding
from ..analysis import training_logs
from ..builder import Explanation, FindingBuilder
from ..fixers import order

_BETWEEN = "Clip after the backward pass, and before the step."
_EXPLANATIONS = {
    "clipped-late": (
        "this clips gradients that the step has used already",
        Explanation(
            "the gradients are clipped after the step",
            "The step has applied them as they were.",
            _BETWEEN,
        ),
    ),
    "clipped-early": (
        "no gradient is waiting for a step here",
        Explanation(
            "the clipping reaches no step",
            "At each call, no backward pass had run since the last step.",
            _BETWEEN,
        ),
    ),
    "clipped-nothing": (
        "this is given no gradient",
        Explanation(
            "the clipping changes no gradient",
            "None of the tensors that it was given had one. A generator, as `parameters()` returns, is "
            "empty after its first use.",
            "Give it the parameters of the model that trains, anew at each call.",
        ),
    ),
    "clipped-scaled": (
        "this clips gradients that still hold the scale",
        Explanation(
            "the gradients are clipped before `GradScaler` has unscaled them",
            "The limit is applied to gradients that are too large by the factor of the scale, and they "
            "are divided by it afterwards.",
            "Call `scaler.unscale_(optimizer)` before the clipping.",
        ),
    ),
}


def findings(context: RunContext, situations: tuple[str, ...]) -> Iterator[Finding]:
    training = training_logs.training_of(context)
    fed = [one for one in training.optimizers.values() if one.fed > 1] if training else []
    for clipping in context.incidents(Clipping) if fed else ():
        site = context.site(clipping.event)
        if clipping.situation in situations and site and not site.frames[-1].library:
            text, words = _EXPLANATIONS[clipping.situation]
            builder = FindingBuilder(context)
            builder.chain(
                builder.event("written", "clip", text, site, True),
                builder.event(
                    "needed", "step", "this applies the gradients", context.site(fed[0].step)
                ),
            )
            may_be_anothers = len(fed) > 1 and clipping.situation != "clipped-scaled"
            yield builder.finish(words, clipping.situation, is_hint=may_be_anothers)


def clip_before_the_step(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, statements = order.together(documents, finding.culprit, finding.site("needed"))
    if document is not None:
        clip, step = statements
        yield document.candidate(
            "clip just before the step",
            document.remove(clip)
            | document.insert_before(step, document.code(order.bare([clip])[0])),
            maths="the step now applies clipped gradients",
            needs_trial=True,
        )


def unscale_first(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, statements = order.together(documents, finding.culprit, finding.site("needed"))
    step = documents.open_user_line(finding.site("needed"))[1]
    if (
        document is not None
        and method_name(step) == "step"
        and step.args
        and isinstance(step.func, cst.Attribute)
    ):
        line = f"{document.code(step.func.value)}.unscale_({document.code(step.args[0].value)})"
        yield document.candidate(
            "unscale before the clipping",
            document.insert_before(statements[0], line),
            maths="the limit now applies to the true gradients",
            needs_trial=True,
        )
