"""Python's own TypeError or AttributeError, from a `.grad` that is None."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from ...code import syntax
from ...code.source import Role, entries, failing_node, role_of
from ...fixes.edits.editing import Candidate, Documents, cst, expression, wrapped
from ...fixes.policy import FixPolicy
from ...objects import look_up, variables_of
from ...record.context import RunContext
from ...record.evidence.records import Cut, Event
from ...record.observers.cuts import CutObserver, mark_of
from ...record.observers.training import TrainingObserver
from ...report import Facts, Finding, Site
from ...torchapi import internals
from .. import needs_for
from ..analysis import cutting, training_logs
from ..builder import (
    Explanation,
    FindingBuilder,
    Missing,
    details_of,
    facts_of,
    filled,
    variable_of,
)
from ..fixers import paths
from ..rule import Rule

_MAX_CHAIN = 16
# What the line did, why, advice.
_EXPLANATIONS = {
    "non-leaf": (
        "this makes it a computed tensor, not a leaf",
        "`{name}` is the result of an op, and backward keeps gradients only for leaves.",
        "Call `{name}.retain_grad()` before the backward pass, or make it require grad last.",
    ),
    "updated": (
        "this makes it a computed tensor, not a leaf",
        "The update built a new tensor from the old one, and backward keeps gradients only for leaves.",
        "Update it in place, under `torch.no_grad()`, and zero its gradient.",
    ),
    "untracked": (
        "it is made here, and does not require grad",
        "`{name}` does not require grad, so no backward pass gives it one.",
        "Call `{name}.requires_grad_()` before the forward pass.",
    ),
    "zeroed": (
        "this sets it to None",
        "Zeroing the gradients sets them to None.",
        "Read the gradient between the backward pass and this line.",
    ),
    "late": (
        "it is made here, after the backward pass",
        "`{name}` is a new tensor, which no backward pass has reached.",
        "Read the gradient of the tensor that went into the forward pass.",
    ),
    "": ("", "Either no backward pass has reached `{name}`, or it has been zeroed since.", ""),
}


class _Read(NamedTuple):
    """The tensor whose `.grad` was read, and the code for it."""

    tensor: torch.Tensor
    code: str


def confirm(error: BaseException, situation: str) -> bool:
    with internals.unobserved():
        return isinstance(error, (TypeError, AttributeError)) and _read_by(error) is not None


def _read_by(error: BaseException) -> _Read | None:
    """An operand of the failing expression that is the `.grad` of a tensor that has none."""
    shown = [
        e
        for e in entries(error.__traceback__)
        if role_of(e.tb_frame.f_code.co_filename) is not Role.NOISE
    ]
    lines = linecache.getlines(shown[-1].tb_frame.f_code.co_filename) if shown else []
    if not any("grad" in line for line in lines) or (node := failing_node(shown[-1])) is None:
        return None
    variables = variables_of(shown[-1].tb_frame)
    for operand in _operands(node):
        if isinstance(operand, ast.Name) and variables.get(operand.id, 0) is None:
            operand = _assigned(operand) or operand
        if isinstance(operand, ast.Attribute) and operand.attr == "grad":
            for tensor in _values(operand.value, variables):
                if internals.is_tensor(tensor) and _lacks_gradient(tensor):
                    return _Read(tensor, ast.unparse(operand.value))
    return None


def _operands(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.keyword, ast.List, ast.Tuple, ast.ListComp, ast.FormattedValue)):
            yield from _operands(child)
        elif not isinstance(node, ast.Attribute) or child is node.value:
            yield child


def _assigned(name: ast.Name) -> ast.expr | None:
    """What a variable was given, if its scope does so just once."""
    scope: ast.AST = name
    while not isinstance(scope, (*syntax.SCOPES, ast.Module)):
        scope = scope.parent  # type: ignore[attr-defined]  # `executing` sets it
    found = [
        n
        for n in syntax.walk_scope(scope)
        if isinstance(n, ast.Assign) and name.id in syntax.bound_by(n)
    ]
    return found[0].value if len(found) == 1 else None


def _values(node: ast.expr, variables: Mapping[str, object]) -> list[object]:
    """The variable of a comprehension that has ended stands for each of a model's parameters."""
    outer: ast.AST | None = node
    while isinstance(outer := getattr(outer, "parent", None), ast.expr):
        for loop in getattr(outer, "generators", ()):
            is_target = ast.unparse(node) in syntax.names_in(loop.target)[-1:]
            if is_target and syntax.callee(loop.iter) in ("parameters", "named_parameters"):
                model = look_up(getattr(loop.iter.func, "value", loop.iter), variables)
                if issubclass(type(model), torch.nn.Module) and not loop.ifs:
                    return list(model.parameters())
    return [look_up(node, variables)]


def _lacks_gradient(tensor: torch.Tensor) -> bool:
    is_kept = internals.grad_fn(tensor) is None or tensor.retains_grad
    return not is_kept or tensor.grad is None  # asking any other for its gradient would warn


def explain(context: RunContext) -> list[Finding]:
    assert context.error is not None
    read = _read_by(context.error)
    assert read is not None
    tensor, name = read.tensor, context.own_name(read.tensor) or read.code
    if isinstance(tensor, torch.nn.Parameter):
        name = context.name(tensor) or name
    blame = _blame(context, read)
    needs = blame.needs | needs_for.fault_in(context, tensor)
    needs |= needs_for.paths_to(context, internals.grad_fn(tensor))
    text, why, advice = filled(_EXPLANATIONS.get(blame.situation, ("", "", "")), name=name)
    builder = FindingBuilder(context)
    cause = (
        builder.event("cut", "cause", text or blame.label, blame.site, True) if blame.site else None
    )
    subject = builder.node("tensor", name, "`.grad` is None", details_of(tensor))
    builder.link(cause, subject)
    builder.link(
        subject, builder.event("needed", "read", "None is used here", context.failure), broken=True
    )
    return [
        builder.finish(
            Explanation(f"`{name}.grad` is None", blame.why or why, blame.advice or advice),
            blame.situation,
            Missing("The line that is to blame is not known."),
            culprit=blame.site,
            suspects=blame.suspects,
            facts=Facts(names=(read.code,)),
            tensors=(facts_of(name, tensor),),
            needs=needs,
        )
    ]


def _blame(context: RunContext, read: _Read) -> cutting.CutBlame:
    tensor, record = read.tensor, context.record(read.tensor)
    if internals.grad_fn(tensor) is not None and not tensor.retains_grad:
        site = context.site(_first_result(context, read))
        is_update = site is not None and f"{read.code}.grad" in site.user_frame.source
        return cutting.CutBlame(site, "updated" if is_update else "non-leaf")
    if not tensor.requires_grad:
        if record and record.flagged:
            site = context.site(record.flagged)
            return cutting.CutBlame(
                site, "frozen", why=_EXPLANATIONS["untracked"][1].format(name=read.code)
            )
        return cutting.CutBlame(context.site(record.event if record else None), "untracked")
    training = context.observed(TrainingObserver)
    if training is None or context.recorder is None:
        return cutting.CutBlame(None)
    if (log := training.leaves.get(id(tensor))) and log.zeroed and log.was_reached:
        return cutting.CutBlame(context.site(log.zeroed), "zeroed")
    cuts: list[Cut] = [cut for _, cut in training_logs.cuts_of(context, training)]
    blame = cutting.judge(context, cuts, mark_of(tensor))
    made, latest = record and (record.event or record.flagged), context.recorder.timeline.backward
    if not (blame.situation or blame.suspects) and made and latest and made.clock > latest.clock:
        return cutting.CutBlame(context.site(made), "late")
    return blame


def _first_result(context: RunContext, read: _Read) -> Event | None:
    """Of `x = x.to(device)` and a later `x = x.view(-1)`, the first has made `x` a non-leaf."""
    chain = [internals.grad_fn(read.tensor)]
    while chain[-1] is not None and len(chain) < _MAX_CHAIN:
        children = [child for child, _ in chain[-1].next_functions if child is not None]
        if len(children) != 1 or internals.leaf_of(children[0]) is not None:
            break
        chain.append(children[0])
    events = [context.event_of(node) for node in chain]
    earlier = [event for event in events[1:] if variable_of(context, event) == read.code]
    return earlier[-1] if earlier else events[0]


def keep_the_gradient(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    site: Site | None = finding.culprit
    document, node = documents.open_user_line(site)
    if document is None:
        return
    name, statement = finding.facts.names[0], document.statement(node)
    line = statement.body[0] if isinstance(statement, cst.SimpleStatementLine) else None
    if not isinstance(line, cst.Assign) or name not in document.code(line.targets[0].target):
        return
    value = line.value
    if (
        isinstance(value, cst.BinaryOperation)
        and document.code(value.left) == name
        and ".grad" in document.code(value)
    ):
        update = f"{name} {document.code(value.operator)}= {document.code(value.right)}"
        block = wrapped(document, document.parse(update), f"{document.torch}.no_grad()")
        changes = {statement: [block, document.parse(f"{name}.grad = None")]}
        restart = (f"{name} = {name}.detach().requires_grad_()",)
        yield document.candidate("update it in place", changes, live=restart, covers=False)
    elif finding.situation == "non-leaf":
        changes = document.insert_after(statement, f"{name}.retain_grad()")
        yield document.candidate(f"keep the gradient of `{name}`", changes)
    others = document.effects(statement).reads - {name}
    has_weights = "self" in others or any(map(documents.live.is_trained, others))
    is_input = name in document.effects(statement).reads and not has_weights
    if finding.situation in ("updated", "untracked") or (
        finding.situation == "non-leaf" and is_input
    ):
        leaf = expression(f"{document.operand(value)}.detach().requires_grad_()")
        yield document.candidate(
            f"make `{name}` a leaf", {value: leaf}, maths=f"gradients stop at `{name}`"
        )


RULE = Rule(
    "grad-is-none",
    "Backward fills in `.grad` only for leaves that require grad and that the loss was computed "
    "from. Everywhere else it stays None, and it is None again after `zero_grad()`.",
    (("", r"NoneType"),),
    explain,
    observers=(TrainingObserver, CutObserver),
    confirm=confirm,
    fixing=FixPolicy((keep_the_gradient, *paths.FIXERS)),
)
