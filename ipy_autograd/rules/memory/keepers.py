"""Reads the user's code for the lines that add to a variable, and for a backward pass that needs it."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Iterator

from ...code import syntax
from ...code.index import Scope, scope_at, scopes_in
from ...objects import last_attribute
from ...record.context import RunContext
from ...report import Site
from ...torchapi import ops


def running_scopes(context: RunContext) -> list[Scope]:
    """Those of the user's frames in the traceback, outermost first."""
    frames = [f for f in context.failure.frames if not f.library] if context.failure else []
    return [scope_at(context.sources.unit_of(frame), frame.line) for frame in frames]


def _scopes(context: RunContext) -> list[Scope]:
    """The running ones, and the functions of their files and of the cells."""
    running = running_scopes(context)
    units = dict.fromkeys((*(scope.unit for scope in running), *(u for u, _ in context.history())))
    inner = (scope for unit in units if unit.tree for scope in scopes_in(unit, unit.tree))
    functions: dict[str, Scope] = {}
    for scope in inner:
        if scope.name != "<module>" and all(scope.node is not one.node for one in running):
            functions.setdefault(scope.name, scope)  # the latest definition comes first
    return [*dict.fromkeys(running), *functions.values()]


def _is_visible(path: str, function: str, scope: Scope) -> bool:
    """Whether the last part of a path can mean that object in a scope."""
    if "." in path:
        return True
    name = last_attribute(path)
    if function:
        return scope.name.rpartition(".")[2] == function
    is_shared = any(isinstance(node, ast.Global) and name in node.names for node in scope.nodes)
    is_local = name in scope.parameters or any(
        name in syntax.bound_by(n) for n in _statements(scope)
    )
    return scope.name == "<module>" or is_shared or not is_local


def _statements(scope: Scope) -> Iterator[ast.stmt]:
    return (node for node in scope.nodes if isinstance(node, ast.stmt))


def keepers(context: RunContext, path: str, function: str) -> list[Site]:
    """The statements that add something to what a path names, other than a detached value."""
    found: dict[tuple[object, ...], Site] = {}
    for scope in (scope for scope in _scopes(context) if _is_visible(path, function, scope)):
        for target, flows in scope.assignments.items():
            for flow in flows if last_attribute(target) == last_attribute(path) else ():
                if _adds(flow.node, target, path) and _may_hold_a_graph(flow.value):
                    site = scope.site(flow.node, context.sources)
                    found.setdefault((site.user_frame.place, site.user_frame.span), site)
    return list(found.values())


def taking(context: RunContext, made: Site | None, path: str) -> Site | None:
    """The statement that adds to what a path names, if a kept tensor was made as its very operand."""
    frame = made.user_frame if made else None
    if made is None or frame is None or frame.library:
        return None
    scope, node = (
        scope_at(context.sources.unit_of(frame), frame.line),
        context.sources.node_at(frame),
    )
    for flow in (flow for flows in scope.assignments.values() for flow in flows):
        parts = [flow.value, *getattr(flow.value, "elts", ()), *getattr(flow.value, "values", ())]
        is_item = isinstance(flow.node, ast.Call) or any(
            isinstance(target, ast.Subscript) for target in getattr(flow.node, "targets", ())
        )
        if is_item and node in parts and last_attribute(path.partition("[")[0]) in _read(flow.node):
            outer = made.frames[: made.frames.index(frame)]
            return dataclasses.replace(
                made, frames=(*outer, *scope.site(flow.node, context.sources).frames)
            )
    return None


def _adds(node: ast.AST, target: str, path: str) -> bool:
    if isinstance(node, ast.Assign):
        changed: ast.AST = node.targets[0]
        if not (
            isinstance(changed, ast.Subscript) or target in map(ast.unparse, ast.walk(node.value))
        ):
            return False
    elif isinstance(node, (ast.AugAssign, ast.Call)):
        changed = node.target if isinstance(node, ast.AugAssign) else node.func
    else:
        return False
    keys, written = (re.findall(r"\['(.*?)'\]", text)[:1] for text in (path, ast.unparse(changed)))
    return not (keys and written) or keys == written


def _read(node: ast.AST) -> Iterator[str]:
    """The names and attributes whose graphs an expression may pass on."""
    if syntax.callee(node) in ops.DETACHES or syntax.callee(node) in ("float", "int", "len"):
        return
    if isinstance(node, (ast.Name, ast.Attribute)):
        yield node.id if isinstance(node, ast.Name) else node.attr
    for child in ast.iter_child_nodes(node):
        yield from _read(child)


def _may_hold_a_graph(value: ast.AST) -> bool:
    return any(True for _ in _read(value))


def reaches_backward(context: RunContext, path: str, function: str) -> bool:
    """Whether some code may differentiate what a path holds, so that its graphs are needed."""
    scopes = _scopes(context)
    own = {
        scope: {last_attribute(path)} if _is_visible(path, function, scope) else set()
        for scope in scopes
    }
    returning: set[str] = set()
    while True:
        before = sum(map(len, own.values())) + len(returning)
        for scope, names in own.items():
            for target, flows in scope.assignments.items():
                if any(not (names | returning).isdisjoint(_read(flow.value)) for flow in flows):
                    names.add(last_attribute(target))
            for node in scope.nodes:
                is_use = isinstance(node, (ast.Return, ast.Call)) and (names | returning) & {
                    *_read(node)
                }
                if is_use and syntax.callee(node) in (*ops.BACKWARDS, "manual_backward"):
                    return True
                if is_use and isinstance(node, ast.Return):
                    returning.add(scope.name.rpartition(".")[2])
                elif is_use and any(
                    _differentiates(one) for one in scopes if _is_called(one, node)
                ):
                    return True
        if "forward" in returning or "training_step" in returning or "compute_loss" in returning:
            return True  # its caller is not among the user's code
        if before == sum(map(len, own.values())) + len(returning):
            return False


def _is_called(scope: Scope, call: ast.AST) -> bool:
    return scope.name.rpartition(".")[2] == syntax.callee(call)


def _differentiates(scope: Scope) -> bool:
    return any(syntax.callee(node) in ops.BACKWARDS for node in scope.nodes)
