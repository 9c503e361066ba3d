"""Correct programs that look like faults get no finding and no hint, and the faults still do."""

import pytest

from .programs import blamed, run

NET = """
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    embed = nn.Linear(4, 3)
    X, Y = torch.randn(16, 4), torch.randn(16, 1)
    opt = torch.optim.SGD([*net.parameters(), *embed.parameters()], 0.01)
    def train(loss_at, steps=6, opt=opt):
        for step in range(steps):
            opt.zero_grad()
            loss_at(step).backward()
            opt.step()
    """
BY_HAND = """
    net.half()
    scale = 2.0**24
    for step in range(20):
        opt.zero_grad()
        (F.mse_loss(net(X.half()){}, Y.half(){}) * scale).backward()
        if not all(p.grad.isfinite().all() for p in net.parameters()):
            scale /= 4
            continue
        for p in net.parameters():
            p.grad /= scale
        opt.step()
    assert scale < 2**24
    """
CORRECT = {
    "pairwise distances": """
        def distances(a, b):
            return (a**2).sum(1, keepdim=True) + (b**2).sum(1) - 2 * a @ b.T
        train(lambda _: distances(embed(X), embed(X + 1)).neg().exp().mean())
        """,
    "distances to data": """
        centres = torch.randn(16, 3)
        def loss_at(_):
            z = embed(X)
            squares = z.square().sum(1, keepdim=True)
            norms = centres.square().sum(1)
            cross = z @ centres.T
            return (squares + norms - 2 * cross).mul(-1).exp().mean()
        train(loss_at)
        """,
    "every positive against every negative": """
        train(lambda _: (1 - net(X[:8]) + net(X[8:]).flatten()).square().mean())
        """,
    "differences of one tensor": """
        def loss_at(_):
            score = net(X)
            return (score - score.detach().view(-1)).abs().mean()
        train(loss_at)
        """,
    "a last batch of one": """
        batches = torch.randn(17, 4).split(4)
        pairs = lambda x: F.cross_entropy(embed(x) @ embed(x + 0.1).T, torch.arange(len(x)))
        train(lambda step: pairs(batches[step]), 5)
        """,
    "attention over the first token alone": """
        def loss_at(step):
            keys = embed(X[: step + 1])
            return ((embed(X) @ keys.T).softmax(-1) @ keys).square().mean()
        train(loss_at)
        """,
    "a list with one candidate": """
        sizes = [1, 1, 3, 1]
        scores = lambda n: net(torch.randn(5, n, 4)).squeeze(-1)
        train(lambda step: F.cross_entropy(scores(sizes[step]), torch.zeros(5).long()), 4)
        """,
    "a scaler by hand": BY_HAND.format("", ""),
    "a scaler by hand, with a float32 loss": BY_HAND.format(".float()", ".float()"),
    "an objective that falls below zero": """
        image = (1e-3 * torch.randn(1, 4)).requires_grad_()
        train(lambda _: -(image @ X.T).square().sum(), 400, torch.optim.Adam([image], 0.1))
        """,
    "a triplet loss that has converged": """
        adam = torch.optim.Adam(embed.parameters(), 0.1)
        train(lambda _: F.triplet_margin_loss(embed(X), embed(X + 0.01), embed(X + 3)), 60, adam)
        """,
    "a hinge that is met, beside another term": """
        adam = torch.optim.Adam([*net.parameters(), *embed.parameters()], 0.1)
        train(lambda _: F.relu(1 - embed(X)).mean() + F.mse_loss(net(X), Y), 90, adam)
        """,
    "a penalty that is raised on purpose": """
        small = nn.Linear(4, 1)
        nn.init.normal_(small.weight, 0, 0.01), nn.init.zeros_(small.bias)
        adam = torch.optim.Adam(small.parameters(), 0.02)
        train(lambda step: F.mse_loss(small(X), Y) * 10 ** (step // 10), 100, adam)
        """,
    "an action that is sent to a simulator": """
        class Simulator:
            def step(self, action):
                return -float(np.square(action).sum())
        def loss_at(_):
            action = embed(X)
            reward = Simulator().step(action.detach().numpy())
            return action.square().mean() - reward
        train(loss_at)
        """,
    "a logged number beside a constant": """
        def loss_at(_):
            error = F.mse_loss(net(X), Y)
            print(error.item())
            return error + 0.5
        train(loss_at)
        """,
    "weights that were once read through numpy": """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, weight):
                ctx.save_for_backward(weight)
                return weight * 2
            @staticmethod
            def backward(ctx, gradient):
                with torch.enable_grad():
                    (inner,) = torch.autograd.grad((embed.weight * 2).sum(), embed.weight)
                kept.append(embed.weight * 1)
                return gradient * inner
        kept = []
        train(lambda _: Scale.apply(embed.weight).square().sum())
        """,
    "an optimizer without a rate": """
        opt.param_groups[0]["initial_lr"] = None
        train(lambda _: F.mse_loss(net(X), Y))
        """,
}
FAULTS = {
    "targets = Y[:, 0]\ntrain(lambda _: (net(X) - targets).square().mean())": "loss-misuse",
    "train(lambda _: F.cross_entropy(net(X), torch.zeros(16).long()))": "loss-misuse",
    "train(lambda _: F.mse_loss(net(X), Y) + 0.1 * embed.weight.square().sum().item())": "missing-gradient",
    "train(lambda _: F.mse_loss(net(X), Y).clamp(max=1e-3))": "missing-gradient",
    "net.half()\ntrain(lambda _: F.mse_loss(net(X.half()).float(), Y) * 2.0**24, 1)": "nan-gradient",
    "train(lambda _: F.mse_loss(embed(X), X[:, :3]) * 500, 12)": "diverging",
}


@pytest.mark.parametrize("source", CORRECT.values(), ids=CORRECT)
def test_a_correct_program_is_quiet(source):
    report, _, error = run(source, NET + "embed.weight.detach().numpy()")
    assert error is None and not (report.findings or report.hints), str(report)


@pytest.mark.parametrize(("source", "kind"), FAULTS.items())
def test_the_fault_that_looks_alike_is_found(source, kind):
    report, _, error = run(source, NET)
    assert error is None and [one.kind for one in (*report.findings, *report.hints)] == [kind]


def test_a_number_that_comes_back_unchanged_is_followed_where_the_text_shows_nothing():
    source = """
        log = {}
        def note(name, value):
            log.update({name: value})
        note("error", F.mse_loss(net(X), Y).item())
        torch.tensor(list(log.values())).sum().backward()
        """
    assert blamed(run(source, NET)[0].findings[0].culprit).startswith('note("error"')


def test_a_hint_inside_a_library_is_not_given(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    code = "def loss(net, x):\n    return net(x).mean() + net(x).std().detach()\n"
    (folder / "installed_loss.py").write_text(code)
    monkeypatch.syspath_prepend(folder)
    call = "train(lambda _: loss(net, X))"
    assert not run(call, NET + "from installed_loss import loss")[0].hints
    assert run(code + call, NET)[0].hints
