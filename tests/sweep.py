"""Runs the cases in this one process, with and without the extension, and judges the reports.

Exit status: 0 unless a report is wrong, a session was changed or the extension met a bug of its own.
"""

import argparse
import collections
import contextlib
import faulthandler
import gc
import importlib.util
import io
import itertools
import os
import platform
import random
import re
import sys
import tempfile
from dataclasses import dataclass
from unittest import mock

import numpy
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from ipy_autograd import last_report

from .notebooks import all_cases

MINUTE = 60.0
QUIET = ("clean", "not-autograd")
VERDICTS = ("right", "unknown", "wrong", "not applicable")


@dataclass
class Run:
    """What came of one notebook."""

    error: tuple | None
    """The number of the cell that failed, and the type of its error."""
    state: dict
    report: dict | None
    printed: str
    seen: object = None
    """What `look` returned."""


def _fingerprint(value):
    if isinstance(value, torch.nn.Module):
        return [_fingerprint(t) for t in (*value.parameters(), *value.buffers())]
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    if value.is_inference():
        return value.cpu().numpy(force=True).tobytes()
    gradient = _fingerprint(value.grad) if value._base is None and value.is_leaf else None
    with torch.no_grad():
        return repr(value.detach().cpu().tolist()), value._version, value.requires_grad, gradient


def _shell():
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.xmode = "Minimal"
    return InteractiveShell.instance(config=config)


def play(cells, settings=None, device=None, look=None, slow=False):
    """Without `settings`, the extension is not loaded. `look` is given the shell at the end.

    With `slow`, each cell seems to take a minute, which is more than a replay may spend.
    """
    shell, shown, error, earlier = _shell(), io.StringIO(), None, last_report()
    _empty(shell)
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    with contextlib.ExitStack() as undo:
        folder = undo.enter_context(tempfile.TemporaryDirectory())
        undo.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        undo.enter_context(contextlib.redirect_stdout(shown))
        undo.enter_context(contextlib.redirect_stderr(shown))
        undo.callback(_tidy_up, shell)
        if device:
            undo.enter_context(torch.device(device))
        if settings is not None:
            budget = MINUTE - 1 if slow else 5 * MINUTE  # the machine may be busy
            shell.config.AutogradCheck = Config({"time_budget": budget, **settings})
            if slow:
                clock = mock.Mock(monotonic=itertools.count(step=MINUTE).__next__)
                undo.enter_context(mock.patch("ipy_autograd.notebook.history.time", clock))
            shell.run_line_magic("load_ext", "ipy_autograd")
            undo.callback(shell.run_line_magic, "unload_ext", "ipy_autograd")
        for number, cell in enumerate(cells, 1):
            result = shell.run_cell(cell, store_history=True)
            if not result.success:
                error = number, type(result.error_in_exec or result.error_before_exec).__name__
                break
        state = {k: _fingerprint(v) for k, v in shell.user_ns.items() if k[0] != "_"}
        report, seen = last_report(), look and look(shell)
    return Run(
        error, state, None if report is earlier else report.to_dict(), shown.getvalue(), seen
    )


def _tidy_up(shell):
    sys.last_value = sys.last_traceback = sys.last_exc = None
    torch.set_grad_enabled(True)
    torch.autograd.set_detect_anomaly(False)
    torch.distributions.Distribution.set_default_validate_args(True)  # compiling turns it off
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()
    _empty(shell)
    # In torch 2.10, a checkpoint that has failed leaves its hooks on until its frames are collected.
    if getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", bool)(False):
        gc.collect()


def _empty(shell):
    with mock.patch("gc.collect"):  # a collection takes longer than most cases
        shell.reset(new_session=True)


def ways_to_run(case):
    """By name, the cells: as they are if they raise, and with the last one checked."""
    checked = {"checked": [*case.cells[:-1], "%%autograd_check\n" + case.cells[-1]]}
    return {"hook": case.cells} | checked if case.raises else checked


def judge(case, way, plain, run):
    """A verdict, and the reason for any but "right"."""
    if "Error in callback" in run.printed or "a bug of its own" in run.printed:
        return "wrong", f"a bug of our own\n{run.printed}"
    if run.error != plain.error:
        return "wrong", f"{run.error} instead of {plain.error}\n{run.printed}"
    if changed := [k for k in plain.state | run.state if plain.state.get(k) != run.state.get(k)]:
        how = _difference(plain.state.get(changed[0]), run.state.get(changed[0]), changed[0])
        return "wrong", f"changed {', '.join(changed)}: {how}"
    findings = run.report["findings"] if run.report else []
    if not findings:
        return ("right", "") if case.kind in QUIET else ("unknown", "no finding")
    if findings[0]["kind"] != case.kind:
        return "wrong", f"reported {findings[0]['kind']}"
    line = "".join(f["source"] for f in (findings[0]["culprit"] or {}).get("frames", ())[-1:])
    if any(
        code in line for code in re.findall(r"(?:Pass|Call|Use) `(.+?)`", findings[0]["advice"])
    ):
        return "wrong", "the advice asks for what the line has"
    unknown = []
    for role, marks in case.marks.items():
        frames = [f for f in (findings[0][role] or {}).get("frames", ()) if f["cell"]]
        if marks and not frames:
            unknown.append(role)
        elif marks:
            cell, line = frames[-1]["cell"], frames[-1]["line"]
            if (cell - 1, line - (way == "checked" and cell == len(case.cells))) not in marks:
                return "wrong", f"the {role} is not line {line} of cell {cell}"
    reason = f"no {' or '.join(unknown)}. {run.report['replay']['reason'] or ''}"
    return ("unknown", reason) if unknown else ("right", "")


def check_case(case, fixes, device, slow=False):
    """The worst verdict of the ways to run it, with its reason."""
    plain = play(case.cells, device=device)
    if (plain.error and plain.error[0]) != (len(case.cells) if case.raises else None):
        return "not applicable", f"without the extension: {plain.error or 'no error'}"
    found = []
    for way, cells in ways_to_run(case).items():
        settings = {"try_fixes": fixes and (way == "hook" or not case.raises)}
        run = play(cells, settings, device, slow=slow)
        verdict, reason = judge(case, way, plain, run)
        found.append((verdict, reason and f"{way}: {reason}"))
    return max(found, key=lambda pair: VERDICTS.index(pair[0]))


def compare_threads(case, fixes, device):
    """Whether the whole report is the same when backward runs on a device's thread."""
    from .devices.simulated import device_thread

    def outcome(cells, settings):
        run = play(cells, settings, device)
        return run.error, _steady(run.report or {})

    for way, cells in ways_to_run(case).items():
        settings = {"try_fixes": fixes and way == "hook"}
        with device_thread():
            there = outcome(cells, settings)
        if there != (here := outcome(cells, settings)):
            return "wrong", f"{way}: {_difference(here, there)}"
    return "right", ""


def _steady(value):
    """Without what differs from run to run."""
    if isinstance(value, dict):
        return {
            k: _steady(v)
            for k, v in value.items()
            if k not in ("seconds", "anomaly_warning", "file")
        }
    return list(map(_steady, value)) if isinstance(value, list) else value


def _difference(one, other, path="report"):
    if type(one) is type(other) and type(one) in (list, tuple):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if type(one) is type(other) is dict and one != other:
        key = next(key for key in one | other if one.get(key) != other.get(key))
        return _difference(one.get(key), other.get(key), f"{path}.{key}")
    return f"{path} is {other!r:.300} instead of {one!r:.300}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases with one of these in their name")
    parser.add_argument("--device", help="the default device: cuda, mps, or the simulated sim")
    parser.add_argument("--device-thread", action="store_true", help=compare_threads.__doc__)
    parser.add_argument("--fixes", action="store_true", help="try the fixes too")
    parser.add_argument("--slow", action="store_true", help="as if each cell took a minute")
    parser.add_argument("--core", action="store_true", help="only cases that need no other library")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth case")
    options = parser.parse_args()
    faulthandler.enable()
    os.environ["IPY_AUTOGRAD_STRICT"] = "1"
    torch.set_num_threads(1)
    if options.device_thread or options.device == "sim":
        from .devices.simulated import install

        install()
    counts = collections.Counter()
    for case in all_cases()[:: options.every]:
        if options.words and not any(word in case.name for word in options.words):
            continue
        if case.needs and (options.core or not all(map(importlib.util.find_spec, case.needs))):
            verdict, reason = "not applicable", f"needs {' and '.join(case.needs)}"
        elif options.device_thread:
            verdict, reason = compare_threads(case, options.fixes, options.device)
        else:
            verdict, reason = check_case(case, options.fixes, options.device, options.slow)
        counts[verdict] += 1
        if reason:
            print(f"{verdict}: {case.name}: {reason}", flush=True)
    stack = (
        f"Python {platform.python_version()}, torch {torch.__version__}, {options.device or 'cpu'}"
    )
    print(f"{stack}: {', '.join(f'{counts[verdict]} {verdict}' for verdict in VERDICTS)}")
    return int(bool(counts["wrong"]) or not counts["right"] + counts["unknown"])


if __name__ == "__main__":
    sys.exit(main())
