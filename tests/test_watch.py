"""Recording across cells: `%autograd_watch`, the run after a failure, and how sure a report is."""

import pytest

from .kernel import line_of, place_of
from .notebooks import in_step
from .test_replay_state import BUG

IDLE = "[torch._C._len_torch_function_stack(), torch._C.is_anomaly_enabled(), sys.gettrace()]"
MODEL = """
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3), nn.Tanh())
opt = torch.optim.Adam(net.parameters()); x = torch.randn(5, 3)
"""
LOOP = "for i in range(260):\n    opt.zero_grad(); h = net(x); loss = h.sum()\n    if i == 150:\n        {}\n    loss.backward()\n    opt.step()"
UNSAFE = "import subprocess; subprocess.check_output(['true'])"


@pytest.fixture
def watched(kernel):
    kernel.ok("%config AutogradCheck.try_fixes = False\n%autograd_watch on")
    return kernel


def is_recording(kernel):
    return "True" in kernel.ok("print(torch._C.is_anomaly_enabled())").printed


def test_the_magic(kernel):
    assert "is off" in kernel.ok("%autograd_watch").printed
    assert kernel.ok("%autograd_watch on").messages == [] and is_recording(kernel)
    assert "is on" in kernel.ok("%autograd_watch").printed
    assert "`on` or `off`" in kernel.run("%autograd_watch maybe").printed
    kernel.ok("%autograd_watch off")
    assert not is_recording(kernel)
    kernel.ok("%config AutogradCheck.watch = True")
    assert is_recording(kernel)
    kernel.ok("%unload_ext ipy_autograd")
    assert not is_recording(kernel) and kernel.value(IDLE) == [0, False, None]


@pytest.mark.parametrize("head", ["", "%%time\n", "import asyncio; await asyncio.sleep(0)\n"])
def test_a_story_across_cells_needs_no_replay(watched, head):
    watched.ok("y = torch.ones(3, requires_grad=True).exp()")
    write = watched.ok(f"{head}y += 1").number
    reply = watched.fail("y.sum().backward()")
    assert place_of(reply.finding["culprit"]) == (write, 1 + head.count("\n"))
    assert (reply.replay["status"], reply.finding["evidence"]) == ("not-needed", "recorded")
    assert "Recorded from your own run" in reply.text


@pytest.mark.parametrize(
    ("fault", "culprit"),
    [
        ("h *= 2", "h *= 2"),
        ("h[0].relu_()", "h[0].relu_()"),
        ("F.relu(h, inplace=True)", "F.relu(h, inplace=True)"),
        (
            "loss.backward(retain_graph=True); opt.step()",
            "loss.backward(retain_graph=True); opt.step()",
        ),
        ("loss.backward()", None),
        ("a, b = h.chunk(2); a += 1", "a, b = h.chunk(2); a += 1"),
    ],
)
def test_a_step_that_is_recorded_lightly_names_saver_and_writer(watched, fault, culprit):
    watched.ok("import torch.nn.functional as F" + MODEL)
    reply = watched.fail(LOOP.format(fault))
    assert reply.finding["origin"]
    assert place_of(reply.finding["culprit"]) == (reply.number, 4), reply.text
    assert culprit is None or line_of(reply.finding["culprit"]) == culprit


def test_a_graph_from_long_ago_meets_the_step_that_came_first(watched):
    watched.ok(MODEL + "other = torch.optim.SGD(net.parameters(), 0.1)")
    watched.ok(LOOP.format("old = net(x).sum(); loss.backward(); other.step(); continue"))
    reply = watched.fail("old.backward()")
    assert line_of(reply.finding["culprit"]).endswith("other.step(); continue")


def test_all_well_means_no_output_the_same_bits_and_no_report(kernel):
    report = kernel.fail(BUG).report
    results = []
    for switch in ("off", "on"):
        kernel.ok(f"%autograd_watch {switch}\n{MODEL}")
        assert kernel.ok(LOOP.format("pass")).messages == []
        results.append(kernel.value("[t.tolist() for t in net.state_dict().values()]"))
    assert results[0] == results[1] and kernel.report() == report
    assert kernel.value(IDLE) == [0, False, None]


def test_a_silent_fault_is_told_once(watched):
    watched.ok("w = torch.ones(3, requires_grad=True)")
    cell = "loss = w.square().sum()\nw.data.mul_(2)\nloss.backward()"
    assert "the gradient is wrong" in watched.ok(cell).text
    assert watched.ok(cell).messages == []
    assert "the gradient is wrong" in watched.ok("%%autograd_check\n" + cell).text


def test_it_keeps_nothing_alive_and_does_not_grow(watched):
    watched.ok(MODEL + "import weakref\nfrom ipy_autograd.record.evidence.records import Event")
    count = "sum(type(o) is Event for o in gc.get_objects())"
    sizes = []
    for steps in (300, 1500):
        watched.ok(LOOP.format("pass").replace("260", str(steps)))
        sizes.append(watched.value(count))
    assert sizes[1] < sizes[0] + 100
    watched.ok(
        "refs = [weakref.ref(t.untyped_storage()) for t in (h, x, net[0].weight)]\n"
        "del net, opt, h, x, loss; gc.collect()\nassert [r() for r in refs] == [None] * 3"
    )


def test_it_outlives_an_interrupt(watched):
    watched.ok("y = torch.ones(3, requires_grad=True).exp()")
    watched.run("y += 1\nprint('go', flush=True)\nwhile True: y.sum()", interrupt_at="go")
    assert line_of(watched.fail("y.sum().backward()").finding["culprit"]) == "y += 1"


def test_the_run_after_an_unexplained_failure_is_recorded(kernel):
    assert not is_recording(kernel)
    first = kernel.fail(in_step(UNSAFE))
    assert "Run the cell again and it will be recorded" in first.text and "20 cells" in first.text
    assert first.finding["evidence"] == "inferred" and "Suspect, unproven: `y += 1`" in first.text
    assert list(map(line_of, first.finding["suspects"])) == ["y += 1"]
    kernel.ok("y.shape")
    kernel.run("1 / 0")
    second = kernel.fail(in_step(UNSAFE))
    assert (line_of(second.finding["culprit"]), second.finding["evidence"]) == (
        "y += 1",
        "recorded",
    )
    assert not is_recording(kernel)


def test_it_names_the_cells_of_a_longer_story(kernel):
    cells = [
        UNSAFE + "\ny = torch.ones(3, requires_grad=True).exp()",
        "y += 1",
        "y.sum().backward()",
    ]
    numbers = ", ".join(str((reply := kernel.run(cell)).number) for cell in cells)
    assert f"Run cells {numbers} again and they will be recorded" in reply.text
    for cell in cells:
        kernel.run(cell)
    assert line_of(kernel.report()["findings"][0]["culprit"]) == "y += 1"


@pytest.mark.parametrize(
    ("bound", "cells"), [(20, [in_step(UNSAFE).replace("y += 1", "")]), (2, ["1", "2"]), (0, [])]
)
def test_that_recording_ends_by_itself(kernel, bound, cells):
    kernel.ok(f"%config AutogradCheck.record_cells = {bound}")
    assert ("will be recorded" in kernel.fail(in_step(UNSAFE)).text) == bool(bound)
    for cell in cells:
        kernel.ok(cell)
    assert not is_recording(kernel)


def test_the_users_anomaly_mode_gives_the_origin_without_a_replay(kernel):
    reply = kernel.fail(in_step(f"torch.autograd.set_detect_anomaly(True); {UNSAFE}"))
    assert reply.replay["status"] == "stopped" and ".exp()" in line_of(reply.finding["origin"])


WRITERS = "class A(nn.Module):\n    def forward(self, t): return t.mul_(2)  # first\nclass B(nn.Module):\n    def forward(self, t): return t.mul_(2)  # second\n"


@pytest.mark.parametrize(
    ("setup", "write"),
    [
        ("seen = set()", "if not seen:\n    h -= 1  # first\nelse:\n    h -= 1  # second\nseen.add(1)"),
        ("n = 0", "n += 1\nmatch n:\n    case 1: h *= 2  # first\n    case _: h += 1  # second"),
        ("cache = {}", "try:\n    cache['a']\n    h += 1  # second\nexcept KeyError:\n    cache['a'] = 1\n    h += 1  # first"),
        ("jobs = [1]", "while jobs:\n    jobs.pop(); h += 1  # first\n    break\nelse:\n    h += 1  # second"),
        (WRITERS + "layers = [B(), A()]", "h = layers.pop()(h)"),
        ("def a(t): t += 1  # first\ndef b(t): t += 1  # second\nsteps = {'now': a}", "steps['now'](h); steps['now'] = b"),
        ("pass", "if not os.path.exists('done'):\n    open('done', 'w').close(); h += 1  # first\nelse:\n    h += 1  # second"),
        ("n = 0", "n += 1\nv = h[0]\nif n == 1:\n    v.zero_()  # first\nelse:\n    h.clamp_(0)  # second"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("rebuilt", [True, False])
@pytest.mark.sampled(2)
def test_a_replay_never_blames_a_path_that_the_failed_run_did_not_take(
    kernel, setup, write, rebuilt
):
    kernel.ok("%config AutogradCheck.try_fixes = False\nx = torch.ones(2, 2, requires_grad=True)")
    kernel.ok(setup)
    if not rebuilt:  # too slow to run again, so the replay starts from today's state
        kernel.value(
            "setattr(get_ipython().magics_manager.registry['AutogradMagics'].hook.history.cells[-1], 'seconds', 99)"
        )
    finding = kernel.fail(f"h = x.exp()\n{write}\nh.sum().backward()").finding
    named = [finding["culprit"]] if finding["culprit"] else finding["suspects"]
    assert any(line_of(site).endswith("# first") for site in named), finding
    assert finding["culprit"] or not rebuilt or "done" in write
