"""A write whose target overlaps itself, or overlaps what the same op reads."""

from __future__ import annotations

from typing import Any

import numpy
import torch

from ..evidence import internals
from ..evidence.layout import Layout
from ..evidence.ledger import Birth
from ..evidence.scene import Scene
from ..report import Finding, Site
from . import pictures
from .story import Story, facts_of, layout_details, op_words, quoted

KIND = "memory-overlap"
_WHY = {
    "self": "A view such as `expand` or `unfold` shows one stored value at several indices, so they "
    "cannot take different values.",
    "operands": "The op would read elements that it has already overwritten.",
}
_ADVICE = {
    "self": "Give it memory of its own where it is made: `repeat` instead of `expand`, or a clone.",
    "operands": "Clone the operand that is read. A clone of the target would lose the write.",
}


def explain(scene: Scene) -> list[Finding]:
    assert scene.message is not None
    situation = scene.message.situation
    tensors = [t for t in scene.operands if internals.storage_of(t) is not None]
    target = source = None
    if scene.call is not None and scene.call.targets:
        target = scene.call.targets[0]
        storage = internals.storage_of(target)
        others = list(scene.call.operands)
        others.pop(next((i for i, t in enumerate(others) if t is target), 0))
        source = next((t for t in others if internals.storage_of(t) is storage), None)
    part = scene.written
    if scene.call is None and situation == "self":  # an optimizer's step is not seen op by op
        weights = (t for t in tensors if isinstance(t, torch.nn.Parameter))
        target = part = next((t for t in weights if Layout.of(t).overlaps_itself()), None)
    if target is None or part is None:
        scene.accuse(tensors[0] if tensors else None)
        return [_finding(scene, situation, scene.failure, None, None, None, None, [])]
    scene.accuse(target)
    read = scene.birth(source) if source is not None and situation == "operands" else None
    notes = []
    for earlier in scene.recorder.silent.overlaps.values() if scene.recorder else ():
        site = scene.site(earlier.write.moment)
        if site and scene.failure and site.frames[-1].place == scene.failure.frames[-1].place:
            notes.append(
                f"This line ran {earlier.count} times before without an error, because torch checks "
                f"only dense operands. Earlier batches may be wrong: {earlier.wrong} of those runs "
                "gave other numbers than a copy would."
            )
    written = Layout.of(part)
    if not notes and read and len(written.shape) > 1 and 1 in written.shape[:-1]:
        notes.append(
            "Torch checks only dense operands, such as this single row. Earlier batches with more "
            "rows ran the same line unchecked, and may be wrong."
        )
    name = scene.name(target) or scene.target_text(scene.failure)
    return [
        _finding(scene, situation, scene.failure, name, scene.birth(target), written, read, notes)
    ]


def unnoticed(scene: Scene) -> list[Finding]:
    assert scene.recorder is not None
    found = []
    for overlap in scene.recorder.silent.overlaps.values():
        if overlap.wrong:
            write, culprit = overlap.write, scene.site(overlap.write.moment)
            note = (
                f"Torch checks only dense operands, so it raised nothing. {overlap.wrong} of "
                f"{overlap.count} runs of this line gave other numbers than a copy would."
            )
            name = scene.name(overlap.memory) or scene.target_text(culprit)
            found.append(
                _finding(
                    scene,
                    "operands",
                    culprit,
                    name,
                    write.target,
                    write.layout,
                    overlap.source,
                    [note],
                )
            )
    return found


def _overlapping_view(target: Birth | None, read: Birth | None) -> Birth | None:
    """The view that brought the overlap about."""
    for birth in target.lineage() if target else ():
        if birth.layout.overlaps_itself():
            return birth
    return next((birth for birth in (read, target) if birth and birth.parent), None)


def _ranges(written: Layout | None, read: Birth | None) -> str:
    if written is None:
        return ""
    if read is not None:
        shared = written.shared_with(read.layout)
        if shared is None or not len(shared):
            return ""
        return (
            f"Target{written.indices_at(shared)} and operand{read.layout.indices_at(shared)} are "
            f"the same {len(shared)} elements in memory."
        )
    offsets = written.offsets()
    if offsets is None:
        return ""
    positions, counts = numpy.unique(offsets, return_counts=True)
    return (
        f"Target{written.indices_at(positions[counts > 1])} overlaps itself: its {len(offsets)} "
        f"elements are only {len(positions)} in memory."
    )


def _finding(
    scene: Scene,
    situation: str,
    culprit: Site | None,
    name: str | None,
    target: Birth | None,
    written: Layout | None,
    read: Birth | None,
    notes: list[str],
) -> Finding:
    view = _overlapping_view(target, read)
    origin = scene.site(view.moment if view else None)
    name = name or scene.target_text(culprit)
    story = Story(scene)
    base = target.lineage()[0].layout if target else None
    root = story.node(
        "tensor", name or "base", "owns the memory", layout_details(base) if base else ()
    )
    texts = (
        {view: f"{op_words(view.moment.op)} makes a view, not a copy"}
        if view and view.moment
        else {}
    )
    mine = target.lineage()[1:] if target else []
    theirs = [birth for birth in read.lineage()[1:] if birth not in mine] if read else []
    common = [birth for birth in mine if read and birth in read.lineage()]
    fork = story.views(root, common, texts)
    last_read = story.views(fork, theirs, texts)
    last_written = story.views(fork, mine[len(common) :], texts)
    write = story.event("written", "written", "written here", culprit, primary=True)
    story.link(last_written, write, "target", broken=read is None)
    parts: list[Any] = [("written", "written", written)] if written else []
    if read is not None:
        story.link(last_read, write, "reads the same memory", broken=True)
        parts.insert(0, ("saved", "read", read.layout))
    ranges = _ranges(written, read)
    headline = f"{quoted(name, 'the target')} is written from memory that overlaps it"
    if situation == "self":
        subject = scene.target_text(culprit) or name  # the view, not the base that it expands
        headline = f"{quoted(subject, 'the target')} is written, but its elements share memory"
    shape = {"shape": tuple(written.shape), "dtype": written.dtype} if written else {}
    return story.finish(
        KIND,
        headline,
        culprit=culprit,
        origin=origin,
        situation=situation,
        why=_WHY[situation],
        advice=_ADVICE[situation],
        unknown="" if origin else "The line that made the overlapping view is not known.",
        notes=[ranges, *notes],
        tensors=(facts_of(name, None, **shape),) if shape else (),
        memory=pictures.memory_map(name, base, parts) if base else None,
    )
