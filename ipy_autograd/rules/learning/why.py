"""The table of `%autograd_why`: for each part of a model, whether it learns, and why not."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from ...objects import Name, attributes
from ...record.context import RunContext
from ...record.observers.training import TrainingObserver
from ...record.probes import can_be_nan, norms
from ...record.records import StorageRecord
from ...report import Answer, ModuleRow, Report, Site
from ...torchapi import internals
from ..analysis import cutting, training_logs

_MAX_ROWS = 40
_YES = Answer("yes")
_FROZEN = Answer("no", True, "It is frozen")
_UNKNOWN = Answer("?")


class Seen(NamedTuple):
    """What a recording has shown of one parameter. It keeps no tensor alive."""

    storage: Callable[[], object]
    frozen_at: Site | None = None
    gradient: Answer | None = None
    moved: Answer | None = None
    version: int | None = None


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
    if context.recorder is None or not context.recorder.calls:
        return {}
    found: dict[int, Seen] = {}
    parameters = [n.value for n in context.names.tensors if isinstance(n.value, nn.Parameter)]
    training = context.observed(TrainingObserver)  # under the watch, that of an earlier cell
    gradients = _gradients(context, training) if training else {}
    moves = _moves(training, parameters) if training else {}
    for parameter in parameters:
        memory: StorageRecord | None = context.memory(parameter)
        record = memory and memory.records.get(internals.identity(parameter))
        flagged = None if parameter.requires_grad or not record else context.site(record.flagged)
        key = id(parameter)
        if memory and (flagged or key in gradients):
            found[key] = Seen(
                memory.storage,
                flagged,
                gradients.get(key),
                moves.get(key),
                internals.version(parameter),
            )
    return found


def _gradients(context: RunContext, training: TrainingObserver) -> dict[int, Answer]:
    cuts = [cut for _, cut in training_logs.cuts_of(context, training)]
    found, blames = {}, dict[object, Answer]()
    for key, log in list(training.leaves.items()):
        behind = () if log.was_reached else tuple(cut for cut in cuts if log.mark in cut.upstream)
        if behind and behind not in blames:
            blame = cutting.judge(context, behind)
            blames[behind] = Answer("no", True, blame.why.removesuffix("."), blame.site)
        unused = Answer("no", True, "No loss of the recorded run was computed from it")
        found[key] = _YES if log.was_reached else blames.get(behind, unused)
    return found


def _moves(training: TrainingObserver, parameters: list[nn.Parameter]) -> dict[int, Answer]:
    before = {
        key: norm for steps in training.optimizers.values() for key, norm in steps.norms.items()
    }
    stepped = [parameter for parameter in parameters if id(parameter) in before]
    sizes = norms([*(before[id(p)] for p in stepped), *internals.norms(stepped)]) if stepped else []
    found = {}
    for parameter, old, new in zip(stepped, sizes, sizes[len(stepped) :], strict=False):
        log = training.leaves.get(id(parameter))
        if old != new:
            found[id(parameter)] = _YES
        elif log and log.stepped_with is False:
            found[id(parameter)] = Answer("no", True, "It had no gradient at the last step")
        else:
            found[id(parameter)] = Answer("hardly", True, "The last step left its norm as it was")
    return found


def table(models: Sequence[Name], optimizers: Sequence[Name], seen: Remembered) -> Report:
    """It reads the gradients from each device once, and changes nothing."""
    groups = {
        id(p): (name, group)
        for name in optimizers
        for group in attributes(name.value).get("param_groups", ())
        for p in group["params"]
    }
    entries: list[_Entry] = []
    is_recorded = False
    for model in models:
        named = [(p, t) for p, t in _parameters(model.value) if not internals.is_lazy(t)]
        given = [t for _, t in named if t.is_leaf and can_be_nan(t.grad)]
        sizes = dict(zip(map(id, given), norms([t.grad for t in given]), strict=True))  # type: ignore[misc]
        own = []
        for path, tensor in named:
            known = seen.get(id(tensor))
            if known and known.storage() is not internals.storage_of(tensor):
                known = None
            is_recorded |= bool(known and known.gradient)
            size = sizes.get(id(tensor))
            answers = _answers(tensor, size, groups.get(id(tensor)), bool(optimizers), known)
            own.append(_Entry(path, answers, 1, tensor.numel(), (size or 0) ** 2))
        entries += [e._replace(path=(model.path, *e.path)) for e in _fold(own)]
    notes = (
        ()
        if is_recorded
        else (
            "This is what memory shows. Run a training step under `%%autograd_check` or "
            "`%autograd_watch on` to add whether the weights move, and the lines that freeze or cut.",
        )
    )
    return Report(modules=tuple(map(_row, _shortened(entries))), notes=notes)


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
    held = Answer(holder[0].path) if holder else Answer("no", True, lacks)
    if not tensor.requires_grad:
        frozen = dataclasses.replace(_FROZEN, site=known and known.frozen_at)
        moved = _UNKNOWN if holder and size is not None else frozen
        return frozen, frozen, held if holder else frozen, moved
    is_current = known is not None and known.version == internals.version(tensor)
    state = attributes(holder[0].value).get("state", {}) if holder else {}
    if known and known.gradient and known.gradient.is_no and not size:
        gradient = known.gradient
    elif size is not None and not math.isfinite(size):
        gradient = Answer("not finite", True, "Its gradient holds NaN or an infinity")
    elif size or (size is None and tensor.is_leaf and tensor.grad is not None):
        gradient = _YES
    elif (known and known.gradient) or state.get(tensor):
        gradient = Answer("yes, since zeroed") if size is None else Answer("zero now")
    elif size is not None:
        gradient = Answer("zero now")
    elif any(state.values()):
        gradient = Answer("no", True, "The optimizer has stepped, but never with a gradient for it")
    else:
        gradient = Answer("none now")
    moved = known.moved if known and known.moved and is_current else _UNKNOWN
    if holder and type(rate := holder[1].get("lr")) in (int, float) and not rate and moved != _YES:
        moved = Answer("no", True, "Its learning rate is zero")
    elif moved.text == "hardly" and gradient.is_no:
        moved = gradient
    elif known and known.gradient and is_current and not holder and not known.moved:
        moved = held
    return _YES, gradient, held, moved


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
            (".".join(group[0].path) + (f" and {len(group) - 1} more" if group[1:] else ""),), group
        )
        for group in groups.values()
    ]


def _row(entry: _Entry) -> ModuleRow:
    flag, gradient, held, moved = entry.answers
    if gradient == _YES and entry.squares:
        gradient = Answer(f"yes, norm {math.sqrt(entry.squares):.2g}")
    return ModuleRow(
        ".".join(entry.path), entry.tensors, entry.elements, flag, gradient, held, moved
    )
