"""A gradient is NaN or infinite. The culprit is the first op that made such a number."""

from __future__ import annotations

import ast
import dataclasses

import torch

from ...code import syntax
from ...code.index import scope_at
from ...code.source import entries, failing_node, is_ours, is_torch
from ...fixes.policy import FixPolicy
from ...needs import ReplayNeeds
from ...objects import attributes, look_up, variables_of
from ...record.context import RunContext
from ...record.evidence.digests import first_bad_index, has_nan, is_finite
from ...record.observers.nan_tracing import NanSource
from ...record.observers.nonfinite import BadGradient, NonFiniteObserver
from ...render.words import listed
from ...report import Facts, Finding, Site
from ...torchapi import graphs, internals
from ...torchapi.internals import Node
from .. import needs_for, pictures
from ..builder import Explanation, FindingBuilder, Missing, filled, op_words, quoted
from ..fixers import nans
from ..rule import Rule

_GUARD = "`torch.where` does not help: its unused branch still gets a gradient of 0 × inf."
_ADVICE = {
    (
        "sqrt",
        "rsqrt",
        "pow",
        "norm",
        "linalg_vector_norm",
    ): "Keep its input above zero: add a small epsilon, or clamp it.",
    ("log", "log2", "log10", "log1p"): f"Clamp its input above zero first. {_GUARD}",
    ("acos", "asin", "atanh", "arccos", "arcsin"): "Clamp its input to just inside -1 and 1.",
    ("div", "rdiv", "truediv", "reciprocal"): f"Keep the divisor away from zero. {_GUARD}",
    ("exp", "expm1", "cosh", "sinh"): "Keep its input small: mask it, clamp it or subtract its "
    "maximum before this op. A mask that comes afterwards still lets NaN into the gradient.",
    ("angle", "atan2"): "Keep its input away from zero: add a small epsilon to the real part.",
    ("std", "var"): "It needs two elements or more, and `std` needs them to differ.",
    ("softmax", "log_softmax"): "A row that is masked everywhere has no softmax: leave one entry.",
}


_HALF = "Compute this op in float32, or use bfloat16, which has float32's range."
_PHASES = {
    "forward": (
        "`{op}` gives a non-finite value",
        "Its result is {values}.",
        "this result is not finite",
    ),
    "backward": (
        "`{op}` gives a non-finite gradient",
        "Its gradient is {values}.",
        "the gradient of this is not finite",
    ),
    "data": (
        "{name} holds {values}",
        "It enters without a history, so no op of this graph made the number.",
        "it enters the graph here",
    ),
    "update": (
        "this write made {name} non-finite",
        "The gradients before it were finite, and {name} is now not finite {values}.",
        "the weights become non-finite here",
    ),
}


def confirm(error: BaseException, situation: str) -> bool:
    """Torch's argument checks refuse much else besides NaN."""
    with internals.unobserved():
        return not situation or _refused(error) is not None


def _refused(error: BaseException) -> torch.Tensor | None:
    """The tensor with a NaN that the failing call was given."""
    for entry in reversed(list(entries(error.__traceback__))):
        filename, variables = entry.tb_frame.f_code.co_filename, variables_of(entry.tb_frame)
        if is_ours(filename):
            continue
        if is_torch(filename):
            values = [variables.get(name) for name in ("value", *entry.tb_frame.f_locals)]
        else:
            node = failing_node(entry)
            values = [look_up(part, variables) for part in ast.walk(node)] if node else []
        return next((v for v in values if internals.is_tensor(v) and has_nan(v)), None)
    return None


def explain(context: RunContext) -> list[Finding]:
    assert context.message is not None
    observer = context.observed(NonFiniteObserver)
    if context.message.situation:
        return [_surfaced(context, observer)]
    source = observer.latest if observer else None
    named = [node for node in context.running_order if node.name() == context.message.function]
    node = next(iter(context.failed_nodes or named), None)
    needs = needs_for.same_graph(context)
    if source is None or source.event is None:
        needs |= needs_for.paths_to(context, node, *context.running_order[-1:])
    reached = "it reaches the gradients here"
    return [_finding(context, source, context.failure, reached, [], node, needs)]


def _surfaced(context: RunContext, observer: NonFiniteObserver | None) -> Finding:
    """A check of arguments has met a NaN, which may be much older."""
    assert context.error is not None
    tensor = _refused(context.error)
    behind = graphs.walk([None if tensor is None else internals.grad_fn(tensor)])
    leaves = [leaf for leaf in map(internals.leaf_of, behind) if leaf is not None]
    if not behind:  # it was computed with grad mode off
        leaves = list(context.optimized.values())
    spoilt = [leaf for leaf in leaves if has_nan(leaf)]
    bad = next(iter(context.incidents(BadGradient)), None)
    source = None
    if bad and any(context.memory(leaf) in bad.leaves for leaf in spoilt):
        source = bad.nan_source
    elif observer and tensor is not None and not bad:
        source = observer.source_of(tensor)
    needs = needs_for.storages(context, *spoilt)
    if tensor is not None and not spoilt:
        needs = needs_for.paths_to(context, internals.grad_fn(tensor))
        needs |= needs_for.fault_in(context, tensor)
    names = [name for leaf in spoilt if (name := context.name(leaf))]
    lost = f"NaN is now in {listed(names)}." if names else ""
    return _finding(
        context, source, context.failure, "the NaN is refused here", [lost], None, needs
    )


def detect(context: RunContext) -> list[Finding]:
    bad = next(iter(context.incidents(BadGradient)), None)
    if bad is None:
        return []
    number = bad.nan_source.sequence_nr if bad.nan_source and not bad.nan_source.event else None
    event = bad.nan_source and bad.nan_source.event
    is_in_graph = not event or event.interval is not None
    needs = ReplayNeeds(frozenset(filter(None, [number])), graph=bad.graph if is_in_graph else None)
    names = sorted(name for memory in bad.leaves if (name := context.name(memory)))
    notes = [f"Gradients hit: {listed(names)}." if names else ""]
    if bad.skipped and context.recorder and context.recorder.ledger.is_replay:
        notes.append("A loss scaler skips such steps without a word.")
    elif bad.skipped:
        notes.append(
            f"The gradients were not finite in {bad.skipped} steps in a row, and a loss scaler "
            "skips such steps without a word."
        )
    text = "it reaches the gradients here"
    if bad.is_only_in_loss:
        text = "the loss is not finite here, but the gradients are still finite"
    finding = _finding(context, bad.nan_source, context.site(bad.needed), text, notes, None, needs)
    return [dataclasses.replace(finding, history=pictures.history(bad.series))]


def _finding(
    context: RunContext,
    source: NanSource | None,
    needed: Site | None,
    reached: str,
    notes: list[str],
    node: Node | None,
    needs: ReplayNeeds,
) -> Finding:
    if source is not None and _is_replays_own(context, source):
        source = None
    site = context.site(source.event) if source else None
    op = op_words(source.op).rstrip("_") if source else ""
    builder = FindingBuilder(context)
    if source is None or source.phase not in _PHASES:
        headline = "a loss or a gradient is NaN or infinite"
        why = "One such number spoils all that is computed from it."
        cause = builder.event("made", "first seen", "non-finite numbers reach this op", site)
        unknown, advice, op, site = "The op that made the first one is not known.", "", "", None
        needs |= ReplayNeeds(every_op=source is None or source.phase == "unknown")
        if source and source.phase == "weights":
            name = quoted(context.name(source.memory), "A weight")
            unknown = f"{name} was not finite {source.values} before this pass."
    else:
        subject, values = _subject(context, source)
        words = {"op": op, "values": values, "name": quoted(subject, "a tensor")}
        headline, why, text = filled(_PHASES[source.phase], **words)
        is_made = source.phase in ("forward", "backward")
        start = builder.node(
            "tensor", subject or "input", "holds it" if source.phase == "data" else ""
        )
        title = "bad data enters" if source.phase == "data" else op
        is_cause, details = source.phase != "data", [("values", source.values)]
        cause = builder.event("nan", title, text, site, is_cause, details=details)
        builder.link(start, cause)
        unknown = f"The line of that `{op}` ran before the recording."
        advice = next((text for ops, text in _ADVICE.items() if op in ops and is_made), "")
        if len(source.rows) > 0:
            rows = ", ".join(map(str, source.rows[:8])) + (", …" if source.rows[8:] else "")
            notes = [f"Along the first axis, only these rows are affected: {rows}.", *notes]
        if source.outside is not None and is_made and not _is_masked(context, site):
            advice = (
                f"Its input goes as far as {source.outside:.3g}, which is no rounding error. Mend "
                f"what computes that input, or use an op that takes such values in place of `{op}`."
            )
        if source.phase == "data":
            advice = "Drop or fill in the non-finite values where the data is loaded or prepared."
            unknown, site = "The line that made it is not known.", None
            needs |= needs_for.storages(context, source.memory)
        elif source.ignored_label is not None:
            why = (
                f"Every label in this batch is {source.ignored_label}, which the loss ignores. "
                "The mean over no labels is NaN."
            )
            advice = "Skip such a batch, or check the truncation and masking that made its labels."
        elif source.phase == "update":
            why, advice = _lost_epsilon(context, source) or (why, advice)
        elif source.is_half:
            why, advice = f"{why} The greatest number in float16 is 65504.", _HALF
        op = op if is_made and not source.is_half else ""
    builder.link(cause, builder.event("needed", "reached", reached, needed), "NaN or inf", True)
    blamed = next(
        (n for n in context.graph if source and context.event_of(n) is source.event), None
    )
    blamed = blamed if site else None
    if blamed and node is not None and context.event_of(node) is not context.event_of(blamed):
        name = graphs.op_name(node)
        notes = [*notes, f"Anomaly mode names `{name}`, which is only where it turned into NaN."]
    return builder.finish(
        Explanation(headline, why, advice),
        op,
        Missing(unknown),
        culprit=site,
        notes=notes,
        facts=_facts(source, _is_masked(context, site)),
        backward=pictures.backward_graph(context, blamed, "nan", 0),
        needs=needs | ReplayNeeds(same_values_matter=True),
    )


def _is_replays_own(context: RunContext, source: NanSource) -> bool:
    """A step starts from the model's state after the bad pass, which that pass may have spoilt."""
    modules = context.names.modules.values() if context.step and source.phase == "data" else ()
    state = (value for module in modules for value in attributes(module.value).values())
    return any(internals.is_tensor(one) and context.memory(one) is source.memory for one in state)


def _is_masked(context: RunContext, site: Site | None) -> bool:
    """Whether an op lies in a branch of `where`, which is there to discard its invalid results."""
    node = context.syntax_at(site)
    if site is None or node is None:
        return False
    frame = site.frames[-1]
    calls = scope_at(context.sources.unit_of(frame), frame.line).nodes
    branches = (
        call.args[-2:]
        for call in calls
        if isinstance(call, ast.Call) and syntax.callee(call) == "where"
    )
    return any(node in ast.walk(branch) for pair in branches for branch in pair)


def _facts(source: NanSource | None, is_masked: bool) -> Facts:
    if source is None:
        return Facts()
    labels = () if source.ignored_label is None else (str(source.ignored_label),)
    return Facts(nans.AT_EDGE if source.is_at_edge or is_masked else "", names=labels)


def _lost_epsilon(context: RunContext, source: NanSource) -> tuple[str, str] | None:
    """Adam and its relatives divide by a root plus `eps`, which float16 may round to zero."""
    if source.is_half:
        for name in context.names.optimizers.values():
            for group in attributes(name.value).get("param_groups", ()):
                eps = group.get("eps")
                holds = any(context.memory(p) is source.memory for p in group["params"])
                if (
                    holds
                    and type(eps) is float
                    and not torch.tensor(eps, dtype=torch.half, device="cpu")
                ):
                    return (
                        f"{type(name.value).__name__}'s eps of {eps:g} is zero in float16, so the "
                        "step divides by zero.",
                        "Keep the weights in float32 and use `autocast`, or use bfloat16.",
                    )
    return None


def _subject(context: RunContext, source: NanSource) -> tuple[str | None, str]:
    """For bad data, the whole table that a batch is a view of, and the place in that."""
    name = context.name(source.memory) if source.memory else None
    if source.phase != "data":
        return name, source.values
    table = FindingBuilder(context).named(name, source.memory)
    if table is None or is_finite(table):
        return None, f"{source.values} of its shape {list(source.shape)}"
    index, count = first_bad_index(table)
    word = "NaN" if has_nan(table) else "an infinity"
    where = f" in row {index[0]}, at {index}" if index[1:] else f" at {index}" if index else ""
    return name, word + where + (f", and {count - 1:,} more" if count > 1 else "")


RULE = Rule(
    "nan-gradient",
    "Some functions have a finite value and an infinite slope, as the square root "
    "has at zero. Infinity times zero is NaN, so masking the result afterwards does not help.",
    (
        ("", r"Function '.+' returned nan values in its \d+th output"),
        ("refused", r"(?s)Expected (?:parameter|value argument) .*but found invalid values"),
        ("refused", r"probability tensor contains either `inf`, `nan`"),
        ("refused", r"all elements of (?:input|target) should be between 0 and 1"),
        ("refused", r"normal expects all elements of std >= 0"),
    ),
    explain,
    detect,
    observers=(NonFiniteObserver,),
    confirm=confirm,
    is_urgent=True,
    follows_from=("diverging",),
    once=True,
    fixing=FixPolicy(nans.FIXERS, rewinds=True),
)
