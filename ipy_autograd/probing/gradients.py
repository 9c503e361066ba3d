"""Asks the gradients whether outputs depend on inputs, where changing the inputs cannot tell.

A gradient is exactly zero where nothing depends, so it shows a leak that is as small as rounding error.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from .changes import Axes, summed_to
from .inputs import Input
from .passes import Failed, Pass, Passes

_ULPS, _LEAST_NOISE, _MOST_NOISE = 256, 1e-10, 1e-3


def noise_of(passes: Passes) -> float:
    """A gradient is rounding error if it is below this share of the largest."""
    return min(max(_ULPS * passes.eps, _LEAST_NOISE), _MOST_NOISE)


def reach(
    passes: Passes,
    inputs: Mapping[Input, Axes],
    paths: Sequence[str],
    axes: Axes,
    chosen: Sequence[torch.Tensor],
) -> list[torch.Tensor] | None:
    """For each choice of places in the outputs, the size of their gradient at each place of the
    inputs, relative to the largest. None if no gradient gets there."""
    noise = noise_of(passes)

    def read(run: Pass) -> list[torch.Tensor]:
        outputs = [one for path, one in run.outputs.items() if path in paths and one.requires_grad]
        sources = [source for source in run.sources if source.input in inputs]
        generator, found = torch.Generator().manual_seed(0), []
        for places in chosen if outputs and sources else ():
            seeds = [_seed(output, places, axes, generator) for output in outputs]
            zeros, keeps = [source.zeros for source in sources], places is not chosen[-1]
            try:
                results = torch.autograd.grad(outputs, zeros, seeds, keeps, allow_unused=True)
            except Exception as error:
                raise Failed(f"raised {type(error).__name__} in backward") from None
            passes.backward += 1
            total = torch.zeros(places.shape, dtype=torch.double, device="cpu")
            for source, gradient in zip(sources, results, strict=True):
                if gradient is not None:
                    total += summed_to(source.squares(gradient), inputs[source.input])
            sizes = (total / (total.max() or 1)).sqrt()
            found.append(sizes * (sizes > noise))
        return found

    if not passes.baseline.has_gradient_path:
        return None
    try:
        found = passes.run(read, for_backward=True)
    except Failed:  # a backward that frees its state can run only once
        if len(chosen) == 1:
            return None
        each = [reach(passes, inputs, paths, axes, [places]) for places in chosen]
        found = [one[0] for one in each if one]
    return found if len(found) == len(chosen) and any(one.any() for one in found) else None


def _seed(
    output: torch.Tensor, places: torch.Tensor, axes: Axes, generator: torch.Generator
) -> torch.Tensor:
    """Random weights for the chosen places. Equal ones would cancel behind a softmax or a norm."""
    weights = torch.randn(output.shape, generator=generator, device="cpu")
    places = places.reshape(*places.shape, *[1] * (output.dim() - len(axes)))
    return (weights * places.movedim(tuple(range(len(axes))), axes)).to(output)
