"""The loss, or a tensor whose gradient is wanted, is not attached to any graph."""

from __future__ import annotations

import ast

from ..evidence.scene import Scene
from ..report import Finding
from . import cutting
from .story import Story, details_of, facts_of, quoted

KIND = "no-grad-path"
_FORCED = "Setting `requires_grad` on the loss would hide the error and train nothing."


def explain(scene: Scene) -> list[Finding]:
    assert scene.message is not None
    is_input = scene.message.situation == "input"
    tensor = next(
        (t for t in (scene.inputs if is_input else scene.roots) if not t.requires_grad), None
    )
    birth = None if tensor is None else scene.birth(tensor)
    cuts = birth.cuts if birth else ()
    if birth and birth.flagged:  # it was told not to require grad
        cuts = (scene.recorder.cuts.cut("frozen", birth.flagged, []),)  # type: ignore[union-attr]
    verdict = cutting.judge(scene, cuts)
    scene.accuse(tensor)
    if verdict.site is None:
        _follow_arguments(scene)
    name = None if tensor is None else scene.own_name(tensor)

    story = Story(scene)
    source = story.node("tensor", "parameters", "where gradients should go")
    text = {"mode": "grad mode is turned off here", "frozen": "`requires_grad` is turned off here"}
    cut = story.event(
        "cut", "cut", text.get(verdict.situation, "the path is cut here"), verdict.site, True
    )
    end = story.node("tensor", name or "loss", "does not require grad", details_of(tensor))
    story.link(source, cut)
    story.link(cut, end, "no history", broken=True)
    story.link(
        end, story.event("needed", "backward", "a gradient is asked for here", scene.failure)
    )
    subject = quoted(name, "an input" if is_input else "the loss")
    outcome = "so it cannot get a gradient" if is_input else "so there is nothing to differentiate"
    return [
        story.finish(
            KIND,
            f"{subject} is not attached to the graph, {outcome}",
            culprit=verdict.site,
            situation=verdict.situation,
            why=verdict.why or "No tensor that it was computed from requires grad.",
            advice=verdict.advice
            or f"Look for `.item()`, `.detach()`, numpy, `no_grad` or frozen weights. {_FORCED}",
            unknown=verdict.unknown,
            tensors=() if tensor is None else (facts_of(name, tensor),),
        )
    ]


def _follow_arguments(scene: Scene) -> None:
    """The cut may lie behind any variable of the failing call."""
    frames = scene.failure.frames if scene.failure else ()
    node = scene.sources.node_at(frames[0]) if frames else None
    names = {n.id for n in ast.walk(node) if isinstance(n, ast.Name)} if node else set()
    scene.leads.variables |= names & {name.root for name in scene.names.tensors}
