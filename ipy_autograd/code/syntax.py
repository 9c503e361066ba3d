"""Questions about Python's syntax and names that several steps ask."""

from __future__ import annotations

import ast
import bisect
import copy
import itertools
import re
import textwrap
import warnings
from collections.abc import Collection, Iterator
from typing import Any, TypeVar, cast

N = TypeVar("N", bound=ast.AST)
MAGIC_CALL = "_ipy_autograd_magic"
MARK = "_ipy_autograd_mark"
"""The trial of a fix's steps calls this where one part of them ends and the next begins."""
PASSED = "passed"
"""What `MARK` is given where a trial goes past the statement that failed."""
REPEAT = "_ipy_autograd_repeat"
"""The variable of a loop that runs one iteration of the user's loop several times."""
ONCE = "_ipy_autograd_turn"
TIME_MASK = "if 1: "  # as long as "%time ", so columns stay put
USUAL_MODULES = frozenset(("torch", "F", "nn", "init"))
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
Loop = ast.For | ast.AsyncFor | ast.While
_PLAIN_CELL_MAGIC = re.compile(r"\s*%%(autograd_check|autograd_steps|time|capture|prun)\b")
_LINE_MAGIC = re.compile(r"(\s*(?:[\w., ]+=\s*)?)([%!?].*|(?:pip|conda) .*|[\w.]+\?+)$")

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_QUIET = [("ignore", None, kind, None, 0) for kind in (SyntaxWarning, DeprecationWarning)]


def compiled(source: str | ast.AST, filename: str = "", mode: str = "exec", flags: int = 0) -> Any:
    """Like `compile`, without repeating the warnings that the user has already seen.

    `warnings.catch_warnings` would make each of the user's other warnings show again.
    """
    filters = cast(list[object], warnings.filters)
    filters[:0] = _QUIET
    try:
        return compile(source, filename, mode, flags, dont_inherit=True)  # type: ignore[arg-type]
    finally:
        for entry in _QUIET:
            filters.remove(entry)


def parse(text: str) -> ast.Module:
    return compiled(text, flags=ast.PyCF_ONLY_AST)


def parsed_at(code: str, place: ast.AST) -> ast.stmt:
    """A statement of ours, at the position of some of the user's code."""
    statement = ast.parse(code).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def replaced(whole: N, part: ast.AST, new: ast.AST) -> N:
    """A copy of some syntax, with `new` in the place of `part`."""
    return copy.deepcopy(whole, {id(part): new})


def as_python(cell: str) -> str | None:
    """A cell as plain Python, line for line, or None if it is not Python.

    Magics that only wrap the code vanish. Other magics and shell commands become calls of
    `MAGIC_CALL` with their text.
    """
    if cell.lstrip("\n")[:1] in (" ", "\t"):
        cell = textwrap.dedent(cell)
    lines = cell.split("\n")
    for index, line in enumerate(lines):
        if _PLAIN_CELL_MAGIC.match(line):
            lines[index] = "#" + line
        elif line.lstrip().startswith("%%"):
            return None
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    for _ in range(len(lines) + 1):
        try:
            parse("\n".join(lines))
            return "\n".join(lines)
        except ValueError:
            return None
        except SyntaxError as problem:
            index = min(problem.lineno or 1, len(lines)) - 1
            if not (magic := _LINE_MAGIC.match(lines[index])):
                return None
            if magic[2].startswith("%time "):
                lines[index] = magic[1] + (TIME_MASK if "=" not in magic[1] else " " * 6)
                lines[index] += magic[2][6:]
            else:
                lines[index] = f"{magic[1]}{MAGIC_CALL}({magic[2]!r})"
    return None


def blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """The statement lists directly inside a statement."""
    for name in ("body", "orelse", "finalbody"):
        if isinstance(block := getattr(node, name, None), list) and block:
            yield block
    for part in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        yield part.body


def covers(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", 0) or 0)


def first_line(definition: ast.AST) -> int:
    """As its code object counts, with any decorators."""
    return min(node.lineno for node in (definition, *getattr(definition, "decorator_list", ())))  # type: ignore[union-attr]


def path_to(tree: ast.AST, line: int) -> list[ast.stmt]:
    """The statements that contain a line, from outermost to innermost."""
    for block in blocks(tree):
        index = bisect.bisect_left(block, line, key=lambda statement: statement.end_lineno or 0)
        if index < len(block) and covers(block[index], line):
            return [block[index], *path_to(block[index], line)]
    return []


def statements_at(tree: ast.AST, line: int) -> list[ast.stmt]:
    """Like the last of `path_to`, with the other statements that share the line through `;`."""
    *outer, last = [tree, *path_to(tree, line)]
    siblings = next((block for block in blocks(outer[-1]) if last in block), []) if outer else []
    start = bisect.bisect_left(siblings, line, key=lambda statement: statement.end_lineno or 0)
    return list(
        itertools.takewhile(lambda s: covers(s, line), itertools.islice(siblings, start, None))
    )


def path_in_scope(tree: ast.AST, line: int) -> tuple[ast.AST, list[ast.stmt]]:
    """The function or module that runs a line, and the statements within it around the line."""
    scope, path = tree, path_to(tree, line)
    for index in reversed(range(len(path))):
        if isinstance(path[index], SCOPES):
            return path[index], path[index + 1 :]
    return scope, path


def walk_scope(scope: ast.AST) -> Iterator[ast.AST]:
    """Every node of a scope, without entering the functions and classes that it defines."""
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, (*SCOPES, ast.ClassDef)):
            pending.extend(ast.iter_child_nodes(node))


def names_in(node: ast.AST, context: type = ast.expr_context) -> list[str]:
    found = (n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context))
    return list(dict.fromkeys(found))


def root_name(node: ast.AST | None) -> str | None:
    """`a` for `a.b[0].c()`."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call, ast.Starred)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def container_of(node: ast.AST) -> str:
    """`a.b` for `a.b[0]` and for `a.b.setdefault(key, [])`."""
    while True:
        if isinstance(node, ast.Subscript):
            node = node.value
        elif callee(node) in ("setdefault", "get") and isinstance(node.func, ast.Attribute):  # type: ignore[attr-defined]
            node = node.func.value  # type: ignore[attr-defined]
        else:
            return ast.unparse(node)


def callee(node: ast.AST | None) -> str:
    """`c` for `a.b.c()` and for `c()`."""
    func = node.func if isinstance(node, ast.Call) else None
    return func.attr if isinstance(func, ast.Attribute) else getattr(func, "id", "")


def is_inplace_name(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def loop_counter(loop: ast.AST) -> str | None:
    """The variable that numbers a loop's iterations from one to the next, if there is one."""
    if not isinstance(loop, ast.For):
        return None
    target, over = loop.target, loop.iter
    if callee(over) == "tqdm" and cast(ast.Call, over).args:
        over = cast(ast.Call, over).args[0]
    if isinstance(target, ast.Tuple) and callee(over) == "enumerate":
        return ast.unparse(target.elts[0])
    is_range = callee(over) in ("range", "trange") and len(cast(ast.Call, over).args) < 3
    return ast.unparse(target) if is_range else None


def _is_dotted(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) or isinstance(node, ast.Attribute) and _is_dotted(node.value)


def written_by(node: ast.AST | None, modules: Collection[str] = USUAL_MODULES) -> ast.expr | None:
    """The expression that a node writes to in place, judging by its syntax alone."""
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Assign):
        return written_by(node.targets[0])
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return node
    if not isinstance(node, ast.Call):
        return None
    keywords = {keyword.arg: keyword.value for keyword in node.keywords}
    if "out" in keywords:
        return keywords["out"]
    if "inplace" in keywords and node.args:
        return node.args[0]
    if isinstance(node.func, ast.Attribute) and is_inplace_name(node.func.attr):
        if _is_dotted(node.func) and root_name(node.func) in modules and node.args:
            return node.args[0]
        return written_by(node.func.value, modules) or node.func.value
    return None


def reads_before_binding(statements: list[ast.stmt]) -> set[str]:
    """Names whose earlier value the statements may use."""
    reads: set[str] = set()

    def use(node: ast.AST, bound: set[str]) -> None:
        inner = {a.arg for a in ast.walk(node) if isinstance(a, ast.arg)}
        for part in ast.walk(node):
            if isinstance(part, ast.comprehension):
                inner.update(names_in(part.target))
        reads.update(set(names_in(node, ast.Load)) - inner - bound)

    def run(block: list[ast.stmt], bound: set[str]) -> set[str]:
        for statement in block:
            if isinstance(statement, (*SCOPES, ast.ClassDef)):
                for part in (*statement.decorator_list, *getattr(statement, "bases", ())):
                    use(part, bound)
                bound |= bound_by(statement)
                continue
            inner = list(blocks(statement))
            head = [c for c in ast.iter_child_nodes(statement) if not isinstance(c, ast.stmt)]
            for part in head:
                use(part, bound)
            if isinstance(statement, ast.AugAssign):
                reads.update(set(names_in(statement.target)) - bound)
            bound |= {name for part in head for name in bound_by(part)}
            after = [run(block, set(bound)) for block in inner]
            if isinstance(statement, ast.If):
                bound |= set.intersection(*after) if statement.orelse else set()
            elif after:
                bound |= after[0]
        return bound

    run(statements, set())
    return reads


def bound_by(node: ast.AST) -> set[str]:
    """The names that a node binds in its own scope."""
    if isinstance(node, DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {(node.asname or node.name).partition(".")[0]}
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Load) else {node.id}
    if isinstance(node, (ast.Lambda, ast.comprehension)):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in bound_by(child)}
