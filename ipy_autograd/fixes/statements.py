"""A cell as its top-level statements, and what it would mean to run one of them again."""

from __future__ import annotations

import ast
import difflib
import functools
import re
import textwrap
import types
from dataclasses import dataclass
from typing import cast

from torch import nn

from ..code import syntax
from ..code.index import effects_of
from ..code.source import Sources, Unit, is_users
from ..code.syntax import DEFINITIONS
from ..objects import look_up
from ..replay.snapshot.python_objects import names_used
from ..replay.usage import Usage, usage_of
from ..replay.workspace import CellRun
from .live import Live

_SETS_UP = re.compile(
    r"apply|load_state_dict|reset_parameters|register_\w+|add_(module|adapter|param_group)"
)
_TRAINS = {"step", "fit"}
_DRAWS = re.compile(r"rand|shuffle|split|choice|sample|permutation|normal|uniform|bernoulli")
_BACKWARD = {"backward", "manual_backward"}


@dataclass(eq=False)
class Statement:
    """One top-level statement, or several that share a line, with the comments above it."""

    cell: CellRun
    nodes: list[ast.stmt]
    text: str
    live: Live
    edited: bool = False
    ran: bool = True
    """The statement ran to its end."""

    @functools.cached_property
    def tree(self) -> ast.Module:
        return ast.Module(self.nodes, [])

    @functools.cached_property
    def binds(self) -> set[str]:
        return syntax.bound_by(self.tree)

    @functools.cached_property
    def names(self) -> set[str]:
        """Every name in it."""
        return set(syntax.names_in(self.tree)) | self.binds

    @functools.cached_property
    def usage(self) -> Usage:
        return usage_of(Unit(None, None, ast.unparse(self.tree)), self.live.namespace)

    @functools.cached_property
    def writes(self) -> set[str]:
        """The variables through which it writes in place."""
        return {name for node in self.nodes for name in effects_of(node).writes}

    @property
    def code(self) -> str:
        """The statement's text, without the comments and blank lines above it."""
        count = (self.nodes[-1].end_lineno or 0) - syntax.first_line(self.nodes[0]) + 1
        return "\n".join(self.text.split("\n")[-count:])

    @property
    def has_loop(self) -> bool:
        """Whether it is a loop, or calls a function of the user's that may hold one."""
        return any(isinstance(node, syntax.Loop) for node in ast.walk(self.tree)) or any(
            type(self.live.namespace.get(name)) is types.FunctionType for name in self._callees
        )

    @property
    def draws(self) -> bool:
        """Whether it seems to use random numbers. The trial of the steps finds any that this misses."""
        return any(map(_DRAWS.search, self._callees))

    def resumed(self, count: int) -> str:
        """The text of a loop over a `range`, made to start at a later count."""
        loop = cast(ast.For, self.nodes[-1])
        lines = self.text.split("\n")
        at = len(lines) - 1 - ((loop.end_lineno or 0) - loop.iter.lineno)
        end = ast.unparse(cast(ast.Call, loop.iter).args[-1])
        line = lines[at].encode()
        if loop.iter.end_lineno == loop.iter.lineno:
            start, stop = line[: loop.iter.col_offset], line[loop.iter.end_col_offset :]
            lines[at] = f"{start.decode()}range({count}, {end}){stop.decode()}"
        return "\n".join(lines)

    @property
    def is_definition(self) -> bool:
        return isinstance(self.nodes[0], DEFINITIONS)

    @functools.cached_property
    def builds(self) -> set[str]:
        """The variables that it binds to a new model, optimizer or weight."""
        found: set[str] = set()
        for node in syntax.walk_scope(self.tree):
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and _calls(node):
                found |= syntax.bound_by(node)
        return {name for name in found if self.live.is_trained(name)}

    @functools.cached_property
    def sets_up(self) -> set[str]:
        """The trained variables that it initialises, loads, hooks or replaces a part of."""
        found: set[str | None] = set()
        for node in syntax.walk_scope(self.tree):
            if isinstance(node, ast.Assign):
                found.update(syntax.root_name(t) for t in node.targets if self._is_part(t))
            elif isinstance(node, ast.Call) and _SETS_UP.fullmatch(syntax.callee(node)):
                found.add(syntax.root_name(node))
            elif isinstance(node, ast.Call) and _initialises(node):
                found.update(self.names)
        return {name for name in found if name and self.live.is_trained(name)}

    def _is_part(self, target: ast.expr) -> bool:
        path = ast.unparse(target).removesuffix(".data")
        value = None if isinstance(target, ast.Name) else self.live.look_up(path)
        return issubclass(type(value), (nn.Module, nn.Parameter))

    @property
    def handed(self) -> set[str]:
        """For a bare call such as `prune(model)`, the variables that it is given."""
        call = getattr(self.nodes[0], "value", None)
        if not isinstance(self.nodes[0], ast.Expr) or not isinstance(call, ast.Call):
            return set()
        given = (argument for argument in call.args if not isinstance(argument, ast.Call))
        return (
            set() if syntax.callee(call) == "print" else {syntax.root_name(a) or "" for a in given}
        )

    @functools.cached_property
    def _callees(self) -> set[str]:
        """The names that it calls, and those in the user's functions that it calls."""
        found = {syntax.callee(call) for call in _calls(self.tree)}
        pending = list(found)
        for name in pending:
            function = self.live.namespace.get(name)
            if type(function) is types.FunctionType and is_users(function.__code__):
                more = names_used(function.__code__) - found
                found |= more
                pending += more
        return found

    @property
    def differentiates(self) -> bool:
        return bool(self._callees & _BACKWARD)

    @property
    def trains(self) -> bool:
        loops = any(isinstance(node, syntax.Loop) for node in syntax.walk_scope(self.tree))
        methods = (call.func for call in _calls(self.tree) if syntax.callee(call) == "train")
        owners = (
            look_up(m.value, self.live.namespace) for m in methods if isinstance(m, ast.Attribute)
        )
        is_trainer = any(o is not None and not issubclass(type(o), nn.Module) for o in owners)
        return bool(self._callees & _TRAINS) or is_trainer or (loops and self.differentiates)


def _calls(node: ast.AST) -> list[ast.Call]:
    return [part for part in syntax.walk_scope(node) if isinstance(part, ast.Call)]


def _initialises(call: ast.Call) -> bool:
    return bool(re.search(r"\binit\.|\.(normal|uniform)_$", ast.unparse(call.func)))


def statements_of(
    cell: CellRun, unit: Unit, sources: Sources, live: Live
) -> tuple[list[Statement], list[Statement]]:
    """The statements of a cell after it is edited to `unit`, and the statements that the edit removes."""
    before = _split(cell, cell.unit, live)
    reached = cell.tree_that_ran(sources) if cell.failed else None
    last = reached.body[-1].lineno if reached and reached.body else 0
    if cell.failed:
        for statement in before:
            statement.ran = statement.nodes[-1].lineno < last
    if unit.text == cell.unit.text:
        return before, []
    after, removed = _split(cell, unit, live), []
    old, new = ([ast.dump(s.tree) for s in side] for side in (before, after))
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for tag, start, end, first, stop in matcher.get_opcodes():
        for offset, statement in enumerate(after[first:stop]):
            twin = start + min(offset, max(end - start - 1, 0))
            statement.ran = before[min(twin, len(before) - 1)].ran
            statement.edited = tag != "equal"
        removed += before[start:end] if tag != "equal" else []
    return after, removed


def _split(cell: CellRun, unit: Unit, live: Live) -> list[Statement]:
    is_indented = unit.text.lstrip("\n")[:1] in (" ", "\t")
    lines = (textwrap.dedent(unit.text) if is_indented else unit.text).split("\n")
    groups: list[list[ast.stmt]] = []
    if unit.tree:
        for node in unit.tree.body:
            if groups and groups[-1][-1].end_lineno == node.lineno:
                groups[-1].append(node)
            else:
                groups.append([node])
    found, start = list[Statement](), 0
    for nodes in groups:
        end = nodes[-1].end_lineno or start
        while start < nodes[0].lineno - 1 and not found and _is_head(lines[start]):
            start += 1
        if len(nodes) == 1 or "%" in lines[end - 1] or nodes[0].lineno != end:
            found.append(Statement(cell, nodes, "\n".join(lines[start:end]), live))
        else:  # `model = build(); history = []` are two statements, of which one may have to run
            line = lines[end - 1].encode()
            texts = [line[node.col_offset : node.end_col_offset].decode() for node in nodes]
            found += [Statement(cell, [n], t, live) for n, t in zip(nodes, texts, strict=True)]
        start = end
    return found


def _is_head(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith("%%")
