"""What the error did on its way out of the blocks around the failed statement."""

from __future__ import annotations

import ast
import builtins
import logging
import types
from collections.abc import Mapping

from ...code import syntax
from ...code.source import is_users
from ...libraries import tqdm
from ...objects import look_up
from .position import Level

_SHARED = ("print", "torch")
"""A clean-up that calls these ends nothing that the block needs, although the block calls them too."""


def cleaned_up_by(level: Level, error: type) -> str:
    """In words, a handler that the error has run, and that a run without it would not have met yet.

    One that only reports, or that saves a checkpoint, does not count.
    """
    for statement in level.old.path[:-1]:
        if not hasattr(statement, "finalbody"):
            continue
        block: ast.Try = statement  # type: ignore[assignment]
        caught = (one.body for one in block.handlers if _catches(one, error, level.variables))
        used = {name for inner in block.body for name in syntax.names_in(inner)}
        for name, body in (("except", next(caught, [])), ("finally", block.finalbody)):
            if not all(_only_reports(one, used, level.variables) for one in body):
                return f"the `{name}` block of the `try` at line {block.lineno}"
    return ""


def _catches(handler: ast.ExceptHandler, error: type, variables: Mapping[str, object]) -> bool:
    """A class that cannot be looked up may have caught it."""
    if handler.type is None:
        return True
    nodes = getattr(handler.type, "elts", [handler.type])
    kinds = (look_up(node, {**vars(builtins), **variables}) for node in nodes)
    return any(not isinstance(kind, type) or issubclass(error, kind) for kind in kinds)


def _only_reports(statement: ast.stmt, used: set[str], variables: Mapping[str, object]) -> bool:
    """`used` are the names in the block that it cleans up after."""
    if isinstance(statement, ast.If):
        inner = (*statement.body, *statement.orelse)
        return all(_only_reports(one, used, variables) for one in inner)
    if isinstance(statement, ast.Assign):
        is_plain = all(isinstance(target, ast.Name) for target in statement.targets)
        if not is_plain or syntax.bound_by(statement) & used:
            return False
    elif not isinstance(statement, (ast.Expr, ast.Raise, ast.Pass)):
        return False
    call = getattr(statement, "value", None)
    if not isinstance(call, ast.Call):
        return True
    root = syntax.root_name(call.func) or ""
    owner, callee = variables.get(root), look_up(call.func, variables)
    if tqdm.is_bar(owner) or issubclass(type(owner), logging.Logger):
        return True
    if type(callee) is types.FunctionType and is_users(callee.__code__):
        return False
    is_function = isinstance(call.func, ast.Name) or issubclass(type(owner), types.ModuleType)
    is_switch = syntax.callee(call).startswith(("set_", "destroy_"))
    return is_function and not is_switch and (root in _SHARED or root not in used)
