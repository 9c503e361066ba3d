"""A tensor that a node saved for backward was written in place."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from ...fixes.policy import FixPolicy
from ...fixes.trials.reference import Meaning
from ...needs import ReplayNeeds
from ...record.context import RunContext
from ...record.evidence.records import Event, StorageRecord, Write
from ...record.observers.saved_hooks import SavedHooksObserver
from ...report import Finding, Site, TensorFacts
from ...torchapi import graphs, internals, ops
from ...torchapi.layout import Layout
from ...torchapi.message import Message
from .. import needs_for, pictures
from ..analysis import configuration, crossings, loops
from ..builder import Explanation, FindingBuilder, Missing, facts_of, filled, quoted, variable_of
from ..fixers import reuse
from ..rule import Rule
from . import overwrite

_MAX_STALE = 2000
_EXPLANATIONS = {
    "graph-outside-loop": (
        "The graph is built once, outside the loop, and the loop updates its weights.",
        "Run the forward pass inside the loop, so that each backward has a graph of its own. "
        "`retain_graph=True` keeps the old graph, but not the old weights.",
    ),
    "old-constant": crossings.OLD_CONSTANT,
    "carried-state": (
        "{carriers} {carry} the previous iteration's graph, whose weights have been updated since.",
        "Detach {carriers} after each update. `retain_graph=True` keeps the old graph, but not the "
        "old weights.",
    ),
    "step-between": (
        "The update changed {name} between the forward pass that used it and that pass's backward.",
        "Call every backward before the update, or run the forward pass again after it.",
    ),
    "in-forward": (
        "A forward pass writes to {name} in place, after {op} has saved it.",
        "Clone the tensor that is passed to {op}.",
    ),
    "lookup": (
        "With `max_norm`, a lookup rescales rows of {name} in place, and {op} had saved it.",
        "Clone the tensor that is passed to {op}.",
    ),
    "in-backward": (
        "A backward pass wrote to {name}, which {op} still needs as it was saved.",
        "Compute a new tensor there instead of writing to a saved one.",
    ),
    "metadata": (
        "`{write}` changes only the shape of {name}, but it counts as a write, and {op} saved it.",
        "Drop the underscore: the out-of-place form copies nothing either.",
    ),
    "disjoint": (
        "The write touches none of the saved elements, but all views of {name} share one version "
        "counter.",
        "Clone the slice that is read, or collect the parts in a list and stack them.",
    ),
    "alias": (
        "`detach()` does not copy, so the write to its result also changed the tensor that {op} saved.",
        "Use `detach().clone()` before writing.",
    ),
    "result": (
        "{op} computes its gradient from its own result, and that result was then overwritten.",
        "Make the write out of place, or apply it to a clone of the result.",
    ),
    "input": (
        "{op} needs {name} as it was in the forward pass, and it was overwritten before backward.",
        "Clone the tensor that is passed to {op}, make the write out of place, or write only after backward.",
    ),
}


@dataclass
class StaleTensor:
    """A saved tensor whose version has moved on."""

    node: Any
    slot: str
    tensor: torch.Tensor | None
    problem: Message
    saved: Event | None
    memory: StorageRecord | None = None
    layout: Layout | None = None
    write: Write | None = None


def explain(context: RunContext) -> list[Finding]:
    found = _stale_tensors(context)
    for stale in found:
        _trace(context, stale)
    groups: dict[object, list[StaleTensor]] = {}
    for stale in found:  # tensors whose writer is unknown go with the one that raised
        groups.setdefault(
            (stale.write or found[0].write) and _writer(context, stale, found), []
        ).append(stale)
    first, *others = (_finding(context, group) for group in groups.values())
    return [dataclasses.replace(first, needs=_needs(context, found[0])), *others]


def _needs(context: RunContext, stale: StaleTensor) -> ReplayNeeds:
    writes, is_compilers = (
        needs_for.writes_to(context, stale.tensor),
        internals.is_from_compiler(context.error),
    )
    tensors = context.names.tensors if stale.tensor is None else ()
    own = ReplayNeeds(
        variables=frozenset(name.root for name in tensors if _fits(name.value, stale)),
        spans_steps=bool(writes.suspect_calls),
        compiled=is_compilers or any(map(internals.is_compiled, context.graph)),
    )
    path = needs_for.paths_to(context, stale.node or next(iter(context.running_order[::-1]), None))
    return own | writes | path | needs_for.fault_in(context, stale.tensor)


def detect(context: RunContext) -> list[Finding]:
    """The compiler differentiates every tensor that leaves its region, even one that is only
    logged. So an eager replay of its error raises nothing, but leaves that tensor behind."""
    first = context.first_message
    if first is None or first.kind != RULE.kind or context.error is not None:
        return []
    found = [
        StaleTensor(node, saved.slot, saved.tensor, saved.problem, event)
        for node in graphs.walk(internals.grad_fn(name.value) for name in context.names.tensors)
        if (event := context.event_of(node))
        for saved in context.saved_by(node)
        if saved.problem
        and (saved.problem.versions, saved.problem.shape) == (first.versions, first.shape)
    ]
    for stale in found:
        _trace(context, stale)
    if len({stale.write and stale.write.event.key for stale in found}) != 1:
        return []
    finding = _finding(context, found[:1])
    note = (
        "Without compilation, nothing differentiates that op. `torch.compile` differentiates every "
        "result that the function returns or stores."
    )
    return [dataclasses.replace(finding, notes=(*finding.notes, note))]


def _writer(context: RunContext, stale: StaleTensor, found: list[StaleTensor]) -> object:
    write = stale.write or found[0].write
    assert write is not None
    site = context.site(write.event)
    return site and (site.frames[-1].place, site.user_frame.place)


def _fits(tensor: torch.Tensor, stale: StaleTensor) -> bool:
    versions = stale.problem.versions
    return versions is not None and internals.version(tensor) == versions[1]


def _stale_tensors(context: RunContext) -> list[StaleTensor]:
    """Every stale tensor that the pass would read. The one that raised comes first."""
    assert context.message is not None
    message = context.message
    found: list[StaleTensor] = []
    for node in context.running_order:
        for saved in context.saved_by(node):
            if saved.problem and saved.problem.versions and len(found) < _MAX_STALE:
                found.append(
                    StaleTensor(
                        node, saved.slot, saved.tensor, saved.problem, context.event_of(node)
                    )
                )
    suspects = [
        stale
        for stale in found
        if (stale.problem.versions, stale.problem.shape) == (message.versions, message.shape)
        and (stale.node in context.failed_nodes or not context.failed_nodes)
    ]
    first = suspects[0] if suspects else _hidden(context, message)
    return [
        first,
        *(s for s in found if s is not first and graphs.is_read(s.node, s.slot, context.wanted)),
    ]


def _hidden(context: RunContext, message: Message) -> StaleTensor:
    """The stale tensor where no node shows it: a checkpoint's input, or a write through a view."""
    nodes = (
        context.failed_nodes or [n for n in context.running_order if "CopySlices" in n.name()][-1:]
    )
    node = nodes[0] if nodes else None
    stale = StaleTensor(node, "", None, message, context.failed_event)
    if (hooks := context.observed(SavedHooksObserver)) and (region := hooks.failed):
        stale.saved = region.event
    for value in context.torch_locals():
        if internals.is_saved_tensor(value) and (saved := internals.read_saved(value, "")).problem:
            stale.tensor = saved.tensor
    return stale


def _trace(context: RunContext, stale: StaleTensor) -> None:
    """Find the stale tensor's storage in the recording, and the write that made it stale."""
    if stale.tensor is not None and internals.storage_of(stale.tensor) is not None:
        stale.memory, stale.layout = context.memory(stale.tensor), Layout.of(stale.tensor)
    if context.recorder is None or (versions := stale.problem.versions) is None:
        return
    since = stale.saved.clock if stale.saved else -1
    if stale.tensor is None and stale.saved is not None:
        stale.memory, stale.layout = _operand_at(
            context, stale.saved, versions, stale.problem.shape
        )
    if stale.memory is not None:
        stale.write = stale.memory.first_write_from(versions[0], since)


def _operand_at(
    context: RunContext, saved: Event, versions: tuple[int, int], shape: tuple[int, ...] | None
) -> tuple[StorageRecord | None, Layout | None]:
    """The one storage whose history fits the message, for a node that hides what it saved."""
    assert context.recorder is not None

    def fits(memory: StorageRecord) -> bool:
        counted = [write.after for write in memory.writes if not write.target.own_counter]
        return counted[-1:] == [versions[1]] and bool(
            memory.first_write_from(versions[0], saved.clock)
        )

    operands = [(memory, layout) for memory, _, layout in saved.operands if fits(memory)]
    if not saved.operands:
        everything = list(context.recorder.ledger.storages.values())
        operands = [(m, m.writes[-1].target.lineage()[0].layout) for m in everything if fits(m)]
    # An op may save an operand transposed, as `linear` does its weight.
    alike = [pair for pair in operands if sorted(pair[1].shape) == sorted(shape or ())]
    operands = alike or (operands if saved.operands else [])
    writers = {memory.first_write_from(versions[0], saved.clock) for memory, _ in operands}
    agreed = len(writers) == 1 or (alike and len({write and write.event for write in writers}) == 1)
    return operands[0] if agreed else (None, None)


def _name(context: RunContext, stale: StaleTensor) -> str | None:
    name = context.name(stale.memory if stale.tensor is None else stale.tensor)
    if name is None and stale.slot == "result":
        name = variable_of(context, stale.saved)
    return name or context.target_text(context.site(stale.write.event if stale.write else None))


def _facts(context: RunContext, stale: StaleTensor) -> TensorFacts:
    versions = stale.problem.versions
    if context.message and context.first_message and versions == context.message.versions:
        versions = context.first_message.versions
    saved, found = versions or (None, None)
    facts = facts_of(_name(context, stale), stale.memory if stale.tensor is None else stale.tensor)
    shape = facts.shape if stale.problem.shape is None else stale.problem.shape
    views = overwrite.view_ops(context, stale.tensor, stale.node)
    return dataclasses.replace(facts, shape=shape, version=found, saved_version=saved, views=views)


def _after_a_backward(stale: StaleTensor) -> bool:
    return bool(stale.write and stale.saved and stale.write.event.passes > stale.saved.passes)


def _situation(
    context: RunContext, group: list[StaleTensor], origin: Site | None, carriers: tuple[str, ...]
) -> str:
    stale, write = group[0], group[0].write
    names = context.names.on_storage(id(stale.memory and stale.memory.storage()))
    learns = any(isinstance(name.value, torch.nn.Parameter) for name in names)
    if write and write.event.op in ops.LOOKUPS:
        return "lookup"
    if write and _after_a_backward(stale) and (write.event.op == "step" or learns):
        if carriers:
            return "carried-state"
        outside = loops.built_outside_loop(context, origin, context.failure)
        repeated = not loops.built_outside_loop(context, context.site(write.event), context.failure)
        return "graph-outside-loop" if outside and repeated else _weight_write(write)
    if write is not None:
        if write.event.op in ops.METADATA_WRITES:
            return "metadata"
        if write.event.in_backward and _after_a_backward(stale):  # else both are in a recompute
            return "in-backward"
        if all(overwrite.disjoint(one.layout, one.write or write) for one in group):
            return "disjoint"
        view_ops = [record.event.op for record in write.target.lineage() if record.event]
        if "detach" in view_ops and stale.slot == "result":
            return "alias"
        if learns:
            return _weight_write(write)
    return "result" if stale.slot == "result" else "input"


def _weight_write(write: Write) -> str:
    """A module that constrains its weights when it is called does not update them."""
    return "in-forward" if write.event.module and write.event.op != "step" else "step-between"


def _finding(context: RunContext, group: list[StaleTensor]) -> Finding:
    stale = group[0]
    facts, *rest = (_facts(context, one) for one in group)
    others = {(other.name, other.shape): other for other in reversed(rest)}
    others.pop((facts.name, facts.shape), None)
    tensors = (facts, *reversed(others.values()))
    origin, culprit = (
        context.site(stale.saved),
        context.site(stale.write.event if stale.write else None),
    )
    op = overwrite.saver(stale.saved, stale.node)
    in_loop = loops.loops_around(context, origin)
    is_inside = in_loop and not loops.built_outside_loop(context, origin, context.failure)
    carried = is_inside and _after_a_backward(stale)
    carriers = loops.carriers(context, stale.node, origin, None) if carried else ()
    situation = _situation(context, group, origin, carriers)
    if situation == "graph-outside-loop" and stale.write is not None:
        since = stale.write.event.clock
        old = crossings.find(context, lambda n: not (e := context.event_of(n)) or e.clock < since)
        if crossings.is_constant(context, old, since - 1):
            situation, carriers = "old-constant", old.names
    subject = quoted(facts.name, f"the {list(facts.shape)} tensor that {op} saved")
    words = {
        "name": quoted(facts.name, "the tensor"),
        "op": f"`{op}`",
        "write": stale.write and stale.write.event.op,
        **loops.words_for(carriers),
    }
    why, advice = filled(_EXPLANATIONS[situation], **words)

    builder = FindingBuilder(context)
    configuration.label_inplace_flag(builder, culprit)
    distance = len(graphs.path_to_root(context.graph, stale.node)) - 1
    overwritten = overwrite.Overwrite(
        facts, stale.memory, stale.layout, stale.saved, stale.write, op, stale.tensor
    )
    saved_label = overwrite.tell(builder, overwritten, context.failure, distance)
    unseen = "The write was not seen: it came earlier, or from compiled code or another thread."
    missing = Missing(
        unseen if context.recorder else "The line that wrote it is not known yet.",
        "The line that saved it ran before the recording.",
    )
    return builder.finish(
        Explanation(f"{subject} was overwritten before backward could use it", why, advice),
        situation,
        missing,
        culprit=culprit,
        origin=origin,
        notes=[overwrite.also_affected(tensors), _optimizer_note(context, stale, culprit)],
        tensors=tensors,
        carriers=carriers,
        backward=pictures.backward_graph(context, stale.node, "saved", saved_label),
        memory=overwrite.memory_map(overwritten),
    )


def _optimizer_note(context: RunContext, stale: StaleTensor, culprit: Site | None) -> str:
    if culprit is not None or stale.tensor is None:
        return ""
    for name in context.names.on_storage(id(internals.storage_of(stale.tensor))):
        owner, found, _ = name.path.partition(".param_groups[")
        if found:
            return f"`{owner}.step()` is one thing that writes to it."
    return ""


RULE = Rule(
    "modified-after-save",
    "Many ops keep their inputs or their result for the backward pass. They "
    "keep the tensor itself, not a copy, and note its version. Every in-place write increases the "
    "version, which a tensor shares with its views, and backward refuses a tensor whose version "
    "has changed since it was saved.",
    (
        ("", r"needed for gradient computation has been modified by an inplace"),
        ("", r"cached during selective activation checkpoint has been mutated"),
    ),
    explain,
    detect,
    observers=(SavedHooksObserver,),
    fixing=FixPolicy(overwrite.fixers(), reuse.BY_SITUATION, Meaning(), by_origin=True),
)
