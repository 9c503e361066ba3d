"""Backward reached a part of the graph that an earlier backward had freed."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import cast

import torch

from ...code import syntax
from ...fixes.edits.editing import Candidate, Documents, cst, method_name
from ...fixes.policy import FixPolicy
from ...fixes.trials.reference import Meaning
from ...needs import ReplayNeeds
from ...record.context import RunContext
from ...record.evidence.records import Event
from ...record.observer import BackwardPass, Observer
from ...report import Finding, Site
from ...torchapi import graphs, internals
from ...torchapi.internals import Node
from .. import needs_for, pictures
from ..analysis import assignments, crossings, loops
from ..builder import Explanation, FindingBuilder, Missing, filled, op_words
from ..fixers import paths, reuse
from ..rule import Rule

_EXPLANATIONS = {
    "carried-state": (
        "{carriers} {carry} a graph that an earlier backward has already freed",
        "The new loss still hangs on the earlier pass through {carriers}, so backward walks into it.",
        "Detach {carriers}, or build it afresh, after each backward. `retain_graph=True` would make "
        "every pass go back through all earlier ones.",
    ),
    "graph-outside-loop": (
        "backward is repeated on a graph that was built only once",
        "The first backward frees what was saved there, and nothing builds that part again.",
        "Compute that part again before each backward, or detach it if it is meant as a constant.",
    ),
    "old-constant": (
        "{carriers} {carry} a graph that an earlier backward has already freed",
        *crossings.OLD_CONSTANT,
    ),
    "computed-once": (
        "{carriers} {carry} a graph that an earlier backward has already freed",
        "It is computed once from weights that learn through it, and used in every pass.",
        "Compute {carriers} again for each pass. Detached, it would give those weights no gradient.",
    ),
    "shared-output": (
        "two losses use {carriers}, and the first backward freed its graph",
        "That backward went on through {carriers}, though the update after it changed nothing there.",
        "Give the first loss a detached {carriers}, as a GAN does for its critic.",
    ),
    "reused-after-step": (
        "{carriers} is used again after its graph was freed and its weights were updated",
        "The first backward frees the graph, and the update makes what it had saved out of date.",
        "Compute {carriers} again after the update.",
    ),
    "two-backwards": (
        "two backward passes go through the same ops, and the first has freed their values",
        "A backward pass frees the values that it has used, and the second pass needs some of them.",
        "Pass `retain_graph=True` to the first call, or compute the shared part again. Separate "
        "losses can also be added up for a single backward pass.",
    ),
    "derivative-in-loss": (
        "`autograd.grad` has freed the graph, and its result enters the loss as a constant",
        "Without `create_graph=True`, it frees the values that it has used, and gives a derivative "
        "that has no history.",
        "Pass `create_graph=True`, so that the loss trains the weights through the derivative. "
        "`retain_graph=True` would stop the error, but leave the derivative a constant.",
    ),
    "": (
        "backward reached a graph that an earlier backward has already freed",
        "A backward pass frees what the forward pass saved, so a graph can be used once.",
        "",
    ),
}


_FREED_BY = "ipy_autograd.freed_by"


class FreedNodeObserver(Observer):
    """Notes on each node the event of the pass that frees it."""

    def before_backward(self, backward: BackwardPass) -> None:
        if not backward.retains:
            for node, made in backward.nodes.items():
                if made is not None or not backward.keep_graph:
                    node.metadata.setdefault(_FREED_BY, backward.event)


def explain(context: RunContext) -> list[Finding]:
    node, freed = _freed_node(context)
    made = context.event_of(node)
    origin, culprit, needed = context.site(made), context.site(freed), context.failure
    carriers: tuple[str, ...] = ()
    situation = ""
    if culprit and origin and needed and freed:
        same_call = culprit.frames[-1].source.strip() == needed.frames[-1].source.strip()
        renewed = _new_forward(context, freed)
        outside = loops.built_outside_loop(context, origin, needed)
        repeated = same_call or bool(loops.later(context, culprit, needed))
        if renewed and not outside and (repeated or _updated_since(context, freed)):
            carriers = loops.carriers(context, node, origin, culprit)
        situation = "carried-state" if carriers else "" if repeated else "two-backwards"
        if repeated and not carriers and (outside or not renewed):
            # Rows of a Jacobian share one forward pass on purpose. Training steps do not.
            situation = "graph-outside-loop" if _updated_since(context, freed) else "two-backwards"
        if _updated_since(context, freed) and not _is_running_value(context, freed):
            situation, carriers = _by_what_learns(context, freed, repeated) or (situation, carriers)
        if situation == "two-backwards" and _is_in_loss(context, culprit):
            situation = "derivative-in-loss"

    builder = FindingBuilder(context)
    op = op_words(made.op) if made and made.op else graphs.op_name(node) if node else "an op"
    built = builder.event("saved", f"saved by {op}", f"`{op}` saves its values here", origin)
    first = builder.event("freed", "freed", "this backward frees them", culprit, primary=True)
    bridge = _bridge(context, freed) if freed and situation in ("", "carried-state") else None
    onward = None
    if bridge and bridge.user_frame.place not in [
        s.user_frame.place for s in (origin, needed) if s
    ]:
        onward = builder.event(
            "made", "carried on", "the next pass builds on the old graph here", bridge
        )
    second = builder.event(
        "needed", "backward", "needed again here" + loops.later(context, culprit, needed), needed
    )
    builder.link(built, first)
    carrier = (
        builder.node("tensor", ", ".join(carriers).replace("[:]", ""), "carries the old graph")
        if carriers
        else None
    )
    builder.sequence(built, carrier, onward, second)
    builder.link(first, second, "values are gone", broken=True)
    words = loops.words_for(carriers)
    headline, why, advice = filled(_EXPLANATIONS[situation], **words)
    missing = Missing(
        "The earlier backward call is not known.",
        "The line that built the freed part is not known.",
    )
    return [
        builder.finish(
            Explanation(headline, why, advice),
            situation,
            missing,
            culprit=culprit,
            origin=origin,
            carriers=carriers,
            backward=pictures.backward_graph(context, node, "saved", 0 if origin else None),
            needs=_needs(context, node if context.recorder else None),
        )
    ]


def _bridge(context: RunContext, freed: Event) -> Site | None:
    """The one line at which an op after the earlier backward takes a result from before it."""

    def clock(node: Node | None) -> int | None:
        event = context.event_of(node)
        return event.clock if event else None

    sites = [
        context.site(context.event_of(node))
        for node in context.graph
        if (clock(node) or -1) > freed.clock
        and any((clock(child) or freed.clock) < freed.clock for child, _ in node.next_functions)
    ]
    places = {site.user_frame.place: site for site in sites if site}
    return next(iter(places.values())) if len(places) == 1 else None


def _is_in_loss(context: RunContext, call: Site) -> bool:
    """Whether what this call of `autograd.grad` gave leads to the loss, and not into a model on the
    way, as an adversarial input does."""
    for node in context.graph:
        if (event := context.event_of(node)) is None:
            continue
        cuts = (cut.event for cut in event.cuts)
        sites = (context.site(one) for one in cuts if one and one.op == "autograd.grad")
        if any(site and site.frames[-1].place == call.frames[-1].place for site in sites):
            later = filter(None, map(context.event_of, graphs.path_to_root(context.graph, node)))
            layers = (one.module[1] for one in later if one.module and one.module != event.module)
            if all(layer.__name__.endswith("Loss") for layer in layers):
                return True
    return False


def _is_running_value(context: RunContext, freed: Event) -> bool:
    """Whether a function stores a value that it computes from the one that it stored before."""
    site = _bridge(context, freed)
    tree = site and context.sources.unit_of(site.user_frame).tree
    if not (site and tree) or site.user_frame.function == "<module>":
        return False
    return any(
        syntax.container_of(target) in ast.unparse(cast(ast.Assign, statement).value)
        for statement in syntax.statements_at(tree, site.user_frame.line)
        for target in assignments.targets(statement)
        if not isinstance(target, ast.Name)
    )


def _by_what_learns(
    context: RunContext, freed: Event, repeated: bool
) -> tuple[str, tuple[str, ...]] | None:
    """Whether to detach the old part or to compute it again depends on what is behind it."""
    assert context.recorder is not None
    current = context.recorder.timeline.backward
    old = crossings.find(context, lambda node: node.metadata.get(_FREED_BY, current) is not current)
    if not old.names:
        return None
    if crossings.is_constant(context, old, freed.clock):
        made = (context.site(context.event_of(node)) for node in old.nodes)
        is_outside = all(loops.built_outside_loop(context, site, context.failure) for site in made)
        return ("old-constant", old.names) if repeated and is_outside else None
    if repeated:
        return "computed-once", old.names
    is_updated = any(crossings.is_updated(context, leaf, freed.clock) for leaf in old.leaves)
    return "reused-after-step" if is_updated else "shared-output", old.names


def _freed_node(context: RunContext) -> tuple[Node | None, Event | None]:
    """The node that was hit, and the earlier pass that freed it."""
    if context.recorder is None:
        first = next((n for n in context.running_order if _is_freed(context, n)), None)
        return first if context.event_of(first) else None, None
    current = context.recorder.timeline.backward
    for node in context.failed_nodes or [n for n in context.running_order if _is_freed(context, n)]:
        event = node.metadata.get(_FREED_BY)
        if event not in (None, current) and event.owner is context.recorder.timeline.token:
            return node, event
    # The failed pass has itself freed the nodes that ran, and a recorded one would have been named.
    freed = [node for node in context.running_order if _is_freed(context, node)]
    older = [node for node in freed if not context.event_of(node)]
    hit = next(iter(context.failed_nodes or older or freed), None)
    made = None if hit is None else internals.sequence_nr(hit)
    passes = context.recorder.timeline.light_passes.values()
    later = [event for event in passes if made is not None and event.sequence_nr > made]
    return hit, later[0] if len(later) == 1 else None


def _is_freed(context: RunContext, node: Node) -> bool:
    if "CopySlices" in node.name():
        return True
    saved = list(context.saved_by(node))
    return bool(saved) and all(one.tensor is None for one in saved)


def _new_forward(context: RunContext, freed: Event) -> bool:
    """Whether the failing graph has work that was done after the earlier backward."""
    return any((made := context.event_of(n)) and made.clock > freed.clock for n in context.graph)


def _updated_since(context: RunContext, freed: Event) -> bool:
    """Whether a leaf of the graph has been written since the earlier backward."""
    leaves = map(internals.leaf_of, context.graph)
    return any(crossings.is_updated(context, leaf, freed.clock) for leaf in leaves)


def _needs(context: RunContext, node: Node | None) -> ReplayNeeds:
    """Without a recording, any freed node may be the one, and any tracked variable its loss."""
    freed = [node] if node else [n for n in context.running_order if _is_freed(context, n)]
    tracked = [name for name in context.names.tensors if internals.grad_fn(name.value) is not None]
    variables = frozenset(
        name.root
        for name in tracked[:64]
        if name.is_global and not context.graph.keys().isdisjoint(_inner_nodes(name.value))
    )
    needs = needs_for.paths_to(context, *freed[:1], *freed[-1:], *context.running_order[:1])
    needs |= needs_for.calls_of("backward", "grad", "manual_backward")
    return needs | ReplayNeeds(variables=variables, spans_steps=True)


def _inner_nodes(tensor: torch.Tensor) -> list[object]:
    nodes = graphs.walk([internals.grad_fn(tensor)], 2000)
    return [node for node in nodes if internals.leaf_of(node) is None]


def retain_the_graph(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.situation == "two-backwards" and finding.culprit:
        document, node = documents.open(finding.culprit.user_frame)
        if method_name(node) in ("backward", "grad", "manual_backward"):
            changes = document.set_keyword(node, "retain_graph", "True")
            yield document.candidate("keep the graph for the second backward", changes)


def create_the_graph(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.situation == "derivative-in-loss":
        document, node = documents.open_user_line(finding.culprit)
        if isinstance(node, cst.Call) and method_name(node) == "grad":
            yield paths.creating_graph(document, node)


RULE = Rule(
    "backward-twice",
    "Backward frees each saved tensor as soon as it has used it. A graph is good "
    "for one backward pass, so every pass needs a forward pass of its own.",
    (
        ("", r"Trying to backward (?:through the graph (?:a )?second|an extra) time"),
        ("", r"Calling register_hooks on a saved tensor after it has been freed"),
    ),
    explain,
    observers=(FreedNodeObserver,),
    fixing=FixPolicy(
        (retain_the_graph, create_the_graph), reuse.BY_SITUATION, Meaning(keep_graph=True)
    ),
)
