"""`python -m benchmarks`: measures the figures of docs/performance.md in real kernels.

The variants of a ratio alternate, so that both see the same machine.
"""

import argparse
import contextlib
import functools
import os
import platform
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.kernel import Kernel
from tests.notebooks import ROOT

ROUNDS = 25
TIMED = "started = time.perf_counter()\nfor _ in range({}):\n    step()\nseconds = time.perf_counter() - started"
STEP_ROUNDS = 8
IN_TURNS = """
seconds = 0
for turn in range({turns}):
    os.read(inbox, 1)
    started = time.perf_counter()
    for _ in range({steps}):
        step()
    seconds += time.perf_counter() - started
    os.write(outbox, b".")
"""
CHECK = "%%autograd_check\n"
SMALL_BUG = "model = nn.Sequential(nn.Linear(4, 8), nn.Tanh())\ny = model(torch.ones(2, 4))\ny += 1\ny.sum().backward()"
FIT = """
import random
model, loss_of = workloads.{model}
optimizer = torch.optim.Adam(model.parameters())
def fit(steps, fails):
    for step in range(steps):
        optimizer.zero_grad()
        buffer.append((step, [0.5]))
        sample = random.choice(buffer)
        loss_of(fails and step == steps - 1, sample).backward()
        optimizer.step()
buffer = [(i, [0.5]) for i in range({entries})]
globals().update({{f"v{{i}}": torch.ones(2) for i in range({variables})}})
fit(1, False)
started = time.perf_counter()
fit(2, False)
seconds = (time.perf_counter() - started) / 2
"""
PEAK = "__import__('resource').getrusage(0).ru_maxrss / 1024"


@contextlib.contextmanager
def kernel(load=True):
    with tempfile.TemporaryDirectory() as folder:
        made = Kernel(Path(folder))
        try:
            made.ok(
                f"import sys, time, torch, psutil\nfrom torch import nn\nsys.path.append({str(ROOT)!r})"
            )
            made.ok("from benchmarks import workloads\ntorch.set_num_threads(1)")
            made.ok("%load_ext ipy_autograd" if load else "pass")
            yield made
        finally:
            made.close()


def row(what, measured, target):
    print(f"| {what} | {measured} | {target} |", flush=True)


def medians(k, variants, rounds=ROUNDS):
    """Each variant is a list of cells, whose last sets `seconds`."""
    times = [[] for _ in variants]
    for _ in range(rounds + 1):
        for cells, found in zip(variants, times, strict=True):
            for cell in cells:
                k.ok(cell)
            found.append(k.value("seconds"))
    return [statistics.median(found[1:]) for found in times]


def idle():
    with kernel() as k:
        k.ok("step = workloads.mlp()")
        variants = [
            ["%unload_ext ipy_autograd", TIMED.format(500)],
            ["%load_ext ipy_autograd", TIMED.format(500)],
        ]
        off, on = medians(k, variants)
        row("Idle: MLP step, against no extension", f"{on / off:.2f}x", "1.00x")
        k.ok("""
            globals().update({f"name{i}": torch.ones(1) for i in range(10_000)})
            hook = get_ipython().magics_manager.registry["AutogradMagics"].hook
            from IPython.core.interactiveshell import ExecutionResult
            result = ExecutionResult(get_ipython().last_execution_result.info)
            import threading
            def cells():
                for _ in range(500):
                    hook.pre_run_cell(result.info), hook.post_run_cell(result)
            thread = threading.Thread(target=cells)  # on this one, they would count as part of a cell
            started = time.perf_counter()
            thread.start(), thread.join()
            seconds = (time.perf_counter() - started) / 500
            """)
        row(
            "Idle: added to each cell, 10,000 names", f"{k.value('seconds') * 1e3:.2f} ms", "0.5 ms"
        )
    with kernel(load=False) as k:
        k.ok(
            "started = time.perf_counter()\n%load_ext ipy_autograd\nseconds = time.perf_counter() - started"
        )
        row("`%load_ext`", f"{k.value('seconds'):.2f} s", "0.15 s")


@contextlib.contextmanager
def two_kernels():
    """They share one core, and hand each other a byte through two pipes to say whose turn it is."""
    with tempfile.TemporaryDirectory() as folder, kernel() as one, kernel() as other:
        pipes = [os.path.join(folder, name) for name in "ab"]
        for pipe in pipes:
            os.mkfifo(pipe)
        for k, paths in ((one, pipes), (other, pipes[::-1])):
            k.ok(f"import os\ninbox, outbox = (os.open(path, os.O_RDWR) for path in {paths})")
            k.ok("os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})")
        one.ok("os.write(outbox, b'.')")
        yield one, other


def against_plain(kernels, turns, steps, before="pass", head="", after="pass"):
    """The median ratio of a variant to plain steps. The speed of a shared machine changes from one
    second to the next, so the two run in short turns. The kernels swap parts after each round."""
    cell, ratios = IN_TURNS.format(turns=turns, steps=steps), []
    with ThreadPoolExecutor() as pool:
        for index in range(STEP_ROUNDS + 2):
            plain, changed = kernels if index % 2 else kernels[::-1]
            changed.ok(before)
            list(pool.map(Kernel.ok, (plain, changed), (cell, head + cell)))
            changed.ok(after)
            ratios.append(changed.value("seconds") / plain.value("seconds"))
    return f"{statistics.median(ratios[2:]):.2f}x"


def check():
    anomaly = "torch.autograd.set_detect_anomaly({})"
    with two_kernels() as kernels:
        for name, turns, steps, target in (
            ("mlp", 100, 20, 1.25),
            ("rnn", 200, 2, 1.4),
            ("transformer", 30, 1, 1.04),
        ):
            for k in kernels:
                k.ok(f"step = workloads.{name}()")
            run = functools.partial(against_plain, kernels, steps=steps)
            figures = {
                "anomaly mode": run(
                    turns // 10, before=anomaly.format(True), after=anomaly.format(False)
                ),
                "check": run(turns, head=CHECK),
                "watch": run(turns, before="%autograd_watch on", after="%autograd_watch off"),
            }
            measured = ", ".join(f"{what} {ratio}" for what, ratio in figures.items())
            row(f"Step time against plain: {name}", measured, f"watch {target}x")


def deep():
    """A cell of 30 steps is timed as the front end sees it, with all that is done before and after."""
    for name in ("thin_llama", "thin_resnet"):
        with kernel() as k:
            k.ok(f"step = workloads.{name}()")
            cells = {"plain": [], "watch": [], "check": []}
            for _ in range(6):
                for way, times in cells.items():
                    k.ok(f"%autograd_watch {'on' if way == 'watch' else 'off'}")
                    started = time.perf_counter()
                    k.ok(CHECK * (way == "check") + TIMED.format(30))
                    times.append(time.perf_counter() - started)
            plain, watched, checked = (min(times[1:]) for times in cells.values())
            measured = f"watch {watched / plain:.2f}x, check {checked / plain:.2f}x"
            row(f"A cell of 30 steps against plain: {name}", measured, "1.25x and 2.5x")
            wait = seconds_to(k.fail("step(fails=True)"), "Fix 1")
            row(
                f"Line and tried fix: {name}",
                f"{wait:.1f} s, {30 * wait / plain:.0f} steps",
                "30 steps",
            )


def growth():
    """Each job at its usual size and at ten times that."""
    checked = CHECK + TIMED.format(1)
    jobs = {
        "nodes": (10_000, lambda n: [f"step = workloads.chain({n})", checked]),
        "steps of `create_graph=True`": (
            100,
            lambda n: [f"step = workloads.unrolled({n})", checked],
        ),
        "lines in the file of a finding": (
            200,
            lambda n: [f"seconds = workloads.finding_in_file({n})"],
        ),
    }
    with kernel() as k:
        for what, (size, cells) in jobs.items():
            small, large = medians(k, [cells(size), cells(10 * size)], 3)
            row(f"Check: {10 * size:,} {what}, against {size:,}", f"{large / small:.1f}x", "10x")


def memory():
    peaks = []
    for head in ("", CHECK):
        with kernel() as k:
            k.ok("step = workloads.transformer()")
            k.ok(head + TIMED.format(10))
            peaks.append(k.value(PEAK))
    row("Check: peak memory, transformer", f"{peaks[1] / peaks[0]:.2f}x plain", "1.15x plain")
    for name, head, steps in (("Check", CHECK, 20_000), ("Watch", "%autograd_watch on\n", 100_000)):
        with kernel() as k:
            k.ok("step = workloads.mlp(); sizes = []")
            k.ok(
                f"{head}for i in range(1, {steps + 1}):\n    step()\n    if i in ({steps // 10}, {steps}):\n        sizes.append(psutil.Process().memory_info().rss)",
                timeout=600,
            )
            early, late = k.value("sizes")
            row(
                f"{name}: memory at step {steps:,}, against {steps // 10:,}",
                f"{late / early:.3f}x",
                "flat",
            )


def seconds_to(reply, wanted):
    """From the error's message to the first panel that contains a text."""
    error = next(m for m in reply.messages if m["msg_type"] == "error")
    shown = (
        m for m in reply.messages if wanted in m["content"].get("data", {}).get("text/plain", "")
    )
    return next(shown)["received"] - error["received"]


def answer():
    found = []
    for _ in range(5):
        with kernel() as k:
            reply = k.fail(SMALL_BUG)
            found.append(
                [seconds_to(reply, text) for text in ("autograd:", "written here", "Fix 1")]
            )
    first, diagnosis, fixes = map(statistics.median, zip(*found, strict=True))
    row("A kernel's first error: first facts", f"{first:.2f} s", "0.3 s")
    row("A kernel's first error: diagnosis with graph", f"{diagnosis:.2f} s", "1 s")
    row("A kernel's first error: tried fixes", f"{fixes:.2f} s", "")


def wait_for_line(model="faulty(16, 2)", cells=30, variables=1000, entries=10_000, steps=100):
    """In a new kernel: the seconds from the error to the line, and those of a plain step."""
    with kernel() as k:
        for i in range(cells):
            k.ok(f"value{i} = torch.ones(2) * {i}")
        k.ok("%config AutogradCheck.try_fixes = False")
        k.ok(FIT.format(model=model, variables=variables, entries=entries), timeout=600)
        reply = k.fail(f"fit({steps}, True)", timeout=600)
        return seconds_to(reply, "written here"), k.value("seconds")


def replay():
    def median(**sizes):
        return [
            statistics.median(x)
            for x in zip(*(wait_for_line(**sizes) for _ in range(3)), strict=True)
        ]

    usual, step = median()
    row("Line, toy model", f"{usual:.2f} s, of {3 * step + 1:.2f} allowed", "3 steps + 1 s")
    for what, size in {
        "cells": 300,
        "variables": 10_000,
        "entries": 100_000,
        "steps": 1000,
    }.items():
        row(
            f"Line with {size:,} {what}, against a tenth",
            f"{median(**{what: size})[0] / usual:.2f}x",
            "1.5x",
        )
    wait, step = median(model="faulty(768, 12)", steps=2)
    row("Line, 85M weights", f"{wait:.1f} s, {wait / step:.1f} steps", "3 steps + 1 s")


def replay_memory():
    """The peak of a failing run, with and without its replay."""
    peaks = []
    for setting in (False, True):
        with kernel() as k:
            k.ok(f"%config AutogradCheck.auto_replay = {setting}")
            k.ok("%config AutogradCheck.try_fixes = False")
            k.ok(FIT.format(model="faulty(768, 12)", variables=0, entries=2), timeout=600)
            k.fail("fit(2, True)", timeout=600)
            peaks.append(k.value(PEAK))
            allowed = (
                k.value("workloads.bytes_of_step(model, lambda: loss_of(False, None))") / 2**20
            )
    measured = f"{peaks[1] - peaks[0]:.0f} MB, of {allowed:.0f} allowed"
    row("Replay: extra peak memory, 85M weights", measured, "a step's activations and gradients")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    every = idle, check, deep, growth, memory, answer, replay, replay_memory
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(parts)}")
    parser.add_argument("--device", default="cpu", help="on which the workloads make their tensors")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    os.environ["BENCHMARK_DEVICE"] = options.device
    print(
        f"{platform.platform()}, {os.cpu_count()} cores, {options.device}, {time.strftime('%Y-%m-%d')}\n"
    )
    print("| figure | measured | target |\n|---|---|---|")
    for name in options.parts or parts:
        parts[name]()
