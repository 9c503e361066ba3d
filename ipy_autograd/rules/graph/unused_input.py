"""`autograd.grad` was asked about a tensor that the output was not computed from."""

from __future__ import annotations

import torch

from ...fixes.policy import FixPolicy
from ...record.context import RunContext
from ...record.evidence.records import Cut
from ...record.observers.cuts import CutObserver, mark_of
from ...report import Finding, Site
from ...torchapi import graphs, internals, ops
from ...torchapi.internals import Node
from .. import needs_for, pictures
from ..analysis import cutting
from ..builder import Explanation, FindingBuilder, Missing, details_of, facts_of, op_words, quoted
from ..fixers import paths
from ..rule import Rule

_WHY_COPY = (
    "It is a copy or a view made beside the graph: the output was computed from the original."
)
_ADVICE_COPY = "Ask for the gradient of the tensor that went into the forward pass."


def explain(context: RunContext) -> list[Finding]:
    unused = [t for t in context.inputs if not graphs.nodes_for(context.graph, [t])]
    tensor = unused[0] if unused else None
    verdict = _verdict(context, tensor) if tensor is not None else cutting.CutBlame(None)
    needs = verdict.needs | needs_for.fault_in(context, tensor)
    needs |= needs_for.building((*context.running_order[:1], *graphs.walk(context.graph, 2000)))
    needs |= needs_for.paths_to(context, None if tensor is None else internals.grad_fn(tensor))
    name = None if tensor is None else context.own_name(tensor)

    builder = FindingBuilder(context)
    wanted = builder.node("tensor", name or "input", "its gradient is wanted", details_of(tensor))
    is_copy = verdict.situation in ("copy", "late-flag")
    text = (
        "this makes a new tensor, which the output never used"
        if is_copy
        else "the path is cut here"
    )
    cut = builder.event("cut", "separated", text, verdict.site, primary=True)
    output = builder.node(
        "tensor", (context.roots and context.own_name(context.roots[0])) or "output"
    )
    if is_copy:
        original = builder.node("tensor", "original", "went into the forward pass")
        builder.sequence(original, cut, wanted)
        builder.link(original, output)
        builder.link(wanted, output, "never used", broken=True)
    else:
        builder.link(wanted, cut)
        builder.link(cut, output, "no history", broken=True)
    builder.link(
        output, builder.event("needed", "grad", "its gradient is asked for here", context.failure)
    )
    return [
        builder.finish(
            Explanation(
                f"the output was not computed from {quoted(name, 'this input')}",
                verdict.why or "No path of tracked ops leads from it to the output.",
                verdict.advice
                or "`allow_unused=True` would only turn the missing gradient into None.",
            ),
            verdict.situation,
            Missing(verdict.unknown),
            culprit=verdict.site,
            suspects=verdict.suspects,
            tensors=() if tensor is None else (facts_of(name, tensor),),
            backward=pictures.backward_graph(context, next(iter(context.graph), None), "op", None),
            needs=needs,
        )
    ]


def _verdict(context: RunContext, tensor: torch.Tensor) -> cutting.CutBlame:
    if context.recorder is None:
        return cutting.CutBlame(None)
    marker = mark_of(tensor)
    cuts = [cut for cut in _cuts_in_graph(context) if cut.kind == "entry" or marker in cut.upstream]
    verdict = cutting.judge(context, cuts, marker)
    if verdict.situation or verdict.suspects:
        return verdict
    if (branch := _branch_point(context, tensor)) is not None:
        event = context.event_of(branch)
        return _copied(context.site(event), op_words(event.op) if event else "")
    record = context.record(tensor)
    made = [event.clock for node in context.graph if (event := context.event_of(node))]
    if record and made and internals.grad_fn(tensor) is None:
        if record.event and record.event.clock > min(made) and (record.cuts or record.parent):
            return _copied(context.site(record.event), op_words(record.event.op))
        if record.flagged and record.flagged.clock > min(made):
            why = "It was made to require grad only after the forward pass had used it."
            advice = "Set `requires_grad` before the forward pass."
            return cutting.CutBlame(context.site(record.flagged), "late-flag", "", why, advice)
    return _sibling(context, tensor) or verdict


def _sibling(context: RunContext, tensor: torch.Tensor) -> cutting.CutBlame | None:
    """If both come from one tensor, the line that made the input or the line that passed it over."""
    behind = graphs.walk([internals.grad_fn(tensor)], 2000)
    shared = next((node for node in behind if node in context.graph), None)
    if shared is None or context.graph[shared] is None:  # the latter is the output itself
        return None
    nodes = internals.grad_fn(tensor), context.graph[shared]
    sites = filter(None, (context.site(context.event_of(node)) for node in nodes))
    return cutting.CutBlame(
        None,
        why="It comes from a tensor that the output uses, but the output does not go through it.",
        unknown="Either the forward pass or the request for the gradient may use the wrong tensor.",
        suspects=tuple({site.user_frame.place: site for site in sites}.values()),
    )


def _copied(site: Site | None, op: str) -> cutting.CutBlame:
    unknown = "The line that made the copy is not known."
    return cutting.CutBlame(site, "copy", op, _WHY_COPY, _ADVICE_COPY, unknown)


def _cuts_in_graph(context: RunContext) -> list[Cut]:
    found: dict[Cut, None] = {}
    for node in context.graph:
        leaf = internals.leaf_of(node)
        holder = context.event_of(node) if leaf is None else context.record(leaf)
        found.update(dict.fromkeys(holder.cuts if holder else ()))
    return list(found)


def _branch_point(context: RunContext, tensor: torch.Tensor) -> Node | None:
    """If the tensor is a mere copy of something in the graph, the node where it branched off."""
    node = internals.grad_fn(tensor)
    while node is not None and graphs.op_name(node) in ops.COPYING_NODES:
        children = [child for child, _ in node.next_functions if child is not None]
        if any(child in context.graph for child in children):
            return node
        node = children[0] if len(children) == 1 else None
    return None


RULE = Rule(
    "unused-input",
    "A gradient belongs to one tensor, not to its values. A copy or a view that was "
    "taken beside the forward pass is another tensor, and the output does not depend on it.",
    (
        ("", r"differentiated Tensors? .*appears to not have been used in the graph"),
        ("", r"of the user-provided function is independent of input \d+"),
    ),
    explain,
    observers=(CutObserver,),
    fixing=FixPolicy(paths.FIXERS, is_cut=True),
)
