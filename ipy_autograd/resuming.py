"""What the steps of a fix call to go on inside a function, or inside a trainer, that has failed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from typing import Any

from .code.source import entries, is_users
from .libraries import trainers
from .patches import Patches

rewound_calls: list[tuple[str, int, dict[str, Any], dict[str, Any]]] = []
"""After a rewind, the name, line, globals and locals of each call that was running at the bad step."""


def resume(name: str, line: int) -> Callable[[Any], Callable[[], Any]]:
    """A decorator for the rest of the function `name`, which the last error or rewind left at `line`.

    The result takes no arguments. It runs in that function's module, and each parameter without a
    default gets the value that the variable of its name had in the failed call.
    """
    module, variables = failed_call(name, line)

    def decorate(rest: types.FunctionType) -> Callable[[], Any]:
        function = types.FunctionType(rest.__code__, module, argdefs=rest.__defaults__)
        names = inspect.getargs(rest.__code__).args
        names = names[: len(names) - len(rest.__defaults__ or ())]
        return functools.partial(function, *(variables[one] for one in names))

    return decorate


def failed_call(name: str, line: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its globals and its locals. A trial patches this, so that the locals are rolled back."""
    for index, call in enumerate(rewound_calls):
        if call[:2] == (name, line):
            return rewound_calls.pop(index)[2:]
    error = getattr(sys, "last_value", None)
    for entry in entries(error.__traceback__ if error else None):
        frame = entry.tb_frame
        if (frame.f_code.co_name, entry.tb_lineno) == (name, line) and is_users(frame.f_code):
            return frame.f_globals, dict(frame.f_locals)
    raise LookupError(
        f"the variables of the failed call of `{name}` are gone, because Python keeps only those "
        "of the last error"
    )


@contextlib.contextmanager
def checkpoint_of(trainer: object) -> Iterator[str]:
    """Save the present state of a Transformers or Lightning trainer, and give the path to resume from.

    The checkpoint lies in a folder of its own, which is removed at the end of the block. Inside
    the block, your own hooks for the start of the training are skipped once, since they have run.
    """
    if (library := trainers.library_of(trainer)) is None:
        raise TypeError(f"checkpoint_of takes a trainer, not {type(trainer).__name__}")
    os.makedirs(parent := library.output_folder(trainer), exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="resume-", dir=parent) as folder, Patches() as undo:
        path = library.save_checkpoint(trainer, folder)
        for owner, name in library.hooks_that_ran(trainer):
            code = getattr(getattr(owner, name, None), "__code__", None)
            if code is not None and is_users(code):
                _skip_once(owner, name, undo.enter_context(Patches()))
        yield path


def _skip_once(owner: object, name: str, patches: Patches) -> None:
    """The patch then leaves, so that a later checkpoint need not pickle it."""
    patches.set(owner, name, lambda *args, **kwargs: patches.close())
