"""Fixes that give one side its own tensor: what is saved, what is handed over, what is viewed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...fixes.edits.editing import (
    Candidate,
    Document,
    Documents,
    cst,
    may_be_tensor,
    method_name,
    redirecting,
)
from ...report import Finding, Site

_NOT_TENSORS = ("self", "True", "False", "None", "ctx")
_SEPARATE = redirecting("the copy no longer shares its memory, so the write stays in it")


def _cloned(document: Document, node: cst.CSTNode) -> dict[cst.CSTNode, object]:
    return document.call_on(node, "clone()")


def _operands(document: Document, node: cst.CSTNode) -> list[cst.CSTNode]:
    found: list[Any]
    if isinstance(node, cst.Call):
        found = [argument.value for argument in node.args if not argument.star]
        found += [node.func.value] if isinstance(node.func, cst.Attribute) else []
    elif isinstance(node, cst.BinaryOperation):
        found = [node.left, node.right]
    elif isinstance(node, cst.Subscript):
        found = [getattr(element.slice, "value", None) for element in node.slice]
    else:
        found = [getattr(node, "value", None)]
    found = [part for part in found if may_be_tensor(part) and not document.is_module(part)]
    return [part for part in found if document.code(part) not in _NOT_TENSORS]


def _users_node(site: Site | None, documents: Documents) -> tuple[Any, Any]:
    document, node = documents.open_user_line(site)
    if isinstance(node, cst.SimpleStatementLine):  # Python 3.10 may know only the line
        node = getattr(node.body[0], "value", None)
    return (document, node) if node is not None else (None, None)


def clone_what_is_saved(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = _users_node(finding.origin, documents)
    if document is None:
        return
    if finding.situation == "step-between":
        return  # a weight was overwritten, and no copy of an input changes that
    names = {part for facts in finding.tensors for part in facts.name.split(".")[-1:]}
    operands = sorted(
        _operands(document, node), key=lambda n: not any(x in document.code(n) for x in names)
    )
    result = [node] if isinstance(node, cst.BaseExpression) else []
    is_result = finding.situation in ("result", "alias")
    ordered = [*result, *operands] if is_result else [*operands, *result]
    for part in ordered[:4]:
        shown = "the result" if part is node else f"`{document.code(part)}`"
        title = f"clone {shown}, so that backward keeps what it saved"
        named = document.code(part).split(".")[-1].partition("[")[0] in names
        yield document.candidate(
            title,
            _cloned(document, part),
            redirects=part is node and not is_result,
            needs_trial=not (is_result if part is node else named),
        )


def clone_the_slices(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """Where the saving line uses slices that have names, clone them where they are taken."""
    document, node = _users_node(finding.origin, documents)
    if document is None:
        return
    statement = document.statement(node)
    used = {name.value for name in document.nodes(cst.Name, statement)}
    changes: dict[cst.CSTNode, object] = {}
    names = []
    for assignment in document.nodes(cst.Assign, document.enclosing(node, cst.FunctionDef)):
        sides = (assignment.targets[0].target, assignment.value)
        parts = ([e.value for e in s.elements] if isinstance(s, cst.Tuple) else [s] for s in sides)
        for target, value in zip(*parts, strict=False):
            if document.code(target) in used and isinstance(value, cst.Subscript):
                changes |= _cloned(document, value)
                names.append(f"`{target.value}`")
    if changes:
        title = f"clone {' and '.join(dict.fromkeys(names))} where the slice is taken"
        yield document.candidate(title, changes, redirects=True, needs_trial=True)


def copy_the_weights(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """Run the module on copies of its weights, which the write then leaves alone."""
    if finding.situation not in ("step-between", "in-forward", "lookup", "fused", "data"):
        return
    document, node = _users_node(finding.origin, documents)
    if isinstance(node, cst.Call) and node.args and not any(a.keyword or a.star for a in node.args):
        module = document.code(node.func)
        copies = f"{{n: p.clone() for n, p in {module}.named_parameters()}}"
        arguments = ", ".join(document.code(argument.value) for argument in node.args)
        call = f"{document.torch}.func.functional_call({module}, {copies}, ({arguments},))"
        yield document.candidate(
            f"run `{module}` on copies of its weights",
            document.replace(node, call),
            is_last_resort=True,
        )


def clone_the_argument(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """Where something that we call writes to its input, hand it a copy."""
    site = finding.culprit
    inside = site is not None and (site.frames[-1].library or site.module is not None)
    document, node = _users_node(site if inside else None, documents)
    if isinstance(node, cst.Call) and not method_name(node).endswith("_"):
        for part in [a.value for a in node.args if may_be_tensor(a.value)][:3]:
            title = f"hand over a clone of `{document.code(part)}`"
            yield document.candidate(title, _cloned(document, part), **_SEPARATE)


def clone_the_alias(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """`detach()` was taken for a copy, and the write went through it."""
    document, node = documents.open_site(finding.culprit)
    if document is None:
        return
    written = document.effects(document.statement(node)).writes
    for assignment in document.nodes(cst.Assign, document.enclosing(node, cst.FunctionDef)):
        name = document.code(assignment.targets[0].target)
        if name in written and method_name(assignment.value) == "detach":
            changes = _cloned(document, assignment.value)
            yield document.candidate(
                f"make `{name}` a copy", changes, needs_trial=True, **_SEPARATE
            )


def clone_the_view(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """A custom Function's output, a self-overlapping view, or a leaf that is only a start value."""
    site = finding.origin
    for frame in dict.fromkeys((site.frames[-1], site.user_frame) if site else ()):
        document, node = documents.open(frame)
        if isinstance(node, cst.Call) and not isinstance(document.parent(node), cst.Expr):
            title = f"clone the result of `{method_name(node)}`"
            yield document.candidate(title, _cloned(document, node), **_SEPARATE)
