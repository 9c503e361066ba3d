"""What we assume of torch, CUDA, Colab and VS Code. Where the real thing is missing, it is imitated."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from ipy_autograd.code import source
from ipy_autograd.replay.randomness import RandomState

from . import sweep
from .notebooks import in_step
from .programs import blamed, run

BUG = "y = torch.ones(3, requires_grad=True).exp()\ny += 1\ny.sum().backward()"


def culprit(played):
    site = played.report["findings"][0]["culprit"]
    return site and site["frames"][-1]["source"].strip()


def after(expression):
    return lambda shell: eval(expression, shell.user_ns)


def test_a_finalizer_that_an_inspector_delays_does_not_run():
    """Colab copies the variables on a thread of its own."""
    setup = """import gc, os, sys, torch
sys.inspected = []
class Run:
    def __del__(self): open("removed", "w").close()
"""
    cell = in_step("run = Run(); vars(sys)['inspected'].append(run)")
    look = after(
        "(sys.inspected.clear(), gc.collect(), os.path.exists('removed'), setattr(Run, '__del__', int))[2]"
    )
    assert sweep.play([setup, cell], {}, look=look).seen is False


def test_a_librarys_ctypes_call_stops_the_replay(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages" / "poke").mkdir(parents=True)
    (folder / "__init__.py").write_text(
        "import ctypes\nlib = ctypes.CDLL(None)\ndef poke(t, n): lib.memset(ctypes.c_void_p(t.data_ptr()), n, 1)\n"
    )
    monkeypatch.syspath_prepend(folder.parent)
    cells = [
        "import poke, torch\nt, n = torch.zeros(2**22, dtype=torch.uint8), 0",
        in_step("n += 1; poke.poke(t, n)"),
    ]
    assert sweep.play(cells, {}, look=after("t[0].item()")).seen == 1


@pytest.mark.parametrize(
    ("first", "second", "look"),
    [
        ("torch.use_deterministic_algorithms(True)", "torch.use_deterministic_algorithms(False, warn_only=True)", "torch.is_deterministic_algorithms_warn_only_enabled()"),
        ("D.set_default_validate_args(False)", "D.set_default_validate_args(True)", "D._validate_args"),
        ("torch.backends.cudnn.conv.fp32_precision = 'ieee'", "torch.backends.cudnn.conv.fp32_precision = 'tf32'", "torch.backends.cudnn.conv.fp32_precision == 'tf32'"),
    ],
)  # fmt: skip
def test_a_switch_that_a_replayed_cell_sets_is_put_back(first, second, look):
    start, write, backward = BUG.split("\n")
    cells = [
        "import torch\nD = torch.distributions.Distribution",
        f"{first}\n{start}\n{write}",
        second,
        backward,
    ]
    played = sweep.play(cells, {}, look=after(look))
    torch.use_deterministic_algorithms(False)
    assert played.seen and culprit(played) == write and played.report["replay"]["restored"]


@pytest.mark.parametrize(
    ("use", "look", "wanted"),
    [
        ("pixels[0, 0] += 1", "image.getpixel((0, 0))", 1),
        ("n += 1; draw.point((0, 0), n)", "image.getpixel((0, 0))", 1),
        (
            "n += 1; torch.from_file(f'{n}.bin', shared=True, size=2)",
            "os.path.exists('2.bin')",
            False,
        ),
    ],
)
def test_handles_into_native_memory_are_not_used_again(use, look, wanted):
    pytest.importorskip("PIL")
    setup = "import os, torch\nfrom PIL import Image, ImageDraw\nimage = Image.new('L', (1, 1))\npixels, draw, n = image.load(), ImageDraw.Draw(image), 0"
    assert sweep.play([setup, in_step(use)], {}, look=after(look)).seen == wanted


def test_a_kernel_of_torch_may_call_any_library(monkeypatch):
    """From 2.13, some CUDA ops are Triton kernels that torch launches from Python."""
    scope, path = {"__name__": "torch._native.ops"}, torch.__path__[0] + "/_native/ops/made_up.py"
    exec(compile("import os\ndef kernel(): os.getloadavg(); os.sched_yield()", path, "exec"), scope)
    monkeypatch.setattr(torch, "made_up_kernel", scope["kernel"], raising=False)
    assert (
        culprit(sweep.play(["import os, torch", in_step("torch.made_up_kernel()")], {})) == "y += 1"
    )
    assert culprit(sweep.play(["import os, torch", in_step("os.sched_yield()")], {})) is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_that_is_not_deterministic_does_not_change_the_grade(dtype):
    setup = f"""import random, torch
x = torch.ones(64, dtype=torch.{dtype}, requires_grad=True)
import time
class Jitter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t): return t.clone()
    @staticmethod
    def backward(ctx, g): return g * (1 + 1e-3 * torch.randn(64, generator=torch.Generator().manual_seed(time.time_ns()))).to(g)
"""
    played = sweep.play([setup, "y = Jitter.apply(x).exp()\ny += 1\ny.sum().backward()"], {})
    assert played.report["findings"][0]["fixes"][0]["grade"] == "same-result"


def test_deterministic_mode_does_not_end_the_check():
    """On CUDA it refuses `median` with indices."""
    median = torch.Tensor.median
    with mock.patch.object(torch.Tensor, "median", lambda tensor: median(tensor)):
        report = run(
            "w = torch.ones(3, requires_grad=True); loss = w.square().sum()\nw.data.mul_(2)\nloss.backward()"
        )[0]
    assert blamed(report.findings[0].culprit) == "w.data.mul_(2)"


def test_the_replicas_of_data_parallel_are_replayed_in_turn():
    setup = """import torch
from torch.nn.parallel import parallel_apply
class Net(torch.nn.Linear):
    def forward(self, x):
        h = super().forward(x).tanh()
        h += 1
        return h
nets = [Net(2, 2), Net(2, 2)]
"""
    cell = "sum(parallel_apply(nets, [(torch.ones(2),)] * 2, devices=[0, 0])).sum().backward()"
    module = sys.modules["torch.nn.parallel.parallel_apply"]
    gpu = mock.MagicMock(wraps=torch, amp=torch.amp, Tensor=torch.Tensor)
    gpu.cuda, gpu.accelerator = mock.MagicMock(), mock.MagicMock()
    gpu.accelerator.current_accelerator.return_value = torch.device("cpu")
    gpu.device = torch.device
    with (
        mock.patch.object(module, "torch", gpu),
        mock.patch.object(module, "_get_device_index", lambda *a, **k: 0),
    ):
        played = sweep.play([setup, "%%autograd_check\n" + cell], {"try_fixes": False})
    assert played.report["findings"], played.printed
    assert culprit(played) == "h += 1"


def test_nothing_is_read_from_the_device_while_a_cuda_graph_is_captured():
    graph, reads = torch.cuda.CUDAGraph, []
    with (
        mock.patch.object(graph, "capture_begin", lambda self: reads.clear()),
        mock.patch.object(graph, "capture_end", lambda self: reads.append("end")),
        mock.patch.object(
            torch.Tensor,
            "tolist",
            lambda self, real=torch.Tensor.tolist: reads.append("read") or real(self),
        ),
    ):
        step = "torch.ones(2, requires_grad=True).log().sum().backward()"
        run(f"G = torch.cuda.CUDAGraph\nG.capture_begin(None)\n{step}\nG.capture_end(None)\n{step}")
    assert reads[:2] == ["end", "read"]


def test_a_device_that_has_failed_does_not_break_each_cell():
    broken = mock.Mock(side_effect=RuntimeError("CUDA error: device-side assert triggered"))
    with mock.patch.multiple(
        torch.cuda,
        is_initialized=lambda: True,
        get_rng_state_all=broken,
        get_rng_state=broken,
        device_count=lambda: 1,
    ):
        state = RandomState.capture()
    first = torch.rand(1)
    state.restore()
    assert torch.equal(first, torch.rand(1))


def test_the_marks_on_saved_tensor_hooks_stay():
    """Torch 2.14 tells its own checkpoint hooks by their attributes."""
    source = """
        pack = lambda t: t
        pack._checkpoint_internal = True
        with torch.autograd.graph.saved_tensors_hooks(pack, pack):
            top = torch._C._autograd._top_saved_tensors_default_hooks(False)[0]
        """
    assert run(source)[1]["top"]._checkpoint_internal


def test_a_package_in_a_plain_folder_is_not_the_users(tmp_path, monkeypatch):
    """As after `pip install --target`."""
    (tmp_path / "bars").mkdir()
    (tmp_path / "bars" / "__init__.py").touch()
    (info := tmp_path / "bars-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: bars\nVersion: 1.0\n")
    (info / "RECORD").write_text("bars/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert source.role_of(str(tmp_path / "bars" / "__init__.py")) is source.Role.LIBRARY
    assert source.role_of(str(tmp_path / "mine.py")) is source.Role.USER


def test_a_front_ends_background_thread_does_not_prevent_a_replay(kernel):
    """VS Code runs hovers on a thread, from code that is in no cell."""
    kernel.ok(
        "import threading\ndone = threading.Event()\nthreading.Thread(target=lambda: done.wait()).start()",
        silent=True,
    )
    reply = kernel.fail(BUG)
    kernel.ok("done.set()")
    assert reply.replay["status"] == "reproduced"


WORKERS = """
import logging, sys, torch, lightning as L
from ipy_autograd.integrations.lightning import AutogradCallback
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 3)
    def training_step(self, batch):
        out = self.net(batch).sigmoid()
        out *= 2
        return out.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp_notebook", callbacks=[AutogradCallback()], logger=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 3)))
"""


@pytest.mark.frameworks
def test_lightnings_notebook_workers_report_their_error(tmp_path):
    (tmp_path / "fit.py").write_text(WORKERS)
    done = subprocess.run([sys.executable, "fit.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "| out *= 2" in done.stdout + done.stderr and "[rank " in done.stdout + done.stderr


@pytest.mark.frameworks
def test_the_callback_imports_with_only_the_old_name_of_lightning():
    code = "import sys, importlib.util as u; f = u.find_spec; u.find_spec = lambda n, *a: None if n == 'lightning' else f(n, *a)\n"
    code += "from ipy_autograd.integrations.lightning import Callback; assert Callback.__module__.startswith('pytorch_lightning')"
    subprocess.run([sys.executable, "-c", code], check=True)
