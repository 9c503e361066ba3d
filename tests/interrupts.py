"""Run in a kernel: interrupts one replay after another, each at a later place in our own code."""

import asyncio
import logging
import signal
import sys
from importlib.machinery import SourceFileLoader
from unittest import mock

import torch

from ipy_autograd import rules
from ipy_autograd.code.source import Sources, Unit
from ipy_autograd.record.recorder import RuleSet
from ipy_autograd.replay.guard.callguard import CallGuard
from ipy_autograd.replay.plans import CellPlan
from ipy_autograd.replay.progress import FailurePoint
from ipy_autograd.replay.transaction import Replayer
from ipy_autograd.replay.workspace import Budget, CellRun, Workspace
from ipy_autograd.torchapi import internals, patch_points

CELL = "old.mul_(2)\nbox.hidden.mul_(2)\nwith torch.no_grad():\n    w.add_(1)\n(old.exp() * w).sum().backward()"
OBSERVERS = [kind for rule in rules.by_kind().values() for kind in rule.observers]


def state(variables):
    old, w, hidden = variables["old"], variables["w"], variables["box"].hidden
    return {
        "event loop": asyncio._get_running_loop(),
        "engine": (getattr(*patch_points.ENGINE), torch._C._is_multithreading_enabled()),
        "imports": SourceFileLoader.get_code,
        "hooks": (sys.gettrace(), sys.getprofile(), internals.modes()),
        "modes": (torch.is_grad_enabled(), torch.is_anomaly_enabled()),
        "old": (old.tolist(), old._version, old.grad_fn),
        "hidden": (hidden.tolist(), hidden._version, hidden.grad_fn),
        "w": (w.tolist(), w._version, w.grad),
    }


def replay(variables, goal):
    """Returns the calls and returns that it passed, in order. At `goal`, it is interrupted."""
    places, on_event = {}, CallGuard._on_event

    def interrupting(guard, frame, event, arg):
        caller = frame.f_back
        place = frame.f_code, frame.f_lasti, event, caller.f_code, caller.f_lasti
        if place not in places and guard.watchdog._interruptible:
            places[place] = None
            if place == goal:
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        on_event(guard, frame, event, arg)

    cells = [CellRun(Unit(1, None, CELL))]
    workspace = Workspace(variables, Sources(lambda code: None), cells)
    replayer = Replayer(workspace, RuleSet(OBSERVERS, rules.classify), Budget(None, 2**30))
    plan = CellPlan(cells=cells, point=FailurePoint(True), files={"m.py": Unit(None, "m.py", "")})
    with mock.patch.object(CallGuard, "_on_event", interrupting):
        attempt = replayer.attempt(plan, "", lambda context: None)
    assert (attempt.stop is not None) == (goal in places), attempt.stop
    workspace.sources.close()
    return list(places)


def harm(files):
    """How many places in these files were tried, and all that was ever left changed."""
    w, box = torch.ones(2, requires_grad=True), logging.Filter()
    box.hidden = w + 2  # a snapshot skips the box, so this is protected in the middle of the run
    variables = {"torch": torch, "w": w, "old": w + 1, "box": box}
    replay(variables, None)  # which fills the caches
    places = [place for place in replay(variables, None) if place[0].co_filename.endswith(files)]
    changed = set()
    for place in places:
        before = state(variables)
        replay(variables, place)
        changed |= {key for key, value in state(variables).items() if value != before[key]}
        asyncio._set_running_loop(before["event loop"])  # or the kernel never answers again
    return len(places), sorted(changed)
