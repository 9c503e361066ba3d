"""`autograd.grad` was asked about a tensor that the output was not computed from."""

from __future__ import annotations

from typing import Any

import torch

from ..evidence import graphs, internals
from ..evidence.cuts import Cut, mark_of
from ..evidence.scene import Scene
from ..report import Finding, Site
from . import cutting, pictures
from .story import Story, details_of, facts_of, op_words, quoted

KIND = "unused-input"
_COPIES = frozenset(
    """clone to_copy view unsafe_view reshape_alias squeeze unsqueeze select slice t transpose
    permute expand alias index split unbind split_with_sizes cat stack as_strided repeat
    index_select copy_backwards""".split()  # noqa: SIM905
)
_WHY_COPY = (
    "It is a copy or a view made beside the graph: the output was computed from the original."
)
_ADVICE_COPY = "Ask for the gradient of the tensor that went into the forward pass, and slice that."


def explain(scene: Scene) -> list[Finding]:
    unused = [t for t in scene.inputs if not graphs.nodes_for(scene.graph, [t])]
    tensor = unused[0] if unused else None
    verdict = _verdict(scene, tensor) if tensor is not None else cutting.Verdict(None)
    scene.accuse(tensor)
    for node in (*scene.running_order[:1], *graphs.walk(scene.graph, 2000)):
        if (number := internals.sequence_nr(node)) is not None:
            scene.leads.sequence_nrs.add(number)
    scene.follow_node(None if tensor is None else internals.grad_fn(tensor))
    name = None if tensor is None else scene.own_name(tensor)

    story = Story(scene)
    wanted = story.node("tensor", name or "input", "its gradient is wanted", details_of(tensor))
    is_copy = verdict.situation in ("copy", "late-flag")
    text = (
        "this makes a new tensor, which the output never used"
        if is_copy
        else "the path is cut here"
    )
    cut = story.event("cut", "separated", text, verdict.site, primary=True)
    output = story.node("tensor", (scene.roots and scene.own_name(scene.roots[0])) or "output")
    if is_copy:
        original = story.node("tensor", "original", "went into the forward pass")
        story.sequence(original, cut, wanted)
        story.link(original, output)
        story.link(wanted, output, "never used", broken=True)
    else:
        story.link(wanted, cut)
        story.link(cut, output, "no history", broken=True)
    story.link(
        output, story.event("needed", "grad", "its gradient is asked for here", scene.failure)
    )
    return [
        story.finish(
            KIND,
            f"the output was not computed from {quoted(name, 'this input')}",
            culprit=verdict.site,
            situation=verdict.situation,
            why=verdict.why or "No path of tracked ops leads from it to the output.",
            advice=verdict.advice
            or "Pass the very tensor that went into the forward pass. `allow_unused=True` would "
            "only turn the missing gradient into None.",
            unknown=verdict.unknown,
            tensors=() if tensor is None else (facts_of(name, tensor),),
            backward=pictures.backward_graph(scene, next(iter(scene.graph), None), "op", None),
        )
    ]


def _verdict(scene: Scene, tensor: torch.Tensor) -> cutting.Verdict:
    if scene.recorder is None:
        return cutting.Verdict(None)
    marker = mark_of(tensor)
    cuts = [cut for cut in _cuts_in_graph(scene) if cut.kind == "entry" or marker in cut.upstream]
    verdict = cutting.judge(scene, cuts, marker)
    if verdict.situation or verdict.unknown != cutting.Verdict.unknown:
        return verdict
    if (branch := _branch_point(scene, tensor)) is not None:
        moment = scene.moment_of(branch)
        return _copied(scene.site(moment), op_words(moment.op) if moment else "")
    birth = scene.birth(tensor)
    made = [moment.clock for node in scene.graph if (moment := scene.moment_of(node))]
    if birth and made and internals.grad_fn(tensor) is None:
        if birth.moment and birth.moment.clock > min(made) and (birth.cuts or birth.parent):
            return _copied(scene.site(birth.moment), op_words(birth.moment.op))
        if birth.flagged and birth.flagged.clock > min(made):
            why = "It was made to require grad only after the forward pass had used it."
            advice = "Set `requires_grad` before the forward pass."
            return cutting.Verdict(scene.site(birth.flagged), "late-flag", "", why, advice, "")
    return verdict


def _copied(site: Site | None, op: str) -> cutting.Verdict:
    unknown = "" if site else "The line that made the copy is not known."
    return cutting.Verdict(site, "copy", op, _WHY_COPY, _ADVICE_COPY, unknown)


def _cuts_in_graph(scene: Scene) -> list[Cut]:
    found: dict[Cut, None] = {}
    for node in scene.graph:
        leaf = internals.leaf_of(node)
        holder = scene.moment_of(node) if leaf is None else scene.birth(leaf)
        found.update(dict.fromkeys(holder.cuts if holder else ()))
    return list(found)


def _branch_point(scene: Scene, tensor: torch.Tensor) -> Any:
    """If the tensor is a mere copy of something in the graph, the node where it branched off."""
    node = internals.grad_fn(tensor)
    while node is not None and graphs.op_name(node) in _COPIES:
        children = [child for child, _ in node.next_functions if child is not None]
        if any(child in scene.graph for child in children):
            return node
        node = children[0] if len(children) == 1 else None
    return None
