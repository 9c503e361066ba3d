"""A tensor that a node saved for backward was written in place."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from ..evidence import graphs, internals
from ..evidence.calls import METADATA_WRITES
from ..evidence.layout import Layout
from ..evidence.ledger import Memory, Write
from ..evidence.moments import Moment
from ..evidence.scene import Scene
from ..messages import Message
from ..report import Finding, Site, TensorFacts
from . import loops, overwrite, pictures
from .story import Story, facts_of, quoted

KIND = "modified-after-save"
_MAX_STALE = 2000
_EXPLANATIONS = {
    "graph-outside-loop": (
        "The graph is built once, outside the loop, and the loop updates its weights.",
        "Run the forward pass inside the loop, so that each backward has a graph of its own. "
        "`retain_graph=True` keeps the old graph, but not the old weights.",
    ),
    "carried-state": (
        "{carriers} carries the previous iteration's graph, whose weights have been updated since.",
        "Detach {carriers} after each update. `retain_graph=True` keeps the old graph, but not the "
        "old weights.",
    ),
    "step-between": (
        "The update changed {name} between the forward pass that used it and that pass's backward.",
        "Call every backward before the update, or run the forward pass again after it.",
    ),
    "in-backward": (
        "A backward pass wrote to {name}, and a later pass needs it as it was saved.",
        "Compute a new tensor in `backward` instead of writing to a saved one.",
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
        "`detach()` does not copy, so writing to its result overwrote {name}, which {op} saved.",
        "Use `detach().clone()` before writing.",
    ),
    "result": (
        "{op} computes its gradient from its own result, and that result was then overwritten.",
        "Make the write out of place, or apply it to a clone of the result.",
    ),
    "input": (
        "{op} needs {name} as it was in the forward pass, and it was overwritten before backward.",
        "Give {op} a clone of it, make the write out of place, or write only after backward.",
    ),
}


@dataclass
class Stale:
    node: Any
    slot: str
    tensor: torch.Tensor | None
    problem: Message
    saved: Moment | None
    memory: Memory | None = None
    layout: Layout | None = None
    write: Write | None = None


def explain(scene: Scene) -> list[Finding]:
    found = _stale_tensors(scene)
    for stale in found:
        _trace(scene, stale)
    groups: dict[Any, list[Stale]] = {}
    for stale in found:  # tensors whose writer is unknown go with the one that raised
        groups.setdefault(
            (stale.write or found[0].write) and _writer(scene, stale, found), []
        ).append(stale)
    scene.follow_node(found[0].node or next(iter(scene.running_order[::-1]), None))
    scene.accuse(found[0].tensor)
    if found[0].tensor is None:
        scene.leads.variables |= {
            name.root for name in scene.names.tensors if _fits(name.value, found[0])
        }
    return [_finding(scene, group) for group in groups.values()]


def _writer(scene: Scene, stale: Stale, found: list[Stale]) -> Any:
    write = stale.write or found[0].write
    assert write is not None
    site = scene.site(write.moment)
    return site and (site.frames[-1].place, site.user_frame.place)


def _fits(tensor: torch.Tensor, stale: Stale) -> bool:
    versions = stale.problem.versions
    return versions is not None and internals.version(tensor) == versions[1]


def _stale_tensors(scene: Scene) -> list[Stale]:
    """Every stale tensor that the pass would read. The one that raised comes first."""
    assert scene.message is not None
    message = scene.message
    found: list[Stale] = []
    for node in scene.running_order:
        for saved in scene.saved_by(node):
            if saved.problem and saved.problem.kind == KIND and len(found) < _MAX_STALE:
                found.append(
                    Stale(node, saved.slot, saved.tensor, saved.problem, scene.moment_of(node))
                )
    suspects = [
        stale
        for stale in found
        if (stale.problem.versions, stale.problem.shape) == (message.versions, message.shape)
        and (stale.node in scene.failed_nodes or not scene.failed_nodes)
    ]
    first = suspects[0] if suspects else _hidden(scene, message)
    return [
        first,
        *(s for s in found if s is not first and graphs.is_read(s.node, s.slot, scene.wanted)),
    ]


def _hidden(scene: Scene, message: Message) -> Stale:
    """The stale tensor where no node shows it: a checkpoint's input, or a write through a view."""
    nodes = scene.failed_nodes or [n for n in scene.running_order if "CopySlices" in n.name()][-1:]
    node = nodes[0] if nodes else None
    stale = Stale(
        node, "", None, message, scene.recorder.timeline.failed if scene.recorder else None
    )
    if scene.recorder and (region := scene.recorder.hooks.failed):
        stale.saved = region.moment
    for value in scene.torch_locals():
        if internals.is_saved_tensor(value) and (saved := internals.read_saved(value, "")).problem:
            stale.tensor = saved.tensor
    return stale


def _trace(scene: Scene, stale: Stale) -> None:
    """Find the stale tensor's storage in the recording, and the write that made it stale."""
    if stale.tensor is not None and internals.storage_of(stale.tensor) is not None:
        stale.memory, stale.layout = scene.memory(stale.tensor), Layout.of(stale.tensor)
    if scene.recorder is None or (versions := stale.problem.versions) is None:
        return
    since = stale.saved.clock if stale.saved else -1
    if stale.tensor is None and stale.saved is not None:
        stale.memory, stale.layout = _operand_at(scene, stale.saved, versions, stale.problem.shape)
    if stale.memory is not None:
        stale.write = stale.memory.first_write_from(versions[0], since)


def _operand_at(scene: Scene, saved: Moment, versions: tuple[int, int], shape: Any) -> Any:
    """The one storage whose history fits the message, for a node that hides what it saved."""
    assert scene.recorder is not None

    def fits(memory: Memory) -> bool:
        counted = [write.after for write in memory.writes if not write.target.own_counter]
        return counted[-1:] == [versions[1]] and bool(
            memory.first_write_from(versions[0], saved.clock)
        )

    operands = [(memory, layout) for memory, _, layout in saved.operands if fits(memory)]
    if not saved.operands:
        everything = list(scene.recorder.ledger.memories.values())
        operands = [(m, m.writes[-1].target.lineage()[0].layout) for m in everything if fits(m)]
    # An op may save an operand transposed, as `linear` does its weight.
    alike = [pair for pair in operands if sorted(pair[1].shape) == sorted(shape or ())]
    operands = alike or (operands if saved.operands else [])
    writers = {memory.first_write_from(versions[0], saved.clock) for memory, _ in operands}
    agreed = len(writers) == 1 or (
        alike and len({write and write.moment for write in writers}) == 1
    )
    return operands[0] if agreed else (None, None)


def _name(scene: Scene, stale: Stale) -> str | None:
    name = scene.name(stale.memory if stale.tensor is None else stale.tensor)
    if name is None and stale.slot == "result":
        name = scene.result_text(scene.site(stale.saved))
    return name or scene.target_text(scene.site(stale.write.moment if stale.write else None))


def _facts(scene: Scene, stale: Stale) -> TensorFacts:
    versions = stale.problem.versions
    if scene.message and scene.first_message and versions == scene.message.versions:
        versions = scene.first_message.versions
    saved, found = versions or (None, None)
    facts = facts_of(_name(scene, stale), stale.memory if stale.tensor is None else stale.tensor)
    shape = facts.shape if stale.problem.shape is None else stale.problem.shape
    views = overwrite.view_ops(scene, stale.tensor, stale.node)
    return dataclasses.replace(facts, shape=shape, version=found, saved_version=saved, views=views)


def _after_a_backward(stale: Stale) -> bool:
    return bool(stale.write and stale.saved and stale.write.moment.passes > stale.saved.passes)


def _situation(scene: Scene, group: list[Stale], origin: Site | None, carriers: Any) -> str:
    stale, write = group[0], group[0].write
    names = scene.names.on_storage(id(stale.memory and stale.memory.storage()))
    learns = any(isinstance(name.value, torch.nn.Parameter) for name in names)
    if write and _after_a_backward(stale) and (write.moment.op == "step" or learns):
        if carriers:
            return "carried-state"
        outside = loops.built_outside_loop(scene, origin, scene.failure)
        repeated = not loops.built_outside_loop(scene, scene.site(write.moment), scene.failure)
        return "graph-outside-loop" if outside and repeated else "step-between"
    if write is not None:
        if write.moment.op in METADATA_WRITES:
            return "metadata"
        if any(code.co_name == "backward" for code, *_ in write.moment.stack[:1]):
            return "in-backward"
        if all(overwrite.disjoint(one.layout, one.write or write) for one in group):
            return "disjoint"
        ops = [birth.moment.op for birth in write.target.lineage() if birth.moment]
        if "detach" in ops and stale.slot == "result":
            return "alias"
        if learns:
            return "step-between"
    return "result" if stale.slot == "result" else "input"


def _finding(scene: Scene, group: list[Stale]) -> Finding:
    stale = group[0]
    facts, *rest = (_facts(scene, one) for one in group)
    others = {(other.name, other.shape): other for other in reversed(rest)}
    others.pop((facts.name, facts.shape), None)
    tensors = (facts, *reversed(others.values()))
    origin, culprit = (
        scene.site(stale.saved),
        scene.site(stale.write.moment if stale.write else None),
    )
    op = overwrite.saver(stale.saved, stale.node)
    in_loop = loops.loops_around(scene, origin)
    is_inside = in_loop and not loops.built_outside_loop(scene, origin, scene.failure)
    carried = is_inside and _after_a_backward(stale)
    carriers = loops.carriers(scene, stale.node, origin, None) if carried else ()
    situation = _situation(scene, group, origin, carriers)
    subject = quoted(facts.name, f"the {list(facts.shape)} tensor that {op} saved")
    words = {
        "name": quoted(facts.name, "the tensor"),
        "op": f"`{op}`",
        "write": stale.write and stale.write.moment.op,
        "carriers": loops.listed(carriers),
    }
    why, advice = (text.format(**words) for text in _EXPLANATIONS[situation])

    story = Story(scene)
    ops = len(graphs.path_to_root(scene.graph, stale.node)) - 1
    event = overwrite.Overwrite(facts, stale.memory, stale.layout, stale.saved, stale.write, op)
    saved_label = overwrite.tell(story, event, scene.failure, ops)
    return story.finish(
        KIND,
        f"{subject} was overwritten before backward could use it",
        culprit=culprit,
        origin=origin,
        situation=situation,
        why=why,
        advice=advice,
        unknown="" if culprit and origin else _unknown(scene, culprit),
        notes=[overwrite.also_affected(tensors), _optimizer_note(scene, stale, culprit)],
        tensors=tensors,
        carriers=carriers,
        backward=pictures.backward_graph(scene, stale.node, "saved", saved_label),
        memory=overwrite.memory_map(event),
    )


def _unknown(scene: Scene, culprit: Site | None) -> str:
    if culprit:
        return "The line that saved it ran before the recording."
    if scene.recorder:
        return "The write was not seen: it came earlier, or from compiled code or another thread."
    return "The line that wrote it is not known yet."


def _optimizer_note(scene: Scene, stale: Stale, culprit: Site | None) -> str:
    if culprit is not None or stale.tensor is None:
        return ""
    for name in scene.names.on_storage(id(internals.storage_of(stale.tensor))):
        owner, found, _ = name.path.partition(".param_groups[")
        if found:
            return f"`{owner}.step()` is one thing that writes to it."
    return ""
