"""Tests every backward pass for a loss or a gradient that is not finite, or that has exploded.

It runs in every mode of the recorder, and reads each device once for each pass.
"""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...torchapi import graphs, internals
from .digests import can_be_nan, has_nan, is_finite, values_of
from .records import Event, StorageRecord
from .scaling import Scaling

_KEPT_POINTS = 256
_MAX_ROUTES = 256
_EARLY_PASSES = 5
_SPREADING_PASSES = 2
_EXPLODED, _GROWN, _STILL_LOW = 1e5, 1e3, 10
"""Multiples of the early loss: a run that diverges, one whose NaN came of growth, and a calm one."""
_LASTING = 3
"""How many passes in a row must have grown. One spike is no divergence."""
_GROWN_SINCE_CALM, _GROWN_SINCE_START = 3, 100
"""If the weights have grown less than both, the data or the loss has changed, and not the model."""


class Point(NamedTuple):
    """The loss and the joint norm of the gradients after one backward pass."""

    number: int
    loss: float
    gradient: float


class WeightNorms(NamedTuple):
    """The id and the norm of each weight at one pass. The norms stay on the device."""

    ids: list[int]
    norms: list[torch.Tensor]

    @classmethod
    def of(cls, leaves: Sequence[torch.Tensor]) -> WeightNorms:
        dense = list(filter(can_be_nan, leaves))
        return cls(list(map(id, dense)), internals.norms(dense))

    def read(self) -> dict[int, float]:
        return dict(zip(self.ids, values_of(self.norms), strict=True))


@dataclass(eq=False)
class Series:
    """The passes that one line of the user's has run through one model."""

    place: object
    weights: set[StorageRecord]
    """Those of the first pass. A later pass that reaches one of them is through the same model."""
    early_weights: WeightNorms | None = None
    """At the second pass."""
    calm_weights: WeightNorms | None = None
    """At the first pass of the latest run of passes that were not calm."""
    early: list[Point] = field(default_factory=list)
    latest: collections.deque[tuple[int, float, float]] = field(
        default_factory=lambda: collections.deque(maxlen=_KEPT_POINTS)
    )
    """The fields of `points`. A plain tuple of numbers is no work for the garbage collector."""
    count: int = 0
    calm_until: int = 0
    """The last pass whose loss was still near the early ones."""
    calm_loss: float = 0.0
    """A loss up to this size counts as near them."""
    compared: Point | None = None
    """The latest pass at which the weights were compared with the early ones."""
    clean_since: int | None = None
    """The clock of the previous pass, if that was finite."""
    skipped: int = 0
    """Under a `GradScaler`, how many steps in a row have had a pass that was not finite."""
    scaler_step: int | None = None
    """Tells the latest of those from the next."""
    is_reported: bool = False
    excused: int = 0
    """Another series has just been reported, and its NaN may spread to this one. It takes this many
    more finite passes until a NaN here is news."""

    @property
    def is_quiet(self) -> bool:
        return self.is_reported or self.excused > 0

    @property
    def points(self) -> list[Point]:
        return list(map(Point._make, self.latest))

    def add(self, leaves: Sequence[torch.Tensor], loss: float, gradient: float) -> None:
        self.count += 1
        self.latest.append((self.count, loss, gradient))
        if self.count == 2:  # a line that runs once pays nothing
            self.early_weights = WeightNorms.of(leaves)
        if self.count <= _EARLY_PASSES and (self.count == 1 or loss <= self.calm_loss):
            self.early.append(Point(self.count, loss, gradient if math.isfinite(gradient) else 0.0))
            self.calm_loss = _STILL_LOW * statistics.median(abs(p.loss) for p in self.early)
        if loss <= self.calm_loss:
            self.calm_until = self.count
        elif self.calm_until == self.count - 1:
            self.calm_weights = WeightNorms.of(leaves)

    def has_grown(self, factor: float, passes: int) -> bool:
        """The norm of gradients that are still finite may have overflowed, which counts as growth."""
        early = self.early[: max(1, self.calm_until)]
        latest = map(Point._make, list(self.latest)[-passes - 1 :])
        finite = [p for p in latest if math.isfinite(p.loss) and not math.isnan(p.gradient)]
        loss, gradient = (statistics.median(abs(p[i]) for p in early) for i in (1, 2))
        return (
            bool(loss and gradient and finite)
            and finite[-1].loss > factor * loss
            and all(p.loss > _GROWN * loss for p in finite[-passes:])
            and finite[-1].gradient > math.sqrt(factor) * gradient
        )


@dataclass(slots=True)
class _Route:
    """The passes of a series that reach one weight first. Each head or expert has its own."""

    series: Series
    version: int = 0
    """That weight's, at the latest pass."""


class Reading(NamedTuple):
    """What one pass came to."""

    is_loss_finite: bool
    bad: list[int]
    """The positions of the gradients that are not finite."""
    norms: dict[int, float]
    """By position, the norm of each gradient."""
    series: Series | None
    scale: float = 1.0
    """The factor of a `GradScaler` that those norms hold."""
    is_loss_nan: bool = False
    graph: int | None = None
    """For a pass that may not be finite, a number that is equal for graphs of the same ops.
    It is None where some of the ops lie outside the graph."""

    @property
    def is_finite(self) -> bool:
        return self.is_loss_finite and not self.bad


@dataclass
class Growth:
    """An incident: the loss and the gradients have grown by orders of magnitude."""

    series: Series
    needed: Event
    weights: list[tuple[StorageRecord | None, float]]
    """Each weight, with how many times larger it has become. The one that grew most comes first."""
    leaves: set[int]
    """The ids of those weights."""


class Health:
    """Keeps the recent losses and gradient norms of each training loop."""

    def __init__(
        self, memory_of: Callable[[torch.Tensor], StorageRecord | None], unseen: Container[str]
    ) -> None:
        self.scaling = Scaling(unseen)
        self._memory_of = memory_of
        self._routes: dict[tuple[object, int], _Route] = {}

    def restart(self) -> None:
        self._routes.clear()
        self.scaling.restart()

    def note_update(self, scale: torch.Tensor | None = None) -> None:
        if self.scaling.note_update(scale):
            self._routes.clear()  # their losses held the scale

    def mark_reported(self, series: Series | None) -> None:
        for route in self._routes.values():
            route.series.excused = _SPREADING_PASSES
        if series is not None:
            series.is_reported = True

    def clean_since(self, series: Series) -> int | None:
        """The clock of the latest finite pass through its weights, which another line may have run."""
        known = {route.series for route in self._routes.values()}
        clocks = (s.clean_since for s in known if s is series or s.weights >= series.weights)
        return max(filter(None, clocks), default=None)

    def has_zero_loss(self) -> bool:
        histories = (route.series.latest for route in self._routes.values())
        return any(latest and Point(*latest[-1]).loss == 0 for latest in histories)

    def measure(
        self,
        place: object,
        loss: torch.Tensor | None,
        leaves: Sequence[torch.Tensor],
        gradients: Mapping[int, torch.Tensor],
        others: Mapping[int, torch.Tensor],
    ) -> Reading:
        """`place` identifies the line of an outermost pass, and is None for a nested one.

        The gradients are given by position. `others` are only tested, and are not in the history.
        """
        series = None if place is None else self._route(place, leaves).series
        scale = self.scaling.scale_of(loss if series and leaves else None)
        scalars = [one.reshape(()) if one.ndim else one for one in (loss, scale) if one is not None]
        tested = {**gradients, **others} if others else gradients
        sizes = values_of([*internals.norms(list(tested.values())), *scalars])
        factor = (sizes.pop() if scale is not None else 0.0) or 1.0
        value = (sizes.pop() if loss is not None else 0.0) / factor
        is_clean, norms = (
            math.isfinite(value + sum(sizes)),
            dict(zip(gradients, sizes, strict=False)),
        )
        if series is not None and loss is not None and leaves:
            series.add(leaves, value, math.hypot(*norms.values()) / factor)
        if series is not None and is_clean and series.excused:
            series.excused -= 1
        if is_clean:
            return Reading(True, [], norms, series, factor)
        # A norm can overflow where no element does, so only the elements can convict.
        bad = [position for position, gradient in tested.items() if not is_finite(gradient)]
        is_scaled = scale is not None or self.scaling.is_by_other_means
        may_overflow = is_scaled and not bad  # the scaling may have overflowed only the loss
        is_loss_finite = loss is None or (not has_nan(loss) if may_overflow else is_finite(loss))
        nodes = graphs.walk([graphs.node_of(loss)] if series else [])
        is_whole = nodes and not any(map(internals.is_reentrant_checkpoint, nodes))
        graph = hash(tuple(node.name() for node in nodes)) if is_whole else None
        return Reading(is_loss_finite, bad, norms, series, factor, math.isnan(value), graph)

    def _route(self, place: object, leaves: Sequence[torch.Tensor]) -> _Route:
        version = (internals.version(leaves[0]) or 0) if leaves else 0
        key = place, id(leaves[0]) if leaves and is_weight(leaves[0]) else 0
        route = self._routes.get(key)
        if route is None or version < route.version:  # a new model may have an old one's id
            if len(self._routes) >= _MAX_ROUTES:
                del self._routes[next(iter(self._routes))]
            weights = set(filter(None, map(self._memory_of, leaves)))
            known = (other.series for other in self._routes.values())
            same = (s for s in known if s.place == place and not s.weights.isdisjoint(weights))
            route = self._routes[key] = _Route(next(same, None) or self._start(place, weights))
        route.version = version
        return route

    def _start(self, place: object, weights: set[StorageRecord]) -> Series:
        """Another loop over weights that a reported NaN has spoilt has nothing new to tell."""
        series = Series(place, weights)
        reported = (one.series for one in self._routes.values() if one.series.is_reported)
        if any(not other.weights.isdisjoint(weights) for other in reported):
            series.excused = 1
        return series

    def growth(
        self, reading: Reading, leaves: Sequence[torch.Tensor], now: Callable[[], Event]
    ) -> Growth | None:
        """The incident of a run that has diverged, or whose first NaN is the end of such growth."""
        series = reading.series
        if series is None or series.is_quiet or series.count - series.calm_until < 2:
            return None
        wanted = (_EXPLODED, _LASTING) if reading.is_finite else (_GROWN, 1)
        if series.early_weights is None or not series.has_grown(*wanted):
            return None
        point, last = Point(*series.latest[-1]), series.compared
        is_no_worse = last and last.number > series.calm_until and point.loss < 2 * last.loss
        if reading.is_finite and is_no_worse:  # the comparison would read the device at every step
            return None
        series.compared = point
        early, latest = series.early_weights.read(), WeightNorms.of(leaves).read()
        calm = series.calm_weights.read() if series.calm_weights else early
        if (
            _factor(calm, latest) < _GROWN_SINCE_CALM
            and _factor(early, latest) < _GROWN_SINCE_START
        ):
            return None
        factors = [
            (self._memory_of(leaf), latest[id(leaf)] / early[id(leaf)])
            for leaf in leaves
            if early.get(id(leaf)) and id(leaf) in latest
        ]
        self.mark_reported(series)
        return Growth(
            series, now(), sorted(factors, key=lambda pair: -pair[1]), set(map(id, leaves))
        )


def _factor(before: dict[int, float], after: dict[int, float]) -> float:
    """How many times larger the weights that both have are together."""
    shared = before.keys() & after.keys()
    old, new = (math.hypot(*(sizes[key] for key in shared)) for sizes in (before, after))
    return new / old if old else math.inf if new else 0.0


def is_weight(tensor: torch.Tensor) -> bool:
    """A parameter, or a leaf that has been updated in place. Another may be made anew at each step."""
    return isinstance(tensor, torch.nn.Parameter) or (
        tensor.is_leaf and bool(internals.version(tensor))
    )
