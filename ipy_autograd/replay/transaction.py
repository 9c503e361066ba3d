"""Runs a plan under the recorder, hands its context to an observer, and puts everything back."""

from __future__ import annotations

import contextlib
import decimal
import functools
import gc
import io
import sys
import traceback
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from ..code.source import Role, Unit, modules_from, role_of
from ..patches import Function, Patches
from ..record.context import RunContext
from ..record.recorder import Recorder, RuleSet
from ..report import Frame, Site
from ..torchapi import internals
from ..torchapi.calls import tensors_in
from . import devices
from .guard import effects, muting, overlay
from .guard.callguard import CallGuard
from .running import Plan, Program
from .snapshot import process
from .snapshot.arrays import ArrayState
from .snapshot.budget import MemoryBudget
from .snapshot.library_state import LibraryState
from .snapshot.python_objects import Snapshot
from .snapshot.tensors import TensorState
from .snapshot.undo import UndoLog
from .watchdog import Stop, Watchdog
from .workspace import Budget, CellRun, Workspace

T = TypeVar("T")
_FROZEN_BY_PYTHON = 2000
"""Python 3.12 starts with a few hundred frozen objects. More than that are the user's doing."""
Setup = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass
class Attempt(Generic[T]):
    """What came of one run in a transaction."""

    seen: T | None = None
    """What the observer made of it, unless the run was stopped."""
    stop: Stop | None = None
    ended: Ending | None = None
    """For a trial that got past the failure, and then to something that it must not run."""
    cell: CellRun | None = None
    """The last one that started."""
    ran: Collection[tuple[Unit, int]] = ()
    """The user's lines that a replay ran."""
    read_files: bool = False
    damage: tuple[str, ...] = ()
    """What may have changed."""


@dataclass(frozen=True)
class Ending:
    """Where a trial ended early, and what it was about to do."""

    action: str
    frames: tuple[Frame, ...]
    raised: bool

    @property
    def frame(self) -> Frame | None:
        return Site(self.frames).user_frame if self.frames else None


class Replayer:
    """Makes the attempts of one request, and keeps count of their harm."""

    def __init__(self, workspace: Workspace, rules: RuleSet, budget: Budget) -> None:
        self.workspace, self.rules, self.budget = workspace, rules, budget
        self.harm: dict[str, None] = {}
        """What may have changed, in sentences."""
        self.copy_arrays = False

    @functools.cached_property
    def open_files(self) -> list[io.IOBase]:
        return overlay.open_files()

    @functools.cached_property
    def may_freeze(self) -> bool:
        """Unfreezing would undo a `gc.freeze()` of the user's. Counting walks all that is frozen."""
        return gc.get_freeze_count() < _FROZEN_BY_PYTHON

    def attempt(
        self,
        plan: Plan,
        doing: str,
        observe: Callable[[RunContext], T],
        setup: Setup = contextlib.nullcontext,
        allowed: Collection[object] = (),
    ) -> Attempt[T]:
        """`setup` is entered around the user's code. `observe` must return plain data."""
        result = Transaction(self, plan, Watchdog(self.budget, doing, allowed)).run(setup, observe)
        run = "replay" if setup is contextlib.nullcontext else "trial of a fix"
        damage = [f"After the {run}, {what}." for what in result.damage]
        damage[3:] = [f"So it is with {len(damage) - 3} more."] if damage[3:] else []
        self.harm.update(dict.fromkeys(damage))
        cause = result.stop.cause if result.stop else ""
        self.budget.interrupted |= cause == "interrupt"
        self.budget.exhausted |= bool(damage or (result.stop and result.stop.is_final))
        if cause == "array" and not self.copy_arrays and not damage:
            self.copy_arrays = True
            return self.attempt(plan, doing, observe, setup, allowed)
        return result


class Transaction:
    """One run of a plan, from the snapshot to the rollback."""

    def __init__(self, replayer: Replayer, plan: Plan, watchdog: Watchdog) -> None:
        self.replayer = replayer
        self.workspace = workspace = replayer.workspace
        self.watchdog = watchdog
        self.program = Program(plan, workspace.namespace, workspace.sources)
        self.patches = Patches()
        self.budget = MemoryBudget(watchdog)
        # Tensors are put back first, then arrays, libraries and objects; the process comes last.
        self.process = UndoLog()
        self.state = self.process.branch()
        self.objects = self.state.branch()
        self.snapshot = Snapshot(watchdog, self.patches.replacements, self.objects)
        self.libraries = LibraryState(watchdog, self.snapshot, self.state.branch())
        self.arrays = ArrayState(self.budget, replayer.copy_arrays, self.state.branch())
        self.calls = CallGuard(watchdog, self.libraries)
        self.recorder = Recorder(workspace.sources, replayer.rules, TensorState)
        self.tensors = self.recorder.observers.get(TensorState)
        self.tensors.attach(
            watchdog, self.budget, self.arrays, self.state.branch(), plan.max_passes
        )

    def run(self, setup: Setup, observe: Callable[[RunContext], T]) -> Attempt[T]:
        watchdog, result = self.watchdog, Attempt[T]()
        # Undone in reverse: state first, then the replay's garbage, and only then the guards.
        with contextlib.ExitStack() as undo, contextlib.suppress(Stop), self._within_memory():
            undo.enter_context(devices.caches_returned())
            undo.callback(self.program.close)
            undo.enter_context(watchdog.interrupts_deferred())
            undo.enter_context(watchdog.watched(self.budget.watch_host()))
            undo.callback(self.process.run)
            undo.callback(self._lower_guards)
            process.preserve(self.process, self.patches)
            muting.install(self.patches, watchdog)
            self.workspace.mute_front_end(self.patches, watchdog.applies)
            overlay = effects.install(self.patches, watchdog, self.libraries)
            self.calls.install(self.patches)
            undo.enter_context(_older_garbage_kept(self.replayer.may_freeze))
            undo.callback(self._roll_back)
            self._prepare(self.replayer.open_files)
            watchdog.engaged = True
            self._run(setup, observe, result)
            result.ran, result.read_files = self.program.lines_run(), overlay.has_read
        is_late = result.seen is not None and watchdog.stop and watchdog.stop.cause != "interrupt"
        result.stop = None if is_late else watchdog.stop
        result.cell, result.damage = self.program.cell, tuple(self.process.failures)
        vars(self).clear()
        return result

    @contextlib.contextmanager
    def _within_memory(self) -> Iterator[None]:
        """Our own look at a run may be what finds the device full."""
        try:
            yield
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            self.state.displaced.append(error)
            self.watchdog.note_out_of_memory()

    def _prepare(self, open_files: list[Any]) -> None:
        snapshot, patches, watchdog = self.snapshot, self.patches, self.watchdog
        for device, size in self.program.plan.size.items():
            self.budget.spend(size, device, "making its variables again")
        with internals.unobserved():
            self._take()
            snapshot.note_older(open_files)
            overlay.mute_open_files([*open_files, *snapshot.files], patches, watchdog)
            self.tensors.begin()
            self._guard_what_was_found()
        snapshot.after_late_take = self._guard_what_was_found
        for target in (*internals.SCRIPT_CALLS, *internals.collectives()):
            patches.wrap(*target, _protecting(self.tensors), watchdog.applies)
        patches.wrap(torch.Tensor, "retain_grad", self.tensors.retain_grad, watchdog.applies)

    def _guard_what_was_found(self) -> None:
        snapshot = self.snapshot
        self.arrays.guard(snapshot.arrays, locks_hold=not snapshot.uses_ufunc_at)
        self.tensors.guard(snapshot.tensors)
        snapshot.arrays, snapshot.tensors = [], []

    def _take(self) -> None:
        snapshot, plan = self.snapshot, self.program.plan
        for code in (compile("", "", "exec"), *self.program.codes):
            snapshot.add_code(code, self.workspace.namespace)
        for root in (*plan.roots, *internals.global_tables(), decimal.getcontext()):
            snapshot.add(root, "the loop's variables")
        if any(cell.unit.text.count("%run") for cell in plan.cells):
            for module in list(sys.modules.values()):  # the script's own modules stay imported
                file = getattr(module, "__dict__", {}).get("__file__")
                if isinstance(module, types.ModuleType) and file and role_of(file) is Role.USER:
                    snapshot.add(vars(module), f"`{module.__name__}`")
        for path, code in self.program.files.items():
            for module in modules_from(path):  # loading it again rebinds all of its names
                snapshot.add_code(code, vars(module))
        snapshot.take()

    def _run(self, setup: Setup, observe: Callable[[RunContext], T], result: Attempt[T]) -> None:
        watchdog, workspace, calls = self.watchdog, self.workspace, self.calls
        lines = self.recorder.ledger.lines
        self.recorder.start()
        try:
            with setup(), calls.watching():
                error = watchdog.run(
                    lambda: self.program.run(lines, calls.pass_failure, watchdog.refuse)
                )
        finally:
            self.recorder.pause()
        if devices.is_out_of_memory(error):
            watchdog.note_out_of_memory()
        stop, outer = watchdog.stop, self.program.plan.outer_frames
        is_other_error = isinstance(error, Exception) and not self.replayer.rules.classify(error)
        action = stop.action if stop and isinstance(error, Stop) else ""
        action = f"raise {type(error).__name__}" if is_other_error and not stop else action
        if error and action and calls.past_failure:
            frames = workspace.sources.frames(workspace.sources.stack_of(error.__traceback__))
            result.ended = Ending(action, frames, not stop)
        raised = None if result.ended else error
        context = RunContext(
            raised,
            self.replayer.rules.classify(raised),
            workspace.sources,
            workspace.namespace,
            self.recorder,
            outer,
        )
        try:
            read_only = isinstance(error, ValueError) and "read-only" in str(error)
            if self.arrays.locked_any and read_only:
                watchdog.abort("it would write to a large or file-backed numpy array", "array")
            if stop is None or result.ended:
                with watchdog.released():
                    self.recorder.conclude()
                    context.cells = self.program.that_ran
                    result.seen = observe(context)
        finally:
            context.close()
            self.state.displaced.append(error)

    def _roll_back(self) -> None:
        """The replay's objects must be let go first: their finalisers may change anything."""
        try:
            with self.watchdog.released():
                self.objects.run(keep=True)
            self.watchdog.stop, stop = None, self.watchdog.stop
            self.recorder.resume()
            with self.calls.watching():
                self._drop_garbage()
            self.watchdog.stop = stop or self.watchdog.stop
        finally:
            self.recorder.stop()
            with self.watchdog.released(), torch.no_grad():
                self.state.run()
            for release in (self.recorder.close, self.tensors.release, self.snapshot.release):
                release()
            with self.calls.watching():
                self._drop_garbage()

    def _drop_garbage(self) -> None:
        for value in self.state.displaced:
            if isinstance(value, BaseException):
                traceback.clear_frames(value.__traceback__)
                value.__traceback__ = None
        self.program.close()
        self.recorder.failed_call = value = None
        self.state.displaced.clear()
        gc.collect()

    def _lower_guards(self) -> None:
        try:
            self.patches.close()
        except Exception as problem:
            self.process.fail(f"cleaning up after it failed ({type(problem).__name__})")
        self.watchdog.engaged = False


def _protecting(tensors: TensorState) -> Function:
    """TorchScript and collectives write unseen, so all that they are given counts as written."""

    def call(original: Function, *args: object, **kwargs: object) -> object:
        with internals.unobserved():
            for tensor in tensors_in((*args, *kwargs.values())):
                tensors.protect(tensor)
        return original(*args, **kwargs)

    return call


@contextlib.contextmanager
def _older_garbage_kept(may_freeze: bool) -> Iterator[None]:
    """Older garbage must not be finalised under the guards."""
    if may_freeze:
        gc.freeze()
    try:
        yield
    finally:
        if may_freeze:
            gc.unfreeze()
