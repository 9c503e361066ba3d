"""A model that does not learn, in other shapes than the cases have, and healthy look-alikes."""

import pytest

from .programs import blamed, marked, run

SETUP = """
import copy
x, y, labels = torch.randn(12, 5), torch.randn(12), torch.randint(3, (12,))
body, head = nn.Sequential(nn.Linear(5, 8), nn.Tanh()), nn.Linear(8, 3)
net = nn.Sequential(body, head)
def train(loss_of, opt=None, steps=6, *more):
    opt = opt or torch.optim.SGD([*net.parameters(), *more], 0.1)
    for step in range(steps):
        opt.zero_grad()
        loss_of().backward()
        opt.step()
"""
GAN = """
G, D = nn.Linear(5, 5), nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1))
g, d = (torch.optim.SGD(m.parameters(), 0.05) for m in (G, D))
for step in range(5):
    g.zero_grad()
    F.softplus(-D(G(x))).mean().backward(){}
    g.step()
    {}
    (F.softplus(D(G(x).detach())) + F.softplus(-D(x))).mean().backward()
    d.step()
    d.zero_grad()
"""
ACCUMULATE = """
opt = torch.optim.SGD(net.parameters(), 0.1)
for step in range(5):
    for rows, wanted in zip(x.split(4), labels.split(4)):
        opt.zero_grad(){}
        F.cross_entropy(net(rows), wanted).backward()
        {}
    {}
    opt.step()
"""
SCALED = """
opt, scaler = torch.optim.{}, torch.amp.GradScaler("cpu", init_scale=4.0)
for step in range(4):
    opt.zero_grad()
    scaler.scale(F.cross_entropy(net(x), labels)).backward()
    {}
"""
FAULTS = {
    "missing-gradient": [
        "body[0].bias.data.fill_(-50)\ndef f():\n    h = body[0](x).relu_()  # culprit\n    return F.cross_entropy(head(h), labels)\ntrain(f)",
        "def f():\n    h = (body[0](x) + 300).sigmoid()  # culprit\n    return F.cross_entropy(head(h), labels)\ntrain(f)",
        "t = nn.Parameter(torch.tensor(9.0))\ndef f():\n    scale = torch.clamp(t, 0, 4.6)  # culprit\n    return F.cross_entropy(net(x) * scale, labels)\ntrain(f, None, 6, t)",
        "a, b = nn.Parameter(torch.zeros(5, 2)), nn.Parameter(torch.zeros(2, 3))\ndef f():\n    low = x @ a @ b  # culprit\n    return F.cross_entropy(net(x) + low, labels)\ntrain(f, None, 6, a, b)",
        "mask = labels > 5\ndef f():\n    each = F.cross_entropy(net(x), labels, reduction='none')\n    return (each * mask).mean()  # culprit\ntrain(f)",
        "mask = labels > 5\ndef f():\n    each = F.cross_entropy(net(x), labels, reduction='none')\n    return each[mask].sum()  # culprit\ntrain(f)",
        "net.requires_grad_(False)  # culprit\nx.requires_grad_()\ntrain(lambda: F.cross_entropy(net(x), labels))",
        "opt = torch.optim.SGD(net.parameters(), 0.01)\nfor step in range(40):\n    body[0].bias.data -= 50 * (step == 10)\n    opt.zero_grad()\n    h = F.relu(body[0](x))  # culprit\n    F.cross_entropy(head(h), labels).backward()\n    opt.step()",
    ],
    "no-update": [
        "opt = torch.optim.Adam(net.parameters(), lr=1 // 1000)  # culprit\ntrain(lambda: F.cross_entropy(net(x), labels), opt)",
        "opt = torch.optim.Adam(net.parameters())\nwarm = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: s / 10)  # culprit\ntrain(lambda: F.cross_entropy(net(x), labels), opt)",
        "net.half()  # culprit\ntrain(lambda: F.cross_entropy(net(x.half()), labels), torch.optim.SGD(net.parameters(), 1e-6))",
        "opt = torch.optim.SGD(net.parameters(), 1e-12)  # culprit\ntrain(lambda: F.cross_entropy(net(x), labels), opt)",
    ],
    "step-order": [
        GAN.format("  # culprit", "pass"),
        ACCUMULATE.format("  # culprit", "pass", "pass"),
        ACCUMULATE.format("  # culprit", "nn.utils.clip_grad_norm_(net.parameters(), 1.0)", "pass"),
        "opt = torch.optim.SGD(net.parameters(), 0.1)\nfor step in range(4):\n    F.cross_entropy(net(x), labels).backward()\n    net.zero_grad()  # culprit\n    net(x).square().mean().backward()\n    opt.step(); opt.zero_grad()",
    ],
    "grad-scaler": [SCALED.format("SGD(net.parameters(), 0.01)", "opt.step()  # culprit")],
    "loss-misuse": [
        "soft = torch.rand(12, 3).softmax(1)\ndef f():\n    return F.kl_div(net(x) / 2, soft, reduction='batchmean')  # culprit\ntrain(f)",
        "def f():\n    p = torch.sigmoid(net(x)[:, :1])  # culprit\n    return F.binary_cross_entropy_with_logits(p.squeeze(1), (y > 0).float())\ntrain(f)",
        "def f():\n    return nn.NLLLoss()(net(x), labels)  # culprit\ntrain(f)",
        "def f():\n    p = net(x).softmax(-1)  # culprit\n    return F.nll_loss(p, labels)\ntrain(f)",
        "def f():\n    p = F.softmax(net(x) / 2, dim=1)  # culprit\n    return F.kl_div(p, torch.full((12, 3), 1 / 3), reduction='batchmean')\ntrain(f)",
        "def f():\n    p = net(x).softmax(1)  # culprit\n    return -torch.distributions.Categorical(logits=p).log_prob(labels).mean()\ntrain(f)",
        "def f():\n    p = F.log_softmax(net(x.view(2, 6, 5)), dim=1)  # culprit\n    return F.nll_loss(p.view(-1, 3), labels)\ntrain(f)",
        "def f():\n    return F.cross_entropy(net(x)[:, :1], labels * 0)  # culprit\ntrain(f)",
        "value = nn.Linear(8, 1)\ndef f():\n    return (y - value(body(x))).pow(2).mean()  # culprit\ntrain(f, None, 4, *value.parameters())",
        "q = nn.Linear(5, 1)\ndef f():\n    with torch.no_grad():\n        target = y + 0.9 * q(x)  # culprit\n    return F.smooth_l1_loss(q(x), target)\ntrain(f, None, 4, *q.parameters())",
        "conv = nn.Conv2d(1, 1, 1)\ndef f():\n    return F.l1_loss(conv(x.view(3, 1, 4, 5)), x.view(3, 4, 5))  # culprit\ntrain(f, None, 4, *conv.parameters())",
    ],
    "diverging": [
        "line = nn.Linear(5, 1)\nopt = torch.optim.SGD(line.parameters(), 3.0)  # culprit\ntrain(lambda: F.mse_loss(line(x)[:, 0], y), opt, 12)"
    ],
}
HEALTHY = [
    GAN.format("", "d.zero_grad()"),
    ACCUMULATE.format("", "kept = [p.grad.clone() for p in net.parameters()]", "pass"),
    SCALED.format(
        "SGD(net.parameters(), 0.01)", "scaler.unscale_(opt); opt.step(); scaler.update()"
    ),
    SCALED.format("Adam(net.parameters(), fused=True)", "scaler.step(opt); scaler.update()"),
    SCALED.format(
        "Adam(net.parameters(), fused=True)",
        "scaler.unscale_(opt); scaler.step(opt); scaler.update()",
    ),
    # An attack that takes a gradient for its input, and then clears those of the weights.
    "def f():\n    z = x.clone().requires_grad_()\n    F.cross_entropy(net(z), labels).backward()\n    z = (z + 0.1 * z.grad.sign()).detach()\n    net.zero_grad()\n    return F.cross_entropy(net(z), labels)\ntrain(f)",
    "extra = nn.Linear(8, 1)\ntrain(lambda: F.cross_entropy(net(x), labels) + 0.0 * extra(body(x)).sum(), None, 6, *extra.parameters())",
    "gates = nn.Parameter(torch.zeros(8)); head.weight.data.zero_()\ntrain(lambda: F.cross_entropy(head(x[:, :1] + gates * body(x)), labels), None, 8, gates)",
    "experts = nn.ModuleList(nn.Linear(5, 3) for _ in range(4))\ntrain(lambda: F.cross_entropy(sum(e(x) * (labels == i)[:, None] for i, e in enumerate(experts)), labels), None, 5, *experts.parameters())",
    "def f():\n    s = net(x)[:, 0]\n    return F.softplus(s[:, None] - s).mean() + (s.unsqueeze(1) - y).abs().mean()\ntrain(f)",
    "train(lambda: F.cross_entropy(net(x).log_softmax(1), labels))",
    "train(lambda: F.nll_loss(net(x).softmax(1).clamp_min(1e-9).log(), labels))",
    "train(lambda: F.nll_loss(out := net(x), labels) + out.logsumexp(1).mean())",
    "train(lambda: F.cross_entropy(net(x.view(2, 6, 5)).transpose(1, 2), labels.view(2, 6)))",
    "train(lambda: F.nll_loss(net(x.view(2, 6, 5)).log_softmax(-1).transpose(1, 2), labels.view(2, 6)))",
    "train(lambda: F.binary_cross_entropy(net(x)[:, 0].sigmoid(), (y > 0).float()))",
    "net.bfloat16()\ntrain(lambda: F.cross_entropy(net(x.bfloat16()), labels), torch.optim.Adam(net.parameters(), 1e-2))",
    "opt = torch.optim.SGD([{'params': body.parameters(), 'lr': 0.0}, {'params': head.parameters()}], 0.1)\ntrain(lambda: F.cross_entropy(net(x), labels), opt)",
    "opt = torch.optim.SGD(net.parameters(), 0.1)\nend = torch.optim.lr_scheduler.LinearLR(opt, 1, 0, 6)\ntrain(lambda: (end.step(), F.cross_entropy(net(x), labels))[1], opt)",
    "table = nn.Embedding(5000, 5, sparse=True)\ntrain(lambda: F.cross_entropy(net(table(labels)), labels), None, 6, table.weight)",
    "opt = torch.optim.LBFGS(net.parameters(), max_iter=3)\ndef closure():\n    opt.zero_grad(); loss = F.cross_entropy(net(x), labels); loss.backward(); return loss\nfor _ in range(4): opt.step(closure)",
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "source"), [(k, s) for k, some in FAULTS.items() for s in some])
def test_the_line_is_named(kind, source):
    report, _, error = run(source, SETUP)
    assert error is None and [f.kind for f in report.findings] == [kind], report
    assert blamed(report.findings[0].culprit) in marked(source, "culprit"), report


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("source", HEALTHY)
def test_a_look_alike_is_quiet(source):
    report, _, error = run(source, SETUP)
    assert error is None and not report.findings, report
    assert ("no faults found" in str(report)) != bool(report.hints or report.doubts)


LOOP = "opt = torch.optim.SGD(net.parameters(), 0.1)\nfor _ in range(4):\n    opt.zero_grad(); F.cross_entropy(net(x), labels).backward(); opt.step()"


@pytest.fixture
def notebook(kernel):
    kernel.ok("import torch.nn.functional as F" + SETUP)
    return kernel


@pytest.mark.parametrize(
    "line", ["body.requires_grad = True", "for p in body.parameters():\n    p.require_grad = True"]
)
def test_an_attribute_that_torch_does_not_read_unfreezes_nothing(notebook, line):
    notebook.ok("body.requires_grad_(False);")
    notebook.ok(line)
    reply = notebook.fail("%%autograd_check\n" + LOOP)
    assert reply.finding["culprit"]["frames"][-1]["source"].strip() in line
    notebook.ok(notebook.ok("%autograd_fix").payload[0]["text"])
    assert notebook.value("body[0].weight.requires_grad")


@pytest.mark.parametrize(
    "source",
    [
        FAULTS["missing-gradient"][0],
        FAULTS["no-update"][0],
        *FAULTS["step-order"][:2],
        FAULTS["loss-misuse"][1],
    ],
)
def test_the_watch_agrees_with_the_check(notebook, source):
    notebook.ok("%config AutogradCheck.try_fixes = False\n%autograd_watch on")
    longer = source.replace("range(5)", "range(50)").replace("train(f)", "train(f, None, 50)")
    assert notebook.fail(longer).finding["culprit"]["frames"][-1]["source"].endswith("# culprit")


def test_why_tells_zero_from_cleared_and_names_the_lines(notebook):
    notebook.ok(
        "head.bias.requires_grad = False\nbody[0].bias.data.fill_(-50); body[1] = nn.ReLU()"
    )
    notebook.ok(
        "%%autograd_check\ntrain(lambda: F.cross_entropy(net(x), labels) + head.weight.sum())\nnet.zero_grad()"
    )
    said = notebook.ok("%autograd_why net").text
    assert "net[0] 2 yes was zero" in said and "net[1].weight 1 yes yes, then cleared" in said
    assert "It is frozen: `head.bias.requires_grad = False`" in said
    assert "Its optimizer steps here: `opt.step()`" in said and "update / weight" in said


def test_the_picture_by_layer_is_readable_for_300_layers(notebook):
    notebook.ok("deep = nn.Sequential(*(nn.Linear(5, 5) for _ in range(300))).double()")
    notebook.ok(
        "%%autograd_check\ntrain(lambda: deep(x.double()).square().sum(), torch.optim.SGD(deep.parameters(), 0.01), 2)"
    )
    reply = notebook.ok("%autograd_why deep")
    layers = notebook.report()["layers"]
    assert len(layers) == 300 and layers[0]["gradient"] < 1e-30 < layers[-1]["gradient"]
    assert reply.panels[-1]["text/plain"].count("\n") < 50


def test_a_cut_is_found_behind_a_write_that_joins_the_graph_again():
    step = "def f():\n    h = body(x).data\n    h += skip(x)\n    return F.cross_entropy(head(h), labels)"
    report = run(f"{SETUP}skip = nn.Linear(5, 8)\n{step}\ntrain(f, None, 6, *skip.parameters())")[0]
    assert [hint.culprit.user_frame.source.strip() for hint in report.hints] == ["h = body(x).data"]
