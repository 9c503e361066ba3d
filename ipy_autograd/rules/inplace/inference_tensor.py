"""A tensor made in inference mode is saved for backward, or changed, outside it."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ...fixes.edits.editing import Candidate, Documents
from ...fixes.edits.live import as_code
from ...fixes.policy import FixPolicy
from ...fixes.trials.reference import Meaning
from ...libraries import pytorch_lightning
from ...needs import ReplayNeeds
from ...record.context import RunContext
from ...report import Finding
from .. import needs_for
from ..builder import Explanation, FindingBuilder, Missing, details_of, facts_of, quoted
from ..fixers import paths
from ..rule import Rule

_MAX_COPIED = 64
_USES = {
    "saved": "saved for backward",
    "written": "written outside it",
    "flagged": "made to require grad",
}


def explain(context: RunContext) -> list[Finding]:
    assert context.message is not None
    use = _USES[context.message.situation]
    suspects = [tensor for tensor in context.operands if tensor.is_inference()]
    tensor = suspects[0] if suspects else None
    needs = needs_for.fault_in(context, tensor)
    record = None if tensor is None else context.record(tensor)
    lineage = record.lineage() if record else []
    culprit = context.site(lineage[0].event if lineage else None)
    name = context.name(tensor) or context.result_text(culprit)
    if culprit is None and (context.recorder or tensor is None):  # it may show only through others
        others = (one.value for one in context.names.tensors if one.value.is_inference())
        needs |= needs_for.storages(context, *others) | ReplayNeeds(earlier=bool(context.recorder))

    advice = "Make it under `torch.no_grad()` instead, or clone it outside inference mode."
    if pytorch_lightning.has_called(culprit):
        advice += f" {pytorch_lightning.INFERENCE_MODE}"
    builder = FindingBuilder(context)
    text = "made here, in inference mode"
    named = builder.named(name, tensor)  # what was used may be a view of it
    details = details_of(tensor if named is None and len(lineage) < 2 else named)
    made = builder.event("made", name or "tensor", text, culprit, True, details=details)
    last = builder.views(made, lineage[1:])
    builder.link(last, builder.event("needed", use, f"{use} here", context.failure), broken=True)
    missing = Missing("The line that made it is not known.")
    return [
        builder.finish(
            Explanation(
                f"{quoted(name)} was made in inference mode, and cannot be {use}",
                "A tensor made in inference mode has no version counter, and never gets one.",
                advice,
            ),
            context.message.situation,
            missing,
            culprit=culprit,
            tensors=() if tensor is None else (facts_of(name, tensor),),
            needs=needs,
        )
    ]


def no_grad_for_inference_mode(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    site = finding.culprit
    named = {one.name for one in finding.tensors}
    tensors = documents.live.of_type(torch.Tensor)
    kept = (held for held in tensors if held.path != held.root or held.path in named)
    places = [held.path for held in kept if torch.Tensor.is_inference(held.value)]
    live = tuple(f"{place} = {place}.clone()" for place in places[:_MAX_COPIED] if as_code(place))
    for document, _, call in paths.switches(site, documents):
        if "inference_mode" in document.code(call):
            title = "use `torch.no_grad()` instead of inference mode"
            yield document.candidate(
                title,
                document.replace(call, f"{document.torch}.no_grad()"),
                live=live,
                covers=False,
            )
    if site and pytorch_lightning.has_called(site):
        yield from paths.without_inference_mode(site, documents, live=live, covers=False)


RULE = Rule(
    "inference-tensor",
    "Inference mode is faster than no_grad because its tensors have no version "
    "counter. Without one they can never be saved for backward or written outside that mode.",
    (
        ("saved", r"Inference tensors (?:cannot be saved|do not track version)"),
        ("written", r"Inplace update to inference tensor outside InferenceMode"),
        ("flagged", r"Setting requires_grad=True on inference tensor outside"),
    ),
    explain,
    fixing=FixPolicy((no_grad_for_inference_mode,), meaning=Meaning()),
)
