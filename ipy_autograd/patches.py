"""Temporary changes to other people's attributes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

__tracebackhide__ = True  # for pytest
Function = Callable[..., Any]
_ABSENT = object()
WRAPPER_NAME = "patched_call"


class Patches(contextlib.ExitStack):
    """An exit stack that also replaces attributes until it closes."""

    def __init__(self) -> None:
        super().__init__()
        self.replacements: dict[int, object] = {}
        """By the id of each wrapped function, its wrapper."""

    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name) is not value:
                return  # someone has replaced ours since, and theirs stays
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        setattr(owner, name, value)
        self.callback(undo)

    def wrap(
        self,
        owner: object,
        name: str,
        around: Callable[..., object],
        when: Callable[[], bool],
        packed: bool = False,
    ) -> bool:
        """Route calls through `around(original, *args, **kwargs)` while `when()` holds. With
        `packed`, the call is `around(original, args, kwargs)`, which is quicker for many keywords.

        A copy of the wrapper that outlives the patch calls the original. Returns whether the
        attribute exists.
        """
        original = getattr(owner, name, None)
        if not callable(original):
            return False

        def patched_call(*args: object, **kwargs: object) -> object:
            if not when():
                return original(*args, **kwargs)
            return around(original, args, kwargs) if packed else around(original, *args, **kwargs)

        def let_go() -> None:
            nonlocal around, when
            when, around = bool, _call

        # Torch marks some functions with attributes, as a scheduler does an optimizer's `step`.
        is_function = isinstance(original, (types.FunctionType, types.MethodType))
        functools.update_wrapper(
            patched_call, original, updated=["__dict__"] if is_function else []
        )
        self.set(owner, name, patched_call)
        self.callback(let_go)
        self.replacements[id(original)] = patched_call
        return True


def _call(function: Function, /, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)


class LazyModule:
    """A module that is imported at its first use."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module(self._name), name)


def loaded(path: str) -> Any:
    """The module or attribute at "module" or "module:a.b"; None if it was never imported."""
    module, _, attributes = path.partition(":")
    found = sys.modules.get(module)
    for name in filter(None, attributes.split(".")):
        found = getattr(found, name, None)
    return found


def package_of(kind: type) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def nothing(*args: object, **kwargs: object) -> None:
    """What a muted call is routed to."""
