"""The traits of GPUs, Macs and Windows, each simulated. See `devices/simulated.cpp`."""

import ntpath
import os
import shutil
import subprocess
import sys

import pytest
import torch

from ipy_autograd.code import source
from ipy_autograd.code.source import Role
from ipy_autograd.record.evidence import digests

from .kernel import line_of
from .notebooks import ROOT
from .programs import blamed, run

needs_compiler = pytest.mark.skipif(
    not shutil.which("c++"), reason="the simulated device needs c++"
)


@needs_compiler
@pytest.mark.frameworks
def test_a_case_has_the_same_report_on_a_devices_thread():
    line = [sys.executable, "-m", "tests.sweep", "--device-thread", "--core", "--every=16"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]


@pytest.fixture
def sim(fresh):
    fresh.ok(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\nfrom tests.devices.simulated import install\ndevice = install()"
    )
    fresh.ok("%load_ext ipy_autograd\nimport gc, torch\nfrom torch import nn")
    return fresh


STALE_STEP = (
    "loss = net(net(x)).sum()\nloss.backward(retain_graph=True)\nopt.step()\nloss.backward()"
)


@needs_compiler
@pytest.mark.frameworks
def test_a_device_that_is_nearly_full_and_lacks_float64(sim):
    sim.ok("""
        net, x = nn.Linear(1024, 1024).to("sim"), torch.ones(2, 1024, device="sim")
        opt = torch.optim.SGD(net.parameters(), 0.1)
        device.like_mps.value = True
        %config AutogradCheck.auto_replay = False
        %config AutogradCheck.record_cells = 0
        """)
    sim.fail(STALE_STEP)
    state = "[gc.collect() * 0, device.used.value, net.weight.sum().item(), net.weight.grad.sum().item()]"
    before = sim.value(state)
    sim.ok("device.capacity.value = device.used.value + 14 * 2**20")
    reply = sim.ok("%autograd_replay")
    finding = sim.report()["findings"][0]
    assert line_of(finding["culprit"]) == "opt.step()" and "as the error left them" in reply.text
    assert finding["fixes"], reply.text  # a trial that runs out of memory drops none
    assert sim.value(state) == before


@needs_compiler
@pytest.mark.frameworks
def test_a_warning_from_the_devices_thread_is_folded_into_the_report(sim):
    sim.ok("from torch.utils.checkpoint import checkpoint\ntorch.autograd.set_detect_anomaly(True)")
    sim.ok("x = torch.ones(2, device='sim', requires_grad=True)")
    reply = sim.fail(
        "checkpoint(lambda x: x.exp().add_(1), x, use_reentrant=True).sum().backward()"
    )
    assert "Traceback of forward call" not in reply.printed
    assert "Error detected in ExpBackward0" in reply.report["anomaly_warning"]


def reads_in(steps, checked):
    setup = """
        net = nn.TransformerEncoderLayer(8, 2, 16)
        norm, opt = nn.BatchNorm1d(3), torch.optim.SGD(net.parameters(), 0.01)
        """
    loop = f"""
        for _ in range({steps}):
            opt.zero_grad()
            norm(net(torch.rand(4, 3, 8))).softmax(-1).log().mean().backward()
            opt.step()
        """
    tolist, lists = torch.Tensor.tolist, []
    with (
        pytest.MonkeyPatch.context() as patch,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        patch.setattr(torch.Tensor, "tolist", lambda t: lists.append(1) or tolist(t), raising=False)
        assert run(loop, setup, checked)[2] is None
    waits = ("aten::_local_scalar_dense", "aten::equal", "aten::nonzero")
    return len(lists) + sum(event.count for event in profile.key_averages() if event.key in waits)


def test_the_check_reads_from_the_device_at_most_three_times_a_step(monkeypatch):
    monkeypatch.setattr(digests, "_READ_AT_ONCE", ())  # as for tensors that are not on the CPU
    assert 0 < reads_in(10, True) - reads_in(10, False) <= 30


def test_the_right_weight_of_an_rnn_that_has_one_storage():
    setup = """
        rnn = nn.RNNCell(2, 2, bias=False)
        flat = torch.rand(8)
        rnn.weight_ih.data, rnn.weight_hh.data = flat[:4].view(2, 2), flat[4:].view(2, 2)
        """
    report = run(
        """
        loss = rnn(torch.ones(1, 2), torch.ones(1, 2, requires_grad=True)).sum()
        with torch.no_grad():
            rnn.weight_ih.mul_(2)
            rnn.weight_hh.mul_(2)
        loss.backward()
        """,
        setup,
    )[0]
    assert "`rnn.weight_hh`" in report.findings[0].headline
    assert blamed(report.findings[0].culprit) == "rnn.weight_hh.mul_(2)"


@pytest.fixture
def standard_library_at(monkeypatch):
    def move(folder):
        monkeypatch.setattr(source.sysconfig, "get_paths", lambda: {"stdlib": folder})
        source._standard_folders.cache_clear()

    yield move
    source._standard_folders.cache_clear()


def test_homebrews_library_is_reached_through_a_link(tmp_path, standard_library_at):
    (tmp_path / "Cellar").mkdir()
    (tmp_path / "opt").symlink_to(tmp_path / "Cellar")
    standard_library_at(str(tmp_path / "opt"))
    assert source.role_of(str(tmp_path / "Cellar" / "threading.py")) is Role.LIBRARY


def test_windows_spells_its_library_in_two_ways(monkeypatch, standard_library_at):
    monkeypatch.setattr(source, "os", type(os)("os"))
    vars(source.os).update(sep="\\", path=ntpath)
    standard_library_at("C:\\Python\\Lib")
    assert source.role_of("c:\\python\\lib\\threading.py") is Role.LIBRARY
    assert source.role_of("C:\\Python\\Library\\mine.py") is Role.USER


def test_a_report_path_keeps_its_backslashes(kernel, tmp_path):
    kernel.ok("%%autograd_check\npass")
    (tmp_path / "out").mkdir()
    kernel.ok("%autograd_report out\\bug.md")
    assert (tmp_path / "out\\bug.md").exists()


def test_windows_native_copy_is_diverted(kernel, tmp_path):
    kernel.ok("""
        import types
        winapi = sys.modules["_winapi"] = types.ModuleType("_winapi")
        winapi.CopyFile2 = lambda source, target, flags: copies.append(target)
        copies = open("a", "w").close() or []
        """)
    try:
        reply = kernel.fail(
            "winapi.CopyFile2('a', 'b', 0)\ny = torch.ones(2, requires_grad=True).exp()\ny += 1\ny.sum().backward()"
        )
    finally:
        kernel.ok("del sys.modules['_winapi']")
    assert reply.replay["status"] == "reproduced" and not (tmp_path / "b").exists()


@needs_compiler
@pytest.mark.frameworks
def test_the_last_good_state_goes_to_the_host_if_the_device_lacks_room(sim):
    sim.ok("""
        net, x = nn.Linear(1024, 1024).to("sim"), torch.ones(2, 1024, device="sim")
        opt = torch.optim.SGD(net.parameters(), 0.1)
        device.capacity.value = device.used.value + 11 * 2**20
        %autograd_watch on
        """)
    sim.ok("""
        for i in range(14):
            if i == 11: good = net.weight.detach().cpu().flatten()
            opt.zero_grad(); (net(x) * (i - 11)).square().sum().sqrt().backward(); opt.step()
        """)
    assert "4 MB in the host's memory" in sim.report()["bad_step"]["state"]
    sim.ok("%autograd_rewind")
    assert sim.value("torch.equal(net.weight.cpu().flatten(), good)")
