"""The probe: uses gradients to test one forward pass for leaks and for wrong custom derivatives."""

from __future__ import annotations

from collections.abc import Callable

from ..report import Report


def probe(
    function: Callable[..., object],
    *inputs: object,
    causal: bool = False,
    batch_axis: int = 0,
    time_axis: int = 1,
) -> Report:
    """Test `function(*inputs)`, and leave the model, its gradients and the random state as they are.

    The report has a finding if one sample's output depends on another sample, if with `causal` an
    output depends on a later position, or if a custom `autograd.Function` has a wrong backward.
    It raises `ValueError` if the call cannot be tested, as with a batch of one.
    """
    from .questions import Options, probe_function

    return probe_function(function, inputs, Options(causal, batch_axis, time_axis))
