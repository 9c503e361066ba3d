"""Runs a plan under the recorder, hands its context to an observer, and puts everything back."""

from __future__ import annotations

import contextlib
import decimal
import functools
import gc
import sys
import traceback
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from .. import swapping
from ..code import syntax
from ..code.source import Role, Unit, modules_from, role_of
from ..errors import is_out_of_memory
from ..patches import Function, Patches, nothing
from ..record.context import ReplayedStep, RunContext, Setting
from ..record.evidence.ledger import Mode
from ..record.observer import Observer
from ..record.recorder import Recorder, RuleSet
from ..render.words import counted, size_text
from ..report import Frame, Site
from ..torchapi import internals, patch_points
from ..torchapi.message import Message
from . import devices, failed_graph
from .changes import RunAccess, TrialObserver
from .garbage import Heap, collection
from .guard import effects, muting, overlay
from .guard.assertions import DeviceAssertions
from .guard.callguard import CallGuard
from .guard.kernels import Kernels
from .plans import CellPlan, Plan, StepPlan
from .progress import Progress
from .running import CompiledPlan
from .snapshot import arrays, bulk, data_parallel, process, restoring
from .snapshot.budget import MemoryBudget
from .snapshot.library_state import LibraryState
from .snapshot.python_objects import Snapshot
from .snapshot.tensors import TensorState
from .snapshot.undo import UndoLog
from .verification import Verifier
from .versions_only import VersionsOnly
from .watchdog import Stop, Watchdog
from .workspace import Budget, Workspace

T = TypeVar("T")
_MAX_PASSES = 24
"""A step that gets through this many backward passes has started the whole training again."""
TRYING = "Trying fixes"
Setup = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass
class Attempt(Generic[T]):
    """What came of one run in a transaction."""

    seen: T | None = None
    """What the observer made of it, unless the run was stopped."""
    stop: Stop | None = None
    ended: Ending | None = None
    """For a trial that got past the failure, and then to something that it must not run."""
    ran: Collection[tuple[Unit, int]] = ()
    """The user's lines that a replay ran."""
    reachable: Collection[types.CodeType] = ()
    """The user's functions that it could have called."""
    read_files: bool = False
    has_same_results: bool = True
    has_copied_on_devices: bool = False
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

    def __init__(
        self, workspace: Workspace, rules: RuleSet, budget: Budget, message: Message | None = None
    ) -> None:
        """`message` is that of the error that the user saw."""
        self.workspace, self.rules, self.budget = workspace, rules, budget
        self.setting = Setting(workspace.sources, workspace.namespace, workspace.that_ran, message)
        self.harm: dict[str, None] = {}
        """What may have changed, in sentences."""
        self.remarks: dict[str, None] = {}
        """What else the user should know."""
        self.verifier = Verifier()
        self.copies_on_devices = True
        """Until an attempt has lacked the room that such copies took."""
        self.error: BaseException | None = None
        """The user's error, while its graph may take the room that an attempt needs."""
        self.unused_graphs = ""
        """See `ReplayNeeds`."""
        self._needed: set[object] | None = set()
        """The ids of the bulk data that earlier attempts used. None stands for all of it."""

    @functools.cached_property
    def heap(self) -> Heap:
        return Heap()

    def defers(self, plan: Plan, value: object) -> bool:
        """Whether an attempt leaves a value unsaved, behind a tripwire."""
        if self._needed is None or id(value) in self._needed:
            return False
        return bulk.is_bulk(value, not isinstance(plan, CellPlan))

    def attempt(
        self,
        plan: Plan,
        doing: str,
        observe: Callable[[RunContext], T],
        setup: Setup = contextlib.nullcontext,
        allowed: Collection[object] = (),
        observers: Callable[[], Sequence[TrialObserver]] | None = None,
    ) -> Attempt[T]:
        """`setup` is entered around the user's code. `observe` must return plain data.

        `observers` gives those of a trial, anew for each time that the attempt starts.
        """
        watchdog = Watchdog(self.budget, doing, allowed)
        result = Transaction(self, plan, watchdog, observers() if observers else ()).run(
            setup, observe
        )
        run = "trial of a fix" if doing == TRYING else "replay"
        damage = [f"After the {run}, {what}." for what in result.damage]
        if len(damage) > 3:
            damage[3:] = [f"{counted(len(damage) - 3, 'more object')} could not be restored."]
        self.harm.update(dict.fromkeys(damage))
        if result.stop and result.stop.is_for_lack_of_room and not damage:
            if result.has_copied_on_devices:
                self.copies_on_devices = False
                return self.attempt(plan, doing, observe, setup, allowed, observers)
            held = failed_graph.size_of(self.error, self.unused_graphs)
            if held >= failed_graph.WORTH_FREEING and self.budget.announce:
                self._free_failed_graph(self.budget.announce)
                return self.attempt(plan, doing, observe, setup, allowed, observers)
            if held >= failed_graph.WORTH_FREEING:
                reason = f"{result.stop.reason}, while the failed graph holds {size_text(held)}"
                result.stop = Stop(reason, "graph")
        cause = result.stop.cause if result.stop else ""
        self.budget.interrupted |= cause == "interrupt"
        if damage:
            self.budget.exhausted = "a rollback has fallen short"
        elif result.stop and result.stop.is_final:
            self.budget.exhausted = result.stop.reason
        if result.stop and cause == "bulk" and self._needed is not None and not damage:
            key = result.stop.obstacle
            self._needed = None if key is None or key in self._needed else self._needed | {key}
            return self.attempt(plan, doing, observe, setup, allowed, observers)
        return result

    def _free_failed_graph(self, announce: Callable[[str], None]) -> None:
        size, self.error = size_text(failed_graph.free(self.error, self.unused_graphs)), None
        announce(f"to make room, {size} that the failed graph had saved were freed")
        self.remarks[f"To make room, {size} that the failed graph had saved were freed."] = None

    def attempt_as_asked(
        self, plan: Plan, doing: str, observe: Callable[[RunContext], T]
    ) -> Attempt[T]:
        """If the user has asked for the run, go ahead with each obstacle, and say so."""
        allowed: set[object] = set()
        while True:
            attempt = self.attempt(plan, doing, observe, allowed=allowed)
            stop, announce = attempt.stop, self.budget.announce
            if stop is None or announce is None or stop.cause != "obstacle":
                return attempt
            announce(f"this replay will {stop.action}")
            self.harm[f"It did {stop.action}."] = None
            allowed.add(stop.obstacle)


class Transaction:
    """One run of a plan, from the snapshot to the rollback."""

    def __init__(
        self, replayer: Replayer, plan: Plan, watchdog: Watchdog, observers: Sequence[TrialObserver]
    ) -> None:
        self.replayer = replayer
        self.workspace = workspace = replayer.workspace
        self.watchdog = watchdog
        self.program = CompiledPlan(plan, workspace.namespace, workspace.sources)
        self.patches = Patches()
        self.budget = MemoryBudget(watchdog, replayer.copies_on_devices)
        # Tensors are put back first, then libraries, arrays and objects; the process comes last.
        self.process = UndoLog()
        self.state = self.process.branch()
        self.objects = self.state.branch()
        defers = functools.partial(replayer.defers, plan)
        self.snapshot = Snapshot(watchdog, self.patches.replacements, self.objects, defers)
        self.arrays = self.state.branch()
        self.libraries = LibraryState(self.budget, self.snapshot, self.state.branch())
        self.progress = Progress(lambda: self.calls.pass_failure(), watchdog.refuse)
        # `TensorState` comes first, because it must save a tensor before anything else writes to it.
        every: list[type[Observer] | Observer] = [
            TensorState,
            DeviceAssertions,
            self.progress,
            *(replayer.rules.observers if plan.is_diagnosed else ()),
            *observers,
            *(() if plan.needs_gradients else [VersionsOnly(replayer.setting.first_message)]),
        ]
        rules = replayer.rules._replace(observers=every)
        self.recorder = Recorder(workspace.sources, rules, Mode.REPLAY)
        self.recorder.timeline.keeps_stacks = plan.is_diagnosed or plan.needs_stacks
        self.tensors = self.recorder.observers.get(TensorState)
        max_passes = plan.horizon or (_MAX_PASSES if isinstance(plan, StepPlan) else None)
        self.tensors.attach(watchdog, self.budget, self.state.branch(), max_passes)
        self.calls = CallGuard(watchdog, self.libraries, self.tensors)
        self.observers = observers
        access = RunAccess(self.snapshot, self.tensors, watchdog, self.program.listen)
        for observer in observers:
            observer.access = access

    def _at_mark(self, part: str) -> None:
        for observer in self.observers:
            observer.at_mark(part)
        if part == syntax.PASSED:
            self.calls.pass_failure()

    def run(self, setup: Setup, observe: Callable[[RunContext], T]) -> Attempt[T]:
        watchdog, result = self.watchdog, Attempt[T]()
        # Undone in reverse: state first, then the replay's garbage, and only then the guards.
        with contextlib.ExitStack() as undo, contextlib.suppress(Stop), self._within_memory():
            undo.enter_context(collection(False))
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
            undo.enter_context(self.replayer.heap.kept_apart())
            undo.callback(self._roll_back)
            self._prepare(self.replayer.heap.open_files)
            self.replayer.heap.set_aside()
            watchdog.engaged = True
            self._run(setup, observe, result)
            result.ran, result.read_files = self.program.lines_run(), overlay.has_read
            result.reachable = self.snapshot.functions
            result.has_same_results = self.program.has_same_results
        is_late = result.seen is not None and watchdog.stop and watchdog.stop.cause != "interrupt"
        result.stop = None if is_late else watchdog.stop
        result.has_copied_on_devices = self.budget.has_used_devices
        result.damage = tuple(self.process.failures)
        for observer in self.observers:
            del observer.access
        vars(self).clear()
        return result

    @contextlib.contextmanager
    def _within_memory(self) -> Iterator[None]:
        """Our own look at a run may be what finds the device full."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.state.displaced.append(error)
            self.watchdog.note_out_of_memory()

    def _prepare(self, open_files: list[Any]) -> None:
        snapshot, patches, watchdog = self.snapshot, self.patches, self.watchdog
        plan = self.program.plan
        for device, size in plan.size.items() if isinstance(plan, CellPlan) else ():
            self.budget.spend(size, device, "making its variables again")
        with internals.unobserved():
            self._take()
            snapshot.note_older(open_files)
            overlay.mute_open_files([*open_files, *snapshot.files], patches, watchdog)
            self.tensors.begin()
            self._save_data()
            snapshot.after_saving = self._save_data
            values = (value for value, _ in snapshot.visited)
            data_parallel.renew_reducers(values, self.tensors, watchdog)
            if any(word.startswith("DisableTorchFunction") for word in snapshot.words):
                self.tensors.protect_all()
        Kernels(self.tensors, watchdog).install(patches)
        wrap_anew = functools.partial(data_parallel.wrap_anew, self.tensors, watchdog)
        patches.wrap(*patch_points.NEW_DDP, wrap_anew, watchdog.applies)
        older = self.replayer.heap.functions
        patches.wrap(swapping, "live_functions", lambda find: [*older, *find()], watchdog.applies)
        patches.wrap(swapping, "forget_compiled_code", nothing, watchdog.applies)
        patches.wrap(swapping, "assign", self._assign, watchdog.applies)
        patches.wrap(*patch_points.RETAIN_GRAD, self.tensors.retain_grad, watchdog.applies)

    def _save_data(self) -> None:
        """For the arrays and tensors that the snapshot has found since the last call."""
        snapshot, known = self.snapshot, len(self.tensors.older)
        while snapshot.arrays:
            arrays.save(snapshot.arrays.pop(), self.budget, self.arrays)
        self.tensors.guard(snapshot.tensors)
        snapshot.tensors.clear()
        self.replayer.verifier.note(self.tensors.older[known:], not self.tensors.has_opaque)

    def _assign(self, assign: Function, owner: object, name: str, value: object) -> None:
        """Swapped code is put back even in functions that the snapshot did not reach."""
        if isinstance(owner, type):
            self.state.add("a class", restoring.put_class, owner, dict(vars(owner)))
        elif isinstance(owner, types.ModuleType):
            self.state.add("a module", restoring.put_dict, vars(owner), dict(vars(owner)))
        else:
            self.state.add("a function", setattr, owner, name, getattr(owner, name))
        assign(owner, name, value)

    def _take(self) -> None:
        snapshot, plan = self.snapshot, self.program.plan
        if isinstance(plan, StepPlan):
            snapshot.restartable.update(map(id, plan.step.batch_sources))
            snapshot.add(self.program.call, "the training step")
        reached = " and ".join(plan.reaches) if isinstance(plan, CellPlan) else ""
        for code in (compile(reached, "", "exec"), *self.program.codes):
            snapshot.add_code(code, self.workspace.namespace)
            for frame, _ in self.program.resumed:
                snapshot.add_code(code, frame.globals)
        for _, variables in self.program.resumed:
            snapshot.add_variables(variables)
        for one in plan.objects:
            snapshot.add(one, "the state of the training")
        for root in (*internals.global_tables(), decimal.getcontext()):
            snapshot.add(root, "torch's settings")
        snapshot.add_variables(self.program.inputs)
        if any(cell.unit.text.count("%run") for cell in plan.cells):
            for module in list(sys.modules.values()):  # the script's own modules stay imported
                file = getattr(module, "__dict__", {}).get("__file__")
                if isinstance(module, types.ModuleType) and file and role_of(file) is Role.USER:
                    snapshot.add(vars(module), f"`{module.__name__}`")
        for path, code in self.program.files.items():
            for module in modules_from(path):  # the new code may name more than the old did
                snapshot.add_code(code, vars(module))
        snapshot.take()

    def _run(self, setup: Setup, observe: Callable[[RunContext], T], result: Attempt[T]) -> None:
        watchdog, workspace, calls = self.watchdog, self.workspace, self.calls
        lines = self.recorder.ledger.lines
        if (debugger := sys.gettrace()) is not None:  # it must not stop at a breakpoint in here
            self.patches.callback(sys.settrace, debugger)
            sys.settrace(None)
        self.recorder.start()
        try:
            with setup(), collection(True), calls.watching(sys._getframe()):
                error = watchdog.run(lambda: self.program.run(lines, self.progress, self._at_mark))
        finally:
            self.recorder.pause()
        if is_out_of_memory(error):
            watchdog.note_out_of_memory()
        stop, plan, step = watchdog.stop, self.program.plan, None
        with watchdog.released():
            message = self.replayer.rules.classify(error)
        is_other_error = isinstance(error, Exception) and not message
        action = stop.action if stop and isinstance(error, Stop) else ""
        action = f"raise {type(error).__name__}" if is_other_error and not stop else action
        if stop and stop.cause == "passes" and self.program.plan.horizon:
            action = f"start backward pass {self.program.plan.horizon + 1}"
            result.ended = Ending(action, (), False)
        elif error and action and calls.past_failure and not (stop and stop.cause == "bulk"):
            frames = workspace.sources.frames(workspace.sources.stack_of(error.__traceback__))
            result.ended = Ending(action, frames, not stop)
        raised = None if result.ended else error
        if isinstance(plan, StepPlan):
            inputs = self.program.inputs if plan.step.frame.is_function else {}
            step = ReplayedStep(plan.step.outer_frames, inputs, self.program.results)
        context = RunContext(
            self.replayer.setting, raised, message if raised else None, self.recorder, step
        )
        try:
            if isinstance(error, TypeError) and self.snapshot.deferred and not context.message:
                watchdog.abort("native code may have refused a tripwire", "bulk")
            if (written := self.snapshot.written_array()) is not None:
                watchdog.need(written)
            if stop is None or result.ended:
                with watchdog.released():
                    self.recorder.conclude()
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
            with self.calls.watching(sys._getframe()):
                self._drop_garbage()
            self.watchdog.stop = stop or self.watchdog.stop
        finally:
            self.recorder.stop()
            with self.watchdog.released(), torch.no_grad():
                self._restore()
            self.recorder.close()
            for part in (self.tensors, self.snapshot, self.libraries):
                part.release()
            with self.calls.watching(sys._getframe()):
                self._drop_garbage()

    def _restore(self) -> None:
        """The replay's kernels must have ended before it, and its own before the copies are freed."""
        undo = self.state
        undo.attempt("the values on a device", self.tensors.synchronize)
        undo.run()
        undo.attempt("what was written unseen", self.replayer.verifier.verify, undo)
        undo.attempt("the values on a device", self.tensors.synchronize)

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
