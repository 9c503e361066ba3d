"""The parameters that get gradients are not the ones that the optimizer steps."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from ...code import syntax
from ...code.source import Sources
from ...fixes.edits.editing import Candidate, Document, Documents, cst
from ...fixes.policy import FixPolicy
from ...needs import Condition
from ...objects import Name, attributes, has_history, look_up, look_up_path, parameters_of
from ...record.context import RunContext
from ...record.observers.assembly import AssemblyObserver
from ...record.observers.cuts import mark_of
from ...record.observers.training import LeafLog, OptimizerLog, TrainingObserver
from ...render.words import listed
from ...report import Facts, Finding, Lines, Site
from ...torchapi import graphs, internals
from .. import needs_for
from ..analysis import learning_rates, training_logs
from ..builder import Explanation, FindingBuilder, Missing, filled, quoted
from ..fixers import order
from ..rule import Rule

_UNKNOWN = "Could not find where the optimizer and the model got different parameters."
_UNEXPLAINED, _HIDDEN = ("other-model", "swapped", "left-out"), ("container", "tensor", "converted")
# What the line did, why, advice.
_EXPLANATIONS = {
    "replaced": (
        "the model gets these parameters here, after it",
        "An optimizer keeps the tensors that it was given, not the variables that held them.",
        "Build the optimizer after this line, or give it the new parameters with `add_param_group`.",
    ),
    "unfrozen": (
        "they are unfrozen here, after it",
        "An optimizer keeps the list of tensors that it was given, and that list lacked them.",
        "Give it these parameters with `add_param_group`, or build it after this line.",
    ),
    "in-forward": (
        "these parameters are made here, during the forward pass",
        "The optimizer was built before they existed.",
        "Make the layer in `__init__`, or run one forward pass before you build the optimizer.",
    ),
    "container": (
        "a plain container hides them from `parameters()`",
        "A module registers its submodules and parameters, but not those inside a list or a dict.",
        "Use `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`.",
    ),
    "tensor": (
        "a plain tensor is not among `parameters()`",
        "A module registers only attributes that are an `nn.Parameter`.",
        "Wrap it in `nn.Parameter`.",
    ),
    "converted": (
        "this is a converted copy, and no longer the `nn.Parameter`",
        "Converting an `nn.Parameter` gives a plain tensor, which a module does not register.",
        "Convert the tensor first and wrap it last, or convert the whole model.",
    ),
    "bare": (
        "",
        "It requires grad, and nothing updated it or read its gradient.",
        "If it is meant to learn, give it to the optimizer.",
    ),
    "swapped": (
        "",
        "An optimizer keeps the tensors that it was given, and these were not among them.",
        "Build the optimizer after the model's last change.",
    ),
    "other-model": (
        "",
        "No parameter that {optimizer} holds got a gradient.",
        "Build the optimizer from the parameters of the model that the loss uses.",
    ),
    "left-out": (
        "",
        "If they are meant to stay as they are, `requires_grad_(False)` saves the work.",
        "",
    ),
}


@dataclass
class _Cause:
    """Why some leaves are in no optimizer."""

    situation: str
    leaves: list[Name]
    line: Site | Condition | None = None
    holder: str = ""
    """Code for the object that holds them."""


def detect(context: RunContext) -> list[Finding]:
    return findings(context, training_logs.training_of(context))


def findings(context: RunContext, training: TrainingObserver | None) -> list[Finding]:
    if training is None or not training.optimizers or not (orphans := _orphans(context, training)):
        return []
    cut = {mark for _, cut in training_logs.cuts_of(context, training) for mark in cut.upstream}
    logs = sorted(training.optimizers.values(), key=lambda steps: steps.fed)
    idle = [log for log in logs[0].leaves if not (log.was_reached or log.mark in cut)]
    is_unfed = len(idle) == len(logs[0].leaves)
    for steps in logs:
        if cause := _unregistered(context, orphans) or _recorded(context, steps, orphans):
            return [_finding(context, steps, cause)]
    parameters = [name for name in orphans if isinstance(name.value, nn.Parameter)]
    if not parameters:
        is_long = max(steps.steps for steps in logs) > 2
        bare = [
            n
            for n in orphans
            if n.path and n.value.dim() < 2 and training.leaves[id(n.value)].is_weight
        ]
        return [_finding(context, logs[0], _Cause("bare", bare))] if bare and is_long else []
    bereft = next((one for one in logs if _has_lost_parameters(context, one)), None)
    situation = "other-model" if is_unfed else "swapped" if bereft else "left-out"
    line = _parting(context, bereft or logs[0], parameters[0])
    return [_finding(context, bereft or logs[0], _Cause(situation, parameters, line))]


def _parting(context: RunContext, steps: OptimizerLog, leaf: Name) -> Condition | None:
    """The question since which line an optimizer has lacked as many of a model's trainable weights.

    It counts them, since a wrapper changes their paths, and some may have been left out on purpose.
    """
    path = next(iter(needs_for.modules_on(context, leaf)[::-1]), leaf.path)

    def lacking(optimizer: object, variables: Mapping[str, object]) -> int:
        model, held = look_up_path(path, variables), set(map(id, parameters_of(optimizer)))
        weights = model.parameters() if isinstance(model, nn.Module) else [model]
        return sum(
            internals.is_tensor(w) and w.requires_grad and id(w) not in held for w in weights
        )

    name = context.names.optimizers.get(id(steps.optimizer()))
    today = max(1, lacking(steps.optimizer(), context.namespace))
    words = rf"^{leaf.root}\b.* = |requires_grad|assign=True"
    return needs_for.condition(
        context, name, lambda *given: lacking(*given) >= today, words, others=[leaf.value]
    )


def _under(value: object, leaves: list[Name]) -> list[Name]:
    parts = value.parameters() if isinstance(value, nn.Module) else [value]
    ids = set(map(id, parts))
    return [name for name in leaves if id(name.value) in ids]


def _orphans(context: RunContext, training: TrainingObserver) -> list[Name]:
    found = []
    for log in training.orphans():
        names = context.names.on_storage(id(log.memory.storage()))
        leaves = (name for name in names if training.leaves.get(id(name.value)) is log)
        if (name := next(leaves, None)) and id(name.value) not in context.optimized:
            found.append(name)
        elif (
            name is None and log.is_parameter and not _was_cut(log)
        ):  # it may have been made and dropped in `forward`
            found += [Name("", "", False, log.memory, 0)]
    order = {id(name): index for index, name in enumerate(context.names.tensors)}
    return sorted(found, key=lambda name: order.get(id(name), len(order)))


def _was_cut(log: LeafLog) -> bool:
    """`nn.Parameter` of a computed tensor cuts a path, which is `missing-gradient`."""
    return any(
        one.flagged and one.flagged.op == "nn.Parameter" for one in log.memory.records.values()
    )


def _unregistered(context: RunContext, orphans: list[Name]) -> _Cause | None:
    """A module whose own parameters are optimized has others in a plain attribute."""
    for owner in context.names.modules.values():
        for attribute, value in vars(owner.value).items():
            is_tensor = internals.is_tensor(value)
            if attribute in internals.MODULE_TABLES or not (
                is_tensor or type(value) in (list, tuple, dict)
            ):
                continue
            path = f"{owner.path}.{attribute}"
            hidden = [name for name in orphans if re.match(rf"{re.escape(path)}(\[|$)", name.path)]
            if is_tensor and has_history(value) and _is_converted(context, value, orphans):
                name = Name(path, owner.root, owner.is_global, value)
                return _Cause("converted", [name], _assignment(context, owner, attribute), path)
            root = context.namespace.get(owner.root)
            model = root if isinstance(root, nn.Module) else owner.value
            if not (hidden and any(id(p) in context.optimized for p in model.parameters())):
                continue
            record = context.record(hidden[0].value)
            line = context.site(record.flagged if record else None) or _assignment(
                context, owner, attribute
            )
            return _Cause("tensor" if is_tensor else "container", hidden, line, path)
    return None


def _is_converted(context: RunContext, tensor: torch.Tensor, orphans: list[Name]) -> bool:
    """Whether it is all that is left of a parameter which gets gradients."""
    nodes = list(graphs.walk([graphs.node_of(tensor)], 4))
    leaf = internals.leaf_of(nodes[-1]) if 1 < len(nodes) < 4 else None
    return leaf is not None and any(not n.path and n.value is context.memory(leaf) for n in orphans)


def _assignment(context: RunContext, owner: Name, attribute: str) -> Condition | None:
    """The question which line gave a module a plain attribute."""
    words = rf"\.{attribute}\b"
    return needs_for.condition(context, owner, lambda module, _: attribute in vars(module), words)


def _recorded(context: RunContext, steps: OptimizerLog, orphans: list[Name]) -> _Cause | None:
    assembly = context.observed(AssemblyObserver)
    assert assembly is not None
    built = assembly.built.get(id(steps.optimizer()))
    since = built.clock if built else -1
    for key, events in assembly.replaced.items():
        owner = context.names.modules.get(key)
        if owner:
            for attribute, event in events.items():
                assert owner is not None
                leaves = _under(
                    look_up(ast.Attribute(ast.Name("it"), attribute), {"it": owner.value}), orphans
                )
                if leaves and event.clock > since and (site := context.site(event)):
                    return _Cause("in-forward" if site.module else "replaced", leaves, site)
    for name in orphans:
        memory = context.memory(name.value) if name.path else name.value
        made = [r.flagged for r in memory.records.values() if r.flagged] if memory else []
        if made and made[0].clock > since and (site := context.site(made[0])) and site.module:
            return _Cause("in-forward", [name], site)
    return None


def _has_lost_parameters(context: RunContext, steps: OptimizerLog) -> bool:
    """Whether the optimizer holds one that got no gradient, and that no model has any more."""
    reached = {log.mark for log in steps.leaves if log.was_reached}
    layers = (attributes(name.value).values() for name in context.names.modules.values())
    owned = {*map(id, itertools.chain.from_iterable(layers)), *map(id, context.namespace.values())}
    held = (p for p in parameters_of(steps.optimizer()) if isinstance(p, nn.Parameter))
    return any(mark_of(p) not in reached and id(p) not in owned for p in held)


def _finding(context: RunContext, steps: OptimizerLog, cause: _Cause) -> Finding:
    optimizer, update = training_logs.optimizer_name(context, steps), context.line(steps.step)
    names, count = [name.path for name in cause.leaves if name.path], len(cause.leaves)
    subject = listed(names, count) if names else "a parameter"
    verb = "gets a gradient, but is" if count == 1 or not names else "get gradients, but are"
    known, known_holder, sources = cause.situation, cause.holder, context.sources

    def tell(built: Lines, changed: Lines) -> Finding:
        situation, holder, site = known, known_holder, changed.site
        statement = sources.node_at(site.frames[-1]) if site else None
        if known in _UNEXPLAINED and site and built.site and _is_part_of(site, built.site):
            situation, site = "left-out" if known == "swapped" else known, None
        elif known in _UNEXPLAINED and site:
            is_flag = "requires_grad" in site.frames[-1].source
            situation = "unfrozen" if is_flag else "replaced"
            holder = _holder(names, site, sources)
        is_handed_in = known in _HIDDEN and isinstance(getattr(statement, "value", None), ast.Name)
        text, why, advice = filled(
            _EXPLANATIONS[situation], optimizer=quoted(optimizer, "the optimizer")
        )
        builder = FindingBuilder(context)
        events = [
            ("made", optimizer or "optimizer", "the optimizer is built here", built.site, False),
            *([("written", "left out", text, site, True)] if site else []),
        ]
        nodes = [builder.event(*event) for event in (events[::-1] if known in _HIDDEN else events)]
        leaf = builder.node("tensor", names[0] if names else "parameter", "gets a gradient")
        step = builder.event("needed", "step", "this does not update them", update)
        builder.sequence(*nodes, step)
        builder.link(leaf, step, "not held", broken=True)
        is_optimizers = situation == "other-model" and changed.site is not None
        return builder.finish(
            Explanation(f"{subject} {verb} in no optimizer", why, advice),
            situation,
            Missing(None if situation in ("left-out", "bare") else _UNKNOWN),
            suspects=() if situation == "left-out" else changed.suspects,
            culprit=built.site if is_optimizers else site,
            origin=built.site,
            facts=Facts(names=(optimizer or "", holder)),
            is_hint=situation in ("left-out", "bare")
            or is_handed_in,  # it may be hidden on purpose
        )

    return needs_for.asking(tell, learning_rates.builder_of(context, steps.optimizer()), cause.line)


def _is_part_of(site: Site, other: Site) -> bool:
    """Whether one statement of a cell ran both."""
    return site.frames[0].place == other.frames[0].place


def _holder(names: list[str], site: Site, sources: Sources) -> str:
    """Code for the part of a model that a line has assigned or unfrozen, if that has all the leaves."""
    frame = site.frames[-1]
    tree = sources.unit_of(frame).tree
    if tree is None or frame.function != "<module>":
        return ""
    nodes = (node for one in syntax.path_to(tree, frame.line)[::-1] for node in ast.walk(one))
    parts = [ast.unparse(n) for n in nodes if isinstance(n, (ast.Attribute, ast.Subscript))]
    owners = (p for p in parts if all(n == p or n.startswith((f"{p}.", f"{p}[")) for n in names))
    return max(owners, key=len, default="") if names else ""


def hand_them_over(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.situation not in ("replaced", "swapped", "unfrozen"):
        return
    optimizer, holder = finding.facts.names
    document, node = documents.open_user_line(finding.culprit)
    source, built = documents.open_user_line(finding.origin)
    if document is None or source is None or not (finding.culprit and finding.origin):
        return
    statement = order.in_block(document, document.statement(node), document.module)
    has_schedule = _has_schedule(documents, optimizer)
    if optimizer and holder:
        line = _adding(documents, optimizer, holder, has_schedule)
        yield document.candidate(
            f"add `{holder}` to `{optimizer}`",
            document.insert_after(statement, line),
            maths=f"`{holder}` now learns",
            live=(line, _dropping_gradients(documents, holder)),
        )
    is_top_level = (
        finding.culprit.user_frame.function == finding.origin.user_frame.function == "<module>"
    )
    models = [
        name for name in source.effects(source.statement(built)).reads if _is_model(documents, name)
    ]
    stale = tuple(f"{model}.zero_grad()" for model in sorted(models))
    groups = attributes(documents.live.look_up(optimizer)).get("param_groups", ())
    if not is_top_level:
        return
    again = [source.code(order.bare([source.statement(built)])[0])]
    live, maths = (
        tuple(again),
        "those parameters now learn, and the optimizer's state starts afresh",
    )
    if len(models) == len(groups) == 1 and f"({models[0]}.parameters()" in again[0]:
        live, maths = _refilling(optimizer, models[0], documents), "those parameters now learn"
    elif has_schedule:
        return  # a new optimizer would leave the schedule on the old one
    if has_schedule:
        again += _schedules_of(optimizer, source)
    if again[1:] or not has_schedule:
        yield document.candidate(
            "build the optimizer again after it",
            document.insert_after(statement, *again),
            maths=maths,
            live=(*live, *stale),
        )


def _refilling(optimizer: str, model: str, documents: Documents) -> tuple[str, ...]:
    """The lines that give the optimizer that exists the model's parameters, and keep what it knows."""
    old = documents.live.unused_name("_old")
    return (
        f'{optimizer}.param_groups[0]["params"] = list({model}.parameters())',
        f"for {old} in set({optimizer}.state) - set({model}.parameters()):\n"
        f"    del {optimizer}.state[{old}]",
    )


def _schedules_of(optimizer: str, document: Document) -> list[str]:
    """The statements of a cell that build something on the optimizer."""
    lines = (s for s in document.module.body if isinstance(s, cst.SimpleStatementLine))
    users = [
        s for s in lines if optimizer in document.effects(s).reads and document.effects(s).binds
    ]
    return [document.code(statement) for statement in order.bare(users)]


def _is_model(documents: Documents, name: str) -> bool:
    return issubclass(type(documents.live.look_up(name)), nn.Module)


def _has_schedule(documents: Documents, optimizer: str) -> bool:
    schedules = documents.live.of_type(torch.optim.lr_scheduler.LRScheduler)
    wanted = documents.live.look_up(optimizer)
    return any(attributes(schedule.value).get("optimizer") is wanted for schedule in schedules)


def _adding(documents: Documents, optimizer: str, holder: str, has_schedule: bool) -> str:
    """A schedule has one entry for each group, so under a schedule the last group takes them."""
    is_tensor = internals.is_tensor(documents.live.look_up(holder))
    if has_schedule:
        given = f"[{holder}]" if is_tensor else f"{holder}.parameters()"
        return f'{optimizer}.param_groups[-1]["params"].extend({given})'
    given = holder if is_tensor else f"{holder}.parameters()"
    return f'{optimizer}.add_param_group({{"params": {given}}})'


def _dropping_gradients(documents: Documents, holder: str) -> str:
    """Nothing has zeroed them, so they hold the sum over every pass so far."""
    is_tensor = internals.is_tensor(documents.live.look_up(holder))
    return f"{holder}.grad = None" if is_tensor else f"{holder}.zero_grad()"


def register_them(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    if finding.situation not in ("container", "tensor") or not isinstance(
        node, (cst.Assign, cst.AnnAssign)
    ):
        return
    optimizer, holder = finding.facts.names
    value = documents.live.look_up(holder)
    items = list(
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, (list, tuple))
        else ()
    )
    kind = "Parameter" if not items or isinstance(items[0], torch.Tensor) else "Module"
    kind += ("Dict" if isinstance(value, dict) else "List") if items else ""
    wrapper = f"{document.name_of('torch.nn')}.{kind}"
    live = (
        f"{holder} = {wrapper}({holder})",
        _adding(documents, optimizer, holder, _has_schedule(documents, optimizer)),
        _dropping_gradients(documents, holder),
    )
    yield document.candidate(
        f"wrap it in `nn.{kind}`",
        document.replace(node.value, f"{wrapper}({document.code(node.value)})"),
        maths=f"`{holder}` now learns",
        live=live if optimizer else (),
    )


RULE = Rule(
    "optimizer-mismatch",
    "An optimizer updates the very tensors that it was given when it was built. It knows nothing "
    "of the model, so it never notices parameters that are added or replaced later.",
    detect=detect,
    observers=(TrainingObserver, AssemblyObserver),
    fixing=FixPolicy((hand_them_over, register_them)),
)
