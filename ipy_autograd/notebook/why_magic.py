"""`%autograd_why`: finds the models and the optimizers among the user's variables."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import torch
from IPython.core.error import UsageError

from ..capture import CapturedStep
from ..investigation import step_plans
from ..objects import Name, Names, look_up_path
from ..record.context import RunContext, Setting
from ..replay.workspace import Budget, Workspace
from ..report import Report, Term
from ..rules.learning import loss_terms, why
from ..session import standalone_replayer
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


def terms_of(
    step: CapturedStep | None, workspace: Workspace, budget: Budget
) -> tuple[tuple[Term, ...], str]:
    """The terms of a step's loss, and a sentence on where they come from or why there are none."""
    if step is None:
        return (
            (),
            "To split the loss into its terms, run this directly after a checked cell that trains.",
        )
    found, reason = tuple[Term, ...](), "no training step can run on its own"
    with standalone_replayer(workspace, budget) as replayer:
        if replayer is None:
            return (), "The loss was not split into its terms, because nothing can run again now."
        for plan in step_plans(step.without_globals().frames, workspace.sources):
            if not found and plan.step.statements.differentiates:
                found, reason = loss_terms.measured_on(plan, replayer)
    which = f"the step of backward pass {step.number}" if step.holds_variables else "one step"
    note = f"The terms come from {which}, which ran again on today's weights and was rolled back."
    note = note if found else f"The loss was not split into its terms, because {reason}."
    return found, " ".join((note, *replayer.harm))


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
