"""A gradient is NaN or infinite. The culprit is the first op that made such a number."""

from __future__ import annotations

from typing import Any

from ..evidence import graphs
from ..evidence.nonfinite import Poison
from ..evidence.scene import Scene
from ..report import Finding, Site
from . import pictures
from .story import Story, op_words

KIND = "nan-gradient"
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
    ("exp", "expm1", "cosh", "sinh"): "Subtract the maximum first, or use `logsumexp`.",
    ("std", "var"): "It needs two elements or more, and `std` needs them to differ.",
    ("softmax", "log_softmax"): "A row that is masked everywhere has no softmax: leave one entry.",
}


def explain(scene: Scene) -> list[Finding]:
    assert scene.message is not None
    poison = scene.recorder.nonfinite.latest if scene.recorder else None
    named = [node for node in scene.running_order if node.name() == scene.message.function]
    node = next(iter(scene.failed_nodes or named), None)
    if poison is None or poison.moment is None:
        for suspect in (node, *scene.running_order[-1:]):
            scene.follow_node(suspect)
    scene.weigh_graph()
    return [_finding(scene, poison, scene.failure, [], node)]


def unnoticed(scene: Scene) -> list[Finding]:
    bad = scene.recorder.nonfinite.first if scene.recorder else None
    if bad is None:
        return []
    if bad.poison and bad.poison.moment is None and scene.message is None:
        scene.leads.sequence_nrs.update(filter(None, [bad.poison.sequence_nr]))
    names = [name for memory in bad.leaves if (name := scene.name(memory))]
    return [_finding(scene, bad.poison, scene.site(bad.needed), names, None)]


def _finding(
    scene: Scene, poison: Poison | None, needed: Site | None, names: Any, node: Any
) -> Finding:
    known = poison is not None and poison.is_cause
    site = scene.site(poison.moment) if poison else None
    op = op_words(poison.op).rstrip("_") if poison else ""
    story = Story(scene)
    if poison and known:
        forward = poison.phase == "forward"
        headline = f"`{op}` gives a non-finite {'value' if forward else 'gradient'}"
        why = f"Its {'result' if forward else 'gradient'} is {poison.values}."
        start = story.node("tensor", "input", "not yet NaN")
        text = "this result is not finite" if forward else "the gradient of this is not finite"
        cause = story.event("nan", op, text, site, True, details=[("values", poison.values)])
        story.link(start, cause)
        unknown = "" if site else f"The line of that `{op}` ran before the recording."
    else:
        headline = "a gradient is not finite"
        why = "One NaN or infinity spreads to every gradient that is computed from it."
        cause = story.event("made", "first seen", "non-finite numbers reach this op", site)
        unknown = "The op that made the first one is not known."
        if poison is not None:
            unknown = "No recorded op made them: they were in the data or the weights already."
    backward = story.event("needed", "backward", "it reaches the gradients here", needed)
    story.link(cause, backward, "NaN or inf", broken=True)
    notes = []
    if names:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        notes.append(f"Gradients hit: {', '.join(f'`{n}`' for n in names[:3])}{more}.")
        story.link(backward, story.node("tensor", f"{names[0]}.grad", "not finite"))
    if known and node is not None and (blamed := graphs.op_name(node)) != op:
        notes.append(f"Anomaly mode names `{blamed}`, which is only where it turned into NaN.")
    advice = next((text for ops, text in _ADVICE.items() if op in ops and known), None)
    return story.finish(
        KIND,
        headline,
        culprit=site if known else None,
        situation=op if known else "",
        why=why,
        advice=advice or "Keep the op's input inside its domain, and check the data for NaN.",
        unknown=unknown,
        notes=notes,
        backward=pictures.backward_graph(scene, node, "nan", None),
    )
