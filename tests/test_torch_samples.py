"""Torch's own samples of every op and module give the same bits under `check()`, and no false finding.

A seeded part of the modules runs by default. `--all-samples` runs every op and module.
"""

import contextlib
import random
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ipy_autograd

pytestmark = [pytest.mark.frameworks, pytest.mark.xdist_group("samples")]
UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_")


def chosen(request, table, count):
    everything = request.config.getoption("--all-samples")
    return table if everything else random.Random(0).sample(list(table), count)


def observe(call, leaves, checked):
    """The results and gradients, or the error. Then the kinds of the findings."""
    torch.manual_seed(0)
    with ipy_autograd.check() if checked else contextlib.nullcontext() as run:
        try:
            results = [t for t in tree_leaves(call()) if isinstance(t, torch.Tensor)]
            tracked = [t.to_dense().abs().sum() for t in results if t.requires_grad]
            if tracked:
                results += torch.autograd.grad(tracked, leaves(), allow_unused=True)
            results = [t.detach().to_dense() for t in results if t is not None]
        except Exception as error:
            results = repr(error).partition("Hint:")[0]
    return results, {finding.kind for finding in run.report.findings} if checked else None


def differs(make):
    """What is wrong with the recorded run of a sample, if anything. `make` builds it afresh."""
    (wanted, _), (found, kinds) = (observe(*make(), checked) for checked in (False, True))
    if isinstance(wanted, str) or isinstance(found, str):
        return None if wanted == found else f"raises {found!s:.200}"
    try:
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    except AssertionError as difference:
        return str(difference)[:200]
    if not all(t.isfinite().all() for t in wanted):
        kinds.discard("nan-gradient")
    return kinds or None


def tracked_in(*values):
    return [t for t in tree_leaves(values) if isinstance(t, torch.Tensor) and t.requires_grad]


def op_samples(op, limit):
    dtype = next(
        (
            d
            for d in (torch.float32, torch.complex64, torch.int64)
            if d in op.supported_dtypes("cpu")
        ),
        None,
    )
    tracked = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")

    def samples():
        torch.manual_seed(0)
        return list(op.sample_inputs("cpu", dtype, requires_grad=tracked and dtype != torch.int64))

    def make(index, variant):
        s = samples()[index]
        is_inplace = variant is op.inplace_variant and isinstance(s.input, torch.Tensor)
        return (
            lambda: variant(s.input.clone() if is_inplace else s.input, *s.args, **s.kwargs),
            lambda: tracked_in(s.input, s.args, s.kwargs),
        )

    if dtype is not None and not op.name.startswith(UNINITIALISED):
        count = len(samples())
        for index in random.Random(0).sample(range(count), min(count, limit)):
            for variant in filter(None, (op, op.inplace_variant)):
                yield lambda index=index, variant=variant: make(index, variant)


def module_samples(info, limit):
    def samples():
        torch.manual_seed(0)
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": True}
        return list(info.module_inputs_func(info, **options))

    def make(index):
        sample = samples()[index]
        given = sample.forward_input
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        return (
            lambda: module(*given.args, **given.kwargs),
            lambda: tracked_in(given.args, given.kwargs, list(module.parameters())),
        )

    usable = [i for i, sample in enumerate(samples()) if sample.forward_input is not None]
    for index in random.Random(0).sample(usable, min(len(usable), limit)):
        yield lambda index=index: make(index)


def failures(table, samples_of):
    found, count = {}, 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for entry in table:
            for make in samples_of(entry, 3):
                count += 1
                if problem := differs(make):
                    found[entry.name] = problem
    print(f"{count} samples of {len(table)} entries")
    assert count >= len(table)
    return found


def test_ops(request):
    if not request.config.getoption("--all-samples"):
        pytest.skip("importing the samples takes a minute; pass --all-samples")
    from torch.testing._internal.common_methods_invocations import op_db

    assert failures(chosen(request, op_db, 25), op_samples) == {}


def test_modules(request):
    from torch.testing._internal.common_modules import module_db

    assert failures(chosen(request, module_db, 25), module_samples) == {}
