"""A saved tensor changed before backward read it, and no version check noticed."""

from __future__ import annotations

from collections.abc import Iterator

from ...fixes.edits.editing import Candidate, Documents, cst, method_name
from ...fixes.policy import FixPolicy
from ...fixes.trials.reference import Meaning
from ...needs import ReplayNeeds
from ...record.context import RunContext
from ...record.observers.saved_hooks import SavedHooksObserver
from ...record.observers.shared_memory import SharedMemoryObserver
from ...record.observers.silent_writes import SilentWrite, SilentWriteObserver
from ...report import Finding, TensorFacts
from .. import needs_for
from ..builder import Explanation, FindingBuilder, Missing, facts_of, op_words, quoted
from ..rule import Rule
from . import overwrite

_AFTER = "Move the write after the backward pass, or give the op a clone."
_DATA = (
    "A write through `.data` does not change the tensor's version counter, so torch cannot notice it.",
    _AFTER + " Under `torch.no_grad()` instead of `.data`, torch would have told you.",
)
_EXPLANATIONS = {
    "data": _DATA,
    "alias": _DATA,
    "assigned": _DATA,
    "fused": (
        "A fused optimizer updates its parameters without changing their version counters.",
        _AFTER,
    ),
    "statistics": (
        "A forward pass in training mode updates the running statistics, but not their version counters.",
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


def detect(context: RunContext) -> list[Finding]:
    groups: dict[object, list[SilentWrite]] = {}
    for incident in context.incidents(SilentWrite):
        site = context.site(incident.write.event)
        groups.setdefault(site and site.frames[-1].place, []).append(incident)
    return [_finding(context, group) for group in groups.values()]


def _facts(context: RunContext, incident: SilentWrite) -> TensorFacts:
    name = context.name(incident.memory.of_parameter(incident.write.layout))
    name = name or context.target_text(context.site(incident.write.event))
    layout = incident.layout
    return facts_of(name, incident.memory, shape=tuple(layout.shape), dtype=layout.dtype)


def _finding(context: RunContext, group: list[SilentWrite]) -> Finding:
    first = group[0]
    tensors = tuple(dict.fromkeys(_facts(context, incident) for incident in group))
    culprit, origin = context.site(first.write.event), context.site(first.saved)
    needs = ReplayNeeds()
    if origin is None:
        needs = ReplayNeeds(frozenset(filter(None, [first.sequence_nr])))
        needs |= needs_for.storages(context, first.memory)
    op = op_words(first.op)
    overwritten = overwrite.Overwrite(
        tensors[0], first.memory, first.layout, first.saved, first.write, op
    )
    builder = FindingBuilder(context)
    overwrite.tell(builder, overwritten, context.site(first.needed), 0)
    why, advice = _EXPLANATIONS[first.write.cause]
    missing = Missing(
        "The writing line is not known: the array is too large to compare at every line.",
        "The line that saved it ran before the recording.",
    )
    repeats = f"Seen {first.count} times." if first.count > 1 else ""
    return builder.finish(
        Explanation(
            f"{quoted(tensors[0].name)} changed before backward read it, so the gradient is wrong",
            why,
            advice,
        ),
        first.write.cause,
        missing,
        culprit=culprit,
        origin=origin,
        notes=[overwrite.also_affected(tensors), repeats],
        tensors=tensors,
        memory=overwrite.memory_map(overwritten),
        needs=needs,
    )


def copy_the_array(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.situation == "numpy":
        for document in documents.mentioning(
            "from_numpy", finding.culprit.frames if finding.culprit else ()
        ):
            for call in document.nodes(cst.Call):
                if method_name(call) == "from_numpy" and call.args:
                    array = call.args[0].value
                    changes = document.call_on(array, "copy()")
                    yield document.candidate(f"copy `{document.code(array)}` first", changes)


RULE = Rule(
    "silent-write",
    "Backward uses the tensors that the forward pass saved, and relies on version "
    "counters to notice changes. Some writes bypass the counter, and the gradient is then wrong.",
    detect=detect,
    observers=(SilentWriteObserver, SharedMemoryObserver, SavedHooksObserver),
    fixing=FixPolicy(overwrite.fixers(copy_the_array), meaning=Meaning()),
)
