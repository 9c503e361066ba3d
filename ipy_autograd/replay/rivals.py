"""Lines that could have done what a replay saw another line do, or what no run has seen done.

The failed run started from other values than the replay. Whatever made it go another way, be it a
branch, a counter, a cache or a swapped layer, it then ran code that the replay did not. So a site
is certain if no such code could have had the same effect.
"""

from __future__ import annotations

import ast
import dis
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..code import syntax
from ..code.source import Sources, Unit
from ..record.context import ReplayHints
from ..report import Frame, Site

_BRANCH_WITH_BODY = re.compile(r"(if|elif|else|case|while|for|except)\b.*:\s*[^\s#]")
"""Such a line counts as run when only its test has."""
RanLine = tuple[Unit, int]
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}


class Scope(NamedTuple):
    """A function, or the top level of a cell as far as it ran."""

    unit: Unit
    node: ast.AST
    name: str


def scopes_in(unit: Unit, node: ast.AST, name: str) -> Iterator[Scope]:
    """A definition and those inside it."""
    if not isinstance(node, ast.ClassDef):
        yield Scope(unit, node, name)
    for inner in syntax.walk_scope(node):
        if isinstance(inner, (*syntax.SCOPES, ast.ClassDef)):
            own = getattr(inner, "name", "<lambda>")
            yield from scopes_in(
                unit, inner, f"{name}.{own}" if isinstance(node, ast.ClassDef) else own
            )


def rivals(
    site: Site,
    scopes: list[Scope],
    ran: Collection[RanLine],
    hints: ReplayHints,
    same_values: bool,
    sources: Sources,
) -> list[Site]:
    """With `same_values`, the effect is known to the digit, so only the same op can be a rival."""
    frame = site.user_frame
    unit, act = sources.unit_of(frame), sources.node_at(frame)
    if act is None or unit.tree is None or frame.library:
        return []
    # By text, because a cell that was run twice has each of its lines twice.
    seen = {(u.cell is None and u.file, u.line(number).strip()) for u, number in ran}
    seen = {line for line in seen if not _BRANCH_WITH_BODY.match(line[1])}
    names = hints.written_names | {syntax.root_name(syntax.written_by(act, hints.modules)) or ""}
    is_write = bool(hints.written_names) or syntax.written_by(act) is not None
    results = _assigned(syntax.path_to(unit.tree, frame.line)[-1])
    found = []
    for scope in scopes:
        is_home = scope.unit.text == unit.text and scope.name.endswith(frame.function)
        for node in syntax.walk_scope(scope.node):
            line = getattr(node, "lineno", 0)
            if (
                not line
                or (scope.unit.cell is None and scope.unit.file, scope.unit.line(line).strip())
                in seen
            ):
                continue
            if is_write and _may_write(node, scope, names, hints):
                is_rival = not same_values or _op(node) == _op(act) or not syntax.written_by(act)
            elif is_write:
                is_rival = _calls(node, hints.suspect_calls) and (
                    not same_values or _op(node) == _op(act)
                )
            elif isinstance(node, ast.Call) and _op(node) == _op(act):
                is_rival = True
            else:
                is_rival = is_home and bool(results & _assigned(node))
            if is_rival:
                found.append(_site(scope, node, sources))
    return _distinct(found)


def branches_within(frame: Frame, sources: Sources) -> bool:
    """Whether a line can run in part, so that having run says nothing of one expression in it."""
    tree = sources.unit_of(frame).tree
    statement = syntax.path_to(tree, frame.line)[-1:] if tree else []
    value = getattr(statement[0], "value", None) if statement else None
    try:
        code = compile(ast.Expression(value), "", "eval") if isinstance(value, ast.expr) else None
    except SyntaxError:  # an `await` or a `yield`
        return False
    return code is not None and any("_IF_" in i.opname for i in dis.get_instructions(code))


def suspects(scopes: list[Scope], hints: ReplayHints, sources: Sources) -> list[Site]:
    """With no run to go by: every line that may be the culprit, judging by its text."""
    return _distinct(
        [
            _site(scope, node, sources)
            for scope in scopes
            for node in syntax.walk_scope(scope.node)
            if (
                hints.written_names
                and (_may_write(node, scope, hints.written_names, hints) or _sets_inplace(node))
            )
            or _calls(node, hints.suspect_calls)
        ]
    )


def _site(scope: Scope, node: ast.AST, sources: Sources) -> Site:
    return Site((sources.frame_at(scope.unit, node, scope.name),))


def _distinct(sites: list[Site]) -> list[Site]:
    by_line = {site.user_frame.place: site for site in sites}
    return sorted(by_line.values(), key=lambda s: (s.user_frame.cell or 0, s.user_frame.line))


def _op(node: ast.AST) -> str:
    """`add` for `a += b`, `a + b` and `a.add_(b)`."""
    if isinstance(node, (ast.AugAssign, ast.BinOp)):
        return _OPERATORS.get(type(node.op), type(node.op).__name__)
    return syntax.callee(node).rstrip("_") if isinstance(node, ast.Call) else "setitem"


def _calls(node: ast.AST, names: Collection[str]) -> bool:
    called = f".{ast.unparse(node.func)}" if isinstance(node, ast.Call) else ""
    return any(called.endswith(f".{name}") for name in names)


def _assigned(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Return) and not isinstance(node.value, ast.Constant | None):
        return {"return"}
    return set(map(ast.unparse, node.targets)) if isinstance(node, ast.Assign) else set()


def _sets_inplace(node: ast.AST) -> bool:
    keywords = node.keywords if isinstance(node, ast.Call) else ()
    return any(k.arg == "inplace" and getattr(k.value, "value", True) for k in keywords)


def _may_write(node: ast.AST, scope: Scope, names: Collection[str], hints: ReplayHints) -> bool:
    """Whether a node writes to one of the names, to an argument, or to a view of either."""
    target = syntax.written_by(node, hints.modules)
    if target is None or isinstance(node, ast.Assign) or syntax.callee(node) == "requires_grad_":
        return False  # an assignment is met again as its subscript
    arguments = getattr(scope.node, "args", None)
    reachable = {
        *names,
        *(a.arg for a in ast.walk(arguments or ast.Pass()) if isinstance(a, ast.arg)),
    }
    for other in syntax.walk_scope(scope.node):
        if isinstance(other, ast.Assign) and _base_name(other.value) in reachable - {"self"}:
            reachable |= syntax.bound_by(other)
    return _base_name(target) in reachable - {"self"}


def _base_name(node: ast.AST) -> str:
    """`b` for `a.b[0].view(1)`: the variable or attribute that an expression may be a view of."""
    while isinstance(node, (ast.Subscript, ast.Call)):
        is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        if isinstance(node, ast.Call) and not is_method:
            return ""
        node = node.func.value if isinstance(node, ast.Call) else node.value  # type: ignore[attr-defined]
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")
