"""Compares the backward of each custom `autograd.Function` with finite differences."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch

from ..patches import Patches
from ..record.evidence.ledger import Ledger
from ..record.evidence.records import Event
from ..replay.randomness import RandomState
from ..torchapi import graphs, internals, patch_points
from ..torchapi.calls import Args, Kwargs, tensors_in

_MAX_CALLS = 12
_DIRECTIONS = 3
_STEPS = {torch.double: (1e-6, 1e-4, 1e-2), torch.float: (1e-2, 1e-3)}
"""The relative steps to try, by dtype. A Function that rounds inside needs a long one."""
_TOLERANCE = {torch.double: 0.02, torch.float: 0.1}
_JITTER = 1e-3


class Application(NamedTuple):
    """One call of a Function, with copies of what it was given."""

    function: Any
    args: Args
    kwargs: Kwargs
    event: Event
    learns: list[bool]
    """For each argument, whether a weight lies behind it."""


@dataclass
class Mismatch:
    """A gradient that differs from the finite differences.

    Its situation is "factor", "values", "none", "straight-through" or "identity".
    """

    situation: str
    application: Application
    argument: str
    number: float = 0.0
    """The factor, or the relative difference."""
    returned: tuple[types.CodeType, int] | None = None


class Functions:
    """Notes the first call of each Function from each line."""

    def __init__(self, ledger: Ledger, is_source: Callable[[torch.Tensor], bool]) -> None:
        self._ledger, self._is_source = ledger, is_source
        self.applications: dict[object, Application] = {}

    def install(self, patches: Patches) -> None:
        apply = vars(torch.autograd.Function)["apply"]

        def noted(function: Any, *args: Any, **kwargs: object) -> object:
            if function is internals.REENTRANT_CHECKPOINT:  # it does not allow `autograd.grad`
                return args[0](*args[2:])
            if not function.__module__.startswith("torch.") and torch.is_grad_enabled():
                self._ledger.containment.run(self._note, function, args, kwargs)
            return apply.__get__(None, function)(*args, **kwargs)

        patches.set(*patch_points.CUSTOM_FORWARD, classmethod(noted))

    def _note(self, function: Any, args: Args, kwargs: Kwargs) -> None:
        event = self._ledger.timeline.now(sys._getframe(), "apply")
        key = function, event.key[:1]
        tracked = [internals.is_tensor(one) and one.requires_grad for one in args]
        if key in self.applications or len(self.applications) >= _MAX_CALLS or not any(tracked):
            return
        learns = [
            is_tracked and not all(map(self._is_source, graphs.leaves_behind([one]) or [one]))
            for one, is_tracked in zip(args, tracked, strict=True)
        ]
        copies = (
            one.detach().clone().requires_grad_(one.requires_grad)
            if internals.is_tensor(one)
            else one
            for one in args
        )
        self.applications[key] = Application(function, tuple(copies), kwargs, event, learns)


def check(application: Application) -> list[Mismatch] | None:
    """None if no derivative could be estimated."""
    for dtype in _STEPS:
        try:
            return _Check(application, dtype).mismatches()
        except (RuntimeError, TypeError, ValueError, AssertionError):
            continue  # it may not take this dtype
    return None


class _Check:
    """The comparison for one application, in one dtype."""

    def __init__(self, application: Application, dtype: torch.dtype) -> None:
        self.application, self.dtype = application, dtype
        self.args = [one.detach().to(dtype) if _is_float(one) else one for one in application.args]
        self._generator = torch.Generator().manual_seed(0)
        self._random = RandomState.capture()
        outputs = self._apply(self.args)
        self._weights = [self._noise(output) for output in outputs]
        self._is_identity = (
            any(
                one.shape == outputs[0].shape and torch.equal(one.to(outputs[0]), outputs[0])
                for one in filter(_is_float, self.args)
            )
            if outputs
            else False
        )

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=self._generator, device="cpu").to(like)

    def _apply(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """On copies, which it may write to, and with the same random numbers each time."""
        self._random.restore()
        copies = [one.clone() if internals.is_tensor(one) else one for one in args]
        result = self.application.function.apply(*copies, **self.application.kwargs)
        return list(filter(_is_float, tensors_in((result,))))

    def _with(self, index: int, value: torch.Tensor) -> list[Any]:
        return [value if at == index else one for at, one in enumerate(self.args)]

    def mismatches(self) -> list[Mismatch] | None:
        tracked = [
            at
            for at, one in enumerate(self.application.args)
            if _is_float(one) and one.requires_grad
        ]
        results = [self._compare(at, self.args[at]) for at in tracked if self.args[at].numel()]
        if not any(is_known for is_known, _ in results):
            return None
        found = [mismatch for _, mismatch in results if mismatch]
        surrogates = [one for one in found if one.situation == "straight-through"]
        return surrogates or found  # beside a surrogate, the other gradients are surrogates too

    def _compare(
        self, index: int, point: torch.Tensor, may_move: bool = True
    ) -> tuple[bool, Mismatch | None]:
        """Whether the derivative could be estimated, and how the backward differs from it."""
        scale = float(point.abs().mean()) or 1.0
        directions = [self._noise(point) * scale for _ in range(_DIRECTIONS)]
        gradient = self._gradient(index, point)
        claimed = numpy.array(
            [0.0 if gradient is None else _dot([gradient], [d]) for d in directions]
        )
        is_flat = False
        for step in _STEPS[self.dtype]:
            left, right = numpy.array([self._slopes(index, point, d, step) for d in directions]).T
            measured = (left + right) / 2
            size = numpy.linalg.norm(measured)
            if not numpy.isfinite([*measured, *claimed]).all():
                continue
            if size and numpy.linalg.norm(left - right) <= _TOLERANCE[self.dtype] * size:
                found = self._judge(index, claimed, measured, gradient is None)
                return True, found if not (
                    found and is_flat and found.situation == "values"
                ) else None
            is_flat |= not size
        if is_flat:
            return True, self._mismatch("straight-through", index) if claimed.any() else None
        if may_move:  # the two sides differ at a kink, so look a little way from it
            return self._compare(index, point + self._noise(point) * scale * _JITTER, False)
        return False, None

    def _gradient(self, index: int, point: torch.Tensor) -> torch.Tensor | None:
        """Every argument that required grad does so again, since `backward` may count on that."""
        args = [
            one.detach().requires_grad_() if _is_float(one) and real.requires_grad else one
            for one, real in zip(self._with(index, point), self.application.args, strict=True)
        ]
        pairs = [
            pair
            for pair in zip(self._apply(args), self._weights, strict=True)
            if pair[0].requires_grad
        ]
        outputs, weights = zip(*pairs, strict=True)
        self._weights = [
            w if any(w is one for one in weights) else torch.zeros_like(w) for w in self._weights
        ]
        return torch.autograd.grad(
            outputs, args[index], [w.clone() for w in weights], allow_unused=True
        )[0]

    def _slopes(
        self, index: int, point: torch.Tensor, direction: torch.Tensor, step: float
    ) -> tuple[float, float]:
        """From the left and from the right."""
        with torch.no_grad():
            below, here, above = (
                self._apply(self._with(index, point + by * step * direction)) for by in (-1, 0, 1)
            )
        left, right = (
            [b.double() - a.double() for a, b in zip(*pair, strict=True)]
            for pair in ((below, here), (here, above))
        )
        return _dot(left, self._weights) / step, _dot(right, self._weights) / step

    def _judge(
        self, index: int, claimed: numpy.ndarray, measured: numpy.ndarray, is_none: bool
    ) -> Mismatch | None:
        size, tolerance = numpy.linalg.norm(measured), _TOLERANCE[self.dtype]
        difference = float(numpy.linalg.norm(claimed - measured) / size)
        if difference <= 2 * tolerance:
            return None
        if is_none or not claimed.any():
            return self._mismatch("none", index) if self.application.learns[index] else None
        factor = float(claimed @ measured / size**2)
        is_constant = (
            numpy.linalg.norm(claimed - factor * measured) <= tolerance / 4 * abs(factor) * size
        )
        if self._is_identity:
            return self._mismatch("identity", index, factor if is_constant else 0.0)
        return self._mismatch(
            *(("factor", index, factor) if is_constant else ("values", index, difference))
        )

    def _mismatch(self, situation: str, index: int, number: float = 0.0) -> Mismatch:
        function = self.application.function
        names = list(inspect.signature(function.forward).parameters.values())
        names = names[function.setup_context is torch.autograd.Function.setup_context :]
        is_named = index < len(names) and all(
            n.kind is n.POSITIONAL_OR_KEYWORD for n in names[: index + 1]
        )
        return Mismatch(
            situation,
            self.application,
            f"`{names[index].name}`" if is_named else f"argument {index + 1}",
            number,
        )


def _is_float(value: object) -> bool:
    return internals.is_tensor(value) and value.is_floating_point() and internals.is_dense(value)


def _dot(ones: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> float:
    return sum(
        float((a.detach().cpu().double() * b.cpu().double()).sum())
        for a, b in zip(ones, others, strict=True)
    )
