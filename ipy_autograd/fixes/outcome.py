"""The numbers that a run produced, small enough to keep and to compare with another run's."""

from __future__ import annotations

import itertools
import math
from typing import Any, cast

import numpy
import torch

from ..objects import has_history
from ..record.context import RunContext
from ..record.observer import BackwardPass, Observer, Op
from ..torchapi import internals
from ..torchapi.layout import sample

_SAMPLE = 4096
_SAMPLE_OF_GRADIENT = 64
_MAX_PASSES = 200
_TOLERANCE = 5e-5
"""The relative tolerance for float32 and float64."""
_ULPS = 4
"""In a run that computes in half precision, values may differ by this many units in the last place."""
_NOISE_FACTOR = 4
"""Two runs agree if they differ by at most this many times what two runs of the same code do."""


def sampled(tensor: torch.Tensor | None, limit: int = _SAMPLE) -> numpy.ndarray:
    if tensor is None or not internals.is_dense(tensor) or tensor.is_quantized:
        return numpy.zeros(0)
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return sample(tensor, limit).cpu().double().numpy()


def distance(one: numpy.ndarray, other: numpy.ndarray) -> float:
    """The largest difference between two samples, relative to the size of their values."""
    if one.shape != other.shape or (numpy.isfinite(one) != numpy.isfinite(other)).any():
        return math.inf
    one, other = one[numpy.isfinite(one)], other[numpy.isfinite(other)]
    if not one.size:
        return 0.0
    scale = (
        numpy.abs(other)
        + numpy.median(numpy.abs(other))
        + 1e-2 * min(1, numpy.abs(other).max())
        + 1e-7
    )
    return float((numpy.abs(one - other) / scale).max())


class Outcome(Observer):
    """Samples the values and gradients of one trial. Afterwards it holds only plain data."""

    def __init__(self) -> None:
        self.values: dict[str, numpy.ndarray] = {}
        """By name: variables, weights and their gradients, as the run left them."""
        self.passes: list[tuple[numpy.ndarray, list[numpy.ndarray]]] = []
        """For each backward pass: the loss, and the gradients. These may have no name."""
        self.count = 0
        """How many backward passes it has finished."""
        self.learning: set[str] = set()
        """The names of the optimizers' tensors that got a gradient in any pass."""
        self.tolerance = _TOLERANCE
        self._reached: set[int] = set()

    def after_op(self, op: Op) -> None:
        for output in op.outputs:
            if output.dtype in (torch.float16, torch.bfloat16):
                self.tolerance = max(self.tolerance, _ULPS * torch.finfo(output.dtype).eps)

    def after_backward(self, backward: BackwardPass) -> None:
        if backward.results is None:
            return
        given = [(node, gradient) for node, gradient in backward.results if gradient is not None]
        self._reached.update(id(internals.leaf_of(node)) for node, _ in given)
        if internals.in_backward():
            return
        self.count += 1
        if len(self.passes) < _MAX_PASSES:
            loss = sampled(next(filter(internals.is_tensor, backward.roots), None))
            self.passes.append((loss, [sampled(one, _SAMPLE_OF_GRADIENT) for _, one in given]))

    def note_variables(self, context: RunContext, is_step: bool) -> None:
        """A step leaves the weights and the data as they were, so only its results are sampled."""
        for name in context.names.tensors:
            tensor = name.value
            if id(tensor) in self._reached and id(tensor) in context.optimized:
                self.learning.add(name.path)
            if name.path in self.values or (is_step and not has_history(tensor)):
                continue
            self.values[name.path] = sampled(tensor)
            if tensor.requires_grad and not has_history(tensor) and tensor.grad is not None:
                self.values[name.path + ".grad"] = sampled(tensor.grad)
        for key, value in context.namespace.items():
            is_sequence = type(value) is list or type(value) is tuple
            numbers = cast(Any, value)[:_SAMPLE] if is_sequence else [value]
            if key[0] != "_" and numbers and all(type(number) is float for number in numbers):
                self.values[key] = numpy.array(numbers)

    def lacks_gradients_of(self, reference: Outcome) -> bool:
        """Whether a tensor that gets a gradient in the reference gets none here."""
        return any(
            name.endswith(".grad") and name not in self.values and name[:-5] in self.values
            for name in reference.values
        )

    def differences(self, reference: Outcome, noise: float = 0.0) -> list[str] | None:
        """What differs from the reference; None if there was nothing to compare.

        `noise` is how far two runs of the reference are apart.
        """
        limit = max(self.tolerance, _NOISE_FACTOR * noise)
        shared = [name for name in reference.values if name in self.values]
        names = [n for n in shared if distance(self.values[n], reference.values[n]) > limit]
        names += [n for n in reference.values if n.endswith(".grad") and n not in self.values]
        found = [
            f"`{n}`" for n in sorted(names, key=lambda n: (n.count(".") + n.count("["), len(n)))
        ]
        if len(self.passes) != len(reference.passes):
            return [*found, "the number of backward passes"]
        for (loss, gradients), (wanted_loss, wanted) in zip(
            self.passes, reference.passes, strict=True
        ):
            if distance(loss, wanted_loss) > limit:
                return found or ["the loss"]
            if not _have_twins(gradients, wanted, limit):
                return found or ["the gradients"]
        return found if shared or self.passes else None

    def noise(self, other: Outcome) -> float:
        """How far this run is from another run of the same code, as a GPU's kernels may be."""
        pairs = [
            (one, other.values[name]) for name, one in self.values.items() if name in other.values
        ]
        for mine, theirs in zip(self.passes, other.passes, strict=False):
            pairs += zip([mine[0], *mine[1]], [theirs[0], *theirs[1]], strict=False)
        return max(filter(math.isfinite, itertools.starmap(distance, pairs)), default=0.0)


def _have_twins(gradients: list[numpy.ndarray], wanted: list[numpy.ndarray], limit: float) -> bool:
    """An edit can change the order of the leaves, and do away with one, such as a running total's."""
    left = list(wanted)
    for gradient in gradients:
        twin = next((i for i, one in enumerate(left) if distance(gradient, one) <= limit), None)
        if twin is None:
            return False
        del left[twin]
    return len(left) <= 1
