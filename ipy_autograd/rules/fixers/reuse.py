"""Fixes for a graph that outlives its backward pass: detach what carries it, or build it again."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...fixes.edits.editing import Candidate, Document, Documents, Fixer, cst, expression
from ...objects import has_history, last_attribute
from ...report import Finding, Frame
from ..analysis import loops
from .order import bare, binds, common_block, forward_into_loop, in_block, together, without_retain

_CONSTANT = "it becomes a constant, and what made it no longer learns from this loss"


def detach_carried_state(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    needed = finding.site("needed")
    if not finding.carriers or needed is None:
        return
    for frame in reversed([frame for frame in needed.frames if not frame.library]):
        document, node = documents.open(frame)
        if document is None:
            continue
        backward = document.statement(node)
        action, codes, maths = _release_lines(finding.carriers, documents)
        lines = [document.parse(code) for code in codes]
        freed = finding.site("freed")
        if freed and freed.frames[-1].place != needed.frames[-1].place:
            shared, statements = together(documents, freed, needed)
            if shared and shared is document:
                yield document.candidate(
                    action, {statements[0]: [statements[0], *lines]}, maths=maths, live=codes
                )
        for loop in (
            n for n in document.ancestors(backward) if isinstance(n, (cst.For, cst.While))
        ):
            changes = without_retain(document, backward)
            changes[_block_of_update(document, backward, loop)] = lambda body, lines=lines: (
                body.with_changes(body=[*body.body, *lines])
            )
            yield document.candidate(
                f"{action} after each update", changes, maths=maths, live=codes
            )
        if not any(_in_loop(outer, documents) for outer in needed.frames if not outer.library):
            changes = {backward: [backward, *lines]}
            yield document.candidate(
                f"{action} after backward", changes, needs_trial=True, maths=maths, live=codes
            )


def _block_of_update(
    document: Document, backward: cst.CSTNode, loop: cst.For | cst.While
) -> cst.CSTNode:
    """The loop's body, or the branch in it that only some iterations take."""
    branch: Any = document.enclosing(backward, (cst.If, cst.Else, cst.For, cst.While))
    is_branch = isinstance(branch, (cst.If, cst.Else))
    if is_branch and document.enclosing(branch, (cst.For, cst.While)) is loop:
        return branch.body if isinstance(branch.body, cst.IndentedBlock) else loop.body
    return loop.body


def _in_loop(frame: Frame, documents: Documents) -> bool:
    """Whether a `for` or `while` statement repeats the line, and not a comprehension or a trainer."""
    document, node = documents.open(frame)
    return document is not None and document.enclosing(node, (cst.For, cst.While)) is not None


def _release_lines(
    carriers: tuple[str, ...], documents: Documents
) -> tuple[str, tuple[str, ...], str]:
    """What to call the repair, its lines, and how it changes the maths.

    A list that grows is emptied, with its owner's other such lists: detached, its old items would
    stay in the loss.
    """
    names = [carrier.removesuffix("[:]") for carrier in carriers]
    text = "\n".join(unit.text for unit in documents.cells)
    grown = dict.fromkeys(re.findall(r"([\w.]+)\.append\(", text))
    tails = {name.rpartition(".")[2] for name in grown}
    if not all(
        c.endswith("[:]") and n.rpartition(".")[2] in tails
        for c, n in zip(carriers, names, strict=True)
    ):
        listed = " and ".join(f"`{name}`" for name in names)
        return (
            f"detach {listed}",
            tuple(map(_detaching, carriers)),
            "gradients stop at the previous update",
        )
    owners = {name.rpartition(".")[0] for name in names} - {""}
    names += [name for name in grown if name.rpartition(".")[0] in owners and name not in names]
    listed = " and ".join(f"`{name}`" for name in names)
    return f"empty {listed}", tuple(f"{name}.clear()" for name in names), "old items leave the loss"


def _detaching(carrier: str) -> str:
    """A carrier that ends in "[:]" is a tuple or a list of tensors."""
    name = carrier.removesuffix("[:]")
    if name == carrier:
        return f"{name} = {name}.detach()"
    return f"{name} = type({name})(part.detach() for part in {name})"


def store_it_detached(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """For a running value that a line computes from its own earlier value, as in a model's file."""
    site = finding.site("carried") or finding.origin
    document, node = documents.open_user_line(site)
    if document is None or site is None or site.user_frame.function == "<module>":
        return
    line = document.statement(node)
    assignment = line.body[0] if isinstance(line, cst.SimpleStatementLine) else None
    if not isinstance(assignment, cst.Assign) or isinstance(assignment.targets[0].target, cst.Name):
        return
    target = document.code(assignment.targets[0].target)
    if target.partition("[")[0] in document.code(assignment.value):
        held = (n for n in documents.live.of_type(torch.Tensor) if has_history(n.value))
        kept = (n.path for n in held if last_attribute(n.path) == last_attribute(target))
        yield document.candidate(
            f"store `{target}` detached",
            document.call_on(assignment.value, "detach()"),
            maths=f"no gradient flows through `{target}`",
            live=tuple(map(_detaching, kept)),
            covers=False,
        )


def detach_before_the_loop(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    needed = finding.site("needed")
    plain = tuple(map(_detaching, finding.carriers))
    leaves = tuple(f"{line}.requires_grad_()" if "for part" not in line else line for line in plain)
    for frame in reversed(
        [f for f in (needed.frames if needed and plain else ()) if not f.library]
    ):
        document, node = documents.open(frame)
        around = document.ancestors(node) if document else ()
        for loop in (outer for outer in around if isinstance(outer, (cst.For, cst.While))):
            if binds(document, loop) & {
                carrier.removesuffix("[:]") for carrier in finding.carriers
            }:
                break
            for lines, how in (
                (plain, "detach {} before the loop"),
                (leaves, "make {} a leaf before the loop"),
            ):
                changes = without_retain(document, document.statement(node))
                changes[loop] = lambda new, lines=lines, parse=document.parse: [
                    *map(parse, lines),
                    new,
                ]
                title = how.format(loops.listed(finding.carriers))
                yield document.candidate(
                    title, changes, maths=_CONSTANT, needs_trial=lines is leaves
                )
            if not any(
                True
                for outer in document.ancestors(loop)
                if isinstance(outer, (cst.For, cst.While))
            ):
                return


def detach_where_it_is_made(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """For a constant that a cell computed once, with its graph."""
    for name in filter(str.isidentifier, finding.carriers):
        for document in documents.mentioning(name):
            lines = (s for s in document.module.body if isinstance(s, cst.SimpleStatementLine))
            assignments = (one for s in lines for one in s.body if isinstance(one, cst.Assign))
            for one in (a for a in assignments if document.code(a.targets[0].target) == name):
                changes, live = document.call_on(one.value, "detach()"), (_detaching(name),)
                title = f"detach `{name}` where it is made"
                yield document.candidate(title, changes, maths=_CONSTANT, live=live)
                return


def detach_for_the_first_loss(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, statements = together(documents, finding.culprit, finding.site("needed"))
    if document is None:
        return
    block = common_block(document, statements)
    changes: dict[object, object] = {}
    for name in finding.carriers:
        uses = []
        for statement in block.body[
            : block.body.index(in_block(document, statements[0], block)) + 1
        ]:
            found = document.nodes((cst.Name, cst.Attribute), statement)
            uses += [node for node in found if document.code(node) == name]
            uses = [] if name in binds(document, statement) else uses
        arguments = [node for node in uses if isinstance(document.parent(node), cst.Arg)]
        changes |= {node: expression(f"{name}.detach()") for node in arguments}
    if changes:
        names = loops.listed(finding.carriers)
        maths = f"the first loss sends no gradient to what made {names}"
        yield document.candidate(f"detach {names} in the first loss", changes, maths=maths)


def compute_it_again(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """After the update, before the first statement that reads it."""
    document, statements = together(documents, finding.culprit, finding.site("needed"))
    if document is None:
        return
    block = common_block(document, statements)
    first, second = (block.body.index(in_block(document, s, block)) for s in statements)
    names = set(finding.carriers)
    makers = [s for s in block.body[:first] if binds(document, s) & names]
    readers = (
        statement
        for statement in block.body[first + 1 : second + 1]
        if names & {node.value for node in document.nodes(cst.Name, statement)}
    )
    if makers and (reader := next(readers, None)):
        again: list[cst.CSTNode] = [
            document.parse(document.code(s).replace(".detach()", "")) for s in bare(makers)
        ]
        for maker in (m for m in makers if ".detach()" not in document.code(m)):
            again = [
                *bare(_feeding(document, block.body[: block.body.index(maker)], maker)),
                *again,
            ]
        title = f"compute {loops.listed(finding.carriers)} again after the update"
        yield document.candidate(
            title, {reader: [*again, reader]}, maths="it sees the updated weights"
        )


def _feeding(
    document: Document, earlier: Sequence[cst.CSTNode], statement: cst.CSTNode
) -> list[cst.CSTNode]:
    """The calls whose results go straight into a statement, as `fake = generator(z)` does."""
    names = {node.value for node in document.nodes(cst.Name, statement)}
    modules = [
        s for s in earlier if isinstance(s, cst.SimpleStatementLine) and binds(document, s) & names
    ]
    return [s for s in modules if any(map(document.is_model_call, document.nodes(cst.Call, s)))]


def stop_caching(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """For a tensor that a module computes once from its parameters, and keeps."""
    document, node = documents.open_site(finding.origin)
    line = document.statement(node) if document else None
    assignment = line.body[0] if isinstance(line, cst.SimpleStatementLine) else None
    method = document.enclosing(node, cst.FunctionDef) if document else None
    if method is None or line is None:
        return
    maths = "it follows the weights as they learn"
    if guard := document.enclosing(node, cst.If):
        if guard.orelse is None and "self" in document.code(guard.test):
            changes = {guard: list(guard.body.body)}
            yield document.candidate("compute it at every call", changes, maths=maths)
    elif isinstance(assignment, cst.Assign) and method.name.value == "__init__":
        target = assignment.targets[0].target
        owner = next(n for n in document.ancestors(method) if isinstance(n, cst.ClassDef))
        uses = [
            n
            for n in document.nodes(cst.Attribute, owner)
            if n.deep_equals(target) and n is not target
        ]
        inlined: dict[cst.CSTNode, object] = dict.fromkeys(
            uses, expression(document.operand(assignment.value))
        )
        inlined[line] = cst.RemovalSentinel.REMOVE
        title = f"compute `{document.code(target)}` where it is used"
        yield document.candidate(title, inlined, maths=maths, needs_trial=True)


BY_SITUATION: dict[str, tuple[Fixer, ...]] = {
    "graph-outside-loop": (stop_caching, forward_into_loop),
    "old-constant": (detach_before_the_loop, detach_where_it_is_made, forward_into_loop),
    "computed-once": (stop_caching, forward_into_loop, store_it_detached),
    "carried-state": (detach_carried_state, store_it_detached),
    "": (store_it_detached,),
    "shared-output": (detach_for_the_first_loss,),
    "reused-after-step": (compute_it_again,),
}
"""Such a graph is the fault itself. Copies, or `retain_graph`, would only keep it going."""
