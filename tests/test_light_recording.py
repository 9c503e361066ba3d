"""The watch between its full steps: it tests every pass, and leaves torch as it is."""

import copy
import gc
import pickle
import textwrap

import pytest
import torch
from torch import nn

import ipy_autograd
from ipy_autograd.record.evidence import health
from ipy_autograd.record.recorder import current_recorder
from ipy_autograd.recovery import last_good
from ipy_autograd.torchapi import graphs, internals

from .kernel import line_of

SETUP = """
import torch.nn.functional as F
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
X, Y = torch.randn(16, 4), torch.randint(3, (16,))
opt = torch.optim.SGD(net.parameters(), 0.01)
"""
LOOP = """for step in range(90):
    opt.zero_grad()
    x, y = X.clone(), Y.clone()
    {}
    out = net(x)
    {}
    loss = F.cross_entropy(out, y)
    loss.backward()
    opt.step()
    if step == 75: print("later")
"""


@pytest.mark.parametrize(
    ("before", "after", "line", "said"),
    [
        ("pass", "out = out + (x.abs() + 69.5 - step).log().mean() * 0", "log()", "step=70"),
        (
            "pass",
            "out = out + (out * (step - 70)).norm().pow(0.5) * 1e-6",
            "pow(0.5)",
            "non-finite gradient",
        ),
        (
            "if step == 70: y.fill_(-100)",
            "pass",
            "cross_entropy",
            "Every label in this batch is -100",
        ),
        ("if step == 70: x[5, 1] = torch.nan", "pass", "net(x)", "row 5"),
        (
            "pass",
            "out = out + F.dropout(out).mul(step == 70).mul(1e4).exp().mean()",
            "exp()",
            "inf",
        ),
    ],
)
def test_a_late_nan_is_told_at_once_and_the_run_goes_on_unchanged(
    kernel, before, after, line, said
):
    states = []
    for switch in ("off", "on"):
        kernel.ok(
            f"%config AutogradCheck.try_fixes = False\n%autograd_watch {switch}\ntorch.manual_seed(0){SETUP}"
        )
        reply = kernel.ok(LOOP.format(before, after))
        states.append(kernel.value("repr([net.state_dict(), torch.rand(2), step])"))
    assert states[0] == states[1]
    (finding,) = kernel.report()["findings"]
    is_made_by_an_op = "torch.nan" not in before
    assert bool(finding["culprit"]) == is_made_by_an_op
    assert line in (line_of(finding["culprit"]) or reply.text) and said in reply.text, reply.text
    assert finding["history"][-1]["step"] == 71 and "Backward passes" in reply.text
    kinds = [message["msg_type"] for message in reply.messages]
    assert kinds.index("display_data") < kinds.index("stream")


def test_adams_eps_in_float16_is_named(kernel):
    kernel.ok(
        f"%autograd_watch on{SETUP}net.half(); X = X.half() * 1e-3; opt = torch.optim.Adam(net.parameters())"
    )
    assert "eps of 1e-08 is zero in float16" in kernel.ok(LOOP.format("pass", "pass")).text


def test_an_overflow_that_a_scaler_skips_is_healthy(kernel):
    kernel.ok(f"%autograd_watch on{SETUP}scaler = torch.amp.GradScaler('cpu', growth_interval=3)")
    reply = kernel.ok("""
        scales = []
        for step in range(120):
            opt.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.cross_entropy(net(X), Y)
            scaler.scale(loss).backward(); scaler.step(opt); scaler.update()
            scales.append(scaler.get_scale())
        assert any(b < a for a, b in zip(scales[30:], scales[31:]))
        """)
    assert reply.messages == []


def test_a_write_that_slips_past_is_not_blamed_on_another_line(kernel):
    kernel.ok(f"%config AutogradCheck.auto_replay = False\n%autograd_watch on{SETUP}")
    write = "h = out.exp(); out = h * 1\n    if step == 70: torch.add(h.detach(), 1, out=h.detach()); h.detach().mul_(1)"
    assert kernel.fail(LOOP.format("pass", write)).finding["culprit"] is None


def test_an_update_that_slips_past_is_not_blamed_on_the_write_beside_it(kernel):
    kernel.ok(f"%config AutogradCheck.try_fixes = False\n%autograd_watch on{SETUP}")
    kernel.ok("""
        weights = list(net.parameters())
        for step in range(72):
            net.zero_grad()
            F.cross_entropy(net(X), Y).backward()
            with torch.no_grad():
                for weight in weights:
                    weight.mul_(0.999)
                torch._foreach_div_(weights, float(step != 70))
        """)
    (finding,) = kernel.report()["findings"]
    assert finding["culprit"] is None


def test_check_with_watch_tells_of_a_late_nan(capsys):
    w, said = nn.Parameter(torch.ones(2)), []
    with ipy_autograd.check(watch=True) as run:
        for step in range(80):
            w.grad = None
            (w * (step - 70)).square().sum().sqrt().backward()
            said.append(capsys.readouterr().err)
    assert [step for step, text in enumerate(said) if text] == [70]
    assert "`sqrt` gives a non-finite gradient" in said[70], said[70]
    assert run.report.findings[0].culprit


def test_a_loss_that_stays_high_costs_no_more_reads_and_may_still_diverge(monkeypatch):
    reads, norms = [], health.values_of
    monkeypatch.setattr(health, "values_of", lambda tensors: reads.append(step) or norms(tensors))
    w = nn.Parameter(torch.ones(2))
    with ipy_autograd.check(watch=True) as run:
        for step in range(120):
            w.grad = None
            (w * (1 if step < 60 else 1e4)).square().sum().backward()
            with torch.no_grad():
                w *= 1 if step < 110 else 2
    assert [step for step in range(70, 110) if reads.count(step) > 1] == []
    assert [finding.kind for finding in run.report.findings] == ["diverging"]


class Tagged(torch.Tensor):
    seen = []

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.seen.append(func)
        return super().__torch_function__(func, types, args, kwargs or {})


def scripted(x):
    return x.add_(1).mul_(2)


def compiled_graphs():
    torch._dynamo.reset()
    graphs = []

    def f(x):
        y = x * 2
        y += 1
        y[0] = 0
        return y.relu_() + x.data

    fast = torch.compile(f, backend=lambda g, _: graphs.append(g.code) or g, fullgraph=True)
    return [fast(torch.ones(2)).tolist() for _ in range(2)], graphs


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compilation_torchscript_pickling_and_subclasses_are_as_they_were():
    def behaviour():
        Tagged.seen.clear()
        tagged = torch.ones(2).as_subclass(Tagged)
        tagged += 1
        tagged.mul_(2)[0] = tagged.data[1]
        model = pickle.loads(pickle.dumps(copy.deepcopy(nn.Linear(2, 2).requires_grad_(False))))
        with torch.device("cpu"):
            written = torch.ones(2).add_(1)
        return (
            list(Tagged.seen),
            type(model.weight),
            written.tolist(),
            pickle.dumps(torch.Tensor.add_),
            pickle.loads(pickle.dumps(written.add_))(1).tolist(),
            (written.add_.__name__, written.add_.__doc__),
            torch.jit.script(scripted)(torch.ones(1)).tolist(),
            compiled_graphs(),
        )

    plain, members = behaviour(), dict(vars(torch.Tensor))
    w = nn.Parameter(torch.ones(2))
    with ipy_autograd.check(watch=True):
        for _ in range(50):
            w.sum().backward()
        assert not torch._C._len_torch_function_stack()
        assert behaviour() == plain
    gc.collect()
    assert dict(vars(torch.Tensor)) == members


class PassesOn(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("block", [PassesOn, lambda: torch.device("cpu")])
def test_a_mode_of_the_users_round_each_step_ends_with_its_block(block, watch):
    net = nn.Linear(2, 1)
    opt = torch.optim.SGD(net.parameters(), 0.01)
    with ipy_autograd.check(watch=watch) as run:
        for step in range(220):
            with block() as mode:
                opt.zero_grad()
                net(torch.ones(2)).square().sum().backward()
                opt.step()
            others = [one for one in internals.modes() if one is not current_recorder()]
            assert not others, (step, mode)
    assert not internals.modes() and not run.report.findings


def test_a_default_device_that_is_set_during_the_watch_can_be_taken_back():
    w = nn.Parameter(torch.ones(2))
    opt = torch.optim.SGD([w], 0.001)
    with ipy_autograd.check(watch=True):
        torch.set_default_device("cpu")
        for step in range(300):
            w.square().sum().backward()
            opt.step()
            if step > 100 and len(internals.modes()) == 2:  # a sample has begun
                break
        torch.set_default_device(None)
        assert internals.modes() == [current_recorder()]
    assert not internals.modes()


def test_an_optimizer_inside_backward_is_not_taken_for_a_model_that_does_not_learn():
    net = nn.Linear(2, 1)
    optimizers = {p: torch.optim.SGD([p], 0.01) for p in net.parameters()}

    def update(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in net.parameters():
        p.register_post_accumulate_grad_hook(update)
    with ipy_autograd.check() as run:
        for _ in range(12):
            (net(torch.ones(2)) - 1).square().sum().backward()
    assert not run.report.findings
    text = " ".join(str(run.report).split())
    assert "learning was not checked" in text and "were not tested" in text


def test_a_counter_of_ops_round_the_loop_does_not_count_the_replay(kernel):
    loop = LOOP.format("pass", "out = out + (out * (step - 70)).norm().pow(0.5)")
    kernel.ok(f"%autograd_watch on{SETUP}from torch.utils.flop_counter import FlopCounterMode")
    counted = f"with FlopCounterMode(display=False) as counter:\n{textwrap.indent(loop, '    ')}"
    assert "`pow` gives a non-finite gradient" in kernel.ok(counted).text
    watched = kernel.value("counter.get_total_flops()")
    kernel.ok("%autograd_watch off")
    kernel.ok(counted)
    assert kernel.value("counter.get_total_flops()") == watched


def test_a_pass_through_the_weights_of_an_optimizer_walks_no_graph(monkeypatch):
    walks, walk = [], graphs.leaves_and_size
    monkeypatch.setattr(graphs, "leaves_and_size", lambda roots: walks.append(1) or walk(roots))
    net, x = nn.Linear(3, 3), torch.ones(2, 3)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with ipy_autograd.check(watch=True):
        for _ in range(100):
            optimizer.zero_grad()
            net(x).sum().backward()
            optimizer.step()
    assert 1 <= len(walks) <= 2


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_another_model_at_the_same_line_is_tested_at_its_first_pass(has_optimizer):
    nets = nn.Linear(3, 3), nn.Linear(3, 3)
    optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in nets]
    with ipy_autograd.check(watch=True, auto_replay=False) as run:
        for step in range(41):
            is_last = step == 40
            optimizers[is_last and has_optimizer].zero_grad()
            (nets[is_last](torch.ones(2, 3)) * (1 - is_last)).square().sum().sqrt().backward()
            optimizers[is_last and has_optimizer].step()
    assert run.report.findings[0].kind == "nan-gradient"
    last_good.drop()


def test_a_loop_is_observed_in_full_once_for_each_model(kernel):
    kernel.ok(SETUP + "%autograd_watch on")
    loop = "full = 0\nfor i in range({}):\n    opt.zero_grad(); net(X).square().mean().backward(); full += torch._C.is_anomaly_enabled(); opt.step()"

    def full_steps(cell):
        kernel.ok(cell)
        return kernel.value("full")

    assert full_steps(loop.format(20)) == 8
    kernel.ok("%autograd_watch off")
    kernel.ok("%autograd_watch on")
    assert full_steps(loop.format(30)) == 0
    assert full_steps("print('again')\n" + loop.format(30)) == 1
    assert full_steps(loop.format(30).replace("square", "abs")) == 8
    for change in ("opt.param_groups[0]['lr'] = 1e-5", "net[0].requires_grad_(False)", SETUP):
        kernel.ok(change)
        assert full_steps(loop.format(30)) >= 7, change


def test_a_nan_from_an_op_without_a_digest_is_found_by_a_replay_under_the_check(kernel):
    kernel.ok(SETUP)
    kernel.ok("%%autograd_check\nh = net(X) * 1e30\nh = h.pow(2)\nh.sum().backward()")
    assert line_of(kernel.report()["findings"][0]["culprit"]) == "h = h.pow(2)"
