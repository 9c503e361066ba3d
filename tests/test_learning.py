"""Hints, comments that silence, what a clean result says, and `%autograd_why`."""

import pytest

from ipy_autograd import Report

from .kernel import line_of
from .programs import run

SETUP = "body, head, x = nn.Linear(3, 3), nn.Linear(3, 1), torch.rand(4, 3)"
LOOP = """
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)
for step in range(3):
    opt.zero_grad()
    h = body(x).CUT
    head(h).sum().backward()
    opt.step()
"""


def test_what_may_be_meant_is_a_hint():
    report = run(LOOP.replace("CUT", "detach()"), SETUP)[0]
    assert not report.findings and [hint.kind for hint in report.hints] == ["missing-gradient"]
    assert "Hint [missing-gradient]" in str(report)


@pytest.mark.parametrize("cut", ["detach()", "round()"])
@pytest.mark.parametrize(
    ("comment", "silenced"),
    [
        ("ignore[missing-gradient]", 1),
        ("ignore[step-order, missing-gradient]", 1),
        ("ignore[step-order]", 0),
        ("ignore", 0),
    ],
)
def test_a_comment_silences_its_kind(cut, comment, silenced):
    report = run(LOOP.replace("CUT", f"{cut}  # autograd: {comment}"), SETUP)[0]
    assert (report.silenced, len(report.findings + report.hints)) == (silenced, 1 - silenced)
    assert ("silenced 1 finding" in " ".join(str(report).split())) == bool(silenced)


def test_a_comment_does_not_silence_an_error():
    assert run("head.bias.add_(1)  # autograd: ignore[leaf-write]", SETUP)[0].findings


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("body(x)", "No backward pass ran"),
        ("body(x).sum().backward()", "No optimizer of `torch.optim` stepped"),
        (LOOP.replace("CUT", "relu()"), "All 4 trainable tensors got a gradient and moved, over 3"),
    ],
)
def test_a_clean_result_says_what_it_could_not_see(source, said):
    assert said in run(source, SETUP)[0].unchecked


SWAP_SETUP = """
    model, other = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)) for _ in range(2))
    def widen(net):
        net[1] = nn.Linear(3, 2)
    def count(net):
        return len(net)
    """
ADAM = "opt = torch.optim.Adam(model.parameters())"
ASSIGN = "model.load_state_dict(other.state_dict(), assign=True)"
ANEW = "model = nn.Linear(3, 1)"
HEAD, ANEW_HEAD = "model[1] = nn.Linear(3, 2)", "model[1] = nn.Linear(3, 4)"
TRAINING = """%%autograd_check
for step in range(3):
    model.train()
    opt.zero_grad()
    model(torch.ones(3)).sum().backward()
    opt.step()
"""


@pytest.mark.parametrize(
    ("built", "changes", "culprit"),
    [
        (ADAM, [ASSIGN, "print(model)"], ASSIGN),
        ("model.to('meta')\n" + ADAM, [ASSIGN], ASSIGN),
        (ADAM, ["widen(model)", "count(model)"], "net[1] = nn.Linear(3, 2)"),
        ("ps = list(model.parameters())\nopt = torch.optim.Adam(ps)", [ASSIGN], ASSIGN),
        (ADAM, [ANEW, "model = model.float()"], ANEW),
        (ADAM, [ANEW, "model = nn.DataParallel(model)"], ANEW),
        (ADAM, [HEAD, "if not model:\n    model[1] = nn.Linear(3, 5)"], HEAD),
        (ADAM, [f"if model:\n    {HEAD}\nelse:\n    {ANEW_HEAD}"], HEAD),
        (ADAM, [ASSIGN, "model = nn.Sequential(model)"], ASSIGN),
        ("opt = torch.optim.Adam([model[0].bias, *model[1].parameters()])", [HEAD], HEAD),
        (ADAM.replace("model", "other"), [ANEW], ADAM.replace("model", "other")),
        (ADAM.replace("model", "other"), ["count(model)"], ADAM.replace("model", "other")),
    ],
)
def test_the_line_that_parted_model_and_optimizer_is_found_by_running_it(
    kernel, built, changes, culprit
):
    for cell in (SWAP_SETUP, built, *changes, TRAINING):
        kernel.ok(cell)
    (finding,) = kernel.report()["findings"]
    assert finding["kind"] == "optimizer-mismatch"
    assert (line_of(finding["culprit"]), finding["evidence"]) == (culprit, "replayed")


def test_without_a_replay_the_text_gives_only_suspects(kernel):
    kernel.ok("%config AutogradCheck.auto_replay = False")
    for cell in (SWAP_SETUP, ADAM, ASSIGN, "print(model)", TRAINING):
        kernel.ok(cell)
    (finding,) = kernel.report()["findings"]
    assert finding["culprit"] is None
    assert line_of(finding["suspects"][0]) == ASSIGN


def test_an_optimizer_in_a_branch_that_did_not_run_is_not_the_origin(kernel):
    built = f"if model:\n    {ADAM}\nelse:\n    opt = torch.optim.Adam(model.parameters(), 0.1)"
    for cell in (SWAP_SETUP, built, ANEW, TRAINING):
        kernel.ok(cell)
    assert line_of(kernel.report()["findings"][0].get("origin")) == ADAM


def test_an_idle_parameter_in_a_list_is_not_taken_for_a_replaced_one(kernel):
    built = "extra = [nn.Parameter(torch.ones(1))]\nopt = torch.optim.Adam([*model[1].parameters(), *extra])"
    for cell in (SWAP_SETUP, built, "count(model)", TRAINING):
        kernel.ok(cell)
    assert not kernel.report()["findings"]


@pytest.mark.parametrize(
    ("cut", "why", "fix"),
    [
        ("new_ones(3) * math.exp(h[0, 0])", "plain numbers", "torch.exp(h[0, 0])"),
        ("new_ones(3) * (x > body.bias)", "A comparison gives", ""),
    ],
)
def test_a_cut_in_plain_python(cut, why, fix):
    source = LOOP.replace("body(x).CUT", f"body(x)\n    h = x.{cut}")
    finding = run(source, SETUP + "; import math")[0].findings[0]
    assert why in finding.why
    assert fix in "".join(edit.diff for one in finding.fixes for edit in one.edits)


@pytest.mark.parametrize(
    ("setup", "step", "culprit"),
    [
        ("net.register_forward_hook(lambda *args: kept.append(args[2]))", "net(x)", "net.register"),
        (
            "def note(y):\n    kept.append(y)\ndef old(y):\n    kept.append(-y)",
            "note(net(x))",
            "kept.append(y)",
        ),
        ("", "y = net(x)\n    kept.append(y)\n    kept.append(y.sum().item())", "kept.append(y)"),
    ],
)
def test_the_line_that_keeps_graphs_is_found_among_others(kernel, setup, step, culprit):
    kernel.ok(
        "net, kept = nn.Sequential(nn.Linear(8, 512), nn.Tanh()), []\nx = torch.ones(512, 8)\n"
        + setup
    )
    kernel.ok(f"%%autograd_check\nfor _ in range(40):\n    {step}")
    (finding,) = kernel.report()["findings"]
    assert finding["headline"] == "`kept` keeps 40 graphs alive"
    assert line_of(finding["culprit"]).startswith(culprit)


def test_another_cells_graphs_may_be_waiting_for_their_backward(kernel):
    kernel.ok(
        "net, x = nn.Sequential(nn.Linear(8, 512), nn.Tanh()), torch.ones(512, 8)\nopt = torch.optim.SGD(net.parameters())"
    )
    kernel.ok("%autograd_watch on")
    assert not kernel.ok("waiting = [net(x) for _ in range(40)]").panels
    assert not kernel.ok("for _ in range(20):\n    net(x).exp().sum().backward()").panels


def test_a_running_sum_is_kept_detached(kernel):
    kernel.ok("net, total = nn.Linear(256, 512), 0")
    kernel.ok(
        "%%autograd_check\nfor _ in range(40):\n    total += net(torch.ones(512, 256)).square().mean() * 2"
    )
    (finding,) = kernel.report()["findings"]
    assert "* 2).detach()" in finding["fixes"][0]["edits"][0]["diff"]


MODEL = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.gate, self.body, self.head = (nn.Linear(3, 3) for _ in range(4))
        def forward(self, x):
            keep = self.gate(x).argmax(-1, keepdim=True)
            return self.head(self.body(self.stem(x)) * keep + x)
    net = Net()
    opt = torch.optim.SGD([p for n, p in net.named_parameters() if "head" not in n], 0.1)
    """
STEP = "net.stem.requires_grad_(False)\nnet(torch.randn(9, 3)).sum().backward()\nopt.step()"


def rows(kernel):
    return {row["name"]: row for row in kernel.report()["modules"]}


def test_why_from_memory_alone(kernel):
    kernel.ok(MODEL)
    kernel.ok(STEP)
    assert "Run a step under" in kernel.ok("%autograd_why").text
    found = rows(kernel)
    assert found["net.stem"]["requires_grad"]["is_no"] and found["net.head"]["optimizer"]["is_no"]
    assert found["net.body"]["gradient"]["text"].startswith("yes, norm")
    assert found["net.body"]["moved"]["text"] == "?"
    assert Report.from_dict(kernel.report()).modules


@pytest.mark.parametrize("how", ["%%autograd_check\n", "%autograd_watch on\n"])
def test_why_after_a_recording_has_the_lines(kernel, how):
    kernel.ok(MODEL)
    kernel.ok(how + STEP)
    text = kernel.ok("%autograd_why net").text
    assert "`net.stem.requires_grad_(False)`" in text and "`keep = self.gate(x).argmax" in text
    moved = {name: row["moved"]["text"] for name, row in rows(kernel).items()}
    assert moved == {
        "net.stem": "no",
        "net.gate": "no",
        "net.body": "yes, at step 1",
        "net.head": "no",
    }


@pytest.mark.parametrize(
    ("argument", "said"),
    [
        ("", "no model among"),
        ("n", "is a int"),
        ("gone", "not found"),
        ("f(", "not found"),
        ("act", "no parameters"),
    ],
)
def test_why_says_what_it_wanted(kernel, argument, said):
    kernel.ok("n, act = 3, nn.ReLU()")
    printed = kernel.run(f"%autograd_why {argument}").printed
    assert said in printed and "takes a model" in printed


@pytest.mark.frameworks
def test_why_folds_a_thousand_tensors(kernel):
    kernel.ok("""
        import peft, transformers as t
        config = t.LlamaConfig(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=48, num_attention_heads=2)
        model = peft.get_peft_model(t.LlamaForCausalLM(config), peft.LoraConfig(r=1, target_modules="all-linear"))
        opt = torch.optim.SGD(model.parameters(), 0.1)
        ids = torch.arange(6)[None]
        model(input_ids=ids, labels=ids).loss.backward()
        """)
    assert "layers[0–47]" in kernel.ok("%autograd_why").text
    found = rows(kernel).values()
    assert sum(row["tensors"] for row in found) > 1000 and len(found) <= 24
