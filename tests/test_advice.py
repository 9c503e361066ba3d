"""Advice is a claim: it is given only where it applies, and following it ends the error."""

import pytest
import torch

from .programs import blamed, marked, run

SETUP = """
from torch.utils.checkpoint import checkpoint
import torch.autograd.forward_ad as fw
net, w, x = nn.Linear(3, 3), torch.rand(3, requires_grad=True), torch.rand(4, 3)
def function(forward, backward=lambda ctx, g: g):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Fn", (torch.autograd.Function,), methods).apply
"""
# The program, words of its advice, and the change that follows it.
FOLLOWED = {
    "sample": (
        "torch.distributions.Normal(w, 1).sample().sum().backward()",
        "rsample()",
        (".sample", ".rsample"),
    ),
    "no rsample": (
        "d = torch.distributions.Bernoulli(w)\nd.sample().sum().backward()",
        "log_prob",
        ("d.sample()", "d.log_prob(d.sample())"),
    ),
    "inference mode": (
        "with torch.inference_mode():\n    y = net(x).sum()\ny.backward()",
        "outside inference mode",
        ("inference_mode()", "inference_mode(False)"),
    ),
    "sparse": (
        "(w * 2).to_sparse()._values().sum().backward()",
        ".coalesce().values()",
        ("._values()", ".coalesce().values()"),
    ),
    "attention": (
        "q = w.view(1, 1, 1, 3)\nif True:\n    y = F.scaled_dot_product_attention(q, q, q)\n"
        "torch.autograd.grad(y.sum(), w, create_graph=True)[0].sum().backward()",
        "SDPBackend.MATH",
        ("if True", "with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)"),
    ),
    "reentrant": (
        "torch.autograd.grad(checkpoint(torch.sin, w, use_reentrant=True).sum(), w)",
        "use_reentrant=False",
        ("=True", "=False"),
    ),
    "batch norm, eval": (
        "m = nn.BatchNorm1d(3)\ntorch.func.jacrev(m)(x)",
        ".eval()",
        ("(3)", "(3).eval()"),
    ),
    "batch norm, replaced": (
        "m = nn.BatchNorm1d(3)\ntorch.func.vmap(m)(x.view(2, 2, 3))",
        "replace_all_batch_norm_modules_",
        ("vmap(m)", "vmap(torch.func.replace_all_batch_norm_modules_(m))"),
    ),
    "vmap": (
        "def f(v):\n    m = torch.zeros(2)\n    m[0] = v[0]\n    return m\ntorch.func.vmap(f)(x)",
        "new_zeros",
        ("torch.zeros", "v.new_zeros"),
    ),
    "max_norm": (
        "e = nn.Embedding(4, 3, max_norm=1)\ny = e.weight @ w\n(y.sum() + e(torch.arange(2)).sum()).backward()",
        "passed to `matmul`",
        ("e.weight", "e.weight.clone()"),
    ),
    "a weight clamped in forward": (
        "class Clamped(nn.Linear):\n    def forward(self, v):\n        with torch.no_grad():\n"
        "            self.weight.clamp_(min=0)\n        return v @ self.weight\n"
        "m = Clamped(3, 3)\nm(m(w)).sum().backward()",
        "passed to `matmul`",
        ("@ self.weight", "@ self.weight.clone()"),
    ),
    "gradcheck": ("torch.autograd.gradcheck(torch.exp, w)", ".double()", (", w)", ", w.double())")),
    "half": (
        "net.half()\no, s = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler('cpu')\n"
        "with torch.autocast('cpu', dtype=torch.float16):\n    y = net(x).float().mean()\ns.scale(y).backward()\ns.step(o)",
        "float32",
        ("net.half()", "pass"),
    ),
    "not scaled": (
        "o, s = torch.optim.SGD([w], 0.1), torch.amp.GradScaler('cpu')\nw.sum().backward()\ns.step(o)",
        "scale(loss)",
        ("w.sum()", "s.scale(w.sum())"),
    ),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_following_it_ends_the_error(name):
    source, words, change = FOLLOWED[name]
    report, _, error = run(source, SETUP)
    assert error and words in report.findings[0].advice, str(report)
    assert report.findings[0].culprit
    report, _, error = run(source.replace(*change), SETUP)
    assert error is None and not report.findings, (error, str(report))


@pytest.mark.parametrize("cut", ["w.long()", "w.int()", "w.bool()"])
def test_a_cut_path_is_not_taken_for_the_wrong_tensor(cut):
    (finding,) = run(f"torch.autograd.grad(net({cut}.float()).sum(), w)", SETUP)[0].findings
    assert "integers or booleans" in finding.why
    assert finding.advice == "`allow_unused=True` would only turn the missing gradient into None."


def test_the_differentiable_all_gather():
    source = "parts = [torch.zeros(3)]\ntorch.distributed.all_gather(parts, w * 2)\nparts[0].sum().backward()"
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        assert "outputs[dist.get_rank()] = tensor" in run(source, SETUP)[0].findings[0].advice
        followed = source.replace("\nparts[0].", "\nparts[0] = w * 2\nparts[0].")
        assert run(followed, SETUP)[1]["w"].grad.tolist() == [2, 2, 2]
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.frameworks
def test_pefts_inactive_adapter():
    setup = """
        import peft
        config = lambda: peft.LoraConfig(r=1, target_modules=["0"])
        model = peft.get_peft_model(nn.Sequential(nn.Linear(3, 3)), config())
        """
    source = "model.add_adapter('b', config())\nmodel.delete_adapter('default')\nmodel.requires_grad_(False)\n"
    report = run(source + "model(torch.ones(3)).sum().backward()", setup)[0]
    assert blamed(report.findings[0].culprit) == "model.requires_grad_(False)"
    assert (
        run(source + "model.set_adapter('b')\nmodel(torch.ones(3)).sum().backward()", setup)[2]
        is None
    )


@pytest.mark.frameworks
def test_lightnings_inference_mode():
    setup = """
        import lightning as L
        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Linear(1, 1)
            def test_step(self, x):
                with torch.enable_grad():
                    self.net(x).sum().backward()
        """
    source = "L.Trainer(logger=False, accelerator='cpu').test(Model(), torch.utils.data.DataLoader(torch.ones(1, 1)))"
    assert "inference_mode=False" in run(source, setup)[0].findings[0].advice
    assert run(source.replace("logger", "inference_mode=False, logger"), setup)[2] is None


REFUSED = {
    "set-data": "w.data = torch.rand(3).to_sparse()  # culprit",
    "not-a-tensor": "def f(ctx, v):\n    ctx.save_for_backward(3)  # culprit\n    return v * 2\nfunction(f)(w)",
    "no-jvp": "with fw.dual_level():\n    function(lambda c, v: v * 2)(fw.make_dual(x, x))  # culprit",
    "forward-mode": "def f(v):\n    return torch.cdist(v, v)  # culprit\ntorch.func.jvp(f, (x,), (x,))",
    "dual": "fw.make_dual(x, x)  # culprit",
    "captured": "def f(v):\n    return x.add_(v).sum()  # culprit\ntorch.func.grad(f)(w)",
    "setup-context": "torch.func.grad(function(lambda c, v: v.sum()))(w)  # culprit",
    "in-backward": "def b(ctx, g):\n    return g @ x  # culprit\nfunction(lambda c, v: v * 2, b)(w).sum().backward()",
    "gradcheck": "torch.autograd.gradcheck(lambda v: v * v.detach(), w.double())  # culprit",
    "mixed-dtypes": "t = torch.from_numpy(np.ones(3))\nloss = F.huber_loss(w, t)  # culprit\nloss.backward()",
}


@pytest.mark.parametrize("situation", REFUSED)
def test_a_refusal(situation):
    (finding,) = run(REFUSED[situation], SETUP)[0].findings
    assert (finding.kind, finding.situation) == ("api-misuse", situation)
    assert {blamed(finding.culprit)} == marked(REFUSED[situation], "culprit")


@pytest.mark.parametrize(
    "source",
    [
        "F.binary_cross_entropy(w, torch.ones(3).double())",
        "def b(ctx, g):\n    raise RuntimeError('CUDA out of memory')\nfunction(lambda c, v: v * 2, b)(w).sum().backward()",
        "{}.get('grad').norm()",
    ],
)
def test_other_errors_are_left_alone(source):
    report, _, error = run(source, SETUP)
    assert error and not report.findings


def test_a_library_that_knows_no_torch_names_no_tensor():
    pytest.importorskip("matplotlib")
    (finding,) = run("from matplotlib.figure import Figure\nFigure().gca().plot(w * 2)", SETUP)[
        0
    ].findings
    assert finding.headline.startswith("this tensor is part of a graph")


def test_the_line_that_registered_a_hook_comes_first(kernel):
    kernel.ok("net = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))")
    kernel.ok("net[0].register_full_backward_hook(lambda *args: None);")
    labels = kernel.fail("net(torch.ones(2, requires_grad=True))").finding["labels"]
    assert "register_full_backward_hook" in labels[0]["site"]["frames"][0]["source"]
    assert "inplace=True" in labels[1]["site"]["frames"][0]["source"]


@pytest.mark.parametrize(
    "body",
    [
        "    return net(v).detach()  # culprit",
        "    with torch.no_grad():  # culprit\n        return net(v)",
        "    h = net(v).data  # culprit\n    return h.relu()",
        "    n = net(v).tolist()  # culprit\n    return torch.tensor(n)",
    ],
)
def test_a_cut_inside_a_reentrant_checkpoint_is_not_said_of_the_loss(body):
    source = f"def block(v):\n{body}\nloss = (checkpoint(block, x * w, use_reentrant=True) * w).sum()\nloss.backward()"
    report, scope, _ = run(source, SETUP)
    (finding,) = report.findings
    assert scope["loss"].requires_grad
    assert finding.headline.startswith("the output of a checkpointed function is not attached")
    assert {blamed(finding.culprit)} == marked(source, "culprit")


def test_a_pass_inside_backward_is_not_called_the_loss():
    source = "def b(ctx, g):\n    torch.ones(3).sum().backward()\nfunction(lambda c, v: v * 2, b)(w).sum().backward()"
    (finding,) = run(source, SETUP)[0].findings
    assert "loss" not in finding.headline + finding.why + finding.advice


@pytest.mark.parametrize(
    "source",
    [
        "fast = w - 0.1  # suspect\ny = (x @ w).sum()  # suspect\ntorch.autograd.grad(y, fast)",
        "x.requires_grad_()\nz = (x - 1) / 2  # suspect\ny = net(x)  # suspect\ntorch.autograd.grad(y.sum(), z)",
        "h = net(x)\na = h.exp()  # suspect\nb = h.sin()  # suspect\ntorch.autograd.grad(b.sum(), a)",
    ],
)
def test_an_input_computed_beside_the_output_has_two_suspects(source):
    (finding,) = run(source, SETUP)[0].findings
    assert finding.culprit is None
    assert set(map(blamed, finding.suspects)) == marked(source, "suspect")
