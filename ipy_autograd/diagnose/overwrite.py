"""The story that loud and silent overwrites share: saved, written, needed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..evidence import graphs, internals
from ..evidence.layout import Layout
from ..evidence.ledger import Birth, Memory, Write
from ..evidence.moments import Moment
from ..evidence.scene import Scene
from ..report import MemoryMap, Site, TensorFacts
from . import loops, pictures
from .story import Story, code_at, layout_details, op_words, where

_MAX_UNFOLDED = 6


@dataclass
class Overwrite:
    facts: TensorFacts
    memory: Memory | None
    layout: Layout | None
    """Of the saved tensor."""
    saved: Moment | None
    write: Write | None
    op: str

    def version_after(self, write: Write) -> int:
        """As the failed run counted: a replay's counters start where that run left them."""
        first = self.write.before if self.write else 0
        return (write.after or 0) - (first or 0) + (self.facts.saved_version or 0)


def saver(moment: Moment | None, node: Any) -> str:
    if moment is not None and moment.op:
        return op_words(moment.op)
    return "an op" if node is None else graphs.op_name(node)


def disjoint(saved: Layout | None, write: Write) -> bool:
    if saved is None or saved.offset == write.layout.offset:
        return False
    shared = saved.shared_with(write.layout)
    return shared is not None and not len(shared)


def view_ops(scene: Scene, tensor: torch.Tensor | None, node: Any) -> tuple[str, ...]:
    """How a saved tensor derives from its base: from the recording, or else from the graph."""
    if tensor is None or internals.base_of(tensor) is None:
        return ()
    if (birth := scene.birth(tensor)) and birth.parent:
        return tuple(op_words(b.moment.op) for b in birth.lineage()[1:] if b.moment)
    base = internals.base_of(tensor)
    assert base is not None
    transposed = tensor.dim() == 2 and tensor.stride() == base.stride()[::-1] != base.stride()
    return ("t",) if transposed else ("view",)


def also_affected(tensors: tuple[TensorFacts, ...]) -> str:
    same = "self." + tensors[0].name.rpartition(".")[2]  # its earlier values, named from the source
    rest = [t for t in tensors[1:] if t.name != same]
    others = [f"`{t.name}`" if t.name else f"a {list(t.shape)} tensor" for t in rest]
    more = f" and {len(others) - 3} more" if len(others) > 3 else ""
    return f"Also affected: {', '.join(others[:3])}{more}." if others else ""


def _saved_views(event: Overwrite) -> list[Birth]:
    births = list(event.memory.births.values()) if event.memory and event.facts.views else []
    limit = event.saved.clock if event.saved else 0
    fitting = [
        b for b in births if b.layout == event.layout and b.moment and b.moment.clock <= limit
    ]
    return fitting[-1].lineage()[1:] if fitting else []


def tell(story: Story, event: Overwrite, needed: Site | None, ops: int) -> int | None:
    """Returns the index of the "saved" label."""
    scene, facts, write = story.scene, event.facts, event.write
    silent = facts.saved_version is None
    group = f"storage of {facts.name}" if facts.name else "one storage"
    details: list[Any] = (
        layout_details(event.layout) if event.layout else [("shape", list(facts.shape))]
    )
    details.append(("device", facts.device))
    title = facts.name or "tensor"
    then = "as saved" if silent else f"version {facts.saved_version}"
    old = story.node(
        "tensor", title, then, [*details, ("version", facts.saved_version)], group=group
    )

    last = story.views(old, _saved_views(event))
    origin = scene.site(event.saved)
    how = f" as `{'.'.join(facts.views)}()`" if facts.views == ("t",) else ""
    text = f"saved here by `{event.op}`{how}" + ("" if silent else f", at {then}")
    saved = story.event("saved", f"saved by {event.op}", text, origin)
    saved_label = len(story.labels) - 1 if origin else None
    story.link(last, saved, ", ".join(facts.views) if last == old else "")

    culprit = scene.site(write.moment if write else None)
    through = write.target.lineage()[1:] if write else []
    own_line = [b for b in through if _elsewhere(scene.site(b.moment), culprit)]
    texts = {own_line[0]: "this shares its memory: it is not a copy"} if own_line else {}
    change = "no version check sees it"
    if write and not silent:
        change = f"{then} -> {event.version_after(write)}"
    last = story.views(old, own_line, texts)
    written = story.event(
        "written", "written", f"written here: {change}", culprit, True, group=group
    )
    story.link(last, written)

    now = "as backward read it" if silent else f"version {facts.version}"
    new = story.node("tensor", title, now, [*details, ("version", facts.version)], group=group)
    _later_writes(story, event, written, new, group)
    text = ("read" if silent else "needed") + " here" + loops.later(culprit, needed)
    backward = story.event("needed", "backward", text, needed)
    story.link(saved, backward, f"{ops} ops to the loss" if ops > 1 else "")
    story.link(new, backward, "wrong values" if silent else f"wants {then}", broken=True)
    return saved_label


def _elsewhere(site: Site | None, other: Site | None) -> bool:
    return bool(site and other and site.user_frame.place != other.user_frame.place)


def _later_writes(story: Story, event: Overwrite, start: str, end: str, group: str) -> None:
    """The innocent writes after the guilty one, folded into one node that can be opened."""
    writes = event.memory.writes if event.memory else []
    later = writes[writes.index(event.write) + 1 :] if event.write in writes else []
    count = sum(1 + write.hidden for write in later) + (event.write.hidden if event.write else 0)
    if not later:
        return story.link(start, end)
    summary = story.node("folded", f"× {count} more", "later writes", fold="summary", group=group)
    story.sequence(start, summary, end)
    shown = []
    for write in later[:_MAX_UNFOLDED]:
        site = story.scene.site(write.moment)
        details = [("at", site and where(site)), ("iteration", site and site.iteration)]
        title = "write" if write.after == write.before else f"version {event.version_after(write)}"
        subtitle = code_at(site.user_frame) if site else ""
        shown.append(story.node("op", title, subtitle, details, fold="detail", group=group))
    if count > len(shown):
        shown.append(
            story.node("folded", f"× {count - len(shown)} more", fold="detail", group=group)
        )
    return story.sequence(start, *shown, end)


def memory_map(event: Overwrite) -> MemoryMap | None:
    write, saved = event.write, event.layout
    if write is None or saved is None:
        return None
    base = write.target.lineage()[0].layout
    note = "The two are disjoint: they share only a version counter." * disjoint(saved, write)
    parts = [("saved", "saved for backward", saved), ("written", "written", write.layout)]
    return pictures.memory_map(event.facts.name, base, parts, note)
