"""Stand-ins for the iterators from which a step draws its batch.

The batch that failed is gone, and the iterator cannot be put back. A new one over the same data gives
another batch of the same kind, and leaves the user's where it is.
"""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

from ...torchapi import internals


class Restarted:
    """It is started at its first use, when the snapshot has put its stand-ins into `parts`."""

    def __init__(self, start: Callable[[dict[str, Any]], Iterator[object]], parts: dict[str, Any]):
        self._start, self.parts = start, parts
        self._iterator: Iterator[object] | None = None

    def __iter__(self) -> Restarted:
        return self

    def __next__(self) -> object:
        if self._iterator is None:
            self._iterator = self._start(self.parts)
        return next(self._iterator)


def restarted(iterator: Any) -> Restarted | None:
    """None for an iterator whose source is not known."""
    if issubclass(type(iterator), internals.LOADER_ITERATOR):
        return Restarted(internals.batches_of, internals.loader_parts(iterator))
    if type(iterator) is itertools.cycle:
        seen = next((part for part in gc.get_referents(iterator) if type(part) is list), None)
        return (
            Restarted(lambda parts: itertools.cycle(parts["seen"]), {"seen": seen})
            if seen
            else None
        )
    if type(iterator) is types.GeneratorType and iterator.gi_frame is not None:
        code, variables = iterator.gi_code, iterator.gi_frame.f_locals
        given = inspect.getargs(code)
        names = [*given.args, *code.co_freevars]
        if not (given.varargs or given.varkw) and all(name in variables for name in names):
            start = functools.partial(_call, code, iterator.gi_frame.f_globals)
            return Restarted(start, {name: variables[name] for name in names})
    return None


def _call(code: types.CodeType, module: dict[str, Any], parts: dict[str, Any]) -> Iterator[object]:
    cells = tuple(types.CellType(parts[name]) for name in code.co_freevars)
    names = inspect.getargs(code).args
    keywords = {name: parts[name] for name in names[code.co_argcount :]}
    function = types.FunctionType(code, module, closure=cells)
    return function(*(parts[name] for name in names[: code.co_argcount]), **keywords)
