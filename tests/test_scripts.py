"""`check()`, the command line, and distributed runs."""

import json
import os
import subprocess
import sys

import pytest
import torch

import ipy_autograd

from .notebooks import ROOT

BUG = (
    "import torch\nx = torch.ones(3, requires_grad=True)\ny = x.exp()\ny += 1\ny.sum().backward()\n"
)


def command(folder, *arguments, launcher=()):
    line = [sys.executable, *launcher, "-m", "ipy_autograd", *arguments]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=200)


def test_check_in_pytest():
    x = torch.ones(3, requires_grad=True)
    with (
        pytest.raises(RuntimeError, match="inplace operation") as caught,
        ipy_autograd.check() as run,
    ):
        y = x.exp()
        y += 1
        y.sum().backward()
    assert run.report is ipy_autograd.last_report() is caught.value.autograd_report
    (frame,) = run.report.findings[0].culprit.frames
    assert (frame.file, frame.source.strip()) == (__file__, "y += 1")
    assert "`y` was overwritten" in str(run.report)
    assert sys.version_info < (3, 11) or "y += 1" in caught.value.__notes__[0]


def test_a_failing_script(tmp_path):
    (tmp_path / "my café").mkdir()
    source = "# -*- coding: latin-1 -*-\n" + BUG.replace("y += 1", "é = 'é'; y += 1")
    (tmp_path / "my café" / "train.py").write_bytes(source.replace("\n", "\r\n").encode("latin-1"))
    done = command(tmp_path, "--report", "r.json", "--report", "r.html", "my café/train.py")
    assert done.returncode == 1 and "run_backward" not in done.stderr
    assert (
        done.stderr.count("autograd: `y` was overwritten") == 1 and "é = 'é'; y += 1" in done.stderr
    )
    frame = json.loads((tmp_path / "r.json").read_text())["findings"][0]["culprit"]["frames"][-1]
    assert (frame["line"], frame["file"]) == (5, str(tmp_path / "my café" / "train.py"))
    assert sys.version_info < (3, 11) or frame["span"] == [5, 9, 5, 15]
    assert "<svg" in (tmp_path / "r.html").read_text()


def test_a_script_runs_as_python_would_run_it(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "helper.py").write_text("")
    source = "import helper, pickle, sys\nclass A: pass\npickle.dumps(A())\nprint(__name__, sys.argv, sys.path[0])\nsys.exit(7)"
    (tmp_path / "src" / "s.py").write_bytes(b"\xef\xbb\xbf" + source.encode())
    done = command(tmp_path, "src/s.py", "--report", "-x")
    assert done.stdout == f"__main__ ['src/s.py', '--report', '-x'] {tmp_path / 'src'}\n"
    assert done.returncode == 7 and "no faults found" in done.stderr


FINALIZER = """
from tests import sweep
from tests.notebooks import in_step
setup = '''
import gc, faulthandler, torch
class Handle:
    def __init__(self): self.cycle = self
    def __del__(self): faulthandler.is_enabled()
def nothing(): pass
gc.set_threshold(1, 10**9, 10**9)
'''
step = "gc.disable(); Handle(); gc.enable(); nothing()"
run = sweep.play([setup, in_step(step)], {"try_fixes": False})
assert run.report and "Error in callback" not in run.printed, run.printed
assert run.report["replay"]["status"] == "stopped", run.printed
"""


def test_a_finalizer_that_stops_a_replay_does_not_crash_python():
    environment = os.environ | {"PYTHONMALLOC": "debug"}  # which overwrites freed memory
    subprocess.run([sys.executable, "-c", FINALIZER], env=environment, cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        (BUG.replace("y += 1", "y.data += 1"), 1, "the gradient is wrong"),
        ("pass", 0, "no faults"),
        ("1 / 0", 1, "ZeroDivisionError"),
    ],
)
def test_exit_status(tmp_path, source, status, said):
    (tmp_path / "s.py").write_text(source)
    done = command(tmp_path, "s.py")
    assert done.returncode == status and said in done.stderr and "ipy_autograd/" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["gone.py"], "cannot read gone.py"),
        (["-m", "gone"], "there is no module gone"),
        (["-m", "gone.inner"], "cannot find the module"),
        (["."], "cannot read ."),
        (["bad.py"], "bad.py, line 1 is not valid Python"),
        (["binary.py"], "is not valid Python"),
        (["--report", "r.pdf", "good.py"], "end it in .html, .md or .json"),
        (["--report", "no/r.md", "good.py"], "does not exist"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, arguments, said):
    (tmp_path / "bad.py").write_text("def (")
    (tmp_path / "binary.py").write_bytes(b"\xff\0\xfe")
    (tmp_path / "good.py").write_text("print('ran')")
    done = command(tmp_path, *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (
        2,
        "",
        1,
    ) and said in done.stderr


TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]
DISTRIBUTED = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()))
for step in range(3):
    y = model(torch.ones(1, 2))
    if step == 1 and dist.get_rank() == 0:
        y += 1
    if step == 1 and dist.get_rank() == 1 and BOTH:
        y *= 2
    y.sum().backward()
"""


@pytest.mark.parametrize("both", [True, False])
@pytest.mark.sampled(2)
def test_each_rank_reports_its_own_failure(tmp_path, monkeypatch, both):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (tmp_path / "train.py").write_text(DISTRIBUTED.replace("BOTH", str(both)))
    done = command(tmp_path, "--report", "r.json", "train.py", launcher=TORCHRUN)
    assert done.returncode != 0
    for rank, line in enumerate(["y += 1", "y *= 2"][: 1 + both]):
        report = json.loads((tmp_path / f"r.rank{rank}.json").read_text())
        assert report["findings"][0]["culprit"]["frames"][-1]["source"].strip() == line
        assert f"[rank{rank}] autograd: `y` was overwritten" in done.stderr
    ranks = [
        line[:7] for line in done.stderr.splitlines() if line.startswith(("[rank0] ", "[rank1] "))
    ]
    assert sum(a != b for a, b in zip(ranks, ranks[1:], strict=False)) <= 1


TWO_HEADS = """
import torch, torch.distributed as dist
from torch.utils.checkpoint import checkpoint
dist.init_process_group("gloo")
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.aux = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    def forward(self, x):
        return FORWARD
model = torch.nn.parallel.DistributedDataParallel(Net())
for step in range(3):
    main, aux = model(torch.ones(1, 2, requires_grad=True))
    loss = main.sum()
    (loss / 4).backward()
"""


@pytest.mark.parametrize(
    ("forward", "culprit"),
    [
        ("self.main(x), self.aux(x)", "loss = main.sum()"),
        (
            "checkpoint(self.main, self.main(self.aux(x)), use_reentrant=True), 0",
            "return checkpoint(",
        ),
    ],
)
@pytest.mark.sampled(2)
def test_ddp_on_two_ranks(tmp_path, monkeypatch, forward, culprit):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (tmp_path / "train.py").write_text(TWO_HEADS.replace("FORWARD", forward))
    done = command(tmp_path, "--report", "r.json", "train.py", launcher=TORCHRUN)
    reports = list(tmp_path.glob("r.rank*.json"))  # torchrun ends a rank that is slower to fail
    assert reports, done.stderr
    for path in reports:
        (finding,) = json.loads(path.read_text())["findings"]
        assert finding["kind"] == "ddp-reduction" and "`model.module." in finding["headline"]
        assert (
            (finding["culprit"] or {"frames": [{"source": ""}]})["frames"][-1]["source"]
            .strip()
            .startswith(culprit)
        ), done.stderr


MODULE = """
import argparse, multiprocessing, sys
from . import NAME
def work(n): return n, __name__
if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--report"), parser.add_argument("-m")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(parser.prog, parser.parse_args(), sys.argv, sys.path[0], __spec__.name, NAME, pool.map(work, [1]))
"""


def test_a_module_sees_what_it_sees_under_python(tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg" / "__init__.py").write_text("import sys\nprint(sys.argv)\nNAME = 'n'")
    (tmp_path / "pkg" / "train.py").write_text(MODULE)
    arguments = "-m", "pkg.train", "--report", "theirs", "-m", "x"
    plain = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)
    done = command(tmp_path, "--watch", *arguments)
    assert (done.returncode, done.stdout) == (0, plain), done.stderr


@pytest.mark.frameworks
def test_hydra_finds_its_config_and_cannot_hide_the_error(tmp_path):
    (tmp_path / "config.yaml").write_text("size: 3")
    body = "".join(f"    {line}\n" for line in BUG.splitlines())
    (tmp_path / "s.py").write_text(
        f"import hydra\n@hydra.main('.', 'config', None)\ndef main(c):\n    print(c.size)\n{body}main()"
    )
    done = command(tmp_path, "s.py", "size=5")
    assert (done.returncode, done.stdout) == (1, "5\n") and "^ written here" in done.stderr


def test_a_process_group_of_one_is_no_obstacle(kernel):
    kernel.ok(
        "import torch.distributed as dist\ndist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "big = torch.zeros(1_000_000); n = 0",
        silent=True,
    )
    reply = kernel.fail(
        "n += 1; dist.all_gather([big], torch.full_like(big, n)); dist.barrier()\n" + BUG
    )
    kernel.ok("dist.destroy_process_group()")
    assert reply.replay["status"] == "reproduced" and kernel.value("big[0].item()") == 1


def test_terminal_ipython(tmp_path):
    line = [
        sys.executable,
        "-m",
        "IPython",
        "--ext=ipy_autograd",
        "--no-banner",
        "--simple-prompt",
        "--HistoryManager.enabled=False",
        f"--ipython-dir={tmp_path}",
    ]
    done = subprocess.run(line, input=BUG, capture_output=True, text=True, timeout=200)
    assert "Replayed cells 3, 4, 5" in done.stdout and "Fix 1 (same result)" in done.stdout


def test_no_replay_runs_nothing_twice(tmp_path):
    (tmp_path / "s.py").write_text(
        "import torch\nw = torch.ones(2, requires_grad=True)\nopt = torch.optim.SGD([w], 1e-3)\n"
        "for step in range(31):\n    opt.zero_grad()\n"
        "    (w * (step - 30)).square().sum().sqrt().backward()\n    opt.step()"
    )
    assert (
        "Not replayed: auto_replay is off"
        in command(tmp_path, "--watch", "--no-replay", "s.py").stderr
    )
    assert command(tmp_path, "--fix", "--no-replay", "s.py").returncode == 2
