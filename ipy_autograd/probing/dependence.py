"""Tests one axis for a leak: changes a part of the inputs, and sees whether other outputs follow."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..report import Dependence
from . import gradients, locating, tracing
from .changes import Axes, Change, Shortening
from .differences import Difference
from .inputs import Input
from .options import Untestable
from .passes import Failed, Passes

MAX_SPLITS = 7
"""With this many halves of a batch, every ordered pair of up to 35 samples is tested."""
_MAX_CUTS = 6
_MAX_NARROWINGS = 8
_DRAWN = {"sample": 4, "position": 6}
_ULPS, LEAST_CHANGE = 8, 1e-4
"""A change may be rounding error below this many units in the last place, or below this share."""
_ABOVE_NOISE = 10
_EXTREMES = ("max", "amax", "min", "amin")
"""Code subtracts these for stability, and counts on them to cancel."""


@dataclass
class Crossing:
    """A change of the inputs that has reached an output which it must not."""

    where: torch.Tensor
    path: str | None
    """None if only gradients could be asked."""
    size: float
    is_doubtful: bool = False
    """In low precision, it may be rounding error: a router can tip, and a maximum fail to cancel."""


@dataclass
class Leak:
    """An output that depends on inputs on which it must not."""

    axis: str
    crossing: Crossing
    output: int | None
    changed: list[int]
    size: float
    cause: locating.Cause
    is_discrete: bool = False
    picture: Dependence | None = None
    input: Input | None = None
    """Which one, if the call has several that could be meant."""
    rivals: Sequence[Input] = ()
    """The inputs that are causal, if the user has to say whether this one should be."""


class Question:
    """Whether outputs depend on other samples, or on later positions, of some inputs."""

    def __init__(
        self, passes: Passes, inputs: Sequence[Input], axes: Axes, paths: Collection[str]
    ) -> None:
        """`axes` are those of the samples and, for a question about positions, of time."""
        self.passes, self.axes = passes, axes
        self.name = "sample" if len(axes) == 1 else "position"
        self.inputs = dict.fromkeys(inputs, axes)
        self.shape = tuple(inputs[0].shape[axis] for axis in axes)
        self.length = self.shape[-1]
        self.paths = [path for path in paths if self.fits(passes.baseline.outputs[path].shape)]
        self.tolerance = max(_ULPS * passes.eps, LEAST_CHANGE)
        self._is_rough = self.tolerance > LEAST_CHANGE
        self.padding = self._padding()
        self.splits = list(self._halves() if self.name == "sample" else self._cuts())
        self.moved = torch.zeros(self.shape, dtype=torch.bool, device="cpu")
        """The places whose outputs were seen to follow their own inputs."""
        self.rounding = 0.0
        """The largest change that was put down to rounding error."""
        self.obstacle = ""
        """If some splits were tested by gradients alone, why."""
        self._shortened: list[dict[str, torch.Size] | None] = []

    def fits(self, shape: torch.Size) -> bool:
        return all(shape[a : a + 1] == (n,) for a, n in zip(self.axes, self.shape, strict=True))

    def _padding(self) -> torch.Tensor:
        """A query from which padding hides every key attends to all of them, and is never used."""
        baseline = self.passes.baseline
        found = torch.zeros(self.shape, dtype=torch.bool, device="cpu")
        for blank in baseline.conduct.blank_rows if self.name == "position" else ():
            if blank.shape[1] == self.length and len(blank) % self.shape[0] == 0:
                found |= blank.reshape(self.shape[0], -1, self.length).all(1)
        masks = [one for one in baseline.inputs if one.is_layout and not one.is_uniform]
        is_padded = any(sorted(one.shape) == sorted(self.shape) for one in masks)
        return found & (is_padded or bool((found != found[:1]).any()))

    def _places(self, chosen: Collection[int]) -> torch.Tensor:
        where = torch.zeros(self.shape, dtype=torch.bool, device="cpu")
        where[..., list(chosen)] = True
        return where

    def _halves(self) -> Iterator[torch.Tensor]:
        """Sets of samples such that, for each ordered pair, one has the first and lacks the second."""
        enough = (n for n in range(2, MAX_SPLITS) if math.comb(n, n // 2) >= self.length)
        tests = next(enough, MAX_SPLITS)
        codes = list(itertools.combinations(range(tests), tests // 2))
        generator, assigned = random.Random(0), list[tuple[int, ...]]()
        while len(assigned) < self.length:
            assigned += generator.sample(codes, len(codes))
        halves = ([at for at in range(self.length) if n in assigned[at]] for n in range(tests))
        return (self._places(half) for half in halves if 0 < len(half) < self.length)

    def _cuts(self) -> Iterator[torch.Tensor]:
        """The samples are known to be independent, so each one is changed from another position on."""
        batch, starts = self.shape[0], list(range(1, self.length))
        random.Random(0).shuffle(starts)
        starts = list(dict.fromkeys([*sorted(starts)[:2], self.length - 1, *starts]))
        first_used = (~self.padding).int().argmax(1).tolist()
        for _ in range(_MAX_CUTS):
            chosen = []
            for first in first_used:
                start = next((start for start in starts if start > first), None)
                starts = [one for one in starts if one != start]
                chosen.append(start or max((first + self.length) // 2, 1))
            positions = torch.arange(self.length, device="cpu")
            yield positions >= torch.tensor(chosen, device="cpu").reshape(batch, 1)
            if not any(start > min(first_used) for start in starts):
                return

    @property
    def boundaries(self) -> int:
        """How many of those between two positions are tested."""
        return len({start for where in self.splits for start in (~where).sum(1).tolist()})

    def _kept(self, where: torch.Tensor) -> torch.Tensor:
        """The places whose outputs must not follow a change."""
        return ~where if self.name == "sample" else (where.cumsum(1) == 0) & ~self.padding

    def _differences(self, where: torch.Tensor) -> dict[str, Difference]:
        return self.passes.differences(Change(self.inputs, where), self.paths)

    def _excess(self, found: Difference, where: torch.Tensor, axes: Axes = ()) -> torch.Tensor:
        return found.along(axes or self.axes) * self._kept(where)

    def follows(self, path: str, where: torch.Tensor, inputs: Mapping[Input, Axes]) -> bool:
        """Whether a change of some inputs reaches an output where it must not, or cannot be made."""
        try:
            found = self.passes.differences(Change(inputs, where), [path])[path]
        except Failed:
            return True
        return bool(self._excess(found, where).max() > self.tolerance)

    def sees_the_end(self, path: str) -> bool:
        """Whether the first output follows the last positions, as it does for an encoder's input."""
        where = self._places(range(self.length // 2 + 1, self.length) or [self.length - 1])
        return bool(self._excess_of(where, path)[:, 0].any())

    def search(self, trusts_gradients: bool) -> Crossing | None:
        """Gradients decide where the change is as small as rounding error, or cannot be made."""
        blind, weakest = [], None
        for where in self.splits:
            try:
                crossing = self._test(where)
            except Failed as failure:
                self.obstacle = self.obstacle or str(failure)
                blind.append(where)
                continue
            if crossing and crossing.size > self.tolerance:
                may_tip = self._is_rough and self.passes.baseline.conduct.chooses
                crossing.is_doubtful = may_tip and not (trusts_gradients and self._crosses(where))
                if not crossing.is_doubtful:
                    return crossing
            if crossing and (weakest is None or crossing.size > weakest.size):
                weakest = crossing
        if weakest and weakest.is_doubtful:
            return weakest
        if weakest:
            is_measurable = self._is_rough or weakest.size > gradients.noise_of(self.passes)
            if is_measurable and trusts_gradients and self._crosses(weakest.where):
                self.passes.noise()
                return weakest
            self.rounding = weakest.size
        return self._by_gradients(blind, trusts_gradients) if blind else None

    def _test(self, where: torch.Tensor) -> Crossing | None:
        found = self._differences(where)
        for path in list(self.paths):
            is_leaking = self._excess(found[path], where).max() > self.tolerance
            if is_leaking and self._fits_by_chance(path, found[path], where):
                self.paths.remove(path)
        if not self.paths:
            raise Untestable(f"the output has its {self.name}s on another axis than the input has")
        for path in self.paths:
            self.moved |= (found[path].along(self.axes) > 0) & where
        sizes = {path: float(self._excess(found[path], where).max()) for path in self.paths}
        leaking = (path for path in self.paths if sizes[path] > self.tolerance)
        path = next(leaking, max(sizes, key=sizes.__getitem__))
        if not sizes[path]:
            return None
        if sizes[path] > self.tolerance:
            if sizes[path] <= _ABOVE_NOISE * self.passes.noise():
                raise Failed("gives other results each time, even from the same random state")
            if not found[path].is_fair:
                raise Failed("draws other random numbers for other inputs")
        return Crossing(where, path, sizes[path])

    def _fits_by_chance(self, path: str, found: Difference, where: torch.Tensor) -> bool:
        """As an LSTM's state of (layers, batch, width) can, or a count for each expert."""
        for axis, length in enumerate(found.shape):
            axes = (*self.axes[:-1], axis)
            is_rival = length == self.length and axis not in self.axes
            if is_rival and self._excess(found, where, axes).max() <= self.tolerance:
                return True
        if len(self.paths) == 1:
            return False
        if not self._shortened:
            every = self.passes.baseline.inputs
            masks = [one for one in every if one not in self.passes.baseline.data]
            self._shortened.append(self.shapes_without_last([*self.inputs, *masks]))
        shapes = self._shortened[0] or {}
        shorter = [one for one in self.paths if self.is_shorter(shapes, one)]
        return bool(shorter) and path not in shorter

    def shapes_without_last(self, inputs: Sequence[Input]) -> dict[str, torch.Size] | None:
        """Those of the outputs, when some inputs lose their last sample or position."""

        def axes_of(given: Input) -> Axes:
            if given in self.passes.baseline.data or self.name == "sample":
                return self.axes[-1:] if given.length(self.axes[-1]) == self.length else ()
            if sorted(given.shape) == sorted(self.shape) and self.shape[0] != self.length:
                return (given.shape.index(self.length),)
            return tuple(a for a, n in enumerate(given.shape) if n == self.length)[-2:]

        return self.passes.shapes(Shortening({given: axes_of(given) for given in inputs}))

    def is_shorter(self, shapes: Mapping[str, torch.Size], path: str) -> bool:
        axis = self.axes[-1]
        return path in shapes and shapes[path][axis : axis + 1] == (self.length - 1,)

    def _reach(self, splits: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        kept = [self._kept(where) for where in splits]
        return gradients.reach(self.passes, self.inputs, self.paths, self.axes, kept)

    def _crosses(self, where: torch.Tensor) -> bool:
        return any((sizes * where).any() for sizes in self._reach([where]) or ())

    def _by_gradients(self, splits: Sequence[torch.Tensor], is_trusted: bool) -> Crossing | None:
        found = self._reach(splits) if is_trusted else None
        if found is None:
            raise Untestable(f"{self.obstacle_words()}, and its gradients cannot tell either")
        for where, sizes in zip(splits, found, strict=True):
            if (size := (sizes * where).max()) > 0:
                return Crossing(where & (sizes == size), None, float(size))
        return None

    def obstacle_words(self) -> str:
        is_for_any_input = self.obstacle.startswith(("gives", "draws"))
        return f"the call {self.obstacle}{'' if is_for_any_input else ' for changed inputs'}"

    def explain(self, crossing: Crossing) -> Leak:
        """From a split that leaks, to one output, the inputs that it follows, and the op between."""
        if crossing.path is None:
            changed = crossing.where.nonzero()[:1, -1].tolist()
            return Leak(self.name, crossing, None, changed, crossing.size, locating.Cause())
        path, least = crossing.path, min(self.tolerance, crossing.size / _ABOVE_NOISE)
        where, excess = crossing.where, self._excess_of(crossing.where, path)
        place = (excess == excess.max()).nonzero()[0].tolist()
        changed = where[tuple(place[:-1])].nonzero()[:, 0].tolist()
        is_even = self.name == "sample"
        for tried in range(_MAX_NARROWINGS):
            if len(changed) == 1 and is_even:
                break
            half = max(len(changed) // 2, 1)
            for part in [changed[:1]] if tried == 0 else [changed[:half], changed[half:]]:
                found = self._excess_of(self._places(part), path) * self._kept(
                    self._places(changed)
                )
                if found.max() > least:
                    changed, excess, is_even = part, found, True
                    break
            else:
                if tried:
                    break
        size = float(excess.max())
        output = int((excess == excess.max()).nonzero()[0, -1])
        leak = Leak(self.name, crossing, output, changed, size, locating.Cause())
        values = self.passes.baseline.outputs[path]
        leak.is_discrete = not (values.is_floating_point() or values.is_complex())
        with contextlib.suppress(Failed):
            leak.cause = self._locate(path, changed, min(self.tolerance, size / 30))
        is_faint = self._is_rough and crossing.size <= self.tolerance
        crossing.is_doubtful |= is_faint and (
            leak.cause.event is None or leak.cause.event.op in _EXTREMES
        )
        if len(changed) == 1:
            leak.picture = self.picture([output, *changed], least, [path])
        return leak

    def _excess_of(self, where: torch.Tensor, path: str) -> torch.Tensor:
        try:
            found = self._differences(where)[path]
        except Failed:
            return torch.zeros(self.shape, device="cpu")
        return self._excess(found, where)

    def _locate(self, path: str, changed: Sequence[int], floor: float) -> locating.Cause:
        before = tracing.trace(self.passes, None, self.length)
        after = tracing.trace(self.passes, Change(self.inputs, self._places(changed)), self.length)
        is_causal = self.name == "position"
        allowed = range(min(changed), self.length) if is_causal else changed
        coarse, fine = (
            locating.LeakFinder(
                locating.Comparison(before, after, one), self.length, allowed, is_causal
            ).cause(path)
            for one in (floor, min(floor, LEAST_CHANGE))
        )
        if fine.event is coarse.event or fine.situation == "mask":
            return fine
        # In low precision, a faint start of the leak cannot be told from rounding error before it.
        events = (fine.event, coarse.event, *fine.suspects, *coarse.suspects)
        return locating.Cause(suspects=locating.first_lines(filter(None, events)))

    def crossing_in(self, picture: Dependence, trusts_gradients: bool) -> Crossing | None:
        """A picture's own passes may meet a leak at a boundary that no split has tested."""
        self.splits = [self._places([given]) for given in crossed(picture)[:1]]
        return self.search(trusts_gradients)

    def diagonal(self) -> Dependence:
        """The picture of samples that have been seen to be independent."""
        shown = tuple(range(min(self.length, _DRAWN["position"])))
        moved = self.moved.tolist()
        sizes = tuple(tuple(float(row == at and moved[row]) for at in shown) for row in shown)
        return Dependence(self.name, shown, shown, sizes, self.length)

    def picture(
        self, wanted: Sequence[int], least: float, paths: Sequence[str]
    ) -> Dependence | None:
        """Changes each drawn input alone. Independent samples each take another position."""
        nearest = sorted(range(self.length), key=lambda at: abs(at - wanted[0]))
        shown = sorted(list(dict.fromkeys([*wanted, *nearest]))[: _DRAWN[self.name]])
        rows = (
            []
            if self.name == "sample"
            else (~self.padding[:, shown].any(1)).nonzero()[:, 0].tolist()
        )
        step, columns = max(len(rows), 1), []
        for part in (shown[at : at + step] for at in range(0, len(shown), step)):
            where = self._places(part if len(rows) < 2 else ())
            for row, position in zip(rows, part, strict=False):
                where[row, position] = True
            try:
                found = self._differences(where)
            except Failed:
                return None
            sizes = torch.stack([found[path].along(self.axes) for path in paths]).amax(0)
            sizes = sizes * ((sizes > least) | ~self._kept(where)) * ~self.padding
            columns += [sizes[row] for row in rows[: len(part)]] or [
                sizes.reshape(-1, self.length).amax(0)
            ]
        table = torch.stack(columns, 1)[shown]
        table = table / table.amax(1, keepdim=True).clamp(min=1e-300)
        rounded = tuple(tuple(float(f"{size:.3g}") for size in row) for row in table.tolist())
        picture = Dependence(self.name, tuple(shown), tuple(shown), rounded, self.length)
        is_complete = len(wanted) == 1 or rounded[shown.index(wanted[0])][shown.index(wanted[1])]
        return picture if is_complete else None


def crossed(picture: Dependence) -> list[int]:
    """The inputs on which an output depends that must not."""
    return [
        given
        for output, row in zip(picture.outputs, picture.sizes, strict=True)
        for given, size in zip(picture.inputs, row, strict=True)
        if size and picture.must_be_empty(output, given)
    ]
