"""A NaN lies in the numbers, so its step must run again on the very inputs that it first read.

A loop may have moved on by the time of its backward pass, as one that fetches its next batch early
has. And a step may have rewritten its own batch, so that a second run would start from the result.
"""

from __future__ import annotations

import traceback
import types
from collections.abc import Callable, Mapping

import torch

from ..code.source import Sources, is_users
from ..objects import has_history, may_read_locals, read_locals, tensors_near
from ..torchapi import internals
from .frames import FrameState, computed_in, outlines_of, without_graphs
from .step import TrainingStep, carried_names

_MAX_COPIED_ELEMENTS = 1 << 22
_Place = tuple[int, int]
"""The id of a frame's code, and the offset of the instruction that leads to a backward pass."""


class CarriedValues:
    """Keeps, from one backward pass to the next, the variables that a loop rebinds between its
    forward and its backward pass. Their values at one pass are those that the next step reads."""

    def __init__(self) -> None:
        self.names: dict[_Place, frozenset[str]] = {}
        """It is empty for most loops, which then cost nothing."""
        self._known: dict[_Place, types.CodeType] = {}
        self._values: dict[_Place, dict[str, object]] = {}

    def learn(self, start: types.FrameType, sources: Sources) -> None:
        for frame, _ in traceback.walk_stack(start):
            code, place = frame.f_code, _place_of(frame)
            if place not in self._known:
                self._known[place] = code  # so that no other code gets its id
                is_readable = is_users(code) and may_read_locals(code)
                if is_readable and (names := carried_names(code, frame.f_lasti, sources)):
                    self.names[place] = names

    def note(self, start: types.FrameType) -> None:
        frame: types.FrameType | None = start
        while frame is not None:
            if names := self.names.get(place := _place_of(frame)):
                values = read_locals(frame, _picked, names)
                self._values[place] = without_graphs(values, computed_in(values))
            frame = frame.f_back

    def add_to(self, frame: FrameState) -> None:
        frame.carried.update(self._values.get((id(frame.code), frame.lasti), {}))


def _place_of(frame: types.FrameType) -> _Place:
    return id(frame.f_code), frame.f_lasti


def _picked(names: frozenset[str], variables: Mapping[str, object]) -> dict[str, object]:
    return {name: variables[name] for name in names if name in variables}


def has_same_results(step: TrainingStep, variables: Mapping[str, object]) -> bool:
    """Whether the tensors that a step has just made look like those of the run that went wrong."""
    found = outlines_of(_picked(frozenset(step.statements.results()), variables))
    return all(outline == step.frame.outlines[name] for name, outline in found.items())


def watch_for_changes(batch: list[object]) -> Callable[[], bool]:
    """Returns a function that says whether the tensors in a batch have other values than now."""

    def tensors() -> list[torch.Tensor]:
        found = (tensor for value in batch for tensor in tensors_near(value))
        return [t for t in found if not (t.requires_grad or has_history(t)) and _is_comparable(t)]

    def has_changed() -> bool:
        with internals.unobserved():
            now = tensors()
            return not all(any(_holds(other, *old) for other in now) for old in before)

    with internals.unobserved():
        before = [
            (t, internals.version(t), t.clone() if t.numel() <= _MAX_COPIED_ELEMENTS else None)
            for t in tensors()
        ]
    return has_changed


def _is_comparable(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and internals.is_dense(tensor) and not tensor.is_quantized


def _holds(
    tensor: torch.Tensor, old: torch.Tensor, version: int | None, values: torch.Tensor | None
) -> bool:
    if tensor is old and internals.version(tensor) == version:
        return True
    if values is None or (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        return False
    return tensor.device == values.device and bool(tensor.isclose(values, 0, 0, True).all())
