"""Compares the backward of one custom Function with finite differences of its forward."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from ..code.syntax import name_set
from ..patches import Function
from ..record.evidence.records import Event
from ..replay.randomness import RandomState
from ..rules.gradients.bad_custom_backward import operator_of
from ..torchapi import internals, ops
from ..torchapi.calls import Args, Kwargs, tensors_in
from . import tangents
from .tracing import ALLOCATIONS

DIRECTIONS = 4
_STEPS = {torch.double: (1e-6, 1e-4, 1e-2), torch.float: (1e-2, 1e-3, 1e-1)}
"""The relative steps to try, by dtype. A Function that rounds inside needs a long one."""
_HALF_STEPS = (0.05, 0.15, 0.015)
_TOLERANCE, _HALF_TOLERANCE = 0.02, 0.05
"""A gradient is wrong if it is off by twice this, and by twice the error of the estimate."""
_WORST_ESTIMATE = 0.15
_WORST_HALF_BACKWARD = 0.5
"""In half precision, cancellation can put a right backward off by this much."""
_JITTER = 1e-3
_READS_MEMORY = ops.EXPORTS | ALLOCATIONS | name_set("data_ptr untyped_storage")


class Unchecked(Exception):
    """The message says why a backward could not be compared."""


class Application(NamedTuple):
    """One call of a Function, with copies of what it was given."""

    function: Any
    name: str
    args: Args
    kwargs: Kwargs
    event: Event
    edges: dict[int, GradientEdge]
    """Where each argument that requires grad lies in the model's graph."""
    autocast: tuple[str, torch.dtype] | None


@dataclass
class Mismatch:
    """A gradient that differs from the finite differences.

    Its situation is "factor", "values", "none", "straight-through" or "identity".
    """

    situation: str
    function: Any
    name: str
    event: Event
    argument: str
    number: float = 0.0
    """The factor, or the relative difference."""
    returned: tuple[types.CodeType, int] | None = None


class _Verdict(NamedTuple):
    """The situation of a mismatch, which is empty if the two agree, and its number."""

    situation: str = ""
    number: float = 0.0


_SURROGATE = _Verdict("straight-through")


def copy_of(value: Any) -> Any:
    """A subclass, such as a quantised weight, may not survive a copy."""
    is_plain = type(value) in internals.PLAIN_TENSORS and internals.is_dense(value)
    return value.detach().clone() if is_plain else value


def check(application: Application, learns: Callable[[int], bool]) -> list[Mismatch]:
    """`learns` says whether a weight lies behind an argument. Only then must it get a gradient."""
    comparison = _Check(application)
    verdicts: dict[int, _Verdict] = {}
    unknown = []
    for index in application.edges:
        if (verdict := comparison.compare(index)) is None:
            unknown.append(_argument(application.function, index))
        elif verdict.situation != "none" or learns(index):
            verdicts[index] = verdict
    function, name, event = application.function, application.name, application.event
    found = [
        Mismatch(one.situation, function, name, event, _argument(function, index), one.number)
        for index, one in verdicts.items()
        if one.situation
    ]
    if surrogates := [one for one in found if one.situation == "straight-through"]:
        return surrogates  # beside a surrogate, the other gradients are surrogates too
    if unknown:  # that one may be a surrogate
        raise Unchecked(f"finite differences gave no steady estimate for {unknown[0]}")
    if not verdicts:
        raise Unchecked("it gives no gradient, and no weight lies before it")
    return found


@contextlib.contextmanager
def _running(part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = str(error).strip().partition("\n")[0][:120].rstrip(".")
        raise Unchecked(f"its {part} raised {type(error).__name__} ({message})") from None


class _Purity(TorchFunctionMode):
    """Sees whether a forward is made of torch's own ops, which take any float dtype."""

    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.is_pure = True
        self._known = {id(one): one for one in given}

    def knows(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(id(one) in self._known for one in tensors)

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        is_foreign = internals.is_operator_type(type(func)) and not str(func).startswith("aten.")
        self.is_pure &= not (is_foreign or getattr(func, "__name__", "") in _READS_MEMORY)
        self.is_pure &= self.knows(tensors_in((*args, *(kwargs or {}).values())))
        self._known.update((id(one), one) for one in tensors_in((result,)))
        return result


class _Check:
    """The backward runs as it does in training. Only a forward that is seen to be made of torch's own
    ops is given float64: a kernel may take it without complaint, and return garbage."""

    def __init__(self, application: Application) -> None:
        self.application = application
        self._generator = torch.Generator().manual_seed(0)
        self._random = RandomState.capture()
        args = list(map(copy_of, application.args))
        purity = _Purity(tensors_in(args))
        with _running("forward"), torch.no_grad():
            outputs = self._call(args, purity)
        if not outputs:
            raise Unchecked("it returns no dense tensor of real numbers")
        self._is_pure = purity.is_pure and purity.knows(outputs)
        self._weights = [self._noise(output) for output in outputs]
        floats = [one for one in application.args if _is_float(one)]
        self._dtype = max(
            (one.dtype for one in (*floats, *outputs)), key=lambda d: torch.finfo(d).eps
        )
        is_half = self._dtype not in _STEPS or application.autocast is not None
        self._tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
        self._is_identity = any(
            one.shape == outputs[0].shape and torch.equal(one.to(outputs[0]), outputs[0])
            for one in floats
        )

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=self._generator, device="cpu").to(like)

    def _call(self, args: Sequence[Any], mode: _Purity | None = None) -> list[torch.Tensor]:
        """With the same random numbers each time. An operator's own `apply` would pack its lists twice."""
        function, autocast = self.application.function, self.application.autocast
        self._random.restore()
        with torch.autocast(*autocast) if autocast else contextlib.nullcontext():
            apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
            with mode or contextlib.nullcontext():
                result = apply(*args, **self.application.kwargs)
        return list(filter(_is_float, tensors_in((result,))))

    def compare(self, index: int) -> _Verdict | None:
        """None if the derivative could not be estimated."""
        point = self.application.args[index]
        if not _is_float(point):
            return None
        if not point.numel():
            return _Verdict()
        free = [self._noise(point) for _ in range(DIRECTIONS)]
        verdict = self._along(index, point, free)
        if verdict is None:  # the two sides differ at a kink, so look a little way from it
            jitter = max(_JITTER, 4 * torch.finfo(point.dtype).eps) * _scale(point)
            verdict = self._along(index, point + self._noise(point) * jitter, free)
        if verdict is None or verdict.situation in ("factor", "values"):
            for directions in self._constrained(index, point, free):
                if self._along(index, point, directions) == _Verdict():
                    return _Verdict()
        return verdict

    def _constrained(
        self, index: int, point: torch.Tensor, free: list[torch.Tensor]
    ) -> Iterator[list[torch.Tensor]]:
        """A backward need only be right for the changes that its argument can undergo."""
        edge = self.application.edges[index]
        found = tangents.directions(edge, point, DIRECTIONS, self._noise)
        if found and all(one.any() and one.isfinite().all() for one in found):
            yield [one / _scale(one) for one in found]
        is_square = point.dim() > 1 and point.shape[-1] == point.shape[-2] > 1
        if is_square and (point - point.mT).abs().max() <= 1e-5 * _scale(point):
            yield [(one + one.mT) / 2 for one in free]

    def _along(
        self, index: int, point: torch.Tensor, directions: list[torch.Tensor]
    ) -> _Verdict | None:
        with _running("backward"):
            gradient = self._gradient(index, point)
        if self._is_pure:
            with contextlib.suppress(Exception):  # it, or the device, may still refuse float64
                verdict = self._estimate(index, point, directions, gradient, True)
                if verdict is not None:
                    return verdict
                # In half precision, some elements always lie on the very edge of a step.
                beside = point.double() + self._noise(point.double()) * _JITTER * _scale(point)
                if self._estimate(index, beside, directions, gradient, True) == _SURROGATE:
                    return _SURROGATE
        with _running("forward"):
            return self._estimate(index, point, directions, gradient, False)

    def _gradient(self, index: int, point: torch.Tensor) -> torch.Tensor | None:
        """Every argument that required grad does so again, since `backward` may count on that."""
        args = [point if at == index else one for at, one in enumerate(self.application.args)]
        leaves = {at: args[at].detach().requires_grad_() for at in self.application.edges}
        outputs = self._call(
            [leaves[at].clone() if at in leaves else copy_of(one) for at, one in enumerate(args)]
        )
        for output, weight in zip(outputs, self._weights, strict=True):
            if not output.requires_grad:
                weight.zero_()
        pairs = [
            (o, w.clone()) for o, w in zip(outputs, self._weights, strict=True) if o.requires_grad
        ]
        roots, seeds = zip(*pairs, strict=True)
        return torch.autograd.grad(roots, leaves[index], seeds, allow_unused=True)[0]

    def _estimate(
        self,
        index: int,
        point: torch.Tensor,
        directions: list[torch.Tensor],
        gradient: torch.Tensor | None,
        in_double: bool,
    ) -> _Verdict | None:
        """A mismatch counts only if no step gives an estimate that agrees."""

        def converted(value: Any) -> Any:
            return value.double() if in_double and _is_float(value) else value

        def value_at(place: torch.Tensor) -> float:
            given = [copy_of(place if at == index else one) for at, one in enumerate(args)]
            with torch.no_grad():
                outputs = self._call(given)
            changes = [_exact(now) - was for now, was in zip(outputs, here, strict=True)]
            return sum(map(_dot, changes, self._weights))

        args, point = list(map(converted, self.application.args)), converted(point)
        args[index] = point
        with torch.no_grad():
            here = [_exact(one) for one in self._call(list(map(copy_of, args)))]
        eps = torch.finfo(torch.float if in_double else self._dtype).eps
        rounding = 4 * eps * sum(float(one.norm()) for one in here)
        is_flat, found = False, list[tuple[float, _Verdict]]()
        for step in _STEPS.get(torch.double if in_double else self._dtype, _HALF_STEPS):
            rows = []
            for direction in directions:
                below, above = (
                    point + by * step * _scale(point) * converted(direction) for by in (-1, 1)
                )
                taken = (_exact(above) - _exact(below)) / 2
                claim = 0.0 if gradient is None else _dot(gradient, taken)
                rows.append((-value_at(below), value_at(above), claim))
            left, right, claimed = numpy.array(rows).T
            size = numpy.linalg.norm((left + right) / 2)
            # Rounding also swallows a step, unless the backward claims far more than it could hide.
            is_flat |= not size and not 0 < numpy.linalg.norm(claimed) < rounding
            if not (size and numpy.isfinite(rows).all()):
                continue
            if (error := float(numpy.linalg.norm(left - right) / size)) <= _WORST_ESTIMATE:
                verdict = self._judge(claimed, (left + right) / 2, max(error, self._tolerance))
                if verdict is None:
                    continue
                if not verdict.situation and (error <= self._tolerance or not found):
                    return verdict
                found.append((error, verdict))
        if found:
            verdict = min(found)[1]
            return None if is_flat and verdict.situation == "values" else verdict
        if is_flat:
            return _Verdict("straight-through" if gradient is not None and gradient.any() else "")
        return None

    def _judge(
        self, claimed: numpy.ndarray, measured: numpy.ndarray, tolerance: float
    ) -> _Verdict | None:
        """None if the estimate is too rough to tell."""
        size = numpy.linalg.norm(measured)
        difference = float(numpy.linalg.norm(claimed - measured) / size)
        if difference <= 2 * tolerance:
            return _Verdict() if difference <= 2 * _HALF_TOLERANCE else None
        if not claimed.any():
            return _Verdict("none")
        factor = float(claimed @ measured / size**2)
        rest = numpy.linalg.norm(claimed - factor * measured)
        is_constant = rest <= tolerance * max(abs(factor), 0.5) * size
        if self._is_identity:
            return _Verdict("identity", factor if is_constant else 0.0)
        if is_constant:
            return _Verdict("factor", factor)
        is_rounding = self._tolerance == _HALF_TOLERANCE and difference < _WORST_HALF_BACKWARD
        return None if is_rounding else _Verdict("values", difference)


def _argument(function: Any, index: int) -> str:
    names = list(inspect.signature(function.forward).parameters.values())
    names = names[function.setup_context is torch.autograd.Function.setup_context :]
    is_named = index < len(names) and not operator_of(function)
    if is_named and all(one.kind is one.POSITIONAL_OR_KEYWORD for one in names[: index + 1]):
        return f"`{names[index].name}`"
    return f"argument {index + 1}"


def _is_float(value: object) -> bool:
    return internals.is_tensor(value) and value.is_floating_point() and internals.is_dense(value)


def _scale(tensor: torch.Tensor) -> float:
    """The mean size of its elements, without masked scores."""
    sizes = tensor.detach().abs().float()
    return float(sizes[sizes < 1e8].mean().nan_to_num()) or 1.0


def _exact(tensor: torch.Tensor) -> torch.Tensor:
    """In float64, and so on the host. An infinity, as in a masked score, does not move."""
    return tensor.detach().cpu().double().nan_to_num(float("nan"), 0, 0)


def _dot(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one.detach().cpu().double() * other.cpu().double()).sum())
