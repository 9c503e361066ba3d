"""Keeps a training step of a running program, so that it can run again after its frames have gone."""

from __future__ import annotations

import sys
import types
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from .code.source import Sources, is_users
from .record.evidence.timeline import is_runner
from .recovery.last_good import LastGood
from .replay.frames import FrameState, frames_now
from .replay.randomness import RandomState
from .replay.step_inputs import CarriedValues


@dataclass
class CapturedStep:
    """The frames of one training step."""

    frames: list[FrameState]
    leaves: Sequence[torch.Tensor]
    """The leaves whose gradients the step has spoilt."""
    random: RandomState | None
    """The random state after the pass before, which is the nearest known to that at its start."""
    last_good: LastGood | None = None
    """Once the run has gone on and spoilt the weights, the state in which the step ended."""
    number: int = 0
    """That of its backward pass in the cell, where it is known."""

    @property
    def objects(self) -> list[object]:
        """What `prepare` changes."""
        return list(self.last_good.owners) if self.last_good else []

    @property
    def holds_variables(self) -> bool:
        return any(frame.variables for frame in self.frames)

    def without_globals(self) -> CapturedStep:
        """The same step on the values that the global variables will have when it runs."""
        frames = [
            replace(f, variables=dict(f.variables) if f.is_function else {}, carried={})
            for f in self.frames
        ]
        return CapturedStep(frames, (), None)

    def prepare(self) -> None:
        """Inside a transaction, go back to the state from which the step started."""
        if self.last_good is not None:
            self.last_good.restore(variables=True)
        for leaf in self.leaves:
            leaf.grad = None
        if self.random is not None:
            self.random.restore()


class StepCapturer:
    """Notes at each backward pass what the next step starts from."""

    def __init__(self) -> None:
        self._random: RandomState | None = None
        self._carried = CarriedValues()

    def note_pass(self, sources: Sources | None) -> None:
        """With `sources`, it also reads the loops that it has not met yet."""
        self._random = RandomState.of_torch()
        if sources is not None:
            self._carried.learn(sys._getframe(), sources)
        if self._carried.names:
            self._carried.note(sys._getframe())

    def capture(self, leaves: Sequence[torch.Tensor], roots: Collection[int]) -> CapturedStep:
        """The step that is running. `roots` are the ids of the code at which its stack ends."""
        frames = list(running_frames(roots, bool(leaves)).values())
        for frame in frames:
            self._carried.add_to(frame)
        return CapturedStep(frames, leaves, self._random)


def running_frames(
    roots: Collection[int], has_gone_wrong: bool
) -> dict[types.FrameType, FrameState]:
    def is_root(code: types.CodeType) -> bool:
        return is_runner(code) or (id(code) in roots and is_users(code))

    return frames_now(sys._getframe(), is_root, has_gone_wrong)
