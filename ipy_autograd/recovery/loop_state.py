"""The variables of a training loop at one backward pass, from which the steps of a fix go on."""

from __future__ import annotations

import dataclasses
import types
import weakref
from collections.abc import Iterator, Sequence

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from ..code.source import is_users, is_users_class
from ..replay.frames import FrameState, computed_in, named_globals, rebound_globals, variables_now
from .records import Records

_DATA = (torch.Tensor, numpy.ndarray, DataLoader, Dataset, int, float, str, list, tuple, dict)


@dataclasses.dataclass(frozen=True)
class _Global:
    """Stands for a local variable whose value a global one has too, so that `del` still frees it."""

    name: str
    identity: int


class LoopState:
    """The frames' variables, the modes of the modules, and the records that they lead to."""

    def __init__(
        self,
        states: Sequence[FrameState],
        frames: Sequence[types.FrameType],
        modules: Sequence[nn.Module],
    ) -> None:
        """`states` are the same frames as the running `frames`."""
        own = [frame for frame in frames if is_users(frame.f_code)]
        self._globals = [
            (frame.f_globals, _data_named_by(frame) | rebound_globals(frame)) for frame in own
        ]
        self._states = list(map(_held_loosely, states))
        self._modes = [(weakref.ref(module), module.training) for module in modules]
        self._records = Records()
        for module in modules:
            if is_users_class(type(module)):
                self._records.note_fields(module, 1)
        for frame in own:
            names = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
            for value in (
                *names.values(),
                *named_globals(frame).values(),
                *variables_now(frame).values(),
            ):
                self._records.note(value)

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
        yield from self._records.owners
        yield from (module() for module, _ in self._modes)

    def forget_unchanged(self) -> None:
        """Call it when the run has ended, so that what the user changes later stays."""
        self._records.forget_unchanged()
        self._globals = [
            (scope, {k: v for k, v in variables.items() if k not in scope or scope[k] is not v})
            for scope, variables in self._globals
        ]

    def restore(self) -> None:
        for scope, variables in self._globals:
            scope.update(variables)
        self._records.restore()
        for reference, is_training in self._modes:
            if (module := reference()) is not None:
                module.training = is_training


def _data_named_by(frame: types.FrameType) -> dict[str, object]:
    """A later statement of the cell may rebind these. Models are left out, so that they can die."""
    named = {k: v for k, v in named_globals(frame).items() if issubclass(type(v), _DATA)}
    computed = computed_in(named)
    return {k: v for k, v in named.items() if not (k in computed or k.startswith("_"))}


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
