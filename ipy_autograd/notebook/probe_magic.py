"""`%autograd_probe`: reads the options and the call, and marks the call's inputs."""

from __future__ import annotations

import ast
import contextlib
import copy
import io
import re
import sys
import tokenize
import types
from collections.abc import Mapping
from typing import Any, cast

from IPython.core.error import UsageError

from ..code import syntax
from ..code.source import Unit
from ..objects import look_up
from ..probing.inputs import parameter_names
from ..probing.options import Options
from ..probing.running import run_probe
from ..replay.workspace import Budget, Workspace
from ..report import Report
from ..torchapi.internals import is_tensor

_USAGE = (
    "%autograd_probe [--causal] [--causal-input NAME] [--batch-axis N] [--time-axis N] CALL, "
    "such as `model(x)`"
)
_OPTION = r"--(?:(causal-input|batch-axis|time-axis)(?:=|\s+)(\S+)|([a-z][a-z-]*))"
_LEADING, _TRAILING = re.compile(rf"^{_OPTION}(?:\s+|$)"), re.compile(rf"\s+{_OPTION}$")
_MARKER = "__marker__"
_LONGEST_NAME = 30


def probe_line(line: str, workspace: Workspace, budget: Budget) -> Report:
    settings: dict[str, Any] = {}
    line, comment = _split_comment(line)
    while found := _LEADING.search(line) or _TRAILING.search(line):
        name, value, flag = found.groups()
        if name:
            settings[name.replace("-", "_")] = (
                int(value) if value.isdecimal() else value.strip("'\"")
            )
        elif flag == "causal":
            settings["causal"] = True
        elif f"[--{flag} " in _USAGE:
            raise UsageError(f"--{flag} needs a value. Write {_USAGE}")
        else:
            raise UsageError(f"there is no option --{flag}. Write {_USAGE}")
        line = line[: found.start()] + line[found.end() :]
    if line.startswith("--"):
        raise UsageError(f"there is no option {line.split()[0]}. Write {_USAGE}")
    function = _compiled(line + comment, workspace)
    try:
        options = Options(**settings)
        return run_probe(
            lambda own, marker: own["call"](marker), {"call": function}, workspace, options, budget
        )
    except ValueError as problem:
        raise UsageError(str(problem)) from None


def _split_comment(line: str) -> tuple[str, str]:
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(line).readline):
            if token.type == tokenize.COMMENT:
                return line[: token.start[1]].rstrip(), f"  {token.string}"
    return line, ""


def _compiled(call: str, workspace: Workspace) -> types.FunctionType:
    """A function that makes the call, and passes each input through the marker that it is given."""
    cell = workspace.cells[-1].unit if workspace.cells else Unit(0, None, "")
    above = cell.text.partition("%autograd_probe")[0].count("\n")
    unit = Unit(cell.cell, None, "\n" * above + call)
    statements = syntax.parse(unit.text).body if unit.tree else []
    if len(statements) != 1 or not isinstance(statements[0], ast.Expr):
        raise UsageError(f"write {_USAGE}")
    expression = copy.deepcopy(statements[0].value)
    calls = [node for node in ast.walk(expression) if isinstance(node, ast.Call)]
    if not calls:
        raise UsageError(f"`{call}` calls nothing. Write {_USAGE}")
    marked = [c for c in calls if not _is_plumbing(c, workspace.namespace)] or calls
    texts = {
        argument: ast.unparse(argument)
        for argument in ast.walk(expression)
        if isinstance(argument, ast.expr)
    }
    for node in marked:
        names = parameter_names(look_up(node.func, workspace.namespace))
        for index, argument in enumerate(node.args):
            if isinstance(argument, ast.Starred):
                argument.value, names = _marked(argument.value, [texts[argument.value]]), []
            else:
                node.args[index] = _marked(argument, [texts[argument], *names[index : index + 1]])
        for keyword in node.keywords:
            keyword.value = _marked(keyword.value, [texts[keyword.value], keyword.arg or ""])
    tree = ast.parse(f"lambda {_MARKER}: 0", mode="eval")
    cast(ast.Lambda, tree.body).body = expression
    code = syntax.compiled(
        ast.fix_missing_locations(tree), workspace.sources.filename_for(unit), mode="eval"
    )
    inner = next(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    if sys.version_info >= (3, 11):
        inner = inner.replace(co_qualname="<module>")
    return types.FunctionType(inner.replace(co_name="<module>"), workspace.namespace)


def _is_plumbing(call: ast.Call, variables: Mapping[str, object]) -> bool:
    """A function of torch or numpy, or a tensor's method, only prepares an input."""
    if isinstance(call.func, ast.Attribute) and is_tensor(look_up(call.func.value, variables)):
        return True
    root = look_up(ast.Name(syntax.root_name(call.func) or ""), variables)
    return isinstance(root, types.ModuleType) and root.__name__.partition(".")[0] in (
        "torch",
        "numpy",
    )


def _marked(argument: ast.expr, names: list[str]) -> ast.expr:
    """The marker's count is read first, so that it can tell whether the argument used an input."""
    names = [name for name in names if 0 < len(name) <= _LONGEST_NAME]
    call = cast(
        ast.Call, ast.parse(f"{_MARKER}.mark({_MARKER}.count, 0, {names!r})", mode="eval").body
    )
    for node in ast.walk(call):
        ast.copy_location(node, argument)
    call.args[1] = argument
    return call
