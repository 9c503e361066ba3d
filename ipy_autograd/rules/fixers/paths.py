"""Fixes that mend a path that an op or a grad mode has cut."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ...fixes.editing import (
    Candidate,
    Document,
    Documents,
    cst,
    expression,
    keyword,
    method_name,
    with_keyword,
    without_argument,
    wrapped,
)
from ...report import Finding, Site

_FLOWS = "gradients now flow through it"


def keep_the_path(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    name = method_name(node)
    if isinstance(node, cst.Attribute) and node.attr.value == "data":
        yield document.candidate("drop `.data`", {node: node.value}, maths=_FLOWS)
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
            yield document.candidate(title, {node: draw}, maths=_FLOWS, guess=shaped != mean)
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
    elif name == "grad":
        retain = keyword(node, "retain_graph")
        call = with_keyword(
            without_argument(node, retain) if retain else node, "create_graph", "True"
        )
        yield document.candidate("pass `create_graph=True`", {node: call}, maths=_FLOWS)
    elif name in ("tensor", "Tensor", "FloatTensor", "as_tensor") and node.args:
        title = f"use `torch.stack` instead of `{document.code(node.func)}`"
        yield document.candidate(
            title, {node: expression(_stacked(document, node.args[0].value))}, maths=_FLOWS
        )
        copy = expression(f"{document.operand(node.args[0].value)}.clone()")
        yield document.candidate("copy it with `clone`", {node: copy}, maths=_FLOWS)
    elif finding.situation == "checkpoint":
        changes = document.set_keyword(node, "use_reentrant", "False")
        yield document.candidate("pass `use_reentrant=False`", changes, maths=_FLOWS)
    elif document.code(node.func) == f"math.{name}" and hasattr(torch, name):
        twin = f"{document.torch}.{name}"
        yield document.candidate(f"use `{twin}`", document.replace(node.func, twin), maths=_FLOWS)
    elif finding.situation == "exported":
        return
    elif name in ("item", "detach", "float", "clone") or finding.situation == "copy":
        first = next((argument.value for argument in node.args), None)
        kept = node.func.value if isinstance(node.func, cst.Attribute) else first
        if kept is not None:
            yield document.candidate(
                f"drop `{name}`", _replacing(document, node, kept), maths=_FLOWS
            )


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


_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")


def switches(site: Site | None, documents: Documents) -> Iterator[tuple[Document, Any, Any]]:
    """The `with` statements and decorators that turn grad mode off around a site, and their calls."""
    for frame in reversed(site.frames if site else ()):
        if frame.library:
            continue
        document, node = documents.open(frame)
        for outer in (node, *document.ancestors(node)) if document else ():
            if isinstance(outer, cst.With):
                calls = [(outer, item.item) for item in outer.items]
            else:
                calls = [(d, d.decorator) for d in getattr(outer, "decorators", ())]
            for holder, call in calls:
                if any(name in document.code(call) for name in _SWITCHES):
                    yield document, holder, call


def grad_mode_on(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.situation not in ("mode", "inference") or finding.culprit is None:
        return
    document, node = documents.open(finding.culprit.frames[-1])
    if document is None:
        return
    maths = "a graph is now built"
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


def ask_the_library(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """The keyword with which a library leaves the graph alone."""
    if finding.situation == "adapter" and finding.culprit:
        document, node = documents.open(finding.culprit.user_frame)
        if isinstance(node, cst.Call):
            changes = document.set_keyword(node, "is_trainable", "True")
            yield document.candidate(
                "load the adapter trainable", changes, maths="the adapter learns"
            )
    elif finding.situation == "lightning" and finding.culprit:
        for document in documents.mentioning("Trainer(", finding.culprit.frames):
            for call in (c for c in document.nodes(cst.Call) if method_name(c) == "Trainer"):
                changes = document.set_keyword(call, "inference_mode", "False")
                yield document.candidate(
                    "turn inference mode off", changes, maths="a graph is now built"
                )


def require_grad_first(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """For an input that never required grad, set the flag right after the line that makes it."""
    if finding.situation != "never-required" or not finding.facts.names:
        return
    document, node = documents.open_users(finding.culprit)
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
            yield document.candidate(f"derive it from `{name}`", changes, maths=maths, guess=True)


FIXERS = (keep_the_path, grad_mode_on, ask_the_library, require_grad_first, zero_from_an_output)
