"""The frames of a run, with their variables, from which a training step can be run again."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import itertools
import linecache
import re
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..code.source import Role, entries, role_of
from ..objects import has_history, locals_of, tensors_near
from ..record.evidence.digests import can_be_nan, is_finite
from ..torchapi import internals

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MAX_KEPT_ELEMENTS = 1 << 18
"""A computed tensor of up to this size is kept without its graph, in case it is carried state."""
_MAX_OUTLINED_ELEMENTS = 1 << 22
Stack = list[tuple[types.FrameType, int]]
Outline = tuple[tuple[int, ...], bool]
"""A tensor's shape, and whether it is finite. Other draws of dropout seldom change either."""


@dataclass(frozen=True, eq=False)
class FrameState:
    """One frame at one moment."""

    code: types.CodeType
    lasti: int
    globals: dict[str, Any]
    variables: dict[str, object]
    """A function's locals. For top-level code, the globals that may have moved on since."""
    computed: frozenset[str]
    """The variables that hold a result of the forward pass."""
    outlines: dict[str, Outline] = field(default_factory=dict)
    """After a pass that went wrong, that of each tensor."""
    carried: dict[str, object] = field(default_factory=dict)
    """Of the variables that its loop has rebound since the step began, their values at that time."""
    is_called_directly: bool = False
    """No code of torch's, such as a decorator, lies between it and the frame before."""
    is_in_module: bool = False
    """It runs under the call of an `nn.Module`."""

    @property
    def line(self) -> int:
        """As Python counts it."""
        lines = (line for start, end, line in self.code.co_lines() if start <= self.lasti < end)
        return next(lines, None) or self.code.co_firstlineno

    @property
    def is_function(self) -> bool:
        return bool(self.code.co_flags & inspect.CO_OPTIMIZED)

    @property
    def can_run_again(self) -> bool:
        """A generator, a comprehension or a lambda has no statements to start from."""
        is_named = self.code.co_name.isidentifier() and not self.code.co_flags & _RESUMABLE
        return is_named or not self.is_function

    @property
    def scope(self) -> Mapping[str, object]:
        return collections.ChainMap(self.variables, self.globals)


def frames_of_error(error: BaseException) -> list[FrameState]:
    """From outermost to innermost, up to the backward pass if the error came out of one."""
    stack = [(entry.tb_frame, entry.tb_lasti) for entry in entries(error.__traceback__)]
    roots = roots_of_failed_pass(error)
    is_cut = bool(roots) and not any(root.requires_grad for root in roots)
    found = []
    for state, frame in _states(stack):
        variables = dict(frame.f_locals) if state.is_function else {}
        computed = computed_in({**named_globals(frame), **variables}, is_cut)
        found.append(replace(state, variables=variables, computed=computed))
    return found


def _states(stack: Stack) -> Iterator[tuple[FrameState, types.FrameType]]:
    """The frames that a report shows, each still without its variables."""
    raw = [frame for frame, _ in stack]
    for frame, lasti in itertools.takewhile(lambda entry: not internals.is_engine(entry[0]), stack):
        if role_of(frame.f_code.co_filename) is not Role.NOISE:
            outer = raw[: raw.index(frame)]
            state = FrameState(
                frame.f_code,
                lasti,
                frame.f_globals,
                {},
                frozenset(),
                is_called_directly=not outer
                or role_of(outer[-1].f_code.co_filename) is not Role.NOISE,
                is_in_module=any(one.f_code is internals.MODULE_CALL for one in outer),
            )
            yield state, frame


def roots_of_failed_pass(error: BaseException) -> list[torch.Tensor]:
    """None if the error did not come out of a backward pass."""
    passes = (internals.roots_of_pass(entry.tb_frame) for entry in entries(error.__traceback__))
    return next(filter(None, passes), [])


def frames_now(
    start: types.FrameType | None, is_root: Callable[[types.CodeType], bool], has_gone_wrong: bool
) -> dict[types.FrameType, FrameState]:
    """The running frames, up to the innermost one for which `is_root` holds. No graph is kept."""
    stack = []
    for frame, _ in traceback.walk_stack(start):
        stack.append((frame, frame.f_lasti))
        if is_root(frame.f_code):
            break
    found = {}
    for state, frame in _states(stack[::-1]):
        variables = variables_now(frame) if state.is_function else named_globals(frame)
        computed = computed_in(variables)
        outlines = outlines_of(variables) if has_gone_wrong else {}
        if state.is_function:
            variables = without_graphs(variables, computed)
        else:  # the other globals stay where they are, and `del` must free them
            stored = _stored_by(frame.f_code) - computed
            variables = {k: v for k, v in variables.items() if k in stored}
        found[frame] = replace(state, variables=variables, computed=computed, outlines=outlines)
    return found


def variables_now(frame: types.FrameType) -> dict[str, object]:
    """The locals of a running function. Top-level code has none."""
    return locals_of(frame) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else {}


def rebound_globals(frame: types.FrameType) -> dict[str, object]:
    """The globals that a frame's code binds, with their values but without their graphs."""
    variables = {k: frame.f_globals[k] for k in _stored_by(frame.f_code) & frame.f_globals.keys()}
    return without_graphs(variables, computed_in(variables))


def outlines_of(variables: Mapping[str, object]) -> dict[str, Outline]:
    return {
        name: (tuple(value.shape), value.numel() > _MAX_OUTLINED_ELEMENTS or is_finite(value))
        for name, value in variables.items()
        if internals.is_tensor(value) and can_be_nan(value)
    }


def without_graphs(variables: dict[str, object], computed: frozenset[str]) -> dict[str, object]:
    """Detach the small results of a forward pass, and drop the others."""
    for name in computed:
        value = variables.pop(name)
        is_plain = internals.is_tensor(value) or type(value) in (list, tuple, dict)
        if is_plain and _size(value) <= _MAX_KEPT_ELEMENTS:
            variables[name] = _detached(value)
    return variables


def named_globals(frame: types.FrameType) -> dict[str, object]:
    """For top-level code, the variables of its cell. IPython compiles each statement on its own."""
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    text = "".join(linecache.getlines(frame.f_code.co_filename))
    names = {*frame.f_code.co_names, *re.findall(r"[^\W\d]\w*", text)}
    return {name: frame.f_globals[name] for name in names & frame.f_globals.keys()}


@functools.lru_cache(8)
def _stored_by(code: types.CodeType) -> set[str]:
    stores = ("STORE_NAME", "STORE_GLOBAL")
    return {one.argval for one in dis.get_instructions(code) if one.opname in stores}


def computed_in(variables: Mapping[str, object], is_cut: bool = False) -> frozenset[str]:
    """With `is_cut` the loss has no history, so any single float counts as a result."""

    def is_result(tensor: torch.Tensor) -> bool:
        is_scalar = is_cut and not internals.is_lazy(tensor) and not tensor.dim()
        return has_history(tensor) or (is_scalar and tensor.is_floating_point())

    found = (name for name, value in variables.items() if any(map(is_result, tensors_near(value))))
    return frozenset(found) - {"self"}


def _size(value: object) -> int:
    return sum(tensor.numel() for tensor in tensors_near(value))


def _detached(value: Any) -> object:
    if internals.is_tensor(value):
        return value.detach()
    if type(value) in (list, tuple):
        return type(value)(map(_detached, value))
    return value if type(value) is not dict else {k: _detached(v) for k, v in value.items()}
