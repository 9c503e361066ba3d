"""Chooses the statements of a training step, from the text of one frame and its variables."""

from __future__ import annotations

import ast
import collections
import itertools
import re
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy
import torch

from ..code import syntax
from ..code.index import effects_of
from ..code.slicing import backward_slice
from ..code.source import Unit, is_users
from ..objects import is_training_state, look_up, tensors_near
from ..report import Frame
from ..torchapi import internals
from .frames import FrameState
from .snapshot.python_objects import names_used

_MODES = re.compile(r"grad|inference|autocast|anomaly|hooks|kernel|flags|cached|dual_level|device")
"""A `with` block around the whole loop is entered again only if it may set one of torch's modes."""
_DIFFERENTIATES = re.compile(r"backward|^grad$")
_ONLY_READS = syntax.name_set("item tolist size dim numel print float int len format")
_METADATA = syntax.name_set("shape dtype device ndim")


@dataclass(frozen=True, eq=False)
class StepSpec:
    """Where a step lies, and how much of it is to run."""

    frame: FrameState
    unit: Unit
    line: int
    """The line that the frame was running."""
    outer_frames: tuple[Frame, ...]
    turns: int = 1
    """With more than one, the first stands for the iteration before the one that failed."""
    is_whole: bool = False
    """Whether to run the whole body of the loop, data loading included."""
    prepares_batch: bool = False
    """Whether to compute the batch again, from what the iteration drew or was given."""
    extra_turns: int = 0
    """Turns after the one that failed, for the trial of a fix."""
    new_lines: frozenset[str] = frozenset()
    """Lines that always run, because an edit has added them or a finding blames them."""
    goes_on: bool = False
    """For the trial of a fix: whether the last turn goes on after its last backward pass."""
    repeats_pass: bool = False
    """It stands for a pass whose numbers went wrong, so it starts from the same ones and ends there."""


class StepSlice:
    """The statements of one step."""

    def __init__(self, step: StepSpec) -> None:
        self.step, self.scope = step, step.frame.scope
        self.node, self.path = syntax.path_in_scope(step.unit.tree or ast.Pass(), step.line)
        self.loop: syntax.Loop | None = None
        self.is_closed = self.leaves_out = self.differentiates = self.has_lost_inputs = False
        self.chosen: set[ast.stmt] = set()
        self.restored: set[str] = set()
        """The variables that go back to the values that they had when the step began."""
        self.sources_of_loss: set[str] = set()
        if self.path:
            self._find_blocks()
            self._choose()

    def _find_blocks(self) -> None:
        """Set the statements that ran before the failing one, and those that follow it in its loop."""
        # Of several statements on the failing line, the slice starts from the last that can be meant.
        sharing = syntax.statements_at(self.node, self.step.line)
        passes = list(filter(differentiates, sharing)) if self.step.repeats_pass else []
        self.path[-1] = (passes or sharing)[-1]
        if self.path[1:] and _differentiates_in_header(self.path[-2], self.step.line):
            self.path.pop()
        self.blocks = [
            next(block for block in syntax.blocks(parent) if statement in block)
            for parent, statement in zip([self.node, *self.path], self.path, strict=False)
        ]
        self.level = 0
        """The index in `path` of the statement that lies directly in the innermost loop."""
        for index, statement in enumerate(self.path[:-1]):
            if isinstance(statement, syntax.Loop) and self.blocks[index + 1] is statement.body:
                self.loop, self.level = statement, index + 1
        pairs = [(block, block.index(s)) for block, s in zip(self.blocks, self.path, strict=True)]
        self.before_loop = [s for block, at in pairs[: self.level] for s in block[:at]]
        self.before = [s for block, at in pairs[self.level :] for s in block[:at]]
        self.after = [s for block, at in reversed(pairs[self.level :]) for s in block[at + 1 :]]
        if not (self.loop or self.step.frame.is_function or self.step.goes_on):
            self.after = []  # the rest of the cell has never run

    def _choose(self) -> None:
        failing, computed = self.path[-1], self.step.frame.computed
        turn = [*self.before, failing, *self.after]
        seeds = self._read_on_line() if self.step.repeats_pass else effects_of(failing).reads
        feeding, _ = backward_slice(self.before, seeds, effects_of, _affects)
        touched = set(computed)
        self.chosen = {failing}
        for statement in turn:
            is_started = len(self.chosen) > 1 or statement in self.after
            if statement is failing or self._belongs(
                statement, statement in feeding, is_started, touched
            ):
                self.chosen.add(statement)
                effects = effects_of(statement)
                touched |= effects.binds | set(filter(self._holds_data, effects.reads))
        self.leaves_out = len(self.chosen) < len(turn)
        self.chosen |= set(turn) if self.step.is_whole else set()
        if self.step.repeats_pass:
            self._keep_what_is_prepared(feeding)
        self._close(turn)
        if self.step.repeats_pass:
            self._restore_inputs()
        if self.step.prepares_batch:
            self.chosen.update(self._preparation())
        self.differentiates = any(map(differentiates, self.chosen))

    def carried(self) -> frozenset[str]:
        if not self.path or self.loop is None:
            return frozenset()
        _, needed = backward_slice(self.before, self._read_on_line(), effects_of, _affects)
        return frozenset(needed & _bound_by(self.before)) - self._targets() - _bound_by(self.after)

    def results(self) -> set[str]:
        """The tensors that the step computes again, and that the frame knows from the first time."""
        found: set[str] = set()
        for statement in self.before:
            own = effects_of(statement)
            found -= own.binds | own.writes
            if statement in self.chosen and isinstance(statement, (ast.Assign, ast.With)):
                found |= own.always_binds
        deleted = (
            node for s in self.before for node in ast.walk(s) if isinstance(node, ast.Delete)
        )
        found -= {name for node in deleted for name in syntax.names_in(node)}
        return found & self.step.frame.outlines.keys()

    def draws_data(self) -> bool:
        """Whether a statement makes a value by a call that reads nothing of this iteration."""
        current = _bound_by(self.before) | self._targets()
        chosen = (effects_of(statement) for statement in self.before if statement in self.chosen)
        computed = self.step.frame.computed
        return any(own.binds - computed and own.calls and not own.reads & current for own in chosen)

    def _read_on_line(self) -> set[str]:
        passes = filter(self._is_pass_on_line, self.before)
        return {name for s in (*passes, self.path[-1]) for name in effects_of(s).reads}

    def _is_pass_on_line(self, statement: ast.stmt) -> bool:
        """The backward pass may be any of several statements on the failing line."""
        return statement.lineno == self.step.line and differentiates(statement)

    def _targets(self) -> set[str]:
        return syntax.bound_by(self.loop.target) if isinstance(self.loop, ast.For) else set()

    def _keep_what_is_prepared(self, feeding: list[ast.stmt]) -> None:
        """Leave out what fetches the next batch, and what would prepare this one a second time."""
        read: set[str] = set()
        for statement in (one for one in self.before if one in self.chosen):
            own = effects_of(statement)
            is_plain = isinstance(statement, (ast.Assign, ast.AugAssign)) and not own.writes
            is_data = is_plain and own.binds and not own.binds & self.step.frame.computed
            later = self.before[self.before.index(statement) + 1 :]
            is_used = statement in feeding or any(own.binds & effects_of(s).reads for s in later)
            is_next = own.binds & read and not is_used
            is_done = own.binds <= own.reads - read and not self._can_remake_inputs(statement)
            is_new = self.step.unit.line(statement.lineno).strip() in self.step.new_lines
            if is_data and (is_next or is_done) and not is_new:
                self.chosen.remove(statement)
            else:
                read |= own.reads | own.binds

    def _can_remake_inputs(self, statement: ast.stmt) -> bool:
        """Whether what it rebinds was computed in this iteration, and not drawn or handed in."""
        earlier = self.before[: self.before.index(statement)]
        current = _bound_by(earlier) | self._targets()

        def is_computed(name: str) -> bool:
            makers = (
                own for own in map(effects_of, earlier[::-1]) if name in own.binds - own.reads
            )
            return bool((maker := next(makers, None)) and maker.reads & current)

        return all(map(is_computed, effects_of(statement).binds))

    def _restore_inputs(self) -> None:
        """Find the variables that were rebound after the step had read them."""
        carried = self.step.frame.carried
        ran, self.sources_of_loss = backward_slice(
            self.before,
            self._read_on_line(),
            effects_of,
            lambda statement, needed: statement in self.chosen and _affects(statement, needed),
        )
        for name in self.sources_of_loss:
            first = next((s for s in ran if name in effects_of(s).reads), None)
            at = self.before.index(first) if first else len(self.before)
            if name not in _bound_by(self.before[at:]):
                continue
            if name in carried and name not in _bound_by(self.before[:at]):
                self.restored.add(name)
            else:
                self.is_closed, self.has_lost_inputs = False, True
        read, made = set[str](), set[str]()
        for statement in self.before:  # as in `self.batch = next(batches)`
            read |= _attributes(statement, ast.Load) - made if statement in ran else set()
            stored = _attributes(statement, ast.Store)
            made |= stored if statement in self.chosen else set()
            if isinstance(statement, ast.Assign) and read & stored:
                self.is_closed, self.has_lost_inputs = False, True

    def _preparation(self) -> list[ast.stmt]:
        """The statements that compute the batch, or none if one of their inputs has changed since.

        A statement that reads nothing of this iteration draws or loads data, and is not repeated.
        """
        code, effects = self.step.frame.code, {s: effects_of(s) for s in self.before}
        changes = collections.Counter(n for e in effects.values() for n in e.binds | e.writes)
        given = set(code.co_varnames[: code.co_argcount]) - {"self"}
        given |= self._targets()
        feeding, _ = backward_slice(
            self.before,
            effects_of(self.path[-1]).reads,
            effects_of,
            lambda statement, needed: statement in self.chosen or _affects(statement, needed),
        )
        current, taken = set[str](), []
        for statement in feeding:
            own = effects[statement]
            if statement in self.chosen:
                current |= own.binds
            elif not own.reads & (given | changes.keys()):
                current.update(name for name in own.binds if changes[name] == 1)
            elif own.reads & changes.keys() <= current:
                current |= own.binds
                taken.append(statement)
            else:
                return []
        return taken

    def _belongs(
        self, statement: ast.stmt, feeds: bool, is_started: bool, touched: set[str]
    ) -> bool:
        effects = effects_of(statement)
        if isinstance(statement, (*syntax.DEFINITIONS, ast.Return, ast.Delete, ast.Nonlocal)):
            return False
        if self._is_new(statement) or self._is_pass_on_line(statement):
            return True
        if feeds and effects.binds & self.step.frame.computed:
            return True
        used = list(_tensor_uses(statement))
        if is_started and any(isinstance(n, ast.Name) and n.id in touched for n in used):
            return True
        is_setup = not (is_started or self.loop or self.step.frame.is_function)
        if is_setup and not feeds:
            return False
        makes_state = any(is_training_state(self.scope.get(name)) for name in effects.binds)
        if makes_state and not is_started:
            return False
        return any(self._reaches_state(look_up(node, self.scope)) for node in used)

    def _is_new(self, statement: ast.stmt) -> bool:
        """Whether an edit has added or changed it. One that builds a model does not run again."""
        lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
        made = (self.scope.get(name) for name in effects_of(statement).binds)
        builds = any(is_training_state(one) and not internals.is_tensor(one) for one in made)
        is_new = any(self.step.unit.line(line).strip() in self.step.new_lines for line in lines)
        return is_new and not builds and not isinstance(statement, syntax.DEFINITIONS)

    def _reaches_state(self, value: object, depth: int = 2) -> bool:
        """Whether a value is training state, or a function of the user's that names some."""
        if type(value) is types.FunctionType and depth and is_users(value.__code__):
            named = (value.__globals__.get(name) for name in names_used(value.__code__))
            return any(self._reaches_state(one, depth - 1) for one in named)
        return is_training_state(value)

    def _holds_data(self, name: str) -> bool:
        value = self.scope.get(name)
        return name != "self" and (
            isinstance(value, numpy.ndarray) or any(True for _ in tensors_near(value))
        )

    def _close(self, turn: list[ast.stmt]) -> None:
        """Add what makes the inputs that the frame no longer holds as the step first read them."""
        frame, failing = self.step.frame, self.path[-1]
        later, _ = backward_slice(
            self.after,
            (),
            effects_of,
            lambda s, needed: s in self.chosen or _affects(s, needed - self.scope.keys()),
        )
        self.chosen.update(later)  # they bind what the failed run never came to
        ran = [statement for statement in self.before if statement in self.chosen]
        own = {*frame.code.co_varnames, *frame.code.co_cellvars} if frame.is_function else set()
        moved_on = _bound_by(ran)
        lost = frame.computed | (own - frame.variables.keys())

        def is_needed(statement: ast.stmt, needed: set[str]) -> bool:
            effects = effects_of(statement)
            remade = (effects.binds & needed & (lost | moved_on)) or effects.writes & needed & lost
            if remade and not isinstance(statement, ast.Delete):
                moved_on.update(effects.binds & effects.reads)
                return True
            return statement in self.chosen

        taken, needed = backward_slice(
            self.before, effects_of(failing).reads, effects_of, is_needed
        )
        self.chosen.update(taken)
        carried = _bound_by(turn)
        carried |= {n for s in turn for n in effects_of(s).reads if not self._is_tensor(n)}
        if self.loop is not None:
            targets = self._targets()
            needed = (needed - carried) | (needed & targets)
            moved_on.clear()
            lost -= targets
            self.chosen.update(filter(self._is_new, self.before_loop))
            taken, outside = backward_slice(self.before_loop, needed, effects_of, is_needed)
            self.chosen.update(taken)
            needed = outside | (needed & targets)
            lost |= targets & frame.computed
        self.is_closed = not needed & lost

    def _is_tensor(self, name: str) -> bool:
        return internals.is_tensor(self.scope.get(name))

    @property
    def tail(self) -> list[ast.stmt]:
        """The chosen statements after the turn's last backward pass."""
        after = (s for s in reversed(self.after) if s in self.chosen)
        return list(itertools.takewhile(lambda s: not differentiates(s), after))[::-1]

    def body(self) -> list[ast.stmt]:
        """The step as code. The branches that led to the failing line are taken without their tests."""
        step, anchor = self.step, self.loop or self.path[0]
        counter = syntax.loop_counter(anchor) if self.loop else None
        count = self.scope.get(counter or "")
        values: list[object] = [count] * (step.turns + step.extra_turns)
        if type(count) is int and count > 0 and step.turns > 1 and not step.extra_turns:
            values[0] = count - 1
        elif len(values) > 1 or type(count) is not int:
            counter = syntax.REPEAT if len(values) > 1 else syntax.ONCE
            values = [0] * len(values)
        body: list[ast.stmt] = []
        for part, is_last in ((values[:-1], False), (values[-1:], True)):
            if part:
                loop = syntax.parsed_at(f"for {counter} in {tuple(part)}: pass", anchor)
                cast(Any, loop).body = self._block(self.level, is_last)
                body.append(loop)
        for level in reversed(range(self.level)):
            outer, block = self.path[level], self.blocks[level]
            if isinstance(outer, ast.With):
                items = [item for item in outer.items if _MODES.search(ast.unparse(item))]
                body = [ast.copy_location(ast.With(items, body), outer)] if items else body
            body = [s for s in block[: block.index(outer)] if s in self.chosen] + body
        return body

    def _block(self, level: int, is_last: bool) -> list[ast.stmt]:
        """The last turn ends with its last backward pass, since nothing after that can show."""
        block, statement = self.blocks[level], self.path[level]
        at = block.index(statement)
        if statement is self.path[-1]:
            inner = [_without_return(statement)]
            if self.step.goes_on and not (self.loop or self.step.frame.is_function):
                inner.append(syntax.parsed_at(f"{syntax.MARK}({syntax.PASSED!r})", statement))
        else:
            inner = self._block(level + 1, is_last)
            if isinstance(statement, ast.With):
                inner = [ast.copy_location(ast.With(statement.items, inner), statement)]
        after = [s for s in self.after if s in self.chosen]
        if is_last and (self.step.repeats_pass or not self.step.goes_on):
            after = [] if self.step.repeats_pass else after[: len(after) - len(self.tail)]
        return [
            *(s for s in block[:at] if s in self.chosen),
            *inner,
            *(s for s in block[at + 1 :] if s in after),
        ]


def _differentiates_in_header(statement: ast.stmt, line: int) -> bool:
    """As in `for p, g in zip(weights, grad(loss, weights)): p.grad = g`, all on one line."""
    if not isinstance(statement, ast.For) or statement.lineno != line:
        return False
    return any(_DIFFERENTIATES.search(syntax.callee(n)) for n in ast.walk(statement.iter))


def differentiates(statement: ast.stmt) -> bool:
    return any(map(_DIFFERENTIATES.search, effects_of(statement).calls))


def _attributes(statement: ast.stmt, use: type[ast.expr_context]) -> set[str]:
    nodes = (node for node in ast.walk(statement) if isinstance(node, ast.Attribute))
    return {ast.unparse(node) for node in nodes if isinstance(node.ctx, use)}


def _bound_by(statements: Iterable[ast.stmt]) -> set[str]:
    return {name for statement in statements for name in effects_of(statement).binds}


def _affects(statement: ast.stmt, needed: set[str]) -> bool:
    effects = effects_of(statement)
    return bool((effects.binds | effects.writes) & needed)


def _tensor_uses(node: ast.AST) -> Iterator[ast.expr]:
    """The variables and attributes that some code uses, other than to read a number or a shape."""
    if isinstance(node, ast.JoinedStr) or getattr(node, "attr", None) in _METADATA:
        return
    if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
        yield node
    if syntax.callee(node) in _ONLY_READS:
        calls = (part for part in ast.walk(node) if part is not node and syntax.callee(part))
        children: Iterable[ast.AST] = [
            c for c in calls if not hasattr(torch.Tensor, syntax.callee(c)) or syntax.written_by(c)
        ]
    else:
        children = ast.iter_child_nodes(node)
    for child in children:
        yield from _tensor_uses(child)


def _without_return(statement: ast.stmt) -> ast.stmt:
    if isinstance(statement, ast.Return) and statement.value is not None:
        return ast.copy_location(ast.Expr(statement.value), statement)
    return statement
