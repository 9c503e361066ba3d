"""The numbers that a run produced, small enough to keep and to compare with another run's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from ..patches import Function, Patches
from ..record.context import RunContext
from ..torchapi import graphs, internals
from ..torchapi.layout import sample

_SAMPLE = 4096
_MAX_PASSES = 200


def _digest(tensor: torch.Tensor | None) -> numpy.ndarray:
    if tensor is None or not internals.is_dense(tensor) or tensor.is_quantized:
        return numpy.zeros(0)
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return sample(tensor, _SAMPLE).cpu().double().numpy()


def _same(one: numpy.ndarray, other: numpy.ndarray) -> bool:
    return one.shape == other.shape and numpy.allclose(one, other, 5e-5, 5e-7, equal_nan=True)


@dataclass
class Outcome:
    """Samples of the values and gradients of one run."""

    values: dict[str, Any] = field(default_factory=dict)
    """By name: variables, weights and their gradients, as the run left them."""
    passes: list[tuple[Any, list[Any]]] = field(default_factory=list)
    """For each backward pass: the loss, and the gradients. These may be locals that leave no name."""
    count: int = 0
    """How many backward passes it has finished."""

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        def backward(
            engine: Function, roots: Sequence[object], *args: object, **kwargs: object
        ) -> object:
            result = engine(roots, *args, **kwargs)
            self.count += not internals.in_backward()
            if len(self.passes) < _MAX_PASSES and not internals.in_backward():
                with internals.unobserved():
                    nodes = graphs.walk(map(graphs.node_of, roots))
                    leaves = [leaf for leaf in map(internals.leaf_of, nodes) if leaf is not None]
                    gradients = (
                        [leaf.grad for leaf in leaves] if kwargs.get("accumulate_grad") else result
                    )
                    sums = [
                        _digest(g)[:: _SAMPLE // 64 if g.numel() > 64 else 1]
                        for g in gradients
                        if g is not None
                    ]
                    loss = _digest(roots[0] if internals.is_tensor(roots[0]) else None)
                    self.passes.append((loss, sums))
            return result

        with Patches() as patches:
            patches.wrap(*internals.ENGINE, backward, lambda: True)
            yield

    def note_variables(self, context: RunContext) -> None:
        for name in context.names.tensors:
            self.values.setdefault(name.path, _digest(name.value))
            leaf = (
                name.value.requires_grad
                and internals.base_of(name.value) is None
                and name.value.is_leaf
            )
            if leaf and name.value.grad is not None:
                self.values.setdefault(name.path + ".grad", _digest(name.value.grad))
        for key, value in context.namespace.items():
            numbers: Any = value if type(value) in (list, tuple) else [value]
            if (
                key[0] != "_"
                and numbers
                and all(type(number) is float for number in numbers[:_SAMPLE])
            ):
                self.values[key] = numpy.array(numbers[:_SAMPLE])

    def lacks_gradients_of(self, reference: Outcome) -> bool:
        """Whether a tensor that learns in the reference gets no gradient here."""
        return any(
            name.endswith(".grad") and name not in self.values and name[:-5] in self.values
            for name in reference.values
        )

    def differences(self, reference: Outcome) -> list[str] | None:
        """What differs from the reference; None if there was nothing to compare."""
        shared = [name for name in reference.values if name in self.values]
        found = [name for name in shared if not _same(self.values[name], reference.values[name])]
        found += [
            name for name in reference.values if name.endswith(".grad") and name not in self.values
        ]
        found = [
            f"`{name}`" for name in sorted(found, key=lambda n: ("[" in n, n.count("."), len(n)))
        ]
        if len(self.passes) != len(reference.passes):
            return [*found, "the number of backward passes"]
        for (loss, gradients), (wanted_loss, wanted) in zip(
            self.passes, reference.passes, strict=True
        ):
            if not _same(loss, wanted_loss):
                return found or ["the loss"]
            # A leaf that the fix does away with, such as a running total's, has no twin.
            if (
                not all(any(_same(g, w) for w in wanted) for g in gradients)
                or len(gradients) < len(wanted) - 1
            ):
                return found or ["the gradients"]
        return found if shared or self.passes else None
