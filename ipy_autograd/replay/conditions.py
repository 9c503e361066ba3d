"""Finds the line after which a condition turned true, by running the statements that led to it.

Only the statements that name the condition's variables run. Those of earlier cells are left at their
first forward or backward pass, so no training runs again.
"""

from __future__ import annotations

import ast
import collections
import dataclasses
import inspect
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ..code import syntax
from ..code.index import effects_of
from ..code.source import Sources
from ..needs import Condition
from ..objects import locals_of, look_up_path
from ..patches import Patches, nothing
from ..record.observer import BackwardPass
from ..report import MAX_SUSPECTS, Lines, Site
from ..torchapi import internals
from .changes import TrialObserver
from .plans import CellPlan, SkippedStatement
from .transaction import Replayer
from .usage import globals_behind
from .workspace import CellRun, Workspace

_MOST_STARTS, _MOST_PASSES = 3, 12
_DOING = "Looking for the line in earlier cells"


class _Statement(NamedTuple):
    """A top-level statement that has run."""

    cell: CellRun
    node: ast.stmt


def lines_of(
    conditions: Sequence[Condition], workspace: Workspace, replayer: Replayer | None
) -> dict[Condition, Lines]:
    """Without a `replayer`, or where it cannot run the statements, the text gives suspects."""
    found: dict[Condition, Lines] = {}
    history = list(_history(workspace))
    roots = {name for condition in conditions for name in condition.roots}
    bindings = [at for at, one in enumerate(history) if roots & effects_of(one.node).binds]
    starts = [_with_inputs(history, at, roots) for at in bindings[::-1][:_MOST_STARTS]] or [0]
    if bindings and all(one.undo is not nothing for one in conditions):
        starts.insert(0, bindings[-1] + 1)
    for start in starts:
        unanswered = [one for one in conditions if one not in found]
        if unanswered and replayer and replayer.budget.covers(0):
            statements = _involved(history, start, roots, workspace)
            found |= _replayed(unanswered, statements, workspace, replayer)
    involved = _involved(history, starts[-1], roots, workspace)
    return {one: found.get(one) or _suspects(one, involved, workspace) for one in conditions}


def _history(workspace: Workspace) -> Iterator[_Statement]:
    for cell in workspace.cells:
        tree = cell.tree_that_ran(workspace.sources)
        body = tree.body if tree else []
        is_whole = cell is workspace.cells[-1] or not cell.failed
        yield from (_Statement(cell, node) for node in (body if is_whole else body[:-1]))


def _with_inputs(history: list[_Statement], start: int, roots: set[str]) -> int:
    """An earlier start, if a statement reads what was made from a root, as `weights` from `model`."""
    wanted = set(effects_of(history[start].node).reads) - roots
    for at in reversed(range(start)):
        own = effects_of(history[at].node)
        is_definition = isinstance(history[at].node, syntax.DEFINITIONS)
        if own.binds & wanted and own.reads & roots and not is_definition:
            start = at
        wanted -= own.binds
    return start


def _involved(
    history: list[_Statement], start: int, roots: set[str], workspace: Workspace
) -> list[_Statement]:
    """The statements that name a root or what was made from one, and all those of the last cell."""
    names, found = set(roots), []
    for one in history[start:]:
        own = effects_of(one.node)
        if isinstance(one.node, (*syntax.DEFINITIONS, ast.Import, ast.ImportFrom)):
            continue
        reads = own.reads | globals_behind(set(own.reads), workspace.namespace)
        is_script = syntax.MAGIC_CALL in own.calls and "%run" in ast.unparse(one.node)
        if one.cell is workspace.cells[-1] or is_script or names & (reads | own.binds):
            found.append(one)
            names |= own.binds
    return found


def _suspects(condition: Condition, statements: list[_Statement], workspace: Workspace) -> Lines:
    sites: dict[str, Site] = {}
    for cell, statement in reversed(statements):
        nodes = (n for n in (statement, *syntax.walk_scope(statement)) if isinstance(n, ast.stmt))
        for node in (node for node in nodes if not any(syntax.blocks(node))):
            text = ast.unparse(node)
            if re.search(condition.words, text) or condition.roots & effects_of(node).binds:
                frame = workspace.sources.frame_at(cell.unit, node, "<module>")
                sites.setdefault(text, Site((frame,)))
    return Lines(None, tuple(sites.values())[:MAX_SUSPECTS])


def _replayed(
    conditions: Sequence[Condition],
    statements: list[_Statement],
    workspace: Workspace,
    replayer: Replayer,
) -> dict[Condition, Lines]:
    cells: list[CellRun] = []
    for cell, node in statements:
        is_last = cell is workspace.cells[-1]
        mark = syntax.parsed_at(f"{syntax.MARK}({'last' if is_last else 'earlier'!r})", node)
        random = None if cells and cells[-1].unit is cell.unit else cell.random
        part = ast.Module([mark, node], [])
        cells.append(dataclasses.replace(cell, part=part, random=random, seconds=0, failed=False))
    if not cells:
        return {}
    watchers: list[_Watcher] = []

    def watcher() -> list[TrialObserver]:
        watchers.append(_Watcher(conditions, workspace))
        return [watchers[-1]]

    roots = frozenset(name for condition in conditions for name in condition.roots)
    plan = CellPlan(cells=cells, reaches=roots, is_diagnosed=False, needs_stacks=True)
    attempt = replayer.attempt(plan, _DOING, lambda run: run.error is None, observers=watcher)
    answers = watchers[-1].answers if attempt.seen or watchers[-1].is_done else {}
    return {one: Lines(_narrowed(site, one, workspace.sources)) for one, site in answers.items()}


def _narrowed(site: Site, condition: Condition, sources: Sources) -> Site:
    """Of several statements on a line, point at the only one that speaks of the condition."""
    frame = site.frames[-1]
    unit = sources.unit_of(frame)
    statements = syntax.statements_at(unit.tree, frame.line) if unit.tree else []
    named = [one for one in statements if re.search(condition.words, ast.unparse(one))]
    if len(statements) < 2 or len(named) != 1:
        return site
    return Site((*site.frames[:-1], sources.frame_at(unit, named[0], frame.function)))


class _Watcher(TrialObserver):
    """Tests the conditions after each of the user's lines."""

    def __init__(self, conditions: Sequence[Condition], workspace: Workspace) -> None:
        self._conditions, self._workspace = conditions, workspace
        self._part, self._passes = "", 0
        self._known: dict[tuple[Condition, int], tuple[object, Site | None]] = {}
        """Each subject of which a condition holds, with the line that made it so."""
        self.is_done = False
        """The last cell has begun to train, with every condition true."""
        self.answers: dict[Condition, Site] = {}

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        hooks = torch.nn.modules.module
        patches.callback(hooks.register_module_forward_pre_hook(self._before_forward).remove)
        patches.callback(self._known.clear)

    def at_mark(self, part: str) -> None:
        if not self._part and self.access.lines(self._on_line):
            for condition in self._conditions:
                subject = look_up_path(condition.path, self._workspace.namespace)
                if subject is not None:
                    condition.undo(subject)
            with internals.unobserved():
                self._test(self._workspace.namespace, {}, lambda: None)
        self._part = part

    def _before_forward(self, module: object, inputs: object) -> None:
        if self._part == "earlier":
            raise SkippedStatement

    def before_backward(self, backward: BackwardPass) -> None:
        self._before_forward(None, None)
        self._passes += 1
        self.is_done = len(self.answers) == len(self._conditions) or self._passes > _MOST_PASSES
        if self.is_done:
            self.access.watchdog.refuse("go on training")

    def _on_line(self, frame: types.FrameType, lasti: int, is_new_line: bool) -> None:
        is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        own = locals_of(frame) if is_function else {}
        scopes = collections.ChainMap(own, frame.f_globals, self._workspace.namespace)
        self._test(scopes, own, lambda: self._site(frame, lasti))

    def _test(
        self,
        variables: Mapping[str, object],
        own: Mapping[str, object],
        site: Callable[[], Site | None],
    ) -> None:
        for condition in self._conditions:
            subject = look_up_path(condition.path, self._workspace.namespace)
            subject = look_up_path(condition.path, variables) if subject is None else subject
            built = (
                look_up_path(f"it{rest}", {"it": value})
                for value in own.values()
                for kind, rest in condition.owners
                if type(value).__qualname__ == kind
            )
            for one in (one for one in (subject, *built) if one is not None):
                known = self._known.get((condition, id(one)))
                if not condition.holds(one, self._workspace.namespace):
                    self._known.pop((condition, id(one)), None)
                elif known is None:
                    self._known[condition, id(one)] = one, site()
            if line := self._known.get((condition, id(subject)), (None, None))[1]:
                self.answers[condition] = line
            else:
                self.answers.pop(condition, None)

    def _site(self, frame: types.FrameType, lasti: int) -> Site | None:
        """The line that has just run."""
        stack = self.ledger.timeline.now(frame).stack
        if stack and stack[0][0] is frame.f_code:
            stack = (frame.f_code, lasti, ()), *stack[1:]
        frames = self._workspace.sources.frames(stack, False)
        return Site(frames) if frames else None
