"""`%autograd_why`: finds the models and the optimizers among the user's variables."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import torch
from IPython.core.error import UsageError

from ..objects import Name, Names, look_up_path
from ..record.context import RunContext, Setting
from ..replay.workspace import Workspace
from ..report import Report
from ..rules.learning import why
from ..torchapi import internals

_WANTED = "%autograd_why takes a model (an `nn.Module`), such as `model` or `agent.actor`"


def table_for(argument: str, workspace: Workspace, seen: why.Remembered, ask: why.Ask) -> Report:
    context = RunContext(Setting(workspace.sources, workspace.namespace, workspace.that_ran))
    with internals.unobserved(), contextlib.closing(context):
        models = [_named(argument, workspace.namespace)] if argument else _outermost(context.names)
        models = [model for model in models if any(True for _ in model.value.parameters())]
        if models:
            return why.table(context, models, seen, ask)
    if argument:
        raise UsageError(f"`{argument}` has no parameters. {_WANTED}")
    raise UsageError(f"there is no model among your variables. {_WANTED}")


def _named(argument: str, variables: Mapping[str, object]) -> Name:
    value = look_up_path(argument, variables)
    if not issubclass(type(value), torch.nn.Module):
        what = "was not found" if value is None else f"is a {type(value).__name__}"
        raise UsageError(f"`{argument}` {what}. {_WANTED}")
    return Name(argument, argument, True, value, 0)


def _outermost(names: Names) -> list[Name]:
    """Without a model whose parameters a larger one has too."""
    found, covered = [], set[int]()
    paths = {name.path for name in names.modules.values()}
    variables = [name for name in names.modules.values() if not _is_part(name.path, paths)]
    for name in sorted(variables, key=lambda n: -sum(1 for _ in n.value.modules())):
        own = set(map(id, name.value.parameters()))
        if not own <= covered:
            found.append(name)
            covered |= own
    return found


def _is_part(path: str, paths: set[str]) -> bool:
    """Whether it was reached through another module."""
    return any(path[:end] in paths for end, c in enumerate(path) if c in ".[")
