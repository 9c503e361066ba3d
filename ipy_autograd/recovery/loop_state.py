"""The variables of a training loop at one backward pass, from which the steps of a fix go on."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from torch import nn

from ..code.source import is_users, is_users_class
from ..objects import attributes, children, is_opaque, is_training_state
from ..replay.frames import FrameState, named_globals, rebound_globals, variables_now

_COUNTS = (int, float, bool)
_RECORDS = (dict, argparse.Namespace, types.SimpleNamespace)
_DEPTH, _WIDTH = 2, 32
_MOST_ELEMENTS = 1 << 17
"""Of a numpy array up to this size, the elements that the run goes on to spoil are put back."""


@dataclasses.dataclass(frozen=True)
class _Global:
    """Stands for a local variable whose value a global one has too, so that `del` still frees it."""

    name: str
    identity: int


class LoopState:
    """The frames' variables, the counters in the user's objects, and the lengths of their lists."""

    def __init__(
        self,
        states: Sequence[FrameState],
        frames: Sequence[types.FrameType],
        modules: Sequence[nn.Module],
    ) -> None:
        """`states` are the same frames as the running `frames`."""
        own = [frame for frame in frames if is_users(frame.f_code)]
        self._globals = [(frame.f_globals, rebound_globals(frame)) for frame in own]
        self._states = list(map(_held_loosely, states))
        self._modes = [(weakref.ref(module), module.training) for module in modules]
        self._lengths: list[tuple[list[object], int]] = []
        self._counts: list[tuple[Any, dict[Any, object]]] = []
        self._arrays: list[tuple[weakref.ref[Any], Any]] = []
        for module in modules:
            if is_users_class(type(module)):
                self._note_counts(module)
        seen: set[int] = set()
        for frame in own:
            names = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
            for value in (
                *names.values(),
                *named_globals(frame).values(),
                *variables_now(frame).values(),
            ):
                self._note(value, _DEPTH, seen)

    def _note(self, value: Any, depth: int, seen: set[int]) -> None:
        if is_opaque(value) or is_training_state(value) or id(value) in seen:
            return
        seen.add(id(value))
        if type(value) is list:
            self._lengths.append((value, len(value)))
        elif type(value) is numpy.ndarray:
            if value.dtype.kind == "f" and value.size <= _MOST_ELEMENTS and value.flags.writeable:
                self._arrays.append((weakref.ref(value), value.copy()))
        elif isinstance(value, _RECORDS) or is_users_class(type(value)):
            self._note_counts(value)
            for _, child, _ in itertools.islice(children(value), _WIDTH if depth else 0):
                self._note(child, depth - 1, seen)

    def _note_counts(self, value: Any) -> None:
        table = value if isinstance(value, dict) else attributes(value)
        items = itertools.islice(dict.items(table), 8 * _WIDTH)  # type: ignore[arg-type]
        if counts := {key: one for key, one in items if type(one) in _COUNTS}:
            self._counts.append((held_weakly(value), counts))

    @property
    def frames(self) -> list[FrameState]:
        """Anew. A variable is missing if the global one that had its value has been rebound."""
        return [
            dataclasses.replace(state, variables=dict(_resolved(state)), carried={})
            for state in self._states
        ]

    @property
    def owners(self) -> Iterator[object]:
        """The objects that `restore` changes, besides the globals."""
        yield from (items for items, _ in self._lengths)
        yield from (holder() for holder, _ in self._counts)
        yield from (reference() for reference, _ in (*self._modes, *self._arrays))

    def restore(self) -> None:
        for scope, variables in self._globals:
            scope.update(variables)
        for items, length in self._lengths:
            del items[length:]
        for holder, counts in self._counts:
            if (owner := holder()) is not None:
                dict.update(owner if isinstance(owner, dict) else vars(owner), counts)
        for reference, values in self._arrays:
            if (array := reference()) is not None and array.shape == values.shape:
                numpy.copyto(array, values, where=~numpy.isfinite(array))
        for reference, is_training in self._modes:
            if (module := reference()) is not None:
                module.training = is_training


def held_weakly(value: object) -> Any:
    """If it can be. The user's own trainer holds the model, which must stay free to die."""
    return weakref.ref(value) if hasattr(value, "__weakref__") else lambda: value


def _held_loosely(state: FrameState) -> FrameState:
    if not is_users(state.code):
        return dataclasses.replace(state, variables={})
    names = {id(value): name for name, value in list(state.globals.items()) if name[:1] != "_"}

    def loosely(value: object) -> object:
        is_object = isinstance(value, nn.Module) or is_users_class(type(value))
        is_shared = state.is_function and is_object and id(value) in names
        return _Global(names[id(value)], id(value)) if is_shared else value

    variables = {name: loosely(value) for name, value in state.variables.items()}
    return dataclasses.replace(state, variables=variables)


def _resolved(state: FrameState) -> Iterator[tuple[str, object]]:
    for name, value in state.variables.items():
        if not isinstance(value, _Global):
            yield name, value
        elif id(found := state.globals.get(value.name)) == value.identity:
            yield name, found
