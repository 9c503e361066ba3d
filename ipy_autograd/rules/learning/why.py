"""The table of `%autograd_why`: for each part of a model, whether it learns, and why not."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from ...needs import Condition
from ...objects import Name, attributes
from ...patches import nothing
from ...record.context import RunContext
from ...record.evidence.digests import can_be_nan, norms
from ...record.observers.training import LeafLog, TrainingObserver
from ...record.observers.updates import UpdateObserver
from ...record.observers.zeros import ZeroObserver
from ...report import Answer, LayerSizes, Lines, ModuleRow, Report, Site
from ...torchapi import internals
from ..analysis import cutting, training_logs
from . import frozen, optimizer_mismatch

Ask = Callable[[Sequence[Condition]], Mapping[Condition, Lines]]
_MAX_ROWS, _MOST_ASKED = 40, 32
_YES = Answer("yes")
_FROZEN = Answer("no", True, "It is frozen")
_UNKNOWN = Answer("?")


class Seen(NamedTuple):
    """What a recording has shown of one parameter. It keeps no tensor alive."""

    storage: Callable[[], object]
    frozen_at: Site | None = None
    gradient: Answer | None = None
    held: Answer | None = None
    moved: Answer | None = None
    norm: float | None = None
    """Its own, by which later training is known. A fused optimizer raises no version."""
    size: float | None = None
    """The norm of its gradient after the latest pass."""
    ratio: float | None = None
    """The norm of the latest update that was measured, over its own."""


Remembered = Mapping[int, Seen]
"""By the id of each parameter."""


class _Entry(NamedTuple):
    """Some parameters with the same answers."""

    path: tuple[str, ...]
    answers: tuple[Answer, ...]
    tensors: int
    elements: int
    squares: float
    """The sum of squares of their gradients."""


def remember(context: RunContext) -> Remembered:
    """From the logs and the findings that the check itself uses."""
    training = context.observed(TrainingObserver)  # under the watch, that of an earlier cell
    if context.recorder is None or training is None or not context.recorder.ledger.calls:
        return {}
    if not training.is_current and training.updates != context.recorder.ledger.updates.total:
        return {}  # lightly recorded steps have outdated them
    found: dict[int, Seen] = {}
    sizes = _norms(n.value for n in context.names.tensors if id(n.value) in training.leaves)
    gradients, holders = _gradients(context, training), _holders(context, training)
    moves = _moves(context)
    for parameter in (n.value for n in context.names.tensors if isinstance(n.value, nn.Parameter)):
        memory, log = context.memory(parameter), training.leaves.get(id(parameter))
        record = memory and memory.records.get(internals.identity(parameter))
        flagged = None if parameter.requires_grad or not record else context.site(record.flagged)
        if memory and log:
            moved, ratio = moves.get(log, (None, None))
            answers = gradients[log], holders.get(log), moved
            found[id(parameter)] = Seen(
                memory.storage, flagged, *answers, sizes.get(id(parameter)), log.size, ratio
            )
        elif memory and flagged:
            found[id(parameter)] = Seen(memory.storage, flagged)
    return found


def _norms(weights: Iterable[torch.Tensor]) -> dict[int, float]:
    dense = {id(one): one for one in weights if not internals.is_lazy(one) and can_be_nan(one)}
    return dict(zip(dense, norms(list(dense.values())) if dense else (), strict=True))


def _gradients(context: RunContext, training: TrainingObserver) -> dict[LeafLog, Answer]:
    cuts = [cut for _, cut in training_logs.cuts_of(context, training)]
    zeros = context.observed(ZeroObserver)
    found, blames = {}, dict[object, Answer]()
    for log in list(training.leaves.values()):
        behind = () if log.was_reached else tuple(cut for cut in cuts if log.mark in cut.upstream)
        if behind and behind not in blames:
            blame = cutting.judge(context, behind)
            blames[behind] = Answer("no", True, blame.why.removesuffix("."), blame.site)
        unused = Answer("no", True, "No loss of the recorded run was computed from it")
        found[log] = _YES if log.was_reached else blames.get(behind, unused)
        if log.was_reached and log.zeros:
            sites = (
                {context.site(one.event) for one in zeros.found.get(log, ())} if zeros else set()
            )
            when = (
                "every backward pass that was checked"
                if log.has_only_zeros
                else "the last backward pass"
            )
            where = ", and becomes zero at this line" if len(sites) == 1 else ""
            what = "all zeros" if log.has_had_gradient else "None"
            reason = f"Its gradient was {what} in {when}{where}"
            found[log] = Answer(
                "was zero" if log.has_had_gradient else "no",
                True,
                reason,
                sites.pop() if where else None,
            )
    return found


def _holders(context: RunContext, training: TrainingObserver) -> dict[LeafLog, Answer]:
    """An optimizer that has stepped counts, even if it was a function's own and is gone."""
    found = {}
    for finding in optimizer_mismatch.findings(context, training):
        label = next((label for label in finding.labels if label.primary), None)
        reason = f"No optimizer that stepped holds it. {finding.why.removesuffix('.')}"
        if label is not None:
            found = dict.fromkeys(training.orphans(), Answer("no", True, reason, label.site))
    for steps in training.optimizers.values():
        name = training_logs.optimizer_name(context, steps)
        where = Answer("yes", False, "Its optimizer steps here", context.site(steps.step))
        found |= dict.fromkeys(steps.leaves, Answer(name) if name else where)
    return found | dict.fromkeys(training.by_hand, Answer("by hand"))


def _moves(context: RunContext) -> dict[LeafLog, tuple[Answer, float]]:
    updates, found = context.observed(UpdateObserver), {}
    if updates:
        for log in updates.logs.values():
            for leaf, move in (log.movements() or [{}])[-1].items():
                answer = Answer(
                    "no",
                    True,
                    f"Step {log.measured[-1].number:,}, the last that was measured, left it as it was",
                )
                if move.ratio and (leaf.has_only_zeros or not leaf.stepped_with):
                    answer = Answer("decays", True, "Only weight decay or momentum moves it")
                elif move.ratio:
                    answer = Answer(f"yes, at step {log.measured[-1].number:,}")
                elif move.rate == 0:
                    answer = Answer("no", True, "Its learning rate was zero")
                elif leaf.stepped_with is False:
                    answer = Answer("no", True, "It had no gradient at the last step")
                elif not move.fed and leaf.size:
                    answer = _UNKNOWN  # the sample has missed the rows that had a gradient
                found[leaf] = answer, move.ratio
    return found


def table(context: RunContext, models: Sequence[Name], seen: Remembered, ask: Ask) -> Report:
    """This reads the gradients from each device once, and changes nothing."""
    optimizers = context.names.optimizers.values()
    frozen_by = _freezing_lines(context, models, seen, ask)
    layers: dict[str, list[tuple[int, float | None, float | None]]] = {}
    groups = {
        id(p): (name, group)
        for name in optimizers
        for group in attributes(name.value).get("param_groups", ())
        for p in group["params"]
    }
    entries: list[_Entry] = []
    is_recorded = is_outdated = False
    for model in models:
        named = [(p, t) for p, t in _parameters(model.value) if not internals.is_lazy(t)]
        given = [t for _, t in named if t.is_leaf and can_be_nan(t.grad)]
        sizes = dict(zip(map(id, given), norms([t.grad for t in given]), strict=True))  # type: ignore[misc]
        own, now = [], _norms(t for _, t in named if id(t) in seen and t.requires_grad)
        for path, tensor in named:
            known = seen.get(id(tensor))
            if known and known.storage() is not internals.storage_of(tensor):
                known = None
            if known and known.norm not in (None, now.get(id(tensor), known.norm)):
                known, is_outdated = Seen(known.storage, known.frozen_at, held=known.held), True
            is_recorded |= bool(known and known.gradient)
            size = sizes.get(id(tensor))
            if site := frozen_by.get(id(tensor)):
                known = (known or Seen(nothing))._replace(frozen_at=site)
            if tensor.requires_grad:
                latest = size if size or known is None else known.size
                layer = layers.setdefault(_path(model.path, path[:-1] or path), [])
                layer.append((tensor.numel(), latest, known.ratio if known else None))
            answers = _answers(tensor, size, groups.get(id(tensor)), bool(optimizers), known)
            own.append(_Entry(path, answers, 1, tensor.numel(), (size or 0) ** 2))
        entries += [e._replace(path=(model.path, *e.path)) for e in _fold(own)]
    what = (
        "The weights have changed since the last step that was recorded in full"
        if is_outdated
        else "No training step was recorded in full"
    )
    notes = (
        ()
        if is_recorded
        else (
            f"{what}, so this is based on the current weights and gradients only. Run a step under "
            "`%%autograd_check` to add whether the weights move, and where a gradient stops.",
        )
    )
    sizes_by_layer = tuple(itertools.starmap(_layer, layers.items()))
    is_known = any(layer.gradient or layer.update for layer in sizes_by_layer)
    rows = tuple(map(_row, _shortened(entries)))
    return Report(modules=rows, layers=sizes_by_layer if is_known else (), notes=notes)


def _freezing_lines(
    context: RunContext, models: Sequence[Name], seen: Remembered, ask: Ask
) -> dict[int, Site | None]:
    """By id, the line that froze each weight for which no recording has one. Of many, only some are
    asked for, and a weight between two that one line froze is taken to be that line's too."""
    weights = (tensor for model in models for _, tensor in _parameters(model.value))
    unknown = [
        t for t in weights if not (t.requires_grad or seen.get(id(t), Seen(nothing)).frozen_at)
    ]
    stride = len(unknown) // _MOST_ASKED + 1
    asked = sorted({*range(0, len(unknown), stride), len(unknown) - 1}) if unknown else []
    conditions = {at: frozen.freezing_of(context, unknown[at]) for at in asked}
    lines = ask([one for one in conditions.values() if isinstance(one, Condition)]) if asked else {}
    sites = {at: lines[one].site for at, one in conditions.items() if isinstance(one, Condition)}
    for (start, site), (end, other) in itertools.pairwise(dict(sites).items()):
        sites |= dict.fromkeys(range(start, end) if site == other else (), site)
    return {id(unknown[at]): site for at, site in sites.items()}


def _layer(name: str, tensors: list[tuple[int, float | None, float | None]]) -> LayerSizes:
    """The update is that of the layer's largest tensor. A bias that starts at zero would hide it."""
    sizes = [size for _, size, _ in tensors if size is not None]
    gradient, update = (
        math.hypot(*sizes) if sizes else None,
        max(tensors, key=lambda one: one[0])[2],
    )
    return LayerSizes(
        name, *(v if v is not None and math.isfinite(v) else None for v in (gradient, update))
    )


def _path(first: str, rest: Sequence[str]) -> str:
    """As Python spells it: `net[2].weight`, and `layers[0–3]` for several."""
    is_index = (re.fullmatch(r"\{?(\d[\d–, …]*)\}?", part) for part in rest)
    return first + "".join(
        f"[{found[1]}]" if found else f".{part}" for found, part in zip(is_index, rest, strict=True)
    )


def _parameters(model: nn.Module) -> list[tuple[tuple[str, ...], torch.Tensor]]:
    """With those of layers in a plain list or dict, which `parameters()` misses."""
    found = {id(p): (tuple(name.split(".")), p) for name, p in model.named_parameters()}
    for name, module in model.named_modules():
        for attribute, value in vars(module).items():
            if type(value) in (list, tuple, dict) and attribute not in internals.MODULE_TABLES:
                for key, item in value.items() if type(value) is dict else enumerate(value):
                    parts = (
                        item.named_parameters()
                        if issubclass(type(item), nn.Module)
                        else [("", item)]
                    )
                    for rest, tensor in (part for part in parts if type(part[1]) is nn.Parameter):
                        path = f"{name}.{attribute}.{key}.{rest}".strip(".").split(".")
                        found.setdefault(id(tensor), (tuple(path), tensor))
    return list(found.values())


def _answers(
    tensor: torch.Tensor,
    size: float | None,
    holder: tuple[Name, dict[str, object]] | None,
    has_optimizers: bool,
    known: Seen | None,
) -> tuple[Answer, ...]:
    lacks = (
        "No optimizer among your variables holds it"
        if has_optimizers
        else "No optimizer is among your variables"
    )
    held = (
        Answer(_shown(holder[0])) if holder else (known and known.held) or Answer("no", True, lacks)
    )
    if not tensor.requires_grad:
        why_not = dataclasses.replace(_FROZEN, site=known and known.frozen_at)
        moved = _UNKNOWN if holder and size is not None else why_not
        return why_not, why_not, held if holder else why_not, moved
    state = attributes(holder[0].value).get("state", {}) if holder else {}
    if known and known.gradient and known.gradient.is_no and not size:
        gradient = known.gradient
    elif size is not None and not math.isfinite(size):
        gradient = Answer("not finite", True, "Its gradient holds NaN or an infinity")
    elif size or (size is None and tensor.is_leaf and tensor.grad is not None):
        gradient = _YES
    elif (known and known.gradient) or state.get(tensor):
        was_seen = known is not None and known.gradient is not None
        gradient = Answer(
            "yes, then cleared" if was_seen else "cleared" if size is None else "zero now"
        )
    elif size is not None:
        gradient = Answer("zero now")
    elif any(state.values()):
        gradient = Answer("no", True, "The optimizer has stepped, but never with a gradient for it")
    else:
        gradient = Answer("none now")
    moved = known.moved if known and known.moved else _UNKNOWN
    if (
        holder
        and type(rate := holder[1].get("lr")) in (int, float)
        and not rate
        and moved == _UNKNOWN
        and not state
    ):
        moved = Answer("no", True, "Its learning rate is zero")
    elif known and known.gradient and held.is_no and not known.moved:
        moved = held
    return _YES, gradient, held, moved


def _shown(optimizer: Name) -> str:
    return type(optimizer.value).__name__ if "._" in optimizer.path else optimizer.path


def _merged(path: tuple[str, ...], entries: Sequence[_Entry]) -> _Entry:
    tensors, elements, squares = map(sum, zip(*(entry[2:] for entry in entries), strict=True))
    return _Entry(path, entries[0].answers, tensors, elements, squares)


def _fold(entries: list[_Entry]) -> list[_Entry]:
    """One entry for a module whose parts agree, and one for each part of siblings that are alike."""
    if len({entry.answers for entry in entries}) == 1:
        return [_merged((), entries)]
    children: dict[str, list[_Entry]] = {}
    for entry in entries:
        children.setdefault(entry.path[0], []).append(entry._replace(path=entry.path[1:]))
    alike: dict[object, dict[str, list[_Entry]]] = {}
    for name, parts in children.items():
        folded = _fold(parts)
        alike.setdefault(tuple(entry[:2] for entry in folded), {})[name] = folded
    return [
        _merged((_label(list(siblings)), *twins[0].path), twins)
        for siblings in alike.values()
        for twins in zip(*siblings.values(), strict=True)
    ]


def _label(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    if all(name.isdecimal() for name in names):
        runs = itertools.groupby(enumerate(map(int, names)), lambda pair: pair[1] - pair[0])
        spans = ([number for _, number in run] for _, run in runs)
        names = [f"{span[0]}–{span[-1]}" if span[1:] else str(span[0]) for span in spans]
    return "{" + ", ".join([*names[:3], "…"] if names[3:] else names) + "}"


def _shortened(entries: list[_Entry]) -> list[_Entry]:
    """Too many rows are gathered by their answers alone."""
    if len(entries) <= _MAX_ROWS:
        return entries
    groups: dict[object, list[_Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.answers, []).append(entry)
    return [
        _merged(
            (
                _path(group[0].path[0], group[0].path[1:])
                + (f" and {len(group) - 1} more" if group[1:] else ""),
            ),
            group,
        )
        for group in groups.values()
    ]


def _row(entry: _Entry) -> ModuleRow:
    flag, gradient, held, moved = entry.answers
    if gradient == _YES and entry.squares:
        gradient = Answer(f"yes, norm {math.sqrt(entry.squares):.2g}")
    return ModuleRow(
        _path(entry.path[0], entry.path[1:]),
        entry.tensors,
        entry.elements,
        flag,
        gradient,
        held,
        moved,
    )
