"""The story that loud and silent overwrites share: saved, written, needed."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ...fixes.edits.editing import Fixer
from ...record.context import RunContext
from ...record.evidence.records import Event, StorageRecord, TensorRecord, Write
from ...render.words import counted
from ...report import MemoryMap, Site, TensorFacts
from ...torchapi import graphs, internals, ops
from ...torchapi.internals import Node
from ...torchapi.layout import Layout, count_of
from .. import pictures
from ..analysis import loops
from ..builder import FindingBuilder, layout_details, op_words, variable_of
from ..fixers import copies, order, writes
from . import mapping

_MAX_UNFOLDED = 6


@dataclass
class Overwrite:
    """A saved tensor, and the write that changed it."""

    facts: TensorFacts
    memory: StorageRecord | None
    layout: Layout | None
    """Of the saved tensor."""
    saved: Event | None
    write: Write | None
    op: str
    tensor: torch.Tensor | None = None
    """The saved tensor, where the graph shows it."""

    def version_after(self, write: Write) -> int:
        """As the failed run counted: a replay's counters start where that run left them."""
        first = self.write.before if self.write else 0
        return (write.after or 0) - (first or 0) + (self.facts.saved_version or 0)


def saver(event: Event | None, node: Node | None) -> str:
    if event is not None and event.op:
        return op_words(event.op)
    return "an op" if node is None else graphs.op_name(node)


def disjoint(saved: Layout | None, write: Write) -> bool:
    if saved is None or saved.offset == write.layout.offset:
        return False
    shared = saved.overlap(write.layout)
    return shared is not None and not count_of(shared)


def view_ops(
    context: RunContext, tensor: torch.Tensor | None, node: Node | None
) -> tuple[str, ...]:
    """How a saved tensor derives from its base: from the recording, or else from the graph."""
    if tensor is None or internals.base_of(tensor) is None:
        return ()
    if (record := context.record(tensor)) and record.parent:
        return tuple(op_words(b.event.op) for b in record.lineage()[1:] if b.event)
    base = internals.base_of(tensor)
    assert base is not None
    transposed = tensor.dim() == 2 and tensor.stride() == base.stride()[::-1] != base.stride()
    return ("t",) if transposed else ("view",)


def also_affected(tensors: tuple[TensorFacts, ...]) -> str:
    same = "self." + tensors[0].name.rpartition(".")[2]  # its earlier values, named from the source
    rest = [t for t in tensors[1:] if t.name != same and t.name != (tensors[0].name or None)]
    others = [f"`{t.name}`" if t.name else f"a {list(t.shape)} tensor" for t in rest]
    more = f" and {len(others) - 3} more" if len(others) > 3 else ""
    return f"Also affected: {', '.join(others[:3])}{more}." if others else ""


def _saved_lineage(overwritten: Overwrite) -> list[TensorRecord]:
    records = (
        list(overwritten.memory.records.values())
        if overwritten.memory and overwritten.facts.views
        else []
    )
    limit = overwritten.saved.clock if overwritten.saved else 0
    fitting = [
        b for b in records if b.layout == overwritten.layout and b.event and b.event.clock <= limit
    ]
    return fitting[-1].lineage() if fitting else []


def _subject(
    builder: FindingBuilder, overwritten: Overwrite, saved: list[TensorRecord]
) -> tuple[str, Layout | None]:
    """The tensor that the graph starts from. What an op saves may be only a view of it."""
    name, write = overwritten.facts.name, overwritten.write
    written = write.target.lineage() if write and write.cause != "numpy" else []
    if not name:
        return "tensor", saved[0].layout if saved else overwritten.layout
    live = builder.named(name, overwritten.memory or overwritten.tensor)
    assigned = [r for r in (*saved, *written) if variable_of(builder.context, r.event) == name]
    layout = Layout.of(live) if live is not None else assigned[0].layout if assigned else None
    if layout is None and len({record.layout for record in written}) == 1:
        layout = written[0].layout  # the name is the one in the writing line
    if saved and layout not in [record.layout for record in saved]:
        return "base", saved[0].layout  # the name is that of another view
    return name, layout


def _after(layout: Layout | None, lineage: list[TensorRecord]) -> list[TensorRecord]:
    """The views that were taken from the tensor with this layout."""
    start = next((index for index, record in enumerate(lineage) if record.layout == layout), 0)
    return lineage[start + 1 :]


def tell(
    builder: FindingBuilder, overwritten: Overwrite, needed: Site | None, distance: int
) -> int | None:
    """Returns the index of the "saved" label."""
    context, facts, write = builder.context, overwritten.facts, overwritten.write
    silent = facts.saved_version is None
    group = f"storage of {facts.name}" if facts.name else "one storage"
    lineage = _saved_lineage(overwritten)
    title, layout = _subject(builder, overwritten, lineage)
    details = layout_details(layout) if layout else []
    if layout is None and not facts.name:
        details.append(("shape", list(facts.shape)))
    details.append(("device", facts.device))
    then = "as saved" if silent else f"version {facts.saved_version}"
    old = builder.node(
        "tensor", title, then, [*details, ("version", facts.saved_version)], group=group
    )

    last = builder.views(old, _after(layout, lineage))
    origin = context.site(overwritten.saved)
    how = f" as `{'.'.join(facts.views)}()`" if facts.views == ("t",) else ""
    text = f"saved here by `{overwritten.op}`{how}" + ("" if silent else f", at {then}")
    saved = builder.event("saved", f"saved by {overwritten.op}", text, origin)
    saved_label = len(builder.labels) - 1 if origin else None
    is_direct = last != old or layout == overwritten.layout
    builder.link(last, saved, "" if is_direct else ", ".join(facts.views))

    culprit = context.site(write.event if write else None)
    through = write.target.lineage()[1:] if write else []
    own_line = [b for b in through if _elsewhere(context.site(b.event), culprit)]
    saved_through = {record.event for record in lineage}
    aliases = [record for record in own_line if record.event not in saved_through]
    texts = {aliases[0]: "this shares its memory: it is not a copy"} if aliases else {}
    change = "no version check sees it"
    if write and not silent:
        change = f"{then} -> {overwritten.version_after(write)}"
    taken = _after(layout, write.target.lineage()) if write else []
    last = builder.views(old, [b for b in own_line if b in taken or b in texts], texts)
    written = builder.event(
        "written", "written", f"written here: {change}", culprit, True, group=group
    )
    builder.link(last, written)

    now = "as backward read it" if silent else f"version {facts.version}"
    new = builder.node("tensor", title, now, [*details, ("version", facts.version)], group=group)
    _later_writes(builder, overwritten, written, new, group)
    text = ("read" if silent else "needed") + " here" + loops.later(context, culprit, needed)
    backward = builder.event("needed", "backward", text, needed)
    builder.link(saved, backward, f"{distance} ops to the loss" if distance > 1 else "")
    builder.link(new, backward, "wrong values" if silent else f"wants {then}", broken=True)
    return saved_label


def _elsewhere(site: Site | None, other: Site | None) -> bool:
    return bool(site and other and site.user_frame.place != other.user_frame.place)


def _later_writes(
    builder: FindingBuilder, overwritten: Overwrite, start: str, end: str, group: str
) -> None:
    """The innocent writes after the guilty one, folded into one node that can be opened."""
    writes = overwritten.memory.writes if overwritten.memory else []
    later = writes[writes.index(overwritten.write) + 1 :] if overwritten.write in writes else []
    count = sum(1 + write.hidden for write in later) + (
        overwritten.write.hidden if overwritten.write else 0
    )
    if not later:
        return builder.link(start, end)
    what = "later write" if count == 1 else "later writes"
    summary = builder.node("folded", f"× {count} more", what, fold="summary", group=group)
    builder.sequence(start, summary, end)
    shown = []
    for write in later[:_MAX_UNFOLDED]:
        site = builder.context.site(write.event)
        title = (
            "write"
            if write.after == write.before
            else f"version {overwritten.version_after(write)}"
        )
        subtitle = pictures.code_of(builder.context, site) if site else ""
        shown.append(builder.node("op", title, subtitle, fold="detail", group=group, site=site))
    if count > len(shown):
        rest = f"{counted(count - len(shown), 'write')} not drawn"
        shown.append(builder.node("folded", rest, fold="detail", group=group))
    return builder.sequence(start, *shown, end)


def memory_map(overwritten: Overwrite) -> MemoryMap | None:
    write, saved = overwritten.write, overwritten.layout
    if write is None or saved is None:
        return None
    if write.event.op in ops.METADATA_WRITES and write.event.op not in ops.SETTERS:
        return None  # it changes no element
    bases = [write.target.lineage()[0].layout]
    if (
        overwritten.tensor is not None
        and (base := internals.base_of(overwritten.tensor)) is not None
    ):
        bases.append(Layout.of(base))
    note = (
        "The two are disjoint: they share only a version counter." if disjoint(saved, write) else ""
    )
    parts = [mapping.Part("saved", "saved for backward", saved), mapping.written_by(write)]
    return mapping.memory_map(overwritten.facts.name, [*bases, saved], parts, note)


def fixers(*first: Fixer) -> tuple[Fixer, ...]:
    return (
        writes.out_of_place,
        writes.inplace_false,
        *first,
        copies.clone_what_is_saved,
        writes.drop_data,
        copies.clone_the_slices,
        copies.clone_the_argument,
        copies.clone_the_alias,
        order.forward_after_write,
        order.write_after_backward,
        copies.copy_the_weights,
        writes.allow_the_write,
    )
