"""The verdict claims only what was tested, the general facts of a step, and the terms of a loss."""

import gc

import pytest

from ipy_autograd.render import html, words

from .programs import blamed, run

SETUP = """
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))
X = torch.randn(16, 4); Y = X[:, :1].clone()
opt = torch.optim.Adam(net.parameters(), 0.01)
clip = nn.utils.clip_grad_norm_
"""
MSE = "loss = F.mse_loss(net(X), Y)"


def loop(*lines):
    return "for step in range(6):\n    " + "\n    ".join(lines)


def training(*forward, between="pass", after="pass"):
    return loop("opt.zero_grad()", *forward, "loss.backward()", between, "opt.step()", after)


def test_a_tick_is_only_for_a_training_that_is_accounted_for():
    report = run(training(MSE), SETUP)[0]
    assert words.clean_sign(report) == "✓" and "Tested:" in str(report)
    assert words.clean_sign(run(f"{MSE}\nloss.backward()", SETUP)[0]) == "○"


def test_the_counts_hold_for_an_optimizer_that_writes_between_its_passes():
    setup = "opt = torch.optim.LBFGS(net.eval().parameters(), max_iter=5)\n"
    setup += f"def closure():\n    opt.zero_grad(); {MSE}; loss.backward()\n    return loss"
    said = run(loop("opt.step(closure)"), SETUP + setup)[0].unchecked
    assert "All 4 trainable tensors" in said and "over 6 steps" in said


def test_a_rule_that_meets_a_bug_costs_the_tick(monkeypatch):
    monkeypatch.setenv("IPY_AUTOGRAD_STRICT", "")
    monkeypatch.setattr("ipy_autograd.rules.learning.step_order.findings", None)
    report = run(training(MSE), SETUP)[0]
    assert words.clean_sign(report) == "⚠" and "`step-order`" in report.doubts[0]


def test_frozen_weights_are_named_beside_the_tick():
    report = run(training(MSE), SETUP + "net[0].weight.requires_grad_(False)")[0]
    assert "All 3 trainable" in report.unchecked and "`net[0].weight` is frozen" in report.unchecked


@pytest.mark.parametrize(
    ("setup", "loss", "said"),
    [
        (
            "net.spare = nn.Parameter(torch.ones(2)); opt.add_param_group({'params': net.spare})",
            MSE,
            "`net.spare` got no gradient.",
        ),
        (
            "net.spare = nn.Parameter(torch.ones(2))",
            MSE,
            "`net.spare` got no gradient, and no optimizer",
        ),
        ("earlier, opt = opt, torch.optim.Adam(net[3].parameters())", MSE, "`net[0].bias`"),
        (
            "table = torch.ones(4, 4, requires_grad=True)",
            "loss = net(X @ table).mean()",
            "`table` got a gradient, and no update",
        ),
    ],
)
def test_what_did_not_learn_comes_first_by_name(setup, loss, said):
    report = run(training(loss), SETUP + setup)[0]
    assert said in " ".join(report.doubts) and "no faults found" not in str(report)
    assert words.clean_line(report).startswith("`") and "✓" not in html.to_html(report)


EMA = "import copy\naverage = copy.deepcopy(net).requires_grad_(False).to(torch.{})\nfor p in net.parameters(): p.data += 0.1"
BLEND = "for a, p in zip(average.parameters(), net.parameters()): a.{}"
SCALED = "scaler.scale(F.mse_loss(net(X), Y)).backward()"
RATIO = "new = net(X).sigmoid().log()", "old = {}", "gain = (new - old).exp().mul(Y).mean()"
FAULTS = {
    "bare": ("k = torch.tensor(2.0, requires_grad=True)", training("loss = F.mse_loss(k * net(X), Y)"), "hint", "opt.step()"),
    "never steps": ("", loop("opt.zero_grad()", MSE, "loss.backward()", "opt.step"), "hint", "opt.zero_grad()"),
    "late clip": ("", training(MSE, after="clip(net.parameters(), 1)"), "finding", "clip(net"),
    "late value": ("", training(MSE, after="nn.utils.clip_grad_value_(net.parameters(), clip_value=1)"), "finding", "clip_grad_value_"),
    "early clip": ("", training(MSE, "clip(net.parameters(), 1)"), "finding", "clip(net"),
    "used generator": ("weights = net.parameters()", training(MSE, between="clip(weights, 1)"), "finding", "clip(weights"),
    "scaled clip": (
        "scaler = torch.amp.GradScaler('cpu')",
        loop("opt.zero_grad()", SCALED, "clip(net.parameters(), 1)", "scaler.step(opt); scaler.update()"),
        "finding", "clip(net",
    ),
    "same tensor": ("", training(*RATIO, "loss = net(X).square().mean() - gain").format("new"), "finding", "gain ="),
    "second pass": ("net[2].p = 0.0", training(*RATIO, "loss = net(X).square().mean() - gain").format("net(X).sigmoid().log()"), "finding", "gain ="),
    "only term": ("", training(*RATIO, "loss = -gain").format("new"), "finding", "gain ="),
    "average": (
        "net.bfloat16(); X, Y = X.bfloat16(), Y.bfloat16()\n" + EMA.format("bfloat16"),
        training(MSE, after=BLEND.format("mul_(0.9999).add_(p.data, alpha=1e-4)")),
        "finding", "a.mul_",
    ),
    "eval": (
        "def validate():\n    net.eval()\n    with torch.no_grad(): net(X)",
        training(MSE, after="if step == 1: validate()"), "finding", "net.eval()",
    ),
    "rebuilt": ("", training("opt = torch.optim.Adam(net.parameters())", MSE), "hint", "opt.step()"),
    "swapped": ("", training("loss = F.binary_cross_entropy_with_logits((Y > 0).float(), net(X))"), "finding", "loss ="),
    "eval without gradients": (
        "@torch.no_grad()\ndef validate():\n    net.train(False); net(X)",
        training(MSE, after="if step == 1: validate()"), "finding", "net.train(False)",
    ),
    "few large weights": (
        "net = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 1)).bfloat16()\n"
        "for layer in net: nn.init.zeros_(layer.bias)\n"
        "X, Y, opt = X.bfloat16(), Y.bfloat16(), torch.optim.Adam(net.parameters(), 1e-6)",
        training(MSE), "finding", "opt.step()",
    ),
    "empty optimizer": (
        "net.requires_grad_(False); X.requires_grad_(); opt = torch.optim.SGD([{'params': []}], 0.1)",
        training(MSE), "finding", "opt.step()",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_general_fact_of_the_step_does_not_hold(name):
    setup, source, rank, line = FAULTS[name]
    report, _, error = run(source, SETUP + setup)
    said = report.findings if rank == "finding" else report.hints
    assert error is None and len(report.findings) + len(report.hints) == len(said) == 1, str(report)
    assert any(line in blamed(label.site) for label in said[0].labels), str(report)


HEALTHY = {
    "clip": ("", training(MSE, between="clip(net.parameters(), 1)")),
    "measured norm": ("", training(MSE, after="size = clip(net.parameters(), float('inf'))")),
    "assigned gradients": ("", loop(MSE, "for p, g in zip(net.parameters(), torch.autograd.grad(loss, [*net.parameters()])): p.grad = g", "clip(net.parameters(), 1)", "opt.step()")),
    "unscaled": (
        "scaler = torch.amp.GradScaler('cpu')",
        loop("opt.zero_grad()", SCALED, "scaler.unscale_(opt); clip(net.parameters(), 1)", "scaler.step(opt); scaler.update()"),
    ),
    "accumulation": ("", loop(MSE, "loss.backward()", "clip(net.parameters(), 1)", "if step % 2: opt.step(); opt.zero_grad()")),
    "detached ratio": ("", training(*RATIO, "loss = net(X).square().mean() - gain").format("new.detach()")),
    "met margin": ("", training(MSE + " + (F.relu(net(X).abs() - 50) * Y.abs()).mean()")),
    "free bits": ("", training(MSE + " + net(X).square().mean().clamp(min=50)")),
    "weight of zero": ("", training(MSE + " + 0.0 * net(X).square().mean()")),
    "collocation points": (
        "t = torch.rand(16, 4, requires_grad=True)",
        training("slope, = torch.autograd.grad(net(t).sum(), t, create_graph=True)", MSE + " + slope.square().mean()"),
    ),
    "saliency": ("X.requires_grad_()", training(MSE, after="seen = X.grad.abs().sum()")),
    "train again": ("", training("net.train()", MSE, after="net.eval()")),
    "frozen layer": ("", training(MSE, after="if step == 1: net[2].eval()")),
    "attack": ("", training("net.eval(); x = X.clone().requires_grad_(); torch.autograd.grad(net(x).sum(), x); net.train()", MSE)),
    "attack by backward": ("", training("net.eval(); x = X.clone().requires_grad_()", "for _ in range(3): net(x).sum().backward(); x.data += x.grad.sign()", "net.train(); opt.zero_grad()", MSE)),
    "new optimizer for each round": ("", training("if step % 2 == 0: opt = torch.optim.Adam(net.parameters())", MSE)),
    "float32 average": (EMA.format("float32"), training(MSE, after=BLEND.format("lerp_(p.data, 1e-4)"))),
    "pruned": (
        "def prune():\n    net[0].bias = opt.param_groups[0]['params'][1] = nn.Parameter(net[0].bias.detach() * 0.9)",
        training(MSE, after="if step == 4: prune()"),
    ),
    "complex": (
        "z = nn.Parameter(torch.ones(2, dtype=torch.cfloat)); opt.add_param_group({'params': z})",
        training(MSE + " + z.abs().sum()"),
    ),
    "sparse": (
        "table = nn.Embedding(50_000, 4, sparse=True); rows = torch.optim.SparseAdam(table.parameters())",
        training("rows.zero_grad()", "loss = net(table(torch.tensor([7, 8]))).square().mean()", after="rows.step()"),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_is_healthy(name):
    setup, source = HEALTHY[name]
    report, _, error = run(source, SETUP + setup)
    assert error is None and not (report.findings or report.hints or report.doubts), str(report)


START = "import torch.nn.functional as F" + SETUP


def terms(kernel):
    text = kernel.ok("%autograd_why").text
    return {term["source"]: term for term in kernel.report()["terms"]}, text


def test_the_terms_have_the_values_and_gradients_that_one_would_work_out(kernel):
    kernel.ok(START + "net[2].p = 0.0\ndef penalty(model):\n    return model[3].weight.abs().sum()")
    kernel.ok("""%%autograd_check
def fit(x, y):
    for step in range(4):
        opt.zero_grad()
        fit = F.mse_loss(net(x), y)
        total = (fit + 1e-8 * penalty(net)) / 2
        total -= 0.25 * (net(x) - y).square().mean()
        total.backward(); opt.step()
fit(X, Y)""")
    state = "[[p.tolist(), p.grad.tolist()] for p in net.parameters()]"
    before, (found, text) = kernel.value(state), terms(kernel)
    assert kernel.value(state) == before
    assert list(found) == ["fit", "1e-08 * penalty(net)", "0.25 * (net(x) - y).square().mean()"]
    value, size = kernel.value(
        "[(m := F.mse_loss(net(X), Y) / 2).item(), torch.cat([g.flatten() for g in torch.autograd.grad(m, [*net[0].parameters()])]).norm().item()]"
    )
    assert (found["fit"]["value"], found["fit"]["gradients"]["net[0]"]) == pytest.approx(
        (value, size), rel=1e-4
    )
    assert found["1e-08 * penalty(net)"]["gradients"]["net[0]"] == 0
    assert "`fit` pulls against `0.25 *" in text and "of the largest term's" in text
    kernel.ok("1")
    assert "directly after a checked cell" in terms(kernel)[1]


def test_the_terms_are_those_of_the_last_step(kernel):
    kernel.ok(START)
    body = training(MSE + " + step * net[0].weight.norm()").replace("\n", "\n    ")
    kernel.ok(f"%%autograd_check\ndef fit():\n    {body}\nfit()")
    found, text = terms(kernel)
    wanted = kernel.value("5 * net[0].weight.norm().item()")
    assert list(found.values())[1]["value"] == pytest.approx(wanted, rel=1e-4)
    assert "backward pass 6" in text


def test_the_terms_of_a_loop_go_together_also_under_a_scaler_and_a_checkpoint(kernel):
    kernel.ok(
        START
        + "from torch.utils.checkpoint import checkpoint\nscaler = torch.amp.GradScaler('cpu'); net[2].p = 0.0"
    )
    body = (
        "opt.zero_grad(); loss = 0",
        "for x in X.split(4): loss = loss + checkpoint(net, x, use_reentrant=False).square().mean()",
        "loss = loss + net[0].weight.norm()",
    )
    kernel.ok(
        "%%autograd_check\n"
        + loop(*body, "scaler.scale(loss).backward(); scaler.step(opt); scaler.update()")
    )
    found = list(terms(kernel)[0].values())
    wanted = kernel.value("[4 * net(X).square().mean().item(), net[0].weight.norm().item()]")
    assert [term["value"] for term in found] == pytest.approx(wanted, rel=1e-4)


def test_why_says_its_step_outlasts_the_watch_and_drops_what_is_outdated(kernel):
    kernel.ok(START + "opt = torch.optim.Adam(net.parameters(), fused=True)\n%autograd_watch on")
    kernel.ok(training(MSE).replace("range(6)", "range(230)"))
    kernel.ok("%autograd_watch off")
    assert "yes, at step 20" in kernel.ok("%autograd_why").text
    kernel.ok(training(MSE))
    text = kernel.ok("%autograd_why").text
    assert "at step" not in text and "have changed since" in text


def test_the_collector_is_left_as_it_was():
    before = gc.get_threshold()
    variables = run("inside = gc.get_threshold()\n" + training(MSE), "import gc" + SETUP)[1]
    assert gc.get_threshold() == before and variables["inside"][:2] == before[:2]
