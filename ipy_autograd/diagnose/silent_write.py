"""A saved tensor changed before backward read it, and no version check noticed."""

from __future__ import annotations

from typing import Any

from ..evidence.scene import Scene
from ..evidence.silent import SilentWrite
from ..report import Finding, TensorFacts
from . import overwrite
from .story import Story, facts_of, op_words, quoted

KIND = "silent-write"
_AFTER = "Move the write after the backward pass, or give the op a clone."
_DATA = (
    "A write through `.data` raises no version, so it hides this error without curing it.",
    _AFTER + " Under `torch.no_grad()` instead of `.data`, torch would have told you.",
)
_EXPLANATIONS = {
    "data": _DATA,
    "alias": _DATA,
    "assigned": _DATA,
    "fused": ("A fused optimizer updates its parameters without raising their versions.", _AFTER),
    "statistics": (
        "A forward pass in training mode moves the running statistics, and raises no version.",
        "Update the statistics before the eval-mode forward pass, or after its backward.",
    ),
    "numpy": (
        "The tensor shares its memory with a numpy array, and torch cannot see numpy's writes.",
        "Copy the array, as `torch.tensor(array)` does, before reusing it.",
    ),
    "hooks": (
        "Saved-tensor hooks, which checkpointing also uses, switch the version check off.",
        "Make the write out of place, or move it after the backward pass.",
    ),
}


def unnoticed(scene: Scene) -> list[Finding]:
    assert scene.recorder is not None
    groups: dict[Any, list[SilentWrite]] = {}
    for incident in scene.recorder.silent.writes.values():
        site = scene.site(incident.write.moment)
        groups.setdefault(site and site.frames[-1].place, []).append(incident)
    return [_finding(scene, group) for group in groups.values()]


def _facts(scene: Scene, incident: SilentWrite) -> TensorFacts:
    name = scene.name(incident.memory) or scene.target_text(scene.site(incident.write.moment))
    layout = incident.layout
    return facts_of(name, incident.memory, shape=tuple(layout.shape), dtype=layout.dtype)


def _finding(scene: Scene, group: list[SilentWrite]) -> Finding:
    first = group[0]
    tensors = tuple(dict.fromkeys(_facts(scene, incident) for incident in group))
    culprit, origin = scene.site(first.write.moment), scene.site(first.saved)
    if origin is None and scene.message is None:
        scene.leads.sequence_nrs.update(filter(None, [first.sequence_nr]))
        scene.follow(first.memory)
    op = op_words(first.op)
    event = overwrite.Overwrite(
        tensors[0], first.memory, first.layout, first.saved, first.write, op
    )
    story = Story(scene)
    overwrite.tell(story, event, scene.site(first.needed), 0)
    why, advice = _EXPLANATIONS[first.write.cause]
    unknown = "" if origin else "The line that saved it ran before the recording."
    if culprit is None:
        unknown = "The writing line is not known: the array is too large to compare at every line."
    return story.finish(
        KIND,
        f"{quoted(tensors[0].name)} changed before backward read it, so the gradient is wrong",
        culprit=culprit,
        origin=origin,
        situation=first.write.cause,
        why=why,
        advice=advice,
        unknown=unknown,
        notes=[overwrite.also_affected(tensors), f"Seen {first.count} times." * (first.count > 1)],
        tensors=tensors,
        memory=overwrite.memory_map(event),
    )
