"""A write whose target overlaps itself, or overlaps what the same op reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch

from ...fixes.edits.editing import Candidate, Documents, cst, keyword, only
from ...fixes.policy import FixPolicy
from ...fixes.trials.reference import Meaning
from ...record.context import RunContext
from ...record.evidence.records import TensorRecord
from ...record.observers.silent_writes import SilentOverlap, SilentWriteObserver
from ...render.words import counted
from ...report import Facts, Finding, MemoryMap, Site
from ...torchapi import internals
from ...torchapi.layout import Layout
from .. import needs_for
from ..builder import (
    Explanation,
    FindingBuilder,
    Missing,
    facts_of,
    layout_details,
    op_words,
    ownership,
    quoted,
    variable_of,
)
from ..fixers import copies, writes
from ..rule import Rule
from . import elements, mapping

_WHY = {
    "self": "A view such as `expand` or `unfold` shows one stored value at several indices, so they "
    "cannot take different values.",
    "operands": "The op would read elements that it has already overwritten.",
}
_ADVICE = {
    "self": "Give it memory of its own where it is made: `repeat` instead of `expand`, or a clone.",
    "operands": "Clone the operand that is read. A clone of the target would lose the write.",
}


def explain(context: RunContext) -> list[Finding]:
    assert context.message is not None
    situation = context.message.situation
    tensors = [t for t in context.operands if internals.storage_of(t) is not None]
    target = source = None
    if context.call is not None and context.call.targets:
        target = context.call.targets[0]
        storage = internals.storage_of(target)
        others = list(context.call.operands)
        others.pop(next((i for i, t in enumerate(others) if t is target), 0))
        source = next((t for t in others if internals.storage_of(t) is storage), None)
    part = context.written
    if context.call is None and situation == "self":  # an optimizer's step is not seen op by op
        weights = (t for t in tensors if isinstance(t, torch.nn.Parameter))
        target = part = next((t for t in weights if Layout.of(t).overlaps_itself()), None)
    if target is None or part is None:
        finding = _finding(context, situation, context.failure, None, None, None, None, [])
        needs = needs_for.fault_in(context, tensors[0] if tensors else None)
        return [dataclasses.replace(finding, needs=needs)]
    read = context.record(source) if source is not None and situation == "operands" else None
    notes = []
    for earlier in context.incidents(SilentOverlap):
        site = context.site(earlier.write.event)
        if site and context.failure and site.frames[-1].place == context.failure.frames[-1].place:
            notes.append(
                f"This line ran {counted(earlier.count, 'time')} before without an error, because "
                f"torch checks only dense operands. In {earlier.wrong} of those runs, it gave other "
                "numbers than a copy would."
            )
    written = Layout.of(part)
    if not notes and read and len(written.shape) > 1 and 1 in written.shape[:-1]:
        notes.append(
            "Torch checks only dense operands, such as this single row. With more rows, the same "
            "line raises nothing, and its result may be wrong."
        )
    name = context.name(target) or context.target_text(context.failure)
    record = context.record(target)
    finding = _finding(context, situation, context.failure, name, record, written, read, notes)
    return [dataclasses.replace(finding, needs=needs_for.fault_in(context, target))]


def detect(context: RunContext) -> list[Finding]:
    found = []
    for overlap in context.incidents(SilentOverlap):
        if overlap.wrong:
            write, culprit = overlap.write, context.site(overlap.write.event)
            runs = (
                f"{overlap.wrong} of {overlap.count} runs of this" if overlap.count > 1 else "This"
            )
            note = (
                f"Torch checks only dense operands, so it raised nothing. {runs} line gave other "
                "numbers than a copy would."
            )
            name = context.name(overlap.memory) or context.target_text(culprit)
            found.append(
                _finding(
                    context,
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


def _overlapping_view(
    target: TensorRecord | None, read: TensorRecord | None
) -> TensorRecord | None:
    """The view that brought the overlap about."""
    if target:
        for record in target.lineage():
            if record.layout.overlaps_itself():
                return record
    if read and not read.event and target and read.layout != target.lineage()[0].layout:
        return None  # the operand is a view that is older than the recording
    return next((record for record in (read, target) if record and record.parent), None)


def _ranges(written: Layout | None, read: TensorRecord | None) -> str:
    if written is None:
        return ""
    if read is None:
        return elements.repetition_text(written)
    return elements.overlap_text(written, read.layout)


def _memory_map(
    name: str | None, base: Layout | None, written: Layout | None, read: TensorRecord | None
) -> MemoryMap | None:
    if base is None or written is None:
        return None
    parts, note = [mapping.Part("written", "the target", written)], ""
    if read is not None:
        parts.insert(0, mapping.Part("saved", "the operand", read.layout))
        if example := elements.reordering(written, read.layout):
            note = f"Their order differs: {example}."
    return mapping.memory_map(name, [base], parts, note, is_the_fault=True)


def _root(builder: FindingBuilder, name: str | None, target: TensorRecord | None) -> str:
    """The first tensor that was seen on the storage. `name` may be that of a view of it."""
    if target is None:
        return builder.node("tensor", name or "target")
    first = target.lineage()[0]
    named = (one.value for one in builder.context.names.tensors if one.path == name)
    live = next((tensor for tensor in named if internals.storage_of(tensor) is not None), None)
    is_named = first is target if live is None else Layout.of(live) == first.layout
    title = name if is_named else variable_of(builder.context, first.event)
    is_base = first.event is not None or (
        is_named and live is not None and internals.base_of(live) is None
    )
    note = ownership(first.layout, is_base)
    return builder.node("tensor", title or "base", note, layout_details(first.layout))


def _finding(
    context: RunContext,
    situation: str,
    culprit: Site | None,
    name: str | None,
    target: TensorRecord | None,
    written: Layout | None,
    read: TensorRecord | None,
    notes: list[str],
) -> Finding:
    view = _overlapping_view(target, read)
    origin = context.site(view.event if view else None)
    name = name or context.target_text(culprit)
    builder = FindingBuilder(context)
    base = target.lineage()[0].layout if target else None
    root = _root(builder, name, target)
    texts = (
        {view: f"{op_words(view.event.op)} makes a view, not a copy"} if view and view.event else {}
    )
    mine = target.lineage()[1:] if target else []
    theirs = [record for record in read.lineage()[1:] if record not in mine] if read else []
    common = [record for record in mine if read and record in read.lineage()]
    fork = builder.views(root, common, texts)
    last_read = builder.views(fork, theirs, texts)
    last_written = builder.views(fork, mine[len(common) :], texts)
    write = builder.event("written", "written", "written here", culprit, primary=True)
    builder.link(last_written, write, "target", broken=read is None)
    if read is not None:
        builder.link(last_read, write, "reads the same memory", broken=True)
    ranges = _ranges(written, read)
    headline = f"{quoted(name, 'the target')} is written from memory that overlaps it"
    if situation == "self":
        subject = context.target_text(culprit) or name  # the view, not the base that it expands
        headline = f"{quoted(subject, 'the target')} is written, but its elements share memory"
    shape = {"shape": tuple(written.shape), "dtype": written.dtype} if written else {}
    missing = Missing(None, "The line that made the overlapping view is not known.")
    return builder.finish(
        Explanation(headline, _WHY[situation], _ADVICE[situation]),
        situation,
        missing,
        culprit=culprit,
        origin=origin,
        facts=Facts(view.event.op if view and view.event else ""),
        notes=[ranges, *notes],
        tensors=(facts_of(name, None, **shape),) if shape else (),
        memory=_memory_map(name, base, written, read),
    )


def clone_what_is_read(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.situation != "operands" or finding.culprit is None:
        return
    document, node = documents.open(finding.culprit.frames[-1])
    if document is None:
        return
    if isinstance(node, cst.Call):
        reads = [argument.value for argument in node.args if argument is not keyword(node, "out")]
    else:
        assignments = document.nodes((cst.Assign, cst.AugAssign), document.statement(node))
        reads = [assignment.value for assignment in assignments]
    for read in reads:
        if not isinstance(read, cst.BaseNumber):
            changes = document.call_on(read, "clone()")
            yield document.candidate("clone the operand that is read", changes)


def clone_the_overlapping_view(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.situation == "self" or finding.facts.op in ("unfold", "expand", "expand_as"):
        yield from copies.clone_the_view(finding, documents)


RULE = Rule(
    "memory-overlap",
    "An in-place op may work through its elements in any order. If two of them are "
    "one place in memory, the result depends on that order.",
    (
        ("self", r"more than one element of the written-to tensor refers to a sing"),
        ("operands", r"of the input tensor and the written-to tensor refer to a sin"),
    ),
    explain,
    detect,
    observers=(SilentWriteObserver,),
    fixing=FixPolicy(
        (clone_what_is_read, clone_the_overlapping_view, only(writes.out_of_place, "self")),
        meaning=Meaning(spread_overlaps=("self",)),
    ),
)
