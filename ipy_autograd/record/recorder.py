"""The recorder: a torch function mode that notes views, writes and cuts as they happen.

In light recording it leaves torch's stack of modes, and `light_writes.py` notes the writes.

It compares version counters around each call. A dispatch mode or saved-tensor hooks would see
more, but both switch off the very checks whose failures we explain.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import os
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..code.source import Sources, is_ours
from ..patches import Function, Patches, nothing
from ..torchapi import internals, ops, patch_points
from ..torchapi.calls import (
    Args,
    Call,
    Kwargs,
    describe,
    stays_in_graph,
    targets_of,
    tensors_in,
    writes_by_keyword,
)
from ..torchapi.internals import is_compiling
from ..torchapi.message import Message
from .containment import Containment, ReplayContainment, with_tracing, without_tracing
from .evidence.ledger import Ledger, Mode
from .evidence.records import Event, TensorRecord
from .evidence.timeline import Timeline
from .interception import torch_hooks
from .interception.compiled import CompiledCode
from .interception.dropped import DroppedGradients
from .interception.full_passes import BackwardRecorder, NoAnomalyWarning
from .interception.full_writes import WriteLog
from .interception.light_passes import LightPasses
from .interception.light_writes import LightWrites
from .interception.optimizers import OptimizerRecorder
from .observer import Observer, Observers, Op, PendingWrite
from .sampling import Sampling
from .weak import WeakValues

__tracebackhide__ = True  # for pytest
_GRAD = Call("autograd.grad", False, None, "", True, True)
_PARAMETER = Call("nn.Parameter", False, None, "", True, True)
OTHER_THREADS = "Writes made by other threads were not seen."
_OLD_THRESHOLD = 100
_running: WeakValues[int, Recorder] = WeakValues()


class RuleSet(NamedTuple):
    """What recording needs from the rules."""

    observers: Sequence[type[Observer] | Observer]
    classify: Callable[[BaseException | None], Message | None]
    digests_every_op: bool = False
    """A replay is looking for the source of a NaN."""


@dataclass
class FailedCall:
    """A torch call that raised an autograd error."""

    name: str
    args: Args
    targets: list[torch.Tensor]
    operands: list[torch.Tensor]
    text: str


class Recorder(TorchFunctionMode):
    """Records from `start` to `stop`. Its evidence stays readable until `close`."""

    def __init__(self, sources: Sources, rules: RuleSet, mode: Mode = Mode.FULL) -> None:
        super().__init__()
        self.containment = ReplayContainment() if mode is Mode.REPLAY else Containment()
        self.contained, self.unseen = self.containment.run, self.containment.unseen
        self.anomaly = torch_hooks.AnomalySwitch()
        self.timeline = Timeline(sources)
        self.ledger = Ledger(self.timeline, self.containment, mode)
        self.ledger.digests_every_op = rules.digests_every_op
        self._is_replay = mode is Mode.REPLAY
        self.observers = Observers(self.ledger, rules.observers)
        self.light_writes = LightWrites(self.ledger, self.is_mine)
        self._compiled = CompiledCode(self, self.containment, self.light_writes)
        self.after_pass: Callable[[], None] = nothing
        """Is called after each outermost backward pass. It may stop the recorder for a while, or raise."""
        self.writes = WriteLog(self.ledger, self.observers)
        self.failed_call: FailedCall | None = None
        self.sampling = Sampling(self.ledger, self.set_mode)
        self._owes_interrupt = False
        """Python has dropped one in a finalizer of ours, so the next call raises it."""
        self._is_brief = internals.SEES_SAVED and mode is not Mode.REPLAY
        """A routine op needs no record beyond its node's event."""
        self._classify, self._lines = rules.classify, self.ledger.lines
        dropped = DroppedGradients(self.containment)
        self._backward = BackwardRecorder(self.ledger, self.observers, self, dropped)
        self.light_passes = LightPasses(self.ledger, self.observers, dropped)
        writes = self.writes, self.light_writes
        self._optimizers = OptimizerRecorder(
            self, self.ledger, self.observers, writes, self.sampling.after_update
        )
        self.ledger.flush = self._optimizers.light_updates.flush
        self._is_light = False
        """The mode is `LIGHT`. The handler asks this at every call."""
        self._is_lent = False
        """Torch has taken us off its stack for the length of a handler, and will put us back."""
        self._before_call = self.observers.calling(Observer.before_call)
        self._before_change = self.observers.calling(Observer.before_change)
        after_any = self.observers.calling(Observer.after_op)
        self._after_tracked_op = after_any + self.observers.calling(Observer.after_tracked_op)
        self._after_untracked_op = after_any + self.observers.calling(Observer.after_untracked_op)
        self._after_routine_op = self.observers.calling(Observer.after_routine_op)
        self._on_node = self.observers.calling(Observer.on_node)
        self._on_escape = self.observers.calling(Observer.on_escape)
        self._on_grad_mode = self.observers.calling(Observer.on_grad_mode)
        self._known: dict[object, Call] = {}
        self._current: list[Any] | None = None  # op name, its event once asked for, thread
        self._patches, self._full_patches = Patches(), Patches()
        self._is_installed = False

    def start(self) -> None:
        """After `stop`, this goes on with the same recording, in a new cell."""
        if self._is_light:
            self.set_mode(Mode.FULL)
        self.sampling.begin_cell()
        self.ledger.health.restart()
        self.ledger.updates.first_pass = self.timeline.passes
        for notify in self.observers.calling(Observer.on_start):
            notify()
        self.install()

    def install(self) -> None:
        self.containment.active = not self.containment.failed
        _running[id(self)] = self
        try:
            if not self._is_installed:
                self._install(self._patches)
            self._is_installed = True
            self._apply_mode()
        except BaseException as bug:
            self.containment.clean_up(self._patches.close)
            if not isinstance(bug, Exception):
                raise
            self.containment.give_up(bug)

    def _apply_mode(self) -> None:
        self.anomaly.need(not self._is_light)
        self.light_writes.is_noting = self._is_light
        self._full_patches.close()
        if not (self._is_light or self._is_replay):  # a replay must see every write
            self._full_patches.wrap(
                *patch_points.ZERO_GRAD, self._optimizers.zero_grad, self.is_mine
            )
            _collect_everything_seldom(self._full_patches)
        if self._is_light:
            internals.remove_mode(self)
            self.light_writes.install(self._patches)
        elif not (self._is_lent or self._optimizers.is_stepping or self in internals.modes()):
            internals.insert_mode(self)

    def _return_mode(self, push: Function, mode: object) -> None:
        """A handler has ended. If recording has become light meanwhile, we stay off the stack."""
        if mode is not self or not self._is_light:
            push(mode)

    def _install(self, patches: Patches) -> None:
        self._format_stack: Callable[[], list[str]] = getattr(*patch_points.FORMAT_STACK)
        patches.set(*patch_points.FORMAT_STACK, self._stamp)
        internals.never_compile([Recorder._stamp, Recorder._observe])
        self.anomaly.install(patches)
        patches.callback(setattr, self, "_is_installed", False)
        patches.callback(self._full_patches.close)
        patches.wrap(*patch_points.MODE_RETURNS, self._return_mode, lambda: self._is_light)
        torch_hooks.place_warnings(patches)
        torch_hooks.keep_interrupts(patches, lambda: setattr(self, "_owes_interrupt", True))
        torch_hooks.show_item_assignment(patches, self.is_mine)
        patches.wrap(
            *patch_points.ENGINE, self._run_backward, lambda: not is_compiling(), packed=True
        )
        patches.wrap(*patch_points.NEW_PARAMETER, self._new_parameter, self.is_mine)
        patches.wrap(*patch_points.ENTER_INFERENCE, self._enter_inference_mode, self.is_mine)
        patches.wrap(*patch_points.EXIT_INFERENCE, self._exit_inference_mode, self.is_mine)
        kernels = self._optimizers.install(patches, self.is_mine)
        if not self.ledger.is_replay:  # a replay must see every write, and need not match exactly
            torch_hooks.spare_graph_capture(patches, self._pause_for_capture)
            torch_hooks.spare_fast_paths(self, patches, self.containment, self.is_mine)
            torch_hooks.spare_validation(self, patches)
            self._compiled.install(patches, self.is_recorded_thread, kernels)
        for install in self.observers.calling(Observer.install):
            install(patches, self.is_mine)

    def set_mode(self, mode: Mode) -> None:
        """Change between light and full recording."""
        self.sampling.begin_window()
        if mode is self.ledger.mode or self.ledger.is_replay:
            return
        self.ledger.mode, self._is_light = mode, mode is Mode.LIGHT
        if self._is_light:
            self.containment.clean_up(self.ledger.forget_views)
            for notify in self.observers.calling(Observer.on_light):
                self.containment.clean_up(notify)
        else:
            self._optimizers.light_updates.forget_groups()
            self.light_passes.known.forget()
        if self._is_installed:
            self.containment.clean_up(self._apply_mode)

    def conclude(self) -> None:
        """Bring the ledger up to date."""
        for work in (self.ledger.flush, *self.observers.calling(Observer.conclude)):
            self.containment.clean_up(work)

    def pause(self) -> None:
        self.containment.active = self._optimizers.is_stepping = self._owes_interrupt = False
        internals.remove_mode(self)

    def resume(self) -> None:
        self.containment.active = True
        if not self._is_light:
            internals.insert_mode(self)

    def _pause_for_capture(self) -> Callable[[], None]:
        if not self.is_mine():
            return nothing
        self.unseen["Ops that a CUDA graph captured were not seen."] = None
        self.pause()
        return self.resume

    def stop(self) -> None:
        self.pause()
        self.containment.clean_up(self._patches.close)

    def close(self) -> None:
        self.stop()
        self.failed_call = None
        self.containment.clean_up(self.ledger.close)

    def is_mine(self) -> bool:
        """Like `is_recorded_thread`, and outside compiled code. Every wrapper asks this."""
        return (
            not is_compiling()
            and self.containment.active
            and not self._compiled.entry
            and (get_ident() == self.timeline.thread or internals.in_backward())
        )

    def is_recorded_thread(self) -> bool:
        """Whether this thread is the recorded one, or runs its backward pass on a device."""
        is_active = not is_compiling() and self.containment.active
        return is_active and (get_ident() == self.timeline.thread or internals.in_backward())

    def _stamp(self) -> Event | list[str]:
        """Anomaly mode calls this for each new node, on any thread, and keeps the result on it."""
        try:
            if internals.fx_is_tracing_stacks() and not self._is_replay:
                return self._format_stack()
            if self.containment.active:
                current = self._current
                if current is not None and current[2] != get_ident():
                    current = None
                elif current and current[1] and not self.anomaly.enabled:
                    return cast(Event, current[1])  # the nodes of one op share it
                caller = sys._getframe().f_back
                if self._is_replay:
                    return self.contained(self._event_for_node, current, caller) or []
                return self._event_for_node(current, caller)
        except Exception as bug:
            self.containment.give_up(bug)
        return _without_ours(self._format_stack()) if self.anomaly.enabled else []

    def _event_for_node(self, current: list[Any] | None, caller: types.FrameType | None) -> Event:
        if current is None:
            event = self.timeline.now(caller)
            event.sequence_nr = internals.next_sequence_nr()
            if get_ident() != self.timeline.thread and not internals.in_backward():
                self.unseen[OTHER_THREADS] = None
        elif (event := current[1]) is None:
            event = current[1] = self.timeline.now(caller, current[0])
        for notify in self._on_node:
            notify(event)
        if self.anomaly.enabled and not self._is_replay:
            event.text = _without_ours(self._format_stack())
        self.timeline.adopt(event)
        return event

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if is_compiling():
            return func(*args, **(kwargs or {}))
        try:
            call: Call | None = self._known[func]
        except (KeyError, TypeError):
            call = self.contained(self._describe, func)
        kwargs = kwargs or {}
        if call is None or call.passive or self._is_light or not self.containment.active:
            return func(*args, **kwargs)
        if internals.dispatch_modes() and internals.is_tracing_symbols():
            return func(*args, **kwargs)
        if self._is_replay:
            return without_tracing(self._observe_in_replay, call, func, args, kwargs)
        if self._lines.listeners and not call.special:  # tracing doubles the cost of our own code
            return without_tracing(self._observe, call, func, args, kwargs)
        return self._observe(call, func, args, kwargs)

    def _observe_in_replay(
        self, call: Call, func: Function, args: Args, kwargs: dict[str, object]
    ) -> object:
        for notify in self._before_call:
            notify(func, args, kwargs)
        return self._observe(call, functools.partial(with_tracing, func), args, kwargs)

    def _describe(self, func: Function) -> Call:
        call = describe(func)
        with contextlib.suppress(TypeError):  # a callable object need not be hashable
            self._known[func] = call
        return call

    def _observe(self, call: Call, func: Function, args: Args, kwargs: dict[str, object]) -> object:
        if self._owes_interrupt:
            self._owes_interrupt = False
            raise KeyboardInterrupt
        if call.special and call.name in ops.BACKWARDS:
            return self._observe_backward(func, args, kwargs)
        self.ledger.calls += 1
        if self.sampling.is_on and self.sampling.has_gone_light():
            return func(*args, **kwargs)
        pending = None
        if call.special or call.targets or (kwargs and writes_by_keyword(kwargs)):
            if call.name == internals.SET_GRAD_MODE:
                return self._switch_grad_mode(func, args)
            pending = self.contained(self._before, call, args, kwargs)
        outer = self._current
        current = self._current = [call.name, None, get_ident()]
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.contained(self._note_failure, call, args, kwargs, error)
            raise
        finally:
            self._current = outer
        self.contained(self._after, call, args, kwargs, result, current[1], pending)
        return result

    def _observe_backward(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        was_lent, self._is_lent = self._is_lent, True
        try:
            result = func(*args, **kwargs)
        finally:
            self._is_lent = was_lent
        if result is not None and not self._is_light:
            self.contained(self._after_grad, args, kwargs, result)
        return result

    def _switch_grad_mode(self, switch: Function, args: Args) -> object:
        """An interrupt at either end of a `no_grad` block must not leave gradients off."""
        try:
            self.contained(self._before_grad_mode, args[0])
        except KeyboardInterrupt:
            if args == (True,):
                switch(True)
            raise
        return switch(*args)

    def _before_grad_mode(self, enabled: bool) -> None:
        frame = _caller()
        self._note_grad_mode(torch.is_grad_enabled(), enabled, _is_exiting(frame), frame)

    def _before(self, call: Call, args: Args, kwargs: Kwargs) -> list[PendingWrite] | None:
        if targets := targets_of(call, args, kwargs):
            if call.cause == "statistics" and self.writes.are_only_updated(targets):
                return None
            self._note_change(call, targets, args)
            if call.name != "grad=" and call.name not in ops.FLAG_SETTERS:
                return self.writes.begin(call, targets, args, kwargs)
        return None

    def _note_change(self, call: Call, targets: list[torch.Tensor], args: Args) -> None:
        if targets:
            for notify in self._before_change:
                notify(call, targets, args)

    def _note_grad_mode(
        self, before: bool, after: bool, leaving: bool, frame: types.FrameType | None
    ) -> None:
        if before != after:
            for notify in self._on_grad_mode:
                notify(after, leaving, frame)

    def _note_failure(self, call: Call, args: Args, kwargs: Kwargs, error: Exception) -> None:
        if message := self._classify(error):
            operands = tensors_in((*args, *kwargs.values()))
            targets = targets_of(call, args, kwargs)
            self.failed_call = FailedCall(call.name, args, targets, operands, message.text)

    def _after_grad(self, args: Args, kwargs: Kwargs, result: Args) -> None:
        event = self.timeline.now(sys._getframe(), _GRAD.name)
        gradients = [gradient for gradient in tensors_in(result) if not gradient.requires_grad]
        for gradient in gradients:
            if memory := self.ledger.memory(gradient):
                self.ledger.add_record(memory, gradient, event, None)
        self._tell(Op(_GRAD, (), kwargs, tensors_in(args[:1]), gradients, event))

    def _after(
        self,
        call: Call,
        args: Args,
        kwargs: Kwargs,
        result: object,
        made: Event | None,
        pending: list[PendingWrite] | None,
    ) -> None:
        """`made` is the op's event if it made a node."""
        values = (*args, *kwargs.values()) if kwargs else args
        if (
            made
            and call.routine
            and self._is_brief
            and not pending
            and stays_in_graph(values, result)
        ):
            for notify in self._after_routine_op:
                notify(call, values, result, made)
            return
        if call.special and call.name != "data=":
            if call.name in ops.FLAG_SETTERS:
                self._note_flag(args[0])
            if call.name in ops.ESCAPES:
                for notify in self._on_escape:
                    notify(call.name, args[0], result)
            return
        if args and result is args[0] and not (made or pending or self._is_replay):
            return  # such as a `to` that had nothing to do
        outputs = [result] if type(result) is Tensor else tensors_in((result,))
        if not (outputs or pending):
            return
        inputs = tensors_in(values)
        event = made or self.timeline.now(sys._getframe(), call.name)
        if self.writes.has_statistics:
            self.writes.note_use(call, args, kwargs, inputs)
        if pending:
            self.writes.finish(pending, event)
            outputs += [write.tensor for write in pending if write.tensor is not result]
        if made and (pending or not internals.SEES_SAVED):
            made.operands = self.ledger.describe([*inputs, *outputs])
        for output in outputs:
            if not made or self._is_replay or internals.base_of(output) is not None:
                self.ledger.add_output(output, inputs, event)
        if not self._is_light:
            op = Op(call, args, kwargs, inputs, outputs, event, made is not None, bool(pending))
            for notify in self._after_tracked_op if made else self._after_untracked_op:
                notify(op)

    def _tell(self, op: Op) -> None:
        """For what makes a tensor without history, and is no torch function."""
        if not self._is_light:
            for notify in self._after_untracked_op:
                notify(op)

    def _note_flag(self, tensor: torch.Tensor) -> TensorRecord | None:
        """`requires_grad` was just set."""
        if (memory := self.ledger.memory(tensor)) is None:
            return None
        record = self.ledger.record(memory, tensor)
        record.flagged = self.timeline.now(sys._getframe())
        return record

    def _run_backward(self, engine: Function, args: Args, kwargs: Kwargs) -> object:
        """`args` are the roots, their gradients, `retain_graph`, `create_graph` and the inputs."""
        if self._compiled.entry and self._is_users_pass():  # the whole step is compiled
            with self._compiled.left():
                return self._run_backward(engine, args, kwargs)
        is_nested = internals.in_backward()
        if not is_nested and self.is_mine():
            self._optimizers.come_back()  # an update may have failed outside its kernel
        try:
            if len(args) < 5 or not self.is_mine() or internals.is_traced(self._is_replay):
                with self._quietly():
                    return engine(*args, **kwargs)
            if not self._is_light:
                with self._quietly():
                    result = self._backward.run(engine, args[0], args[1:], kwargs, is_nested)
            elif is_nested:
                return self.light_passes.run_nested(engine, args, kwargs)
            else:
                result = self.light_passes.run(engine, args, kwargs)
        except RuntimeError:
            if args and self.is_mine():
                self.containment.clean_up(self._backward.after_failure, args[0])
            raise
        if not is_nested:
            self.after_pass()
            self.sampling.after_pass()
        return result

    def _is_users_pass(self) -> bool:
        is_traced = self._compiled.is_compiling or internals.is_traced(False)
        return not is_traced and self.is_recorded_thread()

    def _quietly(self) -> contextlib.AbstractContextManager[None]:
        is_users = self._is_light or self.anomaly.enabled
        return contextlib.nullcontext() if is_users else NoAnomalyWarning()

    def _enter_inference_mode(self, original: Function, block: torch.inference_mode) -> object:
        """Noted first: an interrupt between the switch and the block would leave the mode on."""
        if block.mode and not torch.is_inference_mode_enabled():
            for notify in self.observers.calling(Observer.on_inference_mode):
                self.contained(notify, sys._getframe())
        before = torch.is_grad_enabled()
        self.contained(self._note_grad_mode, before, not block.mode, False, sys._getframe())
        return original(block)

    def _exit_inference_mode(self, original: Function, *args: object) -> object:
        before, result = torch.is_grad_enabled(), original(*args)
        self.contained(self._note_grad_mode, before, torch.is_grad_enabled(), True, sys._getframe())
        return result

    def _new_parameter(self, original: Function, *args: object, **kwargs: object) -> object:
        parameter = original(*args, **kwargs)
        self.contained(self._note_parameter, parameter, (*args[1:], kwargs.get("data"))[0])
        return parameter

    def _note_parameter(self, parameter: torch.Tensor, data: object) -> None:
        """`nn.Parameter(data)` makes a leaf, which cuts any history that `data` has."""
        record = self._note_flag(parameter)
        if record is None or record.flagged is None or not internals.is_tensor(data):
            return
        source = self.ledger.find_record(data)
        if source and source.parent and record.layout.overlaps_itself():
            record.event, record.parent = source.event, source.parent  # it is that very view
        if data.requires_grad:
            record.flagged.op = _PARAMETER.name
            self._tell(Op(_PARAMETER, (), {}, [data], [parameter], record.flagged))


def _caller() -> types.FrameType | None:
    """The innermost frame that is not ours. On a device thread there may be none."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _is_exiting(frame: types.FrameType | None) -> bool:
    """Whether a `with` block is ending: `__exit__` switches the mode through up to two calls."""
    callers = itertools.islice(traceback.walk_stack(frame) if frame else (), 3)
    return any(caller.f_code.co_name == "__exit__" for caller, _ in callers)


def _collect_everything_seldom(patches: Patches) -> None:
    """The events of a step live just long enough to count as old objects, and so would start a full
    collection every few steps. Younger generations, and `gc.collect()`, stay as they are."""
    young, middle, old = gc.get_threshold()

    def undo() -> None:
        if gc.get_threshold()[2] == _OLD_THRESHOLD:
            gc.set_threshold(*gc.get_threshold()[:2], old)

    if 0 < old < _OLD_THRESHOLD:
        patches.callback(undo)
        gc.set_threshold(young, middle, _OLD_THRESHOLD)


def _without_ours(lines: list[str]) -> list[str]:
    """A formatted stack as it would be without the recorder."""
    return [line for line in lines if not is_ours(line.lstrip().removeprefix('File "'))]


def current_recorder() -> Recorder | None:
    return next((recorder for recorder in _running.values() if recorder.is_recorded_thread()), None)


def _stop_in_child() -> None:
    for recorder in _running.values():  # a forked DataLoader worker inherits the mode
        recorder.containment.active = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
