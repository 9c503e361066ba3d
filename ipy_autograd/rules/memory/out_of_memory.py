"""An allocation has failed. The culprit is the line that keeps what grew, where there is one."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch

from ...code import syntax
from ...code.index import effects_of, scope_at
from ...code.source import Stack
from ...errors import OUT_OF_MEMORY
from ...fixes.edits.editing import Candidate, Documents, only
from ...fixes.edits.live import as_code
from ...fixes.policy import FixPolicy
from ...memory.census import STEP, Census, Share
from ...memory.usage import device_in, is_of_this_process, requested_in, usage_of
from ...needs import ReplayNeeds
from ...objects import look_up_path, tensors_near
from ...record.context import RunContext
from ...record.evidence.ledger import Ledger
from ...record.evidence.records import Event
from ...record.observer import Observer, Observers
from ...render.words import size_text
from ...report import MAX_SUSPECTS, DeviceMemory, Facts, Finding, Fix, FixStep, Site
from ...torchapi import graphs, internals, ops
from ..builder import Explanation, FindingBuilder
from ..rule import Rule
from . import estimates, keepers
from .failed_shape import failed_shape
from .graph_retained import keep_it_detached

_A_CAUSE = 0.25
"""A holder is a cause if it has this share of the memory that tensors take."""
_A_LEFTOVER = 0.1
_MAX_STACKS = 256
_ABSURD = 8
"""An allocation is absurd if it is beyond the device, and this many times the largest that succeeded."""


def explain(context: RunContext) -> list[Finding]:
    assert context.message is not None
    if context.recorder and context.recorder.ledger.is_replay:
        return []
    requested = requested_in(context.message.text)
    census = Census(context.namespace, context.error, device_in(context.message.text))
    holders, memory = usage_of(census, requested)
    case = _Case(context, census, memory)
    finding = (
        case.absurd() or case.pile() or case.evaluation() or case.older_model() or case.too_large()
    )
    if finding.facts.names and finding.culprit:
        name = finding.facts.names[0]
        holders = tuple(
            dataclasses.replace(h, site=finding.culprit) if h.name == name else h for h in holders
        )
    return [dataclasses.replace(finding, usage=(holders, memory), chain=type(finding.chain)())]


class _Case:
    """Each method gives the finding for one cause, if that is the cause."""

    def __init__(self, context: RunContext, census: Census, memory: DeviceMemory) -> None:
        self.context, self.census, self.memory = context, census, memory
        self.attributed = max(census.named_size, 1)
        self.step = census.share("activations", STEP)
        self.builder = FindingBuilder(context)
        self.device = "the host" if memory.device == "cpu" else f"`{memory.device}`"

    def _failed(self, primary: bool = False) -> None:
        size = size_text(self.memory.requested) if self.memory.requested else "memory"
        self.builder.label("needed", f"this asked for {size} more", self.context.failure, primary)

    def absurd(self) -> Finding | None:
        requested, sizes = (
            self.memory.requested,
            (i.size for s in self.census.shares for i in s.items),
        )
        if requested <= max(self.memory.total, _ABSURD * max(sizes, default=0)):
            return None
        self._failed(primary=True)
        why = f"That is more than all of the {size_text(self.memory.total)} of {self.device}."
        if shape := failed_shape(self.context, requested):
            why += f" The result has the shape {list(shape)}, with {math.prod(shape):,} elements."
        elif shapes := [
            str(list(one.shape)) for one in self.context.operands[:3] if not one.is_nested
        ]:
            why += f" Its operands have the shapes {', '.join(dict.fromkeys(shapes))}."
        advice = "Check the shapes for a broadcast that you did not mean, or compute it in parts."
        return self.builder.finish(
            Explanation(f"one tensor would take {size_text(requested)}", why, advice), "absurd"
        )

    def pile(self) -> Finding | None:
        piles = [share for share in self.census.shares if share.graphs]
        if not piles or sum(share.size for share in piles) < _A_CAUSE * self.attributed:
            return None
        pile = piles[0]
        function = self.census.reach.owners[pile.name].replace("<module>", "")
        path = pile.name.partition(" in ")[0]
        headline = f"`{path}` keeps {pile.graphs:,} graphs alive, which hold {size_text(pile.size)}"
        why = f"Each holds about {size_text(pile.size / pile.graphs)}."
        if any(one.device != self.census.device for one in self.census.reach.tensors[pile.name]):
            why += f" A tensor that was moved elsewhere still keeps its graph on {self.device}."
        if keepers.reaches_backward(self.context, path, function):
            self._failed()
            advice = (
                f"Your code may differentiate `{path}` later, which needs those graphs. Call "
                "`backward` on smaller parts of the loss, whose gradients add up, or checkpoint the model."
            )
            return self.builder.finish(Explanation(headline, why, advice), "accumulated")
        lines = keepers.keepers(self.context, path, function)
        keeper = lines[0] if len(lines) == 1 else None
        self.builder.label("written", "this keeps the tensor, and its graph with it", keeper, True)
        self._failed()
        advice = (
            "Keep the value without its graph: `.detach()`, or `.item()` for a number. A pass that needs "
            "no gradients can run under `torch.no_grad()`."
        )
        suspects = () if keeper else tuple(lines[:MAX_SUSPECTS])
        facts, needs = Facts(names=(path,)), ReplayNeeds(unused_graphs=path)
        return self.builder.finish(
            Explanation(headline, why, advice), "pile", suspects=suspects, facts=facts, needs=needs
        )

    def evaluation(self) -> Finding | None:
        context, failure = self.context, self.context.failure
        calls = (
            at for at, frame in enumerate(context.frames) if frame.f_code is internals.MODULE_CALL
        )
        first = next(calls, None)
        if first is None or failure is None or self.step is None or context.in_backward:
            return None
        saved = sum(item.size for item in self.step.items if item.part)
        is_training = vars(context.frames[first].f_locals["self"]).get("training", True)
        shown = {frame.f_code for frame in context.frames[:first]}
        outer = context.sources.frames(
            tuple(s for s in context.sources.stack_of(context.traceback) if s[0] in shown)
        )
        if (
            is_training
            or len(self.step.items) < 4
            or saved < _A_CAUSE * self.attributed
            or not outer
        ):
            return None
        if outer[-1].library or any(
            _differentiates_next(context, Site((f,))) for f in outer if not f.library
        ):
            return None
        self.builder.label(
            "made", "this builds a graph, although the model is in eval mode", Site(outer), True
        )
        self._failed()
        words = Explanation(
            f"an evaluation without `no_grad` holds {size_text(self.step.size)} of activations",
            "`eval()` does not turn gradients off, and no backward pass follows this call.",
            "Run the evaluation under `torch.no_grad()`.",
        )
        return self.builder.finish(words, "eval")

    def older_model(self) -> Finding | None:
        names = {name.path for name in self.census.reach.optimizers if "._" not in name.path}
        for name in (s.name for s in self.census.shares if s.role == "weights" and s.name in names):
            size = sum(share.size for share in self.census.shares if share.name == name)
            if size < _A_LEFTOVER * self.attributed or not self.census.reach.weights:
                continue
            built, is_in_use = _binding(self.context, name)
            self.builder.label(
                "made", "this optimizer is all that holds those weights", built, True
            )
            self._failed()
            words = Explanation(
                f"`{name}` keeps an older model alive, with {size_text(size)} in all",
                "No model among your variables has the weights that it holds.",
                "Build it anew, from the model that you train."
                if is_in_use
                else f"Delete `{name}`.",
            )
            loses = "Those weights and their optimizer's state are then gone for good."
            fix = Fix(
                f"delete `{name}`",
                "untried",
                (),
                "",
                (FixStep(f"del {name}", f"Delete `{name}`."),),
                loses,
            )
            is_plain = name.isidentifier() and name in self.context.namespace and not is_in_use
            return self.builder.finish(
                words, "older-model", facts=Facts(names=(name,)), fixes=(fix,) * is_plain
            )
        return None

    def too_large(self) -> Finding:
        self._failed()
        largest = next(iter(self.census.shares), None)
        headline = f"{self.device} has run out of memory"
        why = f"The largest holder is {_with_size(largest)}." if largest else ""
        free = self.memory.total - self.memory.others - self.memory.allocated
        notes = list(estimates.sentences(self.context, self.census, self.step))
        if free > 2 * self.memory.requested > 0:
            notes.append(
                f"{size_text(free)} are not in use now. The failed statement has let go of its "
                "temporaries, or the free memory is in pieces that are too small."
            )
        advice = ""
        if largest and largest.name.startswith("Out["):
            advice = "IPython keeps each cell's result. `%reset -f out` drops those."
        elif self.step and not (self.context.recorder and self.context.recorder.timeline.roots):
            advice = "The error still holds its step. Run `%autograd_memory --free` before you try again."
        return self.builder.finish(Explanation(headline, why, advice), "too-large", notes=notes)


def _with_size(share: Share) -> str:
    title = share.title if share.title[:4] in ("the ", "what") else f"the {share.title}"
    return f"{title}, with {size_text(share.size)}"


def _differentiates_next(context: RunContext, site: Site) -> bool:
    """Whether a backward pass follows a line in its iteration, or in its function if it is in no loop."""
    frame = site.frames[-1]
    scope, path = syntax.path_in_scope(
        context.sources.unit_of(frame).tree or ast.Pass(), frame.line
    )
    loops = [statement for statement in path if isinstance(statement, syntax.Loop)]
    inside = syntax.walk_scope(loops[-1] if loops else scope)
    later = (node for node in inside if getattr(node, "end_lineno", 0) >= frame.line)
    return any(syntax.callee(node) in ops.BACKWARDS for node in later)


def _binding(context: RunContext, name: str) -> tuple[Site | None, bool]:
    """The top-level statement that has bound a variable last, and whether the failing code uses it."""
    is_in_use = any(name in scope.uses for scope in keepers.running_scopes(context))
    for unit, tree in context.history():
        for statement in (s for s in reversed(tree.body) if name in effects_of(s).binds):
            is_plain = isinstance(statement, ast.Assign)
            site = scope_at(unit, statement.lineno).site(statement, context.sources)
            return site if is_plain else None, is_in_use
    return None, is_in_use


def detach_what_is_kept(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    path = as_code(finding.facts.names[0])
    live = (f"import ipy_autograd\nipy_autograd.detach_all({path})",) if path else ()
    for candidate in keep_it_detached(finding, documents):
        yield dataclasses.replace(candidate, live=live, makes_room=True)


def evaluate_without_gradients(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_user_line(finding.culprit)
    if node is not None:
        changes = document.wrap_with(node, f"{document.torch}.no_grad()")
        yield document.candidate(
            "run it under `no_grad`", changes, maths="its results have no history"
        )


class GraphStartObserver(Observer):
    """In a replay, notes the stacks at which the first nodes are made."""

    is_only_for_replays = True

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self.stacks: dict[object, Stack] = {}

    def on_node(self, event: Event) -> None:
        if len(self.stacks) < _MAX_STACKS:
            self.stacks[event.key] = event.stack


def still_builds_up(finding: Finding, context: RunContext) -> bool:
    """Whether the step of a trial has the cause of the finding."""
    assert context.recorder is not None
    timeline = context.recorder.timeline
    if finding.situation == "eval":
        observer, culprit = context.observed(GraphStartObserver), finding.culprit
        assert observer is not None and culprit is not None
        frames = (f for stack in observer.stacks.values() for f in context.sources.frames(stack))
        return any(frame.source.strip() == culprit.user_frame.source.strip() for frame in frames)
    scopes = {**context.namespace, **(context.step.results if context.step else {})}
    holder = look_up_path(finding.facts.names[0], scopes)
    latest = (
        list(holder.values() if isinstance(holder, dict) else holder)[-8:]
        if _is_container(holder)
        else [holder]
    )
    tensors = itertools.chain.from_iterable(tensors_near(one, 3) for one in latest)
    new = graphs.walk(map(graphs.node_of, tensors), enters=lambda n: bool(timeline.event_of(n)))
    return any(
        timeline.event_of(node) and graphs.op_name(node) not in ("add", "cat") for node in new
    )


def _is_container(value: object) -> bool:
    return (
        type(value).__module__ in ("builtins", "collections")
        and hasattr(value, "__len__")
        and not isinstance(value, torch.Tensor)
    )


RULE = Rule(
    "out-of-memory",
    "A tensor with history keeps the activations of its whole graph, and a traceback keeps the "
    "variables of every function that it passed. So a smaller batch can fail too, until those are freed.",
    (("", OUT_OF_MEMORY),),
    explain,
    observers=(GraphStartObserver,),
    confirm=lambda error, situation: is_of_this_process(error),
    fixing=FixPolicy(
        (only(detach_what_is_kept, "pile"), only(evaluate_without_gradients, "eval")),
        has_cause=still_builds_up,
    ),
)
