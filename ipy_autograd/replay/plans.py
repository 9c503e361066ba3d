"""What one transaction runs: whole cells, a training step, or the call of a probe."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ..code.source import Unit
from ..patches import Patches, nothing
from .frames import FrameState
from .progress import FailurePoint
from .step import TrainingStep
from .workspace import CellRun


class SkippedStatement(Exception):
    """An observer raises this to leave the running cell, and go on with the next."""


@dataclass(kw_only=True)
class Plan:
    """What all plans have."""

    cells: Sequence[CellRun] = ()
    """They run first. In the trial of a step, they swap the edited code in."""
    files: Mapping[str, Unit] = field(default_factory=dict)
    """By path, the text to use in place of each of these files."""
    objects: Sequence[object] = ()
    """What our own code changes during the run, besides what the user's code can reach."""
    horizon: int | None = None
    """How many backward passes to make before the run ends."""
    is_diagnosed: bool = True
    """Whether the rules' observers watch it."""
    needs_stacks: bool = False
    """Although it is not diagnosed, an observer asks where its events happen."""
    needs_gradients: bool = True
    """Without, a large forward pass saves only the versions of its tensors."""

    @property
    def seconds(self) -> float:
        return sum(cell.seconds for cell in self.cells)

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(cell.number for cell in self.cells)


@dataclass(kw_only=True)
class CellPlan(Plan):
    """Cells, or parts of them."""

    closed: bool = False
    """The cells make everything that they use, so they start from the same values as before."""
    size: Mapping[torch.device, int] = field(default_factory=dict)
    """By device, the bytes of today's variables that the earlier cells would make a second time."""
    point: FailurePoint | None = None
    """For a trial, where the last cell fails unedited."""
    resumed: Sequence[FrameState] = ()
    """The failed calls that the cells go on with."""
    reaches: frozenset[str] = frozenset()
    """The variables that an observer may change, besides those that the cells name."""


@dataclass(kw_only=True)
class StepPlan(Plan):
    """A training step of the last cell."""

    step: TrainingStep
    prepare: Callable[[], None] = nothing
    """This runs first, to put the session back into the state in which the step once started."""
    resume: Callable[[Patches], None] = nothing
    """This undoes, for the length of the run, what the step's trainer did when it stopped."""


@dataclass(kw_only=True)
class CallPlan(Plan):
    """A function of ours that calls the user's code."""

    call: Callable[[dict[str, object]], object]
    """It must reach the user's objects only through `variables`, which it is given."""
    variables: dict[str, object]
