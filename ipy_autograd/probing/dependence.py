"""Tests which inputs the outputs depend on, for many samples or positions in each backward pass."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..record.evidence.ledger import Ledger
from ..record.evidence.records import Event
from ..report import Dependence
from . import locating
from .inputs import Source

_MAX_TESTS = 7
"""With this many halves of a batch, every ordered pair of up to 35 samples is tested."""
_MAX_CAUSAL_TESTS = 6
_ROWS, _COLUMNS = 6, 24
_ULPS, _MOST_NOISE = 32, 1e-3
"""A dependence is rounding error if it is below this many units in the last place of the largest."""


class Untestable(Exception):
    """The message says why a question cannot be answered for this call."""


class Output(NamedTuple):
    """A tensor that the call returned, and where in its result."""

    path: str
    tensor: torch.Tensor


@dataclass
class Leak:
    """An output that depends on an input on which it must not."""

    axis: str
    path: str
    output: int
    given: int
    strength: float
    """Relative to the input on which it depends most."""
    cause: Event | None


@dataclass
class Verdict:
    """The answer to one question."""

    picture: Dependence
    leak: Leak | None = None
    summary: str = ""
    """If there is no leak, what was tested."""


@dataclass
class Tester:
    """Asks both questions of one graph."""

    ledger: Ledger
    outputs: list[Output]
    sources: list[Source]
    first_input: torch.Tensor
    batch_axis: int
    time_axis: int
    _generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def __post_init__(self) -> None:
        dtypes = {
            one.dtype
            for one in (*(o.tensor for o in self.outputs), *(s.zeros for s in self.sources))
        }
        self._noise = min(_ULPS * max(torch.finfo(dtype).eps for dtype in dtypes), _MOST_NOISE)

    def samples(self) -> Verdict:
        count = self._length(self.batch_axis, "batch")
        if count < 2:
            raise Untestable(
                "the batch has one sample, so there is no other that could leak into it"
            )
        question = _Question(self, "sample", {self.batch_axis: count})
        for chosen in _halves(count):
            if question.exceeds(chosen):
                if question.drop_outputs_with_another_axis(chosen):
                    continue
                return question.narrow_down(chosen)
        tested = f"among {count:,} samples"
        if count > math.comb(_MAX_TESTS, _MAX_TESTS // 2):
            tested = f"in {_MAX_TESTS} random splits of {count:,} samples"
        shown = tuple(range(min(count, _ROWS)))
        sizes = tuple(
            tuple(float(row == at and row in question.reached) for at in shown) for row in shown
        )
        summary = f"No output depends on another sample, {tested}."
        return Verdict(
            Dependence("sample", shown, shown, sizes, count), summary=question.confirmed(summary)
        )

    def positions(self) -> Verdict:
        """The samples are known to be independent, so each one tests another position."""
        batch, count = self._length(self.batch_axis, "batch"), self._length(self.time_axis, "time")
        if count < 2:
            raise Untestable("the sequence has one position, so there is no later one")
        question = _Question(self, "position", {self.batch_axis: batch, self.time_axis: count})
        cuts = list(range(count - 1))
        random.Random(0).shuffle(cuts)
        cuts = list(dict.fromkeys([*sorted(cuts)[:2], count - 2, *cuts]))[
            : batch * _MAX_CAUSAL_TESTS
        ]
        for start in range(0, len(cuts), batch):
            part = torch.tensor(cuts[start : start + batch], device="cpu")
            allowed = (
                torch.arange(count, device="cpu")
                <= part[torch.arange(batch, device="cpu") % len(part), None]
            )
            if (excess := question.excess(allowed)).any():
                chosen = range(int(allowed[excess.any(1).nonzero()[0, 0]].sum()))
                if not question.drop_outputs_with_another_axis(chosen):
                    return question.narrow_down(chosen)
        tested = f"among {count:,} positions"
        if len(cuts) < count - 1:
            tested = f"across {len(cuts):,} of the {count - 1:,} boundaries between positions"
        summary = question.confirmed(f"No output depends on a later position, {tested}.")
        return Verdict(question.picture(range(min(count, _ROWS)), ()), summary=summary)

    def _length(self, axis: int, name: str) -> int:
        if self.first_input.dim() <= axis:
            raise Untestable(
                f"the first input has shape {list(self.first_input.shape)}, so it has no {name} axis {axis}"
            )
        return self.first_input.shape[axis]

    def seed(self, tensor: torch.Tensor, mask: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
        """Random weights for the chosen outputs. Equal ones would cancel behind a softmax or a norm."""
        weights = torch.randn(tensor.shape, generator=self._generator, device="cpu")
        mask = mask.reshape(*mask.shape, *[1] * (tensor.dim() - len(axes)))
        return (weights * mask.movedim(tuple(range(len(axes))), tuple(axes))).to(tensor)

    def is_significant(self, sizes: torch.Tensor) -> torch.Tensor:
        return sizes > self._noise * sizes.max()


class _Question:
    """The outputs and the inputs that have the axes of one question."""

    def __init__(self, tester: Tester, name: str, lengths: dict[int, int]) -> None:
        self.tester, self.name = tester, name
        self.axes, self.shape = list(lengths), tuple(lengths.values())
        self.reached: set[int] = set()

        def fits(tensor: torch.Tensor) -> bool:
            return all(tensor.shape[axis : axis + 1] == (size,) for axis, size in lengths.items())

        self.sources = [source for source in tester.sources if fits(source.input)]
        self.outputs = [output for output in tester.outputs if fits(output.tensor)]
        if not self.outputs:
            wanted = " and ".join(f"axis {axis} of length {size}" for axis, size in lengths.items())
            shapes = ", ".join(str(list(output.tensor.shape)) for output in tester.outputs[:4])
            raise Untestable(
                f"no output has {wanted}, as the first input does. The call returned {shapes}"
            )
        if not self.sources:
            raise Untestable("no gradient can reach an input that has the axes of the first")

    def _mask(self, chosen: Collection[int]) -> torch.Tensor:
        mask = torch.zeros(self.shape, dtype=torch.bool, device="cpu")
        mask[..., list(chosen)] = True
        return mask

    def sizes(
        self, mask: torch.Tensor, outputs: Sequence[Output] = (), axes: Sequence[int] = ()
    ) -> torch.Tensor:
        """One backward pass from the chosen outputs. Gives the size of the gradient at each input."""
        tensors = [output.tensor for output in outputs or self.outputs]
        seeds = [self.tester.seed(tensor, mask, axes or self.axes) for tensor in tensors]
        zeros = [source.zeros for source in self.sources]
        gradients = torch.autograd.grad(tensors, zeros, seeds, retain_graph=True, allow_unused=True)
        total = torch.zeros(self.shape, dtype=torch.double, device="cpu")
        for source, gradient in zip(self.sources, gradients, strict=True):
            squares = source.sizes(gradient).movedim(tuple(self.axes), tuple(range(len(self.axes))))
            total += squares.reshape(*self.shape, -1).sum(-1)
        self.reached.update(total.nonzero()[:, -1].tolist())
        return total.sqrt()

    def excess(
        self, allowed: torch.Tensor, outputs: Sequence[Output] = (), axes: Sequence[int] = ()
    ) -> torch.Tensor:
        return self.tester.is_significant(self.sizes(allowed, outputs, axes)) & ~allowed

    def exceeds(self, chosen: Collection[int]) -> bool:
        return bool(self.excess(self._mask(chosen)).any())

    def confirmed(self, summary: str) -> str:
        if not self.reached:
            raise Untestable(
                "the gradient of the outputs is zero at every input, so it shows nothing"
            )
        return summary

    def drop_outputs_with_another_axis(self, chosen: Collection[int]) -> bool:
        """An output may fit by chance, as an LSTM's state of (layers, batch, width) can. Returns
        whether only such outputs had seemed to leak."""
        mask, count = self._mask(chosen), len(self.outputs)
        for output in list(self.outputs):
            fitting = (
                axis for axis, size in enumerate(output.tensor.shape) if size == self.shape[-1]
            )
            others = [[*self.axes[:-1], axis] for axis in fitting if axis not in self.axes][:2]
            is_clean = (not self.excess(mask, [output], axes).any() for axes in others)
            if others and self.excess(mask, [output]).any() and any(is_clean):
                self.outputs = [one for one in self.outputs if one is not output]
        if not self.outputs:
            raise Untestable(f"the output has its {self.name}s on another axis than the input has")
        if self.name == "sample":
            self.tester.outputs = self.outputs
        return len(self.outputs) < count and not self.exceeds(chosen)

    def _forbidden(self, output: int) -> torch.Tensor:
        inputs = torch.arange(self.shape[-1], device="cpu")
        return inputs != output if self.name == "sample" else inputs > output

    def _row(self, chosen: Collection[int], outputs: Sequence[Output] = ()) -> torch.Tensor:
        sizes = self.sizes(self._mask(chosen), outputs).reshape(-1, self.shape[-1]).amax(0)
        return sizes * self.tester.is_significant(sizes) / (sizes.max() or 1)

    def narrow_down(self, chosen: Collection[int]) -> Verdict:
        """From some outputs of which one leaks, to that output, its input and the op between them."""
        outside, left = ~self._mask(chosen).reshape(-1, self.shape[-1])[0], sorted(chosen)
        if (row := self._row(left[-1:]))[self._forbidden(left[-1])].any():
            left = left[-1:]  # most leaks affect every output
        else:
            while len(left) > 1:
                half = left[: len(left) // 2]
                left = half if self._row(half)[outside].any() else left[len(half) :]
            row = self._row(left)
        output, forbidden = left[0], self._forbidden(left[0])
        culpable = self.outputs[0]
        if len(self.outputs) > 1:
            leaking = (one for one in self.outputs if self._row(left, [one])[forbidden].any())
            culpable = next(leaking, culpable)
        strength, given = (row * forbidden).max(0)
        seed = self.tester.seed(culpable.tensor, self._mask(left), self.axes)
        zeros = [source.zeros for source in self.sources]
        target = locating.Target(
            self.name == "position", self.shape[-1], output, self.tester.is_significant
        )
        cause = locating.leaking_op(self.tester.ledger, culpable.tensor, seed, zeros, target)
        start = max(0, min(output - _ROWS // 2, self.shape[-1] - _ROWS))
        picture = self.picture(
            range(start, min(start + _ROWS, self.shape[-1])), [int(given)], {output: row}
        )
        return Verdict(
            picture, Leak(self.name, culpable.path, output, int(given), float(strength), cause)
        )

    def picture(
        self,
        rows: Sequence[int],
        wanted: Collection[int],
        known: dict[int, torch.Tensor] | None = None,
    ) -> Dependence:
        nearest = sorted(range(self.shape[-1]), key=lambda at: abs(at - rows[len(rows) // 2]))
        columns = sorted(list(dict.fromkeys([*wanted, *nearest]))[:_COLUMNS])
        found = (known[row] if known and row in known else self._row([row]) for row in rows)
        sizes = tuple(
            tuple(float(f"{size:.3g}") for size in row[columns].tolist()) for row in found
        )
        return Dependence(self.name, tuple(rows), tuple(columns), sizes, self.shape[-1])


def _halves(count: int) -> list[list[int]]:
    """Sets of samples such that, for each ordered pair, one has the first and lacks the second."""
    tests = next((n for n in range(2, _MAX_TESTS) if math.comb(n, n // 2) >= count), _MAX_TESTS)
    codes = list(itertools.combinations(range(tests), tests // 2))
    generator, assigned = random.Random(0), list[tuple[int, ...]]()
    while len(assigned) < count:
        assigned += generator.sample(codes, len(codes))
    halves = ([at for at in range(count) if test in assigned[at]] for test in range(tests))
    return [half for half in halves if half]
