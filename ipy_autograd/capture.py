"""Keeps a training step of a running program, so that it can run again after its frames have gone."""

from __future__ import annotations

import sys
import types
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from .code.source import Sources, is_users
from .record.evidence.timeline import is_runner
from .replay.frames import FrameState, frames_now
from .replay.randomness import RandomState
from .replay.step_inputs import CarriedValues
from .torchapi.internals import is_dense

_MAX_SAVED_WEIGHTS = 1 << 30
"""The most bytes of weights that are copied to the host when a pass goes wrong."""


@dataclass
class CapturedStep:
    """The frames of one training step."""

    frames: list[FrameState]
    leaves: Sequence[torch.Tensor]
    """The leaves whose gradients the step has spoilt."""
    random: RandomState | None
    """The random state after the pass before, which is the nearest known to that at its start."""
    weights: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()
    """The leaves with their copies, if the update that followed may have spoilt them."""

    def prepare(self) -> None:
        """Inside a transaction, go back to the state from which the step started."""
        with torch.no_grad():
            for leaf, values in self.weights:
                leaf.copy_(values)
        for leaf in self.leaves:
            leaf.grad = None
        if self.random is not None:
            self.random.restore()

    def copy_weights(self) -> None:
        if sum(leaf.nbytes for leaf in self.leaves) <= _MAX_SAVED_WEIGHTS:
            dense = filter(is_dense, self.leaves)
            self.weights = [(leaf, leaf.detach().to("cpu", copy=True)) for leaf in dense]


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

        def is_root(code: types.CodeType) -> bool:
            return is_runner(code) or (id(code) in roots and is_users(code))

        frames = frames_now(sys._getframe(), is_root, bool(leaves))
        for frame in frames:
            self._carried.add_to(frame)
        return CapturedStep(frames, leaves, self._random)
