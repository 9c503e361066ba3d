"""Fixes under DistributedDataParallel. After its error the wrapper is stuck, so each wraps the model anew."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from torch.nn.parallel import DistributedDataParallel

from ...fixes.edits.editing import Candidate, Document, Documents, cst, expression, with_keyword
from ...report import Finding
from .paths import checkpoint_without_reentry, keep_the_path


def _constructors(finding: Finding, documents: Documents) -> Iterator[tuple[Document, cst.Call]]:
    frames = [frame for label in finding.labels for frame in label.site.frames]
    for document in documents.mentioning("(", frames):
        for call in document.nodes(cst.Call):
            if (
                call.args
                and documents.live.look_up(document.code(call.func)) is DistributedDataParallel
            ):
                yield document, call


def _wrapping_anew(document: Document, call: cst.Call, documents: Documents) -> tuple[str, ...]:
    """The old wrapper lives on in the traceback, and its hooks would raise again."""
    paths = [held.path for held in documents.live.of_type(DistributedDataParallel)]
    if len(paths) != 1:
        return ()
    module = call.args[0].with_changes(value=expression(f"{paths[0]}.module"))
    again = document.code(call.with_changes(args=[module, *call.args[1:]]))
    return f"{paths[0]}._remove_autograd_hooks()", f"{paths[0]} = {again}"


def find_unused_parameters(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.situation not in ("left-out", "never-used", "unused"):
        return
    for document, call in _constructors(finding, documents):
        new = with_keyword(call, "find_unused_parameters", "True")
        if live := _wrapping_anew(document, new, documents):
            maths = "a weight that gets no gradient in a step is left as it is"
            title = "build DDP with `find_unused_parameters=True`"
            yield document.candidate(title, {call: new}, maths=maths, live=live)
            return


def mend_the_model(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """The repairs that would suit the model without DDP."""
    lines = (_wrapping_anew(*found, documents) for found in _constructors(finding, documents))
    if live := next(lines, ()):
        for fixer in (checkpoint_without_reentry, keep_the_path):
            for one in fixer(finding, documents):
                yield dataclasses.replace(one, live=(*one.live, *live), needs_trial=True)


FIXERS = (mend_the_model, find_unused_parameters)
