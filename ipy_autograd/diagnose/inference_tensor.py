"""A tensor made in inference mode is saved for backward, or changed, outside it."""

from __future__ import annotations

from ..evidence.scene import Scene
from ..report import Finding
from .story import Story, details_of, facts_of, quoted

KIND = "inference-tensor"
_USES = {
    "saved": "saved for backward",
    "written": "written outside it",
    "flagged": "made to require grad",
}


def explain(scene: Scene) -> list[Finding]:
    assert scene.message is not None
    use = _USES[scene.message.situation]
    suspects = [tensor for tensor in scene.operands if tensor.is_inference()]
    if not suspects and scene.call is None:
        suspects = [name.value for name in scene.names.tensors if name.value.is_inference()]
        for suspect in suspects:
            scene.follow(suspect)
        suspects = []
    tensor = suspects[0] if suspects else None
    scene.accuse(tensor)
    birth = None if tensor is None else scene.birth(tensor)
    lineage = birth.lineage() if birth else []
    culprit = scene.site(lineage[0].moment if lineage else None)
    name = scene.name(tensor) or scene.result_text(culprit)
    if culprit is None and scene.recorder:  # what made it may only show through its inputs
        scene.leads.earlier = True
        for other in scene.names.tensors:
            if other.value.is_inference():
                scene.follow(other.value)

    advice = "Make it under `torch.no_grad()` instead, or clone it outside inference mode."
    if culprit and any("lightning" in (frame.file or "") for frame in culprit.frames):
        advice += " Lightning validates in inference mode unless told `inference_mode=False`."
    story = Story(scene)
    text = "made here, in inference mode"
    made = story.event("made", name or "tensor", text, culprit, True, details=details_of(tensor))
    last = story.views(made, lineage[1:])
    story.link(last, story.event("needed", use, f"{use} here", scene.failure), broken=True)
    return [
        story.finish(
            KIND,
            f"{quoted(name)} was made in inference mode, and cannot be {use}",
            culprit=culprit,
            situation=scene.message.situation,
            why="A tensor made in inference mode has no version counter, and never gets one.",
            advice=advice,
            unknown="" if culprit else "The line that made it is not known.",
            tensors=() if tensor is None else (facts_of(name, tensor),),
        )
    ]
