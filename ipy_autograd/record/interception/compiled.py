"""Keeps the recorder and `torch.compile` out of each other's sight.

Dynamo would trace the mode into its graph, compile our own functions after a graph break, and take
light recording's wrappers for methods that it does not know.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator

from ...code.source import is_ours
from ...patches import Function, Patches
from ...torchapi import internals, patch_points
from ..containment import COMPILED_CODE, Containment
from .light_writes import LightWrites

__tracebackhide__ = True  # for pytest


class CompiledCode:
    """Follows the recorded thread into and out of compiled functions."""

    def __init__(self, mode: object, containment: Containment, writes: LightWrites) -> None:
        self.entry = 0
        """While a compiled function runs, the id of the frame that entered it."""
        self._mode, self._containment, self._writes = mode, containment, writes
        self._had_mode = self._was_noting = False
        self.is_compiling = False
        """Dynamo or its backend is at work, and a backward pass is theirs."""
        self._kernels: list[tuple[dict[str, object], str, object, object]] = []
        """The namespace, name, wrapper and original of each optimizer's kernel. A compiled step
        that found the wrapper in place of the original would be compiled anew."""

    def install(
        self, patches: Patches, when: Callable[[], bool], kernels: list[patch_points.Point]
    ) -> None:
        """`when` says whether this thread is being recorded. `kernels` are wrapped already."""

        is_following = self._follow(patches, when)

        def first_compile(original: Function, *args: object, **kwargs: object) -> object:
            nonlocal is_following
            compiled = original(*args, **kwargs)
            is_following = bool(self._containment.run(self._follow, patches, when))
            return compiled

        for module, name in kernels:
            wrapper = getattr(module, name)
            self._kernels.append((module.__dict__, name, wrapper, wrapper.__wrapped__))
        patches.callback(self._kernels.clear)
        if not is_following:
            patches.wrap(*patch_points.COMPILE, first_compile, lambda: not is_following and when())

    def _follow(self, patches: Patches, when: Callable[[], bool]) -> bool:
        """Returns False if dynamo has not been imported yet."""
        if (switch := patch_points.compiled_region_switch()) is None:
            return False
        original = getattr(*switch)

        def patched_call(callback: object) -> object:  # every `zero_grad` calls it twice
            if (callback is not None or self.entry) and when():
                caller = id(sys._getframe(1))
                if not self.entry:
                    self._enter(caller)
                elif self.entry == caller:
                    self._leave()
            return original(callback)

        skips_frame, compile_frame = patch_points.frame_compilation()
        patches.wrap(*skips_frame, _skips_frame, lambda: True)
        patches.wrap(*compile_frame, self._compile_frame, lambda: not self.is_compiling)
        patches.set(*switch, patched_call)
        patches.callback(setattr, self, "entry", 0)
        return True

    def _enter(self, caller: int) -> None:
        self._containment.unseen[COMPILED_CODE] = None
        self._had_mode, self._was_noting = internals.remove_mode(self._mode), self._writes.is_noting
        self.entry, self._writes.is_noting = caller, False
        for namespace, name, wrapper, original in self._kernels:
            if namespace[name] is wrapper:
                namespace[name] = original

    def _leave(self) -> None:
        self.entry, self._writes.is_noting = 0, self._was_noting
        for namespace, name, wrapper, original in self._kernels:
            if namespace[name] is original:
                namespace[name] = wrapper
        if self._had_mode:
            internals.insert_mode(self._mode)

    @contextlib.contextmanager
    def left(self) -> Iterator[None]:
        """After a graph break, run a block as if no compiled function had called it."""
        caller = self.entry
        with internals.dynamo_off():
            try:
                self._leave()
                yield
            finally:
                self._enter(caller)

    def _compile_frame(self, original: Function, *args: object, **kwargs: object) -> object:
        try:
            self.is_compiling = True
            with self._writes.unwrapped():
                return original(*args, **kwargs)
        finally:
            self.is_compiling = False


def _skips_frame(original: Function, code: object, *args: object, **kwargs: object) -> object:
    is_our_frame = isinstance(code, types.CodeType) and is_ours(code.co_filename)
    return is_our_frame or original(code, *args, **kwargs)
