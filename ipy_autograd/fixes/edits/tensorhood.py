"""Whether an expression of the user's gives a tensor, as far as that is known without running it."""

from __future__ import annotations

import ast
import sys
import types

import torch

from ...code import syntax
from ...code.index import Scope, scope_at
from ...code.source import Unit, modules_from
from ...report import Finding, Span
from ...torchapi import internals, ops
from .live import Live

_FUNCTIONS = ("torch", "F")
_SHARED_WITH_OTHERS = ("values", "data", "index", "count", "sort", "add", "type", "shape", "size")


class Tensorhood:
    """Judges by the live variables, the finding's tensors, and what the code does with a value."""

    def __init__(self, finding: Finding, live: Live) -> None:
        self._live = live
        self._named = {facts.name for facts in finding.tensors}
        self._attributes = {name.rpartition(".")[2] for name in self._named if "." in name}

    def holds(self, unit: Unit, span: Span) -> bool:
        scope = scope_at(unit, span[0])
        found = (n for n in scope.parents if isinstance(n, ast.expr) and n.lineno == span[0])
        node = next((n for n in found if unit.span_of(n) == span), None)
        return node is not None and self._is_tensor(node, scope, set())

    def has_torch(self, unit: Unit) -> bool:
        """Whether the name `torch` is defined where a cell or a file runs."""
        aliases = (n for n in ast.walk(unit.tree or ast.Pass()) if isinstance(n, ast.alias))
        is_imported = any("torch" in syntax.bound_by(alias) for alias in aliases)
        return is_imported or (unit.file is None and "torch" in self._live.namespace)

    def is_module(self, unit: Unit, code: str) -> bool:
        name = code.partition(".")[0]
        if unit.file is None and name in self._live.namespace:
            return type(self._live.namespace[name]) is types.ModuleType and "(" not in code
        aliases = (n for n in ast.walk(unit.tree or ast.Pass()) if isinstance(n, ast.alias))
        if name == "torch" or (unit.file is None and name in syntax.USUAL_MODULES):
            return "(" not in code
        return "(" not in code and any(name in syntax.bound_by(alias) for alias in aliases)

    def is_model(self, code: str) -> bool:
        return issubclass(type(self._live.look_up(code)), torch.nn.Module)

    def name_of(self, unit: Unit, module: str) -> str:
        homes = modules_from(unit.file) if unit.file else []
        variables = vars(homes[0]) if homes else self._live.namespace
        parts = module.split(".")
        for length in range(len(parts), 0, -1):
            wanted = sys.modules.get(".".join(parts[:length]))
            names = [
                name for name, value in variables.items() if value is wanted and name[0] != "_"
            ]
            if names and wanted:
                return ".".join([names[0], *parts[length:]])
        return module

    def _is_tensor(self, node: ast.expr, scope: Scope, seen: set[str]) -> bool:
        if (verdict := _by_use(node, scope)) is not None:
            return verdict
        if isinstance(node, ast.BinOp):
            return any(self._is_tensor(side, scope, seen) for side in (node.left, node.right))
        if isinstance(node, ast.UnaryOp):
            return self._is_tensor(node.operand, scope, seen)
        if isinstance(node, ast.Call) and _gives_one_tensor(node):
            return True
        if isinstance(node, ast.Call):
            parent = scope.parents.get(node)
            names = parent.targets[:1] if isinstance(parent, ast.Assign) else []
            return any(self._is_tensor_name(name, scope, seen) for name in names)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, (ast.Tuple, ast.Slice)):
            return isinstance(node.slice, ast.Tuple) or self._is_tensor(node.value, scope, seen)
        if isinstance(node, ast.Attribute) and node.attr in ("T", "mT", *self._attributes):
            return True
        return self._is_tensor_name(node, scope, seen)

    def _is_tensor_name(self, node: ast.expr, scope: Scope, seen: set[str]) -> bool:
        name = ast.unparse(node)
        if name in seen:
            return False
        seen.add(name)
        own = {*scope.parameters, *scope.assignments}
        is_local = scope.name != "<module>" and syntax.root_name(node) in own
        if not is_local and (value := self._live.look_up(name)) is not None:
            return internals.is_tensor(value)
        uses = scope.uses.get(name, ())
        values = (
            found.value
            for found in scope.assignments.get(name, ())
            if isinstance(found.node, ast.Assign) and ast.unparse(found.node.targets[0]) == name
        )
        return (
            name in self._named
            or any(_by_use(use, scope) for use in uses)
            or any(self._is_tensor(value, scope, seen) for value in values)
        )


def _gives_one_tensor(call: ast.Call) -> bool:
    name = syntax.callee(call)
    owner = ast.unparse(call.func.value) if isinstance(call.func, ast.Attribute) else None
    is_torchs = owner in _FUNCTIONS or (owner not in (None, "np") and hasattr(torch.Tensor, name))
    return name == "log_prob" or (is_torchs and name not in ops.NOT_ONE_TENSOR)


def _by_use(node: ast.expr, scope: Scope) -> bool | None:
    """What the expression around a value shows of it; None if nothing."""
    parent = scope.parents.get(node)
    if isinstance(parent, ast.Attribute):
        return None if parent.attr in _SHARED_WITH_OTHERS else hasattr(torch.Tensor, parent.attr)
    if isinstance(parent, ast.Subscript) and parent.value is node:
        is_key = isinstance(parent.slice, ast.Constant) and isinstance(parent.slice.value, str)
        return False if is_key else isinstance(parent.slice, ast.Tuple) or None
    if isinstance(parent, ast.Assign) and parent.value is node:
        return False if isinstance(parent.targets[0], (ast.Tuple, ast.List)) else None
    if isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.MatMult):
        return True
    if isinstance(parent, ast.Call) and parent.args[:1] == [node]:
        takes_others = syntax.callee(parent) in ("cat", "stack", "tensor", "from_numpy", "einsum")
        is_function = syntax.root_name(parent.func) in _FUNCTIONS and not takes_others
        return True if is_function and hasattr(torch.Tensor, syntax.callee(parent)) else None
    return False if isinstance(parent, ast.Starred) else None
