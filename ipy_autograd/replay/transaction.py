"""Runs a plan under the recorder, hands the scene to an observer, and puts everything back."""

from __future__ import annotations

import contextlib
import gc
import sys
import time
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from ..evidence import internals
from ..evidence.calls import tensors_in
from ..evidence.recorder import Recorder
from ..evidence.scene import Scene
from ..patches import Patches
from ..source import Role, role_of
from . import files, guard, process, quiet
from .arrays import ArrayState
from .brake import Brake, Stop
from .budget import MemoryBudget
from .objects import Snapshot
from .running import Plan, Program
from .tensors import TensorState
from .workspace import Limits, Workspace

T = TypeVar("T")
Setup = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass
class Attempt(Generic[T]):
    seen: T | None = None
    """What the observer made of it, unless the run was stopped."""
    stop: Stop | None = None
    damage: str = ""


class Replayer:
    """Makes the attempts of one investigation."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._files: list[Any] | None = None
        self._copy_arrays = False

    def attempt(
        self,
        plan: Plan,
        limits: Limits,
        observe: Callable[[Scene], T],
        setup: Setup = contextlib.nullcontext,
    ) -> Attempt[T]:
        """`setup` is entered around the user's code. `observe` must return plain data."""
        if self._files is None:
            self._files = files.open_files()
        started = time.monotonic()
        result = self._attempt(plan, limits, observe, setup, started)
        if result.stop is not None and result.stop.cause == "array" and not self._copy_arrays:
            self._copy_arrays = True
            result = self._attempt(plan, limits, observe, setup, started)
        return result

    def _attempt(
        self, plan: Plan, limits: Limits, observe: Any, setup: Setup, started: float
    ) -> Attempt[Any]:
        brake = Brake(limits)
        brake.started = started
        result: Attempt[Any] = Attempt()
        workspace = self.workspace
        program = Program(plan, workspace.namespace, workspace.sources)
        budget = MemoryBudget(brake)
        arrays = ArrayState(budget, self._copy_arrays)
        tensors = TensorState(brake, budget, arrays)
        recorder = Recorder(workspace.sources, tensors)
        tensors.ledger, tensors.max_passes = recorder.ledger, plan.max_passes
        # Undone in reverse: state first, then the replay's garbage, and only then the guards.
        with contextlib.ExitStack() as undo, contextlib.suppress(Stop):
            undo.enter_context(brake.interrupts_deferred())
            undo.enter_context(brake.watched(budget.watch_host()))
            undo.enter_context(process.preserved())
            undo.callback(setattr, brake, "engaged", False)
            patches = undo.enter_context(Patches())
            quiet.install(patches, brake)
            workspace.silence(patches, brake.applies)
            guard.install(patches, brake)
            undo.enter_context(_own_garbage())
            snapshot = Snapshot(brake, patches.replacements)
            for step in (snapshot.release, tensors.release, recorder.close, snapshot.restore):
                undo.callback(step)
            undo.callback(arrays.undo.close)
            undo.callback(_unobserved, tensors.restore)
            budget.spend(plan.size, what="making its variables again")
            with internals.unobserved():
                self._take(snapshot, program)
                files.mute_open_files([*(self._files or ()), *snapshot.files], patches, brake)
                arrays.guard(snapshot.arrays, locks_hold=not snapshot.uses_ufunc_at)
                tensors.guard(snapshot.tensors)
            for target in internals.SCRIPT_CALLS:
                patches.wrap(*target, _protecting(tensors), brake.applies)
            patches.wrap(torch.Tensor, "retain_grad", tensors.retain_grad, brake.applies)
            brake.engaged = True
            self._run(program, recorder, brake, setup, observe, result, arrays)
        result.stop, result.damage = brake.stop, tensors.damage
        return result

    def _take(self, snapshot: Snapshot, program: Program) -> None:
        namespace = self.workspace.namespace
        for code in (compile("", "", "exec"), *program.codes):
            snapshot.add_code(code, namespace)
        for root in (*program.plan.roots, *internals.global_tables()):
            snapshot.add(root, "the loop's variables")
        if any(cell.unit.text.count("%run") for cell in program.plan.cells):
            for module in list(sys.modules.values()):  # the script's own modules stay imported
                file = getattr(module, "__dict__", {}).get("__file__")
                if isinstance(module, types.ModuleType) and file and role_of(file) is Role.USER:
                    snapshot.add(vars(module), module.__name__)
        snapshot.take()

    def _run(
        self,
        program: Program,
        recorder: Recorder,
        brake: Brake,
        setup: Setup,
        observe: Any,
        result: Attempt[Any],
        arrays: ArrayState,
    ) -> None:
        recorder.start()
        try:
            with setup():
                error = brake.run(program.run)
        finally:
            recorder.stop()
        workspace, outer = self.workspace, program.plan.outer_frames
        scene = Scene(error, workspace.sources, workspace.namespace, recorder, outer)
        try:
            if arrays.locked_any and isinstance(error, ValueError) and "read-only" in str(error):
                brake.pull("it would write to a large or file-backed numpy array", "array")
            if brake.stop is None:
                with internals.unobserved():
                    result.seen = observe(scene)
        finally:
            scene.close()
            if error is not None:
                traceback.clear_frames(error.__traceback__)
                error.__traceback__ = None


def _unobserved(step: Callable[[], None]) -> None:
    with internals.unobserved():
        step()


def _protecting(tensors: TensorState) -> Any:
    """TorchScript's writes pass no function mode, so all that it is given counts as written."""

    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        with internals.unobserved():
            for tensor in tensors_in((*args, *kwargs.values())):
                tensors.protect(tensor)
        return original(*args, **kwargs)

    return call


@contextlib.contextmanager
def _own_garbage() -> Iterator[None]:
    """Collect the replay's garbage under its guards, and leave older garbage alone meanwhile."""
    ours = gc.get_freeze_count() == 0
    if ours:
        gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        if ours:
            gc.unfreeze()
