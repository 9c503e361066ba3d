"""Autograd was asked for something that it does not do."""

from __future__ import annotations

import itertools
import linecache
import operator
import re
import types
from typing import NamedTuple

import torch

from ...code import syntax
from ...code.source import entries, is_torch, is_users
from ...fixes.policy import FixPolicy
from ...needs import ReplayNeeds
from ...objects import look_up, look_up_path, variables_of
from ...record.context import RunContext
from ...record.observers.dtypes import DtypeObserver
from ...report import MAX_SUSPECTS, Finding, Site
from ...torchapi import graphs, internals
from ...torchapi.calls import tensors_in
from ...torchapi.internals import Node
from .. import needs_for
from ..analysis import assignments, gradchecks
from ..builder import (
    Explanation,
    FindingBuilder,
    Missing,
    details_of,
    facts_of,
    filled,
    quoted,
    with_frame,
)
from ..fixers import misuse
from ..rule import Rule
from .refusals import REFUSALS, Guilty, is_inside_a_model

_OP = re.compile(
    r"derivative for '?(?:aten::)?([\w: ]+?)'? is|In-place (\w+)|forward AD with _?(\w+?)(?:_forward)? "
)
_NOT_THE_NODES_FAULT = re.compile(
    r"(?i)out of memory|allocate memory|\b(?:CUDA|HIP|NCCL|gloo|cuDNN|cuBLAS)\b|CU\w+_STATUS|worker"
)


class _Blame(NamedTuple):
    """The guilty line, and what is said beside it."""

    site: Site | None
    text: str = "made here"
    node: Node | None = None
    suspects: tuple[Site, ...] = ()


def confirm(error: BaseException, situation: str) -> bool:
    frames = [entry.tb_frame for entry in entries(error.__traceback__)]
    if situation.startswith("gradcheck"):
        with internals.unobserved():
            check = gradchecks.of(frames)
        return not check.functions and check.is_precise == (situation == "gradcheck")
    if situation == "device-numpy":
        with internals.unobserved():
            return any(tensor.requires_grad for tensor in _converted(frames[-1]))
    if situation == "no-gradient":
        return not is_inside_a_model(error)
    if situation == "target-dtype":
        return any(is_torch(f.f_code.co_filename) and "target" in f.f_locals for f in frames)
    if situation in ("mixed-dtypes", "in-backward"):
        in_engine = any(map(internals.is_engine, frames))
        is_foreign = _NOT_THE_NODES_FAULT.search(error.args[0]) or internals.is_from_compiler(error)
        return in_engine and not is_foreign
    return True


def _converted(frame: types.FrameType) -> list[torch.Tensor]:
    """What a failed line calls `.numpy()` on, as far as its variables show."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    paths = re.findall(r"""([\w.\[\]'"]+)\.numpy\(""", line)
    return tensors_in(look_up_path(path, variables_of(frame)) for path in paths)


def explain(context: RunContext) -> list[Finding]:
    assert context.message is not None
    situation, text = context.message.situation, context.message.text
    if situation == "captured" and _is_in_batch_norm(context):
        situation = "batch-norm"
    tensor = _subject(context, situation)
    maker = None if tensor is None else internals.grad_fn(tensor)
    blame, needs = _blame(context, situation, maker), _needs(context, situation, maker)
    if REFUSALS[situation].guilty is Guilty.OPERAND:
        record = None if tensor is None else context.record(tensor)
        blame = _Blame(context.site(record.lineage()[0].event if record else None))
    name = None if tensor is None else context.own_name(tensor)
    named = _OP.search(text)
    op = graphs.op_name(blame.node) if blame.node else ""
    op = named[named.lastindex or 0] if named else op
    refusal = REFUSALS[situation]
    if situation == "derivative" and op.endswith("_backward"):
        op = op.removesuffix("_backward").lstrip("_")
        refusal = refusal._replace(headline="`{op}` has no second derivative")
    texts = (refusal.headline, refusal.why, refusal.advice)
    headline, why, advice = filled(
        (part if op else part.replace("`{op}`", "an op") for part in texts),
        name=quoted(name, "this tensor"),
        op=op,
        message=text.partition("\n")[0][:300].rstrip(". "),
    )

    builder, culprit = FindingBuilder(context), blame.site
    came_in = _conversion(context, blame.node) if situation == "mixed-dtypes" else None
    start = None
    if came_in is not None and culprit is not None:
        start = builder.event("made", "float64", "float64 comes in here", came_in, True)
    is_failing_line = culprit is context.failure
    made = context.site(context.event_of(blame.node)) if is_failing_line else culprit
    if made is not None or tensor is not None:
        is_guilty = not (is_failing_line or start)
        title, details = name or op or "cause", details_of(tensor)
        node = builder.event("made", title, blame.text, made, is_guilty, details=details)
        builder.link(start, node)
        start, culprit = node, came_in or culprit
    refused = builder.event("needed", "refused", "refused here", context.failure, is_failing_line)
    builder.link(start or builder.node("op", "call"), refused, broken=True)
    return [
        builder.finish(
            Explanation(headline, why, advice),
            situation,
            Missing("The line that set this up is not known."),
            culprit=culprit,
            suspects=blame.suspects,
            tensors=() if tensor is None else (facts_of(name, tensor),),
            needs=needs_for.fault_in(context, tensor) | needs,
        )
    ]


def _is_in_batch_norm(context: RunContext) -> bool:
    running = [frame.f_locals.get("self") for frame in context.frames if "self" in frame.f_locals]
    modules = [value for value in running if issubclass(type(value), torch.nn.Module)]
    return bool(modules) and issubclass(type(modules[-1]), internals.BATCH_NORM)


def _needs(context: RunContext, situation: str, maker: Node | None) -> ReplayNeeds:
    order, guilty = context.running_order, REFUSALS[situation].guilty
    nodes = {Guilty.NODE: (*order[:1], *order[-1:]), Guilty.MAKER: (maker,)}.get(guilty)
    return needs_for.paths_to(context, *nodes) if nodes else ReplayNeeds()


def _blame(context: RunContext, situation: str, maker: Node | None) -> _Blame:
    assert context.message is not None
    guilty = REFUSALS[situation].guilty
    if guilty is Guilty.NODE and (context.in_backward or context.roots):
        failed = next(iter(context.failed_nodes), None)
        node = internals.forward_node(failed) or failed
        if situation == "in-backward" and _is_in_users_backward(context):
            return _Blame(context.failure, "its backward is what runs below", node)
        event = context.event_of(node) or context.failed_event
        return _Blame(context.site(event), "the backward of this is what fails", node)
    if guilty is Guilty.MAKER:
        return _Blame(context.site(context.event_of(maker)), node=maker)
    if guilty is Guilty.COMPILATION:
        return _compilation(context)
    if guilty is Guilty.CTX_CALL and (site := _ctx_call(context)):
        return _Blame(site, "the tensor is given to `ctx` here")
    if guilty is Guilty.UNKNOWN or "invalid gradient" in context.message.text:
        return _Blame(None, node=maker)
    return _Blame(context.failure, node=maker)


def _is_in_users_backward(context: RunContext) -> bool:
    """Whether the error came from a hook or a custom backward of the user's."""
    inside = itertools.dropwhile(lambda f: not internals.is_engine(f), context.frames)
    return any(is_users(frame.f_code) for frame in inside)


def _conversion(context: RunContext, node: Node | None) -> Site | None:
    """Where the one float64 operand of a node first had that dtype."""
    saved = (one.tensor for one in (context.saved_by(node) if node else ()))
    wide = [context.memory(t) for t in saved if t is not None and t.dtype == torch.float64]
    return context.site(wide[0].converted) if len(wide) == 1 and wide[0] else None


def _ctx_call(context: RunContext) -> Site | None:
    assert context.message is not None
    method = next(iter(re.findall(r"^(?:save_for|mark)_\w+", context.message.text)), "mark_dirty")
    applied = (f.f_locals.get("cls") for f in context.frames[::-1] if f.f_code.co_name == "apply")
    called = getattr(getattr(context.syntax_at(context.failure), "func", None), "value", None)
    named = called and look_up(called, context.namespace)  # from torch 2.14, `apply` has no frame
    kind = next((kind for kind in (*applied, named) if isinstance(kind, type)), None)
    lines = assignments.in_methods(context, kind, ("forward", "setup_context")) if kind else []
    found = [line for line in lines if syntax.callee(line.node) == method]
    return (
        with_frame(context.failure, found[0].site(context).frames[0]) if len(found) == 1 else None
    )


def _compilation(context: RunContext) -> _Blame:
    """The call of the compiled code if that was recorded, or else the one line that compiles."""
    running = [
        v for v in context.torch_locals() if internals.is_node(v) and internals.is_compiled(v)
    ]
    for node in map(internals.forward_node, (*context.failed_nodes, *running)):
        if node and internals.is_compiled(node) and (site := context.site(context.event_of(node))):
            inside = (isinstance(context.sources.node_at(f), syntax.SCOPES) for f in site.frames)
            count = sum(
                1 for _ in itertools.takewhile(operator.not_, inside)
            )  # compiled frames have no lines
            return _Blame(Site(site.frames[: count or 1]), "compiled code is called here")
    sites = [line.site(context) for line in assignments.compilations(context)]
    if (
        len(sites) == 1
    ):  # the error proves that compiled code ran, and a replay would run it eagerly
        return _Blame(sites[0], "it is compiled here")
    return _Blame(None, suspects=tuple(sites[:MAX_SUSPECTS]))


def _subject(context: RunContext, situation: str) -> torch.Tensor | None:
    """The tensor that was unsuitable."""
    if situation == "non-scalar":
        return next(iter(context.roots), None)
    if situation == "optimize":
        found = [frame.f_locals.get("param") for frame in context.frames[-1:]]
        return next(filter(internals.is_tensor, found), None)
    if situation in ("numpy", "device-numpy", "flag", "deepcopy"):
        return next((t for t in context.operands if t.requires_grad), None)
    if situation == "target-dtype":
        return next((t for t in context.operands if not t.is_floating_point()), None)
    return next(iter(context.operands), None) if situation == "no-gradient" else None


RULE = Rule(
    "api-misuse",
    "Autograd differentiates one real number with respect to floating-point leaves, "
    "through ops that it has recorded.",
    tuple((name, pattern) for name, one in REFUSALS.items() for pattern in one.patterns),
    explain,
    observers=(DtypeObserver,),
    confirm=confirm,
    fixing=FixPolicy(misuse.FIXERS),
)
