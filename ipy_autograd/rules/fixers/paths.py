"""Fixes that mend a path that an op or a grad mode has cut."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, cast

import torch

from ...code import syntax
from ...code.index import scope_at
from ...code.slicing import forward_slice
from ...fixes.edits.editing import (
    Candidate,
    Document,
    Documents,
    cst,
    expression,
    keyword,
    may_be_tensor,
    method_name,
    with_keyword,
    without_argument,
    wrapped,
)
from ...libraries import huggingface
from ...report import Finding, Site
from ...torchapi import ops

_FLOWS = "gradients now flow through it"
_UPDATING = {"backward", "step", "zero_grad", "update"}


def keep_the_path(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    name = method_name(node)
    if isinstance(node, cst.Attribute) and node.attr.value == "data":
        yield document.candidate(
            "drop `.data`", _replacing(document, node, node.value), maths=_FLOWS
        )
    if not isinstance(node, cst.Call):
        return
    if finding.situation == "sample" and name == "sample":
        new = node.func.with_changes(attr=cst.Name("rsample"))
        yield document.candidate("draw with `rsample`", {node.func: new}, maths=_FLOWS)
    elif finding.situation == "normal" and len(node.args) == 2:
        mean, std = (document.operand(argument.value) for argument in node.args)
        like = f"{document.torch}.randn_like"
        for shaped in dict.fromkeys((mean, std)):
            draw = expression(f"({mean} + {std} * {like}({shaped}))")
            title = f"draw the noise apart, in the shape of `{shaped}`"
            yield document.candidate(title, {node: draw}, maths=_FLOWS, needs_trial=shaped != mean)
    elif finding.situation == "rounded" and (subject := document.subject(node)):
        x = document.operand(subject)
        through = expression(f"({x} + ({document.code(node)} - {x}).detach())")
        yield document.candidate(
            "pass the gradient straight through", {node: through}, maths=_FLOWS
        )
    elif finding.situation == "sparse" and isinstance(node.func, cst.Attribute):
        values = expression(f"{document.operand(node.func.value)}.coalesce().values()")
        yield document.candidate("use `values()`", {node: values}, maths=_FLOWS)
    elif finding.situation == "gathered" and name == "all_gather" and len(node.args) == 2:
        slots, own = (document.code(argument.value) for argument in node.args)
        line = f"{slots}[{document.name_of('torch.distributed')}.get_rank()] = {own}"
        yield document.candidate(
            "put this rank's own tensor back into its slot",
            document.insert_after(node, line),
            maths="each rank's loss now sends gradients to that rank's own part",
        )
    elif name == "grad" and finding.situation != "constant-gradient":
        yield creating_graph(document, node)
    elif name in ("tensor", "Tensor", "FloatTensor", "as_tensor") and node.args:
        if may_be_tensor(source := node.args[0].value) and document.is_tensor(source):
            yield document.candidate(
                f"drop `{name}`", _replacing(document, node, source), maths=_FLOWS
            )
        title = f"use `torch.stack` instead of `{document.code(node.func)}`"
        yield document.candidate(
            title, {node: expression(_stacked(document, node.args[0].value))}, maths=_FLOWS
        )
        if may_be_tensor(source):
            copy = expression(f"{document.operand(source)}.clone()")
            yield document.candidate("copy it with `clone`", {node: copy}, maths=_FLOWS)
    elif document.code(node.func) == f"math.{name}" and hasattr(torch, name):
        twin = f"{document.torch}.{name}"
        yield document.candidate(f"use `{twin}`", document.replace(node.func, twin), maths=_FLOWS)
    elif finding.situation == "exported":
        yield from _stay_in_torch(document, node)
    elif name in ("item", "detach", "float", "clone") or finding.situation == "copy":
        first = next((argument.value for argument in node.args), None)
        kept = node.func.value if isinstance(node.func, cst.Attribute) else first
        if kept is not None:
            yield document.candidate(
                f"drop `{name}`", _replacing(document, node, kept), maths=_FLOWS
            )


def creating_graph(document: Document, grad: cst.Call) -> Candidate:
    changes = {call: _with_graph(call) for call in _derivatives_from(document, grad)}
    return document.candidate("pass `create_graph=True`", changes, maths=_FLOWS)


def _derivatives_from(document: Document, first: cst.Call) -> list[cst.Call]:
    """A call of `autograd.grad`, and the later ones on its result whose own result is differentiated.

    If the last of these kept no graph, its term of the loss would train nothing.
    """
    statement = document.statement(first)
    block = list(document.parent(statement).body)
    later, found = block[block.index(statement) + 1 :], [first]
    for other in forward_slice(later, document.effects(statement).binds, document.effects):
        users = forward_slice(
            later[later.index(other) + 1 :], document.effects(other).binds, document.effects
        )
        made = {name for user in (other, *users) for name in document.effects(user).binds}
        effects = map(document.effects, later[later.index(other) + 1 :])
        if any(e.calls & {"backward", "grad"} and e.reads & made for e in effects) or (
            isinstance(later[-1], cst.SimpleStatementLine)
            and isinstance(later[-1].body[0], cst.Return)
        ):
            found += [c for c in document.nodes(cst.Call, other) if method_name(c) == "grad"]
    return found


def _with_graph(call: cst.Call) -> cst.Call:
    retain = keyword(call, "retain_graph")
    return with_keyword(without_argument(call, retain) if retain else call, "create_graph", "True")


def _stay_in_torch(document: Document, node: cst.Call) -> Iterator[Candidate]:
    """For a trip to numpy and back that computes nothing on the way."""
    outermost = node
    source: cst.BaseExpression = node
    for outer in document.ancestors(node):
        if isinstance(outer, cst.Call) and method_name(outer) in ops.CONVERSIONS:
            outermost = outer
        elif not isinstance(outer, (cst.Attribute, cst.Arg)):
            break
    while method_name(source) in ops.CONVERSIONS and (inner := document.subject(source)):
        source = inner
    if re.search("from_numpy|tensor", document.code(outermost)):
        changes = _replacing(document, outermost, source)
        yield document.candidate("drop the trip through numpy", changes, maths=_FLOWS)


def _stacked(document: Document, values: cst.BaseExpression) -> str:
    """Rows of a matrix are stacked one by one."""
    rows = [element.value for element in getattr(values, "elements", ())]
    is_matrix = rows and all(isinstance(row, (cst.List, cst.Tuple)) for row in rows)
    code = f"[{', '.join(_stacked(document, row) for row in rows)}]" if is_matrix else None
    return f"{document.torch}.stack({code or document.code(values)})"


def _replacing(
    document: Document, node: cst.CSTNode, kept: cst.BaseExpression
) -> dict[cst.CSTNode, object]:
    """Replace a call by its subject. If that leaves `x = x`, remove the line."""
    assignment = document.parent(node)
    if isinstance(assignment, cst.Assign) and assignment.targets[0].target.deep_equals(kept):
        return document.remove(assignment)
    return {node: kept}


def switches(site: Site | None, documents: Documents) -> Iterator[tuple[Document, Any, Any]]:
    """The `with` statements and decorators that turn grad mode off around a site, and their calls."""
    for frame in reversed(site.frames if site else ()):
        if frame.library:
            continue
        document, node = documents.open(frame)
        if document:
            for outer in (node, *document.ancestors(node)):
                if isinstance(outer, cst.With):
                    calls = [(outer, item.item) for item in outer.items]
                else:
                    calls = [(d, d.decorator) for d in getattr(outer, "decorators", ())]
                for holder, call in calls:
                    if any(name in document.code(call) for name in ops.GRAD_MODE_SWITCHES):
                        yield document, holder, call


def _updates_with_grad_mode_off(finding: Finding, documents: Documents) -> bool:
    """Whether the block that has grad mode off also holds the backward pass and an optimizer's step.

    Such a block is evaluation code. With gradients on, it would train on held-out data.
    """
    needed = finding.site("needed")
    switch = [holder for _, holder, _ in switches(finding.culprit, documents)][:1]
    if not needed or not any(holder in switch for _, holder, _ in switches(needed, documents)):
        return False
    frames = [frame for frame in needed.frames if not frame.library]
    depth = sum(not frame.library for frame in cast(Site, finding.culprit).frames)
    scopes = (scope_at(documents.sources.unit_of(f), f.line) for f in frames[depth - 1 :])
    return any(syntax.callee(node) == "step" for scope in scopes for node in scope.nodes)


def _update_only_when_training(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_user_line(finding.site("needed"))
    if document is None or document.enclosing(node, cst.FunctionDef) is None:
        return
    block = document.parent(document.statement(node)).body
    updates = [s for s in block if document.effects(s).calls & _UPDATING]
    if not updates:
        return
    updates = list(block[block.index(updates[0]) : block.index(updates[-1]) + 1])
    if not any(document.effects(statement).binds for statement in updates):
        guard = document.parse(f"if {document.torch}.is_grad_enabled():\n    pass\n")
        guard = guard.with_changes(body=cst.IndentedBlock(updates))
        changes = dict.fromkeys(updates, cst.RemovalSentinel.REMOVE) | {updates[0]: guard}
        maths = "evaluation no longer tries to update the weights"
        yield document.candidate(
            "update the weights only while grad mode is on", changes, maths=maths
        )


def grad_mode_on(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.situation not in ("mode", "inference") or finding.culprit is None:
        return
    document, node = documents.open(finding.culprit.frames[-1])
    if document is None:
        return
    maths = "a graph is now built"
    if _updates_with_grad_mode_off(finding, documents):
        yield from _update_only_when_training(finding, documents)
        return
    for _, holder, _ in list(switches(finding.culprit, documents))[:1]:
        if isinstance(holder, cst.Decorator):
            yield document.candidate("remove the decorator", document.remove(holder), maths=maths)
        elif len(holder.items) == 1 and isinstance(holder.body, cst.IndentedBlock):
            first, *rest = holder.body.body
            lines = [*holder.leading_lines, *getattr(first, "leading_lines", ())]
            changes = {holder: [first.with_changes(leading_lines=lines), *rest]}
            yield document.candidate("run this block with grad mode on", changes, maths=maths)
    statement = document.statement(node)
    if method_name(node) == "set_grad_enabled" and isinstance(document.parent(node), cst.Expr):
        block = document.parent(statement)
        index = block.body.index(statement)
        if after := list(block.body[index + 1 :]):
            scoped = wrapped(document, statement, f"{document.torch}.no_grad()")
            scoped = scoped.with_changes(body=cst.IndentedBlock(after))
            changes = {block: block.with_changes(body=[*block.body[:index], scoped])}
            live = (f"{document.torch}.set_grad_enabled(True)",)
            yield document.candidate(
                "turn grad mode off only for this block", changes, maths=maths, live=live
            )


def checkpoint_without_reentry(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """In the user's own call of `checkpoint`, or where they turn on a library's checkpointing."""
    if finding.situation not in ("checkpoint", "reentrant") or finding.culprit is None:
        return
    title = "pass `use_reentrant=False`"
    maths = _FLOWS if finding.situation == "checkpoint" and finding.kind != "ddp-reduction" else ""
    name, value = huggingface.WITHOUT_REENTRY
    for document in documents.mentioning("gradient_checkpointing", finding.culprit.frames):
        for call in filter(_enables_checkpointing, document.nodes(cst.Call)):
            model = (
                document.subject(call) if method_name(call) == huggingface.CHECKPOINTING else None
            )
            live = (
                (f"{document.code(model)}.{huggingface.CHECKPOINTING}({name}={value})",)
                if model
                else ()
            )
            changes = {
                call: with_keyword(call.with_changes(args=()) if model else call, name, value)
            }
            yield document.candidate(title, changes, maths=maths, live=live)
    document, node = documents.open_site(finding.culprit)
    if method_name(node).startswith("checkpoint"):
        yield document.candidate(
            title, document.set_keyword(node, "use_reentrant", "False"), maths=maths
        )


def _enables_checkpointing(call: cst.Call) -> bool:
    return method_name(call) == huggingface.CHECKPOINTING or bool(
        keyword(call, "gradient_checkpointing")
    )


def without_inference_mode(site: Site, documents: Documents, **more: Any) -> Iterator[Candidate]:
    """For each Lightning `Trainer` that the user builds."""
    for document in documents.mentioning("Trainer(", site.frames):
        for call in (c for c in document.nodes(cst.Call) if method_name(c) == "Trainer"):
            changes = document.set_keyword(call, "inference_mode", "False")
            yield document.candidate("give the Trainer `inference_mode=False`", changes, **more)


def ask_the_library(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """The keyword with which a library leaves the graph alone."""
    if finding.situation == "adapter" and finding.culprit:
        document, node = documents.open(finding.culprit.user_frame)
        if isinstance(node, cst.Call):
            changes = document.set_keyword(node, "is_trainable", "True")
            models = document.effects(document.statement(node)).binds
            live = tuple(f"{model}.set_adapter({model}.active_adapter)" for model in models)
            yield document.candidate(
                "load the adapter trainable", changes, maths="the adapter learns", live=live
            )
    elif finding.situation == "lightning" and finding.culprit:
        yield from without_inference_mode(finding.culprit, documents, maths="a graph is now built")


def require_grad_first(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """For an input that never required grad, set the flag right after the line that makes it."""
    if finding.situation != "never-required" or not finding.facts.names:
        return
    document, node = documents.open_user_line(finding.culprit)
    name = finding.facts.names[0]
    if document and name in document.effects(statement := document.statement(node)).binds:
        line, maths = f"{name}.requires_grad_()", f"`{name}` now has a gradient"
        if isinstance(statement, cst.For):
            changes = document.insert_before(statement.body.body[0], line)
        else:
            changes = document.insert_after(node, line)
        yield document.candidate(
            f"make `{name}` require grad", changes, maths=maths, live=(line,), covers=False
        )


def zero_from_an_output(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """For a constant loss, each argument of its function that may be the model's output."""
    document, node = documents.open_site(finding.culprit)
    if finding.situation == "constant" and (
        function := document and document.enclosing(node, cst.FunctionDef)
    ):
        for name in [p.name.value for p in function.params.params if p.name.value != "self"][:3]:
            changes = document.replace(node, f"({document.code(node)} + {name}.sum() * 0)")
            maths = "such a batch gives gradients of zero, and the optimizer still steps"
            yield document.candidate(
                f"derive it from `{name}`", changes, maths=maths, needs_trial=True
            )


FIXERS = (
    keep_the_path,
    grad_mode_on,
    checkpoint_without_reentry,
    ask_the_library,
    require_grad_first,
    zero_from_an_output,
)
