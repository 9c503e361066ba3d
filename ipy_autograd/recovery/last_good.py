"""The step at which a run met a NaN, with the state from before its update. One is kept at a time."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch

from .. import resuming
from ..code.source import Sources
from ..libraries import trainers
from ..record.evidence.ledger import Ledger
from ..render.words import counted, joined, size_text
from ..replay.frames import FrameState
from ..report import BadStep, Site
from ..torchapi import internals
from .copies import FILE, NoRoom
from .loop_state import LoopState
from .trainees import Trainees, are_finite
from .training_state import TrainingState

_OFTEN = 3
"""A tensor that was seen to be written this often is taken to be a part of the training."""
_NOT_GOOD = "The weights were not finite even before it, so there was no good state to keep."
_NO_ROOM = (
    "There was no room on the device, the host or the disk for a copy of the last good state."
)
_UNHARMED = "The weights are finite now."
_STOPPED = "The run was stopped before the update, so the weights are as that step found them."
_kept: list[LastGood] = []


def kept() -> LastGood | None:
    return next(iter(_kept), None)


def drop() -> None:
    while _kept:
        _kept.pop().close()
    resuming.rewound_calls.clear()


def end_cell() -> None:
    """Drop a copy from which a run has gone on, unless that has spoilt the weights again."""
    for one in _kept:
        if one.was_rewound and one.state is not None and not one.is_spoilt:
            one.drop_copy()


class LastGood:
    """Make it between a backward pass and its update, where no mode sees our ops."""

    def __init__(
        self,
        ledger: Ledger,
        leaves: Sequence[torch.Tensor],
        frames: Sequence[types.FrameType],
        states: Sequence[FrameState],
    ) -> None:
        """`frames` are the running ones, outermost first, and `states` the same as plain data."""
        found = Trainees(frames, leaves, ledger.updates.optimizers(), _often_written(ledger))
        self._stack = ledger.timeline.now(frames[-1]).stack if frames else ()
        self._count = _count(found, ledger)
        self.passes = ledger.updates.passes_since(found.optimizers[:1], ledger.timeline.passes)
        """How many backward passes have added to the gradients since the last update."""
        self.was_good = are_finite(found.weights)
        self._weights, self._frozen, self._unreadable = (
            found.weights,
            found.frozen,
            found.unreadable,
        )
        self._were_learning = [one.requires_grad for one in found.weights]
        self._spoilt = {found.name_of(one): weakref.ref(one) for one in found.spoilt_modules()}
        self._loop: LoopState | None = LoopState(states, frames, found.modules)
        self._models = [weakref.ref(model, self._forget) for model in found.models]
        library = trainers.library_of(found.trainer)
        self.trainer_steps = library.finished_steps(found.trainer) if library else 0
        self.lost_by_resuming = library.lost_by_resuming(found.trainer) if library else ""
        self._found: Trainees | None = found
        self.state: TrainingState | None = None
        self.was_rewound = False
        self.has_run_on = True
        """The run went on after this pass."""
        self._why_no_copy = "" if self.was_good else _NOT_GOOD

    def keep(self, is_stopped: bool) -> None:
        """Take the place of the one before, unless the weights are spoilt already."""
        found, self._found = self._found, None
        if found is None or not self.was_good:
            self.close(is_stopped)
            return
        drop()
        _kept.append(self)
        self._note_stop(is_stopped)
        try:
            self.state = None if is_stopped else TrainingState(found)
        except (NoRoom, OSError):
            self._why_no_copy = _NO_ROOM
            drop()

    def _note_stop(self, is_stopped: bool) -> None:
        if is_stopped:
            self.has_run_on, self._why_no_copy = False, self._why_no_copy or _STOPPED

    def save(self, path: str) -> None:
        """Before `keep`, write the `state_dict` of each part of the training to a file."""
        assert self._found is not None
        torch.save(self._found.state_dicts(), path)

    def close(self, is_stopped: bool = False) -> None:
        self._note_stop(is_stopped)
        self.drop_copy()
        self._loop, self._found, self._models, self._weights, self._frozen = None, None, [], [], []

    def drop_copy(self) -> None:
        if self.state is not None:
            self.state.copies.close()
        self.state = None

    def _forget(self, model: object) -> None:
        self._why_no_copy = (
            "The copy of the last good state was dropped, because its model was deleted."
        )
        if self in _kept:
            drop()

    @property
    def is_spoilt(self) -> bool:
        """Whether the live weights are not finite now, or may not be."""
        with internals.unobserved():
            return bool(self._unreadable) or not are_finite(self._weights)

    @property
    def can_continue(self) -> bool:
        """Whether the steps of a fix can go on from the bad step."""
        return self._loop is not None and (self.state is None or self.is_spoilt)

    @property
    def frames(self) -> list[FrameState]:
        return self._loop.frames if self._loop else []

    @property
    def owners(self) -> Iterator[object]:
        """The objects that `restore` changes, besides the globals."""
        yield from self._weights
        yield from (reference() for reference in self._spoilt.values())
        yield from self.state.owners if self.state else ()
        yield from self._loop.owners if self._loop else ()

    def site(self, sources: Sources) -> Site | None:
        return Site(frames) if (frames := sources.frames(self._stack)) else None

    def restore(self, variables: bool) -> None:
        if self.state is not None:
            self.state.restore()
        if variables and self._loop is not None:
            self._loop.restore()
            for weight, was_learning in zip(self._weights, self._were_learning, strict=True):
                if was_learning and not weight.requires_grad:
                    weight.requires_grad_()
        for weight in self._weights:
            weight.grad = None
        for module in (reference() for reference in self._spoilt.values()):
            if isinstance(module, internals.BATCH_NORM) and not are_finite(module.buffers()):
                module.reset_running_stats()

    def rewind(self, variables: bool) -> str:
        """Restore it for good, and say what the user should know. With `variables`, the run goes on and
        may be spoilt again, so the copy stays until `end_cell`."""
        self.restore(variables)
        if not variables:
            self.drop_copy()
        self.was_rewound, self._why_no_copy = True, "The training has been rewound to that step."
        if variables:
            calls = ((f.code.co_name, f.line, f.globals, f.variables) for f in self.frames)
            resuming.rewound_calls[:] = calls
        left = (
            ""
            if are_finite((*self._weights, *self._frozen))
            else "Some weights could not be put back, and are not finite."
        )
        return " ".join(
            filter(
                None, (f"The training is back where it was after {self._count}.", self.unkept, left)
            )
        )

    @property
    def unkept(self) -> str:
        """What a rewind cannot bring back, in sentences."""
        hidden = f"The values of {counted(self._unreadable, 'weight')} could not be read, and are not kept."
        return (
            f"{self._spoilt_buffers()} {hidden if self._unreadable and self.state else ''}".strip()
        )

    def _spoilt_buffers(self) -> str:
        if not self._spoilt:
            return ""
        names = list(self._spoilt)
        names = [*names[:3], f"{len(names) - 3:,} more"] if names[3:] else names
        are_norms = all(isinstance(one(), internals.BATCH_NORM) for one in self._spoilt.values())
        if are_norms:
            return (
                f"The bad forward pass had spoilt the running statistics of {joined(names)}, which "
                "a rewind resets to their initial values."
            )
        return f"The bad forward pass had spoilt the buffers of {joined(names)}, which could not be kept."

    def describe(self, sources: Sources, is_in_notebook: bool, has_ended: bool) -> BadStep:
        site = self.site(sources)
        loops = f" ({site.iteration})" if site and site.iteration else ""
        when = f"The first pass that was not finite came after {self._count}{loops}."
        if self.state is not None and has_ended and not self.is_spoilt:
            return BadStep(when, _UNHARMED)
        magic = "`%autograd_rewind`" if is_in_notebook else "`ipy_autograd.rewind()`"
        if self.state is None:
            return BadStep(when, self._why_no_copy, self.unkept if self._loop else "")
        sizes = self.state.copies.sizes
        folder = self.state.copies.folder.name if FILE in sizes else ""
        places = {"cpu": "in the host's memory", FILE: f"in `{folder}`"}
        large = [
            (place, size) for place, size in sizes.most_common() if size * 100 >= sizes.total()
        ]
        where = joined([f"{size_text(n)} {places.get(place, f'on {place}')}" for place, n in large])
        drops = (
            "`%autograd_rewind --drop`" if is_in_notebook else "`ipy_autograd.rewind(drop=True)`"
        )
        state = (
            f"The state from before its update is kept ({where or 'nothing large'}). {magic} puts it "
            f"back, and {drops} frees it."
        )
        return BadStep(when, state, self.unkept, sizes.total(), True)

    def end_run(self) -> None:
        """Call it when the run has ended. It may have skipped the bad step, and trained on."""
        if self._loop is not None:
            with internals.unobserved():
                self._loop.forget_unchanged()
        if self.state is not None and not (self.was_rewound or self.is_spoilt):
            self._why_no_copy = _UNHARMED
            drop()


def _often_written(ledger: Ledger) -> Callable[[torch.Tensor], bool]:
    def is_written(tensor: torch.Tensor) -> bool:
        memory = ledger.find(tensor)
        seen = sum(1 + write.hidden for write in memory.writes) if memory else 0
        return seen >= _OFTEN or (internals.version(tensor) or 0) >= 3 * _OFTEN

    return is_written


def _count(found: Trainees, ledger: Ledger) -> str:
    """Where the run stood, in words that follow "after"."""
    if library := trainers.library_of(found.trainer):
        steps, epoch = library.finished_steps(found.trainer), library.epoch(found.trainer)
        return f"{counted(steps, 'step')} of the trainer, in epoch {epoch}"
    for optimizer in found.optimizers[:1]:
        own = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
        counts = [int(one) for one in own if isinstance(one, (int, float, torch.Tensor))]
        steps = max(counts, default=ledger.updates.count(optimizer))
        what = "step" if counts else "recorded step"
        return f"{counted(steps, what) if steps else f'no {what}'} of {found.name_of(optimizer)}"
    passes = ledger.timeline.passes - ledger.updates.first_pass - 1
    return f"{counted(passes, 'other pass', 'es')} of this run"
