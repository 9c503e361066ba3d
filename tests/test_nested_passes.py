"""A reentrant checkpoint or a custom backward runs a pass inside the user's."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ipy_autograd


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize(("factor", "word"), [(-1.0, "value"), (0.0, "gradient")])
def test_a_nan_before_inside_or_after_a_checkpoint_is_traced_to_its_op(place, factor, word):
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def block(x, index):
        x = layers[index](x)
        if index == place:
            x = ((x.square() + 1) * factor).sqrt()
        return x.tanh()

    with ipy_autograd.check() as run:
        x = block(torch.ones(3, 4), 0)
        for index in (1, 2):
            x = checkpoint(block, x, index, use_reentrant=True)
        block(x, 3).mean().backward()
    assert f"`sqrt` gives a non-finite {word}" in str(run.report)
    assert len(run.report.findings) == 1


@pytest.mark.parametrize("watch", [False, True])
def test_an_overflow_that_a_scaler_skips_counts_once_however_many_checkpoints_it_passes(watch):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(12))
    opt = torch.optim.SGD(layers.parameters(), 0.001)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    with ipy_autograd.check(watch=watch) as run:
        for _ in range(15):
            opt.zero_grad()
            x = torch.randn(3, 4, requires_grad=True)
            with torch.autocast("cpu", torch.half):
                for layer in layers:
                    x = x + checkpoint(layer, x, use_reentrant=True) / 2
            scaler.scale(x.square().mean()).backward()
            scaler.step(opt)
            scaler.update()
    assert scaler.get_scale() < 2.0**19
    assert not run.report.findings, run.report


class CleansUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.sqrt(), x, gradient)[0].nan_to_num(0, 0, 0)


def test_a_nan_that_a_custom_backward_cleans_up_is_neither_told_nor_blamed():
    w = nn.Parameter(torch.zeros(2))
    with ipy_autograd.check() as run:
        CleansUp.apply(w + torch.tensor([0.0, 1.0])).sum().backward()
    assert not run.report.findings, run.report
    w.grad = None
    with ipy_autograd.check() as run:
        (CleansUp.apply(w) + (w + 1).acos()).sum().backward()
    assert "`acos` gives a non-finite gradient" in str(run.report)
