"""What a function mode cannot see, or must not disturb, and the patches that deal with it."""

from __future__ import annotations

import itertools
import sys
import traceback
import warnings
from collections.abc import Callable

import torch

from ...code.source import is_ours
from ...patches import Function, Patches, nothing
from ...torchapi import internals, patch_points
from ...torchapi.calls import Args, Kwargs
from ..containment import Containment

__tracebackhide__ = True  # for pytest


def call_without(mode: object, function: Function, args: Args, kwargs: Kwargs) -> object:
    removed = internals.remove_mode(mode)
    try:
        return function(*args, **kwargs)
    finally:
        if removed:
            internals.insert_mode(mode)


class AnomalySwitch:
    """Keeps anomaly mode on, while the user's own switch behaves, and ends, as it would have."""

    def __init__(self) -> None:
        self.enabled = self.check_nan = False
        self._is_needed = True
        self._turn: Function = nothing

    def need(self, is_needed: bool) -> None:
        """Light recording does without anomaly mode, so there the user's own switch decides."""
        self._is_needed = is_needed
        self._turn(is_needed or self.enabled, self.enabled and self.check_nan)

    def install(self, patches: Patches) -> None:
        turn = self._turn = torch.set_anomaly_enabled
        patches.callback(setattr, self, "_turn", nothing)

        def switch(enabled: bool, check_nan: bool = True) -> None:
            turn(enabled, check_nan)  # which checks the arguments
            self.enabled, self.check_nan = enabled, check_nan
            self.need(self._is_needed)

        switch(torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
        patches.callback(lambda: turn(self.enabled, self.check_nan))
        for point, stand_in in (
            (patch_points.SET_ANOMALY, lambda _, *args, **kwargs: switch(*args, **kwargs)),
            (patch_points.IS_ANOMALY, lambda _: self.enabled),
            (patch_points.IS_ANOMALY_NAN, lambda _: self.check_nan),
        ):
            patches.wrap(*point, stand_in, lambda: True)


def keep_interrupts(patches: Patches, keep: Callable[[], None]) -> None:
    """Python drops an interrupt that it meets in a finalizer. `keep` hears of those met in ours."""

    def drop(original: Function, dropped: sys.UnraisableHookArgs) -> None:
        code = getattr(dropped.object, "__code__", None)
        if dropped.exc_type is KeyboardInterrupt and code and is_ours(code.co_filename):
            keep()
        else:
            original(dropped)

    patches.wrap(sys, "unraisablehook", drop, lambda: True)


def place_warnings(patches: Patches) -> None:
    """Torch points a warning at its caller. That is the mode, where it would have been the user."""

    def show(original: Function, warning: warnings.WarningMessage) -> object:
        if is_ours(warning.filename):
            stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            frames = itertools.dropwhile(lambda f: f.f_code.co_filename != warning.filename, stack)
            for frame in frames:
                if frame.f_code is torch.overrides.handle_torch_function.__code__:
                    next(frames)  # the function that warns, on its way to the mode
                elif not is_ours(frame.f_code.co_filename):
                    warning.filename, warning.lineno = frame.f_code.co_filename, frame.f_lineno
                    break
        return original(warning)

    patches.wrap(warnings, "_showwarnmsg", show, lambda: True)


def show_item_assignment(patches: Patches, when: Callable[[], bool]) -> None:
    """Torch 2.3 hides indexing from function modes. Reading stays hidden: a `__getitem__` written
    in Python would make every tensor a sequence, for good."""

    def assign(original: Function, *args: object) -> object:
        if not torch.overrides.has_torch_function(args[:1]):
            return original(*args)
        return torch.overrides.handle_torch_function(original, args[:1], *args)

    if not internals.MODES_SEE_INDEXING:
        patches.wrap(*patch_points.SET_ITEM, assign, when)


def _learns(module: torch.nn.Module) -> bool:
    return torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())


def spare_fast_paths(
    mode: object, patches: Patches, containment: Containment, when: Callable[[], bool]
) -> None:
    """Any function mode turns the eval Transformer's fast path off, which changes its output."""

    def call(
        original: Function, module: torch.nn.Module, *args: object, **kwargs: object
    ) -> object:
        if module.training or mode not in internals.modes() or containment.run(_learns, module):
            return original(module, *args, **kwargs)
        containment.unseen["Ops inside Transformer layers in eval mode were not seen."] = None
        return call_without(mode, original, (module, *args), kwargs)

    for point in patch_points.FAST_PATHS:
        patches.wrap(*point, call, when)


def spare_validation(mode: object, patches: Patches) -> None:
    """A distribution checks its arguments with a dozen tiny ops, whose results go nowhere.

    Dynamo reaches this wrapper through `super()`, and can then read only plain functions in it.
    """

    def call(original: Function, *args: object, **kwargs: object) -> object:
        return call_without(mode, original, args, kwargs)

    for point in patch_points.VALIDATIONS:
        patches.wrap(*point, call, lambda: not internals.is_compiling())


def add_step_hooks(patches: Patches, before: Function, after: Function) -> None:
    """Torch's own functions would give them a new key in each cell, and dynamo, which guards the
    keys, would soon reach its limit of compilations."""
    for table, hook in zip(internals.step_hook_tables(), (before, after), strict=True):
        key = next(key for key in itertools.count(-1, -1) if key not in table)
        patches.callback(table.pop, key, None)
        table[key] = hook


def is_inside_a_mode() -> bool:
    """Whether a function mode's handler is running, so that torch has that mode off the stack."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_code is torch.overrides.handle_torch_function.__code__ for frame in frames)


def spare_graph_capture(patches: Patches, pause: Callable[[], Callable[[], None]]) -> None:
    """Nothing may read from the device while a CUDA graph is captured, so recording pauses.

    `pause` returns the function that resumes it.
    """
    paused: list[Callable[[], None]] = []

    def begin(original: Function, *args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        paused.append(pause())
        return result

    def end(original: Function, *args: object, **kwargs: object) -> object:
        try:
            return original(*args, **kwargs)
        finally:
            while paused:
                paused.pop()()

    patches.wrap(*patch_points.CAPTURE_BEGIN, begin, lambda: True)
    patches.wrap(*patch_points.CAPTURE_END, end, lambda: True)
