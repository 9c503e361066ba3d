"""Runs a plan. IPython's own `run_cell` would disturb the history and the reply."""

from __future__ import annotations

import ast
import asyncio
import builtins
import contextlib
import functools
import inspect
import os
import shlex
import sys
import tokenize
import types
from collections.abc import Awaitable, Callable
from importlib.machinery import SourceFileLoader
from typing import Any

import torch

from .. import resuming, swapping
from ..code import syntax
from ..code.source import Sources, Unit
from ..patches import Function, Patches
from ..record.lines import LineTracer, Listener
from ..torchapi import internals
from .plans import CallPlan, CellPlan, Plan, SkippedStatement, StepPlan
from .progress import Progress
from .step_inputs import has_same_results
from .workspace import CellRun


def compile_unit(unit: Unit, sources: Sources, tree: ast.Module | None = None) -> types.CodeType:
    tree = tree or unit.tree
    assert tree is not None
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return syntax.compiled(tree, sources.filename_for(unit), flags=flags)


def _compile_file(unit: Unit, sources: Sources) -> types.CodeType:
    """Under its real name, so that libraries which look a function's file up still find it."""
    code = _code_of(unit)
    sources.adopt(code, unit)
    return code


@functools.lru_cache(4)
def _code_of(unit: Unit) -> types.CodeType:
    return syntax.compiled(unit.text, unit.file or "")


def run_from_here(work: Function, *args: object, **kwargs: object) -> object:
    """Recorded stacks end at this frame."""
    return work(*args, **kwargs)


class ReplayLoop(asyncio.SelectorEventLoop):
    """The event loop of one replay. Its tasks and timers end with it."""

    def discard(self) -> None:
        for task in asyncio.all_tasks(self):
            with contextlib.suppress(Exception):
                task.get_coro().close()
        self.close()


class CompiledPlan:
    """A plan, compiled."""

    def __init__(self, plan: Plan, namespace: dict[str, object], sources: Sources) -> None:
        self.plan = plan
        self.namespace = namespace
        self.sources = sources
        self.point = plan.point if isinstance(plan, CellPlan) else None
        self.codes = [self._compile(cell) for cell in plan.cells]
        self.call: Callable[[dict[str, object]], object] | None = None
        """What runs after the cells."""
        self.inputs: dict[str, object] = {}
        """The variables that it is given. The snapshot may put stand-ins in here."""
        if isinstance(plan, StepPlan):
            self.call, self.inputs = plan.step.compiled(sources), plan.step.inputs
        elif isinstance(plan, CallPlan):
            self.call, self.inputs = plan.call, dict(plan.variables)
        calls = plan.resumed if isinstance(plan, CellPlan) else ()
        self.resumed = [(frame, dict(frame.variables)) for frame in calls]
        """Each failed call that the cells go on with, and their own copy of its variables."""
        self.files = {path: _compile_file(unit, sources) for path, unit in plan.files.items()}
        self.has_same_results = True
        """The step has computed what its first run did, as far as that is known."""
        self.results: dict[str, object] = {}
        """The variables that the step of a function ended with."""
        self._loop = ReplayLoop()
        self._lines: dict[tuple[int, int], types.CodeType] = {}

    def _compile(self, cell: CellRun) -> types.CodeType:
        """Only as far as it ran, unless a trial is to get past that."""
        is_whole = cell is self.plan.cells[-1] and self.point
        tree = cell.part or (cell.unit.tree if is_whole else cell.tree_that_ran(self.sources))
        return compile_unit(cell.unit, self.sources, tree)

    def listen(self, listener: Listener) -> bool:
        """While it runs, follow the user's lines. Returns whether that is possible."""
        self._undo.callback(self._tracer.remove, listener)
        return self._tracer.add(listener)

    def run(self, lines: LineTracer, progress: Progress, at_mark: Callable[[str], None]) -> None:
        with Patches() as undo:
            self._undo, self._tracer = undo, lines
            undo.set(builtins, syntax.MARK, at_mark)
            if kernels := asyncio._get_running_loop():  # it is busy running us
                undo.callback(asyncio._set_running_loop, kernels)
                asyncio._set_running_loop(self._loop)
            if self.plan.is_diagnosed:
                self.listen(self._note_line)
            if self.files:
                undo.wrap(SourceFileLoader, "get_code", self._loaded_code, lambda: True)
                undo.wrap(swapping, "source_of_file", self._swapped_code, lambda: True)
            undo.set(resuming, "failed_call", self._failed_call)
            self.namespace[syntax.MAGIC_CALL] = self._magic
            if isinstance(self.plan, StepPlan):
                self.plan.resume(undo)
                self.plan.prepare()
            for cell, code in zip(self.plan.cells, self.codes, strict=True):
                is_last = cell is self.plan.cells[-1]
                self._start(cell)
                if is_last and self.point is not None:
                    progress.start(self.point, self.sources, undo, lines)
                try:
                    self._run_cell(code)
                except SkippedStatement:
                    pass
                except Exception:
                    if is_last or not cell.failed:
                        raise
            if self.call is not None:
                results: Any = run_from_here(self.call, self.inputs)
                if isinstance(self.plan, StepPlan):
                    self.results = results if self.plan.step.frame.is_function else {}
                    with internals.unobserved():
                        self.has_same_results = has_same_results(self.plan.step, results)

    def _failed_call(self, name: str, line: int) -> tuple[dict[str, object], dict[str, object]]:
        calls = self.resumed
        return next(
            (f.globals, own) for f, own in calls if (f.code.co_name, f.line) == (name, line)
        )

    def _loaded_code(self, original: Function, loader: SourceFileLoader, name: str) -> object:
        return self.files.get(loader.path) or original(loader, name)

    def _swapped_code(self, original: Function, path: str) -> object:
        if path not in self.files:
            return original(path)
        return self.plan.files[path].text, self.files[path]

    def _note_line(self, frame: types.FrameType, lasti: int, is_new_line: bool) -> None:
        if is_new_line:
            self._lines[id(frame.f_code), frame.f_lineno] = frame.f_code

    def lines_run(self) -> set[tuple[Unit, int]]:
        found = ((self.sources.locate(code), line) for (_, line), code in self._lines.items())
        return {(unit, line + shift) for (unit, shift), line in found}

    def close(self) -> None:
        self._loop.discard()
        self.results = {}

    def _start(self, cell: CellRun) -> None:
        with internals.unobserved():
            if cell.random is not None:
                cell.random.restore()
            first = next(one for one in self.plan.cells if one.part is None or one is cell)
            if cell.grad_mode is not None and cell is first:
                torch.set_grad_enabled(cell.grad_mode)

    def _run_cell(self, code: types.CodeType) -> None:
        if not code.co_flags & inspect.CO_COROUTINE:
            run_from_here(exec, code, self.namespace)
            return
        coroutine, running = eval(code, self.namespace), asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        try:
            self._loop.run_until_complete(_awaited(coroutine))
        finally:
            asyncio._set_running_loop(running)

    def _magic(self, text: str) -> None:
        """`%run` runs its script. Other magics and shell commands are skipped."""
        if not text.startswith("%run "):
            return
        words = _words(text)[1:]
        shared = "-i" in words[:1]
        name, *arguments = words[shared:]
        path = os.path.abspath(name if os.path.exists(name) else name + ".py")
        with tokenize.open(path) as file:
            code = self.files.get(path) or syntax.compiled(file.read(), path)
        scope = self.namespace if shared else {"__name__": "__main__", "__file__": path}
        sys.argv = [name, *arguments]
        sys.path.insert(0, os.path.dirname(path))
        exec(code, scope)
        self.namespace.update({k: v for k, v in scope.items() if not k.startswith("__")})


def _words(line: str) -> list[str]:
    """As IPython splits a command line: on Windows, a backslash escapes nothing."""
    if sys.platform != "win32":
        return shlex.split(line)
    return [w[1:-1] if w[0] == w[-1] in "'\"" else w for w in shlex.split(line, posix=False)]


async def _awaited(coroutine: Awaitable[object]) -> None:
    await coroutine
