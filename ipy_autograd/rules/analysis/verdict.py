"""What a run without findings has shown of whether its weights learn, and what it has not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...objects import Name, parameters_of
from ...record.containment import COMPILED_CODE, STEP_IN_BACKWARD
from ...record.context import RunContext
from ...record.observers.training import LeafLog, OptimizerLog, TrainingObserver
from ...record.observers.updates import UpdateObserver
from ...render.words import counted, listed
from ...torchapi import internals
from . import training_logs

_TESTED = (
    "Tested: NaNs, writes to saved tensors, the loss and its terms, zeroing, clipping, eval mode and "
    "kept graphs."
)


class Verdict(NamedTuple):
    """The parts of a report that say how far it can be trusted."""

    unchecked: str = ""
    doubts: tuple[str, ...] = ()
    """The weights that did not learn, or that were not seen to, in sentences."""
    is_learning: bool = False
    """Every weight of the run is accounted for."""


def of(context: RunContext, broken: Sequence[str]) -> Verdict:
    """`broken` are the kinds whose rules met a bug."""
    if broken:
        return Verdict(doubts=(f"The extension failed while it tested for {listed(broken)}.",))
    training, updates = context.observed(TrainingObserver), context.observed(UpdateObserver)
    unseen = context.recorder.unseen if context.recorder else ()
    if training is None or updates is None or not training.is_current or not training.passes:
        passes = context.recorder and context.recorder.timeline.passes
        what = "No `backward()`" if passes else "No backward pass"
        verb = "was seen" if COMPILED_CODE in unseen else "ran"
        return Verdict(f"{what} {verb}, so nothing is known about whether a model learns.")
    if STEP_IN_BACKWARD in unseen:
        return Verdict("An optimizer steps inside the backward pass, so learning was not checked.")
    if not (training.optimizers or training.by_hand):
        verb = "was seen to step" if COMPILED_CODE in unseen else "stepped"
        return Verdict(
            f"No optimizer of `torch.optim` {verb}, so whether the weights change was not checked."
        )
    doubts, learned = _account(context, training, updates)
    updates_of = (leaf.updates for one in training.optimizers.values() for leaf in one.leaves)
    steps = max([*updates_of, *(one.steps for one in _by_hand(training))], default=0)
    moved = {leaf for log in updates.logs.values() for leaf in log.has_moved}
    held = (leaf for one in training.optimizers.values() for leaf in one.leaves)
    how = "moved" if len(moved.intersection(held)) >= learned else "an update"
    how += "" if training.optimizers else " by hand"
    tensors = counted(learned, "other tensor" if doubts else "trainable tensor")
    are_alive = all(one.optimizer() for one in training.optimizers.values())  # or ids were reused
    if (
        training.optimizers
        and learned > 1
        and not doubts
        and (are_alive or len(training.optimizers) == 1)
    ):
        tensors = "Both trainable tensors" if learned == 2 else f"All {tensors}"
    sentences = [f"{tensors} got a gradient and {how}, over {counted(steps, 'step')}."] * bool(
        learned
    )
    if frozen := [one.path for one in _weights(context, training) if not one.value.requires_grad]:
        sentences.append(f"{listed(frozen)} {'are' if frozen[1:] else 'is'} frozen.")
    if doubts and any(True for _ in context.history()):
        sentences.append("`%autograd_why` says more.")
    elif not doubts:
        sentences.append("Some faults take three steps to show." if steps < 3 else _TESTED)
    return Verdict(" ".join(sentences), tuple(doubts), not doubts and bool(learned))


def _account(
    context: RunContext, training: TrainingObserver, updates: UpdateObserver
) -> tuple[list[str], int]:
    """The doubts, and how many weights did learn."""
    held = list(dict.fromkeys(leaf for one in training.optimizers.values() for leaf in one.leaves))
    unmoved = {leaf for log in updates.logs.values() for leaf in log.unmoved()}
    unmoved -= {leaf for log in updates.logs.values() for leaf in log.has_moved}
    groups: dict[str, list[LeafLog]] = {}
    for leaf in held:
        if not leaf.was_reached or (leaf.has_only_zeros and not leaf.has_had_gradient):
            groups.setdefault("got no gradient", []).append(leaf)
        elif leaf.has_only_zeros:
            groups.setdefault("got only zeros for a gradient", []).append(leaf)
        elif leaf in unmoved:
            groups.setdefault("got a gradient, and did not move", []).append(leaf)
    learned = len(held) - sum(map(len, groups.values())) + len(_by_hand(training))
    if orphans := [log for log in training.orphans() if log.is_weight]:
        groups["got a gradient, and no update"] = orphans
    doubts = [
        f"{_subject(training_logs.names_of(context, logs), len(logs))} {what}."
        for what, logs in groups.items()
    ]
    if unused := [name.path for name in _unused(context, training)]:
        them = "them" if unused[1:] else "it"
        doubts.append(
            f"{listed(unused)} got no gradient, and no optimizer that stepped holds {them}."
        )
    if hidden := sum(one.hidden for one in training.optimizers.values()):
        doubts.append(
            f"Whether {counted(hidden, 'sharded or quantised tensor')} learned was not seen."
        )
    if not (doubts or learned):
        doubts.append("No optimizer that stepped holds a weight that requires grad.")
    return doubts, learned


def _by_hand(training: TrainingObserver) -> list[OptimizerLog]:
    """L-BFGS and SAM write to the weights that they hold before their first step has ended."""
    return [steps for leaf, steps in training.by_hand.items() if not leaf.is_held]


def _subject(names: list[str], count: int) -> str:
    return listed(names, count) if names else counted(count, "weight")


def _unused(context: RunContext, training: TrainingObserver) -> Iterator[Name]:
    """The weights of the models that train which require grad, and of which nothing was seen."""
    if any(one.hidden for one in training.optimizers.values()):
        return
    stepped = _stepped(training)
    for name in _weights(context, training):
        is_unseen = id(name.value) not in stepped and id(name.value) not in training.leaves
        if is_unseen and name.value.requires_grad and not internals.is_lazy(name.value):
            yield name


def _weights(context: RunContext, training: TrainingObserver) -> list[Name]:
    """Every weight of the models of which an optimizer has stepped a part."""
    weights = [name for name in context.names.tensors if isinstance(name.value, torch.nn.Parameter)]
    own = {id(name.value): name for name in reversed(weights) if not name.detour}
    models = {own[key].root for key in own.keys() & _stepped(training)}
    return [name for name in reversed(own.values()) if name.root in models]


def _stepped(training: TrainingObserver) -> set[int]:
    return {id(p) for one in training.optimizers.values() for p in parameters_of(one.optimizer())}
