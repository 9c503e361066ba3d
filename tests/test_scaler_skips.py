"""What a `GradScaler` skips while it finds its scale is healthy. What it skips for ever is not."""

import pytest
import torch
from torch import nn

import ipy_autograd

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def once(scaler, loss_of):
    scaler.scale(loss_of()).backward()


def accumulated(scaler, loss_of):
    for _ in range(8):
        scaler.scale(loss_of() / 8).backward()


def scaled_together(scaler, loss_of):
    for loss in scaler.scale([loss_of(), loss_of()]):
        loss.backward()


def compiled(scaler, loss_of):
    torch.compile(once, backend="aot_eager")(scaler, loss_of)


def scaled(scaler, loss_of):
    return scaler.scale(loss_of())


def scaled_in_compiled_code(scaler, loss_of):
    torch.compile(scaled, backend="aot_eager")(scaler, loss_of).backward()


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize(
    "passes", [once, accumulated, scaled_together, compiled, scaled_in_compiled_code]
)
def test_skips_are_counted_in_steps(passes, is_faulty, watch):
    torch.manual_seed(0)
    torch._dynamo.reset()
    net, x, sign = nn.Linear(4, 4), torch.randn(3, 4), torch.ones(())
    opt = torch.optim.SGD(net.parameters(), 0.001)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26, growth_interval=10)

    def loss_of():
        with torch.autocast("cpu", torch.half):
            out = net(x)
        return ((out.float().square() + 1) * sign).sqrt().mean()

    with ipy_autograd.check(watch=watch) as run:
        for step in range(60):
            sign.fill_(-1 if is_faulty and step >= 50 else 1)
            opt.zero_grad()
            passes(scaler, loss_of)
            scaler.step(opt)
            scaler.update()
    assert scaler.get_scale() < 2.0**22 and net.weight.isfinite().all()
    assert len(run.report.findings) == is_faulty, run.report
    for finding in run.report.findings:
        assert "loss scaler skips" in " ".join(str(run.report).split())
        assert finding.history
        assert all((point.loss or 0) < 3 for point in finding.history)  # they hold no scale


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("part", ["model", "loss", "step"])
def test_a_scaler_that_is_no_longer_used_excuses_nothing(part, watch):
    torch._dynamo.reset()
    old = torch.amp.GradScaler("cpu")
    old.scale(torch.ones(()))
    net, x, sign = nn.Linear(4, 4), torch.randn(3, 4), torch.ones(())
    opt = torch.optim.SGD(net.parameters(), 0.001)

    def compile_if(name, function):
        return torch.compile(function, backend="aot_eager") if name == part else function

    model = compile_if("model", net)
    loss_of = compile_if("loss", lambda: ((model(x).square() + 1) * sign).sqrt().mean())
    passes = compile_if("step", lambda: loss_of().backward())
    with ipy_autograd.check(watch=watch) as run:
        for step in range(51):
            sign.fill_(-1 if step == 50 else 1)
            opt.zero_grad()
            passes()
            opt.step()
    (finding,) = run.report.findings
    assert finding.kind == "nan-gradient" and "GradScaler" not in str(run.report)


@pytest.mark.parametrize("watch", [False, True])
def test_a_scaler_of_an_earlier_phase_delays_no_report(watch):
    net, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
    opt = torch.optim.SGD(net.parameters(), 0.001)
    with ipy_autograd.check(watch=watch) as run:
        for _ in range(3):
            opt.zero_grad()
            scaler.scale(net(torch.ones(4)).sum()).backward()
            scaler.step(opt)
            scaler.update()
        for step in range(41):
            opt.zero_grad()
            (net(torch.ones(4)).square().sum() * (step != 40)).sqrt().backward()
            opt.step()
    assert "`sqrt` gives a non-finite gradient" in str(run.report), run.report.replay


@pytest.mark.parametrize("watch", [False, True])
def test_a_step_that_goes_round_the_scaler_is_not_taken_for_a_skip(watch):
    net, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
    opt = torch.optim.SGD(net.parameters(), 1e-7)
    with ipy_autograd.check(watch=watch) as run:
        for step in range(42):
            opt.zero_grad()
            scaler.scale((net(torch.ones(4)).square().sum() * (step != 40)).sqrt()).backward()
            opt.step()
    assert {finding.kind for finding in run.report.findings} == {"grad-scaler", "nan-gradient"}
    assert "loss scaler skips" not in " ".join(str(run.report).split())
