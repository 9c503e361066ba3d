"""Graphs that no backward pass uses pile up in a variable."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ...fixes.edits.editing import Candidate, Documents, cst, expression, may_be_tensor
from ...fixes.policy import FixPolicy
from ...needs import Condition
from ...objects import has_history, last_attribute, tensors_near
from ...patches import nothing
from ...record.context import RunContext
from ...record.observers.piles import Pile, PileObserver
from ...report import Finding, Lines
from .. import needs_for
from ..builder import Explanation, FindingBuilder, Missing
from ..rule import Rule
from . import keepers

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


def _keeper(context: RunContext, pile: Pile) -> Condition:
    """The question which line makes the variable hold a graph."""
    root, attribute = re.split(r"\W", pile.name)[0], last_attribute(pile.name)
    words = rf"\b{attribute}\b.*(\.(append|extend|insert|update)\(| \+?= )"
    return Condition(pile.name, frozenset((root,)), _holds_a_graph, words, undo=_empty)


def _holds_a_graph(container: object, variables: object) -> bool:
    return any(map(has_history, tensors_near(container, 4)))


def _empty(container: Any) -> None:
    getattr(container, "clear", nothing)()


def _finding(context: RunContext, pile: Pile) -> Finding:
    assert context.recorder is not None
    made = context.site(pile.made)
    is_passed_over = pile.passes > 0 or pile.passes < context.recorder.timeline.passes
    is_unused = not pile.is_alive or pile.in_eval or is_passed_over or not context.optimized

    def tell(keeper: Lines) -> Finding:
        builder = FindingBuilder(context)
        start = (
            None if pile.is_sum else builder.event("made", "forward", "this builds a graph", made)
        )
        kept = builder.event(
            "written", "kept", "this keeps the tensor, and its graph with it", keeper.site, True
        )
        size = f"{pile.each / _MEGABYTE:,.{1 if pile.each >= _MEGABYTE / 10 else 3}f} MB"
        holder = builder.node("tensor", pile.name, f"{pile.graphs:,} graphs")
        builder.link(start, kept)
        builder.link(kept, holder, f"+ {size}" if pile.each else "", broken=True)
        why = f"Each holds about {size} of activations, which no backward pass has freed."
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
            suspects=keeper.suspects,
            is_hint=not is_unused or pile.graphs * pile.each < _LEAST_BYTES,
        )

    seen = made if pile.is_sum else keepers.taking(context, made, pile.name)
    return needs_for.asking(tell, seen or _keeper(context, pile))


def keep_it_detached(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    node = node.value if isinstance(node, cst.Expr) else node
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
