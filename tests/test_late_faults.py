"""Whatever shape the training has, the watch tells of a late NaN once, at the line that made it."""

import pytest

from .kernel import line_of
from .programs import marked, run

SETUP = """
import random
from torch.utils.checkpoint import checkpoint
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.SGD(net.parameters(), 0.01)
X = torch.randn(8, 4)
"""
FAULTS = {
    "autograd.grad": """
        w = torch.ones(4, requires_grad=True)
        for step in range(80):
            loss = (X @ w * (step - 70)).square().sum().sqrt()  # culprit
            (slope,) = torch.autograd.grad(loss, w)
            w = (w - 1e-5 * slope).detach().requires_grad_()
        """,
    "autograd.grad of parameters, where only the loss is bad": """
        for step in range(80):
            loss = net(X).square().mean() + torch.tensor(69.5 - step).log()  # culprit
            slopes = torch.autograd.grad(loss, list(net.parameters()))
        """,
    "a loss for each sample": """
        for step in range(80):
            opt.zero_grad()
            losses = net(X).square() / torch.tensor(float(step != 70))  # culprit
            losses.backward(torch.ones(8, 1))
            opt.step()
        """,
    "the second of two losses": """
        for step in range(80):
            opt.zero_grad()
            out = net(X)
            extra = out.mean() * 0 + torch.tensor(1.0) / torch.tensor(step - 70.0)  # culprit
            torch.autograd.backward([out.square().mean(), extra])
            opt.step()
        """,
    "a weight inside a reentrant checkpoint": """
        gain = nn.Parameter(torch.ones(1))
        def block(x, factor):
            return x + (gain * factor).square().sqrt()  # culprit
        for step in range(71):
            checkpoint(block, net(X), step - 70, use_reentrant=True).mean().backward()
        """,
    "a sparse gradient": """
        table = nn.Embedding(10, 3, sparse=True)
        for step in range(71):
            table.zero_grad()
            loss = (table(torch.tensor([1, 2])) * (step - 70)).square().sum().sqrt()  # culprit
            loss.backward()
        """,
    "a NaN that spreads to the other player": """
        critic = nn.Linear(1, 1)
        other = torch.optim.SGD(critic.parameters(), 0.01)
        for step in range(80):
            fake = net(X)
            other.zero_grad()
            critic(fake.detach()).square().mean().backward()
            other.step()
            opt.zero_grad()
            loss = (fake * (step - 70)).square().sum().sqrt() * 1e-3  # culprit
            loss.backward()
            opt.step()
        """,
    "autograd.grad in the header of a one-line loop": """
        weights = list(net.parameters())
        for step in range(80):
            loss = net((X.abs() * (step != 70)).log()).square().mean()  # culprit
            for p, g in zip(weights, torch.autograd.grad(loss, weights)): p.grad = g
            opt.step()
        """,
    "a plain leaf that is updated by hand": """
        scale = torch.tensor(1.0, requires_grad=True)
        for step in range(80):
            loss = scale.log()  # culprit
            (slope,) = torch.autograd.grad(loss, [scale])
            with torch.no_grad():
                scale -= 0.015
        """,
    "a row that the loss ignores": """
        wide = nn.Linear(4, 4)
        for step in range(71):
            y = torch.tensor([1, step != 70, 2])
            scores = wide(X[:3]).masked_fill((y == 0)[:, None], -torch.inf)
            attention = scores.softmax(-1)  # culprit
            F.cross_entropy(wide(attention), y, ignore_index=0).backward()
        """,
    "an infinity that a saturating layer hides": """
        rnn, data = nn.GRU(3, 4), torch.rand(71, 5, 3)
        data[70, 2, 0] = torch.inf
        for x in data:
            out, _ = rnn(x)  # entry
            out.square().mean().backward()
        """,
    "a write between the two passes of a step": """
        for step in range(71):
            opt.zero_grad()
            (net(X).square().mean() * (step != 70)).backward()
            with torch.no_grad():
                shifts = [1e-3 * p.grad / p.grad.norm() for p in net.parameters()]
                for p, shift in zip(net.parameters(), shifts):
                    p.add_(shift)  # culprit
            net(X).square().mean().backward()
            opt.step()
        """,
    "a batch that is prepared in place, with the step on one line": """
        prices = torch.rand(80, 8, 4) + 0.5
        prices[70, 1, 0] = 0
        for step in range(80):
            x = prices[step].clone()
            x.log_()  # culprit
            loss = (net(x) - x[:, :1]).square().mean()
            opt.zero_grad(); loss.backward(); opt.step()
        """,
    "a function that calls eval() and vars() for other ends": """
        def train(model, settings):
            optimizer = eval("torch.optim.SGD")(model.parameters(), **vars(settings))
            for step in range(80):
                model.train()
                optimizer.zero_grad()
                loss = (model(X) * (step != 70)).square().mean().sqrt()  # culprit
                loss.backward()
                optimizer.step()
                model.eval()
        import argparse
        train(net, argparse.Namespace(lr=0.01))
        """,
    "a next batch that is fetched early, and would fail at another line": """
        data = torch.rand(72, 8, 4)
        data[70, 1], data[71, 3] = 0, -1
        batches = (one for one in data)
        x = next(batches)
        for step in range(71):
            out = net(x)
            loss = out.square().mean() * (x + 0.5).log().mean()
            loss = loss + (out / x.sum(1, keepdim=True)).mean()  # culprit
            x = next(batches)
            opt.zero_grad()
            loss.backward()
            opt.step()
        """,
    "a next batch that is fetched early, with the update on one line": """
        data = torch.rand(72, 8, 4)
        data[70, 1] = 0
        batches = iter(data)
        x = next(batches)
        for step in range(71):
            loss = (net(x) / x.sum(1, keepdim=True)).mean()  # culprit
            x = next(batches)
            opt.zero_grad(); loss.backward(); opt.step()
        """,
    "a counter that has moved on, in a function": """
        def train(count=0):
            for x in torch.rand(80, 8, 4):
                loss = (net(x).square().mean() * abs(70 - count)).sqrt()  # culprit
                count += 1
                opt.zero_grad()
                loss.backward()
                opt.step()
        train()
        """,
    "a carried state that the step has spoilt": """
        cell, data = nn.RNNCell(4, 4), torch.rand(71, 2, 4)
        data[70] = 0
        def train(h):
            for x in data:
                h = h.detach()
                h = cell(x, h)
                h = h * x / x  # culprit
                h.square().mean().backward()
        train(torch.zeros(2, 4))
        """,
    "a batch that its model rewrites": """
        data = torch.rand(71, 8, 4) + 0.1
        data[70, 1] = 1
        def loss_of(batch):
            batch["x"] = batch["x"].log()
            return (net(batch["x"]) / batch["x"].sum(1, keepdim=True)).mean()  # culprit
        for x in data:
            batch = {"x": x}
            loss_of(batch).backward()
        """,
    "targets that are transformed after the forward pass": """
        targets = torch.rand(71, 8, 1) / 2 + 0.1
        targets[70, 1] = 1
        for y in targets:
            out = net(X)
            y = y.log()
            loss = (out / y).mean()  # culprit
            loss.backward()
        """,
    "advantages that are normalised after the forward pass": """
        for step in range(71):
            out = net(X)[:, 0]
            returns = []
            for value in out.detach().numpy()[: 1 if step == 70 else 8]:
                advantage = value * 2
                returns.append(advantage)
            advantage = torch.tensor(returns)
            advantage = advantage / advantage.std()  # culprit
            (out * advantage).mean().backward()
        """,
    "another head at each step": """
        heads = nn.ModuleList(nn.Linear(1, 1) for _ in range(40))
        opt.add_param_group({"params": heads.parameters()})
        for step in range(90):
            opt.zero_grad()
            loss = (heads[step % 40](net(X)) * (step != 70)).square().mean().sqrt()  # culprit
            loss.backward()
            opt.step()
        """,
    "a loss that a scaler does not skip": """
        scaler = torch.amp.GradScaler("cpu")
        for step in range(80):
            opt.zero_grad()
            loss = net(X).square().mean() + torch.tensor(abs(step - 70) - 0.5).log()  # culprit
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
        """,
    "the preparation of a batch that cannot be drawn again": """
        counts = iter(range(80))
        def draw():
            return torch.tensor([random.random() for _ in range(8)]) * (next(counts) != 70)
        def update():
            returns = draw()
            advantage = returns - returns.mean()
            advantage = advantage / advantage.std()  # culprit
            loss = (net(X)[:, 0] * advantage).mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
        for step in range(80):
            update()
        """,
    "bad data, beside a preparation that would fail if it ran twice": """
        inputs, targets = torch.rand(80, 2, 4) + 1.1, torch.ones(80, 2, 1)
        targets[70, 1] = torch.nan
        for x, y in zip(inputs, targets):
            x = x - 1
            logs = x.log()
            loss = F.mse_loss(net(logs), y)  # entry
            opt.zero_grad()
            loss.backward()
            opt.step()
        """,
}


@pytest.mark.parametrize("source", FAULTS.values(), ids=FAULTS)
def test_a_late_nan_is_told_once(kernel, source):
    kernel.ok(f"%config AutogradCheck.try_fixes = False\nimport torch.nn.functional as F{SETUP}")
    kernel.ok("%autograd_watch on")
    reply = kernel.ok(source)
    (finding,) = kernel.report()["findings"]
    assert finding["kind"] == "nan-gradient", reply.text
    assert {line_of(finding["culprit"])} == (marked(source, "culprit") or {None}), reply.text
    assert all(line.partition("  #")[0] in reply.text for line in marked(source, "entry"))


@pytest.mark.parametrize(
    "step",
    [
        "batch['x'] = batch['x'].log(); loss = (net(batch['x']) / batch['x']).mean()",
        "loss = (net(batch['x'].log_()) / batch['x']).mean()",
    ],
)
def test_a_step_that_has_changed_its_batch_for_good_blames_no_line(kernel, step):
    kernel.ok(f"%autograd_watch on{SETUP}data = torch.rand(71, 8, 4) / 2 + 0.1; data[70, 1] = 1")
    kernel.ok(f"def loss_of(batch):\n    {step}\n    return loss")
    reply = kernel.ok(
        "for batch in [{'x': x.clone()} for x in data]:\n    loss_of(batch).backward()"
    )
    (finding,) = kernel.report()["findings"]
    assert finding["culprit"] is None and "changes its own inputs" in reply.text


@pytest.mark.parametrize("in_function", [False, True])
def test_a_replay_that_meets_another_nan_blames_no_line(kernel, in_function):
    kernel.ok(f"%autograd_watch on{SETUP}sizes = [0] + [8] * 71")
    loop = """
    for step in range(71):
        out = net(X[: sizes.pop()])
        mean = out.square().mean()
        (mean * (step != 70)).sqrt().backward()
    """
    reply = kernel.ok(f"def train():{loop}\ntrain()" if in_function else loop)
    (finding,) = kernel.report()["findings"]
    assert finding["culprit"] is None and "on other numbers" in reply.text


BRANCHES = """
import torch.nn.functional as F
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.calls = nn.Linear(4, 4), nn.LayerNorm(4), 0
    def forward(self, x, step):
        self.calls += 1
        hidden = self.a(x).square() * (step != 30)
        if {}:
            hidden = {}
        else:
            hidden = hidden.sqrt()
        return hidden.mean()
net = Net(); opt = torch.optim.SGD(net.parameters(), 0.001); x = torch.randn(3, 4)
"""


@pytest.mark.parametrize(
    ("test", "other", "is_blamed"),
    [
        ("False", "self.norm(hidden) * 2", True),
        ("self.calls == 31", "hidden.log()", False),
        ("self.calls == 31", "torch.sqrt(hidden)", False),
        ("self.calls == 31", "hidden**0.5", False),
    ],
)
def test_a_branch_that_did_not_run_is_a_rival_only_if_the_bad_graph_allows_it(
    kernel, test, other, is_blamed
):
    kernel.ok(BRANCHES.format(test, other))
    kernel.ok("%autograd_watch on")
    kernel.ok("for step in range(32):\n    opt.zero_grad(); net(x, step).backward(); opt.step()")
    finding = kernel.report()["findings"][0]
    if is_blamed:
        assert line_of(finding["culprit"]) == "hidden = hidden.sqrt()"
    else:
        assert finding["culprit"] is None


def test_a_next_batch_in_an_attribute_is_not_taken_for_this_one(kernel):
    kernel.ok(f"%autograd_watch on{SETUP}data = torch.rand(72, 8, 4); data[70], data[71] = 0, -1")
    kernel.ok("""
        import types
        feed = types.SimpleNamespace(x=data[0])
        for step in range(71):
            loss = (net(feed.x) / feed.x).mean() * (feed.x + 0.5).log().mean()
            feed.x = data[step + 1]
            loss.backward()
        """)
    (finding,) = kernel.report()["findings"]
    assert finding["culprit"] is None


def test_the_replay_ends_at_the_pass_that_went_wrong(kernel):
    kernel.ok(f"%autograd_watch on{SETUP}net.append(nn.Sigmoid())")
    reply = kernel.ok("""
        for step in range(71):
            opt.zero_grad()
            (net(X).mean() * (step != 70)).sqrt().backward()
            if step == 70: break
            opt.step()
            nn.BCELoss()(net(X), torch.ones(8, 1)).backward()
        """)
    assert "`sqrt` gives" in reply.text and "it reaches the gradients here" in reply.text
    assert "NaN is now in" not in reply.text and "refused" not in reply.text


def test_each_model_of_a_sweep_is_told(kernel):
    kernel.ok(f"%config AutogradCheck.try_fixes = False\n%autograd_watch on{SETUP}")
    kernel.ok("""
        for seed in range(3):
            net = nn.Linear(4, 1)
            opt = torch.optim.SGD(net.parameters(), 0.01)
            for step in range(40):
                opt.zero_grad()
                (net(X).square().mean() / torch.tensor(float(step != 30))).backward()
                opt.step()
        """)
    assert [f["kind"] for f in kernel.report()["findings"]] == ["nan-gradient"] * 3


@pytest.mark.parametrize(
    "update",
    [
        "opt.zero_grad(); loss.backward(); opt.step()",
        "for p, g in zip(weights, torch.autograd.grad(loss, weights)): p.data -= rate * g",
    ],
)
def test_growth_that_overflows_within_a_few_steps_is_divergence(kernel, update):
    kernel.ok(f"%autograd_watch on{SETUP}net[1] = nn.ReLU(); weights = list(net.parameters())")
    kernel.ok(f"""
        for step in range(100):
            rate = opt.param_groups[0]["lr"] = 0.01 if step < 70 else 5.0
            loss = (net(X) - X[:, :1]).square().mean()
            {update}
        """)
    assert [f["kind"] for f in kernel.report()["findings"]] == ["diverging"]


def test_a_schedule_that_raises_the_rate_is_blamed_for_divergence(kernel):
    schedule = "schedule = torch.optim.lr_scheduler.StepLR(opt, 70, gamma=500)"
    kernel.ok(f"%autograd_watch on{SETUP}net[1] = nn.ReLU()\n{schedule}")
    kernel.ok("""
        for step in range(100):
            opt.zero_grad()
            (net(X) - X[:, :1]).square().mean().backward()
            opt.step()
            schedule.step()
        """)
    (finding,) = kernel.report()["findings"]
    assert (finding["kind"], line_of(finding["culprit"])) == ("diverging", schedule)


@pytest.mark.parametrize("write", ["x.log_()", "torch.log_(x)"])
def test_the_fix_of_an_inplace_op_still_writes_to_the_tensor(write):
    source = f"x = torch.tensor([[0.0, 1, 1, 1]])\n{write}\n(net(x) * x).sum().backward()"
    (finding,) = run(source, SETUP)[0].findings
    assert "x.clamp_min_(1e-12)" in finding.fixes[0].edits[0].source


def test_the_gradients_of_an_attack_are_healthy(kernel):
    kernel.ok(f"%autograd_watch on{SETUP}")
    reply = kernel.ok("""
        for step in range(80):
            shift = torch.zeros_like(X)
            for _ in range(3):
                (slope,) = torch.autograd.grad(net(X + shift.requires_grad_()).sum(), shift)
                shift = (shift + 0.1 * slope.sign()).detach()
            opt.zero_grad()
            net(X + shift).square().mean().backward()
            opt.step()
        """)
    assert reply.messages == []


def test_an_empty_batch_is_not_said_to_have_ignored_labels():
    source = "F.cross_entropy(net(X[:0]).repeat(1, 2), torch.zeros(0).long()).backward()"
    (finding,) = run(source, SETUP)[0].findings
    assert finding.why == "Its result is nan (the input is empty)."
