"""`torchapi/patch_points.py` lists every attribute of torch that is replaced, and checks each."""

import importlib.util

import pytest
import torch
import torch._dynamo  # some of the points exist only once it is imported

from ipy_autograd.patches import Patches
from ipy_autograd.replay import allowlist
from ipy_autograd.torchapi import internals, ops, patch_points

from . import sweep

CELLS = [
    "import torch\nw = torch.nn.Parameter(torch.ones(3, 2))",
    "%autograd_probe torch.nn.Linear(2, 2)(w.detach())",
    "%autograd_watch on\nfor i in range(50): w.sum().backward()",
    "y = w.exp()\ny += 1\ny.sum().backward()",
]


def listed():
    tables = [value for name, value in vars(patch_points).items() if name.isupper()]
    tables += [
        patch_points.inplace_methods(ops.INPLACE_OPERATORS),
        patch_points.optimizer_kernels(),
        patch_points.compiled_region_switch(),
        patch_points.frame_compilation(),
        patch_points.group_changes(),
        patch_points.flex_attention(),
        allowlist.unknown_methods(internals.NATIVE),
    ]
    points = (p for table in tables for p in (table if type(table) is list else [table]))
    return {point for point in points if type(point) is tuple}


def test_every_patch_of_torch_is_listed(monkeypatch):
    patched, original = set(), Patches.set

    def note(self, owner, name, value):
        home = owner.__module__ if isinstance(owner, type) else getattr(owner, "__name__", "")
        if home.partition(".")[0] == "torch" and "tensorboard" not in home:
            patched.add((owner, name))
        original(self, owner, name, value)

    monkeypatch.setattr(Patches, "set", note)
    assert sweep.play(CELLS, {}).report["findings"][0]["fixes"]
    assert patch_points.ENGINE in patched and patch_points.DATA in patched
    assert patched - listed() == set()


def test_a_missing_point_is_named(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_engine_run_backward")
    with pytest.raises(ImportError, match="has no `torch.autograd._engine_run_backward`"):
        patch_points.__spec__.loader.exec_module(
            importlib.util.module_from_spec(patch_points.__spec__)
        )
