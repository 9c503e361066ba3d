"""A plan, and running it. IPython's own `run_cell` would disturb the history and the reply."""

from __future__ import annotations

import ast
import asyncio
import inspect
import os
import shlex
import sys
import tokenize
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import syntax
from ..evidence import internals
from ..report import Frame
from ..source import Sources, Unit
from .workspace import CellRun


@dataclass
class Plan:
    """Whole cells to run again, or one piece of the failing cell."""

    cells: list[CellRun]
    closed: bool = False
    """The cells make everything that they use, so they start from the same values as before."""
    size: int = 0
    """Bytes of today's variables that the earlier cells would make a second time."""
    piece: Callable[[], Any] | None = None
    description: str = ""
    """What the piece is."""
    roots: list[Any] = field(default_factory=list)
    """What the piece can reach."""
    outer_frames: tuple[Frame, ...] = ()
    max_passes: int | None = None

    @property
    def seconds(self) -> float:
        return 0.0 if self.piece else sum(cell.seconds for cell in self.cells)

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(cell.number for cell in self.cells)


def compile_unit(unit: Unit, sources: Sources, tree: ast.Module | None = None) -> types.CodeType:
    tree = tree or unit.tree
    assert tree is not None
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return compile(tree, sources.filename_for(unit), "exec", flags, dont_inherit=True)


def run_from_here(work: Any, *args: Any, **kwargs: Any) -> Any:
    """Recorded stacks end at this frame."""
    return work(*args, **kwargs)


class Program:
    """A plan, compiled."""

    def __init__(self, plan: Plan, namespace: dict[str, Any], sources: Sources) -> None:
        self.plan = plan
        self.namespace = namespace
        self.sources = sources
        self.codes = [] if plan.piece else [compile_unit(c.unit, sources) for c in plan.cells]

    def run(self) -> None:
        if self.plan.piece is not None:
            run_from_here(self.plan.piece)
            return
        self.namespace[syntax.MAGIC_CALL] = self._magic
        for cell, code in zip(self.plan.cells, self.codes, strict=True):
            with internals.unobserved():
                if cell.random is not None:
                    cell.random.restore()
                if cell.grad_mode is not None and cell is self.plan.cells[0]:
                    torch.set_grad_enabled(cell.grad_mode)
            try:
                self._run_cell(code)
            except Exception:
                if cell is self.plan.cells[-1] or not cell.failed:
                    raise

    def _run_cell(self, code: types.CodeType) -> None:
        if not code.co_flags & inspect.CO_COROUTINE:
            run_from_here(exec, code, self.namespace)
            return
        coroutine = eval(code, self.namespace)
        kernels, ours = asyncio._get_running_loop(), asyncio.new_event_loop()
        asyncio._set_running_loop(None)  # the kernel's loop is busy running us
        try:
            ours.run_until_complete(_awaited(coroutine))
        finally:
            asyncio._set_running_loop(kernels)
            ours.close()

    def _magic(self, text: str) -> None:
        """`%run` runs its script. Other magics and shell commands are skipped."""
        if not text.startswith("%run "):
            return
        words = shlex.split(text)[1:]
        shared = "-i" in words[:1]
        name, *arguments = words[shared:]
        path = os.path.abspath(name if os.path.exists(name) else name + ".py")
        with tokenize.open(path) as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        scope = self.namespace if shared else {"__name__": "__main__", "__file__": path}
        sys.argv = [name, *arguments]
        sys.path.insert(0, os.path.dirname(path))
        exec(code, scope)
        self.namespace.update({k: v for k, v in scope.items() if not k.startswith("__")})


async def _awaited(coroutine: Any) -> None:
    await coroutine
