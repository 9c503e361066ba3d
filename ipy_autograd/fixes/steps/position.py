"""Where the failed run stood: in each frame, which statements had finished and which had not."""

from __future__ import annotations

import ast
import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...code import syntax
from ...code.source import Sources, Unit, function_name, line_after_edit
from ...objects import look_up
from ...replay.frames import FrameState
from ...replay.step_slice import differentiates
from ...report import Frame
from ..edits.live import Live

_OWN_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True, eq=False)
class Place:
    """A statement of a text, with the statements and the blocks around it, outermost first."""

    unit: Unit
    scope: ast.AST
    path: list[ast.stmt]

    @classmethod
    def at(cls, unit: Unit, line: int, ordinal: int) -> Place | None:
        """`ordinal` counts the statements that share the line."""
        scope, path = syntax.path_in_scope(unit.tree or ast.Pass(), line)
        if not path:
            return None
        sharing = syntax.statements_at(scope, line)
        return cls(unit, scope, [*path[:-1], sharing[min(ordinal, len(sharing) - 1)]])

    @functools.cached_property
    def blocks(self) -> list[list[ast.stmt]]:
        parents = zip([self.scope, *self.path], self.path, strict=False)
        return [next(b for b in syntax.blocks(parent) if s in b) for parent, s in parents]

    def before(self, depth: int) -> list[ast.stmt]:
        return self.blocks[depth][: self.blocks[depth].index(self.path[depth])]

    def after(self, depth: int) -> list[ast.stmt]:
        return self.blocks[depth][self.blocks[depth].index(self.path[depth]) + 1 :]

    @functools.cached_property
    def finished(self) -> list[ast.stmt]:
        return [s for depth in range(len(self.path)) for s in self.before(depth)]

    @functools.cached_property
    def loops(self) -> list[int]:
        """The depths of the loops that were running."""
        outer = enumerate(self.path[:-1])
        return [d for d, s in outer if isinstance(s, syntax.Loop) and self.blocks[d + 1] is s.body]

    @functools.cached_property
    def iteration(self) -> list[ast.stmt]:
        """What had finished of the innermost loop's iteration; without a loop, of the scope."""
        depths = range(self.loops[-1] + 1 if self.loops else 0, len(self.path))
        return [statement for depth in depths for statement in self.before(depth)]


class Level:
    """One frame of the failed run, in its text before and after an edit."""

    def __init__(self, frame: FrameState, shown: Frame, old: Place, new: Place, live: Live) -> None:
        self.frame, self.shown, self.old, self.new, self.live = frame, shown, old, new, live
        self.has_run_on = False

    @property
    def failing(self) -> ast.stmt:
        return self.new.path[-1]

    @functools.cached_property
    def variables(self) -> Mapping[str, object]:
        """With the loops' counts as the error left them, which later cells may have rebound."""
        counts: dict[str, object] = {
            name: int(text) for name, text in self.shown.loop if text.lstrip("-").isdigit()
        }
        return collections.ChainMap(counts, self.frame.variables, self.frame.globals)

    @functools.cached_property
    def parameters(self) -> frozenset[str]:
        arguments = ast.walk(getattr(self.old.scope, "args", ast.Pass()))
        return frozenset(node.arg for node in arguments if isinstance(node, ast.arg))

    def has_finished(self, statement: ast.stmt) -> bool:
        """Whether the edit has moved a statement that had finished to after the failed one."""
        text = ast.dump(statement)
        later = (s for depth in range(len(self.old.path)) for s in self.old.after(depth))
        return text in map(ast.dump, self.old.finished) and text not in map(ast.dump, later)

    def call_of(self, inner: FrameState) -> ast.Call | None:
        """The call by which the failed statement entered a frame, if no other call came before it."""
        if list(syntax.blocks(self.failing)):
            return None
        nodes = list(ast.walk(self.failing))
        calls = [node for node in nodes if isinstance(node, ast.Call)]

        def enters(call: ast.Call) -> bool:
            callee = look_up(call.func, self.variables)
            is_named = syntax.callee(call) == inner.code.co_name and not isinstance(callee, type)
            return is_named or getattr(callee, "__code__", None) is inner.code

        entering = list(filter(enters, calls))
        if len(entering) != 1:
            return None
        call, inside = entering[0], set(ast.walk(entering[0]))
        if any(isinstance(node, _OWN_SCOPES) and call in ast.walk(node) for node in nodes):
            return None
        earlier = (c for c in calls if _end(c) < _end(call) and c not in inside)
        return None if any(earlier) else call

    @property
    def can_go_on(self) -> bool:
        """Whether the rest of the frame can be written as code that stands on its own."""
        place = self.new
        for statement, block in zip(place.path, place.blocks[1:], strict=False):
            is_try = type(statement).__name__.startswith("Try")
            if is_try and block is not getattr(statement, "body", None):
                return False
            if isinstance(statement, (ast.ClassDef, ast.AsyncFor, ast.AsyncWith)):
                return False
        if isinstance(self.failing, ast.For):  # the error came out of its iterator
            return False
        return not self.frame.is_function or not self._needs_its_function()

    def _needs_its_function(self) -> bool:
        """Closures, `super()` and private names work only in the function that they were made for."""
        place = self.new
        rest = [place.path[0], *place.after(0)]
        nodes = [node for statement in rest for node in ast.walk(statement)]
        names = (getattr(node, "attr", getattr(node, "id", "")) for node in nodes)
        if any(n == "super" or (n[:2] == "__" and n[-2:] != "__") for n in names):
            return True
        if any(isinstance(node, ast.Nonlocal) for node in ast.walk(place.scope)):
            return True
        made = (node for statement in place.finished for node in ast.walk(statement))
        closures = [node for node in made if isinstance(node, syntax.SCOPES)]
        shared = {n for one in closures for n in syntax.names_in(one)} & {
            *self.frame.code.co_cellvars
        }
        again = {node for d in place.loops[:1] for node in ast.walk(place.path[d])}
        is_remade = all(closure in again for closure in closures)
        return not is_remade and any(shared & syntax.bound_by(statement) for statement in rest)


def _end(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


class Position:
    """The frames of the failed run, from its cell inwards."""

    def __init__(self, frames: Sequence[FrameState], sources: Sources, failure: Sequence[Frame]):
        """`failure` has the same frames as the report shows them."""
        self._frames: list[tuple[FrameState, Frame, Place | None]] = []
        self._lives: dict[FrameState, Live] = {}
        self.has_run_on = False
        """The run went on from here, and so has used up its iterators and progress bars."""
        loops = {(one.place, one.function.rpartition(".")[2]): one for one in failure}
        for frame in frames:
            shown = next(iter(sources.frames(((frame.code, frame.lasti, ()),))), None)
            place = _place_of(shown, sources) if shown else None
            if shown is not None and (place or frame.is_function):  # else it is `%time`'s own
                shown = loops.get((shown.place, function_name(frame.code.co_name)), shown)
                self._frames.append((frame, shown, place))

    def close(self) -> None:
        for live in self._lives.values():
            live.close()
        for frame, *_ in self._frames:
            frame.variables.clear()
        vars(self).clear()

    def levels(self, edited: Callable[[Unit], Unit], cell: Live) -> list[Level]:
        """The cell, and the user's functions that it called, as far as each can be continued."""
        found: list[Level] = []
        for frame, shown, old in self._frames:
            if old is None or old.unit.library or old.unit.is_outdated or not frame.can_run_again:
                break
            if found and not (
                frame.is_function
                and frame.is_called_directly
                and found[-1].call_of(frame)
                and all(frame.code is not level.frame.code for level in found)
            ):
                break
            if not found and (frame.is_function or old.unit.cell is None):
                break
            live = self._lives.setdefault(frame, Live(frame.scope)) if found else cell
            new = _after_edit(old, edited(old.unit))
            if new is None or not (level := Level(frame, shown, old, new, live)).can_go_on:
                break
            level.has_run_on = self.has_run_on
            found.append(level)
        return found

    def beneath(self, level: Level) -> Iterator[tuple[FrameState, Frame, Place | None]]:
        frames = [frame for frame, *_ in self._frames]
        yield from self._frames[frames.index(level.frame) + 1 :]

    def has_trained_beneath(self, level: Level, in_a_loop: bool = False) -> bool:
        """Whether the failed statement may have done a part of the training before it failed.

        A module's call, or a function that was handed the graph, is a part of the forward pass.
        """
        for frame, _, place in self.beneath(level):
            if frame.is_in_module:
                break
            if place is None:
                continue
            given = set(frame.code.co_varnames[: frame.code.co_argcount])
            is_script = not frame.is_function
            if is_script or (place.loops and not given & frame.computed):
                return True
            if not (in_a_loop or place.unit.library) and any(map(differentiates, place.finished)):
                return True
        return False

    @property
    def innermost(self) -> Frame | None:
        """The user's last line."""
        return next((shown for _, shown, _ in self._frames[::-1] if not shown.library), None)


def _place_of(frame: Frame, sources: Sources) -> Place | None:
    unit = sources.unit_of(frame)
    if (place := Place.at(unit, frame.line, 0)) is None:
        return None
    node, sharing = unit.node_at(frame), syntax.statements_at(place.scope, frame.line)
    for ordinal, statement in enumerate(sharing):
        if any(part is node for part in ast.walk(statement)):
            return Place.at(unit, frame.line, ordinal)
    return Place(unit, place.scope, place.path[:-1] or place.path)  # as in `if f(x): y = 1`


def _after_edit(old: Place, unit: Unit) -> Place | None:
    if unit.text == old.unit.text:
        return old
    failing = old.path[-1]
    line = line_after_edit(old.unit.text, unit.text, failing.lineno)
    sharing = syntax.statements_at(unit.tree or ast.Pass(), line)
    same = [n for n, statement in enumerate(sharing) if ast.dump(statement) == ast.dump(failing)]
    before = syntax.statements_at(old.scope, failing.lineno)
    same += [n for n, statement in enumerate(before) if statement is failing]
    return Place.at(unit, line, same[0] if same else 0)
