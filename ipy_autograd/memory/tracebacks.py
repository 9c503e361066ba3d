"""The frames that tracebacks keep alive, and letting go of what they and the failed graph hold."""

from __future__ import annotations

import gc
import inspect
import sys
import traceback
import types
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..code.source import clear, is_users
from ..objects import Names, parameters_of
from ..replay import devices, failed_graph
from ..torchapi import internals
from .reach import of_types

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_INITIAL_WRITES = 3


def finished_frames(tracebacks: Iterable[types.TracebackType]) -> list[types.FrameType]:
    """Those of functions that have ended. A generator may only be suspended, and is left out."""
    running = {
        id(f) for top in sys._current_frames().values() for f, _ in traceback.walk_stack(top)
    }
    frames = dict.fromkeys(entry.tb_frame for entry in tracebacks)
    flags = inspect.CO_OPTIMIZED | _RESUMABLE
    return [
        f
        for f in frames
        if id(f) not in running and f.f_code.co_flags & flags == inspect.CO_OPTIMIZED
    ]


def variables_in(frame: types.FrameType) -> Mapping[str, object]:
    return frame.f_locals if frame.f_code.co_flags & inspect.CO_OPTIMIZED else {}


class Kept(NamedTuple):
    """A function whose variables stay, because only they hold something that has been trained."""

    function: str
    name: str


def free(namespace: Mapping[str, object], keeps_trained: bool) -> list[Kept]:
    """Free the failed graph, and the variables of the frames in all tracebacks."""
    failed_graph.free(getattr(sys, "last_value", None))
    named = {id(name.value) for name in Names([(namespace, True)]).tensors}
    kept = []
    for frame in finished_frames(of_types(gc.get_objects(), types.TracebackType)):
        if keeps_trained and (name := _only_trained(frame, named)):
            kept.append(Kept(frame.f_code.co_name, name))
        else:
            clear(frame)
    gc.collect()
    devices.empty_caches()
    return kept


def _only_trained(frame: types.FrameType, named: set[int]) -> str:
    """A variable with weights that have been stepped and that no global variable leads to."""
    if not is_users(frame.f_code):
        return ""
    names = Names([(frame.f_locals, False)])
    own = {id(name.value): name for name in reversed(names.tensors) if id(name.value) not in named}
    for optimizer in (name.value for name in names.optimizers.values()):
        for weight in parameters_of(optimizer):
            is_stepped = (
                vars(optimizer).get("state") or (internals.version(weight) or 0) > _INITIAL_WRITES
            )
            if is_stepped and id(weight) in own:
                return names.of(weight).root  # type: ignore[union-attr]
    return ""
