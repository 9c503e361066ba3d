"""Which code a replay runs, and when it is believed."""

import pytest

from ipy_autograd.torchapi.internals import SEES_SAVED

from .kernel import line_of, place_of

LEAF = "x = torch.ones(3, requires_grad=True)"


def test_three_cells_with_others_between(kernel):
    kernel.ok(LEAF + "; counter = []")
    forward = kernel.ok("y = x.exp(); loss = y.sum()").number
    kernel.ok("counter.append(1)")
    kernel.ok("print(y.shape, y.mean().item())")
    write = kernel.ok("part = y.detach()[:2]\npart *= 2").number
    kernel.ok("z = torch.ones(2); z += 1")
    reply = kernel.fail("loss.backward()")
    if SEES_SAVED:  # without, any tensor at the same version is a suspect
        assert reply.replay["cells"] == [forward, write, reply.number]
    assert place_of(reply.finding["culprit"]) == (write, 2)


def test_an_edited_cell_counts_in_its_last_form(kernel):
    kernel.ok(LEAF + "\ndef spoil():\n    y.add_(1)")
    kernel.ok("y = x.exp()\ny.mul_(2);")
    forward = kernel.ok("y = x.sigmoid()").number
    write = kernel.ok("spoil()").number
    reply = kernel.fail("y.sum().backward()")
    assert reply.replay["cells"] == [forward, write, reply.number]
    assert line_of(reply.finding["culprit"]) == "y.add_(1)"


def test_a_cell_that_rebinds_its_input(kernel):
    kernel.ok(LEAF + "\ndef step(s):\n    h = s.exp()\n    h += 1\n    return h[:2]")
    start = kernel.ok("state = x * 1").number
    reply = kernel.fail("state = step(state)\nstate.sum().backward()")
    assert reply.replay["cells"] == [start, reply.number]
    assert line_of(reply.finding["culprit"]) == "h += 1"


def test_loaded_after_the_error(bare):
    bare.ok("import torch\n" + LEAF)
    bare.ok("y = x.exp()")
    bare.ok("y += 1")
    bare.run("y.sum().backward()")
    bare.ok("%load_ext ipy_autograd")
    bare.ok("%autograd_replay")
    assert place_of(bare.report()["findings"][0]["culprit"]) == (3, 1)


def test_a_replay_that_ends_differently_claims_nothing(kernel):
    kernel.ok(LEAF)
    reply = kernel.fail("""
        y = x.exp()
        if not os.path.exists("done"):
            y += 1
        open("done", "w").close()
        y.sum().backward()
        """)
    assert (reply.replay["status"], reply.finding["culprit"]) == ("not-reproduced", None)
    assert "Not reproduced" in reply.text


def test_a_later_replay_says_that_the_variables_have_moved_on(kernel):
    kernel.ok("%config AutogradCheck.auto_replay = False\n" + LEAF)
    kernel.fail("y = x.exp()\ny += 1\ny.sum().backward()")
    kernel.ok("x = torch.zeros(3, requires_grad=True)")
    assert "used today's variables" in kernel.ok("%autograd_replay").text


SLOW = """
    import time
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    batches = [torch.randn(2, 3) for _ in range(30)]
    def loss_of(batch, step):
        time.sleep(0.06)
        out = net(batch)
        if step == 28:
            out *= 2
        return out.sum()
    class Trainer:
        def fit(self):
            for step, batch in enumerate(batches):
                opt.zero_grad()
                loss_of(batch, step).backward()
                opt.step()
    """


@pytest.mark.parametrize(
    "cell",
    [
        "for step, batch in enumerate(batches):\n    opt.zero_grad()\n    loss_of(batch, step).backward()\n    opt.step()",
        "Trainer().fit()",
    ],
)
def test_a_late_failure_is_found_from_its_last_iteration(kernel, cell):
    kernel.ok(SLOW)
    reply = kernel.fail(cell)
    assert line_of(reply.finding["culprit"]) == "out *= 2"
    assert reply.finding["culprit"]["frames"][0]["cell"] == reply.number
    assert "Replayed one iteration of the loop" in reply.text and "(step=28)" in reply.text
    assert {fix["grade"] for fix in reply.finding["fixes"]} == {"same-result"}


@pytest.mark.parametrize(
    "writers",
    [
        "if calls % 2:\n        y += 1\n    else:\n        y += 2",
        "if calls % 2:\n        one(y)\n    else:\n        two(y)",
        "[two, one][calls % 2](y)",
    ],
)
def test_a_shortcut_does_not_blame_the_other_writer(kernel, writers):
    kernel.ok(f"import time\n{LEAF}\ndef one(t):\n    t += 1\ndef two(t):\n    t += 2\ncalls = 0")
    kernel.ok("%config AutogradCheck.time_budget = 1.2")
    kernel.ok("nap = 1.3", silent=True)  # outside the history, so that no replay sets it again
    reply = kernel.fail(
        f"time.sleep(nap)\nfor i in range(3):\n    calls += 1\n    y = x.exp()\n    {writers}\n    y.sum().backward()"
    )
    assert reply.finding["culprit"] is None
    assert "`%autograd_replay` will run it" in reply.text
    kernel.ok("nap = 0", silent=True)
    kernel.ok("%autograd_replay")
    assert line_of(kernel.report()["findings"][0]["culprit"]).endswith("+= 1")


@pytest.mark.parametrize(
    ("setup", "cell", "guilty"),
    [
        (
            "opt = torch.optim.SGD([x], 0.1); step = 0",
            "step += 1\nloss = (x * x).sum()\nloss.backward(retain_graph=True)\n"
            "if step % 2:\n    opt.step()\nelse:\n    x.detach().clamp_(0, 0.5)\nloss.backward()",
            "opt.step()",
        ),
        (
            "class Net(nn.Module):\n    def forward(self, h):\n        if self.training:\n            return h.mul_(2)\n"
            "        return h.mul_(3)\nnet = Net()",
            "out = net(x.exp())\nnet.eval()\nout.sum().backward()",
            "return h.mul_(2)",
        ),
        (
            "def one(h):\n    h += 1\ndef two(h):\n    h += 2\nqueue = [two, one]",
            "h = x.exp()\nchosen = queue.pop()\nchosen(h)\nh.sum().backward()",
            "h += 1",
        ),
        (
            "data = [(1.0, -1.0), (-1.0, 1.0)]\ntorch.autograd.set_detect_anomaly(True)",
            "a, b = data.pop()\nfirst = (x * a).sqrt()\nsecond = (x * b).sqrt()\n(first + second).sum().backward()",
            "first = (x * a).sqrt()",
        ),
    ],
    ids=["a counter", "eval mode", "dispatch", "another batch"],
)
def test_moved_on_state_does_not_lead_to_another_line(kernel, setup, cell, guilty):
    kernel.ok(f"{LEAF}\n{setup}")
    assert line_of(kernel.fail(cell).finding["culprit"]) == guilty


def test_a_return_that_the_failed_run_never_reached_is_not_blamed(kernel):
    kernel.ok(
        f"{LEAF}\nearly = True\ndef cut(v):\n    if early:\n        return v.detach()\n    return v.data"
    )
    kernel.ok("loss = cut(x).sum()\nearly = False")
    assert kernel.fail("loss.backward()").finding["culprit"]["frames"][-1]["line"] == 5


def test_a_function_that_was_redefined_since(kernel):
    kernel.ok(LEAF + "\ndef f(h):\n    h.add_(1)")
    kernel.ok("h = x.exp()\nf(h)")
    kernel.ok("def f(h):\n    h.mul_(2)")
    assert line_of(kernel.fail("h.sum().backward()").finding["culprit"]) == "h.add_(1)"


def test_a_file_that_changed_after_its_import_is_not_quoted(kernel, tmp_path):
    (tmp_path / "edited.py").write_text("def f(h):\n    h += 1\n    z = h.sum()\n    return z\n")
    kernel.ok(
        f"sys.path.insert(0, {str(tmp_path)!r})\nimport edited\ndel sys.path[0], sys.modules['edited']"
    )
    (tmp_path / "edited.py").write_text("def f(h):\n    z = h.sum()\n    h += 1\n    return z\n")
    frame = kernel.fail(LEAF + "\nedited.f(x.exp()).backward()").finding["culprit"]["frames"][-1]
    assert (frame["line"], frame["source"]) == (2, "# this file has changed since it was imported")


def test_the_replay_fails_in_the_same_iteration(kernel):
    kernel.ok(LEAF + "; buffer = []")
    reply = kernel.fail(
        "for t in range(9):\n    buffer.append(t)\n    if len(buffer) > 3:\n"
        "        y = x.exp()\n        y += 1\n        y.sum().backward()"
    )
    assert "(t=3)" in reply.text and "t=0" not in reply.text


def test_a_branch_that_the_failed_run_never_took_is_not_the_origin(kernel):
    kernel.ok(LEAF + "; c = None")
    reply = kernel.fail(
        "for i in range(3):\n    z = x.exp()\n    c = z if c is None else 0.9 * c + 0.1 * z\n"
        "    c.sum().backward()"
    )
    assert line_of(reply.finding["origin"]) == "z = x.exp()"
