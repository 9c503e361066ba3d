"""The probe: tests one call of a model for leaks and for wrong custom derivatives."""

from __future__ import annotations

from collections.abc import Callable

from ..report import Report


def probe(
    function: Callable[..., object],
    *inputs: object,
    causal: bool = False,
    batch_axis: int = 0,
    time_axis: int = 1,
    causal_input: str | int | None = None,
) -> Report:
    """Test `function(*inputs)`, and leave the model, its gradients and the random state as they are.

    The report has a finding if one sample's output depends on another sample, if with `causal` an
    output depends on a later position, if a custom backward is wrong, or if the output is NaN or
    ignores the input. `causal_input` says which input is the causal one, by its name or by its place
    among the tensors, and implies `causal`.

    It raises `ValueError` if the call cannot be tested, as with a batch of one.
    """
    from .options import Options
    from .running import probe_function

    return probe_function(function, inputs, Options(causal, batch_axis, time_axis, causal_input))
