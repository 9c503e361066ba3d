"""Two things about the outputs that make every other question pointless: NaN, and constancy."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from . import locating, tracing
from .changes import Change
from .inputs import Input
from .passes import Failed, Passes


@dataclass
class NanOutput:
    """An output that holds NaN."""

    path: str
    count: int
    total: int
    input: Input | None
    """An input that holds NaN already."""
    cause: locating.Cause


@dataclass
class ConstantOutput:
    """Outputs that stay the same whatever the inputs are."""

    inputs: list[Input]
    is_discrete: bool
    """They are integers, which need not follow every change."""
    cause: locating.Cause


def nan_output(passes: Passes) -> NanOutput | None:
    outputs = sorted(passes.baseline.outputs.items(), key=lambda item: item[1].dim() == 0)
    for path, output in outputs:
        if count := int(output.isnan().sum()):
            cause = locating.Cause()
            with contextlib.suppress(Failed):
                cause = locating.first_nan(tracing.trace(passes, None, reads_weights=True), path)
            is_given = cause.situation == "given" and cause.event is not None
            given = next((one for one in passes.baseline.inputs if one.has_nan and is_given), None)
            return NanOutput(path, count, output.numel(), given, cause)
    return None


def constant_output(passes: Passes) -> ConstantOutput | None:
    """Call this after the other questions, whose changes most often settle it."""
    baseline = passes.baseline
    change = Change(dict.fromkeys(baseline.data, ()))
    try:
        if not passes.has_moved:
            passes.differences(change, list(baseline.outputs))
        if passes.has_moved:
            return None
        before, after = [tracing.trace(passes, one, reads_weights=True) for one in (None, change)]
    except Failed:
        return None
    cause = locating.where_lost(
        locating.Comparison(before, after, 0.0), next(iter(baseline.outputs))
    )
    is_discrete = not any(one.is_floating_point() for one in baseline.outputs.values())
    return ConstantOutput(baseline.data, is_discrete, cause)
