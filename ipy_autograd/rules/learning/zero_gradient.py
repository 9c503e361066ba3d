"""The findings of `missing-gradient` whose graph is whole, and whose gradients are zero."""

from __future__ import annotations

from collections.abc import Iterator

from ...record.context import RunContext
from ...record.observers.dead_terms import DeadTerm
from ...record.observers.losses import Misuse
from ...record.observers.training import LeafLog, TrainingObserver
from ...record.observers.zeros import LATE_ZEROS, Blockage, ZeroObserver
from ...render.words import counted, listed
from ...report import Finding
from ...torchapi import ops
from ..analysis import training_logs
from ..builder import Explanation, FindingBuilder, op_words

_FEWEST_PASSES = 3
_RECTIFIED = (
    "Its input is never positive, and there its slope is zero.",
    "Centre the inputs, lower the learning rate, or use `leaky_relu`, which has a slope there.",
)
_CLAMPED = (
    "All of its input lies outside its limits, where its slope is zero.",
    "Start inside the limits, or use a smooth limit such as `softplus` or `sigmoid`.",
)
_SATURATED = ("It is saturated, and its slope has rounded to zero.", "Scale its input down.")
_MASKED = (
    "The other factor is zero wherever a gradient arrives.",
    "Check how that factor is made.",
)
_BOTH_ZERO = (
    "Each factor's gradient is the other factor, and both are zero.",
    "Start at least one of them from random values.",
)
_HINGES = ("relu", "clamp_min", "maximum", "max")
_BY_OP = {
    "relu": _RECTIFIED,
    **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "relu6"), _CLAMPED),
    **dict.fromkeys(("sigmoid", "tanh"), _SATURATED),
}


def zero_gradients(context: RunContext, training: TrainingObserver) -> list[Finding]:
    zeros = context.observed(ZeroObserver)
    stepped = {
        leaf for steps in training.optimizers.values() if steps.steps > 1 for leaf in steps.leaves
    }
    groups: dict[object, tuple[Blockage, list[LeafLog]]] = {}
    if zeros:
        for leaf, blockages in zeros.found.items():
            has_lasted = leaf.zeros >= (_FEWEST_PASSES if leaf.has_only_zeros else LATE_ZEROS)
            sites = [context.site(blockage.event) for blockage in blockages]
            places = {site and (site.user_frame.place, site.frames[-1].place) for site in sites}
            if (
                has_lasted
                and leaf.was_reached
                and leaf in stepped
                and len(places) == 1
                and all(sites)
            ):
                groups.setdefault(places.pop(), (blockages[0], []))[1].append(leaf)
    is_whole = all(leaf.zeros for leaf in stepped if leaf.seen)
    found = (_zeros_finding(context, *group, is_whole) for group in groups.values())
    return list(filter(None, found))


def _zeros_finding(
    context: RunContext, blockage: Blockage, leaves: list[LeafLog], is_whole: bool
) -> Finding | None:
    op, site = op_words(blockage.op).rstrip("_"), context.site(blockage.event)
    assert site is not None
    is_flat, is_product = op in _BY_OP, op in ops.PRODUCTS
    is_late = not all(leaf.has_only_zeros for leaf in leaves)
    if blockage.is_one_operand:
        return None if is_late else _operand_finding(context, blockage, leaves)
    if blockage.is_switched_off and not is_whole or op.endswith(("softmax", "cross_entropy")):
        return None  # a term with a weight of zero is meant, and a softmax is `loss-misuse`'s
    if not is_flat and (is_late or blockage.is_open_elsewhere or site.frames[-1].library):
        return None  # such as an expert that no sample chose, or a branch that was dropped
    if _is_met(context, blockage, is_whole, is_late):
        return None
    why, advice = _BY_OP.get(op, ("", ""))
    if is_product:
        why, advice = _MASKED if blockage.factors == 1 else _BOTH_ZERO
    factor = context.site(blockage.factor)
    if factor is None or factor.frames[-1].library:
        factor = None
    else:
        why, advice = "The other factor is all zeros.", "Check what that factor is computed from."
    is_sure = is_flat or is_whole
    is_sure |= is_product and (blockage.factors > 1 or blockage.has_layers_behind)
    names, count = training_logs.names_of(context, leaves), len(leaves)
    subject = listed(names, count) if names else counted(count, "parameter")
    passes = min(leaf.zeros for leaf in leaves)
    when = f"the last {passes:,}" if is_late else f"all {passes:,}"
    words = Explanation(
        f"{subject} {'gets' if count == 1 else 'get'} only zeros for a gradient",
        f"The gradient was zero in {when} backward passes that were checked. `{op}` receives a "
        f"gradient, and passes on none of it. {why}".strip(),
        advice,
    )
    builder = FindingBuilder(context)
    builder.chain(
        builder.node("tensor", names[0] if names else "parameter", "in the optimizer"),
        builder.event("made", "factor", "this makes a factor that is all zeros", factor, True)
        if factor
        else None,
        builder.event("cut", op, "the gradient becomes zero here", site, not factor),
        builder.event(
            "needed",
            "backward",
            "the gradient comes from this backward pass",
            context.site(blockage.needed),
        ),
        breaks="zeros",
    )
    return builder.finish(words, "zeros", is_hint=not is_sure)


def _operand_finding(
    context: RunContext, blockage: Blockage, leaves: list[LeafLog]
) -> Finding | None:
    """Another operand that gets nothing may be a branch that this batch does not use."""
    site, names = context.site(blockage.event), training_logs.names_of(context, leaves)
    is_updated = any(event.op != "step" for leaf in leaves for event in leaf.writes)
    if site is None or is_updated or not (blockage.is_custom or blockage.has_all_data):
        return None
    subject = listed(names, len(leaves)) if names else counted(len(leaves), "parameter")
    op = op_words(blockage.op)
    if blockage.is_custom:
        words = Explanation(
            f"{subject} {'gets' if len(leaves) == 1 else 'get'} no gradient from `{op}`",
            f"The `backward` of `{op}` returns None or zeros for them, and a gradient for its other inputs.",
            "Return their gradients too, or compute with them outside the Function.",
        )
    else:
        words = Explanation(
            "the loss does not depend on the batch",
            f"The data enters only through {subject}, whose gradient was zero in all "
            f"{min(leaf.zeros for leaf in leaves):,} backward passes that were checked. The loss uses "
            f"only the other operands of `{op}`.",
            "Check the axis along which the later layers mix the parts, as `batch_first` sets it, and the "
            "index of the part that is read.",
        )
    builder = FindingBuilder(context)
    text = "no gradient goes back to them here" if blockage.is_custom else "the data joins here"
    builder.chain(
        builder.node("tensor", names[0] if names else "parameter", "in the optimizer"),
        builder.event("cut", op, text, site, blockage.is_custom),
        builder.event(
            "needed",
            "backward",
            "the gradient comes from this backward pass",
            context.site(blockage.needed),
        ),
        breaks="zeros",
    )
    return builder.finish(words, "zeros", is_hint=site.frames[-1].library)


def dead_terms(context: RunContext) -> Iterator[Finding]:
    if any(context.incidents(Misuse)):
        return  # a loss that is given the wrong shapes may be constant for that reason
    for dead in context.incidents(DeadTerm):
        site = context.site(dead.made)
        why = "The term has a gradient, which is zero by the time that it reaches any weight."
        advice = "Check the ops between the weights and this term."
        if dead.cancels:
            why = "It uses the same result twice, and the two gradients cancel exactly."
            advice = "Detach the one that is meant to be a constant, such as the old policy or the target."
        builder = FindingBuilder(context)
        builder.chain(
            builder.node("tensor", "weights", "in the optimizer"),
            builder.event("cut", "term", "this term trains nothing", site),
            builder.event(
                "needed", "backward", "this is its backward pass", context.site(dead.needed)
            ),
            breaks="cancels" if dead.cancels else "zeros",
        )
        words = Explanation("a term of the loss gives no weight a gradient", why, advice)
        yield builder.finish(words, "zeros", is_hint=not dead.cancels)


def _is_met(context: RunContext, blockage: Blockage, is_whole: bool, is_late: bool) -> bool:
    """Whether it is a margin that the samples meet, or a loss that has reached zero."""
    op = blockage.op.rstrip("_")
    is_hinge = blockage.is_last and (op in _HINGES or op.endswith("_loss"))
    has_converged = is_whole and training_logs.has_zero_loss(context)
    return is_hinge or (has_converged and (is_late or op in _BY_OP))
