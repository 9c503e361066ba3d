"""Gradients are never zeroed, are zeroed before a step has used them, or hold another loss's."""

from __future__ import annotations

from collections.abc import Iterator

from ...code import syntax
from ...code.index import scope_at
from ...fixes.edits.editing import Candidate, Documents, cst, only
from ...fixes.policy import FixPolicy
from ...record.context import RunContext
from ...record.observers.clipping import ClippingObserver
from ...record.observers.passes import Recurring
from ...record.observers.training import FEWEST_RESTARTS, OptimizerLog, TrainingObserver
from ...render.words import counted
from ...report import Facts, Finding
from ..analysis import training_logs
from ..builder import Explanation, FindingBuilder, quoted
from ..fixers import order
from ..rule import Rule
from . import clipping

_CLIPPINGS = ("clipped-late", "clipped-early", "clipped-nothing")


def detect(context: RunContext) -> list[Finding]:
    training = training_logs.training_of(context)
    return [
        *findings(context, training),
        *clipping.findings(context, _CLIPPINGS),
        *(_never_stepped(context, training) if training and not training.optimizers else ()),
        *(_restarted(context, training) if training else ()),
    ]


def _restarted(context: RunContext, training: TrainingObserver) -> Iterator[Finding]:
    for event, count in training.restarts.values():
        site = context.site(event)
        if count >= FEWEST_RESTARTS and site is not None and not site.frames[-1].library:
            words = Explanation(
                "each step is taken by a new optimizer",
                f"Its state, such as momentum, started from nothing at {counted(count, 'step')} in a row.",
                "Build the optimizer once, before the loop.",
            )
            builder = FindingBuilder(context)
            builder.event("written", "step", "this is the only step of its optimizer", site, True)
            yield builder.finish(words, "restarted", is_hint=True)


def _never_stepped(context: RunContext, training: TrainingObserver) -> Iterator[Finding]:
    """A scaler skips steps, and compiled code hides them."""
    assert context.recorder is not None
    if context.recorder.unseen or context.recorder.ledger.health.scaling.has_scaler:
        return
    for key, (event, count) in training.discards.items():
        name, site = context.names.optimizers.get(key), context.site(event)
        if count < 2 or name is None or site is None or training.by_hand or site.frames[-1].library:
            continue
        scopes = (
            scope_at(context.sources.unit_of(f), f.line) for f in site.frames if not f.library
        )
        if any(syntax.callee(node).endswith("step") for scope in scopes for node in scope.nodes):
            continue  # its turn may be yet to come
        words = Explanation(
            f"`{name.path}` never steps",
            f"It zeroed the gradients of {counted(count, 'backward pass', 'es')}, and nothing had used them.",
            f"Call `{name.path}.step()` after the backward pass.",
        )
        builder = FindingBuilder(context)
        builder.chain(
            builder.event(
                "made",
                "backward",
                "this computes gradients",
                context.site(context.recorder.timeline.backward),
            ),
            builder.event("written", "zeroed", "this throws them away", site),
            breaks="no step",
        )
        yield builder.finish(words, "never-stepped", is_hint=True)


def findings(context: RunContext, training: TrainingObserver | None) -> list[Finding]:
    found: dict[object, Finding] = {}
    if training:
        for steps in (*training.optimizers.values(), *training.by_hand.values()):
            finding = None
            if steps.stale >= 2 or 0 < steps.stale == steps.steps - 1:
                finding = _stale(context, steps)
            elif steps.emptied and not steps.fed:
                finding = _emptied(context, steps)
            elif lost := _every_time(steps.discarded, steps):
                finding = _discarded(context, steps, lost)
            elif mixed := _every_time(steps.mixed, steps):
                finding = _mixed(context, steps, mixed)
            if finding is not None and finding.culprit:
                found.setdefault(finding.culprit.frames[-1].place, finding)
    return list(found.values())


def _every_time(table: dict[object, Recurring], steps: OptimizerLog) -> Recurring | None:
    """A batch that is skipped now and then, as after a spike, is no fault."""
    return next((one for one in table.values() if one.steps >= max(2, 0.6 * steps.steps)), None)


def _share(event: Recurring, steps: OptimizerLog) -> str:
    count = "each" if event.steps == steps.steps else f"{event.steps:,}"
    return f"{count} of the {counted(steps.steps, 'step')} that were checked"


def _discarded(context: RunContext, steps: OptimizerLog, lost: Recurring) -> Finding:
    name = quoted(training_logs.optimizer_name(context, steps), "the optimizer")
    words = Explanation(
        f"some gradients are zeroed before {name} can use them",
        f"Before {_share(lost, steps)}, the "
        "result of a backward pass was thrown away. The step applied only what came after that.",
        "Zero the gradients only after the step.",
    )
    builder = FindingBuilder(context)
    builder.chain(
        builder.event("made", "backward", "this computes gradients", context.site(lost.first)),
        builder.event(
            "written", "zeroed", "this throws them away", context.site(lost.second), True
        ),
        builder.event("needed", "step", "this never sees them", context.site(steps.step)),
        breaks="lost",
    )
    return builder.finish(words, "discarded", is_hint=lost.may_be_meant)


def _mixed(context: RunContext, steps: OptimizerLog, mixed: Recurring) -> Finding:
    optimizer = training_logs.optimizer_name(context, steps)
    name = quoted(optimizer, "the optimizer")
    words = Explanation(
        f"{name} also applies the gradients of another optimizer's loss",
        "Backward gives a gradient to every weight that its loss depends on. Nothing zeroed "
        f"them before {_share(mixed, steps)}.",
        f"Zero the gradients of {name} between the two backward passes.",
    )
    builder = FindingBuilder(context)
    builder.chain(
        builder.event(
            "written",
            "backward",
            "this leaves gradients on its weights",
            context.site(mixed.first),
            True,
        ),
        builder.event("made", "backward", "this adds to them", context.site(mixed.second)),
        builder.event("needed", "step", "this applies both", context.site(steps.step)),
        breaks="both losses",
    )
    return builder.finish(
        words, "leftovers", is_hint=mixed.may_be_meant, facts=Facts(names=(optimizer or "",))
    )


def _stale(context: RunContext, steps: OptimizerLog) -> Finding | None:
    assert steps.stale_at is not None
    backward, log = steps.stale_at
    by_hand = steps.optimizer() is None and not log.is_held
    if by_hand and log.memory in map(context.memory, context.optimized.values()):
        return None  # a perturbation between two passes, as in sharpness-aware training
    optimizer, name = training_logs.optimizer_name(context, steps), context.name(log.memory)
    zeroing = f"`{optimizer}.zero_grad()`" if optimizer else "`zero_grad()`"
    words = Explanation(
        f"the gradient of {quoted(name, 'a parameter')} is not zeroed between steps",
        f"Backward adds to `.grad`, so {steps.stale} of the {counted(steps.steps, 'step')} that "
        "were checked also applied gradients that an earlier step had applied.",
        "Set `.grad` to None after each update." if by_hand else f"Call {zeroing} after each step.",
    )
    builder = FindingBuilder(context)
    builder.chain(
        builder.event("made", "step", "this applies the gradients", context.site(steps.step)),
        builder.node("tensor", f"{name}.grad" if name else "gradient", "not zeroed"),
        builder.event(
            "written", "backward", "this adds to the same ones", context.site(backward), True
        ),
        breaks="old + new",
    )
    names = tuple(filter(None, [name if by_hand else optimizer]))
    return builder.finish(
        words, "never-zeroed", facts=Facts("by-hand" if by_hand else "", names=names)
    )


def _emptied(context: RunContext, steps: OptimizerLog) -> Finding:
    assert steps.emptied_at is not None
    backward, zeroing = map(context.site, steps.emptied_at)
    name = quoted(training_logs.optimizer_name(context, steps), "the optimizer")
    words = Explanation(
        f"the gradients are zeroed before {name} can use them",
        "No step that was checked had a gradient from backward.",
        "Zero the gradients after the step, or before the backward pass.",
    )
    builder = FindingBuilder(context)
    builder.chain(
        builder.event("made", "backward", "this computes the gradients", backward),
        builder.event("written", "zeroed", "this throws them away", zeroing, True),
        builder.event("needed", "step", "this finds none", context.site(steps.step)),
        breaks="no gradients",
    )
    return builder.finish(words, "zeroed-early")


def move_the_zeroing(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """The zeroing goes right after the step, so inside any `if` that the step is in."""
    document, statements = order.together(documents, finding.culprit, finding.site("needed"))
    if document is None or "zero_grad" not in document.code(statements[0]):
        return
    zeroing, step = statements
    outer = document.parent(document.parent(zeroing))
    if isinstance(outer, cst.If) and len(outer.body.body) == 1 and not outer.orelse:
        zeroing = outer  # its condition was the fault
    yield document.candidate(
        "zero the gradients after the step",
        document.remove(zeroing)
        | document.insert_after(step, document.code(order.bare(statements[:1])[0])),
        maths="each step applies the gradients of all the backward passes since the step before",
    )


def zero_the_leftovers(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, statements = order.together(documents, finding.culprit, finding.site("needed"))
    step = documents.open_user_line(finding.site("needed"))[1]
    owners = [*finding.facts.names]
    if document and isinstance(getattr(step, "func", None), cst.Attribute) and not step.args:
        owners.insert(0, document.code(step.func.value))
    if document:
        for owner in dict.fromkeys(filter(None, owners)):
            assert document is not None
            yield document.candidate(
                f"zero the gradients of `{owner}` after the other loss's backward pass",
                document.insert_after(statements[0], f"{owner}.zero_grad()"),
                maths=f"`{owner}` now applies only the gradients of its own loss",
                needs_trial=True,
            )


_OWN_GRADIENTS = "each step applies the gradients of its own backward passes"


def call_the_zeroing(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """For a `zero_grad` that is named, but has no brackets."""
    document, node = documents.open_user_line(finding.site("made"))
    for line in (
        document.nodes(cst.Expr, document.enclosing(node, cst.FunctionDef)) if document else ()
    ):
        if isinstance(line.value, cst.Attribute) and line.value.attr.value == "zero_grad":
            changes = document.replace(line.value, f"{document.code(line.value)}()")
            yield document.candidate("call `zero_grad`", changes, maths=_OWN_GRADIENTS)


def zero_after_the_step(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    site = finding.site("made")
    document, node = documents.open_user_line(site)
    if document is None:
        return
    statement = document.statement(node)
    lines = [f"{name}.zero_grad()" for name in finding.facts.names]
    if finding.facts.op:
        target = (
            node.target
            if isinstance(node, cst.AugAssign)
            else getattr(getattr(node, "func", None), "value", None)
        )
        leaves = [document.code(target).removesuffix(".data")] if target else []
        after = [s for s in document.parent(statement).body if ".grad" in document.code(s)]
        updates = (n for s in after for n in document.nodes(cst.AugAssign, s))
        leaves += [document.code(update.target).removesuffix(".data") for update in updates]
        lines, statement = (
            ["; ".join(f"{n}.grad = None" for n in dict.fromkeys(leaves))],
            (after or [statement])[-1],
        )
    elif isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute):
        owner = node.args[0].value if node.args else node.func.value  # `scaler.step(optimizer)`
        lines.insert(0, f"{document.code(owner)}.zero_grad()")
    for index, line in enumerate(dict.fromkeys(filter(None, lines))):
        yield document.candidate(
            "zero the gradients after the step",
            document.insert_after(statement, line),
            maths=_OWN_GRADIENTS,
            is_last_resort=index > 0,
        )


RULE = Rule(
    "step-order",
    "Backward adds to `.grad`, a step applies whatever is there, and only zeroing clears it. Each "
    "step needs them in that order: backward, step, zero.",
    detect=detect,
    observers=(TrainingObserver, ClippingObserver),
    fixing=FixPolicy(
        (
            only(call_the_zeroing, "never-zeroed"),
            only(zero_after_the_step, "never-zeroed"),
            only(move_the_zeroing, "zeroed-early", "discarded"),
            only(zero_the_leftovers, "leftovers"),
            only(clipping.clip_before_the_step, "clipped-late", "clipped-early"),
        ),
        cut_situations=("zeroed-early", "discarded"),
    ),
)
