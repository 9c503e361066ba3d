"""Which arguments a torch function writes, by its own declaration."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..patches import Function
from . import internals

_STATISTICS = ("running_mean", "running_var")
"""The norms' schemas do not declare these writes. Torch's own tools go by these names too."""
_UPDATES_STATISTICS = ("training", "use_input_stats")
_KEEP_VALUES = ("record_stream", "retain_grad", "set_data")
"""Their schemas declare a write only so that a compiler keeps them in order."""
_NORMS = (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm)
"""These are written in Python, so a function mode does not see the operator that they call."""


class Argument(NamedTuple):
    """One argument of a function."""

    position: int | None
    """None if it can be given only by keyword."""
    name: str

    def value_in(
        self, args: Sequence[object], kwargs: Mapping[str, object], default: object = None
    ) -> object:
        if self.position is not None and self.position < len(args):
            return args[self.position]
        return kwargs.get(self.name, kwargs.get("input") if self.name == "self" else default)


class Written(NamedTuple):
    """An argument that a function writes."""

    argument: Argument
    is_statistic: bool = False
    """It belongs to running statistics, whose updates increment no version counter."""
    switch: Argument | None = None
    """The argument that says whether it is written."""

    def argument_in(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """None if this call leaves it alone."""
        is_written = self.switch is None or self.switch.value_in(args, kwargs, True)
        return self.argument.value_in(args, kwargs) if is_written else None


def written_by(func: Function) -> list[Written] | None:
    """None if the function declares nothing. What a native function's `out=` writes is left out."""
    if any(func is norm for norm in _NORMS):
        names = inspect.signature(func).parameters
        return _written([Argument(*pair) for pair in enumerate(names)], [])
    if (schemas := internals.schemas_of(func)) is None:
        return None
    if getattr(func, "__name__", "").partition(".")[0] in _KEEP_VALUES:
        return []
    is_operator, found = internals.is_operator_type(type(func)), []
    for schema in schemas:
        arguments, declared = [], []
        for position, given in enumerate(schema.arguments):
            arguments.append(Argument(None if given.kwarg_only else position, given.name))
            is_write = given.alias_info is not None and given.alias_info.is_write
            if is_write and (is_operator or not given.kwarg_only):
                declared.append(arguments[-1])
        found += _written(arguments, declared)
    return list(dict.fromkeys(found))


def _written(arguments: list[Argument], declared: list[Argument]) -> list[Written]:
    switch = next((one for one in arguments if one.name in _UPDATES_STATISTICS), None)
    statistics = [one for one in arguments if one.name in _STATISTICS]
    has_statistics = any(one.name.startswith("running_") for one in arguments)
    return [
        *(Written(one, True, switch) for one in statistics),
        *(Written(one, has_statistics) for one in declared if one not in statistics),
    ]
