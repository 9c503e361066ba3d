"""Writes the rest of one frame of the failed run as code."""

from __future__ import annotations

import ast
import copy
import io
from collections.abc import Mapping, Sequence
from typing import Any

from ...code import syntax
from ...libraries import tqdm
from ...objects import look_up
from ...patches import package_of
from ...render.words import clip
from ...replay.guard.overlay import file_words
from .loops import LoopReader
from .position import Level
from .procedure import NEW, PASSED, WALKED


def mark(part: str, place: ast.AST) -> ast.stmt:
    return syntax.parsed_at(f"{syntax.MARK}({part!r})", place)


class RemainderWriter:
    """Puts some statements in the place of the failed one, and adds what the frame had yet to do."""

    def __init__(self, level: Level, walks_again: bool | None) -> None:
        """`walks_again` says whether an iterable may be taken from its start, to skip what was
        used of it. With None, only one that runs none of the user's code may."""
        self.level, self.place, self._walks_again = level, level.new, walks_again
        self.loses: list[str] = []
        self.appended: set[str] = set()
        self.probes: list[ast.stmt] = []
        """For the trial only, as marks: the statements that take one item from each such iterable."""
        self.enters_unknown = False
        """It enters a context manager again that is neither torch's, a file, nor a progress bar."""
        self.imports: set[str] = set()
        self.shuffled: list[str] = []

    def body(
        self, failing: Sequence[ast.stmt] | None, chosen: Mapping[ast.stmt, ast.stmt]
    ) -> list[ast.stmt]:
        """`chosen` has the finished statements that run again. With `failing` as None, the rest of
        the innermost loop's iteration is left out."""
        self._failing, self._chosen = failing, chosen
        return self._block(0)

    def _block(self, depth: int) -> list[ast.stmt]:
        place = self.place
        again = [self._chosen[s] for s in place.before(depth) if s in self._chosen]
        after = [s for s in place.after(depth) if not self.level.has_finished(s)]
        if depth == len(place.path) - 1:
            return [*again, *(self._failing or ()), *after]
        statement = place.path[depth]
        is_left_out = self._failing is None and depth == place.loops[-1]
        inner = [mark(PASSED, statement)] if is_left_out else self._block(depth + 1)
        if depth in place.loops:
            inner = self._loop(depth, inner)
        elif isinstance(statement, ast.With):
            inner = self._with(statement, inner)
        elif hasattr(statement, "finalbody"):
            inner = [_with_body(statement, inner)]
            if statement.finalbody:
                self.loses.append(f"The `finally` block {self._at(statement)} runs a second time.")
        return [*again, *inner, *after]

    def _at(self, statement: ast.stmt) -> str:
        """By the lines of the failed run, which are those that the user sees."""
        old = self.level.old.path
        twin = old[min(self.place.path.index(statement), len(old) - 1)]
        name = f" of `{self.level.frame.code.co_name}`" if self.level.frame.is_function else ""
        return f"at line {twin.lineno}{name}"

    def _loop(self, depth: int, iteration: list[ast.stmt]) -> list[ast.stmt]:
        loop: Any = self.place.path[depth]
        rest = self._rest_of(loop, depth) if isinstance(loop, ast.For) else [loop]
        if not any(map(_leaves_loop, iteration)):
            return [*iteration, *rest]
        once: Any = syntax.parsed_at(
            f"for {self.level.live.unused_name('_once')} in [0]: pass", loop
        )
        once.body, once.orelse = iteration, rest
        return [once]

    def _rest_of(self, loop: ast.For, depth: int) -> list[ast.stmt]:
        place = self.place
        inner = range(depth + 1, len(place.path))
        done = [s for d in inner for s in place.before(d)]
        done += [s.target for s in place.path[depth + 1 :] if isinstance(s, ast.For)]  # type: ignore[misc]
        rest = LoopReader(loop, done, self.level.variables).remainder()
        over = f"`{clip(ast.unparse(loop.iter), 40)}`"
        may_walk = rest.is_plain if self._walks_again is None else self._walks_again
        if rest.iterable is None or (rest.walks_again and not may_walk):
            self.loses.append(
                f"The run's place in {over} was lost with the error, so the steps leave out the "
                f"items that were left for the loop {self._at(loop)}."
            )
            return list(loop.orelse)
        if rest.walks_again:
            self.imports.add("itertools")
            probe = f"{syntax.MARK}([next(iter({ast.unparse(loop.iter)}), 0), {NEW!r}][1])"
            self.probes += [mark(WALKED, loop), syntax.parsed_at(probe, loop.iter)]
            self.shuffled += [over] if rest.may_shuffle else []
        result = copy.copy(loop)
        result.iter = syntax.parsed_at(rest.iterable, loop.iter).value  # type: ignore[attr-defined]
        return [result]

    def _with(self, statement: ast.With, inner: list[ast.stmt]) -> list[ast.stmt]:
        result = _with_body(statement, inner)
        result.items = list(map(self._entered_again, statement.items))
        return [result]

    def _entered_again(self, item: ast.withitem) -> ast.withitem:
        """A file that was being written is opened for appending."""
        variables, call = self.level.variables, item.context_expr
        file: Any = look_up(item.optional_vars, variables) if item.optional_vars else None
        if type(file) in (io.TextIOWrapper, io.BufferedWriter) and isinstance(call, ast.Call):
            mode, name = getattr(file, "mode", ""), ast.unparse(item.optional_vars or call)
            if isinstance(file.name, str) and syntax.callee(call) == "open" and mode[0] in "wax":
                kept = (k for k in call.keywords if k.arg not in ("file", "mode"))
                given = ", ".join([f"{name}.name", repr("a" + mode[1:]), *map(ast.unparse, kept)])
                self.appended.add(file_words(file.name))
                opened: Any = syntax.parsed_at(f"open({given})", call)
                return ast.withitem(opened.value, item.optional_vars)
        maker = look_up(call.func if isinstance(call, ast.Call) else call, variables)
        is_torchs = package_of(maker) == "torch"
        self.enters_unknown |= not (is_torchs or tqdm.makes_bar(maker) or tqdm.is_trange(maker))
        return item


def _with_body(statement: Any, body: list[ast.stmt]) -> Any:
    result = copy.copy(statement)
    is_empty = all(syntax.callee(getattr(s, "value", None)) == syntax.MARK for s in body)
    result.body = [*body, ast.copy_location(ast.Pass(), statement)] if is_empty else body
    return result


def _leaves_loop(node: ast.AST) -> bool:
    """Whether it holds a `break` or a `continue` of the loop around it."""
    if isinstance(node, (ast.Break, ast.Continue)):
        return True
    if isinstance(node, syntax.DEFINITIONS):
        return False
    inner = [node.orelse] if isinstance(node, syntax.Loop) else syntax.blocks(node)
    return any(_leaves_loop(statement) for block in inner for statement in block)
