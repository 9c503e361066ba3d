"""Lines that could have done what a replay saw another line do, or what no run has seen done.

The failed run started from other values than the replay. Whatever made it go another way, be it a
branch, a counter, a cache or a swapped layer, it then ran code that the replay did not. So a site
is certain if no such code could have had the same effect.
"""

from __future__ import annotations

import ast
import dis
import re
from collections.abc import Collection
from typing import NamedTuple

import torch

from ..code import syntax
from ..code.index import Scope
from ..code.source import Sources, Unit
from ..needs import ReplayNeeds
from ..report import Frame, Site

_BRANCH_WITH_BODY = re.compile(r"(if|elif|else|case|while|for|except)\b.*:\s*[^\s#]")
"""Such a line counts as run when only its test has."""
RanLine = tuple[Unit, int]
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}


class Spelling(NamedTuple):
    """What the names in the user's text stand for."""

    modules: frozenset[str]
    """The variables that hold a module, as `th` may hold torch."""
    layer_classes: frozenset[str]
    """The names of the classes that the user's `nn.Module` objects have."""


class Likeness(NamedTuple):
    """What a replay is known to share with the failed run. Then only the same op can be a rival."""

    values: bool
    """The effect, to the digit."""
    graph: bool
    """The ops of the graph, of which the site's is one."""


def rivals(
    site: Site,
    scopes: list[Scope],
    ran: Collection[RanLine],
    needs: ReplayNeeds,
    spelling: Spelling,
    same: Likeness,
    sources: Sources,
) -> list[Site]:
    """The lines that the replay did not run, and that could have had the effect of the site."""
    frame = site.user_frame
    unit, act = sources.unit_of(frame), sources.node_at(frame)
    if act is None or unit.tree is None or frame.library:
        return []
    # By text, because a cell that was run twice has each of its lines twice.
    seen = {(u.file, u.line(number).strip()) for u, number in ran}
    seen = {line for line in seen if not _BRANCH_WITH_BODY.match(line[1])}
    names = needs.written_names | {syntax.root_name(syntax.written_by(act, spelling.modules)) or ""}
    is_write = bool(needs.written_names) or syntax.written_by(act) is not None
    results = _assigned(syntax.path_to(unit.tree, frame.line)[-1])
    found = []
    for scope in scopes:
        is_home = scope.unit.text == unit.text and scope.name.endswith(frame.function)
        unrun = [
            node
            for node in scope.nodes
            if hasattr(node, "lineno")
            and (scope.unit.file, scope.unit.line(node.lineno).strip()) not in seen
        ]
        if not _can_have_run(
            scope, spelling, len(unrun) < sum(hasattr(n, "lineno") for n in scope.nodes)
        ):
            continue
        aliases = _aliases(scope, names) if is_write else set()
        for node in unrun:
            is_alike = not same.values or _op(node) == _op(act)
            if is_write and _may_write(node, aliases, spelling):
                is_rival = is_alike or not syntax.written_by(act)
            elif _calls(node, needs.suspect_calls):
                is_rival = is_alike
            elif is_write:
                is_rival = False
            elif isinstance(node, ast.Call) and _op(node) == _op(act):
                is_rival = scope.unit.cell is not None or is_home
            else:
                is_rival = is_home and bool(results & _assigned(node))
                is_rival = is_rival and (not same.graph or _may_have_op(node, act))
            if is_rival and not (is_home and _position(node) == _position(act)):
                found.append(scope.site(node, sources))
    return _distinct(found)


def _may_have_op(statement: ast.AST, act: ast.AST) -> bool:
    """A call of a layer or of a library's function can make the same ops under another name."""
    parts = (n for n in ast.walk(statement) if isinstance(n, (ast.Call, ast.BinOp)))
    names = {_op(part) for part in parts}
    return _op(act) in names or (bool(names) and not hasattr(torch.Tensor, _op(act)))


def _position(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _can_have_run(scope: Scope, spelling: Spelling, was_entered: bool) -> bool:
    """A model's file defines many layers. The failed run used only those that have an instance."""
    owner, is_method, method = scope.name.partition(".")
    if was_entered or not is_method or scope.unit.file is None:
        return True
    return method != "__init__" and (method != "forward" or owner in spelling.layer_classes)


def branches_within(frame: Frame, sources: Sources) -> bool:
    """Whether a line can run in part, so that having run says nothing of one expression in it."""
    tree = sources.unit_of(frame).tree
    statement = syntax.path_to(tree, frame.line)[-1:] if tree else []
    value = getattr(statement[0], "value", None) if statement else None
    try:
        is_expression = isinstance(value, ast.expr)
        code = syntax.compiled(ast.Expression(value), mode="eval") if is_expression else None  # type: ignore[arg-type]
    except SyntaxError:  # an `await` or a `yield`
        return False
    return code is not None and any("_IF_" in i.opname for i in dis.get_instructions(code))


def suspects(
    scopes: list[Scope], needs: ReplayNeeds, spelling: Spelling, sources: Sources
) -> list[Site]:
    """With no run to go by: every line that may be the culprit, judging by its text."""
    found = []
    for scope in scopes:
        aliases = _aliases(scope, needs.written_names)
        for node in scope.nodes:
            writes = needs.written_names and (
                _may_write(node, aliases, spelling) or _sets_inplace(node)
            )
            if writes or _calls(node, needs.suspect_calls):
                found.append(scope.site(node, sources))
    return _distinct(found)


def _distinct(sites: list[Site]) -> list[Site]:
    by_line = {site.user_frame.place: site for site in sites}
    return sorted(by_line.values(), key=lambda s: (s.user_frame.cell or 0, s.user_frame.line))


def _op(node: ast.AST) -> str:
    """`add` for `a += b`, `a + b` and `a.add_(b)`."""
    if isinstance(node, (ast.AugAssign, ast.BinOp)):
        return _OPERATORS.get(type(node.op), type(node.op).__name__)
    return syntax.callee(node).rstrip("_") if isinstance(node, ast.Call) else "setitem"


def _calls(node: ast.AST, names: Collection[str]) -> bool:
    """Whether a node calls one of the names. `data` stands for reading that attribute."""
    if isinstance(node, ast.Attribute):
        return node.attr == "data" and "data" in names
    if not isinstance(node, ast.Call) or not any(n.endswith(syntax.callee(node)) for n in names):
        return False
    called = f".{ast.unparse(node.func)}"
    return any(called.endswith(f".{name}") for name in names)


def _assigned(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Return) and not isinstance(node.value, ast.Constant | None):
        return {"return"}
    return set(map(ast.unparse, node.targets)) if isinstance(node, ast.Assign) else set()


def _sets_inplace(node: ast.AST) -> bool:
    keywords = node.keywords if isinstance(node, ast.Call) else ()
    return any(k.arg == "inplace" and getattr(k.value, "value", True) for k in keywords)


def _aliases(scope: Scope, names: Collection[str]) -> set[str]:
    """The names, the scope's parameters, and the variables that may be views of either."""
    found = {*names, *scope.parameters} - {"self"}
    for node in scope.nodes:
        if isinstance(node, ast.Assign) and _base_name(node.value) in found:
            found |= syntax.bound_by(node)
    return found


def _may_write(node: ast.AST, aliases: set[str], spelling: Spelling) -> bool:
    target = syntax.written_by(node, spelling.modules)
    if target is None or isinstance(node, ast.Assign) or syntax.callee(node) == "requires_grad_":
        return False  # an assignment is met again as its subscript
    return _base_name(target) in aliases


def _base_name(node: ast.AST) -> str:
    """`b` for `a.b[0].view(1)`: the variable or attribute that an expression may be a view of."""
    while isinstance(node, (ast.Subscript, ast.Call)):
        is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        if isinstance(node, ast.Call) and not is_method:
            return ""
        node = node.func.value if isinstance(node, ast.Call) else node.value  # type: ignore[attr-defined]
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")
