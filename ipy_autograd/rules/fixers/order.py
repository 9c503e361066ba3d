"""Fixes to the order of things: when the forward runs, and when the step comes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ...code.slicing import backward_slice, forward_slice
from ...fixes.edits.editing import Candidate, Document, Documents, cst, keyword, without_argument
from ...report import Finding, Site


def _reads(document: Document, statement: cst.CSTNode) -> frozenset[str]:
    return document.effects(statement).reads


def binds(document: Document, statement: cst.CSTNode) -> frozenset[str]:
    return document.effects(statement).binds


def together(documents: Documents, *sites: Site | None) -> tuple[Document | None, list[Any]]:
    """The innermost function or cell that all the sites pass through, and their statements in it."""
    stacks = [site.frames for site in sites if site is not None]
    if len(stacks) < len(sites):
        return None, []
    for frames in reversed(list(zip(*stacks, strict=False))):
        is_shared = len({(*frame.place[:2], frame.function) for frame in frames}) == 1
        if is_shared and not frames[0].library and (document := documents.open(frames[0])[0]):
            statements = [document.statement_of(frame) for frame in frames]
            if all(statements) and len(set(statements)) > 1:
                return document, statements
    return None, []


def in_block(
    document: Document, statement: cst.CSTNode, block: cst.IndentedBlock | cst.Module
) -> Any:
    """The statement of `block` that holds this one."""
    return next((n for n in (statement, *document.ancestors(statement)) if n in block.body), None)


def common_block(
    document: Document, statements: list[cst.CSTNode]
) -> cst.IndentedBlock | cst.Module:
    blocks = (
        n
        for n in document.ancestors(statements[0])
        if isinstance(n, (cst.IndentedBlock, cst.Module))
    )
    return next(b for b in blocks if all(in_block(document, s, b) for s in statements))


def _dependents(
    document: Document, first: cst.CSTNode, later: Sequence[cst.CSTNode]
) -> list[cst.CSTNode]:
    """`first`, and those of the later statements that assign something computed from it."""
    simple = [statement for statement in later if isinstance(statement, cst.SimpleStatementLine)]
    return [first, *forward_slice(simple, binds(document, first), document.effects)]


def without_retain(document: Document, statement: cst.CSTNode) -> dict[cst.CSTNode, object]:
    flags = {call: keyword(call, "retain_graph") for call in document.nodes(cst.Call, statement)}
    return {call: without_argument(call, flag) for call, flag in flags.items() if flag}


def _placed(
    document: Document, moved: list[cst.CSTNode], staying: Sequence[cst.CSTNode]
) -> dict[cst.CSTNode, object]:
    """Remove the moved statements, unless something that stays needs them."""
    made = {name for statement in moved for name in binds(document, statement)}
    needed = any(
        made & _reads(document, statement) for statement in staying if statement not in moved
    )
    return {} if needed else dict.fromkeys(moved, cst.RemovalSentinel.REMOVE)


def bare(statements: Sequence[cst.CSTNode]) -> list[cst.CSTNode]:
    return [statement.with_changes(leading_lines=()) for statement in statements]


def _is_set_up(document: Document, statements: list[cst.CSTNode], documents: Documents) -> bool:
    """Whether they build a model or run only for their effect, as pruning does, and must not repeat."""
    bound = [binds(document, statement) for statement in statements]
    return not all(bound) or any(documents.live.is_trained(n) for names in bound for n in names)


def forward_into_loop(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, statements = together(documents, finding.origin, finding.site("needed"))
    if document is None:
        yield from _forward_from_cell(finding, documents)
        return
    forward, backward = statements
    loop = document.enclosing(backward, (cst.For, cst.While))
    if loop is None or loop in document.ancestors(forward):
        return
    block = common_block(document, [forward, loop])
    start, end = (block.body.index(in_block(document, s, block)) for s in (forward, loop))
    between = list(block.body[start + 1 : end])
    moved = _dependents(document, forward, between)
    if _is_set_up(document, moved, documents):
        return
    changes = without_retain(document, backward)
    changes |= _placed(document, moved, between) if forward in block.body else {}
    changes[loop.body] = lambda body: body.with_changes(body=[*bare(moved), *body.body])
    maths = "each step sees fresh weights"
    yield document.candidate("move the forward pass into the loop", changes, maths=maths)


def _forward_from_cell(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """The forward pass is in an earlier cell: repeat it in the failing one."""
    needed = finding.site("needed")
    if finding.origin is None or needed is None:
        return
    (source, node), (document, last) = (
        documents.open(finding.origin.frames[0]),
        documents.open(needed.frames[0]),
    )
    if source is None or document is None or source is document:
        return
    body = list(source.module.body)
    forward = in_block(source, source.statement(node), source.module)
    index = body.index(forward)
    moved = _dependents(source, forward, body[index + 1 :])
    for earlier in reversed(body[:index]):
        is_read = binds(source, earlier) & {name for s in moved for name in _reads(source, s)}
        if is_read and any(map(documents.live.holds_graph, is_read)):
            moved.insert(0, earlier)
    if _is_set_up(source, moved, documents):
        return
    backward = document.statement(last)
    loop = document.enclosing(backward, (cst.For, cst.While))
    first = (loop.body if loop else document.module).body[0]
    changes = without_retain(document, backward)
    changes[first] = lambda statement: [*bare(moved), statement]
    yield document.candidate(
        "run the forward pass again first", changes, maths="it sees today's weights"
    )


def write_after_backward(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, statements = together(documents, finding.culprit, finding.site("needed"))
    if document is None:
        return
    block = common_block(document, statements)
    write, backward = (in_block(document, statement, block) for statement in statements)
    if block.body.index(write) < block.body.index(backward) and not binds(document, write):
        changes = {write: cst.RemovalSentinel.REMOVE, backward: [backward, *bare([write])]}
        what = "step" if "step(" in document.code(write) else "write"
        maths = f"what lies between no longer sees the {what}"
        if what == "step":
            maths = "the step now also uses the gradients of the later backward"
        yield document.candidate(f"move the {what} after the backward pass", changes, maths=maths)


def forward_after_write(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.situation not in ("step-between", "fused", "data", "statistics"):
        return
    document, statements = together(
        documents, finding.origin, finding.culprit, finding.site("needed")
    )
    if document is None:
        return
    block = common_block(document, statements)
    forward, write, backward = (block.body.index(in_block(document, s, block)) for s in statements)
    if forward < write < backward:
        between = list(block.body[forward + 1 : write])
        moved, _ = backward_slice(
            _dependents(document, block.body[forward], between),
            {n for s in block.body[write + 1 : backward + 1] for n in _reads(document, s)},
            document.effects,
            lambda statement, needed: bool(binds(document, statement) & needed),
        )
        written = document.effects(block.body[write]).reads
        if any(binds(document, statement) & written for statement in moved):
            return  # the write needs what would now be computed after it
        changes = _placed(document, moved, between)
        changes[block.body[write]] = [block.body[write], *bare(moved)]
        maths = "that loss now sees the updated weights"
        yield document.candidate("run that forward pass after the update", changes, maths=maths)
