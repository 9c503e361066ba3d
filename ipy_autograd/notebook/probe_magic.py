"""`%autograd_probe`: reads the options and the call, and marks the call's inputs."""

from __future__ import annotations

import ast
import copy
import re
import sys
import types
from collections.abc import Mapping
from typing import Any, cast

from IPython.core.error import UsageError

from ..code import syntax
from ..code.source import Unit
from ..objects import look_up
from ..probing.questions import Options, run_probe
from ..replay.workspace import Budget, Workspace
from ..report import Report
from ..torchapi.internals import is_tensor

_USAGE = "%autograd_probe [--causal] [--batch-axis N] [--time-axis N] CALL, such as `model(x)`"
_OPTION = re.compile(r"--(causal)(?:\s+|$)|--(batch|time)-axis[ =]\s*(\S+)\s*")
_MARK = "__mark__"


def probe_line(line: str, workspace: Workspace, budget: Budget) -> Report:
    settings: dict[str, Any] = {}
    while found := _OPTION.match(line):
        if found[1]:
            settings["causal"] = True
        else:
            settings[f"{found[2]}_axis"] = int(found[3]) if found[3].isdecimal() else found[3]
        line = line[found.end() :]
    if line.startswith("--"):
        raise UsageError(f"there is no option {line.split()[0]}. Write {_USAGE}")
    function = _compiled(line, workspace)
    try:
        options = Options(**settings)
        return run_probe(
            lambda mark, own: own["call"](mark), {"call": function}, workspace, options, budget
        )
    except ValueError as problem:
        raise UsageError(str(problem)) from None


def _compiled(call: str, workspace: Workspace) -> types.FunctionType:
    """A function that makes the call, and passes each input through its one argument."""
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
    for node in [c for c in calls if not _is_plumbing(c, workspace.namespace)] or calls:
        for index, argument in enumerate(node.args):
            if isinstance(argument, ast.Starred):
                argument.value = _marked(argument.value)
            else:
                node.args[index] = _marked(argument)
        for keyword in node.keywords:
            keyword.value = _marked(keyword.value)
    tree = ast.parse(f"lambda {_MARK}: 0", mode="eval")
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


def _marked(argument: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(_MARK, ast.Load()), [argument], []), argument)
