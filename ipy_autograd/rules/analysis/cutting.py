"""From the cuts behind a tensor to the one line to blame, shared by the kinds that lack a path."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from ...code import syntax
from ...code.source import Role, role_of
from ...libraries import huggingface, pytorch_lightning
from ...needs import ReplayNeeds
from ...record.context import RunContext
from ...record.evidence.records import Cut
from ...record.observers.cuts import mark_of
from ...report import Site
from ...torchapi import internals, ops
from .. import needs_for
from ..builder import filled, op_words, with_frame
from . import flow

_EXPLANATIONS = {
    "detach": (
        "`{op}` returns the values without their history.",
        "Remove the `{op}` on this path.",
    ),
    "escape": (
        "`{op}` turns the tensor into plain numbers, which have no history.",
        "Keep the value a tensor, and compute with torch ops all the way to the loss.",
    ),
    "exported": (
        "The values leave torch after `{op}`, and come back without their history.",
        "Keep the value a tensor, and compute with torch ops all the way to the loss.",
    ),
    "rebuilt": (
        "`{op}` copies the numbers into a new tensor that has no history.",
        "Use `torch.stack` or `torch.cat` to join tensors, and `.clone()` to copy one.",
    ),
    "discrete": (
        "`{op}` gives integers or booleans, which have no gradient.",
        "Give the loss the scores themselves, or use a soft version such as a softmax average.",
    ),
    "compared": (
        "A comparison gives booleans, which have no gradient.",
        "Use a soft version, such as the sigmoid of the difference.",
    ),
    "gradient": (
        "`autograd.grad` returns a gradient without history unless it is asked for one.",
        "Pass `create_graph=True`.",
    ),
    "constant-gradient": (
        "This derivative is a constant, so it has no history even with `create_graph=True`. That is "
        "so for a function that is linear in its input, and has no weights.",
        "The next derivative is zero: use zeros for it where this one does not require grad.",
    ),
    "sparse": (
        "`_values()` returns a sparse tensor's values without their history.",
        "Use `.coalesce().values()`.",
    ),
    "gathered": (
        "`{op}` fills its outputs with copies that have no history.",
        "After the call, put this rank's own tensor back into its slot: "
        "`outputs[dist.get_rank()] = tensor`.",
    ),
    "untracked": ("`{op}` returns a tensor without history.", ""),
    "flat": ("`{op}` keeps a graph, but its derivative is zero everywhere.", ""),
    "rounded": (
        "`{op}` keeps a graph, but its derivative is zero everywhere.",
        "Use a smooth version, or pass the gradient straight through: `x + (x.{op}() - x).detach()`.",
    ),
    "normal": (
        "`torch.normal` keeps a graph, but sends back only zeros.",
        "Draw the noise apart: `mean + std * torch.randn_like(mean)`.",
    ),
    "sample": (
        "`{distribution}.sample()` draws without building a graph.",
        "Use `rsample()`, which passes gradients on to the distribution's parameters.",
    ),
    "rewrapped": (
        "`nn.Parameter` makes a new leaf, without the history of the tensor that it is given.",
        "Use the computed tensor as it is, as `torch.func.functional_call` can.",
    ),
    "sample-only": (
        "`{distribution}.sample()` draws without building a graph, and there is no `rsample()`.",
        "Weight `log_prob` of the draw by its reward, or use a relaxed distribution.",
    ),
    "mode": (
        "Grad mode was off during the forward pass, so no graph was built.",
        "Run the forward pass with grad mode on.",
    ),
    "checkpoint": (
        "A reentrant checkpoint builds a graph only if one of its inputs requires grad, and none does.",
        "Pass `use_reentrant=False`.",
    ),
    "cast": ("`{op}` gives integers or booleans, which have no gradient.", ""),
    "library-mode": ("`{package}` computes this with grad mode off, so no graph was built.", ""),
    "called-back": (
        "`{package}` turns grad mode off before it calls your code, so no graph was built.",
        "Put that code under `with torch.enable_grad():`.",
    ),
    "inference": (
        "Inference mode builds no graph, not even under `torch.enable_grad()`.",
        "Run the forward pass outside inference mode.",
    ),
    "lightning": (
        "Lightning evaluates in inference mode, which builds no graph, not even under "
        "`torch.enable_grad()`.",
        "Build the `Trainer` with `inference_mode=False`, and compute under `torch.enable_grad()`.",
    ),
    "frozen": (
        "Every parameter on the way to the loss is frozen.",
        "Turn `requires_grad` back on for the parameters that should learn.",
    ),
    "adapter": (
        "peft loads an adapter frozen, for inference, unless it is told otherwise.",
        "Pass `is_trainable=True` when you load it.",
    ),
    "inactive-adapter": (
        "peft trains only the active adapter, and has frozen the one that the forward pass uses.",
        "Call `set_adapter` with the name of the adapter to train.",
    ),
}
_BY_OP = {
    "autograd.grad": "gradient",
    internals.SPARSE_VALUES: "sparse",
    **dict.fromkeys(("detach", ".data"), "detach"),
    "nn.Parameter": "rewrapped",
    **dict.fromkeys(ops.FROM_PYTHON, "rebuilt"),
    **dict.fromkeys(("long", "int", "bool", "byte", "short"), "cast"),
    **dict.fromkeys(("lt", "le", "gt", "ge"), "compared"),  # a parameter on the right swaps them
    **dict.fromkeys(ops.GATHERS, "gathered"),
}
_FLAT = {
    "normal": "normal",
    **dict.fromkeys(("round", "floor", "ceil", "trunc", "sign"), "rounded"),
}
_MOST_ROUND_TRIPS = 3
_CUTTING = needs_for.calls_of(*ops.CUTTING_CALLS)
GRAD_MODE_OFF = ("mode", "library-mode", "called-back", "inference", "lightning")
FROZEN = ("frozen", "adapter", "inactive-adapter")


@dataclass
class CutBlame:
    """The cut that is to blame, and what to say of it."""

    site: Site | None
    situation: str = ""
    op: str = ""
    why: str = ""
    advice: str = ""
    unknown: str = "The line that cut the path is not known."
    suspects: tuple[Site, ...] = ()
    """If several lines cut it."""
    needs: ReplayNeeds = _CUTTING

    @property
    def label(self) -> str:
        if self.situation in FROZEN:
            return "`requires_grad` is turned off here"
        is_mode = self.situation in GRAD_MODE_OFF
        return "grad mode is turned off here" if is_mode else "the path is cut here"


def judge(context: RunContext, cuts: Iterable[Cut], behind: int | None = None) -> CutBlame:
    """The cut to blame, if just one line can be. With `behind`, only cuts that this mark fed."""
    cuts = [cut for cut in resolved(context, cuts) if behind is None or behind in cut.upstream]
    wanted = set(map(mark_of, context.inputs or context.optimized.values()))
    cuts = [cut for cut in cuts if not wanted.isdisjoint(cut.upstream)] or cuts
    targets, others = ([cut for cut in cuts if cut.is_target is side] for side in (True, False))
    models = [{mark for cut in side for mark in cut.upstream} for side in (targets, others)]
    may_be_swapped = all(c.kind == "mode" for c in others) and any(c.kind == "op" for c in targets)
    may_be_swapped &= models[0].isdisjoint(models[1])  # as in `mse_loss(teacher, student)`
    cuts = cuts if may_be_swapped else others or cuts
    for keep in (lambda cut: cut.kind != "frozen", lambda cut: not cut.discrete):
        cuts = [cut for cut in cuts if keep(cut)] or cuts
    needs = _CUTTING | needs_for.storages(context, *(cut.subject for cut in cuts))
    needs |= ReplayNeeds(earlier=any(cut.kind == "mode" and cut.event is None for cut in cuts))
    sites = [_site(context, cut) for cut in cuts]
    places = {site and site.user_frame.place: site for site in sites}
    if len(places) > 1:
        return CutBlame(
            None,
            why="Everything that it was computed from has been cut off from the graph.",
            unknown="Several lines cut it, and any may be meant to.",
            suspects=tuple(filter(None, places.values())),
            needs=needs,
        )
    if not cuts:
        return CutBlame(None)
    cut, site = cuts[0], sites[0]
    op = op_words(cut.event.op) if cut.event else ""
    situation = _situation(context, cut, op, site)
    words = {"op": op, "package": site and site.frames[-1].package}
    words["distribution"] = cut.distribution and cut.distribution[0]
    why, advice = filled(_EXPLANATIONS[situation], **words)
    return CutBlame(
        site, situation, "compare" if situation == "compared" else op, why, advice, needs=needs
    )


def _situation(context: RunContext, cut: Cut, op: str, site: Site | None) -> str:
    package = site.frames[-1].package if site else ""
    if cut.distribution:
        return "sample" if cut.distribution[1] else "sample-only"
    if cut.kind == "op" and cut.has_escaped and _BY_OP.get(op) == "detach":
        return "exported"
    if cut.is_constant:
        return "constant-gradient"
    if cut.kind == "op":
        return _BY_OP.get(op) or ("discrete" if cut.discrete else "untracked")
    if cut.kind == "flat":
        return _FLAT.get(op, "flat")
    if cut.kind == "mode" and op == "checkpoint":
        return op
    if cut.kind == "mode" and op == "inference_mode":
        return "lightning" if package in pytorch_lightning.PACKAGES else "inference"
    if cut.kind == "mode" and package:
        first = context.site(cut.first_op)
        is_deeper = site and first and _users_depth(first) > _users_depth(site)
        return "called-back" if is_deeper else "library-mode"
    if cut.kind == "frozen" and site and package == "peft":
        return huggingface.peft_situation(site)
    return cut.kind


def _users_depth(site: Site) -> int:
    return sum(not frame.library for frame in site.frames)


def resolved(
    context: RunContext, cuts: Iterable[Cut], through_calls: bool = True, depth: int = 0
) -> list[Cut]:
    """Replace each return from Python by the escapes that feed it. See `flow.sources_of`."""
    found: list[Cut] = []
    for cut in cuts:
        if cut.kind != "entry":
            found.append(cut)
        elif depth < _MOST_ROUND_TRIPS:
            for escape in flow.sources_of(context, cut, through_calls):
                earlier = resolved(context, escape.inherited, through_calls, depth + 1)
                for one in earlier:
                    one.has_escaped = True
                found += earlier or [escape]
    return list(dict.fromkeys(found))


def _site(context: RunContext, cut: Cut) -> Site | None:
    site = context.site(cut.event)
    code = cut.event.decorated if cut.event else None
    if code is None or role_of(code.co_filename) is Role.NOISE:
        return site
    unit, shift = context.sources.locate(code)
    if unit.tree:
        for node in ast.walk(unit.tree):
            decorators = getattr(node, "decorator_list", None)
            if decorators and decorators[0].lineno == code.co_firstlineno + shift:
                for decorator in decorators:
                    name = syntax.callee(decorator) or getattr(decorator, "attr", "")
                    if name in ops.GRAD_MODE_SWITCHES:
                        return with_frame(
                            site, context.sources.frame_at(unit, decorator, code.co_name)
                        )
    return site
