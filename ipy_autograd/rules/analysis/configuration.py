"""The user's lines that configure a model: what they can change when a library's line is guilty."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Collection

from torch import nn

from ...code import syntax
from ...code.source import is_users_class
from ...objects import split_path
from ...record.context import RunContext
from ...report import Site
from ..builder import FindingBuilder
from .assignments import calls, in_constructor

_FULL_HOOK = re.compile(r"register_(module_)?full_backward_(pre_)?hook")


def label_hook(builder: FindingBuilder) -> None:
    """Show the user's line that registers a full backward hook, if they have just one."""
    context = builder.context
    lines = [x for x in calls(context, context.failure) if _FULL_HOOK.match(syntax.callee(x.node))]
    if len(lines) == 1:
        builder.setting("hook", "a full backward hook is registered here", lines[0].site(context))


def label_inplace_flag(builder: FindingBuilder, write: Site | None) -> None:
    """Where one of torch's layers wrote in place, show the user's line that told it to."""
    context = builder.context
    if write is None or not write.module_path or "inplace" not in _arguments(write.module_type):
        return
    owner, step = split_path(write.module_path)
    holder = next((n.value for n in context.names.modules.values() if n.path == owner), None)
    if holder is None or type(holder) is nn.Sequential and not _is_own_model(context, write):
        return
    lines = calls(context, write)
    if type(holder) is not nn.Sequential:
        made = in_constructor(context, type(holder), step[1:])
        lines = [x._replace(node=n) for x in made for n in ast.walk(x.node) if not x.unit.library]
    lines = [x for x in lines if syntax.callee(x.node) == write.module_type and _is_on(x.node)]
    if len(lines) == 1:
        builder.setting("inplace", "the layer is told to work in place", lines[0].site(context))


def _arguments(layer: str) -> Collection[str]:
    return inspect.signature(getattr(nn, layer)).parameters if hasattr(nn, layer) else ()


def _is_own_model(context: RunContext, write: Site) -> bool:
    """Whether no library's class lies on the way to the layer, and so may have built it."""
    above = (
        n
        for n in context.names.modules.values()
        if write.module_path.startswith((n.path + ".", n.path + "["))
    )
    return all(
        is_users_class(type(n.value)) or type(n.value).__module__.startswith("torch.nn")
        for n in above
    )


def _is_on(call: ast.AST) -> bool:
    assert isinstance(call, ast.Call)
    flags = [*call.args[-1:], *(k.value for k in call.keywords if k.arg == "inplace")]
    return any(isinstance(flag, ast.Constant) and flag.value is True for flag in flags)
