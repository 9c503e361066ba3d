"""A replay leaves the outside world alone, stops before what it cannot undo, and keeps its budgets."""

import re
import socket
import sqlite3
from pathlib import Path

import pytest

from .kernel import line_of
from .notebooks import in_step
from .test_replay_state import BUG

# In each, `n` counts the runs: whatever a second run wrote would say 2.
EFFECTS = {
    "torch.save": ("", "torch.save(n, 'out.pt'); assert torch.load('out.pt') == n"),
    "np.save": (
        "",
        "np.save('out.npy', n); np.savez('out.npz', a=n); np.array([n]).tofile('out.bin')",
    ),
    "open": (
        "",
        "open('out.txt', 'w').write(str(n))\nwith open('log.txt', 'a') as f: print(n, file=f)",
    ),
    "pathlib": (
        "from pathlib import Path",
        "Path('d/e').mkdir(parents=True); Path('d/e/f').write_text(str(n)); Path(f't{n}').touch()",
    ),
    "folders": ("", "os.makedirs('logs'); os.mkdir(f'run{n}')"),
    "atomic save": (
        "import shutil",
        "open('tmp', 'w').write(str(n)); os.replace('tmp', 'final'); shutil.copy('final', f'copy{n}')",
    ),
    "removal": (
        "import shutil\nfrom os import remove\nfor i in '12': open(i, 'w').close(); os.mkdir('d' + i); open('r' + i, 'w').close()",
        "remove(str(n)); shutil.rmtree(f'd{n}'); os.rename(f'r{n}', f'moved{n}')",
    ),
    "temporary files": (
        "import tempfile",
        "with tempfile.TemporaryDirectory() as d: torch.save(n, d + '/x')\ntempfile.TemporaryFile().close()",
    ),
    "open handles": (
        "import csv\nf = open('a.txt', 'w'); rows = open('b.csv', 'w'); w = csv.writer(rows)",
        "f.write(str(n)); f.flush(); w.writerow([n]); rows.flush()",
    ),
    "logging": (
        "import logging\nlog = logging.Logger('t'); log.addHandler(logging.FileHandler('t.log'))",
        "log.warning(n)",
    ),
    "commands": (
        "import subprocess",
        "!touch bang{n}\nos.system(f'touch system{n}'); subprocess.run(['touch', f'run{n}'], check=True)",
    ),
    "database": (
        "import sqlite3\ndb = sqlite3.connect('t.db'); db.execute('create table t (n)')",
        "db.execute('insert into t values (?)', (n,)); db.commit()",
    ),
    "workers": (
        "loader = torch.utils.data.DataLoader(torch.arange(8), batch_size=2, num_workers=1, shuffle=True)",
        "assert sum(int(batch.sum()) for batch in loader) == 28",
    ),
    "plots": (
        "import matplotlib.pyplot as plt",
        "plt.plot([n]); plt.savefig('p.png'); plt.show(); plt.plot([n])",
    ),
    "progress bars": (
        "import tqdm, tqdm.notebook",
        "for _ in tqdm.tqdm(range(2)): pass\nfor _ in tqdm.notebook.tqdm(range(2)): pass",
    ),
    "displays": (
        "import ipywidgets\nold = ipywidgets.IntText()",
        "print(n); display(n); display(ipywidgets.Button()); old.value = n",
    ),
    "tensorboard": (
        "from torch.utils.tensorboard import SummaryWriter\nold = SummaryWriter('old')",
        "old.add_scalar('n', n); old.flush()\nwith SummaryWriter(f'new{n}') as new: new.add_scalar('n', n)",
    ),
    "safetensors": (
        "from safetensors.torch import save_file",
        "save_file({'n': torch.tensor([n])}, 'out.safetensors')",
    ),
}
NEEDS_FRAMEWORKS = ("tensorboard", "safetensors")


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.frameworks] * (n in NEEDS_FRAMEWORKS)) for n in EFFECTS],
)
@pytest.mark.sampled(2)
def test_an_effect_is_not_repeated_and_the_culprit_is_found(kernel, tmp_path, name):
    setup, effect = EFFECTS[name]
    kernel.ok(f"%config AutogradCheck.auto_replay = False\nn = 0\n{setup}")
    kernel.fail(in_step(f"n += 1\n{effect}"))
    before = files_in(tmp_path)
    reply = kernel.ok("%autograd_replay")
    assert line_of(kernel.report()["findings"][0]["culprit"]) == "y += 1", reply.text
    assert files_in(tmp_path) == before
    ours = re.compile(r"[0-9a-f]{32}-(report|companion|sheet|bar)")
    shown = ((m, m["content"].get("transient", {}).get("display_id", "")) for m in reply.messages)
    others = [message for message, key in shown if not ours.fullmatch(key)]
    assert [m["content"] for m in others if m["msg_type"] != "comm_close"] == []
    assert kernel.ok("pass").messages == []


def test_rows_are_inserted_once(kernel, tmp_path):
    kernel.ok(EFFECTS["database"][0] + "\nn = 1")
    assert kernel.fail(in_step(EFFECTS["database"][1])).replay["status"] == "reproduced"
    assert sqlite3.connect(tmp_path / "t.db").execute("select count(*) from t").fetchone() == (1,)


def test_a_tracker_logs_one_run(kernel, tmp_path):
    (tmp_path / "wandb.py").write_text(
        "calls = []\ndef init(): calls.append('init')\ndef log(x): calls.append(x)\n"
    )
    kernel.ok(f"sys.path.insert(0, {str(tmp_path)!r})\nimport wandb\nfrom wandb import log")
    reply = kernel.fail(in_step("wandb.init(); log(1)"))
    assert kernel.value("[sys.path.pop(0), sys.modules.pop('wandb').calls][1]") == ["init", 1]
    assert reply.replay["status"] == "reproduced"


def test_no_second_connection(kernel):
    with socket.create_server(("127.0.0.1", 0)) as server:
        kernel.ok("import socket")
        reply = kernel.fail(in_step(f"socket.create_connection({server.getsockname()}).close()"))
        server.settimeout(0.2)
        server.accept()[0].close()
        with pytest.raises(TimeoutError):
            server.accept()
    assert (reply.replay["status"], reply.replay["reason"]) == (
        "stopped",
        "it would use the network",
    )


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import subprocess; subprocess.check_output(['true'])", "start a command"),
        ("import io; io.FileIO('raw', 'a').write(b'x')", "write to raw"),
        ("import threading; threading.Thread(target=int).start()", "start a thread"),
        ("input()", "ask for input"),
        ("try:\n    input()\nexcept BaseException:\n    pass", "ask for input"),
    ],
)
def test_it_stops_before_what_it_cannot_divert(kernel, code, reason):
    reply = kernel.fail(in_step(code), answer="yes")
    assert reply.replay["status"] == "stopped" and reason in reply.replay["reason"]
    assert len(reply.of("input_request")) == ("input" in code)
    assert reply.finding["culprit"] is None and "it will be recorded" in reply.text


@pytest.mark.parametrize(
    ("make", "use", "look"),
    [
        ("source = (i for i in range(9))", "next(source)", "next(source)"),
        (
            "import itertools\nsource = {'k': (itertools.count(),)}",
            "next(source['k'][0])",
            "next(source['k'][0])",
        ),
        (
            "source = iter(torch.utils.data.DataLoader(range(9)))",
            "next(source)",
            "int(next(source))",
        ),
        ("import queue\nsource = queue.Queue()", "source.put(0)", "source.qsize()"),
        (
            "import zlib\nsource = zlib.compressobj(); sizes = []",
            "sizes.append(source.compress(b'x'))",
            "len(sizes)",
        ),
    ],
)
def test_what_cannot_be_put_back_is_touched_only_when_asked(kernel, make, use, look):
    kernel.ok(make, silent=True)  # outside the history, so that no replay can make it afresh
    reply = kernel.fail(in_step(use))
    assert reply.replay["status"] == "stopped" and "`source`" in reply.replay["reason"]
    assert "%autograd_replay" in reply.text and "saved at version 0" in reply.text
    assert kernel.value(look) == 1


def test_an_asked_replay_says_what_it_risks(bare):
    bare.ok(
        "import torch\nsource = (i for i in range(9))\nopen('marker', 'w').close()",
        store_history=False,
    )
    bare.ok("%load_ext ipy_autograd")
    assert bare.fail(in_step("next(source)")).replay["status"] == "stopped"
    reply = bare.ok("%autograd_replay")
    assert any("will advance `source`" in text for text in reply.statuses)
    assert line_of(bare.report()["findings"][0]["culprit"]) == "y += 1"
    assert "It did advance `source`" in reply.text and "as the error left them" not in reply.text


def test_a_thread_that_runs_user_code_prevents_it(kernel):
    kernel.ok(
        "import threading\ndone = threading.Event()\nthreading.Thread(target=lambda: done.wait(), name='mine').start()"
    )
    reply = kernel.fail(BUG)
    kernel.ok("done.set()")
    assert reply.replay["status"] == "skipped" and "'mine'" in reply.replay["reason"]


def test_a_large_tensor_that_is_only_read_is_not_copied(kernel):
    kernel.ok(
        "%config AutogradCheck.memory_budget = 8\ndata = torch.empty(500_000_000); table = np.empty(50_000_000)"
    )
    assert kernel.fail(in_step("data[:4].sum(), table[:4].sum()")).replay["status"] == "reproduced"
    reply = kernel.fail(in_step("data[0] = 1"))
    kernel.ok("del data, table")
    assert reply.replay["status"] == "stopped"
    assert "would need 1.9 GB, over the memory budget of 8 MB" in reply.replay["reason"]


@pytest.mark.parametrize(
    "write", ["table[:4][0] += 1", "torch.from_numpy(table[2:9]).add_(1)", "table[:4].base[7] += 1"]
)
def test_a_write_to_a_part_of_a_large_array_is_put_back(kernel, write):
    kernel.ok("table = np.zeros(3_000_000)")
    reply = kernel.fail(
        in_step(f"before = table[:9].sum()\n{write}\nassert table[:9].sum() > before")
    )
    assert reply.replay["status"] == "reproduced"
    assert kernel.value("float(table.max())") == 1


def test_a_snapshot_must_fit_in_free_memory(kernel):
    kernel.ok("""
        from unittest import mock
        data = torch.zeros(10_000_000)
        scarce = mock.patch("ipy_autograd.replay.snapshot.budget.free_memory", lambda device: 2**20)
        scarce.start()
        """)
    reply = kernel.fail(in_step("data += 1"))
    kernel.ok("scarce.stop()")
    assert "cpu has only 1 MB free" in reply.replay["reason"]
    assert kernel.value("data[0].item()") == 1


ENDLESS = "n += 1; t += 1\nwhile n > 1:\n    pass"


def test_the_time_budget_ends_a_loop_without_torch_calls(kernel):
    kernel.ok("%config AutogradCheck.time_budget = 2.5\nn, t = 0, torch.zeros(1)")
    reply = kernel.fail(in_step(ENDLESS))
    assert (reply.replay["status"], reply.replay["reason"]) == ("stopped", "it ran out of time")
    assert any("s so far" in text for text in reply.statuses)
    assert kernel.value("[n, t.item()]") == [1, 1]


def test_an_interrupt_rolls_back(kernel):
    kernel.ok("%config AutogradCheck.time_budget = 200\nn, t = 0, torch.zeros(1)")
    reply = kernel.fail(in_step(ENDLESS), interrupt_at="s so far")
    assert reply.replay["reason"] == "you interrupted it"
    assert reply.content["ename"] == "RuntimeError" and len(reply.of("error")) == 1
    assert kernel.value("[n, t.item()]") == [1, 1]


def test_an_interrupt_in_a_step_of_ours_leaves_nothing_half_done(fresh):
    module = f"__import__('runpy').run_path({str(Path(__file__).with_name('interrupts.py'))!r})"
    tried, changed = fresh.value(f"{module}['harm'](('contextlib.py', 'undo.py'))")
    assert tried > 50 and changed == []


@pytest.mark.parametrize(
    "wait",
    ["await asyncio.sleep(1000 * (n - 1))", "pool.submit(time.sleep, 1000 * (n - 1)).result()"],
)
def test_the_time_budget_ends_a_wait_inside_a_call_of_ours(kernel, wait):
    kernel.ok("""
        %config AutogradCheck.time_budget = 1.5
        import asyncio, time
        from concurrent.futures import ThreadPoolExecutor
        n = 0
        """)
    reply = kernel.fail(in_step(f"n += 1\nwith ThreadPoolExecutor() as pool:\n    {wait}"))
    assert (reply.replay["status"], reply.replay["reason"]) == ("stopped", "it ran out of time")
    assert kernel.value("n") == 1


def test_a_trial_does_not_import_what_the_user_has_not(kernel, tmp_path):
    (tmp_path / "late.py").write_text("import os\nos.mkdir('figures')")
    kernel.ok(f"sys.path.insert(0, {str(tmp_path)!r})")
    reply = kernel.fail(BUG + "\nimport late")
    assert "before it would import `late`" in reply.finding["fixes"][0]["trial"]
    kernel.ok("import late\ndel sys.path[0], sys.modules['late']")
    assert (tmp_path / "figures").is_dir()


@pytest.mark.parametrize("write", ["np.add.at(mapped, [0], 1)", "mapped[0] += 1", "plain[0] += 1"])
def test_a_file_behind_an_array_is_not_written(kernel, tmp_path, write):
    kernel.ok("mapped = np.memmap('counts', 'uint8', 'w+', shape=2); plain = np.asarray(mapped)")
    reply = kernel.fail(in_step(write))
    assert reply.finding["culprit"] or "file-backed" in reply.replay["reason"]
    assert (tmp_path / "counts").read_bytes() == b"\x01\x00"


@pytest.mark.parametrize(("name", "status"), [("Counting", "reproduced"), ("Tally", "stopped")])
def test_a_torchscript_object_is_left_as_it_was(kernel, tmp_path, name, status):
    (tmp_path / f"scripted_{name}.py").write_text(
        "import torch\n"
        "class Tally:\n"
        "    def __init__(self): self.n = 0\n"
        "    def forward(self): self.n += 1; return self.n\n"
        "class Counting(torch.nn.Module):\n"
        "    def __init__(self): super().__init__(); self.tally = Tally()\n"
        "    def forward(self): return self.tally.forward()\n"
    )
    kernel.ok(f"sys.path.insert(0, {str(tmp_path)!r})\nfrom scripted_{name} import {name}")
    kernel.ok(f"counter = torch.jit.script({name}())")
    assert kernel.fail(in_step("counter.forward()")).replay["status"] == status
    assert kernel.value("counter.forward()") == 2
