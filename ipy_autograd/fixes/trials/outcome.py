"""The numbers that a run produced, as checksums to compare with another run's."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy
import torch

from ...objects import Name, has_history
from ...record.context import RunContext
from ...record.observer import BackwardPass, Op, PendingWrite
from ...replay.changes import TrialObserver
from ...torchapi import internals
from ...torchapi.calls import Args, Call, Kwargs
from .checksums import Checksum, checksum, checksums, distance, of_numbers

_TOLERANCE = 5e-5
"""The relative tolerance for float32 and float64."""
_GIVEN = numpy.zeros((2, 0))
"""Stands for a gradient, whose values are compared pass by pass."""
_UNNAMED = "#"
"""In a name, it parts a variable from the id of an object that the variable leads to."""
_LATEST = 4096
"""Of a list of numbers, such as a history of losses, this many of the latest are compared."""
_ULPS = 4
"""In a run that computes in half precision, results may differ by this many units in the last place."""
_NOISE_FACTOR = 4
"""Two runs agree if they differ by at most this many times what two runs of the same code do."""


class Outcome(TrialObserver):
    """Takes a checksum of all that one trial made or wrote. Afterwards it holds only plain data."""

    def __init__(self) -> None:
        self.values: dict[str, Checksum] = {}
        """By name, as the run left them: what it computed, and each older tensor that it wrote to."""
        self.writes: dict[str, int] = {}
        """By name, how often it wrote to each older tensor."""
        self.passes: list[tuple[Checksum, list[Checksum]]] = []
        """For each backward pass: the loss, and the gradients. These may have no name."""
        self.learning: set[str] = set()
        """The names of the optimizers' tensors that got a gradient in any pass."""
        self.tolerance = _TOLERANCE
        self._data: set[str] = set()
        """The names of the older data, whose tolerance half precision does not widen."""
        self._reached: set[int] = set()
        self._written = collections.Counter[int]()

    def after_op(self, op: Op) -> None:
        for output in op.outputs:
            if output.dtype in (torch.float16, torch.bfloat16):
                self.tolerance = max(self.tolerance, _ULPS * torch.finfo(output.dtype).eps)

    def before_write(self, call: Call, write: PendingWrite, args: Args, kwargs: Kwargs) -> None:
        if self.access.tensors.is_older(storage := internals.storage_of(write.tensor)):
            self._written[id(storage)] += 1

    def after_backward(self, backward: BackwardPass) -> None:
        if backward.results is None:
            return
        given = [(node, gradient) for node, gradient in backward.results if gradient is not None]
        self._reached.update(id(internals.leaf_of(node)) for node, _ in given)
        if not internals.in_backward():
            loss = checksum(next(filter(internals.is_tensor, backward.roots), None))
            self.passes.append((loss, checksums(gradient for _, gradient in given)))

    def note_variables(self, context: RunContext, results: list[Name]) -> None:
        """`results` are the variables of a function's step, which has returned."""
        tensors = self.access.tensors
        changed = set(tensors.changed_storages())
        compared: dict[str, torch.Tensor] = {}
        for name in (*context.names.tensors, *results, *self._unnamed(context)):
            tensor, storage = name.value, internals.storage_of(name.value)
            if id(tensor) in self._reached and id(tensor) in context.optimized:
                self.learning.add(name.path)
            is_older = tensors.is_older(storage)
            is_written = id(storage) in changed or id(storage) in self._written
            if name.path.endswith(".grad") or name.path in compared:
                continue
            if is_written or not is_older:
                compared[name.path] = tensor
            if is_older and is_written:
                self.writes[name.path] = self._written[id(storage)]
                self._data |= set() if tensor.requires_grad else {name.path}
            if id(tensor) in self._reached and not has_history(tensor) and tensor.grad is not None:
                self.values[name.path + ".grad"] = _GIVEN
        self.values.update(zip(compared, checksums(compared.values()), strict=True))
        for value, root in self.access.snapshot.visited:
            if type(value) is numpy.ndarray and value.dtype.kind in "biuf":
                self.values[f"{root.strip('`')}{_UNNAMED}{id(value)}"] = _of_array(value)
        for key, value in context.namespace.items():
            is_sequence = type(value) is list or type(value) is tuple
            numbers = cast(Any, value)[-_LATEST:] if is_sequence else [value]
            if key[0] != "_" and numbers and all(type(number) is float for number in numbers):
                self.values[key] = of_numbers(numbers)

    def _unnamed(self, context: RunContext) -> Iterator[Name]:
        """The older tensors that only a closure or a long container leads to, by their variable."""
        for value, root in self.access.snapshot.visited:
            storage = internals.storage_of(value) if internals.is_tensor(value) else None
            if id(storage) in self._written and not context.names.on_storage(id(storage)):
                yield Name(f"{root.strip('`')}{_UNNAMED}{id(value)}", root, False, value)

    def lacks_gradients_of(self, reference: Outcome) -> bool:
        """Whether a tensor that gets a gradient in the reference gets none here."""
        return any(name not in self.values for name in reference.values if name.endswith(".grad"))

    def differences(
        self, reference: Outcome, unchanged: Callable[[str], Checksum | None], noise: float = 0.0
    ) -> list[str] | None:
        """What differs from the reference; None if there was nothing to compare.

        `unchanged` gives the checksum that a name has outside the two runs. `noise` is how far two
        runs of the reference are apart.
        """
        limit = max(self.tolerance, _NOISE_FACTOR * noise)
        names = []
        for name in reference.values | self.values:
            mine, wanted = self.values.get(name), reference.values.get(name)
            if name.endswith(".grad"):
                differs = mine is None
            elif mine is None and name in reference.writes:
                differs = True  # the write is lost, though it may change nothing the second time
            elif self.writes.get(name, math.inf) < reference.writes.get(name, 0):
                differs = True
            else:
                mine, wanted = (unchanged(name) if one is None else one for one in (mine, wanted))
                own = max(_TOLERANCE, _NOISE_FACTOR * noise) if name in reference._data else limit
                differs = mine is not None and wanted is not None and distance(mine, wanted) > own
            names += [name.partition(_UNNAMED)[0]] if differs else []
        names.sort(key=lambda name: (name.count(".") + name.count("["), len(name)))
        found = [f"`{name}`" for name in dict.fromkeys(names)]
        if len(self.passes) != len(reference.passes):
            return [*found, "the number of backward passes"]
        for (loss, gradients), (wanted_loss, twins) in zip(
            self.passes, reference.passes, strict=True
        ):
            if distance(loss, wanted_loss) > limit:
                return found or ["the loss"]
            if not _have_twins(gradients, twins, limit):
                return found or ["the gradients"]
        return (
            found if found or self.values.keys() & reference.values.keys() or self.passes else None
        )

    def noise(self, other: Outcome) -> float:
        """How far this run is from another run of the same code, as a GPU's kernels may be."""
        pairs = [
            (one, other.values[name]) for name, one in self.values.items() if name in other.values
        ]
        for mine, theirs in zip(self.passes, other.passes, strict=False):
            pairs += zip([mine[0], *mine[1]], [theirs[0], *theirs[1]], strict=False)
        return max(filter(math.isfinite, itertools.starmap(distance, pairs)), default=0.0)


def _of_array(array: numpy.ndarray) -> Checksum:
    return checksum(torch.from_numpy(array.astype("float32")))


def _have_twins(gradients: list[Checksum], wanted: list[Checksum], limit: float) -> bool:
    """An edit can change the order of the leaves, and do away with one, such as a running total's."""
    left = list(wanted)
    for gradient in gradients:
        twin = next((i for i, one in enumerate(left) if distance(gradient, one) <= limit), None)
        if twin is None:
            return False
        del left[twin]
    return len(left) <= 1
