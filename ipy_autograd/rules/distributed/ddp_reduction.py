"""DistributedDataParallel gets no gradient for a parameter, or gets two."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...code import syntax
from ...code.source import is_users
from ...fixes.policy import FixPolicy
from ...needs import ReplayNeeds
from ...objects import look_up, variables_of
from ...patches import Function, Patches
from ...record.context import RunContext
from ...record.evidence.ledger import Ledger, Mode
from ...record.evidence.records import Event
from ...record.observer import BackwardPass, Observer, Observers
from ...record.observers.cuts import CutObserver, mark_of
from ...render.words import listed
from ...report import MAX_SUSPECTS, Finding, Site
from ...torchapi import graphs, internals, ops, patch_points
from ...torchapi.calls import tensors_in
from ...torchapi.internals import Node
from ..analysis import assignments, cutting
from ..builder import Explanation, FindingBuilder, Missing
from ..fixers import wrappers
from ..rule import Rule

_WAITS = "DDP waits for a gradient for every parameter before it averages them."
_ONCE = "DDP averages a gradient as soon as it comes, and takes only one for each forward pass."
_UNUSED = "If that is meant, freeze them, or build DDP with `find_unused_parameters=True`."
# What the line did, why, advice.
_EXPLANATIONS = {
    "left-out": (
        "this loss leaves their output out",
        f"The model returned an output that was computed from them, and the loss does not use it. {_WAITS}",
        f"Use that output in the loss. {_UNUSED.replace('that', 'leaving it out')}",
    ),
    "never-used": (
        "they are made here",
        f"No other method of their module mentions them. {_WAITS}",
        "Remove them, or freeze them before you build DDP.",
    ),
    "unused": ("", f"The previous backward pass did not reach them. {_WAITS}", _UNUSED),
    "checkpoint": (
        "this checkpoint runs a backward pass of its own",
        f"A parameter is used both in this call of a reentrant checkpoint and outside it. {_ONCE}",
        "Pass `use_reentrant=False` to `checkpoint`.",
    ),
    "outside": (
        "they are used here, outside the model's forward pass",
        f"DDP took them for unused, and then a gradient came. {_ONCE}",
        "Move this use into the model's `forward`.",
    ),
    "twice": ("", _ONCE, ""),
}
_INDICES = re.compile(r"receive grad for rank \d+: ([\d ]+)|Parameter at index (\d+)")


class _Blame(NamedTuple):
    """The situation, and its guilty line."""

    situation: str
    site: Site | None = None
    suspects: tuple[Site, ...] = ()


class ReductionObserver(Observer):
    """Notes what the latest output of a DDP model hangs on, and where the latest loss was made."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self.returned: set[int] = set()
        """The ids of the leaves behind the output."""
        self.loss: Event | None = None

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        if torch.distributed.is_available():
            patches.wrap(*patch_points.DDP_FORWARD, self._forward, when)

    def on_light(self) -> None:
        self.returned, self.loss = set(), None

    def _forward(self, forward: Function, *args: object, **kwargs: object) -> object:
        output = forward(*args, **kwargs)
        if self.ledger.mode is not Mode.LIGHT and torch.is_grad_enabled():
            self.ledger.containment.run(self._note, output)
        return output

    def _note(self, output: object) -> None:
        parts = list(output.values()) if isinstance(output, dict) else [output]
        self.returned, self.loss = _leaves_behind(tensors_in(parts)), None

    def before_backward(self, backward: BackwardPass) -> None:
        if not self.returned or not backward.accumulates or internals.in_backward():
            return
        node = next(iter(backward.graph), None)
        while node is not None and graphs.op_name(node) in ops.SCALINGS and len(_inputs(node)) == 1:
            node = _inputs(node)[0]  # by a scaler, or for accumulation
        self.loss = self.ledger.timeline.event_of(node)


def _inputs(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def _leaves_behind(tensors: list[torch.Tensor]) -> set[int]:
    return set(map(id, graphs.leaves_behind(tensors)))


def explain(context: RunContext) -> list[Finding]:
    assert context.message is not None
    is_unused = context.message.situation == "unused"
    model, parameters = _parameters(context)
    blame = _Blame(context.message.situation)
    if parameters and model is not None:
        blame = _unused(context, model, parameters) if is_unused else _twice(context, parameters[0])
    text, why, advice = _EXPLANATIONS.get(blame.situation, ("", "", ""))
    if blame.situation == "unused" and parameters and (cut := _cut(context, parameters[0])).site:
        blame = _Blame(cut.situation, cut.site)
        text, why, advice = cut.label, f"{cut.why} {_WAITS}", cut.advice
    names = [name for parameter in parameters if (name := context.name(parameter))]
    subject = listed(names, len(parameters)) if names else "a parameter"
    outcome = "got no gradient in the previous iteration" if is_unused else "got a gradient twice"

    builder = FindingBuilder(context)
    leaf = builder.node("tensor", names[0] if names else "parameter")
    cause = builder.event("cut", "cause", text, blame.site, True)
    refused = builder.event("needed", "DDP", "DDP notices it here", context.failure)
    builder.link(leaf, cause)
    builder.link(cause, refused, "no gradient" if is_unused else "two gradients", broken=True)
    is_recordable = blame.situation in ("left-out", "checkpoint")
    rebuild = "This DDP object is now stuck in that iteration: wrap the model in a new one."
    return [
        builder.finish(
            Explanation(f"{subject} {outcome}", why, advice),
            blame.situation,
            Missing("The line that did this was not seen." if is_recordable else None),
            culprit=blame.site,
            suspects=blame.suspects,
            needs=ReplayNeeds(spans_steps=is_unused),
            notes=[rebuild],
        )
    ]


def _parameters(context: RunContext) -> tuple[nn.Module | None, list[torch.Tensor]]:
    """The wrapped model, and those of its parameters that the message gives the indices of."""
    assert context.message is not None
    known = (name.value for name in context.names.modules.values())
    running = [v for v in context.torch_locals() if type(v) is DistributedDataParallel]
    found = running[-1:] or [v for v in known if issubclass(type(v), DistributedDataParallel)]
    if len(found) != 1:
        return None, []
    model, text = found[0].module, context.message.text
    ignored = found[0].parameters_to_ignore
    every = [(n, p) for n, p in model.named_parameters() if p.requires_grad and n not in ignored]
    indices = {int(i) for groups in _INDICES.findall(text) for i in "".join(groups).split()}
    return model, [parameter for index, (_, parameter) in enumerate(every) if index in indices]


def _cut(context: RunContext, parameter: torch.Tensor) -> cutting.CutBlame:
    observer = context.observed(CutObserver)
    cuts = (
        [cut for cut in observer.cuts if cut.kind == "op" and not cut.discrete] if observer else []
    )
    return cutting.judge(context, cuts, mark_of(parameter))


def _unused(context: RunContext, model: nn.Module, parameters: list[torch.Tensor]) -> _Blame:
    wanted, observer = set(map(id, parameters)), context.observed(ReductionObserver)
    if observer and observer.loss and wanted & observer.returned:
        return _Blame("left-out", context.site(observer.loss))
    if not (observer and observer.loss) and (site := _loss_without(context, wanted)):
        return _Blame("left-out", None, (site,))
    owner, path = model, next(n for n, p in model.named_parameters() if p is parameters[0])
    for attribute in path.split("."):
        part = getattr(owner, attribute)
        lines = assignments.in_methods(context, type(owner))
        made = assignments.in_constructor(context, type(owner), attribute)
        uses = [x for x in lines if not x.function.endswith(".__init__")]
        is_dynamic = any(re.search("getattr|children|modules", syntax.callee(x.node)) for x in uses)
        uses = [x for x in uses if getattr(x.node, "attr", None) == attribute]
        held = part.parameters() if isinstance(part, nn.Module) else [part]
        if all(id(p) in wanted or not p.requires_grad for p in held):
            if len(made) == 1 and not (uses or is_dynamic):
                return _Blame("never-used", made[0].site(context))
            return _Blame("unused", suspects=tuple(x.site(context) for x in uses[:MAX_SUSPECTS]))
        owner = part
    return _Blame("unused")


def _loss_without(context: RunContext, wanted: set[int]) -> Site | None:
    """From the variables that the last iteration left: a loss, and an output that it lacks."""
    frame = next((f for f in reversed(context.frames) if is_users(f.f_code)), None)
    outputs = [name.value for name in context.names.tensors if name.path == name.root]
    if frame is None or context.failure is None or not wanted & _leaves_behind(outputs):
        return None
    failing = context.failure.user_frame
    unit = context.sources.unit_of(failing)
    nodes = (
        list(syntax.walk_scope(syntax.path_in_scope(unit.tree, failing.line)[0]))
        if unit.tree
        else []
    )
    roots = {
        n for node in nodes if syntax.callee(node) == "backward" for n in syntax.names_in(node)
    }
    losses = {name: look_up(ast.Name(name), variables_of(frame)) for name in roots}
    found = [
        node
        for node in nodes
        for name in set(map(ast.unparse, assignments.targets(node))) & roots
        if internals.is_tensor(loss := losses[name]) and not wanted & _leaves_behind([loss])
    ]
    line = assignments.Line(unit, found[0], failing.function) if len(found) == 1 else None
    return line.site(context) if line else None


def _twice(context: RunContext, parameter: torch.Tensor) -> _Blame:
    running = [value for value in context.torch_locals() if internals.is_node(value)]
    if checkpoints := [node for node in running if internals.is_reentrant_checkpoint(node)]:
        return _checkpoint(context, checkpoints[-1:])
    users = (n for n in context.graph if any(internals.leaf_of(c) is parameter for c in _inputs(n)))
    events = [event for node in users if (event := context.event_of(node))]
    observer = context.observed(ReductionObserver)
    if (
        len(events) == 1
        and observer
        and observer.returned
        and id(parameter) not in observer.returned
    ):
        return _Blame("outside", context.site(events[0]))
    checkpoints = list(filter(internals.is_reentrant_checkpoint, context.graph))
    return _checkpoint(context, checkpoints) if checkpoints else _Blame("twice")


def _checkpoint(context: RunContext, nodes: Iterable[Node]) -> _Blame:
    """The call that made these nodes, or without a recording the calls that can have."""
    sites = [site for node in nodes if (site := context.site(context.event_of(node)))]
    lines = () if sites else assignments.calls(context, context.failure)
    suspects = [line.site(context) for line in lines if _may_checkpoint_reentrantly(line.node)]
    distinct = tuple({site.frames[-1].place: site for site in sites or suspects}.values())
    if sites and len(distinct) == 1:
        return _Blame("checkpoint", distinct[0])
    return _Blame("checkpoint", None, distinct[:MAX_SUSPECTS])


def _may_checkpoint_reentrantly(call: ast.AST) -> bool:
    is_call = re.fullmatch(
        r"checkpoint(_sequential)?|gradient_checkpointing_enable", syntax.callee(call)
    )
    return bool(is_call) and not re.search(r"use_reentrant'?[=:] ?False", ast.unparse(call))


RULE = Rule(
    "ddp-reduction",
    "DistributedDataParallel averages each parameter's gradient across the ranks during backward. "
    "It expects exactly one gradient for every parameter after each forward pass.",
    (
        ("unused", r"Expected to have finished reduction in the prior iteration"),
        ("twice", r"Expected to mark a variable ready only once"),
    ),
    explain,
    observers=(ReductionObserver, CutObserver),
    fixing=FixPolicy(wrappers.FIXERS, needs_culprit=False),
)
