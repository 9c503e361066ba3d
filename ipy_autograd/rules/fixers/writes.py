"""Fixes at the write: make it out of place, hide it from autograd, or let it read a copy."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TypeGuard

import torch

from ...code.syntax import is_inplace_name
from ...fixes.edits.editing import (
    Candidate,
    Document,
    Documents,
    cst,
    expression,
    keyword,
    merged_candidates,
    method_name,
    redirecting,
    without_argument,
    wrapped,
)
from ...objects import attributes
from ...report import Finding
from ...torchapi import ops
from .order import binds, common_block, in_block, together

_MAX_LISTED = 3
_NEW_TENSOR = "other names for the old tensor no longer see the write"
_OUT_OF_PLACE = {"zero_": "{torch}.zeros_like({0})", "fill_": "{torch}.full_like({0}, {1})"}
_Rewrite = tuple[str, "cst.BaseExpression | None", dict["cst.CSTNode", object]]
"""A title, the variable that is bound anew if one is, and the changes."""


def _is_variable(node: cst.CSTNode) -> TypeGuard[cst.Name | cst.Attribute]:
    return isinstance(node, cst.Name) or (
        isinstance(node, cst.Attribute) and _is_variable(node.value)
    )


def _intent_is_open(
    document: Document, target: cst.BaseExpression, statement: cst.BaseStatement, finding: Finding
) -> bool:
    """A plain variable that is read afterwards, and is no slice of something else."""
    if not isinstance(target, cst.Name) or finding.situation == "update":
        return False
    if finding.situation != "self" and any(label.role == "viewed" for label in finding.labels):
        return False
    scope = document.enclosing(statement, cst.FunctionDef) or document.module
    if isinstance(scope, cst.FunctionDef) and _is_its_purpose(document, scope, target):
        return False
    end = document.span(statement)[2]
    uses = [name for name in document.nodes(cst.Name, scope) if name.value == target.value]
    loop = document.enclosing(statement, cst.For)
    if loop and any(name in uses for name in document.nodes(cst.Name, loop.target)):
        return False
    start, first = document.span(statement)[0], document.span(loop or statement)[0]
    lines = (document.span(name)[0] for name in uses)
    return any(line > end or first < line < start for line in lines)  # as in the next iteration


def _is_its_purpose(document: Document, function: cst.FunctionDef, target: cst.Name) -> bool:
    """A function that writes to an argument and returns nothing is there for that write."""
    is_argument = target.value in (parameter.name.value for parameter in function.params.params)
    returns = any(node.value for node in document.nodes(cst.Return, function))
    return is_argument and not returns and not _is_output_hook(function, target)


def out_of_place(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.culprit is None:
        return
    document, node = documents.open(finding.culprit.frames[-1])
    if document is None:
        return
    statement = document.statement(node)
    if isinstance(node, cst.AugAssign) and isinstance(node.target, cst.Subscript):
        title, changes = _spelled_out(document, node)  # it helps if that is a dict or a list
        yield document.candidate(title, changes, needs_trial=True, **redirecting(_NEW_TENSOR))
    if (found := _rewritten(document, node, statement)) is None:
        return
    title, target, changes = found
    if target is not None and document.code(target).endswith(".data"):
        return  # assigning `.data` hides the write just as well
    is_open = target is None or _intent_is_open(document, target, statement, finding)
    function = document.enclosing(statement, cst.FunctionDef)
    if function is not None and isinstance(target, cst.Name) and _is_output_hook(function, target):
        returned = document.parse(f"return {target.value}")
        changes[function.body] = lambda block: block.with_changes(body=[*block.body, returned])
    yield document.candidate(title, changes, **redirecting(_NEW_TENSOR, is_open))


def drop_data(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """For `x.data.mul_(2)` on a computed tensor, compute a new `x`, so that autograd sees the op."""
    document, node = documents.open_site(finding.culprit)
    if finding.situation != "data" or document is None:
        return
    code = document.code(document.statement(node))
    method = re.fullmatch(r"(\w+)\.data\.(\w+)_(\(.*\))", code, re.S)
    operator = re.fullmatch(r"(\w+)\.data ([-+*/])= (.*)", code, re.S)
    if method and hasattr(torch.Tensor, method[2]):
        name, line = method[1], f"{method[1]} = {method[1]}.{method[2]}{method[3]}"
    elif operator:
        name, line = operator[1], f"{operator[1]} = {operator[1]} {operator[2]} ({operator[3]})"
    else:
        return
    maths = "the gradient now includes this op, and other names for the old tensor no longer see it"
    changes = document.replace(document.statement(node).body[0], line)
    yield document.candidate(
        f"compute a new `{name}` instead of writing through `.data`",
        changes,
        needs_trial=True,
        **redirecting(maths),
    )


def _is_output_hook(function: cst.FunctionDef, target: cst.Name) -> bool:
    """A forward hook must return its new output, or the write is lost."""
    names = [parameter.name.value for parameter in function.params.params]
    returns = "return" in cst.Module([]).code_for_node(function.body)
    return len(names) >= 3 and names[-1] == target.value and not returns


def _spelled_out(document: Document, node: cst.AugAssign) -> tuple[str, dict[cst.CSTNode, object]]:
    target, sign = document.code(node.target), document.code(node.operator)[:-1]
    value = document.operand(node.value)
    if sign == "+" and isinstance(node.value, cst.BinaryOperation):
        value = document.code(node.value)
    new = document.parse_small(f"{target} = {target} {sign} {value}")
    return f"write `{target} = {target} {sign} …`", {node: new}


def _rewritten(document: Document, node: cst.CSTNode, statement: cst.CSTNode) -> _Rewrite | None:
    small = next(
        (n for n in (node, *document.ancestors(node)) if isinstance(n, cst.BaseSmallStatement)),
        None,
    )
    if isinstance(node, cst.SimpleStatementLine):
        node = small = node.body[0]
    if isinstance(node, cst.AugAssign) and _is_variable(node.target):
        title, changes = _spelled_out(document, node)
        return title, node.target, changes
    if isinstance(node, cst.Call):
        if flag := keyword(node, "inplace"):
            changes = {node: without_argument(node, flag)}
            return "drop `inplace=True`", *_rebinding(document, node, node.args[0].value, changes)
        if (
            (out := keyword(node, "out"))
            and _is_variable(out.value)
            and isinstance(small, cst.Expr)
        ):
            code = f"{document.code(out.value)} = {document.code(without_argument(node, out))}"
            return (
                "assign the result instead of using `out=`",
                out.value,
                {small: document.parse_small(code)},
            )
        if is_inplace_name(name := method_name(node)) and isinstance(node.func, cst.Attribute):
            return _without_underscore(document, node, name)
    part = node.target if isinstance(node, cst.AugAssign) else node
    part = node.targets[0].target if isinstance(node, cst.Assign) else part
    return _copy_first(document, part, statement) if isinstance(part, cst.Subscript) else None


def _copy_first(
    document: Document, target: cst.BaseExpression, statement: cst.CSTNode
) -> _Rewrite | None:
    while isinstance(target, cst.Subscript):
        target = target.value
    if not _is_variable(target) or not isinstance(statement, cst.SimpleStatementLine):
        return None
    name = document.code(target)
    clone = document.parse(f"{name} = {name}.clone()").with_changes(
        leading_lines=statement.leading_lines
    )
    changes: dict[cst.CSTNode, object] = {
        statement: [clone, statement.with_changes(leading_lines=())]
    }
    return f"write to a new `{name}`, cloned from the old one", target, changes


def _without_underscore(document: Document, call: cst.Call, name: str) -> _Rewrite | None:
    receiver = cst.ensure_type(call.func, cst.Attribute).value
    target = call.args[0].value if document.is_module(receiver) and call.args else receiver
    if name in ops.ONLY_INPLACE or isinstance(target, cst.Subscript):
        return _copy_first(document, target, document.statement(call))
    new: cst.BaseExpression = call.with_changes(
        func=call.func.with_changes(attr=cst.Name(name[:-1]))
    )
    if name in _OUT_OF_PLACE:
        parts = map(document.code, (receiver, *(argument.value for argument in call.args)))
        new = expression(_OUT_OF_PLACE[name].format(*parts, torch=document.torch))
    return f"use `{name[:-1]}` instead of `{name}`", *_rebinding(
        document, call, target, {call: new}
    )


def _rebinding(
    document: Document,
    call: cst.CSTNode,
    target: cst.BaseExpression,
    changes: dict[cst.CSTNode, object],
) -> tuple[cst.BaseExpression | None, dict[cst.CSTNode, object]]:
    """Where the call's result was being dropped, give it to the variable that was written."""
    outer = document.parent(call)
    while isinstance(outer, (cst.Attribute, cst.Call)) and (
        getattr(outer, "value", None) is call or getattr(outer, "func", None) is call
    ):
        call, outer = outer, document.parent(outer)
    if not isinstance(outer, cst.Expr):
        return None, changes
    if _is_variable(target):
        changes[outer] = lambda old: cst.Assign([cst.AssignTarget(target)], old.value)
    return target, changes


def inplace_false(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """For a layer that wrote in place, all the constructors that may have made it."""
    site = finding.culprit
    if site is None or not (layer := site.module_type):
        return
    model = re.split(r"[.\[]", site.module_path)[0]
    held = (one for one in documents.live.under(model) if type(one.value).__name__ == layer)
    paths = [one.path for one in held if attributes(one.value).get("inplace") is True]
    live = tuple(f"{path}.inplace = False" for path in paths)
    if len(paths) > _MAX_LISTED and documents.live.under(model)[0].is_a(torch.nn.Module):
        part = documents.live.unused_name("_layer")
        test = f"type({part}).__name__ == {layer!r}"
        live = (
            f"for {part} in {model}.modules():\n    if {test}:\n        {part}.inplace = False",
        )
    built = []
    for document in () if site.frames[-1].library else documents.mentioning(layer, site.frames):
        calls = (call for call in document.nodes(cst.Call) if method_name(call) == layer)
        flags = (_inplace_flag(call, layer) for call in calls)
        changes = {
            f.value: cst.Name("False") for f in flags if f and document.code(f.value) == "True"
        }
        if changes:
            title = f"build `{layer}` with `inplace=False`"
            built.append(document.candidate(title, changes, live=live, **redirecting(_NEW_TENSOR)))
    if merged := merged_candidates(
        built
    ):  # the live lines cannot tell which constructor made a layer
        yield merged
    elif live:
        for document in documents.mentioning(model):
            for statement in [s for s in document.module.body if model in binds(document, s)][-1:]:
                added = {statement: [statement, *map(document.parse, live)]}
                title = f"turn `inplace` off in the `{layer}` layers of `{model}`"
                yield document.candidate(title, added, live=live, **redirecting(_NEW_TENSOR))
                return


def _inplace_flag(call: cst.Call, layer: str) -> cst.Arg | None:
    unnamed = [a for a in call.args[-1:] if not a.keyword and hasattr(torch.nn, layer)]
    return keyword(call, "inplace") or next(iter(unnamed), None)


def allow_the_write(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """A way round a write in an installed library: torch then copies what was saved."""
    if finding.culprit is None or not finding.culprit.frames[-1].library:
        return
    sites = finding.origin, finding.culprit, finding.site("needed")
    document, statements = together(documents, *sites)
    if document is None and all(sites):  # they may share one line
        document, node = documents.open(finding.culprit.frames[0])
        statements = [document.statement(node)] if document else []
    if document is None:
        return
    block = common_block(document, statements)
    first, *_, last = sorted(block.body.index(in_block(document, s, block)) for s in statements * 2)
    header = f"{document.torch}.autograd.graph.allow_mutation_on_saved_tensors()"
    scope = wrapped(document, block.body[first], header)
    body = cst.IndentedBlock(
        [block.body[first].with_changes(leading_lines=()), *block.body[first + 1 : last + 1]]
    )
    lines = [*block.body[:first], scope.with_changes(body=body), *block.body[last + 1 :]]
    title = "let torch copy a saved tensor before the library writes to it"
    yield document.candidate(title, {block: block.with_changes(body=lines)}, needs_trial=True)
