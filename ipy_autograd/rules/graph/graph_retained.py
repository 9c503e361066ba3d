"""Graphs that no backward pass uses pile up in a variable."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...code import syntax
from ...code.index import scope_at, scopes_in
from ...fixes.editing import Candidate, Documents, cst, expression, may_be_tensor
from ...fixes.policy import FixPolicy
from ...objects import last_attribute
from ...record.context import RunContext
from ...record.observers.piles import Pile, PileObserver
from ...report import MAX_SUSPECTS, Finding, Site
from ...torchapi import ops
from ..analysis import assignments
from ..analysis.assignments import Line
from ..builder import Explanation, FindingBuilder, Missing
from ..rule import Rule

_MEGABYTE = 1e6
_LEAST_BYTES = 4 * _MEGABYTE
"""A smaller pile does no harm yet, and gets only a hint."""


def detect(context: RunContext) -> list[Finding]:
    observer = context.observed(PileObserver)
    piles = list(observer.piles.values()) if observer and context.message is None else []
    found: dict[object, Finding] = {}
    for pile in sorted(piles, key=lambda pile: -pile.graphs * pile.each):
        if not (pile.is_alive or pile.in_eval or context.optimized):
            continue  # with no training about, it is one computation that has ended
        finding = _finding(context, pile)
        found.setdefault(finding.culprit and finding.culprit.user_frame.place, finding)
    return list(found.values())


def _grows(node: ast.AST) -> list[ast.expr]:
    """The containers that a piece of syntax adds to."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        adds = node.func.attr in ("append", "extend", "insert", "update")
        return [node.func.value] if adds else []
    if isinstance(node, ast.AugAssign):
        return [node.target]
    is_built = isinstance(getattr(node, "value", None), (ast.ListComp, ast.DictComp))
    return [t for t in assignments.targets(node) if is_built or isinstance(t, ast.Subscript)]


def _adds_no_graph(node: ast.AST) -> bool:
    added = (
        node.args[-1] if isinstance(node, ast.Call) and node.args else getattr(node, "value", None)
    )
    return isinstance(added, ast.Constant) or syntax.callee(added) in ops.DETACHES


def _keepers(context: RunContext, pile: Pile, made: Site | None) -> list[Site]:
    """The lines that add to the variable: in the code that made the graphs, or else anywhere."""
    if pile.is_sum:
        return [made] if made else []
    wanted, near = last_attribute(pile.name), list[Line]()
    for frame in (frame for frame in (made.frames if made else ()) if not frame.library):
        if (unit := context.sources.unit_of(frame)).tree:
            near += [Line(unit, node, frame.function) for node in scope_at(unit, frame.line).nodes]
    units = assignments.units_of(context, made)
    used = {name for _, tree in units for name in syntax.names_in(tree)}
    far = (
        Line(unit, node, scope.name)
        for unit, tree in units
        for scope in list(scopes_in(unit, tree, "<module>"))[1:]
        if scope.name in used
        or not scope.name.isidentifier()
        or getattr(scope.node, "decorator_list", None)
        for node in scope.nodes
    )
    for lines in (near, far):
        adding = (
            x
            for x in lines
            if wanted in map(last_attribute, map(syntax.container_of, _grows(x.node)))
        )
        found = {ast.unparse(line.node): line for line in adding if not _adds_no_graph(line.node)}
        exact = [x for x in found.values() if pile.name in map(syntax.container_of, _grows(x.node))]
        if found:
            return [line.site(context) for line in exact or found.values()]
    return []


def _finding(context: RunContext, pile: Pile) -> Finding:
    assert context.recorder is not None
    made = context.site(pile.made)
    keepers = _keepers(context, pile, made)
    culprit = keepers[0] if len(keepers) == 1 else None
    is_passed_over = pile.passes > 0 or pile.passes < context.recorder.timeline.passes
    is_unused = not pile.is_alive or pile.in_eval or is_passed_over or not context.optimized
    builder = FindingBuilder(context)
    start = None if pile.is_sum else builder.event("made", "forward", "this builds a graph", made)
    kept = builder.event(
        "written", "kept", "this keeps the tensor, and its graph with it", culprit, True
    )
    size = f"{pile.each / _MEGABYTE:,.{1 if pile.each >= _MEGABYTE / 10 else 3}f} MB"
    holder = builder.node("tensor", pile.name, f"{pile.graphs:,} graphs")
    builder.link(start, kept)
    builder.link(kept, holder, f"+ {size}" if pile.each else "", broken=True)
    why = f"Each holds about {size} of activations, and no backward pass has used them."
    return builder.finish(
        Explanation(
            f"`{pile.name}` keeps {pile.graphs:,} graphs alive",
            why
            if pile.each
            else "They hold no activations, only their nodes, so memory grows slowly.",
            "Keep the value without its graph: `.detach()`, or `.item()` for a number. A pass that "
            "needs no gradients can run under `torch.no_grad()`.",
        ),
        "sum" if pile.is_sum else "items",
        Missing(None),
        culprit=culprit,
        suspects=() if culprit else tuple(keepers[:MAX_SUSPECTS]),
        is_hint=not is_unused or pile.graphs * pile.each < _LEAST_BYTES,
    )


def keep_it_detached(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    if isinstance(node, cst.Call):
        kept = node.args[-1].value if node.args else None
    elif isinstance(node, cst.BinaryOperation):
        kept = node.right
    else:
        kept = getattr(node, "value", None)
    kept = kept.elt if isinstance(kept, cst.ListComp) else kept
    parts = (
        [element.value for element in kept.elements]
        if isinstance(kept, (cst.Tuple, cst.List, cst.Dict))
        else [kept]
    )
    tensors = [part for part in parts if part is not None and document.is_tensor(part)]
    others = [p for p in parts if may_be_tensor(p) or isinstance(p, cst.BinaryOperation)]
    for chosen in [tensors] + [[part] for part in others]:
        changes = {part: expression(f"{document.operand(part)}.detach()") for part in chosen}
        if changes:
            yield document.candidate(
                "keep it detached", changes, maths="no gradient can flow through what is kept"
            )


RULE = Rule(
    "graph-retained",
    "A tensor with history keeps its whole graph alive, and the graph keeps the activations that "
    "its backward pass would need. They are freed only by that pass, or with the last such tensor.",
    detect=detect,
    observers=(PileObserver,),
    fixing=FixPolicy((keep_it_detached,)),
)
