"""Writes the rest of one frame of the failed run as code."""

from __future__ import annotations

import ast
import copy
import io
import types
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
from .procedure import ENTERED, NEW, PASSED, WALKED
from .totals import PartialTotals

_ENTER_AND_LEAVE = "(lambda block: (block.__enter__(), block.__exit__(None, None, None)))"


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
        self.walks: list[ast.stmt] = []
        """For the trial only, as marks: the statements that take one item from each such iterable,
        and those that enter and leave each unknown context manager."""
        self.enters_unknown = False
        """It enters a context manager again that is neither torch's, a file, nor a progress bar."""
        self.imports: set[str] = set()
        self.shuffled: list[str] = []
        self.cut_loop: frozenset[str] = frozenset()
        self.totals = PartialTotals(level.variables)

    @property
    def returns_partial(self) -> bool:
        """Whether the frame returns a total over a loop that was cut short."""
        returns = (n for n in syntax.walk_scope(self.place.scope) if isinstance(n, ast.Return))
        return any(map(self.totals.are_read_by, returns))

    def body(
        self,
        failing: Sequence[ast.stmt] | None,
        chosen: Mapping[ast.stmt, ast.stmt],
        inner: RemainderWriter | None,
    ) -> list[ast.stmt]:
        """`chosen` has the finished statements that run again. With `failing` as None, the rest of
        the innermost loop's iteration is left out. `inner` has written the function that the failed
        statement calls."""
        self._failing, self._chosen = failing, dict(chosen)
        self.totals.add(inner.totals.attributes if inner else ())
        if inner and inner.returns_partial:
            self._use_partial(self.place.path[-1])
        return self._block(0)

    def _block(self, depth: int) -> list[ast.stmt]:
        place, statement = self.place, self.place.path[depth]
        again = [self._chosen[s] for s in place.before(depth) if s in self._chosen]
        if depth == len(place.path) - 1:
            return [*again, *(self._failing or ()), *self._after(depth)]
        items = self._entered(statement, depth) if isinstance(statement, ast.With) else []
        is_left_out = self._failing is None and depth == place.loops[-1]
        inner = [mark(PASSED, statement)] if is_left_out else self._block(depth + 1)
        if depth in place.loops:
            inner = self._loop(depth, inner)
        elif isinstance(statement, ast.With):
            inner = [_with_body(statement, inner)]
            inner[0].items = items  # type: ignore[attr-defined]
        elif hasattr(statement, "finalbody"):
            inner = [_with_body(statement, inner)]
            if statement.finalbody:
                self.loses.append(f"The `finally` block {self._at(statement)} runs a second time.")
        return [*again, *inner, *self._after(depth)]

    def _after(self, depth: int) -> list[ast.stmt]:
        """A total over part of an epoch must not choose the best model, or steer a schedule."""
        kept = []
        for statement in self.place.after(depth):
            if self.level.has_finished(statement):
                continue
            if self.totals.are_acted_on_by(statement):
                shown = clip(ast.unparse(statement).partition("\n")[0].rstrip(":"), 40)
                self.loses.append(
                    f"They leave out `{shown}` once, as it would act on a partial total."
                )
                continue
            if self.totals.are_read_by(statement):
                self._use_partial(statement)
            else:
                self.totals.note_other(statement)
            kept.append(statement)
        return kept

    def _use_partial(self, statement: ast.stmt) -> None:
        for container in self.totals.note_use(statement):
            self.loses.append(f"`{container}` gets a figure for only a part of that loop.")

    def _at(self, statement: ast.stmt) -> str:
        """By the lines of the failed run, which are those that the user sees."""
        old = self.level.old.path
        twin = old[min(self.place.path.index(statement), len(old) - 1)]
        name = f" of `{self.level.frame.code.co_name}`" if self.level.frame.is_function else ""
        return f"at line {twin.lineno}{name}"

    def _loop(self, depth: int, iteration: list[ast.stmt]) -> list[ast.stmt]:
        loop: Any = self.place.path[depth]
        self.totals.clear()  # the next iteration has totals of its own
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
        rest = LoopReader(loop, done, self.level.variables, self.level.has_run_on).remainder()
        over = f"`{clip(ast.unparse(loop.iter), 40)}`"
        may_walk = rest.is_plain if self._walks_again is None else self._walks_again
        if rest.iterable is None or (rest.walks_again and not may_walk):
            self.loses.append(
                f"The run's place in {over} is not known, so the steps leave out the "
                f"items that were left for the loop {self._at(loop)}."
            )
            lines = range(loop.lineno, (loop.end_lineno or 0) + 1)
            self.cut_loop = self.cut_loop or frozenset(place.unit.line(n).strip() for n in lines)
            self.totals.note_cut(loop)
            return list(loop.orelse)
        if rest.walks_again:
            self.imports.add("itertools")
            walk = f"{syntax.MARK}([next(iter({ast.unparse(loop.iter)}), 0), {NEW!r}][1])"
            self.walks += [mark(WALKED, loop), syntax.parsed_at(walk, loop.iter)]
            self.shuffled += [over] if rest.may_shuffle else []
        result = copy.copy(loop)
        result.iter = syntax.parsed_at(rest.iterable, loop.iter).value  # type: ignore[attr-defined]
        return [result]

    def _entered(self, statement: ast.With, depth: int) -> list[ast.withitem]:
        """What was made from a file that is opened again, such as a CSV writer, is made again too."""
        items = list(map(self._entered_again, statement.items))
        pairs = zip(statement.items, items, strict=True)
        files = {
            n
            for old, new in pairs
            if old is not new
            for n in syntax.names_in(new.optional_vars or new)
        }
        for earlier in (
            s for d in range(depth + 1, len(self.place.path)) for s in self.place.before(d)
        ):
            call = earlier.value if isinstance(earlier, ast.Assign) else None
            given = (
                [*call.args, *(k.value for k in call.keywords)]
                if isinstance(call, ast.Call)
                else []
            )
            if any(getattr(argument, "id", None) in files for argument in given):
                self._chosen[earlier] = earlier
        return items

    def _entered_again(self, item: ast.withitem) -> ast.withitem:
        """A file that was being written is opened for appending."""
        variables, call = self.level.variables, item.context_expr
        if item.optional_vars and (opened := _appending(item, variables)):
            self.appended.add(file_words(look_up(item.optional_vars, variables).name))
            return ast.withitem(opened, item.optional_vars)
        if not _is_known(item, variables):
            self.enters_unknown = True
            if isinstance(call, ast.Call):  # one that a variable holds may be good for one use
                test = f"{syntax.MARK}([{_ENTER_AND_LEAVE}({ast.unparse(call)}), {NEW!r}][1])"
                self.walks += [mark(ENTERED, call), syntax.parsed_at(test, call)]
        return item


def closed_object(level: Level) -> str:
    """The variable of a `with` that the error has left, if entering again would put a new object in
    the place of one that the block has been using."""
    for block in (one for one in level.old.path[:-1] if isinstance(one, ast.With)):
        used = {name for statement in block.body for name in syntax.names_in(statement)}
        for item in (one for one in block.items if one.optional_vars):
            if not (_is_known(item, level.variables) or _appending(item, level.variables)):
                for name in used.intersection(syntax.names_in(item.optional_vars or item)):
                    return name
    return ""


def _is_known(item: ast.withitem, variables: Mapping[str, object]) -> bool:
    call = item.context_expr
    maker = look_up(call.func if isinstance(call, ast.Call) else call, variables)
    return package_of(maker) == "torch" or tqdm.makes_bar(maker) or tqdm.is_trange(maker)


def _appending(item: ast.withitem, variables: Mapping[str, object]) -> ast.expr | None:
    """For a call of any `open` that has opened a file for writing, the same call that appends."""
    call, target = item.context_expr, item.optional_vars
    file: Any = look_up(target, variables) if target else None
    is_file = issubclass(type(file), io.IOBase) and isinstance(getattr(file, "name", None), str)
    if not (is_file and target and isinstance(call, ast.Call) and syntax.callee(call) == "open"):
        return None
    owner = look_up(call.func.value, variables) if isinstance(call.func, ast.Attribute) else io
    takes_path = issubclass(type(owner), types.ModuleType)
    given = (*(one.value for one in call.keywords if one.arg == "mode"), *call.args[takes_path:])
    is_spelt_out = given and isinstance(given[0], ast.Constant)
    mode: object = (
        ast.literal_eval(given[0]) if is_spelt_out else bool(given) and getattr(file, "mode", "")
    )
    if not (isinstance(mode, str) and mode.startswith(("w", "a", "x"))):
        return None
    opened: Any = syntax.replaced(call, given[0], ast.Constant("a" + mode[1:]))
    if takes_path and call.args:  # the path may have been made from the time of day
        opened.args[0] = ast.Attribute(target, "name")
    return syntax.parsed_at(ast.unparse(opened), call).value  # type: ignore[attr-defined]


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
