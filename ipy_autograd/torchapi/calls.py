"""What we know about a torch function before it runs: its name, and what it will write."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, float16

from ..code.syntax import is_inplace_name
from ..patches import Function
from . import internals, ops, schemas
from .internals import PLAIN_TENSORS

Args = tuple[Any, ...]
Kwargs = dict[str, object]
Targets = Callable[[Args, Kwargs], list[object]]


_SCALARS = {int, float, bool, str, slice, type(None)}
_OPTIONS = {int, bool, str, type(None)}


@dataclass(frozen=True, slots=True)
class Call:
    """What a torch function does, as far as its name and its schema say."""

    name: str
    passive: bool
    """The call neither makes a tensor nor changes one."""
    targets: Targets | None
    cause: str
    """If its writes do not increment a version counter, the reason."""
    is_nan_free: bool
    """Short of an overflow, it makes no NaN from finite inputs."""
    special: bool
    """The call is not a plain computation: the recorder has a rule for its name."""
    routine: bool = False
    """The call writes nothing, and makes no NaN even of infinities that the user has asked for."""


def describe(func: Function) -> Call:
    name = getattr(func, "__name__", "") or type(func).__name__
    passive = name in ops.QUERIES
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        passive = name == "__get__" and attribute not in ops.VIEW_PROPERTIES
        passive |= name == "__delete__" and attribute != "grad"
        name = attribute if name == "__get__" else attribute + "="
    written = schemas.written_by(func)
    cause = "statistics" if any(one.is_statistic for one in written or ()) else ""
    cause = "fused" if name.startswith(internals.FUSED_PREFIX) else cause
    is_nan_free = (name[:-1] if is_inplace_name(name) else name) in ops.NAN_FREE_CALLS
    special = name in ops.FLAG_SETTERS | ops.ESCAPES | ops.BACKWARDS | {
        internals.SET_GRAD_MODE,
        *ops.SETTERS,
    }
    targets = _by_name(name) if written is None else _by_schema(written)
    routine = is_nan_free and targets is None and name not in ops.MIXES_INFINITIES | ops.COMPARES
    return Call(name, passive, targets, cause, is_nan_free, special, routine)


def _by_schema(written: Sequence[schemas.Written]) -> Targets | None:
    if not written:
        return None
    return lambda args, kwargs: [one.argument_in(args, kwargs) for one in written]


def _by_name(name: str) -> Targets | None:
    """For a function that has no schema."""
    if name in ops.GATHERS:
        return lambda args, kwargs: [args[0] if args else next(iter(kwargs.values()), None)]
    if name in ops.LOOKUPS:
        return lambda args, kwargs: [args[1]] if kwargs.get("max_norm") is not None else []
    if is_inplace_name(name) or name in ops.INPLACE_OPERATORS or name.endswith("="):
        return lambda args, kwargs: [args[0] if args else next(iter(kwargs.values()), None)]
    return None


def writes_by_keyword(kwargs: Kwargs) -> bool:
    return bool("out" in kwargs or kwargs.get("inplace"))


def targets_of(call: Call, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """The tensors that a call is about to write."""
    found = call.targets(args, kwargs) if call.targets else []
    if kwargs:
        if kwargs.get("inplace") and args:
            found = [args[0]]
        found = [*found, kwargs.get("out")]
    return tensors_in(found)


def tensors_in(values: Iterable[object]) -> list[torch.Tensor]:
    """The tensors among some arguments or results, through lists and tuples."""
    found: list[Any] = []
    for value in values:
        if type(value) in PLAIN_TENSORS:
            found.append(value)
        elif type(value) in _SCALARS:
            continue
        elif isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
            found += tensors_in(value)
    return found


def stays_in_graph(args: Args, result: Any) -> bool:
    """Whether a call has made a new tensor that cannot overflow, of tensors that all have history."""
    for value in args:
        if type(value) in PLAIN_TENSORS:
            if not value.requires_grad:
                return False
        elif type(value) not in _OPTIONS:
            return False
    return (
        type(result) is Tensor
        and result.requires_grad
        and result.dtype is not float16
        and internals.base_of(result) is None
    )
