"""Follows a total over a loop that was cut short, which must not choose the best model."""

from __future__ import annotations

import ast
import inspect
import types
from collections.abc import Iterable, Mapping

from ...code import syntax
from ...code.index import effects_of, flows_in
from ...code.source import is_users
from ...objects import is_training_state, last_attribute, look_up
from ...replay.snapshot.python_objects import names_used


class PartialTotals:
    """The variables and attributes of one frame that hold such a total, or what was made from one.

    Each is known by its last word, so that `self.total` is also found as `trainer.total`.
    """

    def __init__(self, variables: Mapping[str, object]) -> None:
        self._variables = variables
        self._paths: set[str] = set()

    @property
    def attributes(self) -> set[str]:
        """Those that the frame's caller can see too."""
        return {path for path in self._paths if "." in path}

    def add(self, paths: Iterable[str]) -> None:
        self._paths.update(paths)

    def clear(self) -> None:
        self._paths.clear()

    def note_cut(self, loop: ast.For) -> None:
        """The rest of this loop is left out."""
        for node in ast.walk(loop):
            if isinstance(node, ast.Assign):
                targets = {syntax.container_of(target) for target, *_ in flows_in(node)}
                self.add(targets & set(map(ast.unparse, ast.walk(node.value))))
            elif isinstance(node, (ast.AugAssign, ast.Call)):
                self.add(syntax.container_of(target) for target, *_ in flows_in(node))

    def note_use(self, statement: ast.stmt) -> list[str]:
        """It runs, and is given a partial total. Returns the containers that then keep one."""
        flows = [(node, target) for node in ast.walk(statement) for target, *_ in flows_in(node)]
        self.add(effects_of(statement).binds)
        self.add(syntax.container_of(target) for _, target in flows)
        kept = (t for n, t in flows if isinstance(n, ast.Call) or isinstance(t, ast.Subscript))
        return list(dict.fromkeys(map(syntax.container_of, kept)))

    def note_other(self, statement: ast.stmt) -> None:
        """It runs, and is given none."""
        self._paths -= effects_of(statement).always_binds

    def are_read_by(self, node: ast.AST) -> bool:
        """Directly, or as an attribute by a function of the user's that it calls."""
        if not self._paths:
            return False
        attributes = set(map(last_attribute, self.attributes))
        parts = list(ast.walk(node))
        names = effects_of(node).reads if isinstance(node, ast.stmt) else syntax.names_in(node)
        read = {
            n.attr
            for n in parts
            if isinstance(n, ast.Attribute) and not isinstance(n.ctx, ast.Store)
        }
        for code in filter(None, map(self._users_code, parts)):
            read |= names_used(code)
        return not (self._paths.isdisjoint(names) and attributes.isdisjoint(read))

    def are_acted_on_by(self, statement: ast.stmt) -> bool:
        """Whether it decides by one, adds one up, or hands one to something that may decide."""
        if not self.are_read_by(statement):
            return False
        if isinstance(statement, ast.If):
            inner = (*statement.body, *statement.orelse)
            return self.are_read_by(statement.test) or any(map(self.are_acted_on_by, inner))
        if isinstance(statement, ast.Expr):
            owner = getattr(getattr(statement.value, "func", None), "value", statement)
            is_state = is_training_state(look_up(owner, self._variables))
            return is_state or self._users_code(statement.value) is not None
        own = effects_of(statement)
        return bool(own.binds & own.reads - self._paths)

    def _users_code(self, call: ast.AST) -> types.CodeType | None:
        """What a call of the user's function, method or callable object runs."""
        if not isinstance(call, ast.Call):
            return None
        callee = look_up(call.func, self._variables)
        if callee is None and isinstance(call.func, ast.Attribute):
            owner = look_up(call.func.value, self._variables)
            callee = inspect.getattr_static(type(owner), call.func.attr, None)
        elif type(callee) is not types.FunctionType:
            callee = inspect.getattr_static(type(callee), "__call__", None)
        is_own = type(callee) is types.FunctionType and is_users(callee.__code__)
        return callee.__code__ if is_own else None
